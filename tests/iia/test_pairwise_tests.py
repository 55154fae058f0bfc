"""Pairwise IIA tests: agreement with SciPy and enumeration, size under IIA, and preprocessing."""

import pickle
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import comb

import choicezoo as cz
from choicezoo.iia import choice_set_counts, exact_tests, pairwise_tests
from tests.support.iia_data import (
    compute_rejection_rate,
    get_nine_item_data,
    make_pair_data,
    read_counts,
    read_long_table,
    read_sfwork,
)

# k is similar to a but not to b, m is similar to both or to neither, and n has missing attributes.
VENUES = pd.DataFrame(
    {
        "alt": [*"abkmn"],
        "tags": ["thai|bar", "pizza", "bar", "thai|pizza", None],
        "stars": [3.9, 2.9, 4.4, 4.5, np.nan],
        "lat": [60.0, 60.0, 60.0, 60.0, np.nan],
        "lon": [10.0, 10.06, 9.99, 10.03, np.nan],  # 0.06° is 3.3 km at this latitude
    }
)
VENUES["lists"] = VENUES["tags"].str.split("|")


def make_venue_data():
    is_available = np.array([[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 1, 0, 1, 0], [1, 1, 0, 0, 1]])
    counts = np.array([[50, 50, 0, 0, 0], [10, 50, 0, 0, 0], *[[50, 50, 0, 0, 0]] * 2])
    return read_counts([*"abkmn"], is_available, counts)


def simulate_position_bias(task_count=4000, alternative_count=5, choice_set_size=3):
    """Simulate IIA choices that favor the first position, where lower labels tend to appear."""
    rng = np.random.default_rng(0)
    alt = np.argsort(rng.random((task_count, alternative_count)), axis=1)[:, :choice_set_size]
    alt = np.take_along_axis(alt, np.argsort(alt + rng.normal(0, 1, alt.shape)), axis=1)
    utility = rng.gumbel(size=alt.shape)
    utility[:, 0] += 2
    task, position = np.indices(alt.shape).reshape(2, -1)
    is_chosen = position == utility.argmax(axis=1)[task]
    return pd.DataFrame({"task": task, "alt": alt.ravel(), "position": position, "y": is_chosen})


@pytest.mark.parametrize("use_exact", [False, True])
def test_pairwise_statistics_match_scipy(use_exact):
    def compute_p_value(first_counts, second_counts):
        contingency_table = np.column_stack([first_counts, second_counts])
        if use_exact:
            return stats.fisher_exact(contingency_table).pvalue
        return stats.chi2_contingency(contingency_table, False).pvalue

    successes = np.array([30, 12, 45, 20])
    trials = np.array([70, 50, 80, 40])
    counts = np.array([successes, trials - successes])
    data = make_pair_data([successes], [trials])
    one_vs_rest = [compute_p_value(column, counts.sum(axis=1) - column) for column in counts.T]
    one_vs_one = [compute_p_value(first, second) for first, second in combinations(counts.T, 2)]
    pearson = stats.chi2_contingency(counts, False)

    actual = {
        method: cz.iia.test(data, method, exact=use_exact)
        for method in ("msb", "csb", "amsb", "sb")
    }

    assert actual["msb"]["p_value"].tolist() == pytest.approx(one_vs_rest)
    assert actual["msb"]["slate"].tolist() == [(-1 - index, 0, 1) for index in range(4)]
    assert actual["csb"]["p_value"].tolist() == pytest.approx(one_vs_one)
    assert actual["amsb"]["p_value"].item() == pytest.approx(4 * min(one_vs_rest))
    assert actual["sb"]["statistic"].item() == pytest.approx(pearson.statistic)
    if not use_exact:
        assert actual["sb"]["p_value"].item() == pytest.approx(pearson.pvalue)


def test_compute_fisher_p_values_matches_scipy_for_small_and_large_counts(monkeypatch):
    monkeypatch.setattr(exact_tests, "_MAX_BATCH_ELEMENTS", 50)
    small_counts = np.random.default_rng(0).integers(0, 7, (150, 4)) + np.array([1, 0, 0, 1])
    counts = np.vstack([small_counts, [[50_300, 49_700, 10**6, 10**6]]])
    expected = [stats.fisher_exact(row.reshape(2, 2)).pvalue for row in counts]
    row_totals = counts[:, 0] + counts[:, 1]
    column_totals = counts[:, 0] + counts[:, 2]

    actual = exact_tests.compute_fisher_p_values(
        counts[:, 0], row_totals, column_totals, counts.sum(axis=1)
    )

    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("successes", [[4, 0, 1, 1, 0, 0], [1, 4, 2, 1, 1, 1], [2, 2, 1, 0, 1, 0]])
def test_exact_sb_matches_enumeration(successes):
    trials = np.array([5, 4, 3, 1, 1, 1])
    outcomes = np.array(
        [outcome for outcome in product(*map(range, trials + 1)) if sum(outcome) == sum(successes)]
    )
    mass = comb(trials, outcomes).prod(axis=1)
    expected_counts = sum(successes) / trials.sum() * trials
    statistics = ((np.vstack([successes, outcomes]) - expected_counts) ** 2 / trials).sum(axis=1)
    expected = mass[statistics[1:] > statistics[0] - 1e-9].sum() / mass.sum()

    p_values = cz.iia.test(make_pair_data(np.tile(successes, (40, 1)), trials))["p_value"]

    assert p_values.mean() == pytest.approx(expected, abs=4 * p_values.sem())


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_pairwise_tests_have_nominal_size_under_iia(share):
    rng = np.random.default_rng(1)
    trials = rng.poisson(200, (2000, 5))
    sparse_trials = trials[:600] // 40
    dense_data = make_pair_data(rng.binomial(trials, share), trials)
    sparse_data = make_pair_data(rng.binomial(sparse_trials, share), sparse_trials)

    for method in pairwise_tests.METHODS:
        rate, standard_error = compute_rejection_rate(dense_data, method)
        assert rate < 0.05 + 4 * standard_error
        if method != "amsb":  # its Bonferroni correction is conservative
            assert rate > 0.05 - 4 * standard_error

        rate, standard_error = compute_rejection_rate(sparse_data, method)
        assert rate < 0.05 + 4 * standard_error


def test_pairwise_result_is_dataframe_with_verdict():
    data = get_nine_item_data()

    result = cz.iia.test(data)

    assert isinstance(result, pd.DataFrame)
    assert type(result.query("reject")) is pd.DataFrame
    assert result.rejected
    assert "NestedLogit" in result.verdict
    assert "at random" in repr(result)
    assert "learn_tree" in result._repr_html_()
    assert pickle.loads(pickle.dumps(result)).verdict == result.verdict

    is_sibling_pair = (result["i"] + result["j"]).isin(["AB", "AC", "BC", "DE", "FG", "HI"])
    assert result["reject"][~is_sibling_pair].all()
    assert result["p_value"][is_sibling_pair].min() > 0.001 / 6
    assert cz.iia.rates(data).loc["sb", "rate"] == (result["p_value"] <= 0.05).mean()

    assert "Fit MNL" in cz.iia.test(make_pair_data([[20, 21]], 40)).verdict
    inconclusive_result = cz.iia.test(make_pair_data([[25, 15]] * 10 + [[20, 20]] * 10, 40))
    assert not inconclusive_result.rejected
    assert "in doubt" in inconclusive_result.verdict


def test_pairwise_weights_equal_shuffled_repeated_tasks():
    table = get_nine_item_data().to_frame()
    table = table.assign(n=table["n"] // 20)
    repeated_table = table.loc[table.index.repeat(table["n"])]
    copy_index = repeated_table.groupby(level=0).cumcount()
    repeated_table = repeated_table.assign(task=repeated_table["task"] * 1000 + copy_index)

    actual = cz.iia.test(read_long_table(table, weight="n"), "msb")
    expected = cz.iia.test(read_long_table(repeated_table.sample(frac=1, random_state=0)), "msb")

    pd.testing.assert_frame_equal(actual, expected)


def test_pairwise_position_argument_controls_for_position_bias():
    data = read_long_table(simulate_position_bias())

    unadjusted = cz.iia.test(data)
    adjusted = cz.iia.test(data, position="position")

    assert unadjusted["p_adjusted"].min() < 1e-6
    assert "'position' change from task" in " ".join(unadjusted.notes)
    assert adjusted["p_adjusted"].min() > 0.001
    assert adjusted["i"].iloc[0] == (0, 0)
    assert "'position'" not in " ".join(adjusted.notes)


def test_pairwise_result_counts_all_omitted_pairs():
    successes = [[5, 6, 1], [0, 0, 0], [1, 0, 1], [3, 0, 0]]
    data = make_pair_data(successes, np.array([[9, 9, 2], [4, 4, 4], [1, 1, 1], [6, 0, 0]]))

    result = cz.iia.test(data)
    filtered_result = cz.iia.test(data, min_tasks=3)

    assert len(result) + result.left_out.filter(regex="^pairs").sum() == comb(11, 2)
    assert result.left_out["pairs never chosen twice from one slate"] == 1
    assert filtered_result["slates"].item() == 2
    assert "slates with fewer than 3 tasks: 4" in repr(filtered_result)
    with pytest.raises(ValueError, match=r"No pair is left.*fewer than 4 slates"):
        cz.iia.test(data, min_slates=4)


def test_pairwise_one_per_person_removes_repeated_choices():
    """IIA holds, but each person repeats one choice from one choice set 20 times."""
    table = simulate_position_bias(300)
    chosen_position = np.random.default_rng(2).integers(3, size=300)
    is_chosen = table["position"] == chosen_position[table["task"]]
    table = table.assign(y=is_chosen, person=table["task"])
    repeated_table = pd.concat([table.assign(task=task) for task in range(20)])
    data = read_long_table(repeated_table, person="person")

    full_result = cz.iia.test(data)
    thinned_result = cz.iia.test(data, one_per_person=True)

    assert full_result.rejected
    assert "one_per_person=True" in " ".join(full_result.notes)
    assert thinned_result["statistic"].equals(cz.iia.test(read_long_table(table))["statistic"])
    assert "leaves out 5,700 of 6,000" in " ".join(thinned_result.notes)


def test_iia_uses_first_ranks_and_includes_outside_option():
    table = simulate_position_bias(500)
    sort_key = table["position"].mask(table["y"], -1)  # ranks the chosen alternative first
    ranks = sort_key.groupby(table["task"]).rank()
    ranked_data = read_long_table(table.assign(y=ranks), ranked=True)
    data = read_long_table(table)

    assert cz.iia.test(ranked_data).equals(cz.iia.test(data))
    assert "first choice" in " ".join(cz.iia.test(ranked_data).notes)
    for run_test in (cz.iia.hausman_mcfadden, cz.iia.small_hsiao):
        assert run_test(ranked_data, "position").equals(run_test(data, "position"))
    expected_loglik = cz.iia.learn_tree(data, "position").loglik
    assert cz.iia.learn_tree(ranked_data, "position").loglik == expected_loglik

    outside_data = read_long_table(table.assign(y=table["y"] & (table["task"] % 3 > 0)), outside=9)
    assert (9, None) in cz.iia.test(outside_data, position="position")["i"].tolist()
    filtered_result = cz.iia.test(outside_data, discard=lambda i, j, k: np.ones(len(k), bool))
    assert set(filtered_result["i"]) == {9}
    assert len(cz.iia.hausman_mcfadden(outside_data, "alt + position")) == 6


@pytest.mark.parametrize(
    "rule",
    [
        cz.iia.shares_tag("tags", sep="|"),
        cz.iia.shares_tag("lists"),
        cz.iia.close_in("stars", within=0.5),
        cz.iia.nearby("lat", "lon"),
        lambda i, j, k: (k["alt"] == "k") & (i["alt"] == "b"),
    ],
)
def test_discard_rule_removes_choice_set_with_similar_alternative(rule):
    venue_data = make_venue_data()
    merged_data = read_long_table(venue_data.to_frame().merge(VENUES), weight="n")
    assert cz.iia.test(venue_data).rejected

    for data, items in ((venue_data, VENUES), (merged_data, None)):
        result = cz.iia.test(data, "msb", discard=rule, items=items)

        assert result["slate"].map("".join).tolist() == ["ab", "abm", "abn"]
        assert not result.rejected
        assert result.left_out.filter(like="discarded").iloc[0] >= 1


def test_nearby_measures_distance_in_kilometers():
    rule = cz.iia.nearby("lat", "lon", apart=3.4)

    assert cz.iia.test(make_venue_data(), discard=rule, items=VENUES).rejected


def test_pairwise_test_rejects_invalid_arguments(monkeypatch):
    table = simulate_position_bias(200)
    data = read_long_table(table)
    binary_data = cz.ChoiceData.from_picks(table, person="task", item="alt", picked="y")
    incomplete_table = table.assign(position=table["position"].where(table["task"] != 7))
    venue_data = make_venue_data()
    rule = cz.iia.close_in("stars")
    cases = [
        ("A pick is a decision", binary_data, {}),
        ("no choices", cz.datasets.random_slates("abcd", tasks=9), {}),
        ("holds only 0, 1", read_long_table(simulate_position_bias(50, 2, 2)), {}),
        (
            "choice sets hold no evidence.*hausman",
            read_long_table(simulate_position_bias(50, 3)),
            {},
        ),
        (
            "'n' holds weights that are not whole.*task = 0",
            read_long_table(table.assign(n=0.5), weight="n", weight_type="frequency"),
            {},
        ),
        ("Did you mean 'sb'", data, {"method": "SB"}),
        ("alpha=", data, {"alpha": 5}),
        ("needs persons", data, {"one_per_person": True}),
        ("Unknown column 'positio'", data, {"position": "positio"}),
        ("another role", data, {"position": "y"}),
        (
            "'position' is blank in task = 7",
            read_long_table(incomplete_table),
            {"position": "position"},
        ),
        ("Unknown column 'stars' in discard=", data, {"discard": rule}),
        ("more than one value", data, {"discard": cz.iia.close_in("position")}),
        ("True or False for each row", data, {"discard": lambda i, j, k: True}),
        ("lacks 'a'", venue_data, {"discard": rule, "items": VENUES[1:]}),
        ("must hold numbers", venue_data, {"discard": cz.iia.close_in("tags"), "items": VENUES}),
    ]

    for message, case_data, options in cases:
        with pytest.raises(ValueError, match=message):
            cz.iia.test(case_data, **options)

    monkeypatch.setattr(pairwise_tests, "MAX_TESTS", 10)
    with pytest.raises(ValueError, match="tests, and the limit is 10"):
        cz.iia.test(data, "csb")

    monkeypatch.setattr(choice_set_counts, "MAX_PAIR_ROWS", 10)
    with pytest.raises(ValueError, match=r"limit is 10\. Raise min_tasks"):
        cz.iia.test(data)


def test_pairwise_test_rejects_iia_in_sfwork(reference_data):
    result = cz.iia.test(read_sfwork(reference_data))

    assert len(result) == 15
    assert result.rejected
    assert result.left_out.empty
