"""PyMC transforms that reparameterize variables so that NUTS samples them efficiently."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CholeskyCorrTransform
from pymc.logprob.transforms import Transform

from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.utils.typing import FloatArray


def declare_standard_deviation(
    name: str, scale: float, linear_threshold: float, **keywords: Any
) -> Tensor:
    """Add a half-normal standard deviation that NUTS samples through a softplus transform.

    On the log scale, a standard deviation that may be near 0 has a long flat left tail and a steep
    right tail, and no single step size suits both. The softplus is logarithmic only below
    `linear_threshold`.
    """
    return pm.HalfNormal(
        name, scale, default_transform=SoftplusTransform(linear_threshold), **keywords
    )


def declare_correlation_cholesky(name: str, size: int, eta: float, **keywords: Any) -> Tensor:
    """Add the Cholesky factor (size, size) of a correlation matrix with an LKJ(`eta`) prior."""
    transform = CholeskyCorrTransform(size)
    transform.name = "corr"  # PyMC cannot invert a transform with an underscore in its name
    return pm.LKJCorr(name, n=size, eta=eta, default_transform=transform, **keywords)


class DiagonalAffineTransform(Transform):
    """The elementwise map `center + scale * x` from the sampler's coordinate x."""

    name = "scaled"

    def __init__(self, center: FloatArray, scale: FloatArray) -> None:
        self.center = center
        self.scale = scale

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return (value - self.center) / self.scale

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self.center + self.scale * value

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros_like(value) + np.log(self.scale)


class LocationScaleTransform(Transform):
    """The map `location + scale * x`, where those two are the distribution's last parameters."""

    name = "standardized"

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return (value - inputs[-2]) / inputs[-1]

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return inputs[-2] + inputs[-1] * value

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros_like(value) + pt.log(inputs[-1])


class CholeskyAffineTransform(Transform):
    """The map `center + cholesky @ x` from the sampler's vector x, for a triangular `cholesky`."""

    name = "rotated"

    def __init__(self, center: FloatArray, cholesky: FloatArray) -> None:
        self.center = center
        self.cholesky = cholesky
        self.inverse_cholesky = np.linalg.inv(cholesky)

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return ((value - self.center) * self.inverse_cholesky).sum(axis=-1)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self.center + (value * self.cholesky).sum(axis=-1)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros_like(value) + np.log(np.diag(self.cholesky))


class ScalarLaplaceWhiteningTransform(Transform):
    """Standardizes independent zero-mean normals by their approximate posteriors.

    The log-likelihood of an element x is approximated by
    `linear_term * x - negative_hessian * x**2 / 2`. This is the one-term case of the whitening of
    individual-level coefficients.
    """

    name = "noise"

    def __init__(self, negative_hessian: Tensor, linear_term: Tensor) -> None:
        self.negative_hessian = negative_hessian
        self.linear_term = linear_term

    def _compute_posterior_sd(self, inputs: tuple[Tensor, ...]) -> Tensor:
        prior_sd = inputs[-1]
        return prior_sd / pt.sqrt(1 + self.negative_hessian * prior_sd**2)

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        scaled_mean = self._compute_posterior_sd(inputs) * self.linear_term
        return value / self._compute_posterior_sd(inputs) - scaled_mean

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        scaled_mean = self._compute_posterior_sd(inputs) * self.linear_term
        return self._compute_posterior_sd(inputs) * (value + scaled_mean)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros_like(value) + pt.log(self._compute_posterior_sd(inputs))


class SoftplusTransform(Transform):
    """The map `scale * softplus(x)` from the sampler's coordinate x to a positive value."""

    name = "softplus"

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return value / self.scale + pt.log1mexp(-value / self.scale)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return self.scale * pt.softplus(value)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return np.log(self.scale) - pt.softplus(-value)
