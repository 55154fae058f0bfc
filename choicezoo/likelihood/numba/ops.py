"""PyTensor Ops that wrap the kernels.

Each Op compiles to a single kernel call, and defines its own gradient.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import (
    generate_fallback_impl,
    numba_njit,
    register_funcify_default_op_cache_key,
)

from choicezoo.likelihood.numba import entry_points, parallel, person_whitening
from choicezoo.likelihood.numba.buffer import deserialize_packed_design
from choicezoo.likelihood.numba.jit import SOURCE_DIGEST, make_indirect_call

type Tensor = Any

# Part of each Op's key in PyTensor's cache, so that a change to the kernels invalidates it.
KERNEL_VERSION = int(SOURCE_DIGEST, 16)


def make_shared_variable(array: Any, name: str | None = None) -> Tensor:
    """Wrap `array` in a shared variable with a static shape.

    Unlike a constant, it lets a compiled graph be reused for other data of the same shape.
    """
    array = np.require(array, requirements="C")
    return pytensor.shared(array, name, shape=array.shape, borrow=True)


def make_object_mode_call(op: Op, node: Apply) -> Callable[..., Any]:
    """Return a jitted function that calls `op.perform` in Numba's object mode.

    PyTensor's performance warning is suppressed, because `perform` calls compiled kernels.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        return generate_fallback_impl(op, node)


def cast_to_float64(variables: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Cast `variables` to float64, which the kernels require for any PyTensor `floatX`."""
    return tuple(variable.astype("float64") for variable in variables)


def get_numba_types(variables: Sequence[Tensor]) -> list[Any]:
    """Return the C-contiguous Numba array type of each variable."""
    return [
        numba.types.Array(numba.from_dtype(np.dtype(variable.dtype)), variable.ndim, "C")
        for variable in variables
    ]


def _to_kernel_arrays(inputs: Sequence[Any]) -> list[Any]:
    """Return the inputs as C-contiguous, writable arrays, copying only where necessary."""
    return [np.require(array, requirements=["C", "W"]) for array in inputs]


def run_gradient(inputs: Sequence[Any], thread_count: int) -> tuple[Any, ...]:
    """Call the gradient kernel on the three `LikelihoodParameters` and a serialized design."""
    arrays = _to_kernel_arrays(inputs)
    packed = deserialize_packed_design(arrays[3])
    return parallel.compute_gradient(packed, *arrays[:3], thread_count=thread_count)


def make_gradient_call(input_types: Sequence[Any]) -> Callable[..., Any]:
    """Return the equivalent of `run_gradient` for compiled code, on one thread."""
    *parameter_types, buffer_type = input_types
    call_deserializer = make_indirect_call(deserialize_packed_design, buffer_type)
    overloads = deserialize_packed_design.overloads  # type: ignore[attr-defined]
    packed_type = overloads[buffer_type,].signature.return_type
    call_kernel = make_indirect_call(entry_points.compute_gradient, packed_type, *parameter_types)

    @numba_njit
    def call_gradient(coef: Any, log_weight: Any, structural_parameters: Any, buffer: Any) -> Any:
        arguments = (
            call_deserializer((np.ascontiguousarray(buffer),)),
            np.ascontiguousarray(coef),
            np.ascontiguousarray(log_weight),
            np.ascontiguousarray(structural_parameters),
        )
        return call_kernel(arguments)

    return call_gradient


def validate_first_order(cotangents: Sequence[Tensor]) -> None:
    """Raise if a gradient, which is any output but the first, is itself being differentiated."""
    if not all(isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents[1:]):
        raise NotImplementedError(
            "The likelihood of 'choice' has first derivatives only. For standard errors from the "
            "Hessian, use model.estimate(data) or model.fit(data, method='laplace')."
        )


class LogLikelihoodOp(Op):
    """The total log-likelihood and its gradient, from one kernel call.

    The inputs are `coef`, `log_weight`, `structural_parameters` and a serialized `PackedDesign`.
    The outputs are the scalar log-likelihood, `d_coef`, the posterior probabilities (group,
    component) and `d_structural`. Only the first output is differentiable. The kernel runs on
    `thread_count` threads.
    """

    __props__ = ("thread_count",)

    def __init__(self, thread_count: int = 1) -> None:
        self.thread_count = thread_count

    def make_node(self, *inputs: Tensor) -> Apply:
        parameters = cast_to_float64(inputs[:3])
        coef, log_weight, structural_parameters = parameters
        posterior = pt.tensor(dtype="float64", shape=(None, log_weight.type.shape[1]))
        inputs = (*parameters, *inputs[3:])
        outputs = [pt.dscalar(), coef.type(), posterior, structural_parameters.type()]
        return Apply(self, list(inputs), outputs)

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        loglik, *gradients = run_gradient(inputs, self.thread_count)
        for output, result in zip(outputs, [np.asarray(loglik.sum()), *gradients], strict=True):
            output[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index < 3] * 4 for index in range(len(node.inputs))]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        validate_first_order(cotangents)
        _, d_coef, posterior, d_structural = outputs
        is_log_weight_shared = inputs[1].type.shape[0] == 1
        d_log_weight = posterior.sum(axis=0, keepdims=True) if is_log_weight_shared else posterior
        gradients = [d_coef, d_log_weight, d_structural]
        return [cotangents[0] * gradient for gradient in gradients] + [disconnected_type()]


@register_funcify_default_op_cache_key(LogLikelihoodOp)
def _funcify_log_likelihood(op: LogLikelihoodOp, node: Apply, **_: Any) -> tuple[Any, int]:
    if op.thread_count > 1:  # Python starts the threads, and holds the GIL only while it does
        return make_object_mode_call(op, node), KERNEL_VERSION
    call_gradient = make_gradient_call(get_numba_types(node.inputs))

    @numba_njit
    def run_op(coef: Any, log_weight: Any, structural_parameters: Any, buffer: Any) -> Any:
        loglik, d_coef, posterior, d_structural = call_gradient(
            coef, log_weight, structural_parameters, buffer
        )
        return np.array(loglik.sum()), d_coef, posterior, d_structural

    return run_op, KERNEL_VERSION


class PersonWhiteningOp(Op):
    """The map from standard normal noise to individual-level coefficients, by `transform_noise`.

    The inputs are `mean`, `precision`, `quadratic` and `noise`. The outputs are the coefficients,
    each person's log Jacobian determinant, and the inverse Cholesky factors. No gradient passes
    through `quadratic` or the factors.
    """

    __props__ = ()

    def make_node(self, *inputs: Tensor) -> Apply:
        inputs = cast_to_float64(inputs)
        noise = inputs[3]
        log_det = pt.tensor(dtype="float64", shape=noise.type.shape[:1])
        return Apply(self, list(inputs), [noise.type(), log_det, pt.dtensor5()])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        results = person_whitening.transform_noise(*_to_kernel_arrays(inputs))
        for output, result in zip(outputs, results, strict=True):
            output[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index != 2, index in (0, 1, 3), False] for index in range(4)]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        output_gradients = [
            pt.zeros_like(output) if isinstance(cotangent.type, DisconnectedType) else cotangent
            for output, cotangent in zip(outputs[:2], cotangents[:2], strict=True)
        ]
        d_mean, d_precision, d_noise = _PersonWhiteningGradientOp()(
            *inputs, outputs[2], *output_gradients
        )
        return [d_mean, d_precision, disconnected_type(), d_noise]


class _PersonWhiteningGradientOp(Op):
    """The gradient of `PersonWhiteningOp`, with the signature of `backpropagate_whitening`."""

    __props__ = ()

    def make_node(self, *inputs: Tensor) -> Apply:
        inputs = cast_to_float64(inputs)
        return Apply(self, list(inputs), [inputs[index].type() for index in (0, 1, 3)])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        results = person_whitening.backpropagate_whitening(*_to_kernel_arrays(inputs))
        for output, result in zip(outputs, results, strict=True):
            output[0] = result


@register_funcify_default_op_cache_key(PersonWhiteningOp)
def _funcify_whitening(op: PersonWhiteningOp, node: Apply, **_: Any) -> tuple[Any, int]:
    call_kernel = make_indirect_call(
        person_whitening.transform_noise, *get_numba_types(node.inputs)
    )

    @numba_njit
    def run_op(mean: Any, precision: Any, quadratic: Any, noise: Any) -> Any:
        arguments = (
            np.ascontiguousarray(mean),
            np.ascontiguousarray(precision),
            np.ascontiguousarray(quadratic),
            np.ascontiguousarray(noise),
        )
        return call_kernel(arguments)

    return run_op, KERNEL_VERSION


@register_funcify_default_op_cache_key(_PersonWhiteningGradientOp)
def _funcify_whitening_gradient(
    op: _PersonWhiteningGradientOp, node: Apply, **_: Any
) -> tuple[Any, int]:
    call_kernel = make_indirect_call(
        person_whitening.backpropagate_whitening, *get_numba_types(node.inputs)
    )

    @numba_njit
    def run_op(
        mean: Any,
        precision: Any,
        quadratic: Any,
        noise: Any,
        inverse_factors: Any,
        d_coef: Any,
        d_log_det: Any,
    ) -> Any:
        arguments = (
            np.ascontiguousarray(mean),
            np.ascontiguousarray(precision),
            np.ascontiguousarray(quadratic),
            np.ascontiguousarray(noise),
            np.ascontiguousarray(inverse_factors),
            np.ascontiguousarray(d_coef),
            np.ascontiguousarray(d_log_det),
        )
        return call_kernel(arguments)

    return run_op, KERNEL_VERSION
