"""Declare the hierarchical prior of a covariance that is diagonal plus low rank.

In units of utility, each term's unique standard deviation is half-Student-t, and its row of
loadings is multivariate Student-t. Each of the two has one scale for all terms, which is estimated.
"""

from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.robust_moments import MAX_RARE_LEVEL_SCALE
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.pymc_model.context import ModelBuildContext, add_coordinate
from choicezoo.pymc_model.transforms import SoftplusTransform, declare_standard_deviation
from choicezoo.utils.typing import FloatArray

_LOADINGS_NAME = "loading_standard"
_DEGREES_OF_FREEDOM = 4.0  # heavy tails let a few terms, such as an intercept, vary far more
_SCALE_PRIOR_SD = 1.0  # of the half-normal priors of the two scales, in units of utility
_SCALE_STEP = 0.01  # one unit of the sampler's coordinate for a scale, in units of utility
_STANDARDIZED_STEP = 0.3  # the same for a standard deviation or a loading, relative to its scale
_MIN_INITIAL_SCALE = 0.02
_MIN_INITIAL_STANDARDIZED_SD = 0.3
_MIN_INITIAL_SINGULAR_VALUE = 1.0  # of the standardized loadings


class FactorStructure(NamedTuple):
    """The random terms' correlation `diag(unique_sd**2) + loadings @ loadings.T`, and its scale."""

    total_sd: Tensor  # (random term,), in units of utility
    unique_sd: Tensor  # (random term,), as a fraction of `total_sd`
    loadings: Tensor  # (random term, factor), as a fraction of `total_sd`

    def compute_correlation(self) -> Tensor:
        """Return the correlation matrix (random term, random term)."""
        is_diagonal = np.eye(self.loadings.type.shape[0], dtype=bool)
        return pt.where(is_diagonal, 1.0, self.loadings @ self.loadings.T)


def declare_factor_structure(
    context: ModelBuildContext, spec: RandomCoefficientSpec
) -> FactorStructure:
    """Add the unique standard deviations, the loadings and their scales to the current model."""
    assert spec.rank is not None and spec.correlated_indices is not None
    terms = context.design.terms
    shape = (len(spec.random_indices), spec.rank)
    loaded_indices = np.searchsorted(spec.random_indices, spec.correlated_indices)
    initial_values = _compute_initial_values(context, spec)

    def declare_scale(name: str) -> Tensor:
        return declare_standard_deviation(name, _SCALE_PRIOR_SD, _SCALE_STEP)

    unique_sd = declare_scale("unique_sd_scale") * pm.HalfStudentT(
        "unique_sd_standard",
        nu=_DEGREES_OF_FREEDOM,
        sigma=1,
        dims=add_coordinate("spread", (terms[index] for index in spec.random_indices)),
        default_transform=SoftplusTransform(_STANDARDIZED_STEP),
    )

    loaded_rows = declare_scale("loading_scale") * _declare_standardized_loadings(
        context, spec, initial_values.pop(_LOADINGS_NAME, None)
    )
    context.initial_values |= initial_values
    context.hierarchical_variables.append("unique_sd_standard")

    loadings = loaded_rows
    if len(loaded_indices) < shape[0]:
        loadings = pt.zeros(shape)[loaded_indices].set(loaded_rows)
    total_sd = pt.sqrt(unique_sd**2 + (loadings**2).sum(axis=1))
    return FactorStructure(
        total_sd * context.as_data_tensor(_compute_prior_units(context.design, spec)),
        unique_sd / total_sd,
        pt.specify_shape(loadings / total_sd[:, None], shape),
    )


def _compute_prior_units(design: DesignMatrix, spec: RandomCoefficientSpec) -> FloatArray:
    """Return the unit of each random term's prior, in units of utility.

    It is 1, except that a rare level has the scale of the most frequent one that is still rare.
    Otherwise a tag on a single item could vary by tens of logits, which its few choices allow.
    """
    units = np.ones(len(design.terms))
    for index, level_range in design.robust_moments.rare_level_ranges.items():
        if index not in spec.transform.lognormal_indices:
            units[index] = design.term_scale[index] / (MAX_RARE_LEVEL_SCALE * level_range)
    return units[spec.random_indices]


def _declare_standardized_loadings(
    context: ModelBuildContext, spec: RandomCoefficientSpec, initial_value: FloatArray | None
) -> Tensor:
    """Add the loadings (correlated term, factor) over their scale, in a fixed rotation.

    The columns of the pilot's `initial_value` are orthogonal, and define that rotation.
    """
    assert spec.rank is not None and spec.correlated_indices is not None
    shape = (len(spec.correlated_indices), spec.rank)
    dims = (
        add_coordinate("joint", (context.design.terms[i] for i in spec.correlated_indices)),
        add_coordinate("factor", range(spec.rank)),
    )
    prior = pm.MvStudentT.dist(
        _DEGREES_OF_FREEDOM, mu=np.zeros(spec.rank), chol=np.eye(spec.rank), shape=shape
    )
    if initial_value is None:
        transform = FixedRotationTransform(pt.as_tensor(np.eye(shape[0])), spec.rank)
        model = pm.modelcontext(None)
        return model.register_rv(prior, _LOADINGS_NAME, dims=dims, default_transform=transform)

    # A PyMC transform cannot read a shared variable, and a constant would recompile every fit.
    basis, triangle = np.linalg.qr(initial_value, mode="complete")
    basis[:, : spec.rank] *= np.sign(np.diag(triangle))
    transform = FixedRotationTransform(context.as_data_tensor(basis), spec.rank)
    dim = add_coordinate("loading_coordinate", range(len(transform.flat_indices)))
    coordinates = pm.Flat("loading_about_pilot", dims=dim)
    context.set_initial_value(
        coordinates, abs(triangle).ravel()[transform.flat_indices] / _STANDARDIZED_STEP
    )
    context.hierarchical_variables.append(coordinates.name)

    loadings = transform.backward(coordinates)
    log_density = pm.logp(prior, loadings, warn_rvs=False) + transform.log_jac_det(coordinates)
    pm.Potential("loading_prior", log_density)
    return loadings


def _compute_initial_values(
    context: ModelBuildContext, spec: RandomCoefficientSpec
) -> dict[str, FloatArray]:
    """Convert the pilot's covariance to values of the free variables, by name."""
    if context.pilot is None:
        return {}

    assert spec.correlated_indices is not None
    params = context.pilot.params
    unit = spec.transform.compute_latent_unit(params["coef"], context.design.term_scale)
    random_unit = unit[spec.random_indices] * _compute_prior_units(context.design, spec)
    unique_sd = params["unique_sd"] / random_unit
    loadings = params["loadings"] / random_unit[:, None]
    loadings = loadings[np.isin(spec.random_indices, spec.correlated_indices)]
    sd_scale = np.maximum(np.median(unique_sd), _MIN_INITIAL_SCALE)
    loading_scale = np.maximum(abs(loadings).mean(), _MIN_INITIAL_SCALE)

    # Rotate to the principal axes, in decreasing order.
    axes, singular_values, _ = np.linalg.svd(loadings / loading_scale, full_matrices=False)
    return {
        "unique_sd_scale": np.asarray(sd_scale),
        "unique_sd_standard": (unique_sd / sd_scale).clip(_MIN_INITIAL_STANDARDIZED_SD),
        "loading_scale": np.asarray(loading_scale),
        _LOADINGS_NAME: axes * singular_values.clip(_MIN_INITIAL_SINGULAR_VALUE),
    }


class FixedRotationTransform(Transform):
    """Sample one rotation of loadings (term, factor) whose density is invariant to rotations.

    The loadings are `basis @ T`, for an orthogonal `basis` (term, term) and a lower trapezoidal T.
    As in the Bartlett decomposition, the volume of all their rotations is proportional to the
    product of T[k, k] ** (rank - 1 - k), which is part of the Jacobian. So `loadings @ loadings.T`
    has the same distribution for any `basis`.

    The last diagonal element has the exponent 0, and may change sign. The others are positive.
    """

    name = "triangular"

    def __init__(self, basis: Tensor, rank: int) -> None:
        self.basis = basis
        self.shape = (basis.type.shape[0], rank)
        rows, columns = np.tril_indices(self.shape[0], 0, rank)
        self.flat_indices = rows * rank + columns
        self.exponents = np.where(rows == columns, rank - 1.0 - columns, 0)
        self.positive_indices = np.flatnonzero(self.exponents)
        self.softplus = SoftplusTransform(_STANDARDIZED_STEP)

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        # PyMC starts at the prior's mean, 0, which is outside the range of `backward`.
        rotated = pt.where(pt.neq(value, 0).any(), self.basis.T @ value, np.eye(*self.shape))
        top_block = rotated[: self.shape[1]]
        cholesky = pt.linalg.cholesky(top_block @ top_block.T)
        rotation = pt.linalg.solve_triangular(cholesky, top_block, lower=True)
        elements = (rotated @ rotation.T).ravel()[self.flat_indices]
        coordinates = (elements / _STANDARDIZED_STEP)[self.positive_indices].set(
            self.softplus.forward(elements[self.positive_indices])
        )
        return pt.specify_shape(coordinates, self.flat_indices.shape)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        elements = pt.where(
            self.exponents > 0, self.softplus.backward(value), _STANDARDIZED_STEP * value
        )
        flat_triangle = pt.zeros(np.prod(self.shape))[self.flat_indices].set(elements)
        return self.basis @ flat_triangle.reshape(self.shape)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        """Return the log Jacobian up to a constant, divided equally among the rows."""
        coordinates = value[self.positive_indices]
        log_diagonal = pt.log(self.softplus.backward(coordinates))
        log_volume = self.exponents[self.positive_indices] * log_diagonal
        total = (log_volume + self.softplus.log_jac_det(coordinates)).sum()
        return pt.full(self.shape[:1], total / self.shape[0])
