"""Measures of agreement between a posterior and a point estimate that has no standard errors.

They are for models in which coefficients alone say little: a group effect can replace any part of
the utility that all tastes have in common, and a short panel leaves a person's tastes uncertain.
Each function returns agreements, where 1 is perfect, and the limits below which they fail.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray, IntArray

MIN_MEMBERSHIP_AGREEMENT = 0.8
MIN_CONCORDANCE = 0.9

# A contrast must reach the upper limit, or else lie within the posterior's own scatter. The lower
# limit exceeds sqrt(1 / 2), the correlation of two uncorrelated tastes with their merger.
_CONTRAST_LIMIT_RANGE = (0.75, 0.9)
_SCATTER_QUANTILE = 0.05
_MIN_CONTRAST_SIZE_RATIO = 2 / 3
_SHARE_SD_COUNT = 2  # posterior SDs of a share, by which all memberships may differ in addition


class Agreement(NamedTuple):
    """One row of a cross-check."""

    agreement: float
    limit: float


class ContrastComparison(NamedTuple):
    """The agreement of the tastes' contrasts, in the posterior's order of tastes."""

    order: IntArray  # (taste,): the estimate's taste that matches each of the posterior's
    correlations: list[Agreement]
    size: Agreement


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Scale the last axis to a norm of 1, unless it is 0."""
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + TINY))


def compute_concordance(x: FloatArray, y: FloatArray) -> float:
    """Return Lin's concordance correlation, which also falls if the means or variances differ."""
    return float(1 - np.mean((x - y) ** 2) / (x.var() + y.var() + (x.mean() - y.mean()) ** 2))


def _compute_contrasts(design: DesignMatrix, coef: FloatArray) -> FloatArray:
    """Map `coef` (..., taste, term) to vectors whose dot products are covariances of contrasts.

    A taste's contrast is its utility minus the tastes' mean, which varies over the design's rows.
    """
    covariance = design.gram - np.outer(design.mean, design.mean) * design.is_binary
    scale = design.term_scale
    variances, directions = np.linalg.eigh(covariance / np.outer(scale, scale))
    centered_coef = coef - coef.mean(axis=-2, keepdims=True)
    return np.asarray((centered_coef * scale) @ directions * np.sqrt(variances.clip(0)))


def compare_contrasts(
    design: DesignMatrix, coef_draws: FloatArray, estimate: FloatArray
) -> ContrastComparison:
    """Match the tastes of `estimate` to those of `coef_draws` (chain, draw, taste, term).

    A correlation is that of the worst chain, because an average would hide a chain in another mode.
    """
    draws = _compute_contrasts(design, coef_draws)
    chain_means = draws.mean(axis=1)
    mean = chain_means.mean(axis=0)
    contrasts = _compute_contrasts(design, estimate)
    directions = normalize_rows(contrasts)
    order = linear_sum_assignment(normalize_rows(mean) @ directions.T, maximize=True)[1]

    chain_directions = normalize_rows(chain_means)
    correlations = np.vecdot(chain_directions, directions[order]).min(axis=0)
    scatter = np.vecdot(normalize_rows(draws), chain_directions[:, None])
    limits = np.quantile(scatter, _SCATTER_QUANTILE, axis=(0, 1)).clip(*_CONTRAST_LIMIT_RANGE)
    smaller, larger = np.sort([np.linalg.norm(mean), np.linalg.norm(contrasts)])
    return ContrastComparison(
        order,
        list(map(Agreement, correlations, limits, strict=True)),
        Agreement(smaller / (larger + TINY), _MIN_CONTRAST_SIZE_RATIO),
    )


def compare_memberships(
    posterior: FloatArray, estimate: FloatArray, share_sd: FloatArray
) -> list[Agreement]:
    """Compare two sets of membership probabilities (person, component).

    An uncertain membership follows the component's share, whose posterior SD is `share_sd`.
    """
    agreements = 1 - abs(posterior - estimate).mean(axis=0)
    limits = MIN_MEMBERSHIP_AGREEMENT - _SHARE_SD_COUNT * share_sd
    return list(map(Agreement, agreements, limits, strict=True))


def compare_effects(draws: FloatArray, estimate: FloatArray) -> Agreement:
    """Compare `estimate` with the mean of `draws` (chain, draw, effect), by concordance about 0.

    The posterior variance is added to both sides' mean squares. Otherwise, effects that the data
    shrink to almost 0 would fail on differences that are negligible next to their uncertainty.
    """
    mean = draws.mean(axis=(0, 1))
    total = np.sum(mean**2 + estimate**2 + 2 * draws.var(axis=1).mean(axis=0))
    return Agreement(1 - np.sum((mean - estimate) ** 2) / (total + TINY), MIN_CONCORDANCE)
