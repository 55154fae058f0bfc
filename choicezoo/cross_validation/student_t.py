"""The multivariate Student-t distribution of the importance proposals."""

import numpy as np
from scipy.special import gammaln

from choicezoo.utils.typing import FloatArray


def _get_dof(dimension_count: int) -> int:
    return 10 + 5 * dimension_count


def sample_radial_factor(
    shape: tuple[int, ...], dimension_count: int, rng: np.random.Generator
) -> FloatArray:
    """Draw the factors that turn standard normal vectors into Student-t vectors."""
    dof = _get_dof(dimension_count)
    return np.sqrt(dof / rng.chisquare(dof, shape))


def compute_log_student_t(squared_distance: FloatArray, dimension_count: int) -> FloatArray:
    """Return the log density, without the log(2 pi) terms that a normal density also has."""
    dof = _get_dof(dimension_count)
    exponent = (dof + dimension_count) / 2
    log_normalizer = gammaln(exponent) - gammaln(dof / 2) - dimension_count / 2 * np.log(dof / 2)
    return np.asarray(log_normalizer - exponent * np.log1p(squared_distance / dof))
