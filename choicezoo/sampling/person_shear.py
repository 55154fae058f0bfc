"""A linear map that decorrelates the persons' noise from the population parameters.

Where a person's choices say little, a population parameter is far better determined given the
persons' noise than it is marginally. The posterior then has a long ridge, along which every
person's noise follows that parameter, and no mass matrix of the population parameters alone helps.
The *shear* adds the persons' expected displacement along the longest ridges. It also whitens each
person's best determined directions, which would otherwise limit the step size.
"""

from dataclasses import dataclass

import numba
import numpy as np
from numpy.typing import NDArray

from choicezoo.utils.typing import FloatArray, IntArray

type Float32Array = NDArray[np.float32]

_jit = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})


@dataclass(frozen=True, eq=False)
class PersonShear:
    """The map from a person's coordinates z to (I - U'U) z + G' (r - center), for each person.

    r holds the sampler's coordinates along the ridges. The other coordinates are unchanged.

    Attributes
    ----------
    person_indices : (person, coordinate)
        The indices of each person's coordinates in the position.
    ridge_indices : (ridge,)
        The indices of r in the position.
    center : (ridge,)
        The value of r at which the displacement is 0.
    directions : (person, direction, coordinate)
        U, whose rows are orthogonal and shorter than 1.
    displacements : (person, ridge, coordinate)
        G. The two large arrays have single precision, but the arithmetic has double precision.
    """

    person_indices: IntArray
    ridge_indices: IntArray
    center: FloatArray
    directions: Float32Array
    displacements: Float32Array

    def apply(self, position: FloatArray) -> FloatArray:
        """Return the image of the sampler's `position`."""
        ridge_values = position[self.ridge_indices] - self.center
        return np.asarray(
            _apply_shear(
                position, ridge_values, self.person_indices, self.directions, self.displacements
            )
        )

    def backpropagate(self, gradient: FloatArray) -> FloatArray:
        """Convert a gradient with respect to the image to one with respect to the position."""
        gradient, d_ridge_values = _backpropagate_shear(
            gradient, self.person_indices, self.directions, self.displacements
        )
        gradient[self.ridge_indices] += d_ridge_values
        return gradient

    def apply_inverse(self, image: FloatArray) -> FloatArray:
        """Return the position whose image is `image`."""
        ridge_values = image[self.ridge_indices] - self.center
        values = image[self.person_indices] - ridge_values @ self.displacements
        directions = self.directions.astype(float)
        core = np.eye(directions.shape[1]) - directions @ directions.mT  # Woodbury's identity
        weights = np.linalg.solve(core, np.matvec(directions, values)[..., None])[..., 0]

        position = image.copy()
        position[self.person_indices] = values + np.vecmat(weights, directions)
        return position


@numba.njit(inline="always")
def _whiten_directions(values: FloatArray, directions: Float32Array, result: FloatArray) -> None:
    """Set `result` to (I - U'U) `values`, where U is `directions`."""
    for i in range(len(values)):
        result[i] = values[i]
    for j in range(len(directions)):
        projection = 0.0
        for i in range(len(values)):
            projection += directions[j, i] * values[i]
        for i in range(len(values)):
            result[i] -= projection * directions[j, i]


@_jit
def _apply_shear(
    position: FloatArray,
    ridge_values: FloatArray,
    person_indices: IntArray,
    directions: Float32Array,
    displacements: Float32Array,
) -> FloatArray:
    image = position.copy()
    values = np.empty(person_indices.shape[1])
    result = np.empty(len(values))
    for person in range(len(person_indices)):
        for i in range(len(values)):
            values[i] = position[person_indices[person, i]]
        _whiten_directions(values, directions[person], result)
        for ridge in range(len(ridge_values)):
            ridge_value = ridge_values[ridge]
            for i in range(len(values)):
                result[i] += ridge_value * displacements[person, ridge, i]
        for i in range(len(values)):
            image[person_indices[person, i]] = result[i]
    return image


@_jit
def _backpropagate_shear(
    d_image: FloatArray,
    person_indices: IntArray,
    directions: Float32Array,
    displacements: Float32Array,
) -> tuple[FloatArray, FloatArray]:
    gradient = d_image.copy()
    d_ridge_values = np.zeros(displacements.shape[1])
    values = np.empty(person_indices.shape[1])
    result = np.empty(len(values))
    for person in range(len(person_indices)):
        for i in range(len(values)):
            values[i] = d_image[person_indices[person, i]]
        for ridge in range(len(d_ridge_values)):
            total = 0.0
            for i in range(len(values)):
                total += displacements[person, ridge, i] * values[i]
            d_ridge_values[ridge] += total
        _whiten_directions(values, directions[person], result)
        for i in range(len(values)):
            gradient[person_indices[person, i]] = result[i]
    return gradient, d_ridge_values
