"""A model bound to its encoded data, and the protocol through which results access the model."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.group_effects import to_group_parameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.spec import ParameterDict, ParameterSpec, ParameterSpecs
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.typing import FloatArray, RandomSeed

type VariableDims = dict[str, tuple[str, ...]]  # dimension names by variable name
# A function from population-level variables to their mixing distribution.
type MixingDistributionFactory = Callable[[ParameterDict], MixingDistribution]


class ReplicatedStatistics(NamedTuple):
    """The observed and replicated statistics of one predictive check.

    Attributes
    ----------
    name
        Name of the check.
    labels
        Label of each statistic.
    observed
        Shape (1, statistic), or (replicate, statistic) if it depends on the replicate.
    replicated
        Shape (replicate, statistic).
    resolution
        Change in each statistic that a single choice causes.
    """

    name: str
    labels: Sequence[str]
    observed: FloatArray
    replicated: FloatArray
    resolution: FloatArray | float = 0.0


class ModelProtocol(Protocol):
    """The only interface through which results access a model."""

    @property
    def variable_dims(self) -> VariableDims:
        """Dimension names of each population-level variable of the posterior."""

    @property
    def parameter_specs(self) -> ParameterSpecs:
        """Description of each population-level variable, by name."""

    @property
    def component_dim(self) -> str | None:
        """Name of the dimension of the mixture components, such as "segment", or None."""

    @property
    def has_component_subsets(self) -> bool:
        """Whether a person holds a subset of the components, and not exactly one of them."""

    @property
    def has_shared_deviations(self) -> bool:
        """Whether a person's deviation from the means is the same for all of their components."""

    @property
    def wtp_space(self) -> str | None:
        """Name of the price term, if the model is in willingness-to-pay space."""

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        """Create the likelihood of the choices in `design`."""

    def create_distribution_factory(self, design: DesignMatrix) -> MixingDistributionFactory:
        """Create the function that maps population-level variables to a mixing distribution."""

    def estimate(self, data: ChoiceData, *, random_seed: RandomSeed = None) -> Any:
        """Compute a point estimate of the parameters."""

    def build_from_problem(
        self, problem: Problem, fitted_design: DesignMatrix | None = None
    ) -> pm.Model:
        """Build the PyMC model of `problem`, with priors scaled by `fitted_design` if given."""

    def refit_posterior(
        self,
        problem: Problem,
        config: SamplerConfig,
        starts: list[MixingDistribution],
        rng: np.random.Generator,
    ) -> xr.DataTree:
        """Sample the posterior of `problem` from each of `starts`, without a progress bar."""

    def simulate_choices(
        self,
        problem: Problem,
        distribution: MixingDistribution,
        data: ChoiceData,
        rng: np.random.Generator,
    ) -> ChoiceData:
        """Return the tasks of `data` with choices by new persons drawn from `distribution`."""

    def get_predictive_checks(
        self, problem: Problem, distributions: list[MixingDistribution], rng: np.random.Generator
    ) -> list[ReplicatedStatistics]:
        """Return the model-specific predictive checks, with one replicate per distribution."""

    def compute_curves(
        self, problem: Problem, distribution: MixingDistribution
    ) -> dict[str, pd.Series]:
        """Compute the log weight along each covariate that has a curve, by curve name."""

    def get_posterior_diagnostics(self, posterior: xr.Dataset) -> Diagnostics:
        """Return the model-specific checks that `posterior` fails."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A model bound to a data set.

    Attributes
    ----------
    model
        The model specification.
    data
        The choice data.
    encoder
        The encoder fitted to `data`, which transforms new data to the same terms.
    likelihood
        The likelihood of `data`, which holds its design matrix.
    coords
        Labels of each dimension of the population-level variables.
    """

    model: ModelProtocol
    data: ChoiceData
    encoder: FormulaEncoder
    likelihood: Likelihood
    coords: dict[str, list[Any]]

    @property
    def design(self) -> DesignMatrix:
        return self.likelihood.design

    @cached_property
    def distribution_factory(self) -> MixingDistributionFactory:
        """Function that maps population-level variables to a mixing distribution."""
        create_distribution = self.model.create_distribution_factory(self.design)
        if self.design.group_effects is None:
            return create_distribution

        def append_group_parameters(params: ParameterDict) -> MixingDistribution:
            distribution = create_distribution(params)
            values = np.append(distribution.structural_parameters, to_group_parameters(params))
            return distribution._replace(structural_parameters=values)

        return append_group_parameters

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached distribution factory: it may be a closure, and is rebuilt on demand."""
        return {name: value for name, value in vars(self).items() if name != "distribution_factory"}

    @cached_property
    def parameter_specs(self) -> ParameterSpecs:
        """Description of each population-level variable, by name."""
        return self.model.parameter_specs

    @property
    def component_dim(self) -> str | None:
        """The dimension that is subject to label switching, such as "segment", or None."""
        return self.model.component_dim

    @property
    def component_labels(self) -> list[Any]:
        """The labels of `component_dim`, which are empty if the model has no components."""
        return self.coords[self.component_dim] if self.component_dim else []

    @cached_property
    def has_component_subsets(self) -> bool:
        """Whether a person holds a subset of the components, and not exactly one of them."""
        return self.model.has_component_subsets

    @cached_property
    def class_incidence(self) -> FloatArray:
        """The 0/1 matrix (class, component) of the components that each latent class holds.

        A person is in exactly one latent class, which is a subset of the components or a single
        one. A model without components has one class.
        """
        if self.has_component_subsets:
            return self.likelihood.subset_membership
        return np.eye(len(self.component_labels) or 1)

    def compute_class_weights(self, parameters: LikelihoodParameters) -> FloatArray:
        """Return the weights (person, class), summed over each latent class's simulation draws."""
        weights = np.exp(parameters.log_weight)
        return np.asarray(weights.reshape(len(weights), len(self.class_incidence), -1).sum(axis=2))

    def get_variable_dims(self, variable_names: Container[str]) -> VariableDims:
        """Return the dimension names of the variables, with optional ones in `variable_names`."""
        return self.model.variable_dims | {
            name: spec.dims
            for name, spec in self.parameter_specs.items()
            if spec.is_absent_from_posterior and name in variable_names
        }

    def get_derived_labels(self, spec: ParameterSpec) -> list[Any]:
        """Return the labels of the last dimension of `spec` that another variable determines."""
        if spec.derived_from is None:
            return []
        return self.get_labels(self.parameter_specs[spec.derived_from].dims[-1])

    def get_labels(self, dim: str) -> list[Any]:
        """Return the labels of `dim`. A dimension with the suffix "_2" repeats its base's."""
        return self.coords[dim.removesuffix("_2")]

    def to_dataset(self, params: ParameterDict) -> xr.Dataset:
        """Return the population-level variables in `params` as a labeled dataset."""
        variables = {
            name: (dims, params[name]) for name, dims in self.get_variable_dims(params).items()
        }
        used_dims = [dim for dims, _ in variables.values() for dim in dims]
        return xr.Dataset(
            variables, {dim: self.get_labels(dim) for dim in used_dims} | self.center_coords
        )

    @property
    def center_coords(self) -> dict[str, Any]:
        """The coordinate "centre": the covariate values at which `coef` is the mean, if any."""
        center = self.design.person_covariates.covariate_means
        return {"centre": ("covariate", center)} if len(center) else {}
