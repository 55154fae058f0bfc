"""Group effects, which add to the utilities of every coefficient vector.

With s for `structural_parameters`, which end with the effects, the utility of a row is increased by

    sum over slots of effect_values[slot, row] * s[len(s) - effect_indices[slot, row]].

A *slot* holds one of the row's nonzero multipliers, or a padding of 0.
"""

from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.packing import PackedDesign
from choicezoo.likelihood.numba.simd import SIMD_WIDTH, load_lanes, simd_splat, store_lanes
from choicezoo.utils.typing import BoolArray, FloatArray


@jit_inline
def add_utilities(
    packed: PackedDesign,
    first_cell: int,
    cell_count: int,
    vector_count: int,
    structural_parameters: FloatArray,
    utility: FloatArray,
    buffer: FloatArray,
) -> None:
    """Add the effects to the first `vector_count` planes of `utility` (plane, cell, lane).

    `buffer` has the same layout, and its first plane is scratch space.
    """
    indices = packed.effect_indices
    values = packed.effect_values
    end = len(structural_parameters)
    for cell in range(cell_count):
        store_lanes(buffer, cell, simd_splat(0.0))
    for slot in range(len(indices)):
        for cell in range(cell_count):
            for lane in range(SIMD_WIDTH):
                effect = structural_parameters[end - indices[slot, first_cell + cell, lane]]
                buffer[0, cell, lane] += values[slot, first_cell + cell, lane] * effect

    for k in range(vector_count):
        for cell in range(cell_count):
            index = k * utility.shape[1] + cell
            store_lanes(utility, index, load_lanes(utility, index) + load_lanes(buffer, cell))


@jit_inline
def add_gradient(
    packed: PackedDesign,
    first_cell: int,
    cell_count: int,
    vector_count: int,
    d_utility: FloatArray,
    is_active: BoolArray,
    buffer: FloatArray,
    d_structural: FloatArray,
) -> None:
    """Backpropagate the active planes of `d_utility` through `add_utilities`."""
    for cell in range(cell_count):
        store_lanes(buffer, cell, simd_splat(0.0))
    for k in range(vector_count):
        for cell in range(cell_count if is_active[k] else 0):
            d_vector_utility = load_lanes(d_utility, k * d_utility.shape[1] + cell)
            store_lanes(buffer, cell, load_lanes(buffer, cell) + d_vector_utility)

    indices = packed.effect_indices
    values = packed.effect_values
    end = len(d_structural)
    for slot in range(len(indices)):
        for cell in range(cell_count):
            for lane in range(SIMD_WIDTH):
                increment = values[slot, first_cell + cell, lane] * buffer[0, cell, lane]
                d_structural[end - indices[slot, first_cell + cell, lane]] += increment
