"""The base class of the custom random variables: the choices and the individual-level normals."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.tensor.random.op import RNGConsumerOp

from choicezoo.likelihood.numba.ops import Tensor, make_object_mode_call


class PythonRandomVariable(MeasurableOp, RNGConsumerOp):
    """A random array with a static `shape` and `dtype`, which is sampled in Python.

    The inputs are (rng, *parameters), and the outputs are the next RNG state and the array. `name`
    labels the Op in printed graphs.
    """

    default_output = 1
    name: str
    dtype: str
    shape: tuple[int, ...]

    def draw_value(self, rng: np.random.Generator, *parameters: Any) -> Any:
        """Draw one array, given the numeric values of the parameters."""
        raise NotImplementedError

    def make_variable(self, *parameters: Tensor) -> Tensor:
        """Apply this Op to `parameters` and a new shared RNG."""
        return self(pt.random.shared_rng(seed=None), *parameters)

    def make_node(self, rng: Tensor, *parameters: Tensor) -> Apply:
        outputs = [rng.type(), pt.tensor(dtype=self.dtype, shape=self.shape)]
        return Apply(self, [rng, *map(pt.as_tensor, parameters)], outputs)

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        rng = np.random.Generator(inputs[0].bit_generator.jumped())
        outputs[0][0] = rng
        outputs[1][0] = np.asarray(self.draw_value(rng, *inputs[1:]), self.dtype)

    def update(self, node: Apply) -> dict[Tensor, Tensor]:
        """Return the RNG update that PyMC applies after each call."""
        return {node.inputs[0]: node.outputs[0]}

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def __str__(self) -> str:
        return self.name


@register_funcify_and_cache_key(PythonRandomVariable)
def _compile_random_variable(op: Op, node: Apply, **_: Any) -> tuple[Any, None]:
    return make_object_mode_call(op, node), None
