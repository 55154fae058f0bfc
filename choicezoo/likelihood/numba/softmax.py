"""The logit probabilities of each task, which are the last step of every model's likelihood."""

import numpy as np

from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.packing import (
    FIRST_CELL,
    IS_WEIGHTED,
    TASK_CHOSEN,
    TASK_SIZE,
    TASK_WEIGHT,
    PackedDesign,
)
from choicezoo.likelihood.numba.simd import (
    load_lanes,
    reduce_sum,
    select_if_equal,
    select_if_less,
    simd_abs,
    simd_exp,
    simd_log,
    simd_max,
    simd_splat,
    store_lanes,
)
from choicezoo.utils.typing import FloatArray

_MAX_PRODUCT = 1e290  # of softmax denominators: the log is taken before the product can overflow


@jit_inline
def compute_softmax(
    packed: PackedDesign,
    group: int,
    component: int,
    utility: FloatArray,
    probability: FloatArray,
    task_values: FloatArray,
    is_pointwise: bool,
) -> float:
    """Fill probability[component], and return the group's log-likelihood under that component.

    The result is the sum over tasks of weight * (utility[chosen] - logsumexp(utility)), where an
    outside option has utility 0. `utility` and `probability` have the shape (component, cell,
    lane).

    `task_values` has the shape (component, pack, 2, lane). With `is_pointwise`, it receives each
    task's log-probability and the probability of its outside option. Otherwise it is scratch space.

    The steps are separate loops because the CPU overlaps the iterations of a short loop.
    """
    task_table = packed.task_table
    pack_table = packed.pack_table
    first_pack = packed.group_offsets[group]
    end_pack = packed.group_offsets[group + 1]
    cell_offset = component * utility.shape[1] - pack_table[first_pack, FIRST_CELL]
    task_offset = 2 * (component * task_values.shape[1] - first_pack)
    is_binary = packed.has_outside_option and (
        pack_table[end_pack, FIRST_CELL] - pack_table[first_pack, FIRST_CELL]
        == end_pack - first_pack
    )

    # Subtract each task's maximum from its utilities. A binary task skips this step, because its
    # only nonzero exponent is -|utility|.
    if not is_binary:
        outside_utility = simd_splat(0.0 if packed.has_outside_option else -np.inf)
        for pack in range(first_pack, end_pack):
            index = cell_offset + pack_table[pack, FIRST_CELL]
            cell_count = pack_table[pack + 1, FIRST_CELL] - pack_table[pack, FIRST_CELL]
            task_size = load_lanes(task_table, 3 * pack + TASK_SIZE)
            chosen = load_lanes(task_table, 3 * pack + TASK_CHOSEN)
            max_utility = outside_utility
            chosen_utility = simd_splat(0.0)
            for j in range(cell_count):
                cell_utility = select_if_less(j, task_size, load_lanes(utility, index + j), -np.inf)
                max_utility = simd_max(cell_utility, max_utility)
                chosen_utility = select_if_equal(chosen, j, cell_utility, chosen_utility)
            for j in range(cell_count):
                exponent = load_lanes(utility, index + j) - max_utility
                store_lanes(probability, index + j, select_if_less(j, task_size, exponent, -np.inf))
            store_lanes(task_values, task_offset + 2 * pack, chosen_utility - max_utility)
            store_lanes(task_values, task_offset + 2 * pack + 1, outside_utility - max_utility)
        for pack in range(first_pack, end_pack):
            outside_exponent = load_lanes(task_values, task_offset + 2 * pack + 1)
            store_lanes(task_values, task_offset + 2 * pack + 1, simd_exp(outside_exponent))

    # Exponentiate.
    exponents = utility if is_binary else probability
    first_index = cell_offset + pack_table[first_pack, FIRST_CELL]
    end_index = cell_offset + pack_table[end_pack, FIRST_CELL]
    for index in range(first_index, end_index):
        store_lanes(probability, index, simd_exp(0.0 - simd_abs(load_lanes(exponents, index))))

    # Normalize, and accumulate the log-likelihood.
    loglik = simd_splat(0.0)
    denominator_product = simd_splat(1.0)
    product_bound = 1.0
    for pack in range(first_pack, end_pack):
        index = cell_offset + pack_table[pack, FIRST_CELL]
        cell_count = pack_table[pack + 1, FIRST_CELL] - pack_table[pack, FIRST_CELL]
        if is_binary:
            task_size = load_lanes(task_table, 3 * pack + TASK_SIZE)  # 1, or 0 in a padding lane
            cell_utility = select_if_less(0.0, task_size, load_lanes(utility, index), -1.0)
            odds = task_size * load_lanes(probability, index)
            chosen = load_lanes(task_table, 3 * pack + TASK_CHOSEN)
            chosen_utility = select_if_equal(chosen, 0.0, cell_utility, 0.0)
            log_numerator = chosen_utility - simd_max(cell_utility, 0.0)
            denominator = 1.0 + odds
            outside_numerator = select_if_less(cell_utility, 0.0, 1.0, odds)
            numerator = select_if_less(cell_utility, 0.0, odds, 1.0)
            store_lanes(probability, index, numerator / denominator)
        else:
            log_numerator = load_lanes(task_values, task_offset + 2 * pack)
            outside_numerator = load_lanes(task_values, task_offset + 2 * pack + 1)
            denominator = outside_numerator
            for j in range(cell_count):
                denominator += load_lanes(probability, index + j)
            reciprocal = 1.0 / denominator
            for j in range(cell_count):
                store_lanes(probability, index + j, load_lanes(probability, index + j) * reciprocal)

        if is_pointwise or pack_table[pack, IS_WEIGHTED]:
            task_loglik = log_numerator - simd_log(denominator)
            loglik += load_lanes(task_table, 3 * pack + TASK_WEIGHT) * task_loglik
            if is_pointwise:
                store_lanes(task_values, task_offset + 2 * pack, task_loglik)
                outside_probability = outside_numerator / denominator
                store_lanes(task_values, task_offset + 2 * pack + 1, outside_probability)
        else:
            # Each denominator lies in [1, cell_count + 1], so one log serves a product of many.
            loglik += log_numerator
            denominator_product *= denominator
            product_bound *= cell_count + 1
            if product_bound > _MAX_PRODUCT:
                loglik -= simd_log(denominator_product)
                denominator_product = simd_splat(1.0)
                product_bound = 1.0
    return reduce_sum(loglik - simd_log(denominator_product))


@jit_inline
def backpropagate_softmax(
    packed: PackedDesign, group: int, component: int, posterior: float, probability: FloatArray
) -> None:
    """Overwrite probability[component] with the log-likelihood's gradient in the utilities.

    For alternative j, that is posterior * weight * ([j is chosen] - probability[j]), where
    `posterior` is the component's posterior probability. The layout is (component, cell, lane).
    """
    task_table = packed.task_table
    pack_table = packed.pack_table
    first_pack = packed.group_offsets[group]
    cell_offset = component * probability.shape[1] - pack_table[first_pack, FIRST_CELL]
    for pack in range(first_pack, packed.group_offsets[group + 1]):
        index = cell_offset + pack_table[pack, FIRST_CELL]
        chosen = load_lanes(task_table, 3 * pack + TASK_CHOSEN)
        weight = posterior * load_lanes(task_table, 3 * pack + TASK_WEIGHT)
        for j in range(pack_table[pack + 1, FIRST_CELL] - pack_table[pack, FIRST_CELL]):
            residual = select_if_equal(chosen, j, 1.0, 0.0) - load_lanes(probability, index + j)
            store_lanes(probability, index + j, weight * residual)
