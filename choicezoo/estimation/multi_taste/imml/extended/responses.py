"""Binary responses as dense (person, row) blocks, whose products with the terms run in BLAS.

An *item* is a unique row of the design matrix. If most persons respond to most items, a block's
rows are the whole catalog, with a count of 0 for a missing response. Otherwise they are each
person's own items, padded to a common length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.matrix_operations import has_two_values
from choicezoo.utils.typing import FloatArray, IntArray

_BLOCK_CELL_COUNT = 8192  # persons x rows, so that a block's arrays stay in the CPU cache
_MIN_CATALOG_DENSITY = 0.5


class ResponseBlock(NamedTuple):
    """The responses of a few persons."""

    persons: IntArray  # (person,)
    items: IntArray  # (person, row), or (1, row) if the persons have the same items
    response_count: FloatArray  # (person, row)
    picks: FloatArray  # (person, row): the number of positive responses


class Responses:
    """The responses of a design matrix, by person and item.

    Attributes
    ----------
    count, picks : (person, item), the numbers of responses and of positive responses.
    blocks : the same, in blocks that partition the persons.
    term_scale : (term,), the range of a two-valued term, and otherwise two standard deviations.
    x : (item, term), the terms divided by `term_scale`, in single precision.
    x_mean, x_sd : (term,), its moments with outliers discounted.
    """

    def __init__(self, design: DesignMatrix) -> None:
        assert design.chosen is not None
        self.design = design
        # On this scale a rare attribute has the same prior as a common one (Gelman 2008).
        matrix = design.dense_matrix
        is_two_valued = has_two_values(matrix, np.arange(len(design.terms)))
        scale = np.where(is_two_valued, np.ptp(matrix, axis=0), 2 * design.attribute_moments[1])
        self.term_scale: FloatArray = np.where(scale > 0, scale, design.term_scale)
        self.x_mean, self.x_sd = np.divide(design.attribute_moments, self.term_scale)
        self.x: FloatArray = (matrix / self.term_scale).astype(np.float32)

        # A survey weight multiplies the person's log-likelihood, within which a task counts once.
        weight = 1.0 * (design.weight > 0) if design.has_survey_weights else design.weight
        cells = (design.person, design.unique_row_index)
        shape = (len(design.persons), design.unique_row_count)
        self.count = csr_array((weight, cells), shape)
        self.picks = csr_array((weight * (design.chosen == 0), cells), shape)

        is_catalog = self.count.nnz >= _MIN_CATALOG_DENSITY * shape[0] * shape[1]
        row_counts = np.full(shape[0], shape[1]) if is_catalog else np.diff(self.count.indptr)
        remaining = np.argsort(-row_counts, kind="stable")
        self.blocks = []
        while len(remaining):
            row_count = row_counts[remaining[0]]
            persons, remaining = np.split(remaining, [-(-_BLOCK_CELL_COUNT // row_count)])
            items = np.arange(row_count)[None] if is_catalog else None
            self.blocks.append(self._create_block(persons, items))
        self.picks.eliminate_zeros()
        self._block_items = np.concatenate([block.items.ravel() for block in self.blocks])

    def _create_block(self, persons: IntArray, items: IntArray | None) -> ResponseBlock:
        """Return the responses of `persons` to `items`, or to their own items if that is None."""
        tables = (self.count, self.picks)
        if items is not None:
            count, picks = (table[persons].toarray() for table in tables)
        else:
            first, end = self.count.indptr[persons, None], self.count.indptr[persons + 1, None]
            entries = first + np.arange((end - first).max())
            is_response = entries < end
            entries = np.minimum(entries, end - 1)
            items = self.count.indices[entries]
            count, picks = (table.data[entries] * is_response for table in tables)
        return ResponseBlock(persons, items, count.astype(np.float32), picks.astype(np.float32))

    def sum_by_item(self, block_values: Sequence[FloatArray]) -> FloatArray:
        """Sum values (taste, len(block.items), row) over the blocks, into (taste, item)."""
        values = np.hstack([part.reshape(len(part), -1) for part in block_values])
        return np.array([np.bincount(self._block_items, row, len(self.x)) for row in values])


def multiply_by_person(values: FloatArray, matrices: FloatArray) -> FloatArray:
    """Multiply `values` (person, ..., m) by `matrices` (person or 1, m, n), in few BLAS calls."""
    product = values.reshape(len(matrices), -1, values.shape[-1]) @ matrices
    return product.reshape(*values.shape[:-1], -1)
