"""Compile a PyMC model to the two functions that nutpie calls: the log density and the outputs.

`nutpie.compile_pymc_model` optimizes a copy of the graph for every fit, which takes longer than
sampling most posteriors. These functions are loaded directly from PyTensor's cache. They take the
model's shared variables as arguments, so chains can call them concurrently, and models that differ
only in those variables reuse them.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from threading import Lock
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import Mode, SharedVariable, get_mode
from pytensor.graph import clone_replace, graph_inputs, rewrite_graph
from pytensor.graph.basic import equal_computations

from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.sampling.linker import SamplerLinker
from choicezoo.sampling.person_shear import PersonShear
from choicezoo.utils.typing import FloatArray, IntArray

type VariableShapes = dict[str, tuple[int, ...]]

COMPILE_LOCK = Lock()  # PyTensor's rewriting and linking are not thread-safe


@dataclass(frozen=True)
class Preconditioner:
    """A linear map from the sampler's position to the model's unconstrained position.

    It applies any `shear`, and then multiplies the coordinates at `indices` by the square `matrix`.
    """

    indices: IntArray
    matrix: FloatArray
    shear: PersonShear | None = None

    def apply(self, position: FloatArray) -> FloatArray:
        """Return the model's position for the sampler's `position`."""
        model_position = position.copy() if self.shear is None else self.shear.apply(position)
        model_position[self.indices] = self.matrix @ position[self.indices]
        return model_position

    def apply_inverse(self, model_position: FloatArray) -> FloatArray:
        """Return the sampler's position that maps to `model_position`."""
        position = model_position.copy()
        position[self.indices] = np.linalg.solve(self.matrix, position[self.indices])
        return position if self.shear is None else self.shear.apply_inverse(position)


IDENTITY_PRECONDITIONER = Preconditioner(np.zeros(0, np.int64), np.eye(0))


@dataclass(frozen=True)
class GraphFunction:
    """A compiled function of the sampler's position, which releases the GIL.

    `function` takes the position, a preconditioner's indices and matrix, and then the values of
    `shared_variables`.
    """

    function: Callable[..., tuple[FloatArray, ...]]
    shared_variables: list[Any]

    def bind_arguments(
        self, preconditioner: Preconditioner
    ) -> Callable[[FloatArray], tuple[FloatArray, ...]]:
        """Fix the preconditioner and the current values of the shared variables."""
        function = self.function
        values = [variable.get_value(borrow=True) for variable in self.shared_variables]
        arguments = (preconditioner.indices, preconditioner.matrix, *values)
        shear = preconditioner.shear
        if shear is None:
            return lambda position: function(position, *arguments)
        return lambda position: function(shear.apply(position), *arguments)


@dataclass(frozen=True)
class _CacheEntry:
    """A compiled `function`, and the graph from `inputs` to `outputs` that is its cache key."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    with_gradient: bool
    function: Callable[..., tuple[FloatArray, ...]]

    def matches_graph(
        self, inputs: list[Tensor], outputs: list[Tensor], with_gradient: bool
    ) -> bool:
        return (
            with_gradient == self.with_gradient
            and [variable.type for variable in inputs] == [other.type for other in self.inputs]
            and len(outputs) == len(self.outputs)
            and equal_computations(outputs, self.outputs, inputs, self.inputs)
        )


# The entries do not reference the data of any shared variable.
_recent_functions: deque[_CacheEntry] = deque(maxlen=16)


def compile_log_density(model: pm.Model, shapes: VariableShapes) -> GraphFunction:
    """Compile the log density, up to a constant, and its gradient.

    `shapes` has the shape of each value variable, by name.
    """
    log_density = rewrite_graph(model.logp(), include=["canonicalize", "stabilize"])
    return _compile_graph(model, shapes, [log_density], with_gradient=True)


def compile_outputs(model: pm.Model, shapes: VariableShapes, names: Sequence[str]) -> GraphFunction:
    """Compile a function for the unobserved variables or value variables with these `names`."""
    variables = {variable.name: variable for variable in model.unobserved_value_vars}
    return _compile_graph(model, shapes, [variables[name] for name in names], with_gradient=False)


def _compile_graph(
    model: pm.Model, shapes: VariableShapes, outputs: list[Tensor], *, with_gradient: bool
) -> GraphFunction:
    """Compile `outputs` as a function of the sampler's flat position, or reuse a cached function.

    If `with_gradient`, the function returns the first output and its gradient.
    """
    shared_variables = [
        variable for variable in graph_inputs(outputs) if isinstance(variable, SharedVariable)
    ]
    value_inputs = [variable.type() for variable in model.value_vars]
    shared_inputs = [variable.type() for variable in shared_variables]
    inputs = value_inputs + shared_inputs
    replacements = zip([*model.value_vars, *shared_variables], inputs, strict=True)
    outputs = clone_replace(outputs, dict(replacements))

    # Precondition the position, and split it into the model's value variables.
    position = pt.dvector(shape=(sum(map(prod, shapes.values())),))
    indices = pt.lvector()
    matrix = pt.dmatrix()
    model_position = position[indices].set(matrix @ position[indices])
    values = []
    offset = 0
    for variable in model.value_vars:
        shape = shapes[variable.name]
        value = model_position[offset : offset + prod(shape)].reshape(shape)
        values.append(variable.type.filter_variable(value.astype(variable.dtype)))
        offset += prod(shape)

    # The comparison includes `values`, since they hold the shapes and the order of the variables.
    key_inputs = [position, indices, matrix, *inputs]
    key_outputs = [*outputs, *values]
    for entry in _recent_functions:
        if entry.matches_graph(key_inputs, key_outputs, with_gradient):
            return GraphFunction(entry.function, shared_variables)

    if with_gradient:
        gradient_blocks = [block.ravel() for block in pt.grad(outputs[0], value_inputs)]
        gradient = pt.concatenate(gradient_blocks).astype("float64")
        outputs = [outputs[0], gradient[indices].set(gradient[indices] @ matrix)]
    compiled = pm.compile(
        [position, indices, matrix, *shared_inputs],
        clone_replace(outputs, dict(zip(value_inputs, values, strict=True))),
        mode=Mode(SamplerLinker(), get_mode("NUMBA").provided_optimizer),
        on_unused_input="ignore",
    )
    entry = _CacheEntry(key_inputs, key_outputs, with_gradient, compiled.vm.jit_fn)
    _recent_functions.appendleft(entry)
    return GraphFunction(entry.function, shared_variables)
