"""The pointwise log-likelihood by task or by person, computed in blocks to bound memory."""

from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from choicezoo.cross_validation.marginal_likelihood import (
    MarginalLikelihoodEstimate,
    estimate_marginal_loglik,
)
from choicezoo.cross_validation.person_effects import PersonEffectProposal
from choicezoo.cross_validation.psis import compute_log_mean_exp
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.numba.simd import SIMD_WIDTH
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.problem.problem import Problem
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

type HoldoutUnit = Literal["task", "person"]

MAX_FREQUENCY_WEIGHT_SUM = 10_000_000  # the limit on the sum of the frequency weights
# Above this variance of the log estimate, a few points dominate an integral.
MAX_INTEGRATION_VARIANCE = 0.3
_INNER_PAIR_COUNT = 2  # over a person's coefficients, at each point of their group effects

# Limits on one block, which is in memory for all draws at once.
_MAX_BLOCK_UNITS = 1024
_TASK_DRAWS_PER_BLOCK = 4_000_000  # without integration, to amortize the overhead of each draw
_MAX_BLOCK_ROWS = 100_000
_MAX_BLOCK_ELEMENTS = 20_000_000  # of the individual-level coefficients, or of their Hessians


class LogLikelihoodBlock(NamedTuple):
    """The log-likelihood of some tasks or persons in every draw.

    Attributes
    ----------
    indices : IntArray
        The indices of the tasks or persons.
    loglik : FloatArray
        Of shape (index, draw).
    integration_variance : FloatArray or float
        By index, the Monte Carlo variance of `loglik` in one draw. It is a float only if no
        integration was used.
    in_sample_lpd : FloatArray or None
        The log of the mean likelihood over draws, if the estimate from `loglik` would be biased.
    """

    indices: IntArray
    loglik: FloatArray
    integration_variance: FloatArray | float = 0.0
    in_sample_lpd: FloatArray | None = None


class CrossValidationUnits:
    """The units that cross-validation leaves out one at a time.

    A task with an integer frequency weight counts as that many units. Any other weight is removed
    together with its task or person. A task or person with zero weight is not a unit.

    Attributes
    ----------
    by : {"task", "person"}
        The type of unit.
    source_indices : IntArray
        By unit, the index of its task or person.
    unit_weight : FloatArray
        By task or person, the weight that leaving out one of its units removes.
    labels : pandas.Index
        The label of each unit.
    likelihood_power : float
        The exponent of the likelihood in the posterior.
    """

    def __init__(self, problem: Problem, by: HoldoutUnit) -> None:
        if by not in ("task", "person"):
            raise ValueError(f"by must be 'task' or 'person', not {by!r}.")
        self.by = by
        self._design = problem.design
        self.likelihood_power = problem.design.likelihood_power
        weight = problem.design.weight
        has_repeats = not problem.design.has_survey_weights and not (weight % 1).any()

        if by == "person":
            if problem.data.tasks.roles.person is None:
                raise ValueError(
                    "These data name no persons. Pass person= when you make them, or use by='task'."
                )
            self.source_indices = np.flatnonzero(np.bincount(problem.design.person, weight))
            self.unit_weight: FloatArray = problem.design.person_weight
            self.labels = problem.design.persons[self.source_indices].rename(None)
            return

        if has_repeats and weight.max() > 1 and weight.sum() > MAX_FREQUENCY_WEIGHT_SUM:
            raise ValueError(
                f"The weights count {weight.sum():,.0f} repeats, and the limit is "
                f"{MAX_FREQUENCY_WEIGHT_SUM:,}. If they are survey weights, pass "
                "weight_type='survey'."
            )
        units_per_task = (weight if has_repeats else weight > 0).astype(int)
        self.source_indices = np.repeat(np.arange(len(weight)), units_per_task)
        self.unit_weight = np.minimum(weight, 1) if has_repeats else weight
        self.labels = (
            pd.RangeIndex(len(self.source_indices))
            if has_repeats
            else pd.Index(self.source_indices)
        )

    def compute_training_weights(self, indices: IntArray) -> FloatArray:
        """Return the task weights after removing one unit of each task or person in `indices`."""
        design = self._design
        if self.by == "person":
            return np.where(np.isin(design.person, indices), 0.0, design.weight)
        return design.weight - np.bincount(indices, self.unit_weight[indices], len(design.weight))


def find_representative_tasks(problem: Problem) -> IntArray:
    """Return, for each task, the first task with nonzero weight and an identical likelihood."""
    packed_indices = problem.likelihood.packed_index.task
    # Reversed, so that the first task is assigned last.
    weighted_tasks = np.flatnonzero(problem.design.weight)[::-1]
    first_tasks = np.full(packed_indices.max() + 1, weighted_tasks[-1])
    first_tasks[packed_indices[weighted_tasks]] = weighted_tasks
    return first_tasks[packed_indices]


def iter_conditional_task_loglik(
    draws: PosteriorDraws, draw_indices: IntArray
) -> Iterator[LogLikelihoodBlock]:
    """Yield each distinct task's log-likelihood, given its person's coefficients and choices.

    The choices that are conditioned on are those in the person's other tasks. Given the
    coefficients, they matter only through the person's segment or subset of tastes.
    """
    likelihood = draws.problem.likelihood
    distinct_tasks = np.unique(find_representative_tasks(draws.problem))
    task_by_packed_index = np.full(len(likelihood.packed.task_table) * SIMD_WIDTH, -1)
    task_by_packed_index[likelihood.packed_index.task[distinct_tasks]] = distinct_tasks

    block_size = max(_MAX_BLOCK_UNITS, _TASK_DRAWS_PER_BLOCK // len(draw_indices))
    for groups in _iter_slices(likelihood.packed.group_offsets[:-1] * SIMD_WIDTH // block_size):
        task_indices = task_by_packed_index[likelihood.get_packed_task_range(groups)]
        packed_indices = np.flatnonzero(task_indices >= 0)
        # Split further, because a single person may have several blocks of tasks.
        for chunk in _iter_slices(np.arange(len(packed_indices)) // (4 * block_size)):
            loglik_by_draw = [
                likelihood.compute_conditional_loglik(draw, groups)[packed_indices[chunk]]
                for draw in draws.iter_person_parameters(groups, draw_indices)
            ]
            yield LogLikelihoodBlock(
                task_indices[packed_indices[chunk]], np.stack(loglik_by_draw, axis=1)
            )


def iter_marginal_task_loglik(
    draws: PosteriorDraws,
    draw_indices: IntArray,
    indices: IntArray,
    pair_count: int,
    rng: np.random.Generator,
) -> Iterator[LogLikelihoodBlock]:
    """Yield the log-likelihood of the sorted tasks `indices`, given only other choices.

    It is log P(all of the person's choices) - log P(all but this one), with the individual-level
    coefficients integrated out of both terms.
    """
    design = draws.problem.design
    for chunk in _iter_person_chunks(draws, design.person[indices], len(draw_indices)):
        tasks = indices[chunk]
        persons, task_person = np.unique(design.person[tasks], return_inverse=True)
        person_draws = np.array(list(draws.iter_latent_normals(persons, draw_indices)))
        person_means = person_draws.mean(axis=0)

        full = _integrate_persons(
            draws,
            draw_indices,
            _select_persons(design, persons),
            pair_count,
            rng,
            person_means,
            person_draws,
        )
        reduced_design = _select_persons(design, persons[task_person], omitted_tasks=tasks)
        reduced = _integrate_persons(
            draws, draw_indices, reduced_design, pair_count, rng, person_means[task_person]
        )
        yield LogLikelihoodBlock(
            tasks,
            full.loglik[task_person] - reduced.loglik,
            full.integration_variance[task_person] + reduced.integration_variance,
        )


def iter_person_loglik(
    draws: PosteriorDraws,
    draw_indices: IntArray,
    indices: IntArray,
    pair_count: int,
    rng: np.random.Generator,
    *,
    held_out_design: DesignMatrix | None = None,
) -> Iterator[LogLikelihoodBlock]:
    """Yield the marginal log-likelihood of all the choices of the persons `indices`.

    If these persons did not inform `draws`, pass their data as `held_out_design`. A person's survey
    weight is not applied.
    """
    design = held_out_design or draws.problem.design
    for chunk in _iter_person_chunks(draws, indices, len(draw_indices)):
        persons = indices[chunk]
        subset = _select_persons(design, persons)
        compute_block = (
            _integrate_person_effects if design.has_person_effects else _compute_person_block
        )
        is_held_out = held_out_design is not None
        yield compute_block(draws, draw_indices, persons, subset, pair_count, rng, is_held_out)


def _compute_person_block(
    draws: PosteriorDraws,
    draw_indices: IntArray,
    persons: IntArray,
    subset: DesignMatrix,
    pair_count: int,
    rng: np.random.Generator,
    is_held_out: bool,
) -> LogLikelihoodBlock:
    """Return the log-likelihood of `persons`, whose design is `subset`, given the group effects."""
    if draws.has_person_coefficients and is_held_out:
        marginal = _integrate_persons(draws, draw_indices, subset, pair_count, rng)
        return LogLikelihoodBlock(persons, marginal.loglik, marginal.integration_variance)
    if draws.has_person_coefficients:
        person_draws = np.array(list(draws.iter_latent_normals(persons, draw_indices)))
        person_means = person_draws.mean(axis=0)
        marginal = _integrate_persons(
            draws, draw_indices, subset, pair_count, rng, person_means, person_draws
        )
        in_sample_lpd = compute_log_mean_exp(marginal.independent_loglik)
        return LogLikelihoodBlock(
            persons, marginal.loglik, marginal.integration_variance, in_sample_lpd
        )

    likelihood = draws.problem.model.create_likelihood(subset)
    loglik_by_draw = [
        likelihood.compute_person_loglik(draw)
        for draw in draws.iter_person_parameters(persons, draw_indices)
    ]
    loglik = np.stack(loglik_by_draw, axis=1)
    if not likelihood.is_panel:  # the survey weights were applied by task, so undo them
        loglik /= np.where(subset.person_weight > 0, subset.person_weight, 1)[:, None]
    return LogLikelihoodBlock(persons, loglik)


def _integrate_person_effects(
    draws: PosteriorDraws,
    draw_indices: IntArray,
    persons: IntArray,
    subset: DesignMatrix,
    pair_count: int,
    rng: np.random.Generator,
    is_held_out: bool,
) -> LogLikelihoodBlock:
    """Return `_compute_person_block`, with the persons' own group effects integrated out."""

    def compute_loglik(point_draws: PosteriorDraws, is_independent: bool) -> FloatArray:
        return _compute_person_block(
            point_draws, draw_indices, persons, subset, _INNER_PAIR_COUNT, rng, is_independent
        ).loglik

    proposal = PersonEffectProposal(draws, draw_indices, subset)
    log_weights = [
        compute_loglik(point_draws, True) + log_ratio
        for point_draws, log_ratio in proposal.iter_points(2 * pair_count, rng)
    ]
    independent_loglik = compute_log_mean_exp(np.stack(log_weights, axis=-1))
    if not is_held_out:
        log_weights[0] = compute_loglik(draws, False) + proposal.sampled_log_ratio

    loglik = compute_log_mean_exp(np.stack(log_weights, axis=-1))
    remaining_fraction = (1 - np.exp(log_weights - loglik) / len(log_weights)).clip(1e-12)
    jackknife_variance = (len(log_weights) - 1) * np.log(remaining_fraction).var(axis=0)
    return LogLikelihoodBlock(
        persons, loglik, jackknife_variance.mean(axis=1), compute_log_mean_exp(independent_loglik)
    )


def _integrate_persons(
    draws: PosteriorDraws,
    draw_indices: IntArray,
    design: DesignMatrix,
    pair_count: int,
    rng: np.random.Generator,
    initial_modes: FloatArray | None = None,
    person_draws: FloatArray | None = None,
) -> MarginalLikelihoodEstimate:
    populations = [draws.populations[index] for index in draws.complete_draw_indices[draw_indices]]
    likelihood = draws.problem.model.create_likelihood(design)
    return estimate_marginal_loglik(
        likelihood,
        populations,
        pair_count,
        rng,
        initial_modes=initial_modes,
        person_draws=person_draws,
    )


def _select_persons(
    design: DesignMatrix, persons: IntArray, omitted_tasks: IntArray | None = None
) -> DesignMatrix:
    """Return the design matrix of `persons`, which may contain duplicates.

    `omitted_tasks` has a task for each of `persons`, from which one unit is removed.
    """
    person_offsets, tasks = concatenate_ranges(design.person_offsets, persons)
    task_person = offsets_to_group_indices(person_offsets)
    weight = design.weight[tasks]
    if omitted_tasks is not None:
        is_omitted = tasks == omitted_tasks[task_person]
        weight = np.where(is_omitted, 0 if design.has_survey_weights else weight - 1, weight)
    return design.select_tasks(tasks, task_person, weight)


def _iter_person_chunks(
    draws: PosteriorDraws, persons: IntArray, draw_count: int
) -> Iterator[slice]:
    """Return consecutive slices of `persons`, each within the limits on one block."""
    design = draws.problem.design
    coef_count = draws.populations[0].mean.size
    row_counts = np.diff(design.task_offsets[design.person_offsets])[persons]
    block_fraction = np.maximum(row_counts / _MAX_BLOCK_ROWS, 1 / _MAX_BLOCK_UNITS)
    if draws.has_person_coefficients:
        element_count = coef_count * max(draw_count, len(design.terms))
        block_fraction = np.maximum(block_fraction, element_count / _MAX_BLOCK_ELEMENTS)
    return _iter_slices((np.cumsum(block_fraction) - block_fraction).astype(int))


def _iter_slices(sorted_keys: IntArray) -> Iterator[slice]:
    """Return a slice for each distinct value of `sorted_keys`."""
    boundaries = [*np.unique(sorted_keys, return_index=True)[1], len(sorted_keys)]
    return starmap(slice, pairwise(boundaries))
