"""Posterior or Krinsky-Robb parameter draws, and point and interval summaries over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from choicezoo.design.design_matrix import PersonCovariates
from choicezoo.design.group_noise import NEW_LEVEL_DRAW_COUNT
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution, draw_qmc_normal
from choicezoo.problem.problem import Problem
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray

# Parameter draws cycle through the QMC point sets, so that the integration error averages out.
_MAX_QMC_SET_COUNT = 16
_MAX_QMC_ELEMENTS = 20_000_000


@dataclass(frozen=True, eq=False)
class ParameterDraws:
    """Posterior draws, or a point estimate followed by any Krinsky-Robb draws around it.

    The `values` that the methods take have a first axis with one row for each of `populations`.

    Attributes
    ----------
    problem
        The model, bound to the fitted data.
    populations
        The mixing distribution under each parameter draw.
    iter_conditional_parameters
        Yields at most the given number of draws of the fitted persons' individual-level parameters.
    has_point_estimate
        Whether `populations[0]` is a point estimate rather than a random draw.
    ci_prob
        The probability of the equal-tailed intervals.
    """

    problem: Problem
    populations: list[MixingDistribution]
    iter_conditional_parameters: Callable[[int], Iterator[LikelihoodParameters]]
    has_point_estimate: bool
    ci_prob: float = 0.89

    @property
    def has_person_coefficients(self) -> bool:
        """Whether the model has individual-level (random) coefficients."""
        return self.populations[0].sd is not None

    def evaluate_function(
        self,
        function: Callable[[LikelihoodParameters], Any],
        covariates: PersonCovariates,
        person_count: int,
    ) -> FloatArray:
        """Evaluate `function` on persons simulated from each of `populations`.

        The persons have the given `covariates`. The value at a point estimate is averaged over all
        QMC point sets, and each random draw uses one set. The result has shape (draw, ...).
        """
        return self.evaluate_over_new_levels(
            lambda parameters, _: function(parameters), covariates, person_count, False
        )

    def evaluate_over_new_levels(
        self,
        function: Callable[[LikelihoodParameters, int], Any],
        covariates: PersonCovariates,
        person_count: int,
        has_new_levels: bool,
    ) -> FloatArray:
        """Run `evaluate_function`, and pass `function` the index of a draw of the new levels too.

        Each random draw has one draw of the new levels' effects, so intervals include their
        uncertainty. With `has_new_levels`, the value at a point estimate is averaged over them.
        """
        coef_shape = self.populations[0].mean.shape
        qmc_sets: list[Any] = [None]
        if self.has_person_coefficients:
            elements_per_set = person_count * np.prod(coef_shape)
            set_count = int(np.clip(_MAX_QMC_ELEMENTS // elements_per_set, 1, _MAX_QMC_SET_COUNT))
            qmc_sets = np.split(draw_qmc_normal(set_count * person_count, coef_shape, 0), set_count)

        def evaluate_draw(draw_index: int) -> Any:
            is_point_estimate = self.has_point_estimate and not draw_index
            point_count = NEW_LEVEL_DRAW_COUNT if has_new_levels else len(qmc_sets)
            population = self.populations[draw_index]
            with np.errstate(all="ignore"):  # callers expect a division by 0 to give infinity
                values = [
                    function(population.transform_noise(covariates, qmc_sets[i % len(qmc_sets)]), i)
                    for i in (range(point_count) if is_point_estimate else [draw_index])
                ]
                return np.mean(values, 0)

        return np.array(map_in_threads(evaluate_draw, range(len(self.populations))))

    def select_random_draws(self, values: FloatArray) -> FloatArray:
        """Drop the point estimate's row from `values`, unless it is the only row."""
        first_row = 1 if self.has_point_estimate and len(values) > 1 else 0
        return values[first_row:]

    def compute_mean(self, values: FloatArray) -> FloatArray:
        """Return the posterior mean, or the value at the point estimate."""
        return values[0] if self.has_point_estimate else values.mean(axis=0)

    def compute_median(self, values: FloatArray) -> FloatArray:
        """Return the posterior median, or the value at the point estimate."""
        return values[0] if self.has_point_estimate else self._compute_quantiles(values, [0.5])[0]

    def compute_interval(self, values: FloatArray, prefix: str = "") -> dict[str, FloatArray]:
        """Compute the `lower` and `upper` bounds. They are NaN without standard errors."""
        bounds = self._compute_quantiles(self.select_random_draws(values), self.interval_levels)
        if len(values) <= 1:
            bounds = bounds * np.nan
        return {f"{prefix}lower": bounds[0], f"{prefix}upper": bounds[1]}

    @property
    def interval_levels(self) -> list[float]:
        """The quantile levels of the interval's bounds."""
        return [(1 - self.ci_prob) / 2, (1 + self.ci_prob) / 2]

    def _compute_quantiles(self, values: FloatArray, levels: list[float]) -> FloatArray:
        """Compute quantiles over draws, or NaN if the fraction of NaN draws exceeds one tail."""
        values = np.moveaxis(values, 0, -1)
        is_defined = ~np.isnan(values)
        quantile_values = compute_weighted_quantiles(values, 1.0 * is_defined, levels)
        nan_fraction = 1 - is_defined.mean(axis=-1)
        return np.where(nan_fraction > self.interval_levels[0], np.nan, quantile_values)


def compute_weighted_quantiles(
    values: FloatArray, weights: FloatArray, levels: list[float]
) -> FloatArray:
    """Compute weighted quantiles along the last axis, with shape (level, ...).

    There is no interpolation: each quantile is one of `values`, so these may be infinite.
    """
    order = np.argsort(values, axis=-1)
    weights = np.broadcast_to(weights, values.shape)
    cumulative_weights = np.take_along_axis(weights, order, -1).cumsum(axis=-1)
    total_weight = cumulative_weights[..., -1:]
    ranks = np.stack(
        [(cumulative_weights < level * total_weight).sum(axis=-1) for level in levels], axis=-1
    )
    indices = np.take_along_axis(order, ranks, -1)
    return np.moveaxis(np.take_along_axis(values, indices, -1), -1, 0)
