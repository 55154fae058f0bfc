"""Index each consumption event's history: the person's earlier events, by item and by recency."""

from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np

from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class EventHistory:
    """Consumption events, sorted by person and time.

    A *batch* is a person's simultaneous events. An event's history is the person's earlier batches.
    A *pair* is a (person, item) combination. Every property has shape (event,).
    """

    person_offsets: IntArray  # (person + 1,): offsets of the persons' events
    item: IntArray  # (event,): item index
    time: FloatArray  # (event,)
    batch_start: IntArray  # (event,): index of the first event of its batch

    @cached_property
    def person(self) -> IntArray:
        """The person index of each event."""
        return offsets_to_group_indices(self.person_offsets)

    @cached_property
    def batch_last_event(self) -> IntArray:
        """The index of the last event of each event's batch."""
        return np.searchsorted(self.batch_start, self.batch_start, "right") - 1

    @cached_property
    def pair_order(self) -> IntArray:
        """The event indices, sorted by person, item and time."""
        return np.lexsort((self.item, self.person))

    @cached_property
    def pair_position(self) -> IntArray:
        """The position of each event in `pair_order`."""
        return np.argsort(self.pair_order)

    @cached_property
    def occurrence_count(self) -> IntArray:
        """The number of occurrences of each event's pair, up to and including that event."""
        return self._count_preceding(self.person, self.item) + 1

    def _count_preceding(self, *keys: IntArray) -> IntArray:
        """Count the events directly before each event in `pair_order` that have the same `keys`."""
        indices = np.arange(len(self.item))
        is_group_start = np.any(
            [np.diff(key[self.pair_order], prepend=-1) != 0 for key in keys], axis=0
        )
        group_starts = np.maximum.accumulate(np.where(is_group_start, indices, 0))
        return np.asarray((indices - group_starts)[self.pair_position])

    def _find_earlier_occurrence(self, step_count: IntArray | int) -> IntArray:
        """Return the event of the same pair that is `step_count` occurrences earlier, or -1."""
        return np.where(
            self.occurrence_count > step_count, self.pair_order[self.pair_position - step_count], -1
        )

    @cached_property
    def latest_in_history(self) -> IntArray:
        """The latest event of the same pair in an earlier batch, or -1."""
        return self._find_earlier_occurrence(self._count_preceding(self.batch_start, self.item) + 1)

    @property
    def is_repeat(self) -> BoolArray:
        """Whether the event's item occurs in its history."""
        return self.latest_in_history >= 0

    @cached_property
    def choice_set_size(self) -> IntArray:
        """The number of distinct items in each event's history, which is its choice set size."""
        cumulative_pairs = np.append(0, np.cumsum(self.occurrence_count == 1))
        return np.asarray(
            cumulative_pairs[self.batch_start] - cumulative_pairs[self.person_offsets[self.person]]
        )

    def compute_lag(self, events: IntArray, earlier_events: IntArray) -> IntArray:
        """Return 1 plus the number of events between the batches of the two events."""
        return self.batch_start[events] - self.batch_last_event[earlier_events]

    def query_recency_ranks(
        self, events: IntArray, query_offsets: IntArray, query_ranks: IntArray
    ) -> tuple[IntArray, IntArray]:
        """Rank the items in the history of each of `events` by recency, from 0 for the latest.

        `events` must be ascending. `query_ranks` is a ragged array of recency ranks, with one group
        per event and the offsets `query_offsets`. Return the recency rank of each event's item, and
        the latest earlier event of the item at each of `query_ranks`.
        """
        person_starts = self.person_offsets[self.person]
        return _scan_recency_ranks(
            person_starts,
            self.batch_start,
            self._previous_occurrence,
            self.latest_in_history,
            events,
            query_offsets,
            query_ranks,
        )

    @cached_property
    def _previous_occurrence(self) -> IntArray:
        """The previous event of the same pair, even if it is in the same batch, or -1."""
        return self._find_earlier_occurrence(1)


@numba.njit(cache=True, nogil=True)
def _scan_recency_ranks(
    person_starts: IntArray,
    batch_starts: IntArray,
    previous_occurrence: IntArray,
    latest_in_history: IntArray,
    events: IntArray,
    query_offsets: IntArray,
    query_ranks: IntArray,
) -> tuple[IntArray, IntArray]:
    """Implement `EventHistory.query_recency_ranks` with a move-to-front stack for each person."""
    chosen_ranks = np.empty(len(events), np.int32)
    latest_events = np.empty(len(query_ranks), np.int32)
    stack = np.empty(len(batch_starts), np.int64)  # the latest event of each item, ascending
    stack_size = 0
    next_event = 0  # the first event that has not been pushed
    for i, event in enumerate(events):
        if i == 0 or person_starts[event] != person_starts[events[i - 1]]:
            stack_size = 0
            next_event = person_starts[event]

        for past_event in range(next_event, batch_starts[event]):
            if previous_occurrence[past_event] >= 0:  # remove the item's previous entry
                stale_index = np.searchsorted(stack[:stack_size], previous_occurrence[past_event])
                for j in range(stale_index, stack_size - 1):
                    stack[j] = stack[j + 1]
                stack_size -= 1
            stack[stack_size] = past_event
            stack_size += 1
        next_event = batch_starts[event]

        chosen_index = np.searchsorted(stack[:stack_size], latest_in_history[event])
        chosen_ranks[i] = stack_size - 1 - chosen_index
        for row in range(query_offsets[i], query_offsets[i + 1]):
            latest_events[row] = stack[stack_size - 1 - query_ranks[row]]
    return chosen_ranks, latest_events
