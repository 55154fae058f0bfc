"""A posterior with several modes, which are each checked and cross-validated as a `Fit`."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_softmax, logsumexp

from choicezoo.cross_validation.loo import LooResult, PsisResult, complete_loo, compute_elpd_se
from choicezoo.cross_validation.pointwise_loglik import HoldoutUnit
from choicezoo.diagnostics.recurrence import check_recurrence, correlate_matches
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.taste_contrasts import MIN_RECURRING_CORRELATION
from choicezoo.posterior.mode_mixture import (
    MODES_GROUP_NAME,
    PosteriorModes,
    extract_mode,
    get_sampled_chains,
)
from choicezoo.problem.problem import Problem
from choicezoo.results.cross_check import CrossCheck
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit, SamplingMetadata
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.executors import ExecutorLike
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

MIN_MODE_WEIGHT = 0.01  # a mode with less weight cannot fail a check, and gets no refit


def create_fit(problem: Problem, idata: xr.DataTree, metadata: SamplingMetadata) -> Fit:
    """Return a `MultimodalFit` if `idata` has several modes, and otherwise a `Fit`."""
    fit_class = MultimodalFit if MODES_GROUP_NAME in idata else Fit
    return fit_class(problem, idata, metadata)


class MultimodalFit(Fit):
    """A posterior with several modes.

    `idata["posterior"]` is their weighted mixture, so the inherited summaries and predictions
    apply. Diagnostics and cross-validation are computed within each mode and then combined.
    """

    @cached_property
    def _modes(self) -> PosteriorModes:
        return PosteriorModes.from_idata(self.idata)

    @cached_property
    def _mode_fits(self) -> list[Fit]:
        sampled = get_sampled_chains(self.idata)
        mode_labels = self._modes.mode_labels
        trees = (
            extract_mode(sampled, mode_labels, mode) for mode in range(len(self._modes.weight))
        )
        return [Fit(self._problem, tree, self._metadata) for tree in trees]

    def _get_mode_fits(self) -> list[Fit]:
        return self._mode_fits

    @property
    def _significant_modes(self) -> list[tuple[int, float, Fit]]:
        """The number, weight and fit of each mode with at least `MIN_MODE_WEIGHT`."""
        modes = enumerate(zip(self._modes.weight, self._mode_fits, strict=True), 1)
        return [
            (number, weight, fit) for number, (weight, fit) in modes if weight >= MIN_MODE_WEIGHT
        ]

    @cached_property
    def _mode_coefs(self) -> list[FloatArray]:
        """The median coefficients (component, term) of each mode, in units of utility."""
        return [
            np.median([draw.compute_utility_moments()[0] for draw in fit._get_populations()], 0)
            for fit in self._mode_fits
        ]

    def _check_recurrence(self) -> Diagnostics:
        coefs = {number: self._mode_coefs[number - 1] for number, *_ in self._significant_modes}
        return (check_recurrence(self._problem.design, coefs, str(self._problem.component_dim)),)

    @property
    def modes(self) -> pd.DataFrame:
        """A table of the modes, with their chains, weight, R-hat and recurring components."""
        table = pd.concat([fit.modes for fit in self._mode_fits])
        chains = [self._modes.get_chains(mode) for mode in range(len(table))]
        table = table.assign(chains=chains, weight=self._modes.weight)
        table.index = pd.RangeIndex(1, len(table) + 1, name="mode")
        correlation = [
            correlate_matches(self._problem.design, coef, self._mode_coefs[0])
            for coef in self._mode_coefs
        ]
        table[self._recurrence_columns] = np.array(correlation) >= MIN_RECURRING_CORRELATION
        table.attrs["weighting"] = self._modes.weighting
        return table

    def _compute_summary(self, **keywords: Any) -> pd.DataFrame:
        """Summarize the mixture. Its draws are shuffled, so R-hat and ESS come from the modes."""
        table = super()._compute_summary(**keywords)
        tables = [(weight, fit._summary_table) for _, weight, fit in self._significant_modes]
        diagnostic_columns: dict[str, Any] = {
            "r_hat": np.max([mode_table["r_hat"] for _, mode_table in tables], axis=0)
        }
        for name in ("ess_bulk", "ess_tail"):
            diagnostic_columns[name] = 1 / sum(
                weight**2 / mode_table[name] for weight, mode_table in tables
            )
        return table.assign(
            **{name: value for name, value in diagnostic_columns.items() if name in table}
        )

    def _check_sampler(self, mode_weight: float = 1.0) -> Diagnostics:
        """Report each check for the first mode that fails it, or else for the first mode."""
        checks: dict[str, Diagnostic] = {}
        for number, weight, fit in self._significant_modes:
            for check in fit._check_sampler(weight):
                if check.name not in checks or (checks[check.name].passed and not check.passed):
                    checks[check.name] = replace(check, finding=f"Mode {number}: {check.finding}")
        return tuple(checks.values())

    def cross_check(self, estimate: Estimate | None = None) -> CrossCheck:
        """Compare a point estimate, which lies in one mode, with the mode that agrees best.

        Parameters
        ----------
        estimate : Estimate, optional
            As in `Fit.cross_check`.

        Returns
        -------
        CrossCheck
            The cross-check of the mode that passes the most comparisons.
        """
        if estimate is None:
            estimate = self._default_estimate
        checks = (fit.cross_check(estimate) for fit in self._mode_fits)
        return max(checks, key=lambda check: check.table["passed"].sum())

    def _get_refit_starts(self) -> list[MixingDistribution]:
        return [start for fit in self._mode_fits for start in fit._get_refit_starts()]

    def _get_psis_result(self, by: HoldoutUnit) -> PsisResult:
        """Return the first mode's PSIS result, with the in-sample density of the mixture."""
        results = [fit._get_psis_result(by) for fit in self._mode_fits]
        mode_lpds = [result.in_sample_lpd for result in results]
        combined = copy(results[0])
        combined.in_sample_lpd = logsumexp(mode_lpds, axis=0, b=self._modes.weight[:, None])
        return combined

    def _compute_loo(
        self, by: HoldoutUnit, max_refit_count: int, executor: ExecutorLike
    ) -> LooResult:
        """Cross-validate within each mode, and reweight the modes for each held-out unit."""
        results = [copy(fit._get_psis_result(by)) for fit in self._mode_fits]
        units = results[0].units
        elpd = np.array([result.elpd for result in results])
        log_weights = self._reweight_modes(elpd, units.unit_weight)

        mode_loos = []
        for fit, result, log_weight in zip(self._mode_fits, results, log_weights, strict=True):
            # Refit only for the units for which this mode has a significant weight.
            result.is_failed = result.is_failed & (log_weight > np.log(MIN_MODE_WEIGHT))
            draws = fit._unadjusted_draws
            seed = self._metadata.seed
            mode_loos.append(
                complete_loo(
                    result, draws, fit._sample_with_weights, max_refit_count, seed, executor
                )
            )

        unit_weight = units.unit_weight[units.source_indices]
        elpd = np.array([mode_loo.elpd_i for mode_loo in mode_loos]) / unit_weight
        in_sample_lpd = self._get_psis_result(by).in_sample_lpd[
            results[0].representative_indices[units.source_indices]
        ]
        log_weights = self._reweight_modes(elpd, unit_weight)
        elpd_i = unit_weight * logsumexp(log_weights + elpd, axis=0)
        p_loo_i = unit_weight * in_sample_lpd - elpd_i

        dominant_mode = xr.DataArray(log_weights.argmax(axis=0), dims=by)
        pointwise_fields = {
            name: xr.concat([getattr(mode_loo, name) for mode_loo in mode_loos], "mode").isel(
                mode=dominant_mode
            )
            for name in ("pareto_k", "influence_pareto_k", "method_i")
        }
        return replace(
            mode_loos[0],
            elpd=float(elpd_i.sum()),
            se=compute_elpd_se(elpd_i),
            p=float(p_loo_i.sum()),
            warning=any(mode_loo.warning for mode_loo in mode_loos),
            elpd_i=mode_loos[0].elpd_i.copy(data=elpd_i),
            p_loo_i=mode_loos[0].p_loo_i.copy(data=p_loo_i),
            integration_error=max(mode_loo.integration_error for mode_loo in mode_loos),
            **pointwise_fields,
        )

    def _reweight_modes(self, elpd: FloatArray, unit_weight: FloatArray) -> FloatArray:
        """Return the log weights (mode, unit) without each unit, from `elpd` (mode, unit)."""
        log_weight = np.log(self._modes.weight + TINY)[:, None]
        if self._modes.weighting == "mass":  # divide out the unit's likelihood
            return np.asarray(log_softmax(log_weight - unit_weight * elpd, axis=0))
        # A stacking weight is the mean responsibility over units, so subtract this unit's term.
        responsibility = np.exp(log_softmax(log_weight + elpd, axis=0))
        weight = np.exp(log_weight) - unit_weight * responsibility / unit_weight.sum()
        weight = weight.clip(TINY)
        return np.asarray(np.log(weight / weight.sum(axis=0)))
