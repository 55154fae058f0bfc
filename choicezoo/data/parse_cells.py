"""Parse a grid of string cells into typed columns, identically for text files and workbooks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from choicezoo.data.validation import COLLIDING_IDS_KEY
from choicezoo.utils.labels import format_values

_MAX_TITLE_ROWS = 30
_MAX_INT64_DIGITS = 18
_MAX_FLOAT64_DIGITS = 15
_MISSING_VALUE_STRINGS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"]

_INTEGER_PATTERN = r"[+-]?(0|[1-9][0-9]*)"  # excludes "007", which is a label
_DECIMAL_POINT_PATTERN = (
    r"(?i)[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"
)
_DECIMAL_COMMA_PATTERN = _DECIMAL_POINT_PATTERN.replace(r"\.", ",")
_THOUSANDS_PATTERN = r"[+-]?(0|[1-9][0-9]{0,2}([.,][0-9]{3})?)"


def trim_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the cells as strings, without title rows above the header, empty rows or columns."""
    cells = cells.astype("str").fillna("").apply(_normalize_strings)
    is_filled = cells != ""
    rows = np.flatnonzero(is_filled.any(axis=1))
    title_row_count = _count_title_rows(cells.iloc[rows[:_MAX_TITLE_ROWS]])
    rows = rows[title_row_count:]
    return cells.iloc[rows].loc[:, is_filled.iloc[rows].any(axis=0)]


def parse_cells(
    cells: pd.DataFrame, source_name: str, separator: str | None, has_decimals: Sequence[bool] = ()
) -> pd.DataFrame:
    """Parse string cells, whose first row is the header, into a DataFrame with inferred dtypes.

    `source_name` names the file in error messages. `separator` is None for a workbook, whose
    decimal mark is a point. `has_decimals` flags a workbook's columns that hold non-integer cells
    of numeric type.
    """
    if len(cells) < 2:
        return pd.DataFrame()

    names = list(cells.iloc[0])
    if 2 * names.count("") > len(names):
        raise ValueError(
            f"{source_name} starts with {format_values(filter(None, names))}, which leaves most "
            "columns without a name. Start the table with one header row that names its columns."
        )
    body = cells.iloc[1:].reset_index(drop=True)
    body = body.mask(body.isin(_MISSING_VALUE_STRINGS))
    names = [name or f"Unnamed: {index}" for index, name in enumerate(names)]
    text_columns = [
        column.rename(name) for name, (_, column) in zip(names, body.items(), strict=True)
    ]

    has_decimal_commas = separator is not None and _has_decimal_commas(
        text_columns, source_name, separator
    )
    for column, is_decimal in zip(text_columns, has_decimals, strict=False):
        values = column.dropna()
        if (
            not is_decimal
            and _may_group_thousands(values, ".")
            and _suggests_thousands(values, ".")
        ):
            raise _make_thousands_error(values, ".", source_name)

    table = pd.concat(
        [_parse_column(column, has_decimal_commas) for column in text_columns], axis=1
    )
    _validate_no_total_row(table, source_name)

    collisions_by_column = {}
    for text_column, (_, parsed_column) in zip(text_columns, table.items(), strict=True):
        if colliding_strings := _find_colliding_strings(text_column, parsed_column):
            collisions_by_column[text_column.name] = colliding_strings
    if collisions_by_column:
        table.attrs[COLLIDING_IDS_KEY] = collisions_by_column
    return table


def _count_title_rows(top_rows: pd.DataFrame) -> int:
    """Count the mostly empty rows above the header, which is a row without numbers."""
    filled_counts = (top_rows != "").to_numpy().sum(axis=1)
    for index, (_, row) in enumerate(top_rows.iterrows()):
        if 2 * filled_counts[index] > filled_counts.max():
            return 0 if row.str.fullmatch(_DECIMAL_POINT_PATTERN).any() else index
    return 0


def _normalize_strings(column: pd.Series) -> pd.Series:
    """Strip surrounding whitespace, and convert to Unicode normal form NFC."""
    column = column.str.strip()
    return column if column.str.isascii().all() else column.str.normalize("NFC")


def _has_decimal_commas(columns: list[pd.Series], source_name: str, separator: str) -> bool:
    """Infer the decimal mark from numbers, such as 1,5, in which it cannot group thousands.

    Raise `ValueError` for a column in which the mark remains ambiguous.
    """
    decimal_marks: set[str] = set()
    decimal_columns: list[pd.Series] = []
    ambiguous_columns: list[tuple[str, pd.Series]] = []
    for column in columns:
        values = column.dropna()
        for mark, pattern in ((".", _DECIMAL_POINT_PATTERN), (",", _DECIMAL_COMMA_PATTERN)):
            if values.str.contains(mark, regex=False).any() and values.str.fullmatch(pattern).all():
                if _may_group_thousands(values, mark):
                    ambiguous_columns.append((mark, values))
                else:
                    decimal_marks.add(mark)
                    decimal_columns.append(values)

    # A comma as field separator suggests decimal points, and a quoted "1,3" there may be a list.
    is_mark_uncertain = {
        ".": "," in decimal_marks or (separator != "," and not decimal_marks),
        ",": separator == ",",
    }
    for mark, values in ambiguous_columns:
        if mark == "," and decimal_marks != {","}:
            continue  # the column stays text
        # Decimals rarely all end in 0, unless the file pads every decimal to 3 digits.
        is_rounded = (
            separator != ","
            and _select_values_with_mark(values, mark).str.endswith("0").all()
            and not any((column.str[-4] == mark).all() for column in decimal_columns)
        )
        if is_mark_uncertain[mark] or is_rounded or _suggests_thousands(values, mark):
            raise _make_thousands_error(values, mark, source_name)
    return decimal_marks == {","}


def _select_values_with_mark(values: pd.Series, mark: str) -> pd.Series:
    return values[values.str.contains(mark, regex=False)]


def _may_group_thousands(values: pd.Series, mark: str) -> bool:
    """Return whether `values` are numbers in which `mark` occurs, always before 3 last digits."""
    marked_values = _select_values_with_mark(values, mark)
    number_pattern = _DECIMAL_POINT_PATTERN if mark == "." else _DECIMAL_COMMA_PATTERN
    return bool(
        len(marked_values)
        and marked_values.str.fullmatch(_THOUSANDS_PATTERN).all()
        and values.str.fullmatch(number_pattern).all()
    )


def _suggests_thousands(values: pd.Series, mark: str) -> bool:
    """Return whether this column alone is evidence that `mark` is a thousands separator.

    A program that pads 1.25 to 1.250 would also pad 950, and 950 is nearer to 1255 than to 1.255.
    """
    marked_values = _select_values_with_mark(values, mark)
    integers = values.drop(marked_values.index).astype(float).abs()
    decimals = marked_values.str.replace(",", ".").astype(float).abs()
    if integers.empty:
        return False
    is_nearer_to_thousands = integers.max() >= 10 and integers.median() > decimals.median()
    return bool(marked_values.str.endswith("0").any() or is_nearer_to_thousands)


def _make_thousands_error(values: pd.Series, mark: str, source_name: str) -> ValueError:
    examples = format_values(_select_values_with_mark(values, mark).unique(), 3)
    return ValueError(
        f"Column {values.name!r} of {source_name} holds {examples}, where {mark!r} may mark "
        "decimals or thousands. Save it without thousands separators, or read it with pandas, "
        "passing decimal= and thousands=, and pass the DataFrame."
    )


def _parse_column(column: pd.Series, has_decimal_commas: bool) -> pd.Series:
    """Convert strings to integers, floats or Booleans if all parse, or return them unchanged."""
    values = column.dropna()
    is_complete = len(values) == len(column)

    if len(values) and values.str.fullmatch(_INTEGER_PATTERN).all():
        max_digits = _MAX_INT64_DIGITS if is_complete else _MAX_FLOAT64_DIGITS
        if values.str.lstrip("+-").str.len().max() > max_digits:
            return column  # a long id, whose last digits a numeric dtype would lose
        integers = column.str.lstrip("+").astype("int64[pyarrow]")
        return integers.astype(np.int64 if is_complete else float)

    float_pattern = _DECIMAL_COMMA_PATTERN if has_decimal_commas else _DECIMAL_POINT_PATTERN
    if values.str.fullmatch(float_pattern).all():
        return column.str.replace(",", ".").astype("float64[pyarrow]").astype(float)

    if values.str.fullmatch("(?i)true|false").all():
        booleans = column.str.lower() == "true"
        return booleans if is_complete else booleans.astype("boolean").mask(column.isna())
    return column


def _find_colliding_strings(strings: pd.Series, numbers: pd.Series) -> list[str]:
    """Return one set of distinct strings that were parsed as the same number, or an empty list.

    1.1 and 1.10 are equal as prices, but distinct as ids.
    """
    if numbers.dtype.kind != "f" or not strings.str.contains(r"[.,][0-9]*[1-9]0+$").any():
        return []
    number_per_string = numbers[~strings.duplicated()]
    smallest_collision = number_per_string[number_per_string.duplicated()].min()
    return list(strings[number_per_string.index[number_per_string == smallest_collision]])


def _validate_no_total_row(table: pd.DataFrame, source_name: str) -> None:
    """Reject a last row of column totals, which would be read as another item or person."""
    if len(table) < 3 or not table.iloc[-1].astype(str).str.match("(?i)(grand )?total|sum$").any():
        return
    numbers = table.select_dtypes("number")
    last_row = numbers.iloc[-1].to_numpy(float)
    is_column_sum = np.isclose(numbers.iloc[:-1].sum().to_numpy(float), last_row)
    exceeds_other_rows = last_row > numbers.iloc[:-1].max().to_numpy(float)
    if (is_column_sum & exceeds_other_rows).any():
        raise ValueError(f"The last row of {source_name} holds totals. Remove it.")
