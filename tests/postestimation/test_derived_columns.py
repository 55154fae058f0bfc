"""Post-estimation where one column of the model was precomputed from another."""

import re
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
)

DERIVATIONS = {
    "square": lambda table: table["price"] ** 2,
    "centered square": lambda table: (table["price"] - 3.25) ** 2,
    "log": lambda table: np.log(table["price"]),
    "float32 root": lambda table: np.sqrt(table["price"]).astype(np.float32),
    "hinge": lambda table: np.maximum(table["price"] - 3, 0),
    "times income": lambda table: table["price"] * table["income"],
    "over income": lambda table: table["price"] / table["income"],
    "log times income": lambda table: np.log(table["price"]) * table["income"],
    "times quality": lambda table: table["price"] * table["quality"],
    "times alternative": lambda table: table["price"].where(table["alt"] == "B", 0),
    "total": lambda table: table["price"] + table["shipping"],
    "total of three": lambda table: table["price"] + table["shipping"] + table["tax"],
}


@cache
def make_price_table(is_continuous):
    table, rng = make_table(["A", "B", "C"], 200)
    row_count = len(table)
    if is_continuous:
        table["price"] = rng.uniform(1, 6, row_count)
    else:
        table["price"] = rng.integers(1, 6, row_count)
    table["quality"] = rng.integers(0, 2, row_count)
    table["income"] = rng.uniform(1, 4, 40).round(1)[table["person"]]
    table["shipping"] = rng.integers(0, 4, row_count) / 2
    table["tax"] = rng.integers(0, 3, row_count) / 4
    return add_choices(table, -0.6 * table["price"] + table["quality"])


def estimate_with_derived_column(derive_column, is_continuous):
    """Return a table with the column `extra = derive_column(table)`, and an estimate on it."""
    table = make_price_table(is_continuous).assign(extra=derive_column)
    return table, estimate_mnl("quality + price + extra", table)


def make_catalog_table(item_count):
    """Return items with unique prices, whose rating and brand correlate with the price."""
    table, rng = make_table([0, 1, 2], 200)
    item = np.concatenate([rng.permutation(item_count)[:3] for _ in range(200)])
    prices = np.sort(rng.uniform(1, 5, item_count)).round(2)
    ratings = (prices + rng.normal(size=item_count)).round(1)
    columns = {"price": prices[item], "rating": ratings[item], "premium": item >= item_count - 2}
    return table.assign(alt=item, distance=rng.uniform(0, 2, len(table)), **columns)


def make_conjoint_table(profile_count):
    table, rng = make_table([0, 1, 2], 200)
    profile = np.concatenate([rng.permutation(profile_count)[:3] for _ in range(200)])
    return table.assign(
        distance=rng.permutation(profile_count)[profile] % 3,
        price=1 + profile % 4,
        rating=profile // 4,
        premium=np.where(profile < 4, profile % 4 > 1, profile % 2),
    )


def make_table_with_unused_derived_columns(seed):
    """Return a table with totals and a ratio, of which the model reads only the inputs."""
    table, _ = make_table([0, 1, 2], 200)
    values = np.random.default_rng(seed).uniform(1, 5, (3, len(table))).round(2)
    table = table.assign(price=values[0], rating=values[1], distance=values[2])
    table["premium"] = table["alt"] == 0
    table["total"] = table["price"] + table["distance"]
    table["grand_total"] = table["total"] + table["rating"]
    return table.assign(ratio=table["price"] / table["rating"])


@pytest.mark.parametrize("is_continuous", [False, True])
@pytest.mark.parametrize("derivation_name", DERIVATIONS)
def test_wtp_error_suggests_equivalent_formula(derivation_name, is_continuous):
    table, estimate = estimate_with_derived_column(DERIVATIONS[derivation_name], is_continuous)

    with pytest.raises(ValueError, match="'extra' is a function of 'price'") as error:
        estimate.wtp("price")

    expression = re.search(r"formula by (.*)\.$", str(error.value))[1]
    refit = estimate_mnl(f"quality + price + {expression}", table)
    assert refit.loglik == pytest.approx(estimate.loglik, abs=1e-4)
    assert np.isfinite(refit.wtp("price", **FEW_DRAWS).loc["quality", "median"])


@pytest.mark.parametrize(
    "derive_column",
    [
        lambda table: np.log(table["price"]).round(2),
        lambda table: np.tanh(table["price"] - 3),
        lambda table: table["price"] * np.sqrt(1 + table["person"] % 7),
    ],
)
def test_wtp_rejects_rounded_or_unknown_function(derive_column):
    _, estimate = estimate_with_derived_column(derive_column, is_continuous=True)

    with pytest.raises(ValueError, match="'extra' is a function of 'price'"):
        estimate.wtp("price")


@pytest.mark.parametrize(
    "call_method",
    [
        lambda estimate: estimate.elasticities("price"),
        lambda estimate: estimate.scenario(change={"price": {"A": 2}}),
        lambda estimate: estimate.scenario(remove="A", price="price"),
        lambda estimate: estimate.scenario(
            add={"D": cz.NewAlternative(like="A", attributes={"price": 1})}
        ),
        lambda estimate: estimate.demand("A", price="price"),
        lambda estimate: estimate.part_worths(),
        lambda estimate: estimate.importance(),
    ],
)
def test_postestimation_rejects_precomputed_square(call_method):
    _, estimate = estimate_with_derived_column(DERIVATIONS["square"], is_continuous=False)

    with pytest.raises(ValueError, match=r"I\(price \*\* 2\)"):
        call_method(estimate)


def test_postestimation_accepts_jointly_varied_columns():
    table, estimate = estimate_with_derived_column(DERIVATIONS["square"], is_continuous=False)
    formula_estimate = estimate_mnl("quality + price + I(price ** 2)", table)

    pd.testing.assert_frame_equal(
        estimate.scenario(change={"price": {"A": 2}, "extra": {"A": 4}}, **FEW_DRAWS).shares,
        formula_estimate.scenario(change={"price": {"A": 2}}, **FEW_DRAWS).shares,
    )
    pd.testing.assert_frame_equal(
        estimate.importance({"price": ["price", "extra"]}, **FEW_DRAWS),
        formula_estimate.importance(**FEW_DRAWS),
    )


@pytest.mark.parametrize("is_continuous", [False, True])
@pytest.mark.parametrize(
    "derive_column",
    [
        lambda table: table["price"] > 3.5,
        lambda table: np.where(table["price"] > 3.5, "high", "low"),
    ],
)
def test_postestimation_rejects_price_change_only_across_bins(derive_column, is_continuous):
    table, estimate = estimate_with_derived_column(derive_column, is_continuous)
    expected = estimate_mnl("quality + price + I(price > 3.5)", table).wtp("price", **FEW_DRAWS)

    actual = estimate.wtp("price", **FEW_DRAWS)

    assert actual.loc["quality", "median"] == pytest.approx(expected.loc["quality", "median"])

    change_within_bin = {"price": lambda price: price.mask(price < 2, 2)}
    assert estimate.scenario(change=change_within_bin, **FEW_DRAWS).shares["change"].any()
    with pytest.raises(ValueError, match=r"I\(price > 3\.[45]"):
        estimate.scenario(change={"price": lambda price: price + 1})
    with pytest.raises(ValueError, match=r"I\(price > 3\.[45]"):
        estimate.demand("A", price="price")


def test_scenario_accepts_change_where_interaction_dummy_is_zero():
    derive_column = DERIVATIONS["times alternative"]
    table, estimate = estimate_with_derived_column(derive_column, is_continuous=True)
    coef = get_coef(estimate)
    market = table.assign(price=table["price"].mask(table["alt"] == "A", 2))

    actual = estimate.scenario(change={"price": {"A": 2}}, **FEW_DRAWS).shares["share"]

    np.testing.assert_allclose(actual, compute_shares(table, market[coef.index] @ coef))
    with pytest.raises(ValueError, match="alt == 'B'"):
        estimate.scenario(change={"price": {"B": 2}})


@pytest.mark.parametrize("factor", ["price", "income"])
def test_scenario_rejects_indicator_in_precomputed_interaction(factor):
    _, estimate = estimate_with_derived_column(
        lambda table: table["quality"] * table[factor], is_continuous=False
    )

    with pytest.raises(ValueError, match=rf"I\(quality \* {factor}\)"):
        estimate.scenario(change={"quality": 1})


@pytest.mark.parametrize(
    ("create_table", "argument"),
    [
        (make_catalog_table, 6),
        (make_catalog_table, 60),
        (make_conjoint_table, 8),
        (make_conjoint_table, 12),
        (make_table_with_unused_derived_columns, 0),
    ],
)
def test_postestimation_accepts_unrelated_columns(create_table, argument):
    table = create_table(argument)
    table = add_choices(table, -0.6 * table["price"] + 0.4 * table["rating"])
    estimate = estimate_mnl("price + rating + premium + distance", table)
    coef = get_coef(estimate)

    wtp = estimate.wtp("price", **FEW_DRAWS)["median"]
    importance = estimate.importance(**FEW_DRAWS)["importance"]
    shares = estimate.scenario(change={"price": 2}, **FEW_DRAWS).shares["share"]

    ranges = abs(coef) * np.ptp(table[coef.index].to_numpy(float), axis=0)
    utility = table.assign(price=2)[coef.index].astype(float) @ coef
    np.testing.assert_allclose(wtp, -coef.drop("price") / coef["price"])
    np.testing.assert_allclose(importance, ranges / ranges.sum())
    np.testing.assert_allclose(shares, compute_shares(table, utility))


def test_elasticities_accepts_precomputed_dummy_interaction():
    derive_column = DERIVATIONS["times alternative"]
    table, estimate = estimate_with_derived_column(derive_column, is_continuous=True)
    coef = get_coef(estimate)
    utility = table[coef.index] @ coef
    perturbed_shares = compute_shares(table, utility + 1e-6 * coef["extra"] * table["extra"])
    expected = np.log(perturbed_shares / compute_shares(table, utility)) / 1e-6

    actual = estimate.elasticities("extra", **FEW_DRAWS).sel(wrt="B")

    np.testing.assert_allclose(actual, expected, rtol=1e-4)
