"""The benchmarks of the IIA tests and of nest learning, as reported in docs/iia.md.

Usage: python -m tests.benchmarks.iia [PART ...]

PART is size, power, restricted, oracle, trees, large, reference or speed. The reference part
requires the environment variable CHOICEZOO_REFERENCE_DATA.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import choicezoo as cz
from tests.support.iia_data import (
    NINE_ITEM_TREE,
    SFWORK_NESTS,
    compute_rejection_rate,
    draw_flat_tree,
    draw_nested_tree,
    get_learned_nests,
    get_true_nests,
    make_pair_data,
    read_sfwork,
    recover_with_exact_oracle,
    simulate_nested_logit,
    simulate_tree_choices,
)
from tests.support.reference_cases import REFERENCE_CASES, read_travelmode

METHODS = ("sb", "msb", "amsb", "csb")


def measure_type_i_error(rng):
    """Each pair appears in five choice sets, with a Poisson number of choices from each."""
    for mean_choice_count, pair_count in ((200, 20_000), (8, 5000)):
        for share in (0.1, 0.5, 0.9):
            trials = rng.poisson(mean_choice_count, (pair_count, 5))
            data = make_pair_data(rng.binomial(trials, share), trials)

            cells = []
            for method in METHODS:
                rate, se = compute_rejection_rate(data, method)
                cells.append(f"{method} {rate:.4f} ± {se:.4f}")
            print(f"{mean_choice_count} choices per choice set, share {share}:", *cells, sep="  ")


def measure_power(rng):
    """Print the mean `rate` and the fraction of runs with `rejected`. IIA holds at ratio 1."""
    for ratio, task_count, run_count in (
        (1, 8100, 100),
        (0.5, 8100, 10),
        (0.5, 81_000, 10),
        (0, 8100, 10),
        (0, 81_000, 10),
    ):
        tables = [
            cz.iia.rates(simulate_tree_choices(NINE_ITEM_TREE, task_count, rng, ratio))
            for _ in range(run_count)
        ]
        means = pd.concat(tables).groupby("method", sort=False)[["rate", "rejected"]].mean()
        cells = (
            f"{method} {rate:.3f} ({rejected:.0%})" for method, rate, rejected in means.itertuples()
        )
        print(f"ratio {ratio}, {task_count} tasks, {run_count} runs:", *cells, sep="  ")


def measure_specification_tests(rng):
    """Print rejection rates on dropping one of four alternatives. IIA holds at dissimilarity 1."""
    column_names = ["Hausman-McFadden", "Small-Hsiao", "Hausman-McFadden, uncorrected"]
    for dissimilarity, task_count, run_count in ((1, 200, 400), (1, 2000, 400), (0.5, 2000, 50)):
        rows = []
        for _ in range(run_count):
            data = simulate_nested_logit(task_count, rng, dissimilarity, 4)
            hausman = cz.iia.hausman_mcfadden(data, "alt + x", drop=0)
            small_hsiao = cz.iia.small_hsiao(data, "alt + x", drop=0, random_seed=rng)
            uncorrected_p_value = stats.chi2.sf(hausman["statistic"], hausman["df"]).item()
            rows.append([hausman.rate, small_hsiao.rate, uncorrected_p_value < 0.05])

        rejection_rates = pd.DataFrame(rows, columns=column_names).mean().to_dict()
        print(dissimilarity, task_count, run_count, rejection_rates)


def measure_oracle_queries(rng):
    true_trees = [draw_nested_tree(leaf_count, rng) for leaf_count in rng.integers(4, 13, 300)]
    recovered_count = sum(
        get_learned_nests(recover_with_exact_oracle(tree)[0]) == get_true_nests(tree)
        for tree in true_trees
    )
    print(f"{recovered_count} of 300 trees recovered")

    for leaf_count in (10, 20, 40, 80, 160):
        flat_query_count = recover_with_exact_oracle(draw_flat_tree(leaf_count, rng))[1]
        nested_query_counts = [
            recover_with_exact_oracle(draw_nested_tree(leaf_count, rng))[1] for _ in range(10)
        ]
        print(
            f"{leaf_count} alternatives: {flat_query_count} queries for a flat tree, "
            f"{np.mean(nested_query_counts):.0f} for a random tree"
        )


def print_nest_recovery(label, make_tree, task_count, ratio, run_count, rng):
    recovered_tree_count = 0
    recovered_nest_count = 0
    true_nest_count = 0
    spurious_nest_count = 0
    cpu_seconds = 0
    for _ in range(run_count):
        true_tree = make_tree()
        data = simulate_tree_choices(true_tree, task_count, rng, ratio)

        start_time = time.process_time()
        actual = get_learned_nests(cz.iia.learn_tree(data))
        cpu_seconds += time.process_time() - start_time

        expected = get_true_nests(true_tree)
        if actual == expected:
            recovered_tree_count += 1
        recovered_nest_count += len(actual & expected)
        true_nest_count += len(expected)
        spurious_nest_count += len(actual - expected)

    print(
        f"{label}, ratio {ratio}, {task_count} tasks: {recovered_tree_count} of {run_count} trees, "
        f"{recovered_nest_count} of {true_nest_count} nests, {spurious_nest_count} spurious nests, "
        f"{cpu_seconds / run_count:.2f} s per run"
    )


def measure_nest_recovery(rng):
    for task_count, ratio, run_count in (
        (81_000, 0, 100),
        (8100, 0, 30),
        (810, 0, 30),
        (81_000, 0.5, 30),
        (8100, 0.5, 30),
    ):
        print_nest_recovery("nine items", lambda: NINE_ITEM_TREE, task_count, ratio, run_count, rng)

    print_nest_recovery("flat 9", partial(draw_flat_tree, 9, rng), 81_000, 0, 100, rng)

    for leaf_count, ratio, run_count in ((6, 0, 30), (12, 0, 20), (12, 0.5, 20), (20, 0, 5)):
        make_tree = partial(draw_nested_tree, leaf_count, rng)
        print_nest_recovery(f"random {leaf_count}", make_tree, 81_000, ratio, run_count, rng)

    for dissimilarity, expected in ((0.5, {frozenset({0, 1})}), (1, set())):
        datasets = (simulate_nested_logit(2000, rng, dissimilarity) for _ in range(10))
        recovered_count = sum(
            get_learned_nests(cz.iia.learn_tree(data, "alt + x")) == expected for data in datasets
        )
        print(
            f"one choice set with attributes, dissimilarity {dissimilarity}: "
            f"{recovered_count} of 10 trees"
        )


def measure_large_tree_recovery(rng):
    print_nest_recovery("random 40", partial(draw_nested_tree, 40, rng), 81_000, 0, 1, rng)


def analyze_reference_data(rng):
    data_directory = Path(os.environ["CHOICEZOO_REFERENCE_DATA"])

    sfwork = read_sfwork(data_directory)
    print(cz.iia.rates(sfwork))
    tree = cz.iia.learn_tree(sfwork)
    print(tree)
    print(cz.MNL("alt").estimate(sfwork))
    for label, nests in (("published", SFWORK_NESTS), ("learned", tree.nests)):
        tree_logit = cz.TreeLogit(nests).estimate(sfwork)
        nested_logit = cz.NestedLogit("alt", nests).estimate(sfwork)
        print(label, tree_logit, nested_logit)

    travelmode = read_travelmode(data_directory)
    utility = REFERENCE_CASES["travelmode_mnl"][1].utility
    print(cz.iia.hausman_mcfadden(travelmode, utility, drop="air").to_string())
    for alpha in (0.01, 0.05):
        print(cz.iia.learn_tree(travelmode, utility, alpha=alpha))


def print_cpu_time(label, function, *arguments):
    start_time = time.process_time()
    function(*arguments)
    print(f"{label}: {time.process_time() - start_time:.1f} s")


def measure_run_time(rng):
    """Print the CPU time for one million tasks. With 50 alternatives, skip csb and learn_tree."""
    for alternative_count in (9, 50):
        data = cz.datasets.random_slates(range(alternative_count), tasks=1_000_000, random_seed=rng)
        data = data.with_choices(rng.integers(np.diff(data.tasks.task_offsets)))
        is_small = alternative_count < 10

        for method in METHODS if is_small else METHODS[:3]:
            print_cpu_time(f"{alternative_count} alternatives, {method}", cz.iia.test, data, method)
        if is_small:
            print_cpu_time(f"{alternative_count} alternatives, learn_tree", cz.iia.learn_tree, data)


PARTS = {
    "size": measure_type_i_error,
    "power": measure_power,
    "restricted": measure_specification_tests,
    "oracle": measure_oracle_queries,
    "trees": measure_nest_recovery,
    "large": measure_large_tree_recovery,
    "reference": analyze_reference_data,
    "speed": measure_run_time,
}


def main():
    for name in sys.argv[1:] or PARTS:
        print(f"\n{name}", flush=True)
        PARTS[name](np.random.default_rng(0))


if __name__ == "__main__":
    main()
