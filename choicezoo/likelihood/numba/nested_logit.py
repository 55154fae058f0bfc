"""Nested and cross-nested logit, as a transformation of the utilities.

Nests are processed from the innermost outward. With q an alternative's probability within the nest,
its utility becomes

    parent's dissimilarity * log q + dissimilarity * logsumexp(utility / dissimilarity),

where the root's dissimilarity is 1. The softmax of the result is the utility-maximizing nested
logit. An alternative in no nest keeps its utility. An alternative in several nests has one *route*
through each: a copy of its utility plus a log allocation. Its final utility is the logsumexp over
its routes. If nests have no inclusive value, the new utility is instead log q plus the nest's
constant.

`structural_parameters` holds each nest's dissimilarity (or constant), then the log allocations.

`PackedDesign.nest_table` lists the nests in post-order, so each subtree is a contiguous range of
indices. `PackedDesign.route_table` has the shape (2 * route, cell, lane). Its first half is each
route's innermost nest, and its second half is the index of each route's log allocation in
`structural_parameters`; both use -1 for none. A first route without an allocation has an allocation
of 1.

Work arrays have the shape (route, cell, lane), with cells counted from the first of the group.
"""

import numpy as np

from choicezoo.likelihood.nesting import (
    NEST_DEPTH,
    NEST_FIRST_DESCENDANT,
    NEST_INCLUSIVE,
    NEST_PARENT,
)
from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.packing import FIRST_CELL, PackedDesign
from choicezoo.likelihood.numba.simd import (
    Lanes,
    load_lanes,
    reduce_sum,
    select_if_equal,
    select_if_less,
    simd_exp,
    simd_log,
    simd_max,
    simd_splat,
    store_lanes,
)
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

# Finite substitutes for -inf and 0, for padding routes and for nests with no available member.
_MIN_UTILITY = -1e300


@jit_inline
def _is_in_nest(packed: PackedDesign, nest_index: int, route: int, cell: int) -> Lanes:
    """Return 1 in the lanes where this route of `cell` passes through the nest, otherwise 0."""
    innermost_nest = load_lanes(packed.route_table, route * packed.route_table.shape[1] + cell)
    first_descendant = packed.nest_table[nest_index, NEST_FIRST_DESCENDANT]
    is_not_above = select_if_less(nest_index, innermost_nest, 0.0, 1.0)
    return select_if_less(innermost_nest, first_descendant, 0.0, is_not_above)


@jit_inline
def _get_dissimilarity(
    packed: PackedDesign, nest_index: int, structural_parameters: FloatArray
) -> float:
    """Return the nest's dissimilarity. It is 1 for the root (-1) or without an inclusive value."""
    return (
        structural_parameters[nest_index]
        if nest_index >= 0 and packed.nest_table[nest_index, NEST_INCLUSIVE]
        else 1.0
    )


@jit_inline
def _get_parent_dissimilarity(
    packed: PackedDesign, nest_index: int, structural_parameters: FloatArray
) -> float:
    parent = packed.nest_table[nest_index, NEST_PARENT]
    return _get_dissimilarity(packed, parent, structural_parameters)


@jit_inline
def _get_allocation_index(packed: PackedDesign, route: int, cell: int) -> Lanes:
    """Return the index of this route's log allocation in `structural_parameters`, or -1."""
    route_count = len(packed.route_table) // 2
    index = (route_count + route) * packed.route_table.shape[1] + cell
    return load_lanes(packed.route_table, index)


@jit_inline
def _expand_routes(
    packed: PackedDesign,
    first_cell: int,
    end_cell: int,
    structural_parameters: FloatArray,
    utility: FloatArray,
) -> None:
    """Set utility[route, cell] = utility[0, cell] + the route's log allocation."""
    for cell in range(first_cell, end_cell):
        base_utility = load_lanes(utility, cell - first_cell)
        for route in range(len(packed.route_table) // 2):
            allocation_index = _get_allocation_index(packed, route, cell)
            log_allocation = simd_splat(_MIN_UTILITY if route else 0.0)

            # Gather by comparison. The loop is empty if the index is -1 in every lane.
            nest_count = len(packed.nest_table)
            end = len(structural_parameters) if reduce_sum(allocation_index + 1.0) else 0
            for i in range(nest_count, end):
                log_allocation = select_if_equal(
                    allocation_index, i, structural_parameters[i], log_allocation
                )
            index = route * utility.shape[1] + cell - first_cell
            store_lanes(utility, index, base_utility + log_allocation)


@jit_inline
def _merge_routes(
    route_count: int, cell_count: int, utility: FloatArray, route_share: FloatArray
) -> None:
    """Set utility[0] to the logsumexp over routes, and `route_share` to the softmax over routes."""
    stride = utility.shape[1]
    for cell in range(cell_count):
        max_utility = simd_splat(_MIN_UTILITY)
        exp_sum = simd_splat(0.0)
        for index in range(cell, route_count * stride, stride):
            max_utility = simd_max(load_lanes(utility, index), max_utility)
        for index in range(cell, route_count * stride, stride):
            store_lanes(route_share, index, simd_exp(load_lanes(utility, index) - max_utility))
            exp_sum += load_lanes(route_share, index)
        for index in range(cell, route_count * stride, stride):
            store_lanes(route_share, index, load_lanes(route_share, index) / exp_sum)
        store_lanes(utility, cell, max_utility + simd_log(exp_sum))


@jit_inline
def apply_nests(
    packed: PackedDesign,
    group: int,
    structural_parameters: FloatArray,
    utility: FloatArray,
    saved: FloatArray,
) -> None:
    """Transform utility[0] in place, by the formula in the module docstring.

    `saved` receives what `backpropagate_nests` needs, in blocks of shape (route, cell, lane). The
    first block is each route's share of its alternative, and block depth + 1 is log q at that
    depth.
    """
    first_pack = packed.group_offsets[group]
    end_pack = packed.group_offsets[group + 1]
    pack_table = packed.pack_table
    first_cell = pack_table[first_pack, FIRST_CELL]
    route_count = len(packed.route_table) // 2
    stride = utility.shape[1]

    if route_count > 1:
        end_cell = pack_table[end_pack, FIRST_CELL]
        _expand_routes(packed, first_cell, end_cell, structural_parameters, utility)

    for nest_index in range(len(packed.nest_table)):
        scale = 1.0 / _get_dissimilarity(packed, nest_index, structural_parameters)
        parent_dissimilarity = _get_parent_dissimilarity(packed, nest_index, structural_parameters)
        saved_offset = (packed.nest_table[nest_index, NEST_DEPTH] + 1) * route_count * stride
        for pack in range(first_pack, end_pack):
            cells = range(pack_table[pack, FIRST_CELL], pack_table[pack + 1, FIRST_CELL])

            # The logsumexp of the members' scaled utilities.
            max_utility = simd_splat(_MIN_UTILITY)
            exp_sum = simd_splat(TINY)
            for route in range(route_count):
                for cell in cells:
                    route_utility = load_lanes(utility, route * stride + cell - first_cell)
                    is_member = _is_in_nest(packed, nest_index, route, cell)
                    max_utility = select_if_equal(
                        is_member, 1.0, simd_max(route_utility, max_utility), max_utility
                    )
            for route in range(route_count):
                for cell in cells:
                    is_member = _is_in_nest(packed, nest_index, route, cell)
                    if reduce_sum(is_member):
                        route_utility = load_lanes(utility, route * stride + cell - first_cell)
                        exponent = (route_utility - max_utility) * scale
                        exp_sum += simd_exp(select_if_equal(is_member, 1.0, exponent, -np.inf))
            log_sum = simd_log(exp_sum)
            nest_utility = (
                max_utility + structural_parameters[nest_index] * log_sum
                if packed.nest_table[nest_index, NEST_INCLUSIVE]
                else simd_splat(structural_parameters[nest_index])
            )

            # Save log q, and replace the members' utilities.
            for route in range(route_count):
                for cell in cells:
                    is_member = _is_in_nest(packed, nest_index, route, cell)
                    index = route * stride + cell - first_cell
                    route_utility = load_lanes(utility, index)
                    log_q = (route_utility - max_utility) * scale - log_sum
                    saved_log_q = load_lanes(saved, saved_offset + index)
                    saved_log_q = select_if_equal(is_member, 1.0, log_q, saved_log_q)
                    store_lanes(saved, saved_offset + index, saved_log_q)
                    member_utility = parent_dissimilarity * log_q + nest_utility
                    route_utility = select_if_equal(is_member, 1.0, member_utility, route_utility)
                    store_lanes(utility, index, route_utility)

    if route_count > 1:
        _merge_routes(route_count, pack_table[end_pack, FIRST_CELL] - first_cell, utility, saved)


@jit_inline
def backpropagate_nests(
    packed: PackedDesign,
    group: int,
    structural_parameters: FloatArray,
    saved: FloatArray,
    d_utility: FloatArray,
    d_structural: FloatArray,
) -> None:
    """Backpropagate d_utility[0] in place through `apply_nests`, and add to `d_structural`.

    Let g be the gradient with respect to a member's transformed utility, r the ratio of the
    parent's dissimilarity to the nest's, and c be 1 with an inclusive value and 0 without. The
    gradient with respect to the member's input utility is

        g_in = r * g + (c - r) * q * sum(g).

    The nest's dissimilarity receives -sum(g_in * log q), and its parent's sum(g * log q). Without
    an inclusive value, the nest's constant receives sum(g).
    """
    first_pack = packed.group_offsets[group]
    end_pack = packed.group_offsets[group + 1]
    pack_table = packed.pack_table
    first_cell = pack_table[first_pack, FIRST_CELL]
    route_count = len(packed.route_table) // 2
    stride = d_utility.shape[1]

    # The reverse of `_merge_routes`.
    for cell in range(pack_table[end_pack, FIRST_CELL] - first_cell if route_count > 1 else 0):
        d_merged = load_lanes(d_utility, cell)
        for index in range(cell, route_count * stride, stride):
            store_lanes(d_utility, index, d_merged * load_lanes(saved, index))

    for nest_index in range(len(packed.nest_table) - 1, -1, -1):
        parent = packed.nest_table[nest_index, NEST_PARENT]
        saved_offset = (packed.nest_table[nest_index, NEST_DEPTH] + 1) * route_count * stride
        parent_dissimilarity = _get_parent_dissimilarity(packed, nest_index, structural_parameters)
        ratio = parent_dissimilarity / _get_dissimilarity(packed, nest_index, structural_parameters)
        is_inclusive = packed.nest_table[nest_index, NEST_INCLUSIVE]
        d_dissimilarity = simd_splat(0.0)
        d_parent_dissimilarity = simd_splat(0.0)
        d_constant = simd_splat(0.0)

        for pack in range(first_pack, end_pack):
            cells = range(pack_table[pack, FIRST_CELL], pack_table[pack + 1, FIRST_CELL])
            d_nest = simd_splat(0.0)
            for route in range(route_count):
                for cell in cells:
                    d_output = load_lanes(d_utility, route * stride + cell - first_cell)
                    is_member = _is_in_nest(packed, nest_index, route, cell)
                    d_nest += select_if_equal(is_member, 1.0, d_output, 0.0)
            d_constant += d_nest

            for route in range(route_count):
                for cell in cells:
                    is_member = _is_in_nest(packed, nest_index, route, cell)
                    index = route * stride + cell - first_cell
                    if reduce_sum(is_member):
                        log_q = load_lanes(saved, saved_offset + index)
                        d_output = load_lanes(d_utility, index)
                        d_input = (
                            d_output * ratio + (is_inclusive - ratio) * simd_exp(log_q) * d_nest
                        )
                        store_lanes(
                            d_utility, index, select_if_equal(is_member, 1.0, d_input, d_output)
                        )
                        d_dissimilarity -= select_if_equal(is_member, 1.0, d_input * log_q, 0.0)
                        d_parent_dissimilarity += select_if_equal(
                            is_member, 1.0, d_output * log_q, 0.0
                        )

        d_structural[nest_index] += reduce_sum(d_dissimilarity if is_inclusive else d_constant)
        if parent >= 0 and is_inclusive:
            d_structural[parent] += reduce_sum(d_parent_dissimilarity)

    # The reverse of `_expand_routes`.
    end_cell = pack_table[end_pack, FIRST_CELL] if route_count > 1 else first_cell
    for cell in range(first_cell, end_cell):
        d_base_utility = simd_splat(0.0)
        for route in range(route_count):
            allocation_index = _get_allocation_index(packed, route, cell)
            d_route = load_lanes(d_utility, route * stride + cell - first_cell)
            d_base_utility += d_route
            nest_count = len(packed.nest_table)
            end = len(structural_parameters) if reduce_sum(allocation_index + 1.0) else 0
            for i in range(nest_count, end):
                d_structural[i] += reduce_sum(select_if_equal(allocation_index, i, d_route, 0.0))
        store_lanes(d_utility, cell - first_cell, d_base_utility)
