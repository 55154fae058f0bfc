"""Integrate a person's own group effects, such as (alt | person), out of their likelihood.

The importance proposal of an effect, in standard deviations, is a normal with the moments of its
draws. If the person informed the draws, the sampler's draw is one of the points. The reciprocal of
the estimate is then unbiased, as importance sampling for leave-one-out requires.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.utils.numerics import TINY
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray


class PersonEffectProposal:
    """Proposes the effects of the persons in `design`, for the complete draws `draw_indices`."""

    def __init__(self, draws: PosteriorDraws, draw_indices: IntArray, design: DesignMatrix) -> None:
        index = design.group_effects
        assert index is not None
        self._draws = draws
        self._population_indices = draws.complete_draw_indices[draw_indices]

        row_persons = design.person[offsets_to_group_indices(design.task_offsets)]
        row_counts = csr_array((np.ones(len(row_persons)), (row_persons, design.unique_row_index)))
        is_read = row_counts @ abs(index.matrix) != 0  # (person, effect)
        effects = np.flatnonzero(index.is_person_effect & (is_read.sum(axis=0) > 0))
        self._incidence = is_read[:, effects].astype(float)

        # Both are indices from the end of `structural_parameters`.
        self._effect_indices = effects - index.effect_count
        sd_indices = index.effect_blocks[effects] - index.parameter_count
        parameters = [draws.populations[i].structural_parameters for i in self._population_indices]
        self._effect_sd = np.array([values[sd_indices] for values in parameters]) + TINY
        sampled_effects = np.array([values[self._effect_indices] for values in parameters])
        self._sampled_noise = sampled_effects / self._effect_sd  # (draw, effect)
        self._mean = self._sampled_noise.mean(axis=0)
        self._sd = self._sampled_noise.std(axis=0) + TINY

    @property
    def sampled_log_ratio(self) -> FloatArray:
        """The log ratio (person, draw) of the prior to the proposal, at the sampler's draws."""
        return self._compute_log_ratio(self._sampled_noise)

    def _compute_log_ratio(self, noise: FloatArray) -> FloatArray:
        log_ratio = (((noise - self._mean) / self._sd) ** 2 - noise**2) / 2 + np.log(self._sd)
        return np.asarray(self._incidence @ log_ratio.T)

    def iter_points(
        self, point_count: int, rng: np.random.Generator
    ) -> Iterator[tuple[PosteriorDraws, FloatArray]]:
        """Yield the draws with proposed effects, and the log ratio (person, draw) at those."""
        for _ in range(point_count):
            noise = rng.normal(self._mean, self._sd, self._sampled_noise.shape)
            populations = list(self._draws.populations)
            for i, effects in zip(self._population_indices, self._effect_sd * noise, strict=True):
                values = populations[i].structural_parameters.copy()
                values[self._effect_indices] = effects
                populations[i] = populations[i]._replace(structural_parameters=values)
            yield self._draws.with_populations(populations), self._compute_log_ratio(noise)
