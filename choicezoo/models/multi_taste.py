"""The multi-taste model of Liu and Dzyabura, with a smooth maximum over tastes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.estimation.multi_taste.fit import (
    estimate_by_cccp,
    estimate_by_imml,
    estimate_by_laplace_em,
    estimate_by_monte_carlo_em,
    fit_multi_taste_pilot,
)
from choicezoo.estimation.multi_taste.shared_search import (
    estimate_by_variational_inference,
    fit_shared_deviation_pilot,
)
from choicezoo.estimation.multi_taste.subset_em import compute_subset_weights
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.likelihood.catalog.factored import FactoredParameters
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.likelihood.numba.smooth_maximum import (
    build_full_subset_log_weights,
    build_subset_membership,
)
from choicezoo.models import validation
from choicezoo.models.base import Model
from choicezoo.models.options import CoefficientOptions, CovariatesArgument, make_share_spec
from choicezoo.parameters.class_membership import MembershipModel
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.shared_deviations import TASTE_SD, compute_deviation_moments
from choicezoo.parameters.spec import (
    PROBABILITY,
    ParameterDict,
    ParameterSpec,
    ParameterSpecs,
    PriorType,
)
from choicezoo.problem.problem import MixingDistributionFactory
from choicezoo.pymc_model.class_membership import (
    declare_membership_log_weights,
    declare_taste_share,
)
from choicezoo.pymc_model.coefficients import declare_person_coefficients
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.pymc_model.tastes import (
    declare_shared_deviations,
    declare_taste_means,
    declare_taste_sds,
)
from choicezoo.results.estimate import Estimate
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.utils.executors import ExecutorLike, use_executor
from choicezoo.utils.labels import format_values, make_unknown_name_error
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer

MAX_TASTES = 8  # the likelihood sums over subsets, so its cost doubles with each taste
_DEVIATION_STRUCTURES = ("auto", "by_taste", "shared")
_DEFAULT_START_COUNT = 12
_MAX_STARTS = 10_000
_DEFAULT_SIMULATION_DRAWS = 512
_MAX_SIMULATION_DRAWS = 100_000
_SURVEY_DRAW_COUNT = 2  # per person. In tastes x terms dimensions, more draws gain little.
_LARGE_MODEL_THRESHOLD = 100_000  # individual-level coefficients, above which chains are shorter
_LARGE_SUBSET_ROW_COUNT = 5_000_000  # the same for shared deviations, in rows times subsets
_MAX_MEMBERSHIP_PROBABILITY = 1 - 1e-15  # keeps log(1 - p) finite


@dataclass(frozen=True, eq=False)
class MultiTaste(Model):
    """Multi-taste model, in which a person values each alternative by their best-matching taste.

    A taste is a coefficient vector. A person holds taste ``k`` with probability ``membership[k]``,
    conditional on holding at least one, and has individual-level coefficients for it that are
    normal with mean ``coef[k]`` and standard deviation ``coef_sd[k]``. The utility of an
    alternative is a smooth maximum of its utilities ``V`` under the tastes that the person holds,
    ``temperature * log(sum(exp(V / temperature)))``. The variable ``share(taste)`` is the fraction
    of persons who hold each taste. On real picks, add item effects such as ``(1 | item)`` to the
    utility, which also makes a person's deviation from ``coef`` the same for all of their tastes.

    Parameters
    ----------
    utility : str
        Formula of the systematic utility, such as ``"alt + time + cost"``. The term ``alt``
        adds alternative-specific constants.
    tastes : int
        Number of tastes, from 1 to 8. The cost of the likelihood doubles with each taste.
    temperature : float, default 0.25
        Temperature of the smooth maximum, which exceeds the hard maximum of ``n`` tastes by at most
        ``temperature * log(n)``. A lower value makes the posterior harder to sample.
    heterogeneous : bool, default True
        Whether persons differ in their tastes and coefficients, which requires a panel. If False,
        every person holds every taste with the same coefficients, and ``coef`` is the only
        variable.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Priors by variable name, in the units of the data. A value is a PreliZ distribution or a
        dict of distributions by term, and applies to every taste. Omitted variables keep their
        default priors.
    membership : str, optional
        Formula of person covariates in a binary logit of holding each taste. It adds the variable
        ``membership_coef(taste, membership_term)``.
    covariates : str or dict, optional
        Formula of person covariates that shift the means of each taste, or a dict of formulas by
        term. It requires deviations by taste.
    deviations : {"auto", "by_taste", "shared"}, default "auto"
        How a person's coefficients deviate from ``coef``. ``"by_taste"`` gives them an independent
        deviation for each taste, as in the paper. ``"shared"`` gives them one deviation for all
        tastes, with the standard deviations ``coef_sd(term)``, and an intercept for each taste,
        with the standard deviation ``taste_sd``. ``"auto"`` is ``"shared"`` if the utility has item
        effects, and otherwise ``"by_taste"``.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    >>> model = cz.MultiTaste(study.utility, tastes=3)
    >>> estimate = model.estimate(study.data, starts=2, random_seed=0)
    >>> dict(estimate.params["coef"].sizes)
    {'taste': 3, 'term': 7}
    """

    tastes: int
    temperature: float = 0.25
    heterogeneous: bool = True
    _: KW_ONLY
    membership: str | None = None
    covariates: CovariatesArgument = None
    deviations: Literal["auto", "by_taste", "shared"] = "auto"
    wtp_space: None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.heterogeneous and (self.membership or self.covariates):
            raise ValueError(
                "membership= and covariates= need heterogeneous=True. Omit heterogeneous=."
            )
        if self.deviations not in _DEVIATION_STRUCTURES:
            raise make_unknown_name_error(
                "value", self.deviations, _DEVIATION_STRUCTURES, "deviations="
            )
        if not self.heterogeneous and self.deviations == "shared":
            raise ValueError("deviations='shared' needs heterogeneous=True. Omit heterogeneous=.")
        if self.covariates and self.deviations == "shared":
            raise ValueError(
                "covariates= needs deviations='by_taste', and item effects default to shared "
                "deviations. Pass that, or add interactions to the utility, as in 'price:income'."
            )
        super().__post_init__()
        validate_integer("tastes", self.tastes, 1, MAX_TASTES)
        if not isinstance(self.temperature, Real) or not 0 < self.temperature < np.inf:
            raise ValueError(f"temperature= must be above 0, not {self.temperature!r}.")
        if self.tastes == 1 and self.membership is not None:
            raise ValueError(
                "membership= has no effect with a single taste. Omit it, or set tastes= to 2 or "
                "more."
            )

    @property
    def has_shared_deviations(self) -> bool:
        """Whether a person's deviation from the means is the same for all of their tastes."""
        return self.deviations == "shared"

    @property
    def _has_group_effect_pilot(self) -> bool:
        return self.has_shared_deviations

    @property
    def _is_unresolved(self) -> bool:
        """Whether the structure of the deviations depends on the data."""
        return self.deviations == "auto" and self.heterogeneous and bool(self._group_terms)

    def _resolve_defaults(self, design: DesignMatrix) -> Self:
        if not self._is_unresolved:
            return self
        has_item_effects = design.group_effects and design.group_effects.has_item_effects
        return replace(self, deviations="shared" if has_item_effects else "by_taste")

    @property
    def _prior_specs(self) -> ParameterSpecs:
        unresolved_specs = {TASTE_SD.name: TASTE_SD} if self._is_unresolved else {}
        return {**super()._prior_specs, **unresolved_specs}

    @property
    def _coefficient_options(self) -> CoefficientOptions:
        return CoefficientOptions(
            ("taste",),
            None,
            self.heterogeneous,
            False,
            self.covariates,
            self.membership,
            has_component_subsets=True,
        )

    def _get_sampler_defaults(self, design: DesignMatrix) -> SamplerConfig:
        if not self.heterogeneous:
            return SamplerConfig()
        if self.has_shared_deviations:
            is_large = len(design.unique_row_index) * (2**self.tastes - 1) > _LARGE_SUBSET_ROW_COUNT
            draws = 250 if is_large else 1000
            return SamplerConfig(draws=draws, tune=100, target_accept=0.7, max_treedepth=6)
        if len(design.persons) * self.tastes * len(design.terms) > _LARGE_MODEL_THRESHOLD:
            return SamplerConfig(draws=200, tune=100, target_accept=0.7, max_treedepth=8)
        return SamplerConfig(draws=800, tune=120, target_accept=0.65)

    def _create_parameter_specs(self) -> list[ParameterSpec]:
        specs = super()._create_parameter_specs()
        if not self.heterogeneous:
            return specs

        if self.has_shared_deviations:
            specs = [
                replace(spec, dims=("term",)) if spec.name == "coef_sd" else spec
                for spec in specs
                if not spec.is_absent_from_posterior
            ]
            specs += [TASTE_SD] if self.tastes > 1 else []

        membership_spec = ParameterSpec(
            "membership",
            ("taste",),
            replace(PROBABILITY, excludes_lower=True),
            # With membership=, the probabilities derive from membership_coef.
            PriorType.DISTRIBUTION if self.membership is None else PriorType.NONE,
            description="A person's propensity to hold that taste, from 0 to 1.",
        )
        return [*specs, membership_spec, make_share_spec("taste", PriorType.NONE)]

    def _encode_data(self, data: ChoiceData) -> tuple[FormulaEncoder, DesignMatrix]:
        return FormulaEncoder.fit_transform(
            self._fixed_utility, data, self.base, keep_intercept=self.tastes > 1
        )

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        return {"taste": list(range(1, self.tastes + 1))}

    def _validate_data(self, data: ChoiceData, design: DesignMatrix) -> None:
        if self.has_shared_deviations and design.has_survey_weights:
            raise ValueError(
                "Survey weights need deviations='by_taste', and item effects default to shared "
                "deviations. Pass that, or read the data without weight=."
            )
        if self.heterogeneous:
            validation.check_person_weights(data)
        if self.heterogeneous and not self.has_shared_deviations:
            validation.check_hessian_size(design, self.tastes)
        if self.heterogeneous and self.tastes > 1:
            validation.check_panel_data(data, "tastes")

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        return Likelihood.from_design(design, is_panel=self.heterogeneous, taste_count=self.tastes)

    def _create_membership(self, design: DesignMatrix) -> MembershipModel:
        """Create the membership model, whose components are the nonempty subsets of tastes."""
        return MembershipModel(
            design.person_covariates, build_subset_membership(self.tastes), exclusive=False
        )

    def create_distribution_factory(self, design: DesignMatrix) -> MixingDistributionFactory:
        random_spec = self._coefficient_options.resolve_terms(design)
        membership = self._create_membership(design)
        temperature = np.array([self.temperature], float)

        def create_distribution(params: ParameterDict) -> MixingDistribution:
            fields: dict[str, Any] = {"structural_parameters": temperature}
            if self.has_shared_deviations:
                sd, fields["component_correlation"] = compute_deviation_moments(params, design)
                params = params | {"coef_sd": sd}
            if membership.has_covariates:
                fields |= membership.to_distribution_fields(params)
                return random_spec.to_distribution(params, **fields)
            log_weight = build_full_subset_log_weights(self.tastes)
            if self.heterogeneous:
                probabilities = np.minimum(params["membership"], _MAX_MEMBERSHIP_PROBABILITY)
                log_weight = compute_subset_weights(probabilities)[0]
            return random_spec.to_distribution(params, log_weight=log_weight, **fields)

        return create_distribution

    def _declare_variables(
        self, context: ModelBuildContext
    ) -> LikelihoodParameters | FactoredParameters:
        design = context.design
        coef = declare_taste_means(context, self.has_shared_deviations)
        temperature = context.as_data_tensor(np.array([self.temperature], float))
        if not self.heterogeneous:
            coef = context.declare_documented_variable("coef", coef, ("taste", "term"))
            return LikelihoodParameters(
                coef[None], build_full_subset_log_weights(self.tastes)[None], temperature
            )

        if self.has_shared_deviations:
            coef = context.declare_documented_variable("coef", coef, ("taste", "term"))
            log_weight = self._declare_subset_log_weights(context)
            deviations = declare_shared_deviations(context)
            context.temperature = self.temperature
            return FactoredParameters(coef, *deviations, log_weight, temperature)

        sd = declare_taste_sds(context)
        log_weight = self._declare_subset_log_weights(context)
        coef_unit = 1 / context.as_data_tensor(design.term_scale)
        person_coef = declare_person_coefficients(
            context,
            self._coefficient_options.resolve_terms(design),
            coef,
            sd,
            coef_unit,
            survey_draw_count=_SURVEY_DRAW_COUNT,
        )
        return LikelihoodParameters(person_coef, log_weight, temperature)

    def _declare_subset_log_weights(self, context: ModelBuildContext) -> Tensor:
        """Declare the membership variables, and return the log probability of each taste subset."""
        if self.membership is not None:
            return declare_membership_log_weights(
                context, self._create_membership(context.design), "taste"
            )

        pilot_membership = context.get_pilot_value("membership")
        if "membership" in context.priors:
            prior = context.priors["membership"]
            membership = context.declare_user_prior(
                "membership", prior, ("taste",), pilot_membership
            )
        else:
            membership = context.set_initial_value(
                pm.Beta("membership", 2, 2, dims="taste"), pilot_membership
            )
        return declare_taste_share(context, pt.specify_shape(membership, self.tastes))

    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: MixingDistribution | None
    ) -> PilotEstimate:
        if self.has_shared_deviations:
            start_coef = None if start is None else start.mean
            return fit_shared_deviation_pilot(
                likelihood, self.temperature, _DEFAULT_START_COUNT, rng, start_coef
            )

        design = likelihood.design
        initial_prior = (
            None
            if start is None
            else start._replace(covariate_effects=None).transform_noise(design.person_covariates)
        )
        covariate_mask = self._coefficient_options.resolve_terms(design).covariate_mask
        return fit_multi_taste_pilot(
            likelihood, self.temperature, _DEFAULT_START_COUNT, covariate_mask, rng, initial_prior
        )

    def estimate(
        self,
        data: ChoiceData,
        *,
        random_seed: RandomSeed = None,
        method: Literal["imml", "laplace", "em", "cccp", "variational"] | None = None,
        starts: int | None = None,
        draws: int | None = None,
        test: ChoiceData | None = None,
        executor: ExecutorLike = None,
    ) -> Estimate:
        """Compute a point estimate of the tastes, from many random starts.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        random_seed : int or numpy.random.Generator, optional
            Seed of the random starts and the simulation draws.
        method : {"imml", "laplace", "em", "cccp", "variational"}, optional
            Estimator to use.

            - ``"imml"`` alternates between fitting a mixed logit to each taste and assigning each
              positive response to a taste (Algorithm 1 of Liu and Dzyabura). It requires binary
              choices (picks), and is the default for them.
            - ``"laplace"`` is EM with a Laplace approximation for the individual-level
              coefficients. It is the default for choice sets. It is the only method with
              ``covariates``, and for ranked or best-worst responses with ``heterogeneous=False``.
            - ``"em"`` is Monte Carlo EM (Algorithm 3). It does not support ``membership``.
            - ``"cccp"`` is the concave-convex procedure (Algorithm 2), for ``heterogeneous=False``.
            - ``"variational"`` is mean-field variational inference under the default priors. It is
              for shared deviations, where it replaces ``"laplace"`` and ``"em"``.
        starts : int, optional
            Number of random starts, from 1 to 10,000. The default is 12, or 48 with
            ``heterogeneous=False``.
        draws : int, optional
            Number of simulation draws per person, from 2 to 100,000, which is rounded up to an even
            number. The default is 512. Only ``method="em"`` accepts it.
        test : ChoiceData, optional
            Held-out data on which each iteration in the estimate's ``trace`` is scored. It does not
            affect the estimate, and ``"laplace"`` and ``"variational"`` do not support it.
        executor : concurrent.futures.Executor or dask.distributed.Client, optional
            Executor on which the starts run. By default they run in this process.

        Returns
        -------
        Estimate
            The population-level parameters, without standard errors.

        Raises
        ------
        ValueError
            If ``method`` does not support the data or the options of the model, or if ``draws`` is
            given with a method other than ``"em"``.
        """
        draw_count = _DEFAULT_SIMULATION_DRAWS if draws is None else draws
        validate_integer("draws", draw_count, 2, _MAX_SIMULATION_DRAWS)
        start_count = starts
        if start_count is None:
            start_count = _DEFAULT_START_COUNT if self.heterogeneous else 4 * _DEFAULT_START_COUNT
        validate_integer("starts", start_count, 1, _MAX_STARTS)
        if test is not None and (not isinstance(test, ChoiceData) or test.tasks.chosen is None):
            raise ValueError("test= must be a ChoiceData with choices. Make one with data.split().")

        problem = self._create_problem(data)
        rng = np.random.default_rng(random_seed)
        design = problem.design
        model = self._resolve_defaults(design)
        taste_count = self.tastes
        temperature = self.temperature

        def score_test_data(point: PointEstimate) -> dict[str, float]:
            return dict(Estimate(problem, point).score(test))

        score_callback = None if test is None else score_test_data
        covariate_mask = self._coefficient_options.resolve_terms(design).covariate_mask
        estimators: dict[str, Callable[[Likelihood], PointEstimate]] = {
            "imml": lambda _: estimate_by_imml(
                design,
                taste_count,
                start_count,
                rng,
                score_callback,
                has_shared_deviations=model.has_shared_deviations,
            ),
            "laplace": lambda likelihood: estimate_by_laplace_em(
                likelihood, temperature, start_count, covariate_mask, rng
            ),
            "em": lambda likelihood: estimate_by_monte_carlo_em(
                likelihood,
                temperature,
                start_count,
                draw_count + draw_count % 2,
                rng,
                score_callback,
            ),
            "variational": lambda likelihood: estimate_by_variational_inference(
                likelihood, temperature, start_count, rng
            ),
            "cccp": lambda _: estimate_by_cccp(
                design, taste_count, start_count, rng, score_callback
            ),
        }

        supported_methods, condition = model._get_supported_methods(design)
        method_name = method or supported_methods[0]
        if method_name not in supported_methods:
            raise ValueError(
                f"method= takes {format_values(supported_methods)} {condition}, not {method!r}."
            )
        if draws is not None and method_name != "em":
            alternative = ", or pass method='em'" if "em" in supported_methods else ""
            raise ValueError(
                f"draws= has no effect with method={method_name!r}, which uses no simulation "
                f"draws. Omit draws={alternative}."
            )
        if method_name in ("laplace", "variational") and test is not None:
            raise ValueError(
                f"method={method_name!r} records no trace. Omit test=, and call score(test)."
            )
        with use_executor(executor):
            return model._run_estimator(problem, estimators[method_name])

    def _get_supported_methods(self, design: DesignMatrix) -> tuple[list[str], str]:
        """Return the valid values of `method`, default first, and the condition limiting them."""
        if not self.heterogeneous:
            if design.later_responses is not None:
                return ["laplace"], "on ranked or best-worst responses with heterogeneous=False"
            return ["cccp"], "with heterogeneous=False"
        if self.has_shared_deviations:
            methods = ["imml", "variational"] if design.is_binary else ["variational"]
            return methods, "with shared deviations on these data"
        if self.covariates:
            return ["laplace"], "with covariates="

        monte_carlo_methods = ["em"] if self.membership is None else []
        prefix = "" if self.membership is None else "with membership= "
        if design.is_binary:
            return ["imml", "laplace", *monte_carlo_methods], f"{prefix}on picks"
        condition = f"{prefix}on choice sets, since IMML is defined for picks"
        return ["laplace", *monte_carlo_methods], condition
