"""The variables and the default priors of tastes that share each person's deviation.

A person's coefficients for the taste k are coef[k] + coef_sd * noise, with the same noise for all
tastes, plus a normal intercept for each taste with the standard deviation `taste_sd`.
"""

import numpy as np

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.scaling import compute_standardization_matrix
from choicezoo.parameters.spec import NONNEGATIVE, ParameterDict, ParameterSpec, PriorType
from choicezoo.utils.typing import BoolArray, FloatArray

TASTE_SD = ParameterSpec(
    "taste_sd",
    (),
    NONNEGATIVE,
    PriorType.DISTRIBUTION,
    description="How much persons differ in the strength of a taste that they hold, as a standard "
    "deviation of its intercept.",
    has_structural_zeros=True,  # without an intercept
)

# The default priors, in units of utility.
LEVEL_SD = 0.5  # of the tastes' average utilities around their mean
COEF_SCALE_MEDIAN = 0.3  # of the lognormal prior on the scale of the standardized coefficients
SD_PRIOR_SCALE = 1.0  # of the half-normal priors on the overall and the intercept's SD
TASTE_SD_PRIOR_SCALE = 0.5
LOG_SD_SCALE = 0.5  # the SD of the terms' log SDs around that of the overall SD
_MIN_INDICATOR_SD = 0.2  # as a fraction of its range: that of a tag on 4% of the rows


def compute_effect_basis(design: DesignMatrix) -> FloatArray:
    """Return the standardization matrix (term, term), with a floor on the SD of a rare indicator.

    Without the floor, the prior on the coefficient of a tag would widen without limit as the tag
    gets rarer. The row of an intercept gives the average utility.
    """
    basis = compute_standardization_matrix(design)
    for index, term in enumerate(design.terms):
        values = np.unique(design.get_columns(index))
        if len(values) == 2 and term != INTERCEPT:
            basis[index, index] = max(basis[index, index], _MIN_INDICATOR_SD * np.ptp(values))
    return basis


def get_deviation_mask(design: DesignMatrix) -> BoolArray:
    """Return which terms have a shared deviation. That of a common intercept may cancel."""
    return np.array([term != INTERCEPT or design.has_zero_utility_option for term in design.terms])


def compute_deviation_moments(
    params: ParameterDict, design: DesignMatrix
) -> tuple[FloatArray, FloatArray]:
    """Return the total SDs (taste, term), and the correlation (term,) between a person's tastes."""
    is_intercept = np.array(design.terms) == INTERCEPT
    shared_variance = params["coef_sd"] ** 2
    variance = shared_variance + is_intercept * params.get(TASTE_SD.name, 0.0) ** 2
    correlation = np.divide(shared_variance, variance, np.ones_like(variance), where=variance > 0)
    return np.tile(np.sqrt(variance), (len(params["coef"]), 1)), correlation
