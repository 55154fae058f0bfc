"""Greedy local search over nest trees, which maximizes a penalized log-likelihood."""

from collections.abc import Callable, Iterator
from math import comb

import numpy as np
from scipy.special import ndtri

from choicezoo.iia.choice_set_counts import ChoiceSetCounts
from choicezoo.iia.nests.likelihood import BranchLayout, FittedTree
from choicezoo.iia.nests.tree import NestSet, TreeNode, build_child_map
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import IntArray

# Fits a tree, given the fit of a neighboring one. It returns None if the tree is not identified.
type TreeFitter = Callable[[NestSet, FittedTree], FittedTree | None]

_TOP_PAIR_COUNT = 2  # the best-ranked pairs, which are compared in one batch
_MAX_CANDIDATE_PAIRS = 20  # per iteration
_MIN_SCORE_Z = -1.0  # for a pair to be a candidate
_MIN_LOGLIK_GAIN = 0.1  # exceeds the optimizer's error
_MIN_PROBABILITY = 1e-100
_MIN_SCORE_VARIANCE = 1e-9


def compute_nest_penalty(alpha: float, item_count: int, branch_count: int = 2) -> float:
    """Return the log-likelihood that a new nest of `branch_count` branches must add.

    This is a Bonferroni correction: half of `alpha` is divided among the pairs of the `item_count`
    items, and half among the larger sets. A ratio cannot exceed 1, so each likelihood-ratio test is
    one-sided.
    """
    test_count = comb(item_count, 2)
    if branch_count > 2:
        test_count = max(test_count, (item_count - 3) * comb(item_count, branch_count))
    return float(ndtri(alpha / 2 / test_count) ** 2 / 2)


def search_nest_tree(
    counts: ChoiceSetCounts,
    flat_tree: FittedTree,
    fit_tree: TreeFitter,
    alpha: float,
    unnested_items: TreeNode,
) -> FittedTree:
    """Start from `flat_tree`, and return a tree that no move improves.

    Each iteration accepts the best tree of the first batch of neighbors that has an improvement.
    The `unnested_items` join no nest.
    """
    item_count = len(counts.labels)
    current_tree = flat_tree
    visited = {flat_tree.nest_set}

    def compute_objective(tree: FittedTree) -> float:
        return tree.loglik - compute_nest_penalty(alpha, item_count) * len(tree.nest_set)

    while True:
        pairs = _rank_sibling_pairs(counts, current_tree, unnested_items)[:_MAX_CANDIDATE_PAIRS]
        best_tree = current_tree
        for batch in _iter_neighbor_batches(current_tree.nest_set, pairs, item_count):
            for nodes in batch:
                nests = frozenset(node for node in nodes if 1 < len(node) < item_count)
                if nests in visited:
                    continue
                visited.add(nests)
                tree = fit_tree(nests, current_tree)
                if tree is None:
                    continue
                if compute_objective(tree) > compute_objective(best_tree) + _MIN_LOGLIK_GAIN:
                    best_tree = tree
            if best_tree is not current_tree:
                break
        else:
            # No neighbor is an improvement, so try wider nests around the best pairs.
            widened_trees = (
                _widen_nest(counts, current_tree, left | right, fit_tree, alpha, unnested_items)
                for left, right in pairs[:_TOP_PAIR_COUNT]
            )
            tree = next(filter(None, widened_trees), None)
            if tree is None:
                return current_tree
            best_tree = tree
        current_tree = best_tree


def _iter_neighbor_batches(
    nests: NestSet, pairs: list[tuple[TreeNode, TreeNode]], item_count: int
) -> Iterator[list[NestSet]]:
    """Yield batches of neighboring trees, the most promising first.

    The moves are: join one of the top `pairs`, remove a nest, move a child out of its nest, and
    join one of the remaining `pairs`.
    """

    def join_pair(left: TreeNode, right: TreeNode) -> list[NestSet]:
        """Merge the two, put either inside the other, or make both children of a new nest."""
        return [
            nests - removed | {left | right} for removed in ({left, right}, {left}, {right}, set())
        ]

    yield [neighbor for pair in pairs[:_TOP_PAIR_COUNT] for neighbor in join_pair(*pair)]

    children = build_child_map(nests, item_count)
    nests_by_size = list(children)[:-1]
    for nest in nests_by_size:
        yield [nests - {nest}]
    for nest in nests_by_size:
        for child in children[nest]:
            yield [nests - {nest} | {nest - child}]

    for pair in pairs[_TOP_PAIR_COUNT:]:
        yield join_pair(*pair)


def _widen_nest(
    counts: ChoiceSetCounts,
    base_tree: FittedTree,
    nest: TreeNode,
    fit_tree: TreeFitter,
    alpha: float,
    unnested_items: TreeNode,
) -> FittedTree | None:
    """Add siblings to `nest` one at a time, until its gain over `base_tree` exceeds its penalty.

    A wide nest can be significant even though no pair in it is. Return None if the log-likelihood
    stops increasing first.
    """
    item_count = len(counts.labels)
    candidates = [nest]
    tree = base_tree
    for branch_count in range(2, item_count):
        fitted_trees = {}
        for candidate in candidates:
            if len(candidate) < item_count and candidate not in base_tree.nest_set:
                candidate_tree = fit_tree(base_tree.nest_set | {candidate}, tree)
                if candidate_tree is not None:
                    fitted_trees[candidate] = candidate_tree

        nest = max(fitted_trees, key=lambda node: fitted_trees[node].loglik, default=nest)
        if not fitted_trees or fitted_trees[nest].loglik < tree.loglik + _MIN_LOGLIK_GAIN:
            break
        tree = fitted_trees[nest]
        penalty = compute_nest_penalty(alpha, item_count, branch_count)
        if tree.loglik > base_tree.loglik + penalty + _MIN_LOGLIK_GAIN:
            return tree

        pairs = _rank_sibling_pairs(counts, tree, unnested_items)
        candidates = [left | right for left, right in pairs if nest in (left, right)]
        candidates = candidates[:_TOP_PAIR_COUNT]
    return None


def _rank_sibling_pairs(
    counts: ChoiceSetCounts, tree: FittedTree, unnested_items: TreeNode
) -> list[tuple[TreeNode, TreeNode]]:
    """Rank the pairs of sibling branches by an approximate score test for a nest around them.

    To first order, a nest adds to each branch's utility a multiple of the log of its share of the
    pair. The score test is for the coefficient of that covariate.
    """
    layout = BranchLayout(counts, tree.nest_set)
    node_count = len(layout.nodes)
    scored_keys = []
    nest_branches: IntArray = np.zeros(0, np.int64)
    decision_probability = np.zeros(0)

    for level in layout.levels[::-1]:
        # A nest's probability is that of its decision in the level below.
        branch_probability = np.empty(len(level.node))
        leaf_probability = tree.probabilities[level.leaf_cells]
        branch_probability[level.leaf_indices] = leaf_probability.clip(_MIN_PROBABILITY)
        branch_probability[nest_branches] = decision_probability
        nest_branches = level.parent_index
        decision_probability = np.bincount(level.decision, branch_probability)
        share = branch_probability / decision_probability[level.decision]
        decision_total = np.bincount(level.decision, level.times_chosen)[level.decision]

        # All pairs of branches within each decision.
        offsets, right = concatenate_ranges(
            sizes_to_offsets(np.bincount(level.decision)), level.decision
        )
        left = offsets_to_group_indices(offsets)
        is_ordered = left < right
        left = left[is_ordered]
        right = right[is_ordered]

        covariate = np.log(share[[left, right]] / (share[left] + share[right]))
        mean = (share[[left, right]] * covariate).sum(axis=0)
        score = (level.times_chosen[[left, right]] * covariate).sum(axis=0) - (
            decision_total[left] * mean
        )
        variance = decision_total[left] * (
            (share[[left, right]] * covariate**2).sum(axis=0) - mean**2
        )

        # Sum over the choice sets, for each pair of nodes.
        pair_key = level.node[left] * node_count + level.node[right]
        score = np.bincount(pair_key, score)
        variance = np.bincount(pair_key, variance)
        scored_keys += [
            (score[key] / np.sqrt(variance[key]), key)
            for key in np.flatnonzero(variance > _MIN_SCORE_VARIANCE)
        ]

    index_pairs = (
        divmod(key, node_count)
        for z_score, key in sorted(scored_keys, reverse=True)
        if z_score > _MIN_SCORE_Z
    )
    node_pairs = ((layout.nodes[i], layout.nodes[j]) for i, j in index_pairs)
    return [pair for pair in node_pairs if not (pair[0] | pair[1]) & unnested_items]
