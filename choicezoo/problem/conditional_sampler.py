"""Sample individual-level coefficients given the choices, from population-level draws only."""

from collections.abc import Iterator
from itertools import cycle, islice

import numpy as np

from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.problem.posterior_draws import get_thinned_indices
from choicezoo.utils.typing import BoolArray

_WARMUP_STEPS_PER_DIMENSION = 60
_MIN_WARMUP_STEP_COUNT = 300
_MAX_WARMUP_STEP_COUNT = 3000
_STEPS_PER_DRAW = 5
_INITIAL_STEP_SIZE = 0.5
_TARGET_ACCEPTANCE = 0.25
_ADAPTATION_RATE = 0.2


class ConditionalSampler:
    """A preconditioned Crank-Nicolson Metropolis chain on each person's standard normal noise.

    Its proposals preserve the mixing distribution, so the acceptance ratio needs only the
    likelihood. The constructor runs the warm-up, which adapts a step size for each person.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        populations: list[MixingDistribution],
        rng: np.random.Generator,
    ) -> None:
        self._likelihood = likelihood
        self._populations = populations
        self._rng = rng
        self._noise = rng.standard_normal((likelihood.group_count, *populations[0].mean.shape))
        self._step_size = np.full(likelihood.group_count, _INITIAL_STEP_SIZE)

        step_count = max(_WARMUP_STEPS_PER_DIMENSION * self._noise[0].size, _MIN_WARMUP_STEP_COUNT)
        step_count = min(step_count, _MAX_WARMUP_STEP_COUNT)
        for is_accepted in islice(self._iter_steps(populations[0]), step_count):
            self._step_size *= np.exp(_ADAPTATION_RATE * (is_accepted - _TARGET_ACCEPTANCE))
            self._step_size = self._step_size.clip(max=1)

    def _iter_steps(self, population: MixingDistribution) -> Iterator[BoolArray]:
        """Advance every person's chain, and yield which proposals were accepted.

        Nothing is yielded for a model without random coefficients.
        """
        likelihood = self._likelihood
        covariates = likelihood.design.person_covariates
        loglik = likelihood.compute_group_loglik(
            population.transform_noise(covariates, self._noise)
        )
        while population.sd is not None:
            step_size = self._step_size[:, None, None]
            innovation = self._rng.standard_normal(self._noise.shape)
            proposal = np.sqrt(1 - step_size**2) * self._noise + step_size * innovation
            proposal_loglik = likelihood.compute_group_loglik(
                population.transform_noise(covariates, proposal)
            )

            is_accepted = proposal_loglik > loglik - self._rng.exponential(size=len(loglik))
            self._noise[is_accepted] = proposal[is_accepted]
            loglik = np.where(is_accepted, proposal_loglik, loglik)
            yield is_accepted

    def iter_draws(self, draw_count: int) -> Iterator[LikelihoodParameters]:
        """Yield `draw_count` draws of all persons, cycling over evenly spaced population draws."""
        for index in islice(
            cycle(get_thinned_indices(len(self._populations), draw_count)), draw_count
        ):
            population = self._populations[index]
            list(islice(self._iter_steps(population), _STEPS_PER_DRAW))
            draw = population.transform_noise(
                self._likelihood.design.person_covariates, self._noise
            )
            yield self._likelihood.condition_on_choices(draw)
