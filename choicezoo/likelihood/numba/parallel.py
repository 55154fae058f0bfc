"""Multithreaded calls of the likelihood kernels, for data large enough to repay the overhead.

The groups are split into chunks that depend only on the data, so results do not depend on the
number of threads. Each function takes the `KernelArguments` of the kernel with the same name.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from choicezoo.likelihood.numba import entry_points
from choicezoo.likelihood.numba.packing import FIRST_CELL, PackedDesign
from choicezoo.likelihood.numba.simd import SIMD_WIDTH
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray

_MULTIPLICATIONS_PER_CHUNK = 8_000_000  # about 2 ms
_MAX_CHUNK_COUNT = 32
_SOFTMAX_MULTIPLICATIONS_PER_ROW = 20

# packed, coef, log_weight, structural_parameters
type KernelArguments = tuple[PackedDesign, FloatArray, FloatArray, FloatArray]


def count_chunks(packed: PackedDesign, component_count: int = 1) -> int:
    """Return the number of chunks for one kernel call, from an estimate of its cost."""
    end_cell = packed.pack_table[packed.group_offsets[-1], FIRST_CELL]
    first_cell = packed.pack_table[packed.group_offsets[0], FIRST_CELL]
    dense_term_count = packed.dense_terms.shape[1] if len(packed.dense_terms) else 0
    cost_per_row = _SOFTMAX_MULTIPLICATIONS_PER_ROW + dense_term_count
    cost = (end_cell - first_cell) * SIMD_WIDTH * component_count * cost_per_row
    return int(np.clip(cost // _MULTIPLICATIONS_PER_CHUNK, 1, _MAX_CHUNK_COUNT))


def _map_chunks(
    kernel: Callable[..., Any], arguments: KernelArguments, thread_count: int | None
) -> list[Any]:
    """Call `kernel` on chunks of groups with about equal cell counts, and list the results."""
    packed, coef, log_weight, structural_parameters = arguments
    chunk_count = count_chunks(packed, log_weight.shape[1])
    if chunk_count == 1:
        return [kernel(*arguments)]

    cell_offsets = packed.pack_table[packed.group_offsets, FIRST_CELL]
    target_offsets = np.linspace(cell_offsets[0], cell_offsets[-1], chunk_count + 1)
    chunk_edges = np.unique(np.searchsorted(cell_offsets, target_offsets))

    def run_chunk(group_range: tuple[int, int]) -> Any:
        chunk_parameters = (
            array if len(array) == 1 else array[slice(*group_range)] for array in (coef, log_weight)
        )
        chunk = packed._replace(
            group_offsets=packed.group_offsets[group_range[0] : group_range[1] + 1]
        )
        return kernel(chunk, *chunk_parameters, structural_parameters)

    return map_in_threads(run_chunk, pairwise(chunk_edges), thread_count)


def _combine_chunks(chunk_results: Any, coef: FloatArray) -> FloatArray:
    """Sum the results if all groups share `coef`, and otherwise concatenate them."""
    return np.asarray(
        np.sum(chunk_results, axis=0) if len(coef) == 1 else np.concatenate(chunk_results)
    )


def compute_loglik(*arguments: Any) -> FloatArray:
    """Return the log-likelihood of each group."""
    return np.concatenate(_map_chunks(entry_points.compute_loglik, arguments, None))


def compute_gradient(
    *arguments: Any, thread_count: int | None = None
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the fields of a `LikelihoodGradient`. By default, all cores are used."""
    chunk_results = _map_chunks(entry_points.compute_gradient, arguments, thread_count)
    if len(chunk_results) == 1:
        return chunk_results[0]

    logliks, coef_gradients, posteriors, structural_gradients = zip(*chunk_results, strict=True)
    d_coef = _combine_chunks(coef_gradients, arguments[1])
    return (
        np.concatenate(logliks),
        d_coef,
        np.concatenate(posteriors),
        np.sum(structural_gradients, axis=0),
    )


def compute_information(*arguments: Any) -> FloatArray:
    """Return the expected information, of shape (len(coef), k, term, term)."""
    chunk_results = _map_chunks(entry_points.compute_information, arguments, None)
    if len(chunk_results) == 1:
        return chunk_results[0]
    return _combine_chunks(chunk_results, arguments[1])
