"""Parse the cells of a column that holds several values for each item."""

import ast
import json
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from choicezoo.utils.labels import normalize_label

_QUOTED_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ELEMENT_PATTERN = re.compile(rf"{_QUOTED_STRING}|[^\s,]+", re.S)
_LIST_PATTERN = re.compile(r"""\[(.*)\]|\{(.*)\}|c?\((\s*(?:['"].*)?)\)""", re.S)
_LIST_START_PATTERN = re.compile(r"""(\[|\{|c?\()\s*['"{\[]""")
# Evidence that a list's content is nested, partly quoted, abbreviated, or a mapping.
_NOT_FLAT_PATTERN = re.compile(r"""[\[\]{}]|(^|[,(])\s*'|\.\.\.|"\s*:""")
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")
_NULL_LITERALS = {"None", "nan", "NaN", "null", "NULL", "NA"}
_MAX_DISPLAYED_CHARACTERS = 80


class CellParseError(ValueError):
    """A cell cannot be parsed. `parse_cells` prefixes the cause and remedy with its location."""


def parse_cells[T](column: pd.Series, parse_cell: Callable[[Any], T]) -> list[T]:
    """Apply `parse_cell` to each cell of `column`, and name the cell in a parsing error."""
    parsed_cells = []
    for row_index, cell in enumerate(column):
        try:
            parsed_cells.append(parse_cell(cell))
        except CellParseError as error:
            raise ValueError(f"{describe_cell(column, row_index)}, {error}") from None
    return parsed_cells


def describe_cell(column: pd.Series, row_index: int) -> str:
    """Describe the content and location of a cell, for the start of an error message."""
    text = str(column.iloc[row_index])
    if len(text) > _MAX_DISPLAYED_CHARACTERS:
        text = text[:_MAX_DISPLAYED_CHARACTERS] + "..."
    return (
        f"Column {column.name!r} holds {text!r} in row {row_index + 1} "
        "(counted from 1, below the header)"
    )


def get_cell_strings(cell: Any) -> list[str]:
    """Return the elements of a collection, or a scalar `cell` itself, as strings without nulls."""
    is_collection = isinstance(cell, list | tuple | set | frozenset | np.ndarray)
    values = list(cell) if is_collection else [cell]
    if not all(pd.api.types.is_scalar(value) for value in values):
        raise CellParseError(
            "which is nested. Make each cell a flat list, such as of each record's name."
        )

    values = [value for value in values if not pd.isna(value)]
    if not all(isinstance(value, str | Real | np.bool_) for value in values):
        raise CellParseError("which is neither text nor numbers. Convert it to text.")
    return list(map(normalize_label, values))


def parse_list_text(text: str) -> str | list[str]:
    """Parse a list as Python, NumPy, JSON or R print it, or return a string that needs splitting.

    A list without quotes, such as [egg, flour], is returned as a string without its brackets and
    nulls. Only individual string literals are evaluated.
    """
    if text in ("set()", "character(0)"):
        return []

    list_match = _LIST_PATTERN.fullmatch(text)
    if list_match:
        content = list_match[1] or list_match[2] or list_match[3] or ""
        elements = [
            element
            for element in _ELEMENT_PATTERN.findall(content)
            if element not in _NULL_LITERALS
        ]
        if all(
            re.fullmatch(_QUOTED_STRING, element, re.S) or _NUMBER_PATTERN.fullmatch(element)
            for element in elements
        ):
            return list(map(_parse_literal, elements))
        if not _NOT_FLAT_PATTERN.search(content):
            return ",".join(
                element for element in content.split(",") if element.strip() not in _NULL_LITERALS
            )

    # "[rec]|[adult]" is not a malformed list, but two tags that contain brackets.
    if _LIST_START_PATTERN.match(text) or (list_match and not re.search(r"[\]}]", text[:-1])):
        raise CellParseError(
            "which starts as a list but is truncated, nested or wrongly quoted. Save each cell as "
            "a flat list, or save the table as Parquet."
        )
    return text


def _parse_literal(literal: str) -> str:
    """Return the text of a number, or of a quoted string with JSON or Python escapes."""
    if _NUMBER_PATTERN.fullmatch(literal):
        return normalize_label(float(literal)) if "." in literal else literal
    if "\\" not in literal:
        return literal[1:-1]
    try:
        return str(json.loads(literal))
    except ValueError:
        try:
            return str(ast.literal_eval(literal))
        except SyntaxError, ValueError:
            raise CellParseError("which has an invalid backslash escape. Correct it.") from None
