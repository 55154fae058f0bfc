"""M-step of Laplace EM: generalized least squares for the mean, Fellner-Schall for the variances.

With each person's log-likelihood approximated as h'b - b'Hb / 2, the mean of a normal population
and the persons' modes have a closed form. Laplace EM repeats that around the new modes.

Throughout, `negative_hessian` is H (person, ..., term, term), `linear_term` is h (person, ...,
term), `sd` (..., term) has the population's standard deviations, `weight` (person,) has the survey
weights, and `prior_precision` (term, term) is that of a zero-mean normal prior on the mean.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from choicezoo.utils.numerics import TINY, backtrack_step
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

MAX_NEWTON_STEP = 1.5  # of one person's coefficients, in units of utility
_MAX_CHUNK_ELEMENTS = 2**17  # small enough to stay in cache
_MAX_BACKTRACKING_STEPS = 12
_LOG_JOINT_TOLERANCE = 1e-9  # backtracking accepts a decrease this small
_MIN_VARIANCE_RATIO = 0.1  # of the updated variance to the current one
_MAX_VARIANCE_RATIO = 10


class PopulationUpdate(NamedTuple):
    """Solution of the quadratic model in one iteration."""

    mean: FloatArray  # (..., term)
    coef: FloatArray  # (person, ..., term), the persons' modes
    sd: FloatArray  # (..., term), for the next iteration
    information: FloatArray  # (..., term, term), about the mean, with the persons integrated out


class CovariateRegression(NamedTuple):
    """Linear regression of the means on person covariates.

    With a regression, `mean` has the shape (regressor, k, term).
    """

    regressors: FloatArray  # (person, regressor): an intercept, then the standardized covariates
    free_mask: BoolArray  # (regressor, term): which coefficients are estimated; the others are 0

    def solve_normal_equations(
        self,
        marginal_precision: FloatArray,
        marginal_linear_term: FloatArray,
        prior_precision: FloatArray,
        weight: FloatArray,
    ) -> FloatArray:
        """Solve the normal equations for the coefficients (regressor, k, term).

        The first two arguments are each person's H (person, k, term, term) and h (person, k, term)
        in their prior mean, with their individual-level coefficients integrated out.
        """
        free_indices = np.flatnonzero(self.free_mask)
        coef_count = self.free_mask.size
        weighted_regressors = weight[:, None] * self.regressors
        outer_products = weighted_regressors[:, :, None] * self.regressors[:, None]

        matrix = np.tensordot(outer_products, marginal_precision, (0, 0))
        matrix = matrix.transpose(2, 0, 3, 1, 4).reshape(-1, coef_count, coef_count)
        matrix += np.kron(np.eye(len(self.free_mask)), prior_precision)
        right_side = np.einsum("pc,pkd->kcd", weighted_regressors, marginal_linear_term)
        right_side = right_side.reshape(-1, coef_count)

        coef = np.zeros(right_side.shape)
        coef[:, free_indices] = np.linalg.solve(
            matrix[:, free_indices[:, None], free_indices], right_side[:, free_indices, None]
        )[..., 0]
        return coef.reshape(-1, *self.free_mask.shape).swapaxes(0, 1)


def _compute_prior_means(mean: FloatArray, regression: CovariateRegression | None) -> FloatArray:
    return mean if regression is None else np.tensordot(regression.regressors, mean, 1)


def _sum_persons(values: FloatArray, weight: FloatArray) -> FloatArray:
    return np.asarray(np.einsum("p,p...->...", weight, values))


def _iter_nonzero_chunks(negative_hessian: FloatArray) -> Iterator[tuple[IntArray, ...]]:
    """Yield chunks of the indices of nonzero matrices. H is 0 for a taste that a person lacks."""
    indices = np.nonzero(np.trace(negative_hessian, axis1=-2, axis2=-1))
    chunk_size = _MAX_CHUNK_ELEMENTS // negative_hessian.shape[-1] ** 2 + 1
    for offset in range(0, len(indices[0]), chunk_size):
        yield tuple(axis_indices[offset : offset + chunk_size] for axis_indices in indices)


def update_population_moments(
    negative_hessian: FloatArray,
    linear_term: FloatArray,
    sd: FloatArray,
    prior_precision: FloatArray,
    weight: FloatArray,
    regression: CovariateRegression | None = None,
) -> PopulationUpdate:
    """Update the population's mean and standard deviations, and the persons' modes.

    With D = diag(sd^2), each person has A = inv(I + H D) H and a = inv(I + H D) h. Then, with
    weighted sums over the persons,

        mean = inv(sum(A) + prior_precision) sum(a),
        mode = mean + D r, where r = a - A mean,
        new variance = sd^2 sum(r^2) / diag(sum(A)).

    The last line is the Fellner-Schall update. It has the same fixed points as the EM update, which
    converges slowly where a variance is small. A standard deviation of 0 stays 0.
    """
    variance = sd**2
    solution = np.concatenate([negative_hessian, linear_term[..., None]], axis=-1)
    for index in _iter_nonzero_chunks(negative_hessian):
        system = np.eye(sd.shape[-1]) + negative_hessian[index] * variance[index[1:]][..., None, :]
        solution[index] = np.linalg.solve(system, solution[index])
    marginal_precision = solution[..., :-1]
    marginal_linear_term = solution[..., -1]

    information = _sum_persons(marginal_precision, weight)
    mean: FloatArray
    if regression is None:
        right_side = _sum_persons(marginal_linear_term, weight)[..., None]
        mean = np.linalg.solve(information + prior_precision, right_side)[..., 0]
    else:
        mean = regression.solve_normal_equations(
            marginal_precision, marginal_linear_term, prior_precision, weight
        )

    prior_means = _compute_prior_means(mean, regression)
    residual = marginal_linear_term - np.matvec(marginal_precision, prior_means)
    expected_squares = np.maximum(np.diagonal(information, axis1=-2, axis2=-1), TINY)
    variance_ratio = _sum_persons(residual**2, weight) / expected_squares
    sd_ratio = np.sqrt(np.clip(variance_ratio, _MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO))
    return PopulationUpdate(mean, prior_means + variance * residual, sd * sd_ratio, information)


def backtrack_update[T](
    evaluate_loglik: Callable[[FloatArray], tuple[float, T]],
    compute_penalty: Callable[[FloatArray, FloatArray], float],
    log_joint: float,
    mean: FloatArray,
    coef: FloatArray,
    target: PopulationUpdate,
    term_scale: FloatArray,
    regression: CovariateRegression | None = None,
) -> tuple[float, tuple[FloatArray, FloatArray, T]]:
    """Step from `mean` and `coef` toward `target`, without falling below their `log_joint`.

    The log joint density is the first result of `evaluate_loglik(coef)` minus
    `compute_penalty(coef, mean)`. Return it with the new `mean`, the new `coef` and the second
    result of `evaluate_loglik`.

    `term_scale` (term,) is each term's typical magnitude. On a rare term, one person's Newton step
    can overshoot while the total improves. Their Hessian then vanishes and the standard deviation
    diverges, so the individual part of each step is limited to `MAX_NEWTON_STEP`.
    """
    mean_step = target.mean - mean
    shared_step = _compute_prior_means(mean_step, regression)
    person_step = target.coef - coef - shared_step
    max_length = MAX_NEWTON_STEP / (
        abs(person_step * term_scale).max(axis=-1, keepdims=True) + TINY
    )

    def evaluate_step(length: float) -> tuple[float, tuple[FloatArray, FloatArray, T]]:
        trial_mean = mean + length * mean_step
        trial_coef = coef + length * shared_step + np.minimum(length, max_length) * person_step
        loglik, state = evaluate_loglik(trial_coef)
        return loglik - compute_penalty(trial_coef, trial_mean), (trial_mean, trial_coef, state)

    return backtrack_step(evaluate_step, log_joint - _LOG_JOINT_TOLERANCE, _MAX_BACKTRACKING_STEPS)


def compute_prior_penalty(
    coef: FloatArray,
    mean: FloatArray,
    sd: FloatArray,
    prior_precision: FloatArray,
    weight: FloatArray,
    regression: CovariateRegression | None = None,
) -> float:
    """Return the negative log prior density of `coef` and `mean`, without normalizing constants."""
    z_score = (coef - _compute_prior_means(mean, regression)) / np.where(sd > 0, sd, np.inf)
    person_penalty = _sum_persons(z_score**2, weight).sum()
    mean_penalty = (mean * np.matvec(prior_precision, mean)).sum()
    return float(person_penalty + mean_penalty) / 2


def compute_laplace_correction(
    negative_hessian: FloatArray, sd: FloatArray, weight: FloatArray
) -> float:
    """Return sum(weight * log det(I + S H S)) / 2, where S = diag(sd).

    Subtracting it from the penalized log-likelihood at the modes integrates out the persons'
    coefficients by the Laplace approximation.
    """
    sd_products = sd[..., None, :] * sd[..., :, None]
    identity = np.eye(sd.shape[-1])
    log_det = 0.0
    for index in _iter_nonzero_chunks(negative_hessian):
        precision = identity + negative_hessian[index] * sd_products[index[1:]]
        log_det += weight[index[0]] @ np.linalg.slogdet(precision)[1]
    return float(log_det) / 2
