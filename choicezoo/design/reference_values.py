"""Detect columns derived from an attribute of the previous choice, such as the last price paid."""

from collections.abc import Mapping

import numpy as np

from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_MAX_ROW_COUNT = 1000
_MIN_DISTINCT_ROW_COUNT = 30
_MAX_RESIDUAL_RATIO = 1e-3  # of the sums of squares with and without the previous choice
_MIN_INVERSE_COEF_RATIO = 0.1
_ROUNDING_ERROR = 1e-12  # relative to the column's sum of squares


def find_reference_columns(
    columns: Mapping[str, FloatArray],
    attributes: Mapping[str, FloatArray],
    position: IntArray,
    is_chosen: BoolArray,
    task: IntArray,
) -> list[str]:
    """Return the `columns` whose nonzero values are linear in an attribute of the previous choice.

    That covers a reference price, smoothed or not, and the difference from it, as well as the gain
    and the loss against the last price paid. Arrays are by row, and tasks are in time order.
    `position` is the index of the row's task among its person's tasks, and `task` is the index of
    the row's task among all tasks.
    """
    task_size = np.bincount(task)

    def compute_previous_mean(values: FloatArray) -> FloatArray:
        return np.asarray((np.bincount(task, np.nan_to_num(values)) / task_size)[task - 1])

    regressors = {
        name: np.column_stack(
            [values[is_chosen][task - 1], values, compute_previous_mean(values), np.ones(len(task))]
        )
        for name, values in attributes.items()
    }

    detected_names = []
    for name, values in columns.items():
        rows = np.flatnonzero((position > 0) & (values != 0))[:_MAX_ROW_COUNT]
        targets = np.column_stack([compute_previous_mean(values)[rows], values[rows]])
        matrices = (
            np.hstack([attribute_regressors[rows], targets])
            for attribute_name, attribute_regressors in regressors.items()
            if attribute_name != name
        )
        if any(map(_requires_first_regressor, matrices)):
            detected_names.append(name)
    return detected_names


def _requires_first_regressor(matrix: FloatArray) -> bool:
    """Return whether the last column is linear in the others, but not without the first.

    The first two columns are an attribute of the previous choice and of the current row.
    """
    matrix = matrix[np.isfinite(matrix).all(axis=1)]
    if len(matrix) < _MIN_DISTINCT_ROW_COUNT:
        return False

    target = matrix[:, -1]
    full_regressors = matrix[:, :-1]
    restricted_regressors = matrix[:, 1:-1]
    coef = np.linalg.lstsq(full_regressors, target)[0]
    full_error = np.sum((target - full_regressors @ coef) ** 2)
    restricted_coef = np.linalg.lstsq(restricted_regressors, target)[0]
    restricted_error = np.sum((target - restricted_regressors @ restricted_coef) ** 2)

    # A price is in turn linear in its difference from the reference, but with equal signs.
    is_inverse_relation = coef[0] * coef[1] > _MIN_INVERSE_COEF_RATIO * coef[0] ** 2
    return bool(
        full_error < _MAX_RESIDUAL_RATIO * restricted_error
        and not is_inverse_relation
        and restricted_error > _ROUNDING_ERROR * (target @ target)
        and len(np.unique(matrix, axis=0)) >= _MIN_DISTINCT_ROW_COUNT
    )
