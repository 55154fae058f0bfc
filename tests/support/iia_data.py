"""Choices that violate IIA, simulated in NumPy from nest trees, and the SFwork reference data.

A tree is a list of (weight, child) pairs, and a child is an alternative's label or a tree.
"""

from functools import cache

import numpy as np
import pandas as pd

import choicezoo as cz

NINE_ITEM_TREE = [
    (0.3, [(0.5, "A"), (0.2, "B"), (0.3, "C")]),
    (0.3, [(0.3, "D"), (0.7, "E")]),
    (0.4, [(0.5, [(0.2, "F"), (0.8, "G")]), (0.5, [(0.4, "H"), (0.6, "I")])]),
]


def get_leaves(tree):
    if not isinstance(tree, list):
        return [tree]
    return [leaf for _, child in tree for leaf in get_leaves(child)]


def compute_tree_probabilities(tree, is_available, ratio):
    """Return choice probabilities by label, and the fraction of the weight that is available.

    `is_available` maps each label to a mask over choice sets. A nest's weight is scaled by its
    available fraction to the power `ratio`: 0 gives the tree logit, and values up to 1 give
    McFadden's nested logit.
    """
    children = []
    for weight, child in tree:
        if isinstance(child, list):
            conditional, fraction = compute_tree_probabilities(child, is_available, ratio)
            children.append((conditional, np.where(fraction > 0, weight * fraction**ratio, 0)))
        else:
            children.append(({child: 1.0}, np.where(is_available[child], weight, 0)))

    total_weight = sum(weight for _, weight in children)
    probabilities = {
        label: probability * weight / np.maximum(total_weight, 1e-300)
        for conditional, weight in children
        for label, probability in conditional.items()
    }
    return probabilities, total_weight / sum(weight for weight, _ in tree)


def read_long_table(table, **options):
    return cz.ChoiceData.from_long(table, choice="y", alt="alt", task="task", **options)


def read_counts(labels, is_available, counts, **options):
    """Return one weighted task for each nonzero element of `counts` (choice set, alternative)."""
    choice_set, chosen = np.nonzero(counts)
    task, alt = np.nonzero(is_available[choice_set])
    table = pd.DataFrame({"task": task, "alt": np.array(labels)[alt], "y": alt == chosen[task]})
    table["n"] = counts[choice_set, chosen][task]
    return read_long_table(table, weight="n", **options)


def simulate_tree_choices(tree, task_count, rng, ratio=0.0, sizes=(2, 3, 4)):
    """Simulate tasks whose choice sets are uniform given a size drawn from `sizes`."""
    labels = sorted(get_leaves(tree))
    task_sizes = rng.choice(sizes, task_count)
    is_available = rng.permuted(np.arange(len(labels)) < task_sizes[:, None], axis=1)
    bitmasks = is_available @ 2 ** np.arange(len(labels))
    _, first_indices, task_counts = np.unique(bitmasks, return_index=True, return_counts=True)
    is_available = is_available[first_indices]

    masks_by_label = dict(zip(labels, is_available.T, strict=True))
    probabilities, _ = compute_tree_probabilities(tree, masks_by_label, ratio)
    counts = rng.multinomial(task_counts, np.column_stack([probabilities[key] for key in labels]))
    return read_counts(labels, is_available, np.where(is_available, counts, 0))


def simulate_nested_logit(task_count, rng, dissimilarity, alternative_count=5):
    """Simulate one choice set with an attribute `x`, where alternatives 0 and 1 share a nest."""
    x = rng.normal(size=(task_count, alternative_count))
    utility = x + np.linspace(0.3, -0.3, alternative_count)
    inclusive_value = np.logaddexp(*(utility[:, :2].T / dissimilarity))[:, None]
    utility[:, :2] = utility[:, :2] / dissimilarity + (dissimilarity - 1) * inclusive_value

    chosen = (utility + rng.gumbel(size=utility.shape)).argmax(axis=1)
    task, alt = np.indices(utility.shape).reshape(2, -1)
    table = pd.DataFrame({"task": task, "alt": alt, "x": x.ravel(), "y": alt == chosen[task]})
    return read_long_table(table)


@cache
def get_nine_item_data():
    return simulate_tree_choices(NINE_ITEM_TREE, 81_000, np.random.default_rng(0))


def read_sfwork(data_directory):
    return cz.ChoiceData.from_wide(
        data_directory / "sfwork.csv", choice="choice", attributes={}, available="av_{alt}"
    )


SFWORK_NESTS = {"foot": ["transit", "walk"], "other": ["shared_3plus", "bike"]}


def get_true_nests(tree):
    nests = set()
    for _, child in tree:
        if isinstance(child, list):
            nests.add(frozenset(get_leaves(child)))
            nests |= get_true_nests(child)
    return nests


def get_learned_nests(learned_tree):
    return set(learned_tree.members.values())


def draw_flat_tree(leaf_count, rng):
    return [(rng.uniform(0.5, 1.5), label) for label in range(leaf_count)]


def draw_nested_tree(leaf_count, rng):
    weights = [weight for weight, _ in draw_flat_tree(leaf_count, rng)]
    tree = list(zip(weights, rng.permutation(leaf_count).tolist(), strict=True))
    while (nest_size := rng.integers(2, 5)) < len(tree):
        tree = [tree[index] for index in rng.permutation(len(tree))]
        tree = [(rng.uniform(0.5, 1.5), tree[:nest_size]), *tree[nest_size:]]
    return tree


def recover_with_exact_oracle(true_tree):
    """Return the recovered tree and the number of oracle queries."""
    nests = get_true_nests(true_tree)
    query_count = 0

    @cache
    def count_shared_nests(i, k):
        return sum(i in nest and k in nest for nest in nests)

    def compare_depths(i, j, k):
        nonlocal query_count
        assert len({i, j, k}) == 3
        query_count += 1
        return np.sign(count_shared_nests(i, k) - count_shared_nests(j, k))

    tree = cz.iia.recover_tree(sorted(get_leaves(true_tree)), compare_depths)
    return tree, query_count


def make_pair_data(successes, trials):
    """Return data in which alternative 2r is chosen over 2r + 1 in `successes[r, s]` tasks.

    The choice sets s of a pair differ in a third alternative, which is never chosen.
    """
    pair, choice_set, chosen, position = np.indices((*np.shape(successes), 2, 3)).reshape(4, -1)
    counts = np.stack([successes, np.subtract(trials, successes)], axis=-1)
    alt = np.where(position < 2, 2 * pair + position, -1 - choice_set)
    table = pd.DataFrame({"task": np.arange(len(alt)) // 3, "alt": alt, "y": position == chosen})
    return read_long_table(table.assign(n=counts[pair, choice_set, chosen]), weight="n")


def compute_rejection_rate(data, method):
    """Return the rejection rate and its standard error, clustered by pair."""
    result = cz.iia.test(data, method)
    pair_residuals = (result["reject"] - result.rate).groupby(result["i"]).sum()
    return result.rate, np.sqrt(pair_residuals @ pair_residuals) / len(result)
