"""Jacobian rank test for the nest parameters that a design cannot identify, whatever the choices.

A parameter is not identified if the other parameters can cancel its effect on every choice
probability. Then the Jacobian of the probabilities is rank-deficient everywhere. Otherwise it has
full rank almost everywhere, so it is enough to evaluate it at arbitrary points.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.nest_parameters import NestParameterization
from choicezoo.utils.numerics import compute_jacobian
from choicezoo.utils.typing import FloatArray, IntArray

_UTILITY_SCALES = (1.0, 0.03)  # at the first, a rare term's probabilities may saturate
_FINITE_DIFFERENCE_STEP = 1e-6
_RANK_TOLERANCE = 1e-6  # relative to the Jacobian's norm
_MIN_NULL_COMPONENT = 1e-3
_FIRST_CHUNK_ROWS = 2000
_MAX_CHUNK_ELEMENTS = 4_000_000


@dataclass(frozen=True, eq=False)
class NestJacobian:
    """Jacobian of the choice probabilities in the whitened coefficients and free nest parameters.

    A Jacobian is stored as its triangular QR factor, with the shape (point, row, parameter).
    """

    make_likelihood: Callable[[DesignMatrix], Likelihood]
    nest_parameterization: NestParameterization
    unwhitening_matrix: FloatArray  # (term, term), from whitened coefficients to the user's units

    def find_unidentified_parameters(self, design: DesignMatrix) -> IntArray:
        """Return the indices of the free nest parameters that `design` does not identify."""
        return self.find_null_parameters(self.compute_factor(design))

    def compute_factor(self, design: DesignMatrix) -> FloatArray:
        """Return the QR factor over the tasks of positive weight.

        Stop early once the tasks so far identify every free nest parameter.
        """
        factors: list[FloatArray] = []
        for chunk in self._iter_chunks(design):
            likelihood = self.make_likelihood(chunk.with_group_effects(None))
            jacobians = [self._compute_jacobian(likelihood, scale) for scale in _UTILITY_SCALES]
            factors = [combine_qr_factors([*factors, np.array(jacobians)])]
            if not len(self.find_null_parameters(factors[0])):
                break
        return factors[0]

    def find_null_parameters(self, factor: FloatArray) -> IntArray:
        """Return the indices of the free nest parameters with a component in the null space.

        The coefficients' columns are projected out first. The point of highest rank decides.
        """
        null_spaces = []
        for matrix in factor:
            coef_columns, nest_columns = np.hsplit(matrix, [len(self.unwhitening_matrix)])
            solution = np.linalg.lstsq(coef_columns, nest_columns, _RANK_TOLERANCE / 100)[0]
            _, singular_values, vectors = np.linalg.svd(nest_columns - coef_columns @ solution)
            rank = np.sum(singular_values > _RANK_TOLERANCE * np.linalg.norm(matrix, 2))
            null_spaces.append(vectors[rank:])

        null_space = min(null_spaces, key=len)
        return np.flatnonzero(np.linalg.norm(null_space, axis=0) > _MIN_NULL_COMPONENT)

    def _iter_chunks(self, design: DesignMatrix) -> Iterator[DesignMatrix]:
        """Yield growing random chunks of the weighted tasks, with each rank position as a task."""
        task_indices = np.random.default_rng(0).permutation(np.flatnonzero(design.weight))
        rows_per_task = -(-len(design.unique_row_index) // len(design.weight))
        max_row_count = _MAX_CHUNK_ELEMENTS // len(self.unwhitening_matrix)
        row_count = _FIRST_CHUNK_ROWS
        while len(task_indices):
            chunk, task_indices = np.split(task_indices, [-(-row_count // rows_per_task)])
            yield design.select_tasks(
                chunk, np.arange(len(chunk)), np.ones(len(chunk))
            ).expand_stages()[0]
            row_count = min(4 * row_count, max_row_count)

    def _compute_jacobian(self, likelihood: Likelihood, utility_scale: float) -> FloatArray:
        """Return the Jacobian (row, parameter) at a fixed random point, by central differences."""
        rng = np.random.default_rng(0)
        term_count = len(self.unwhitening_matrix)
        coef = rng.uniform(0.5, 1, term_count) * rng.choice([-1, 1], term_count)
        nest_values = rng.uniform(
            0.4,
            0.7,
            self.nest_parameterization.ratio_count
            + len(self.nest_parameterization.remaining_allocation_counts),
        )
        theta = np.append(coef * utility_scale / np.sqrt(term_count), nest_values)

        def predict_probabilities(point: FloatArray) -> FloatArray:
            whitened_coef, free_values = np.split(point, [term_count])
            parameters = LikelihoodParameters(
                (self.unwhitening_matrix @ whitened_coef)[None, None],
                structural_parameters=self.nest_parameterization.to_structural_parameters(
                    free_values
                ),
            )
            return likelihood.compute_packed_probabilities(parameters)[likelihood.packed_row_index]

        return compute_jacobian(predict_probabilities, theta, _FINITE_DIFFERENCE_STEP)


def combine_qr_factors(factors: list[FloatArray]) -> FloatArray:
    """Return the QR factor of the row-wise concatenation of these Jacobians or factors."""
    return np.asarray(np.linalg.qr(np.concatenate(factors, axis=1), mode="r"))
