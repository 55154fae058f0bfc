"""The model of venue choice by distance, distance rank and venue quality."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.sampled.trips import DISTANCE_COLUMN, DISTANCE_RANK_COLUMN, TripSource
from choicezoo.design import formula
from choicezoo.design.design_matrix import DesignMatrix, LookupAxes
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.encoders.lookups import TripEncoder, get_required_source
from choicezoo.models.item_effects_base import (
    LookupModel,
    format_bucket_labels,
    get_lookup_axes,
    make_curve_spec,
)
from choicezoo.parameters.curves import ConstantCurve, RandomWalkCurve, WeightTable
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.spec import ParameterSpec
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import make_unknown_name_error

type CurveForm = Literal["lognormal", "bucketed"] | None

_CURVE_FORMS = ("lognormal", "bucketed", None)
_CURVE_GRID_SIZE = 50  # points at which a lognormal curve is tabulated
_CURVE_DESCRIPTIONS = {
    DISTANCE_COLUMN: "The log of a venue's relative weight at that distance.",
    DISTANCE_RANK_COLUMN: "The log of a venue's relative weight at that rank in distance.",
}


def get_lognormal_terms(column: str) -> tuple[str, str]:
    """Return the formula terms of a lognormal curve: the log of `column`, and its square."""
    return f"np.log({column})", f"I(np.log({column}) ** 2)"


@dataclass(frozen=True, eq=False)
class GeographicChoice(LookupModel):
    """Model of venue choice by distance, distance rank and venue quality.

    A venue is chosen with probability proportional to
    ``exp(quality) * f(distance) * g(rank)``, where ``rank`` is 1 plus the number of nearer venues.
    The data come from ``ChoiceData.from_trips``.

    Parameters
    ----------
    utility : str, default "1"
        Formula of additional terms, such as ``"stars + cuisine"``. The default adds none.
    base : hashable, optional
        Label of the reference alternative, if the utility has the term ``alt``.
    priors : dict, optional
        PreliZ priors of ``coef`` and ``quality_sd``, by variable name. The other variables always
        have their default priors.
    quality : bool, default True
        Whether each venue has a log quality, ``quality(item)``, which is normal with mean 0 and
        standard deviation ``quality_sd``.
    distance : {"lognormal", "bucketed", None}, default "lognormal"
        Functional form of ``f``. ``"lognormal"`` adds the log distance and its square to the terms
        of ``coef``. ``"bucketed"`` adds ``distance_effect``, a log weight per distance bucket.
        None omits the effect.
    rank : {"lognormal", "bucketed", None}, default "lognormal"
        Functional form of ``g``, as for ``distance``. ``"bucketed"`` adds ``rank_effect``.

    References
    ----------
    Kumar, R., Mahdian, M., Pang, B., Tomkins, A. and Vassilvitskii, S. (2015). Driven by food.
    *Proceedings of WSDM 2015*.

    Examples
    --------
    >>> import choicezoo as cz
    >>> trips, venues = cz.datasets.dinners(trips=300, venues=30, random_seed=0)
    >>> data = cz.ChoiceData.from_trips(
    ...     trips, venue="venue", origin=("from_lat", "from_lon"), venues=venues
    ... )
    >>> estimate = cz.GeographicChoice(rank=None).estimate(data)
    >>> estimate.params["quality"].shape
    (30,)
    """

    utility: str = "1"
    _: KW_ONLY
    distance: CurveForm = "lognormal"
    rank: CurveForm = "lognormal"

    def __post_init__(self) -> None:
        for name, form in self._curve_forms.items():
            if form not in _CURVE_FORMS:
                raise make_unknown_name_error("form", form, _CURVE_FORMS, f"{name}=")
        super().__post_init__()

    @property
    def _curve_forms(self) -> dict[str, CurveForm]:
        """Functional form of each curve, by column name."""
        return {DISTANCE_COLUMN: self.distance, DISTANCE_RANK_COLUMN: self.rank}

    def _get_curve_names(self, form: CurveForm) -> list[str]:
        """Return the names of the curves that have the functional form `form`."""
        return [name for name, curve_form in self._curve_forms.items() if curve_form == form]

    @property
    def _formula(self) -> str:
        """The terms of the lognormal curves, followed by `utility`."""
        curve_terms = [
            term
            for name in self._get_curve_names("lognormal")
            for term in get_lognormal_terms(name)
        ]
        return " + ".join([*curve_terms, self._fixed_utility])

    def _create_parameter_specs(self) -> list[ParameterSpec]:
        has_terms = formula.parse_utility(self._formula)[1]
        coef_specs = super()._create_parameter_specs() if has_terms else []
        curve_specs = [
            make_curve_spec(f"{name}_effect", f"{name}_bucket", _CURVE_DESCRIPTIONS[name])
            for name in self._get_curve_names("bucketed")
        ]
        return [*coef_specs, *curve_specs, *self._quality_specs]

    def _encode_data(self, data: ChoiceData) -> tuple[FormulaEncoder, DesignMatrix]:
        # Raises unless the data are trips.
        get_required_source(data, TripSource, "GeographicChoice")
        formula_encoder, design = FormulaEncoder.fit_transform(
            self._formula, data, self.base, require_terms="coef" in self.variable_dims
        )
        is_bucketed = (form == "bucketed" for form in self._curve_forms.values())
        encoder = TripEncoder.from_encoder(formula_encoder, data, self.quality, *is_bucketed)
        return encoder, encoder.add_lookups(design, data)

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        edges = dict(zip(self._curve_forms, get_lookup_axes(design).edges, strict=True))
        bucket_coords = {
            f"{name}_bucket": format_bucket_labels(
                edges[name], is_integer=name == DISTANCE_RANK_COLUMN
            )
            for name in self._get_curve_names("bucketed")
        }
        return super()._get_coords(design) | bucket_coords

    def _create_weight_table(self, axes: LookupAxes) -> WeightTable:
        distance_curve, rank_curve = (
            RandomWalkCurve(edges, f"{name}_effect", reference_index)
            if form == "bucketed"
            else ConstantCurve(edges)
            for (name, form), edges, reference_index in zip(
                self._curve_forms.items(), axes.edges, axes.anchors, strict=True
            )
        )
        return WeightTable(distance_curve, rank_curve)

    def compute_curves(
        self, problem: Problem, distribution: MixingDistribution
    ) -> dict[str, pd.Series]:
        design = problem.design
        axis_log_weights = self._compute_axis_log_weights(distribution, design)
        coef = pd.Series(distribution.mean[0], design.terms)

        curves = {}
        for (name, form), edges, log_weights in zip(
            self._curve_forms.items(), get_lookup_axes(design).edges, axis_log_weights, strict=True
        ):
            if form == "bucketed":
                curves[name] = pd.Series(log_weights, edges)
            elif form == "lognormal":
                value_range = cast(TripEncoder, problem.encoder).ranges[name]
                grid = np.geomspace(*value_range, _CURVE_GRID_SIZE)
                log_weights = coef[list(get_lognormal_terms(name))] @ np.log(grid) ** [[1], [2]]
                curves[name] = pd.Series(log_weights - log_weights[0], grid)
        return curves
