"""Maximum simulated likelihood (MSL) estimates and NUTS pilots for mixed logit models.

The random coefficients may have any mixing distribution, within any number of segments. Laplace EM
gives the starts, and a coarse multi-start search with few draws selects among them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

from choicezoo.design.scaling import PRIOR_SD
from choicezoo.estimation.fixed_coefficients import UNREPLICATED_SEGMENT_OPTIMUM, search_segments
from choicezoo.estimation.group_effects.covariance import ParameterExpansion
from choicezoo.estimation.group_effects.estimator import GroupEffectEstimator
from choicezoo.estimation.group_effects.profile import ModelOptimum, to_model_optimum
from choicezoo.estimation.laplace_em.em import (
    EMResult,
    draw_random_starts,
    fit_penalized_mnl,
    run_laplace_em,
)
from choicezoo.estimation.local_optima import (
    LocalOptimum,
    has_repeated_optimum,
    select_distinct_optima,
    select_modes,
)
from choicezoo.estimation.optimize import (
    add_gaussian_prior,
    compute_covariance_factor,
    compute_observed_information,
    maximize_likelihood,
    run_lbfgs,
)
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate, combine_pilots
from choicezoo.estimation.simulated_ml.objective import (
    ImportanceDraws,
    SimulatedLikelihood,
    draw_importance_points,
)
from choicezoo.estimation.simulated_ml.parameterization import PopulationParameterization
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.executors import map_starts
from choicezoo.utils.typing import FloatArray

MAX_SIMULATION_ELEMENTS = 200_000_000  # persons x segments x draws x terms
_SEARCH_DRAW_COUNT = 32
_MAX_ADAPTATION_COUNT = 4
_LATENT_CLASS_STARTS_PER_SEGMENT = 6
_SMALL_DATA_DRAW_COUNT = 1024
_LARGE_DATA_DRAW_COUNT = 256
_LARGE_DATA_ELEMENTS = 300_000  # segments x rows x terms
_DRAW_GROWTH_FACTOR = 4
_MAX_DEFAULT_DRAWS = 4096
_MAX_SIMULATION_ERROR = 0.25
_SAME_OPTIMUM_LOGLIK_GAP = 1.0
_MIN_DISTANCE_SE = 5.0  # between distinct optima, which the search locates only approximately
_MAX_MODE_COUNT = 3
_INITIAL_SD = 0.5  # in units of utility
_MIN_INITIAL_EFFECT = 0.1  # in units of utility, for a term whose estimate has the wrong sign
_FINITE_DIFFERENCE_STEP = 1e-6
_GRADIENT_TOLERANCE = 0.003
_GROUP_EFFECT_ADAPTATION_COUNT = 3
_GROUP_EFFECT_TOLERANCE_SE = 0.05


def _fit_normal_approximation(likelihood: Likelihood, spec: RandomCoefficientSpec) -> EMResult:
    """Run Laplace EM with one segment, treating every mixing distribution as normal."""
    scale = likelihood.design.term_scale
    sd = np.zeros((1, len(likelihood.design.terms)))
    sd[0, spec.random_indices] = _INITIAL_SD / scale[spec.random_indices]
    start = fit_penalized_mnl(likelihood).likelihood_parameters
    return run_laplace_em(
        likelihood,
        start,
        sd=sd,
        covariate_mask=spec.covariate_mask,
        max_iterations=60,
        tolerance=0.05,
    )


def match_moments(
    mean: FloatArray, sd: FloatArray, spec: RandomCoefficientSpec, scale: FloatArray
) -> MixingDistribution:
    """Return a distribution with approximately these moments (segment, term) in utility units."""
    transform = spec.transform
    central_coef = mean.copy()

    # Skewed terms need the sign of their family, and the price coefficient must not be near 0.
    price_indices = [] if transform.price_index is None else [transform.price_index]
    indices = np.append(transform.skewed_indices, price_indices).astype(int)
    is_skewed = np.isin(indices, transform.skewed_indices)
    sign = np.where(is_skewed, transform.sign[indices], np.copysign(1, mean[:, indices]))
    magnitude = np.maximum(sign * mean[:, indices], _MIN_INITIAL_EFFECT / scale[indices])
    central_coef[:, indices] = sign * magnitude

    latent_sd = sd / abs(transform.get_utility_per_unit(central_coef))
    log_indices = transform.lognormal_indices
    coefficient_of_variation = sd[:, log_indices] / central_coef[:, log_indices]
    latent_sd[:, log_indices] = np.sqrt(np.log1p(coefficient_of_variation**2)).clip(max=1)
    central_coef[:, log_indices] *= np.exp(-(latent_sd[:, log_indices] ** 2) / 2)
    return MixingDistribution(
        transform.to_latent_mean(central_coef), sd=latent_sd, transform=transform
    )


class _SearchResult(NamedTuple):
    """Result of the coarse multi-start search."""

    parameterization: PopulationParameterization
    # (maximum, theta, objective), with the best first.
    runs: list[tuple[float, FloatArray, SimulatedLikelihood]]
    diagnostics: Diagnostics


def _generate_starts(
    likelihood: Likelihood,
    parameterization: PopulationParameterization,
    normal_fit: EMResult,
    start_count: int,
    rng: np.random.Generator,
    max_extra_mode_count: int,
) -> list[FloatArray]:
    """Return initial values of `theta`.

    The segments' means come first from a latent class logit, then from k-means on the persons'
    modes, and then at random. After those `start_count` values, there is one for each of up to
    `max_extra_mode_count` other optima of the latent class logit.
    """
    segment_count = parameterization.segment_count
    scale = likelihood.design.term_scale
    spec = parameterization.spec

    def make_start(mean: FloatArray, posterior: FloatArray) -> FloatArray:
        sd = np.tile(normal_fit.sd / np.sqrt(segment_count), (segment_count, 1))
        distribution = match_moments(mean, sd, spec, scale)
        if spec.transform.is_identity and normal_fit.covariate_effects is not None:
            effects = np.tile(normal_fit.covariate_effects, (segment_count, 1, 1))
            distribution = distribution._replace(covariate_effects=effects)
        return parameterization.to_theta(
            distribution, parameterization.membership.fit_logits(posterior)
        )

    uniform_posterior = np.full((likelihood.group_count, segment_count), 1 / segment_count)
    if segment_count == 1:
        return [make_start(normal_fit.mean, uniform_posterior)]

    class_fits = search_segments(
        likelihood, segment_count, _LATENT_CLASS_STARTS_PER_SEGMENT * segment_count, rng
    )
    indices = select_distinct_optima([result.optimum for result in class_fits], _MIN_DISTANCE_SE)
    best_start, *extra_starts = (
        make_start(class_fits[index].mean, class_fits[index].posterior)
        for index in indices[: 1 + max_extra_mode_count]
    )
    starts = [best_start]

    person_coef = normal_fit.likelihood_parameters.coef[:, 0]
    if len(np.unique(person_coef, axis=0)) >= segment_count:
        kmeans = KMeans(segment_count, random_state=int(rng.integers(2**31)))
        labels = kmeans.fit_predict(person_coef * scale)
        indicators = np.eye(segment_count)[labels]
        cluster_means = indicators.T @ person_coef / indicators.sum(axis=0)[:, None]
        starts.append(make_start(cluster_means, indicators))

    while len(starts) < start_count:
        random_means = draw_random_starts(likelihood, normal_fit.mean[0], segment_count, rng)
        starts.append(make_start(random_means, uniform_posterior))
    return starts[:start_count] + extra_starts


def _search_optima(
    likelihood: Likelihood,
    spec: RandomCoefficientSpec,
    segment_count: int,
    start_count: int,
    rng: np.random.Generator,
    start: MixingDistribution | None = None,
    max_extra_mode_count: int = 0,
) -> _SearchResult:
    """Maximize with few draws and a weak prior, from `start` or else from generated starts."""
    normal_fit = _fit_normal_approximation(likelihood, spec)
    parameterization = PopulationParameterization(
        likelihood.design, spec, segment_count, normal_fit.mean[0]
    )
    draws = draw_importance_points(
        likelihood.group_count, _SEARCH_DRAW_COUNT, len(spec.random_indices), rng
    )

    def maximize_from(theta: FloatArray) -> tuple[float, FloatArray, SimulatedLikelihood]:
        preconditioner = None
        for _ in range(_MAX_ADAPTATION_COUNT):
            # Adapt the importance distributions to the previous maximizer.
            objective = SimulatedLikelihood(likelihood, parameterization, theta, draws)
            log_posterior = add_gaussian_prior(objective, slice(None))
            if preconditioner is None:
                preconditioner = compute_covariance_factor(
                    compute_observed_information(log_posterior, theta), 10.0
                )
            initial_value = float(np.sum(log_posterior(theta)[0]))
            theta, value = run_lbfgs(
                log_posterior,
                theta,
                preconditioner=preconditioner,
                tolerance=0.02,
                max_iterations=100,
            )
            if value - initial_value < _SAME_OPTIMUM_LOGLIK_GAP:
                break
        return value, theta, objective

    if start is None:
        starts = _generate_starts(
            likelihood, parameterization, normal_fit, start_count, rng, max_extra_mode_count
        )
    else:
        prior = np.exp(start.compute_log_weights(likelihood.design.person_covariates))
        person_prior = np.broadcast_to(prior, (likelihood.group_count, segment_count))
        starts = [
            parameterization.to_theta(start, parameterization.membership.fit_logits(person_prior))
        ]

    runs = sorted(map_starts(maximize_from, starts, threaded=False), key=lambda run: -run[0])
    diagnostics: Diagnostics = ()
    if not has_repeated_optimum([run[0] for run in runs[:2]], _SAME_OPTIMUM_LOGLIK_GAP):
        diagnostics = (UNREPLICATED_SEGMENT_OPTIMUM.format_finding(len(runs)),)
    return _SearchResult(parameterization, runs, diagnostics)


def fit_mixed_logit_pilot(
    likelihood: Likelihood,
    spec: RandomCoefficientSpec,
    segment_count: int,
    start_count: int,
    rng: np.random.Generator,
    start: MixingDistribution | None,
) -> PilotEstimate:
    """Return the pilot: by Laplace EM for one normal population, and otherwise by coarse MSL."""
    if spec.transform.is_identity and not spec.component_dims:
        mode = _fit_normal_approximation(likelihood, spec)
        params = {"coef": mode.mean[0], "coef_sd": mode.sd[0]}
        if mode.covariate_effects is not None:
            params["coef_shift"] = mode.covariate_effects[0]
        return PilotEstimate(
            params, mode.information[0], mode.compute_informative_quadratics(likelihood.design)
        )

    parameterization, runs, diagnostics = _search_optima(
        likelihood, spec, segment_count, start_count, rng, start, _MAX_MODE_COUNT
    )
    optima = [LocalOptimum(value, objective(theta)[0]) for value, theta, objective in runs]
    indices, excess_diagnostics = select_modes(optima, _MIN_DISTANCE_SE, _MAX_MODE_COUNT)
    pilots = [_make_pilot(parameterization, *runs[index]) for index in indices]
    return combine_pilots(pilots, diagnostics + excess_diagnostics)


def _make_pilot(
    parameterization: PopulationParameterization,
    value: float,
    theta: FloatArray,
    objective: SimulatedLikelihood,
) -> PilotEstimate:
    """Convert one run of the search to a pilot in the user's units."""
    likelihood = objective.likelihood
    spec = parameterization.spec
    segment_count = parameterization.segment_count
    transform = spec.transform
    distribution = parameterization.to_distribution(theta)
    term_count = len(likelihood.design.terms)
    assert distribution.sd is not None
    params = {
        "coef": transform.to_central_coefficients(distribution.mean),
        "coef_sd": distribution.sd,
    }
    if distribution.covariate_effects is not None:
        params["coef_shift"] = distribution.covariate_effects

    # The information about each segment's central coefficients, given all other parameters.
    mean_count = segment_count * term_count
    mean_information = compute_observed_information(objective, theta)[:mean_count, :mean_count]
    blocks = mean_information.reshape(segment_count, term_count, segment_count, term_count)
    diagonal_blocks = blocks[range(segment_count), :, range(segment_count)]
    factors = [compute_covariance_factor(block, PRIOR_SD**-2) for block in diagonal_blocks]
    # Row i is the change in the latent means for a step in whitened mean i.
    mean_steps = (
        _FINITE_DIFFERENCE_STEP * parameterization.unit * parameterization.unwhitening_matrix.T
    )
    perturbed_coef = transform.to_central_coefficients(distribution.mean[:, None] + mean_steps)
    coef_derivatives = (perturbed_coef - params["coef"][:, None]) / _FINITE_DIFFERENCE_STEP
    precision_factor = np.linalg.inv(coef_derivatives.mT @ np.array(factors))

    # Weight each person's quadratic for a segment by their posterior probability of that segment.
    posterior = (
        np.exp(objective.compute_conditional_parameters(theta).log_weight)
        .reshape(likelihood.group_count, segment_count, -1)
        .sum(2)
    )
    unit = parameterization.unit[spec.random_indices]
    offset = parameterization.offset[spec.random_indices]
    negative_hessian = (
        posterior[..., None, None] * objective.negative_hessian / np.outer(unit, unit)
    )
    linear_term = posterior[..., None] * objective.linear_term / unit + negative_hessian @ offset
    person_quadratics = (negative_hessian, linear_term)

    coef_information = precision_factor.mT @ precision_factor
    if spec.component_dims:
        params["logits"] = parameterization.get_logits(theta)
        return PilotEstimate(params, coef_information, person_quadratics, objective=value)
    squeezed_params = {name: array[0] for name, array in params.items()}
    return PilotEstimate(squeezed_params, coef_information[0], person_quadratics)


def _compute_simulation_error(log_weight: FloatArray, segment_count: int) -> float:
    """Return the root mean square, over persons, of the relative error of their likelihood.

    `log_weight` (person, segment x draw) holds the normalized log importance weights. The variance
    is that of a sample that is stratified by segment.
    """
    weight = np.exp(log_weight).reshape(len(log_weight), segment_count, -1)
    sum_of_squares = (weight**2).sum(axis=(1, 2))
    variance = sum_of_squares - (weight.sum(axis=2) ** 2).sum(axis=1) / weight.shape[2]
    return float(np.sqrt(np.maximum(variance, 0).mean()))


def _fit_group_effects(
    effects: GroupEffectEstimator,
    parameterization: PopulationParameterization,
    theta: FloatArray,
    draws: ImportanceDraws,
    preconditioner: FloatArray,
) -> tuple[SimulatedLikelihood, FloatArray]:
    """Fit any group effects jointly with `theta`, and return the objective there and `theta`."""
    objective: SimulatedLikelihood | None = None
    refit_count = 0

    def refit(likelihood: Likelihood) -> ModelOptimum:
        nonlocal objective, theta, refit_count
        refit_count += 1
        # Each adaptation changes the simulation error, so repeating it would prevent convergence.
        if objective is None or refit_count <= _GROUP_EFFECT_ADAPTATION_COUNT:
            objective = SimulatedLikelihood(likelihood, parameterization, theta, draws)
        objective.likelihood = likelihood
        theta = run_lbfgs(
            effects.correct_objective(objective, theta),
            theta,
            preconditioner=preconditioner,
            tolerance=_GROUP_EFFECT_TOLERANCE_SE,
        )[0]
        return to_model_optimum(objective, theta)

    term_count = len(effects.likelihood.design.terms)
    is_shiftable = parameterization.spec.transform.find_shiftable_terms(term_count)
    effects.alternate(refit, _GROUP_EFFECT_TOLERANCE_SE, is_shiftable)
    return objective or SimulatedLikelihood(
        effects.likelihood, parameterization, theta, draws
    ), theta


def estimate_mixed_logit(
    likelihood: Likelihood,
    spec: RandomCoefficientSpec,
    segment_count: int,
    start_count: int,
    draw_count: int | None,
    rng: np.random.Generator,
) -> PointEstimate:
    """Return the MSL estimate: search with a few draws, then maximize with `draw_count` draws.

    If `draw_count` is None, it grows until the simulation error is small or memory is the limit.
    """
    is_adaptive = draw_count is None
    person_count = likelihood.group_count
    term_count = len(likelihood.design.terms)
    is_small = (
        segment_count * len(likelihood.design.unique_row_index) * term_count < _LARGE_DATA_ELEMENTS
    )
    draw_count = draw_count or (_SMALL_DATA_DRAW_COUNT if is_small else _LARGE_DATA_DRAW_COUNT)
    draw_count += draw_count % 2  # antithetic pairs
    element_count = person_count * segment_count * draw_count * term_count
    if element_count > MAX_SIMULATION_ELEMENTS:
        raise ValueError(
            f"{person_count:,} persons, {segment_count * draw_count:,} draws and {term_count} "
            f"terms need {element_count:,} array elements, and the limit is "
            f"{MAX_SIMULATION_ELEMENTS:,}. Lower draws=."
        )

    effects = GroupEffectEstimator(likelihood)
    likelihood = effects.likelihood
    parameterization, runs, diagnostics = _search_optima(
        likelihood, spec, segment_count, start_count, rng
    )
    _, start, search_objective = runs[0]
    if segment_count > 1:
        start = parameterization.sort_segments(start)
        search_objective = SimulatedLikelihood(
            likelihood, parameterization, start, search_objective.importance_draws
        )
    preconditioner = compute_covariance_factor(
        compute_observed_information(search_objective, start), 1.0
    )

    while True:
        draws = draw_importance_points(person_count, draw_count, len(spec.random_indices), rng)
        objective, start = _fit_group_effects(
            effects, parameterization, start, draws, preconditioner
        )
        result = maximize_likelihood(
            effects.correct_objective(objective, start),
            start,
            preconditioner=preconditioner,
            tolerance=_GRADIENT_TOLERANCE,
            adjust_hessian_point=objective.apply_min_sd,
        )
        conditional = objective.compute_conditional_parameters(result.theta)
        error = _compute_simulation_error(conditional.log_weight, segment_count)

        is_within_limits = (
            _DRAW_GROWTH_FACTOR * draw_count <= _MAX_DEFAULT_DRAWS
            and _DRAW_GROWTH_FACTOR * element_count <= MAX_SIMULATION_ELEMENTS
        )
        if error <= _MAX_SIMULATION_ERROR or not (is_adaptive and is_within_limits):
            break
        start = objective.apply_min_sd(result.theta)
        draw_count = _DRAW_GROWTH_FACTOR * draw_count
        element_count = _DRAW_GROWTH_FACTOR * element_count

    if error > _MAX_SIMULATION_ERROR:
        diagnostics += (
            Diagnostic.from_failure(
                "simulation_error",
                f"A person's simulated likelihood has a typical error of {error:.0%}.",
                "Raise draws=.",
            ),
        )
    method = f"simulated maximum likelihood, {draw_count} draws"
    # The standard errors are computed away from any cusp, but the estimate is the maximizer.
    adjusted_result = replace(result, theta=objective.apply_min_sd(result.theta))
    estimate = adjusted_result.to_point_estimate(
        method, parameterization.to_params, conditional, diagnostics
    )
    estimate = replace(estimate, params=parameterization.to_params(result.theta))

    # On large data, the draws of the search suffice for the covariance with any group effects.
    derivative_objective = (
        objective if is_small else objective.with_draws(search_objective.importance_draws)
    )
    expansion = ParameterExpansion.from_objective(derivative_objective, adjusted_result)
    return effects.complete(estimate, expansion)
