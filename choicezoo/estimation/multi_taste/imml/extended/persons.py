"""The persons' step: assign responses to tastes, update the deviations, and weight the subsets.

Each person has a separate mode of their deviations for every subset of tastes, because a deviation
can partly replace a taste. A subset's weight is its Laplace marginal likelihood times its prior.
"""

from typing import NamedTuple

import numpy as np

from choicezoo.estimation.multi_taste.imml.extended.deviations import (
    Curvature,
    Deviations,
    compute_posterior_given_taste,
)
from choicezoo.estimation.multi_taste.imml.extended.population import compute_damping
from choicezoo.estimation.multi_taste.imml.extended.responses import ResponseBlock, Responses
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_CANDIDATE_MASS = 0.995  # the average probability of the subsets that a partial step keeps
_MAX_ABSOLUTE_UTILITY = 40.0  # at which a probability is clipped, to stay within single precision
_MAX_STEP_LENGTH = 2.0  # relative to the Newton step


class PersonTotals(NamedTuple):
    """Sums over a block's persons, weighted by survey weight and averaged over their subsets."""

    marginal_loglik: float
    active_count: FloatArray  # (deviation,): of persons whose utility depends on the deviation
    deviation: FloatArray  # (deviation,): of the posterior means
    score: FloatArray  # (deviation,): of the log SDs
    reliability: FloatArray  # (deviation,)
    information: FloatArray  # (vector, term): of `Curvature.information`


class PersonUpdate(NamedTuple):
    """The result of a block's step, for the population's step."""

    totals: PersonTotals
    residual: FloatArray  # (taste, len(block.items), row): the gradient in the tastes' utilities
    weight: FloatArray  # (taste, len(block.items), row): the curvature


class _Evaluation(NamedTuple):
    assignment: FloatArray  # (person, subset, taste, row)
    utility: FloatArray  # (person, subset, row): the hard maximum
    probability: FloatArray  # (person, subset, row)
    residual: FloatArray  # (person, subset, row)
    weight: FloatArray  # (person, subset, row)


class PersonState:
    """Mutable state of the persons in one block.

    Attributes
    ----------
    deviation : (person, subset, deviation), the modes.
    log_posterior : (person, subset), which is -inf for a subset that the last step skipped.
    """

    def __init__(
        self, responses: Responses, block: ResponseBlock, deviations: Deviations, subsets: BoolArray
    ) -> None:
        self.block = block
        self._x = responses.x
        self.person_weight = responses.design.person_weight[block.persons]
        self._deviations = deviations
        self._subsets = subsets
        self._is_active = subsets @ deviations.basis.any(axis=2).T  # (subset, deviation)
        shape = (len(block.persons), len(subsets))
        self.deviation: FloatArray = np.zeros((*shape, len(deviations.sd)), np.float32)
        self.log_posterior = np.full(shape, -np.log(len(subsets)))
        self._curvature: Curvature | None = None

    def _assign_responses(self, taste_utility: FloatArray) -> _Evaluation:
        """Assign each response to its best taste. Tastes that tie share it equally."""
        utility = taste_utility.max(axis=2)
        is_best = taste_utility == utility[:, :, None]
        assignment = is_best.astype(np.float32)
        if np.count_nonzero(is_best) > utility.size:
            assignment /= assignment.sum(axis=2, keepdims=True)
        odds_against = np.exp(-utility.clip(-_MAX_ABSOLUTE_UTILITY, _MAX_ABSOLUTE_UTILITY))
        probability = 1 / (1 + odds_against)
        expected_picks = self.block.response_count[:, None] * probability
        residual = self.block.picks[:, None] - expected_picks
        return _Evaluation(
            assignment, utility, probability, residual, expected_picks * (1 - probability)
        )

    def _select_subsets(self) -> IntArray:
        """Return the indices (person, candidate) of each person's most probable subsets."""
        order = np.argsort(-self.log_posterior, axis=1, kind="stable")
        mass = np.exp(np.take_along_axis(self.log_posterior, order, 1)).mean(axis=0).cumsum()
        return order[:, : np.searchsorted(mass, _CANDIDATE_MASS) + 1]

    def take_step(
        self, item_utility: FloatArray, log_prior: FloatArray, *, is_full: bool
    ) -> PersonUpdate:
        """Take a Newton step, given the population's `item_utility` (taste, item) and `log_prior`.

        A full step renews the curvature and updates all subsets. Others skip improbable subsets.
        """
        block, deviations = self.block, self._deviations
        candidates = np.indices(self.log_posterior.shape)[1] if is_full else self._select_subsets()
        index = (np.arange(len(candidates))[:, None], candidates)
        has_taste = self._subsets[candidates]
        is_active = self._is_active[candidates]
        deviation = self.deviation[index]
        precision = (deviations.sd**-2).astype(np.float32)

        x = self._x[block.items]
        exclusion = np.where(has_taste, np.float32(0), np.float32(-np.inf))[..., None]
        taste_utility = np.ascontiguousarray(item_utility[:, block.items].swapaxes(0, 1))
        taste_utility = taste_utility[:, None] + exclusion
        taste_utility += deviations.compute_utilities(x, deviation)
        assignment, _, _, residual, weight = self._assign_responses(taste_utility)
        if is_full or self._curvature is None:
            # A skipped subset gets a negligible weight, which still defines conditional averages.
            log_posterior = self.log_posterior[index].clip(-1e3)
            self._curvature = deviations.compute_curvature(
                x, assignment, weight, log_posterior, has_taste
            )

        gradient = deviations.compute_gradient(x, assignment, residual) - precision * deviation
        laplace = deviations.approximate_posterior(x, assignment, weight, self._curvature)
        step = laplace.solve(gradient) * is_active

        # The shared curvature gives the direction, and the subset's own gives the length.
        taste_change = deviations.compute_utilities(x, step)
        squared_change = _select_assigned(assignment, taste_change) ** 2
        second_moment = np.vecdot(weight, squared_change)
        fourth_moment = np.vecdot(weight * squared_change, squared_change)
        length = np.vecdot(gradient, step) / (second_moment + step**2 @ precision + 1e-12)
        length = length.clip(0, _MAX_STEP_LENGTH)
        length *= compute_damping(second_moment, fourth_moment * length**2)
        deviation += length[..., None] * step
        self.deviation[index] = deviation
        taste_change *= length[..., None, None]
        taste_utility += taste_change

        assignment, utility, probability, residual, weight = self._assign_responses(taste_utility)
        loglik = np.matvec(utility, block.picks) - np.matvec(
            _compute_softplus(utility), block.response_count
        )
        log_joint = (
            log_prior[candidates]
            + loglik
            - (deviation**2 @ precision + laplace.log_determinant) / 2
        )
        marginal_loglik = np.logaddexp.reduce(log_joint, axis=1)
        self.log_posterior[:] = -np.inf
        self.log_posterior[index] = log_joint - marginal_loglik[:, None]

        # The log determinant also depends on the population, both directly and through the mode,
        # whose distance to the posterior mean is `shift`. Without these terms of the gradient,
        # short panels give too weak tastes and too small shares.
        leverage = _select_assigned(assignment, self._curvature.leverage[:, None])
        skew = (probability - 0.5) * np.minimum(weight * leverage, 1)
        shift = laplace.solve(deviations.compute_gradient(x, assignment, skew)) * is_active
        utility_shift = _select_assigned(assignment, deviations.compute_utilities(x, shift))
        residual += skew - weight * utility_shift

        mass = np.exp(self.log_posterior[index]) * self.person_weight[:, None]
        active_mass = mass[..., None] * is_active
        reliability = np.sum(active_mass * (1 - laplace.variance * precision), axis=(0, 1))
        vector_mass = active_mass.sum(axis=1)[:, : self._curvature.information[0].size]
        totals = PersonTotals(
            float(self.person_weight @ marginal_loglik),
            active_mass.sum(axis=(0, 1)),
            np.einsum("ps,psd->d", mass, deviation + shift),
            np.einsum("ps,psd->d", mass, deviation * (deviation + 2 * shift)) * precision
            - reliability,
            reliability,
            np.sum(
                vector_mass.reshape(self._curvature.information.shape)
                * self._curvature.information,
                axis=0,
            ),
        )
        row_mass = np.where(mass > 1e-12, mass, 0).astype(np.float32)[..., None]
        return PersonUpdate(
            totals,
            *(self._sum_rows(assignment, row_mass * values) for values in (residual, weight)),
        )

    def _sum_rows(self, assignment: FloatArray, values: FloatArray) -> FloatArray:
        """Sum `values` (person, subset, row) by taste, over the persons with the same items."""
        shape = (len(self.block.items), -1)
        return np.asarray(
            np.einsum(
                "pskr,psr->kpr",
                assignment.reshape(*shape, *assignment.shape[2:]),
                values.reshape(*shape, values.shape[2]),
            )
        )

    def subtract_shift(self, shift: FloatArray) -> None:
        """Subtract `shift` (deviation,), which the population's mean has gained."""
        self.deviation -= (shift * self._is_active).astype(np.float32)

    def compute_coef_deviations(self) -> FloatArray:
        """Return the mean deviation (person, taste, term) of each taste, given that it is held."""
        given_taste = compute_posterior_given_taste(self.log_posterior.clip(-1e3), self._subsets)
        deviation = given_taste.mT @ self.deviation
        return np.asarray(
            (deviation.swapaxes(0, 1) @ self._deviations.basis.swapaxes(0, 1)).swapaxes(0, 1)
        )


def _select_assigned(assignment: FloatArray, values: FloatArray) -> FloatArray:
    """Return the `values` (person, subset, taste, row) of each row's assigned taste."""
    if values.shape[2] == 1:
        return values[:, :, 0]
    return np.asarray(np.einsum("pskr,pskr->psr", assignment, values))


def _compute_softplus(utility: FloatArray) -> FloatArray:
    """Return log(1 + exp(utility)), several times faster than `np.logaddexp`."""
    exponent = -np.minimum(abs(utility), _MAX_ABSOLUTE_UTILITY)
    return np.asarray(np.maximum(utility, 0) + np.log(1 + np.exp(exponent)))
