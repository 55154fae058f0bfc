"""Validate and recode a table of binary choices, and its catalog of item attributes."""

from typing import Any

import numpy as np
import pandas as pd

from choicezoo.data.task_index import ColumnRoles
from choicezoo.data.validation import (
    factorize_labels,
    parse_booleans,
    validate_no_blanks,
    validate_role_columns,
)
from choicezoo.utils.labels import format_values, get_label_indices

MAX_BINARY_CHOICES = 50_000_000  # persons times items, when negative responses are filled in


def prepare_binary_table(
    table: pd.DataFrame,
    catalog: pd.DataFrame | None,
    person: str,
    item: str,
    picked: str | None,
    observed: bool,
    weight: str | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame | None, ColumnRoles]:
    """Return one row per binary choice, coded 1 or 0, the catalog indexed by item, and the roles.

    The arguments are those of `ChoiceData.from_picks`.
    """
    validate_role_columns(
        table, person=person, item=item, picked=picked if observed else None, weight=weight
    )
    validate_no_blanks(table[person])
    validate_no_blanks(table[item])
    choice_column = (picked or "picked") if observed else None
    roles = ColumnRoles(choice_column, item, None, person, weight=weight)

    if catalog is not None:
        catalog = index_catalog(catalog, item, [*table, roles.choice])
    if observed and picked is None:
        table = _add_negative_responses(table, catalog, roles)
    elif observed:
        table[picked] = parse_booleans(table[picked], roles.make_task_formatter(table)).astype(
            np.int64
        )
    return table, catalog, roles


def index_catalog(catalog: pd.DataFrame, item: str, reserved_columns: list[Any]) -> pd.DataFrame:
    """Validate `catalog` and index it by `item`. No other column may be in `reserved_columns`."""
    if item not in catalog:
        raise ValueError(
            f"The catalog needs the column {item!r} as its key, but has "
            f"{format_values(catalog.columns, 20)}. Give the key the same name in both tables."
        )
    try:
        factorize_labels(catalog[item])
    except ValueError as error:
        raise ValueError(f"In the catalog: {error}") from None

    catalog = catalog.set_index(item)
    if catalog.index.has_duplicates:
        duplicates = format_values(catalog.index[catalog.index.duplicated()].unique())
        raise ValueError(
            f"Column {item!r} of the catalog repeats {duplicates}. Keep one row for each item."
        )
    if conflicting_columns := [name for name in catalog if name in reserved_columns]:
        raise ValueError(
            "Both the table and the catalog have the columns "
            f"{format_values(conflicting_columns)}. Drop or rename them in one."
        )
    return catalog


def select_catalog_rows(catalog: pd.DataFrame, items: pd.Index) -> pd.DataFrame:
    """Return the row of `catalog` for each of `items`, or raise `ValueError` if any is absent."""
    row_indices = get_label_indices(items, catalog.index)
    if (row_indices < 0).any():
        raise ValueError(
            f"Column {catalog.index.name!r} holds items that the catalog lacks: "
            f"{format_values(items[row_indices < 0])}. Add them to it, or remove their rows."
        )
    return catalog.iloc[row_indices]


def _add_negative_responses(
    table: pd.DataFrame, catalog: pd.DataFrame | None, roles: ColumnRoles
) -> pd.DataFrame:
    """Expand a table of positive responses to one row for every person and catalog item.

    A column that is constant within persons is copied to the new rows. Any other is missing there.
    """
    if catalog is None:
        raise ValueError(
            "Pass picked= to name the yes/no column. If the table lists only positive responses, "
            "pass items=, the catalog whose other items count as negative responses."
        )
    if roles.choice in table:
        raise ValueError(
            f"The table has a column {roles.choice!r}, but without picked= every row counts as a "
            f"positive response. Pass picked={roles.choice!r}, or rename the column."
        )
    duplicate_rows = np.flatnonzero(table.duplicated([roles.person, roles.alt]))
    if len(duplicate_rows):
        raise ValueError(
            "The table lists a positive response more than once: "
            f"{roles.make_task_formatter(table)(duplicate_rows)}. Keep one row for each, for "
            "example with drop_duplicates()."
        )

    person_codes, persons = factorize_labels(table[roles.person])
    item_codes, items = factorize_labels(table[roles.alt])
    select_catalog_rows(catalog, items)  # raises for an unknown item
    item_count = len(catalog)
    row_count = len(persons) * item_count
    if row_count > MAX_BINARY_CHOICES:
        raise ValueError(
            f"{len(persons):,} persons and {item_count:,} items make {row_count:,} decisions, and "
            f"the limit is {MAX_BINARY_CHOICES:,}. Keep fewer items or persons."
        )

    positive_rows = person_codes * item_count + get_label_indices(items, catalog.index)[item_codes]
    person_first_rows = np.unique(person_codes, return_index=True)[1].repeat(item_count)
    expanded_table = table[[roles.person]].iloc[person_first_rows].reset_index(drop=True)
    expanded_table[roles.alt] = catalog.index[np.tile(np.arange(item_count), len(persons))]
    expanded_table[roles.choice] = np.bincount(positive_rows, minlength=row_count)

    for name, column in table.drop(columns=[roles.person, roles.alt]).items():
        is_person_level = (column.groupby(person_codes).nunique(dropna=False) == 1).all()
        if is_person_level:
            expanded_table[name] = column.array[person_first_rows]
        elif name == roles.weight:
            raise ValueError(
                f"Column {name!r} varies within a person, so the negative responses that the table "
                "omits have no weight. Give each person one weight, or list the negative responses "
                "and use picked=."
            )
        else:
            expanded_table[name] = column.set_axis(positive_rows)
    return expanded_table
