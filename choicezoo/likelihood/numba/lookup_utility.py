"""Utility components that are read by index, so that they need no column in the design matrix.

With s for `structural_parameters`, which holds both the item effects and the table entries, the
utility of each row is increased by

    offset + s[item] + log(sum_e sparse_values[e] * s[sparse_columns[e]]).

`PackedDesign.lookup_table` has the shape (cell, lane, 3). It holds each row's item, and the start
and end of its range of entries e. Models with offsets or lookups have a single component.
"""

from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.packing import PackedDesign
from choicezoo.likelihood.numba.simd import SIMD_WIDTH, load_lanes, simd_log, store_lanes
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray


@jit_inline
def add_utilities(
    packed: PackedDesign,
    first_cell: int,
    cell_count: int,
    structural_parameters: FloatArray,
    utility: FloatArray,
    weighted_sums: FloatArray,
) -> None:
    """Add the offsets, item effects and log weighted sums to `utility` (1, cell, lane).

    `weighted_sums` has the same layout, and receives the argument of each log for `add_gradient`.
    """
    lookup_table = packed.lookup_table
    columns = packed.sparse_columns
    values = packed.sparse_values

    for cell in range(cell_count if len(packed.utility_offset) else 0):
        cell_utility = load_lanes(utility, cell)
        cell_utility += load_lanes(packed.utility_offset, first_cell + cell)
        store_lanes(utility, cell, cell_utility)

    for cell in range(cell_count if len(lookup_table) else 0):
        for lane in range(SIMD_WIDTH):
            item = lookup_table[first_cell + cell, lane, 0]
            utility[0, cell, lane] += structural_parameters[item]
            weighted_sum = TINY
            entry_start = lookup_table[first_cell + cell, lane, 1]
            entry_end = lookup_table[first_cell + cell, lane, 2]
            for entry in range(entry_start, entry_end):
                weighted_sum += values[entry] * structural_parameters[columns[entry]]
            weighted_sums[0, cell, lane] = weighted_sum

    for cell in range(cell_count if len(lookup_table) and len(columns) else 0):
        cell_utility = load_lanes(utility, cell)
        cell_utility += simd_log(load_lanes(weighted_sums, cell))
        store_lanes(utility, cell, cell_utility)


@jit_inline
def add_gradient(
    packed: PackedDesign,
    first_cell: int,
    cell_count: int,
    weighted_sums: FloatArray,
    d_utility: FloatArray,
    d_structural: FloatArray,
) -> None:
    """Backpropagate `d_utility` (1, cell, lane) through `add_utilities`, into `d_structural`.

    Each row adds d_utility to its item, and d_utility * value / weighted_sum to each of its
    entries.
    """
    lookup_table = packed.lookup_table
    columns = packed.sparse_columns
    values = packed.sparse_values
    for cell in range(cell_count):
        for lane in range(SIMD_WIDTH):
            item = lookup_table[first_cell + cell, lane, 0]
            d_structural[item] += d_utility[0, cell, lane]
            d_weighted_sum = d_utility[0, cell, lane] / weighted_sums[0, cell, lane]
            entry_start = lookup_table[first_cell + cell, lane, 1]
            entry_end = lookup_table[first_cell + cell, lane, 2]
            for entry in range(entry_start, entry_end):
                d_structural[columns[entry]] += d_weighted_sum * values[entry]
