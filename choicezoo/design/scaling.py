"""Cholesky whitening and standardization: linear maps to dimensionless coefficients."""

import numpy as np

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.utils.typing import FloatArray, IntArray

PRIOR_SD = 5.0  # of each whitened coefficient, in units of utility


def compute_whitening_matrix(design: DesignMatrix, order: IntArray | None = None) -> FloatArray:
    """Return R (term, term) such that R'R is the outlier-robust Gram matrix of the terms.

    R is upper triangular when the terms are taken in `order`. The norm of `R @ coef` is the root
    mean square of the utilities.
    """
    order = np.arange(len(design.terms)) if order is None else order
    block_index = np.ix_(order, order)
    scale = design.term_scale[order]
    correlation = design.robust_moments.gram[block_index] / np.outer(scale, scale)
    # A taste's intercept does not vary within a choice set, so its diagonal entry would be 0.
    np.fill_diagonal(correlation, 1.0)

    matrix = np.empty_like(correlation)
    matrix[block_index] = np.linalg.cholesky(correlation).T * scale
    return matrix


def compute_prior_precision(design: DesignMatrix) -> FloatArray:
    """Return the precision (term, term) of Normal(0, PRIOR_SD) on the whitened coefficients."""
    whitening_matrix = compute_whitening_matrix(design)
    return np.asarray(whitening_matrix.T @ whitening_matrix / PRIOR_SD**2)


def compute_prior_basis(design: DesignMatrix, order: IntArray, rare_count: int) -> FloatArray:
    """Return the matrix from coefficients to the values that have independent default priors.

    It is the whitening matrix for `order`, except for the first `rare_count` terms in `order`,
    which are rare levels. Whitening would give each of those a prior so wide that many of them
    together inflate the other coefficients. Their rows give the levels' average utilities instead,
    minus the part that they share through the reference level.
    """
    basis = compute_whitening_matrix(design, order)
    if rare_count:
        rare_indices = order[:rare_count]
        level_steps = np.array(
            [design.robust_moments.rare_level_ranges[index] for index in rare_indices]
        )
        rare_block = basis[np.ix_(rare_indices, rare_indices)]
        level_rows = level_steps[:, None] * np.linalg.solve(rare_block, basis[rare_indices])
        shared_fraction = 1 - (rare_count + 1) ** -0.5
        basis[rare_indices] = level_rows - shared_fraction * level_rows.mean(axis=0)
    return basis


def compute_standardization_matrix(design: DesignMatrix) -> FloatArray:
    """Return the matrix (term, term) that multiplies each coefficient by its term's SD.

    The row of an intercept gives the average utility instead.
    """
    if INTERCEPT not in design.terms:
        return np.diag(design.term_scale)

    intercept_index = design.terms.index(INTERCEPT)
    mean, sd = design.attribute_moments
    matrix = np.diag(sd)
    matrix[intercept_index] = mean
    return matrix
