"""Compare sets of tastes by their contrasts: each taste's utility minus the mean over tastes."""

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

MIN_RECURRING_CORRELATION = 0.9  # at which two contrasts count as the same taste


def correlate_contrasts(design: DesignMatrix, coef: FloatArray, other: FloatArray) -> FloatArray:
    """Return the correlations (taste, other taste) of the contrasts over the rows of `design`.

    `coef` and `other` are (taste, term). A single taste has no contrast, so its utility is used.
    """
    covariance = design.gram
    if design.is_binary:  # on choice sets, the moments are about each task's mean already
        covariance = covariance - np.outer(design.mean, design.mean)

    def normalize_contrasts(tastes: FloatArray) -> FloatArray:
        contrasts = tastes - tastes.mean(axis=0) if len(tastes) > 1 else tastes
        variance = np.vecdot(contrasts @ covariance, contrasts)
        return np.asarray(contrasts / np.sqrt(variance.clip(TINY))[:, None])

    return np.asarray(normalize_contrasts(coef) @ covariance @ normalize_contrasts(other).T)
