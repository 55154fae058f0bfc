"""The mixed logit model."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.low_rank.fit import estimate_low_rank, fit_low_rank_pilot
from choicezoo.estimation.point_estimate import PilotEstimate, PointEstimate
from choicezoo.estimation.simulated_ml.fit import estimate_mixed_logit, fit_mixed_logit_pilot
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models import validation
from choicezoo.models.base import Model
from choicezoo.models.options import (
    FULL_RANK,
    CoefficientOptions,
    CovariatesArgument,
    RandomArgument,
    RankArgument,
)
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.pymc_model.coefficients import declare_coefficients
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.results.estimate import Estimate
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer

_MAX_SIMULATION_DRAWS = 100_000


@dataclass(frozen=True, eq=False)
class MixedLogit(Model):
    """Mixed logit model, with individual-level coefficients from one population distribution.

    A person uses the same coefficients in all of their tasks. The variables ``coef(term)`` and
    ``coef_sd(term)`` are the population mean and standard deviation of each coefficient. Lognormal
    and censored terms add ``normal_mean`` and ``normal_sd``, those of the underlying normal.

    Parameters
    ----------
    utility : str
        Formula of the systematic utility, such as ``"alt + time + cost"``. The term ``alt``
        adds alternative-specific constants.
    random : bool, str, iterable of str or dict, optional
        Terms with random coefficients, which are normal. The default is all terms. A dict gives
        each term's mixing distribution: ``"normal"``, ``"lognormal"``, ``"-lognormal"``,
        ``"censored"``, ``"-censored"``, ``"uniform"``, ``"triangular"`` or ``"fixed"``. The name of
        a factor selects all of its levels, and ``"*"`` selects all terms that are not named.
    correlated : bool, default False
        Whether the random coefficients are correlated, which adds the variable
        ``coef_corr(term, term_2)``. Uniform and triangular terms remain independent.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Priors by variable name, in the units of the data. A value is a PreliZ distribution or a
        dict of distributions by label. Omitted variables keep their default priors.
    wtp_space : str, optional
        Name of the price term. If given, the other coefficients are parameterized as
        willingness to pay, in units of that term.
    covariates : str or dict, optional
        Formula of person covariates that shift the means of all random coefficients, or a dict of
        formulas by term. It adds the variable ``coef_shift(term, covariate)``.
    rank : int or "full", optional
        With ``correlated=True``, the number of factors in the covariance
        ``diagonal + loadings @ loadings.T``, or ``"full"`` for an unrestricted matrix. The default
        is ``"full"`` for up to 40 correlated terms, or if ``priors`` sets ``coef_corr``, and
        otherwise 5. With factors, summaries omit ``coef_corr``.

    References
    ----------
    Train, K. E. (2009). *Discrete Choice Methods with Simulation*, 2nd edition, chapter 6.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> model = cz.MixedLogit("time + cost", random=["cost"])
    >>> model.estimate(data, draws=64, random_seed=0).summary().index.tolist()
    ['coef[time]', 'coef[cost]', 'coef_sd[cost]']
    """

    random: RandomArgument = None
    correlated: bool = False
    _: KW_ONLY
    covariates: CovariatesArgument = None
    rank: RankArgument = None

    def __post_init__(self) -> None:
        self._validate_rank()
        super().__post_init__()
        if not self._coefficient_options.has_random_coefficients:
            raise ValueError("random= lists no term, so this is an MNL. Use MNL instead.")

    def _validate_rank(self) -> None:
        if self.rank is None:
            return
        if not self.correlated:
            raise ValueError(f"rank={self.rank!r} needs correlated=True. Add it, or omit rank=.")
        if isinstance(self.rank, str):
            if self.rank != FULL_RANK:
                raise ValueError(f"rank= must be an integer or 'full', not {self.rank!r}.")
            return
        validate_integer("rank", self.rank, 1)
        if self._has_lkj_prior:
            raise ValueError(
                "priors['coef_corr'] is LKJ's eta, which applies only to a full matrix, but "
                f"rank={self.rank}. Omit that prior, or pass rank='full'."
            )

    @property
    def _has_lkj_prior(self) -> bool:
        return "coef_corr" in (self.priors or {})

    @property
    def _coefficient_options(self) -> CoefficientOptions:
        random = True if self.random is None else self.random
        rank = FULL_RANK if self._has_lkj_prior else self.rank
        return CoefficientOptions(
            (), self.wtp_space, random, self.correlated, self.covariates, rank=rank
        )

    def _resolve_defaults(self, design: DesignMatrix) -> Self:
        rank = self._coefficient_options.resolve_terms(design).rank
        return self if rank in (None, self.rank) else replace(self, rank=rank)

    def _get_sampler_defaults(self, design: DesignMatrix) -> SamplerConfig:
        return self._coefficient_options.get_sampler_defaults(design)

    def _validate_data(self, data: ChoiceData, design: DesignMatrix) -> None:
        validation.check_person_weights(data)
        validation.check_hessian_size(design)

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        return Likelihood.from_design(design, is_panel=True)

    def _declare_variables(self, context: ModelBuildContext) -> LikelihoodParameters:
        return LikelihoodParameters(
            declare_coefficients(context, self._coefficient_options.resolve_terms(context.design))
        )

    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: None
    ) -> PilotEstimate:
        spec = self._coefficient_options.resolve_terms(likelihood.design)
        if spec.rank is not None:
            return fit_low_rank_pilot(likelihood, spec, rng)
        return fit_mixed_logit_pilot(likelihood, spec, 1, 1, rng, None)  # one segment and one start

    def estimate(
        self, data: ChoiceData, *, random_seed: RandomSeed = None, draws: int | None = None
    ) -> Estimate:
        """Estimate the parameters by simulated maximum likelihood.

        Each person's likelihood is integrated by importance sampling, with quasi-random draws from
        a Student-t distribution centered on their approximate posterior. A low-rank covariance is
        estimated by variational EM instead, which is approximate and gives no standard errors.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        random_seed : int or numpy.random.Generator, optional
            Seed of the simulation draws.
        draws : int, optional
            Number of simulation draws per person, from 2 to 100,000. The default is 1,024, or 256
            on large data, and grows up to 4,096 if the simulation error is large. Variational EM
            uses the draws only to evaluate ``loglik``, and its default is 256.

        Returns
        -------
        Estimate
            The population-level parameters, with any standard errors from the Hessian.

        Warns
        -----
        ConvergenceWarning
            If the optimizer does not converge, or the simulation error remains large.
        """
        if draws is not None:
            validate_integer("draws", draws, 2, _MAX_SIMULATION_DRAWS)
        rng = np.random.default_rng(random_seed)

        def run_estimator(likelihood: Likelihood, spec: RandomCoefficientSpec) -> PointEstimate:
            if spec.rank is not None:
                return estimate_low_rank(likelihood, spec, draws, rng)
            return estimate_mixed_logit(likelihood, spec, 1, 1, draws, rng)

        return self._compute_estimate(data, run_estimator)
