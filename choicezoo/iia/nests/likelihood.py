"""The likelihood of a nest tree given only the choice counts of each choice set.

From the root down, each decision is a softmax over the available branches. A nest's utility is

    constant + ratio * logsumexp(utilities of its available branches).

A ratio of 1 is equivalent to no nest, and a ratio of 0 is `TreeLogit`. A ratio in between is
`NestedLogit("alt")`, where it is the nest's dissimilarity divided by its parent's. Neither model
covers both extremes, and the search must detect either kind of nest.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds

from choicezoo.estimation.optimize import run_lbfgs
from choicezoo.iia.choice_set_counts import ChoiceSetCounts
from choicezoo.iia.nests.tree import NestSet, TreeNode, build_child_map
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_ABS_CONSTANT = 30.0  # keeps exp finite
_MAX_ABS_UTILITY = 600  # likewise
_MIN_INFORMATION = 1e-12
_INITIAL_RATIO = 0.8  # of a new nest
_TOLERANCE = 0.02  # approximately in standard errors


class BranchLevel(NamedTuple):
    """The available branches at one depth of the tree, sorted by choice set and then by parent.

    A *decision* is one softmax: the branches with the same choice set and parent.

    Attributes
    ----------
    node
        Shape (branch,): the index of the tree node.
    decision
        Shape (branch,): the index of the decision, counted from 0 in this level.
    parent_index
        Shape (decision,): the index of the parent branch in the level above. In the first level, it
        is the index of the choice set.
    times_chosen
        Shape (branch,): the number of choices of any item in the branch.
    leaf_cells
        The cells of `ChoiceSetCounts` whose items are leaves at this depth.
    leaf_indices
        The branch index of each of `leaf_cells`.
    """

    node: IntArray
    decision: IntArray
    parent_index: IntArray
    times_chosen: FloatArray
    leaf_cells: IntArray
    leaf_indices: IntArray


class BranchLayout:
    """The branches of one tree that are available in each choice set.

    Attributes
    ----------
    leaf_count
        The number of items.
    children
        The children of each nest and of the root.
    nodes
        The items, and then the nests from the smallest to the largest, without the root.
    node_index
        The index of each node in `nodes`.
    levels
        One `BranchLevel` for each depth, from the root down.
    """

    def __init__(self, counts: ChoiceSetCounts, nests: NestSet) -> None:
        item_count = len(counts.labels)
        self.leaf_count = item_count
        self.children = build_child_map(nests, item_count)
        self.nodes = [frozenset([item]) for item in range(item_count)] + list(self.children)[:-1]
        self.node_index = {node: index for index, node in enumerate(self.nodes)}

        # The nodes on the path from the root to each item: (depth, item), padded with -1.
        paths: list[list[int]] = [[] for _ in range(item_count)]
        for index in reversed(range(len(self.nodes))):
            for item in self.nodes[index]:
                paths[item].append(index)
        max_depth = max(map(len, paths))
        path_table = np.array([path + [-1] * (max_depth - len(path)) for path in paths]).T

        # With the items of each choice set in depth-first order, every branch is contiguous.
        item_rank = np.argsort(np.lexsort(path_table[::-1]))
        cell_parent = offsets_to_group_indices(counts.offsets)
        cells = np.argsort(cell_parent * item_count + item_rank[counts.item], kind="stable")

        self.levels = []
        for item_node in path_table:
            cell_node = item_node[counts.item[cells]]
            starts_decision = np.diff(cell_parent, prepend=-1) != 0
            starts_branch = starts_decision | (np.diff(cell_node, prepend=-1) != 0)
            cell_branch = np.cumsum(starts_branch) - 1
            is_leaf = cell_node < item_count
            level = BranchLevel(
                cell_node[starts_branch],
                np.cumsum(starts_decision)[starts_branch] - 1,
                cell_parent[starts_decision],
                np.bincount(cell_branch, counts.choice_count[cells]),
                cells[is_leaf],
                cell_branch[is_leaf],
            )
            self.levels.append(level)
            cells = cells[~is_leaf]
            cell_parent = cell_branch[~is_leaf]


@dataclass(frozen=True, eq=False)
class FittedTree:
    """A tree with its maximum likelihood fit.

    Attributes
    ----------
    nest_set
        The nests.
    loglik
        The maximized log-likelihood.
    ratios
        Each nest's dissimilarity divided by its parent's.
    probabilities
        Shape (cell,): the fitted choice probabilities.
    utilities
        Shape (item,): the log-probabilities if all items were available. They initialize the fit of
        a neighboring tree.
    """

    nest_set: NestSet
    loglik: float
    ratios: dict[TreeNode, float]
    probabilities: FloatArray
    utilities: FloatArray | None = None


class _TreeLikelihood:
    """The log-likelihood of one tree.

    The parameter vector `theta` has every node's constant, and then every node's ratio. The ratio
    of a leaf is unused.

    Attributes
    ----------
    levels, node_count
        From the `BranchLayout`.
    decision_totals
        For each level, the number of choices that pass through each decision.
    center
        Shape (node,): subtracted from each nest's logsumexp, to decorrelate its ratio and constant.
    """

    def __init__(self, layout: BranchLayout) -> None:
        self.levels = layout.levels
        self.node_count = len(layout.nodes)
        self.decision_totals = [
            np.bincount(level.decision, level.times_chosen) for level in self.levels
        ]
        self.center = np.zeros(self.node_count)

    def run_forward_pass(
        self, theta: FloatArray
    ) -> tuple[float, list[FloatArray], list[FloatArray]]:
        """Evaluate the tree from the leaves up.

        Return the log-likelihood and two lists by level, from the root down: each branch's
        probability within its decision, and the centered logsumexp of each branch that is a nest.
        """
        constant, ratio = theta.reshape(2, -1)
        loglik = 0.0
        shares: list[FloatArray] = []
        centered_log_sums: list[FloatArray] = []
        nest_branches: IntArray = np.zeros(0, np.int64)
        log_sums = np.zeros(0)

        for level, totals in zip(self.levels[::-1], self.decision_totals[::-1], strict=True):
            utility = constant[level.node]
            nest_nodes = level.node[nest_branches]
            centered_log_sums.append(log_sums - self.center[nest_nodes])
            utility[nest_branches] += ratio[nest_nodes] * centered_log_sums[-1]

            exp_utility = np.exp(utility.clip(-_MAX_ABS_UTILITY, _MAX_ABS_UTILITY))
            denominator = np.bincount(level.decision, exp_utility)
            nest_branches = level.parent_index
            log_sums = np.log(denominator)
            loglik += float(level.times_chosen @ utility - totals @ log_sums)
            shares.append(exp_utility / denominator[level.decision])
        return loglik, shares[::-1], centered_log_sums[::-1]

    def __call__(self, theta: FloatArray) -> tuple[float, FloatArray]:
        """Return the log-likelihood and its gradient, by a backward pass from the root down."""
        loglik, shares, log_sums = self.run_forward_pass(theta)
        ratio = theta[self.node_count :]
        gradient = np.zeros((2, self.node_count))
        d_log_sum = np.zeros(1)  # what each decision's logsumexp receives from the level above

        for depth, level in enumerate(self.levels):
            d_denominator = (d_log_sum - self.decision_totals[depth])[level.decision]
            d_utility = level.times_chosen + d_denominator * shares[depth]
            gradient[0] += np.bincount(level.node, d_utility, self.node_count)
            if len(log_sums[depth]):
                nest_branches = self.levels[depth + 1].parent_index
                nest_nodes = level.node[nest_branches]
                d_nest_utility = d_utility[nest_branches]
                gradient[1] += np.bincount(
                    nest_nodes, d_nest_utility * log_sums[depth], self.node_count
                )
                d_log_sum = d_nest_utility * ratio[nest_nodes]
        return loglik, gradient.ravel()

    def center_log_sums(self, theta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Set `center` to the information-weighted mean of each nest's logsumexp at `theta`.

        Return the same point in the centered parameterization, and approximate standard errors.
        """
        _, shares, log_sums = self.run_forward_pass(theta)
        moments = np.zeros((3, self.node_count))  # of the logsumexp, of orders 0, 1 and 2
        for depth, level in enumerate(self.levels):
            totals = self.decision_totals[depth][level.decision]
            variance = totals * shares[depth] * (1 - shares[depth])
            moments[0] += np.bincount(level.node, variance, self.node_count)
            if len(log_sums[depth]):
                nest_branches = self.levels[depth + 1].parent_index
                nest_nodes = level.node[nest_branches]
                for power in (1, 2):
                    weighted_power = variance[nest_branches] * log_sums[depth] ** power
                    moments[power] += np.bincount(nest_nodes, weighted_power, self.node_count)

        self.center = moments[1] / np.maximum(moments[0], _MIN_INFORMATION)
        constant, ratio = theta.reshape(2, -1)
        information = np.append(moments[0], moments[2] - moments[1] * self.center)
        return np.append(constant + ratio * self.center, ratio), (1 + information) ** -0.5


def fit_tree_to_counts(
    counts: ChoiceSetCounts,
    nests: NestSet,
    neighbor: FittedTree | None,
    has_zero_ratios: bool = False,
) -> FittedTree:
    """Fit a tree by maximum likelihood, starting from the fit of a similar tree, `neighbor`.

    With `has_zero_ratios`, every ratio is fixed at 0.
    """
    layout = BranchLayout(counts, nests)
    likelihood = _TreeLikelihood(layout)
    item_count = layout.leaf_count
    node_count = len(layout.nodes)

    # Initial values of the items.
    constant, ratio = np.zeros((2, node_count))
    if neighbor is None or neighbor.utilities is None:
        uniform_count = (counts.total_choices / np.diff(counts.offsets))[
            offsets_to_group_indices(counts.offsets)
        ]
        observed = 1 + np.bincount(counts.item, counts.choice_count, item_count)
        expected = 1 + np.bincount(counts.item, uniform_count, item_count)
        constant[:item_count] = np.log(observed / expected)
    else:
        constant[:item_count] = neighbor.utilities - neighbor.utilities.mean()

    # A new nest starts at the lowest ratio of the overlapping nests that it replaces.
    neighbor_ratios = {} if neighbor is None else neighbor.ratios
    for index, nest in enumerate(layout.nodes[item_count:], item_count):
        replaced_ratios = [
            old_ratio
            for old_nest, old_ratio in neighbor_ratios.items()
            if old_nest not in nests and old_nest & nest
        ]
        default_ratio = min(replaced_ratios, default=_INITIAL_RATIO)
        ratio[index] = 0 if has_zero_ratios else neighbor_ratios.get(nest, default_ratio)
        constant[index] = (1 - ratio[index]) * np.logaddexp.reduce(constant[list(nest)])

    initial_theta, scale = likelihood.center_log_sums(np.append(constant, ratio))
    max_ratio = 0 if has_zero_ratios else 1
    lower = np.repeat([-_MAX_ABS_CONSTANT, 0], node_count)
    upper = np.repeat(
        [_MAX_ABS_CONSTANT, 0, max_ratio], [node_count, item_count, node_count - item_count]
    )

    def compute_scaled_objective(scaled_theta: FloatArray) -> tuple[float, FloatArray]:
        loglik, gradient = likelihood(scaled_theta * scale)
        return loglik, gradient * scale

    bounds = Bounds(lower / scale, upper / scale)
    scaled_optimum, loglik = run_lbfgs(
        compute_scaled_objective,
        initial_theta.clip(lower, upper) / scale,
        bounds=bounds,
        tolerance=_TOLERANCE,
    )
    theta = scaled_optimum * scale
    constant, ratio = theta.reshape(2, -1)

    # An item's probability is the product of the shares on its path from the root.
    probabilities = np.empty(len(counts.item))
    path_probability = np.ones(len(counts.offsets) - 1)
    for level, share in zip(layout.levels, likelihood.run_forward_pass(theta)[1], strict=True):
        path_probability = path_probability[level.parent_index][level.decision] * share
        probabilities[level.leaf_cells] = path_probability[level.leaf_indices]

    nest_ratios = ratio[item_count:].clip(0, 1).tolist()
    ratios = dict(zip(layout.nodes[item_count:], nest_ratios, strict=True))
    utilities = _compute_full_set_log_probabilities(
        layout, constant - ratio * likelihood.center, ratio
    )
    return FittedTree(nests, loglik, ratios, probabilities, utilities)


def _compute_full_set_log_probabilities(
    layout: BranchLayout, constant: FloatArray, ratio: FloatArray
) -> FloatArray:
    """Return each item's log-probability in the choice set of all items."""
    utility = constant.copy()
    log_probability = np.zeros(layout.leaf_count)
    for nest, children in layout.children.items():
        child_utilities = utility[[layout.node_index[child] for child in children]]
        log_sum = np.logaddexp.reduce(child_utilities)
        for child, child_utility in zip(children, child_utilities, strict=True):
            log_probability[list(child)] += child_utility - log_sum

        index = layout.node_index.get(nest)
        if index is not None:  # the root has no index
            utility[index] += ratio[index] * log_sum
    return log_probability
