"""The log-likelihood and gradient of picks from one catalog, at a temperature of 1/4.

With u for the part of the utility that a person's tastes share, V for the tastes' mean utilities
and z for the person's intercepts, the odds of a pick under the subset S are

    exp(u[person, item]) * s**(1/4),  s = sum over k in S of exp(4 V[k, item]) exp(4 z[person, k]).

So each person and item costs one sparse product and one exponential, however many tastes there are,
and each subset costs a fourth root. The lanes of every vector are persons.
"""

from typing import NamedTuple

import numpy as np

from choicezoo.likelihood.catalog.layout import PERSONS_PER_BLOCK, VECTORS_PER_BLOCK, CatalogDesign
from choicezoo.likelihood.numba.jit import jit_entry_point, jit_inline
from choicezoo.likelihood.numba.simd import (
    SIMD_WIDTH,
    allocate_aligned,
    load_lanes,
    reduce_sum,
    select_if_less,
    simd_abs,
    simd_exp,
    simd_inverse_fourth_root,
    simd_log,
    simd_max,
    simd_splat,
    store_lanes,
)
from choicezoo.utils.typing import FloatArray, IntArray

TEMPERATURE = 0.25
_MAX_UTILITY = 150.0  # in magnitude, so that exp(utility / TEMPERATURE) is finite
_MAX_LOG_PRODUCT = 690.0  # in magnitude, of a product of odds

type CatalogGradient = tuple[FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, FloatArray]


class _Workspace(NamedTuple):
    """Work arrays, whose last axis is the lane unless their shape is given.

    Attributes
    ----------
    taste_odds, taste_power
        Shape (taste, item): exp(V), and exp(4 V).
    shared_odds, is_picked
        (item): exp(u), which is 0 for a missing response, and whether the response is positive.
    power_sum
        (subset, item): s.
    residual
        (taste, item): the response minus its probability under each single taste.
    d_power_sum
        (subset, item): 4 times the derivative of the log-likelihood with respect to s.
    d_taste_utility
        (taste, item): the gradient with respect to V, before the sum over lanes.
    subset_values
        (subset): each subset's log-likelihood, and then its posterior probability.
    pending_factor
        (subset): the factor that `d_power_sum` has yet to be multiplied by.
    intercept, d_intercept
        (taste): exp(z), and the gradient with respect to z.
    """

    taste_odds: FloatArray
    taste_power: FloatArray
    shared_odds: FloatArray
    is_picked: FloatArray
    power_sum: FloatArray
    residual: FloatArray
    d_power_sum: FloatArray
    d_taste_utility: FloatArray
    subset_values: FloatArray
    pending_factor: FloatArray
    intercept: FloatArray
    d_intercept: FloatArray


@jit_inline
def _compute_shared_utilities(
    catalog: CatalogDesign, item_effect: FloatArray, coef: FloatArray, utility: FloatArray
) -> float:
    """Fill `utility` (vector, item) from `coef` (term, vector), and bound its magnitude."""
    item_count = len(item_effect)
    bound = simd_splat(0.0)
    for item in range(item_count):
        sum_0 = sum_1 = sum_2 = sum_3 = simd_splat(item_effect[item])
        for entry in range(catalog.entry_offsets[item, 0], catalog.entry_offsets[item + 1, 0]):
            value = simd_splat(catalog.values[entry])
            index = VECTORS_PER_BLOCK * np.int64(catalog.columns[entry])
            sum_0 += value * load_lanes(coef, index)
            sum_1 += value * load_lanes(coef, index + 1)
            sum_2 += value * load_lanes(coef, index + 2)
            sum_3 += value * load_lanes(coef, index + 3)
        store_lanes(utility, item, sum_0)
        store_lanes(utility, item + item_count, sum_1)
        store_lanes(utility, item + 2 * item_count, sum_2)
        store_lanes(utility, item + 3 * item_count, sum_3)
        first_max = simd_max(simd_abs(sum_0), simd_abs(sum_1))
        bound = simd_max(simd_max(first_max, simd_max(simd_abs(sum_2), simd_abs(sum_3))), bound)

    # The 8-norm of the lanes is at most 19% above their maximum.
    bound *= bound
    bound *= bound
    return float(reduce_sum(bound * bound) ** 0.125)


@jit_inline
def _backpropagate_shared_utilities(
    catalog: CatalogDesign, d_utility: FloatArray, d_coef: FloatArray
) -> None:
    """Add the gradient with respect to `coef` (term, vector), given that in the utilities."""
    item_count = d_utility.shape[1]
    for item in range(item_count):
        d_0 = load_lanes(d_utility, item)
        d_1 = load_lanes(d_utility, item + item_count)
        d_2 = load_lanes(d_utility, item + 2 * item_count)
        d_3 = load_lanes(d_utility, item + 3 * item_count)
        for entry in range(catalog.entry_offsets[item, 0], catalog.entry_offsets[item + 1, 0]):
            value = simd_splat(catalog.values[entry])
            index = VECTORS_PER_BLOCK * np.int64(catalog.columns[entry])
            store_lanes(d_coef, index, load_lanes(d_coef, index) + value * d_0)
            store_lanes(d_coef, index + 1, load_lanes(d_coef, index + 1) + value * d_1)
            store_lanes(d_coef, index + 2, load_lanes(d_coef, index + 2) + value * d_2)
            store_lanes(d_coef, index + 3, load_lanes(d_coef, index + 3) + value * d_3)


@jit_inline
def _run_forward_pass(
    responses: FloatArray,
    utility: FloatArray,
    subset_pairs: IntArray,
    chunk_size: int,
    work: _Workspace,
) -> None:
    """Fill `work.subset_values` with each subset's log-likelihood, for one vector of persons.

    One log serves the product of the probabilities of `chunk_size` items.
    """
    taste_count, item_count = work.taste_odds.shape
    for item in range(item_count):
        response = load_lanes(responses, item)
        odds = simd_exp(load_lanes(utility, item))
        store_lanes(work.shared_odds, item, select_if_less(response, 0.0, 0.0, odds))
        store_lanes(work.is_picked, item, simd_max(response, 0.0))

    for subset in range(len(work.subset_values)):
        offset = subset * item_count
        loglik = simd_splat(0.0)
        for chunk_start in range(0, item_count, chunk_size):
            items = range(chunk_start, min(chunk_start + chunk_size, item_count))
            numerator = denominator = simd_splat(1.0)
            if subset < taste_count:
                person_odds = load_lanes(work.intercept, subset)
                person_power = person_odds * person_odds * (person_odds * person_odds)
                for item in items:
                    power = work.taste_power[subset, item] * person_power
                    store_lanes(work.power_sum, offset + item, power)
                    odds = work.taste_odds[subset, item] * person_odds
                    odds *= load_lanes(work.shared_odds, item)
                    is_picked = load_lanes(work.is_picked, item)
                    numerator *= is_picked * odds + (1.0 - is_picked)
                    denominator *= 1.0 + odds
                    store_lanes(work.residual, offset + item, is_picked - odds / (1.0 + odds))
            else:
                # The CPU overlaps the iterations of two short loops better than those of one.
                prefix_offset = subset_pairs[subset - taste_count, 0] * item_count
                taste_offset = subset_pairs[subset - taste_count, 1] * item_count
                for item in items:
                    power = load_lanes(work.power_sum, prefix_offset + item)
                    power += load_lanes(work.power_sum, taste_offset + item)
                    store_lanes(work.power_sum, offset + item, power)
                    store_lanes(work.d_power_sum, offset + item, simd_inverse_fourth_root(power))
                for item in items:
                    root = load_lanes(work.d_power_sum, offset + item)
                    cube = root * root * root
                    odds = load_lanes(work.power_sum, offset + item) * cube
                    odds *= load_lanes(work.shared_odds, item)
                    is_picked = load_lanes(work.is_picked, item)
                    numerator *= is_picked * odds + (1.0 - is_picked)
                    denominator *= 1.0 + odds
                    residual = is_picked - odds / (1.0 + odds)
                    store_lanes(work.d_power_sum, offset + item, residual * (cube * root))
            loglik += simd_log(numerator / denominator)
        store_lanes(work.subset_values, subset, loglik)


@jit_inline
def _run_backward_pass(subset_pairs: IntArray, d_utility: FloatArray, work: _Workspace) -> None:
    """Compute the gradients for one vector, given the posterior in `work.subset_values`."""
    taste_count, item_count = work.taste_odds.shape
    d_power_sum = work.d_power_sum
    for subset in range(len(work.subset_values)):
        posterior = load_lanes(work.subset_values, subset)
        factor = simd_splat(0.0) if subset < taste_count else posterior
        store_lanes(work.pending_factor, subset, factor)

    # Each subset passes its gradient to its prefix and to its last taste.
    for subset in range(len(work.subset_values) - 1, taste_count - 1, -1):
        prefix = subset_pairs[subset - taste_count, 0]
        taste = subset_pairs[subset - taste_count, 1]
        subset_factor = load_lanes(work.pending_factor, subset)
        prefix_factor = load_lanes(work.pending_factor, prefix)
        taste_factor = load_lanes(work.pending_factor, taste)
        for item in range(item_count):
            increment = subset_factor * load_lanes(d_power_sum, subset * item_count + item)
            d_prefix = prefix_factor * load_lanes(d_power_sum, prefix * item_count + item)
            d_taste = taste_factor * load_lanes(d_power_sum, taste * item_count + item)
            store_lanes(d_power_sum, prefix * item_count + item, d_prefix + increment)
            store_lanes(d_power_sum, taste * item_count + item, d_taste + increment)
        store_lanes(work.pending_factor, prefix, simd_splat(1.0))
        store_lanes(work.pending_factor, taste, simd_splat(1.0))

    for k in range(taste_count):
        posterior = load_lanes(work.subset_values, k)
        d_intercept = simd_splat(0.0)
        for item in range(item_count):
            index = k * item_count + item
            d_taste = load_lanes(work.power_sum, index) * load_lanes(d_power_sum, index)
            d_taste += posterior * load_lanes(work.residual, index)
            d_intercept += d_taste
            store_lanes(
                work.d_taste_utility, index, load_lanes(work.d_taste_utility, index) + d_taste
            )
            store_lanes(d_utility, item, load_lanes(d_utility, item) + d_taste if k else d_taste)
        store_lanes(work.d_intercept, k, d_intercept)


@jit_inline
def _marginalize_subsets(
    subset_values: FloatArray, lane: int, log_weight: FloatArray, posterior: FloatArray
) -> float:
    """Turn one person's log-likelihoods into their `posterior`, and return the marginal one."""
    max_log_joint = -np.inf
    for subset in range(len(posterior)):
        posterior[subset] = subset_values[subset, lane] + log_weight[subset]
        max_log_joint = max(max_log_joint, posterior[subset])
    exp_sum = 0.0
    for subset in range(len(posterior)):
        posterior[subset] = np.exp(posterior[subset] - max_log_joint)
        exp_sum += posterior[subset]
    for subset in range(len(posterior)):
        posterior[subset] /= exp_sum
        subset_values[subset, lane] = posterior[subset]
    return float(max_log_joint + np.log(exp_sum))


@jit_entry_point
def compute_catalog_gradient(
    taste_coef: FloatArray,
    person_coef: FloatArray,
    person_intercept: FloatArray,
    log_weight: FloatArray,
    structural_parameters: FloatArray,
    subset_pairs: IntArray,
    responses: FloatArray,
    entry_offsets: IntArray,
    columns: IntArray,
    values: FloatArray,
) -> CatalogGradient:
    """Return the fields of a `FactoredGradient`, given those of `FactoredParameters`.

    The last four arguments are a `CatalogDesign`. The log-likelihood has no elements if that is
    empty, or if a utility is too large for this factorization.
    """
    catalog = CatalogDesign(responses, entry_offsets, columns, values)
    person_count, term_count = person_coef.shape
    taste_count = len(taste_coef)
    subset_count = log_weight.shape[1]
    item_count = responses.shape[1]
    end = len(structural_parameters)

    loglik = np.empty(person_count)
    d_taste_coef = np.zeros((taste_count, term_count))
    d_person_coef = np.empty((person_count, term_count))
    d_person_intercept = np.empty((person_count, taste_count))
    posterior = np.empty((person_count, subset_count))
    d_structural = np.zeros(end)
    gradients = d_taste_coef, d_person_coef, d_person_intercept, posterior, d_structural
    if not len(responses):
        return np.empty(0), *gradients

    work = _Workspace(
        np.zeros((taste_count, item_count)),
        np.empty((taste_count, item_count)),
        allocate_aligned((item_count,)),
        allocate_aligned((item_count,)),
        allocate_aligned((subset_count, item_count)),
        allocate_aligned((taste_count, item_count)),
        allocate_aligned((subset_count, item_count)),
        allocate_aligned((taste_count, item_count)),
        allocate_aligned((subset_count,)),
        allocate_aligned((subset_count,)),
        allocate_aligned((taste_count,)),
        allocate_aligned((taste_count,)),
    )
    work.intercept[:] = 1.0  # for the lanes beyond the last person
    block_coef = allocate_aligned((term_count, VECTORS_PER_BLOCK))
    d_block_coef = allocate_aligned((term_count, VECTORS_PER_BLOCK))
    utility = allocate_aligned((VECTORS_PER_BLOCK, item_count))

    item_effect = np.zeros(item_count)
    max_taste_utility = 0.0
    for item in range(item_count):
        for entry in range(entry_offsets[item, 1], entry_offsets[item + 1, 1]):
            item_effect[item] += values[entry] * structural_parameters[end - columns[entry]]
        for k in range(taste_count):
            taste_utility = 0.0
            for entry in range(entry_offsets[item, 0], entry_offsets[item + 1, 0]):
                taste_utility += values[entry] * taste_coef[k, columns[entry]]
            max_taste_utility = max(max_taste_utility, abs(taste_utility))
            work.taste_odds[k, item] = np.exp(taste_utility)
            work.taste_power[k, item] = np.exp(taste_utility / TEMPERATURE)
    max_intercept = 0.0
    for intercept in person_intercept.ravel():
        max_intercept = max(max_intercept, float(abs(intercept)))

    for first_person in range(0, person_count, PERSONS_PER_BLOCK):
        block_size = min(PERSONS_PER_BLOCK, person_count - first_person)
        for i in range(block_size):
            for term in range(term_count):
                block_coef[term, i // SIMD_WIDTH, i % SIMD_WIDTH] = person_coef[
                    first_person + i, term
                ]
        bound = _compute_shared_utilities(catalog, item_effect, block_coef, utility)
        bound += max_taste_utility + max_intercept + 1
        if not bound < _MAX_UTILITY:
            return np.empty(0), *gradients

        for vector in range(VECTORS_PER_BLOCK):
            start = first_person + vector * SIMD_WIDTH
            lane_count = min(SIMD_WIDTH, person_count - start)
            for lane in range(lane_count):
                for k in range(taste_count):
                    work.intercept[k, lane] = np.exp(person_intercept[start + lane, k])
            chunk_size = int(_MAX_LOG_PRODUCT / bound)
            vector_responses = responses[start // SIMD_WIDTH]
            _run_forward_pass(vector_responses, utility[vector], subset_pairs, chunk_size, work)

            for person in range(start, start + lane_count):
                person_log_weight = log_weight[min(person, len(log_weight) - 1)]
                loglik[person] = _marginalize_subsets(
                    work.subset_values, person - start, person_log_weight, posterior[person]
                )
            _run_backward_pass(subset_pairs, utility[vector], work)
            for lane in range(lane_count):
                for k in range(taste_count):
                    d_person_intercept[start + lane, k] = work.d_intercept[k, lane]

        d_block_coef[:] = 0.0
        _backpropagate_shared_utilities(catalog, utility, d_block_coef)
        for i in range(block_size):
            for term in range(term_count):
                d_person_coef[first_person + i, term] = d_block_coef[
                    term, i // SIMD_WIDTH, i % SIMD_WIDTH
                ]

    for item in range(item_count):
        for k in range(taste_count):
            d_utility = reduce_sum(load_lanes(work.d_taste_utility, k * item_count + item))
            for entry in range(entry_offsets[item, 0], entry_offsets[item + 1, 0]):
                d_taste_coef[k, columns[entry]] += values[entry] * d_utility
            for entry in range(entry_offsets[item, 1], entry_offsets[item + 1, 1]):
                d_structural[end - columns[entry]] += values[entry] * d_utility
    return loglik, *gradients
