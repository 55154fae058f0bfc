"""Make `choice` depend on the documented variables in the model that `build` returns.

Priors are declared on standardized variables, whose scales depend on the data. PyMC takes only free
variables from a trace when it computes a log-likelihood, so each documented variable is a free
variable too: a point mass at its function of the standardized ones. Its value variable has length
0. A value from `pm.do` or from a trace replaces it, regardless of the standardized variables.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import DiracDeltaRV
from pymc.logprob.abstract import _logprob
from pymc.logprob.transforms import Transform
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.raise_op import CheckAndRaise

from choicezoo.likelihood.numba.ops import Tensor, make_object_mode_call, make_shared_variable
from choicezoo.utils.typing import FloatArray

CONSTRAINT_TOLERANCE = 1e-6  # absolute, for constraints on probabilities and correlations
_RELATIVE_STEP = 1e-6  # of central differences

type ArrayFunction = Callable[[FloatArray], FloatArray]


def declare_point_mass(name: str, value: Tensor, dims: tuple[str, ...]) -> Tensor:
    """Add a free variable that equals `value` unless `pm.do` or a trace replaces it."""
    model = pm.modelcontext(None)
    shape = tuple(len(model.coords[dim]) for dim in dims)
    variable = _PointMassRV.rv_op(pt.specify_shape(value, shape))
    return model.register_rv(variable, name, dims=dims or None, default_transform=_EmptyTransform())


def declare_summary(
    name: str, value: Tensor, dims: tuple[str, ...], output: Tensor, remedy: str
) -> Tensor:
    """Add a deterministic that has no inverse. Return `output`, which raises if it is replaced."""
    # PyMC recomputes whatever depends on a shared variable, and ignores its value in a trace.
    variable = pm.Deterministic(name, value + make_shared_variable(np.zeros(1)), dims=dims)
    message = f"{name!r} does not determine the choices, so it cannot be set. {remedy}"
    return raise_if(abs(variable - value) > CONSTRAINT_TOLERANCE, message, output)


def raise_if(is_invalid: Tensor, message: str, output: Tensor) -> Tensor:
    """Return `output`, which raises ValueError on evaluation if any of `is_invalid` is true.

    The condition must be false for NaN, which the sampler must record as a divergence.
    """
    return CheckAndRaise(ValueError, message)(output, ~is_invalid.any())


class _PointMassRV(DiracDeltaRV):
    """`pm.DiracDelta` with a tolerance, since equivalent graphs may round differently."""


@_logprob.register(_PointMassRV)
def _compute_point_mass_logp(
    op: _PointMassRV, values: list[Tensor], size: Tensor, location: Tensor, **_: Any
) -> Tensor:
    return pt.where(pt.isclose(values[0], location, rtol=1e-8, atol=1e-12), 0.0, -np.inf)


class _EmptyTransform(Transform):
    """Map a point mass to a vector of length 0."""

    name = "empty"

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.zeros(0, value.dtype)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return inputs[-1] + value.sum()  # PyMC requires a gradient for every value variable

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return value.sum()


class InverseOp(Op):
    """Compute `inverse(value)` from the inputs (value, default value, default result).

    `inverse` is the inverse function of `forward`. If `value` equals the default value, the default
    result is exact and no root finding is needed.
    """

    def __init__(self, forward: ArrayFunction, inverse: ArrayFunction) -> None:
        self.forward = forward
        self.inverse = inverse

    def make_node(self, *inputs: Tensor) -> Apply:
        return Apply(self, list(inputs), [inputs[2].type()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        value, default_value, default_result = inputs
        if _is_default(value, default_value):
            outputs[0][0] = default_result.copy()
        else:
            outputs[0][0] = self.inverse(value)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [True]]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        value_gradient, result_gradient = _InversePullbackOp(self.forward)(
            *inputs[:2], *outputs, *cotangents
        )
        return [value_gradient, disconnected_type(), result_gradient]


class _InversePullbackOp(Op):
    """The pullback of `InverseOp`, by the implicit function theorem.

    The inputs are (value, default value, result, cotangent), and the outputs are the gradients for
    the value and the default result. The Jacobian of `forward` comes from central differences.
    """

    def __init__(self, forward: ArrayFunction) -> None:
        self.forward = forward

    def make_node(self, *inputs: Tensor) -> Apply:
        return Apply(self, list(inputs), [inputs[0].type(), inputs[2].type()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        value, default_value, result, cotangent = inputs
        if _is_default(value, default_value):
            outputs[0][0] = np.zeros_like(value)
            outputs[1][0] = cotangent.copy()
            return

        step_sizes = _RELATIVE_STEP * np.where(result == 0, 1, abs(result)).ravel()
        steps = np.diag(step_sizes).reshape(-1, *result.shape)
        differences = [
            (self.forward(result + step) - self.forward(result - step)).ravel() for step in steps
        ]
        value_gradient = np.linalg.lstsq(np.divide(differences, 2), step_sizes * cotangent.ravel())[
            0
        ]
        outputs[0][0] = value_gradient.reshape(value.shape)
        outputs[1][0] = np.zeros_like(result)


def _is_default(value: FloatArray, default_value: FloatArray) -> bool:
    """Return whether the arrays are equal up to rounding error."""
    if np.array_equal(value, default_value, equal_nan=True):
        return True
    return np.allclose(value, default_value, rtol=1e-12, atol=0)


@register_funcify_and_cache_key(InverseOp)
@register_funcify_and_cache_key(_InversePullbackOp)
def _compile_inverse(op: Op, node: Apply, **_: Any) -> tuple[Any, None]:
    return make_object_mode_call(op, node), None
