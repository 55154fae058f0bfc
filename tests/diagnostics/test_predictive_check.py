"""Posterior and prior predictive checks."""

import numpy as np
import preliz as pz
import pytest

import choicezoo as cz
from tests.support.model_cases import CASES, UTILITY, read_data, simulate_table


def get_flagged_checks(checks):
    return set(checks[checks["flagged"]].index.unique("check"))


def test_ppc_observed_statistics_match_pandas():
    table = simulate_table(CASES["mnl"], 30, 8, seed=0, is_ragged=True)
    table = table[table["available"] == 1]
    table = table.assign(
        weight=table["weight"] / 2.5,
        region=np.where(table["person"] % 2, "north", "south"),
        size=np.where(table["b"] > 0, 2, 1),
    )
    estimate = cz.MNL(UTILITY).estimate(read_data(table, False))

    observed = estimate.ppc(by="region", along="size", draws=100)["observed"]

    def compute_share(*keys):
        weighted_table = table.assign(chosen_weight=table["choice"] * table["weight"])
        sums = weighted_table.groupby(list(keys)).sum()
        return sums["chosen_weight"] / sums["weight"]

    assert np.allclose(observed["share"], compute_share("alt"))
    assert np.allclose(observed["share by region"], compute_share("region", "alt"))
    assert np.allclose(observed["share along size"], compute_share("size"))
    above_mean_masks = [
        table[column] > np.average(table[column], weights=table["weight"]) for column in "ac"
    ]
    assert observed["pairs", "a & c"] == pytest.approx(compute_share(*above_mean_masks)[True, True])

    chosen_rows = table[table["choice"] == 1]
    person_weight = chosen_rows.groupby("person")["weight"].mean()
    choice_counts = chosen_rows.pivot_table("weight", "person", "alt", "sum")
    person_totals = choice_counts.sum(axis=1)
    herfindahl_index = (choice_counts.div(person_totals, axis=0) ** 2).sum(axis=1)
    expected_concentration = np.average(herfindahl_index, weights=person_weight)
    assert observed["concentration"].item() == pytest.approx(expected_concentration)

    previous_alt = chosen_rows.groupby("person")["alt"].shift()
    transition_weight = chosen_rows["weight"].where(previous_alt.notna(), 0)
    switching_rate = np.average(chosen_rows["alt"] != previous_alt, weights=transition_weight)
    assert observed["switching"].item() == pytest.approx(switching_rate)

    deviation = table["a"] - table.groupby(["person", "task"])["a"].transform("mean")
    task_groups = table.assign(variance=deviation**2).groupby(["person", "task"])
    task_means = task_groups[["variance", "weight"]].mean()
    within_task_sd = np.sqrt(np.average(task_means["variance"], weights=task_means["weight"]))
    weighted_deviation = (deviation / within_task_sd * table["weight"])[chosen_rows.index]
    person_mean = weighted_deviation.groupby(chosen_rows["person"]).sum() / person_totals
    variance = np.cov(person_mean, aweights=person_weight, ddof=0)
    assert observed["spread over persons", "a"] == pytest.approx(np.sqrt(variance))


def test_ppc_replicates_frequency_weights_with_binomial_variance():
    table = simulate_table(CASES["mnl"], 20, 3, seed=0).assign(weight=50)
    roles = {name: name for name in ("choice", "alt", "task", "person", "weight")}
    data = cz.ChoiceData.from_long(table, weight_type="frequency", **roles)
    estimate = cz.MNL(UTILITY).estimate(data)
    probability = estimate.predict().query("alt == 'p'")["probability"]
    sd = np.sqrt((probability * (1 - probability)).sum() / 50) / 60

    row = estimate.ppc(draws=2000).loc["share", "p"]

    assert row["replicated"] == pytest.approx(probability.mean(), abs=4 * sd / np.sqrt(2000))
    assert row["upper"] - row["lower"] == pytest.approx(2 * 1.598 * sd, rel=0.1)


def test_ppc_flags_mnl_on_mixed_logit_data():
    data = read_data(simulate_table(CASES["mixed"], 100, 20, seed=0), False)

    checks = cz.MNL(UTILITY).estimate(data).ppc()

    assert list(checks.loc["spread over persons", "flagged"]) == [True, False, True]


def test_ppc_flags_omitted_nonlinearity_and_group():
    table = simulate_table(CASES["mnl"], 100, 20, seed=0)
    table = table.assign(a=np.exp(table["a"]), kind=np.where(table["b"] > 0, "good", "bad"))

    checks = cz.MNL("a + c").estimate(read_data(table, False)).ppc(by="kind")

    assert {"share along a", "share by kind"} <= get_flagged_checks(checks)
    assert "share along c" not in get_flagged_checks(checks)


@pytest.mark.parametrize("persons", ["known", "new"])
def test_ppc_flags_mixed_logit_on_multi_taste_data(persons):
    study = cz.datasets.multi_taste_study(persons=50, attributes=8, random_seed=0)
    estimate = cz.MixedLogit(study.utility).estimate(study.data, random_seed=0, draws=128)

    worst_pairs = estimate.ppc(persons=persons).loc["pairs"].nlargest(3, "z")

    assert worst_pairs["flagged"].all()
    assert set(worst_pairs.index) == {"x1 & x2", "x3 & x4", "x5 & x6"}  # the three true tastes


def test_prior_ppc_flags_prior_that_conflicts_with_data():
    data = read_data(simulate_table(CASES["mnl"], 40, 10, seed=0), False)
    conflicting_model = cz.MNL(UTILITY, priors={"coef": {"a": pz.Normal(-3, 0.1)}})

    default_checks = cz.MixedLogit(UTILITY).prior_ppc(data, draws=200)
    conflicting_checks = conflicting_model.prior_ppc(data, draws=200)

    assert not get_flagged_checks(default_checks)
    assert "spread over persons" not in get_flagged_checks(conflicting_checks)
    assert conflicting_checks.loc["share along a", "z"].iloc[-1] > 4


def test_plot_ppc_shows_checks_with_literal_labels():
    table = simulate_table(CASES["mnl"], 30, 8, seed=0).replace({"alt": {"p": r"$\bad$"}})
    checks = cz.MNL(UTILITY).estimate(read_data(table, False)).ppc(draws=100)

    figure = cz.plot.ppc(checks)
    [share_axes] = cz.plot.ppc(checks, "share").axes

    assert len(figure.axes) == len(checks.index.unique("check"))
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert np.array_equal(share_axes.lines[0].get_xdata(), checks.loc["share", "observed"])
    with pytest.raises(ValueError, match="Did you mean 'pairs'"):
        cz.plot.ppc(checks, "pair")


def test_ppc_rejects_invalid_arguments():
    table = simulate_table(CASES["mnl"], 10, 4, seed=0)
    estimate = cz.MNL(UTILITY).estimate(read_data(table, False))

    for options, message in (
        ({"by": "regoin"}, "Unknown column 'regoin' in by="),
        ({"along": "alt"}, "Pass it as by="),
        ({"persons": "all"}, "'known' or 'new'"),
        ({"draws": 10}, "from 100"),
    ):
        with pytest.raises(ValueError, match=message):
            estimate.ppc(**options)
