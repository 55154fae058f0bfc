"""Write and read saved results.

A file holds the result's DataTree, plus one group with a JSON manifest and the data tables. Any
change to this layout needs a new `FORMAT_VERSION` and a migration.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import xarray as xr

from choicezoo import __version__
from choicezoo.data.choice_data import ChoiceData
from choicezoo.problem.problem import Problem
from choicezoo.serialization.codecs import (
    deserialize_table,
    deserialize_value,
    serialize_table,
    serialize_value,
)
from choicezoo.serialization.migrations import migrate_arguments, migrate_manifest
from choicezoo.serialization.netcdf import write_netcdf
from choicezoo.serialization.schema import (
    COLUMN_ROLES_SCHEMA,
    SOURCE_SCHEMAS,
)
from choicezoo.utils.labels import normalize_label
from choicezoo.utils.output_files import FileKind, validate_output_path, write_atomically
from choicezoo.utils.typing import FloatArray
from choicezoo.utils.warnings import IdentificationWarning

FORMAT_VERSION = 5
_FORMAT_VERSION_ATTRIBUTE = "choicezoo_format"
_METADATA_GROUP_NAME = "choicezoo"  # the group with the manifest and the tables
_SOURCE_TABLE_PREFIX = "source_"
_MOMENT_TOLERANCE = 1e-7  # relative, between the saved and the recomputed moments of the terms


class SavedResult(NamedTuple):
    """The contents of a saved file."""

    problem: Problem  # the model, bound to its data
    record: dict[str, Any]  # the result's metadata, whose "kind" selects its class
    tree: xr.DataTree  # the result's arrays


def _is_saved_result(path: Path) -> bool:
    try:
        with path.open("rb") as stream, h5py.File(stream) as file:  # a stream takes no HDF5 lock
            return _FORMAT_VERSION_ATTRIBUTE in file.attrs
    except OSError, KeyError:  # not HDF5, or corrupt
        return False


_SAVED_RESULT = FileKind("a result that choicezoo saved", _is_saved_result)


def write_result(path: Path, problem: Problem, record: dict[str, Any], tree: xr.DataTree) -> None:
    """Write a result to `path` atomically, after verifying that its model and data will load."""
    model_class = type(problem.model)
    if not model_class.__module__.startswith("choicezoo."):
        raise TypeError(
            f"{model_class.__name__} is a user-defined class, and a saved file holds no code. Save "
            "its draws with idata.to_netcdf."
        )
    validate_output_path(path, _SAVED_RESULT)

    manifest, tables = _build_manifest_and_tables(problem, record)
    tree = tree.copy()
    manifest["nodes"] = _extract_node_metadata(tree)
    manifest_json = serialize_value(manifest)
    metadata_group = xr.Dataset(
        {name: (f"{name}_byte", serialize_table(table)) for name, table in tables.items()},
        attrs={"manifest": manifest_json, "sha256": _compute_sha256(manifest_json)},
    )
    tree[_METADATA_GROUP_NAME] = metadata_group

    try:
        _restore_problem(
            deserialize_value(manifest_json), metadata_group, model_class, FORMAT_VERSION
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            "This result would not load again, so nothing was written. Convert the labels to "
            f"built-in types, such as str, and fit again. ({error})"
        ) from error

    tree.attrs[_FORMAT_VERSION_ATTRIBUTE] = FORMAT_VERSION
    checksum_encoding = {
        node.path: {
            name: {"fletcher32": True}
            for name, array in node.variables.items()
            if array.dtype.kind in "biuf" and array.ndim and array.size
        }
        for node in tree.subtree
    }
    with write_atomically(path, _SAVED_RESULT) as temporary_path:
        write_netcdf(tree, temporary_path, checksum_encoding)


def _build_manifest_and_tables(
    problem: Problem, record: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Return the manifest, without its "nodes", and the data tables by name."""
    model: Any = problem.model
    data = problem.data
    manifest = {
        "model": type(model).__name__,
        "arguments": {
            field.name: getattr(model, field.name) for field in fields(model) if field.init
        },
        "roles": COLUMN_ROLES_SCHEMA.to_record(data.tasks.roles),
        "picks_only": data.picks_only,
        "layout": _describe_layout(problem),
        "moments": _get_term_moments(problem),
        "written_by": __version__,
        "encoding": problem.encoder.get_state(),
        "prior_version": problem.design.person_covariates.prior_version,
        "record": record,
    }

    tables = {"table": data.table}
    if data.catalogue is not None:
        tables["catalogue"] = data.catalogue.reset_index()
    if data.source is not None:
        source_name = next(
            name for name, schema in SOURCE_SCHEMAS.items() if schema.cls is type(data.source)
        )
        source_arguments = {}
        for name, value in SOURCE_SCHEMAS[source_name].to_record(data.source).items():
            if isinstance(value, pd.DataFrame):
                tables[_SOURCE_TABLE_PREFIX + name] = value
            else:
                source_arguments[name] = value
        manifest["source"] = (source_name, source_arguments)
    return manifest, tables


def _extract_node_metadata(tree: xr.DataTree) -> dict[str, Any]:
    """Return each node's non-numeric labels and its attributes, by path, for the manifest.

    NetCDF cannot store values of mixed or arbitrary types. So this modifies `tree`: it converts
    those labels to strings and drops the attributes.
    """
    node_metadata = {}
    for node in tree.subtree:
        labels_by_dim = {
            dim: list(index) for dim, index in node.indexes.items() if index.dtype.kind not in "iuf"
        }
        node_metadata[node.path] = (labels_by_dim, dict(node.attrs))
        node.dataset = (
            node.to_dataset()
            .drop_encoding()
            .drop_attrs(deep=False)
            .assign_coords({dim: list(map(str, labels)) for dim, labels in labels_by_dim.items()})
        )
    return node_metadata


def _compute_sha256(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def _describe_layout(problem: Problem) -> dict[str, Any]:
    """Return the meaning of the indices of the stored arrays, which loading must reproduce."""
    design = problem.design
    layout: dict[str, Any] = {
        "terms": design.terms,
        "persons": _compute_sha256(serialize_value(list(map(normalize_label, design.persons)))),
        "subsets": problem.likelihood.subset_membership.tolist(),
    }
    if design.lookups:
        edges_by_axis = design.lookups.axes.edges
        layout["buckets"] = [[f"{edge:.9g}" for edge in edges] for edges in edges_by_axis]
    if design.group_effects:
        layout["levels"] = _compute_sha256(serialize_value(design.group_effects.effect_labels))
    return layout


def _get_term_moments(problem: Problem) -> FloatArray:
    """Return the mean and the scale of each term, with shape (2, term)."""
    return np.stack([problem.design.mean, problem.design.term_scale])


def _restore_data(manifest: dict[str, Any], tables: xr.Dataset) -> ChoiceData:
    """Rebuild the choice data from the serialized `tables`."""
    roles = COLUMN_ROLES_SCHEMA.from_record(manifest["roles"])
    catalog = None
    if "catalogue" in tables:
        catalog = deserialize_table(tables["catalogue"].to_numpy()).set_index(roles.alt)
    data = ChoiceData.from_prepared_table(
        deserialize_table(tables["table"].to_numpy()), catalog, roles
    )
    data = replace(data, picks_only=manifest["picks_only"])
    if "source" not in manifest:
        return data

    source_name, source_arguments = manifest["source"]
    source_tables = {
        name.removeprefix(_SOURCE_TABLE_PREFIX): deserialize_table(tables[name].to_numpy())
        for name in map(str, tables)
        if name.startswith(_SOURCE_TABLE_PREFIX)
    }
    return replace(
        data, source=SOURCE_SCHEMAS[source_name].from_record(source_arguments | source_tables)
    )


def _restore_problem(
    manifest: dict[str, Any], tables: xr.Dataset, model_class: Any, format_version: int
) -> Problem:
    """Rebuild the model and its design matrix, and verify that they match the fitted ones."""
    data = _restore_data(manifest, tables)
    candidates, data = migrate_arguments(manifest["arguments"], data, format_version)
    saved_moments = manifest["moments"]
    for arguments in candidates:
        model = model_class(**arguments)  # this validates the formula before it is evaluated
        with warnings.catch_warnings(action="ignore", category=IdentificationWarning):
            problem: Problem = model.restore_problem(
                data, manifest["encoding"], manifest["prior_version"]
            )
        if _describe_layout(problem) == manifest["layout"] and np.allclose(
            _get_term_moments(problem),
            saved_moments,
            rtol=_MOMENT_TOLERANCE,
            atol=_MOMENT_TOLERANCE * saved_moments[1],
        ):
            return problem
    raise ValueError("Its data and its formula do not give the terms that were fitted.")


@contextmanager
def translate_load_errors(path: Path) -> Iterator[None]:
    """Convert any error from parsing the file at `path` to a ValueError with a uniform message."""
    try:
        yield
    except PermissionError, MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"Cannot load {path.name}: it is truncated, damaged, or not a file that choicezoo "
            f"saved. Copy or save it again. ({type(error).__name__}: {error})"
        ) from error


def read_result(path: Path, get_model_class: Callable[[str], type]) -> SavedResult:
    """Read a saved result of this or an earlier format. `get_model_class` resolves a class name."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}.")
    with (
        translate_load_errors(path),
        xr.open_dataset(path, engine="h5netcdf", phony_dims="sort") as root_group,
    ):
        format_version = int(root_group.attrs.get(_FORMAT_VERSION_ATTRIBUTE, 0))
    if format_version < 1:
        raise ValueError(
            f"{path.name} was not written by choicezoo's save(). For plain draws, use "
            "arviz.from_netcdf."
        )
    if format_version > FORMAT_VERSION:
        raise ValueError(
            f"{path.name} has format {format_version}, and this choicezoo reads up to format "
            f"{FORMAT_VERSION}. Upgrade choicezoo."
        )

    with translate_load_errors(path):
        tree = xr.load_datatree(path, engine="h5netcdf")
        metadata_group = tree[_METADATA_GROUP_NAME].to_dataset()
        manifest_json = metadata_group.attrs["manifest"]
        if _compute_sha256(manifest_json) != metadata_group.attrs["sha256"]:
            raise ValueError("Its manifest has changed.")
        manifest = migrate_manifest(deserialize_value(manifest_json), format_version)

        tree = tree.drop_nodes(_METADATA_GROUP_NAME)
        for node in tree.subtree:
            labels_by_dim, attrs = manifest["nodes"][node.path]
            node.dataset = node.to_dataset().assign_coords(_make_indexes(labels_by_dim))
            node.attrs = attrs

        model_class = get_model_class(manifest["model"])
        problem = _restore_problem(manifest, metadata_group, model_class, format_version)
        return SavedResult(problem, manifest["record"], tree)


def _make_indexes(labels_by_dim: dict[str, list[Any]]) -> dict[str, pd.Index]:
    return {dim: pd.Index(labels, tupleize_cols=False) for dim, labels in labels_by_dim.items()}
