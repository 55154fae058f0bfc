"""Convert consumption sequences to tasks: each repeat chooses among the person's earlier items."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from choicezoo.data.formats.binary import index_catalog, select_catalog_rows
from choicezoo.data.numeric_text import find_date_format
from choicezoo.data.sampled import stratified_sampling
from choicezoo.data.sampled.event_history import EventHistory
from choicezoo.data.sampled.source import (
    CHOSEN_COLUMN,
    AlternativeSource,
    make_categorical,
    validate_reserved_columns,
)
from choicezoo.data.sampled.stratified_sampling import STRATUM_SIZE_COLUMN
from choicezoo.data.task_index import ColumnRoles
from choicezoo.data.validation import factorize_labels, validate_no_blanks, validate_role_columns
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.ragged import offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

type TieHandling = Literal["together", "ordered"]

# Columns of the long table. Event numbers start at 1 for each person.
EVENT_COLUMN = "event"  # the number of the repeat event, which is the task id
LATEST_EVENT_COLUMN = "latest"  # the number of the latest earlier event with the row's item
LAG_COLUMN = "lag"  # the number of events since that one
OCCURRENCE_COUNT_COLUMN = "count"  # how often the person has consumed the item
ELAPSED_TIME_COLUMN = "elapsed"  # the time since that event
POPULARITY_COLUMN = "popularity"  # how often anyone has consumed the item
_GENERATED_COLUMNS = (
    EVENT_COLUMN,
    LATEST_EVENT_COLUMN,
    LAG_COLUMN,
    OCCURRENCE_COUNT_COLUMN,
    ELAPSED_TIME_COLUMN,
    POPULARITY_COLUMN,
)

# A Boolean column of `EventSource.events`: whether the event belongs to this data set. After a
# split, the other events serve only as history.
INCLUDED_COLUMN = "counted"


@dataclass(frozen=True, eq=False)
class EventSource(AlternativeSource):
    """The input of `ChoiceData.from_events`. A task index is a row index into `events`."""

    events: pd.DataFrame  # sorted by person and time, with times as floats
    items: pd.DataFrame | None  # the catalog, with its key as a column
    person: str  # column name
    item: str  # column name
    time: str | None  # column name
    ties: TieHandling
    has_dates: bool = False  # whether the times were dates or durations, and so are in minutes
    rejects_integer_dates: bool = True  # file formats 1 and 2 read 20240131 as a plain number

    @property
    def predictive_check_columns(self) -> tuple[str, ...]:  # type: ignore[override]
        return (
            (LAG_COLUMN, OCCURRENCE_COUNT_COLUMN)
            if self.time is None
            else (LAG_COLUMN, OCCURRENCE_COUNT_COLUMN, ELAPSED_TIME_COLUMN)
        )

    @classmethod
    def from_table(
        cls,
        table: pd.DataFrame,
        items: pd.DataFrame | None,
        person: str,
        item: str,
        time: str | None,
        ties: TieHandling,
        *,
        rejects_integer_dates: bool = True,
    ) -> Self:
        """Validate and sort a table of events. The arguments are those of `from_events`."""
        validate_role_columns(table, person=person, item=item, time=time)
        if ties not in ("together", "ordered"):
            raise ValueError(f"ties= is 'together' or 'ordered', not {ties!r}.")
        events = table[[person, item, *filter(None, [time])]]
        reserved_names = [*_GENERATED_COLUMNS, CHOSEN_COLUMN, STRATUM_SIZE_COLUMN]
        validate_reserved_columns([*reserved_names, INCLUDED_COLUMN], events, "the events")

        sort_keys: list[Any] = [factorize_labels(table[person])[0]]
        item_codes, item_labels = factorize_labels(table[item])
        if items is not None:
            validate_reserved_columns(reserved_names, items, "the catalog")
            catalog = index_catalog(items, item, [person])
            select_catalog_rows(catalog, item_labels)  # raises for an unknown item

        has_dates = False
        if time is not None:
            events[time], has_dates = _parse_times(table[time])
            if rejects_integer_dates and not has_dates:
                _validate_not_dates(events[time].to_numpy(), time)
            sort_keys.append(events[time])
            if ties == "together":  # the row order of simultaneous events must not matter
                sort_keys.append(item_codes)

        events = events.iloc[np.lexsort(sort_keys[::-1])].reset_index(drop=True)
        events = events.assign(**{INCLUDED_COLUMN: True})
        return cls(events, items, person, item, time, ties, has_dates, rejects_integer_dates)

    @cached_property
    def persons(self) -> pd.Index:
        """The sorted person labels."""
        return factorize_labels(self.events[self.person])[1]

    @cached_property
    def item_labels(self) -> pd.Index:
        """The sorted item labels."""
        return factorize_labels(self.events[self.item])[1]

    @cached_property
    def history(self) -> EventHistory:
        """The index of the events. Without a time column, time counts a person's events from 0."""
        person_codes = factorize_labels(self.events[self.person])[0]
        event_indices = np.arange(len(self.events))
        person_offsets = sizes_to_offsets(np.bincount(person_codes))
        if self.time is None:
            times = (event_indices - person_offsets[person_codes]).astype(float)
        else:
            times = self.events[self.time].to_numpy()

        is_batch_start = (
            (event_indices == person_offsets[person_codes])
            | (np.diff(times, prepend=0) != 0)
            | (self.ties == "ordered")
        )
        batch_starts = np.maximum.accumulate(np.where(is_batch_start, event_indices, 0))
        return EventHistory(
            person_offsets, factorize_labels(self.events[self.item])[0], times, batch_starts
        )

    @property
    def is_included(self) -> BoolArray:
        """Whether each event belongs to this data set, rather than serving only as history."""
        return np.asarray(self.events[INCLUDED_COLUMN])

    @property
    def is_observed(self) -> BoolArray:
        """Whether each event is included, or precedes an included event of its person."""
        reversed_mask = (
            self.events[INCLUDED_COLUMN][::-1].groupby(self.history.person[::-1]).cummax()
        )
        return np.asarray(reversed_mask[::-1], bool)

    def with_next_events(self, next_time: Any) -> Self:
        """Append one event per person at `next_time`, and include only those events.

        Each repeats the person's last item as a placeholder, so that it becomes a task.
        """
        past_events = self.events[self.is_observed].assign(**{INCLUDED_COLUMN: False})
        next_events = past_events.drop_duplicates(self.person, keep="last")
        next_events = next_events.assign(**{INCLUDED_COLUMN: True})
        if (next_time is None) != (self.time is None):
            raise ValueError(
                "at= is the next event's time. Pass it if and only if the events have times."
            )

        if self.time is not None:
            (parsed_time,), is_date = _parse_times(pd.Series([next_time], name="at="))
            if is_date != self.has_dates or parsed_time <= next_events[self.time].max():
                raise ValueError(
                    f"at= must be a time like those of {self.time!r}, after the last, not "
                    f"{next_time!r}."
                )
            if self.rejects_integer_dates and not is_date:
                _validate_not_dates(np.append(past_events[self.time], parsed_time), self.time)
            next_events[self.time] = parsed_time

        events = pd.concat([past_events, next_events])
        events = events.iloc[np.argsort(factorize_labels(events[self.person])[0], kind="stable")]
        return replace(self, events=events.reset_index(drop=True))

    @property
    def repeat_indices(self) -> IntArray:
        """The indices of the included repeat events, which are the tasks."""
        return np.flatnonzero(self.history.is_repeat & self.is_included)

    def draw_test_mask(self, test_fraction: float, by: str, rng: np.random.Generator) -> BoolArray:
        """Return the mask (event,) of a test set.

        It covers random persons if `by` is "person". Otherwise it covers all events from the time
        at which the last `test_fraction` of the repeats begins.
        """
        if by == "person":
            shuffled_persons = rng.permutation(np.unique(self.history.person[self.is_included]))
            test_persons = shuffled_persons[: round(test_fraction * len(shuffled_persons))]
            return np.isin(self.history.person, test_persons)
        times = self.get_task_times(np.arange(len(self.events)))
        cutoff_time = np.quantile(times[self.repeat_indices], 1 - test_fraction, method="higher")
        return np.asarray(times >= cutoff_time)

    def with_included_events(self, event_mask: BoolArray) -> Self:
        """Return a copy in which events outside `event_mask` serve only as history."""
        return replace(
            self, events=self.events.assign(**{INCLUDED_COLUMN: self.is_included & event_mask})
        )

    @property
    def roles(self) -> ColumnRoles:
        return ColumnRoles(
            CHOSEN_COLUMN, self.item, EVENT_COLUMN, self.person, stands_for=STRATUM_SIZE_COLUMN
        )

    @cached_property
    def catalog(self) -> pd.DataFrame | None:
        return None if self.items is None else self.items.set_index(self.item)

    def get_task_indices(self, rows: pd.DataFrame) -> IntArray:
        codes, labels = pd.factorize(rows[self.person])
        person_starts = self.history.person_offsets[get_label_indices(labels, self.persons)][codes]
        return np.asarray(person_starts + rows[EVENT_COLUMN].to_numpy() - 1)

    def get_choice_set_sizes(self, task_indices: IntArray) -> IntArray:
        return self.history.choice_set_size[task_indices]

    def get_task_times(self, task_indices: IntArray) -> FloatArray:
        """Return each event's time, or else its relative position in the person's sequence."""
        history = self.history
        divisor = (
            1
            if self.time is not None
            else np.diff(history.person_offsets)[history.person[task_indices]]
        )
        return np.asarray(history.time[task_indices] / divisor)

    def validate_chosen_labels(self, task_indices: IntArray, chosen_labels: pd.Index) -> None:
        """Raise `ValueError` unless `chosen_labels` are the items of the events `task_indices`."""
        codes, labels = pd.factorize(chosen_labels)
        chosen_items = get_label_indices(labels, self.item_labels)[codes]
        if not np.array_equal(chosen_items, self.history.item[task_indices]):
            raise ValueError(
                "The choices from with_choices() differ from the events, and in event data each "
                "choice changes the later tasks. Edit the event table, and call from_events again."
            )

    def sample_long_table(
        self,
        task_indices: IntArray,
        chosen_labels: pd.Index | None,
        sample_size: int,
        rng: np.random.Generator,
    ) -> pd.DataFrame:
        """Sample from strata that widen with recency rank, and add the history columns.

        The chosen items come from `events`, so `chosen_labels` must match them or be None.
        """
        if chosen_labels is not None:
            self.validate_chosen_labels(task_indices, chosen_labels)
        history = self.history
        edges = stratified_sampling.make_geometric_strata(
            history.choice_set_size[task_indices], sample_size
        )
        # An empty query returns only the recency ranks of the chosen items.
        empty_offsets = np.zeros(len(task_indices) + 1, np.int64)
        chosen_ranks = history.query_recency_ranks(task_indices, empty_offsets, edges[:0, 0])[0]
        sample = stratified_sampling.draw_stratified_sample(edges, chosen_ranks, rng)

        latest_event = history.query_recency_ranks(
            task_indices, sample.task_offsets, sample.position.astype(np.int32)
        )[1]
        row_event = task_indices.astype(np.int32)[offsets_to_group_indices(sample.task_offsets)]
        person_start = history.person_offsets[history.person].astype(np.int32)[row_event]
        columns = {
            self.person: make_categorical(history.person[row_event], self.persons),
            EVENT_COLUMN: row_event - person_start + 1,
            self.item: make_categorical(history.item[latest_event], self.item_labels),
            CHOSEN_COLUMN: sample.is_chosen,
            LATEST_EVENT_COLUMN: latest_event - person_start + 1,
            LAG_COLUMN: history.compute_lag(row_event, latest_event).astype(np.int32),
            OCCURRENCE_COUNT_COLUMN: history.occurrence_count.astype(np.int32)[latest_event],
        }
        if self.time is not None:
            columns[ELAPSED_TIME_COLUMN] = history.time[row_event] - history.time[latest_event]
            columns[POPULARITY_COLUMN] = self._compute_popularity(row_event, latest_event)
        if chosen_labels is None:
            del columns[CHOSEN_COLUMN]
        return pd.DataFrame(columns | {STRATUM_SIZE_COLUMN: sample.stratum_size}, copy=False)

    def _compute_popularity(self, row_event: IntArray, latest_event: IntArray) -> IntArray:
        """Count all persons' events with the item of `latest_event` before the time of `row_event`.

        The count is at least 1, since with ordered ties `latest_event` may be simultaneous.
        """
        time_ranks, sorted_keys, item_offsets = self._popularity_index
        row_item = self.history.item[latest_event]
        earlier_counts = (
            np.searchsorted(sorted_keys, row_item * len(time_ranks) + time_ranks[row_event])
            - item_offsets[row_item]
        )
        return np.maximum(earlier_counts, 1).astype(np.int32)

    @cached_property
    def _popularity_index(self) -> tuple[IntArray, IntArray, IntArray]:
        """Each event's time rank, the sorted (item, time rank) keys, and their offsets by item."""
        event_item = self.history.item
        time_ranks = np.unique(self.history.time, return_inverse=True)[1]
        sorted_keys = np.sort(event_item * len(event_item) + time_ranks)
        return time_ranks, sorted_keys, sizes_to_offsets(np.bincount(event_item))


def _parse_times(column: pd.Series) -> tuple[FloatArray, bool]:
    """Return the times as floats, and whether they were dates or durations.

    Numbers keep their unit. Dates and durations are converted to minutes.
    """
    validate_no_blanks(column)
    values = column
    if column.dtype.kind not in "mM" and not is_numeric_dtype(column):
        values = pd.to_numeric(column, errors="coerce")
        if values.isna().mean() > 0.5:  # mostly not numbers
            values = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")

    has_dates = values.dtype.kind in "mM"
    if values.dtype.kind == "M":
        values = pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC")
    if values.dtype.kind == "m":
        values = values / pd.Timedelta(minutes=1)

    times = values.to_numpy(float, na_value=np.nan)
    invalid_rows = np.flatnonzero(~np.isfinite(times))
    if len(invalid_rows):
        raise ValueError(
            f"Column {column.name!r} must hold numbers, or dates such as 2024-03-31 14:05, but "
            f"holds {format_values(column.iloc[invalid_rows].unique())} in rows "
            f"{format_values(invalid_rows + 1)} (counted from 1). Days and months in another order "
            "are ambiguous, so convert them with pandas.to_datetime(format=)."
        )
    return np.asarray(times), has_dates


def _validate_not_dates(times: FloatArray, column_name: Hashable) -> None:
    """Raise `ValueError` if numeric `times` are dates written as integers, such as 20240131."""
    if date_format := find_date_format(times):
        conversion = f"pandas.to_datetime(column.astype(int).astype(str), format={date_format!r})"
        if date_format == "%Y%W":
            conversion = "pandas.to_datetime(column.astype(int).astype(str) + '1', format='%G%V%u')"
        elif date_format.endswith("%Y"):  # restore the leading zero of the day or month
            conversion = conversion.replace("astype(str)", "astype(str).str.zfill(8)")
        raise ValueError(
            f"Column {column_name!r} holds {format_values(np.unique(times), 3)}, which look like "
            "dates written as integers, so their differences are not durations. Convert them with "
            f"{conversion}. If they are plain numbers, subtract their minimum."
        )
