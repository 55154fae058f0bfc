"""The base class of the geographic and repeat-consumption models.

Both have hierarchical item effects (`quality`), and a two-dimensional table of weights that is the
product of one curve along each axis.
"""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix, LookupAxes
from choicezoo.estimation.group_effects.lookups import estimate_with_lookups
from choicezoo.estimation.item_effects import estimate_item_effects, fit_item_effects_pilot
from choicezoo.estimation.point_estimate import PilotEstimate
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models.base import Model
from choicezoo.parameters.curves import WeightTable
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.spec import NONNEGATIVE, ParameterDict, ParameterSpec, PriorType
from choicezoo.problem.problem import MixingDistributionFactory
from choicezoo.pymc_model import item_effects as item_effect_variables
from choicezoo.pymc_model.coefficients import declare_coefficients
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.results.estimate import Estimate
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray, RandomSeed

_QUALITY_SD = ParameterSpec(
    "quality_sd",
    (),
    NONNEGATIVE,
    PriorType.DISTRIBUTION,
    description="How much the items differ in their baseline utility, as a standard deviation.",
)
_QUALITY = ParameterSpec("quality", ("item",), is_item_level=True)


def make_curve_spec(name: str, dim: str, description: str) -> ParameterSpec:
    """Return the spec of a curve's log weights, which are 0 in its reference bucket."""
    return ParameterSpec(name, (dim,), description=description, has_structural_zeros=True)


def get_lookup_axes(design: DesignMatrix) -> LookupAxes:
    """Return the items and bucket edges of a design matrix that has lookups."""
    assert design.lookups is not None
    return design.lookups.axes


def format_bucket_labels(edges: FloatArray, is_integer: bool = False) -> list[str]:
    """Label the buckets (edges[i - 1], edges[i]]. The last bucket is unbounded above."""
    upper_labels = [
        f"{edge:.0f}" if is_integer or edge >= 100 else f"{edge:.3g}" for edge in edges[:-1]
    ]
    lower_labels = (
        [f"{edge + 1:.0f}" for edge in [0, *edges[:-2]]]
        if is_integer
        else [None, *upper_labels[:-1]]
    )

    labels = []
    for lower, upper in zip(lower_labels, upper_labels, strict=True):
        if lower == upper:
            labels.append(upper)
        elif lower is None:
            labels.append(f"up to {upper}")
        else:
            labels.append(f"{lower} to {upper}")
    return [*labels, f"over {upper_labels[-1]}"]


@dataclass(frozen=True, eq=False)
class LookupModel(Model):
    """A logit model with item effects and a weight table. `quality` enables the item effects.

    The structural parameter vector holds the log quality of each fitted item, then that of an
    unseen item, then the cells of the weight table.
    """

    _: KW_ONLY
    quality: bool = True
    wtp_space: None = field(default=None, init=False, repr=False)

    @abstractmethod
    def _create_weight_table(self, axes: LookupAxes) -> WeightTable:
        """Create the weight table, with one curve along each of `axes`."""

    @property
    def _quality_specs(self) -> list[ParameterSpec]:
        return [_QUALITY_SD, _QUALITY] if self.quality else []

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        return {"item": list(get_lookup_axes(design).items)} if self.quality else {}

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        return Likelihood.from_design(design, is_panel=False)

    def create_distribution_factory(self, design: DesignMatrix) -> MixingDistributionFactory:
        weight_table = self._create_weight_table(get_lookup_axes(design))

        def create_distribution(params: ParameterDict) -> MixingDistribution:
            # An unseen item gets log E[exp(quality)], which is quality_sd ** 2 / 2.
            item_effects = (
                np.append(params["quality"], params["quality_sd"] ** 2 / 2) if self.quality else [0]
            )
            coef = params["coef"] if design.terms else np.zeros(0)
            structural_parameters = np.append(item_effects, weight_table.compute_weights(params))
            return MixingDistribution(coef[None], structural_parameters=structural_parameters)

        return create_distribution

    def _draw_missing_params(
        self, params: ParameterDict, design: DesignMatrix, rng: np.random.Generator
    ) -> ParameterDict:
        if self.quality and "quality" not in params:
            params["quality"] = rng.normal(
                0, params["quality_sd"], len(get_lookup_axes(design).items)
            )
        return params

    def _declare_variables(self, context: ModelBuildContext) -> LikelihoodParameters:
        if not self.variable_dims:
            raise ValueError(
                "This model has no parameters to sample. Score it with estimate(data)."
            )

        design = context.design
        coef = pt.zeros((1, 1, 0))
        if design.terms:
            coef = declare_coefficients(context, self._coefficient_options.resolve_terms(design))
        item_effects = (
            item_effect_variables.declare_item_effects(context) if self.quality else pt.zeros(1)
        )
        cells = item_effect_variables.declare_table_weights(
            context, self._create_weight_table(get_lookup_axes(design)), self.variable_dims
        )
        return LikelihoodParameters(
            coef, structural_parameters=pt.concatenate([item_effects, cells])
        )

    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: None
    ) -> PilotEstimate:
        return fit_item_effects_pilot(
            likelihood, self._create_weight_table(get_lookup_axes(likelihood.design))
        )

    def estimate(self, data: ChoiceData, *, random_seed: RandomSeed = None) -> Estimate:
        """Find the posterior mode under the default priors, with the qualities integrated out.

        The estimator is variational EM, with a separate quadrature for each item's quality.

        Parameters
        ----------
        data : ChoiceData
            Trips or events with observed choices.
        random_seed : int or numpy.random.Generator, optional
            Unused, since the estimator is deterministic.

        Returns
        -------
        Estimate
            The coefficients, curves and qualities. With ``quality=True``, its log-likelihood is
            conditional on the qualities, so it has no AIC or BIC. If the utility has group terms,
            it integrates out the qualities together with their effects.
        """
        estimator = estimate_with_lookups if self._group_terms else estimate_item_effects
        return self._compute_estimate(
            data,
            lambda likelihood, _: estimator(
                likelihood, self._create_weight_table(get_lookup_axes(likelihood.design))
            ),
        )

    def _compute_axis_log_weights(
        self, distribution: MixingDistribution, design: DesignMatrix
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log weights along each axis, at the reference bucket of the other axis."""
        axes = get_lookup_axes(design)
        cell_count = len(axes.row_edges) * len(axes.column_edges)
        cells = distribution.structural_parameters[len(axes.items) + 1 :][:cell_count]
        log_weights = np.log(cells + TINY).reshape(len(axes.row_edges), -1)
        return log_weights[:, axes.anchors[1]], log_weights[axes.anchors[0]]
