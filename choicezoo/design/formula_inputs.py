"""Collect the data columns that a formula reads, and validate their types and values."""

from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from pandas.api.types import is_numeric_dtype

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.numeric_text import is_numeric_text
from choicezoo.data.validation import TaskFormatter, validate_label_spelling, validate_table_size
from choicezoo.design import formula
from choicezoo.design.formula import ColumnReference
from choicezoo.utils.labels import (
    format_values,
    get_label_indices,
    make_unknown_name_error,
    normalize_label,
)
from choicezoo.utils.typing import IntArray

_INDICATOR_PRECHECK_ROWS = 100  # tested first, which rules out most columns cheaply
_MAX_EXACT_FLOAT_INTEGER = 2**53


@dataclass(frozen=True, eq=False)
class FormulaInputs:
    """The table on which a formula is evaluated.

    Attributes
    ----------
    frame
        The columns that the formula reads.
    frame_row_index : (row,)
        For each sorted row of the tasks, its index into `frame`. The index of an outside option is
        `len(frame)`.
    describe_rows
        A function that describes rows of `frame` for an error message.
    """

    frame: pd.DataFrame
    frame_row_index: IntArray
    describe_rows: TaskFormatter

    @classmethod
    def from_data(cls, column_names: list[str], data: ChoiceData, training_alts: pd.Index) -> Self:
        """Collect `column_names` from `data`, with one row per available inside alternative.

        Binary data whose catalog has all of `column_names` get one row per item instead. The
        categories of the `alt` column start with `training_alts`.
        """
        tasks = data.tasks
        roles = tasks.roles
        catalog = pd.DataFrame(index=tasks.alts) if data.catalogue is None else data.catalogue
        alt_aliases = ("alt", roles.alt)
        for name in {roles.choice, roles.worst} & set(column_names):
            raise ValueError(
                f"The utility contains {name!r}, which is the choice itself. Remove it."
            )
        validate_formula_columns(column_names, data)

        is_item_level = tasks.is_binary and all(
            name in alt_aliases or name in catalog for name in column_names
        )
        alt = np.arange(len(tasks.alts)) if is_item_level else tasks.alt[tasks.inside_rows]
        table_rows = tasks.rows[tasks.inside_rows]
        validate_table_size(len(alt), len(column_names), "The utility")

        def describe_rows(frame_rows: IntArray) -> str:
            alt_labels = format_values(tasks.alts[np.unique(alt[frame_rows])])
            if is_item_level:
                return f"{roles.alt} = {alt_labels}"
            task_labels = roles.make_task_formatter(data.table)(table_rows[frame_rows])
            return (
                task_labels if tasks.is_binary else f"{task_labels}, for {roles.alt} {alt_labels}"
            )

        columns = {}
        is_table_order = np.array_equal(table_rows, np.arange(len(data.table)))
        for name in column_names:
            if name in alt_aliases:
                new_alts = tasks.alts[get_label_indices(tasks.alts, training_alts) < 0]
                alts = training_alts.append(new_alts)
                labels = pd.Categorical.from_codes(get_label_indices(tasks.alts, alts)[alt], alts)
                column = pd.Series(labels)
            elif name in catalog:
                column = catalog[name].iloc[alt]
            else:
                column = data.table[name] if is_table_order else data.table[name].iloc[table_rows]
            column = column.reset_index(drop=True).rename(name)
            columns[name] = _prepare_column(column, describe_rows)
        frame = pd.DataFrame(columns, index=pd.RangeIndex(len(alt)), copy=False)

        frame_row_index = np.full(len(tasks.alt), len(alt))
        frame_row_index[tasks.inside_rows] = tasks.alt if is_item_level else np.arange(len(alt))
        return cls(frame, frame_row_index, describe_rows)

    def validate_reference(self, reference: ColumnReference) -> None:
        """Reject text that would become a factor by accident, or fail to match through a typo."""
        column = self.frame[reference.column]
        if is_numeric_dtype(column):
            if isinstance(reference.label, str):
                raise ValueError(
                    f"The utility compares column {reference.column!r}, which holds numbers, with "
                    f"the text {reference.label!r}. Remove the quotes."
                )
            return

        labels = pd.Index(column.unique().tolist())
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        validate_label_spelling(column, labels)

        is_used_as_label = reference.context == "factor" or isinstance(reference.label, str)
        if not is_used_as_label and has_numeric_text(column):
            quoted_name = _quote_name(reference.column)
            raise self.make_non_numeric_error(
                reference.column, f", or write C({quoted_name}) for a factor"
            )
        if reference.context == "number" and not is_categorical:
            raise self.make_non_numeric_error(reference.column, ", or use it as a factor")

    def make_non_numeric_error(self, name: str, alternative_remedy: str = "") -> ValueError:
        """Create the error for text in the column `name`, where numbers are required."""
        column = self.frame[name]
        invalid_rows = np.flatnonzero(pd.to_numeric(column.astype(object), errors="coerce").isna())
        if not len(invalid_rows):
            invalid_rows = np.arange(len(column))
        return ValueError(
            f"Column {name!r} holds text in place of numbers: "
            f"{format_values(column.iloc[invalid_rows].unique())} in "
            f"{self.describe_rows(invalid_rows)}. Convert it to plain numbers, with no units or "
            f"thousands separators{alternative_remedy}."
        )

    def match_levels(self, name: str, levels: list[Any]) -> None:
        """Convert the factor `name` in place to the training `levels`, and reject unknown levels.

        The types can differ: 1 and 2 are read as text from a file that also contains "none".
        """
        codes, labels = pd.factorize(self.frame[name])
        level_indices = get_label_indices(labels, levels)[codes]
        invalid_rows = np.flatnonzero(level_indices < 0)
        if len(invalid_rows):
            raise ValueError(
                f"Column {name!r} holds "
                f"{format_values(self.frame[name].iloc[invalid_rows].unique())} in "
                f"{self.describe_rows(invalid_rows)}, which the fitted data lack. Use the levels "
                f"{format_values(levels, 20)}."
            )

        training_levels = pd.Index(levels)
        if is_numeric_dtype(self.frame[name]) != is_numeric_dtype(training_levels):
            if isinstance(self.frame[name].dtype, pd.CategoricalDtype):
                self.frame[name] = pd.Categorical.from_codes(level_indices, training_levels)
            else:
                self.frame[name] = training_levels[level_indices]


def parse_formula(utility: str, data: ChoiceData) -> tuple[SimpleFormula, list[str]]:
    """Call `parse_utility`, with the validation that needs the columns of `data`."""

    def is_quantity(name: str) -> bool:
        if name in ("alt", data.tasks.roles.alt):
            return False
        column = data.column(name, "the utility").dropna()
        return is_numeric_dtype(column) and not column.isin([0, 1]).all()

    formula.parse_utility(utility)  # `get_name_tokens` needs valid syntax
    # Validate the tokens, so that `- typo` suggests the column.
    validate_formula_columns(formula.get_name_tokens(utility), data)
    return formula.parse_utility(utility, data.attributes, is_quantity=is_quantity)


def has_numeric_text(column: pd.Series) -> bool:
    """Return whether `column` holds quantities as text, and would become a factor by accident."""
    if is_numeric_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    labels = column.unique().tolist()
    if all(isinstance(label, Real | Decimal | np.bool_) for label in labels):
        return False
    return is_numeric_text([normalize_label(label) for label in labels])


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def validate_formula_columns(column_names: list[str], data: ChoiceData) -> None:
    """Raise `ValueError` for the first of `column_names` that `data` does not have."""
    valid_names = dict.fromkeys(["alt", *data.table, *data.attributes])
    for name in column_names:
        if name not in valid_names:
            raise make_unknown_name_error("column", name, valid_names, "the utility")


def _prepare_column(column: pd.Series, describe_rows: TaskFormatter) -> pd.Series:
    """Reject missing values and dates, and convert `column` to the dtype that a formula needs."""
    missing_rows = np.flatnonzero(column.isna())
    if len(missing_rows):
        # The errors of person-level formulas edit this message by its exact text.
        raise ValueError(
            f"Column {column.name!r} has missing values in {describe_rows(missing_rows)}. Fill "
            "them in (0 where an attribute does not apply), mark those rows unavailable, or remove "
            "those tasks."
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype):
        raise ValueError(
            f"Column {column.name!r} holds dates or durations. Convert it to numbers, such as "
            "minutes, or to text labels for a factor."
        )
    if not is_numeric_dtype(column):
        labels = column.unique()
        if not all(isinstance(label, Real | Decimal | np.bool_) for label in labels):
            return column.astype("str")

    # Floats avoid integer overflow. Indicators must be integers for & and |, and long ids must
    # remain integers to keep all their digits.
    values = column.astype(float)
    if values[:_INDICATOR_PRECHECK_ROWS].isin([0, 1]).all() and values.isin([0, 1]).all():
        return values.astype(np.int64)
    if column.dtype.kind in "iu" and values.abs().max() > _MAX_EXACT_FLOAT_INTEGER:
        return column
    return values
