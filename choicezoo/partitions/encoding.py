"""Fit the formula encoder that the full data would give, without loading them all.

A formula learns its factor levels from the data, and a few tasks suffice to contain every level.
The identified terms follow from the second moments, which are additive over files.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype, union_categoricals

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design import formula
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import MAX_TERMS, FormulaEncoder
from choicezoo.design.formula_inputs import validate_formula_columns
from choicezoo.design.identification import find_identified_columns
from choicezoo.design.matrix_operations import compute_column_extrema
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray


class ColumnMoments(NamedTuple):
    """Statistics of all model matrix columns, identified or not, that can be merged over files.

    Attributes
    ----------
    total_weight
        The sum of the task weights.
    cross_products : (column, column)
        `gram` times `total_weight`.
    extrema : (2, column)
        The minimum and the maximum of each column.
    robust_cross_products : (column, column)
        As `cross_products`, with each file's outliers discounted.
    """

    total_weight: float
    cross_products: FloatArray
    extrema: FloatArray
    robust_cross_products: FloatArray

    @classmethod
    def from_design(cls, design: DesignMatrix) -> ColumnMoments:
        """Compute the statistics of one file's `design`."""
        total_weight = float(design.weight.sum())
        extrema = np.array(compute_column_extrema(design.matrix))
        cross_products = design.gram * total_weight
        robust_cross_products = design.robust_moments.gram * total_weight
        return cls(total_weight, cross_products, extrema, robust_cross_products)

    def merge_moments(self, other: ColumnMoments) -> ColumnMoments:
        """Return the statistics of the union of both sets of files."""
        extrema = np.sort(np.vstack([self.extrema, other.extrema]), axis=0)[[0, -1]]
        cross_products = self.cross_products + other.cross_products
        robust_cross_products = self.robust_cross_products + other.robust_cross_products
        return ColumnMoments(
            self.total_weight + other.total_weight, cross_products, extrema, robust_cross_products
        )

    @property
    def gram(self) -> FloatArray:
        """The `DesignMatrix.gram` of the merged files."""
        return self.cross_products / self.total_weight


def validate_partitioned_formula(utility: str, data: ChoiceData) -> None:
    """Raise `ValueError` for a factor whose state or levels depend on all rows at once."""
    for term in formula.parse_utility(utility, data.attributes)[0]:
        for factor in term.factors:
            if formula.has_stateful_transform(factor):
                raise ValueError(
                    f"{factor.expr} learns from all rows at once, and partitions are read one at a "
                    "time. Write the constants explicitly, as in I((x - 30) / 10) or x + I(x ** 2)."
                )
            if formula.has_inferred_levels(factor):
                raise ValueError(
                    f"The levels of {factor.expr} may differ from file to file. List them with "
                    "levels=, or store the factor as a column."
                )


def select_tasks_covering_levels(data: ChoiceData, utility: str, base: Any) -> ChoiceData:
    """Select a few tasks that together contain every level of every factor in `utility`.

    At most `MAX_TERMS + 1` levels of a factor are covered, which is enough for the encoder to
    reject it as too large.
    """
    tasks = data.tasks
    parsed_formula, column_names = formula.parse_utility(utility, data.attributes)
    validate_formula_columns(column_names, data)
    references = formula.get_column_references(parsed_formula)
    alt_aliases = ("alt", tasks.roles.alt)

    task = offsets_to_group_indices(tasks.task_offsets)[tasks.inside_rows]
    alt = tasks.alt[tasks.inside_rows]
    compared_labels = [
        reference.label for reference in references if reference.column in alt_aliases
    ]
    named_alts = get_label_indices([base, *compared_labels], tasks.alts)

    is_selected = np.zeros(len(tasks.person), bool)
    is_selected[tasks.weight.argmax()] = True
    is_selected[task[_find_first_occurrences(alt)]] = True
    # Alternatives that `base` or the formula names are covered even beyond the limit on levels.
    is_selected[task[_find_first_occurrences(np.where(np.isin(alt, named_alts), alt, -1))]] = True
    # The table also has the labels of alternatives that are never available.
    first_table_rows = _find_first_occurrences(data.table[tasks.roles.alt])
    is_selected[tasks.task_of_table_row[first_table_rows]] = True

    explicit_factors = {
        reference.column for reference in references if reference.context == "factor"
    }
    for name in column_names:
        if name in alt_aliases:
            continue
        column = data.column(name, "the utility").iloc[tasks.inside_rows]
        if name in explicit_factors or not is_numeric_dtype(column):
            is_selected[task[_find_first_occurrences(column)]] = True
    return data._select_tasks(is_selected)


def _find_first_occurrences(values: Any) -> IntArray:
    """Return the index of the first occurrence of each of the first `MAX_TERMS + 1` values."""
    return np.flatnonzero(~pd.Series(values).duplicated())[: MAX_TERMS + 1]


def concatenate_partitions(partitions: Sequence[ChoiceData]) -> ChoiceData:
    """Concatenate `partitions` as if their files had been read as one table."""
    table = pd.concat([partition.table for partition in partitions], ignore_index=True)
    for name in table:
        columns = [partition.table[name] for partition in partitions]
        if all(isinstance(column.dtype, pd.CategoricalDtype) for column in columns):
            table[name] = union_categoricals(columns, ignore_order=True)

    catalog = None
    if partitions[0].catalogue is not None:
        catalog = pd.concat([partition.catalogue for partition in partitions])
        catalog = catalog[~catalog.index.duplicated()]
    return ChoiceData.from_prepared_table(table, catalog, partitions[0].tasks.roles)


def find_identified_columns_from_moments(
    encoder: FormulaEncoder, full_design: DesignMatrix, moments: ColumnMoments
) -> IntArray:
    """Return the indices of the columns of `full_design` that all files together identify."""
    # `find_identified_columns` reads only column magnitudes from `matrix`, so the extrema suffice.
    summary_design = replace(full_design, matrix=moments.extrema)
    vars(summary_design)["gram"] = moments.gram

    column_indices = find_identified_columns(
        summary_design, encoder.spec, encoder.reference_ranks, False, encoder.utility
    )
    if not len(column_indices):
        raise ValueError(
            "The utility has no term that can be identified. Add an attribute or 'alt'."
        )
    return column_indices
