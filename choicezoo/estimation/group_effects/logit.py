"""Fit a multinomial logit with group effects, by Newton's method on sparse matrices.

The effects have a normal variational posterior. Its bound on the expected log-likelihood is the
logit's log-likelihood with a *variance offset* added to each utility, minus the chosen offsets.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import compute_prior_precision
from choicezoo.estimation.group_effects.information import EffectDesign, LogitInformation
from choicezoo.estimation.group_effects.posterior import EffectPosterior
from choicezoo.estimation.sandwich import compute_kish_factor
from choicezoo.parameters.group_effects import GROUP_SD_PRIOR_SCALE
from choicezoo.utils.typing import FloatArray

_INITIAL_SD = 0.5  # in units of utility
_MAX_ITERATIONS = 100
_MAX_BACKTRACKING_STEPS = 30
_CONVERGENCE_TOLERANCE_SE = 0.01  # the change per iteration, in standard errors
_MAX_QUADRATIC_STEP = 1.0  # in units of utility; after a longer step, the SDs are not updated
_MIN_DAMPING = 0.25


@dataclass(frozen=True, eq=False)
class GroupLogitFit:
    """A multinomial logit with group effects, under the default priors."""

    coef: FloatArray  # (term,)
    effects: FloatArray  # (effect,), the posterior means
    variance_offsets: FloatArray  # (unique row,)
    row_scores: FloatArray  # (unique row,), the gradient in the utilities
    posterior: EffectPosterior
    loglik: float  # with the effects integrated out
    converged: bool

    @property
    def sd(self) -> FloatArray:
        """The standard deviation of each block of effects."""
        return self.posterior.sd

    @property
    def sd_standard_errors(self) -> FloatArray:
        """The standard error of each element of `sd`."""
        return self.posterior.compute_sd_standard_errors()

    @property
    def group_parameters(self) -> FloatArray:
        """The values that end a likelihood's `structural_parameters`."""
        return np.append(self.sd, self.effects)


class _LogitState(NamedTuple):
    """The coefficients and effects, with the log-likelihood and the rows' probabilities."""

    coef: FloatArray
    effects: FloatArray
    loglik: float
    probability: FloatArray


def to_effective_weights(design: DesignMatrix) -> DesignMatrix:
    """Return `design` with survey weights that sum to Kish's effective sample size.

    Otherwise the extra noise that unequal weights cause would inflate the effects' SDs.
    """
    if not design.has_survey_weights:
        return design
    return design.with_weights(design.weight / compute_kish_factor(design.weight))


def _merge_identical_tasks(design: DesignMatrix) -> DesignMatrix:
    """Return `design` with one weighted task for each distinct binary choice."""
    if not design.is_binary:
        return design
    assert design.chosen is not None
    weight = np.bincount(2 * design.unique_row_index + design.chosen + 1, design.weight)
    keys = np.flatnonzero(weight)
    zeros = np.zeros(len(keys), np.int64)
    return replace(
        design,
        unique_row_index=keys // 2,
        chosen=keys % 2 - 1,
        weight=weight[keys],
        task_offsets=np.arange(len(keys) + 1),
        person=zeros,
        alt=zeros,
    )


def _evaluate_logit(
    design: EffectDesign, coef: FloatArray, effects: FloatArray, offsets: FloatArray
) -> _LogitState:
    """Return the log-likelihood and the probabilities, with `offsets` (unique row,) added."""
    stages = design.stages
    utility = stages.matrix @ coef + design.index.matrix @ effects + offsets
    if stages.offset is not None:
        utility += stages.offset
    utility = design.row_sign * utility[stages.unique_row_index]
    if stages.is_binary:
        loglik = stages.weight @ log_expit((2 * design.is_chosen - 1) * utility)
        return _LogitState(coef, effects, float(loglik), expit(utility))

    first_rows = stages.task_offsets[:-1]
    utility -= np.maximum.reduceat(utility, first_rows)[design.row_tasks]
    utility -= np.log(np.add.reduceat(np.exp(utility), first_rows))[design.row_tasks]
    loglik = (design.row_weight * design.is_chosen) @ utility
    return _LogitState(coef, effects, float(loglik), np.exp(utility))


def _take_newton_step(
    posterior: EffectPosterior, state: _LogitState, offsets: FloatArray
) -> tuple[_LogitState, float, float]:
    """Return the new state, and the full step's length in standard errors and in utility."""
    design = posterior.design
    row_scores = design.sum_by_unique_row(design.compute_row_scores(state.probability))
    coef_gradient = row_scores @ design.stages.matrix - posterior.coef_precision @ state.coef
    effect_gradient = row_scores @ design.index.matrix - state.effects / posterior.prior_variance
    coef_step = posterior.coef_covariance @ (coef_gradient - effect_gradient @ posterior.coupling)
    effect_step = posterior.solve_conditional(effect_gradient[:, None])[:, 0]
    effect_step -= posterior.coupling @ coef_step

    def compute_log_joint(trial: _LogitState) -> float:
        coef_penalty = trial.coef @ posterior.coef_precision @ trial.coef / 2
        return float(trial.loglik - coef_penalty - posterior.compute_penalty(trial.effects))

    min_log_joint = compute_log_joint(state) - 1e-12 * abs(state.loglik)
    for length in 0.5 ** np.arange(_MAX_BACKTRACKING_STEPS):
        trial = _evaluate_logit(
            design, state.coef + length * coef_step, state.effects + length * effect_step, offsets
        )
        if compute_log_joint(trial) >= min_log_joint:
            break

    variance = np.append(posterior.coef_covariance.diagonal(), posterior.marginal_variance)
    step_se = abs(np.append(coef_step, effect_step) / np.sqrt(variance)).max()
    utility_step = design.stages.matrix @ coef_step + design.index.matrix @ effect_step
    curvature = posterior.information.logit.row_curvature
    return trial, float(step_se), float(np.sqrt(curvature @ utility_step**2 / curvature.sum()))


def adapt_damping(damping: float, change: float, previous_change: float) -> float:
    """Return the factor on the next step, which falls while the steps grow.

    With large SDs and few choices by level, the undamped iteration can oscillate.
    """
    return max(damping / 2, _MIN_DAMPING) if change > previous_change else min(1.5 * damping, 1)


def fit_group_logit(
    design: DesignMatrix, sd_prior_scale: float = GROUP_SD_PRIOR_SCALE
) -> GroupLogitFit:
    """Fit a multinomial logit with the group effects of `design`, ignoring any lookups.

    The SDs maximize the likelihood with the effects and the coefficients integrated out (REML),
    under half-normal priors with the scale `sd_prior_scale`.
    """
    coef_precision = compute_prior_precision(design)
    effect_design = EffectDesign.from_design(_merge_identical_tasks(to_effective_weights(design)))
    index = effect_design.index
    sd = _INITIAL_SD / index.block_scale
    offsets: FloatArray = np.zeros(design.unique_row_count)
    state = _evaluate_logit(
        effect_design, np.zeros(len(design.terms)), np.zeros(index.effect_count), offsets
    )

    damping = 1.0
    previous_change = np.inf
    for _ in range(_MAX_ITERATIONS):
        information = LogitInformation(effect_design, state.probability).to_effect_information()
        posterior = EffectPosterior(information, sd, coef_precision)
        state, change, utility_change = _take_newton_step(posterior, state, offsets)
        if utility_change > _MAX_QUADRATIC_STEP:
            continue

        sd_step = posterior.update_sd(state.effects, sd_prior_scale) - sd
        change = max(change, abs(sd_step / posterior.compute_sd_standard_errors()).max())
        if max(change, previous_change) < _CONVERGENCE_TOLERANCE_SE:
            break
        damping = adapt_damping(damping, change, previous_change)
        previous_change = change
        sd = sd + damping * sd_step
        offsets = offsets + damping * (posterior.compute_variance_offsets() - offsets)
        state = _evaluate_logit(effect_design, state.coef, state.effects, offsets)

    row_scores = effect_design.sum_by_unique_row(
        effect_design.compute_row_scores(state.probability)
    )
    loglik = float(state.loglik - row_scores @ offsets - posterior.compute_penalty(state.effects))
    converged = change < _CONVERGENCE_TOLERANCE_SE
    return GroupLogitFit(
        state.coef, state.effects, offsets, row_scores, posterior, loglik, converged
    )
