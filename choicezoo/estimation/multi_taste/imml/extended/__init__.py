"""IMML extended to group effects and to deviations that a person's tastes share.

As in Algorithm 1, it alternates between assigning responses to the best taste, under the hard
maximum, and fitting mixed logits. The effects tie the tastes' logits together, so they are fitted
jointly, and a negative response counts once. A person's subset of tastes has a probability instead
of a fixed value, so a person can regain a taste. The package has its own likelihood code.
"""

from math import ceil

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.multi_taste.imml.extended.clustering import cluster_deviations
from choicezoo.estimation.multi_taste.imml.extended.factorization import find_best_factorization
from choicezoo.estimation.multi_taste.imml.extended.iteration import (
    ExtendedIMMLCallback,
    ExtendedIMMLResult,
    ExtendedIMMLRun,
)
from choicezoo.estimation.multi_taste.imml.extended.population import Population
from choicezoo.estimation.multi_taste.imml.extended.responses import Responses
from choicezoo.utils.typing import BoolArray, FloatArray

__all__ = ["ExtendedIMMLResult", "run_extended_imml"]

_INITIAL_UTILITY_SD = 0.9  # from all of a person's deviations together
_INITIAL_INTERCEPT_SD = 0.4
_MIXED_LOGIT_ITERATION_COUNT = 3
# The number of clusterings, relative to that of factorizations. Each costs a trial, so data with
# many responses get fewer.
_MAX_CLUSTERING_FRACTION = 1 / 3
_TRIAL_RESPONSE_COUNT = 50_000  # for each start
_TRIAL_ITERATION_COUNTS = (2, 4, 7)  # after each, the better half of the runs continues
_MAX_GAP_PER_PERSON = 0.15  # by which the objective of a run that continues may trail the best
_MAX_ITERATIONS = 50


def run_extended_imml(
    design: DesignMatrix,
    subsets: BoolArray,
    start_count: int,
    rng: np.random.Generator,
    callback: ExtendedIMMLCallback,
    *,
    has_shared_deviations: bool,
) -> ExtendedIMMLResult:
    """Run trials from several starts, and continue the one with the highest objective.

    `subsets` (subset, taste) lists the nonempty subsets of tastes, in the result's order.
    """
    responses = Responses(design)
    taste_count = subsets.shape[1]
    if np.count_nonzero(np.diff(responses.picks.indptr)) < taste_count:
        raise ValueError(f"Fewer than {taste_count} persons have a pick. Fit fewer tastes.")

    starts, term_sd = _generate_starts(responses, taste_count, start_count, rng)
    runs = [
        ExtendedIMMLRun(responses, start, term_sd, subsets, is_shared=has_shared_deviations)
        for start in starts
    ]
    for iteration_count in _TRIAL_ITERATION_COUNTS:
        runs.sort(key=lambda run: -run.iterate(iteration_count, callback).objective)
        min_objective = runs[0].objective - _MAX_GAP_PER_PERSON * len(design.persons)
        runs = [run for run in runs[: ceil(len(runs) / 2)] if run.objective >= min_objective]
    return runs[0].iterate(_MAX_ITERATIONS, callback).to_result()


def _generate_starts(
    responses: Responses, taste_count: int, start_count: int, rng: np.random.Generator
) -> tuple[list[Population], FloatArray]:
    """Return the starts' populations, and the initial SD (term,) of the deviations.

    Clustering suits persons who mostly hold one taste, and factorization those who hold several.
    """
    single = find_best_factorization(responses, 1, 1, rng)
    attribute_sd = _INITIAL_UTILITY_SD / np.linalg.norm([responses.x_mean, responses.x_sd])
    term_sd = np.where(single.is_attribute, float(attribute_sd), _INITIAL_INTERCEPT_SD)
    if taste_count == 1:
        return [single], term_sd

    run = ExtendedIMMLRun(responses, single, term_sd, np.ones((1, 1), bool), is_shared=True)
    mixed_logit = run.iterate(_MIXED_LOGIT_ITERATION_COUNT, None).to_result()
    term_sd = mixed_logit.sd * responses.term_scale
    deviation = (mixed_logit.coef - mixed_logit.mean)[:, 0] * responses.term_scale
    features = (deviation / term_sd)[:, single.is_attribute | ~single.is_attribute.any()]

    starts = [find_best_factorization(responses, taste_count, start_count, rng)]
    fraction = min(_TRIAL_RESPONSE_COUNT / responses.count.nnz, _MAX_CLUSTERING_FRACTION)
    clustering_count = ceil(fraction * start_count)
    for offsets in cluster_deviations(deviation, features, taste_count, clustering_count, rng):
        start = Population(responses, taste_count)
        start.mean = single.mean + offsets
        start.effects, start.group_sd = single.effects.copy(), single.group_sd.copy()
        starts.append(start)
    return starts, term_sd
