"""Match and format labels, and validate and parse single columns of a table."""

from collections.abc import Callable, Hashable
from unicodedata import normalize

import numpy as np
import pandas as pd

from choicezoo.utils.labels import format_values, make_unknown_name_error, normalize_label
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

# Maps row indices to the ids of their tasks, formatted for an error message.
type TaskFormatter = Callable[[IntArray], str]

MAX_TABLE_CELLS = 1_000_000_000
# A key of `DataFrame.attrs`, set when a file is read. Its value maps a column name to the distinct
# strings, such as "1.1" and "1.10", that were parsed as the same number.
COLLIDING_IDS_KEY = "choicezoo_respelled"

_ID_ROLES = ("person", "task", "alt", "item")
_BOOLEAN_SPELLINGS = dict.fromkeys(["1", "true", "yes", "y", "t"], 1.0)
_BOOLEAN_SPELLINGS |= dict.fromkeys(["0", "false", "no", "n", "f"], 0.0)


def validate_role_columns(frame: pd.DataFrame, **roles: str | None) -> None:
    """Check that each keyword argument that is not None names a distinct column of `frame`.

    `person` and `task` may share a column, since a person with one task needs only one id.
    """
    role_by_column: dict[str, str] = {}
    for role, name in roles.items():
        if name is None:
            continue
        if not isinstance(name, Hashable):
            raise TypeError(f"{role}= takes one column's name, not a {type(name).__name__}.")
        if name not in frame.columns:
            raise make_unknown_name_error("column", name, frame.columns, f"{role}=")
        if not name:
            raise ValueError(
                f"{role}= names column {name!r}. Rename that column to a non-empty string."
            )

        colliding_ids = frame.attrs.get(COLLIDING_IDS_KEY, {}).get(name)
        if colliding_ids and role in _ID_ROLES:
            raise ValueError(
                f"Column {name!r} holds the ids {format_values(colliding_ids)}, which read as one "
                "number. If they differ, read the file with pandas, that column as str, and pass "
                "the DataFrame."
            )

        first_role = role_by_column.setdefault(name, role)
        if first_role != role and {role, first_role} != {"person", "task"}:
            raise ValueError(
                f"{first_role}= and {role}= both name column {name!r}. Use a separate column for "
                "each."
            )


def validate_table_size(row_count: int, column_count: int, description: str) -> None:
    """Raise `ValueError` if a table of this shape is too large. `description` names the table."""
    if row_count * column_count > MAX_TABLE_CELLS:
        raise ValueError(
            f"{description} needs {row_count:,} rows of {column_count:,} columns, and the limit is "
            f"{MAX_TABLE_CELLS:,} cells. Use fewer persons or columns. With binary choices "
            "(from_picks), a utility that uses only catalog columns needs only one row per item."
        )


def validate_no_blanks(column: pd.Series) -> None:
    """Raise `ValueError` if `column` has a missing value or an empty string."""
    is_blank = column.isna() | (column.dtype.kind not in "biuf" and column.isin([""]))
    if is_blank.any():
        raise ValueError(
            f"Column {column.name!r} is blank in rows "
            f"{format_values(np.flatnonzero(is_blank) + 1)} (counted from 1, below the header). "
            "Fill it in, or remove those rows. In a file, NA, N/A, NaN and NULL count as blank."
        )


def validate_label_spelling(column: pd.Series, labels: pd.Index) -> None:
    """Raise `ValueError` if two of the distinct `labels` are spellings of the same label.

    Labels that differ only in case, Unicode compatibility form or a final period are allowed if
    `column` is categorical.
    """
    if labels.dtype.kind != "O":
        return

    normalized_labels = pd.Index([normalize_label(label) for label in labels])
    remedy = "Use one spelling and one type."
    if normalized_labels.is_unique and not isinstance(column.dtype, pd.CategoricalDtype):
        normalized_labels = pd.Index(
            [normalize("NFKC", label).casefold().removesuffix(".") for label in normalized_labels]
        )
        remedy = "Use one spelling. If they do differ, convert the column with astype('category')."

    if normalized_labels.has_duplicates:
        first_duplicate = normalized_labels[normalized_labels.duplicated()][0]
        spellings = labels[normalized_labels == first_duplicate]
        raise ValueError(
            f"Column {column.name!r} spells one label in more than one way: "
            f"{format_values(spellings)}. {remedy}"
        )


def factorize_labels(column: pd.Series) -> tuple[IntArray, pd.Index]:
    """Validate a column of labels, and return each row's code and the sorted distinct labels."""
    validate_no_blanks(column)
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    values = column.astype(column.cat.categories.dtype) if is_categorical else column
    codes, labels = pd.factorize(values, sort=True)
    if labels.dtype.kind == "f" and (labels.to_series() % 1 == 0).all():
        labels = labels.astype(np.int64)
    validate_label_spelling(column, labels)
    return codes, labels


def coerce_booleans(column: pd.Series) -> FloatArray:
    """Return 1 or 0 for the usual spellings of true and false, and NaN for any other value."""
    codes, labels = pd.factorize(column)
    label_values = (
        _BOOLEAN_SPELLINGS.get(normalize_label(label).lower(), np.nan) for label in labels
    )
    return np.array([*label_values, np.nan])[codes]  # a missing value has code -1


def parse_booleans(column: pd.Series, format_tasks: TaskFormatter) -> BoolArray:
    """Parse a column of Booleans, or raise `ValueError` with the tasks of the invalid values."""
    flags = coerce_booleans(column)
    invalid_rows = np.flatnonzero(np.isnan(flags))
    if len(invalid_rows):
        raise ValueError(
            f"Column {column.name!r} must hold 1/0, true/false or yes/no, but holds "
            f"{format_values(column.iloc[invalid_rows].unique())} in {format_tasks(invalid_rows)}. "
            "Recode those values."
        )
    return flags == 1


def parse_weights(column: pd.Series, format_tasks: TaskFormatter) -> FloatArray:
    """Parse a column of finite, non-negative weights, or raise `ValueError`."""
    weights = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    invalid_rows = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(invalid_rows):
        raise ValueError(
            f"Column {column.name!r} must hold weights of 0 or more, but holds "
            f"{format_values(column.iloc[invalid_rows].unique())} in {format_tasks(invalid_rows)}. "
            "Correct them."
        )
    return weights
