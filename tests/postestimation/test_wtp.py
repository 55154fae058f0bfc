"""Willingness to pay, against closed forms, the delta method and simulated populations."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax

from tests.support import numpy_likelihoods
from tests.support.case_estimates import FITTED_PERSON_COUNT, get_cached_estimate, get_param_arrays
from tests.support.commute_estimates import get_cached_mnl
from tests.support.decision_data import FEW_DRAWS, get_coef
from tests.support.model_cases import CASES, simulate_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_wtp_intervals_match_delta_method():
    """In WTP space, the ratio is a parameter, so its standard error is the reference."""
    wtp_space_estimate = get_cached_mnl(wtp_space="cost")
    expected_median = wtp_space_estimate.summary().loc["coef[time]", "estimate"]

    for se_kind in ("hessian", "clustered"):
        se = wtp_space_estimate.summary(se_kind).loc["coef[time]", "se"]
        expected_width = 2 * stats.norm.ppf(0.945) * se
        for estimate in (get_cached_mnl(), wtp_space_estimate):
            # Sobol points are balanced only in blocks whose size is a power of 2.
            row = estimate.with_se(se_kind).wtp("cost", draws=1024).loc["time"]
            assert row["median"] == pytest.approx(expected_median, rel=1e-5)
            assert row["upper"] - row["lower"] == pytest.approx(expected_width, rel=0.05)


def test_wtp_uses_derivative_of_formula_in_price():
    rescaled_wtp = get_cached_mnl("alt + time + I(cost / 100)").wtp("cost")
    assert np.allclose(rescaled_wtp, get_cached_mnl().wtp("cost"), rtol=1e-4)

    estimate = get_cached_mnl("time + cost + cost:income")
    coef = get_coef(estimate)
    wtp_by_income = -coef["time"] / (coef["cost"] + coef["cost:income"] * np.arange(1, 5))
    person_wtp = estimate.wtp("cost", by="person", draws=1000)["median"].xs("time", level="term")
    assert np.allclose(person_wtp, wtp_by_income[person_wtp.index % 4], rtol=0.01)
    quantiles = estimate.wtp("cost").loc["time", ["q10", "q90"]]
    assert np.allclose(quantiles, [wtp_by_income.min(), wtp_by_income.max()], rtol=1e-5)


def simulate_population(case, params, person_count):
    """Return coefficients of shape (person, component, term), and the components' weights."""
    person_ids = list(np.arange(person_count) % FITTED_PERSON_COUNT)
    rng = np.random.default_rng(0)
    person_params = case.resolve_params(params, person_ids, rng, FITTED_PERSON_COUNT)
    coef = person_params.get("person_coef", person_params["coef"])
    coef = np.broadcast_to(coef, (person_count, *params["coef"].shape))
    coef = coef.reshape(person_count, -1, len(case.terms))

    if "person_logits" not in person_params:
        weights = np.broadcast_to(params.get("share", np.ones(coef.shape[1])), coef.shape[:2])
    elif case.kind == "tastes":
        membership = expit(person_params["person_logits"])
        weights = membership / (1 - np.prod(1 - membership, axis=1, keepdims=True))
    else:
        weights = softmax(person_params["person_logits"], axis=1)
    return coef, weights


def assert_is_quantile(quantile, level, values, weights):
    """Assert that `level` is between the CDF's limits at `quantile`, within 4 standard errors."""
    margin = 1e-9 * abs(quantile) if np.isfinite(quantile) else 0
    left_limit = np.average(values < quantile - margin, weights=weights)
    right_limit = np.average(values <= quantile + margin, weights=weights)
    tolerance = 4 * 0.5 / np.sqrt(len(values))
    assert left_limit - tolerance <= level <= right_limit + tolerance


@pytest.mark.parametrize("name", CASES)
def test_wtp_and_spread_match_quantiles_of_simulated_population(name):
    estimate = get_cached_estimate(name)
    coef, weights = simulate_population(CASES[name], get_param_arrays(estimate), 30_000)
    attribute_coef = coef[..., -3]
    price_coef = coef[..., -2]
    with np.errstate(all="ignore"):
        # Subtraction maps a censored price coefficient to +0, whereas negation would give -0.
        ratios = attribute_coef / (0 - price_coef)

    wtp = estimate.wtp("b", **FEW_DRAWS).loc["a"]
    coef_quantiles = estimate.spread(**FEW_DRAWS).loc["a"]
    person_wtp = estimate.wtp("b", by="person", **FEW_DRAWS)

    for row, values in ((wtp, ratios), (coef_quantiles, attribute_coef)):
        for column, level in {"q10": 0.1, "median": 0.5, "q75": 0.75}.items():
            assert_is_quantile(row.get(column, row["median"]), level, values, weights)
    wrong_sign_fraction = np.average(price_coef >= 0, weights=weights)
    assert wtp["wrong_sign"] == pytest.approx(wrong_sign_fraction, abs=0.012)
    assert person_wtp.index.levshape[0] == FITTED_PERSON_COUNT
    assert not person_wtp["median"].isna().any()


def test_wtp_by_person_and_segment_matches_conditional_distributions():
    case = CASES["mixed"]
    frame = simulate_table(case, 40, 8, seed=5)
    estimate = case.create_model().estimate(case.read_data(frame), random_seed=0, draws=4096)
    nodes = stats.norm.ppf((np.arange(200) + 0.5) / 200)
    grid = np.array([[a, 0, c] for a in nodes for c in nodes])
    coef = estimate.params["coef"].to_numpy() + estimate.params["coef_sd"].to_numpy() * grid
    node_wtp = -coef[:, 0] / coef[:, 1]

    person_wtp = estimate.wtp("b", by="person")

    for person, tasks in enumerate(numpy_likelihoods.group_tasks_by_person(frame, case.terms)[:5]):
        node_logliks = sum(
            numpy_likelihoods.log_softmax(x @ coef.T, axis=0)[chosen] for x, _, chosen, _ in tasks
        )
        posterior = softmax(node_logliks)
        levels = [posterior[node_wtp <= quantile].sum() for quantile in person_wtp.loc[person, "a"]]
        assert np.allclose(levels, [0.5, 0.055, 0.945], atol=0.03)

    latent_estimate = get_cached_estimate("latent")
    segment_coef = latent_estimate.params["coef"]
    segment_wtp = latent_estimate.wtp("b", by="segment")["median"].xs("a", level="term")
    assert np.allclose(segment_wtp, -segment_coef.sel(term="a") / segment_coef.sel(term="b"))


def test_wtp_uses_alternative_specific_price_coefficients():
    estimate = get_cached_mnl("alt + alt:time + alt:cost")
    coef = get_coef(estimate)

    actual = estimate.wtp("cost", **FEW_DRAWS)["median"]

    for mode in ("bus", "car", "rail"):
        expected = -coef[f"alt[{mode}]:time"] / coef[f"alt[{mode}]:cost"]
        assert actual[f"alt[{mode}]:time"] == pytest.approx(expected)
