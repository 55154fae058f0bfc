"""Leave-future-out cross-validation, which predicts each task from a fit to earlier tasks only.

Leave-one-out is invalid for events: later events would inform the prediction of the held-out one,
which is part of their history. So the later half of the tasks is split into consecutive blocks, and
each block is predicted by a separate refit.
"""

import logging
from dataclasses import dataclass

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDDataLFO

from choicezoo.cross_validation.loo import LooResult, compute_elpd_se, compute_pareto_k_threshold
from choicezoo.cross_validation.pointwise_loglik import CrossValidationUnits
from choicezoo.cross_validation.refit import Fold, RefitFunction, refit_folds
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.utils.executors import ExecutorLike
from choicezoo.utils.typing import FloatArray

_INITIAL_TRAINING_FRACTION = 0.5  # of the tasks. These are never predicted.
_MAX_IN_SAMPLE_DRAWS = 1000
_logger = logging.getLogger("choicezoo")


@dataclass(kw_only=True, repr=False)
class LeaveFutureOutResult(ELPDDataLFO, LooResult):
    """A result of ArviZ's kind "lfo_cv", which ArviZ does not compare with leave-one-out."""

    def _header(self) -> str:
        return (
            f"Computed for the latest {self.n_data_points:,} tasks, from {self.n_refits} fits to "
            "earlier tasks alone."
        )


def run_leave_future_out(
    draws: PosteriorDraws,
    times: FloatArray,
    refit: RefitFunction,
    block_count: int,
    seed: int,
    executor: ExecutorLike,
) -> LooResult:
    """Predict the later tasks in up to `block_count` blocks. `times` has each task's time."""
    problem = draws.problem
    rng = np.random.default_rng(seed)
    if block_count < 1:
        raise ValueError("Predicting events from their past alone needs refits= of 1 or more.")

    quantiles = np.linspace(_INITIAL_TRAINING_FRACTION, 1, block_count + 1)[:-1]
    cutoffs = np.unique(np.quantile(times, quantiles, method="higher"))
    cutoffs = cutoffs[cutoffs > times.min()]
    if not len(cutoffs):
        raise ValueError("The events are too close in time to fit earlier ones and predict later.")
    _logger.warning(
        "These tasks are ordered in time. Refitting %d time(s), each to earlier tasks only.",
        len(cutoffs),
    )

    task_block = np.searchsorted(cutoffs, times, "right") - 1  # -1 before the first cutoff
    units = CrossValidationUnits(problem, "task")
    weight = problem.design.weight
    folds = [
        Fold(np.flatnonzero(task_block == block), np.where(times < cutoff, weight, 0))
        for block, cutoff in enumerate(cutoffs)
    ]
    fold_results = refit_folds(draws, units, refit, folds, rng, executor)

    elpd = np.zeros(len(times))
    is_unreliable = False
    for fold, fold_result in zip(folds, fold_results, strict=True):
        elpd[fold.indices] = fold_result.elpd
        is_unreliable |= fold_result.is_unreliable

    predicted_tasks = np.flatnonzero(task_block >= 0)
    draw_count = len(draws.complete_draw_indices)
    elpd = elpd[predicted_tasks]
    in_sample_lpd = problem.likelihood.predict_probabilities(
        draws.iter_conditional_parameters(draws.get_thinned_indices(_MAX_IN_SAMPLE_DRAWS))
    )[1]
    effective_parameters = in_sample_lpd[predicted_tasks] - elpd

    def make_pointwise_array(values: FloatArray | float) -> xr.DataArray:
        array = np.broadcast_to(values, predicted_tasks.shape).copy()
        return xr.DataArray(array, {"task": predicted_tasks}, "task")

    return LeaveFutureOutResult(
        elpd=float(elpd.sum()),
        se=compute_elpd_se(elpd),
        p=float(effective_parameters.sum()),
        n_samples=draw_count,
        n_data_points=len(elpd),
        scale="log",
        warning=is_unreliable,
        good_k=compute_pareto_k_threshold(draw_count),
        elpd_i=make_pointwise_array(elpd),
        p_loo_i=make_pointwise_array(effective_parameters),
        pareto_k=make_pointwise_array(0.0),
        influence_pareto_k=make_pointwise_array(0.0),
        method_i=make_pointwise_array(np.array("refit to the past", object)),
        integration_error=0.0,
        forecast_horizon=1,
        min_observations=len(times) - len(predicted_tasks),
        refits=np.searchsorted(np.sort(times), cutoffs),
        n_refits=len(cutoffs),
        p_lfo_i=make_pointwise_array(effective_parameters),
    )
