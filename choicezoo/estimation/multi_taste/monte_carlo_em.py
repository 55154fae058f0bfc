"""Monte Carlo EM for the multi-taste model: Algorithm 3, Appendix B of Liu and Dzyabura.

The E-step draws each person's tastes from the population distribution, and weights each draw and
taste subset by the likelihood of the person's choices. The M-step takes the weighted shares, means
and covariances. All iterations use the same standard normal noise, so they converge. Each person's
noise has exactly the first two moments of a standard normal, so a person with uninformative
choices does not move the estimate.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from choicezoo.estimation.multi_taste.subset_em import (
    compute_subset_weights,
    convert_share_to_membership,
)
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.population import draw_qmc_normal
from choicezoo.utils.numerics import TINY
from choicezoo.utils.threads import get_cpu_count, map_in_threads
from choicezoo.utils.typing import FloatArray

MAX_MONTE_CARLO_EM_TERMS = 12
MAX_MONTE_CARLO_EM_ELEMENTS = 50_000_000  # draws x persons x the larger of subsets and coefficients
_MIN_DRAWS_PER_COEFFICIENT = 4
_MIN_EFFECTIVE_DRAWS = 10  # for the median person, where persons are weighted by task count
_MIN_ITERATIONS_BEFORE_ESS_CHECK = 10
_MAX_ITERATIONS = 1000
_LOGLIK_TOLERANCE = 2e-3
_REQUIRED_CONVERGED_ITERATIONS = 3  # consecutive
_INITIAL_SD = 0.3  # in units of utility
_SD_JITTER = 1e-5  # in units of utility; keeps the covariances positive definite
_ALTERNATIVE_METHODS_MESSAGE = "Use method='laplace', or method='imml' for binary choices."


@dataclass(frozen=True, eq=False)
class MonteCarloEMIteration:
    """State after the E-step of one iteration."""

    mean: FloatArray  # (taste, term)
    covariance: FloatArray  # (taste, term, term)
    share: FloatArray  # (taste,)
    # Each person's posterior subset probabilities, and posterior means given each taste.
    conditional_parameters: LikelihoodParameters
    loglik: float
    converged: bool
    noise: FloatArray  # (draw, person, taste, term)
    draws: list[LikelihoodParameters]  # from the population, with the subsets' prior weights


def validate_problem_size(likelihood: Likelihood, draw_count: int) -> None:
    """Raise `ValueError` for too many terms, too few draws, or arrays that are too large."""
    term_count = len(likelihood.design.terms)
    if term_count > MAX_MONTE_CARLO_EM_TERMS:
        raise ValueError(
            f"With {term_count} terms, draws from the population distribution would almost never "
            "have a high likelihood for a person. method='em' takes at most "
            f"{MAX_MONTE_CARLO_EM_TERMS}. {_ALTERNATIVE_METHODS_MESSAGE}"
        )

    min_draw_count = _MIN_DRAWS_PER_COEFFICIENT * likelihood.taste_count * term_count
    if draw_count < min_draw_count:
        raise ValueError(f"These tastes need at least draws={min_draw_count}.")

    elements_per_draw = max(likelihood.taste_count * term_count, len(likelihood.subset_membership))
    element_count = draw_count * likelihood.group_count * elements_per_draw
    if element_count > MAX_MONTE_CARLO_EM_ELEMENTS:
        raise ValueError(
            f"{likelihood.group_count:,} persons and {draw_count:,} draws need {element_count:,} "
            f"array elements, and the limit is {MAX_MONTE_CARLO_EM_ELEMENTS:,}. Lower draws=. "
            f"{_ALTERNATIVE_METHODS_MESSAGE}"
        )


def _draw_moment_matched_noise(
    draw_count: int, shape: tuple[int, ...], rng: np.random.Generator
) -> FloatArray:
    """Return quasi-random, antithetic, moment-matched noise (draw, person, taste, term).

    `shape` is (person, taste, term). A QR decomposition makes each person's sample covariance
    exactly the identity.
    """
    pair_count = draw_count // 2
    normal = draw_qmc_normal(shape[0] * pair_count, shape[1:], rng)
    noise = np.linalg.qr(normal.reshape(shape[0], pair_count, -1))[0]
    noise = noise.transpose(1, 0, 2).reshape(-1, *shape) * np.sqrt(pair_count)
    return np.concatenate([noise, -noise])


def _run_e_step(
    likelihood: Likelihood, coef_draws: FloatArray, parameters: LikelihoodParameters
) -> tuple[float, FloatArray]:
    """Return the simulated log-likelihood and posterior weights (draw, person, subset), by Eq. 13.

    `coef_draws` is (draw, person, taste, term), and `parameters` supplies the subsets' log prior
    weights and the temperature. Each person's weights sum to 1.
    """

    def evaluate_chunk(coef_chunk: FloatArray) -> list[tuple[FloatArray, FloatArray]]:
        gradients = (
            likelihood.compute_gradient(parameters._replace(coef=coef)) for coef in coef_chunk
        )
        return [(gradient.loglik, gradient.posterior) for gradient in gradients]

    chunk_results = map_in_threads(evaluate_chunk, np.array_split(coef_draws, get_cpu_count()))
    draw_results = [result for chunk in chunk_results for result in chunk]
    draw_loglik, posterior = map(np.array, zip(*draw_results, strict=True))

    log_normalizer = logsumexp(draw_loglik, axis=0)
    loglik = float(likelihood.group_weight @ (log_normalizer - np.log(len(coef_draws))))
    return loglik, posterior * np.exp(draw_loglik - log_normalizer)[..., None]


def iter_monte_carlo_em(
    likelihood: Likelihood,
    start: LikelihoodParameters,
    draw_count: int,
    rng: np.random.Generator,
    previous: MonteCarloEMIteration | None = None,
) -> Iterator[MonteCarloEMIteration]:
    """Yield the state of each EM iteration, from a `start` whose coefficients all persons share.

    With `previous`, continue from that state and reuse its noise.
    """
    subset_indicators = likelihood.subset_membership
    scale = likelihood.design.term_scale
    if previous is None:
        mean = start.coef[0]
        noise = _draw_moment_matched_noise(draw_count, (likelihood.group_count, *mean.shape), rng)
        covariance = np.tile(np.diag((_INITIAL_SD / scale) ** 2), (len(mean), 1, 1))
        share = np.exp(start.log_weight[0]) @ subset_indicators
    else:
        mean, covariance, share = previous.mean, previous.covariance, previous.share
        noise = previous.noise
    previous_loglik = -np.inf
    converged_iteration_count = 0
    task_counts = np.bincount(likelihood.design.person, likelihood.design.weight)

    # Subscripts: r is the draw, n the person, k the taste, and d and e are terms.
    for iteration in range(1, _MAX_ITERATIONS + 1):
        cholesky = np.linalg.cholesky(covariance)
        coef_draws = mean + np.einsum("kde,rnke->rnkd", cholesky, noise, optimize=True)
        log_prior = compute_subset_weights(convert_share_to_membership(share))[0][None]
        loglik, weight = _run_e_step(likelihood, coef_draws, start._replace(log_weight=log_prior))

        is_stable = abs(loglik - previous_loglik) < _LOGLIK_TOLERANCE
        converged_iteration_count = converged_iteration_count + 1 if is_stable else 0
        previous_loglik = loglik

        person_ess = 1 / (weight.sum(axis=-1) ** 2).sum(axis=0)
        median_ess = np.quantile(person_ess, 0.5, weights=task_counts, method="inverted_cdf")
        if median_ess < _MIN_EFFECTIVE_DRAWS and (
            iteration >= _MIN_ITERATIONS_BEFORE_ESS_CHECK or converged_iteration_count
        ):
            raise ValueError(
                f"Of {draw_count} draws, only about {median_ess:.1f} count for the typical person "
                "(the median effective sample size), because their posterior is much narrower "
                f"than the population distribution. Raise draws=. {_ALTERNATIVE_METHODS_MESSAGE}"
            )

        taste_weight = weight @ subset_indicators + 1e-200
        person_mean = (
            np.einsum("rnk,rnkd->nkd", taste_weight, coef_draws)
            / taste_weight.sum(axis=0)[..., None]
        )
        conditional = LikelihoodParameters(
            person_mean, np.log(weight.sum(axis=0) + TINY), start.structural_parameters
        )
        converged = converged_iteration_count == _REQUIRED_CONVERGED_ITERATIONS
        draws = [start._replace(coef=coef, log_weight=log_prior) for coef in coef_draws]
        yield MonteCarloEMIteration(
            mean, covariance, share, conditional, loglik, converged, noise, draws
        )
        if converged:
            return

        # M-step. Eqs. 22 and 23 divide by the number of persons, but the maximizer of Eq. 20
        # divides by the expected number of persons who have the taste.
        taste_weight = taste_weight * likelihood.group_weight[:, None]
        member_count = taste_weight.sum(axis=(0, 1))
        share = member_count / likelihood.group_weight.sum()
        taste_weight = taste_weight / member_count
        mean = np.einsum("nk,nkd->kd", taste_weight.sum(axis=0), person_mean)
        deviation = np.moveaxis((coef_draws - mean) * np.sqrt(taste_weight)[..., None], 2, 0)
        deviation = deviation.reshape(len(mean), -1, len(scale))
        covariance = deviation.mT @ deviation + np.diag((_SD_JITTER / scale) ** 2)
