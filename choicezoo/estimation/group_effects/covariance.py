"""Add the uncertainty of the group effects to the covariance of a model's parameters.

Given the effects, the errors of the model's parameters are standard normal along the *directions*
of its covariance factor. The result has as many new directions, and then one for each block's SD.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag, eigh

from choicezoo.estimation.group_effects.information import LogitInformation
from choicezoo.estimation.group_effects.posterior import EffectPosterior
from choicezoo.estimation.group_effects.profile import (
    ModelObjective,
    ModelOptimum,
    ProfileLikelihood,
    to_model_optimum,
)
from choicezoo.estimation.optimize import OptimizationResult
from choicezoo.estimation.point_estimate import PointEstimate, compute_standard_errors
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD
from choicezoo.utils.numerics import TINY, compute_jacobians
from choicezoo.utils.typing import FloatArray

_FINITE_DIFFERENCE_STEP = 1e-6
_CURVATURE_STEP = 1e-3
# The curvature of the gradient correction is measured where the effects absorb most information.
_MIN_CURVATURE_FRACTION = 0.05
_MAX_CURVATURE_DIRECTIONS = 8
_MIN_RELATIVE_INFORMATION = 0.5  # with that curvature, over the information without it
_MAX_ABSORBED_FRACTION = 0.999  # of a direction's information, by the effects
_MAX_ABSORBED_VARIANCE_FRACTION = 0.9  # of a variance's information, by the other parameters


class ParameterExpansion(NamedTuple):
    """A model's optimum `theta` in dimensionless parameters, and its value at nearby ones."""

    theta: FloatArray
    covariance_factor: FloatArray  # (parameter, direction), given the effects
    evaluate: Callable[[FloatArray], ModelOptimum]

    @classmethod
    def from_objective(cls, objective: ModelObjective, result: OptimizationResult) -> Self:
        """Expand `objective` around the maximizer in `result`."""
        return cls(result.theta, result.covariance_factor, partial(to_model_optimum, objective))


class _VarianceDerivatives(NamedTuple):
    """The derivatives (..., block) in each block's variance, at constant effects and parameters."""

    offsets: FloatArray  # of the variance offsets
    row_scores: FloatArray  # through those offsets
    prior_gradient: FloatArray  # of the log prior's gradient in the effects
    model_correction: FloatArray  # of the results of `compute_gradient_corrections`
    row_correction: FloatArray


def _differentiate_variances(
    profile: ProfileLikelihood, posterior: EffectPosterior, effects: FloatArray
) -> _VarianceDerivatives:
    """Difference over one standard error of each variance."""

    def evaluate(point: EffectPosterior) -> tuple[Any, ...]:
        offsets = point.compute_variance_offsets()
        return offsets, *profile.compute_gradient_corrections(point, offsets)

    values = evaluate(posterior)
    columns = []
    sd_changes = posterior.compute_sd_standard_errors().clip(max=1 / posterior.index.block_scale)
    for block, sd_change in enumerate(np.diag(sd_changes)):
        perturbed = posterior.with_sd(posterior.sd + sd_change)
        variance_change = perturbed.sd[block] ** 2 - posterior.sd[block] ** 2
        offsets, *corrections = (
            (new - old) / variance_change
            for new, old in zip(evaluate(perturbed), values, strict=True)
        )
        is_member = posterior.index.effect_blocks == block
        prior_gradient = is_member * effects / posterior.prior_variance**2
        columns.append(
            (offsets, profile.compute_score_change(offsets), prior_gradient, *corrections)
        )
    return _VarianceDerivatives._make(
        np.column_stack(parts) for parts in zip(*columns, strict=True)
    )


def _subtract_information(information: FloatArray, absorbed: FloatArray) -> FloatArray:
    """Return the inverse of `information` minus `absorbed`, as a factor (block, direction)."""
    fractions, vectors = eigh((absorbed + absorbed.T) / 2, information)
    return np.asarray(vectors / np.sqrt(1 - fractions.clip(0, _MAX_ABSORBED_VARIANCE_FRACTION)))


def _compute_cross_information(
    profile: ProfileLikelihood, expansion: ParameterExpansion, utility_changes: FloatArray
) -> list[FloatArray]:
    """Return the information (..., direction) with the effects, terms and `utility_changes`."""

    def compute_scores(theta: FloatArray) -> FloatArray:
        draws = expansion.evaluate(theta).draws
        scores = profile.likelihood.compute_row_scores(draws, profile.offsets)
        return np.hstack([scores @ matrix for matrix in matrices])

    matrices = (profile.multipliers, profile.terms, utility_changes)
    scores = compute_scores(expansion.theta)
    information = np.zeros((len(scores), expansion.covariance_factor.shape[1]))
    for index, direction in enumerate(expansion.covariance_factor.T):
        step_size = _FINITE_DIFFERENCE_STEP / np.linalg.norm(direction)
        change = scores - compute_scores(expansion.theta + step_size * direction)
        information[:, index] = change / step_size
    return np.split(information, np.cumsum([matrix.shape[1] for matrix in matrices[:-1]]))


def _compute_correction_information(
    profile: ProfileLikelihood,
    posterior: EffectPosterior,
    expansion: ParameterExpansion,
    residual: FloatArray,
) -> list[FloatArray]:
    """Return the information from `compute_gradient_corrections`, with shape (..., direction).

    It is with the directions, the effects and the terms. `residual` (effect, direction) is the
    cross information that no shift of the coefficients explains.
    """
    sizes = [residual.shape[1], profile.multipliers.shape[1], profile.terms.shape[1]]
    fractions, vectors = np.linalg.eigh(residual.T @ posterior.solve_marginal(residual))
    vectors = vectors[:, fractions > _MIN_CURVATURE_FRACTION][:, -_MAX_CURVATURE_DIRECTIONS:]
    if profile.is_logit or not vectors.size:
        return [np.zeros((size, sizes[0])) for size in sizes]

    factor = expansion.covariance_factor
    lengths = np.linalg.norm(factor @ vectors, axis=0)
    offsets = profile.variance_offsets

    def compute_corrections(step: FloatArray) -> list[FloatArray]:
        optimum = expansion.evaluate(expansion.theta + factor @ vectors @ (step / lengths))
        nearby = ProfileLikelihood(profile.likelihood, optimum, profile.effects, offsets, posterior)
        gradient, row_scores = nearby.compute_gradient_corrections(
            EffectPosterior(nearby.information, posterior.sd, posterior.coef_precision), offsets
        )
        return [gradient @ factor, row_scores @ profile.multipliers, row_scores @ profile.terms]

    origin = np.zeros(len(lengths))
    jacobians = compute_jacobians(compute_corrections, origin, _CURVATURE_STEP, central=False)
    columns, *cross_columns = (-lengths * jacobian for jacobian in jacobians)
    # The symmetric matrix of least norm whose product with `vectors` is `columns`.
    half = (columns - vectors @ (vectors.T @ columns) / 2) @ vectors.T
    return [half + half.T, *(part @ vectors.T for part in cross_columns)]


def _solve_joint(
    posterior: EffectPosterior,
    cross_information: FloatArray,
    shift_information: FloatArray,
) -> FloatArray:
    """Return the effects' covariance, with all parameters integrated out, times the first array.

    Both arrays are (effect, direction). `shift_information` is the part of `cross_information`
    that acts through a common shift of the coefficients, which `posterior` integrates out exactly.
    The Woodbury identity adds the rest.
    """
    residual = cross_information - shift_information
    solved = posterior.solve_marginal(residual)
    absorbed = residual.T @ solved
    fractions, vectors = np.linalg.eigh((absorbed + absorbed.T) / 2)
    inflation = (vectors / (1 - fractions.clip(0, _MAX_ABSORBED_FRACTION))) @ vectors.T
    correction = solved @ (inflation @ (solved.T @ cross_information))
    return np.asarray(posterior.solve_marginal(shift_information) + solved + correction)


def _compute_concentration(information: LogitInformation, by_person: bool) -> FloatArray:
    """Return the sum (effect,) of the squared shares of persons or tasks in each information."""
    design = information.design
    stages = design.stages
    clusters = stages.person if by_person else np.arange(len(stages.person))
    squares = information.multipliers.power(2)
    mass = design.sum_by_cluster(clusters, information.row_mass) @ squares
    frequency = np.ones(mass.shape[0])
    if not (by_person or stages.has_survey_weights):
        frequency = stages.weight.clip(1)
    return np.asarray((1 / frequency) @ mass.power(2) / (mass.sum(axis=0) ** 2 + TINY))


def add_effect_covariance(
    point: PointEstimate,
    expansion: ParameterExpansion,
    profile: ProfileLikelihood,
    posterior: EffectPosterior,
) -> PointEstimate:
    """Return `point` with the covariance of all parameters, including the group parameters.

    `point` has the group parameters in `params`, and the covariance given the effects.
    """
    assert point.covariance_factor is not None
    effects = point.params[GROUP_EFFECT.name]
    derivatives = _differentiate_variances(profile, posterior, effects)
    # The directions are standardized under the model's weights, and the effects under theirs.
    root_ratio = np.sqrt(profile.likelihood.weight_ratio)
    cross, term_cross, offset_cross = (
        root_ratio * information
        for information in _compute_cross_information(profile, expansion, derivatives.offsets)
    )
    residual = cross - profile.coef_shift.T @ term_cross
    correction, cross_correction, term_correction = _compute_correction_information(
        profile, posterior, expansion, residual
    )
    cross += root_ratio * cross_correction
    shift_cross = profile.coef_shift.T @ (term_cross + root_ratio * term_correction)
    eigenvalues, vectors = np.linalg.eigh(correction)
    whitening = vectors / np.sqrt((1 + eigenvalues).clip(_MIN_RELATIVE_INFORMATION))
    cross = cross @ whitening
    solved = _solve_joint(posterior, cross, shift_cross @ whitening)
    added = cross.T @ solved
    eigenvalues, vectors = np.linalg.eigh((added + added.T) / 2)
    sd = np.sqrt(1 + eigenvalues.clip(0))
    rotation = whitening @ vectors * sd
    effect_factor = -solved @ vectors / sd

    # The response of all parameters to each variance, which also lowers its information.
    row_gradient = derivatives.row_scores + derivatives.row_correction
    effect_gradient = derivatives.prior_gradient + profile.multipliers.T @ row_gradient
    model_correction = np.broadcast_to(
        derivatives.model_correction, (len(expansion.theta), len(posterior.sd))
    )
    model_gradient = expansion.covariance_factor.T @ model_correction / root_ratio - offset_cross.T
    model_response = effect_factor.T @ effect_gradient + rotation.T @ model_gradient
    conditional_response = posterior.solve_conditional(effect_gradient)
    absorbed = (
        model_response.T @ model_response
        + effect_gradient.T @ conditional_response
        + derivatives.offsets.T @ derivatives.row_scores
        - derivatives.prior_gradient.T @ posterior.solve_marginal(derivatives.prior_gradient)
    )
    variance_factor = _subtract_information(posterior.variance_information, absorbed)
    # An SD's standard error is half of its range as the variance varies by one standard error.
    variance_se = np.linalg.norm(variance_factor, axis=1)
    sd_factor = (
        variance_factor
        / (
            np.sqrt(posterior.sd**2 + variance_se)
            + np.sqrt((posterior.sd**2 - variance_se).clip(0))
        )[:, None]
    )
    effect_response = (effect_factor @ model_response + conditional_response) @ variance_factor
    directions = np.hstack([rotation, root_ratio * rotation @ model_response @ variance_factor])
    effect_factor /= root_ratio

    factor = {name: array @ directions for name, array in point.covariance_factor.items()}
    factor[GROUP_SD.name] = np.pad(sd_factor, [(0, 0), (len(rotation), 0)])
    factor[GROUP_EFFECT.name] = np.hstack([effect_factor, effect_response])
    se = compute_standard_errors(factor)
    conditional_variance = posterior.covariance.diagonal()
    se[GROUP_EFFECT.name] = np.sqrt(se[GROUP_EFFECT.name] ** 2 + conditional_variance)

    # The sandwich's scores are along the new directions. The effects are random too, and they
    # absorb the residuals of a person or task that determines them.
    information = profile.information.logit
    weight_ratio = profile.likelihood.weight_ratio
    prior_scores = weight_ratio * effect_factor / posterior.prior_variance[:, None]
    effect_score_products = {}
    for kind in ("robust", "clustered"):
        by_person = kind == "clustered" or point.scores is not None
        absorbed_variance = _compute_concentration(information, by_person) * conditional_variance
        products = (prior_scores.T * (posterior.prior_variance + absorbed_variance)) @ prior_scores
        products += weight_ratio * rotation.T @ correction @ rotation
        effect_score_products[kind] = block_diag(products, np.eye(len(sd_factor)))

    scores = point.scores
    if scores is not None:
        row_scores = weight_ratio * information.design.compute_row_scores(information.probability)
        person_scores = information.design.sum_by_cluster(
            information.design.stages.person, row_scores
        )
        scores = scores @ rotation + person_scores @ profile.multipliers @ effect_factor
        scores = np.pad(scores, [(0, 0), (0, len(sd_factor))])
    return replace(
        point,
        se=se,
        covariance_factor=factor,
        scores=scores,
        effect_score_products=effect_score_products,
    )
