"""The base class of all models: its public methods, and the hooks that subclasses implement.

The steps that the methods run are in `workflow`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.fixed_columns import FIXED_COLUMNS_KEY, FixedColumnEncoder
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.group_terms import GroupTerm, split_group_terms
from choicezoo.design.robust_moments import PRIOR_VERSION
from choicezoo.diagnostics.predictive_check import ColumnNames
from choicezoo.estimation.partitioned_newton import PartitionedObjectiveSpec
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.likelihood.catalog.factored import FactoredParameters
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models import workflow
from choicezoo.models.display import ModelReprMixin
from choicezoo.models.options import CoefficientOptions, copy_argument
from choicezoo.models.validation import has_person_weights
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.parameters.spec import ParameterDict, ParameterSpec, ParameterSpecs, PriorType
from choicezoo.problem.problem import (
    MixingDistributionFactory,
    Problem,
    ReplicatedStatistics,
    VariableDims,
)
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.pymc_model.priors import Priors, validate_priors
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.typing import RandomSeed


@dataclass(frozen=True, eq=False, repr=False)
class Model(ModelReprMixin, ABC):
    """Abstract base class of all choice models.

    A model is an immutable specification that holds no data. ``fit`` samples its posterior,
    ``estimate`` computes a point estimate, ``build`` returns the PyMC model, and ``simulate``
    draws choices from given parameters.

    Parameters
    ----------
    utility : str
        Formula of the systematic utility, such as ``"alt + time + cost"``. The term ``alt``
        adds alternative-specific constants.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Priors by variable name, in the units of the data. A value is a PreliZ distribution or a
        dict of distributions by label. Omitted variables keep their default priors.
    wtp_space : str, optional
        Name of the price term. If given, the other coefficients are parameterized as
        willingness to pay, in units of that term.
    """

    utility: str
    _: KW_ONLY
    base: Any = None
    priors: Priors | None = None
    wtp_space: str | None = None
    estimate_class: ClassVar[type[Estimate]] = Estimate

    def __post_init__(self) -> None:
        split_group_terms(self.utility)  # validates it
        for field in fields(self):
            if field.name in ("random", "covariates"):
                object.__setattr__(self, field.name, copy_argument(getattr(self, field.name)))
        self._coefficient_options.validate()
        object.__setattr__(self, "priors", validate_priors(self.priors, self._prior_specs))

    @property
    def _fixed_utility(self) -> str:
        """The utility without its group terms."""
        return split_group_terms(self.utility)[0]

    @property
    def _group_terms(self) -> tuple[GroupTerm, ...]:
        """The group terms of the utility, such as (1 | item)."""
        return split_group_terms(self.utility)[1]

    @property
    def _has_group_effect_pilot(self) -> bool:
        """Whether `_fit_pilot` estimates the group parameters. Otherwise it gets them as fixed."""
        return False

    @property
    def _prior_specs(self) -> ParameterSpecs:
        """The spec of each valid key of `priors`."""
        return {
            name: spec
            for name, spec in self.parameter_specs.items()
            if spec.prior_type is not PriorType.NONE
        }

    @property
    def _coefficient_options(self) -> CoefficientOptions:
        """Options that determine how the coefficients are parameterized and how they vary."""
        return CoefficientOptions(wtp_space=self.wtp_space)

    def _get_sampler_defaults(self, design: DesignMatrix) -> SamplerConfig:
        """Return the default sampler settings for `design`."""
        return SamplerConfig()

    def _create_parameter_specs(self) -> list[ParameterSpec]:
        """Describe the population-level variables, in the order in which summaries list them."""
        return self._coefficient_options.create_parameter_specs()

    @property
    def parameter_specs(self) -> ParameterSpecs:
        """Description of each population-level variable, by name."""
        group_specs = [GROUP_SD, GROUP_EFFECT] if self._group_terms else []
        return {spec.name: spec for spec in (*self._create_parameter_specs(), *group_specs)}

    @property
    def variable_dims(self) -> VariableDims:
        """Dimension names of each population-level variable of the posterior."""
        specs = self.parameter_specs.values()
        return {spec.name: spec.dims for spec in specs if not spec.is_absent_from_posterior}

    @property
    def component_dim(self) -> str | None:
        """Name of the dimension of the mixture components, such as "segment", or None."""
        return next(iter(self._coefficient_options.component_dims), None)

    @property
    def has_component_subsets(self) -> bool:
        """Whether a person holds a subset of the components, and not exactly one of them."""
        return self._coefficient_options.has_component_subsets

    @property
    def has_shared_deviations(self) -> bool:
        """Whether a person's deviation from the means is the same for all of their components."""
        return False

    @abstractmethod
    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        """Create the likelihood of the choices in `design`."""

    def create_distribution_factory(self, design: DesignMatrix) -> MixingDistributionFactory:
        """Create the function that maps population-level variables to a mixing distribution."""
        return self._coefficient_options.resolve_terms(design).to_distribution

    def _validate_params(self, params: ParameterDict, design: DesignMatrix) -> ParameterDict:
        """Validate user-supplied `params`, and add the variables that derive from them."""
        return self._coefficient_options.resolve_terms(design).add_latent_moments(
            params, design.terms
        )

    def _draw_missing_params(
        self, params: ParameterDict, design: DesignMatrix, rng: np.random.Generator
    ) -> ParameterDict:
        """Return `params` with random values for the optional variables that it omits."""
        return params

    def _parse_params(
        self, params: Mapping[Any, Any], problem: Problem, seed: RandomSeed = None
    ) -> MixingDistribution:
        """Convert user-supplied `params` to a mixing distribution for `problem`."""
        return workflow.parse_mixing_distribution(self, params, problem, seed)

    @abstractmethod
    def _declare_variables(
        self, context: ModelBuildContext
    ) -> LikelihoodParameters | FactoredParameters:
        """Add the variables to the current PyMC model, and return the likelihood's inputs."""

    @abstractmethod
    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: Any
    ) -> PilotEstimate:
        """Compute the pilot estimate that initializes the sampler, from `start` unless None."""

    @abstractmethod
    def estimate(self, data: ChoiceData, *, random_seed: RandomSeed = None) -> Estimate:
        """Compute a point estimate of the parameters.

        No PyMC model is compiled, and ``priors`` do not enter the objective. Each model class
        documents its estimator and any further arguments.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        random_seed : int or numpy.random.Generator, optional
            Seed of the random starts and simulation draws, if the estimator uses any.

        Returns
        -------
        Estimate
            The estimated parameters, with standard errors if the estimator provides them.

        Warns
        -----
        ConvergenceWarning
            If the estimator does not converge, or a segment or taste is redundant.
        SeparationWarning
            If the estimator fails because a term predicts some choices perfectly.

        See Also
        --------
        fit : Sample the posterior distribution.
        """

    def _get_partitioned_objective(self, starts: int | None) -> PartitionedObjectiveSpec | None:
        """Return the objective for partitioned data, or None if it is no sum over partitions."""
        return None

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        """Return the coordinate labels of the model-specific dimensions."""
        return {}

    def _resolve_defaults(self, design: DesignMatrix) -> Self:
        """Return the model that results hold: one with any defaults that `design` decides."""
        return self

    def _validate_data(self, data: ChoiceData, design: DesignMatrix) -> None:
        """Raise ValueError if the model cannot be estimated from `data`."""
        return

    def _encode_data(self, data: ChoiceData) -> tuple[FormulaEncoder, DesignMatrix]:
        """Fit the formula encoder to `data`, and return it with the design matrix."""
        return FormulaEncoder.fit_transform(self._fixed_utility, data, self.base)

    def _create_problem(
        self, data: ChoiceData, *, for_estimation: bool = True, prior_version: int = PRIOR_VERSION
    ) -> Problem:
        """Encode `data` and bind the model to it."""
        return workflow.create_problem(
            self, data, for_estimation=for_estimation, prior_version=prior_version
        )

    def _build_pymc_model(
        self,
        problem: Problem,
        pilot: PilotEstimate | None,
        thread_count: int = 1,
        fitted_design: DesignMatrix | None = None,
    ) -> tuple[pm.Model, ModelBuildContext]:
        """Build the PyMC model, and return it with its build context."""
        return workflow.build_pymc_model(self, problem, pilot, thread_count, fitted_design)

    def _compute_estimate(
        self,
        data: ChoiceData,
        estimator: Callable[[Likelihood, RandomCoefficientSpec], PointEstimate],
    ) -> Estimate:
        """Encode `data`, and run `estimator` on its likelihood and random coefficient spec."""
        problem = self._create_problem(data)
        return self._run_estimator(
            problem,
            lambda likelihood: estimator(
                likelihood, self._coefficient_options.resolve_terms(likelihood.design)
            ),
        )

    def _run_estimator(
        self, problem: Problem, estimator: Callable[[Likelihood], PointEstimate]
    ) -> Estimate:
        """Run `estimator` on the likelihood of `problem`, and issue its diagnostics as warnings."""
        return workflow.run_estimator(self, problem, estimator)

    def check(self, data: ChoiceData) -> None:
        """Validate data for this model without fitting it.

        This raises the errors and issues the warnings that ``fit`` would before sampling.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.

        Raises
        ------
        ValueError
            If the formula cannot be evaluated on ``data``, or the data do not identify the model.

        Warns
        -----
        SeparationWarning
            If a term predicts some choices perfectly.
        ConvergenceWarning
            If a coefficient's MNL estimate has a sign that its mixing distribution excludes.
        ItemPopularityWarning
            If the items differ in popularity beyond their attributes, which needs ``(1 | item)``.
        IdentificationWarning
            If a term from ``columns(...)`` is constant or collinear, and is therefore omitted.
        """
        workflow.warn_of_data_problems(self, self._create_problem(data))

    def get_terms(self, data: ChoiceData) -> list[str]:
        """Return the names of the model's terms on ``data``, without fitting it.

        They label the dimension ``term`` of every result, and are the names that ``priors``,
        ``random`` and ``params`` accept.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks. Observed choices are not required.

        Returns
        -------
        list of str
            The name of each term, in the order of the coefficients.

        Raises
        ------
        ValueError
            If the formula cannot be evaluated on ``data``.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice=None, alt="mode", task="trip", person="person"
        ... )
        >>> cz.MNL("alt + time + cost", base="car").get_terms(data)
        ['alt[bus]', 'alt[rail]', 'time', 'cost']
        """
        validate_choice_data(data)
        _, design = self._encode_data(data)
        return list(design.terms)

    def get_posterior_diagnostics(self, posterior: xr.Dataset) -> Diagnostics:
        """Return the model-specific checks that `posterior` fails."""
        if self.wtp_space is None:
            return ()

        price_coef = posterior["coef"].sel(term=self.wtp_space)
        sample_dims = ("chain", "draw")
        changes_sign = (price_coef.min(sample_dims) < 0) & (price_coef.max(sample_dims) > 0)
        if not changes_sign.any():
            return ()
        diagnostic = Diagnostic.from_failure(
            "price",
            f"The coefficient of {self.wtp_space!r} may be 0, so the willingness to pay for the "
            "other terms has no mean.",
            "Read its quantiles from wtp(), or omit wtp_space=.",
        )
        return (diagnostic,)

    def restore_problem(
        self, data: ChoiceData, encoder_state: dict[str, Any], prior_version: int
    ) -> Problem:
        """Recreate the problem of a saved result from its data and its stored encoder state."""
        if FIXED_COLUMNS_KEY in encoder_state:
            encoder, design = FixedColumnEncoder.from_columns(
                self.utility, data, self.base, encoder_state[FIXED_COLUMNS_KEY]
            )
            return workflow.create_problem_from_design(
                self, data, encoder, design, prior_version=prior_version
            )
        return self._create_problem(data, for_estimation=False, prior_version=prior_version)

    def prior_ppc(
        self,
        data: ChoiceData,
        *,
        by: ColumnNames = (),
        along: ColumnNames | None = None,
        draws: int = 500,
        random_seed: RandomSeed = 0,
    ) -> pd.DataFrame:
        """Run a prior predictive check.

        Statistics of the observed choices are compared with those of choices simulated from the
        prior.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        by : str or sequence of str, default ()
            Columns by which to group the choice shares.
        along : str or sequence of str, optional
            Numeric columns along which to bin the choice shares. The default is the numeric
            terms of the utility.
        draws : int, default 500
            Number of prior draws, from 100 to 10,000. One data set is simulated from each.
        random_seed : int or numpy.random.Generator, default 0
            Seed of the prior draws and the simulated choices.

        Returns
        -------
        pandas.DataFrame
            One row per statistic, with the same columns as the ``ppc`` method of a result. The
            calibration check is omitted.
        """
        return workflow.run_prior_predictive_check(
            self, data, by=by, along=along, draws=draws, random_seed=random_seed
        )

    def build(self, data: ChoiceData) -> pm.Model:
        """Build the PyMC model, with the priors and the likelihood that ``fit`` uses.

        Use it to add variables, to intervene with ``pm.do``, or to call ``pm.sample`` directly.
        Sampling it skips the pilot estimate, the relabeling and the diagnostics of ``fit``.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks. Observed choices are optional.

        Returns
        -------
        pymc.Model
            A model with the population-level variables in the units of the data, and the observed
            variable ``choice``.

        Raises
        ------
        ValueError
            If the model has random coefficients and ``data`` has survey weights.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> pymc_model = cz.MNL("time + cost").build(data)
        >>> pymc_model.coords["term"]
        ('time', 'cost')
        """
        has_choices = isinstance(data, ChoiceData) and data.tasks.chosen is not None
        return self.build_from_problem(self._create_problem(data, for_estimation=has_choices))

    def build_from_problem(
        self, problem: Problem, fitted_design: DesignMatrix | None = None
    ) -> pm.Model:
        """Build the PyMC model of `problem`, with priors scaled by `fitted_design` if given."""
        if has_person_weights(problem) and self._coefficient_options.has_random_coefficients:
            raise ValueError(
                "A survey weight multiplies a person's marginal log-likelihood, which over random "
                "coefficients is simulated around a pilot estimate that build() does not make. "
                "Use fit(data), or build on data without weight=."
            )
        return self._build_pymc_model(problem, None, fitted_design=fitted_design)[0]

    def fit(
        self,
        data: ChoiceData,
        *,
        method: Literal["nuts", "laplace"] = "nuts",
        draws: int | None = None,
        tune: int | None = None,
        chains: int | None = None,
        random_seed: RandomSeed = None,
        progressbar: bool | str = True,
        start: Mapping[str, Any] | None = None,
        **sample_kwargs: Any,
    ) -> Fit:
        """Sample the posterior distribution, and run the convergence diagnostics.

        A fast pilot estimate initializes and preconditions the sampler. For models with segments
        or tastes, the pilot runs from many starting points, each local optimum with
        non-negligible posterior mass is sampled by separate chains, and the draws are relabeled
        to remove label switching.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        method : {"nuts", "laplace"}, default "nuts"
            Sampling method. ``"laplace"``, for large data, draws from the normal approximation at
            the posterior mode and checks its accuracy. It does not support models with
            individual-level coefficients or item effects.
        draws : int, optional
            Number of draws per chain. The default is 1,000 for most models, and 250 with
            ``method="laplace"``.
        tune : int, optional
            Number of tuning steps per chain. The default is 400, and 100 to 200 for models with
            individual-level coefficients.
        chains : int, optional
            Number of chains. The default is 4.
        random_seed : int or numpy.random.Generator, optional
            Seed of the pilot estimate and the sampler.
        progressbar : bool or str, default True
            Whether to show a progress bar, or its style as in ``pm.sample``.
        start : mapping, optional
            Parameter values, in the format of ``simulate``, from which to run a single pilot
            estimate. Only the optimum that it reaches is sampled. Only models with segments or
            tastes accept it.
        **sample_kwargs
            Further arguments of ``pm.sample``, such as ``target_accept`` or ``cores``.
            ``var_names`` is extended with the variables that the result requires.

        Returns
        -------
        Fit
            The posterior draws, with methods for summaries, diagnostics and predictions.

        Raises
        ------
        ValueError
            If ``data`` has no choices or does not identify the model, or if the draws would
            exceed the size limits.

        Warns
        -----
        ConvergenceWarning
            If a check of ``Fit.diagnose`` fails. The message gives each finding and its remedy.
        SeparationWarning
            If a term predicts some choices perfectly.
        ItemPopularityWarning
            If the items differ in popularity beyond their attributes, which needs ``(1 | item)``.

        See Also
        --------
        estimate : Compute a point estimate, usually within seconds.
        build : Return the PyMC model without sampling it.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> fit = cz.MNL("alt + time + cost").fit(data, random_seed=0, progressbar=False)
        >>> fit.idata["posterior"]["coef"].dims
        ('chain', 'draw', 'term')
        """
        return workflow.fit_posterior(
            self,
            data,
            method=method,
            draws=draws,
            tune=tune,
            chains=chains,
            random_seed=random_seed,
            progressbar=progressbar,
            start=start,
            sample_kwargs=sample_kwargs,
        )

    def refit_posterior(
        self,
        problem: Problem,
        config: SamplerConfig,
        starts: list[MixingDistribution],
        rng: np.random.Generator,
    ) -> xr.DataTree:
        """Sample the posterior of `problem` from each of `starts`, without a progress bar."""
        return workflow.refit_posterior(self, problem, config, starts, rng)

    def simulate(
        self,
        data: ChoiceData,
        params: Mapping[Any, Any],
        *,
        random_seed: RandomSeed = None,
        **options: Any,
    ) -> ChoiceData:
        """Simulate choices from given parameter values.

        Each person's coefficients, segment and tastes are drawn anew from the population
        distribution that ``params`` defines.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks. Observed choices are not required.
        params : mapping or xarray.Dataset
            Value of each population-level variable, by name. A value is an array, a labeled
            array, or a dict by term or nest. The ``params`` of an ``Estimate`` are accepted.
            The effect of each level that ``group_effect`` omits is drawn with ``group_sd``.
        random_seed : int or numpy.random.Generator, optional
            Seed of the simulation.
        **options
            Model-specific options. ``RepeatChoice`` accepts ``session``, the time gap that ends a
            session, and then simulates the event times too.

        Returns
        -------
        ChoiceData
            The tasks of ``data`` with simulated choices.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> model = cz.MNL("time + cost")
        >>> params = {"coef": {"time": -0.1, "cost": -0.5}}
        >>> simulated = model.simulate(data, params, random_seed=0)
        >>> model.estimate(simulated).params["coef"].round(1).values.tolist()
        [-0.1, -0.5]
        """
        problem = self._create_problem(data, for_estimation=False)
        rng = np.random.default_rng(random_seed)
        distribution = self._parse_params(params, problem, rng)
        return self.simulate_choices(problem, distribution, data, rng, **options)

    def simulate_choices(
        self,
        problem: Problem,
        distribution: MixingDistribution,
        data: ChoiceData,
        rng: np.random.Generator,
    ) -> ChoiceData:
        """Return the tasks of `data` with choices by new persons drawn from `distribution`.

        If `data` lists a sample of the alternatives, each choice is made from the full choice set,
        and the alternatives are then sampled again.
        """
        return workflow.simulate_choices(self, problem, distribution, data, rng)

    def get_predictive_checks(
        self, problem: Problem, distributions: list[MixingDistribution], rng: np.random.Generator
    ) -> list[ReplicatedStatistics]:
        """Return the model-specific predictive checks, with one replicate per distribution."""
        return []

    def compute_curves(
        self, problem: Problem, distribution: MixingDistribution
    ) -> dict[str, pd.Series]:
        """Compute the log weight along each covariate that has a curve, by curve name."""
        return {}
