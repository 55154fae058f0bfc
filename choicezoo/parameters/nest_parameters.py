"""Parameterize nest dissimilarities and allocations by free values with box constraints (0, 1).

A nest's dissimilarity is its parent's times a ratio, which keeps the model consistent with random
utility maximization. An alternative's allocations use stick-breaking: each takes a fraction of the
remainder. `xp` is NumPy or `pytensor.tensor`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from choicezoo.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class NestParameterization:
    """Map from the free values (ratios, then fractions) to the structural parameters."""

    # (nest, ratio): 1 where the ratio is a factor of the dissimilarity.
    ratio_indicators: FloatArray
    # (allocation, fraction): 1 where the fraction is a factor of the allocation.
    fraction_indicators: FloatArray
    # (allocation, fraction): 1 where 1 minus the fraction is a factor.
    remainder_indicators: FloatArray
    # (allocation,): the log of a fixed allocation, and otherwise 0.
    fixed_log_allocations: FloatArray

    @property
    def ratio_count(self) -> int:
        """The number of ratios."""
        return self.ratio_indicators.shape[1]

    def to_structural_parameters(self, free_values: Any, xp: Any = np) -> Any:
        """Return the dissimilarities, followed by any log allocations."""
        dissimilarity = xp.exp(
            (self.ratio_indicators * xp.log(free_values[: self.ratio_count])).sum(axis=1)
        )
        if not len(self.fixed_log_allocations):
            return dissimilarity

        fraction = free_values[self.ratio_count :]
        log_factors = self.fraction_indicators * xp.log(
            fraction
        ) + self.remainder_indicators * xp.log1p(-fraction)
        return xp.concatenate([dissimilarity, self.fixed_log_allocations + log_factors.sum(axis=1)])

    def backpropagate_gradient(self, free_values: FloatArray, gradient: FloatArray) -> FloatArray:
        """Convert a `gradient` in the structural parameters to one in `free_values`."""
        nest_count = len(self.ratio_indicators)
        fraction = free_values[self.ratio_count :]
        log_dissimilarity_gradient = (gradient * self.to_structural_parameters(free_values))[
            :nest_count
        ]
        ratio_gradient = (
            log_dissimilarity_gradient @ self.ratio_indicators / free_values[: self.ratio_count]
        )
        allocation_jacobian = self.fraction_indicators / fraction - self.remainder_indicators / (
            1 - fraction
        )
        return np.append(ratio_gradient, gradient[nest_count:] @ allocation_jacobian)

    def find_bound_allocations(self, active_bounds: IntArray) -> BoolArray:
        """Return which allocations are 0 or 1 because of the free values' `active_bounds`."""
        fraction_bounds = active_bounds[self.ratio_count :]
        is_zero = (
            self.fraction_indicators @ (fraction_bounds < 0)
            + self.remainder_indicators @ (fraction_bounds > 0)
            > 0
        )
        is_free = (self.fraction_indicators + self.remainder_indicators) @ (
            fraction_bounds == 0
        ) > 0
        return np.asarray(is_zero | ~is_free)

    @property
    def remaining_allocation_counts(self) -> FloatArray:
        """(fraction,): the number of allocations that share each fraction's remainder."""
        return np.asarray(self.remainder_indicators.sum(axis=0))


@dataclass(frozen=True, eq=False)
class TreeNestUtilities:
    """Nest utilities of a tree logit, which take the role of inclusive values.

    A nest's utility is the logsumexp over all its alternatives. These utilities are the model's
    structural parameters.
    """

    x: FloatArray  # (alternative, term)
    nest_indicators: FloatArray  # (nest, alternative): 1 where the nest contains the alternative

    def to_structural_parameters(self, coef: Any, xp: Any = np) -> Any:
        """Return the utilities (nest,) for `coef` (term,)."""
        utility = xp.where(self.nest_indicators > 0, (self.x * coef).sum(axis=1), -1e300)
        max_utility = utility.max(axis=1)
        return max_utility + xp.log(xp.exp(utility - max_utility[:, None]).sum(axis=1))

    def backpropagate_gradient(self, coef: FloatArray, gradient: FloatArray) -> FloatArray:
        """Convert a `gradient` (nest,) in the nest utilities to one in `coef` (term,)."""
        log_probability = np.minimum(
            self.x @ coef - self.to_structural_parameters(coef)[:, None], 0
        )
        return np.asarray(gradient @ (self.nest_indicators * np.exp(log_probability)) @ self.x)


NO_NESTS = NestParameterization(*np.zeros((3, 0, 0)), np.zeros(0))  # type: ignore[call-arg]
