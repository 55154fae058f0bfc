"""Select the fitted rows that define a column's levels, without structural zeros and outliers."""

import numpy as np

from choicezoo.postestimation.columns.applicability import (
    find_inapplicable_labels,
    get_inside_mask,
    is_alternative_indicator,
    is_binary_column,
    read_numeric_column,
    summarize_column,
)
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values
from choicezoo.utils.typing import BoolArray, FloatArray
from choicezoo.utils.warnings import issue_warning

_BULK_QUANTILES = (0.1, 0.9)
# The largest gap between adjacent values, as a multiple of the range of those nearer the bulk.
_MAX_RELATIVE_GAP = 5


def get_level_mask(problem: Problem, name: str) -> BoolArray:
    """Return, by row, whether column `name` applies. In an alternative's dummy, 0 is a level."""
    data = problem.data
    mask = get_inside_mask(data)
    if not is_alternative_indicator(problem, name):
        mask &= ~data.tasks.alts.isin(find_inapplicable_labels(problem, name))
    return mask[data.tasks.alt]


def get_outlier_mask(problem: Problem, name: str) -> BoolArray:
    """Return, by row, whether a value is far from all others and never chosen, and warn of any.

    A missing-value code such as 999 barely affects the fit, but would set the column's range.
    """
    data = problem.data
    tasks = data.tasks
    if (
        name in problem.encoder.factor_columns
        or summarize_column(problem, name) is None
        or is_binary_column(problem, name)
    ):
        return np.zeros(len(tasks.alt), bool)

    values = read_numeric_column(data, name)
    is_level = get_level_mask(problem, name)
    low, high = np.quantile(values[is_level], _BULK_QUANTILES, method="nearest")
    if tasks.chosen is not None:
        chosen_rows = (tasks.task_offsets[:-1] + tasks.chosen)[tasks.chosen >= 0]
        chosen_values = values[chosen_rows[is_level[chosen_rows]]]
        low = chosen_values.min(initial=low)
        high = chosen_values.max(initial=high)
    if low == high:
        return np.zeros(len(values), bool)

    high = _extend_range(low, high, values[is_level])
    low = -_extend_range(-high, -low, -values[is_level])
    is_outlier = is_level & ((values < low) | (values > high))
    if is_outlier.any():
        issue_warning(
            f"Column {name!r} holds {format_values(np.unique(values[is_outlier]))} in "
            f"{is_outlier.sum():,} rows that were never chosen, far from its other values of "
            f"{low:g} to {high:g}. They do not count toward its range. If they are missing-value "
            "codes, mark those rows unavailable."
        )
    return is_outlier


def _extend_range(low: float, high: float, values: FloatArray) -> float:
    """Return the largest of `values` that no wide gap separates from `high`."""
    tail = np.append(high, np.unique(values[values > high]))
    is_gap = np.diff(tail) > _MAX_RELATIVE_GAP * (tail[:-1] - low)
    return float(tail[is_gap.argmax() if is_gap.any() else -1])
