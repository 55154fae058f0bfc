"""The schemas cover their classes, and the manifests of earlier formats are migrated."""

import dataclasses

import pytest

import choicezoo as cz
from choicezoo.serialization import schema
from choicezoo.serialization.migrations import migrate_manifest
from tests.support.paths import SAVED_DIRECTORY

COMPLETE_SCHEMAS = [
    schema.COLUMN_ROLES_SCHEMA,
    schema.SAMPLER_CONFIG_SCHEMA,
    schema.LIKELIHOOD_PARAMETERS_SCHEMA,
    schema.DIAGNOSTIC_SCHEMA,
    *schema.SOURCE_SCHEMAS.values(),
]


def migrate_record(record):
    manifest = {"model": "MNL", "arguments": {}, "record": record}
    return schema.decode_diagnostics(migrate_manifest(manifest, 3)["record"]["diagnostics"])


@pytest.mark.parametrize("class_schema", COMPLETE_SCHEMAS, ids=lambda item: item.cls.__name__)
def test_schema_stores_every_field(class_schema):
    cls = class_schema.cls
    if dataclasses.is_dataclass(cls):
        expected = {field.name for field in dataclasses.fields(cls)}
    else:
        expected = set(cls._fields)

    assert set(class_schema.attribute_by_key.values()) == expected


def test_migrate_manifest_splits_fit_notes_at_last_sentence():
    notes = {"starts": ("One. Two. Retry.",), "separation": (), "sign": ("No remedy.",)}

    actual = migrate_record({"kind": "fit", "notes": notes})

    assert [dataclasses.astuple(diagnostic) for diagnostic in actual] == [
        ("starts", False, "One. Two.", "Retry."),
        ("sign", False, "No remedy.", ""),
    ]


def test_migrate_manifest_recognizes_singular_hessian_note():
    notes = ("The likelihood is flat in some direction, so errors are huge. Simplify it.", "A. B.")

    actual = migrate_record({"kind": "estimate", "notes": notes, "bound_notes": ()})

    assert [diagnostic.name for diagnostic in actual] == ["singular_hessian", "optimizer"]
    assert tuple(map(str, actual)) == notes


def test_migrate_manifest_drops_ignored_base_of_repeat_choice():
    record = {"kind": "fit", "notes": {}}
    manifest = {"model": "RepeatChoice", "arguments": {"base": "a", "window": 5}, "record": record}

    assert migrate_manifest(manifest, 3)["arguments"] == {"window": 5}


def test_load_keeps_note_of_format_3_estimate():
    (note,) = cz.load(SAVED_DIRECTORY / "crossed-3.nc").notes

    assert "is at its bound" in note
