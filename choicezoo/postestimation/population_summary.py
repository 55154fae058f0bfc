"""Summarize a function of individual-level coefficients by population, segment or taste."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import QMC_DRAW_COUNT
from choicezoo.postestimation.columns.metadata import compute_population_weights
from choicezoo.postestimation.group_offsets import GroupOffsets
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.problem.posterior_draws import get_thinned_indices
from choicezoo.problem.problem import Problem
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray, IntArray

# The quantiles over persons that are reported in addition to the median, by column name.
PERSON_QUANTILE_LEVELS = {"q10": 0.1, "q25": 0.25, "q75": 0.75, "q90": 0.9}
_MAX_SAMPLED_PERSONS = 4 * QMC_DRAW_COUNT

# Maps coefficients (person, component, term) to values (person, component, value).
type CoefficientFunction = Callable[[FloatArray], FloatArray]
# Maps values (value, person) and weights (person,) to summary statistics.
type WeightedReduction = Callable[[FloatArray, FloatArray], Any]


def compute_membership_probabilities(
    problem: Problem, parameters: LikelihoodParameters
) -> FloatArray:
    """Compute the membership probability of each component or taste, with shape (person, k)."""
    weights = np.exp(parameters.log_weight)
    return weights @ problem.class_incidence if problem.has_component_subsets else weights


class PopulationSummarizer:
    """A simulated population with the covariates and weights of the fitted persons.

    Pass `distinguish_persons=True` if the summarized function differs between fitted persons.
    `group_offsets` are added to their coefficients, and are by default those of all terms.

    Attributes
    ----------
    fitted_person_indices
        For each simulated person, the index of the fitted person that it represents.
    """

    def __init__(
        self,
        parameter_draws: ParameterDraws,
        by: str,
        population_weight: str | None,
        *,
        distinguish_persons: bool = False,
        group_offsets: GroupOffsets | None = None,
    ) -> None:
        problem = parameter_draws.problem
        if by not in ("population", problem.component_dim):
            other_option = f" or {problem.component_dim!r}" if problem.component_dim else ""
            raise ValueError(
                f"For this model, by= is 'population'{other_option}, not {by!r}. wtp also takes "
                "'person'."
            )
        self._parameter_draws = parameter_draws
        self._by = by
        self._group_offsets = group_offsets or GroupOffsets.from_problem(problem)
        distinguish_persons |= bool(self._group_offsets.matrices)

        weights = compute_population_weights(problem, population_weight)
        person_indices: IntArray = np.zeros(1, np.int64)
        if distinguish_persons or problem.design.person_covariates.has_regressors:
            thinned_indices = get_thinned_indices(
                int(np.count_nonzero(weights)), _MAX_SAMPLED_PERSONS
            )
            person_indices = np.flatnonzero(weights)[thinned_indices]

        # With random coefficients, repeat the persons to give at least `QMC_DRAW_COUNT` draws.
        repeat_count = (
            -(-QMC_DRAW_COUNT // len(person_indices))
            if parameter_draws.has_person_coefficients
            else 1
        )
        self.fitted_person_indices = np.repeat(person_indices, repeat_count)
        if len(person_indices) > 1:
            self._weights = weights[self.fitted_person_indices, None]
        else:
            self._weights = np.ones((len(self.fitted_person_indices), 1))

    def summarize_function(
        self, function: CoefficientFunction, reduction: WeightedReduction
    ) -> FloatArray:
        """Apply `function` to each person's coefficients, then `reduction` within each group.

        The result has shape (draw, group, ...). A person with several tastes counts once for each.
        """
        problem = self._parameter_draws.problem

        def summarize_groups(parameters: LikelihoodParameters) -> list[Any]:
            parameters = self._group_offsets.add_to(parameters, self.fitted_person_indices)
            weights = compute_membership_probabilities(problem, parameters) * self._weights
            coef = np.broadcast_to(parameters.coef, (*weights.shape, parameters.coef.shape[-1]))
            values = function(coef)
            if self._by == "population":
                return [reduction(values.reshape(weights.size, -1).T, weights.ravel())]
            return [
                reduction(values[:, k].T, group_weights + TINY)
                for k, group_weights in enumerate(weights.T)
            ]

        covariates = problem.design.person_covariates.select_persons(self.fitted_person_indices)
        return self._parameter_draws.evaluate_function(
            summarize_groups, covariates, len(self.fitted_person_indices)
        )

    def build_table(self, columns: dict[str, FloatArray], index: pd.Index) -> pd.DataFrame:
        """Build a table from `columns` of shape (group, row), with an outer level for groups."""
        groups = self._parameter_draws.problem.coords.get(self._by, [None])
        group_tables = [
            pd.DataFrame({name: column[k] for name, column in columns.items()}, index)
            for k in range(len(groups))
        ]
        if self._by == "population":
            table = group_tables[0]
        else:
            table = pd.concat(group_tables, keys=groups, names=[self._by])
        table.attrs["ci_prob"] = self._parameter_draws.ci_prob
        return table


def compute_weighted_mean(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Compute the weighted mean along the last axis."""
    return np.asarray(values @ weights / weights.sum())
