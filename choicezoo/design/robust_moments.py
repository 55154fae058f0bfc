"""Moments of a design matrix with outliers discounted. They set the scale of the default priors."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from choicezoo.design import matrix_operations, outliers
from choicezoo.design.matrix_operations import Matrix
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

if TYPE_CHECKING:
    from choicezoo.design.design_matrix import DesignMatrix

PRIOR_VERSION = 2  # version 1 discounted no outliers, pooled no rare levels, and had LKJ(2)

_MAX_LAG_COUNT = 8  # other rows of its task with which each row is compared
_MAX_PAIR_ELEMENTS = 20_000_000  # over all lags; larger designs use fewer lags
_CHUNK_ELEMENTS = 1_000_000
_CHUNK_COLUMNS = 32
_OUTLIER_MARGIN = 2.0  # a design has outliers if a difference exceeds this multiple of its limit
MAX_RARE_LEVEL_SCALE = 0.2  # the scale of a 0/1 term that is 1 in about 5% of the rows


class RobustMoments:
    """The lazily computed moments of a design matrix's terms, with outliers discounted.

    Without outliers, `gram` and `mean` equal those of the design. Nothing is discounted under
    version 1 of the default priors.
    """

    def __init__(self, design: DesignMatrix) -> None:
        self._design = copy(design)  # a reference cycle would delay freeing its arrays
        self._is_robust = design.person_covariates.prior_version > 1

    @cached_property
    def _column_range(self) -> FloatArray:
        minimum, maximum = matrix_operations.compute_column_extrema(self._design.matrix)
        return maximum - minimum

    @cached_property
    def _discounted_rows(self) -> tuple[FloatArray, FloatArray]:
        """The discounted weight of each unique row, and the outlier limit of each term.

        An outside option has weight 0.
        """
        design = self._design
        row_weight = design.weight[offsets_to_group_indices(design.task_offsets)]
        if design.has_outside_option:
            row_weight[design.alt == 0] = 0
        weight = np.bincount(design.unique_row_index, row_weight, design.unique_row_count)
        return outliers.discount_outlying_rows(design.matrix, weight)

    @cached_property
    def outlier_limits(self) -> FloatArray:
        """Each term's largest difference between two alternatives that is not an outlier."""
        design = self._design
        if not self._is_robust:
            return np.full(len(design.terms), np.inf)
        if design.is_binary:
            return self._discounted_rows[1]

        task_count = -(
            -outliers.MAX_SAMPLE_ROWS * len(design.weight) // len(design.unique_row_index)
        )
        task_indices = outliers.sample_indices(np.flatnonzero(design.weight), task_count)
        first_blocks, second_blocks, weight_blocks = zip(
            *self._iter_pairs(task_indices, _MAX_LAG_COUNT), strict=True
        )
        first_values = matrix_operations.stack_rows(first_blocks)
        second_values = matrix_operations.stack_rows(second_blocks)

        limits = np.empty(len(design.terms))
        for start in range(0, len(limits), _CHUNK_COLUMNS):
            columns = slice(start, start + _CHUNK_COLUMNS)
            limits[columns] = outliers.compute_outlier_limits(
                matrix_operations.to_dense(first_values[:, columns]),
                matrix_operations.to_dense(second_values[:, columns]),
                np.concatenate(weight_blocks),
            )
        return limits

    @cached_property
    def gram(self) -> FloatArray:
        """`DesignMatrix.gram` with outliers discounted, of shape (term, term)."""
        design = self._design
        if (self._column_range <= _OUTLIER_MARGIN * self.outlier_limits).all():
            return design.gram
        if design.is_binary:
            weight = self._discounted_rows[0]
            return np.asarray(
                matrix_operations.compute_weighted_gram(design.matrix, weight) / weight.sum()
            )

        element_count = len(design.unique_row_index) * len(design.terms)
        lag_count = int(np.clip(_MAX_PAIR_ELEMENTS // element_count, 1, _MAX_LAG_COUNT))
        stored_count = len(design.unique_row_index) * design.matrix.size // design.unique_row_count
        chunk_count = min(-(-stored_count // _CHUNK_ELEMENTS), len(design.weight))
        # No other column can exceed its limit.
        columns = np.flatnonzero(self._column_range > self.outlier_limits)
        limit = self.outlier_limits[columns]

        gram = np.zeros_like(design.gram)
        total_weight = 0.0
        discounted_weight = 0.0
        largest_ratio = 0.0
        for task_indices in np.array_split(np.arange(len(design.weight)), chunk_count):
            for first_values, second_values, weight in self._iter_pairs(task_indices, lag_count):
                difference = first_values - second_values
                deviation = matrix_operations.to_dense(difference[:, columns])
                largest_ratio = float((abs(deviation) / limit).max(initial=largest_ratio))
                total_weight += float(weight.sum())
                weight = weight * outliers.compute_discount(deviation, limit)
                discounted_weight += float(weight.sum())
                gram += matrix_operations.compute_weighted_gram(difference, weight)

        if largest_ratio <= _OUTLIER_MARGIN:
            return design.gram
        return np.asarray(gram * total_weight / discounted_weight / design.weight.sum())

    @cached_property
    def term_scale(self) -> FloatArray:
        """Each term's root mean square, from `gram`, or 1 where that is 0 (an intercept)."""
        mean_square = np.diag(self.gram)
        return np.sqrt(np.where(mean_square > 0, mean_square, 1.0))

    def _iter_pairs(
        self, task_indices: IntArray, lag_count: int
    ) -> Iterator[tuple[Matrix, Matrix, FloatArray]]:
        """Yield, for each cyclic lag, the term values of pairs of rows within tasks, and weights.

        The weighted squared differences of a task's pairs sum to its weighted variance.
        """
        design = self._design
        task_offsets, rows = concatenate_ranges(design.task_offsets, task_indices)
        task = task_indices[offsets_to_group_indices(task_offsets)]
        first_row = design.task_offsets[task]
        task_size = design.task_offsets[task + 1] - first_row
        weight = (
            design.weight[task]
            * (task_size - 1)
            / (2 * task_size**2 * (task_size - 1).clip(1, lag_count))
        )

        for lag in range(1, max(min(lag_count + 1, int(task_size.max())), 2)):
            has_pair = task_size > lag
            paired_rows = first_row + (rows - first_row + lag) % task_size
            first_values = design.matrix[design.unique_row_index[rows[has_pair]]]
            second_values = design.matrix[design.unique_row_index[paired_rows[has_pair]]]
            yield first_values, second_values, weight[has_pair]

    @cached_property
    def mean(self) -> FloatArray:
        """The counterpart of `DesignMatrix.mean`, excluding the rows of an outside option."""
        return self.attribute_moments[0]

    @cached_property
    def attribute_moments(self) -> tuple[FloatArray, FloatArray]:
        """Each term's mean and standard deviation, excluding the rows of an outside option."""
        design = self._design
        if self._is_robust:
            mean, sd = outliers.compute_mean_and_sd(design.matrix, self._discounted_rows[0])
            return mean, (sd if design.has_zero_utility_option else self.term_scale)

        if design.has_outside_option:
            row_counts = np.bincount(
                design.unique_row_index, design.alt > 0, design.unique_row_count
            )
            return outliers.compute_mean_and_sd(design.matrix, row_counts)
        variance = self.term_scale**2 - design.mean**2 if design.is_binary else self.term_scale**2
        return design.mean, np.sqrt(variance.clip(0))

    @cached_property
    def rare_level_ranges(self) -> dict[int, float]:
        """The range of each two-valued term with one rare value, keyed by term index."""
        if not self._is_robust:
            return {}
        candidates = np.flatnonzero(self.term_scale < MAX_RARE_LEVEL_SCALE * self._column_range)
        term_indices = candidates[matrix_operations.has_two_values(self._design.matrix, candidates)]
        return {int(index): float(self._column_range[index]) for index in term_indices}
