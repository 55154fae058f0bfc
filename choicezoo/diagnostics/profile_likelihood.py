"""The log-likelihood of tastes, maximized over the deviation that each person's tastes share.

At deviations of 0, the subsets of tastes would stand in for the deviations, and so even duplicate
tastes would seem to improve the fit.
"""

import numpy as np

from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.utils.typing import FloatArray

_INITIAL_STEP_COUNT = 12
_WARM_STEP_COUNT = 3


class DeviationProfile:
    """The penalized log-likelihood as a function of the population parameters alone.

    `sd` (term,) has the standard deviations of the shared deviation. Each maximization starts from
    the deviations that are optimal at `reference`, whose `coef` has one row for all persons.
    """

    def __init__(self, likelihood: Likelihood, reference: LikelihoodParameters, sd: FloatArray):
        self._likelihood = likelihood
        self._sd = sd

        # Approximate each person's information by a multiple of the average one. In this basis
        # that and the prior precision are both diagonal.
        design = likelihood.design
        assert design.chosen is not None
        information = likelihood.compute_information(reference)[0].sum(axis=0)
        eigenvalues, self._basis = np.linalg.eigh(information * np.outer(sd, sd))
        choice_counts = 1 + np.bincount(design.person, design.weight * (design.chosen >= 0))
        self._curvature = 1 + np.outer(choice_counts / choice_counts.sum(), eigenvalues.clip(0))

        self._noise = np.zeros_like(self._curvature)
        self._noise = self._maximize_deviations(reference, _INITIAL_STEP_COUNT)[1]

    def add_deviations(self, parameters: LikelihoodParameters) -> LikelihoodParameters:
        """Return `parameters` with the deviations that are optimal at the reference."""
        return self._add_noise(parameters, self._noise)

    def compute_loglik(self, parameters: LikelihoodParameters) -> float:
        """Return the maximum over the deviations of the log-likelihood plus their log prior."""
        return self._maximize_deviations(parameters, _WARM_STEP_COUNT)[0]

    def _add_noise(
        self, parameters: LikelihoodParameters, noise: FloatArray
    ) -> LikelihoodParameters:
        deviations = self._sd * (noise @ self._basis.T)
        return parameters._replace(coef=parameters.coef + deviations[:, None])

    def _maximize_deviations(
        self, parameters: LikelihoodParameters, step_count: int
    ) -> tuple[float, FloatArray]:
        """Run preconditioned gradient ascent with a step size for each person."""

        def evaluate_noise(noise: FloatArray) -> tuple[FloatArray, FloatArray]:
            result = self._likelihood.compute_gradient(self._add_noise(parameters, noise))
            gradient = (self._sd * result.coef.sum(axis=1)) @ self._basis - noise
            return result.loglik - np.vecdot(noise, noise) / 2, gradient

        noise = self._noise.copy()
        value, gradient = evaluate_noise(noise)
        step_size = np.ones(len(noise))
        for _ in range(step_count):
            trial = noise + step_size[:, None] * gradient / self._curvature
            trial_value, trial_gradient = evaluate_noise(trial)
            is_better = trial_value > value
            noise[is_better] = trial[is_better]
            value[is_better] = trial_value[is_better]
            gradient[is_better] = trial_gradient[is_better]
            step_size[~is_better] /= 3
        return float(value.sum()), noise
