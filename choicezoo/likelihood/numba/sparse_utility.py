"""Linear utilities from a CSR design matrix, with their gradient and outer products.

This layout is used when most terms are 0, and for binary choices on a large shared catalog. The row
in a given (cell, lane) has the entries in the range `PackedDesign.sparse_ranges[cell, lane]` of
`sparse_columns` and `sparse_values`.

Rows differ in their nonzero columns, so the inner loops cannot vectorize over tasks. Their lanes
are instead SIMD_WIDTH coefficient vectors k for a single row. Transposing a (SIMD_WIDTH,
SIMD_WIDTH) `tile` converts to and from the usual layout (k, cell, lane), whose lanes are tasks.
"""

from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.packing import FIRST_CELL, TASK_WEIGHT, PackedDesign
from choicezoo.likelihood.numba.simd import (
    SIMD_WIDTH,
    load_lanes,
    simd_splat,
    store_lanes,
    transpose_tile,
)
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray


@jit_inline
def compute_utilities(
    packed: PackedDesign,
    first_cell: int,
    cell_count: int,
    coef: FloatArray,
    utility: FloatArray,
    term_buffer: FloatArray,
    tile: FloatArray,
) -> None:
    """Set utility[k, cell, lane] to the dot product of coef[k] with that row.

    `term_buffer` (term, SIMD_WIDTH) and `tile` are scratch space.
    """
    ranges = packed.sparse_ranges
    columns = packed.sparse_columns
    values = packed.sparse_values
    stride = utility.shape[1]
    for block_start in range(0, len(coef), SIMD_WIDTH):
        block_size = min(SIMD_WIDTH, len(coef) - block_start)
        for k in range(block_size):
            for term in range(len(term_buffer)):
                term_buffer[term, k] = coef[block_start + k, term]

        for cell in range(cell_count):
            for lane in range(SIMD_WIDTH):
                row_utility = simd_splat(0.0)
                entry_start = ranges[first_cell + cell, lane, 0]
                entry_end = ranges[first_cell + cell, lane, 1]
                for entry in range(entry_start, entry_end):
                    row_utility += values[entry] * load_lanes(term_buffer, columns[entry])
                store_lanes(tile, lane, row_utility)
            transpose_tile(tile)
            for k in range(block_size):
                store_lanes(utility, (block_start + k) * stride + cell, load_lanes(tile, k))


@jit_inline
def add_gradient(
    packed: PackedDesign,
    first_cell: int,
    cell_count: int,
    d_utility: FloatArray,
    is_active: BoolArray,
    d_coef: FloatArray,
    term_buffer: FloatArray,
    tile: FloatArray,
) -> None:
    """Add the sum over rows of d_utility[k, row] * x[row, term] to d_coef[k, term, 0].

    `d_utility` counts as 0 for each k that is not active. `term_buffer` (term, SIMD_WIDTH) and
    `tile` are scratch space.
    """
    ranges = packed.sparse_ranges
    columns = packed.sparse_columns
    values = packed.sparse_values
    stride = d_utility.shape[1]
    for block_start in range(0, len(d_coef), SIMD_WIDTH):
        block_size = min(SIMD_WIDTH, len(d_coef) - block_start)
        for term in range(len(term_buffer)):
            store_lanes(term_buffer, term, simd_splat(0.0))

        for cell in range(cell_count):
            for k in range(SIMD_WIDTH):
                if k < block_size and is_active[block_start + k]:
                    store_lanes(tile, k, load_lanes(d_utility, (block_start + k) * stride + cell))
                else:
                    store_lanes(tile, k, simd_splat(0.0))
            transpose_tile(tile)
            for lane in range(SIMD_WIDTH):
                d_row_utility = load_lanes(tile, lane)
                entry_start = ranges[first_cell + cell, lane, 0]
                entry_end = ranges[first_cell + cell, lane, 1]
                for entry in range(entry_start, entry_end):
                    column = columns[entry]
                    accumulator = load_lanes(term_buffer, column) + values[entry] * d_row_utility
                    store_lanes(term_buffer, column, accumulator)

        for k in range(block_size):
            for term in range(len(term_buffer)):
                d_coef[block_start + k, term, 0] += term_buffer[term, k]


@jit_inline
def add_outer_products(
    packed: PackedDesign,
    first_cell: int,
    cell_count: int,
    row_weight: FloatArray,
    matrix: FloatArray,
) -> None:
    """Add row_weight[cell, lane] * x x', for each row x, to the lower triangle of `matrix`.

    `matrix` has the shape (term, term). The column indices within each row must be sorted.
    """
    ranges = packed.sparse_ranges
    columns = packed.sparse_columns
    values = packed.sparse_values
    for cell in range(cell_count):
        for lane in range(SIMD_WIDTH):
            entry_start = ranges[first_cell + cell, lane, 0]
            entry_end = ranges[first_cell + cell, lane, 1]
            for i in range(entry_start, entry_end):
                scaled = row_weight[cell, lane] * values[i]
                for j in range(entry_start, i + 1):
                    matrix[columns[i], columns[j]] += scaled * values[j]


@jit_inline
def subtract_mean_outer_products(
    packed: PackedDesign,
    pack: int,
    posterior: float,
    row_weight: FloatArray,
    buffers: tuple[FloatArray, BoolArray, IntArray],
    matrix: FloatArray,
) -> None:
    """Subtract posterior * task weight * m m', for each task in `pack`, from a lower triangle.

    m is the sum of the task's rows weighted by `row_weight`, which has the shape (cell of `pack`,
    lane). `matrix` has the shape (term, term). The `buffers` have one element per term, and the
    first two are 0 on entry and on exit.
    """
    ranges = packed.sparse_ranges
    columns = packed.sparse_columns
    values = packed.sparse_values
    first_cell = packed.pack_table[pack, FIRST_CELL]
    mean, is_listed, nonzero_terms = buffers
    for lane in range(SIMD_WIDTH):
        nonzero_count = 0
        for cell in range(packed.pack_table[pack + 1, FIRST_CELL] - first_cell):
            entry_start = ranges[first_cell + cell, lane, 0]
            entry_end = ranges[first_cell + cell, lane, 1]
            for entry in range(entry_start, entry_end):
                term = columns[entry]
                mean[term] += row_weight[cell, lane] * values[entry]
                if not is_listed[term]:
                    is_listed[term] = True
                    nonzero_terms[nonzero_count] = term
                    nonzero_count += 1

        for row in nonzero_terms[:nonzero_count]:
            scaled = posterior * packed.task_table[pack, TASK_WEIGHT, lane] * mean[row]
            if 4 * nonzero_count > len(mean):  # a contiguous loop vectorizes
                for column in range(row + 1):
                    matrix[row, column] -= scaled * mean[column]
            else:
                for column in nonzero_terms[:nonzero_count]:
                    if column <= row:
                        matrix[row, column] -= scaled * mean[column]

        for row in nonzero_terms[:nonzero_count]:
            mean[row] = 0.0
            is_listed[row] = False
