"""A start for the iteration, from a nonnegative factorization of the picks.

Person i picks item j at the Poisson rate sum_k affinity[i, k] * exp(utility[k, j]), where the
utilities are those of a `Population`. EM for this model is cheap, because it assigns only the
picks. Its factors are parts of a person's picks, whereas a clustering of persons would find blends.
"""

from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from choicezoo.estimation.multi_taste.imml.extended.population import Population
from choicezoo.estimation.multi_taste.imml.extended.responses import Responses
from choicezoo.utils.executors import map_starts
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray

_SEARCH_ITERATION_COUNT = 15
_REFINED_FRACTION = 1 / 4  # of the starts, which continue after the search
_REFINEMENT_ITERATION_COUNT = 25
_AFFINITY_STEP_COUNT = 2  # in each iteration
_AFFINITY_SHAPE = 1.0  # of the affinities' gamma prior, whose mean is 1
_MOMENTUM = 0.6
_START_UTILITY_SD = 1.0
_MAX_ABSOLUTE_UTILITY = 30.0  # keeps the rates of outlying items finite


class _Factorization(NamedTuple):
    population: Population
    affinity: FloatArray  # (person, taste)
    objective: float


def _create_start(responses: Responses, noise: FloatArray) -> _Factorization:
    """Return a start with standardized coefficients proportional to `noise` (taste, term)."""
    population = Population(responses, len(noise))
    level = np.log(responses.picks.sum() / responses.count.sum() / len(noise))
    standardized = noise * _START_UTILITY_SD / (np.linalg.norm(responses.x_sd) or 1)
    standardized = np.where(population.is_attribute, standardized, level)
    population.mean = np.linalg.solve(population.standardization, standardized.T).T
    return _Factorization(population, np.ones((responses.count.shape[0], len(noise))), -np.inf)


def _factorize_picks(
    responses: Responses, iteration_count: int, start: _Factorization
) -> _Factorization:
    """Run `iteration_count` iterations of EM from `start`, whose population is modified."""
    design, count, picks = responses.design, responses.count, responses.picks
    population, affinity, _ = start
    person_weight = design.person_weight[:, None]
    pick_person = offsets_to_group_indices(picks.indptr)
    for _ in range(iteration_count):
        utility = population.compute_utilities().T
        item_rate = np.exp(utility.clip(-_MAX_ABSOLUTE_UTILITY, _MAX_ABSOLUTE_UTILITY), order="C")
        exposure = count @ item_rate
        pick_item_rate = item_rate.take(picks.indices, axis=0)
        for step in range(_AFFINITY_STEP_COUNT + 1):
            rate = np.einsum("pk,pk->p", affinity.take(pick_person, axis=0), pick_item_rate)
            ratio = csr_array((picks.data / rate, picks.indices, picks.indptr), picks.shape)
            if step < _AFFINITY_STEP_COUNT:
                assigned_picks = affinity * (ratio @ item_rate)
                affinity = (_AFFINITY_SHAPE + assigned_picks) / (_AFFINITY_SHAPE + exposure)

        log_prior = population.compute_log_prior()
        observed, expected = (
            (item_rate * (table.T @ (person_weight * affinity))).T for table in (ratio, count)
        )
        curvature = np.maximum(expected, (expected + observed) / 2)
        population.take_newton_step(observed - expected, curvature, _MOMENTUM, updates_priors=False)

    affinity_terms = _AFFINITY_SHAPE * (np.log(affinity) - affinity) - affinity * exposure
    pick_terms = design.person_weight[pick_person] * picks.data * np.log(rate)
    objective = pick_terms.sum() + np.sum(person_weight * affinity_terms) + log_prior
    return _Factorization(population, affinity, float(objective))


def find_best_factorization(
    responses: Responses, taste_count: int, start_count: int, rng: np.random.Generator
) -> Population:
    """Factorize the picks `start_count` times, and return the best result's population."""
    shape = (start_count, taste_count, len(responses.design.terms))
    results = [_create_start(responses, noise) for noise in rng.normal(size=shape)]
    for iteration_count, run_count in (
        (_SEARCH_ITERATION_COUNT, len(results)),
        (_REFINEMENT_ITERATION_COUNT, ceil(_REFINED_FRACTION * len(results))),
    ):
        factorize = partial(_factorize_picks, responses, iteration_count)
        results = sorted(map_starts(factorize, results[:run_count]), key=lambda run: -run.objective)
    return results[0].population
