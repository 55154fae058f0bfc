"""Nest trees recovered from an exact oracle, and learned from choices simulated in NumPy."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import minimize

import choicezoo as cz
from choicezoo.iia.nests import learn
from tests.support.iia_data import (
    NINE_ITEM_TREE,
    SFWORK_NESTS,
    compute_tree_probabilities,
    draw_flat_tree,
    draw_nested_tree,
    get_learned_nests,
    get_nine_item_data,
    get_true_nests,
    read_counts,
    read_sfwork,
    recover_with_exact_oracle,
    simulate_nested_logit,
    simulate_tree_choices,
)
from tests.support.reference_cases import REFERENCE_CASES, read_travelmode


def test_recover_tree_is_exact_in_quadratic_queries():
    rng = np.random.default_rng(0)
    for leaf_count in [*rng.integers(2, 13, 300), 40, 80]:
        true_tree = draw_nested_tree(leaf_count, rng)

        tree, query_count = recover_with_exact_oracle(true_tree)

        assert get_learned_nests(tree) == get_true_nests(true_tree)
        assert query_count < leaf_count**2


def test_recover_tree_handles_edge_cases():
    # 2,100 leaves would exceed the recursion limit of a recursive implementation.
    assert cz.iia.recover_tree(range(2100), lambda *_: cz.iia.EQUAL).flat

    deep_tree = cz.iia.recover_tree(range(60), lambda i, j, k: np.sign(max(j, k) - max(i, k)))
    assert get_learned_nests(deep_tree) == {frozenset(range(size)) for size in range(2, 60)}

    rng = np.random.default_rng(0)
    noisy_tree = cz.iia.recover_tree(range(20), lambda *_: rng.integers(-1, 2))
    leaves = [label for _, label, is_nest in noisy_tree.walk() if not is_nest]
    assert sorted(leaves) == list(range(20))

    with pytest.raises(ValueError, match="answered 'equal' for 'a', 'b', 'c'"):
        cz.iia.recover_tree("abc", lambda *_: "equal")
    with pytest.raises(ValueError, match="repeat 'a'"):
        cz.iia.recover_tree("aba", lambda *_: 0)


def test_tree_str_and_plot_show_literal_labels():
    true_tree = [(1, [(1, "$a_^$"), (1, [(1, "b"), (1, "c")])]), (1, "d")]

    tree, _ = recover_with_exact_oracle(true_tree)

    assert tree.nests == {"nest 1": ["$a_^$", {"nest 2": ["b", "c"]}]}
    assert str(tree).splitlines() == [
        "root",
        "├─ nest 1",
        "│  ├─ $a_^$",
        "│  └─ nest 2",
        "│     ├─ b",
        "│     └─ c",
        "└─ d",
    ]

    for argument, expected_labels, expected_nests in [
        (tree, ["$a_^$", "b", "c", "d"], {"nest 1", "nest 2"}),
        ({"$x_^$": [1, 2], "y": {"z": (3, 4), "w": 5}}, [*"12345"], {"$x_^$", "y", "z", "w"}),
        (cz.iia.recover_tree("abc", lambda *_: 0), [*"abc"], set()),
    ]:
        figure = cz.plot.tree(argument)
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert [text.get_text() for text in figure.axes[0].get_yticklabels()] == expected_labels
        assert {text.get_text() for text in figure.axes[0].texts} == expected_nests

    with pytest.raises(TypeError, match="dict of nests"):
        cz.plot.tree(["a", "b"])


@pytest.mark.parametrize("ratio", [0, 0.5])
def test_learn_tree_recovers_nine_item_tree(ratio):
    """The threshold is the 0.1% quantile of the successes at a true recovery rate of 90%."""
    rng = np.random.default_rng(1)

    trees = [
        cz.iia.learn_tree(simulate_tree_choices(NINE_ITEM_TREE, 81_000, rng, ratio))
        for _ in range(8)
    ]

    expected_nests = get_true_nests(NINE_ITEM_TREE)
    correct_trees = [tree for tree in trees if get_learned_nests(tree) == expected_nests]
    assert len(correct_trees) >= stats.binom.ppf(0.001, 8, 0.9)
    assert isinstance(correct_trees[0].model, cz.NestedLogit if ratio else cz.TreeLogit)


def test_learn_tree_returns_flat_tree_under_iia():
    rng = np.random.default_rng(2)

    trees = [
        cz.iia.learn_tree(simulate_tree_choices(draw_flat_tree(7, rng), 5000, rng))
        for _ in range(12)
    ]

    flat_trees = [tree for tree in trees if tree.flat]
    assert 12 - len(flat_trees) <= stats.binom.isf(0.001, 12, 0.01)
    assert flat_trees[0].nests == {}
    assert isinstance(flat_trees[0].model, cz.MNL)
    assert "Fit cz.MNL('alt')" in flat_trees[0].verdict


def test_learn_tree_loglik_matches_numpy_maximum():
    def make_tree(weights):
        return [(1, [(1, "a"), (weights[0], "b")]), (weights[1], "c"), (weights[2], "d")]

    data = simulate_tree_choices(make_tree([2, 0.5, 1]), 20_000, np.random.default_rng(3), 0.4)
    table = data.to_frame().pivot(index="task", columns="alt")
    is_available = dict(table["y"].notna())
    counts = (table["y"] * table["n"]).fillna(0)

    def compute_negative_loglik(parameters):
        candidate_tree = make_tree(np.exp(parameters[1:]))
        probabilities, _ = compute_tree_probabilities(candidate_tree, is_available, parameters[0])
        return -sum(
            counts[label] @ np.log(probability.clip(1e-300))
            for label, probability in probabilities.items()
        )

    bounds = [(0, 1), *[(-3, 3)] * 3]
    optimum = minimize(compute_negative_loglik, [0.5, 0, 0, 0], bounds=bounds, tol=1e-12)

    tree = cz.iia.learn_tree(data)

    assert tree.nests == {"nest 1": ["a", "b"]}
    assert tree.loglik == pytest.approx(-optimum.fun, abs=0.01)
    estimate = cz.NestedLogit("alt", tree.nests).estimate(data)
    assert estimate.loglik == pytest.approx(tree.loglik, abs=0.01)
    standard_error = estimate.se["dissimilarity"].item()
    assert tree.ratios.item() == pytest.approx(0.4, abs=4 * standard_error)


def test_learn_tree_does_not_need_repeated_choice_sets():
    nest = [(1, label) for label in range(4)]
    true_tree = [(1, nest), *((0.25, label) for label in range(4, 16))]
    data = simulate_tree_choices(true_tree, 4000, np.random.default_rng(4), sizes=[5, 6])

    assert frozenset(range(4)) in get_learned_nests(cz.iia.learn_tree(data))


def test_nine_items_matches_tree_probabilities():
    table = cz.datasets.nine_items(tasks=20_000, random_seed=0).to_frame()

    choices = table.pivot(index="task", columns="alt", values="choice")
    probabilities, _ = compute_tree_probabilities(NINE_ITEM_TREE, dict(choices.notna()), 0)
    expected = pd.DataFrame(probabilities)
    count_sd = np.sqrt((expected * (1 - expected)).sum())
    assert (abs(choices.sum() - expected.sum()) < 4 * count_sd).all()
    assert set(choices.count(axis=1)) == {2, 3, 4}
    with pytest.raises(ValueError, match="sizes= must be an integer from 1 to 3"):
        cz.datasets.random_slates("abc")


def test_learn_tree_requires_utility_for_single_choice_set():
    nested_data = simulate_nested_logit(2000, np.random.default_rng(5), 0.4, alternative_count=4)
    with pytest.raises(ValueError, match=r"choice sets hold no evidence.*pass a utility"):
        cz.iia.learn_tree(nested_data)

    tree = cz.iia.learn_tree(nested_data, "alt + x")

    assert tree.nests == {"nest 1": [0, 1]}
    assert len(tree.notes) == 1
    assert "choice sets hold no evidence" in tree.notes[0]
    assert tree.model.estimate(nested_data).loglik == pytest.approx(tree.loglik)

    mnl_data = simulate_nested_logit(2000, np.random.default_rng(5), 1, alternative_count=4)
    assert cz.iia.learn_tree(mnl_data, "alt + x").flat
    assert "missing constant" in cz.iia.learn_tree(mnl_data, "x").notes[-1]


def test_learn_tree_does_not_nest_outside_option_or_unchosen_alternative():
    labels = [*"abcz", "none"]
    choice_sets = [
        (*subset, "none")
        for size in (1, 2, 3, 4)
        for subset in combinations("abcz", size)
        if subset != ("z",)
    ]
    is_available = np.array([np.isin(labels, choice_set) for choice_set in choice_sets])
    count_per_alternative = 600 // is_available[:, :3].sum(axis=1, keepdims=True)
    counts = np.zeros(is_available.shape, int)
    counts[:, :3] = np.where(is_available[:, :3], count_per_alternative, 0)
    counts[:, -1] = 600

    tree = cz.iia.learn_tree(read_counts(labels, is_available, counts, outside="none"))

    assert tree.nests == {"nest 1": [*"abc"]}
    assert "Nobody chose 'z'" in " ".join(tree.notes)


def test_learn_tree_checks_size_limits(monkeypatch):
    monkeypatch.setattr(learn, "MAX_ALTERNATIVES_TIMES_CELLS", 1000)
    with pytest.raises(ValueError, match="part of the tasks"):
        cz.iia.learn_tree(get_nine_item_data())

    monkeypatch.setattr(learn, "MAX_ALTERNATIVES", 8)
    with pytest.raises(ValueError, match="9 alternatives, and this search takes at most 8"):
        cz.iia.learn_tree(get_nine_item_data())


def test_learn_tree_improves_on_sfwork_reference_nests(reference_data):
    data = read_sfwork(reference_data)
    assert cz.MNL("alt").estimate(data).loglik == pytest.approx(-4132.92, abs=0.005)
    assert cz.TreeLogit(SFWORK_NESTS).estimate(data).loglik == pytest.approx(-4126.03, abs=0.005)

    tree = cz.iia.learn_tree(data)

    assert tree.flat_loglik == pytest.approx(-4132.92, abs=0.01)
    assert tree.model.estimate(data).loglik == pytest.approx(tree.loglik, abs=0.02)
    assert tree.loglik > cz.NestedLogit("alt", SFWORK_NESTS).estimate(data).loglik


def test_learn_tree_finds_ground_nest_in_travelmode(reference_data):
    """The likelihood-ratio statistic of 8.4 is significant at 0.05, but not at the default."""
    utility = REFERENCE_CASES["travelmode_mnl"][1].utility

    tree = cz.iia.learn_tree(read_travelmode(reference_data), utility, alpha=0.05)

    assert tree.nests == {"nest 1": ["bus", "car", "train"]}
    assert tree.loglik == pytest.approx(-194.944, abs=0.001)


@pytest.mark.parametrize("task_count", [1, 5, 10])
def test_nine_items_accepts_few_tasks(task_count):
    table = cz.datasets.nine_items(tasks=task_count, random_seed=0).to_frame()

    assert list(table.columns) == ["task", "alt", "choice"]
    assert list(table.loc[table["choice"] == 1, "task"]) == list(range(1, task_count + 1))
