"""The persons x items layout of binary choices that the catalog kernel reads."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.numba.simd import SIMD_WIDTH
from choicezoo.utils.typing import FloatArray, IntArray

# The products with the sparse terms take this many vectors of persons at a time, which amortizes
# the loads of each entry.
VECTORS_PER_BLOCK = 4
PERSONS_PER_BLOCK = VECTORS_PER_BLOCK * SIMD_WIDTH
MISSING_RESPONSE = -1.0

_MIN_OBSERVED_FRACTION = 0.3  # of the persons x items, below which the general kernel is faster


class CatalogDesign(NamedTuple):
    """Binary choices as a matrix of persons by items. An item is a distinct row of the design.

    Attributes
    ----------
    responses
        Shape (vector, item, lane), with one person per lane: 1, 0 or `MISSING_RESPONSE`. It has no
        vectors if the data have no such layout.
    entry_offsets
        Shape (item, 2): where an item's terms start, and where its group effects start. A last row
        has the number of entries.
    columns, values
        Shape (entry,): the index of each entry's term or group effect, and its value. The index of
        an effect is counted back from the end of `structural_parameters`.
    """

    responses: FloatArray
    entry_offsets: IntArray
    columns: IntArray
    values: FloatArray


EMPTY_CATALOG = CatalogDesign(
    np.zeros((0, 0, SIMD_WIDTH)), np.zeros((1, 2), np.uint32), np.zeros(0, np.uint32), np.zeros(0)
)


def _find_distinct_rows(matrices: list[Any], max_count: float) -> tuple[IntArray, IntArray]:
    """Return a representative of each set of rows that are equal in `matrices`, and each row's set.

    If there are more than `max_count` sets, every row is its own.
    """
    rng = np.random.default_rng(0)
    projection = np.zeros(matrices[0].shape[0])
    for matrix in matrices:  # without BLAS, whose rounding can differ between equal rows
        direction = rng.random(matrix.shape[1])
        projection += (
            matrix @ direction if issparse(matrix) else np.einsum("rc,c", matrix, direction)
        )

    _, rows, row_sets = np.unique(projection, return_index=True, return_inverse=True)
    if len(rows) > max_count or any((x[rows[row_sets]] != x).sum() for x in matrices):
        return np.arange(len(projection)), np.arange(len(projection))
    return rows, row_sets


def create_catalog_design(design: DesignMatrix) -> CatalogDesign:
    """Return the layout of `design`, or `EMPTY_CATALOG` if it does not suit the data.

    It suits unweighted binary choices in which most persons respond once to most items.
    """
    is_observed = design.weight > 0
    person_count = len(design.persons)
    group_effects = design.group_effects
    if (
        not design.is_binary
        or design.chosen is None
        or (design.weight[is_observed] != 1).any()
        or (group_effects is not None and len(group_effects.new_level_blocks))
        or (group_effects is not None and group_effects.fixed_parameters is not None)
    ):
        return EMPTY_CATALOG

    item_count = design.unique_row_count
    max_item_count = is_observed.sum() / (_MIN_OBSERVED_FRACTION * person_count)
    effects = csr_array((item_count, 0)) if group_effects is None else group_effects.matrix
    item_rows: IntArray = np.arange(item_count)
    row_items = item_rows
    if item_count > max_item_count:  # a table of responses repeats each item's attributes
        item_rows, row_items = _find_distinct_rows([design.matrix, effects], max_item_count)
        item_count = len(item_rows)
    if item_count > max_item_count:
        return EMPTY_CATALOG

    # Sorting by the number of entries makes the branches in the sparse loops predictable.
    terms = csr_array(design.matrix[item_rows])
    order = np.argsort(np.diff(terms.indptr), kind="stable")
    terms = terms[order]
    effects = effects[item_rows[order]]

    vector_count = -(-person_count // PERSONS_PER_BLOCK) * VECTORS_PER_BLOCK
    responses = np.full((vector_count, item_count, SIMD_WIDTH), MISSING_RESPONSE)
    vector, lane = np.divmod(design.person[is_observed], SIMD_WIDTH)
    item = np.argsort(order)[row_items[design.unique_row_index[is_observed]]]
    responses[vector, item, lane] = design.chosen[is_observed] + 1
    if np.count_nonzero(responses != MISSING_RESPONSE) < len(item):  # a pair is repeated
        return EMPTY_CATALOG

    entry_offsets = np.column_stack([terms.indptr, terms.nnz + effects.indptr])
    columns = np.concatenate([terms.indices, effects.shape[1] - effects.indices])
    values = np.concatenate([terms.data, effects.data], dtype=float)
    return CatalogDesign(
        responses, entry_offsets.astype(np.uint32), columns.astype(np.uint32), values
    )
