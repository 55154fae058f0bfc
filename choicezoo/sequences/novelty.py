"""The novelty submodel: a binary logit for whether an event is a repeat, given the history."""

import numba
import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.sampled.events import EVENT_COLUMN, EventSource
from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.identification import ColumnBasis
from choicezoo.design.scaling import compute_prior_precision
from choicezoo.estimation.laplace_em.em import fit_penalized_mnl
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

NOVELTY_FEATURES = ("tendency", "log_events", "last_1", "last_3", "last_10", "log_gap", "tied")


@numba.njit(cache=True, nogil=True)
def fill_novelty_features(
    cumulative_repeats: IntArray, first_event: int, batch_start: int, gap: float, output: FloatArray
) -> None:
    """Write the `NOVELTY_FEATURES` of one event to `output`.

    They are the smoothed log odds of a repeat in the person's history, the log of its length, the
    repeat share of its last 1, 3 and 10 events, log(1 + gap), and whether `gap` is 0.

    The history is the events from `first_event` up to, but excluding, `batch_start`.
    cumulative_repeats[i] is the number of repeats, by all persons, before event i. `gap` is the
    time since the previous event, in units of the median gap.
    """
    event_count = batch_start - first_event
    repeat_count = cumulative_repeats[batch_start] - cumulative_repeats[first_event]
    output[0] = np.log((repeat_count + 1) / (event_count - repeat_count + 1))
    output[1] = np.log(event_count)
    for i, max_window in enumerate((1, 3, 10)):
        window = min(max_window, event_count)
        recent_repeats = cumulative_repeats[batch_start] - cumulative_repeats[batch_start - window]
        output[2 + i] = recent_repeats / window
    output[5] = np.log1p(gap)
    output[6] = gap == 0


@numba.njit(cache=True, nogil=True)
def _build_feature_matrix(
    cumulative_repeats: IntArray, first_event: IntArray, batch_start: IntArray, gap: FloatArray
) -> FloatArray:
    """Return the matrix (event, feature) that `fill_novelty_features` gives for each event."""
    matrix = np.empty((len(first_event), len(NOVELTY_FEATURES)))
    for i in range(len(first_event)):
        fill_novelty_features(cumulative_repeats, first_event[i], batch_start[i], gap[i], matrix[i])
    return matrix


def compute_median_gap(events: EventSource) -> float:
    """Return the median positive time between a person's consecutive events, or 1 if none is."""
    history = events.history
    gaps = np.diff(history.time)[(np.diff(history.person) == 0) & events.is_included[1:]]
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0


def build_novelty_data(events: EventSource) -> ChoiceData:
    """Return one binary choice (repeat or new) for each event with a non-empty history.

    Features that are collinear with earlier ones are dropped.
    """
    history = events.history
    first_event = history.person_offsets[history.person]
    has_history: BoolArray = events.is_included & (history.batch_start > first_event)
    batch_start = history.batch_start[has_history]
    event_indices = np.flatnonzero(has_history)

    gap = (history.time[batch_start] - history.time[batch_start - 1]) / compute_median_gap(events)
    cumulative_repeats = np.append(0, np.cumsum(history.is_repeat))
    x = _build_feature_matrix(cumulative_repeats, first_event[has_history], batch_start, gap)
    x = np.column_stack([np.ones(len(x)), x])

    basis = ColumnBasis(x, x.T @ x / len(x))
    names = [
        name
        for column, name in enumerate((INTERCEPT, *NOVELTY_FEATURES))
        if basis.try_add_column(column)
    ]

    table = pd.DataFrame(x[:, basis.column_indices[1:]], columns=names[1:])
    table = table.assign(
        person=events.persons[history.person[event_indices]],
        repeat=history.is_repeat[event_indices],
    )
    table[EVENT_COLUMN] = event_indices - first_event[event_indices] + 1
    return ChoiceData.from_picks(table, person="person", item=EVENT_COLUMN, picked="repeat")


class NoveltyModel:
    """The Laplace approximation to the novelty logit's posterior, under the default prior.

    Attributes
    ----------
    median_gap
        The unit of time of the `log_gap` feature.
    """

    def __init__(self, events: EventSource) -> None:
        data = build_novelty_data(events)
        design = FormulaEncoder.fit_transform(
            "columns('*')" if data.attributes else "1", data, None
        )[1]
        mode = fit_penalized_mnl(Likelihood.from_design(design, is_panel=False))
        prior_precision = compute_prior_precision(design)

        self._covariance = np.linalg.inv(mode.information[0] + prior_precision)
        self._mean = pd.Series(mode.mean[0], design.terms)
        self.median_gap = compute_median_gap(events)

    def build_summary(self) -> pd.DataFrame:
        """Return the estimate and standard error of each coefficient."""
        return pd.DataFrame({"estimate": self._mean, "se": np.sqrt(np.diag(self._covariance))})

    def draw_coefficients(self, rng: np.random.Generator) -> FloatArray:
        """Draw the intercept and then one coefficient per feature, with 0 for a dropped feature."""
        cholesky_factor = np.linalg.cholesky(self._covariance)
        coef = self._mean + cholesky_factor @ rng.normal(size=len(self._mean))
        return np.asarray(coef.reindex([INTERCEPT, *NOVELTY_FEATURES], fill_value=0))
