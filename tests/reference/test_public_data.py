"""Estimates and default posteriors, compared with mlogit, Biogeme, gmnl and bayesm on public data.

Run with `-n0 -s -m ''` to print the differences.
"""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp, softmax

import choicezoo as cz
from choicezoo.cross_validation.pointwise_loglik import CrossValidationUnits
from choicezoo.cross_validation.refit import refit_failed_units
from tests.support.reference_cases import (
    ELECTRICITY_UTILITY,
    REFERENCE_CASES,
    compute_camera_mean_gaps,
    read_electricity,
    read_reference_estimates,
    to_reference_names,
)


def compute_standardized_errors(values, expected):
    """Return the absolute differences from the reference estimates, in their standard errors."""
    return (values - expected["estimate"]).abs() / expected["se"]


def fit_and_check_posterior(name, data_directory):
    """Fit the case `name` with the default options, and assert convergence.

    Return the fit, its posterior means by reference name, and the reference estimates.
    """
    read_data, model = REFERENCE_CASES[name]
    _, expected = read_reference_estimates(data_directory, name)

    fit = model.fit(read_data(data_directory), random_seed=0, progressbar=False)

    means = to_reference_names(fit.idata["posterior"].to_dataset(), expected.index)
    errors = compute_standardized_errors(means, expected)
    summary = fit.summary()
    divergence_count = int(fit.idata["sample_stats"]["diverging"].sum())
    print(
        f"\n{name}: {errors.max():.2f} se ({errors.idxmax()}), R-hat {summary['r_hat'].max():.4f}, "
        f"ESS {summary['ess_bulk'].min():.0f}, {divergence_count} divergences"
    )
    assert summary["r_hat"].max() <= 1.01
    assert summary["ess_bulk"].min() >= 400
    assert not divergence_count
    assert fit.cross_check().passed
    return fit, means, expected


def test_reference_cases_cover_reference_file(reference_data):
    names = json.loads((reference_data / "reference.json").read_text())["cases"]
    expected = {name for name in names if "bayes" not in name and "hausman" not in name}

    assert set(REFERENCE_CASES) == expected


@pytest.mark.parametrize("name", [name for name in REFERENCE_CASES if "mixed" not in name])
def test_estimate_matches_reference(name, reference_data):
    read_data, model = REFERENCE_CASES[name]
    expected_loglik, expected = read_reference_estimates(reference_data, name)

    estimate = model.estimate(read_data(reference_data), random_seed=0)

    actual = to_reference_names(estimate.params, expected.index)
    errors = compute_standardized_errors(actual, expected)
    expected_se = expected.loc[~expected.index.str.contains("share"), "se"]
    se_ratio = to_reference_names(estimate.se, expected_se.index) / expected_se
    if estimate.params.sizes.get("segment") == 2:
        # By the delta method, the logit's standard error is the share's divided by s (1 - s).
        logit_se = float(estimate.se["share"][0] / estimate.params["share"].prod())
        se_ratio["share"] = logit_se / expected["se"]["class2_share_logit"]
    print(
        f"\n{name}: loglik {estimate.loglik - expected_loglik:+.1e}, "
        f"estimates {errors.max():.1e} se, se {abs(se_ratio - 1).max():.3%}"
    )
    assert estimate.loglik == pytest.approx(expected_loglik, abs=0.01)
    assert errors.max() < 0.02
    assert abs(se_ratio - 1).max() < 0.02


@pytest.mark.parametrize("seed", range(1, 6))
def test_estimate_three_segments_reaches_best_optimum(seed, reference_data):
    read_data, model = REFERENCE_CASES["electricity_latent_class_3"]

    estimate = model.estimate(read_data(reference_data), random_seed=seed)

    assert estimate.loglik == pytest.approx(-4298.03, abs=0.01)


def test_estimate_mixed_logit_matches_reference(reference_data):
    """The reference is also simulated, and varies by 0.7 standard errors with its draw count."""
    read_data, model = REFERENCE_CASES["electricity_mixed"]
    _, expected = read_reference_estimates(reference_data, "electricity_mixed")

    estimate = model.estimate(read_data(reference_data), random_seed=0)

    actual = to_reference_names(estimate.params, expected.index)
    assert compute_standardized_errors(actual, expected).max() < 1
    assert estimate.loglik == pytest.approx(-3879.8, abs=2)


@pytest.mark.parametrize(
    "name", ["swissmetro_mnl", pytest.param("swissmetro_nested", marks=pytest.mark.slow)]
)
def test_fit_matches_reference(name, reference_data):
    _, means, expected = fit_and_check_posterior(name, reference_data)

    assert ((means - expected["estimate"]).abs() < 0.5 * expected["se"]).all()


@pytest.mark.slow
def test_fit_mixed_logit_and_loo_match_reference(reference_data):
    """The maximum log-likelihood is -3879.8, and elpd is lower by about 1 per parameter."""
    fit, means, expected = fit_and_check_posterior("electricity_mixed", reference_data)
    assert ((means - expected["estimate"]).abs() < expected["se"]).all()

    loo = fit.loo("person")

    print(loo, f"\nMaximum initial Pareto k: {loo.influence_pareto_k.max().item():.2f}")
    assert loo.elpd == pytest.approx(-3879.8 - 12, abs=3)
    assert (loo.influence_pareto_k > 0.7).mean() < 0.01


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
def test_fit_camera_matches_bayesm(reference_data):
    """bayesm has a different prior, the inverse Wishart. Short chains suffice for the means."""
    read_data, mnl = REFERENCE_CASES["camera_mnl"]
    model = cz.MixedLogit(mnl.utility, correlated=True)
    data = read_data(reference_data)

    fit = model.fit(data, draws=500, chains=2, random_seed=0, progressbar=False)

    assert compute_camera_mean_gaps(fit, reference_data).max() < 1.5
    assert fit.diagnose().loc["prior", "passed"]  # LKJ with eta=2 has a sensitivity of 0.27


@pytest.mark.slow
def test_fit_two_segments_matches_importance_sampling(reference_data):
    """The reference is the same posterior, integrated in NumPy.

    The likelihood is skewed: even under a flat prior, one posterior mean is 0.7 standard errors
    from the maximum likelihood estimate.
    """
    fit, means, reference = fit_and_check_posterior("electricity_latent_class_2", reference_data)

    table = pd.read_csv(reference_data / "electricity.csv").sort_values(["id", "chid", "alt"])
    x = table[ELECTRICITY_UTILITY.split(" + ")].to_numpy(float).reshape(-1, 4, 6)
    is_chosen = table["choice"].to_numpy(bool).reshape(-1, 4)
    person_offsets = np.unique(table["id"].to_numpy()[::4], return_index=True)[1]
    gram = np.cov((x - x.mean(axis=1, keepdims=True)).reshape(-1, 6).T, bias=True)
    differences = (x - x[is_chosen][:, None]).reshape(-1, 6)

    def compute_log_density(theta):
        coef = theta[:, :12].reshape(-1, 6)
        log_share = log_softmax(theta[:, 12:] * [0, 1], axis=1)
        odds = np.exp(differences @ coef.T).reshape(len(is_chosen), 4, -1)
        task_loglik = -np.log(odds.sum(axis=1))
        person_loglik = np.add.reduceat(task_loglik, person_offsets)
        person_loglik = person_loglik.reshape(len(person_offsets), -1, 2)
        loglik = logsumexp(person_loglik + log_share, axis=2).sum(axis=0)
        log_prior = 2 * log_share - np.vecdot(coef, coef @ gram).reshape(-1, 2) / (2 * 5**2)
        return loglik + log_prior.sum(axis=1)

    # Fitting the heavy-tailed proposal to the draws affects only the reference's variance.
    posterior = fit.idata["posterior"]
    share = posterior["share"].to_numpy().reshape(-1, 2)
    draws = np.column_stack(
        [posterior["coef"].to_numpy().reshape(-1, 12), np.log(share[:, 1] / share[:, 0])]
    )
    proposal = stats.multivariate_t(draws.mean(axis=0), 1.2 * np.cov(draws.T), df=8, seed=0)
    theta = proposal.rvs(12_000)
    log_density = np.concatenate([compute_log_density(batch) for batch in np.split(theta, 120)])
    weight = softmax(log_density - proposal.logpdf(theta))
    expected = weight @ theta

    importance_variance = weight**2 @ (theta - expected) ** 2
    mcmc_variance = draws.var(axis=0) / fit.summary()["ess_bulk"].min()
    print(f"importance sampling: {compute_standardized_errors(expected, reference).max():.2f} se")
    assert (abs(means - expected) < 4 * np.sqrt(importance_variance + mcmc_variance)).all()


def test_refit_three_segments_avoids_secondary_optimum(reference_data):
    """That optimum has little mass, but it dominates if these 13 tasks are held out together."""
    data = read_electricity(reference_data)
    model = cz.LatentClass(ELECTRICITY_UTILITY, 3)
    fit = model.fit(data, chains=2, draws=500, random_seed=0, progressbar=False)
    tasks = np.array([0, 205, 302, 454, 815, 1064, 1591, 2060, 2179, 2259, 2324, 2528, 2598])
    units = CrossValidationUnits(fit._problem, "task")
    rng = np.random.default_rng(0)

    [actual] = refit_failed_units(fit._draws, units, fit._sample_with_weights, [tasks], rng, None)

    likelihood = fit._problem.likelihood
    task_loglik = np.array(
        [
            likelihood.compute_conditional_loglik(parameters)[likelihood.packed_index.task[tasks]]
            for parameters in fit._draws.iter_person_parameters(slice(None))
        ]
    )
    weight = np.exp(-task_loglik)
    expected_elpd = -np.log(weight.mean(axis=0))
    mcse = weight.std(axis=0) / weight.mean(axis=0) / np.sqrt(100)  # for an ESS of at least 100
    assert (abs(actual.elpd - expected_elpd) < 4 * mcse).all()
