"""WTP, consumer surplus and demand with exemptions, steps, missing-value codes and weights."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from tests.support.decision_data import (
    FEW_DRAWS,
    add_choices,
    estimate_mnl,
    get_coef,
    make_table,
    read_data,
)

STEP_TERMS = "I(cost > 1.5) + I(cost > 2.5) + I(cost > 3.5)"
MARKET = pd.DataFrame({"alt": ["bus", "car"], "time": [20, 20], "cost": [2, 3]})


@cache
def make_trip_table():
    table, rng = make_table(["bus", "car", "rail"])
    table["time"] = rng.uniform(10, 40, len(table))
    table["cost"] = rng.integers(1, 5, len(table))
    table["season"] = table["person"] % 3 == 0
    table["business"] = table["task"] % 2
    table["is_car"] = table["alt"] == "car"
    return add_choices(table, -0.05 * table["time"] - 0.8 * table["cost"])


def compute_person_wtp_for_time(estimate):
    return estimate.wtp("cost", by="person", **FEW_DRAWS).xs("time", level="term")["median"]


@pytest.mark.parametrize(
    "condition", ["(season == 0) | (alt == 'car')", "season == 0", "business == 1"]
)
def test_wtp_and_surplus_ignore_exempt_rows(condition):
    table = make_trip_table()
    estimate = estimate_mnl(f"alt + time + I(cost * ({condition}))", table)
    masked_table = table.assign(cost=table["cost"].where(table.eval(condition), 0))
    masked_estimate = estimate_mnl("alt + time + cost", masked_table)
    coef = get_coef(estimate).to_numpy()

    actual = compute_person_wtp_for_time(estimate)
    np.testing.assert_allclose(actual, compute_person_wtp_for_time(masked_estimate), rtol=1e-5)
    np.testing.assert_allclose(estimate.wtp("cost", **FEW_DRAWS)["median"], -coef[:-1] / coef[-1])

    change = {"time": {"bus": lambda time: 0.9 * time}}
    surplus = estimate.scenario(change=change, price="cost", **FEW_DRAWS).surplus["change"]
    assert surplus["mean"] == pytest.approx(surplus["utility"] / -coef[-1])


@pytest.mark.parametrize("indicator", ["is_car", "business"])
def test_wtp_of_interaction_uses_price_derivative_where_it_applies(indicator):
    estimate = estimate_mnl(f"time + cost + time:{indicator} + cost:{indicator}", make_trip_table())
    coef = get_coef(estimate)
    expected = -coef[f"time:{indicator}"] / (coef["cost"] + coef[f"cost:{indicator}"])

    actual = estimate.wtp("cost", **FEW_DRAWS).loc[f"time:{indicator}", "median"]

    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("terms", [STEP_TERMS, "np.where(cost > 2.5, 3, 1)"])
def test_price_derivatives_reject_step_function(terms):
    estimate = estimate_mnl(f"time + {terms}", make_trip_table())
    methods = (estimate.wtp, estimate.elasticities, lambda column: estimate.scenario(price=column))

    for method in methods:
        with pytest.raises(ValueError, match=r"only through steps.*scenario\(change="):
            method("cost")


def test_elasticities_are_zero_in_exempt_market():
    estimate = estimate_mnl("time + I(cost * (season == 0))", make_trip_table())

    assert not estimate.elasticities("cost", MARKET.assign(season=True), **FEW_DRAWS).any()


@pytest.mark.filterwarnings("ignore:Profit is highest")
def test_demand_is_equal_for_steps_and_equivalent_factor():
    step_estimate = estimate_mnl(f"time + {STEP_TERMS}", make_trip_table())
    factor_estimate = estimate_mnl("time + C(cost)", make_trip_table())

    actual = step_estimate.demand("bus", MARKET, price="cost", **FEW_DRAWS)
    expected = factor_estimate.demand("bus", MARKET, price="cost", **FEW_DRAWS)

    np.testing.assert_allclose(actual.table["profit"], expected.table["profit"], rtol=1e-5)
    assert actual.best["price"] == expected.best["price"]


@pytest.mark.parametrize("missing_code", [99, 999])
def test_postestimation_excludes_missing_value_code_from_range(missing_code):
    table = make_trip_table()
    is_coded = (table["chosen"] == 0) & (table.index % 25 == 0)
    coded_table = table.assign(cost=table["cost"].mask(is_coded, missing_code))
    coded_estimate = estimate_mnl("time + cost", coded_table)
    clean_estimate = estimate_mnl("time + cost", table[~is_coded])

    with pytest.warns(UserWarning, match=f"'cost' holds {missing_code} in"):
        actual = coded_estimate.importance(**FEW_DRAWS)["importance"]
    expected = clean_estimate.importance(**FEW_DRAWS)["importance"]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)

    with pytest.warns(UserWarning, match=f"'cost' holds {missing_code} in"):
        actual = coded_estimate.demand("bus", MARKET, price="cost", **FEW_DRAWS).best["price"]
    expected = clean_estimate.demand("bus", MARKET, price="cost").best["price"]
    assert actual == pytest.approx(expected, rel=1e-3)

    actual = coded_estimate.elasticities("cost", **FEW_DRAWS)
    expected = clean_estimate.elasticities("cost", **FEW_DRAWS)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_wtp_derivative_is_exact_despite_missing_value_code():
    table = make_trip_table()
    is_coded = (table["chosen"] == 0) & (table["person"] < 10)
    table = table.assign(cost=table["cost"].mask(is_coded, 9_999_999))
    estimate = estimate_mnl("time + np.log(cost)", table)
    coef = get_coef(estimate).to_numpy()
    person_derivatives = (coef[1] / table["cost"]).groupby(table["person"]).mean()
    expected = np.quantile(-coef[0] / person_derivatives, 0.5, method="inverted_cdf")

    actual = estimate.wtp("cost", **FEW_DRAWS).loc["time", "median"]

    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_population_averages_use_survey_weights_at_any_scale(scale):
    table = make_trip_table()
    weight = scale * np.where(table["season"], 5, 1)
    table = table.assign(weight=weight, z=table["season"].astype(float))
    weighted_data = read_data(table, weight="weight", weight_type="survey")
    model = cz.MixedLogit("time + cost", random=["time"], covariates="z")
    unweighted_estimate = model.estimate(read_data(table), random_seed=0, draws=32)

    # Bind the same parameters to the weighted data, so that only the averaging differs.
    problem = unweighted_estimate._problem
    likelihood = model.create_likelihood(problem.encoder.transform(weighted_data))
    problem = replace(problem, data=weighted_data, likelihood=likelihood)
    estimate = cz.Estimate(problem, unweighted_estimate._point_estimate, "hessian")
    market = MARKET.assign(time=[10, 30])
    shares = [estimate.scenario(market.assign(z=z), **FEW_DRAWS).shares["share"] for z in (0, 1)]

    actual = estimate.scenario(market, **FEW_DRAWS).shares["share"]

    np.testing.assert_allclose(actual, np.average(shares, axis=0, weights=[2, 5]), atol=2e-3)
    pd.testing.assert_frame_equal(
        estimate.part_worths(**FEW_DRAWS),
        unweighted_estimate.part_worths(population_weight="weight", **FEW_DRAWS),
    )
