"""Post-estimation where a column does not apply to some alternatives, or is an indicator."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from tests.support.decision_data import (
    FEW_DRAWS,
    add_choices,
    compute_shares,
    estimate_mnl,
    get_coef,
    make_table,
    read_data,
)

PRODUCTS = pd.DataFrame({"alt": ["A", "B"], "price": [2, 4], "organic": [0, 1], "optout": 0})


@cache
def make_optout_table():
    table, rng = make_table(["A", "B", "stop"])
    is_product = table["alt"] != "stop"
    table["price"] = np.where(is_product, rng.integers(2, 6, len(table)), 0)
    table["organic"] = np.where(is_product, rng.integers(0, 2, len(table)), 0)
    table["optout"] = (~is_product).astype(int)
    return add_choices(table, -0.6 * table["price"] + table["organic"] - 1.5 * table["optout"])


@cache
def make_walk_table():
    table, rng = make_table(["bus", "taxi", "walk"])
    is_ride = table["alt"] != "walk"
    table["fare"] = np.where(is_ride, rng.integers(1, 5, len(table)), 0)
    table["wait"] = np.where(is_ride, rng.integers(2, 12, len(table)), 0)
    constant = np.where(is_ride, 1.5, 0)
    return add_choices(table, -0.4 * table["fare"] - 0.1 * table["wait"] + constant)


@pytest.mark.parametrize("constant", ["optout", "I(alt == 'stop')"])
def test_scenario_does_not_change_outside_option(constant):
    table = make_optout_table()
    estimate = estimate_mnl(f"price + organic + {constant}", table)
    market = table.assign(price=table["price"] + 1 - table["optout"], organic=1 - table["optout"])
    utility = market[["price", "organic", "optout"]] @ get_coef(estimate).to_numpy()
    change = {"price": lambda price: price + 1, "organic": 1}

    scenario = estimate.scenario(change=change, **FEW_DRAWS)
    part_worths = estimate.part_worths(**FEW_DRAWS)

    np.testing.assert_allclose(scenario.shares["share"], compute_shares(table, utility))
    assert list(part_worths.loc["price"].index) == ["2", "3", "4", "5"]
    assert list(part_worths.loc["organic"].index) == ["0", "1"]


def test_scenario_skips_zero_fare_modes_and_their_copies():
    table, rng = make_table(["bike", "bus", "walk"])
    table["fare"] = np.where(table["alt"] == "bus", rng.uniform(1, 4, len(table)), 0)
    table["time"] = rng.uniform(5, 30, len(table))
    table = add_choices(table, -0.5 * table["fare"] - 0.1 * table["time"])
    estimate = estimate_mnl("fare + time", table)
    coef = get_coef(estimate)

    scenario = estimate.scenario(
        change={"fare": 3}, add={"scooter": "bike"}, price="fare", **FEW_DRAWS
    )

    market = pd.concat([table, table[table["alt"] == "bike"].assign(alt="scooter")])
    market = market.assign(fare=np.where(market["alt"] == "bus", 3, 0)).reset_index()
    expected = compute_shares(market, market[["fare", "time"]] @ coef)
    np.testing.assert_allclose(scenario.shares["share"][expected.index], expected)
    surplus = scenario.surplus["change"]
    assert surplus["mean"] == pytest.approx(surplus["utility"] / -coef["fare"])

    bike_fare_scenario = estimate.scenario(change={"fare": {"bike": 1}}, **FEW_DRAWS)
    assert bike_fare_scenario.shares.loc["bike", "change"] < 0


def test_scenario_changes_profile_whose_level_is_zero():
    table, rng = make_table([0, 1, 2])
    table["alt"] = np.concatenate([rng.permutation(12)[:3] for _ in range(300)])
    table["delay"] = table["alt"] % 3 * 5
    table["size"] = table["alt"] // 3
    estimate = estimate_mnl("delay + size", add_choices(table, -0.1 * table["delay"]))

    scenario = estimate.scenario(change={"delay": lambda delay: delay + 5}, **FEW_DRAWS)

    np.testing.assert_allclose(scenario.shares["change"], 0, atol=1e-12)
    assert list(estimate.part_worths(**FEW_DRAWS).loc["delay"].index) == ["0", "5", "10"]


def test_part_worths_includes_mode_without_attributes():
    estimate = estimate_mnl("alt + fare + wait", make_walk_table())
    coef = get_coef(estimate).to_numpy()
    constants = [0, *coef[:2]]
    ranges = np.array([np.ptp(constants), abs(coef[2]) * (4 - 1), abs(coef[3]) * (11 - 2)])

    part_worths = estimate.part_worths(**FEW_DRAWS)["worth"]
    importance = estimate.importance(**FEW_DRAWS)["importance"]

    np.testing.assert_allclose(part_worths["alt"][["bus", "taxi", "walk"]], constants)
    np.testing.assert_allclose(importance, ranges / ranges.sum())


def test_scenario_rejects_table_without_possible_outside_option():
    estimate = estimate_mnl("alt + fare + wait", make_walk_table())
    market = pd.DataFrame({"alt": ["bus", "taxi"], "fare": [2, 4], "wait": [10, 2], "task": 0})
    with pytest.raises(ValueError, match=r"outside='walk'.*from_long"):
        estimate.scenario(market)

    market_data = read_data(market, choice=None, person=None)
    shares = estimate.scenario(market_data, **FEW_DRAWS).shares["share"]

    coef = get_coef(estimate)
    utility = market[["fare", "wait"]] @ coef[["fare", "wait"]] + [0, coef["alt[taxi]"]]
    np.testing.assert_allclose(shares[["bus", "taxi"]], compute_shares(market, utility))


def test_demand_is_equal_for_listed_and_declared_outside_option():
    table = make_optout_table()
    listed_estimate = estimate_mnl("price + organic + optout", table)
    declared_estimate = estimate_mnl("price + organic", table, outside="stop")
    with pytest.raises(ValueError, match="outside='stop'"):
        listed_estimate.demand("A", PRODUCTS, price="price")
    outside_row = pd.DataFrame([{"alt": "nothing", "price": 0, "organic": 0, "optout": 1}])
    options = {"price": "price", "cost": 1, **FEW_DRAWS}

    actual = listed_estimate.demand("A", pd.concat([PRODUCTS, outside_row]), **options)
    expected = declared_estimate.demand("A", PRODUCTS, **options)

    assert actual.best["price"] == pytest.approx(expected.best["price"], rel=1e-3)
    assert list(actual.table.index[[0, -1]]) == [2, 5]


@pytest.mark.parametrize(
    "call_method",
    [
        lambda estimate: estimate.scenario(PRODUCTS.assign(organic=[12, 1])),
        lambda estimate: estimate.predict(PRODUCTS.assign(organic=[12, 1])),
        lambda estimate: estimate.scenario(change={"organic": {"A": -1}}),
        lambda estimate: estimate.scenario(
            add={"C": cz.NewAlternative(like="A", attributes={"organic": 2})}
        ),
    ],
)
def test_market_rejects_indicator_outside_unit_interval(call_method):
    estimate = estimate_mnl("price + organic", make_optout_table(), outside="stop")

    with pytest.raises(ValueError, match="'organic' holds only 0 and 1"):
        call_method(estimate)


def test_scenario_accepts_proportion_in_indicator():
    estimate = estimate_mnl("price + organic", make_optout_table(), outside="stop")
    market = PRODUCTS.assign(organic=0.25)

    shares = estimate.scenario(market, **FEW_DRAWS).shares["share"]

    coef = get_coef(estimate)
    odds = np.exp(market.assign(Intercept=1)[coef.index] @ coef)
    np.testing.assert_allclose(shares[["A", "B"]], odds / (1 + odds.sum()))
