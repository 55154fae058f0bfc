"""Variational EM for a low-rank covariance, and the choice between it and a full matrix."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit, logsumexp

import choicezoo as cz
from choicezoo.estimation.low_rank.factor_analysis import (
    FactorCovariance,
    ScoreMoments,
    update_factor_covariance,
)
from choicezoo.serialization.migrations import migrate_manifest
from tests.support.low_rank_data import compute_covariance, simulate_low_rank_picks

pytestmark = pytest.mark.xdist_group("low_rank_estimate")


@cache
def estimate_study():
    study = simulate_low_rank_picks(400, 150, 12, 2)
    model = cz.MixedLogit(study.utility, correlated=True, rank=2)
    return study, model.estimate(study.data, random_seed=0)


def test_m_step_solves_factor_analysis_with_known_noise():
    rng = np.random.default_rng(0)
    truth = FactorCovariance(rng.uniform(0.5, 1, 8), rng.normal(size=(8, 2)))
    start = FactorCovariance(np.ones(8), np.zeros((8, 2)))
    noise_covariance = np.cov(rng.normal(size=(8, 30)))
    information = np.linalg.inv(start.to_matrix() + noise_covariance)
    score_products = information @ (truth.to_matrix() + noise_covariance) @ information
    moments = ScoreMoments(information, score_products, np.diag(information) ** 2, 1e9)

    result, _ = update_factor_covariance(start, moments, np.ones(8, bool), 1.0)
    np.testing.assert_allclose(result.to_matrix(), truth.to_matrix(), atol=0.01)


def test_estimate_recovers_the_covariance():
    study, estimate = estimate_study()
    assert estimate.notes == () and estimate.se is None

    # Standard errors of the moments of coefficients that are observed with the choices' noise.
    person_count = len(estimate.persons())
    total = study.covariance + np.linalg.inv(study.information)
    variance = np.diag(total)
    mean_z = (estimate.params["coef"].to_numpy() - study.mean) / np.sqrt(variance / person_count)
    covariance_se = np.sqrt((np.outer(variance, variance) + total**2) / person_count)
    covariance_z = (compute_covariance(estimate.params) - study.covariance) / covariance_se
    assert abs(mean_z).max() < 3.5
    assert abs(covariance_z).max() < 4 and np.sqrt(np.mean(covariance_z**2)) < 1.3


def test_loglik_matches_integration_over_the_population():
    study = simulate_low_rank_picks(60, 25, 4, 1)
    estimate = cz.MixedLogit(study.utility, correlated=True, rank=1).estimate(
        study.data, random_seed=0, draws=2048
    )
    table = study.data.to_frame().sort_values(["person", "item"])
    terms = np.column_stack([np.ones(25), table[["x1", "x2", "x3"]][:25]])
    picked = table["picked"].to_numpy(float).reshape(60, 25)
    coef = np.random.default_rng(0).multivariate_normal(
        estimate.params["coef"], compute_covariance(estimate.params), 100_000
    )
    utility = terms @ coef.T
    loglik = picked @ log_expit(utility) + (1 - picked) @ log_expit(-utility)
    expected = (logsumexp(loglik, axis=1) - np.log(len(coef))).sum()
    assert estimate.loglik == pytest.approx(expected, abs=0.3)  # the Monte Carlo SE is about 0.07
    assert estimate.aic == pytest.approx(2 * (4 + 4 + 4) - 2 * estimate.loglik)


def test_estimate_recovers_other_distributions_and_covariates():
    study = simulate_low_rank_picks(400, 150, 7, 1)
    random = {"*": "normal", "x1": "-lognormal", "x2": "fixed", "x3": "uniform"}
    model = cz.MixedLogit(study.utility, random, True, rank=1, covariates={"x4": "age"})
    loadings = np.array([0.7, 0.6, 0, 0, -0.7, 0.6, 0.5])
    params = {
        "coef": [-0.5, -1.0, 0.5, 0.3, -0.4, 0.2, 0.0],
        "coef_sd": [0.7, 0.5, 0, 0.6, 0.7, 0.7, 0.7],
        "coef_corr": np.outer(loadings, loadings) + np.diag(1 - loadings**2),
        "coef_shift": {"x4": [0.5]},
    }
    estimate = model.estimate(model.simulate(study.data, params, random_seed=0), random_seed=0)

    # The standard errors are about 0.04 for a moment, and 0.06 for a correlation.
    for name, tolerance in {"coef": 0.14, "coef_sd": 0.14, "coef_corr": 0.2}.items():
        np.testing.assert_allclose(estimate.params[name], params[name], atol=tolerance)
    assert estimate.params["coef_shift"][4, 0] == pytest.approx(0.5, abs=0.14)
    assert (estimate.params["coef_corr"][2:4] == np.eye(7)[2:4]).all()


def test_estimate_recovers_item_effects_with_the_covariance():
    study = simulate_low_rank_picks(300, 100, 6, 1, item_sd=0.8)
    model = cz.MixedLogit(study.utility + " + (1 | item)", correlated=True, rank=1)
    estimate = model.estimate(study.data, random_seed=0)
    assert estimate.notes == ()
    assert estimate.params["group_sd"].item() == pytest.approx(study.item_effects.std(), abs=0.06)
    assert np.corrcoef(estimate.params["group_effect"], study.item_effects)[0, 1] > 0.9

    total = study.covariance + np.linalg.inv(study.information)
    covariance_se = np.sqrt((np.outer(np.diag(total), np.diag(total)) + total**2) / 300)
    assert (abs(compute_covariance(estimate.params) - study.covariance) < 4 * covariance_se).all()


def test_saved_estimate_keeps_its_rank_and_predictions(tmp_path):
    _, estimate = estimate_study()
    estimate.save(tmp_path / "estimate.nc")
    loaded = cz.load(tmp_path / "estimate.nc")
    assert loaded.model.rank == 2
    assert not loaded.summary().index.str.startswith("coef_corr").any()
    pd.testing.assert_frame_equal(loaded.summary(), estimate.summary())
    pd.testing.assert_series_equal(loaded.score(), estimate.score())


@pytest.mark.parametrize(
    ("term_count", "arguments", "expected_rank"),
    [
        (40, {}, None),
        (41, {}, 5),
        (41, {"rank": "full"}, None),
        (41, {"priors": {"coef_corr": 2}}, None),
        (41, {"random": {"*": "normal", "x1": "uniform"}}, None),
    ],
)
def test_default_rank_depends_on_the_correlated_terms(term_count, arguments, expected_rank):
    study = simulate_low_rank_picks(2, 100, term_count, 1)
    problem = cz.MixedLogit(study.utility, correlated=True, **arguments)._create_problem(study.data)
    assert problem.parameter_specs["coef_corr"].rank == expected_rank
    assert problem.model.rank == arguments.get("rank", expected_rank)


def test_file_without_a_rank_keeps_its_full_matrix():
    manifest = {
        "model": "MixedLogit",
        "arguments": {"correlated": True},
        "layout": {"terms": range(41)},
    }
    assert migrate_manifest(manifest, 4)["arguments"]["rank"] == "full"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 2, "correlated": False}, "rank=2 needs correlated=True"),
        ({"rank": 0}, "rank= must be an integer of 1 or more"),
        ({"rank": "low"}, "rank= must be an integer or 'full'"),
        ({"rank": 2, "priors": {"coef_corr": 2}}, "applies only to a full matrix"),
        ({"rank": 4}, "below the number of correlated terms, which is 4"),
    ],
)
def test_invalid_rank_is_rejected(arguments, message):
    study = simulate_low_rank_picks(2, 30, 4, 1)
    with pytest.raises(ValueError, match=message):
        cz.MixedLogit(study.utility, **{"correlated": True} | arguments).check(study.data)
