"""Label a sampler's draws, and keep a large posterior within memory limits.

If the individual-level draws would not fit in memory, nutpie writes its trace to a temporary
directory. Every draw of the population parameters is read back. The individual-level draws are
thinned to evenly spaced ones, and stored in a separate group.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil, prod
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import xarray as xr

from choicezoo.pymc_model.person_coefficients import get_person_variable_name
from choicezoo.utils.typing import FloatArray

THINNED_GROUP_NAME = "posterior_persons"
# A larger trace goes to disk, and its individual-level draws are thinned.
MAX_IN_MEMORY_ELEMENTS = 100_000_000
MAX_POPULATION_ELEMENTS = 100_000_000  # in all draws of the population parameters
MAX_ELEMENTS_PER_DRAW = 2_000_000  # nutpie buffers 100 draws of each running chain
_MIN_THINNED_DRAWS = 100  # over all chains, since LOO needs them
_MIN_PARTIAL_DRAWS = 10  # in each chain of an interrupted fit
_DRAWS_PER_CHUNK = 100  # of nutpie's Zarr store
_BYTES_PER_ELEMENT = 8


def _count_elements(model: pm.Model, name: str) -> int:
    return prod(len(model.coords[dim]) for dim in model.named_vars_to_dims.get(name, ()))


def validate_draw_size(model: pm.Model) -> int:
    """Return the number of elements in one draw, or raise ValueError if it exceeds the limit."""
    elements_per_draw = sum(_count_elements(model, variable.name) for variable in model.free_RVs)
    if elements_per_draw > MAX_ELEMENTS_PER_DRAW:
        raise ValueError(
            f"One draw would hold {elements_per_draw:,} elements, and the limit is "
            f"{MAX_ELEMENTS_PER_DRAW:,}. Fit fewer persons or terms, or use estimate."
        )
    return elements_per_draw


def validate_population_size(element_count: int) -> None:
    """Raise ValueError if the population draws, which are never thinned, exceed the limit."""
    if element_count > MAX_POPULATION_ELEMENTS:
        raise ValueError(
            f"The population's draws would hold {element_count:,} elements, and the limit is "
            f"{MAX_POPULATION_ELEMENTS:,}. Lower draws= or chains=, or fit fewer terms."
        )


@contextmanager
def open_temporary_store(element_count: int) -> Iterator[Any]:
    """Yield a Zarr store for nutpie's trace, if the disk has space for `element_count` doubles."""
    with TemporaryDirectory() as directory:
        required_bytes = _BYTES_PER_ELEMENT * element_count
        free_bytes = shutil.disk_usage(directory).free
        if required_bytes > free_bytes:
            raise ValueError(
                f"The draws need {required_bytes / 1e9:,.1f} GB while sampling, and the limit "
                f"is the {free_bytes / 1e9:,.1f} GB free in {gettempdir()}. Set TMPDIR to a larger "
                "disk, or lower draws=."
            )
        yield nutpie.zarr_store.LocalStore(directory)


def get_completed_draws(trace: xr.DataTree) -> dict[str, Any]:
    """Return `isel` indexers for the largest completed block of chains and draws.

    The result is {} if the whole trace is complete. nutpie catches KeyboardInterrupt and leaves the
    remaining draws blank, so this raises it again if too few draws were completed.
    """
    completed_counts = (trace["sample_stats"]["n_steps"].to_numpy() > 0).sum(axis=1)  # by chain
    draw_count = max(
        completed_counts,
        key=lambda candidate: candidate * (completed_counts >= candidate).sum(),
        default=0,
    )
    if draw_count and (completed_counts == trace["sample_stats"].sizes["draw"]).all():
        return {}
    if draw_count < _MIN_PARTIAL_DRAWS:
        raise KeyboardInterrupt
    return {"chain": np.flatnonzero(completed_counts >= draw_count), "draw": slice(draw_count)}


def renumber_draws(group: xr.Dataset) -> xr.Dataset:
    """Number the chains and draws from 0, regardless of ArviZ's `data.index_origin`."""
    return group.assign_coords({dim: np.arange(group.sizes[dim]) for dim in ("chain", "draw")})


def make_labeled_dataset(model: pm.Model, arrays: dict[str, Any], *sample_dims: str) -> xr.Dataset:
    """Return `arrays` as a dataset whose dimensions are `sample_dims` and then the model's."""

    def get_dims(name: str, array: Any) -> list[Any]:
        model_dims = model.named_vars_to_dims.get(name) or [None] * (array.ndim - len(sample_dims))
        return [*sample_dims, *(dim or f"{name}_dim_{axis}" for axis, dim in enumerate(model_dims))]

    dataset = xr.Dataset({name: (get_dims(name, array), array) for name, array in arrays.items()})
    coords = {
        dim: list(model.coords.get(str(dim)) or range(size)) for dim, size in dataset.sizes.items()
    }
    return dataset.assign_coords(coords)


def read_thinned_persons(
    model: pm.Model,
    positions: xr.DataArray,
    compute_outputs: Callable[[FloatArray], dict[str, FloatArray]],
) -> xr.Dataset:
    """Compute the individual-level variable at evenly spaced draws.

    `positions` (chain, draw, coordinate) has the sampler's positions, and is read from disk one
    chunk at a time.
    """
    name = str(get_person_variable_name(model.named_vars))
    chain_count, draw_count = positions.shape[:2]
    max_thinned_count = max(
        MAX_IN_MEMORY_ELEMENTS // _count_elements(model, name) // chain_count,
        ceil(_MIN_THINNED_DRAWS / chain_count),
    )
    draw_indices = np.linspace(0, draw_count - 1, min(max_thinned_count, draw_count), dtype=int)
    chunk_indices = draw_indices // _DRAWS_PER_CHUNK

    shape = [len(model.coords[dim]) for dim in model.named_vars_to_dims[name]]
    values = np.empty((chain_count, len(draw_indices), *shape))
    for chain in range(chain_count):
        for chunk_index in np.unique(chunk_indices):
            output_indices = np.flatnonzero(chunk_indices == chunk_index)
            chunk_positions = positions[chain, draw_indices[output_indices]].to_numpy()
            for index, position in zip(output_indices, chunk_positions, strict=True):
                values[chain, index] = compute_outputs(position.copy())[name]
    return make_labeled_dataset(model, {name: values}, "chain", "draw").assign_coords(
        draw=draw_indices
    )
