"""Contrasts between tastes or segments, and the test of whether their intervals exclude 0."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.matrix_operations import to_dense
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray


@dataclass(frozen=True, eq=False)
class CoefficientDraws:
    """The components' mean coefficients, with draws for their intervals.

    Attributes
    ----------
    point : (component, term)
        The posterior mean, or the point estimate.
    draws : (draw, component, term) or None
        Posterior draws, or draws from an estimate's covariance. None if there is no covariance.
    ci_prob
        The probability of the equal-tailed intervals.
    """

    point: FloatArray
    draws: FloatArray | None
    ci_prob: float

    def to_contrasts(self) -> CoefficientDraws:
        """Subtract the mean over components."""
        draws = None if self.draws is None else self.draws - self.draws.mean(axis=1, keepdims=True)
        return CoefficientDraws(self.point - self.point.mean(axis=0), draws, self.ci_prob)

    def tabulate_utilities(self, rows: FloatArray, value_name: str) -> pd.DataFrame:
        """Tabulate each component's utility of `rows` (row, term), with components varying slowest.

        With draws, the columns `lower` and `upper` follow the column `value_name`.
        """
        table = pd.DataFrame({value_name: (self.point @ rows.T).ravel()})
        if self.draws is None:
            return table
        levels = [(1 - self.ci_prob) / 2, (1 + self.ci_prob) / 2]
        lower, upper = np.hstack(
            [np.quantile(draws @ rows.T, levels, axis=0) for draws in self.draws.swapaxes(0, 1)]
        )
        return table.assign(lower=lower, upper=upper)


def select_supported_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose interval excludes 0, or all rows if `table` has no intervals."""
    if "lower" not in table:
        return table
    return table[(table["lower"] > 0) | (table["upper"] < 0)]


def compute_item_attributes(design: DesignMatrix) -> tuple[pd.Index, FloatArray]:
    """Return the labels of the offered items, and their mean term values (item, term).

    Without an option of utility 0 the level of the utilities is arbitrary, so the values are then
    relative to the average item.
    """
    row_weight = design.weight[offsets_to_group_indices(design.task_offsets)]
    totals = csr_array(
        (row_weight, (design.alt, design.unique_row_index)),
        (len(design.alts), design.unique_row_count),
    )
    item_weight = totals.sum(axis=1)
    item_weight[: int(design.has_outside_option)] = 0
    items = np.flatnonzero(item_weight)
    attributes = to_dense(totals[items] @ design.matrix) / item_weight[items, None]
    if not design.has_zero_utility_option:
        attributes -= attributes.mean(axis=0)
    return design.alts[items], attributes
