"""Extract indicator attributes from a column of tags."""

import re
from typing import Any

import pandas as pd

from choicezoo.attributes.indicators import IndicatorBuilder
from choicezoo.attributes.list_cells import (
    CellParseError,
    describe_cell,
    get_cell_strings,
    parse_cells,
    parse_list_text,
)
from choicezoo.data.read_table import TableLike

_SEPARATORS = ("|", ";", ",", "\n", "\t")
# These characters may either separate two tags or be part of one.
_AMBIGUOUS_SEPARATORS = ("/", "\u00b7", "\u2022", "\u3001", "\uff0c")
_PARENTHESIZED_TEXT = r"\([^()]*\)"


def from_tags(
    items: TableLike,
    column: str,
    *,
    sep: str | None = None,
    prefix: str | None = None,
    min_count: int = 1,
    most: int | None = None,
    like: TableLike | None = None,
) -> pd.DataFrame:
    """Add a 0/1 indicator column for each tag in a column of an item table.

    Case and spacing are ignored. A tag gets no column if it is on every item, or on exactly the
    same items as another tag.

    Parameters
    ----------
    items : pandas.DataFrame, str or path-like
        The table with one row per item, or the path of its file.
    column : str
        The column of tags. A cell is a list, an array, a list serialized as text, or tags joined by
        ``sep``. A blank cell has no tags.
    sep : str, optional
        The text between two tags. By default it is the one separator that the column uses, among
        ``|``, ``;``, ``,``, newline and tab. A separator in parentheses or double quotes is part of
        its tag.
    prefix : str, optional
        The start of each new column name, by default ``column`` followed by an underscore. No
        existing column may start with it.
    min_count : int, default 1
        The minimum number of items that must have a tag.
    most : int, optional
        The maximum number of new columns. The most frequent tags are kept, with ties broken
        alphabetically. By default there is no limit.
    like : pandas.DataFrame, str or path-like, optional
        The result of an earlier call with the same ``prefix``. The new columns are then exactly
        that table's, whatever their counts.

    Returns
    -------
    pandas.DataFrame
        A copy of ``items`` with one ``int8`` column appended per tag.

    Raises
    ------
    ValueError
        If the separator is ambiguous, a cell cannot be parsed, no tag remains, or there would be
        more than 1,999 new columns.

    Warns
    -----
    AttributesWarning
        If some tags get no column, or different spellings are merged into one.

    Examples
    --------
    >>> import pandas as pd
    >>> import choicezoo as cz
    >>> films = pd.DataFrame({"genres": ["Comedy|Drama", "drama | Film Noir", None, "Comedy"]})
    >>> list(cz.attributes.from_tags(films, "genres", prefix="g_"))
    ['genres', 'g_comedy', 'g_drama', 'g_film_noir']
    """
    if sep is not None and (not isinstance(sep, str) or not sep):
        raise ValueError(f"sep= is the text between two tags, such as '|', not {sep!r}.")
    builder = IndicatorBuilder.from_arguments(items, column, prefix, min_count, most, like)

    tag_column = builder.table[column]
    cells = parse_cells(tag_column, _parse_tag_cell)
    unsplit_texts = {row: cell for row, cell in enumerate(cells) if isinstance(cell, str)}
    sep = sep or _detect_separator(tag_column, unsplit_texts)
    item_tags = [_split_tags(cell, sep) if isinstance(cell, str) else cell for cell in cells]
    return builder.add_indicator_columns(item_tags, "tags")


def _parse_tag_cell(cell: Any) -> str | list[str]:
    """Return the tags of `cell`, or a string that must still be split at the separator."""
    if isinstance(cell, str):
        return parse_list_text(cell.strip())
    if isinstance(cell, float) and cell % 1 > 0:
        raise CellParseError(
            "which is a fraction. If the file has numbered tags such as 3,14, read it with "
            "pandas.read_csv(dtype=str) and pass the DataFrame."
        )
    return get_cell_strings(cell)


def _detect_separator(column: pd.Series, text_by_row: dict[int, str]) -> str:
    """Return the only separator that occurs outside parentheses and quotes, or "|" if none does."""
    unprotected_texts = {
        row: re.sub(rf'{_PARENTHESIZED_TEXT}|(?:^|(?<=[|;,\n\t])) *"[^"]*"', "", text)
        for row, text in text_by_row.items()
    }

    def find_first_rows(separators: tuple[str, ...]) -> dict[str, int]:
        first_rows = {}
        for separator in separators:
            for row, text in unprotected_texts.items():
                if separator in text:
                    first_rows[separator] = row
                    break
        return first_rows

    separator_rows = find_first_rows(_SEPARATORS)
    if len(separator_rows) > 1:
        occurrences = ", and ".join(
            f"{separator!r} in row {row + 1}" for separator, row in separator_rows.items()
        )
        raise ValueError(
            f"{describe_cell(column, max(separator_rows.values()))}. The separator is ambiguous: "
            f"the column has {occurrences}. Pass sep= with the one that separates tags, or use one "
            "throughout."
        )
    if separator_rows:
        return next(iter(separator_rows))

    ambiguous_rows = find_first_rows(_AMBIGUOUS_SEPARATORS)
    if ambiguous_rows:
        separator, row = next(iter(ambiguous_rows.items()))
        raise ValueError(
            f"{describe_cell(column, row)}. The separator is ambiguous: {separator!r} may join two "
            f"tags or be part of one. Pass sep={separator!r} to split there, or sep='|' to treat "
            "each cell as one tag."
        )
    return "|"


def _split_tags(text: str, sep: str) -> list[str]:
    """Split `text` at each `sep` that is outside parentheses and outside a double-quoted tag."""
    separator_pattern = re.escape(sep.strip() if sep.strip() in _SEPARATORS else sep)
    quoted_tag_pattern = rf' *"([^"]*)" *(?={separator_pattern}|$)'
    unquoted_tag_pattern = rf"((?:{_PARENTHESIZED_TEXT}|(?!{separator_pattern}).)*)"
    pattern = rf"(?:{quoted_tag_pattern}|{unquoted_tag_pattern})(?:{separator_pattern}|$)"
    return [
        quoted_tag or unquoted_tag for quoted_tag, unquoted_tag in re.findall(pattern, text, re.S)
    ]
