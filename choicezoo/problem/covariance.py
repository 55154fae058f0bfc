"""Sandwich covariances of a point estimate, and Krinsky-Robb draws of its parameters.

A covariance is stored as a factor: for each variable, an array with the variable's shape and a last
axis of directions. Along these directions, the inverse-Hessian covariance is the identity.
"""

from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from choicezoo.estimation.optimize import SINGULAR_HESSIAN
from choicezoo.estimation.point_estimate import PointEstimate
from choicezoo.estimation.sandwich import (
    compute_kish_factor,
    compute_task_scores,
    count_clusters,
    sum_score_products,
)
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import draw_qmc_normal
from choicezoo.parameters.spec import ParameterDict, ParameterSpecs
from choicezoo.problem.problem import Problem
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.typing import FloatArray

type StandardErrorKind = Literal["hessian", "robust", "clustered"]

_FINITE_DIFFERENCE_STEP = 1e-4  # in standard errors
_MIN_SCORE_VARIANCE = 1e-2  # relative to the Hessian. Below it, a direction may be separated.


def validate_se_kind(se_kind: StandardErrorKind) -> None:
    """Raise ValueError unless `se_kind` is a type of standard error."""
    valid_kinds = get_args(StandardErrorKind.__value__)
    if se_kind not in valid_kinds:
        raise make_unknown_name_error("kind of standard error", se_kind, valid_kinds, "se=")


def select_survey_se_kind(cluster_count: int, task_count: int) -> StandardErrorKind:
    """Return the default under survey weights, from the numbers of weighted persons and tasks."""
    return "clustered" if 1 < cluster_count < task_count else "robust"


def select_default_se_kind(problem: Problem, point: PointEstimate) -> StandardErrorKind:
    """Return "hessian", or a sandwich type if there are survey weights and a covariance."""
    design = problem.design
    if not design.has_survey_weights or point.covariance_factor is None:
        return "hessian"
    return select_survey_se_kind(count_clusters(design), int(np.count_nonzero(design.weight)))


def compute_sandwich_factor(
    score_products: FloatArray,
    cluster_count: int,
    se_kind: StandardErrorKind,
    diagnostics: Diagnostics,
) -> FloatArray:
    """Return a factor of the sandwich's middle matrix, from the sum of the scores' outer products.

    `score_products` has the shape (direction, direction). Under separation the scores vanish along
    some directions, so those retain the very large variance of the inverse Hessian.
    """
    small_sample_factor = cluster_count / (cluster_count - 1) if se_kind == "clustered" else 1
    eigenvalues, eigenvectors = np.linalg.eigh(score_products * small_sample_factor)
    if any(diagnostic.name == SINGULAR_HESSIAN.name for diagnostic in diagnostics):
        eigenvalues = np.where(eigenvalues < _MIN_SCORE_VARIANCE, 1.0, eigenvalues)
    return np.asarray(eigenvectors * np.sqrt(eigenvalues.clip(0)))


def compute_mean_design_effect(problem: Problem, point: PointEstimate) -> float:
    """Return the mean eigenvalue of the design-effect matrix, or Kish's factor without scores."""
    if not problem.design.has_survey_weights:
        return 1.0
    if point.covariance_factor is None:
        return compute_kish_factor(problem.design.weight)
    se_kind = select_default_se_kind(problem, point)
    return compute_mean_variance(_compute_middle_factor(problem, point, se_kind))


def compute_mean_variance(factor: FloatArray) -> float:
    """Return the mean diagonal element of `factor @ factor.T`."""
    return float(np.sum(factor**2) / max(len(factor), 1))


def compute_covariance_factor_by_type(
    problem: Problem, point: PointEstimate, se_kind: StandardErrorKind
) -> ParameterDict | None:
    """Return the covariance factor for the standard errors of type `se_kind`."""
    validate_se_kind(se_kind)
    if se_kind == "hessian":
        return point.covariance_factor
    if point.covariance_factor is None:
        if point.se is None:
            raise ValueError(f"{point.method} gives no standard errors. Use the posterior.")
        raise ValueError(
            "This estimate was saved without its covariance. Estimate the model again."
        )
    middle_factor = _compute_middle_factor(problem, point, se_kind)
    return {
        name: hessian_factor @ middle_factor
        for name, hessian_factor in point.covariance_factor.items()
    }


def _compute_middle_factor(
    problem: Problem, point: PointEstimate, se_kind: StandardErrorKind
) -> FloatArray:
    """Return a factor of the sandwich's middle matrix, from stored or finite-difference scores."""
    assert point.covariance_factor is not None
    if point.is_conditional and point.score_products is None:
        raise ValueError(
            f"{se_kind.capitalize()} errors cover pooled qualities only under survey weights. Pass "
            "quality=False, or use the default errors."
        )
    design = problem.design
    cluster_count = count_clusters(design)
    if se_kind == "clustered" and (problem.data.tasks.roles.person is None or cluster_count < 2):
        raise ValueError(
            "Clustered errors need two or more persons. Pass person= when you make the data, or "
            "use se='robust'."
        )

    if point.score_products is not None:
        score_products = point.score_products[se_kind]
    elif point.scores is not None:
        score_products = point.scores.T @ point.scores
    else:
        if point.squared_frequencies:
            design = replace(design, has_survey_weights=True)
        task_scores = _compute_task_scores(problem, point.params, point.covariance_factor)
        score_products = sum_score_products(design, task_scores, se_kind == "clustered")
    if point.effect_score_products is not None:
        end = len(score_products) - _count_sd_directions(point)
        data_products = score_products[:end, :end]
        score_products = point.effect_score_products[se_kind].copy()
        score_products[:end, :end] += data_products
    return compute_sandwich_factor(score_products, cluster_count, se_kind, point.diagnostics)


def _count_sd_directions(point: PointEstimate) -> int:
    """Return the number of final directions that belong to the SDs of group effects."""
    return sum(np.size(point.params.get(name, ())) for name in ("group_sd", "quality_sd"))


def compute_independent_errors(point: PointEstimate, specs: ParameterSpecs) -> ParameterDict:
    """Return the part of each item-level variable's standard error that its factor omits.

    The factor has only the part that is correlated with the population-level parameters.
    """
    return {
        name: np.sqrt((point.se[name] ** 2 - np.vecdot(factor, factor)).clip(0))
        for name, factor in (point.covariance_factor or {}).items()
        if point.se is not None and name in specs and specs[name].is_item_level
    }


def _compute_task_scores(
    problem: Problem, params: ParameterDict, covariance_factor: ParameterDict
) -> FloatArray:
    """Return the scores (task, direction) of independent tasks, by central differences."""

    def to_likelihood_parameters(step: FloatArray) -> LikelihoodParameters:
        perturbed = _perturb_params(params, problem.parameter_specs, covariance_factor, step)
        population = problem.distribution_factory(perturbed)
        return population.transform_noise(problem.design.person_covariates)

    origin = np.zeros(_count_directions(covariance_factor))
    return compute_task_scores(
        problem.likelihood, to_likelihood_parameters, origin, _FINITE_DIFFERENCE_STEP
    )


def draw_krinsky_robb(
    params: ParameterDict,
    specs: ParameterSpecs,
    covariance_factor: ParameterDict,
    draw_count: int,
    independent_errors: ParameterDict | None = None,
) -> list[ParameterDict]:
    """Return antithetic Krinsky-Robb draws around an estimate, constrained to their support.

    `independent_errors` has the standard deviations of further noise on each element.
    """
    pair_count = -(-draw_count // 2)  # ceiling division
    noise = draw_qmc_normal(pair_count, (_count_directions(covariance_factor),), 0)
    steps = np.vstack([noise, -noise])[:draw_count]
    draws = [_perturb_params(params, specs, covariance_factor, step) for step in steps]
    rng = np.random.default_rng(0)
    for name, sd in (independent_errors or {}).items():
        errors = rng.normal(0, sd, (pair_count, *sd.shape))
        for draw, error in zip(draws, np.vstack([errors, -errors]), strict=False):
            draw[name] = draw[name] + error
    for name, spec in specs.items():
        _, default_upper = spec.default_bounds
        if name in params and default_upper < np.inf:
            upper = params[name].clip(default_upper)  # a prior may have allowed a larger estimate
            for draw in draws:
                draw[name] = draw[name].clip(max=upper)
    return draws


def _count_directions(covariance_factor: ParameterDict) -> int:
    return max((factor.shape[-1] for factor in covariance_factor.values()), default=1)


def _perturb_params(
    params: ParameterDict, specs: ParameterSpecs, covariance_factor: ParameterDict, step: FloatArray
) -> ParameterDict:
    """Return `params + covariance_factor @ step`, with each variable mapped into its support."""
    perturbed: ParameterDict = params | {
        name: params[name] + factor @ step for name, factor in covariance_factor.items()
    }
    for name, spec in specs.items():
        if name in params and spec.support.project is not None:
            perturbed[name] = spec.support.project(perturbed[name], params[name])
    return perturbed
