"""The individual-level latent normals under a low-rank covariance, parameterized for NUTS.

A person's normals are `mean + S e`, where S = [diag(unique_sd), loadings] and e has standard normal
noise for each term and then a score for each factor. The choices determine a few linear
combinations of e far better than the prior does, which would force small steps. Those directions
are whitened by the person's Laplace approximation, and the others stay non-centered. A gradient
costs O(persons x terms x directions), where the directions are a few more than the factors.
"""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform

from choicezoo.estimation.point_estimate import PilotEstimate
from choicezoo.likelihood.numba.ops import Tensor, make_shared_variable
from choicezoo.likelihood.numba.person_whitening import pack_quadratics
from choicezoo.pymc_model.person_coefficients import PersonNormalRV
from choicezoo.pymc_model.random_variable import PythonRandomVariable
from choicezoo.utils.typing import FloatArray


def declare_person_factor_normals(
    name: str,
    mean: Tensor,
    unique_sd: Tensor,
    loadings: Tensor,
    dims: tuple[str, ...],
    pilot: PilotEstimate,
) -> Tensor:
    """Add the variable to the current model, and return it with shape (person, 1, term).

    `mean` has the shape (term,) or (person, term). `pilot` has the whitened directions, as its
    `projection`, and the persons' Laplace approximations in them.
    """
    projection, laplace_approximations = pilot.projection, pilot.quadratics
    assert projection is not None and laplace_approximations is not None
    op = _PersonFactorRV(projection.shape, loadings.type.shape[1], laplace_approximations)
    variable = op.make_variable(
        mean,
        unique_sd,
        loadings,
        make_shared_variable(projection),
        make_shared_variable(pack_quadratics(*laplace_approximations)),
    )
    model = pm.modelcontext(None)
    return model.register_rv(variable, name, dims=dims, default_transform=op.transform)[:, None]


class _PersonFactorRV(PythonRandomVariable):
    """A normal vector for each person, with covariance diag(unique_sd**2) + loadings @ loadings.T.

    Its parameters are those three, and then the projection and the packed Laplace approximations,
    which only `transform` reads.
    """

    name = "Persons"
    dtype = "float64"

    def __init__(
        self,
        projection_shape: tuple[int, ...],
        rank: int,
        laplace_approximations: tuple[FloatArray, FloatArray],
    ) -> None:
        person_count = len(laplace_approximations[0])
        term_count, direction_count = projection_shape
        self.shape = (person_count, term_count)
        self.rank = rank
        projected_op = PersonNormalRV((person_count, direction_count), True, laplace_approximations)
        self.transform = _PartialWhiteningTransform(self, projected_op)

    def draw_value(self, rng: np.random.Generator, *parameters: Any) -> FloatArray:
        mean, unique_sd, loadings = parameters[:3]
        scores = rng.standard_normal((self.shape[0], self.rank))
        return np.asarray(mean + unique_sd * rng.standard_normal(self.shape) + scores @ loadings.T)

    def solve_noise(
        self, value: Tensor, mean: Tensor, unique_sd: Tensor, loadings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the e of least norm that gives `value`, and log det(covariance) / 2."""
        ratios = loadings / unique_sd[:, None]
        cholesky = pt.linalg.cholesky(np.eye(self.rank) + ratios.T @ ratios)
        residuals = (value - mean) / unique_sd
        scores = residuals @ pt.linalg.cho_solve((cholesky, True), ratios.T).T
        noise = pt.concatenate([residuals - scores @ ratios.T, scores], axis=1)
        return noise, pt.log(unique_sd).sum() + pt.log(pt.diagonal(cholesky)).sum()

    def compute_logp(self, value: Tensor, *parameters: Tensor) -> Tensor:
        """Return the log density of `value` (person, term), summed over persons."""
        noise, log_det = self.solve_noise(value, *parameters[:3])
        log_normalizer = np.prod(self.shape) * np.log(2 * np.pi)
        return -0.5 * (pt.sqr(noise).sum() + log_normalizer) - self.shape[0] * log_det


@_logprob.register(_PersonFactorRV)
def _compute_person_factor_logp(
    op: _PersonFactorRV, values: list[Tensor], rng: Any, *parameters: Tensor, **_: Any
) -> Tensor:
    return op.compute_logp(values[0], *parameters)


@_support_point.register(_PersonFactorRV)
def _compute_support_point(op: _PersonFactorRV, variable: Tensor, *inputs: Tensor) -> Tensor:
    return op.transform.backward(pt.zeros((op.shape[0], op.shape[1] + op.rank)), *inputs)


class _WhitenedSubspace(NamedTuple):
    """The directions of e that determine the projected normals."""

    basis: Tensor  # U (term + factor, direction), with orthonormal columns
    mean: Tensor  # of the projected normals, which are `mean + cholesky @ U.T @ e`
    cholesky: Tensor
    inverse_cholesky: Tensor
    inputs: tuple[Any, ...]  # of the projected normals' random variable


class _PartialWhiteningTransform(Transform):
    """The map from the sampler's coordinates (person, term + factor) to the normals.

    It is not injective. `log_jac_det` adds the conditional density of e given the normals, so the
    sampler's target is the density of e, under which the normals have their own distribution.
    """

    name = "noise"

    def __init__(self, op: _PersonFactorRV, projected_op: PersonNormalRV) -> None:
        self.op = op
        self.projected_op = projected_op

    def _find_subspace(self, inputs: tuple[Tensor, ...]) -> _WhitenedSubspace:
        _, mean, unique_sd, loadings, projection, packed_approximations = inputs
        directions = pt.concatenate([unique_sd[:, None] * projection, loadings.T @ projection])
        cholesky = pt.linalg.cholesky(directions.T @ directions)
        inverse = self.projected_op.invert_factor(cholesky)
        mean = mean @ projection
        projected_inputs = (None, mean, cholesky, packed_approximations)
        return _WhitenedSubspace(directions @ inverse.T, mean, cholesky, inverse, projected_inputs)

    def _transform_subspace(
        self, value: Tensor, subspace: _WhitenedSubspace
    ) -> tuple[Tensor, Tensor]:
        """Return the coordinates (person, direction) of `value` and of e in the subspace."""
        coordinates = value @ subspace.basis
        projected = self.projected_op.transform.backward(coordinates, *subspace.inputs)
        return coordinates, (projected - subspace.mean) @ subspace.inverse_cholesky.T

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        subspace = self._find_subspace(inputs)
        noise = self.op.solve_noise(value, *inputs[1:4])[0]
        coordinates = self.projected_op.transform.forward(value @ inputs[4], *subspace.inputs)
        result = noise + (coordinates - noise @ subspace.basis) @ subspace.basis.T
        return pt.specify_shape(result, (self.op.shape[0], self.op.shape[1] + self.op.rank))

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        _, mean, unique_sd, loadings, *_ = inputs
        subspace = self._find_subspace(inputs)
        coordinates, noise_coordinates = self._transform_subspace(value, subspace)

        # e = value + (noise_coordinates - coordinates) @ U.T, which is never formed.
        term_count = self.op.shape[1]
        basis = subspace.basis
        effects = unique_sd[:, None] * basis[:term_count] + loadings @ basis[term_count:]
        scores = pt.concatenate([value[:, term_count:], noise_coordinates - coordinates], axis=1)
        common_part = scores @ pt.concatenate([loadings, effects], axis=1).T
        normals = mean + unique_sd * value[:, :term_count] + common_part
        return pt.specify_shape(normals, self.op.shape)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        subspace = self._find_subspace(inputs)
        coordinates, noise_coordinates = self._transform_subspace(value, subspace)
        squared_norm = pt.sqr(value).sum() + (noise_coordinates**2 - coordinates**2).sum()
        log_jacobian = self.projected_op.transform.log_jac_det(
            coordinates, *subspace.inputs
        ) - self.projected_op.compute_log_det(subspace.cholesky)
        element_count = self.op.shape[0] * (self.op.shape[1] + self.op.rank)
        log_density = log_jacobian - 0.5 * (squared_norm + element_count * np.log(2 * np.pi))
        # PyMC adds the normals' own log density, and PyTensor's rewrites cancel the two.
        return log_density - self.op.compute_logp(self.backward(value, *inputs), *inputs[1:])
