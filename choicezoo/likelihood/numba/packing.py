"""Conversion of a design matrix to the SIMD layout that the kernels read.

A *group* is a person, or an arbitrary chunk of tasks if the model has no person-level parameters. A
group's tasks are stored in *packs* of SIMD_WIDTH tasks, one task per *lane*. A pack has one *cell*
for each alternative of its largest task, so a row of the design is addressed by (cell, lane) and a
task by (pack, lane).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from choicezoo.data.validation import validate_table_size
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.nesting import Nesting
from choicezoo.likelihood.numba.simd import SIMD_WIDTH, allocate_aligned
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import FloatArray, IntArray

# The rows of `PackedDesign.task_table`.
TASK_SIZE = 0
TASK_CHOSEN = 1
TASK_WEIGHT = 2

# The rows of `PackedDesign.stage_table`.
STAGE_SIGN = 0
STAGE_FIRST_INDEX = 1

# The columns of `PackedDesign.pack_table`.
FIRST_CELL = 0
IS_WEIGHTED = 1

# The dense kernels process this many cells at a time, so they may read past the end of a group.
CELL_BLOCK_SIZE = 4

_MAX_SPARSE_DENSITY = 0.2  # the fraction of nonzero elements below which CSR is faster
_MAX_DENSE_ELEMENTS = 2**25  # above this, a shared catalog is not copied for each person
_ROWS_PER_CHUNK = 16384  # rows that are copied at a time
_TASKS_PER_POOLED_GROUP = 128  # few enough to stay in cache between forward and backward passes


class PackedDesign(NamedTuple):
    """A design matrix and its responses, in the layout that the kernels read.

    An array that a model does not use has a first axis of length 0. The kernels test for that.

    Attributes
    ----------
    dense_terms
        Shape (cell, term, lane): the design matrix. It has no cells in the sparse layout.
    sparse_ranges
        Shape (cell, lane, 2): in the sparse layout, the start and end of each row's entries.
    sparse_columns, sparse_values
        Shape (entry,): the CSR column indices and values of the design matrix, or of the lookups.
    task_table
        Shape (pack, 3, lane): each task's number of alternatives, the index of the chosen one (-1
        for the outside option), and its weight.
    route_table
        Shape (2 * route, cell, lane): each route's innermost nest, then its allocation index. It is
        empty without nests.
    stage_table
        Shape (pack, 2, lane): the sign of each stage's utilities, and the index of its response's
        first stage. It is empty if responses have a single stage.
    utility_offset
        Shape (cell, lane): a constant that is added to each utility. It may be empty.
    lookup_table
        Shape (cell, lane, 3): each row's item, and the start and end of its entries. It may be
        empty.
    effect_indices, effect_values
        Shape (slot, cell, lane): the index of each of a row's group effects, counted back from the
        end of `structural_parameters`, and its multiplier. They may be empty.
    pack_table
        Shape (pack + 1, 2): each pack's first cell, and whether any of its weights differs from 1.
    group_offsets
        Shape (group + 1,): each group's first pack.
    subset_pairs
        Shape (subset, 2): for each subset of two or more tastes, its prefix and its last taste.
    nest_table
        Shape (nest, 4): `Nesting.tree`, and whether the nest has an inclusive value.
    has_outside_option
        Whether each task has an additional alternative of utility 0, which has no cell.
    """

    dense_terms: FloatArray
    sparse_ranges: IntArray
    sparse_columns: IntArray
    sparse_values: FloatArray
    task_table: FloatArray
    route_table: FloatArray
    stage_table: FloatArray
    utility_offset: FloatArray
    lookup_table: IntArray
    effect_indices: IntArray
    effect_values: FloatArray
    pack_table: IntArray
    group_offsets: IntArray
    subset_pairs: IntArray
    nest_table: IntArray
    has_outside_option: bool


@dataclass(frozen=True)
class PackedIndex:
    """The position of each task and row of a design in its `PackedDesign`.

    A group's identical binary choices are packed once, so they share an index.

    Attributes
    ----------
    task
        Shape (task,): flat indices into (pack, lane).
    row
        Shape (row,): flat indices into (cell, lane), or -1 for a row that is the outside option.
    """

    task: IntArray
    row: IntArray


def pack_design(
    design: DesignMatrix,
    *,
    is_panel: bool,
    nesting: Nesting | None,
    subset_pairs: IntArray,
    keeps_utility_levels: bool = False,
) -> tuple[PackedDesign, PackedIndex]:
    """Pack `design`, and return the result with the index of its tasks and rows.

    With `is_panel`, each group is one person. Unless `keeps_utility_levels`, the packed utilities
    may be differences from the utility of each task's first row.
    """
    # Each stage of a response becomes a task. The first stages come first, in their original order.
    response_count = len(design.person)
    original_row_count = len(design.unique_row_index)
    design, response_index = design.expand_stages()

    # If utilities are linear, subtracting a task's first row changes no probability. Without nests,
    # a first row of utility 0 can then serve as the outside option, which saves a cell.
    is_linear = design.offset is None and design.lookups is None
    subtracts_first_row = is_linear and not (
        design.has_zero_utility_option
        or len(subset_pairs)
        or keeps_utility_levels
        or design.group_effects
    )
    dropped_rows_per_task = int(
        is_linear and (subtracts_first_row or design.has_outside_option) and nesting is None
    )
    has_outside_option = design.is_binary or bool(dropped_rows_per_task)

    # Merge duplicate tasks, and sum their weights.
    person = design.person if is_panel else np.zeros_like(design.person)
    unique_tasks, unique_task_index = design.find_distinct_tasks(person)
    weight = np.bincount(unique_task_index, design.weight)
    packed_size = np.diff(design.task_offsets)[unique_tasks] - dropped_rows_per_task

    # Sorting by the number of nonzeros makes the branches in the sparse loops predictable.
    sparse_rows = _select_sparse_rows(design, len(unique_tasks))
    loop_length = packed_size
    if sparse_rows is not None and design.is_binary:
        loop_length = np.diff(sparse_rows.indptr)[design.unique_row_index[unique_tasks]]
    if sparse_rows is not None and subtracts_first_row:
        first_sources = design.unique_row_index[design.task_offsets[:-1]][
            offsets_to_group_indices(design.task_offsets)
        ]
        sparse_rows = sparse_rows[design.unique_row_index] - sparse_rows[first_sources]

    # Assign each task to a group, pack and lane. The stages of a response must share a group.
    has_fixed_groups = is_panel or len(response_index) > response_count
    if is_panel or not has_fixed_groups:
        group_key = person[unique_tasks]
    else:
        group_key = (response_index // _TASKS_PER_POOLED_GROUP)[unique_tasks]
    order = np.lexsort((loop_length, weight != 1, packed_size, group_key))
    if has_fixed_groups:
        group = group_key[order]
    else:
        group = np.arange(len(unique_tasks)) // _TASKS_PER_POOLED_GROUP
    group_sizes = np.bincount(group)
    group_offsets = sizes_to_offsets(-(-group_sizes // SIMD_WIDTH))
    task_index = np.empty_like(order)
    task_index[order] = (
        group_offsets[group] * SIMD_WIDTH
        + np.arange(len(order))
        - sizes_to_offsets(group_sizes)[group]
    )
    task_pack, task_lane = np.divmod(task_index, SIMD_WIDTH)

    # A padding lane holds a task with a single option, whose probability is 1.
    task_table = allocate_aligned((group_offsets[-1], 3))
    task_table[:, TASK_SIZE] = 0 if has_outside_option else 1
    task_table[:, TASK_CHOSEN] = -1 if has_outside_option else 0
    task_table[task_pack, TASK_SIZE, task_lane] = packed_size
    task_table[task_pack, TASK_WEIGHT, task_lane] = weight
    if design.chosen is not None:
        task_table[task_pack, TASK_CHOSEN, task_lane] = (
            design.chosen[unique_tasks] - dropped_rows_per_task
        )

    pack_table = np.zeros((group_offsets[-1] + 1, 2), np.int64)
    pack_table[:, FIRST_CELL] = sizes_to_offsets(
        np.maximum(task_table[:, TASK_SIZE].max(axis=1), 1).astype(np.int64)
    )
    pack_table[task_pack[weight != 1], IS_WEIGHTED] = 1

    # The rows of a task are in consecutive cells of one lane.
    first_row_index = (pack_table[task_pack, FIRST_CELL] * SIMD_WIDTH + task_lane)[
        unique_task_index
    ]
    task_sizes = np.diff(design.task_offsets)
    row_index = np.repeat(
        first_row_index - (design.task_offsets[:-1] + dropped_rows_per_task) * SIMD_WIDTH,
        task_sizes,
    )
    row_index += np.arange(0, SIMD_WIDTH * len(row_index), SIMD_WIDTH)
    if dropped_rows_per_task:
        row_index[design.task_offsets[:-1]] = -1

    cell_count = pack_table[-1, FIRST_CELL] + CELL_BLOCK_SIZE
    dense_terms = allocate_aligned((cell_count if sparse_rows is None else 0, len(design.terms)))
    sparse_ranges = np.zeros((cell_count - len(dense_terms), SIMD_WIDTH, 2), np.uint32)
    utility_offset = np.zeros((0 if design.offset is None else cell_count, SIMD_WIDTH))
    lookup_table = np.zeros((0 if design.lookups is None else cell_count, SIMD_WIDTH, 3), np.uint32)
    entries = csr_array((1, 1)) if sparse_rows is None else sparse_rows

    # Copy the rows in chunks, which bounds the size of the temporary arrays.
    tasks_per_chunk = max(_ROWS_PER_CHUNK * len(unique_tasks) // len(row_index), 1)
    for chunk_start in range(0, len(unique_tasks), tasks_per_chunk):
        chunk_tasks = unique_tasks[chunk_start : chunk_start + tasks_per_chunk]
        rows = concatenate_ranges(design.task_offsets, chunk_tasks)[1]
        has_cell = row_index[rows] >= 0
        first_rows = np.repeat(design.task_offsets[chunk_tasks], task_sizes[chunk_tasks])[has_cell]
        rows = rows[has_cell]
        cell, lane = np.divmod(row_index[rows], SIMD_WIDTH)
        source_rows = design.unique_row_index[rows]

        if sparse_rows is None:
            dense_terms[cell, :, lane] = (
                design.get_rows(rows) - design.get_rows(first_rows)
                if subtracts_first_row
                else design.get_rows(rows)
            )
        else:
            csr_rows = rows if subtracts_first_row else source_rows
            sparse_ranges[cell, lane] = sparse_rows.indptr[csr_rows[:, None] + np.arange(2)]
        if design.offset is not None:
            utility_offset[cell, lane] = design.offset[source_rows]
        if design.lookups is not None:
            item, entries, _ = design.lookups
            lookup_table[cell, lane] = np.transpose(
                [item[source_rows], *entries.indptr[[source_rows, source_rows + 1]]]
            )
    sparse_columns = entries.indices.astype(np.int32, copy=False).view(np.uint32)

    route_table = np.zeros((0, cell_count, SIMD_WIDTH))
    nest_table = np.zeros((0, 4), np.int64)
    if nesting is not None:
        nest_table = np.pad(
            nesting.tree, [(0, 0), (0, 1)], constant_values=nesting.has_inclusive_value
        )
        routes_by_alt = nesting.build_route_table(design.alts)
        route_table = np.full((len(routes_by_alt), cell_count, SIMD_WIDTH), -1.0)
        route_table.reshape(len(routes_by_alt), -1)[:, row_index] = routes_by_alt[:, design.alt]

    stage_table = np.zeros((0, 2, SIMD_WIDTH))
    if design.is_worst_stage is not None:
        stage_table = np.tile([[1.0], [-1.0]], (len(task_table), 1, SIMD_WIDTH))
        stage_table[task_pack, STAGE_SIGN, task_lane] = np.where(design.is_worst_stage, -1, 1)
        stage_table[task_pack[response_count:], STAGE_FIRST_INDEX, task_lane[response_count:]] = (
            task_index[response_index[response_count:]]
        )

    packed = PackedDesign(
        dense_terms,
        sparse_ranges,
        sparse_columns,
        entries.data,
        task_table,
        route_table,
        stage_table,
        utility_offset,
        lookup_table,
        *_pack_group_effects(design, row_index, cell_count),
        pack_table,
        group_offsets,
        subset_pairs,
        nest_table,
        has_outside_option,
    )
    packed_index = PackedIndex(
        task_index[unique_task_index[:response_count]], row_index[:original_row_count]
    )
    return packed, packed_index


def _pack_group_effects(
    design: DesignMatrix, row_index: IntArray, cell_count: int
) -> tuple[IntArray, FloatArray]:
    """Return `effect_indices` and `effect_values`, given each row's index into (cell, lane)."""
    if design.group_effects is None:
        shape = (0, cell_count, SIMD_WIDTH)
        return np.ones(shape, np.uint32), np.zeros(shape)

    has_cell = row_index >= 0
    matrix = design.group_effects.matrix[design.unique_row_index[has_cell]]
    entry_rows = offsets_to_group_indices(matrix.indptr)
    slot = np.arange(matrix.nnz) - matrix.indptr[entry_rows]
    cell, lane = np.divmod(row_index[has_cell][entry_rows], SIMD_WIDTH)

    shape = (slot.max(initial=-1) + 1, cell_count, SIMD_WIDTH)
    indices = np.ones(shape, np.uint32)
    values = np.zeros(shape)
    indices[slot, cell, lane] = matrix.shape[1] - matrix.indices
    values[slot, cell, lane] = matrix.data
    return indices, values


def _select_sparse_rows(design: DesignMatrix, task_count: int) -> csr_array | None:
    """Return the design's matrix in CSR form with sorted indices, if that layout is better."""
    if isinstance(design.matrix, csr_array):
        # Lookups need `sparse_columns` and `sparse_values`, so they force the dense layout.
        if design.lookups is None:
            return design.matrix.sorted_indices()
        validate_table_size(len(design.unique_row_index), len(design.terms), "The utility")
    if not design.is_binary:
        return None

    is_large = task_count * len(design.terms) > max(
        _MAX_DENSE_ELEMENTS, 4 * design.dense_matrix.size
    )
    is_sparse = (
        np.count_nonzero(design.dense_matrix) < _MAX_SPARSE_DENSITY * design.dense_matrix.size
    )
    return csr_array(design.dense_matrix) if is_large or is_sparse else None
