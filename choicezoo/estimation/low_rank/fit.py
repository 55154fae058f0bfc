"""The point estimate and the NUTS pilot of a mixed logit with a low-rank covariance."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from choicezoo.estimation.group_effects.estimator import GroupEffectEstimator
from choicezoo.estimation.group_effects.profile import ModelOptimum
from choicezoo.estimation.low_rank.em import LowRankEM, LowRankResult
from choicezoo.estimation.low_rank.person_posteriors import PersonDensity, PersonPosteriors
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.random_coefficients import (
    RandomCoefficientSpec,
    count_low_rank_correlations,
)
from choicezoo.utils.diagnostic import Diagnostic
from choicezoo.utils.numerics import compute_jacobian
from choicezoo.utils.typing import FloatArray

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-3  # on the gain in log-likelihood, per parameter
_MAX_PILOT_ITERATIONS = 20
_PILOT_TOLERANCE = 0.02
_GROUP_EFFECT_TOLERANCE_SE = 0.1
_DEFAULT_DRAW_COUNT = 256  # per person, for the log-likelihood
_PAIRS_PER_BATCH = 16  # the first batch of draws is stored as the persons' posteriors
_EXTRA_WHITENED_DIRECTIONS = 10  # beyond the rank
_FINITE_DIFFERENCE_STEP = 1e-6
_NOT_CONVERGED = Diagnostic.from_failure(
    "optimizer",
    f"Variational EM did not converge in {_MAX_ITERATIONS} iterations.",
    "Lower rank=, let fewer terms be random, or use fit.",
)


def estimate_low_rank(
    likelihood: Likelihood,
    spec: RandomCoefficientSpec,
    draw_count: int | None,
    rng: np.random.Generator,
) -> PointEstimate:
    """Return the variational EM estimate, and simulate its `loglik` with `draw_count` draws."""
    assert spec.rank is not None and spec.correlated_indices is not None
    effects = GroupEffectEstimator(likelihood)
    em = LowRankEM(effects.likelihood, spec, rng)

    def refit(likelihood: Likelihood) -> ModelOptimum:
        em.run(likelihood, _MAX_PILOT_ITERATIONS, _PILOT_TOLERANCE)
        return ModelOptimum([em.compute_posterior_draws(likelihood)])

    is_shiftable = spec.transform.find_shiftable_terms(len(likelihood.design.terms))
    effects.alternate(refit, _GROUP_EFFECT_TOLERANCE_SE, is_shiftable)
    result = em.run(effects.likelihood, _MAX_ITERATIONS, _TOLERANCE)
    distribution = result.density.distribution._replace(transform=spec.transform)
    person_loglik, conditional_parameters = _integrate_persons(
        replace(result.density, distribution=distribution),
        result.posteriors,
        draw_count or _DEFAULT_DRAW_COUNT,
        rng,
    )

    correlation_count = count_low_rank_correlations(len(spec.correlated_indices), spec.rank)
    mean_count = distribution.mean.size + int(spec.covariate_mask.sum())
    estimate = PointEstimate(
        f"variational EM, rank {spec.rank}",
        spec.to_params(distribution),
        None,
        float(likelihood.group_weight @ person_loglik),
        conditional_parameters,
        () if result.converged else (_NOT_CONVERGED,),
        parameter_count=mean_count + len(spec.random_indices) + correlation_count,
    )
    return effects.complete(estimate)


def _integrate_persons(
    density: PersonDensity, posteriors: PersonPosteriors, draw_count: int, rng: np.random.Generator
) -> tuple[FloatArray, LikelihoodParameters]:
    """Return each person's marginal log-likelihood by importance sampling, and posterior draws.

    The proposal is the normal approximation, and the draws are equally weighted draws from it.
    """
    means = posteriors.compute_means(density.prior_means)
    pair_count = (draw_count + 1) // 2
    log_weights = []
    stored_coef = []
    for first_pair in range(0, pair_count, _PAIRS_PER_BATCH):
        batch_size = min(_PAIRS_PER_BATCH, pair_count - first_pair)
        noise = rng.standard_normal((len(means), len(density.random_indices), batch_size))
        points = means + posteriors.transform_noise(noise)
        log_proposal = -np.repeat((noise**2).sum(axis=1).T, 2, axis=0) / 2
        log_weights += list([density.compute_log_joint(point) for point in points] - log_proposal)
        if not first_pair:
            stored_coef = [density.to_likelihood_parameters(point).coef for point in points]

    loglik = logsumexp(log_weights, axis=0) - np.log(len(log_weights)) + posteriors.log_det
    log_weight = np.full((len(means), len(stored_coef)), -np.log(len(stored_coef)))
    return loglik, LikelihoodParameters(np.concatenate(stored_coef, axis=1), log_weight)


def fit_low_rank_pilot(
    likelihood: Likelihood, spec: RandomCoefficientSpec, rng: np.random.Generator
) -> PilotEstimate:
    """Return the pilot, whose `params` add the random terms' `unique_sd` and `loadings`."""
    assert spec.rank is not None
    em = LowRankEM(likelihood, spec, rng)
    result = em.run(likelihood, _MAX_PILOT_ITERATIONS, _PILOT_TOLERANCE)
    distribution = result.density.distribution
    assert distribution.sd is not None
    mean = distribution.mean[0]
    params = {
        "coef": spec.transform.to_central_coefficients(mean),
        "coef_sd": distribution.sd[0],
        "unique_sd": result.covariance.unique_sd,
        "loadings": result.covariance.loadings,
    }
    if distribution.covariate_effects is not None:
        params["coef_shift"] = distribution.covariate_effects[0]

    # Convert the information about the latent means to that about the central coefficients.
    unit = spec.transform.compute_latent_unit(params["coef"], likelihood.design.term_scale)
    jacobian = compute_jacobian(
        lambda step: spec.transform.to_central_coefficients(mean + unit * step),
        np.zeros(len(mean)),
        _FINITE_DIFFERENCE_STEP,
    )
    inverse_jacobian = unit[:, None] * np.linalg.inv(jacobian)
    information = inverse_jacobian.T @ result.information @ inverse_jacobian

    # The survey-weighted posterior integrates over all random terms, so it needs all directions.
    projection = None
    if not likelihood.design.has_survey_weights:
        projection = _find_informative_directions(result, spec.rank + _EXTRA_WHITENED_DIRECTIONS)
    quadratics = _project_quadratics(result, projection)
    return PilotEstimate(params, information, quadratics, projection=projection)


def _find_informative_directions(result: LowRankResult, max_count: int) -> FloatArray:
    """Return B (random term, direction), for which the choices say the most about B'b.

    The elements of B'b are uncorrelated in the population, and have unit variance.
    """
    factor = result.density.covariance_factor
    eigenvectors = np.linalg.eigh(factor.T @ result.information @ factor)[1]
    cholesky = factor[result.density.random_indices]
    return np.asarray(np.linalg.solve(cholesky.T, eigenvectors[:, -max_count:]))


def _project_quadratics(
    result: LowRankResult, projection: FloatArray | None
) -> tuple[FloatArray, FloatArray]:
    """Return each person's H and h in `projection.T @ b`, with the rest of b integrated out.

    They are the differences between the natural parameters of its posterior and of its prior. If
    `projection` is None, they are in the random terms themselves. Both have a component axis.
    """
    density = result.density
    indices = density.random_indices
    if projection is None:
        projection = np.eye(len(indices))

    def compute_natural_parameters(
        mean: FloatArray, factor: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        projected_factor = projection.T @ factor[..., indices, :]
        precision = np.linalg.inv(projected_factor @ projected_factor.mT)
        return precision, np.matvec(precision, mean[:, indices] @ projection)

    prior = compute_natural_parameters(density.prior_means, density.covariance_factor)
    posterior = compute_natural_parameters(
        result.posteriors.compute_means(density.prior_means), result.posteriors.factor
    )
    return (posterior[0] - prior[0])[:, None], (posterior[1] - prior[1])[:, None]
