"""The timing submodel: session lengths, and the gaps within and between sessions.

Each distribution is fitted by maximum likelihood on logarithmic bins, over the observed range.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax

from choicezoo.data.sampled.events import EventSource
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

# (parameters, values) -> unnormalized.
type LogDensity = Callable[[FloatArray, FloatArray], FloatArray]

_BIN_COUNT = 60
_MIN_RELATIVE_RANGE = 1e-6  # keeps the bins from having zero width
_MAX_PARETO_EXPONENT = 20


@dataclass(frozen=True, eq=False)
class _BinnedDistribution:
    """A fitted distribution that is log-uniform within each bin.

    Attributes
    ----------
    params
        The fitted parameters of the log density.
    edges
        Shape (bin + 1,).
    probabilities
        Shape (bin,).
    """

    params: FloatArray
    edges: FloatArray
    probabilities: FloatArray

    def draw_values(self, draw_count: int, rng: np.random.Generator) -> FloatArray:
        bins = rng.choice(len(self.probabilities), draw_count, p=self.probabilities)
        lower_edge = self.edges[bins]
        upper_edge = self.edges[bins + 1]
        return np.asarray(lower_edge * (upper_edge / lower_edge) ** rng.random(draw_count))


def _fit_binned_distribution(
    values: FloatArray,
    edges: FloatArray,
    centers: FloatArray,
    log_density: LogDensity,
    initial_points: list[list[float]],
    bounds: list[tuple[float | None, float | None]],
) -> _BinnedDistribution:
    """Maximize the multinomial likelihood of the bin counts, from each of `initial_points`.

    A bin's probability is proportional to its width times the density at its center.
    """
    bin_counts = np.histogram(values, edges)[0]

    def compute_log_probabilities(params: FloatArray) -> FloatArray:
        return np.asarray(log_softmax(log_density(params, centers) + np.log(np.diff(edges))))

    def compute_loss(params: FloatArray) -> FloatArray:
        return -bin_counts @ compute_log_probabilities(params) / max(len(values), 1)

    results = (minimize(compute_loss, point, bounds=bounds) for point in initial_points)
    best_params = min(results, key=lambda result: result.fun).x
    return _BinnedDistribution(best_params, edges, np.exp(compute_log_probabilities(best_params)))


def _fit_gap_distribution(
    gaps: FloatArray,
    min_gap: float,
    max_gap: float,
    log_density: LogDensity,
    initial_points: list[list[float]],
    bounds: list[tuple[float | None, float | None]],
) -> _BinnedDistribution:
    """Fit `log_density` to `gaps`, on logarithmic bins from `min_gap` to `max_gap`."""
    edges = np.geomspace(min_gap, max(max_gap, min_gap * (1 + _MIN_RELATIVE_RANGE)), _BIN_COUNT + 1)
    centers = np.sqrt(edges[1:] * edges[:-1])
    return _fit_binned_distribution(gaps, edges, centers, log_density, initial_points, bounds)


def _compute_double_pareto_logp(params: FloatArray, gap: FloatArray) -> FloatArray:
    """Return the log of (gap / mode)**(rise - 1) below the mode, and (gap / mode)**-fall above."""
    rise_exponent, fall_exponent, log_mode = params
    log_ratio = np.log(gap) - log_mode
    return np.where(log_ratio < 0, (rise_exponent - 1) * log_ratio, -fall_exponent * log_ratio)


class TimingModel:
    """The distributions of event times, for sessions that end at a gap longer than `session`.

    Attributes
    ----------
    session_length
        The number k of events in a session: a power law with a cutoff, k**-a * exp(-b * k).
    tie_probability
        The probability that a gap within a session is 0.
    within_gap
        The positive gaps within sessions: a double Pareto distribution.
    between_gap
        The gaps between sessions: a power law.
    """

    def __init__(self, events: EventSource, session: float) -> None:
        history = events.history
        if events.time is None:
            raise ValueError("These events have no times. Pass time= to from_events.")

        has_predecessor = (np.diff(history.person, prepend=-1) == 0)[events.is_included]
        gaps = np.diff(history.time, prepend=0)[events.is_included]
        within_gaps = gaps[has_predecessor & (gaps <= session)]
        between_gaps = gaps[has_predecessor & (gaps > session)]
        if not 0 < session < np.inf or not len(between_gaps):
            raise ValueError(
                f"session= is the gap that ends a session, above 0 and below the longest, "
                f"{gaps[has_predecessor].max():g}. It is in the unit of {events.time!r}, or in "
                "minutes for dates."
            )

        starts_session = ~has_predecessor | (gaps > session)
        lengths = np.diff(np.flatnonzero(np.append(starts_session, True)))
        length_edges = np.unique(np.geomspace(1, lengths.max() + 1, _BIN_COUNT + 1).round())
        length_centers = np.sqrt(length_edges[:-1] * (length_edges[1:] - 1))
        self.session_length = _fit_binned_distribution(
            lengths,
            length_edges,
            length_centers,
            lambda params, length: -params[0] * np.log(length) - params[1] * length,
            initial_points=[[1, 0.01]],
            bounds=[(None, None), (0, None)],
        )

        self.tie_probability = float(np.mean(within_gaps == 0)) if len(within_gaps) else 0.0
        positive_gaps = within_gaps[within_gaps > 0]
        min_gap = positive_gaps.min(initial=session)
        log_modes = np.log(np.geomspace(min_gap, session, 5))
        exponent_bounds = (-_MAX_PARETO_EXPONENT, _MAX_PARETO_EXPONENT)
        self.within_gap = _fit_gap_distribution(
            positive_gaps,
            min_gap,
            session,
            _compute_double_pareto_logp,
            initial_points=[[1, 1, log_mode] for log_mode in log_modes[1:-1]],
            bounds=[exponent_bounds, exponent_bounds, (log_modes[0], log_modes[-1])],
        )

        self.between_gap = _fit_gap_distribution(
            between_gaps,
            session,
            between_gaps.max(),
            lambda params, gap: -params[0] * np.log(gap),
            initial_points=[[1]],
            bounds=[(None, None)],
        )

    def build_summary(self) -> pd.Series:
        """Return the fitted parameters of all three distributions."""
        return pd.Series(
            {
                "length_power": self.session_length.params[0],
                "length_cutoff": self.session_length.params[1],
                "within_rise": self.within_gap.params[0],
                "within_fall": self.within_gap.params[1],
                "within_peak": np.exp(self.within_gap.params[2]),
                "within_tied": self.tie_probability,
                "between_power": self.between_gap.params[0],
            }
        )

    def draw_times(
        self, person_offsets: IntArray, first_times: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Draw a time for every event, starting each person at their element of `first_times`.

        Person i has the events from person_offsets[i] up to person_offsets[i + 1].
        """
        person = offsets_to_group_indices(person_offsets)
        event_count = int(person_offsets[-1])

        # One session length is drawn per event, so every person has enough of them.
        lengths = np.floor(self.session_length.draw_values(event_count, rng)).astype(np.int64)
        cumulative_lengths = pd.Series(lengths).groupby(person).cumsum().to_numpy()
        session_ends = person_offsets[person] + cumulative_lengths

        gaps = self.within_gap.draw_values(event_count, rng)
        gaps[rng.random(event_count) < self.tie_probability] = 0
        session_starts = session_ends[session_ends < person_offsets[person + 1]]
        gaps[session_starts] = self.between_gap.draw_values(len(session_starts), rng)
        gaps[person_offsets[:-1]] = 0
        return np.asarray(first_times[person] + pd.Series(gaps).groupby(person).cumsum())
