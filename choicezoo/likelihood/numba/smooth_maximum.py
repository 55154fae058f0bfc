"""The smooth maximum of the tastes' utilities, over each subset of tastes.

At temperature T, the utility of a subset is T * logsumexp(taste utilities / T). Subsets are ordered
by size, so the first ones are the single tastes, and each later one is an earlier subset (its
*prefix*) plus one taste. Combining two utilities at a time is exact and cannot overflow.

Work arrays have the shape (subset, cell, lane).
"""

from functools import cache
from itertools import combinations

import numpy as np

from choicezoo.likelihood.numba.jit import jit_inline
from choicezoo.likelihood.numba.simd import (
    load_lanes,
    select_if_less,
    simd_abs,
    simd_exp,
    simd_log,
    simd_max,
    simd_splat,
    store_lanes,
)
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray


def _list_subsets(taste_count: int, prefixes_only: bool) -> list[tuple[int, ...]]:
    """List the non-empty subsets by size, as `build_subset_membership` describes."""
    all_subsets = [
        subset
        for size in range(1, taste_count + 1)
        for subset in combinations(range(taste_count), size)
    ]
    return [
        subset for subset in all_subsets if not prefixes_only or len(subset) in (1, subset[-1] + 1)
    ]


@cache
def build_subset_membership(taste_count: int, prefixes_only: bool = False) -> FloatArray:
    """Return the 0/1 matrix (subset, taste) of the non-empty subsets.

    `prefixes_only` is for a model in which every person has all the tastes. It keeps only the
    single tastes and the prefixes (0, 1), (0, 1, 2), ... that lead to the full set, which is the
    last row.
    """
    subsets = _list_subsets(taste_count, prefixes_only)
    return np.array([[k in subset for k in range(taste_count)] for subset in subsets], float)


def build_full_subset_log_weights(taste_count: int) -> FloatArray:
    """Return log weights over the `prefixes_only` subsets that put all mass on the full set."""
    is_full_set = build_subset_membership(taste_count, True).all(axis=1)
    return np.where(is_full_set, 0.0, -np.inf)


def build_subset_pairs(taste_count: int, prefixes_only: bool) -> IntArray:
    """Return a row (index of the prefix, last taste) for each subset of two or more tastes."""
    subset_index = {
        subset: index for index, subset in enumerate(_list_subsets(taste_count, prefixes_only))
    }
    pairs = [(subset_index[subset[:-1]], subset[-1]) for subset in subset_index if len(subset) > 1]
    return np.array(pairs, np.int64).reshape(-1, 2)


@jit_inline
def compute_subset_utilities(
    subset_pairs: IntArray,
    cell_count: int,
    temperature: float,
    utility: FloatArray,
    prefix_share: FloatArray,
) -> None:
    """Fill the rows of `utility` that follow those of the single tastes.

    With a the utility of the prefix, b that of the added taste and T the `temperature`,

        utility = max(a, b) + T * log(1 + exp(-|a - b| / T)).

    `prefix_share` receives the derivative with respect to a, which is sigmoid((a - b) / T).
    """
    stride = utility.shape[1]
    taste_count = len(utility) - len(subset_pairs)
    inverse_temperature = 1.0 / temperature
    for pair in range(len(subset_pairs)):
        prefix_offset = subset_pairs[pair, 0] * stride
        taste_offset = subset_pairs[pair, 1] * stride
        subset_offset = (taste_count + pair) * stride

        # The CPU overlaps the iterations of two short loops better than those of one long loop.
        for cell in range(cell_count):
            prefix_utility = load_lanes(utility, prefix_offset + cell)
            taste_utility = load_lanes(utility, taste_offset + cell)
            distance = simd_abs(prefix_utility - taste_utility)
            odds = simd_exp(distance * -inverse_temperature)
            store_lanes(prefix_share, subset_offset + cell, odds)
        for cell in range(cell_count):
            prefix_utility = load_lanes(utility, prefix_offset + cell)
            taste_utility = load_lanes(utility, taste_offset + cell)
            odds = load_lanes(prefix_share, subset_offset + cell)
            max_utility = simd_max(prefix_utility, taste_utility)
            subset_utility = max_utility + temperature * simd_log(1.0 + odds)
            store_lanes(utility, subset_offset + cell, subset_utility)
            numerator = select_if_less(prefix_utility, taste_utility, odds, 1.0)
            store_lanes(prefix_share, subset_offset + cell, numerator / (1.0 + odds))


@jit_inline
def backpropagate_subsets(
    subset_pairs: IntArray,
    cell_count: int,
    prefix_share: FloatArray,
    d_utility: FloatArray,
    is_active: BoolArray,
) -> None:
    """Backpropagate `d_utility` in place from the subsets to the single tastes.

    A subset passes `prefix_share` of its gradient to its prefix, and the remainder to its last
    taste. The gradient of an inactive subset counts as 0. `is_active` is set for each subset that
    receives a gradient.
    """
    stride = d_utility.shape[1]
    taste_count = len(d_utility) - len(subset_pairs)
    for pair in range(len(subset_pairs) - 1, -1, -1):
        if not is_active[taste_count + pair]:
            continue
        for side in range(2):
            operand = subset_pairs[pair, side]
            if not is_active[operand]:
                is_active[operand] = True
                for cell in range(cell_count):
                    store_lanes(d_utility, operand * stride + cell, simd_splat(0.0))

        prefix_offset = subset_pairs[pair, 0] * stride
        taste_offset = subset_pairs[pair, 1] * stride
        subset_offset = (taste_count + pair) * stride
        for cell in range(cell_count):
            d_subset = load_lanes(d_utility, subset_offset + cell)
            d_prefix = d_subset * load_lanes(prefix_share, subset_offset + cell)
            prefix_sum = load_lanes(d_utility, prefix_offset + cell) + d_prefix
            store_lanes(d_utility, prefix_offset + cell, prefix_sum)
            taste_sum = load_lanes(d_utility, taste_offset + cell) + (d_subset - d_prefix)
            store_lanes(d_utility, taste_offset + cell, taste_sum)
