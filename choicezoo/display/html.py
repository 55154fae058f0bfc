"""Format numbers and DataFrames as strings, and load the Jinja templates that escape them."""

from collections.abc import Mapping
from functools import cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from pandas.api.types import is_bool_dtype, is_numeric_dtype

type ColumnFormats = Mapping[str, str]  # column name -> format specification, such as ".1%"

# Magnitudes in this range are shown without decimals or an exponent. 99.95 rounds to 100.
_MIN_INTEGER_FORMAT_MAGNITUDE = 99.95
_MAX_INTEGER_FORMAT_MAGNITUDE = 1e12


class FormattedTable(NamedTuple):
    """A table of formatted strings. The first column holds the row labels."""

    header: list[str]  # (column,)
    rows: list[list[str]]  # (row, column)
    is_numeric_column: list[bool]  # (column,): numeric columns are right-aligned


def format_number(value: Any, format_spec: str | None = None) -> str:
    """Format a table cell. A missing value is empty, and a Boolean is "yes" or "no".

    The default is three significant digits, because coefficients can be on any scale.
    """
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if value is None or value is pd.NA or (isinstance(value, Real) and value != value):
        return ""
    if not isinstance(value, Real):
        return str(value)
    if format_spec is not None:
        return format(value, format_spec)

    magnitude = abs(float(value))
    if (
        isinstance(value, Integral)
        or magnitude == 0
        or _MIN_INTEGER_FORMAT_MAGNITUDE <= magnitude < _MAX_INTEGER_FORMAT_MAGNITUDE
    ):
        return format(value, "z,.0f")
    return format(value, "#.3g")


def format_table(table: pd.DataFrame, formats: ColumnFormats | None = None) -> FormattedTable:
    """Format every cell and label of `table`. Columns absent from `formats` use the default."""
    format_specs = [(formats or {}).get(name) for name in table.columns]
    rows = [
        [
            _format_label(label),
            *(format_number(value, spec) for value, spec in zip(values, format_specs, strict=True)),
        ]
        for label, *values in table.itertuples(name=None)
    ]
    index_header = ", ".join(str(name) for name in table.index.names if name is not None)
    is_numeric = [is_numeric_dtype(dtype) and not is_bool_dtype(dtype) for dtype in table.dtypes]
    return FormattedTable(
        [index_header, *map(_format_label, table.columns)], rows, [False, *is_numeric]
    )


def _format_label(label: Any) -> str:
    """Format an index label, joining the levels of a MultiIndex with commas."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


@cache
def get_template_environment(*packages: str) -> Environment:
    """Return an autoescaping Jinja environment for the templates of `packages` and of this one."""
    return Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, __package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
