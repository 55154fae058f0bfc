"""Weight posterior modes by their mass or, where that cannot be estimated, by stacking."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import linalg, stats
from scipy.special import logsumexp, softmax

from choicezoo.cross_validation import pointwise_loglik
from choicezoo.cross_validation.loo import MIN_INTEGRATION_PAIRS
from choicezoo.posterior.mode_mixture import ModeWeighting
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.problem.problem import Problem
from choicezoo.pymc_model.context import CORRELATION_CHOLESKY_NAME
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_DRAWS = 4000
_MAX_INTEGRATED_DRAWS = 1000  # if individual-level coefficients must be integrated out
# Modes with shared deviations are always stacked, which averages the error over persons.
_MIN_SHARED_DEVIATION_DRAWS = 40
_MAX_SHARED_DEVIATION_TASK_DRAWS = 5_000_000  # tasks x draws
_ELLIPSOID_MASS = 0.9
_MAX_LOG_MASS_ERROR = 0.3
_STACKING_ITERATIONS = 1000
_MIN_COLUMN_SD = 1e-12
_RANK_TOLERANCE = 1e-7


class _ModeLikelihood(NamedTuple):
    """The likelihood of the data under the thinned draws of one mode."""

    draw_indices: IntArray  # into the flattened chains
    total_loglik: FloatArray  # by draw, with individual-level parameters integrated out
    person_elpd: FloatArray  # by person


def estimate_mode_weights(
    problem: Problem, trees: Sequence[xr.DataTree], has_density: bool, rng: np.random.Generator
) -> tuple[FloatArray, ModeWeighting]:
    """Return a weight for each tree of one mode's draws, and the weighting method used.

    `has_density` says whether the group `log_prior` covers every population parameter.
    """
    likelihoods = [_evaluate_mode(PosteriorDraws(problem, tree), rng) for tree in trees]
    if has_density:
        points = [_get_free_parameters(tree) for tree in trees]
        columns = _find_independent_columns(points[0])
        estimates = []
        for tree, mode_points, (indices, loglik, _) in zip(trees, points, likelihoods, strict=True):
            log_prior = tree["log_prior"].to_dataset().to_dataarray().sum("variable")
            log_density = loglik + log_prior.to_numpy().ravel()[indices]
            estimates.append(estimate_log_mass(mode_points[indices][:, columns], log_density))
        log_mass, standard_error = np.transpose(estimates)
        if standard_error.max() < _MAX_LOG_MASS_ERROR:
            return softmax(log_mass), "mass"

    elpd = np.array([likelihood.person_elpd for likelihood in likelihoods])
    return _stack_modes(elpd, problem.design.person_weight), "stacking"


def estimate_log_mass(points: FloatArray, log_density: FloatArray) -> tuple[float, float]:
    """Return the log of a density's integral over a mode, and its standard error.

    `points` (draw, parameter) are draws from the mode. This is the reciprocal importance sampling
    of Gelfand and Dey, with Geweke's truncated normal. Each half of the draws fits the normal for
    the other half.
    """
    halves = np.array_split(np.arange(len(points)), 2)
    if len(halves[1]) <= 2 * points.shape[1]:
        return np.nan, np.inf

    max_squared_distance = stats.chi2.ppf(_ELLIPSOID_MASS, points.shape[1])
    log_ratio = np.empty(len(points))
    for training_half, evaluation_half in (halves, halves[::-1]):
        mean = points[training_half].mean(axis=0)
        r_factor = np.linalg.qr(
            (points[training_half] - mean) / np.sqrt(len(training_half) - 1), mode="r"
        )
        if not np.diag(r_factor).all():  # a stuck chain
            return np.nan, np.inf

        whitened = linalg.solve_triangular(r_factor, (points[evaluation_half] - mean).T, trans="T")
        squared_distance = (whitened**2).sum(axis=0)
        log_normal = -(squared_distance + len(r_factor) * np.log(2 * np.pi)) / 2
        log_normal -= np.log(abs(np.diag(r_factor))).sum() + np.log(_ELLIPSOID_MASS)
        log_ratio[evaluation_half] = np.where(
            squared_distance < max_squared_distance, log_normal, -np.inf
        )

    log_ratio -= log_density
    if not np.isfinite(log_ratio).any():
        return np.nan, np.inf
    standard_error = np.sqrt(max((softmax(log_ratio) ** 2).sum() - 1 / len(points), 0))
    return float(np.log(len(points)) - logsumexp(log_ratio)), float(standard_error)


def _evaluate_mode(draws: PosteriorDraws, rng: np.random.Generator) -> _ModeLikelihood:
    draw_count = _MAX_INTEGRATED_DRAWS if draws.has_person_coefficients else _MAX_DRAWS
    if draws.problem.model.has_shared_deviations:
        affordable_count = _MAX_SHARED_DEVIATION_TASK_DRAWS // len(draws.problem.design.weight)
        draw_count = min(draw_count, max(affordable_count, _MIN_SHARED_DEVIATION_DRAWS))
    indices = draws.get_thinned_indices(draw_count)
    weight = draws.problem.design.person_weight
    total_loglik = np.zeros(len(indices))
    person_elpd = np.zeros(len(weight))
    for block in pointwise_loglik.iter_person_loglik(
        draws, indices, np.arange(len(weight)), MIN_INTEGRATION_PAIRS, rng
    ):
        total_loglik += weight[block.indices] @ block.loglik
        # A second-order approximation of the LOO elpd, in which the integration noise cancels.
        person_elpd[block.indices] = block.loglik.mean(axis=1) - block.loglik.var(axis=1) / 2
    return _ModeLikelihood(draws.complete_draw_indices[indices], total_loglik, person_elpd)


def _get_free_parameters(tree: xr.DataTree) -> FloatArray:
    """Return the variables on which `log_prior` is a density, as (draw, parameter)."""
    names = [
        "coef_corr" if name == CORRELATION_CHOLESKY_NAME else name
        for name in tree["log_prior"].data_vars
    ]
    arrays = [tree["posterior"][str(name)].to_numpy() for name in names]
    return np.hstack([array.reshape(array.shape[0] * array.shape[1], -1) for array in arrays])


def _find_independent_columns(points: FloatArray) -> IntArray:
    """Return linearly independent columns, which excludes the last share, for example."""
    sd = points.std(axis=0)
    varying_columns = np.flatnonzero(sd > _MIN_COLUMN_SD)
    standardized = (points - points.mean(axis=0))[:, varying_columns] / sd[varying_columns]
    r_factor, pivots = linalg.qr(standardized, mode="r", pivoting=True)
    rank = np.count_nonzero(abs(np.diag(r_factor)) > _RANK_TOLERANCE * abs(r_factor[0, 0]))
    return np.asarray(varying_columns[pivots[:rank]])


def _stack_modes(elpd: FloatArray, person_weight: FloatArray) -> FloatArray:
    """Return the mixture weights that best predict persons, from `elpd` (mode, person), by EM."""
    density = softmax(elpd, axis=0)
    weight: FloatArray = np.full(len(elpd), 1 / len(elpd))
    for _ in range(_STACKING_ITERATIONS):
        weight = weight * (density @ (person_weight / (weight @ density))) / person_weight.sum()
    return weight
