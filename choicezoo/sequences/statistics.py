"""Predictive checks on entire sequences: repeat share, item lifetimes and boredom.

A *lifetime* is the sequence of all events of one person with one item. *Boredom* is the growth of
the gaps between those events toward the end of a lifetime.
"""

import numpy as np

from choicezoo.data.sampled.event_history import EventHistory
from choicezoo.parameters.population import MixingDistribution
from choicezoo.problem.problem import ReplicatedStatistics
from choicezoo.sequences.simulation import SequenceSimulator
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray

# A lifetime that extends into this fraction at either end of a sequence may be censored.
_CENSORING_FRACTION = 0.2
_MIN_LIFETIME_EVENTS = 5  # for the boredom statistics
_MIN_DEFINED_FRACTION = 0.5  # of the replicates, for a statistic to be reported


def _compute_geometric_mean(values: FloatArray) -> float:
    """Return the geometric mean, which varies more smoothly than the median of integers does."""
    return float(np.exp(np.log(values).mean())) if len(values) else np.nan


def compute_sequence_statistics(
    history: EventHistory, has_times: bool
) -> dict[tuple[str, str], float]:
    """Return the statistics, keyed by (check, statistic). An undefined statistic is NaN."""
    order = history.pair_order
    sequence_length = np.diff(history.person_offsets)[history.person]
    relative_position = (
        np.arange(len(order)) - history.person_offsets[history.person] + 0.5
    ) / sequence_length

    # Each lifetime is a contiguous range of `order`, from `first_index` to `last_index` inclusive.
    first_index = np.flatnonzero(history.occurrence_count[order] == 1)
    last_index = np.append(first_index[1:], len(order)) - 1
    start_position = relative_position[order[first_index]]
    end_position = relative_position[order[last_index]]
    ends_early = end_position < 1 - _CENSORING_FRACTION
    is_uncensored = (start_position > _CENSORING_FRACTION) & ends_early
    first_index = first_index[is_uncensored]
    last_index = last_index[is_uncensored]

    starts_early = start_position < _CENSORING_FRACTION
    abandoned_share = float(np.mean(ends_early[starts_early])) if starts_early.any() else np.nan
    event_counts = last_index - first_index + 1.0
    event_spans = order[last_index] - order[first_index] + 1.0
    values = {
        ("repeat share", "of all events"): float(history.is_repeat.mean()),
        ("lifetime", "events of an item"): _compute_geometric_mean(event_counts),
        ("lifetime", "span, in events"): _compute_geometric_mean(event_spans),
        ("lifetime", "early items not had late"): abandoned_share,
    }

    is_long = event_counts >= _MIN_LIFETIME_EVENTS
    first_index = first_index[is_long]
    last_index = last_index[is_long]
    gap_indices = {"second": first_index + 1, "second last": last_index - 2, "last": last_index - 1}
    for unit, timestamps in {"events": 1.0 * history.batch_start, "time": history.time}.items():
        gaps = np.diff(timestamps[order])
        for name, gap_index in gap_indices.items():
            is_positive = (gaps[first_index] > 0) & (gaps[gap_index] > 0)
            if has_times or unit == "events":
                ratios = gaps[gap_index][is_positive] / gaps[first_index][is_positive]
                key = "boredom", f"{name} gap over first, in {unit}"
                values[key] = _compute_geometric_mean(ratios)
    return values


def run_sequence_checks(
    simulator: SequenceSimulator, populations: list[MixingDistribution], rng: np.random.Generator
) -> list[ReplicatedStatistics]:
    """Compute the statistics on the observed sequences, and on one replicate per population.

    A statistic is undefined if no lifetime is long enough. It is omitted if it is undefined in the
    data or in most replicates. Otherwise its missing values are resampled from the other
    replicates.
    """
    has_times = simulator.template_events.time is not None
    observed = compute_sequence_statistics(simulator.template_events.history, has_times)

    def simulate_statistics(job: tuple[MixingDistribution, np.random.Generator]) -> list[float]:
        history = simulator.simulate_history(*job)
        return list(compute_sequence_statistics(history, has_times).values())

    jobs = zip(populations, rng.spawn(len(populations)), strict=True)
    replicates = np.array(map_in_threads(simulate_statistics, jobs))  # (replicate, statistic)
    observed_values = np.array(list(observed.values()))
    labels = np.array(list(observed))  # (statistic, 2): the names of the check and the statistic

    defined_fraction = np.isfinite(replicates).mean(axis=0)
    is_defined = np.isfinite(observed_values) & (defined_fraction >= _MIN_DEFINED_FRACTION)
    for column in np.flatnonzero(is_defined):
        is_missing = np.isnan(replicates[:, column])
        replicates[is_missing, column] = rng.choice(
            replicates[~is_missing, column], is_missing.sum()
        )

    checks = []
    for check_name in dict.fromkeys(labels[is_defined, 0]):
        in_check = is_defined & (labels[:, 0] == check_name)
        statistic_names = list(map(str, labels[in_check, 1]))
        checks.append(
            ReplicatedStatistics(
                str(check_name),
                statistic_names,
                observed_values[None, in_check],
                replicates[:, in_check],
            )
        )
    return checks
