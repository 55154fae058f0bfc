"""Fisher scoring for the standard deviations of normal random effects."""

import numpy as np

from choicezoo.utils.typing import FloatArray

_POOLING_SD = 0.5  # of the log SDs around their mean
_PRIOR_MEDIAN = 0.3  # of their geometric mean, in units of utility
_PRIOR_LOG_SD = 1.5
_MAX_LOG_STEP = 0.7


def _build_prior_precision(count: int) -> FloatArray:
    return np.asarray((np.eye(count) - 1 / count) / _POOLING_SD**2 + (count * _PRIOR_LOG_SD) ** -2)


def compute_sd_log_prior(sd: FloatArray) -> float:
    """Return the log density of `log(sd)` under the prior that pools it, up to a constant."""
    log_ratio = np.log(sd / _PRIOR_MEDIAN)
    return -float(log_ratio @ _build_prior_precision(len(sd)) @ log_ratio) / 2


def update_pooled_sds(sd: FloatArray, score: FloatArray, information: FloatArray) -> FloatArray:
    """Return `sd` after one scoring step, under a lognormal prior that pools its elements.

    `score` and `information` are the marginal log-likelihood's, with respect to `log(sd)`.
    """
    precision = _build_prior_precision(len(sd))
    gradient = score - precision @ np.log(sd / _PRIOR_MEDIAN)
    # A negative score adds curvature, without which the steps would oscillate.
    curvature = information.clip(0) - 2 * np.minimum(score, 0)
    step = np.linalg.solve(precision + np.diag(curvature), gradient)
    return np.asarray(sd * np.exp(step.clip(-_MAX_LOG_STEP, _MAX_LOG_STEP)))
