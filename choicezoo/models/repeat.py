"""The repeat-consumption model: which previously consumed item a person consumes again."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.sampled.events import EventSource
from choicezoo.design.design_matrix import DesignMatrix, LookupAxes
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.encoders.lookups import EventEncoder, get_required_source
from choicezoo.models.item_effects_base import (
    LookupModel,
    format_bucket_labels,
    get_lookup_axes,
    make_curve_spec,
)
from choicezoo.parameters.curves import (
    ConstantCurve,
    PowerLawCutoffCurve,
    RandomWalkCurve,
    WeightCurve,
    WeightTable,
)
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.spec import NONNEGATIVE, ParameterSpec
from choicezoo.problem.problem import Problem, ReplicatedStatistics
from choicezoo.sequences import simulation, statistics
from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.validation import validate_integer

MAX_WINDOW_LAGS = 1000
_RECENCY_FORMS = ("free", "pleco", "flat", None)
_RECENCY_EFFECT = make_curve_spec(
    "recency_effect", "lag", "The log of a past event's relative weight, that many events later."
)
_ELAPSED_EFFECT = make_curve_spec(
    "elapsed_effect", "elapsed", "The log of a past event's relative weight, after that much time."
)
_POWER_LAW_CUTOFF_SPECS = (
    ParameterSpec("recency_power"),
    ParameterSpec("recency_offset", support=NONNEGATIVE),
    ParameterSpec("recency_cutoff"),
    ParameterSpec("recency_tail"),
)


@dataclass(frozen=True, eq=False)
class RepeatChoice(LookupModel):
    """Model of repeat consumption by recency, item quality and elapsed time.

    A repeat copies one of the person's past events, with probability proportional to
    ``w(lag) * exp(quality) * T(elapsed)``. Here ``lag`` is the number of events since that event,
    and ``elapsed`` is the time since it. The data come from ``ChoiceData.from_events``.

    Parameters
    ----------
    base : None
        Must be omitted, since the model has no alternative-specific constants.
    priors : dict, optional
        PreliZ prior of ``quality_sd``, under that key. The other variables always have their
        default priors.
    quality : bool, default True
        Whether each item has a log quality, ``quality(item)``, which is normal with mean 0 and
        standard deviation ``quality_sd``.
    recency : {"free", "pleco", "flat", None}, default "free"
        Functional form of ``w``. ``"free"`` has one log weight per lag, ``recency_effect(lag)``.
        ``"pleco"`` is a power law with an exponential cutoff. ``"flat"`` weights all past events
        equally, and None weights each previously consumed item once.
    window : int, default 50
        Number of lags that have separate weights, from 2 to 1,000. All older events share one
        weight.
    time : bool, default True
        Whether to include ``T``, as the variable ``elapsed_effect(elapsed)``. It requires events
        with times.

    References
    ----------
    Benson, A. R., Kumar, R. and Tomkins, A. (2016). Modeling user consumption sequences.

    Examples
    --------
    >>> import choicezoo as cz
    >>> plays = cz.datasets.listening(persons=20, events=60, songs=40, random_seed=0)
    >>> data = cz.ChoiceData.from_events(plays, person="listener", item="song", time="minute")
    >>> estimate = cz.RepeatChoice(window=3, time=False).estimate(data)
    >>> estimate.params["lag"].values.tolist()
    ['1', '2', '3', 'over 3']
    """

    utility: str = field(default="1", init=False, repr=False)
    _: KW_ONLY
    recency: Literal["free", "pleco", "flat"] | None = "free"
    window: int = 50
    time: bool = True

    def __post_init__(self) -> None:
        if self.base is not None:
            raise ValueError(
                f"base={self.base!r} has no effect, since RepeatChoice has no alternative-specific "
                "constants. Omit base=."
            )
        if self.recency not in _RECENCY_FORMS:
            raise make_unknown_name_error("form", self.recency, _RECENCY_FORMS, "recency=")
        validate_integer("window", self.window, 2, MAX_WINDOW_LAGS)
        super().__post_init__()

    def _create_parameter_specs(self) -> list[ParameterSpec]:
        specs = []
        if self.recency == "free":
            specs.append(_RECENCY_EFFECT)
        elif self.recency == "pleco":
            specs.extend(_POWER_LAW_CUTOFF_SPECS)
        if self.time:
            specs.append(_ELAPSED_EFFECT)
        return [*specs, *self._quality_specs]

    def _encode_data(self, data: ChoiceData) -> tuple[FormulaEncoder, DesignMatrix]:
        if get_required_source(data, EventSource, "RepeatChoice").time is None and self.time:
            raise ValueError(
                "These events have no times. Pass time= to from_events, or time=False here."
            )

        formula_encoder, design = FormulaEncoder.fit_transform("1", data, None, require_terms=False)
        has_recency = self.recency is not None
        window = self.window if has_recency else 0
        encoder = EventEncoder.from_encoder(
            formula_encoder, data, self.quality, window, has_recency, self.time
        )
        return encoder, encoder.add_lookups(design, data)

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        axes = get_lookup_axes(design)
        coords = super()._get_coords(design)
        if self.recency == "free":
            coords["lag"] = format_bucket_labels(axes.row_edges, is_integer=True)
        if self.time:
            coords["elapsed"] = format_bucket_labels(axes.column_edges)
        return coords

    def _create_weight_table(self, axes: LookupAxes) -> WeightTable:
        recency_curves: dict[Any, WeightCurve] = {
            "free": RandomWalkCurve(axes.row_edges, "recency_effect"),
            "pleco": PowerLawCutoffCurve(axes.row_edges),
        }
        elapsed_curve = (
            RandomWalkCurve(axes.column_edges, "elapsed_effect", axes.anchors[1])
            if self.time
            else ConstantCurve(axes.column_edges)
        )
        return WeightTable(
            recency_curves.get(self.recency, ConstantCurve(axes.row_edges)), elapsed_curve
        )

    def compute_curves(
        self, problem: Problem, distribution: MixingDistribution
    ) -> dict[str, pd.Series]:
        lag_log_weights, elapsed_log_weights = self._compute_axis_log_weights(
            distribution, problem.design
        )
        axes = get_lookup_axes(problem.design)

        curves = {}
        if self.recency in ("free", "pleco"):
            curves["lag"] = pd.Series(lag_log_weights, axes.row_edges)
        if self.time:
            curves["elapsed"] = pd.Series(elapsed_log_weights, axes.column_edges)
        return curves

    def _create_simulator(self, problem: Problem, data: ChoiceData) -> simulation.SequenceSimulator:
        """Create a simulator of sequences like those in `data`, fitted to `problem.data`."""
        fitted_events = get_required_source(problem.data, EventSource, "RepeatChoice")
        template_events = get_required_source(data, EventSource, "RepeatChoice")
        return simulation.SequenceSimulator(
            fitted_events,
            template_events,
            get_lookup_axes(problem.design),
            self.recency is not None,
        )

    def simulate_choices(
        self,
        problem: Problem,
        distribution: MixingDistribution,
        data: ChoiceData,
        rng: np.random.Generator,
        *,
        session: float | None = None,
    ) -> ChoiceData:
        """Simulate complete new sequences, with the same lengths as those in `data`.

        They keep the event times of `data`, unless `session` gives the time gap that ends a
        session. In that case the timing submodel simulates new times.
        """
        events = self._create_simulator(problem, data).simulate_events(distribution, rng, session)
        return ChoiceData.from_event_source(events, data.listed, rng)

    def get_predictive_checks(
        self, problem: Problem, distributions: list[MixingDistribution], rng: np.random.Generator
    ) -> list[ReplicatedStatistics]:
        simulator = self._create_simulator(problem, problem.data)
        return statistics.run_sequence_checks(simulator, distributions, rng)
