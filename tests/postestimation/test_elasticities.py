"""Elasticities, against closed forms, finite differences and the reference likelihoods."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.support.case_estimates import (
    FITTED_PERSON_COUNT,
    get_cached_estimate,
    get_param_arrays,
    get_temperature,
    simulate_population_probabilities,
)
from tests.support.commute_estimates import compute_utilities, get_cached_mnl, get_commute_table
from tests.support.decision_data import FEW_DRAWS, get_coef
from tests.support.model_cases import CASES, make_choice_sets

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_logit_elasticities(probability, log_derivative):
    """Return aggregate elasticities with shape (alt, wrt), from arrays of shape (task, alt).

    `log_derivative` is the derivative of the utility with respect to the attribute's logarithm.
    """
    task_elasticities = log_derivative[:, None] * (np.eye(3) - probability[:, None])
    weighted_sum = (probability[..., None] * task_elasticities).sum(axis=0)
    return weighted_sum / probability.sum(axis=0)[:, None]


def test_elasticities_match_mnl_closed_form():
    estimate = get_cached_mnl()
    table = get_commute_table()
    coef = get_coef(estimate)
    probability = softmax(compute_utilities(coef, table), axis=1)
    log_derivative = coef["cost"] * table["cost"].to_numpy().reshape(-1, 3)

    actual = estimate.elasticities("cost")

    assert actual.dims == ("alt", "wrt")
    assert list(actual["wrt"]) == ["bus", "car", "rail"]
    assert np.allclose(actual, compute_logit_elasticities(probability, log_derivative), rtol=1e-5)
    assert ((actual["lower"] < actual) & (actual < actual["upper"])).all()
    assert estimate.elasticities("cost", wrt="car").equals(actual.sel(wrt=["car"]))


def test_elasticities_differentiate_logs_and_interactions():
    estimate = get_cached_mnl("alt + time + np.log(cost) + cost:income")
    table = get_commute_table()
    coef = get_coef(estimate)
    probability = estimate.predict()["probability"].to_numpy().reshape(-1, 3)
    log_derivative = coef["np.log(cost)"] + coef["cost:income"] * table["cost"] * table["income"]

    actual = estimate.elasticities("cost", **FEW_DRAWS)

    expected = compute_logit_elasticities(probability, log_derivative.to_numpy().reshape(-1, 3))
    assert np.allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_shares_and_elasticities_match_reference_probabilities(name):
    case = CASES[name]
    estimate = get_cached_estimate(name)
    params = get_param_arrays(estimate)
    temperature = get_temperature(estimate)
    market = make_choice_sets(case.is_binary, 1, 1, np.random.default_rng(3))
    perturbed_market = market.assign(a=market["a"] * np.where(market.index == 0, 1.001, 1))
    baseline, perturbed = (
        simulate_population_probabilities(
            case, params, frame, np.random.default_rng(0), 600, FITTED_PERSON_COUNT, temperature
        )
        for frame in (market, perturbed_market)
    )
    derivatives = (perturbed - baseline) / np.log(1.001)
    data = case.read_data(market)
    alts = [0] if case.is_binary else [*"pqrst", "none"][: baseline.shape[1]]

    shares = estimate.scenario(data, **FEW_DRAWS).shares["share"][alts]
    elasticities = estimate.elasticities("a", data, **FEW_DRAWS).sel(alt=alts)[:, 0]

    tolerance_per_sd = 4 / np.sqrt(len(baseline))
    share_tolerance = tolerance_per_sd * baseline.std(axis=0) + 1e-12
    assert (abs(shares - baseline.mean(axis=0)) <= share_tolerance).all()
    derivative_error = abs(elasticities * shares.to_numpy() - derivatives.mean(axis=0))
    tolerance = tolerance_per_sd * derivatives.std(axis=0) + 2e-3 * abs(derivatives).max()
    assert (derivative_error <= tolerance).all()


def test_person_covariate_changes_on_all_rows_and_centering_has_no_effect():
    estimate = get_cached_mnl("alt + time + cost + alt:income")
    scenario = estimate.scenario(change={"income": lambda income: income * 1.0001}, **FEW_DRAWS)

    actual = estimate.elasticities("income", **FEW_DRAWS).sel(wrt="all")

    expected = scenario.shares["change"] / scenario.shares["baseline"] / 1e-4
    assert np.allclose(actual, expected, rtol=1e-3)

    uncentered = get_cached_mnl("time + cost + cost:income").importance(**FEW_DRAWS)
    centered = get_cached_mnl("time + cost + cost:center(income)").importance(**FEW_DRAWS)
    assert list(uncentered.index) == ["time", "cost"]
    assert np.allclose(uncentered["importance"], centered["importance"], rtol=1e-4)
