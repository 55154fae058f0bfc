"""The compiled entry points for the likelihood, its gradient and the expected information.

Every model is, for each group g (usually a person), a mixture over *components* c of a product of
logit probabilities:

    loglik[g] = logsumexp_c(log_weight[g, c] + sum_t weight[t] * log P(choice in task t | c)).

A component is a latent class, a subset of tastes or a simulation draw. MNL has one component. The
entry points take a `PackedDesign` and these arrays:

coef                   (group, k, term). Each coefficient vector k belongs to a component, or to a
                       taste from which the subsets are built.
log_weight             (group, component): the log prior probabilities of the components.
structural_parameters  With nests, the dissimilarities and then any log allocations. With tastes,
                       the temperature. With lookups, the item effects and table entries. Any
                       group effects follow.

A group axis of length 1 is shared by all groups. The prefix `d_` marks the gradient of the
log-likelihood with respect to a quantity.
"""

from typing import NamedTuple

import numpy as np

from choicezoo.likelihood.nesting import NEST_DEPTH
from choicezoo.likelihood.numba import (
    dense_utility,
    group_utility,
    lookup_utility,
    nested_logit,
    ranking,
    smooth_maximum,
    sparse_utility,
)
from choicezoo.likelihood.numba.jit import jit_entry_point, jit_inline
from choicezoo.likelihood.numba.packing import (
    CELL_BLOCK_SIZE,
    FIRST_CELL,
    TASK_CHOSEN,
    TASK_WEIGHT,
    PackedDesign,
)
from choicezoo.likelihood.numba.simd import (
    SIMD_WIDTH,
    allocate_aligned,
    load_lanes,
    reduce_sum,
    select_if_equal,
    simd_exp,
    simd_log,
    simd_max,
    simd_splat,
    store_lanes,
)
from choicezoo.likelihood.numba.softmax import backpropagate_softmax, compute_softmax
from choicezoo.utils.typing import FloatArray

# Components with a lower posterior probability are skipped.
_MIN_GRADIENT_POSTERIOR = 1e-15  # their contribution is below the rounding error
_MIN_INFORMATION_POSTERIOR = 1e-4


class _Workspace(NamedTuple):
    """Work arrays for one group at a time, sized for the largest group.

    Attributes
    ----------
    utility, probability
        Shape (component or route, cell, lane).
    saved
        Shape (plane, cell, lane): what the forward pass of the tastes, nests or lookups stores for
        the backward pass.
    task_values
        Shape (component, pack, 2, lane): each task's log-probability, and the probability of its
        outside option. These are valid only if `is_pointwise`.
    log_posterior
        Shape (component,): the log posterior probabilities.
    term_buffer, tile
        Scratch space for the sparse layout, of shapes (term, lane) and (SIMD_WIDTH, lane).
    is_pointwise
        Whether the forward pass keeps each task's log-probability.
    """

    utility: FloatArray
    probability: FloatArray
    saved: FloatArray
    task_values: FloatArray
    log_posterior: FloatArray
    term_buffer: FloatArray
    tile: FloatArray
    is_pointwise: bool


@jit_entry_point
def _allocate_workspace(
    packed: PackedDesign, component_count: int, is_pointwise: bool
) -> _Workspace:
    """Allocate a workspace that fits every group of `packed`."""
    max_cell_count = max_pack_count = 0
    for group in range(len(packed.group_offsets) - 1):
        first_pack = packed.group_offsets[group]
        end_pack = packed.group_offsets[group + 1]
        cell_count = (
            packed.pack_table[end_pack, FIRST_CELL] - packed.pack_table[first_pack, FIRST_CELL]
        )
        max_cell_count = max(max_cell_count, cell_count)
        max_pack_count = max(max_pack_count, end_pack - first_pack)

    route_count = len(packed.route_table) // 2
    plane_count = component_count
    for nest_index in range(len(packed.nest_table)):
        depth = packed.nest_table[nest_index, NEST_DEPTH]
        plane_count = max(plane_count, route_count * (depth + 2))

    utility_shape = (max(component_count, route_count), max_cell_count + CELL_BLOCK_SIZE)
    task_values = allocate_aligned((component_count, max_pack_count, 2), False)
    saved = allocate_aligned((plane_count, max_cell_count + CELL_BLOCK_SIZE), False)
    utility = allocate_aligned(utility_shape, False)
    probability = allocate_aligned(utility_shape, False)
    log_posterior = np.empty(component_count)
    term_buffer = allocate_aligned((packed.dense_terms.shape[1],))
    tile = allocate_aligned((SIMD_WIDTH,))
    return _Workspace(
        utility, probability, saved, task_values, log_posterior, term_buffer, tile, is_pointwise
    )


@jit_inline
def _get_cell_range(packed: PackedDesign, group: int) -> tuple[int, int]:
    """Return the first cell of `group`, and its number of cells."""
    first_cell = packed.pack_table[packed.group_offsets[group], FIRST_CELL]
    end_cell = packed.pack_table[packed.group_offsets[group + 1], FIRST_CELL]
    return first_cell, end_cell - first_cell


@jit_inline
def _run_forward_pass(
    packed: PackedDesign,
    group: int,
    coef: FloatArray,
    log_weight: FloatArray,
    structural_parameters: FloatArray,
    work: _Workspace,
) -> float:
    """Fill the workspace for `group`, and return its log-likelihood."""
    first_cell, cell_count = _get_cell_range(packed, group)
    group_coef = coef[min(group, len(coef) - 1)]
    if len(packed.sparse_ranges):
        sparse_utility.compute_utilities(
            packed, first_cell, cell_count, group_coef, work.utility, work.term_buffer, work.tile
        )
    else:
        dense_utility.compute_utilities(
            packed.dense_terms, first_cell, cell_count, group_coef, work.utility
        )

    if len(packed.effect_indices):
        group_utility.add_utilities(
            packed,
            first_cell,
            cell_count,
            len(group_coef),
            structural_parameters,
            work.utility,
            work.saved,
        )

    # The models differ only in how they transform the linear utilities.
    if len(packed.utility_offset) or len(packed.lookup_table):
        lookup_utility.add_utilities(
            packed, first_cell, cell_count, structural_parameters, work.utility, work.saved
        )
    if len(packed.subset_pairs):
        temperature = structural_parameters[0]
        smooth_maximum.compute_subset_utilities(
            packed.subset_pairs, cell_count, temperature, work.utility, work.saved
        )
    if len(packed.stage_table):
        for component in range(len(work.log_posterior)):
            ranking.negate_worst_stages(packed, group, component, work.utility)
    if len(packed.route_table):
        nested_logit.apply_nests(packed, group, structural_parameters, work.utility, work.saved)

    log_joint = work.log_posterior
    max_log_joint = -np.inf
    for component in range(len(log_joint)):
        log_joint[component] = log_weight[min(group, len(log_weight) - 1), component]
        log_joint[component] += compute_softmax(
            packed,
            group,
            component,
            work.utility,
            work.probability,
            work.task_values,
            work.is_pointwise,
        )
        max_log_joint = max(max_log_joint, log_joint[component])

    # Marginalize over the components, and normalize `log_joint` to the log posterior.
    loglik = log_joint[0]
    if len(log_joint) > 1:
        exp_sum = 0.0
        for component in range(len(log_joint)):
            exp_sum += np.exp(log_joint[component] - max_log_joint)
        loglik = max_log_joint + np.log(exp_sum)
    for component in range(len(log_joint)):
        log_joint[component] -= loglik
    return loglik


@jit_entry_point
def compute_loglik(
    packed: PackedDesign,
    coef: FloatArray,
    log_weight: FloatArray,
    structural_parameters: FloatArray,
) -> FloatArray:
    """Return the log-likelihood of each group, by the formula in the module docstring."""
    work = _allocate_workspace(packed, log_weight.shape[1], False)
    loglik = np.empty(len(packed.group_offsets) - 1)
    for group in range(len(loglik)):
        loglik[group] = _run_forward_pass(
            packed, group, coef, log_weight, structural_parameters, work
        )
    return loglik


@jit_entry_point
def compute_gradient(
    packed: PackedDesign,
    coef: FloatArray,
    log_weight: FloatArray,
    structural_parameters: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return each group's log-likelihood, and the gradient of their sum in reverse mode.

    The result is (loglik, d_coef, posterior, d_structural). `d_coef` and `d_structural` have the
    shapes of `coef` and `structural_parameters`. `posterior` (group, component) holds the posterior
    probabilities of the components, which are also the gradient with respect to each group's
    `log_weight`. The temperature is treated as a constant, so its gradient is 0.
    """
    group_count = len(packed.group_offsets) - 1
    component_count = log_weight.shape[1]
    work = _allocate_workspace(packed, component_count, False)
    loglik = np.empty(group_count)
    posterior = np.empty((group_count, component_count))
    d_coef = np.zeros(coef.shape)
    d_structural = np.zeros(len(structural_parameters))
    d_coef_by_lane = allocate_aligned((coef.shape[1], coef.shape[2]))
    is_active = np.empty(component_count, np.bool_)
    d_utility = work.probability  # the backward pass overwrites the probabilities

    for group in range(group_count):
        loglik[group] = _run_forward_pass(
            packed, group, coef, log_weight, structural_parameters, work
        )
        first_cell, cell_count = _get_cell_range(packed, group)

        # The backward pass takes the steps of the forward pass in reverse order.
        for component in range(component_count):
            posterior[group, component] = (
                np.exp(work.log_posterior[component]) if component_count > 1 else 1.0
            )
            is_active[component] = posterior[group, component] > _MIN_GRADIENT_POSTERIOR
            if is_active[component]:
                backpropagate_softmax(
                    packed, group, component, posterior[group, component], d_utility
                )
        if len(packed.route_table):
            nested_logit.backpropagate_nests(
                packed, group, structural_parameters, work.saved, d_utility, d_structural
            )
        for component in range(component_count if len(packed.stage_table) else 0):
            if is_active[component]:
                ranking.negate_worst_stages(packed, group, component, d_utility)
        smooth_maximum.backpropagate_subsets(
            packed.subset_pairs, cell_count, work.saved, d_utility, is_active
        )
        if len(packed.lookup_table):
            lookup_utility.add_gradient(
                packed, first_cell, cell_count, work.saved, d_utility, d_structural
            )
        if len(packed.effect_indices):
            group_utility.add_gradient(
                packed,
                first_cell,
                cell_count,
                coef.shape[1],
                d_utility,
                is_active,
                work.saved,
                d_structural,
            )
        if len(packed.sparse_ranges):
            sparse_utility.add_gradient(
                packed,
                first_cell,
                cell_count,
                d_utility,
                is_active,
                d_coef_by_lane,
                work.term_buffer,
                work.tile,
            )
        else:
            dense_utility.add_gradient(
                packed.dense_terms, first_cell, cell_count, d_utility, is_active, d_coef_by_lane
            )

        # Sum over the lanes after each group, or only after the last if all groups share `coef`.
        if len(coef) > 1 or group == group_count - 1:
            for k in range(coef.shape[1]):
                for term in range(coef.shape[2]):
                    index = k * coef.shape[2] + term
                    lane_sum = reduce_sum(load_lanes(d_coef_by_lane, index))
                    d_coef[min(group, len(coef) - 1), k, term] = lane_sum
                    store_lanes(d_coef_by_lane, index, simd_splat(0.0))
    return loglik, d_coef, posterior, d_structural


@jit_entry_point
def compute_pointwise(
    packed: PackedDesign,
    coef: FloatArray,
    log_weight: FloatArray,
    structural_parameters: FloatArray,
    is_conditional: bool,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each task's log-probability, and the probabilities of all alternatives.

    The results are the log-probabilities of the choices (pack, lane), the probabilities of the
    cells (cell, lane), and those of the outside options (pack, lane). By default, each probability
    is averaged over the components by their prior: P = sum_c weight[c] * P_c.

    With `is_conditional`, a choice's probability is conditional on the group's other choices,

        P(all choices) / P(all other choices) = 1 / sum_c (posterior[c] / P_c),

    and the last two results are 0. In both cases, the first stage of a ranked or best-worst
    response has the log-probability of the entire response.
    """
    first_pack = packed.group_offsets[0]
    end_pack = packed.group_offsets[-1]
    component_count = log_weight.shape[1]
    work = _allocate_workspace(packed, component_count, True)
    task_loglik = np.empty((end_pack - first_pack, SIMD_WIDTH))
    outside_probability = np.zeros((end_pack - first_pack, SIMD_WIDTH))
    total_cell_count = (
        packed.pack_table[end_pack, FIRST_CELL] - packed.pack_table[first_pack, FIRST_CELL]
    )
    cell_probability = np.zeros((total_cell_count, SIMD_WIDTH))
    sign = -1.0 if is_conditional else 1.0
    pack_stride = work.task_values.shape[1]

    for group in range(len(packed.group_offsets) - 1):
        _run_forward_pass(packed, group, coef, log_weight, structural_parameters, work)
        for component in range(component_count if len(packed.stage_table) else 0):
            ranking.sum_stage_logliks(packed, group, work.task_values[component])

        # task_loglik = sign * logsumexp_c(log_mixing_weight[c] + sign * log P_c)
        log_mixing_weight = (
            work.log_posterior if is_conditional else log_weight[min(group, len(log_weight) - 1)]
        )
        pack_offset = packed.group_offsets[group] - first_pack
        pack_count = packed.group_offsets[group + 1] - packed.group_offsets[group]
        for pack in range(pack_count):
            max_log_term = simd_splat(-np.inf)
            exp_sum = simd_splat(0.0)
            for component in range(component_count):
                index = 2 * (component * pack_stride + pack)
                log_term = log_mixing_weight[component] + sign * load_lanes(work.task_values, index)
                max_log_term = simd_max(log_term, max_log_term)
            for component in range(component_count):
                index = 2 * (component * pack_stride + pack)
                log_term = log_mixing_weight[component] + sign * load_lanes(work.task_values, index)
                exp_sum += simd_exp(log_term - max_log_term)
            store_lanes(task_loglik, pack_offset + pack, sign * (max_log_term + simd_log(exp_sum)))
        if is_conditional:
            continue

        first_cell, cell_count = _get_cell_range(packed, group)
        for component in range(component_count):
            weight = np.exp(log_mixing_weight[component])
            for pack in range(pack_count):
                probability = load_lanes(work.task_values, 2 * (component * pack_stride + pack) + 1)
                index = pack_offset + pack
                accumulator = load_lanes(outside_probability, index) + weight * probability
                store_lanes(outside_probability, index, accumulator)
            for cell in range(cell_count):
                index = first_cell - packed.pack_table[first_pack, FIRST_CELL] + cell
                work_index = component * work.probability.shape[1] + cell
                probability = load_lanes(work.probability, work_index)
                accumulator = load_lanes(cell_probability, index) + weight * probability
                store_lanes(cell_probability, index, accumulator)
    return task_loglik, cell_probability, outside_probability


@jit_entry_point
def compute_log_sums(
    packed: PackedDesign,
    coef: FloatArray,
    log_weight: FloatArray,
    structural_parameters: FloatArray,
) -> FloatArray:
    """Return each task's logsumexp(utility), with the shape (component, pack, lane).

    It is the expected maximum utility, up to Euler's constant, and is computed as
    utility[chosen] - log P(chosen).
    """
    first_pack = packed.group_offsets[0]
    component_count = log_weight.shape[1]
    work = _allocate_workspace(packed, component_count, True)
    log_sum = np.empty((component_count, packed.group_offsets[-1] - first_pack, SIMD_WIDTH))
    pack_table = packed.pack_table

    for group in range(len(packed.group_offsets) - 1):
        _run_forward_pass(packed, group, coef, log_weight, structural_parameters, work)
        first_cell = _get_cell_range(packed, group)[0]
        for component in range(component_count):
            for pack in range(packed.group_offsets[group], packed.group_offsets[group + 1]):
                chosen = load_lanes(packed.task_table, 3 * pack + TASK_CHOSEN)
                chosen_utility = simd_splat(0.0)
                index = (
                    component * work.utility.shape[1] + pack_table[pack, FIRST_CELL] - first_cell
                )
                for j in range(pack_table[pack + 1, FIRST_CELL] - pack_table[pack, FIRST_CELL]):
                    cell_utility = load_lanes(work.utility, index + j)
                    chosen_utility = select_if_equal(chosen, j, cell_utility, chosen_utility)

                task_index = (
                    component * work.task_values.shape[1] + pack - packed.group_offsets[group]
                )
                task_loglik = load_lanes(work.task_values, 2 * task_index)
                output_index = component * log_sum.shape[1] + pack - first_pack
                store_lanes(log_sum, output_index, chosen_utility - task_loglik)
    return log_sum


@jit_entry_point
def compute_information(
    packed: PackedDesign,
    coef: FloatArray,
    log_weight: FloatArray,
    structural_parameters: FloatArray,
) -> FloatArray:
    """Return the expected information of each coefficient vector, as (len(coef), k, term, term).

    For each component and task, with probabilities p and design rows x, vector k receives

        posterior * weight * (sum_j p_j s_j**2 x_j x_j' - m m'),    m = sum_j p_j s_j x_j.

    s_j is the derivative of the component's utility j with respect to that of vector k. It is 1
    except in a subset of several tastes. The blocks between different k are omitted, and nests are
    not supported.
    """
    group_count = len(packed.group_offsets) - 1
    component_count = log_weight.shape[1]
    vector_count = coef.shape[1]
    term_count = coef.shape[2]
    x = packed.dense_terms
    pack_table = packed.pack_table
    work = _allocate_workspace(packed, component_count, False)
    stride = work.utility.shape[1]

    matrices = np.zeros((len(coef), vector_count, term_count, term_count))
    matrices_by_lane = allocate_aligned((vector_count if len(x) else 0, term_count, term_count))
    remaining_share = np.empty((stride, SIMD_WIDTH))  # 1 minus the s of the tastes visited so far
    outer_weight = np.empty((vector_count, stride, SIMD_WIDTH))  # the factor on each x x'
    mean = np.empty((term_count, SIMD_WIDTH))  # m
    is_used = np.empty(vector_count, np.bool_)
    mean_weight = np.empty((stride, SIMD_WIDTH))  # p * s
    buffers = np.zeros(term_count), np.zeros(term_count, np.bool_), np.empty(term_count, np.int64)

    for group in range(group_count):
        _run_forward_pass(packed, group, coef, log_weight, structural_parameters, work)
        first_cell, cell_count = _get_cell_range(packed, group)
        outer_weight[:, :cell_count] = 0.0
        is_used[:] = False
        group_matrices = matrices[min(group, len(coef) - 1)]

        # Subtract each m m', and accumulate `outer_weight`.
        for component in range(component_count):
            posterior = np.exp(work.log_posterior[component])
            subset = component
            remaining_share[:cell_count] = 1.0

            # Visit each taste k of the subset by following its chain of prefixes. A subset index
            # below `vector_count` is a single coefficient vector, and ends the chain.
            while subset >= 0 and posterior > _MIN_INFORMATION_POSTERIOR:
                pair = subset - vector_count
                k = subset if subset < vector_count else packed.subset_pairs[pair, 1]
                is_used[k] = True
                for pack in range(packed.group_offsets[group], packed.group_offsets[group + 1]):
                    weight = posterior * load_lanes(packed.task_table, 3 * pack + TASK_WEIGHT)
                    pack_size = pack_table[pack + 1, FIRST_CELL] - pack_table[pack, FIRST_CELL]
                    has_dense_mean = pack_size > 1 and len(x) > 0
                    if has_dense_mean:
                        mean[:] = 0.0

                    pack_start = pack_table[pack, FIRST_CELL] - first_cell
                    pack_end = pack_table[pack + 1, FIRST_CELL] - first_cell
                    for cell in range(pack_start, pack_end):
                        share = load_lanes(remaining_share, cell)
                        if subset >= vector_count:
                            prefix_share = share * load_lanes(work.saved, subset * stride + cell)
                            store_lanes(remaining_share, cell, prefix_share)
                            share -= prefix_share
                        p = load_lanes(work.probability, component * stride + cell)

                        # With one cell, m m' is a multiple of x x', which gives p * (1 - p).
                        increment = weight * share * share * (p if pack_size > 1 else p * (1.0 - p))
                        index = k * stride + cell
                        store_lanes(
                            outer_weight, index, load_lanes(outer_weight, index) + increment
                        )
                        store_lanes(mean_weight, cell, p * share)
                        for term in range(term_count if has_dense_mean else 0):
                            element = load_lanes(x, (first_cell + cell) * term_count + term)
                            store_lanes(mean, term, load_lanes(mean, term) + p * share * element)

                    if has_dense_mean:
                        dense_utility.add_outer_product(
                            mean, 0, 0.0 - weight, term_count, matrices_by_lane, k * term_count**2
                        )
                    elif pack_size > 1:
                        pack_mean_weight = mean_weight[pack_start:]
                        sparse_utility.subtract_mean_outer_products(
                            packed, pack, posterior, pack_mean_weight, buffers, group_matrices[k]
                        )
                subset = -1 if subset < vector_count else packed.subset_pairs[pair, 0]

        # Add each x x' once, with its weight summed over the components.
        for k in range(vector_count):
            if is_used[k] and len(packed.sparse_ranges):
                sparse_utility.add_outer_products(
                    packed, first_cell, cell_count, outer_weight[k], group_matrices[k]
                )
            elif is_used[k]:
                for cell in range(cell_count):
                    cell_weight = load_lanes(outer_weight, k * stride + cell)
                    x_offset = (first_cell + cell) * term_count
                    dense_utility.add_outer_product(
                        x, x_offset, cell_weight, term_count, matrices_by_lane, k * term_count**2
                    )

        # Sum over the lanes and fill the upper triangle, once for each group with its own `coef`.
        if len(coef) > 1 or group == group_count - 1:
            for k in range(vector_count):
                for i in range(term_count):
                    for j in range(i + 1):
                        if len(matrices_by_lane):
                            index = (k * term_count + i) * term_count + j
                            lane_sum = reduce_sum(load_lanes(matrices_by_lane, index))
                            group_matrices[k, i, j] = lane_sum
                            store_lanes(matrices_by_lane, index, simd_splat(0.0))
                        group_matrices[k, j, i] = group_matrices[k, i, j]
    return matrices
