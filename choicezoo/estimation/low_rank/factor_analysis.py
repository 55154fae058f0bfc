"""The M-step for a low-rank covariance: factor analysis of the persons' scores.

Let r be the gradient of a person's marginal log-likelihood in the population mean, and A its
negative Hessian. The gradient in the covariance C is then sum(r r' - A) / 2. If all persons had the
average A, their coefficients would be observed with normal noise of one known covariance, and the
likelihood would be that of factor analysis. That surrogate has the exact gradient at the current C,
so it has the same stationary points as the EM update, which is slow wherever a variance is small.

All arrays are in units of utility, and cover only the random terms.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.optimize import Bounds, minimize

from choicezoo.utils.typing import BoolArray, FloatArray

_MIN_UNIQUE_SD = 1e-3
_PENALTY_SD = 2.5  # of a normal penalty on each total standard deviation, which keeps it finite
_MIN_INITIAL_EIGENVALUE = 0.01  # a column of zeros would be a stationary point
_MAX_ITERATIONS = 150
_JITTER = 1e-10  # relative, on the diagonal of the average information


class FactorCovariance(NamedTuple):
    """The covariance `diag(unique_sd**2) + loadings @ loadings.T`."""

    unique_sd: FloatArray  # (term,)
    loadings: FloatArray  # (term, factor)

    def to_matrix(self) -> FloatArray:
        """Return the covariance (term, term)."""
        return np.asarray(np.diag(self.unique_sd**2) + self.loadings @ self.loadings.T)


class ScoreMoments(NamedTuple):
    """Weighted means over the persons, of their scores r and information matrices A."""

    information: FloatArray  # (term, term), of A
    score_products: FloatArray  # (term, term), of r r'
    squared_information: FloatArray  # (term,), of the square of A's diagonal
    person_count: float


def update_factor_covariance(
    current: FactorCovariance, moments: ScoreMoments, is_correlated: BoolArray, step_length: float
) -> tuple[FactorCovariance, float]:
    """Maximize the surrogate, and return the maximizer with its gain in log-likelihood.

    Terms that are not `is_correlated` have loadings of 0. A `step_length` below 1 damps the update.
    If the current loadings are all 0, the search starts at the principal components of the scores.
    """
    information, score_products, squared_information, person_count = moments
    term_count, rank = current.loadings.shape
    identity = np.eye(term_count)

    # Scale each term to a unit information, which conditions the search.
    scale = np.sqrt(np.diag(information))
    scale_products = np.outer(scale, scale)
    root = linalg.cholesky(information / scale_products + _JITTER * identity)
    inverse_root = linalg.solve_triangular(root, identity)
    whitened_products = inverse_root.T @ (score_products / scale_products) @ inverse_root
    sample_covariance = identity + step_length * (whitened_products - identity)
    current_covariance = current.to_matrix() * scale_products
    noise_covariance = identity - root @ current_covariance @ root.T
    # A variance's likelihood is more curved than the surrogate if few persons inform it.
    extra_curvature = squared_information / scale**4 - 1
    penalty = step_length / (person_count * (_PENALTY_SD * scale) ** 2)

    def unpack_values(values: FloatArray) -> tuple[FloatArray, FloatArray]:
        loadings = values[term_count:].reshape(term_count, rank) * is_correlated[:, None]
        return values[:term_count], loadings

    def compute_deviance(values: FloatArray) -> tuple[float, FloatArray]:
        """Return -2 times the penalized surrogate for one person, and its gradient."""
        variance, loadings = unpack_values(values)
        covariance = np.diag(variance) + loadings @ loadings.T
        total = noise_covariance + root @ covariance @ root.T
        inverse = np.linalg.inv(total)
        ratio = inverse @ sample_covariance
        change = np.diag(covariance - current_covariance)
        deviance = np.linalg.slogdet(total)[1] + np.trace(ratio)
        deviance += (penalty + extra_curvature * change / 2) @ change
        gradient = root.T @ (inverse - ratio @ inverse) @ root
        gradient += np.diag(penalty + extra_curvature * change)
        loadings_gradient = 2 * gradient @ loadings * is_correlated[:, None]
        return float(deviance), np.append(np.diag(gradient), loadings_gradient)

    variance = (current.unique_sd * scale) ** 2
    loadings = current.loadings * scale[:, None]
    initial_deviance = compute_deviance(np.append(variance, loadings))[0]
    if not loadings.any():
        eigenvalues, eigenvectors = np.linalg.eigh(sample_covariance - identity)
        norms = np.sqrt(eigenvalues[-rank:].clip(_MIN_INITIAL_EIGENVALUE))
        loadings = inverse_root @ eigenvectors[:, -rank:] * norms

    lower_bounds = np.append((_MIN_UNIQUE_SD * scale) ** 2, np.full(loadings.size, -np.inf))
    result = minimize(
        compute_deviance,
        np.append(variance, loadings),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(lower_bounds),
        options={"maxiter": _MAX_ITERATIONS},
    )
    variance, loadings = unpack_values(result.x)
    gain = person_count * (initial_deviance - result.fun) / (2 * step_length**2)
    return FactorCovariance(np.sqrt(variance) / scale, loadings / scale[:, None]), float(gain)
