"""Leave-one-out cross-validation by task or by person.

Three methods are tried in turn, each on the units for which the previous one failed: PSIS, PSIS
with the individual-level coefficients integrated out, and refitting. By person, the first method
already integrates them out, with any group effects that are the person's own, since the person is
absent from the training data.
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDDataLOO
from joblib import Parallel, delayed

from choicezoo.cross_validation import pointwise_loglik, psis
from choicezoo.cross_validation.pointwise_loglik import CrossValidationUnits, LogLikelihoodBlock
from choicezoo.cross_validation.refit import RefitFunction, refit_failed_units
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.utils.executors import ExecutorLike
from choicezoo.utils.threads import get_cpu_count
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray
from choicezoo.utils.warnings import ConvergenceWarning

# Antithetic pairs of integration points, for each person and draw.
MIN_INTEGRATION_PAIRS = 4
MAX_INTEGRATION_PAIRS = 32

_MIN_DRAWS = 100
_MAX_INTEGRATED_DRAWS = 2000
# If no importance weight exceeds this multiple of their mean, a high Pareto k is a false alarm.
_MAX_BOUNDED_WEIGHT_RATIO = 2.0
_MAX_HELD_OUT_FRACTION = 0.05  # of the units. A refit that omits more does not approximate LOO.
_MAX_SERIAL_UNITS = 10_000  # with more units, PSIS runs in worker processes
_METHOD_NAMES = ["psis", "integration", "refit"]


@dataclass(kw_only=True, repr=False)
class LooResult(ELPDDataLOO):
    """ArviZ's LOO result, with the method used for each unit.

    Attributes
    ----------
    method_i : xarray.DataArray
        The method that gave each unit's value: ``"psis"``, ``"integration"`` or ``"refit"``.
    integration_error : float
        The standard error that integrating out individual-level coefficients adds to ``elpd``.
    pareto_k : xarray.DataArray
        Each unit's Pareto k under the method used. It is set to 0 for a refitted unit, and in
        place of a high value if the largest importance weight is under twice their mean.
    influence_pareto_k : xarray.DataArray
        Each unit's Pareto k under the first method tried.
    """

    method_i: xr.DataArray
    integration_error: float

    def _footer(self) -> str:
        """Extend the text of ArviZ's `ELPDData`, which names this method."""
        unit_counts = self.method_i.to_series().value_counts()
        methods = ", ".join(
            f"{unit_count:,} by {method}" for method, unit_count in unit_counts.items()
        )
        error_text = ""
        if self.integration_error:
            error_text = f" Integration error: {self.integration_error:.2f}."
        return f"{super()._footer()}\nValues: {methods}.{error_text}"


@dataclass(eq=False)
class PsisResult:
    """PSIS estimates, in arrays with an element for each task or each person.

    Attributes
    ----------
    units : CrossValidationUnits
        The units that are left out.
    relative_efficiency : float
        The effective sample size per complete draw.
    draw_count : int
        The number of complete draws.
    elpd, in_sample_lpd : FloatArray
        The leave-one-out and the in-sample log predictive density, per unit of weight.
    pareto_k, initial_pareto_k : FloatArray
        Pareto k under the latest method, and under the first one.
    elpd_variance : FloatArray
        The variance that integration adds to `elpd`.
    is_failed, is_integrated : BoolArray
        Whether the latest method failed, and whether it used integration.
    survey_shift : FloatArray
        The first-order correction for survey weights that `elpd` includes.
    representative_indices : IntArray
        The task or person whose values apply to this one. Duplicate tasks are evaluated once.
    """

    units: CrossValidationUnits
    relative_efficiency: float
    draw_count: int
    elpd: FloatArray = field(init=False)
    in_sample_lpd: FloatArray = field(init=False)
    pareto_k: FloatArray = field(init=False)
    initial_pareto_k: FloatArray = field(init=False)
    elpd_variance: FloatArray = field(init=False)
    is_failed: BoolArray = field(init=False)
    is_integrated: BoolArray = field(init=False)
    survey_shift: FloatArray = field(init=False)
    representative_indices: IntArray = field(init=False)

    def __post_init__(self) -> None:
        size = len(self.units.unit_weight)
        self.elpd = np.zeros(size)
        self.in_sample_lpd = np.zeros(size)
        self.pareto_k = np.zeros(size)
        self.initial_pareto_k = np.zeros(size)
        self.elpd_variance = np.zeros(size)
        self.is_failed = np.zeros(size, bool)
        self.is_integrated = np.zeros(size, bool)
        self.survey_shift = np.zeros(size)
        self.representative_indices = np.arange(size)

    def smooth_blocks(
        self,
        blocks: Iterable[LogLikelihoodBlock],
        whitened: FloatArray | None,
        *,
        is_first_pass: bool,
        worker_count: int = 1,
    ) -> None:
        """Run PSIS on each block, and store the results.

        `whitened` has the population draws if persons have both survey weights and individual-level
        coefficients. A unit then informs those coefficients once, and the population parameters in
        proportion to its weight. Importance sampling removes it once, and its remaining influence
        on the population parameters is removed to first order.
        """
        block_metadata: list[LogLikelihoodBlock] = []  # the blocks without their rows of `loglik`

        def iter_jobs() -> Iterator[Any]:
            for block in blocks:
                draw_count = block.loglik.shape[1]
                block_metadata.append(block._replace(loglik=np.zeros((0, draw_count))))
                relative_efficiency = min(
                    self.relative_efficiency * self.draw_count / draw_count, 1
                )
                unit_weight = self.units.likelihood_power * self.units.unit_weight[block.indices]
                if whitened is not None:
                    influence = _compute_explained_variance(block.loglik, whitened)
                    self.survey_shift[block.indices] = (1 - unit_weight) * influence
                    unit_weight = np.ones_like(unit_weight)
                yield delayed(psis.smooth_block)(block.loglik, unit_weight, relative_efficiency)

        parallel = Parallel(worker_count, max_nbytes=None, batch_size=1, pre_dispatch="1.5*n_jobs")
        block_results = parallel(iter_jobs())

        for block, rows in zip(block_metadata, block_results, strict=True):
            indices = block.indices
            pareto_k = np.where(np.isnan(rows[psis.PARETO_K_ROW]), np.inf, rows[psis.PARETO_K_ROW])
            has_high_k = pareto_k > compute_pareto_k_threshold(block.loglik.shape[1])
            has_bounded_weights = has_high_k & (
                rows[psis.MAX_WEIGHT_RATIO_ROW] < _MAX_BOUNDED_WEIGHT_RATIO
            )

            self.elpd[indices] = rows[psis.ELPD_ROW] + self.survey_shift[indices]
            self.pareto_k[indices] = np.where(has_bounded_weights, 0, pareto_k)
            self.elpd_variance[indices] = (
                block.integration_variance * rows[psis.SQUARED_WEIGHT_SUM_ROW]
            )
            self.is_failed[indices] = (has_high_k & ~has_bounded_weights) | (
                block.integration_variance > pointwise_loglik.MAX_INTEGRATION_VARIANCE
            )
            self.is_integrated[indices] = isinstance(block.integration_variance, np.ndarray)
            if is_first_pass:
                self.initial_pareto_k[indices] = rows[psis.PARETO_K_ROW]
                self.in_sample_lpd[indices] = (
                    rows[psis.IN_SAMPLE_LPD_ROW]
                    if block.in_sample_lpd is None
                    else block.in_sample_lpd
                )


def _compute_explained_variance(loglik: FloatArray, whitened: FloatArray) -> FloatArray:
    """Return the variance of each row of `loglik` (unit, draw) that is linear in `whitened`.

    The two halves of the draws have independent errors, so their product adds no bias.
    """
    loglik = loglik - loglik.mean(axis=1, keepdims=True)
    halves = np.array_split(np.arange(len(whitened)), 2)
    first, second = (loglik[:, half] @ whitened[half] / len(half) for half in halves)
    return np.asarray(np.vecdot(first, second))


def compute_elpd_se(elpd_i: FloatArray) -> float:
    """Return the standard error of the sum of `elpd_i`, by ArviZ's convention."""
    return float(np.sqrt(len(elpd_i) * elpd_i.var(ddof=1))) if len(elpd_i) > 1 else np.nan


def compute_pareto_k_threshold(draw_count: int) -> float:
    """Return the largest Pareto k at which PSIS is reliable with `draw_count` draws."""
    return float(min(1 - 1 / np.log10(draw_count), 0.7))


def run_psis(
    draws: PosteriorDraws, units: CrossValidationUnits, relative_efficiency: float, seed: int
) -> PsisResult:
    """Run PSIS on every unit, then retry the failed units with integration.

    `relative_efficiency` is the effective sample size per complete draw.
    """
    draw_count = len(draws.complete_draw_indices)
    if draw_count < _MIN_DRAWS:
        raise ValueError(
            f"LOO needs at least {_MIN_DRAWS} draws, and this fit has {draw_count}. Raise draws=."
        )
    result = PsisResult(units, relative_efficiency, draw_count)
    rng = np.random.default_rng(seed)
    thinned_indices = draws.get_thinned_indices(_MAX_INTEGRATED_DRAWS)

    def get_whitened_draws(indices: IntArray) -> FloatArray | None:
        is_needed = draws.has_person_coefficients and draws.problem.design.has_survey_weights
        return draws.whitened[draws.complete_draw_indices[indices]] if is_needed else None

    has_person_parameters = draws.has_person_coefficients or draws.problem.design.has_person_effects
    needs_integration = has_person_parameters and units.by == "person"
    draw_indices = thinned_indices if needs_integration else np.arange(draw_count)
    if units.by == "task":
        result.representative_indices = pointwise_loglik.find_representative_tasks(draws.problem)
        blocks = pointwise_loglik.iter_conditional_task_loglik(draws, draw_indices)
    else:
        blocks = pointwise_loglik.iter_person_loglik(
            draws, draw_indices, result.representative_indices, MIN_INTEGRATION_PAIRS, rng
        )
    worker_count = (
        get_cpu_count() if len(np.unique(result.representative_indices)) > _MAX_SERIAL_UNITS else 1
    )
    result.smooth_blocks(
        blocks, get_whitened_draws(draw_indices), is_first_pass=True, worker_count=worker_count
    )

    if draws.has_person_coefficients or needs_integration:
        iter_blocks = (
            pointwise_loglik.iter_marginal_task_loglik
            if units.by == "task"
            else pointwise_loglik.iter_person_loglik
        )
        # By person, the first pass has already used the smaller number of pairs.
        pair_counts = (
            [MAX_INTEGRATION_PAIRS]
            if units.by == "person"
            else [MIN_INTEGRATION_PAIRS, MAX_INTEGRATION_PAIRS]
        )
        for pair_count in pair_counts:
            failed_indices = np.flatnonzero(result.is_failed)
            blocks = iter_blocks(draws, thinned_indices, failed_indices, pair_count, rng)
            result.smooth_blocks(blocks, get_whitened_draws(thinned_indices), is_first_pass=False)
    return result


def complete_loo(
    psis_result: PsisResult,
    draws: PosteriorDraws,
    refit: RefitFunction,
    max_refit_count: int,
    seed: int,
    executor: ExecutorLike,
) -> LooResult:
    """Complete a PSIS result, by dividing its failed units among up to `max_refit_count` refits."""
    units = psis_result.units
    failed_indices = np.flatnonzero(psis_result.is_failed)
    elpd = psis_result.elpd.copy()
    pareto_k = psis_result.pareto_k.copy()
    variance = psis_result.elpd_variance.copy()
    method_codes = psis_result.is_integrated.astype(int)  # indices into _METHOD_NAMES

    refit_count = min(max_refit_count, len(failed_indices))
    rng = np.random.default_rng(seed)
    folds = [failed_indices[offset::refit_count] for offset in range(refit_count)]

    message = f"Importance sampling fails for {len(failed_indices):,} of the {units.by}s, so "
    if len(failed_indices) and not max_refit_count:
        message += "elpd is biased upward. Set refits= above 0."
    elif folds and len(folds[0]) > max(1, _MAX_HELD_OUT_FRACTION * len(units.source_indices)):
        message += "each refit omits many, and elpd is biased downward. Compare with folds=10."
    else:
        message = ""
    is_unreliable = bool(message)
    if is_unreliable:
        warnings.warn(message, ConvergenceWarning, stacklevel=4)

    fold_results = refit_failed_units(draws, units, refit, folds, rng, executor)
    for fold, fold_result in zip(folds, fold_results, strict=True):
        elpd[fold] = fold_result.elpd
        variance[fold] = fold_result.elpd_variance
        pareto_k[fold] = 0
        method_codes[fold] = _METHOD_NAMES.index("refit")
        is_unreliable |= fold_result.is_unreliable

    indices = psis_result.representative_indices[units.source_indices]
    unit_weight = units.unit_weight[units.source_indices]
    elpd_i = unit_weight * elpd[indices]
    p_loo_i = unit_weight * (psis_result.in_sample_lpd - elpd)[indices]
    # Duplicate units share one estimate, so their integration errors are perfectly correlated.
    integration_variance = variance @ np.bincount(indices, minlength=len(pareto_k)) ** 2

    def make_pointwise_array(values: Any) -> xr.DataArray:
        return xr.DataArray(values, {units.by: units.labels}, units.by)

    return LooResult(
        elpd=float(elpd_i.sum()),
        se=compute_elpd_se(elpd_i),
        p=float(p_loo_i.sum()),
        n_samples=psis_result.draw_count,
        n_data_points=len(elpd_i),
        scale="log",
        warning=is_unreliable,
        good_k=compute_pareto_k_threshold(psis_result.draw_count),
        elpd_i=make_pointwise_array(elpd_i),
        p_loo_i=make_pointwise_array(p_loo_i),
        pareto_k=make_pointwise_array(pareto_k[indices]),
        influence_pareto_k=make_pointwise_array(psis_result.initial_pareto_k[indices]),
        method_i=make_pointwise_array(np.array(_METHOD_NAMES, object)[method_codes[indices]]),
        integration_error=float(np.sqrt(integration_variance)),
    )
