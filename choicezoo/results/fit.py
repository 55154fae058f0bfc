"""The posterior of a fitted model, with its summary, diagnostics and cross-validation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats.utils import ELPDDataLOOKFold

from choicezoo.cross_validation import arviz_export
from choicezoo.cross_validation.leakage import choose_holdout_unit, validate_task_holdout
from choicezoo.cross_validation.leave_future_out import run_leave_future_out
from choicezoo.cross_validation.loo import LooResult, PsisResult, complete_loo, run_psis
from choicezoo.cross_validation.pointwise_loglik import CrossValidationUnits, HoldoutUnit
from choicezoo.cross_validation.refit import run_kfold
from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.diagnostics.convergence import (
    build_diagnostics_table,
    check_convergence,
    check_laplace_approximation,
    check_prior_sensitivity,
    get_failed_checks,
)
from choicezoo.diagnostics.low_rank import check_factor_convergence
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.posterior.survey_adjustment import PSEUDO_POSTERIOR_GROUP_NAME, get_pseudo_posterior
from choicezoo.problem.parameter_table import flatten_parameters
from choicezoo.problem.posterior_draws import PosteriorDraws, get_thinned_indices
from choicezoo.problem.problem import Problem
from choicezoo.results.cross_check import CrossCheck, cross_check_components, cross_check_parameters
from choicezoo.results.display import make_fit_card
from choicezoo.results.estimate import Estimate
from choicezoo.results.low_rank_cross_check import cross_check_low_rank
from choicezoo.results.result import MAX_PREDICTION_DRAWS, Result
from choicezoo.sampling.laplace import LOG_RATIO_NAME
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.serialization.schema import (
    SAMPLER_CONFIG_SCHEMA,
    decode_diagnostics,
    encode_diagnostics,
)
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.executors import ExecutorLike, validate_executor
from choicezoo.utils.typing import FloatArray, RandomSeed
from choicezoo.utils.validation import validate_integer

DEFAULT_REFIT_COUNT = 5

# A refit is used only for predictions, which need fewer draws than a posterior summary does.
_REFIT_CHAIN_COUNT = 2
_MAX_REFIT_DRAWS = 500  # per chain
_MIN_RELATIVE_EFFICIENCY = 0.05  # effective sample size per draw, for PSIS


@dataclass(frozen=True)
class SamplingMetadata:
    """The sampler configuration of a fit, and the diagnostics recorded while it was fitted.

    Attributes
    ----------
    sampler_config : SamplerConfig
        The settings that the sampler ran with.
    seed : int
        Seed for the diagnostics and cross-validation methods that draw random numbers.
    diagnostics : tuple of Diagnostic
        The checks on the data, the pilot estimate and the run that failed.
    """

    sampler_config: SamplerConfig
    seed: int
    diagnostics: Diagnostics

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Restore an instance from its saved fields."""
        sampler_config = SAMPLER_CONFIG_SCHEMA.from_record(record["effort"])
        return cls(sampler_config, record["seed"], decode_diagnostics(record["diagnostics"]))

    def to_record(self) -> dict[str, Any]:
        """Return the fields under the keys of the file format."""
        return {
            "effort": SAMPLER_CONFIG_SCHEMA.to_record(self.sampler_config),
            "seed": self.seed,
            "diagnostics": encode_diagnostics(self.diagnostics),
        }


class Fit(Result):
    """The posterior distribution of a model, as returned by its ``fit`` method.

    A fit also has all the methods of `Result`, such as ``predict``, ``score`` and ``wtp``.

    Parameters
    ----------
    problem : Problem
        The model bound to its encoded data. The library supplies all three arguments.
    idata : xarray.DataTree
        The posterior draws and the sampler statistics.
    run : SamplingMetadata
        The sampler configuration, and the diagnostics recorded while fitting.

    Attributes
    ----------
    idata : xarray.DataTree
        The draws, as a plain DataTree that any ArviZ function accepts. It has no pointwise
        log-likelihood or posterior predictive group: see `complete`.
    converged : bool
        Whether the sampler passed its convergence checks.
    partial : bool
        Whether sampling was interrupted.
    modes : pandas.DataFrame
        The posterior modes that the chains found.

    See Also
    --------
    Estimate : A point estimate with standard errors.
    compare : Rank several fits by cross-validation.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> fit = cz.MNL("alt + time + cost").fit(data, random_seed=0, progressbar=False)
    >>> list(fit.summary().index)
    ['coef[alt[car]]', 'coef[alt[rail]]', 'coef[time]', 'coef[cost]']
    >>> list(fit.diagnose().columns)
    ['passed', 'finding', 'remedy']
    """

    def __init__(self, problem: Problem, idata: xr.DataTree, run: SamplingMetadata) -> None:
        super().__init__(problem)
        self.idata = idata
        self._metadata = run
        self._draws = PosteriorDraws(problem, idata)
        self._psis_cache: dict[HoldoutUnit, PsisResult] = {}
        self._loo_cache: dict[tuple[HoldoutUnit, int], LooResult] = {}

    def _get_state(self) -> tuple[dict[str, Any], xr.DataTree]:
        return {"kind": "fit"} | self._metadata.to_record(), self.idata

    @property
    def partial(self) -> bool:
        """Whether sampling was interrupted, so that the fit has fewer draws than requested."""
        return any(diagnostic.name == "partial" for diagnostic in self._metadata.diagnostics)

    def _get_populations(self) -> list[MixingDistribution]:
        populations = self._draws.populations
        return [
            populations[index]
            for index in get_thinned_indices(len(populations), MAX_PREDICTION_DRAWS)
        ]

    def _iter_conditional_parameters(
        self, max_draw_count: int = MAX_PREDICTION_DRAWS
    ) -> Iterator[LikelihoodParameters]:
        return self._draws.iter_conditional_parameters(
            self._draws.get_thinned_indices(max_draw_count)
        )

    def _get_moments(self, name: str) -> tuple[FloatArray, FloatArray]:
        values = self._draws.params[name].to_numpy()
        return values.mean(axis=(0, 1)), values.std(axis=(0, 1))

    def _summarize_variable(self, name: str, ci_prob: float) -> dict[str, FloatArray]:
        mean, sd = self._get_moments(name)
        levels = [(1 - ci_prob) / 2, (1 + ci_prob) / 2]
        lower, upper = np.quantile(self._draws.params[name], levels, axis=(0, 1))
        return {"mean": mean, "sd": sd, "lower": lower, "upper": upper}

    @cached_property
    def _summary_table(self) -> pd.DataFrame:
        return self._compute_summary(round_to="none")

    def _compute_summary(self, **keywords: Any) -> pd.DataFrame:
        """Run `az.summary` on the free population parameters."""
        values = flatten_parameters(self._draws.params, self._problem.parameter_specs)
        table = az.summary(values.to_dataset(name="value"), **keywords)
        return pd.DataFrame(table).set_axis(list(values["parameter"].to_numpy()))

    def summary(self, **keywords: Any) -> pd.DataFrame:
        """Summarize the posterior of the population parameters.

        Parameters
        ----------
        **keywords
            Passed to ``arviz.summary``. Values are not rounded unless ``round_to`` is given.

        Returns
        -------
        pandas.DataFrame
            A row for each free parameter, with a label such as ``coef[price]``, and ArviZ's
            columns: by default ``mean``, ``sd``, a credible interval, ``ess_bulk``,
            ``ess_tail``, ``r_hat`` and the Monte Carlo standard errors.
        """
        if keywords:
            return self._compute_summary(**{"round_to": "none"} | keywords)
        return self._summary_table.copy()

    @property
    def modes(self) -> pd.DataFrame:
        """A table of the posterior modes that the chains found, numbered from 1.

        The columns are the mode's ``chains``, its ``weight`` in the posterior, and the largest
        ``r_hat`` within it. Summaries, predictions and LOO average over the modes. Most
        posteriors have one mode. With segments or tastes, a column such as ``taste_2_recurs``
        says whether that taste of the mode also occurs in mode 1, which has the most weight.
        """
        chains = tuple(range(self._draws.params.sizes["chain"]))
        columns = {"chains": [chains], "weight": 1.0, "r_hat": self._summary_table["r_hat"].max()}
        columns |= dict.fromkeys(self._recurrence_columns, True)
        table = pd.DataFrame(columns, pd.RangeIndex(1, 2, name="mode"))
        table.attrs["weighting"] = "mass"
        return table

    @property
    def _recurrence_columns(self) -> list[str]:
        problem = self._problem
        return [f"{problem.component_dim}_{label}_recurs" for label in problem.component_labels]

    def _check_recurrence(self) -> Diagnostics:
        """Check which components recur across the modes, if there are several modes."""
        return ()

    def select_mode(self, mode: int) -> Fit:
        """Restrict the posterior to one of its modes.

        Parameters
        ----------
        mode : int
            The number of a row of `modes`, from 1.

        Returns
        -------
        Fit
            The draws within that mode.
        """
        mode_fits = self._get_mode_fits()
        validate_integer("mode", mode, 1, len(mode_fits))
        return mode_fits[mode - 1]

    def _get_mode_fits(self) -> list[Fit]:
        return [self]

    @cached_property
    def _unadjusted_draws(self) -> PosteriorDraws:
        """The draws as sampled, before any adjustment of their covariance for survey weights."""
        if PSEUDO_POSTERIOR_GROUP_NAME not in self.idata:
            return self._draws
        return PosteriorDraws(self._problem, get_pseudo_posterior(self.idata))

    def _check_sampler(self, mode_weight: float = 1.0) -> Diagnostics:
        """Run the sampler's checks on these draws, which have `mode_weight` in the posterior."""
        if self._metadata.sampler_config.method == "laplace":
            return check_laplace_approximation(
                self.idata["sample_stats"].to_dataset()[LOG_RATIO_NAME]
            )
        values = flatten_parameters(self._draws.params, self._problem.parameter_specs)
        return check_convergence(
            self._summary_table, values, self.idata, self._problem.component_dim, mode_weight
        )

    @cached_property
    def _diagnostics_table(self) -> pd.DataFrame:
        values = flatten_parameters(self._unadjusted_draws.params, self._problem.parameter_specs)
        diagnostics = (
            *self._check_sampler(),
            *check_factor_convergence(self._draws.params, self._problem.parameter_specs),
            check_prior_sensitivity(values, self.idata["log_prior"].to_dataset()),
            *self._metadata.diagnostics,
            *self._redundancy_diagnostics,
            *self._check_recurrence(),
            *self.model.get_posterior_diagnostics(self._draws.params),
        )
        return build_diagnostics_table(diagnostics)

    def diagnose(self) -> pd.DataFrame:
        """Report the convergence, prior sensitivity and model-specific checks.

        Returns
        -------
        pandas.DataFrame
            A row for each check, with the columns ``passed``, ``finding`` and ``remedy``. NUTS
            has the checks ``r_hat``, ``modes``, ``ess``, ``divergences``, ``tree_depth`` and
            ``energy``, and a Laplace fit has ``approximation``. Both have ``prior``. Other
            checks, such as ``separation`` and ``redundant_components``, appear only if they fail.
            With several modes, ``recurrence`` says which segments or tastes they all have.
        """
        return self._diagnostics_table.copy()

    @property
    def converged(self) -> bool:
        """Whether the sampler passed its checks in `diagnose`.

        The advisory checks on the prior and the data do not count.
        """
        return get_failed_checks(self._diagnostics_table).empty

    @cached_property
    def _default_estimate(self) -> Estimate:
        estimate: Estimate = self.model.estimate(self.data, random_seed=self._metadata.seed)
        return estimate

    def cross_check(self, estimate: Estimate | None = None) -> CrossCheck:
        """Compare the posterior with a point estimate of the same model.

        The point estimate uses neither the user's priors nor NUTS, so a disagreement can reveal a
        prior that conflicts with the data, or a local optimum.

        Parameters
        ----------
        estimate : Estimate, optional
            An estimate of the same model on the same data. By default the model is estimated
            with its default settings.

        Returns
        -------
        CrossCheck
            The comparisons, and whether they all passed.

        Raises
        ------
        ValueError
            If `estimate` has other data or other parameters.
        """
        if estimate is None:
            estimate = self._default_estimate
        posterior = self._draws.params
        first_draw = posterior.isel(chain=0, draw=0)
        if not self.data.tasks.has_same_choices(estimate.data.tasks) or any(
            name not in estimate.params or estimate.params[name].shape != array.shape
            for name, array in first_draw.items()
        ):
            raise ValueError("The estimate must be of the same model, on the same data.")

        if estimate.se is not None:
            return cross_check_parameters(self._problem, posterior, estimate)
        if any(spec.rank for spec in self._problem.parameter_specs.values()):
            return cross_check_low_rank(posterior, self, estimate)
        return cross_check_components(self._problem, posterior, self, estimate)

    def _get_psis_result(self, by: HoldoutUnit) -> PsisResult:
        """Return the cached PSIS estimates by task or by person, computing them on first use."""
        if by not in self._psis_cache:
            units = CrossValidationUnits(self._problem, by)
            ess_per_draw = np.nan_to_num(
                self._summary_table["ess_bulk"].mean() / len(self._draws.complete_draw_indices)
            )
            relative_efficiency = float(np.clip(ess_per_draw, _MIN_RELATIVE_EFFICIENCY, 1))
            self._psis_cache[by] = run_psis(
                self._unadjusted_draws, units, relative_efficiency, self._metadata.seed
            )
        return self._psis_cache[by]

    def _sample_with_weights(
        self, task_weight: FloatArray, rng: np.random.Generator
    ) -> PosteriorDraws:
        """Sample a shorter posterior of the same model under other task weights."""
        likelihood = self.model.create_likelihood(self._problem.design.with_weights(task_weight))
        problem = replace(self._problem, likelihood=likelihood)
        config = self._metadata.sampler_config
        config = config.with_overrides(
            chains=_REFIT_CHAIN_COUNT, draws=min(config.draws, _MAX_REFIT_DRAWS)
        )
        return PosteriorDraws(
            problem, self.model.refit_posterior(problem, config, self._get_refit_starts(), rng)
        )

    def _get_refit_starts(self) -> list[MixingDistribution]:
        """Return the initial values of a refit: one mixing distribution in each mode."""
        initial_values = {
            str(name): array[0].mean("draw").to_numpy()
            for name, array in self._draws.params.items()
        }
        if self.model.wtp_space is not None:  # a ratio has heavy tails, so its mean is unstable
            initial_values["coef"] = self._draws.params["coef"][0].median("draw").to_numpy()
        return [self._problem.distribution_factory(initial_values)]

    def loo(
        self,
        by: HoldoutUnit = "task",
        *,
        refits: int = DEFAULT_REFIT_COUNT,
        executor: ExecutorLike = None,
    ) -> LooResult:
        """Estimate out-of-sample predictive accuracy by leave-one-out cross-validation.

        Each unit is first tried with Pareto-smoothed importance sampling (PSIS), then with the
        individual-level coefficients integrated out, and last with a refit. Events, which are
        ordered in time, use leave-future-out cross-validation by task: their later half is
        predicted from `refits` fits to earlier events only.

        Parameters
        ----------
        by : {"task", "person"}, default "task"
            The unit to leave out. ``"task"`` scores another choice by a person in the data, and
            ``"person"`` scores all the choices of a new person.
        refits : int, default 5
            Maximum number of refits. The units for which importance sampling fails are divided
            among them.
        executor : concurrent.futures.Executor or dask.distributed.Client, optional
            Where to run the refits. By default they run in this process.

        Returns
        -------
        arviz.ELPDData
            ArviZ's pointwise result, with ``elpd``, ``se``, ``p``, ``elpd_i`` and ``pareto_k``.
            In addition, ``method_i`` names the method used for each unit, and
            ``integration_error`` is the standard error that integration adds to ``elpd``.

        Raises
        ------
        ValueError
            If ``by="task"`` and a column of the utility depends on earlier choices, or if the fit
            has fewer than 100 draws.

        Warns
        -----
        ConvergenceWarning
            If there are too few refits for the failed units, or a refit is unreliable.

        References
        ----------
        .. [1] Vehtari, A., Gelman, A. and Gabry, J. (2017). Practical Bayesian model evaluation
           using leave-one-out cross-validation and WAIC. Statistics and Computing, 27, 1413-1432.
        """
        validate_integer("refits", refits, 0)
        validate_executor(executor)
        if (by, refits) not in self._loo_cache:
            if by == "task":
                validate_task_holdout(self._problem)
            if by == "task" and (times := self.data.times) is not None:
                result = run_leave_future_out(
                    self._draws,
                    times,
                    self._sample_with_weights,
                    refits,
                    self._metadata.seed,
                    executor,
                )
            else:
                result = self._compute_loo(by, refits, executor)
            self._loo_cache[by, refits] = result
        return self._loo_cache[by, refits]

    def _compute_loo(
        self, by: HoldoutUnit, max_refit_count: int, executor: ExecutorLike
    ) -> LooResult:
        draws = self._unadjusted_draws
        seed = self._metadata.seed
        return complete_loo(
            self._get_psis_result(by),
            draws,
            self._sample_with_weights,
            max_refit_count,
            seed,
            executor,
        )

    def kfold(
        self,
        by: HoldoutUnit = "task",
        *,
        folds: int = 10,
        random_seed: RandomSeed = 0,
        executor: ExecutorLike = None,
    ) -> ELPDDataLOOKFold | LooResult:
        """Estimate out-of-sample predictive accuracy by K-fold cross-validation.

        This estimates the same quantity as `loo`, from a refit for each fold. By task, events use
        leave-future-out cross-validation with `folds` blocks.

        Parameters
        ----------
        by : {"task", "person"}, default "task"
            The unit to assign to folds. By task, each person's tasks are divided evenly among
            the folds.
        folds : int, default 10
            Number of folds, from 2 to the number of units.
        random_seed : int or numpy.random.Generator, default 0
            Seed for the folds and the refits. One seed gives every model the same folds.
        executor : concurrent.futures.Executor or dask.distributed.Client, optional
            Where to run the refits. By default they run in this process.

        Returns
        -------
        arviz.ELPDData
            ArviZ's pointwise result, with ``elpd``, ``se``, ``p`` and ``elpd_i``.

        Raises
        ------
        ValueError
            If ``by="task"`` and a column of the utility depends on earlier choices.

        Warns
        -----
        ConvergenceWarning
            If a refit is unreliable.
        """
        if by == "task" and self.data.times is not None:
            validate_integer("folds", folds, 2)
            return self.loo(refits=folds, executor=executor)
        if by == "task":
            validate_task_holdout(self._problem)

        psis_result = self._get_psis_result(by)
        rng = np.random.default_rng(random_seed)
        units = psis_result.units
        in_sample_lpd = (
            units.unit_weight * psis_result.in_sample_lpd[psis_result.representative_indices]
        )[units.source_indices]
        return run_kfold(
            self._unadjusted_draws,
            units,
            in_sample_lpd,
            self._sample_with_weights,
            folds,
            rng,
            executor,
        )

    def build(self, data: ChoiceData | None = None) -> pm.Model:
        """Build the PyMC model, with this fit's encoding of the terms and its priors.

        Parameters
        ----------
        data : ChoiceData, optional
            The data that the model observes, by default the fitted data. Levels of a group term
            that the fitted data lack are drawn from the population, as ``new_group_effect``.

        Returns
        -------
        pymc.Model
            The model, for use with PyMC's own functions.
        """
        problem = self._problem
        if data is not None:
            validate_choice_data(data)
            likelihood = self.model.create_likelihood(problem.encoder.transform(data))
            problem = replace(problem, data=data, likelihood=likelihood)
        return self.model.build_from_problem(problem, self._problem.design)

    def complete(self, by: HoldoutUnit | None = None) -> xr.DataTree:
        """Export the population draws with a log-likelihood and replicated choices, for ArviZ.

        The draws are thinned if tasks times draws would exceed 100 million. Under survey weights,
        they are the draws of the pseudo-posterior.

        Parameters
        ----------
        by : {"task", "person"}, optional
            The unit of the pointwise log-likelihood. The default is ``"task"``. It is
            ``"person"`` where a person's tasks are dependent through a segment, tastes or a
            column that depends on earlier choices, and where survey weights apply to persons with
            individual-level coefficients.

        Returns
        -------
        xarray.DataTree
            The groups ``posterior``, ``sample_stats``, ``log_prior``, ``log_likelihood``,
            ``posterior_predictive`` and ``observed_data``.

        Raises
        ------
        ValueError
            If there are too many tasks to store 100 draws, or if ``by="task"`` and survey weights
            apply to persons with individual-level coefficients.
        """
        draws = self._unadjusted_draws
        has_person_ids = self.data.tasks.roles.person is not None
        has_person_weights = (
            draws.has_person_coefficients and self._problem.design.has_survey_weights
        )
        has_dependent_tasks = (
            self._problem.likelihood.is_panel and self._problem.component_dim
        ) or has_person_weights
        if not by:
            if has_dependent_tasks and has_person_ids:
                by = "person"
            else:
                by = choose_holdout_unit([self._problem])
        if has_person_weights and by == "task":
            raise ValueError(
                "A survey weight multiplies a person's whole log-likelihood, so no values by task "
                "give ArviZ this model's LOO. Use loo(), or in a panel pass by='person'."
            )

        task_units = CrossValidationUnits(self._problem, "task")
        draw_indices = arviz_export.select_exported_draws(draws, task_units)
        psis_result = self._get_psis_result(by)
        return arviz_export.build_arviz_tree(
            self.idata, draws, draw_indices, task_units, psis_result, self._metadata.seed
        )

    def __repr__(self) -> str:
        sizes = self._draws.params.sizes
        status = "converged" if self.converged else "not converged: see diagnose()"
        if self._metadata.sampler_config.method == "laplace":
            verdict = "adequate" if self.converged else "not adequate: see diagnose()"
            status = "laplace, " + verdict
        if self.partial:
            status = "partial: interrupted"
        if (mode_count := len(self._get_mode_fits())) > 1:
            status = f"{mode_count} modes, {status}"
        return (
            f"Fit({type(self.model).__name__}, {sizes['chain']} x {sizes['draw']} draws, {status})"
        )

    def __str__(self) -> str:
        return make_fit_card(self).to_text()

    def _repr_html_(self) -> str:
        return make_fit_card(self).to_html()
