"""Simulation of entire consumption sequences: each event's time, novelty and item."""

from dataclasses import replace

import numba
import numpy as np
import pandas as pd

from choicezoo.data.sampled.event_history import EventHistory
from choicezoo.data.sampled.events import INCLUDED_COLUMN, EventSource
from choicezoo.design.design_matrix import LookupAxes
from choicezoo.parameters.population import MixingDistribution
from choicezoo.sequences.novelty import NoveltyModel, fill_novelty_features
from choicezoo.sequences.timing import TimingModel
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.typing import FloatArray, IntArray

_EDGE_TOLERANCE = 1e-9  # relative: a time on a bucket's edge stays in that bucket despite rounding
_MAX_REJECTION_DRAWS = 50


class SequenceSimulator:
    """A simulator of sequences with the same persons and lengths as a template.

    A new item is drawn from those that the person has not consumed, in proportion to the number of
    persons who consumed it in the template.

    Attributes
    ----------
    fitted_events
        The events to which the novelty and timing submodels are fitted.
    template_events
        The counted events of the template.
    """

    def __init__(
        self,
        fitted_events: EventSource,
        template_events: EventSource,
        axes: LookupAxes,
        sums_occurrences: bool,
    ) -> None:
        """With `sums_occurrences`, an item's weight sums over all its past occurrences."""
        counted_table = template_events.events[template_events.is_included].reset_index(drop=True)
        self.fitted_events = fitted_events
        self.template_events = replace(template_events, events=counted_table)
        self._novelty_model = NoveltyModel(fitted_events)
        self._axes = axes
        self._sums_occurrences = sums_occurrences

        history = self.template_events.history
        self._popularity = np.bincount(history.item[history.occurrence_count == 1]).astype(float)
        # An item that was not fitted has the index -1, which maps to the extra, last item effect.
        effect_count = len(axes.items) + 1
        self._effect_index = (
            get_label_indices(self.template_events.item_labels, axes.items) % effect_count
        )

    def simulate_history(
        self,
        population: MixingDistribution,
        rng: np.random.Generator,
        template: EventHistory | None = None,
    ) -> EventHistory:
        """Simulate new items at the event times of `template`, or else of `template_events`."""
        template = template or self.template_events.history
        axes = self._axes
        quality = np.exp(population.structural_parameters[self._effect_index])
        weight_table = population.structural_parameters[len(axes.items) + 1 :].reshape(
            len(axes.row_edges), -1
        )
        time_edges = axes.column_edges * (1 + _EDGE_TOLERANCE)
        novelty_coef = self._novelty_model.draw_coefficients(rng)

        item = _simulate_items(
            template.person_offsets,
            template.batch_start,
            template.batch_last_event,
            template.time,
            quality,
            weight_table,
            time_edges,
            self._sums_occurrences,
            novelty_coef,
            self._novelty_model.median_gap,
            self._popularity,
            rng,
        )
        return EventHistory(template.person_offsets, item, template.time, template.batch_start)

    def simulate_events(
        self, population: MixingDistribution, rng: np.random.Generator, session: float | None
    ) -> EventSource:
        """Simulate an event table, with new times if `session` (the inactivity timeout) is set."""
        template = self.template_events
        if session is not None and template.time is not None:
            person_offsets = template.history.person_offsets
            timing_model = TimingModel(self.fitted_events, session)
            first_times = template.history.time[person_offsets[:-1]]
            times = timing_model.draw_times(person_offsets, first_times, rng)
            template = replace(template, events=template.events.assign(**{template.time: times}))
        elif session is not None:
            raise ValueError(
                "session= is for new times, and these events have none. Omit session=, or pass "
                "time= to from_events."
            )

        item_labels = template.item_labels[
            self.simulate_history(population, rng, template.history).item
        ]
        table: pd.DataFrame = template.events.drop(columns=INCLUDED_COLUMN).assign(
            **{template.item: item_labels}
        )
        roles = template.person, template.item, template.time, template.ties
        events = EventSource.from_table(table, template.items, *roles, rejects_integer_dates=False)
        return replace(
            events,
            has_dates=template.has_dates,
            rejects_integer_dates=template.rejects_integer_dates,
        )


@numba.njit(cache=True, nogil=True)
def _sample_index(weights: FloatArray, rng: np.random.Generator) -> int:
    """Draw an index with probability proportional to `weights`."""
    cumulative_weights = np.cumsum(weights)
    index = np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1], "right")
    return min(index, len(cumulative_weights) - 1)


@numba.njit(cache=True, nogil=True)
def _sample_new_item(
    popularity: FloatArray,
    cumulative_popularity: FloatArray,
    item_slot: IntArray,
    rng: np.random.Generator,
) -> int:
    """Draw an item whose slot is -1, in proportion to `popularity`.

    Rejection sampling is tried first, because the direct draw takes time linear in the item count.
    """
    for _ in range(_MAX_REJECTION_DRAWS):
        threshold = rng.random() * cumulative_popularity[-1]
        item = np.searchsorted(cumulative_popularity, threshold, "right")
        if item_slot[item] < 0:
            return item
    return _sample_index(popularity * (item_slot < 0), rng)


@numba.njit(cache=True, nogil=True)
def _simulate_items(
    person_offsets: IntArray,
    batch_start: IntArray,
    batch_last: IntArray,
    time: FloatArray,
    quality: FloatArray,
    weight_table: FloatArray,
    time_edges: FloatArray,
    sums_occurrences: bool,
    novelty_coef: FloatArray,
    median_gap: float,
    popularity: FloatArray,
    rng: np.random.Generator,
) -> IntArray:
    """Simulate the item of every event.

    The novelty logit decides whether an event is a repeat. A repeat is drawn in proportion to

        quality[item] * sum over its past events of weight_table[lag - 1, elapsed time bucket].

    The last row of `weight_table` covers all lags beyond the window. Each item that the person has
    consumed has a *slot*, which summarizes its events beyond the window by their count (at most 1
    unless `sums_occurrences`) and their latest time.

    `batch_start` and `batch_last` give the first and last of the events that are simultaneous with
    each event. All events of a batch are drawn given the history before the batch.
    """
    item_count = len(popularity)
    item = np.empty(len(time), np.int64)
    cumulative_repeats = np.zeros(len(time) + 1, np.int64)
    item_slot = np.full(item_count, -1)
    slot_item = np.empty(item_count, np.int64)
    expired_count = np.zeros(item_count)
    expired_time = np.zeros(item_count)
    weights = np.zeros(item_count)
    x = np.empty(len(novelty_coef) - 1)
    cumulative_popularity = np.cumsum(popularity)
    window_length = len(weight_table) - 1

    for person in range(len(person_offsets) - 1):
        first_event = window_start = person_offsets[person]
        slot_count = available_count = 0
        repeat_probability = 0.0
        for event in range(first_event, person_offsets[person + 1]):
            # At the start of each batch, update the repeat probability and the items' weights.
            if event == batch_start[event] and event > first_event:
                gap = (time[event] - time[event - 1]) / median_gap
                fill_novelty_features(cumulative_repeats, first_event, event, gap, x)
                negative_logit = -novelty_coef[0] - (novelty_coef[1:] * x).sum()
                repeat_probability = 1 / (1 + np.exp(negative_logit))
                available_count = slot_count

                while window_start < event and event - batch_last[window_start] > window_length:
                    slot = item_slot[item[window_start]]
                    expired_count[slot] = expired_count[slot] + 1 if sums_occurrences else 1.0
                    expired_time[slot] = time[window_start]
                    window_start += 1

                for slot in range(slot_count):
                    bucket = np.searchsorted(time_edges, time[event] - expired_time[slot])
                    weights[slot] = expired_count[slot] * weight_table[window_length, bucket]
                for past_event in range(window_start, event):
                    bucket = np.searchsorted(time_edges, time[event] - time[past_event])
                    lag = event - batch_last[past_event]
                    weights[item_slot[item[past_event]]] += weight_table[lag - 1, bucket]
                weights[:slot_count] *= quality[slot_item[:slot_count]]

            has_consumed_all = slot_count == item_count
            is_repeat = available_count > 0 and (
                has_consumed_all or rng.random() < repeat_probability
            )
            if is_repeat:
                item[event] = slot_item[_sample_index(weights[:available_count], rng)]
            elif has_consumed_all:  # the first batch has used up all the items
                item[event] = slot_item[rng.integers(0, slot_count)]
            else:
                new_item = _sample_new_item(popularity, cumulative_popularity, item_slot, rng)
                item[event] = new_item
                slot_item[slot_count] = new_item
                item_slot[new_item] = slot_count
                expired_count[slot_count] = 0
                slot_count += 1
            cumulative_repeats[event + 1] = cumulative_repeats[event] + is_repeat
        item_slot[slot_item[:slot_count]] = -1
    return item
