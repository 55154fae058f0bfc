"""Weights that discount outlying values, such as a missing-value code of 999.

In a logit, the information about a coefficient comes from the small differences in its column,
since large ones determine the choice whatever the coefficient. So the scale of a column is set by a
low quantile of its nonzero differences. A sentinel code that a wide gap separates from all inliers
is also detected by that gap, however frequent it is. No function here reads the responses.
"""

import numpy as np

from choicezoo.design.matrix_operations import (
    Matrix,
    compute_column_extrema,
    compute_squared_deviations,
    to_dense,
)
from choicezoo.utils.typing import FloatArray, IntArray

_DIFFERENCE_QUANTILE = 0.1
_LIMIT_OVER_QUANTILE = 50.0  # for a normal column, the limit is then 9 standard deviations
_MIN_DIFFERENCE_COUNT = 20
_ROUNDING_ERROR = 1e-6  # relative to the two values, and enough for single precision
_MAX_SENTINEL_COUNT = 3
_MIN_SENTINEL_GAP = 5.0  # as a multiple of the range of the inliers
_DECAY_EXPONENT = 4  # above 2, so that an outlier's share of the variance falls as it grows
_QUANTILE_GRID_SIZE = 64
MAX_SAMPLE_ROWS = 6000


def compute_outlier_limits(
    first_values: FloatArray, second_values: FloatArray, weight: FloatArray
) -> FloatArray:
    """Return each column's largest difference that is not an outlier, from weighted pairs of rows.

    `first_values` and `second_values` have the shape (pair, column). The limit is infinite for a
    column with too few nonzero differences.
    """
    difference = abs(first_values - second_values)
    is_nonzero = (difference > _ROUNDING_ERROR * abs(first_values)) & (weight > 0)[:, None]

    limits = np.full(first_values.shape[1], np.inf)
    for column in np.flatnonzero(is_nonzero.sum(axis=0) >= _MIN_DIFFERENCE_COUNT):
        values = np.append(first_values[:, column], second_values[:, column])
        limits[column] = _compute_sentinel_limit(values)
        for _ in range(2):  # the second pass excludes the outliers that the first one found
            is_inlier = is_nonzero[:, column] & (difference[:, column] <= limits[column])
            if not is_inlier.any():
                break
            quantile = np.quantile(
                difference[is_inlier, column],
                _DIFFERENCE_QUANTILE,
                weights=weight[is_inlier],
                method="inverted_cdf",
            )
            limits[column] = min(limits[column], _LIMIT_OVER_QUANTILE * quantile)
    return limits


def _compute_sentinel_limit(values: FloatArray) -> float:
    """Return twice the range of the inliers if a few wide gaps separate sentinel codes from them.

    Otherwise return infinity.
    """
    values = np.unique(values)
    gaps = np.diff(values)
    widest_gap_indices = np.argsort(-gaps)[:_MAX_SENTINEL_COUNT]

    limit = np.inf
    for gap_count in range(1, len(widest_gap_indices) + 1):
        clusters = np.split(values, np.sort(widest_gap_indices[:gap_count]) + 1)
        inliers = max(clusters, key=np.ptp)
        inlier_range = np.ptp(inliers)
        has_variation = inlier_range > _ROUNDING_ERROR * abs(inliers[0])
        narrowest_gap = gaps[widest_gap_indices[gap_count - 1]]
        if has_variation and narrowest_gap > _MIN_SENTINEL_GAP * inlier_range:
            limit = 2 * float(inlier_range)
    return limit


def sample_indices(indices: IntArray, max_count: int) -> IntArray:
    """Return a sorted random sample of at most `max_count` of `indices`, with a fixed seed.

    A strided sample could alias with the period of a fixed experimental design.
    """
    if len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, max_count, replace=False))


def compute_discount(deviation: FloatArray, limits: FloatArray) -> FloatArray:
    """Return a factor for each row of `deviation`: 1 within all `limits`, and less beyond one."""
    largest_ratio = (abs(deviation) / limits).max(axis=1, initial=1.0)
    return np.asarray(largest_ratio**-_DECAY_EXPONENT)


def discount_outlying_rows(matrix: Matrix, weight: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the rows' weights with outliers discounted, and each column's outlier limit.

    Every row is compared with every other, through a grid of each column's quantiles.
    """
    rows = sample_indices(np.flatnonzero(weight), MAX_SAMPLE_ROWS)
    probabilities = (np.arange(_QUANTILE_GRID_SIZE) + 0.5) / _QUANTILE_GRID_SIZE
    if not matrix.shape[1]:
        return weight, np.zeros(0)

    sample = to_dense(matrix[rows])
    grid = np.quantile(sample, probabilities, axis=0, weights=weight[rows], method="inverted_cdf")
    lower, upper = (grid[index] for index in np.triu_indices(_QUANTILE_GRID_SIZE, 1))
    limits = compute_outlier_limits(lower, upper, np.ones(len(lower)))

    minimum, maximum = compute_column_extrema(matrix)
    columns = np.flatnonzero(maximum - minimum > limits)

    # The center lies among the values with small differences, even where they are a minority.
    lower = lower[:, columns]
    upper = upper[:, columns]
    is_close = (upper > lower) & (upper - lower <= limits[columns])
    center = [np.median((lower + upper)[is_close[:, j], j]) / 2 for j in range(len(columns))]
    discount = compute_discount(to_dense(matrix[:, columns]) - center, limits[columns])
    return weight * discount, limits


def compute_mean_and_sd(matrix: Matrix, weight: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's weighted mean and standard deviation."""
    mean = weight @ matrix / weight.sum()
    return mean, np.sqrt(compute_squared_deviations(matrix, mean, weight) / weight.sum())
