"""Alternate between the estimator of any model and Newton steps in the group effects.

An estimator uses a `GroupEffectEstimator` in three steps, which do nothing without group effects:

1. It searches for its optimum on `likelihood`, in which the effects are constants.
2. It passes `alternate` a function that returns to that optimum under other constants.
3. It passes its result to `complete`, which adds the group parameters and their uncertainty.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from choicezoo.design.scaling import PRIOR_SD
from choicezoo.estimation.group_effects.covariance import ParameterExpansion, add_effect_covariance
from choicezoo.estimation.group_effects.logit import adapt_damping, fit_group_logit
from choicezoo.estimation.group_effects.posterior import EffectPosterior
from choicezoo.estimation.group_effects.profile import (
    ModelOptimum,
    OffsetLikelihood,
    ProfileLikelihood,
)
from choicezoo.estimation.optimize import ObjectiveFunction
from choicezoo.estimation.point_estimate import PointEstimate
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.typing import BoolArray, FloatArray

_EFFECTS_NOT_CONVERGED = Diagnostic.from_failure(
    "group_effects",
    "The group effects did not converge, so they may be confounded with other parameters.",
    "Use fewer group terms, or use fit.",
)
_APPROXIMATE_NESTS = Diagnostic.from_failure(
    "group_effects",
    "Too many group effects interact for their curvature under the nests to be measured, so the "
    "dissimilarities, group_sd and loglik are only approximate.",
    "Use fit, or group terms with fewer crossed levels.",
)
_MAX_APPROXIMATE_RATIO = 1.5  # of the information under nests to that of a logit
_MAX_ITERATIONS = 100
_MAX_MODEL_STEP = 0.5  # of the model's dimensionless parameters, due to the gradient correction
_MAX_STEP = 1.0  # of a row's utility, weighted by its information


@dataclass(eq=False)
class _EffectState:
    """The current effects, and their expansion at the model's latest optimum."""

    likelihood: OffsetLikelihood
    effects: FloatArray  # (effect,), the posterior means
    variance_offsets: FloatArray  # (unique row,)
    posterior: EffectPosterior
    profile: ProfileLikelihood | None = None
    diagnostics: Diagnostics = ()

    @property
    def offsets(self) -> FloatArray:
        """What the effects add to the utility of each unique row."""
        return np.asarray(self.posterior.index.matrix @ self.effects + self.variance_offsets)

    def compute_loglik_adjustment(self, row_scores: FloatArray) -> float:
        """Return the marginal log-likelihood minus that at `offsets`."""
        penalty = row_scores @ self.variance_offsets + self.posterior.compute_penalty(self.effects)
        return float(-self.likelihood.weight_ratio * penalty)


class GroupEffectEstimator:
    """The estimator of the group effects of `likelihood`, starting from a multinomial logit.

    Attributes
    ----------
    likelihood
        The likelihood, with the current effects as constants.
    loglik_adjustment
        What integrating out the effects adds to the log-likelihood of `likelihood`.
    """

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.loglik_adjustment = 0.0
        self._gradient_correction: FloatArray | float = 0.0
        self._state: _EffectState | None = None
        group_effects = likelihood.design.group_effects
        if group_effects is None or group_effects.fixed_parameters is not None:
            return

        logit = fit_group_logit(likelihood.design, PRIOR_SD)
        offset_likelihood = OffsetLikelihood.from_likelihood(likelihood)
        self._state = _EffectState(
            offset_likelihood, logit.effects, logit.variance_offsets, logit.posterior
        )
        self.likelihood = offset_likelihood.with_offsets(self._state.offsets)
        self.loglik_adjustment = self._state.compute_loglik_adjustment(logit.row_scores)

    def correct_objective(
        self, objective: ObjectiveFunction, theta: FloatArray
    ) -> ObjectiveFunction:
        """Add the term that averages `objective` over the effects, and is 0 at `theta`.

        It is linear near `theta`. A quartic penalty keeps the maximum finite in a flat direction.
        """
        correction = self._gradient_correction
        if not np.any(correction):
            return objective

        def evaluate(point: FloatArray) -> tuple[Any, FloatArray]:
            value, gradient = objective(point)
            step = point - theta
            penalty_slope = np.linalg.norm(correction) * (step @ step) * step / _MAX_MODEL_STEP**3
            increment = (correction - penalty_slope / 4) @ step
            return value + increment / np.size(value), gradient + correction - penalty_slope

        return evaluate

    def alternate(
        self,
        refit: Callable[[Likelihood], ModelOptimum],
        tolerance: float = 0.005,
        is_shiftable: BoolArray | None = None,
    ) -> None:
        """Update the effects and call `refit` in turn. The last call is on the final `likelihood`.

        Parameters
        ----------
        refit
            Maximizes a likelihood from the previous optimum. An estimator that has a gradient
            applies `correct_objective`.
        tolerance
            The largest change per iteration at convergence, in standard errors.
        is_shiftable
            (term,): whether the model can add a constant to that coefficient of every person. By
            default it can for every term.
        """
        state = self._state
        if state is None:
            return

        sd = state.posterior.sd
        row_correction: FloatArray | float = 0.0
        damping = 1.0
        previous_change = np.inf
        for iteration in range(_MAX_ITERATIONS + 1):
            optimum = refit(self.likelihood)
            profile = ProfileLikelihood(
                state.likelihood, optimum, state.effects, state.variance_offsets, state.posterior
            )
            posterior = EffectPosterior(profile.information, sd, state.posterior.coef_precision)
            state.profile, state.posterior = profile, posterior
            self.loglik_adjustment = state.compute_loglik_adjustment(profile.row_scores)

            # The row correction is the one that the model's estimator has just responded to.
            row_scores = profile.row_scores + row_correction
            step = _compute_newton_step(profile, posterior, row_scores, state.effects, is_shiftable)
            sd_step = posterior.update_sd(state.effects + step, PRIOR_SD) - sd
            variance_offsets = posterior.compute_variance_offsets()
            offset_step = variance_offsets - state.variance_offsets
            curvature = profile.information.logit.row_curvature
            changes = (
                abs(step / np.sqrt(posterior.marginal_variance)).max(),
                abs(sd_step / posterior.compute_sd_standard_errors()).max(),
                np.sqrt(curvature @ offset_step**2 / len(step)),
            )
            change = float(np.max(changes))
            is_converged = change < tolerance and (profile.is_logit or iteration > 0)
            if is_converged or iteration == _MAX_ITERATIONS:
                break

            damping = adapt_damping(damping, change, previous_change)
            previous_change = change
            step_size = float(
                np.sqrt(curvature @ profile.to_net_utility(step) ** 2 / curvature.sum())
            )
            state.effects = state.effects + damping * step / max(step_size / _MAX_STEP, 1)
            state.variance_offsets = state.variance_offsets + damping * offset_step
            sd = sd + damping * sd_step
            self._gradient_correction, row_correction = profile.compute_gradient_corrections(
                posterior, state.variance_offsets
            )
            self.likelihood = state.likelihood.with_offsets(state.offsets)

        state.diagnostics = () if is_converged else (_EFFECTS_NOT_CONVERGED,)
        has_approximate_nests = self.likelihood.nesting is not None and not profile.is_measured
        if has_approximate_nests and profile.information.ratio.max() > _MAX_APPROXIMATE_RATIO:
            state.diagnostics += (_APPROXIMATE_NESTS,)

    def complete(
        self, point: PointEstimate, expansion: ParameterExpansion | None = None
    ) -> PointEstimate:
        """Add the group parameters to `point`, an estimate on `likelihood`.

        The standard errors of an estimate that has them require its `expansion`.
        """
        state = self._state
        if state is None:
            return point

        posterior = state.posterior
        conditional = point.conditional_parameters
        equivalent_effects = state.effects + posterior.compute_equivalent_offsets()
        values = np.hstack([conditional.structural_parameters, posterior.sd, equivalent_effects])
        count = point.parameter_count
        point = replace(
            point,
            params=point.params | {GROUP_SD.name: posterior.sd, GROUP_EFFECT.name: state.effects},
            loglik=point.loglik + self.loglik_adjustment,
            conditional_parameters=conditional._replace(structural_parameters=values),
            diagnostics=point.diagnostics + state.diagnostics,
            parameter_count=None if count is None else count + len(posterior.sd),
        )
        if expansion is None or state.profile is None:
            return point
        return add_effect_covariance(point, expansion, state.profile, posterior)


def _compute_newton_step(
    profile: ProfileLikelihood,
    posterior: EffectPosterior,
    row_scores: FloatArray,
    effects: FloatArray,
    is_shiftable: BoolArray | None,
) -> FloatArray:
    """Return the step in the effects, which anticipates the response of the coefficients."""
    # At the model's optimum, the gradient in a shiftable term is only its numerical error.
    term_gradient = row_scores @ profile.terms
    if is_shiftable is not None:
        term_gradient = term_gradient * is_shiftable
    gradient = row_scores @ profile.multipliers - term_gradient @ profile.coef_shift
    gradient -= effects / posterior.prior_variance
    return posterior.solve_marginal(gradient[:, None])[:, 0]
