"""Point estimates of the multi-taste model, by IMML, CCCP, Monte Carlo EM or Laplace EM.

This module converts each algorithm's result to a common form, with the tastes in descending order
of share. It also computes the pilot for NUTS.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.estimation.group_effects.estimator import GroupEffectEstimator
from choicezoo.estimation.group_effects.profile import ModelOptimum
from choicezoo.estimation.laplace_em.em import EMResult
from choicezoo.estimation.local_optima import has_repeated_optimum, select_modes
from choicezoo.estimation.multi_taste import cccp, imml, monte_carlo_em
from choicezoo.estimation.multi_taste.imml.extended import ExtendedIMMLResult, run_extended_imml
from choicezoo.estimation.multi_taste.subset_em import (
    MIN_MODE_DISTANCE_SE,
    SAME_OPTIMUM_LOGLIK_GAP,
    UNREPLICATED_TASTE_OPTIMUM,
    compute_subset_weights,
    convert_share_to_membership,
    count_choices_by_taste,
    create_taste_membership_model,
    find_taste_modes,
    resume_taste_em,
    run_taste_em,
    search_tastes,
)
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate, combine_pilots
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba.smooth_maximum import (
    build_full_subset_log_weights,
    build_subset_membership,
)
from choicezoo.parameters.class_membership import MembershipModel
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD, to_group_parameters
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.typing import BoolArray, FloatArray

# Takes an iteration's estimate, and returns extra columns for that row of the trace.
type EstimateCallback = Callable[[PointEstimate], dict[str, float]] | None

_HARD_MAX_TEMPERATURE = np.array([1e-9])  # at which the smooth maximum equals the hard one
_MAX_LAPLACE_ITERATIONS = 300
_MAX_PILOT_ITERATIONS = 30
_MAX_MODE_COUNT = 3
_GROUP_EFFECT_TOLERANCE_SE = 0.1
_ITERATION_LIMIT_REACHED = Diagnostic.from_failure(
    "optimizer",
    "The iteration limit was reached before convergence.",
    "Try another seed, or fit fewer tastes.",
)


def _compute_intercept_offset(design: DesignMatrix, mean: FloatArray) -> FloatArray:
    """Return the offset (term,) that centers the intercepts of `mean` (taste, term) at 0.

    It is 0 if an option with zero utility identifies the intercepts' level.
    """
    is_relative = np.array(
        [term == INTERCEPT and not design.has_zero_utility_option for term in design.terms]
    )
    return np.where(is_relative, -mean.mean(axis=0), 0.0)


def normalize_tastes(
    design: DesignMatrix, params: ParameterDict, conditional: LikelihoodParameters
) -> tuple[ParameterDict, LikelihoodParameters]:
    """Center the intercepts, add the membership parameters, and sort the tastes by share."""
    offset = _compute_intercept_offset(design, params["coef"])
    membership = convert_share_to_membership(params["share"])
    params = params | {"coef": params["coef"] + offset, "membership": membership}
    params["share"] = compute_subset_weights(membership)[1]
    if len(membership) == 1:
        params["membership"] = np.ones(1)

    membership_model = MembershipModel(
        design.person_covariates, build_subset_membership(len(membership)), exclusive=False
    )
    if membership_model.has_covariates:
        posterior = design.person_weight[:, None] * np.exp(conditional.log_weight)
        params |= membership_model.to_params(membership_model.fit_logits(posterior))

    # Permuting the tastes also permutes the subsets, which are matched by their bit masks.
    order = np.argsort(-params["share"])
    indicators = build_subset_membership(len(order))
    bits = 2 ** np.arange(len(order))
    subset_order = np.argsort(indicators[:, order] @ bits)[(indicators @ bits).astype(int) - 1]
    conditional = LikelihoodParameters(
        conditional.coef[:, order] + offset,
        conditional.log_weight[:, subset_order],
        conditional.structural_parameters,
    )
    return {name: value[order] for name, value in params.items()}, conditional


def _with_parameter_count(design: DesignMatrix, estimate: PointEstimate) -> PointEstimate:
    """Return `estimate` with its number of free parameters."""
    params = estimate.params
    term_count = len(design.terms)
    taste_count = len(params["coef"])

    parameter_count = taste_count * term_count
    if INTERCEPT in design.terms and not design.has_zero_utility_option:
        parameter_count -= 1  # the intercepts sum to 0
    if "coef_sd" in params:
        parameter_count += taste_count * term_count
    if "coef_corr" in params:
        parameter_count += taste_count * term_count * (term_count - 1) // 2
    if "membership" in params and taste_count > 1:
        parameter_count += taste_count * len(design.person_covariates.membership_terms)
    effect_count = np.count_nonzero(params.get("coef_shift", 0))
    return replace(estimate, parameter_count=int(parameter_count + effect_count))


def estimate_by_imml(
    design: DesignMatrix,
    taste_count: int,
    start_count: int,
    rng: np.random.Generator,
    callback: EstimateCallback,
    *,
    has_shared_deviations: bool = False,
) -> PointEstimate:
    """Estimate by IMML. The log-likelihood is conditional on the individual-level coefficients.

    The paper's model gets the published algorithm. Group effects, which must be free, and shared
    deviations get its extension.
    """

    def score_iteration(result: imml.IMMLResult | ExtendedIMMLResult) -> dict[str, float]:
        assert callback is not None
        return callback(_convert_imml_result(design, result))

    imml_callback = None if callback is None else score_iteration
    if design.group_effects is None and not has_shared_deviations:
        result = imml.run_imml(design, taste_count, start_count, rng, imml_callback)
        return _convert_imml_result(design, result)

    extended_result = run_extended_imml(
        design,
        build_subset_membership(taste_count) > 0,
        start_count,
        rng,
        imml_callback,
        has_shared_deviations=has_shared_deviations,
    )
    return _convert_imml_result(design, extended_result)


def _convert_imml_result(
    design: DesignMatrix, result: imml.IMMLResult | ExtendedIMMLResult
) -> PointEstimate:
    subsets = build_subset_membership(len(result.mean))
    taste_params: ParameterDict = {"coef": result.mean}
    common_params: ParameterDict = {}  # without a taste dimension
    (taste_params if result.sd.ndim == 2 else common_params)["coef_sd"] = result.sd
    structural_parameters = _HARD_MAX_TEMPERATURE

    if isinstance(result, ExtendedIMMLResult):
        log_weight = result.log_posterior
        if result.taste_sd is not None:
            common_params["taste_sd"] = np.array(result.taste_sd)
        if design.group_effects is not None:
            common_params[GROUP_SD.name] = result.group_sd
            common_params[GROUP_EFFECT.name] = result.group_effects
            structural_parameters = np.append(
                structural_parameters, to_group_parameters(common_params)
            )
    else:
        log_weight = np.where((result.has_taste[:, None] == subsets).all(axis=-1), 0.0, -np.inf)

    has_taste = np.exp(log_weight) @ subsets
    taste_params["share"] = np.average(has_taste, axis=0, weights=design.person_weight)
    params, conditional = normalize_tastes(
        design, taste_params, LikelihoodParameters(result.coef, log_weight, structural_parameters)
    )
    return PointEstimate(
        "IMML",
        params | common_params,
        None,
        result.loglik,
        conditional,
        () if result.converged else (_ITERATION_LIMIT_REACHED,),
        is_conditional=True,
        trace=result.trace,
    )


def estimate_by_cccp(
    design: DesignMatrix,
    taste_count: int,
    start_count: int,
    rng: np.random.Generator,
    callback: EstimateCallback,
) -> PointEstimate:
    """Estimate by CCCP, with the tastes ordered by the number of choices that they explain."""
    best_run, *other_runs = cccp.run_cccp(design, taste_count, start_count, rng)
    diagnostics: Diagnostics = ()
    best_objectives = [run[-1].objective for run in (best_run, *other_runs[:1])]
    if not has_repeated_optimum(best_objectives, SAME_OPTIMUM_LOGLIK_GAP):
        diagnostics = (UNREPLICATED_TASTE_OPTIMUM.format_finding(start_count),)
    order = np.argsort(-count_choices_by_taste(design, best_run[-1].coef))

    def to_estimate(
        state: cccp.CCCPIteration, trace: tuple[dict[str, float], ...] = ()
    ) -> PointEstimate:
        coef = state.coef[order] + _compute_intercept_offset(design, state.coef)
        conditional = LikelihoodParameters(
            coef[None], build_full_subset_log_weights(taste_count)[None], _HARD_MAX_TEMPERATURE
        )
        return PointEstimate(
            "CCCP", {"coef": coef}, None, state.loglik, conditional, diagnostics, trace=trace
        )

    trace = []
    for state in best_run:
        row = {"objective": state.objective, "reassigned_picks": state.reassigned_count}
        trace.append(row | (callback(to_estimate(state)) if callback else {}))
    return _with_parameter_count(design, to_estimate(best_run[-1], tuple(trace)))


def estimate_by_monte_carlo_em(
    likelihood: Likelihood,
    temperature: float,
    start_count: int,
    draw_count: int,
    rng: np.random.Generator,
    callback: EstimateCallback,
) -> PointEstimate:
    """Estimate by Monte Carlo EM, from the best optimum with shared coefficients."""
    monte_carlo_em.validate_problem_size(likelihood, draw_count)
    effects = GroupEffectEstimator(likelihood)
    (best_mode, *_), search_diagnostics = search_tastes(
        effects.likelihood, temperature, start_count, rng
    )

    def to_estimate(
        state: monte_carlo_em.MonteCarloEMIteration, trace: tuple[dict[str, float], ...] = ()
    ) -> PointEstimate:
        sd = np.sqrt(np.diagonal(state.covariance, axis1=1, axis2=2))
        correlation = state.covariance / (sd[:, None] * sd[..., None])
        params = {"coef": state.mean, "coef_sd": sd, "coef_corr": correlation, "share": state.share}
        params, conditional = normalize_tastes(
            likelihood.design, params, state.conditional_parameters
        )
        diagnostics = (
            search_diagnostics
            if state.converged
            else (*search_diagnostics, _ITERATION_LIMIT_REACHED)
        )
        method = f"EM with {draw_count} draws"
        estimate = PointEstimate(
            method, params, None, state.loglik, conditional, diagnostics, trace=trace
        )
        return effects.complete(_with_parameter_count(likelihood.design, estimate))

    trace = []
    state = None

    def run_em(likelihood: Likelihood) -> ModelOptimum:
        nonlocal state
        iterations = monte_carlo_em.iter_monte_carlo_em(
            likelihood, best_mode.likelihood_parameters, draw_count, rng, state
        )
        for state in iterations:
            row = {"objective": state.loglik + effects.loglik_adjustment}
            trace.append(row | (callback(to_estimate(state)) if callback else {}))
        assert state is not None
        return ModelOptimum(state.draws)

    run_em(effects.likelihood)
    effects.alternate(run_em, _GROUP_EFFECT_TOLERANCE_SE)
    assert state is not None
    return to_estimate(state, tuple(trace))


def estimate_by_laplace_em(
    likelihood: Likelihood,
    temperature: float,
    start_count: int,
    covariate_mask: BoolArray,
    rng: np.random.Generator,
) -> PointEstimate:
    """Estimate by Laplace EM. Without a panel, every person has the same tastes."""
    design = likelihood.design
    effects = GroupEffectEstimator(likelihood)
    (mode, *_), diagnostics = find_taste_modes(
        effects.likelihood, temperature, start_count, _MAX_LAPLACE_ITERATIONS, covariate_mask, rng
    )

    def refit(likelihood: Likelihood) -> ModelOptimum:
        nonlocal mode
        mode = resume_taste_em(likelihood, mode, _MAX_LAPLACE_ITERATIONS, covariate_mask)
        return ModelOptimum([mode.likelihood_parameters])

    effects.alternate(refit, _GROUP_EFFECT_TOLERANCE_SE)
    likelihood = effects.likelihood
    if likelihood.is_panel:
        share = mode.posterior.mean(axis=0) @ likelihood.subset_membership
        params = {"coef": mode.mean, "coef_sd": mode.sd, "share": share}
        if mode.covariate_effects is not None:
            params["coef_shift"] = mode.covariate_effects
        params, conditional = normalize_tastes(
            design, params, likelihood.condition_on_choices(mode.likelihood_parameters)
        )
    else:
        centered_coef = mode.mean + _compute_intercept_offset(design, mode.mean)
        coef = centered_coef[np.argsort(-count_choices_by_taste(design, mode.mean))]
        params = {"coef": coef}
        conditional = mode.likelihood_parameters._replace(coef=coef[None])

    diagnostics = diagnostics if mode.converged else (*diagnostics, _ITERATION_LIMIT_REACHED)
    estimate = PointEstimate("Laplace's EM", params, None, mode.loglik, conditional, diagnostics)
    return effects.complete(_with_parameter_count(design, estimate))


def fit_multi_taste_pilot(
    likelihood: Likelihood,
    temperature: float,
    start_count: int,
    covariate_mask: BoolArray,
    rng: np.random.Generator,
    start: LikelihoodParameters | None,
) -> PilotEstimate:
    """Return the pilot by Laplace EM, from `start` or else from a multi-start search."""
    if start is None:
        modes, diagnostics = find_taste_modes(
            likelihood, temperature, start_count, _MAX_PILOT_ITERATIONS, covariate_mask, rng
        )
    else:
        modes = [run_taste_em(likelihood, start, _MAX_PILOT_ITERATIONS, covariate_mask)]
        diagnostics = ()

    # These optima have no marginal log-likelihood by person, which `for_loo` would need.
    optima = [mode.optimum for mode in modes]
    indices, excess_diagnostics = select_modes(
        optima, MIN_MODE_DISTANCE_SE, _MAX_MODE_COUNT, for_loo=False
    )
    pilots = [_make_pilot(likelihood, modes[index]) for index in indices]
    return combine_pilots(pilots, diagnostics + excess_diagnostics)


def _make_pilot(likelihood: Likelihood, mode: EMResult) -> PilotEstimate:
    """Convert one EM optimum to a pilot, with the memberships moved away from 0 and 1."""
    if not likelihood.is_panel:
        return PilotEstimate({"coef": mode.mean}, mode.information, objective=mode.objective)

    share = mode.posterior.mean(axis=0) @ likelihood.subset_membership
    params = {
        "coef": mode.mean,
        "coef_sd": mode.sd,
        "membership": convert_share_to_membership(share).clip(0.02, 0.98),
        "logits": create_taste_membership_model(likelihood).fit_logits(mode.posterior),
    }
    if mode.covariate_effects is not None:
        params["coef_shift"] = mode.covariate_effects
    person_quadratics = mode.compute_informative_quadratics(likelihood.design)
    return PilotEstimate(params, mode.information, person_quadratics, objective=mode.objective)
