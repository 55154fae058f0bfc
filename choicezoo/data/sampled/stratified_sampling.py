"""Stratified sampling of alternatives: partition a choice set, and draw one from each stratum.

The chosen alternative represents its own stratum. Adding the log of the stratum size to each
utility then makes a logit over the sample the exact probability of the choice conditional on the
sample (McFadden 1978).

Each task's alternatives are in some order, in which an alternative has a *position*. Stratum `s`
covers the positions from `edges[s]` to `edges[s + 1]`, exclusive, and may be empty.
"""

from typing import NamedTuple

import numpy as np

from choicezoo.utils.ragged import sizes_to_offsets
from choicezoo.utils.typing import FloatArray, IntArray
from choicezoo.utils.validation import validate_integer

STRATUM_SIZE_COLUMN = "stands_for"  # the column of stratum sizes
MAX_SAMPLED_ROWS = 100_000_000

_TARGET_ROWS = 12_000_000
_MIN_DEFAULT_SAMPLE_SIZE = 12
_MAX_DEFAULT_SAMPLE_SIZE = 100


def resolve_sample_size(alternatives: int | None, choice_set_sizes: IntArray) -> int:
    """Validate the sample size `alternatives`, and cap it at the largest choice set.

    The default keeps the long table near `_TARGET_ROWS` rows or fewer.
    """
    task_count = len(choice_set_sizes)
    if alternatives is None:
        alternatives = int(
            np.clip(_TARGET_ROWS // task_count, _MIN_DEFAULT_SAMPLE_SIZE, _MAX_DEFAULT_SAMPLE_SIZE)
        )
    validate_integer("alternatives", alternatives, 2)

    row_count = np.minimum(choice_set_sizes, alternatives).sum()
    if row_count > MAX_SAMPLED_ROWS:
        raise ValueError(
            f"{task_count:,} tasks with up to {alternatives:,} alternatives each make "
            f"{row_count:,} rows, and the limit is {MAX_SAMPLED_ROWS:,}. Lower alternatives=, or "
            "use fewer tasks."
        )
    return min(alternatives, int(choice_set_sizes.max()))


def make_geometric_strata(choice_set_sizes: IntArray, stratum_count: int) -> IntArray:
    """Return edges (task, stratum + 1) of strata whose sizes grow geometrically.

    They suit an order in which the first positions have the highest choice probabilities.
    """
    unique_sizes, size_indices = np.unique(choice_set_sizes, return_inverse=True)
    edge_indices = np.arange(stratum_count + 1)
    geometric_grid = (unique_sizes[:, None] + 1.0) ** (edge_indices / stratum_count)
    edges = np.floor(geometric_grid + 1e-9).astype(np.int32) - 1
    edges[:, -1] = unique_sizes

    # Each stratum has at least one alternative, until the choice set is exhausted.
    edges = np.minimum(np.maximum(edges, edge_indices), unique_sizes[:, None])
    return edges.astype(np.int32)[size_indices]


def make_equal_size_strata(choice_set_sizes: IntArray, stratum_count: int) -> IntArray:
    """Return edges (task, stratum + 1) of strata of about equal size."""
    return np.asarray(choice_set_sizes[:, None] * np.arange(stratum_count + 1) // stratum_count)


def make_equal_weight_strata(weights: FloatArray, stratum_count: int) -> IntArray:
    """Return edges (stratum + 1,) of non-empty strata of about equal total weight.

    `weights` must be in descending order.
    """
    tail_weights = np.append(np.cumsum(weights[::-1])[::-1], 0)
    edges = [0]
    for remaining_strata in range(stratum_count, 1, -1):
        edge = np.searchsorted(-tail_weights, -tail_weights[edges[-1]] * (1 - 1 / remaining_strata))
        max_edge = len(weights) - remaining_strata + 1
        edges.append(int(np.clip(edge, edges[-1] + 1, max_edge)))
    return np.array([*edges, len(weights)])


class StratifiedSample(NamedTuple):
    """The sampled alternatives, with one row for each non-empty stratum of each task."""

    task_offsets: IntArray  # (task + 1,): offsets of the tasks' rows
    position: IntArray  # (row,): position of the alternative in its task's order
    stratum_size: IntArray  # (row,): size of its stratum
    is_chosen: IntArray  # (row,): 1 if it is the chosen alternative, else 0


def draw_stratified_sample(
    edges: IntArray, chosen_positions: IntArray | None, rng: np.random.Generator
) -> StratifiedSample:
    """Draw one position uniformly from each stratum, or take the chosen one in its stratum.

    `edges` has shape (task, stratum + 1), and `chosen_positions` has shape (task,).
    """
    lower_edges = edges[:, :-1]
    stratum_sizes = np.diff(edges)
    sampled_positions = lower_edges + rng.integers(np.maximum(stratum_sizes, 1), dtype=np.int32)

    is_chosen = np.zeros(stratum_sizes.shape, bool)
    if chosen_positions is not None:
        chosen_column = chosen_positions[:, None]
        is_chosen = (lower_edges <= chosen_column) & (chosen_column < edges[:, 1:])
        sampled_positions[is_chosen] = chosen_positions

    is_nonempty = stratum_sizes > 0
    return StratifiedSample(
        sizes_to_offsets(is_nonempty.sum(axis=1)),
        sampled_positions[is_nonempty],
        stratum_sizes[is_nonempty],
        is_chosen[is_nonempty].astype(np.int8),
    )
