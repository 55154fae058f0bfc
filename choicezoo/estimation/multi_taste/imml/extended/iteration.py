"""The extended iteration, which alternates between the persons' and the population's steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import softmax

from choicezoo.estimation.multi_taste.imml.extended.deviations import (
    SharedDeviations,
    TasteDeviations,
)
from choicezoo.estimation.multi_taste.imml.extended.persons import PersonState, PersonTotals
from choicezoo.estimation.multi_taste.imml.extended.population import Population
from choicezoo.estimation.multi_taste.imml.extended.responses import Responses, multiply_by_person
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_STEPS_PER_ITERATION = 6
_MOMENTUM = 0.8
_MEMBERSHIP_STEP_COUNT = 20
_FIXED_MEMBERSHIP_ITERATION_COUNT = 2  # or else persons would keep the single taste of a start
_TOLERANCE_PER_PERSON = 0.01  # of the objective
_MIN_TOLERANCE = 0.5
_MAX_LOSS_RATIO = 5  # of the last objective's distance below the best, to the tolerance
_STALLED_ITERATION_COUNT = 2  # a run ends if this many iterations together gain less


@dataclass(frozen=True, eq=False)
class ExtendedIMMLResult:
    """Estimate after an iteration, in the user's units."""

    mean: FloatArray  # (taste, term)
    sd: FloatArray  # (term,) if the deviations are shared, and otherwise (taste, term)
    taste_sd: float | None  # of a person's intercept for one taste, if that is separate
    group_sd: FloatArray  # (block,)
    group_effects: FloatArray  # (effect,)
    coef: FloatArray  # (person, taste, term), given that the person has the taste
    log_posterior: FloatArray  # (person, subset)
    loglik: float  # of the probabilities that `coef` and `log_posterior` give, by the hard maximum
    trace: tuple[dict[str, float], ...] = ()  # one row per iteration
    converged: bool = True


# Takes an iteration's result, and returns extra columns for that row of the trace.
type ExtendedIMMLCallback = Callable[[ExtendedIMMLResult], dict[str, float]] | None


class ExtendedIMMLRun:
    """Mutable state of a run from `population` and `term_sd`, over `subsets` (subset, taste)."""

    def __init__(
        self,
        responses: Responses,
        population: Population,
        term_sd: FloatArray,
        subsets: BoolArray,
        *,
        is_shared: bool,
    ) -> None:
        self._responses = responses
        self._population = population
        self._subsets = subsets
        self._is_shared = is_shared
        structure = SharedDeviations if is_shared else TasteDeviations
        self._deviations = structure(term_sd, ~population.is_attribute, subsets.shape[1])
        self._states = [
            PersonState(responses, block, self._deviations, subsets) for block in responses.blocks
        ]
        self._membership = np.full(subsets.shape[1], 0.5)
        self._pick_tastes = np.full(responses.picks.nnz, -1)
        self._trace: list[dict[str, float]] = []

    @property
    def objective(self) -> float:
        """The Laplace approximation to the log marginal likelihood, after the last iteration."""
        return self._trace[-1]["objective"]

    @property
    def converged(self) -> bool:
        """Whether the objective has stopped increasing, and is close to its best value."""
        objectives = [row["objective"] for row in self._trace]
        if len(objectives) <= _FIXED_MEMBERSHIP_ITERATION_COUNT + _STALLED_ITERATION_COUNT:
            return False
        person_count = len(self._responses.design.persons)
        tolerance = max(_TOLERANCE_PER_PERSON * person_count, _MIN_TOLERANCE)
        gain = self.objective - objectives[-1 - _STALLED_ITERATION_COUNT]
        return gain < tolerance and max(objectives) - self.objective < _MAX_LOSS_RATIO * tolerance

    def iterate(self, max_iterations: int, callback: ExtendedIMMLCallback) -> ExtendedIMMLRun:
        """Continue until convergence, or until the run has `max_iterations` iterations."""
        while len(self._trace) < max_iterations and not self.converged:
            for step in range(_STEPS_PER_ITERATION):
                # The first modes start at 0, so one step is too few to rank their subsets.
                is_full = step == 0 or (step == 1 and not self._trace)
                objective = self._take_step(is_full, step == _STEPS_PER_ITERATION - 1)
            row = {"objective": objective} | self._count_reassignments()
            self._trace.append(row | (callback(self.to_result()) if callback else {}))
        return self

    def _take_step(self, is_full: bool, updates_priors: bool) -> float:
        """Update the persons and then the population. Return the objective between the two."""
        population = self._population
        take_step = partial(
            PersonState.take_step,
            item_utility=population.compute_utilities().astype(np.float32),
            log_prior=self._compute_subset_log_prior(),
            is_full=is_full,
        )
        block_totals, residuals, weights = zip(
            *map_in_threads(take_step, self._states), strict=True
        )
        totals = PersonTotals._make(map(sum, zip(*block_totals, strict=True)))
        log_joint = totals.marginal_loglik + population.compute_log_prior()
        log_joint += self._deviations.compute_log_prior()

        self._center_deviations(totals)
        if len(self._trace) >= _FIXED_MEMBERSHIP_ITERATION_COUNT:
            self._update_membership()
        residual, weight = map(self._responses.sum_by_item, (residuals, weights))
        log_determinant = population.take_newton_step(
            residual, weight, _MOMENTUM, updates_priors=updates_priors
        )
        if updates_priors:
            self._deviations.update_sds(totals.score, totals.reliability, totals.information)
        return log_joint - log_determinant / 2

    def _center_deviations(self, totals: PersonTotals) -> None:
        """Move the deviations' average into the tastes' means, as far as the priors favor it.

        This changes no utility. The alternating steps alone would take many iterations to do it.
        """
        population = self._population
        basis = self._deviations.basis.reshape(len(totals.deviation), -1)
        precision = self._deviations.sd**-2
        coupling = basis @ population.prior_precision
        shift = np.linalg.solve(
            np.diag(totals.active_count * precision) + coupling @ basis.T,
            totals.deviation * precision - coupling @ population.mean.ravel(),
        )
        population.mean = population.mean + (shift @ basis).reshape(population.mean.shape)
        for state in self._states:
            state.subtract_shift(shift)

    def _compute_subset_log_prior(self) -> FloatArray:
        membership = self._membership
        log_prior = np.log(np.where(self._subsets, membership, 1 - membership)).sum(axis=1)
        return np.asarray(log_prior - np.log1p(-np.prod(1 - membership)))

    def _update_membership(self) -> None:
        """Run EM under a Beta(2, 2) prior. The subsets are missing, as are persons with none."""
        weight = np.concatenate([state.person_weight for state in self._states])
        log_posterior = np.concatenate([state.log_posterior for state in self._states])
        likelihood = softmax(log_posterior - self._compute_subset_log_prior(), axis=1)
        for _ in range(_MEMBERSHIP_STEP_COUNT):
            prior = np.exp(self._compute_subset_log_prior())
            holder_count = (prior * ((weight / (likelihood @ prior)) @ likelihood)) @ self._subsets
            total_count = weight.sum() / (1 - np.prod(1 - self._membership))
            self._membership = (holder_count + 1) / (total_count + 2)

    def _collect_persons(self) -> tuple[FloatArray, FloatArray]:
        """Return the scaled coefficients (person, taste, term), and the subsets' log posterior."""
        order = np.argsort(np.concatenate([state.block.persons for state in self._states]))
        deviation = np.concatenate([state.compute_coef_deviations() for state in self._states])
        log_posterior = np.concatenate([state.log_posterior for state in self._states])
        return self._population.mean + deviation[order], log_posterior[order]

    def _count_reassignments(self) -> dict[str, float]:
        """Count the picks whose best taste, in the person's most probable subset, has changed."""
        picks = self._responses.picks
        coef, log_posterior = self._collect_persons()
        has_taste = self._subsets[log_posterior.argmax(axis=1)]
        tastes: list[IntArray] = []
        for person, items in enumerate(np.split(picks.indices, picks.indptr[1:-1])):
            utility = self._responses.x[items] @ coef[person].T
            tastes.append(np.where(has_taste[person], utility, -np.inf).argmax(axis=1))
        previous_tastes, self._pick_tastes = self._pick_tastes, np.concatenate(tastes)
        changed = np.flatnonzero(self._pick_tastes != previous_tastes)
        persons = np.unique(np.searchsorted(picks.indptr, changed, side="right"))
        return {"reassigned_picks": len(changed), "reassigned_persons": len(persons)}

    def _compute_loglik(self, coef: FloatArray, log_posterior: FloatArray) -> float:
        """Return the log-likelihood of the responses' probabilities, averaged over the subsets."""
        responses, population = self._responses, self._population
        item_utility = population.compute_utilities()
        loglik = 0.0
        for persons, items, count, picks in responses.blocks:
            x = responses.x[items].astype(float)
            taste_utility = multiply_by_person(coef[persons] - population.mean, x.mT)
            taste_utility += item_utility[:, items].swapaxes(0, 1)
            # The logistic function increases, so the best taste also has the highest probability.
            taste_probability = np.exp(-np.logaddexp(0, -taste_utility))
            probability = np.zeros(count.shape)
            for subset, weight in zip(self._subsets, np.exp(log_posterior[persons]).T, strict=True):
                if weight.any():
                    probability += weight[:, None] * taste_probability[:, subset].max(axis=1)
            probability = probability.clip(1e-300, 1 - 1e-16)
            row_loglik = picks * np.log(probability) + (count - picks) * np.log1p(-probability)
            loglik += float(responses.design.person_weight[persons] @ row_loglik.sum(axis=1))
        return loglik

    def to_result(self) -> ExtendedIMMLResult:
        """Copy the state."""
        scale = self._responses.term_scale
        coef, log_posterior = self._collect_persons()
        sd, taste_sd = self._deviations.sd, None
        if self._is_shared:
            if len(self._subsets) > 1:  # a utility without an intercept has no such deviation
                taste_sd = float(sd[-1]) if len(sd) > len(scale) else 0.0
            sd = sd[: len(scale)]
        else:
            sd = sd.reshape(-1, len(scale))
        return ExtendedIMMLResult(
            self._population.mean / scale,
            sd / scale,
            taste_sd,
            *self._population.get_group_parameters(),
            coef / scale,
            log_posterior,
            self._compute_loglik(coef, log_posterior),
            tuple(self._trace),
            self.converged,
        )
