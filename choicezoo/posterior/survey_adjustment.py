"""Rescale a survey-weighted pseudo-posterior to the sandwich covariance.

The pseudo-posterior is centered correctly, but has the covariance of a simple random sample. As in
Williams and Savitsky (2021), a linear map of the draws about their mean corrects it. A unit's score
is the covariance of its log-likelihood with the draws: the infinitesimal jackknife of Giordano and
Broderick. That needs no derivatives, so it applies to every model.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr

from choicezoo.cross_validation import pointwise_loglik
from choicezoo.cross_validation.loo import MIN_INTEGRATION_PAIRS
from choicezoo.cross_validation.pointwise_loglik import LogLikelihoodBlock
from choicezoo.parameters.spec import ParameterDict
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.utils.typing import FloatArray

# The group of the population's draws before the adjustment.
PSEUDO_POSTERIOR_GROUP_NAME = "pseudo_posterior"

_MAX_DRAWS = 4000
_MAX_INTEGRATED_DRAWS = 2000  # if individual-level coefficients must be integrated out
_MIN_DESIGN_EFFECT = 0.1
_MIN_CORRELATION_EIGENVALUE = 1e-6


def get_pseudo_posterior(idata: xr.DataTree) -> xr.DataTree:
    """Return the draws as they were sampled, which importance sampling needs."""
    if PSEUDO_POSTERIOR_GROUP_NAME not in idata:
        return idata
    unadjusted = idata.copy()
    posterior = idata["posterior"].to_dataset()
    unadjusted["posterior"] = posterior.assign(idata[PSEUDO_POSTERIOR_GROUP_NAME].data_vars)
    return unadjusted


def compute_design_effect(draws: PosteriorDraws, rng: np.random.Generator) -> FloatArray:
    """Return the sandwich covariance of `draws.whitened`, whose covariance is the identity."""
    design = draws.problem.design
    draw_indices = draws.get_thinned_indices(
        _MAX_INTEGRATED_DRAWS if draws.has_person_coefficients else _MAX_DRAWS
    )
    whitened = draws.whitened[draws.complete_draw_indices[draw_indices]]
    whitened = whitened - whitened.mean(axis=0)

    person_weight = design.likelihood_power * design.person_weight
    person_blocks = pointwise_loglik.iter_person_loglik(
        draws, draw_indices, np.flatnonzero(person_weight), MIN_INTEGRATION_PAIRS, rng
    )
    information, score_variance = _sum_score_products(person_blocks, whitened, person_weight)
    if not draws.problem.likelihood.is_panel and len(design.persons) < len(design.person):
        # The model treats tasks as independent, so its information is a sum over tasks.
        task_blocks = pointwise_loglik.iter_conditional_task_loglik(draws, draw_indices)
        task_weight = np.bincount(
            pointwise_loglik.find_representative_tasks(draws.problem),
            design.weight,
            len(design.weight),
        )
        task_weight = design.likelihood_power * task_weight
        information = _sum_score_products(task_blocks, whitened, task_weight)[0]

    # Precision beyond the information comes from the prior or a bound, and has no design effect.
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(information)) - information)
    return np.asarray(score_variance + (eigenvectors * eigenvalues.clip(0)) @ eigenvectors.T)


def _sum_score_products(
    blocks: Iterable[LogLikelihoodBlock], whitened: FloatArray, weight: FloatArray
) -> FloatArray:
    """Return two sums of the outer products of the scores, weighted by `weight` and its square."""
    draw_count, direction_count = whitened.shape
    sums = np.zeros((2, direction_count, direction_count))
    for block in blocks:
        scores = block.loglik @ whitened / draw_count
        # The variance that is not linear in the draws adds Monte Carlo bias to a squared score.
        residual_variance = block.loglik.var(axis=1) - (scores**2).sum(axis=1)
        bias = residual_variance / max(draw_count - direction_count, 1)
        for total, power in zip(sums, (1, 2), strict=True):
            factor = weight[block.indices] ** power
            total += (scores.T * factor) @ scores - factor @ bias * np.eye(direction_count)
    return sums


def adjust_draws(
    draws: PosteriorDraws,
    design_effect: FloatArray,
    params: ParameterDict,
    bounds: Mapping[str, FloatArray],
) -> ParameterDict:
    """Rescale `params` (draw, ...), from the same mode as `draws`, to the sandwich covariance.

    `bounds` has the lower and upper bounds of the user's priors, by variable.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(design_effect)
    scale_change = np.sqrt(eigenvalues.clip(_MIN_DESIGN_EFFECT)) - 1
    steps = draws.whiten_params(params) @ ((eigenvectors * scale_change) @ eigenvectors.T)

    adjusted_params = {}
    for name, array in params.items():
        reference = draws.params[name].to_numpy().reshape(len(draws.whitened), -1)
        loadings = draws.whitened.T @ (reference - reference.mean(axis=0)) / len(reference)
        adjusted = array + (steps @ loadings).reshape(array.shape)

        spec = draws.problem.parameter_specs[name]
        for lower, upper in (spec.support.closed_bounds, bounds.get(name, spec.default_bounds)):
            adjusted = _reflect_into_bounds(adjusted, array, lower, upper)
        if spec.support.is_correlation:
            adjusted = _repair_correlation(adjusted)
        elif spec.is_component_share and np.allclose(array.sum(axis=-1), 1):
            adjusted /= adjusted.sum(axis=-1, keepdims=True)
        adjusted_params[name] = adjusted
    return adjusted_params


def _reflect_into_bounds(
    adjusted: FloatArray, original: FloatArray, lower: FloatArray | float, upper: FloatArray | float
) -> FloatArray:
    """Reflect `adjusted` at each bound, for the elements whose `original` draws all satisfy it."""
    lower = np.where(original.min(axis=0) >= lower, lower, -np.inf)
    upper = np.where(original.max(axis=0) <= upper, upper, np.inf)
    reflected = np.where(adjusted < lower, 2 * lower - adjusted, adjusted)
    reflected = np.where(reflected > upper, 2 * upper - reflected, reflected)
    return np.asarray(reflected.clip(lower, upper))


def _repair_correlation(matrices: FloatArray) -> FloatArray:
    """Reflect the negative eigenvalues of invalid correlation matrices, retaining their zeros."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrices)
    positive_eigenvalues = abs(eigenvalues).clip(_MIN_CORRELATION_EIGENVALUE)
    factor = eigenvectors * np.sqrt(positive_eigenvalues)[..., None, :]
    factor /= np.linalg.norm(factor, axis=-1, keepdims=True)

    is_valid = eigenvalues.min(axis=-1) > 0
    repaired = np.where(matrices == 0, 0, factor @ factor.mT)
    return np.where(is_valid[..., None, None], matrices, repaired)
