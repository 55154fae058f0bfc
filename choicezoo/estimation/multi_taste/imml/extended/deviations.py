"""The two structures of a person's deviation from the tastes' means, and their Laplace algebra.

Arrays have the axes (person, subset, taste, row), or some of them in that order. `x` is (person or
1, row, term). An `assignment` has 1 for the best taste of each subset in each row, and otherwise 0.

A Hessian for each person and subset would cost too much. The subsets of one person fit the same
responses with similar probabilities, so they share a `Curvature`, and each corrects its log
determinant to the first order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.special import softmax

from choicezoo.estimation.multi_taste.imml.extended.responses import multiply_by_person
from choicezoo.estimation.multi_taste.imml.extended.variance_components import (
    compute_sd_log_prior,
    update_pooled_sds,
)
from choicezoo.utils.typing import BoolArray, FloatArray

_INITIAL_LEVEL_SD = 0.5  # of a person's intercept for one taste


class Curvature(NamedTuple):
    """The curvature of each person's log posterior in one or more vectors of term deviations."""

    weight: FloatArray  # (person, vector, row): the variances of the responses
    covariance: FloatArray  # (person, vector, term, term): the inverse of the negative Hessian
    log_determinant: FloatArray  # (person, vector): of the negative Hessian times the prior's
    leverage: FloatArray  # (person, vector, row): the derivative of that with respect to `weight`
    information: FloatArray  # (person, vector, term): a bound on that of each log SD

    @classmethod
    def from_weights(cls, x: FloatArray, weight: FloatArray, sd: FloatArray) -> Curvature:
        """Compute the curvature at `weight`, under priors with `sd` (vector, term)."""
        x = x[:, None]
        sd_products = sd[:, :, None] * sd[:, None, :]
        identity = np.eye(sd.shape[1])
        weighted_x = x * np.sqrt(weight)[..., None]
        precision = (weighted_x.mT @ weighted_x) * sd_products + identity
        inverse = linalg.inv(precision, check_finite=False, assume_a="pos")
        covariance = (inverse * sd_products).astype(np.float32)
        return cls(
            weight,
            covariance,
            2 * np.log(np.linalg.cholesky(precision).diagonal(0, -2, -1)).sum(axis=-1),
            np.einsum("...d,...d->...", x @ covariance, x),
            2 * np.sum((identity - inverse) ** 2, axis=-1),
        )

    def extrapolate_log_determinant(self, weight: FloatArray) -> FloatArray:
        """Return `log_determinant` (person, subset, vector) at each subset's `weight`."""
        # A row's weight times its exact leverage is below 1, even if its terms are outliers.
        trace = np.minimum(weight * self.leverage[:, None], 1).sum(axis=-1)
        return np.asarray(
            (self.log_determinant - np.vecdot(self.weight, self.leverage))[:, None] + trace
        )


class LaplaceApproximation(NamedTuple):
    """The normal approximation to the deviations, for each person and subset."""

    solve: Callable[[FloatArray], FloatArray]  # multiplies a gradient by the covariance
    variance: FloatArray  # (person, subset, deviation)
    log_determinant: FloatArray  # (person, subset)


class Deviations(ABC):
    """A linear map from independent normal deviations to a person's coefficients.

    Attributes
    ----------
    sd : (deviation,), the prior standard deviations, for terms divided by their scales.
    basis : (deviation, taste, term), the change in the coefficients per unit of each deviation.
    """

    sd: FloatArray
    basis: FloatArray

    def __init__(self, term_sd: FloatArray, is_intercept: BoolArray, taste_count: int) -> None:
        self.term_count = len(term_sd)
        self.taste_count = taste_count
        self._initialize_prior(term_sd, is_intercept)

    @abstractmethod
    def _initialize_prior(self, term_sd: FloatArray, is_intercept: BoolArray) -> None:
        """Set `sd` and `basis`."""

    @abstractmethod
    def compute_utilities(self, x: FloatArray, deviation: FloatArray) -> FloatArray:
        """Return what `deviation` adds to the utilities (person, subset, taste, row)."""

    @abstractmethod
    def compute_gradient(
        self, x: FloatArray, assignment: FloatArray, residual: FloatArray
    ) -> FloatArray:
        """Return the gradient in the deviations, from that in the maximum utility of each row."""

    @abstractmethod
    def compute_curvature(
        self,
        x: FloatArray,
        assignment: FloatArray,
        weight: FloatArray,
        log_posterior: FloatArray,
        has_taste: BoolArray,
    ) -> Curvature:
        """Return the curvature at the subsets' response variances `weight`, averaged."""

    @abstractmethod
    def approximate_posterior(
        self,
        x: FloatArray,
        assignment: FloatArray,
        weight: FloatArray,
        curvature: Curvature,
    ) -> LaplaceApproximation:
        """Return the normal approximation for this `assignment` and these response variances."""

    @abstractmethod
    def compute_log_prior(self) -> float:
        """Return the log prior density of the log SDs, up to a constant."""

    @abstractmethod
    def update_sds(self, score: FloatArray, reliability: FloatArray, bound: FloatArray) -> None:
        """Update `sd` from sums over persons, by deviation.

        `score` is for the log SDs, and `reliability` is the fraction of the prior variance that the
        responses remove. `bound` (vector, term) is the sum of `Curvature.information`.
        """


class SharedDeviations(Deviations):
    """A deviation for each term that all tastes share, followed by an intercept for each taste."""

    def _initialize_prior(self, term_sd: FloatArray, is_intercept: BoolArray) -> None:
        # With one taste, its intercept would duplicate the shared one.
        self._level_count = self.taste_count if self.taste_count > 1 and is_intercept.any() else 0
        self.sd = np.append(term_sd, np.full(self._level_count, _INITIAL_LEVEL_SD))
        shared_basis = np.eye(self.term_count)[:, None].repeat(self.taste_count, axis=1)
        level_basis = np.eye(self._level_count, self.taste_count)[:, :, None] * is_intercept
        self.basis = np.concatenate([shared_basis, level_basis])

    def compute_utilities(self, x: FloatArray, deviation: FloatArray) -> FloatArray:
        shared, levels = deviation[..., : self.term_count], deviation[..., self.term_count :]
        utility = multiply_by_person(shared, x.mT)[:, :, None]
        return utility + levels[..., None] if self._level_count else utility

    def compute_gradient(
        self, x: FloatArray, assignment: FloatArray, residual: FloatArray
    ) -> FloatArray:
        level_gradient = np.matvec(assignment[:, :, : self._level_count], residual)
        return np.concatenate([multiply_by_person(residual, x), level_gradient], axis=-1)

    def compute_curvature(
        self,
        x: FloatArray,
        assignment: FloatArray,
        weight: FloatArray,
        log_posterior: FloatArray,
        has_taste: BoolArray,
    ) -> Curvature:
        average_weight = np.exp(log_posterior, dtype=np.float32)[:, None] @ weight
        return Curvature.from_weights(x, average_weight, self.sd[None, : self.term_count])

    def approximate_posterior(
        self,
        x: FloatArray,
        assignment: FloatArray,
        weight: FloatArray,
        curvature: Curvature,
    ) -> LaplaceApproximation:
        covariance = curvature.covariance[:, 0]
        shape = (*weight.shape[:2], self.term_count)
        variance = np.broadcast_to(covariance.diagonal(0, 1, 2)[:, None], shape)
        log_determinant = curvature.extrapolate_log_determinant(weight[:, :, None])[..., 0]
        if not self._level_count:
            return LaplaceApproximation(
                lambda values: values @ covariance, variance, log_determinant
            )

        # The tastes' intercepts, by the Schur complement of the shared deviations.
        level_variance = self.sd[-1] ** 2
        coupling = multiply_by_person(assignment * curvature.weight[:, None], x)
        regression = multiply_by_person(coupling, covariance)
        diagonal = np.matvec(assignment, curvature.weight) + 1 / level_variance
        precision = diagonal[..., None] * np.eye(self.taste_count) - regression @ coupling.mT
        level_covariance = np.linalg.inv(precision).astype(np.float32)

        def solve(gradient: FloatArray) -> FloatArray:
            step = gradient[..., : self.term_count] @ covariance
            level_gradient = gradient[..., self.term_count :] - np.matvec(coupling, step)
            level_step = np.matvec(level_covariance, level_gradient)
            return np.concatenate([step - np.vecmat(level_step, regression), level_step], axis=-1)

        variance = variance + np.sum((level_covariance @ regression) * regression, axis=2)
        return LaplaceApproximation(
            solve,
            np.concatenate([variance, level_covariance.diagonal(0, 2, 3)], axis=-1),
            log_determinant + np.linalg.slogdet(precision * level_variance)[1],
        )

    def compute_log_prior(self) -> float:
        parts = (self.sd[: self.term_count], self.sd[self.term_count :][:1])
        return sum(compute_sd_log_prior(sd) for sd in parts if len(sd))

    def update_sds(self, score: FloatArray, reliability: FloatArray, bound: FloatArray) -> None:
        terms, levels = slice(self.term_count), slice(self.term_count, None)
        self.sd[terms] = update_pooled_sds(self.sd[terms], score[terms], bound[0])
        if self._level_count:
            level_score = score[levels].sum(keepdims=True)
            information = 2 * reliability[levels].sum(keepdims=True)
            self.sd[levels] = update_pooled_sds(self.sd[-1:], level_score, information)


class TasteDeviations(Deviations):
    """A separate deviation for each taste and term, as in the paper."""

    def _initialize_prior(self, term_sd: FloatArray, is_intercept: BoolArray) -> None:
        self.sd = np.tile(term_sd, self.taste_count)
        self.basis = self._split_tastes(np.eye(len(self.sd)))

    def _split_tastes(self, values: FloatArray) -> FloatArray:
        return values.reshape(*values.shape[:-1], self.taste_count, self.term_count)

    def compute_utilities(self, x: FloatArray, deviation: FloatArray) -> FloatArray:
        return multiply_by_person(self._split_tastes(deviation), x.mT)

    def compute_gradient(
        self, x: FloatArray, assignment: FloatArray, residual: FloatArray
    ) -> FloatArray:
        gradient = multiply_by_person(assignment * residual[:, :, None], x)
        return gradient.reshape(*residual.shape[:2], -1)

    def compute_curvature(
        self,
        x: FloatArray,
        assignment: FloatArray,
        weight: FloatArray,
        log_posterior: FloatArray,
        has_taste: BoolArray,
    ) -> Curvature:
        given_taste = compute_posterior_given_taste(log_posterior, has_taste).astype(np.float32)
        average_weight = np.einsum("psk,pskr,psr->pkr", given_taste, assignment, weight)
        return Curvature.from_weights(x, average_weight, self._split_tastes(self.sd))

    def approximate_posterior(
        self,
        x: FloatArray,
        assignment: FloatArray,
        weight: FloatArray,
        curvature: Curvature,
    ) -> LaplaceApproximation:
        def solve(gradient: FloatArray) -> FloatArray:
            step = self._split_tastes(gradient).swapaxes(1, 2) @ curvature.covariance
            return np.asarray(step.swapaxes(1, 2).reshape(gradient.shape))

        variance = curvature.covariance.diagonal(0, 2, 3).reshape(len(weight), 1, -1)
        log_determinant = curvature.extrapolate_log_determinant(assignment * weight[:, :, None])
        return LaplaceApproximation(
            solve,
            np.broadcast_to(variance, (*weight.shape[:2], len(self.sd))),
            np.sum(log_determinant * assignment.any(axis=-1), axis=-1),
        )

    def compute_log_prior(self) -> float:
        return compute_sd_log_prior(self.sd)

    def update_sds(self, score: FloatArray, reliability: FloatArray, bound: FloatArray) -> None:
        self.sd = update_pooled_sds(self.sd, score, bound.ravel())


def compute_posterior_given_taste(log_posterior: FloatArray, has_taste: BoolArray) -> FloatArray:
    """Return each subset's probability (person, subset, taste), given that it has the taste."""
    return np.asarray(softmax(np.where(has_taste, log_posterior[..., None], -np.inf), axis=1))
