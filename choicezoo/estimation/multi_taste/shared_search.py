"""The variational estimate and the pilot of tastes that share each person's deviation."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, logit

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.laplace_em.em import fit_penalized_mnl
from choicezoo.estimation.multi_taste.fit import normalize_tastes
from choicezoo.estimation.multi_taste.subset_em import (
    UNREPLICATED_TASTE_OPTIMUM,
    create_taste_membership_model,
)
from choicezoo.estimation.multi_taste.variational import (
    Approximation,
    SharedDeviationDensity,
    maximize_elbo,
)
from choicezoo.estimation.point_estimate import (
    GroupEffectQuadratic,
    PilotEstimate,
    PointEstimate,
    combine_pilots,
)
from choicezoo.likelihood.catalog.factored import (
    FactoredGradient,
    FactoredLikelihood,
    FactoredParameters,
)
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD
from choicezoo.parameters.shared_deviations import TASTE_SD
from choicezoo.parameters.spec import ParameterDict
from choicezoo.parameters.taste_contrasts import MIN_RECURRING_CORRELATION, correlate_contrasts
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.executors import map_starts
from choicezoo.utils.numerics import TINY, compute_jacobians
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray

# Each stage has Adam's learning rates, and the largest number of runs that enter it.
_SEARCH_RATES = np.geomspace(0.15, 0.03, 180)
_REFINEMENT_RATES = np.geomspace(0.06, 0.01, 300)
_MAX_REFINED_COUNT = 4
_START_NORM = 1.5  # of a taste's random standardized coefficients
_MAX_MODE_COUNT = 2
_MAX_ELBO_GAP = 7.0
_SCORE_PAIR_COUNT = 8  # antithetic pairs of draws, over which the persons' scores are averaged
_MAX_EXPLAINED_FRACTION = 0.9
_FINITE_DIFFERENCE_STEP = 1e-5
_MAX_COUPLING_ELEMENTS = 5_000_000
_MIN_PILOT_SD = 0.2  # in units of utility. Mean-field inference understates weakly known SDs.


def _search_optima(
    density: SharedDeviationDensity,
    start_count: int,
    rng: np.random.Generator,
    start_coef: FloatArray | None = None,
) -> tuple[list[Approximation], Diagnostics]:
    """Return the distinct optima, best first, from random starts or else from `start_coef`."""
    likelihood = density.factored.likelihood
    design = likelihood.design
    shape = (likelihood.taste_count, len(design.terms))
    if start_coef is not None:
        starts = [start_coef @ density.basis.T]
    else:
        mnl_likelihood = Likelihood.from_design(design.with_group_effects(None), is_panel=False)
        center = fit_penalized_mnl(mnl_likelihood).mean @ density.basis.T
        noise = rng.standard_normal((start_count if shape[0] > 1 else 1, *shape))
        starts = list(center + ~density.is_intercept * noise * _START_NORM / np.sqrt(shape[1]))

    def run_stage(runs: Sequence[Approximation], rates: FloatArray) -> list[Approximation]:
        seed = rng.integers(2**32)  # common random numbers make the ELBOs comparable
        results = map_starts(
            lambda run: maximize_elbo(density, run, rates, np.random.default_rng(seed)), runs
        )
        return sorted(results, key=lambda result: -result.elbo)

    def is_same_optimum(first: Approximation, second: Approximation) -> bool:
        coefs = (
            density.to_parameters(density.split_vector(run.mean))[0] for run in (first, second)
        )
        correlation = correlate_contrasts(design, *coefs)
        matched = correlation[linear_sum_assignment(correlation, maximize=True)]
        return bool(matched.min() >= MIN_RECURRING_CORRELATION)

    runs = run_stage(list(map(density.create_start, starts)), _SEARCH_RATES)
    runs = run_stage(runs[:_MAX_REFINED_COUNT], _REFINEMENT_RATES)
    optima: list[Approximation] = []
    for run in runs:
        if not any(is_same_optimum(run, better) for better in optima):
            optima.append(run)
    if len(optima) == len(runs) > 1:
        return optima, (UNREPLICATED_TASTE_OPTIMUM.format_finding(start_count),)
    return optima, ()


def _get_params(density: SharedDeviationDensity, vector: FloatArray) -> ParameterDict:
    """Return the population variables at the flat `vector`, other than those of membership."""
    variables = density.split_vector(vector)
    parameters = density.to_parameters(variables)
    params = {
        "coef": parameters.taste_coef,
        "coef_sd": np.exp(variables.log_sd) * density.deviation_unit,
    }
    if len(parameters.taste_coef) > 1:
        params[TASTE_SD.name] = np.exp(variables.log_taste_sd[0]) * density.has_taste_intercepts
    if group_effects := density.factored.likelihood.design.group_effects:
        _, sd, effects = group_effects.split_parameters(parameters.structural_parameters)
        params |= {GROUP_SD.name: sd, GROUP_EFFECT.name: effects}
    return params


def estimate_by_variational_inference(
    likelihood: Likelihood, temperature: float, start_count: int, rng: np.random.Generator
) -> PointEstimate:
    """Return the means of the best mean-field approximation, and the log-likelihood at them."""
    factored = FactoredLikelihood.from_likelihood(likelihood, temperature)
    density = SharedDeviationDensity(factored, temperature)
    (best, *_), diagnostics = _search_optima(density, start_count, rng)

    parameters = density.to_parameters(density.split_vector(best.mean))
    gradient = factored.compute_gradient(parameters)
    conditional = factored.expand_parameters(parameters)
    conditional = conditional._replace(log_weight=np.log(gradient.posterior + TINY))
    params = _get_params(density, best.mean)
    taste_params = {
        "coef": params["coef"],
        "share": gradient.posterior.mean(axis=0) @ likelihood.subset_membership,
    }
    taste_params, conditional = normalize_tastes(likelihood.design, taste_params, conditional)
    return PointEstimate(
        "variational inference",
        params | taste_params,
        None,
        float(gradient.loglik.sum()),
        conditional,
        diagnostics,
        is_conditional=True,
    )


def fit_shared_deviation_pilot(
    likelihood: Likelihood,
    temperature: float,
    start_count: int,
    rng: np.random.Generator,
    start_coef: FloatArray | None,
) -> PilotEstimate:
    """Return the pilot by variational inference, from `start_coef` or else from random starts."""
    factored = FactoredLikelihood.from_likelihood(likelihood, temperature)
    density = SharedDeviationDensity(factored, temperature)
    optima, diagnostics = _search_optima(density, start_count, rng, start_coef)
    optima = [optimum for optimum in optima if optima[0].elbo - optimum.elbo < _MAX_ELBO_GAP]
    pilots = [_make_pilot(density, optimum, rng) for optimum in optima[:_MAX_MODE_COUNT]]
    return combine_pilots(pilots, diagnostics)


def _make_pilot(
    density: SharedDeviationDensity, optimum: Approximation, rng: np.random.Generator
) -> PilotEstimate:
    """Expand the log-likelihood to second order around `optimum`, at one draw of the persons."""
    likelihood = density.factored.likelihood
    person_sd = np.exp(optimum.log_sd) * (np.arange(len(optimum.mean)) >= density.offsets[-3])
    gradients = []
    for _ in range(_SCORE_PAIR_COUNT):
        offset = person_sd * rng.standard_normal(len(person_sd))
        for vector in (optimum.mean + offset, optimum.mean - offset):
            parameters = density.to_parameters(density.split_vector(vector))
            gradients.append(density.factored.compute_gradient(parameters))
    score = FactoredGradient._make(np.mean(field, axis=0) for field in zip(*gradients, strict=True))

    variables = density.split_vector(optimum.mean)
    params = _get_params(density, optimum.mean) | {
        "coef_scale": np.exp(variables.log_coef_scale[0]),
        "membership": expit(variables.membership_logit.clip(logit(0.02), logit(0.98))),
        "logits": create_taste_membership_model(likelihood).fit_logits(score.posterior),
        "person_noise": variables.person_noise,
        TASTE_SD.name: np.maximum(np.exp(variables.log_taste_sd[0]), _MIN_PILOT_SD),
    }
    params |= _approximate_deviation_likelihood(
        "person_noise", score.person_coef, params["coef_sd"]
    )
    params |= _approximate_deviation_likelihood(
        "taste_noise", score.person_intercept, np.exp(variables.log_taste_sd)
    )
    min_sd = _MIN_PILOT_SD * density.is_intercept * density.deviation_unit
    params["coef_sd"] = np.maximum(params["coef_sd"], min_sd)
    information, quadratic = _compute_curvature(density.factored, parameters)
    return PilotEstimate(params, information, objective=optimum.elbo, group_quadratic=quadratic)


def _approximate_deviation_likelihood(
    name: str, score: FloatArray, sd: FloatArray
) -> ParameterDict:
    """Return the precision and the linear term of a quadratic log-likelihood of the deviations.

    `score` (person, coordinate) is the posterior mean of the gradient, so `sd * score` is that of
    the noise. Its mean square is the fraction of the prior variance that the choices explain. All
    persons share the precision.
    """
    mean_square = (score**2).mean(axis=0)
    inflation = 1 / (1 - (sd**2 * mean_square).clip(max=_MAX_EXPLAINED_FRACTION))
    return {f"{name}_precision": mean_square * inflation, f"{name}_linear_term": score * inflation}


def _compute_curvature(
    factored: FactoredLikelihood, parameters: FactoredParameters
) -> tuple[FloatArray, GroupEffectQuadratic | None]:
    """Return the information (taste, term, term) about the tastes, and the effects' quadratic."""
    design = factored.likelihood.design
    coef = parameters.taste_coef
    unit = np.tile(1 / design.term_scale, len(coef))

    def compute_negative_gradients(step: FloatArray) -> list[FloatArray]:
        trial = parameters._replace(taste_coef=coef + (unit * step).reshape(coef.shape))
        gradient = factored.compute_gradient(trial)
        return [-gradient.taste_coef.ravel(), -gradient.structural_parameters]

    jacobians = compute_jacobians(
        compute_negative_gradients, np.zeros(coef.size), _FINITE_DIFFERENCE_STEP, central=False
    )
    information, coupling = (jacobian / unit for jacobian in jacobians)
    blocks = np.einsum("kakb->kab", information.reshape(*coef.shape, *coef.shape))

    # Summing out the subsets can make the observed information indefinite.
    scale = np.outer(design.term_scale, design.term_scale)
    eigenvalues, eigenvectors = np.linalg.eigh((blocks + blocks.mT) / 2 / scale)
    blocks = (eigenvectors * abs(eigenvalues)[:, None]) @ eigenvectors.mT * scale
    if design.group_effects is None:
        return blocks, None

    first_effect = len(coupling) - design.group_effects.effect_count
    coupling = coupling[first_effect:]
    precision = _compute_effect_precision(factored, parameters, design)
    gradient = factored.compute_gradient(parameters).structural_parameters[first_effect:]
    linear_term = gradient + precision * parameters.structural_parameters[first_effect:]
    if coupling.size > _MAX_COUPLING_ELEMENTS:
        return blocks, GroupEffectQuadratic(precision, linear_term)
    return blocks, GroupEffectQuadratic(precision, linear_term + coupling @ coef.ravel(), coupling)


def _compute_effect_precision(
    factored: FactoredLikelihood, parameters: FactoredParameters, design: DesignMatrix
) -> FloatArray:
    """Return the expected information about each group effect, given the persons' tastes."""
    assert design.group_effects is not None
    likelihood = factored.likelihood
    conditional = likelihood.condition_on_choices(factored.expand_parameters(parameters))
    probability = likelihood.predict_probabilities([conditional])[0]
    row_weight = design.weight[offsets_to_group_indices(design.task_offsets)]
    variance = np.bincount(
        design.unique_row_index,
        row_weight * probability * (1 - probability),
        design.unique_row_count,
    )
    return np.asarray(variance @ design.group_effects.matrix.power(2))
