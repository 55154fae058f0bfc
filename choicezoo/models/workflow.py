"""The steps that all models share: encoding, building, estimating, sampling and simulating.

Each function takes a model and calls its hooks. The methods of `Model` delegate to them.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from threadpoolctl import threadpool_limits

from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.encoders.groups import GroupEncoder
from choicezoo.design.encoders.person_covariates import PersonCovariateEncoder
from choicezoo.design.robust_moments import PRIOR_VERSION
from choicezoo.diagnostics.convergence import get_failed_checks
from choicezoo.diagnostics.predictive_check import (
    REPLICATE_COUNT_RANGE,
    ColumnNames,
    run_predictive_checks,
)
from choicezoo.estimation.group_effects.pilot import fit_pilot_with_group_effects
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.estimation.separation import detect_sign_violations, find_separated_tags
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models.group_validation import validate_group_effects
from choicezoo.models.posterior_sampler import PosteriorSampler
from choicezoo.models.validation import (
    has_person_weights,
    warn_of_item_popularity,
    warn_of_separation,
)
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD, get_group_coords
from choicezoo.parameters.population import MixingDistribution
from choicezoo.problem.parameter_table import parse_params
from choicezoo.problem.problem import Problem
from choicezoo.pymc_model.choice_distribution import declare_observed_choices
from choicezoo.pymc_model.context import LOG_PRIOR_NAME, ModelBuildContext
from choicezoo.pymc_model.group_effects import declare_group_effects
from choicezoo.pymc_model.person_coefficients import (
    PERSON_COEF_NAME,
    PERSON_NOISE_NAME,
    PERSON_NORMAL_NAME,
    TASTE_NOISE_NAME,
)
from choicezoo.pymc_model.survey_weights import declare_survey_weights
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit, SamplingMetadata
from choicezoo.results.multimodal_fit import create_fit
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.sampling.trace_storage import validate_draw_size, validate_population_size
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer
from choicezoo.utils.warnings import ConvergenceWarning, issue_warning

if TYPE_CHECKING:
    from choicezoo.models.base import Model

# Above this value of persons x terms, `fit` checks the size of a draw before it runs the pilot.
_EARLY_SIZE_CHECK_THRESHOLD = 200_000
# A separated term's posterior is wide on one side and steep on the other, which causes divergences.
_SEPARATION_TARGET_ACCEPT = 0.95
_MAX_FEW_LEVELS = 12
_FEW_LEVELS_TARGET_ACCEPT = 0.95


def create_problem(
    model: Model,
    data: ChoiceData,
    *,
    for_estimation: bool = True,
    prior_version: int = PRIOR_VERSION,
) -> Problem:
    """Encode `data` and bind the model to it.

    With `for_estimation`, require observed choices and data that identify the model.
    """
    validate_choice_data(data)
    if for_estimation and data.tasks.chosen is None:
        raise ValueError(
            "data has no choices to estimate the model from. Name the choice column when you "
            "create the ChoiceData."
        )

    encoder, design = model._encode_data(data)
    if model._group_terms:
        group_encoder = GroupEncoder.from_data(model._group_terms, data, model.base)
        encoder = replace(encoder, group_encoder=group_encoder)
        design = group_encoder.add_effects(design, data)
    options = model._coefficient_options
    if options.covariate_formulas or options.membership is not None:
        formulas = list(dict.fromkeys(options.covariate_formulas.values()))
        encoder, design = PersonCovariateEncoder.from_encoder(
            encoder, design, data, formulas, options.membership
        )
    return create_problem_from_design(
        model, data, encoder, design, for_estimation=for_estimation, prior_version=prior_version
    )


def create_problem_from_design(
    model: Model,
    data: ChoiceData,
    encoder: FormulaEncoder,
    design: DesignMatrix,
    *,
    for_estimation: bool = False,
    prior_version: int = PRIOR_VERSION,
) -> Problem:
    """Bind the model to data that `encoder` has already encoded as `design`."""
    person_weight = design.person_weight if design.has_survey_weights else None
    design = design.with_person_covariates(weight=person_weight, prior_version=prior_version)

    coords = {"term": list(design.terms)} | model._get_coords(design)
    coords |= model._coefficient_options.get_coords(design, model.priors or {})
    coords |= get_group_coords(design.group_effects)

    model._coefficient_options.validate_price_term(design, encoder)
    model = model._resolve_defaults(design)
    if for_estimation:
        model._validate_data(data, design)
    problem = Problem(model, data, encoder, model.create_likelihood(design), coords)
    if for_estimation:
        validate_group_effects(problem)
    return problem


def parse_mixing_distribution(
    model: Model, params: Mapping[Any, Any], problem: Problem, seed: RandomSeed = None
) -> MixingDistribution:
    """Convert user-supplied `params` to a mixing distribution for `problem`."""
    parsed_params = parse_params(params, problem)
    rng = np.random.default_rng(seed)
    parsed_params = model._draw_missing_params(parsed_params, problem.design, rng)
    group_effects = problem.design.group_effects
    if group_effects:
        draws = rng.normal(0, parsed_params[GROUP_SD.name][group_effects.effect_blocks])
        user_effects = parsed_params.get(GROUP_EFFECT.name, np.nan)
        parsed_params[GROUP_EFFECT.name] = np.where(np.isnan(user_effects), draws, user_effects)
    distribution = problem.distribution_factory(
        model._validate_params(parsed_params, problem.design)
    )
    if distribution.covariate_effects is None or "centre" not in getattr(params, "coords", ()):
        return distribution

    # `params` may come from other data. Move its mean to the covariate means of these data.
    params_center = params["centre"].sel(covariate=problem.coords["covariate"]).to_numpy()
    mean_offset = distribution.covariate_effects @ (
        problem.design.person_covariates.covariate_means - params_center
    )
    return distribution._replace(mean=distribution.mean + mean_offset)


def build_pymc_model(
    model: Model,
    problem: Problem,
    pilot: PilotEstimate | None,
    thread_count: int = 1,
    fitted_design: DesignMatrix | None = None,
) -> tuple[pm.Model, ModelBuildContext]:
    """Build the PyMC model, and return it with its build context.

    `pilot` is None for a model that the user receives. `fitted_design`, if given, scales the
    priors instead of `problem.design`.
    """
    design = problem.design
    model = model._resolve_defaults(design)
    context = ModelBuildContext(
        fitted_design or design, model.priors or {}, pilot, new_design=design
    )

    coords = {dim: labels for dim, labels in problem.coords.items() if labels}
    if problem.likelihood.is_panel:
        coords["person"] = list(design.persons)
    if not design.is_binary:
        coords["alt"] = list(design.alts)

    likelihood = problem.likelihood
    power = design.likelihood_power
    if power != 1:
        likelihood = likelihood.with_design(design.with_weights(power * design.weight))

    if design.group_effects and likelihood.new_level_count:
        free_index = design.group_effects.with_free_new_levels()
        likelihood = replace(likelihood, design=likelihood.design.with_group_effects(free_index))

    with pm.Model(coords=coords) as pymc_model:
        parameters = model._declare_variables(context)
        if design.group_effects:
            group_parameters = declare_group_effects(context, design.group_effects)
            values = pt.concatenate([parameters.structural_parameters, group_parameters])
            parameters = parameters._replace(structural_parameters=values)
        declare_observed_choices(likelihood, parameters, thread_count, context.temperature)
        if has_person_weights(problem) and (
            context.simulated_persons or not model._coefficient_options.has_random_coefficients
        ):
            assert isinstance(parameters, LikelihoodParameters)
            declare_survey_weights(problem.likelihood, parameters, context.simulated_persons)
        if pilot is not None:
            context.record_log_priors()
    return pymc_model, context


def fit_pilot(
    model: Model, problem: Problem, rng: np.random.Generator, start: MixingDistribution | None
) -> PilotEstimate:
    """Run the model's pilot from `start` unless None, and add any group effects to it."""
    group_effects = problem.design.group_effects
    if group_effects is None or model._has_group_effect_pilot:
        return model._fit_pilot(problem.likelihood, rng, start)

    if start is not None:
        own_parameters = group_effects.split_parameters(start.structural_parameters)[0]
        start = start._replace(structural_parameters=own_parameters)
    return fit_pilot_with_group_effects(
        problem.likelihood, lambda likelihood: model._fit_pilot(likelihood, rng, start)
    )


def run_estimator(
    model: Model, problem: Problem, estimator: Callable[[Likelihood], PointEstimate]
) -> Estimate:
    """Run `estimator` on the likelihood of `problem`, and issue its diagnostics as warnings."""
    # One BLAS thread: the matrices are small, and the estimators start threads themselves.
    with threadpool_limits(1):
        point = estimator(problem.likelihood)

    if point.diagnostics:
        warn_of_separation(problem, has_priors=False)
    diagnostics = point.diagnostics + warn_of_sign_violations(model, problem)
    estimate = Estimate(problem, replace(point, diagnostics=diagnostics))
    for message in (*map(str, point.diagnostics), *estimate.redundant_components):
        issue_warning(message, ConvergenceWarning)
    return estimate


def warn_of_data_problems(model: Model, problem: Problem) -> Diagnostics:
    """Run the checks that precede sampling, and warn of and return those that fail."""
    return (
        warn_of_separation(problem)
        + warn_of_sign_violations(model, problem)
        + warn_of_item_popularity(problem)
    )


def warn_of_sign_violations(model: Model, problem: Problem) -> Diagnostics:
    """Warn of and return each term whose mixing distribution excludes its MNL sign."""
    design = problem.design.with_group_effects(None)
    with threadpool_limits(1):
        diagnostics = detect_sign_violations(
            design, model._coefficient_options.resolve_terms(design).transform
        )
    for diagnostic in diagnostics:
        issue_warning(str(diagnostic), ConvergenceWarning)
    return diagnostics


def run_prior_predictive_check(
    model: Model,
    data: ChoiceData,
    *,
    by: ColumnNames,
    along: ColumnNames | None,
    draws: int,
    random_seed: RandomSeed,
) -> pd.DataFrame:
    """Run `Model.prior_ppc`, which documents the arguments."""
    validate_integer("draws", draws, *REPLICATE_COUNT_RANGE)
    problem = create_problem(model, data)
    model = model._resolve_defaults(problem.design)
    rng = np.random.default_rng(random_seed)

    pymc_model = build_pymc_model(model, problem, None)[0]
    prior_draws = pm.draw([pymc_model[name] for name in model.variable_dims], draws, rng)
    distributions = [
        problem.distribution_factory(dict(zip(model.variable_dims, draw_values, strict=True)))
        for draw_values in zip(*prior_draws, strict=True)
    ]

    table = run_predictive_checks(problem, distributions, None, by, along, draws, rng)
    # Prior predictions are not expected to be calibrated.
    return table.drop("calibration", errors="ignore")


def _get_default_config(model: Model, design: DesignMatrix) -> SamplerConfig:
    """Return the model's sampler settings, with shorter steps if a group term has few levels.

    The posterior SD of a coefficient is then proportional to an uncertain `group_sd`, and that
    funnel causes divergences.
    """
    config = model._get_sampler_defaults(design)
    blocks = design.group_effects.blocks if design.group_effects else ()
    if all(len(block.levels) > _MAX_FEW_LEVELS for block in blocks):
        return config
    return config.with_overrides(target_accept=max(config.target_accept, _FEW_LEVELS_TARGET_ACCEPT))


def fit_posterior(
    model: Model,
    data: ChoiceData,
    *,
    method: Literal["nuts", "laplace"],
    draws: int | None,
    tune: int | None,
    chains: int | None,
    random_seed: RandomSeed,
    progressbar: bool | str,
    start: Mapping[str, Any] | None,
    sample_kwargs: dict[str, Any],
) -> Fit:
    """Run `Model.fit`, which documents the arguments."""
    problem = create_problem(model, data)
    model = model._resolve_defaults(problem.design)
    rng = np.random.default_rng(random_seed)
    if start is not None and problem.component_dim is None:
        raise ValueError("start= applies only to models with segments or tastes. Omit it.")
    if method == "laplace" and model._group_terms:
        raise ValueError(
            f"method='laplace' needs a mode that represents the posterior, and the effects of "
            f"{model._group_terms[0]} have none. Leave method= out, or use estimate."
        )

    # Refits for cross-validation reuse the configuration, so it must record the user's settings.
    nuts_options = sample_kwargs.get("nuts") or {}
    target_accept = nuts_options.get("target_accept", sample_kwargs.get("target_accept"))
    max_treedepth = nuts_options.get("max_treedepth", nuts_options.get("maxdepth"))
    config = _get_default_config(model, problem.design).with_method(method)
    has_fixed_coefficients = not model._coefficient_options.has_random_coefficients
    if has_fixed_coefficients and find_separated_tags(problem.encoder, problem.design):
        config = config.with_overrides(target_accept=_SEPARATION_TARGET_ACCEPT)
    config = config.with_overrides(
        draws=draws,
        tune=tune,
        chains=chains,
        target_accept=target_accept,
        max_treedepth=max_treedepth,
    )

    # Check the size limits before the pilot, which can take long.
    elements_per_draw = sum(
        prod(len(problem.get_labels(dim)) for dim in dims) for dims in model.variable_dims.values()
    )
    validate_population_size(elements_per_draw * config.chains * config.draws)
    if len(problem.design.persons) * len(problem.design.terms) > _EARLY_SIZE_CHECK_THRESHOLD:
        validate_draw_size(build_pymc_model(model, problem, None)[0])

    initial_distribution = (
        None if start is None else parse_mixing_distribution(model, start, problem, 0)
    )
    data_diagnostics = warn_of_data_problems(model, problem)

    requested_names = sample_kwargs.get("var_names")
    if requested_names is not None:  # add the variables that the result requires
        is_identity = model._coefficient_options.resolve_terms(problem.design).transform.is_identity
        person_variable_name = PERSON_COEF_NAME if is_identity else PERSON_NORMAL_NAME
        person_names = [person_variable_name] if "coef_sd" in model.variable_dims else []
        if model.has_shared_deviations:
            person_names = [PERSON_NOISE_NAME, TASTE_NOISE_NAME]
        var_names = [*model.variable_dims, *person_names, LOG_PRIOR_NAME, *requested_names]
        sample_kwargs["var_names"] = list(dict.fromkeys(var_names))

    with threadpool_limits(1):
        pilot = fit_pilot(model, problem, rng, initial_distribution)
    sampler = _create_sampler(model, problem, config, rng, progressbar, sample_kwargs)
    idata, interruptions = sampler.sample_posterior(
        [pilot, *pilot.other_modes], adjust_for_survey=True
    )

    diagnostics = pilot.diagnostics + interruptions + data_diagnostics
    fit = create_fit(
        problem, idata, SamplingMetadata(config, int(rng.integers(2**32)), diagnostics)
    )
    failed_checks = get_failed_checks(fit.diagnose())
    if len(failed_checks):
        lines = "\n".join("- " + failed_checks["finding"] + " " + failed_checks["remedy"])
        message = f"Do not trust this fit yet.\n{lines}"
        issue_warning(message, ConvergenceWarning)
    return fit


def refit_posterior(
    model: Model,
    problem: Problem,
    config: SamplerConfig,
    starts: list[MixingDistribution],
    rng: np.random.Generator,
) -> xr.DataTree:
    """Sample the posterior of `problem` from each of `starts`, without a progress bar."""
    with threadpool_limits(1):
        pilots = [
            fit_pilot(model, problem, rng, start if problem.component_dim else None)
            for start in starts
        ]

    sampler = _create_sampler(model, problem, config, rng, False, {})
    idata, interruptions = sampler.sample_posterior(pilots, adjust_for_survey=False)
    if interruptions:
        raise KeyboardInterrupt
    return idata


def _create_sampler(
    model: Model,
    problem: Problem,
    config: SamplerConfig,
    rng: np.random.Generator,
    progressbar: bool | str,
    sample_kwargs: dict[str, Any],
) -> PosteriorSampler:
    """Create the sampler of one fit or refit."""
    thread_count = config.get_gradient_thread_count(sample_kwargs.get("cores"))
    build_model = partial(build_pymc_model, model, problem, thread_count=thread_count)
    random_spec = model._coefficient_options.resolve_terms(problem.design)
    priors = model.priors or {}
    return PosteriorSampler(
        problem, build_model, random_spec, priors, config, rng, progressbar, sample_kwargs
    )


def simulate_choices(
    model: Model,
    problem: Problem,
    distribution: MixingDistribution,
    data: ChoiceData,
    rng: np.random.Generator,
) -> ChoiceData:
    """Return the tasks of `data` with choices by new persons drawn from `distribution`.

    If `data` lists a sample of the alternatives, each choice is made from the full choice set,
    and the alternatives are then sampled again.
    """
    if data.times is not None:
        raise ValueError(
            "In event data each choice changes the later tasks. Simulate with RepeatChoice."
        )

    # Each block must give a new level the same effect.
    level_seed = int(rng.integers(2**63)) if problem.design.group_effects else 0

    def simulate_block(block: ChoiceData) -> ChoiceData:
        if block is problem.data:
            likelihood = problem.likelihood
        else:
            likelihood = model.create_likelihood(problem.encoder.transform(block))
        if group_effects := likelihood.design.group_effects:
            noise = group_effects.noise_source.draw_random(level_seed)
            likelihood = likelihood.with_new_level_noise(noise)
        return block.with_choices(distribution.simulate_responses(likelihood, rng))

    if data.source is None or data.listed is None:
        return simulate_block(data)

    first_labels, *other_labels = (
        simulate_block(block).chosen_labels for block in data.iter_blocks()
    )
    chosen_labels = first_labels.append(other_labels)
    return data.from_source(data.source, data.source_task_indices, chosen_labels, data.listed, rng)
