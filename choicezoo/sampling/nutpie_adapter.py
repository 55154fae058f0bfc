"""Run nutpie's NUTS on a compiled model, and label its draws.

nutpie receives only flat arrays with fixed names. So neither nutpie nor a Zarr directory restricts
the types of the model's labels or the characters in its variable names.
"""

import ctypes
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import prod
from threading import Lock
from typing import Any, Self

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from numpy.typing import NDArray
from nutpie.compiled_pyfunc import from_pyfunc
from pymc.initial_point import make_initial_point_fn

from choicezoo.sampling.compilation import (
    COMPILE_LOCK,
    IDENTITY_PRECONDITIONER,
    GraphFunction,
    Preconditioner,
    VariableShapes,
    compile_log_density,
    compile_outputs,
)
from choicezoo.utils.typing import FloatArray

OUTPUTS_NAME = "outputs"  # in nutpie's trace: the stored variables, flattened and concatenated
POSITION_NAME = "position"  # in nutpie's trace: the sampler's position, if it is stored


@dataclass(frozen=True, eq=False)
class CompiledModel:
    """A PyMC model with the compiled functions that nutpie calls.

    Attributes
    ----------
    model
        The source model, which has the dimensions and coordinates.
    value_shapes
        The shape of each value variable, in the order of the flat position vector.
    output_shapes
        The shape of each variable that `outputs` returns.
    log_density
        The function from a position to the log density and its gradient.
    outputs
        The function from a position to the variables that can be stored.
    draw_initial_position
        The function from a seed to a jittered initial position, before preconditioning.
    """

    model: pm.Model
    value_shapes: VariableShapes
    output_shapes: VariableShapes
    log_density: GraphFunction
    outputs: GraphFunction
    draw_initial_position: Callable[[int], FloatArray]

    @classmethod
    def from_model(
        cls,
        model: pm.Model,
        output_names: Sequence[str],
        jitter_rvs: Collection[Any] | None = None,
        **initial_point_options: Any,
    ) -> Self:
        """Compile the log density of `model`, and the variables named in `output_names`.

        The initial values of `jitter_rvs`, by default all free variables, are jittered by up to 1.
        `initial_point_options` are passed to PyMC's `make_initial_point_fn`.
        """
        with COMPILE_LOCK:
            draw_initial_point = make_initial_point_fn(
                model=model, jitter_rvs=set(), **initial_point_options
            )
            initial_point = draw_initial_point(0)
            value_shapes = {
                variable.name: np.shape(initial_point[variable.name])
                for variable in model.value_vars
            }
            log_density = compile_log_density(model, value_shapes)
            outputs = compile_outputs(model, value_shapes, output_names)

        initial_point_lock = Lock()
        # PyMC's own jitter fails on a float64 variable where PyTensor's floatX is float32.
        is_jittered = np.repeat(
            [jitter_rvs is None or variable in jitter_rvs for variable in model.free_RVs],
            [prod(shape) for shape in value_shapes.values()],
        )

        def draw_initial_position(seed: int) -> FloatArray:
            with initial_point_lock:
                point = draw_initial_point(seed)
            values = [point[name] for name in value_shapes]
            position = np.concatenate(values, axis=None, dtype=float)
            position[is_jittered] += np.random.default_rng(seed).uniform(-1, 1, is_jittered.sum())
            return position

        # The first call of each function loads or compiles it, which must precede the chains.
        position = draw_initial_position(0)
        _bind_log_density(log_density, IDENTITY_PRECONDITIONER)(position)
        values = outputs.bind_arguments(IDENTITY_PRECONDITIONER)(position)
        output_shapes = dict(zip(output_names, map(np.shape, values), strict=True))
        return cls(model, value_shapes, output_shapes, log_density, outputs, draw_initial_position)

    @property
    def coordinate_names(self) -> NDArray[np.str_]:
        """The name of the free variable that each coordinate of the position belongs to."""
        sizes = [prod(shape) for shape in self.value_shapes.values()]
        return np.repeat([variable.name for variable in self.model.free_RVs], sizes)

    def bind_log_density(
        self, preconditioner: Preconditioner
    ) -> Callable[[FloatArray], tuple[float, FloatArray]]:
        """Return a function from a position to the log density and its gradient."""
        return _bind_log_density(self.log_density, preconditioner)

    def bind_outputs(
        self, preconditioner: Preconditioner
    ) -> Callable[[FloatArray], dict[str, FloatArray]]:
        """Return a function from a position to the output variables, by name."""
        function = self.outputs.bind_arguments(preconditioner)
        return lambda position: dict(zip(self.output_shapes, function(position), strict=True))

    def run_chains(
        self,
        preconditioner: Preconditioner,
        stored_names: Sequence[str],
        *,
        store_position: bool,
        **options: Any,
    ) -> xr.DataTree:
        """Call `nutpie.sample` with `options`, and return its trace.

        The trace's variable `OUTPUTS_NAME` holds the variables `stored_names`. If `store_position`,
        its variable `POSITION_NAME` holds the sampler's positions.
        """
        compute_log_density = self.bind_log_density(preconditioner)
        compute_outputs = self.bind_outputs(preconditioner)

        def start_chain() -> Callable[[FloatArray], tuple[float, FloatArray]]:
            _retain_thread_state()
            return compute_log_density

        def expand_position(position: FloatArray) -> dict[str, FloatArray]:
            outputs = compute_outputs(position)
            values = [outputs[name] for name in stored_names]
            arrays = {OUTPUTS_NAME: np.concatenate(values, axis=None, dtype=float)}
            if store_position:
                arrays[POSITION_NAME] = position
            return arrays

        position_size = sum(map(prod, self.value_shapes.values()))
        sizes = {OUTPUTS_NAME: sum(prod(self.output_shapes[name]) for name in stored_names)}
        if store_position:
            sizes[POSITION_NAME] = position_size
        if preconditioner.shear is not None:
            # The position is nearly standard normal, and this integrates that part exactly.
            options = {"exact_normal_trajectory": True} | options
        nutpie_model = from_pyfunc(
            position_size,
            make_logp_fn=start_chain,
            make_expand_fn=lambda *seeds_and_chain: expand_position,
            expanded_dtypes=[np.dtype(float)] * len(sizes),
            expanded_shapes=[(size,) for size in sizes.values()],
            expanded_names=list(sizes),
            make_initial_point_fn=lambda seed: preconditioner.apply_inverse(
                self.draw_initial_position(seed)
            ),
        )
        return nutpie.sample(nutpie_model, **options)

    def split_outputs(
        self, draws: xr.Dataset, stored_names: Sequence[str]
    ) -> dict[str, FloatArray]:
        """Split a group of the trace of `run_chains` into an array (chain, draw, ...) per name."""
        flat_values = draws[OUTPUTS_NAME].to_numpy()
        arrays = {}
        offset = 0
        for name in stored_names:
            shape = self.output_shapes[name]
            values = flat_values[:, :, offset : offset + prod(shape)]
            arrays[name] = np.ascontiguousarray(values).reshape(*values.shape[:2], *shape)
            offset += prod(shape)
        return arrays


def _retain_thread_state() -> None:
    """Keep the calling thread's Python state until the process ends, at a cost of about 30 kB.

    nutpie uses native threads, so each callback would create and destroy that state. That maps and
    unmaps memory under the GIL, which doubles the sampling time of a small model.
    """
    ctypes.pythonapi.PyGILState_Ensure()


def _bind_log_density(
    log_density: GraphFunction, preconditioner: Preconditioner
) -> Callable[[FloatArray], tuple[float, FloatArray]]:
    """Bind `preconditioner`, and make the function return NaN if its evaluation fails."""
    function = log_density.bind_arguments(preconditioner)
    shear = preconditioner.shear

    def compute_log_density(position: FloatArray) -> tuple[float, FloatArray]:
        try:
            value, gradient = function(position)
        except ArithmeticError, AssertionError, ValueError:  # such as a singular matrix
            return np.nan, np.full(len(position), np.nan)  # nutpie records a divergence
        return float(value), gradient if shear is None else shear.backpropagate(gradient)

    return compute_log_density
