"""Demand curves, part-worths, outside options and argument validation in post-estimation."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.special import softmax

import choicezoo as cz
from tests.support.commute_estimates import (
    compute_utilities,
    get_cached_mnl,
    get_commute_table,
    read_commutes,
)
from tests.support.decision_data import FEW_DRAWS, get_coef
from tests.support.model_cases import ModelCase, read_data, simulate_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_demand_finds_profit_maximizing_price():
    estimate = get_cached_mnl()
    market = get_commute_table().head(3)
    coef = get_coef(estimate)
    [baseline_utility] = compute_utilities(coef, market)
    baseline_prices = market["cost"].to_numpy()

    def compute_profit(bus_price, is_owned):
        prices = np.array([bus_price, *baseline_prices[1:]])
        shares = softmax(baseline_utility + coef["cost"] * (prices - baseline_prices))
        return shares @ np.where(is_owned, prices - [1, 0, 2], 0)

    for unit_cost, is_owned in ((1, [1, 0, 0]), ({"bus": 1, "rail": 2}, [1, 0, 1])):
        demand = estimate.demand(
            "bus", market, price="cost", prices=(0, 300), cost=unit_cost, size=50
        )

        optimum = optimize.minimize_scalar(
            lambda price, is_owned: -compute_profit(price, is_owned),
            bounds=(0, 15),
            args=(is_owned,),
        )
        assert demand.best["price"] == pytest.approx(optimum.x, abs=0.01)
        assert demand.best["profit"] == pytest.approx(-50 * optimum.fun, rel=1e-4)
        assert demand.best["lower"] < optimum.x < demand.best["upper"]
        assert demand.best["p_edge"] == 0
        expected_profits = [50 * compute_profit(price, is_owned) for price in demand.table.index]
        assert np.allclose(demand.table["profit"], expected_profits)

    discrete_demand = estimate.demand("bus", market, price="cost", prices=[1, 4, 15], cost=1)
    assert discrete_demand.best["price"] == 4
    assert "best cost for 'bus' is 4" in repr(discrete_demand)
    with pytest.warns(UserWarning, match="an end of the range"):
        assert estimate.demand("bus", market, price="cost", prices=(0, 1)).best["p_edge"] > 0.9


def test_demand_and_scenario_apply_relative_prices_and_survey_weights():
    data = read_commutes(weight="survey", weight_type="survey")
    estimate = cz.MNL("alt + time + cost + alt:income").estimate(data)

    demand = estimate.demand("bus", price="cost", relative=True, prices=[0.5, 1.5, 40], **FEW_DRAWS)

    scenario = estimate.scenario(change={"cost": {"bus": lambda cost: 1.5 * cost}}, **FEW_DRAWS)
    assert demand.table.loc[1.5, "share"] == pytest.approx(scenario.shares.loc["bus", "share"])

    table = get_commute_table()
    market = table.head(3)[["mode", "time", "cost"]]
    shares_by_income = [
        estimate.scenario(market.assign(income=income), **FEW_DRAWS).shares["share"]
        for income in (1, 2, 3, 4)
    ]
    income_weights = table[::30].groupby("income")["survey"].sum()  # one row for each person
    expected = np.average(shares_by_income, axis=0, weights=income_weights)
    assert np.allclose(estimate.scenario(market, **FEW_DRAWS).shares["share"], expected)


def test_part_worths_and_importance_span_attribute_levels():
    estimate = get_cached_mnl("alt + time + cost + I(cost ** 2)")
    table = get_commute_table()
    coef = estimate.params["coef"].to_numpy()
    constants = [0, *coef[:2]]
    cost_polynomial = np.poly1d([coef[4], coef[3], 0])

    part_worths = estimate.part_worths()["worth"]

    cost_levels = part_worths["cost"].index.astype(float).to_numpy()
    expected_cost_worths = cost_polynomial(cost_levels) - cost_polynomial(cost_levels[0])
    assert np.allclose(part_worths["mode"][["bus", "car", "rail"]], constants)
    assert np.allclose(part_worths["cost"], expected_cost_worths)
    assert list(cost_levels[[0, -1]]) == [table["cost"].min(), table["cost"].max()]

    contributions = constants, coef[2] * table["time"], cost_polynomial(table["cost"])
    utility_ranges = np.array([np.ptp(values) for values in contributions])
    expected_importance = utility_ranges / utility_ranges.sum()
    assert np.allclose(estimate.importance()["importance"], expected_importance)

    dummy_table = table.assign(car=table["mode"] == "car", rail=table["mode"] == "rail")
    dummy_model = cz.MNL("car + rail + time + cost + I(cost ** 2)")
    dummy_estimate = dummy_model.estimate(read_commutes(dummy_table))
    groups = {"mode": ["car", "rail"]}
    grouped_importance = dummy_estimate.importance(groups)["importance"]
    assert np.allclose(grouped_importance, expected_importance, rtol=1e-5)
    mode_levels = dummy_estimate.part_worths(groups).loc["mode"].index
    assert list(mode_levels) == ["car", "rail", "none of these"]


def test_explicit_none_row_matches_outside_option():
    true_params = {"coef": np.array([0.5, 1, -0.7, 0.4])}
    case = ModelCase("mnl", cz.MNL, true_params, response_type="outside")
    frame = simulate_table(case, 60, 8, seed=0)
    outside_data = case.read_data(frame.assign(b=np.exp(frame["b"])))
    explicit_frame = outside_data.to_frame()
    explicit_frame = explicit_frame.assign(inside=explicit_frame["a"].notna().astype(int)).fillna(0)
    explicit_estimate = cz.MNL("inside + a + np.sqrt(b)").estimate(read_data(explicit_frame, False))
    outside_estimate = cz.MNL("a + np.sqrt(b)").estimate(outside_data)
    market = pd.DataFrame(
        {
            "alt": ["product", "rival", "none"],
            "inside": [1, 1, 0],
            "a": [1, 0, 0],
            "b": [2.0, 1.0, 0],
        }
    )

    def compute_outputs(estimate):
        scenario = estimate.scenario(
            market, change={"b": lambda price: price + 0.5}, price="b", **FEW_DRAWS
        )
        importance = estimate.importance(**FEW_DRAWS)["importance"]
        demand = estimate.demand("product", market, price="b", prices=(0, 200), **FEW_DRAWS)
        return [
            estimate.wtp("b", **FEW_DRAWS).loc["a", "median"],
            importance["b"] / importance["a"],
            scenario.shares.loc["none", "change"],
            scenario.surplus.loc["mean", "change"],
            demand.best["price"],
        ]

    expected = compute_outputs(outside_estimate)
    assert compute_outputs(explicit_estimate) == pytest.approx(expected, rel=1e-3)
    shares = outside_estimate.scenario(market[:2], **FEW_DRAWS).shares
    assert list(shares.index) == ["none", "product", "rival"]
    with pytest.raises(ValueError, match="is the outside option"):
        outside_estimate.scenario(market[:2].assign(alt=["product", "none"]))


@pytest.mark.parametrize(
    ("call_method", "message"),
    [
        (lambda: get_cached_mnl().wtp(), "Name the column"),
        (lambda: get_cached_mnl().wtp("price"), "Unknown attribute of the model 'price'"),
        (lambda: get_cached_mnl().wtp("cost", by="segment"), "by= is 'population'"),
        (lambda: get_cached_mnl().elasticities("income"), "Unknown attribute.*'time', 'cost'"),
        (lambda: get_cached_mnl("time + C(cost > 3)").elasticities("cost"), "jump"),
        (lambda: get_cached_mnl("time + alt:C(income)").elasticities("income"), "as a factor"),
        (
            lambda: get_cached_mnl().scenario(change={"cost": pd.Series([1, 2], [7, 9])}),
            "do not line up",
        ),
        (lambda: get_cached_mnl().scenario(change={"costs": 1}), "Did you mean 'cost'"),
        (
            lambda: get_cached_mnl().scenario(change={"cost": {"tram": 1}}),
            "Unknown alternative 'tram'",
        ),
        (lambda: get_cached_mnl().scenario(remove=["bus", "car", "rail"]), "nothing available"),
        (lambda: get_cached_mnl().scenario(add={"bus": "car"}), "fitted data have"),
        (lambda: get_cached_mnl().scenario(get_commute_table().head(3)).surplus, "same persons"),
        (
            lambda: get_cached_mnl().scenario(get_commute_table()[["mode", "time"]].head(3)),
            "lacks 'cost'",
        ),
        (lambda: get_cached_mnl().scenario(population_weight="time"), "varies within a task"),
        (lambda: get_cached_mnl().demand("bus", price="cost", cost={"car": 1}), "lacks 'bus'"),
        (lambda: get_cached_mnl().scenario(ci_prob=89), "between 0 and 1"),
    ],
)
def test_postestimation_rejects_invalid_arguments(call_method, message):
    with pytest.raises(ValueError, match=message):
        call_method()
