"""A flexible binomial regression of item popularity on attributes, within clusters of persons.

It stands in for every model class, so that only popularity that none of them could explain remains.
The logit of cluster c and item j is

    offset_cj + x_j @ slope_c + scale_c * log(sum_k exp(x_j @ unit_k + level_kc)) + effect_j

The slopes cover segments and random coefficients, and the log-sum-exp covers a maximum over tastes.
The random item effects keep the other parameters from interpolating the items.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

EFFECT_SD = 0.2  # the prior standard deviation of the item effects, in units of utility

_MAX_ITERATIONS = 60
_RELATIVE_TOLERANCE = 1e-4
_INITIAL_SCALE = 0.5
_MAX_EXPONENT = 200.0
_RANK_TOLERANCE = 1e-10
_NEWTON_ITERATIONS = 3


class ClusterCounts(NamedTuple):
    """Responses by cluster of persons and item.

    Attributes
    ----------
    chosen, offered : (cluster, item)
        How often the item was chosen, and how often it was available.
    offset : (cluster, item)
        The logit of its choice probability under a multinomial logit.
    features : (item, feature)
        Orthogonal regressors with a mean square of 1, whose span includes a constant.
    """

    chosen: FloatArray
    offered: FloatArray
    offset: FloatArray
    features: FloatArray


class RegressionParameters(NamedTuple):
    """The parameters in the module's formula. `slope_c` is `mean_slope + slope_deviations[c]`."""

    mean_slope: FloatArray  # (feature,)
    slope_deviations: FloatArray  # (cluster, feature)
    units: FloatArray  # (unit, feature)
    levels: FloatArray  # (unit, cluster)
    scales: FloatArray  # (cluster,)
    effects: FloatArray  # (item,)


class RegressionFit(NamedTuple):
    """A penalized estimate, with its loss and its logits (cluster, item) without item effects."""

    parameters: RegressionParameters
    loss: float
    logit: FloatArray


def orthogonalize_columns(matrix: FloatArray) -> FloatArray:
    """Return an orthogonal basis of the columns of `matrix`, each with a mean square of 1."""
    matrix = matrix / (np.linalg.norm(matrix, axis=0) + TINY)
    variances, directions = np.linalg.eigh(matrix.T @ matrix)
    is_kept = variances > _RANK_TOLERANCE * variances[-1]
    return np.asarray(matrix @ directions[:, is_kept] * np.sqrt(len(matrix) / variances[is_kept]))


def _compute_logit(
    counts: ClusterCounts, parameters: RegressionParameters
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the logits without item effects, the two factors of the exponentials and their sum."""
    features = counts.features.T
    logit = counts.offset + (parameters.mean_slope + parameters.slope_deviations) @ features
    item_factor = np.exp((parameters.units @ features).clip(-_MAX_EXPONENT, _MAX_EXPONENT))
    cluster_factor = np.exp(parameters.levels.clip(-_MAX_EXPONENT, _MAX_EXPONENT))
    total = np.ones_like(logit)
    if len(item_factor):
        total = cluster_factor.T @ item_factor
        logit += parameters.scales[:, None] * np.log(total)
    return logit, item_factor, cluster_factor, total


def _compute_loss(
    counts: ClusterCounts, parameters: RegressionParameters
) -> tuple[float, RegressionParameters]:
    """Return the negative log-likelihood and its gradient."""
    logit, item_factor, cluster_factor, total = _compute_logit(counts, parameters)
    logit = (logit + parameters.effects).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    odds_plus_one = 1 + np.exp(logit)
    loss = np.vdot(counts.offered, np.log(odds_plus_one)) - np.vdot(counts.chosen, logit)

    d_logit = counts.offered - counts.offered / odds_plus_one - counts.chosen
    d_slopes = d_logit @ counts.features
    d_total = parameters.scales[:, None] * d_logit / total
    return float(loss), RegressionParameters(
        d_slopes.sum(axis=0),
        d_slopes,
        (item_factor * (cluster_factor @ d_total)) @ counts.features,
        cluster_factor * (item_factor @ d_total.T),
        np.vecdot(d_logit, np.log(total)),
        d_logit.sum(axis=0),
    )


def create_linear_start(counts: ClusterCounts) -> RegressionParameters:
    """Return parameters without units that reproduce `counts.offset`."""
    cluster_count, item_count = counts.chosen.shape
    feature_count = counts.features.shape[1]
    return RegressionParameters(
        np.zeros(feature_count),
        np.zeros((cluster_count, feature_count)),
        np.zeros((0, feature_count)),
        np.zeros((0, cluster_count)),
        np.full(cluster_count, _INITIAL_SCALE),
        np.zeros(item_count),
    )


def create_nonlinear_start(
    counts: ClusterCounts, linear: RegressionParameters, unit_count: int, rng: np.random.Generator
) -> RegressionParameters:
    """Return a start whose units are the most dissimilar clusters' slopes, plus noise."""
    deviations = linear.slope_deviations
    selected: list[int] = []
    distance = np.linalg.norm(deviations, axis=1)
    for _ in range(unit_count):
        selected.append(int(distance.argmax()))
        distance = np.minimum(
            distance, np.linalg.norm(deviations - deviations[selected[-1]], axis=1)
        )

    feature_count = deviations.shape[1]
    noise = rng.normal(0, 0.5 / np.sqrt(feature_count), (unit_count, feature_count))
    start = linear._replace(
        units=deviations[selected] / _INITIAL_SCALE + noise,
        levels=np.zeros((unit_count, len(deviations))),
    )
    # Subtract the linear part of the new term, so that the logits change as little as possible.
    change = _compute_logit(counts, start)[0] - _compute_logit(counts, linear)[0]
    slope_change = change.mean(axis=0) @ counts.features / len(counts.features)
    return start._replace(mean_slope=linear.mean_slope - slope_change)


def fit_regression(counts: ClusterCounts, start: RegressionParameters) -> RegressionFit:
    """Maximize the likelihood from `start`, under normal priors."""
    feature_count = counts.features.shape[1]
    # The linear terms' prior gives the clusters' utilities a standard deviation of about 1.5.
    slope_sd = 1.5 / np.sqrt(feature_count)
    prior_sds = (10.0, slope_sd, 4 * slope_sd, 5.0, 1.0, EFFECT_SD)

    probability = expit(_compute_logit(counts, start)[0])
    information = counts.offered * probability * (1 - probability)
    cluster_information = information.sum(axis=1)
    # The item effects absorb most of the information about a change that all clusters share.
    item_information = information.sum(axis=0)
    shared_information = np.sum(item_information / (1 + EFFECT_SD**2 * item_information))
    unit_fraction = _INITIAL_SCALE**2 / max(len(start.units), 1) / 4
    curvatures = (
        np.sqrt(shared_information * information.sum()),
        cluster_information[:, None],
        unit_fraction * information.sum(),
        unit_fraction * cluster_information,
        4 * cluster_information,
        item_information,
    )

    def flatten_values(values: tuple[FloatArray | float, ...]) -> FloatArray:
        pairs = zip(values, start, strict=True)
        return np.concatenate([np.broadcast_to(value, like.shape).ravel() for value, like in pairs])

    precision = flatten_values(prior_sds) ** -2
    step_scale = (flatten_values(curvatures) + precision + TINY) ** -0.5
    offsets = np.cumsum([0, *(array.size for array in start)])

    def unflatten_values(vector: FloatArray) -> RegressionParameters:
        return RegressionParameters._make(
            vector[first : first + like.size].reshape(like.shape)
            for first, like in zip(offsets, start, strict=False)
        )

    # Relative to the saturated model, so that the tolerance refers to the lack of fit.
    rate = (counts.chosen / (counts.offered + TINY)).clip(1e-12, 1 - 1e-12)
    min_loss = -np.sum(counts.offered * (rate * np.log(rate) + (1 - rate) * np.log1p(-rate)))

    def evaluate_objective(scaled_vector: FloatArray) -> tuple[float, FloatArray]:
        vector = scaled_vector * step_scale
        loss, gradient = _compute_loss(counts, unflatten_values(vector))
        penalty_gradient = precision * vector
        flat_gradient = np.concatenate([array.ravel() for array in gradient]) + penalty_gradient
        return loss - min_loss + penalty_gradient @ vector / 2, flat_gradient * step_scale

    result = minimize(
        evaluate_objective,
        flatten_values(start) / step_scale,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS, "ftol": _RELATIVE_TOLERANCE},
    )
    parameters = unflatten_values(result.x * step_scale)
    return RegressionFit(parameters, float(result.fun), _compute_logit(counts, parameters)[0])


def refit_without_effects(counts: ClusterCounts, fit: RegressionFit) -> FloatArray:
    """Return the choice rates (cluster, item) of `fit` without its item effects.

    The shared slopes are estimated again, with a few smooth functions of the fitted popularity.
    """
    offered = counts.offered
    item_logit = np.sum(offered * fit.logit, axis=0) / offered.sum(axis=0)
    item_logit = (item_logit - item_logit.mean()) / (item_logit.std() + TINY)
    regressors = orthogonalize_columns(
        np.column_stack([counts.features, item_logit, item_logit**2, np.tanh(item_logit)])
    )

    rate = expit(fit.logit)
    information = np.sum(offered * rate * (1 - rate), axis=0)
    weight = 1 / (1 + EFFECT_SD**2 * information)
    hessian = (regressors.T * (weight * information)) @ regressors + np.eye(regressors.shape[1])
    shift = np.zeros(len(regressors))
    for _ in range(_NEWTON_ITERATIONS):
        residual = np.sum(counts.chosen - offered * rate, axis=0)
        shift += regressors @ np.linalg.solve(hessian, (weight * residual) @ regressors)
        rate = expit(fit.logit + shift)
    return np.asarray(rate)


def estimate_retained_fraction(
    counts: ClusterCounts, fit: RegressionFit, rate: FloatArray, rng: np.random.Generator
) -> float:
    """Return the fraction of the variance between items that stays in the residuals.

    It is 1 minus the effective number of parameters per item, from one parametric bootstrap
    replicate with the choice rates `rate` and random item effects.
    """
    trial_count = np.ceil(counts.offered).astype(np.int64)
    effects = rng.normal(0, EFFECT_SD, rate.shape[1])
    chosen = (
        rng.binomial(trial_count, expit(logit(rate) + effects))
        * counts.offered
        / trial_count.clip(1)
    )
    replicate = counts._replace(chosen=chosen)
    start = fit.parameters._replace(effects=np.zeros(rate.shape[1]))
    refitted_rate = refit_without_effects(replicate, fit_regression(replicate, start))

    information = np.sum(counts.offered * rate * (1 - rate), axis=0)
    weight = (1 + EFFECT_SD**2 * information) ** -2
    noise, residual = (
        weight @ np.sum(chosen - counts.offered * values, axis=0) ** 2
        for values in (rate, refitted_rate)
    )
    return float(min(residual / (noise + TINY), 1))
