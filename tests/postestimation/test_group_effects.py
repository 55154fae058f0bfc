"""Decisions under group effects, against NumPy and quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import choicezoo as cz
from tests.support.group_cases import (
    NORMAL_NODES,
    NORMAL_WEIGHTS,
    STORE_COEF,
    STORE_EFFECTS,
    STORE_PARAMS,
    STORE_SD,
    STORE_UTILITY,
    compute_store_probability,
    compute_store_utility,
    get_store_fit,
    make_constant_fit,
    make_store_table,
    read_store_table,
)

TABLE = make_store_table()
PERSON_STORES = TABLE.groupby("person")["store"].first().to_numpy()
# The price and quality coefficients of each person.
PERSON_COEF = STORE_COEF + [
    [STORE_EFFECTS[f"{term}|store[{store}]"] for term in ("price", "quality")]
    for store in PERSON_STORES
]


def change_price(table, alt, function):
    return table.assign(price=table["price"].mask(table["alt"] == alt, function(table["price"])))


def test_wtp_uses_the_slopes_of_each_persons_store():
    fit = get_store_fit()
    expected = -PERSON_COEF[:, 1] / PERSON_COEF[:, 0]
    np.testing.assert_allclose(fit.wtp("price", by="person", draws=20)["median"], expected)
    table = fit.wtp("price", draws=20)
    assert table.loc["quality", "median"] == pytest.approx(np.median(expected))
    assert table.loc["quality", "q10"] == pytest.approx(expected.min())


@pytest.mark.parametrize(
    ("utility", "coef", "compute_fixed_slope"),
    [
        ("quality", [0.8], lambda price: 0 * price),
        ("np.log(price) + quality", [-2.0, 0.8], lambda price: -2 / price),
    ],
)
def test_wtp_includes_a_slope_without_a_fixed_term(utility, coef, compute_fixed_slope):
    slopes = np.array([-0.5, -0.9, -1.3])
    params = {"coef": coef, "group_sd": [1.0], "group_effect": slopes}
    model = cz.MNL(f"{utility} + (price | store)")
    fit = make_constant_fit(model, read_store_table(TABLE), params, 20)
    fixed_slope = compute_fixed_slope(TABLE["price"]).groupby(TABLE["person"]).mean()
    expected = -0.8 / (fixed_slope + slopes[PERSON_STORES])
    np.testing.assert_allclose(fit.wtp("price", by="person")["median"], expected, rtol=1e-5)
    assert fit.wtp("price").loc["quality", "q90"] == pytest.approx(np.sort(expected)[8], rel=0.1)


def test_population_summaries_average_over_the_fitted_persons():
    fit = get_store_fit()
    np.testing.assert_allclose(fit.persons(), PERSON_COEF)
    ranges = np.ptp(TABLE[["price", "quality"]].to_numpy(), axis=0)
    worth = fit.part_worths(draws=20).loc["price", "worth"].iloc[-1]
    assert worth == pytest.approx(PERSON_COEF[:, 0].mean() * ranges[0])

    utility_ranges = abs(PERSON_COEF) * ranges
    expected = (utility_ranges / utility_ranges.sum(axis=1, keepdims=True)).mean(axis=0)
    np.testing.assert_allclose(fit.importance(draws=20)["importance"], expected)
    np.testing.assert_allclose(fit.spread(draws=20)["median"], np.median(PERSON_COEF, axis=0))


@pytest.mark.parametrize("is_nested", [False, True])
def test_elasticities_include_the_store_slopes(is_nested):
    fit = get_store_fit()
    if is_nested:  # with a dissimilarity of 1, it is the same model through the general code
        model = cz.NestedLogit(STORE_UTILITY, {"pair": ["p", "q"]})
        fit = make_constant_fit(model, fit.data, STORE_PARAMS | {"dissimilarity": [1.0]}, 20)
    shares = compute_store_probability(TABLE).mean(axis=0)
    changed = compute_store_probability(change_price(TABLE, "q", lambda price: price * (1 + 1e-6)))
    expected = np.log(changed.mean(axis=0) / shares) / 1e-6
    actual = fit.elasticities("price", draws=20).sel(wrt="q")["median"]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_scenario_and_demand_include_the_store_slopes():
    fit = get_store_fit()
    scenario = fit.scenario(change={"price": {"q": 2.5}}, price="price", draws=20)
    changed = change_price(TABLE, "q", lambda _: 2.5)
    shares = compute_store_probability(changed).mean(axis=0)
    np.testing.assert_allclose(scenario.shares["share"], shares)
    assert list(scenario.diversion.index) == ["p", "r"]

    gain = logsumexp(compute_store_utility(changed), 1) - logsumexp(compute_store_utility(TABLE), 1)
    expected = np.mean(gain / -PERSON_COEF[:, 0].repeat(4))
    assert scenario.surplus.loc["mean", "change"] == pytest.approx(expected, rel=1e-5)

    demand = fit.demand("q", price="price", prices=[0.6, 1.5, 2.5, 9.0], cost=0.5, draws=20)
    assert demand.table.loc[2.5, "share"] == pytest.approx(shares[1])


def test_a_new_product_is_integrated_over_with_common_random_numbers():
    fit = get_store_fit()
    rows = pd.concat([TABLE, TABLE[TABLE["alt"] == "p"].assign(alt="s")])
    rows = rows.sort_values(["person", "task", "alt"])
    node_shares = [
        compute_store_probability(rows, STORE_EFFECTS | {"1|alt[s]": effect}, 4).mean(axis=0)
        for effect in STORE_SD["1|alt"] * NORMAL_NODES
    ]
    scenario = fit.scenario(add={"s": "p"}, draws=256)
    np.testing.assert_allclose(scenario.shares["share"], NORMAL_WEIGHTS @ node_shares, atol=3e-4)
    assert scenario.shares.loc["s", "upper"] > 2 * scenario.shares.loc["s", "lower"]

    # A further new level, whose share is 0, must not change the draws of the first.
    overpriced = cz.NewAlternative(like="p", attributes={"price": 100.0})
    other = fit.scenario(add={"a": overpriced, "s": "p"}, draws=256)
    np.testing.assert_allclose(other.against(scenario).draws["change"], 0, atol=1e-12)


def test_a_new_store_is_integrated_over():
    fit = get_store_fit()
    market = pd.DataFrame({"alt": list("pqr"), "price": [1.0, 2, 3], "quality": 0.0, "store": 7})

    def integrate_shares(table):
        slopes = STORE_SD["price|store"] * NORMAL_NODES
        effects = (STORE_EFFECTS | {"price|store[7]": slope} for slope in slopes)
        return NORMAL_WEIGHTS @ [compute_store_probability(table, values)[0] for values in effects]

    shares = integrate_shares(market)
    np.testing.assert_allclose(fit.scenario(market, draws=256).shares["share"], shares, atol=3e-4)

    changed = integrate_shares(change_price(market, "q", lambda price: price * (1 + 1e-6)))
    elasticities = fit.elasticities("price", market, draws=256).sel(wrt="q")
    share_draws = fit.scenario(market, draws=256).draws["share"].to_numpy()
    derivatives = (elasticities.to_numpy() * share_draws).mean(axis=0)
    np.testing.assert_allclose(derivatives, (changed - shares) / 1e-6, atol=1e-3)


def test_a_copy_has_the_regional_constants_of_its_template_and_its_own_item_effect():
    model = cz.MNL("price + (alt | store) + (1 | alt)")
    params = {"coef": [-1.0], "group_sd": [1, 1, 1e-9], "group_effect": np.linspace(-1, 1, 9)}
    params["group_effect"][-3:] = [0, np.log(2), 0]
    fit = make_constant_fit(model, read_store_table(TABLE), params, 20)
    shares = fit.scenario(add={"s": "q"}).shares["share"]
    assert shares["q"] == pytest.approx(2 * shares["s"])

    stated = cz.NewAlternative(like="q", constant=np.log(2))
    shares = fit.scenario(add={"s": stated}).shares["share"]
    assert shares["q"] == pytest.approx(shares["s"])


def test_a_grouping_column_is_required_and_has_no_derivative():
    fit = get_store_fit()
    with pytest.raises(ValueError, match="'store' defines the levels of a group term"):
        fit.elasticities("store")
    moved = fit.scenario(change={"store": 1}, draws=20).shares["share"]
    expected = compute_store_probability(TABLE.assign(store=1)).mean(axis=0)
    np.testing.assert_allclose(moved, expected)
    with pytest.raises(ValueError, match="Unknown column 'store'"):
        fit.predict(read_store_table(TABLE.drop(columns="store")))
