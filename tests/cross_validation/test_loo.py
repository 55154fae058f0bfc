"""LOO and K-fold cross-validation, compared with exact values from quadrature and with refits."""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import preliz as pz
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import halfnorm, norm

import choicezoo as cz
from choicezoo.cross_validation.loo import PsisResult
from choicezoo.cross_validation.pointwise_loglik import LogLikelihoodBlock
from tests.support.model_cases import CASES, UTILITY, read_data, simulate_table
from tests.support.short_fits import fit_two_chains

pytestmark = pytest.mark.xdist_group("crossval")


def make_two_alternative_data(x, is_chosen, person, weight=1):
    """Return tasks between an alternative whose attribute is `x` and one whose attribute is 0."""
    tasks = pd.DataFrame({"person": person, "task": np.arange(len(x)), "weight": weight})
    first_rows = tasks.assign(alt="p", a=x, choice=is_chosen)
    second_rows = tasks.assign(alt="q", a=0, choice=~is_chosen)
    return read_data(pd.concat([first_rows, second_rows]), False)


def compute_task_loglik(coef_grid, x, is_chosen):
    return -np.logaddexp(0, -np.multiply.outer(coef_grid, np.where(is_chosen, x, -x)))


def compute_exact_elpd(log_posterior, pointwise_loglik):
    """Return the pointwise LOO elpd from values on a grid (grid point, unit)."""
    return logsumexp(log_posterior) - logsumexp(log_posterior[:, None] - pointwise_loglik, axis=0)


@pytest.fixture(scope="module")
def mixed_fit_and_exact_elpd():
    """A fit with one random coefficient and three tasks per person, and its elpd by quadrature."""
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(40), 3)
    x = rng.normal(size=120) * rng.choice([1, 4], 120)
    is_chosen = rng.normal(1, 2, 40)[person] * x + rng.logistic(size=120) > 0
    weight = rng.choice([1, 1, 1, 2], 120)
    data = make_two_alternative_data(x, is_chosen, person, weight)
    priors = {"coef": pz.Normal(0, 2), "coef_sd": pz.HalfNormal(2)}
    fit = fit_two_chains(cz.MixedLogit("a", priors=priors), data, draws=2000)

    grids = np.meshgrid(np.linspace(-3, 6, 60), np.linspace(0.1, 9, 60))
    mean, sd = (grid.ravel() for grid in grids)
    coef = np.linspace(-45, 45, 1500)
    quadrature_weights = norm.pdf(coef, mean[:, None], sd[:, None]) * (coef[1] - coef[0])
    task_loglik = compute_task_loglik(coef, x, is_chosen)
    person_loglik = np.add.reduceat(task_loglik * weight, np.arange(0, 120, 3), axis=1)
    marginal_loglik = np.log(quadrature_weights @ np.exp(person_loglik))
    other_task_loglik = np.log(quadrature_weights @ np.exp(person_loglik[:, person] - task_loglik))
    log_prior = norm.logpdf(mean, 0, 2) + halfnorm.logpdf(sd, 0, 2)
    log_posterior = log_prior + marginal_loglik.sum(axis=1)

    person_elpd = compute_exact_elpd(log_posterior, marginal_loglik)
    task_elpd = compute_exact_elpd(log_posterior, marginal_loglik[:, person] - other_task_loglik)
    return fit, {"person": person_elpd, "task": np.repeat(task_elpd, weight)}


def test_loo_by_person_matches_quadrature(mixed_fit_and_exact_elpd):
    fit, exact_elpd = mixed_fit_and_exact_elpd

    loo = fit.loo("person")

    standard_error = np.sqrt(2 * loo.p_loo_i.clip(0.01) / fit.summary()["ess_bulk"].min())
    assert (abs(loo.elpd_i - exact_elpd["person"]) < 4 * standard_error).all()
    assert set(loo.method_i.to_numpy()) == {"integration"}
    assert 0 < loo.integration_error < 0.1
    assert loo.p < 4  # counts the 2 population parameters, not the 40 individual-level ones


def test_loo_integrates_tasks_where_psis_fails(mixed_fit_and_exact_elpd):
    fit, exact_elpd = mixed_fit_and_exact_elpd

    loo = fit.loo("task", refits=0)

    is_integrated = (loo.method_i == "integration").to_numpy()
    assert is_integrated.sum() >= 5
    assert (loo.influence_pareto_k[is_integrated] > 0.7).all()
    assert (loo.pareto_k <= 0.7).all()
    # No person's effective number of parameters exceeds 0.2.
    standard_error = np.sqrt(2 * 0.2 / fit.summary()["ess_bulk"].min())
    expected = exact_elpd["task"][is_integrated]
    assert np.allclose(loo.elpd_i[is_integrated], expected, atol=4 * standard_error)


@pytest.mark.parametrize("by", ["task", pytest.param("person", marks=pytest.mark.slow)])
def test_kfold_matches_exact_loo(mixed_fit_and_exact_elpd, by):
    fit, exact_elpd = mixed_fit_and_exact_elpd

    kfold = fit.kfold(by, folds=5)

    differences = kfold.elpd_i.to_numpy() - exact_elpd[by]
    assert abs(differences.sum()) < 4 * np.sqrt(len(differences)) * differences.std()
    assert np.corrcoef(kfold.elpd_i, exact_elpd[by])[0, 1] > 0.95
    assert (kfold.n_folds, kfold.warning) == (5, False)


@pytest.mark.parametrize("by", ["task", "person"])
def test_loo_refits_outlier(by, caplog):
    """The posteriors with and without the outlier overlap in about 14 draws.

    Bridge sampling needs this overlap.
    """
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=59), 15)
    is_chosen = np.append(1.5 * x[:-1] + rng.logistic(size=59) > 0, False)
    data = make_two_alternative_data(x, is_chosen, np.arange(60))
    fit = fit_two_chains(cz.MNL("a", priors={"coef": pz.Normal(0, 3)}), data)

    with pytest.warns(cz.ConvergenceWarning, match="biased upward"):
        psis_loo = fit.loo(by, refits=0)
    loo = fit.loo(by)

    assert psis_loo.warning
    assert not loo.warning
    assert list(loo.method_i.to_numpy()) == ["psis"] * 59 + ["refit"]
    assert "Refitting 1" in caplog.text

    coef = np.linspace(-3, 8, 4000)
    task_loglik = compute_task_loglik(coef, x, is_chosen)
    log_posterior = norm.logpdf(coef, 0, 3) + task_loglik.sum(axis=1)
    expected = compute_exact_elpd(log_posterior, task_loglik)[-1]

    # The variance of bridge sampling is the reciprocal of the effective draws in the overlap.
    posterior = softmax(log_posterior)
    loo_posterior = softmax(log_posterior - task_loglik[:, -1])
    overlap = (posterior * loo_posterior / (posterior + loo_posterior + 1e-300)).sum()
    standard_error = np.sqrt(1 / (overlap * fit.summary()["ess_bulk"].min() / 2))
    assert abs(loo.elpd_i[-1] - expected) < 3 * standard_error
    assert abs(psis_loo.elpd_i[-1] - expected) > 3 * standard_error


def test_compare_flags_extreme_outlier_as_unreliable():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=999), 999)
    is_chosen = np.append(1.5 * x[:-1] + rng.logistic(size=999) > 0, False)
    data = make_two_alternative_data(x, is_chosen, np.arange(1000))
    fit = fit_two_chains(cz.MNL("a", priors={"coef": pz.Normal(0, 3)}), data)

    with pytest.warns(cz.ConvergenceWarning, match="1 of the tasks are outliers"):
        table = cz.compare({"one": fit, "same": fit})

    assert table["diag_elpd"].str.contains("rough").all()


def test_loo_leaves_out_tasks_singly_within_one_refit():
    """PSIS is reliable for these data, so a forced refit must reproduce its values."""
    case = CASES["latent"]
    fit = fit_two_chains(case.create_model(), read_data(simulate_table(case, 60, 8, seed=0), False))
    psis_loo = fit.loo(refits=0)
    assert not psis_loo.warning
    fit._get_psis_result("task").is_failed[:16] = True  # all tasks of two persons

    refit_loo = fit.loo(refits=1)

    assert (refit_loo.method_i[:16] == "refit").all()
    standard_error = np.sqrt(2 * psis_loo.p_loo_i.clip(0.01) / 500)
    assert (abs(refit_loo.elpd_i - psis_loo.elpd_i) < 4 * standard_error).all()


def test_smooth_blocks_flags_heavy_tail_with_tied_weights():
    loglik = np.append(np.zeros(990), -np.linspace(1, 9, 10))
    block = LogLikelihoodBlock(np.arange(2), np.stack([loglik, 0 * loglik]))
    units = SimpleNamespace(unit_weight=np.ones(2), likelihood_power=1.0)
    psis_result = PsisResult(units, 1.0, 1000)

    psis_result.smooth_blocks([block], None, is_first_pass=True)

    assert list(psis_result.is_failed) == [True, False]


def test_loo_handles_long_panels_and_zero_weights():
    table = simulate_table(CASES["mnl"], 30, 10, seed=0)
    table["weight"] = np.where(table["person"] < 5, 0, 100)
    data = read_data(table, False, weight_type="frequency")
    fits = {
        "true": fit_two_chains(cz.MNL(UTILITY), data),
        "poor": fit_two_chains(cz.MNL("c"), data),
    }

    with warnings.catch_warnings(action="ignore", category=cz.ConvergenceWarning):
        loo = fits["true"].loo("person", refits=0)
        ranking = cz.compare(fits, "person", refits=0)

    assert list(loo.elpd_i["person"]) == list(range(5, 30))
    assert loo.elpd_i.min() < -800  # exp(-800) underflows
    assert ranking.loc["true", "weight"] > 0.9
    assert ranking.loc["true", "elpd"] == pytest.approx(loo.elpd)


def test_loo_weights_equal_repeated_tasks():
    table = simulate_table(CASES["latent"], 30, 6, seed=3, is_ragged=True)
    repeated_table = table.loc[table.index.repeat(table["weight"])].drop(columns="weight")
    repeated_table["task"] = 3 * repeated_table["task"] + repeated_table.groupby(level=0).cumcount()
    weighted_fit = fit_two_chains(cz.MNL(UTILITY), read_data(table, False))
    repeated_fit = fit_two_chains(cz.MNL(UTILITY), read_data(repeated_table, False))

    for by in ("task", "person"):
        actual = weighted_fit.loo(by, refits=0)
        expected = repeated_fit.loo(by, refits=0)

        assert actual.n_data_points == expected.n_data_points
        assert actual.elpd == pytest.approx(expected.elpd, abs=4 * np.sqrt(4 * actual.p / 1000))


def test_cross_validation_rejects_invalid_arguments():
    table = simulate_table(CASES["mnl"], 30, 1, seed=0)
    table = table.assign(task=table["person"])
    data = cz.ChoiceData.from_long(table, choice="choice", alt="alt", task="task")
    fit = fit_two_chains(cz.MNL(UTILITY), data)

    with pytest.raises(ValueError, match="name no persons"):
        fit.loo("person")
    with pytest.raises(ValueError, match="'task' or 'person'"):
        fit.loo("row")
    with pytest.raises(ValueError, match="folds= must be an integer from 2 to 30"):
        fit.kfold(folds=31)

    panel_data = read_data(table.assign(person=table["task"] // 2), False)
    panel_fit = fit_two_chains(cz.MNL(UTILITY), panel_data)
    with pytest.raises(ValueError, match="different data"):
        cz.compare({"one": fit, "two": panel_fit}, by="person")
