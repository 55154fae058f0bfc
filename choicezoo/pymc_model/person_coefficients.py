"""The individual-level latent normals as a PyMC variable, and its two parameterizations for NUTS.

The variable's inputs are its mean and a covariance factor: either standard deviations
(component, term) or Cholesky factors (component, term, term). The persons' packed Laplace
approximations follow, if there are any. A model without segments or tastes has no component axis.
"""

from collections.abc import Container
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform

from choicezoo.estimation.simulated_ml.objective import (
    draw_importance_points as draw_importance_noise,
)
from choicezoo.likelihood.numba.ops import PersonWhiteningOp, Tensor, make_shared_variable
from choicezoo.likelihood.numba.person_whitening import pack_quadratics
from choicezoo.pymc_model.random_variable import PythonRandomVariable
from choicezoo.utils.typing import FloatArray

PERSON_COEF_NAME = "person_coef"  # the variable's name if the normals are the coefficients
PERSON_NORMAL_NAME = "person_normal"  # its name if the coefficients are a transform of the normals
# With shared deviations, the standardized deviations and the standardized intercepts of the tastes.
PERSON_NOISE_NAME = "person_noise"
TASTE_NOISE_NAME = "taste_noise"
# The shared variable that stores the Laplace approximations.
LAPLACE_APPROXIMATIONS_NAME = "quadratics"
_MIN_RELATIVE_SD = 1e-11  # as a fraction of the absolute mean


def get_person_variable_name(names: Container[str]) -> str | None:
    """Return the name of the individual-level variable if it is among `names`, or else None."""
    candidates = (PERSON_COEF_NAME, PERSON_NORMAL_NAME, PERSON_NOISE_NAME)
    return next((name for name in candidates if name in names), None)


def declare_person_normals(
    name: str,
    mean: Tensor,
    covariance_factor: Tensor,
    dims: tuple[str, ...],
    *,
    mean_offset: Tensor | None,
    is_correlated: bool,
    laplace_approximations: tuple[FloatArray, FloatArray] | None,
) -> Tensor:
    """Add the variable to the current model, and return it with shape (person, component, term).

    `mean_offset` has each person's deviation from `mean` due to covariates.
    """
    model = pm.modelcontext(None)
    shape = tuple(len(model.coords[dim]) for dim in dims)
    op = PersonNormalRV(shape, is_correlated, laplace_approximations)
    laplace_inputs = []
    if laplace_approximations is not None:
        laplace_inputs = [
            make_shared_variable(
                pack_quadratics(*laplace_approximations), LAPLACE_APPROXIMATIONS_NAME
            )
        ]

    # With a standard deviation below the mean's rounding error, the noise would have a flat prior
    # and NUTS could not leave that region.
    min_sd = _MIN_RELATIVE_SD * abs(mean)
    if mean_offset is not None:
        mean = mean + mean_offset
        min_sd = min_sd + _MIN_RELATIVE_SD * abs(mean_offset).max(axis=0)
    if is_correlated:
        min_sd = min_sd[..., None] * np.eye(op.shape[-1])

    variable = op.make_variable(mean, covariance_factor + min_sd, *laplace_inputs)
    variable = model.register_rv(variable, name, dims=dims, default_transform=op.transform)
    return op.add_component_axis(variable)


def simulate_normals(name: str, draw_count: int) -> tuple[Tensor, Tensor]:
    """Return fixed importance draws of the current model's variable `name`, and their log weights.

    The variable must have Laplace approximations, which are the proposal. The draws have shape
    (draw, person, component, term), and the log weights (draw, person).
    """
    node = pm.modelcontext(None)[name].owner
    op = node.op
    _, mean, covariance_factor, packed_approximations = node.inputs
    person_count = op.shape[0]
    term_count = op.shape[-1]
    elements_per_person = int(np.prod(op.shape[1:]))

    noise, log_weight = draw_importance_noise(
        person_count, draw_count, elements_per_person, np.random.default_rng(0)
    )
    noise = noise.reshape(person_count, draw_count, -1, term_count).swapaxes(1, 2)
    mean_and_precision = op.transform.compute_mean_and_precision(node.inputs)
    normals, log_jacobian, _ = PersonWhiteningOp()(
        *mean_and_precision, packed_approximations, make_shared_variable(noise)
    )
    normals = normals.transpose(2, 0, 1, 3)

    # The population's log density at the draws, up to a constant.
    residuals = (normals if len(op.shape) == 3 else normals[:, :, 0]) - mean
    inverse_factor = op.invert_factor(covariance_factor)
    if op.is_correlated:
        standardized = (inverse_factor * residuals[..., None, :]).sum(axis=-1)
    else:
        standardized = residuals * inverse_factor
    squared_norm = pt.sqr(standardized).sum(axis=tuple(range(2, standardized.ndim)))
    log_density = -squared_norm / 2 - op.compute_log_det(covariance_factor) / person_count
    return normals, make_shared_variable(log_weight.T) + log_jacobian + log_density


class PersonNormalRV(PythonRandomVariable):
    """A multivariate normal vector for each person and component, independent of the others.

    `shape` is (person, component, term) or (person, term). If `is_correlated`, the covariance
    factor is a Cholesky factor, and otherwise a vector of standard deviations. `transform` is the
    parameterization that NUTS samples.
    """

    name = "Persons"
    dtype = "float64"

    def __init__(
        self,
        shape: tuple[int, ...],
        is_correlated: bool,
        laplace_approximations: tuple[FloatArray, FloatArray] | None,
    ) -> None:
        self.shape = shape
        self.is_correlated = is_correlated
        if laplace_approximations is None:
            self.transform = _NonCenteredTransform(self)
        else:
            self.transform = _LaplaceWhiteningTransform(self, laplace_approximations[0])

    def draw_value(self, rng: np.random.Generator, *parameters: Any) -> FloatArray:
        mean, covariance_factor = parameters[:2]
        noise = rng.standard_normal(self.shape)
        if self.is_correlated:
            return np.asarray(mean + np.matvec(covariance_factor, noise))
        return np.asarray(mean + noise * covariance_factor)

    def add_component_axis(self, value: Tensor) -> Tensor:
        """Insert an axis of length 1 after the person axis, if the variable has no components."""
        return value if len(self.shape) == 3 else value[:, None]

    def invert_factor(self, factor: Tensor) -> Tensor:
        """Invert a covariance factor, keeping its diagonal or lower triangular representation."""
        if not self.is_correlated:
            return 1 / factor
        return pt.linalg.solve_triangular(factor, np.eye(self.shape[-1]), lower=True)

    def apply_factor(self, value: Tensor, factor: Tensor) -> Tensor:
        """Multiply each person's vector in `value` by `factor`."""
        if not self.is_correlated:
            return value * factor
        if factor.ndim == 2:
            return value @ factor.T
        return (factor * value[..., None, :]).sum(axis=-1)

    def compute_log_det(self, factor: Tensor) -> Tensor:
        """Return the log determinant of `factor`, summed over persons and components."""
        diagonal = pt.diagonal(factor, axis1=-2, axis2=-1) if self.is_correlated else factor
        return self.shape[0] * pt.log(diagonal).sum()


@_logprob.register(PersonNormalRV)
def _compute_person_normal_logp(
    op: PersonNormalRV,
    values: list[Tensor],
    rng: Any,
    mean: Tensor,
    covariance_factor: Tensor,
    *_: Tensor,
    **__: Any,
) -> Tensor:
    noise = op.apply_factor(values[0] - mean, op.invert_factor(covariance_factor))
    log_normalizer = np.prod(op.shape) * np.log(2 * np.pi)
    return -0.5 * (pt.sqr(noise).sum() + log_normalizer) - op.compute_log_det(covariance_factor)


@_support_point.register(PersonNormalRV)
def _compute_support_point(op: PersonNormalRV, variable: Tensor, *inputs: Tensor) -> Tensor:
    return op.transform.backward(pt.zeros(op.shape), *inputs)


class _NonCenteredTransform(Transform):
    """The non-centered parameterization, in which NUTS samples standard normal noise.

    It is efficient when each person's choices carry little information.
    """

    name = "noise"

    def __init__(self, op: PersonNormalRV) -> None:
        self.op = op

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        _, mean, covariance_factor = inputs
        return self.op.apply_factor(value - mean, self.op.invert_factor(covariance_factor))

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        _, mean, covariance_factor = inputs
        return mean + self.op.apply_factor(value, covariance_factor)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        covariance_factor = inputs[2]
        return self.op.compute_log_det(covariance_factor)


class _LaplaceWhiteningTransform(_NonCenteredTransform):
    """A parameterization that is standard normal under each person's approximate posterior.

    That posterior is the population's normal times the Laplace approximation of the person's
    likelihood, whose precision matrices are `negative_hessian`.
    """

    def __init__(self, op: PersonNormalRV, negative_hessian: FloatArray) -> None:
        self.op = op
        self.negative_hessian = negative_hessian

    def compute_mean_and_precision(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Return the population's mean and precision, in the layout of `PersonWhiteningOp`.

        The mean has shape (person or 1, component, 1, term). The precision has shape
        (component, term, term), or (component, 1, term) if it is diagonal.
        """
        _, mean, covariance_factor, _ = inputs
        mean = pt.atleast_Nd(mean, n=len(self.op.shape))
        inverse_factor = self.op.invert_factor(covariance_factor)
        mean = self.op.add_component_axis(mean)[:, :, None]
        if self.op.is_correlated:
            return mean, pt.atleast_3d(inverse_factor.mT @ inverse_factor)
        return mean, pt.sqr(pt.atleast_2d(inverse_factor))[:, None]

    def _transform_noise(self, value: Tensor, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        """Apply `PersonWhiteningOp`, whose outputs start with the normals and the log Jacobian."""
        noise = self.op.add_component_axis(value)[:, :, None]
        packed_approximations = inputs[3]
        return PersonWhiteningOp()(
            *self.compute_mean_and_precision(inputs), packed_approximations, noise
        )

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        _, precision = self.compute_mean_and_precision(inputs)
        if not self.op.is_correlated:
            precision = precision * np.eye(self.op.shape[-1])
        precision_cholesky = pt.linalg.cholesky(self.negative_hessian + precision)

        posterior_mean = self.backward(pt.zeros(self.op.shape), *inputs)
        residuals = self.op.add_component_axis(value - posterior_mean)
        return (precision_cholesky * residuals[..., None]).sum(axis=-2).reshape(self.op.shape)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        normals = self._transform_noise(value, inputs)[0][:, :, 0]
        return normals if len(self.op.shape) == 3 else normals[:, 0]

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self._transform_noise(value, inputs)[1].sum()
