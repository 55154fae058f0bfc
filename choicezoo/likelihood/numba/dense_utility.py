"""Linear utilities from a dense design matrix, with their gradient and outer products.

`x` is `PackedDesign.dense_terms`, of shape (cell, term, lane). Work arrays have the shape
(component, cell, lane), with cells counted from `first_cell`, the first cell of the group.
"""

from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.packing import CELL_BLOCK_SIZE
from choicezoo.likelihood.numba.simd import Lanes, load_lanes, simd_splat, store_lanes
from choicezoo.utils.typing import BoolArray, FloatArray


@jit_inline
def compute_utilities(
    x: FloatArray, first_cell: int, cell_count: int, coef: FloatArray, utility: FloatArray
) -> None:
    """Set utility[k, cell] = sum over terms of coef[k, term] * x[first_cell + cell, term].

    The loop over cells is unrolled by CELL_BLOCK_SIZE, so it may run past `cell_count` into the
    padding of `x` and `utility`.
    """
    term_count = x.shape[1]
    stride = utility.shape[1]
    for cell in range(0, cell_count, CELL_BLOCK_SIZE):
        x_offset = (first_cell + cell) * term_count
        for k in range(len(coef)):
            sum_0 = sum_1 = sum_2 = sum_3 = simd_splat(0.0)
            for term in range(term_count):
                coefficient = simd_splat(coef[k, term])
                sum_0 += coefficient * load_lanes(x, x_offset + term)
                sum_1 += coefficient * load_lanes(x, x_offset + term + term_count)
                sum_2 += coefficient * load_lanes(x, x_offset + term + 2 * term_count)
                sum_3 += coefficient * load_lanes(x, x_offset + term + 3 * term_count)
            index = k * stride + cell
            store_lanes(utility, index, sum_0)
            store_lanes(utility, index + 1, sum_1)
            store_lanes(utility, index + 2, sum_2)
            store_lanes(utility, index + 3, sum_3)


@jit_inline
def add_gradient(
    x: FloatArray,
    first_cell: int,
    cell_count: int,
    d_utility: FloatArray,
    is_active: BoolArray,
    d_coef: FloatArray,
) -> None:
    """Add sum over cells of d_utility[k, cell] * x[first_cell + cell, term] to d_coef[k, term].

    `d_coef` has the shape (k, term, lane), and the caller sums over its lanes. Each k for which
    `is_active` is false is skipped.
    """
    term_count = x.shape[1]
    stride = d_utility.shape[1]

    # The last block may read past the end of the group, so zero the padding.
    for k in range(len(d_coef)):
        for cell in range(cell_count, cell_count + CELL_BLOCK_SIZE - 1):
            store_lanes(d_utility, k * stride + cell, simd_splat(0.0))

    for cell in range(0, cell_count, CELL_BLOCK_SIZE):
        x_offset = (first_cell + cell) * term_count
        for k in range(len(d_coef)):
            if not is_active[k]:
                continue
            index = k * stride + cell
            d_utility_0 = load_lanes(d_utility, index)
            d_utility_1 = load_lanes(d_utility, index + 1)
            d_utility_2 = load_lanes(d_utility, index + 2)
            d_utility_3 = load_lanes(d_utility, index + 3)
            for term in range(term_count):
                accumulator = load_lanes(d_coef, k * term_count + term)
                accumulator += d_utility_0 * load_lanes(x, x_offset + term)
                accumulator += d_utility_1 * load_lanes(x, x_offset + term + term_count)
                accumulator += d_utility_2 * load_lanes(x, x_offset + term + 2 * term_count)
                accumulator += d_utility_3 * load_lanes(x, x_offset + term + 3 * term_count)
                store_lanes(d_coef, k * term_count + term, accumulator)


@jit_inline
def add_outer_product(
    vectors: FloatArray,
    vector_offset: int,
    weight: Lanes,
    term_count: int,
    matrices: FloatArray,
    matrix_offset: int,
) -> None:
    """Add the lower triangle of weight * v v' to a matrix, in each lane.

    v is the (term, lane) block at the flat index `vector_offset` of `vectors`. The matrix is the
    (term, term, lane) block at the flat index `matrix_offset` of `matrices`.
    """
    for i in range(term_count):
        scaled = weight * load_lanes(vectors, vector_offset + i)
        row_offset = matrix_offset + i * term_count
        for j in range(i + 1):
            element = load_lanes(matrices, row_offset + j)
            element += scaled * load_lanes(vectors, vector_offset + j)
            store_lanes(matrices, row_offset + j, element)
