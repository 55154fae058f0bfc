"""The latent class logit model."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.fixed_coefficients import (
    DEFAULT_BATCH_COUNT,
    estimate_latent_class,
    find_segment_modes,
    run_latent_class_em,
)
from choicezoo.estimation.partitioned_newton import PartitionedObjectiveSpec
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate, combine_pilots
from choicezoo.estimation.simulated_ml.fit import estimate_mixed_logit, fit_mixed_logit_pilot
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models import validation
from choicezoo.models.base import Model
from choicezoo.models.options import (
    CoefficientOptions,
    CovariatesArgument,
    RandomArgument,
    make_share_spec,
)
from choicezoo.parameters.class_membership import MembershipModel
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.parameters.spec import ParameterDict, ParameterSpec, PriorType
from choicezoo.problem.problem import MixingDistributionFactory
from choicezoo.pymc_model.class_membership import (
    compute_segment_log_weights,
    declare_membership_log_weights,
)
from choicezoo.pymc_model.coefficients import declare_coefficients
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.pymc_model.documented_variables import declare_summary
from choicezoo.results.estimate import Estimate
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.utils.executors import ExecutorLike, use_executor
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer

MAX_SEGMENTS = 50
_MAX_STARTS = 10_000
_MAX_SIMULATION_DRAWS = 100_000
_SHARE_CONCENTRATION = 2.0  # of the default Dirichlet prior
_SHARE_SUM_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class LatentClass(Model):
    """Latent class logit model, in which each person belongs to one of ``segments`` segments.

    A person makes all of their choices with the coefficients of their segment, so the data must be
    a panel. The variables are ``coef(segment, term)`` and ``share(segment)``. Segments are
    numbered from 1 in order of decreasing share, and membership is marginalized out.

    Parameters
    ----------
    utility : str
        Formula of the systematic utility, such as ``"alt + time + cost"``. The term ``alt``
        adds alternative-specific constants.
    segments : int
        Number of segments (latent classes), from 1 to 50.
    membership : str, optional
        Formula of person covariates in a multinomial logit of segment membership. It adds the
        variable ``membership_coef(segment, membership_term)``.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Priors by variable name, in the units of the data. A value is a PreliZ distribution or a
        dict of distributions by term, and applies to every segment. ``share`` takes a symmetric
        Dirichlet distribution. Omitted variables keep their default priors.
    wtp_space : str, optional
        Name of the price term. If given, the other coefficients are parameterized as
        willingness to pay, in units of that term.
    random : bool, str, iterable of str or dict, optional
        Terms with random coefficients within each segment, as in ``MixedLogit``. True selects all
        terms. By default no term is random.
    correlated : bool, default False
        Whether the random coefficients have a full covariance matrix in each segment.
    covariates : str or dict, optional
        Formula of person covariates that shift the means of the random coefficients, or a dict of
        formulas by term.

    References
    ----------
    Kamakura, W. A. and Russell, G. J. (1989). A probabilistic choice model for market segmentation
    and elasticity structure. *Journal of Marketing Research*, 26(4).

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> estimate = cz.LatentClass("alt + time + cost", segments=2).estimate(data, random_seed=0)
    >>> dict(estimate.params["coef"].sizes)
    {'segment': 2, 'term': 4}
    """

    segments: int
    membership: str | None = None
    _: KW_ONLY
    random: RandomArgument = None
    correlated: bool = False
    covariates: CovariatesArgument = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("segments", self.segments, 1, MAX_SEGMENTS)
        share_prior = (self.priors or {}).get("share")
        if share_prior is not None and len(share_prior.alpha) != self.segments:
            raise ValueError(f"priors['share'] needs {self.segments} concentrations.")
        if self.segments == 1 and self.membership is not None:
            raise ValueError(
                "membership= has no effect with one segment. Omit it, or set segments= to 2 or "
                "more."
            )

    @property
    def _coefficient_options(self) -> CoefficientOptions:
        options = (self.random, self.correlated, self.covariates, self.membership)
        return CoefficientOptions(("segment",), self.wtp_space, *options)

    def _create_parameter_specs(self) -> list[ParameterSpec]:
        # With membership=, the shares derive from membership_coef.
        prior_type = PriorType.DIRICHLET if self.membership is None else PriorType.NONE
        return [*super()._create_parameter_specs(), make_share_spec("segment", prior_type)]

    @property
    def _default_start_count(self) -> int:
        # A start of simulated maximum likelihood costs far more than a start of EM.
        starts_per_segment = 2 if self._coefficient_options.has_random_coefficients else 12
        return starts_per_segment * self.segments if self.segments > 1 else 1

    def _get_sampler_defaults(self, design: DesignMatrix) -> SamplerConfig:
        return (
            self._coefficient_options.get_sampler_defaults(design).with_overrides(draws=2000)
            if self._coefficient_options.has_random_coefficients
            else SamplerConfig()
        )

    def _get_coords(self, design: DesignMatrix) -> dict[str, list[Any]]:
        return {"segment": list(range(1, self.segments + 1))}

    def _validate_data(self, data: ChoiceData, design: DesignMatrix) -> None:
        validation.check_person_weights(data)
        if self._coefficient_options.has_random_coefficients:
            validation.check_hessian_size(design, self.segments)
        if self.segments > 1:
            validation.check_panel_data(data, "segments")

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        return Likelihood.from_design(design, is_panel=True)

    def create_distribution_factory(self, design: DesignMatrix) -> MixingDistributionFactory:
        random_spec = self._coefficient_options.resolve_terms(design)
        membership = MembershipModel.from_segments(design.person_covariates, self.segments)

        def create_distribution(params: ParameterDict) -> MixingDistribution:
            if membership.has_covariates:
                return random_spec.to_distribution(
                    params, **membership.to_distribution_fields(params)
                )
            share = params["share"] / params["share"].sum()
            return random_spec.to_distribution(params, log_weight=np.log(share + TINY))

        return create_distribution

    def _validate_params(self, params: ParameterDict, design: DesignMatrix) -> ParameterDict:
        if self.membership is None and abs(params["share"].sum() - 1) > _SHARE_SUM_TOLERANCE:
            raise ValueError(f"params['share'] must add up to 1, not {params['share'].sum():g}.")
        return super()._validate_params(params, design)

    def _declare_variables(self, context: ModelBuildContext) -> LikelihoodParameters:
        coef = declare_coefficients(
            context, self._coefficient_options.resolve_terms(context.design)
        )
        membership = MembershipModel.from_segments(context.design.person_covariates, self.segments)
        if membership.has_covariates:
            return LikelihoodParameters(
                coef, declare_membership_log_weights(context, membership, "segment")
            )
        if self.segments == 1:
            remedy = "With segments=1 it is always 1."
            return LikelihoodParameters(
                declare_summary("share", pt.ones(1), ("segment",), coef, remedy)
            )

        prior = context.priors.get("share")
        pilot_logits = context.get_pilot_value("logits")
        alpha = np.full(self.segments, _SHARE_CONCENTRATION) if prior is None else prior.alpha
        pilot_share = None if pilot_logits is None else membership.to_params(pilot_logits)["share"]
        share = context.set_initial_value(pm.Dirichlet("share", alpha, dims="segment"), pilot_share)
        return LikelihoodParameters(coef, compute_segment_log_weights(context, share))

    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: MixingDistribution | None
    ) -> PilotEstimate:
        design = likelihood.design
        segment_count = self.segments
        random_spec = self._coefficient_options.resolve_terms(design)
        if len(random_spec.random_indices):
            return fit_mixed_logit_pilot(
                likelihood, random_spec, segment_count, self._default_start_count, rng, start
            )

        if start is None:
            modes, diagnostics = find_segment_modes(
                likelihood, segment_count, self._default_start_count, rng
            )
        else:
            modes = [
                run_latent_class_em(likelihood, start.transform_noise(design.person_covariates))
            ]
            diagnostics = ()

        membership = MembershipModel.from_segments(design.person_covariates, segment_count)
        pilots = [
            PilotEstimate(
                {"coef": mode.mean, "logits": membership.fit_logits(mode.posterior)},
                mode.information,
                objective=mode.objective,
            )
            for mode in modes
        ]
        return combine_pilots(pilots, diagnostics)

    def _get_partitioned_objective(self, starts: int | None) -> PartitionedObjectiveSpec | None:
        start_count = self._default_start_count if starts is None else starts
        validate_integer("starts", start_count, 1, _MAX_STARTS)
        is_supported = (
            not self._coefficient_options.has_random_coefficients and self.membership is None
        )
        return PartitionedObjectiveSpec(self.segments, start_count) if is_supported else None

    def estimate(
        self,
        data: ChoiceData,
        *,
        random_seed: RandomSeed = None,
        starts: int | None = None,
        draws: int | None = None,
        executor: ExecutorLike = None,
    ) -> Estimate:
        """Estimate the parameters by maximum likelihood, with EM from many random starts.

        The best start is refined by a quasi-Newton method. With ``random``, the estimator is
        simulated maximum likelihood.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        random_seed : int or numpy.random.Generator, optional
            Seed of the random starts and the simulation draws.
        starts : int, optional
            Number of random starts, from 1 to 10,000. The default is a batch of 12 per segment,
            which is run up to four times while only one start has reached the best optimum. With
            ``random``, the default is 2 per segment.
        draws : int, optional
            Number of simulation draws per person and segment, as in ``MixedLogit.estimate``. It
            requires ``random``.
        executor : concurrent.futures.Executor or dask.distributed.Client, optional
            Executor on which the starts run. By default they run in this process.

        Returns
        -------
        Estimate
            The parameters at the best optimum, with standard errors from the Hessian.

        Raises
        ------
        ValueError
            If ``draws`` is given and no term is random.

        Warns
        -----
        ConvergenceWarning
            If only one start reaches the best optimum, or a segment is empty or a duplicate.
        """
        start_count = self._default_start_count if starts is None else starts
        rng = np.random.default_rng(random_seed)
        validate_integer("starts", start_count, 1, _MAX_STARTS)
        if draws is not None:
            validate_integer("draws", draws, 2, _MAX_SIMULATION_DRAWS)
            if not self._coefficient_options.has_random_coefficients:
                raise ValueError(
                    "draws= has no effect without random coefficients, since the likelihood is "
                    "then exact. Omit draws=, or pass random= to LatentClass."
                )

        def run_estimator(
            likelihood: Likelihood, random_spec: RandomCoefficientSpec
        ) -> PointEstimate:
            if len(random_spec.random_indices):
                return estimate_mixed_logit(
                    likelihood, random_spec, self.segments, start_count, draws, rng
                )
            batch_count = DEFAULT_BATCH_COUNT if starts is None else 1
            return estimate_latent_class(
                likelihood, random_spec.transform, self.segments, start_count, rng, batch_count
            )

        with use_executor(executor):
            return self._compute_estimate(data, run_estimator)
