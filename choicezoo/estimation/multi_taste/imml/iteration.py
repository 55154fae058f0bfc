"""Iterative step of IMML, a classification EM algorithm.

Each iteration fits a binary mixed logit for each taste by Laplace EM, and then reassigns each
positive response to the person's taste with the highest utility. An `assignment` has the taste of
each positive response.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from choicezoo.estimation.laplace_em.m_step import (
    backtrack_update,
    compute_laplace_correction,
    compute_prior_penalty,
    update_population_moments,
)
from choicezoo.estimation.multi_taste.imml.binary_logit import (
    SparseBinaryData,
    aggregate_responses,
    compute_row_utilities,
    evaluate_binary_logits,
    fit_ridge_logits,
)
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_MAX_ITERATIONS = 50
_MAX_EM_STEPS = 8  # for one taste in one iteration
_MAX_TRIAL_ITERATIONS = 25
_EM_RELATIVE_TOLERANCE = 1e-3  # a smaller gain in a taste's objective ends its EM steps
_RELATIVE_TOLERANCE = 1e-5  # of the objective, while responses are still being reassigned
_ABSOLUTE_TOLERANCE = 1e-2  # of the objective, once none is reassigned
_INITIAL_SD = 0.2  # in units of utility
_MIN_SD = 1e-3  # in units of utility


@dataclass(frozen=True, eq=False)
class IMMLResult:
    """Estimate after an IMML iteration."""

    mean: FloatArray  # (taste, term)
    sd: FloatArray  # (taste, term)
    coef: FloatArray  # (person, taste, term)
    has_taste: BoolArray  # (person, taste)
    loglik: float  # with the hard maximum, conditional on the individual-level coefficients
    # The same with those coefficients integrated out. The objective cannot compare runs: it counts
    # a negative response once for each of the person's tastes, so it favors runs that lose tastes.
    marginal_loglik: float
    trace: tuple[dict[str, float], ...] = ()  # one row per iteration
    converged: bool = True


# Takes an iteration's result, and returns extra columns for that row of the trace.
type IMMLCallback = Callable[[IMMLResult], dict[str, float]] | None


class _IMMLState:
    """Mutable state of one run.

    `coef`, `mean`, `sd` and `has_taste` are as in `IMMLResult`. `label` (row,) is the taste of each
    positive response.
    """

    def __init__(self, data: SparseBinaryData, assignment: IntArray) -> None:
        self.data = data
        design = data.design
        self.coef = np.zeros((len(design.persons), data.taste_count, len(design.terms)))
        self.mean = np.zeros(self.coef.shape[1:])
        self.sd = np.tile(_INITIAL_SD / design.term_scale, (data.taste_count, 1))
        self.label = np.zeros(len(data.person), np.int64)

        self._set_assignment(assignment)
        self.fit_pooled_logits()
        # Persons with only negative responses can be given a taste now that there are estimates.
        self._set_assignment(assignment)

    def _set_assignment(self, assignment: IntArray) -> None:
        """Set `label` and `has_taste`.

        A person without positive responses gets the one taste under which their negative responses
        are most likely.
        """
        data = self.data
        self.has_taste = np.zeros(self.coef.shape[:2], bool)
        person = data.person
        self.label[data.positive_indices] = assignment
        self.has_taste[person[data.positive_indices], assignment] = True

        is_unassigned = ~self.has_taste.any(axis=1)
        negative_rows = np.flatnonzero(is_unassigned[person])
        if self.mean.any() and len(negative_rows):
            row_loss = np.logaddexp(
                0, compute_row_utilities(data.rows, person, negative_rows, self.coef)
            )
            loss = np.zeros(self.has_taste.shape)
            np.add.at(loss, person[negative_rows], data.rows.weight[negative_rows, None] * row_loss)
            is_in_use = self.has_taste.any(axis=0)
            best_taste = np.where(is_in_use, loss[is_unassigned], np.inf).argmin(axis=1)
            self.has_taste[is_unassigned, best_taste] = True

    def get_taste_members(self) -> list[tuple[int, IntArray]]:
        """Return each taste that is in use, with the indices of the persons who have it."""
        return [
            (taste, np.flatnonzero(is_member))
            for taste, is_member in enumerate(self.has_taste.T)
            if is_member.any()
        ]

    def fit_pooled_logits(self) -> None:
        """Fit each taste with the same coefficients for all persons who have it."""
        data = self.data
        zero_index = np.zeros(1, np.int64)  # the aggregated rows have one person and one label
        for taste, members in self.get_taste_members():
            rows = aggregate_responses(data.weighted_rows, self.label, members, taste)
            coef = fit_ridge_logits(
                rows,
                0 * rows.is_positive,
                zero_index,
                zero_index,
                self.mean[[taste]],
                data.prior_precision,
                data.design.robust_moments.gram,
            )[0]
            self.coef[:, taste] = coef
            self.mean[taste] = coef

    def fit_mixed_logit(self, taste: int, members: IntArray) -> tuple[float, float]:
        """Run Laplace EM for one taste on the persons `members`.

        Return the conditional log-likelihood, and the prior penalty plus the Laplace correction.
        """
        data = self.data
        mean = self.mean[taste]
        sd = self.sd[taste]
        coef = self.coef[members, taste]
        rows = data.rows
        prior_precision = data.prior_precision
        target_label = np.full(len(members), taste)
        weight = data.design.person_weight[members]

        # This closure reads `sd` of the current step.
        def compute_penalty(coef: FloatArray, mean: FloatArray) -> float:
            return compute_prior_penalty(coef, mean, sd, prior_precision, weight)

        def evaluate_loglik(coef: FloatArray) -> tuple[float, float]:
            result = evaluate_binary_logits(rows, self.label, members, target_label, coef, False)
            loglik = float(weight @ result[0])
            return loglik, loglik

        for _ in range(_MAX_EM_STEPS):
            person_loglik, gradient, negative_hessian = evaluate_binary_logits(
                rows, self.label, members, target_label, coef, True
            )
            previous_log_joint = float(weight @ person_loglik) - compute_penalty(coef, mean)
            linear_term = gradient + np.matvec(negative_hessian, coef)
            update = update_population_moments(
                negative_hessian, linear_term, sd, prior_precision, weight
            )

            log_joint, (mean, coef, loglik) = backtrack_update(
                evaluate_loglik,
                compute_penalty,
                previous_log_joint,
                mean,
                coef,
                update,
                data.term_range,
            )
            previous_sd = sd
            sd = np.maximum(update.sd, _MIN_SD / data.design.term_scale)
            if log_joint - previous_log_joint < _EM_RELATIVE_TOLERANCE * abs(log_joint):
                break

        self.coef[:, taste] = mean
        self.mean[taste] = mean
        self.sd[taste] = sd
        self.coef[members, taste] = coef
        return loglik, loglik - log_joint + compute_laplace_correction(
            negative_hessian, previous_sd, weight
        )

    def reassign_responses(self) -> IntArray:
        """Run step 9 of the algorithm, and return the person of each reassigned response."""
        data = self.data
        person = data.person[data.positive_indices]
        utility = compute_row_utilities(data.rows, data.person, data.positive_indices, self.coef)
        assignment = np.where(self.has_taste[person], utility, -np.inf).argmax(axis=1)
        reassigned_persons = person[assignment != self.label[data.positive_indices]]
        self._set_assignment(assignment)
        return reassigned_persons

    def to_result(self, total_penalty: float) -> IMMLResult:
        """Copy the state. `total_penalty` is the conditional minus the marginal log-likelihood."""
        rows = self.data.weighted_rows
        person = self.data.person
        has_taste = self.has_taste.copy()
        taste_utility = compute_row_utilities(rows, person, np.arange(len(person)), self.coef)
        utility = np.where(has_taste[person], taste_utility, -np.inf).max(axis=1)
        loglik = float(rows.weight @ (rows.is_positive * utility - np.logaddexp(0, utility)))
        return IMMLResult(
            self.mean.copy(),
            self.sd.copy(),
            self.coef.copy(),
            has_taste,
            loglik,
            loglik - total_penalty,
        )


def score_assignment(data: SparseBinaryData, assignment: IntArray) -> float:
    """Return the log-likelihood after a fast run from `assignment` with shared coefficients."""
    state = _IMMLState(data, assignment)
    for _ in range(_MAX_TRIAL_ITERATIONS):
        state.fit_pooled_logits()
        if not len(state.reassign_responses()):
            break
    return state.to_result(0.0).loglik


def run_imml_iterations(
    data: SparseBinaryData, assignment: IntArray, callback: IMMLCallback
) -> IMMLResult:
    """Iterate from `assignment` until the objective stops increasing."""
    state = _IMMLState(data, assignment)
    previous_objective = -np.inf
    trace = []
    for _ in range(_MAX_ITERATIONS):
        taste_results = [
            state.fit_mixed_logit(taste, members) for taste, members in state.get_taste_members()
        ]
        loglik, total_penalty = np.sum(taste_results, axis=0)
        objective = float(loglik - total_penalty)
        reassigned_persons = state.reassign_responses()

        row = {
            "objective": objective,
            "reassigned_picks": len(reassigned_persons),
            "reassigned_persons": len(np.unique(reassigned_persons)),
        }
        trace.append(row | (callback(state.to_result(total_penalty)) if callback else {}))

        tolerance = (
            _RELATIVE_TOLERANCE * abs(objective) if len(reassigned_persons) else _ABSOLUTE_TOLERANCE
        )
        converged = objective - previous_objective < tolerance
        if converged:
            break
        previous_objective = objective
    return replace(state.to_result(total_penalty), trace=tuple(trace), converged=converged)
