"""Convert a file path, or another library's table, to a pandas DataFrame."""

import os
import shutil
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, runtime_checkable

import duckdb
import pandas as pd
from pyarrow import ArrowException
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from choicezoo.data.parse_cells import parse_cells, trim_cells
from choicezoo.utils.labels import format_values


@runtime_checkable
class SupportsToPandas(Protocol):
    """An object that converts itself to pandas, such as a polars DataFrame or an Arrow table."""

    def to_pandas(self) -> Any: ...


type TableLike = pd.DataFrame | SupportsToPandas | str | os.PathLike[str]

_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_CSV_OPTIONS = """header = false, all_varchar = true, quote = '"', escape = '"', comment = ''"""
_SNIFF_QUERY = f"SELECT SkipRows, Delimiter, len(Columns) FROM sniff_csv(?, {_CSV_OPTIONS})"
_READ_QUERY = (
    f"FROM read_csv(?, skip = ?, {_CSV_OPTIONS}, hive_partitioning = false, store_rejects = true)"
)
# The first rejected line that contains more than whitespace and separators.
_REJECTED_LINE_QUERY = r"""
    SELECT line, csv_line, error_message FROM reject_errors
    WHERE regexp_matches(csv_line, '[^\s,;]') ORDER BY line LIMIT 1
"""


def read_table(table: TableLike) -> pd.DataFrame:
    """Return a new DataFrame with a default index. Named index levels become columns.

    Modifying the result does not modify `table`.
    """
    if isinstance(table, str | os.PathLike):
        table = _read_file(Path(table).expanduser())
    elif isinstance(table, SupportsToPandas):
        table = table.to_pandas()
    if not isinstance(table, pd.DataFrame):
        raise TypeError(
            f"A table is a pandas or polars DataFrame or a path, not {type(table).__name__}. "
            "Convert it first, or collect() a lazy frame."
        )

    duplicate_columns = table.columns[table.columns.duplicated()]
    if len(duplicate_columns):
        raise ValueError(
            f"The table has more than one column {duplicate_columns[0]!r}. Rename or drop one."
        )
    named_levels = [name for name in table.index.names if name is not None and name not in table]
    if named_levels:
        table = table.reset_index(named_levels)
    if table.empty:
        raise ValueError("The table has no rows.")
    return table.reset_index(drop=True)


def _read_file(path: Path) -> pd.DataFrame:
    """Read Parquet, a workbook or delimited text, according to the suffix of `path`."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}.")
    suffix = path.suffix.lower()
    try:
        if suffix in {".parquet", ".pq"}:
            return pd.read_parquet(path)
        return _read_workbook(path) if suffix in _WORKBOOK_SUFFIXES else _read_text(path)
    except UnicodeDecodeError:
        raise ValueError(
            f"{path.name} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8'), or read it "
            "yourself and pass the DataFrame."
        ) from None
    except (ArrowException, CalamineError, duckdb.Error) as error:
        raise ValueError(
            f"Cannot read {path.name} as a table. Check that it is complete, that its extension "
            f"matches its format, and that its quotes are closed. {str(error).splitlines()[0]}"
        ) from None


def _read_workbook(path: Path) -> pd.DataFrame:
    """Read the first visible sheet that has at least two rows and two columns."""
    with CalamineWorkbook.from_path(path) as workbook:
        visibility = {sheet.name: sheet.visible for sheet in workbook.sheets_metadata}
    visible_names = [
        name for name, state in visibility.items() if state == SheetVisibleEnum.Visible
    ]
    with pd.ExcelFile(path, engine="calamine") as file:
        raw_sheets = {
            name: pd.read_excel(file, name, header=None, dtype=object, na_filter=False)
            for name in file.sheet_names  # worksheets only, without chart sheets
            if name in visible_names
        }
    sheets = {name: trim_cells(cells) for name, cells in raw_sheets.items() if not cells.empty}
    sheets = {name: cells for name, cells in sheets.items() if not cells.empty}

    hidden_names = [name for name in visibility if name not in visible_names]
    if hidden_names and all(min(cells.shape) < 2 for cells in sheets.values()):
        raise ValueError(
            f"No visible sheet of {path.name} holds a table, and the hidden sheets "
            f"{format_values(hidden_names)} are not read. Unhide one, or read it with "
            "pandas.read_excel and pass the DataFrame."
        )
    if not sheets:
        return pd.DataFrame()

    # Sheets with one row or one column, such as a cover sheet, sort last.
    sheet_name, *other_names = sorted(sheets, key=lambda name: min(sheets[name].shape) < 2)
    sheet = sheets[sheet_name]
    same_header_names = [
        name for name in other_names if {*sheets[name].iloc[0]} == {*sheet.iloc[0]}
    ]
    if same_header_names:
        raise ValueError(
            f"Sheets {sheet_name!r} and {same_header_names[0]!r} of {path.name} have the same "
            "columns. Put the rows on one sheet, or read the one you mean with pandas.read_excel "
            "and pass the DataFrame."
        )

    # A cell of numeric type has no thousands separator, whatever its display format.
    has_decimals = [float in set(map(type, raw_sheets[sheet_name][column])) for column in sheet]
    return parse_cells(sheet, f"{path.name} (sheet {sheet_name!r})", None, has_decimals)


def _read_text(path: Path) -> pd.DataFrame:
    """Read delimited UTF-8 text, detecting the separator, title lines and decimal mark."""
    # DuckDB reads a copy, because it rejects mixed line endings and treats [ ] in a path as a glob.
    with TemporaryDirectory() as directory, duckdb.connect() as connection:
        copy_path = Path(directory, "table.csv")
        with (
            path.open(encoding="utf-8-sig") as source,
            copy_path.open("w", encoding="utf-8") as target,
        ):
            lines = (line for line in source if line.strip() and not line.startswith("sep="))
            first_line = next(lines, "")
            target.write(first_line)
            shutil.copyfileobj(source, target)

        title_line_count, separator = _detect_dialect(connection, copy_path)
        query_parameters = [str(copy_path), title_line_count]
        cells = connection.sql(_READ_QUERY, params=query_parameters).to_arrow_table().to_pandas()
        rejected_line = connection.execute(_REJECTED_LINE_QUERY).fetchone()

    if rejected_line:
        line_number, line_text, cause = rejected_line
        raise ValueError(
            f"Line {line_number} of {path.name} does not fit the table: "
            f"{line_text.strip()[:100]!r}. {cause.rstrip('.')}. Remove notes, quote text that "
            "holds the separator, and give every line the same number of fields."
        )
    if cells.shape[1] == 1 and any(candidate in first_line for candidate in ",;\t"):
        raise ValueError(
            f"The lines of {path.name} do not split into columns. Close every quote that opens a "
            "field, and use one separator throughout."
        )
    return parse_cells(trim_cells(cells), path.name, separator)


def _detect_dialect(connection: duckdb.DuckDBPyConnection, path: Path) -> tuple[int, str]:
    """Return the number of title lines to skip, and the field separator.

    The lines that DuckDB would skip count as titles only if they have too few fields to be rows.
    """
    try:
        [(skip_count, separator, column_count)] = connection.execute(
            _SNIFF_QUERY, [str(path)]
        ).fetchall()
    except duckdb.InvalidInputException:  # the subsequent read reports the invalid line
        return 0, ","
    with path.open(encoding="utf-8") as file:
        are_titles = all(
            2 * line.count(separator) < column_count - 1 for line in islice(file, skip_count)
        )
    return skip_count if are_titles else 0, separator
