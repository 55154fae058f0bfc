"""Counterfactual shares, diversion and consumer surplus, against closed forms and identities."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.special import logsumexp, softmax

import choicezoo as cz
from tests.support import numpy_likelihoods
from tests.support.case_estimates import get_cached_estimate
from tests.support.commute_estimates import (
    compute_utilities,
    get_cached_mnl,
    get_commute_table,
    read_commutes,
)
from tests.support.decision_data import FEW_DRAWS, get_coef
from tests.support.model_cases import CASES, NESTS, make_choice_sets, read_data, simulate_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def replace_params(estimate, **new_params):
    """Return a copy of `estimate` with other parameter values and without a covariance."""
    point_estimate = estimate._point_estimate
    params = point_estimate.params | {
        name: np.array(value, float) for name, value in new_params.items()
    }
    conditional_parameters = point_estimate.conditional_parameters._replace(
        structural_parameters=estimate._problem.distribution_factory(params).structural_parameters
    )
    point_estimate = replace(
        point_estimate,
        params=params,
        conditional_parameters=conditional_parameters,
        covariance_factor=None,
    )
    return cz.Estimate(estimate._problem, point_estimate)


@pytest.mark.parametrize("wtp_space", [None, "cost"])
def test_surplus_and_wtp_match_mnl_closed_forms(wtp_space):
    estimate = get_cached_mnl(wtp_space=wtp_space)
    coef = get_coef(get_cached_mnl())
    table = get_commute_table()
    changed_table = table.assign(cost=table["cost"].mask(table["mode"] == "car", 7.0))
    baseline_utility = compute_utilities(coef, table)
    changed_utility = compute_utilities(coef, changed_table)
    logsum_change = (
        logsumexp(changed_utility, axis=1) - logsumexp(baseline_utility, axis=1)
    ).mean()

    scenario = estimate.scenario(change={"cost": {"car": 7}}, price=None if wtp_space else "cost")
    wtp = estimate.wtp("cost")

    assert estimate.loglik == pytest.approx(get_cached_mnl().loglik, abs=1e-8)
    expected_surplus = [logsum_change, logsum_change / -coef["cost"]]
    assert np.allclose(scenario.surplus["change"][:2], expected_surplus, rtol=1e-5)
    expected_shares = softmax(changed_utility, axis=1).mean(axis=0)
    assert np.allclose(scenario.shares["share"], expected_shares, rtol=1e-5)
    assert scenario.surplus["p_rise"].eq(0).all()
    assert list(scenario.shares["p_rise"]) == [1, 0, 1]
    assert np.allclose(wtp["median"], -coef.drop("cost") / coef["cost"], rtol=1e-5)
    assert list(wtp) == ["median", "lower", "upper", "wrong_sign"]


def test_surplus_with_log_price_matches_compensating_variation():
    """The reference is the uniform rebate that restores the log-sum of the baseline."""
    estimate = get_cached_mnl("alt + time + np.log(cost)")
    coef = estimate.params["coef"].to_numpy()
    market = get_commute_table().head(3).assign(cost=4.0)

    def compute_logsum(cost):
        return logsumexp(np.append(0, coef[:2]) + coef[2] * market["time"] + coef[3] * np.log(cost))

    expected = optimize.brentq(
        lambda amount: compute_logsum(4.4 + amount) - compute_logsum(4.0), -1, 1
    )

    scenario = estimate.scenario(
        market, change={"cost": lambda cost: cost * 1.1}, price="cost", **FEW_DRAWS
    )

    assert scenario.surplus.loc["mean", "change"] == pytest.approx(expected, rel=0.1**2)


def test_scenario_splits_share_of_duplicate_only_at_low_dissimilarity():
    market = get_commute_table().head(3)
    model = cz.NestedLogit("alt + time + cost", {"public": ["bus", "rail"]})
    nested_estimate = replace_params(
        model.estimate(read_commutes()), dissimilarity=[1e-4], coef=[0.5, -3, -0.02, -0.1]
    )

    shares = nested_estimate.scenario(market, add={"blue bus": "bus"}, **FEW_DRAWS).shares

    bus_share = shares.loc["bus", "baseline"]
    assert 0.2 < bus_share < 0.8
    assert shares["lower"].isna().all()
    assert np.allclose(shares["share"][["bus", "blue bus"]], bus_share / 2, atol=1e-4)
    assert shares.loc["car", "change"] == pytest.approx(0, abs=1e-4)

    unnested_bus = cz.NewAlternative(like="bus", nest="alone")
    for estimate, alternative in ((nested_estimate, unnested_bus), (get_cached_mnl(), "bus")):
        shares = estimate.scenario(market, add={"blue bus": alternative}, **FEW_DRAWS).shares
        bus_share = shares.loc["bus", "baseline"]
        assert np.allclose(shares["share"][["bus", "blue bus"]], bus_share / (1 + bus_share))


def test_new_alternative_uses_specified_constant_and_nest():
    data = read_data(simulate_table(CASES["nested"], 60, 10, 0), False)
    estimate = cz.NestedLogit("alt + a + b", NESTS).estimate(data)
    coef = estimate.params["coef"].to_numpy()
    market = make_choice_sets(False, 1, 1, np.random.default_rng(0))
    new_row = pd.DataFrame({"person": [0], "task": 0, "alt": "new", "a": 1, "b": 2})
    extended_market = pd.concat([market, new_row])
    specification = {"attributes": {"a": 1, "b": 2}, "constant": 0.3}

    utility = np.append(0, coef[:4]) + market[["a", "b"]].to_numpy() @ coef[4:]
    expected_logp = numpy_likelihoods.compute_nested_logp(
        utility=np.append(utility, 0.3 + coef[4:] @ [1, 2]),
        alts=[*"pqrst", "new"],
        nests=[["p", "r"], ["q", "s", "new"]],
        dissimilarity=estimate.params["dissimilarity"].to_numpy(),
    )
    for frame, alternative in (
        (market, cz.NewAlternative(**specification, nest="even")),
        (market, cz.NewAlternative(**specification, like="s")),
        (extended_market, cz.NewAlternative(constant=0.3, nest="even")),
    ):
        scenario = estimate.scenario(frame, add={"new": alternative}, **FEW_DRAWS)
        assert np.allclose(scenario.shares["share"], np.exp(expected_logp))

    with pytest.raises(ValueError, match=r"'new' is new.*constant or nest"):
        estimate.scenario(extended_market)
    incomplete_alternative = cz.NewAlternative(attributes={"a": 1}, constant=0, nest="odd")
    with pytest.raises(ValueError, match="lacks the attributes 'b'"):
        estimate.scenario(market, add={"new": incomplete_alternative})


def test_new_alternative_constant_has_summary_scale_and_is_absent_from_baseline():
    table = get_commute_table()
    market = pd.concat([table.head(3), table[2:3].assign(mode="tram")])

    for estimate in (get_cached_mnl(), get_cached_mnl(wtp_space="cost")):
        rail_constant = estimate.params["coef"].sel(term="alt[rail]").item()
        tram = cz.NewAlternative(like="rail", constant=rail_constant)
        shares = estimate.scenario(market, add={"tram": tram}, **FEW_DRAWS).shares
        assert shares.loc["tram", "change"] == pytest.approx(shares.loc["rail", "share"])


@pytest.mark.parametrize("name", CASES)
def test_diversion_sums_to_one_and_surplus_follows_roys_identity(name):
    """By Roy's identity, a small price increase lowers the surplus by the increase times share."""
    case = CASES[name]
    estimate = get_cached_estimate(name)
    data = case.read_data(make_choice_sets(case.is_binary, 4, 3, np.random.default_rng(0)))
    alt = 0 if case.is_binary else "q"

    scenario = estimate.scenario(
        data, change={"b": {alt: lambda price: price + 1e-3}}, price="b", **FEW_DRAWS
    )

    if not case.is_binary:
        assert scenario.shares["share"].sum() == pytest.approx(1)
        assert scenario.diversion["diversion"].sum() == pytest.approx(1)
        assert "q" not in scenario.diversion.index

        removal = estimate.scenario(data, remove=["p", "s"], **FEW_DRAWS)
        assert removal.diversion["diversion"].sum() == pytest.approx(1)
        assert removal.diversion.columns.name == "from p, s"
        assert (removal.diversion["diversion"] > 0).all()
        assert removal.surplus.loc["utility", "change"] < 0

    # In the excluded cases, the marginal utility of money varies within a person or can be 0.
    if case.kind != "tastes" and name != "families-shifted":
        mean_change = scenario.surplus.loc["mean", "change"]
        if name in ("mixed-correlated", "latent", "latent-mixed"):
            assert np.isnan(mean_change)  # the price coefficient takes both signs
        else:
            expected = -1e-3 * scenario.shares.loc[alt, "share"]
            assert mean_change == pytest.approx(expected, rel=2e-3)
    assert scenario.surplus.loc["median", "change"] != 0
    assert "Surplus" in repr(scenario)


def test_scenario_applies_population_weights_and_fitted_covariates():
    estimate = get_cached_mnl("alt + time + cost + cost:income")
    table = get_commute_table()

    actual = estimate.scenario(population_weight="survey", **FEW_DRAWS).shares["share"]

    weighted_probability = estimate.predict()["probability"] * table["survey"]
    total_task_weight = table["survey"].sum() / 3
    assert np.allclose(
        actual, weighted_probability.groupby(table["mode"]).sum() / total_task_weight
    )

    # A market without `income` is averaged over the incomes of the fitted persons.
    market = table.head(3)[["mode", "time", "cost"]]
    shares_by_income = [
        estimate.scenario(market.assign(income=income), **FEW_DRAWS).shares["share"]
        for income in (1, 2, 3, 4)
    ]
    actual = estimate.scenario(market, **FEW_DRAWS).shares["share"]
    assert np.allclose(actual, np.mean(shares_by_income, axis=0))


def test_against_pairs_scenarios_by_draw():
    baseline = get_cached_mnl().scenario(change={"cost": {"bus": 2}}, price="cost")
    scenario = get_cached_mnl().scenario(change={"cost": {"bus": 2.01}}, price="cost")

    comparison = scenario.against(baseline)

    share_change = scenario.draws["share"] - baseline.draws["share"]
    assert np.allclose(comparison.draws["change"], share_change)
    bus = comparison.shares.loc["bus"]
    assert bus["change_upper"] < 0
    assert bus["upper"] - bus["lower"] > 10 * -bus["change_lower"]
    surplus_change = scenario.draws["surplus"] - baseline.draws["surplus"]
    assert np.allclose(comparison.draws["surplus"][:, :2], surplus_change[:, :2])
    with pytest.raises(ValueError, match="one result"):
        baseline.against(get_cached_mnl(wtp_space="cost").scenario())


def test_scenario_reports_missing_constant_in_wtp_space():
    new_alternative = cz.NewAlternative(attributes={"cost": 1, "time": 2})

    with pytest.raises(ValueError, match="no estimate of its constant"):
        get_cached_mnl(wtp_space="cost").scenario(add={"x": new_alternative})
