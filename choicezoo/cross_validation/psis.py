"""Pareto-smoothed importance sampling (PSIS) for a block of units.

Worker processes import only this module, so its imports must stay light.
"""

import warnings

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from choicezoo.utils.typing import FloatArray

# The rows of the result of `smooth_block`.
ELPD_ROW, IN_SAMPLE_LPD_ROW, PARETO_K_ROW, MAX_WEIGHT_RATIO_ROW, SQUARED_WEIGHT_SUM_ROW = range(5)


def smooth_block(
    loglik: FloatArray, unit_weight: FloatArray, relative_efficiency: float
) -> FloatArray:
    """Run ArviZ's PSIS on log-likelihoods (unit, draw), and return five rows by unit.

    The rows are the elpd, the in-sample log predictive density, Pareto k, the ratio of the largest
    raw weight to the mean one, and the sum of the squared smoothed weights.

    Leaving a unit out subtracts `unit_weight` times its log-likelihood from the log posterior.
    Pareto k is NaN where the largest weights are tied.
    """
    log_weight = -unit_weight[:, None] * loglik
    pareto_k = np.full(len(loglik), np.nan)
    max_weight_ratio = 1 / np.exp(log_weight - log_weight.max(axis=1, keepdims=True)).mean(axis=1)

    with warnings.catch_warnings(action="ignore"):  # about tied weights, which Pareto k reports
        for i, unit_loglik in enumerate(loglik):
            log_weight[i], pareto_k[i] = array_stats.psislw(
                unit_weight[i] * unit_loglik, relative_efficiency
            )

    elpd = logsumexp(log_weight + loglik, axis=1)
    squared_weight_sum = np.exp(2 * log_weight).sum(axis=1)
    return np.stack(
        [elpd, compute_log_mean_exp(loglik), pareto_k, max_weight_ratio, squared_weight_sum]
    )


def compute_log_mean_exp(values: FloatArray) -> FloatArray:
    """Return `log(mean(exp(values)))` along the last axis, without overflow."""
    maximum = values.max(axis=-1)
    return np.asarray(maximum + np.log(np.exp(values - maximum[..., None]).mean(axis=-1)))
