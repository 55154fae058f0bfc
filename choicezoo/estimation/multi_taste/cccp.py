"""Concave-convex procedure (CCCP) for the multi-taste model without heterogeneity.

This is Algorithm 2 of Liu and Dzyabura, in which every person has every taste. With v the hard
maximum of the tastes' utilities, the negative log-likelihood is a difference of convex functions:

    sum over tasks of logsumexp(v) - sum over tasks of v[chosen].

Fixing the taste of each choice replaces the second sum by a linear lower bound. That gives a
convex upper bound on the loss, so any descent on the bound also lowers the loss. Like IMML, this
module shares no likelihood code with the model class.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import PRIOR_SD, compute_standardization_matrix
from choicezoo.utils.executors import map_starts
from choicezoo.utils.labels import format_values
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray

_MAX_ITERATIONS = 200
_MAX_LBFGS_STEPS = 200
_OBJECTIVE_TOLERANCE = 1e-3
_MAX_SEARCH_ITERATIONS = 12
_MAX_SEARCH_LBFGS_STEPS = 15
_MAX_MNL_LBFGS_STEPS = 100
_REFINED_RUN_COUNT = 3
_START_UTILITY_SD = 2.0  # of the random starts around the MNL estimate


@dataclass(frozen=True, eq=False)
class CCCPIteration:
    """State after one CCCP iteration."""

    coef: FloatArray  # (taste, term), in the user's units
    objective: float  # log-likelihood plus a weak log prior, which keeps the coefficients finite
    loglik: float
    reassigned_count: float  # weighted number of choices whose best taste changed


class CCCPObjective:
    """Penalized CCCP loss as a function of standardized coefficients (taste, term).

    For binary choices there is one row per distinct item, and otherwise one per task and
    alternative.

    Attributes
    ----------
    unstandardization_matrix : (term, term), from standardized coefficients to the user's units.
    x : (row, term), the standardized design matrix.
    weight : (row,) for binary choices, and otherwise (task,).
    chosen_weight : (row,), the weighted number of times that each row was chosen.
    task_offsets, task_index : the first row of each task, and the task of each row.
    """

    def __init__(self, design: DesignMatrix) -> None:
        assert design.chosen is not None
        self.unstandardization_matrix = np.linalg.inv(compute_standardization_matrix(design))
        self.is_binary = design.is_binary

        self.weight: FloatArray
        if design.is_binary:
            self.x = design.dense_matrix @ self.unstandardization_matrix
            self.weight = np.bincount(design.unique_row_index, design.weight, len(self.x))
            positive_weight = design.weight * (design.chosen == 0)
            self.chosen_weight = np.bincount(design.unique_row_index, positive_weight, len(self.x))
        else:
            self.x = (design.dense_matrix @ self.unstandardization_matrix)[design.unique_row_index]
            self.weight = design.weight
            self.task_offsets = design.task_offsets[:-1]
            self.task_index = offsets_to_group_indices(design.task_offsets)
            self.chosen_weight = np.bincount(
                self.task_offsets + design.chosen, design.weight, len(self.x)
            )

    def _compute_log_normalizer(self, utility: FloatArray) -> tuple[float, FloatArray]:
        """Return the weighted sum of the tasks' logsumexp of `utility` (row,), and its gradient."""
        if self.is_binary:
            return float(self.weight @ np.logaddexp(0, utility)), self.weight * expit(utility)

        max_utility = np.maximum.reduceat(utility, self.task_offsets)
        exp_utility = np.exp(utility - max_utility[self.task_index])
        normalizer = np.add.reduceat(exp_utility, self.task_offsets)
        value = float(self.weight @ (max_utility + np.log(normalizer)))
        return value, exp_utility * (self.weight / normalizer)[self.task_index]

    def assign_tastes(self, coef: FloatArray) -> FloatArray:
        """Return 0/1 indicators (taste, row) of the taste with the highest utility in each row."""
        best_taste = (coef @ self.x.T).argmax(axis=0)
        return np.asarray(best_taste == np.arange(len(coef))[:, None], float)

    def compute_upper_bound(
        self, flat_coef: FloatArray, linearization: FloatArray
    ) -> tuple[float, FloatArray]:
        """Return the convex upper bound on the loss, and a subgradient, at `flat_coef`.

        The bound is sum(logsumexp(v)) - sum(linearization * coef) + |coef|^2 / (2 PRIOR_SD^2).
        Tastes that tie for the maximum share a row's gradient equally.
        """
        coef = flat_coef.reshape(linearization.shape)
        taste_utility = coef @ self.x.T
        utility = taste_utility.max(axis=0)
        value, utility_gradient = self._compute_log_normalizer(utility)

        is_maximum = taste_utility == utility
        normalizer_gradient = (is_maximum * (utility_gradient / is_maximum.sum(axis=0))) @ self.x
        gradient = normalizer_gradient - linearization + coef / PRIOR_SD**2
        prior_penalty = (flat_coef @ flat_coef) / (2 * PRIOR_SD**2)
        value += float(prior_penalty - (linearization * coef).sum())
        return value, gradient.ravel()

    def compute_linearization(self, assignment: FloatArray) -> FloatArray:
        """Return the gradient (taste, term) of sum(v[chosen]) at a fixed taste `assignment`."""
        return np.asarray((assignment * self.chosen_weight) @ self.x)

    def minimize_upper_bound(
        self, coef: FloatArray, linearization: FloatArray, max_steps: int
    ) -> FloatArray:
        """Minimize the upper bound by L-BFGS, and return `coef` itself if that does not help."""
        options = {"maxiter": max_steps, "ftol": 1e-12, "maxcor": 20}
        result = minimize(
            self.compute_upper_bound,
            coef.ravel(),
            (linearization,),
            "L-BFGS-B",
            True,
            options=options,
        )
        new_bound = self.compute_upper_bound(result.x, linearization)[0]
        old_bound = self.compute_upper_bound(coef.ravel(), linearization)[0]
        return result.x.reshape(coef.shape) if new_bound < old_bound else coef

    def run_iterations(
        self, coef: FloatArray, max_iterations: int, max_steps: int
    ) -> tuple[FloatArray, list[CCCPIteration]]:
        """Alternate taste assignment and up to `max_steps` L-BFGS steps until convergence.

        Return the final standardized coefficients and the state after each iteration.
        """
        assignment = self.assign_tastes(coef)
        trace = []
        previous_objective = -np.inf
        for _ in range(max_iterations):
            coef = self.minimize_upper_bound(
                coef, self.compute_linearization(assignment), max_steps
            )
            previous_assignment = assignment
            assignment = self.assign_tastes(coef)

            objective = -self.compute_upper_bound(
                coef.ravel(), self.compute_linearization(assignment)
            )[0]
            loglik = objective + float((coef**2).sum()) / (2 * PRIOR_SD**2)
            # A reassigned row changes two indicators.
            changed_indicator_count = abs(assignment - previous_assignment).sum(axis=0)
            reassigned_count = float(changed_indicator_count @ self.chosen_weight) / 2
            trace.append(
                CCCPIteration(
                    coef @ self.unstandardization_matrix.T, objective, loglik, reassigned_count
                )
            )

            if objective - previous_objective < _OBJECTIVE_TOLERANCE:
                break
            previous_objective = objective
        return coef, trace


def run_cccp(
    design: DesignMatrix, taste_count: int, start_count: int, rng: np.random.Generator
) -> list[list[CCCPIteration]]:
    """Run CCCP from random starts, and return the traces of the best runs in descending order.

    Every start gets a few short iterations, and only the best three continue to convergence.
    """
    if design.group_effects is not None:
        labels = format_values([block.label for block in design.group_effects.blocks])
        raise ValueError(
            f"method='cccp' cannot estimate the group effects {labels}. Remove the group terms "
            "from the utility, or call fit() for the posterior."
        )

    objective = CCCPObjective(design)
    term_count = len(design.terms)
    mnl_coef = objective.run_iterations(np.zeros((1, term_count)), 1, _MAX_MNL_LBFGS_STEPS)[0]
    noise = rng.standard_normal((start_count, taste_count, term_count))
    perturbation = noise * _START_UTILITY_SD / np.sqrt(term_count)

    def run_search(coef: FloatArray) -> tuple[FloatArray, list[CCCPIteration]]:
        return objective.run_iterations(coef, _MAX_SEARCH_ITERATIONS, _MAX_SEARCH_LBFGS_STEPS)

    def continue_run(run: tuple[FloatArray, list[CCCPIteration]]) -> list[CCCPIteration]:
        coef, search_trace = run
        return search_trace + objective.run_iterations(coef, _MAX_ITERATIONS, _MAX_LBFGS_STEPS)[1]

    runs = map_starts(run_search, mnl_coef + perturbation)
    runs.sort(key=lambda run: -run[1][-1].objective)
    traces = map_starts(continue_run, runs[:_REFINED_RUN_COUNT])
    return sorted(traces, key=lambda trace: -trace[-1].objective)
