"""Add group effects to the pilot of any model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from choicezoo.estimation.group_effects.logit import GroupLogitFit, fit_group_logit
from choicezoo.estimation.group_effects.posterior import EffectPosterior
from choicezoo.estimation.point_estimate import GroupEffectQuadratic, PilotEstimate
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD
from choicezoo.utils.typing import FloatArray

_PILOT_SD_RANGE = (0.05, 3.0)  # in units of utility
_MAX_COUPLING_ELEMENTS = 2_000_000


def fit_pilot_with_group_effects(
    likelihood: Likelihood, fit_pilot: Callable[[Likelihood], PilotEstimate]
) -> PilotEstimate:
    """Fit the effects under a multinomial logit, and run `fit_pilot` with those effects fixed."""
    logit = fit_group_logit(likelihood.design)
    pilot = fit_pilot(likelihood.with_fixed_group_parameters(logit.group_parameters))
    return add_group_parameters(pilot, logit)


def add_group_parameters(pilot: PilotEstimate, logit: GroupLogitFit) -> PilotEstimate:
    """Complete a pilot, and its `other_modes`, that was fitted with the effects of `logit`."""
    # An SD's posterior mean is above 0 even if its mode is not.
    scale = logit.posterior.index.block_scale
    sd = (np.maximum(logit.sd, logit.sd_standard_errors / 2) * scale).clip(*_PILOT_SD_RANGE) / scale
    posterior = logit.posterior.with_sd(sd)
    precision_change = 1 / logit.posterior.prior_variance - 1 / posterior.prior_variance
    effect_change = posterior.solve_marginal((precision_change * logit.effects)[:, None])[:, 0]
    effects = logit.effects + effect_change
    extra_covariance = posterior.coef_covariance - posterior.conditional_coef_covariance

    def complete_mode(mode: PilotEstimate) -> PilotEstimate:
        # This is inv(inv(information) + extra_covariance), which allows a singular `information`.
        inflation = np.eye(len(extra_covariance)) + mode.information @ extra_covariance
        information = np.linalg.solve(inflation, mode.information)
        return replace(
            mode,
            params=mode.params | {GROUP_SD.name: sd, GROUP_EFFECT.name: effects},
            information=(information + information.mT) / 2,
            group_quadratic=_create_quadratic(posterior, effects, mode),
            other_modes=tuple(map(complete_mode, mode.other_modes)),
        )

    return complete_mode(pilot)


def _create_quadratic(
    posterior: EffectPosterior, effects: FloatArray, pilot: PilotEstimate
) -> GroupEffectQuadratic:
    """Return the quadratics that reproduce each effect's conditional mean and variance."""
    total_precision = 1 / posterior.covariance.diagonal()
    precision = (total_precision - 1 / posterior.prior_variance).clip(0)
    linear_term = total_precision * effects
    coef = np.atleast_2d(pilot.params["coef"])
    if not 0 < coef.size * len(effects) <= _MAX_COUPLING_ELEMENTS:
        return GroupEffectQuadratic(precision, linear_term)

    # The effects follow the mean of the segments or tastes, weighted by their information.
    information = pilot.information.reshape(len(coef), -1)
    weight = np.maximum(information @ posterior.conditional_coef_covariance.ravel(), 1e-6)
    coupling = np.kron(weight / weight.sum(), total_precision[:, None] * posterior.coupling)
    return GroupEffectQuadratic(precision, linear_term + coupling @ coef.ravel(), coupling)
