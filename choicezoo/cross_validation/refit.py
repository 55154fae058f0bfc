"""Refit a model without some tasks or persons, and predict them.

A unit is held out by removing its weight. So the terms and the priors do not change, even if every
observation of a rare level is held out.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDDataLOOKFold
from scipy.optimize import brentq
from scipy.special import expit, log_expit, logsumexp, softmax

from choicezoo.cross_validation.pointwise_loglik import (
    MAX_INTEGRATION_VARIANCE,
    CrossValidationUnits,
    iter_person_loglik,
)
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.problem.parameter_table import flatten_parameters
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.utils.executors import ExecutorLike, map_jobs
from choicezoo.utils.typing import FloatArray, IntArray
from choicezoo.utils.validation import validate_integer
from choicezoo.utils.warnings import ConvergenceWarning

# Samples under given task weights.
type RefitFunction = Callable[[FloatArray, np.random.Generator], PosteriorDraws]

_MAX_DRAWS = 1000
_INTEGRATION_PAIR_COUNT = 16
_MAX_REFIT_RHAT = 1.1  # lenient, because predictions converge long before every coefficient does
_MAX_UNSAMPLED_MASS = 0.1  # the fraction of a leave-one-out posterior that the draws may miss
# Limits on the sum of squared normalized weights, which is 1 over the effective number of draws.
_MAX_NOISY_SQUARED_WEIGHT_SUM = 0.1
_MAX_OUTLIER_SQUARED_WEIGHT_SUM = 0.5
_logger = logging.getLogger("choicezoo")


class Fold(NamedTuple):
    """The units that one refit predicts.

    Attributes
    ----------
    indices : IntArray
        The tasks or persons to predict.
    training_weight : FloatArray or None
        The task weights of the refit, if it omits more than `indices`.
    """

    indices: IntArray
    training_weight: FloatArray | None = None


class FoldResult(NamedTuple):
    """The predictions for the tasks or persons of one fold.

    Attributes
    ----------
    elpd : FloatArray
        The log predictive density, per unit of weight.
    elpd_variance : FloatArray
        The variance that integration adds to `elpd`.
    is_unreliable : bool
        Whether the refit raised a warning.
    """

    elpd: FloatArray
    elpd_variance: FloatArray
    is_unreliable: bool


def _compute_bridge_weights(log_ratios: Sequence[FloatArray]) -> tuple[list[FloatArray], float]:
    """Weight a refit's draws, and optionally the full fit's, to represent the refit's posterior.

    Return the log weights of each set of draws, and the overlap of the two posteriors in draws.

    `log_ratios` has, for each set of draws, the log-likelihood of the held-out data. An outlier is
    probable only far in the refit's tail, which is where the full fit's draws lie. The ratio of the
    two normalizing constants comes from optimal bridge sampling (Meng and Wong 1996).
    """
    refit_ratios, *full_fit_ratios = log_ratios
    refit_draw_count = len(refit_ratios)
    if not full_fit_ratios:
        return [np.full(refit_draw_count, -np.log(refit_draw_count))], 0

    pooled_ratios = np.concatenate(log_ratios)
    bracket_margin = np.log(len(pooled_ratios)) + 1
    shift = brentq(
        lambda candidate: expit(candidate - pooled_ratios).sum() - refit_draw_count,
        pooled_ratios.min() - bracket_margin,
        pooled_ratios.max() + bracket_margin,
    )
    log_weights = [log_expit(shift - ratios) - np.log(refit_draw_count) for ratios in log_ratios]
    return log_weights, expit(shift - full_fit_ratios[0]).sum()


class _PooledPrediction(NamedTuple):
    """Predictions by held-out task or person, from the pooled draws of a refit and the full fit."""

    elpd: FloatArray
    squared_weight_sum: FloatArray  # over the refit's draws, normalized by their predictive density
    overlap: float  # of the two posteriors, in draws
    integration_variance: FloatArray | float = 0.0


def _predict_tasks(
    posteriors: Sequence[PosteriorDraws], full_likelihood: Likelihood, tasks: IntArray
) -> _PooledPrediction:
    """Estimate each task's log predictive density given the other tasks.

    `posteriors` has the refit's draws, optionally followed by the full fit's.
    """
    refit_draws = posteriors[0]
    refit_likelihood = refit_draws.problem.likelihood
    is_bridged = len(posteriors) > 1

    def iter_draws(draws: PosteriorDraws) -> Iterator[LikelihoodParameters]:
        return draws.iter_person_parameters(slice(None), draws.get_thinned_indices(_MAX_DRAWS))

    def compute_log_ratio(draw: LikelihoodParameters) -> float:
        return float(
            full_likelihood.compute_person_loglik(draw).sum()
            - refit_likelihood.compute_person_loglik(draw).sum()
        )

    log_ratios = [np.array(list(map(compute_log_ratio, iter_draws(draws)))) for draws in posteriors]
    log_weights, overlap = _compute_bridge_weights(log_ratios)

    person = full_likelihood.design.person[tasks]
    shares_person = (np.bincount(person)[person] > 1) & full_likelihood.is_panel & is_bridged
    # Latent class models have competing optima, and omitting several informative tasks at once can
    # change which one dominates.
    needs_reweighting = shares_person | (
        full_likelihood.is_panel
        and is_bridged
        and not refit_draws.has_person_coefficients
        and len(tasks) > 1
    )

    # Running sums over draws, on the log scale.
    elpd, log_sum, log_square_sum, log_inverse_sum, refit_log_inverse_sum = np.full(
        (5, len(tasks)), -np.inf
    )
    for draws, set_weights, set_ratios in zip(posteriors, log_weights, log_ratios, strict=True):
        for draw, log_weight, log_ratio in zip(
            iter_draws(draws), set_weights, set_ratios, strict=True
        ):
            fold_loglik = full_likelihood.predict_probabilities(
                [refit_likelihood.condition_on_choices(draw)]
            )[1][tasks]
            # The log-likelihood of each task when only that task is omitted.
            loo_loglik = fold_loglik
            if needs_reweighting.any():
                loo_loglik = full_likelihood.compute_conditional_loglik(draw)[
                    full_likelihood.packed_index.task[tasks]
                ]

            elpd = np.logaddexp(elpd, log_weight + fold_loglik)
            log_inverse_sum = np.logaddexp(log_inverse_sum, log_weight + log_ratio - loo_loglik)
            if draws is refit_draws:
                log_sum = np.logaddexp(log_sum, fold_loglik)
                log_square_sum = np.logaddexp(log_square_sum, 2 * fold_loglik)
                refit_log_inverse_sum = np.logaddexp(refit_log_inverse_sum, -loo_loglik)

    # Omitting several of a person's tasks may change their segment, when omitting one would not. So
    # the pooled draws are reweighted to omit one task at a time. Without overlap, the refit's
    # region may have as much mass as one draw, and that mass must be negligible.
    loo_elpd = logsumexp(np.hstack(log_weights) + np.hstack(log_ratios)) - log_inverse_sum
    log_unsampled_mass = refit_log_inverse_sum - 2 * np.log(len(log_ratios[0])) + loo_elpd
    is_reliable = (overlap >= 1) | (log_unsampled_mass < np.log(_MAX_UNSAMPLED_MASS))
    squared_weight_sum = np.where(shares_person, ~is_reliable, np.exp(log_square_sum - 2 * log_sum))
    elpd = np.where(needs_reweighting & is_reliable, loo_elpd, elpd)
    return _PooledPrediction(elpd, squared_weight_sum, overlap)


def _predict_persons(
    posteriors: Sequence[PosteriorDraws], full_design: DesignMatrix, persons: IntArray, rng: Any
) -> _PooledPrediction:
    """Estimate the log predictive density of all the choices of each held-out person.

    `posteriors` has the refit's draws, optionally followed by the full fit's.
    """
    blocks_by_posterior = []
    for draws, held_out_design in zip(posteriors, (full_design, None), strict=False):
        draw_indices = draws.get_thinned_indices(_MAX_DRAWS)
        blocks = iter_person_loglik(
            draws,
            draw_indices,
            persons,
            _INTEGRATION_PAIR_COUNT,
            rng,
            held_out_design=held_out_design,
        )
        blocks_by_posterior.append(list(blocks))
    logliks = [np.vstack([block.loglik for block in blocks]) for blocks in blocks_by_posterior]
    integration_variance = np.hstack(
        [
            np.zeros(len(block.indices)) + block.integration_variance
            for block in blocks_by_posterior[0]
        ]
    )

    log_weights, overlap = _compute_bridge_weights([loglik.sum(axis=0) for loglik in logliks])
    elpd = logsumexp(np.hstack(logliks) + np.hstack(log_weights), axis=1)
    squared_weight_sum = (softmax(logliks[0], axis=1) ** 2).sum(axis=1)
    return _PooledPrediction(elpd, squared_weight_sum, overlap, integration_variance)


def predict_fold(
    full_draws: PosteriorDraws,
    units: CrossValidationUnits,
    posteriors: Sequence[PosteriorDraws],
    indices: IntArray,
    rng: Any,
) -> FoldResult:
    """Predict the held-out tasks or persons `indices`, and warn if the result is unreliable.

    `posteriors` has the refit's draws, optionally followed by the full fit's.
    """
    refit_draws = posteriors[0]
    if units.by == "task":
        prediction = _predict_tasks(posteriors, full_draws.problem.likelihood, indices)
    else:
        prediction = _predict_persons(posteriors, full_draws.problem.design, indices, rng)
    elpd, squared_weight_sum, overlap, integration_variance = prediction

    findings = []
    noisy_count = np.count_nonzero(
        (integration_variance > MAX_INTEGRATION_VARIANCE)
        & (squared_weight_sum > _MAX_NOISY_SQUARED_WEIGHT_SUM)
    )
    outlier_count = np.count_nonzero(squared_weight_sum > _MAX_OUTLIER_SQUARED_WEIGHT_SUM)
    if noisy_count:
        findings.append(f"the coefficients of {noisy_count:,} persons could not be integrated out")
    elif overlap < 1 and outlier_count:
        findings.append(
            f"{outlier_count:,} of the {units.by}s are outliers that its draws do not cover"
        )

    if "coef" in refit_draws.params:
        monitored_params = refit_draws.params[["coef"]]
    else:
        monitored_params = flatten_parameters(
            refit_draws.params, refit_draws.problem.parameter_specs
        ).to_dataset(name="coef")
    rhat = float(az.rhat(monitored_params)["coef"].max())
    if rhat > _MAX_REFIT_RHAT:
        findings.append(f"R-hat reaches {rhat:.2f}")

    if findings:
        warnings.warn(
            f"In a refit for cross-validation, {' and '.join(findings)}, so its values are "
            "unreliable. Look for errors in the data where elpd_i is lowest, or fit a simpler "
            "model.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return FoldResult(elpd, integration_variance * squared_weight_sum, bool(findings))


def refit_folds(
    draws: PosteriorDraws,
    units: CrossValidationUnits,
    refit: RefitFunction,
    folds: Sequence[Fold],
    rng: np.random.Generator,
    executor: ExecutorLike,
    *,
    use_bridge: bool = False,
) -> list[FoldResult]:
    """Predict each fold from its refit, pooled with the full fit's `draws` if `use_bridge`."""

    def evaluate_fold(job: tuple[Fold, np.random.Generator]) -> FoldResult:
        fold, fold_rng = job
        task_weight = (
            units.compute_training_weights(fold.indices)
            if fold.training_weight is None
            else fold.training_weight
        )
        posteriors = [refit(task_weight, fold_rng)]
        if use_bridge:
            posteriors.append(draws)
        return predict_fold(draws, units, posteriors, fold.indices, fold_rng)

    jobs = zip(folds, rng.spawn(len(folds)), strict=True)
    return list(map_jobs(evaluate_fold, jobs, executor))


def refit_failed_units(
    draws: PosteriorDraws,
    units: CrossValidationUnits,
    refit: RefitFunction,
    folds: Sequence[IntArray],
    rng: np.random.Generator,
    executor: ExecutorLike,
) -> list[FoldResult]:
    """Predict the folds of units for which PSIS failed, with bridge sampling where it is valid."""
    if folds:
        _logger.warning(
            "Importance sampling fails for %d of the %ss. Refitting %d time(s) without them.",
            sum(map(len, folds)),
            units.by,
            len(folds),
        )
    # Bridge sampling needs the ratio of the two posteriors, whose computation applies survey
    # weights only at the task level.
    likelihood = draws.problem.likelihood
    has_task_level_weights = (
        units.by == "task" and not likelihood.is_panel and units.likelihood_power == 1
    )
    use_bridge = has_task_level_weights or not likelihood.design.has_survey_weights
    return refit_folds(
        draws, units, refit, [*map(Fold, folds)], rng, executor, use_bridge=use_bridge
    )


def run_kfold(
    draws: PosteriorDraws,
    units: CrossValidationUnits,
    in_sample_lpd: FloatArray,
    refit: RefitFunction,
    fold_count: int,
    rng: np.random.Generator,
    executor: ExecutorLike,
) -> ELPDDataLOOKFold:
    """Run K-fold cross-validation, and return ArviZ's result.

    `in_sample_lpd` has each unit's log predictive density under the full fit.
    """
    unit_count = len(units.source_indices)
    validate_integer("folds", fold_count, 2, unit_count)
    design = draws.problem.design

    # Assign the shuffled units to folds in rotation. By task, this is stratified by person.
    strata = np.zeros(unit_count, int)
    if units.by == "task":
        strata[:] = rng.permutation(len(design.persons))[design.person[units.source_indices]]
    unit_fold = np.empty(unit_count, int)
    unit_fold[np.lexsort((rng.random(unit_count), strata))] = np.arange(unit_count) % fold_count

    folds = [Fold(units.source_indices[unit_fold == index]) for index in range(fold_count)]
    fold_results = refit_folds(draws, units, refit, folds, rng, executor)
    elpd = np.empty(unit_count)
    for index, fold_result in enumerate(fold_results):
        elpd[unit_fold == index] = units.unit_weight[folds[index].indices] * fold_result.elpd

    elpd_i = xr.DataArray(elpd, {units.by: units.labels}, (units.by,))
    return ELPDDataLOOKFold(
        elpd=elpd.sum(),
        se=np.sqrt(unit_count * elpd.var(ddof=1)),
        p=(in_sample_lpd - elpd).sum(),
        n_samples=len(draws.complete_draw_indices),
        n_data_points=unit_count,
        n_folds=fold_count,
        scale="log",
        warning=any(fold_result.is_unreliable for fold_result in fold_results),
        good_k=None,  # type: ignore[arg-type]  # as in `az.loo_kfold`
        elpd_i=elpd_i,
        p_kfold_i=elpd_i.copy(data=in_sample_lpd - elpd),
    )
