"""Choice counts for each distinct choice set, and for each pair of items within one."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.validation import factorize_labels
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

MAX_PAIR_ROWS = 30_000_000  # of `PairCounts`


class PairCounts(NamedTuple):
    """One row for each pair of items and each choice set from which either was chosen.

    The rows are sorted by pair, and every field has the shape (row,).

    Attributes
    ----------
    i, j
        The indices of the two items, with i < j.
    choice_set
        The index of the choice set.
    wins
        The number of choices of i.
    trials
        The number of choices of i or j.
    """

    i: IntArray
    j: IntArray
    choice_set: IntArray
    wins: IntArray
    trials: IntArray

    def select_rows(self, rows: BoolArray | IntArray) -> PairCounts:
        return PairCounts(*(column[rows] for column in self))

    def find_pair_offsets(self) -> IntArray:
        """Return each pair's first row, followed by the number of rows."""
        starts_pair = (np.diff(self.i, prepend=-1) != 0) | (np.diff(self.j, prepend=-1) != 0)
        return np.append(np.flatnonzero(starts_pair), len(starts_pair))


@dataclass(frozen=True, eq=False)
class ChoiceSetCounts:
    """How often each item was chosen from each choice set, as a ragged array.

    An *item* is an alternative, or an (alternative, position) tuple. A *cell* is one item in one
    choice set.

    Attributes
    ----------
    labels
        The label of each item.
    alt
        Shape (item,): the index of the item's alternative in the data's `alts`.
    offsets
        Shape (choice set + 1,): each choice set's first cell, followed by the number of cells.
    item
        Shape (cell,): the index of the item, ascending within each choice set.
    choice_count
        Shape (cell,): the number of choices of the item from the choice set.
    """

    labels: list[Any]
    alt: IntArray
    offsets: IntArray
    item: IntArray
    choice_count: FloatArray

    @classmethod
    def from_tasks(cls, data: ChoiceData, position: str | None = None) -> Self:
        """Treat each task as a separate choice set. `position` names a column of positions."""
        tasks = data.tasks
        assert tasks.chosen is not None
        if data.listed:
            raise ValueError(
                "These choice sets are samples that depend on the choice, which looks like a "
                "violation of IIA. Pass data that list every alternative, or use hausman_mcfadden."
            )

        labels = tasks.alts.tolist()
        item_alt = np.arange(len(tasks.alts))
        cell_item = tasks.alt
        if position is not None:
            if position in tasks.roles.columns.values():
                raise ValueError(
                    f"position= names column {position!r}, which has another role. Name the "
                    "column that says where each alternative was shown."
                )
            column = data.column(position, "position=").iloc[tasks.inside_rows]
            blank_rows = np.flatnonzero(column.isna() | column.isin([""]))
            if len(blank_rows):
                location = tasks.roles.make_task_formatter(data.table)(
                    tasks.rows[tasks.inside_rows][blank_rows]
                )
                raise ValueError(f"Column {position!r} is blank in {location}. Fill it in.")

            # Position 0, with the label None, is reserved for the outside option.
            codes, levels = factorize_labels(column)
            position_labels = [None, *levels.tolist()]
            cell_position = np.zeros(len(cell_item), np.int64)
            cell_position[tasks.inside_rows] = codes + 1
            cell_item, item_keys = pd.factorize(
                cell_item * len(position_labels) + cell_position, sort=True
            )
            item_alt, item_position = np.divmod(item_keys, len(position_labels))
            labels = [
                (labels[alt_index], position_labels[position_index])
                for alt_index, position_index in zip(item_alt, item_position, strict=True)
            ]

        choice_count = np.bincount(
            tasks.task_offsets[:-1] + tasks.chosen, tasks.weight, len(cell_item)
        )
        return cls(labels, item_alt, tasks.task_offsets, cell_item, choice_count)

    @property
    def total_choices(self) -> FloatArray:
        """The number of choices from each choice set."""
        return np.add.reduceat(self.choice_count, self.offsets[:-1])

    def merge_duplicates(self) -> ChoiceSetCounts:
        """Sum the counts of identical choice sets, and drop those with no choices."""
        # A set's hash is the sum of its items' random 64-bit codes. Among a million sets, the
        # probability of a collision is 3e-8.
        item_hash = np.random.default_rng(0).integers(2**64, size=len(self.labels), dtype=np.uint64)
        distinct_index = pd.factorize(np.add.reduceat(item_hash[self.item], self.offsets[:-1]))[0]

        offsets, cells = concatenate_ranges(
            self.offsets, np.unique(distinct_index, return_index=True)[1]
        )
        choice_count = np.bincount(
            concatenate_ranges(offsets, distinct_index)[1], self.choice_count, len(cells)
        )
        distinct = ChoiceSetCounts(self.labels, self.alt, offsets, self.item[cells], choice_count)
        return distinct.select_cells(
            (distinct.total_choices > 0)[offsets_to_group_indices(offsets)]
        )

    def select_cells(self, cell_mask: BoolArray) -> ChoiceSetCounts:
        """Keep the cells in `cell_mask`, and drop the choice sets that become empty."""
        set_sizes = np.bincount(offsets_to_group_indices(self.offsets)[cell_mask])
        offsets = sizes_to_offsets(set_sizes[set_sizes > 0])
        return ChoiceSetCounts(
            self.labels, self.alt, offsets, self.item[cell_mask], self.choice_count[cell_mask]
        )

    def count_pairs(self) -> PairCounts:
        """Return the counts of each pair of items in each choice set where either was chosen."""
        cell_set = offsets_to_group_indices(self.offsets)
        chosen_cells = np.flatnonzero(self.choice_count)
        max_row_count = int((np.diff(self.offsets)[cell_set[chosen_cells]] - 1).sum())
        if max_row_count > MAX_PAIR_ROWS:
            raise ValueError(
                f"These data have up to {max_row_count:,} combinations of a pair and a choice set, "
                f"and the limit is {MAX_PAIR_ROWS:,}. Raise min_tasks= to leave out rare choice "
                "sets, or use hausman_mcfadden."
            )

        # Match each chosen cell with all the cells of its set. If both were chosen, keep one order.
        offsets, other_cell = concatenate_ranges(self.offsets, cell_set[chosen_cells])
        chosen_cell = chosen_cells[offsets_to_group_indices(offsets)]
        is_unique = (chosen_cell < other_cell) | (self.choice_count[other_cell] == 0)
        cell_i = np.minimum(chosen_cell, other_cell)[is_unique]
        cell_j = np.maximum(chosen_cell, other_cell)[is_unique]

        order = np.argsort(self.item[cell_i] * len(self.labels) + self.item[cell_j], kind="stable")
        cell_i = cell_i[order]
        cell_j = cell_j[order]
        integer_counts = self.choice_count.astype(np.int64)
        wins = integer_counts[cell_i]
        trials = wins + integer_counts[cell_j]
        return PairCounts(self.item[cell_i], self.item[cell_j], cell_set[cell_i], wins, trials)

    def get_item_labels(self, item_indices: IntArray) -> Any:
        return pd.Index(self.labels, tupleize_cols=False)[item_indices]

    def get_choice_set_labels(self, set_indices: IntArray) -> Any:
        """Return an object array with the tuple of item labels of each choice set."""
        codes, distinct_sets = pd.factorize(set_indices)
        offsets, cells = concatenate_ranges(self.offsets, distinct_sets)
        cell_labels = self.get_item_labels(self.item[cells]).tolist()
        set_labels = (tuple(cell_labels[start:end]) for start, end in pairwise(offsets))
        return np.fromiter(set_labels, object, len(distinct_sets))[codes]
