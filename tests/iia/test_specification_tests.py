"""Hausman-McFadden and Small-Hsiao tests, compared with NumPy and with R's mlogit."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

import choicezoo as cz
from tests.support.iia_data import read_long_table, simulate_nested_logit
from tests.support.reference_cases import REFERENCE_CASES, read_travelmode


def test_hausman_mcfadden_and_small_hsiao_match_numpy():
    data = simulate_nested_logit(800, np.random.default_rng(3), 0.4, alternative_count=4)
    x = data.to_frame()["x"].to_numpy().reshape(-1, 4)
    y = data.to_frame()["y"].to_numpy().reshape(-1, 4)

    # With first_alt=1, these functions use the restricted choice set without alternative 0.
    def compute_loglik(coef, weights, first_alt):
        log_probabilities = log_softmax(coef * x[:, first_alt:], axis=1)
        return weights @ (y[:, first_alt:] * log_probabilities).sum(axis=1)

    def estimate_coef(weights, first_alt=0):
        optimum = minimize(lambda coef: -compute_loglik(coef, weights, first_alt), [1.0], tol=1e-9)
        return optimum.x.item()

    def compute_variance(coef, weights, first_alt=0):
        attribute = x[:, first_alt:]
        probabilities = softmax(coef * attribute, axis=1)
        mean = np.vecdot(probabilities, attribute)
        return 1 / (weights @ (np.vecdot(probabilities, attribute**2) - mean**2))

    unit_weights = np.ones(len(x))
    full_coef = estimate_coef(unit_weights)
    full_variance = compute_variance(full_coef, unit_weights)
    restricted_coef = estimate_coef(unit_weights, 1)
    restricted_variances = {
        "statistic": compute_variance(restricted_coef, 1 - y[:, 0], 1),
        "corrected": compute_variance(full_coef, 1 - softmax(full_coef * x, axis=1)[:, 0], 1),
    }
    for column, restricted_variance in restricted_variances.items():
        actual = cz.iia.hausman_mcfadden(data, "x", drop=0)[column].item()
        expected = (restricted_coef - full_coef) ** 2 / (restricted_variance - full_variance)
        assert actual == pytest.approx(expected, rel=1e-4)

    second_half = np.random.default_rng(0).binomial(1, 0.5, len(x))
    first_coef = estimate_coef(1 - second_half)
    second_coef = estimate_coef(second_half)
    combined_coef = first_coef / np.sqrt(2) + (1 - 1 / np.sqrt(2)) * second_coef
    max_loglik = compute_loglik(estimate_coef(second_half, 1), second_half, 1)
    expected = 2 * (max_loglik - compute_loglik(combined_coef, second_half, 1))
    actual = cz.iia.small_hsiao(data, "x", drop=0)["statistic"].item()
    assert actual == pytest.approx(expected, rel=1e-4)


def test_hausman_mcfadden_has_nominal_size_in_small_samples():
    rng = np.random.default_rng(0)
    sample_count = 300
    samples = (simulate_nested_logit(200, rng, 1, alternative_count=4) for _ in range(sample_count))

    rate = np.mean([cz.iia.hausman_mcfadden(data, "alt + x", drop=0).rate for data in samples])

    assert rate == pytest.approx(0.05, abs=3 * np.sqrt(0.05 * 0.95 / sample_count))


def test_hausman_mcfadden_drops_alternatives():
    data = simulate_nested_logit(2000, np.random.default_rng(4), 0.3)

    result = cz.iia.hausman_mcfadden(data, "alt + x")

    assert result.rejected
    assert result["dropped"].tolist() == list(range(5))
    assert cz.iia.hausman_mcfadden(data, "alt + x", drop=[3, 4])["df"].item() == 3

    # The statistics are invariant to the base alternative and to the units of x.
    table = data.to_frame()
    transformed_data = read_long_table(table.assign(alt=9 - table["alt"], x=table["x"] * 1e4))
    actual = cz.iia.hausman_mcfadden(transformed_data, "alt + x")["statistic"][::-1]
    assert actual.tolist() == pytest.approx(result["statistic"].tolist(), rel=1e-3)

    for message, utility, drop in [
        ("must agree", "alt", 0),
        ("no choice between others", "x", [0, 1, 2, 3]),
        ("Unknown alternative 7", "x", 7),
    ]:
        with pytest.raises(ValueError, match=message):
            cz.iia.hausman_mcfadden(data, utility, drop=drop)


def test_hausman_mcfadden_matches_mlogit_on_travelmode(reference_data):
    utility = REFERENCE_CASES["travelmode_mnl"][1].utility
    data = read_travelmode(reference_data)

    (row,) = cz.iia.hausman_mcfadden(data, utility, drop="air").itertuples()

    assert row.statistic == pytest.approx(33.337, abs=0.0005)
    assert row.df == 4
