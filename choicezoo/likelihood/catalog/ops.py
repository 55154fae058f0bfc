"""The PyTensor Op that wraps `FactoredLikelihood.compute_gradient`."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from choicezoo.likelihood.catalog.factored import (
    FactoredLikelihood,
    FactoredParameters,
    backpropagate_expansion,
    expand_coefficients,
)
from choicezoo.likelihood.catalog.kernel import compute_catalog_gradient
from choicezoo.likelihood.numba.buffer import serialize_packed_design
from choicezoo.likelihood.numba.jit import make_indirect_call
from choicezoo.likelihood.numba.ops import (
    KERNEL_VERSION,
    Tensor,
    cast_to_float64,
    get_numba_types,
    make_gradient_call,
    run_gradient,
    validate_first_order,
)

_PARAMETER_COUNT = len(FactoredParameters._fields)
_VERSION = KERNEL_VERSION + int(sha256(Path(__file__).read_bytes()).hexdigest()[:12], 16)


def make_data_inputs(factored: FactoredLikelihood) -> list[Tensor]:
    """Return the inputs of `FactoredLogLikelihoodOp` that follow the parameters."""
    packed = factored.likelihood.packed
    arrays = (
        packed.subset_pairs,
        *factored.catalog,
        factored.is_intercept,
        serialize_packed_design(packed),
    )
    return [pytensor.shared(np.ascontiguousarray(array), borrow=True) for array in arrays]


class FactoredLogLikelihoodOp(Op):
    """The total log-likelihood and its gradient, from `FactoredParameters` and the data inputs.

    The outputs are the fields of `FactoredGradient`, with the log-likelihood summed. Only that one
    is differentiable.
    """

    __props__ = ()

    def make_node(self, *inputs: Tensor) -> Apply:
        parameters = FactoredParameters(*cast_to_float64(inputs[:_PARAMETER_COUNT]))
        posterior = pt.tensor(dtype="float64", shape=(None, parameters.log_weight.type.shape[1]))
        gradients = [parameter.type() for parameter in parameters._replace(log_weight=posterior)]
        return Apply(self, [*parameters, *inputs[_PARAMETER_COUNT:]], [pt.dscalar(), *gradients])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        # The function from `_make_kernel_call` can be called only from compiled code.
        *arrays, is_intercept, buffer = (np.require(x, requirements=["C", "W"]) for x in inputs)
        loglik, *gradients = compute_catalog_gradient(*arrays)
        if not len(loglik):
            taste_coef, person_coef, person_intercept, *others = arrays[:_PARAMETER_COUNT]
            coef = expand_coefficients(taste_coef, person_coef, person_intercept, is_intercept)
            loglik, d_coef, *gradients = run_gradient([coef, *others, buffer], 1)
            gradients = [*backpropagate_expansion(d_coef, is_intercept), *gradients]
        for output, result in zip(outputs, [np.array(loglik.sum()), *gradients], strict=True):
            output[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index < _PARAMETER_COUNT] * len(node.outputs) for index in range(len(node.inputs))]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        validate_first_order(cotangents)
        gradients = FactoredParameters(*outputs[1:])
        if FactoredParameters(*inputs[:_PARAMETER_COUNT]).log_weight.type.shape[0] == 1:
            d_log_weight = gradients.log_weight.sum(axis=0, keepdims=True)
            gradients = gradients._replace(log_weight=d_log_weight)
        disconnected = [disconnected_type() for _ in inputs[_PARAMETER_COUNT:]]
        return [cotangents[0] * gradient for gradient in gradients] + disconnected


_kernel_calls: list[Any] = []  # the inputs have the same types in every node


def _make_kernel_call(node: Apply) -> Any:
    """Return a jitted function from the inputs of `node` to its outputs."""
    if _kernel_calls:
        return _kernel_calls[0]

    *catalog_types, vector_type, buffer_type = get_numba_types(node.inputs)
    coef_type = vector_type.copy(ndim=3)
    call_catalog_kernel = make_indirect_call(compute_catalog_gradient, *catalog_types)
    call_expansion = make_indirect_call(expand_coefficients, *catalog_types[:3], vector_type)
    call_backpropagation = make_indirect_call(backpropagate_expansion, coef_type, vector_type)
    call_general_kernel = make_gradient_call([coef_type, *catalog_types[3:5], buffer_type])

    @numba_njit
    def run_op(
        taste_coef: Any,
        person_coef: Any,
        person_intercept: Any,
        log_weight: Any,
        structural_parameters: Any,
        subset_pairs: Any,
        responses: Any,
        entry_offsets: Any,
        columns: Any,
        values: Any,
        is_intercept: Any,
        buffer: Any,
    ) -> Any:
        parts = (
            np.ascontiguousarray(taste_coef),
            np.ascontiguousarray(person_coef),
            np.ascontiguousarray(person_intercept),
        )
        others = (
            np.ascontiguousarray(log_weight),
            np.ascontiguousarray(structural_parameters),
            np.ascontiguousarray(subset_pairs),
            np.ascontiguousarray(responses),
            np.ascontiguousarray(entry_offsets),
            np.ascontiguousarray(columns),
            np.ascontiguousarray(values),
        )
        results = call_catalog_kernel(parts + others)
        if len(results[0]):
            return np.array(results[0].sum()), *results[1:]

        indicator = np.ascontiguousarray(is_intercept)
        coef = call_expansion((*parts, indicator))
        loglik, d_coef, posterior, d_structural = call_general_kernel(
            coef, log_weight, structural_parameters, buffer
        )
        d_parts = call_backpropagation((d_coef, indicator))
        return np.array(loglik.sum()), *d_parts, posterior, d_structural

    _kernel_calls.append(run_op)
    return run_op


@register_funcify_default_op_cache_key(FactoredLogLikelihoodOp)
def _funcify_log_likelihood(op: FactoredLogLikelihoodOp, node: Apply, **_: Any) -> tuple[Any, int]:
    return _make_kernel_call(node), _VERSION
