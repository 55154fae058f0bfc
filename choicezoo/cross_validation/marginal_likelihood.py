"""The marginal likelihood of a person's choices, with individual-level coefficients integrated out.

For each population draw, antithetic pairs of points are drawn from a Student-t proposal around the
person's approximate posterior. The mean of their importance weights is unbiased for the marginal
likelihood. If the first point is the sampler's draw of that person, the *reciprocal* of the mean is
unbiased for the reciprocal of the marginal likelihood, which is the weight that LOO needs. In both
cases, using few points only adds variance, which averages out over the population draws.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from choicezoo.cross_validation.psis import compute_log_mean_exp
from choicezoo.cross_validation.shared_deviations import SharedDeviationProposal
from choicezoo.cross_validation.student_t import compute_log_student_t, sample_radial_factor
from choicezoo.estimation.laplace_em.person_modes import PersonPrior, compute_laplace_approximations
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.likelihood.numba import person_whitening
from choicezoo.parameters.population import MixingDistribution, average_distributions
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray, IntArray

_RNG_STREAM_COUNT = 8  # fixed, so that results do not depend on the number of cores


class MarginalLikelihoodEstimate(NamedTuple):
    """Importance sampling estimates of each person's log marginal likelihood.

    Attributes
    ----------
    loglik : FloatArray
        The estimates, of shape (person, draw).
    independent_loglik : FloatArray
        The same estimates without the sampler's draw of the person.
    integration_variance : FloatArray
        By person, the Monte Carlo variance of `loglik` in one draw.
    """

    loglik: FloatArray
    independent_loglik: FloatArray
    integration_variance: FloatArray


class _IndependentProposal:
    """Proposes each person's latent normals, which are independent between the components."""

    def __init__(
        self,
        likelihood: Likelihood,
        mean_population: MixingDistribution,
        initial_modes: FloatArray | None,
    ) -> None:
        assert mean_population.sd is not None
        self._likelihood = likelihood
        self._random_indices = np.flatnonzero(mean_population.sd.any(axis=0))
        self._negative_hessian, linear_term = compute_laplace_approximations(
            likelihood, mean_population, self._random_indices, initial_modes
        )
        self._quadratics = person_whitening.pack_quadratics(self._negative_hessian, linear_term)

    def sample_log_weights(
        self,
        population: MixingDistribution,
        person_draw: FloatArray | None,
        pair_count: int,
        rng: np.random.Generator,
    ) -> FloatArray:
        """Return the log importance weights (person, pair), averaged within antithetic pairs."""
        likelihood = self._likelihood
        random_indices = self._random_indices
        person_count = likelihood.group_count
        component_count = len(population.mean)
        dimension_count = component_count * len(random_indices)

        prior = PersonPrior(population, likelihood.design.person_covariates, random_indices)
        noise = rng.standard_normal(
            (person_count, component_count, pair_count + 1, len(random_indices))
        )
        noise *= sample_radial_factor((person_count, 1, pair_count + 1, 1), dimension_count, rng)
        noise[:, :, 0] = 0  # so that the first transformed point is the proposal's center

        points, log_jacobian, _ = person_whitening.transform_noise(
            prior.random_mean, prior.precision, self._quadratics, noise
        )
        center = points[:, :, :1]
        squared_distance = np.einsum("pkmd,pkmd->pm", noise, noise)[:, 1:]
        offsets = points[:, :, 1:] - center
        if person_draw is not None:
            first_offset = person_draw[:, :, None, random_indices] - center
            offsets[:, :, :1] = first_offset
            hessian_term = np.vecdot(first_offset @ self._negative_hessian, first_offset).sum(1)
            squared_distance[:, :1] = prior.compute_quadratic_form(first_offset) + hessian_term

        log_joint = np.logaddexp(
            *(
                prior.compute_log_joint(likelihood, center + offset)
                for offset in (offsets, -offsets)
            )
        )
        log_proposal = compute_log_student_t(squared_distance, dimension_count)
        return np.asarray(log_joint - log_proposal - np.log(2) + log_jacobian[:, None])


def estimate_marginal_loglik(
    likelihood: Likelihood,
    populations: Sequence[MixingDistribution],
    pair_count: int,
    rng: np.random.Generator,
    *,
    initial_modes: FloatArray | None = None,
    person_draws: FloatArray | None = None,
) -> MarginalLikelihoodEstimate:
    """Estimate each person's log marginal likelihood under each of `populations`.

    `person_draws` (draw, person, component, term) has the sampler's draws of these persons' latent
    normals, and `initial_modes` (person, component, term) has initial values for their modes.
    """
    mean_population = average_distributions(populations)
    proposal = (
        _IndependentProposal(likelihood, mean_population, initial_modes)
        if mean_population.component_correlation is None
        else SharedDeviationProposal(likelihood, mean_population, rng)
    )

    def integrate_draw(
        population: MixingDistribution, person_draw: FloatArray | None, rng: np.random.Generator
    ) -> FloatArray:
        """Return the three fields of the result for one population draw, as (3, person)."""
        log_weight = proposal.sample_log_weights(population, person_draw, pair_count, rng)
        loglik = compute_log_mean_exp(log_weight)
        remaining_fraction = (1 - np.exp(log_weight - loglik[:, None]) / pair_count).clip(1e-12)
        jackknife_variance = (pair_count - 1) * np.log(remaining_fraction).var(axis=1)
        independent_loglik = (
            loglik if person_draw is None else compute_log_mean_exp(log_weight[:, 1:])
        )
        return np.stack([loglik, independent_loglik, jackknife_variance])

    def integrate_chunk(job: tuple[IntArray, np.random.Generator]) -> list[FloatArray]:
        draw_indices, stream_rng = job
        chunk_draws: Iterator[FloatArray | None] = (
            repeat(None)
            if person_draws is None
            else (person_draws[index] for index in draw_indices)
        )
        return [
            integrate_draw(populations[index], next(chunk_draws), stream_rng)
            for index in draw_indices
        ]

    chunks = np.array_split(np.arange(len(populations)), _RNG_STREAM_COUNT)
    jobs = zip(chunks, rng.spawn(_RNG_STREAM_COUNT), strict=True)
    loglik, independent_loglik, variance = np.stack(
        [
            values
            for chunk_values in map_in_threads(integrate_chunk, jobs)
            for values in chunk_values
        ],
        axis=-1,
    )
    return MarginalLikelihoodEstimate(loglik, independent_loglik, variance.mean(axis=1))
