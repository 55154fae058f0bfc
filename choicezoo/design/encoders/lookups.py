"""Encode trips and events as a `LookupIndex` into item effects and a table of weights.

The likelihood's `structural_parameters` hold one effect (quality) per fitted item, then one for any
new item, and then the cells of a two-dimensional table in row-major order. Each axis of the table
is a sequence of bins, defined by their inclusive upper edges.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.sampled.events import ELAPSED_TIME_COLUMN, LATEST_EVENT_COLUMN, EventSource
from choicezoo.data.sampled.trips import DISTANCE_COLUMN, DISTANCE_RANK_COLUMN, TripSource
from choicezoo.design.design_matrix import DesignMatrix, LookupAxes, LookupIndex
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.ragged import offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import FloatArray, IntArray

SINGLE_BIN_EDGES = np.array([np.inf])  # the edges of an axis with one bin
_MAX_FINITE_BINS = 30
_ROWS_PER_CHUNK = 200_000

# A sparse matrix (row, table cell) in CSR form: row offsets, cell indices and weights.
type LookupEntries = tuple[IntArray, IntArray, FloatArray]


def _make_geometric_edges(minimum: float, maximum: float, min_ratio: float) -> FloatArray:
    """Return bin edges from `minimum` that grow by at least `min_ratio`. The last is infinite."""
    required_count = np.ceil(np.log(maximum / minimum) / np.log(min_ratio) - 1e-9)
    bin_count = int(np.clip(required_count, 1, _MAX_FINITE_BINS))
    ratio = max(min_ratio, (maximum / minimum) ** (1 / bin_count))
    return np.append(minimum * ratio ** np.arange(bin_count), np.inf)


def get_bin_indices(values: Any, edges: FloatArray) -> IntArray:
    """Return the bin of each value. One at an edge is in the lower bin, despite rounding error."""
    return np.searchsorted(edges * (1 + 1e-9), values)


def _find_reference_bin(data: ChoiceData, column: str, edges: FloatArray) -> int:
    """Return the bin of the median chosen value, against which the others are most precise."""
    if data.tasks.chosen is None or len(edges) == 1:
        return 0
    chosen_rows = data.tasks.rows[data.tasks.task_offsets[:-1] + data.tasks.chosen]
    chosen_values = data.table[column].to_numpy()[chosen_rows]
    return int(get_bin_indices(np.median(chosen_values), edges))


@dataclass(frozen=True, eq=False, kw_only=True)
class LookupEncoder(FormulaEncoder, ABC):
    """A formula encoder that also adds item effects and table lookups to the design matrix."""

    axes: LookupAxes  # the fitted items and bin edges

    def add_lookups(self, design: DesignMatrix, data: ChoiceData) -> DesignMatrix:
        """Return `design` with the `LookupIndex` for `data`."""
        axes = self.axes
        effect_count = len(axes.items) + 1
        # The modulo maps a new item's index of -1 to the last effect.
        effect_indices = get_label_indices(design.alts, axes.items).astype(np.int32) % effect_count

        row_offsets, cell_indices, weights = self._compute_entries(data)
        cell_indices += effect_count
        shape = (len(design.alt), effect_count + len(axes.row_edges) * len(axes.column_edges))
        entries = csr_array((weights, cell_indices, row_offsets.astype(np.int32)), shape)

        new_design = replace(design, lookups=LookupIndex(effect_indices[design.alt], entries, axes))
        # `replace` drops cached properties. The Gram matrix is unchanged, and costly to recompute.
        vars(new_design).update(
            {name: value for name, value in vars(design).items() if name == "gram"}
        )
        return new_design

    def transform(self, data: ChoiceData) -> DesignMatrix:
        return self.add_lookups(super().transform(data), data)

    @abstractmethod
    def _compute_entries(self, data: ChoiceData) -> LookupEntries:
        """Return the table cells, and their weights, that each sorted row of `data` sums."""


def get_required_source[S](data: ChoiceData, source_class: type[S], model_name: str) -> S:
    """Return `data.source`, or raise `ValueError` unless it is a `source_class`."""
    if not isinstance(data.source, source_class):
        constructor_name = "from_trips" if source_class is TripSource else "from_events"
        raise ValueError(f"{model_name} needs data from ChoiceData.{constructor_name}.")
    return data.source


@dataclass(frozen=True, eq=False, kw_only=True)
class TripEncoder(LookupEncoder):
    """The encoder for trips. The table's rows are distance bins, and its columns are rank bins."""

    ranges: dict[str, tuple[float, float]]  # (minimum, maximum) of the fitted distances and ranks

    @classmethod
    def from_encoder(
        cls,
        encoder: FormulaEncoder,
        data: ChoiceData,
        has_item_effects: bool,
        has_distance_bins: bool,
        has_rank_bins: bool,
    ) -> Self:
        """Extend a fitted formula `encoder` with the venues and bin edges of `data`."""
        trips = get_required_source(data, TripSource, "GeographicChoice")
        ranges = {
            DISTANCE_COLUMN: (trips.min_distance_km, float(data.table[DISTANCE_COLUMN].max())),
            DISTANCE_RANK_COLUMN: (1.0, len(trips.items)),
        }
        distance_edges = _make_geometric_edges(*ranges[DISTANCE_COLUMN], 2**0.5)
        rank_edges = _make_geometric_edges(*ranges[DISTANCE_RANK_COLUMN], 2**0.5)
        rank_edges = np.unique(np.floor(rank_edges + 1e-9))  # ranks are integers
        if not has_distance_bins:
            distance_edges = SINGLE_BIN_EDGES
        if not has_rank_bins:
            rank_edges = SINGLE_BIN_EDGES

        items = trips.catalog.index
        if not has_item_effects:
            items = items[:0]
        reference_bins = (_find_reference_bin(data, DISTANCE_COLUMN, distance_edges), 0)
        axes = LookupAxes(items, distance_edges, rank_edges, reference_bins)
        return cls(**vars(encoder), axes=axes, ranges=ranges)

    def _compute_entries(self, data: ChoiceData) -> LookupEntries:
        """Return one cell of weight 1 for each row, or none if the table has a single cell."""
        floor = self.ranges[DISTANCE_COLUMN][0]
        if get_required_source(data, TripSource, "GeographicChoice").min_distance_km != floor:
            raise ValueError(f"The model was fitted with floor={floor}. Pass that to from_trips.")

        distance_edges, rank_edges = self.axes.edges
        rows = data.tasks.rows
        if len(distance_edges) * len(rank_edges) == 1:
            return np.zeros(len(rows) + 1, np.int32), np.zeros(0, np.int32), np.zeros(0)
        cell_indices = get_bin_indices(data.table[DISTANCE_COLUMN], distance_edges) * len(
            rank_edges
        )
        cell_indices += get_bin_indices(data.table[DISTANCE_RANK_COLUMN], rank_edges)
        return np.arange(len(rows) + 1), cell_indices.astype(np.int32)[rows], np.ones(len(rows))


@dataclass(frozen=True, eq=False, kw_only=True)
class EventEncoder(LookupEncoder):
    """The encoder for events. The table's rows are lags, and its columns are elapsed-time bins.

    Each occurrence of an item within the lag window has one entry. All older occurrences share one
    entry, which has the elapsed time of the latest of them.
    """

    # Whether that shared entry's weight is the number of occurrences, rather than 1.
    counts_old_occurrences: bool
    has_dates: bool  # whether the fitted times were dates or durations

    @classmethod
    def from_encoder(
        cls,
        encoder: FormulaEncoder,
        data: ChoiceData,
        has_item_effects: bool,
        window: int,
        counts_old_occurrences: bool,
        has_time_bins: bool,
    ) -> Self:
        """Extend a fitted formula `encoder` with the items and bin edges of `data`."""
        events = get_required_source(data, EventSource, "RepeatChoice")
        history = events.history
        is_observed = events.is_observed
        items = events.item_labels[np.unique(history.item[is_observed & has_item_effects])]

        time_edges = SINGLE_BIN_EDGES
        if has_time_bins:
            gaps = np.diff(history.time)[(np.diff(history.person) == 0) & is_observed[1:]]
            min_gap = np.quantile(gaps[gaps > 0], 0.01, method="lower") if gaps.any() else 1.0
            max_elapsed = max(data.table[ELAPSED_TIME_COLUMN].max(), min_gap)
            time_edges = _make_geometric_edges(min_gap, max_elapsed, 2)
            # An elapsed time of 0 gets a separate bin.
            if not data.table[ELAPSED_TIME_COLUMN].all():
                time_edges = np.append(0, time_edges)

        window = min(window, int(np.bincount(history.person[is_observed]).max()))
        lag_edges = np.append(np.arange(1.0, window + 1), np.inf)
        reference_bins = (0, _find_reference_bin(data, ELAPSED_TIME_COLUMN, time_edges))
        axes = LookupAxes(items, lag_edges, time_edges, reference_bins)
        return cls(
            **vars(encoder),
            axes=axes,
            counts_old_occurrences=counts_old_occurrences,
            has_dates=events.has_dates,
        )

    def _compute_entries(self, data: ChoiceData) -> LookupEntries:
        events = get_required_source(data, EventSource, "RepeatChoice")
        tasks = data.tasks
        lag_edges, time_edges = self.axes.edges
        if len(time_edges) > 1 and events.time is None:
            raise ValueError("The model uses the time elapsed. Pass time= to from_events.")
        if len(time_edges) > 1 and events.has_dates != self.has_dates:
            raise ValueError(
                f"Column {events.time!r} must hold {'dates' if self.has_dates else 'numbers'}, as "
                "the fitted times did, or their unit is unknown. Convert it."
            )

        history = events.history
        window = len(lag_edges) - 1
        row_event = data.source_task_indices[offsets_to_group_indices(tasks.task_offsets)]
        latest_event = (
            history.person_offsets[history.person[row_event]]
            + data.table[LATEST_EVENT_COLUMN].to_numpy()[tasks.rows]
            - 1
        )
        # In `pair_order`, the occurrences of each (person, item) pair are contiguous. Their keys
        # increase with the pair, and then with the last event of their batch.
        pair_keys = np.cumsum(history.occurrence_count[history.pair_order] == 1) * (
            len(history.item) + window
        )
        sorted_keys = pair_keys + history.batch_last_event[history.pair_order]

        def compute_chunk(rows: slice) -> LookupEntries:
            """Return the entries of `rows`, with entry counts in place of row offsets."""
            current_event = row_event[rows]
            occurrence_counts = history.occurrence_count[latest_event[rows]]
            latest_position = history.pair_position[latest_event[rows]]
            oldest_position = np.searchsorted(
                sorted_keys,
                pair_keys[latest_position] + history.batch_start[current_event] - window,
            )
            window_counts = np.maximum(latest_position + 1 - oldest_position, 0)
            has_older_occurrence = occurrence_counts > window_counts
            entry_counts = window_counts + has_older_occurrence

            # Each row's entries go backward in time from the latest occurrence.
            entry_offsets = sizes_to_offsets(entry_counts)
            entry_row = offsets_to_group_indices(entry_offsets)
            steps_back = np.arange(entry_offsets[-1]) - entry_offsets[entry_row]
            past_event = history.pair_order[latest_position[entry_row] - steps_back]
            entry_event = current_event[entry_row]

            lag_bins = np.minimum(history.compute_lag(entry_event, past_event), window + 1) - 1
            time_bins = get_bin_indices(
                history.time[entry_event] - history.time[past_event], time_edges
            )
            cell_indices = lag_bins * len(time_edges) + time_bins
            uses_count = (lag_bins == window) & self.counts_old_occurrences
            weights = np.where(uses_count, occurrence_counts[entry_row] - steps_back, 1.0)
            return entry_counts, cell_indices.astype(np.int32), weights

        chunks = [
            compute_chunk(slice(start, start + _ROWS_PER_CHUNK))
            for start in range(0, len(row_event), _ROWS_PER_CHUNK)
        ]
        entry_counts, cell_indices, weights = map(np.concatenate, zip(*chunks, strict=True))
        return sizes_to_offsets(entry_counts), cell_indices, weights
