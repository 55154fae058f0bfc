"""Posterior sampling for every model case, through `fit` and through PyMC directly."""

import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import choicezoo as cz
from tests.support import numpy_likelihoods
from tests.support.model_cases import CASES, simulate_table
from tests.support.pymc_graphs import UNCOMPILED_SAMPLER_OPTIONS

# These cases compile large graphs. test_logp.py and test_estimate.py cover them by default.
SLOW_CASES = {
    "crossed-ranked",
    "families-shifted",
    "latent-mixed",
    "latent-money-ranked",
    "money-worst",
    "tastes",
    "tastes-items",
    "tastes-traits",
}
# `pm.sample` runs on the default backend for these cases, and uncompiled for the others.
COMPILED_PYMC_CASES = ("mnl", "nested", "mixed", "latent", "tastes-picks")
SAMPLE_DIMS = ("chain", "draw")


def parametrize_cases(slow_cases=SLOW_CASES):
    """Return a mark that parametrizes `name`. A case's tests share a cached fit in one process."""
    params = []
    for name in CASES:
        marks = [pytest.mark.xdist_group(name)]
        if name in slow_cases:
            marks.append(pytest.mark.slow)
        params.append(pytest.param(name, marks=marks))
    return pytest.mark.parametrize("name", params)


@cache
def get_cached_table(name):
    case = CASES[name]
    return simulate_table(case, 80, 100 if case.is_binary else 16, seed=21)


def fit_case(name, frame, **fit_options):
    case = CASES[name]
    with warnings.catch_warnings(action="ignore", category=cz.ConvergenceWarning):  # short chains
        data = case.read_data(frame)
        return case.create_model().fit(data, random_seed=0, progressbar=False, **fit_options)


@cache
def get_cached_fit(name):
    return fit_case(name, get_cached_table(name), chains=2, draws=500)


def get_draw(posterior, chain, draw):
    return {name: values[chain, draw].to_numpy() for name, values in posterior.data_vars.items()}


@parametrize_cases()
def test_fit_posterior_covers_true_params(name):
    fit = get_cached_fit(name)
    posterior = fit.idata["posterior"]

    for variable, true_value in CASES[name].true_params.items():
        mean = posterior[variable].mean(SAMPLE_DIMS)
        sd = posterior[variable].std(SAMPLE_DIMS)
        assert (abs(mean - true_value) <= 4 * sd + 1e-9).all(), variable
    assert fit.summary()["r_hat"].max() < 1.1
    assert (posterior["coef"].std(SAMPLE_DIMS) < 0.5).all()  # much narrower than the prior


@parametrize_cases()
def test_cross_check_passes_on_true_model(name):
    cross_check = get_cached_fit(name).cross_check()

    assert cross_check.passed, cross_check


@parametrize_cases()
def test_fit_and_estimate_use_same_labels(name):
    fit = get_cached_fit(name)
    estimate = fit.cross_check().estimate

    assert list(fit.summary().index) == list(estimate.summary().index)
    assert list(fit.persons().columns) == list(estimate.persons().columns)
    for variable, value in estimate.params.items():
        assert fit.idata["posterior"][variable].dims == (*SAMPLE_DIMS, *value.dims)
    assert {"posterior", "sample_stats", "observed_data"} <= set(fit.idata.children)

    simulated_data = fit.simulate(random_seed=1)
    assert simulated_data.tasks.has_same_choices(fit.simulate(random_seed=1).tasks)
    assert not simulated_data.tasks.has_same_choices(fit.data.tasks)


@parametrize_cases()
def test_ppc_and_diagnose_pass_on_true_model(name):
    fit = get_cached_fit(name)

    for persons in ("known", "new"):
        ppc_table = fit.ppc(persons=persons, draws=200)
        # 1% of true models have a flagged row, so apply a Bonferroni correction over the cases.
        max_z = stats.norm.isf(0.005 / len(ppc_table) / len(CASES))
        flagged_rows = ppc_table[ppc_table["flagged"]]
        assert (abs(flagged_rows["z"]) < max_z).all(), flagged_rows

    diagnostics = fit.diagnose()
    assert diagnostics.loc[["modes", "prior"], "passed"].all(), diagnostics["finding"].tolist()
    assert not {"bound", "separation", "redundant_components"} & set(diagnostics.index)


@parametrize_cases(SLOW_CASES | {"tastes-picks"})
def test_complete_supports_arviz_functions(name):
    fit = get_cached_fit(name)

    idata = fit.complete("person")

    person_loo = fit.loo("person", refits=0)
    arviz_loo = az.loo(idata, pointwise=True)
    tolerance = 0.05 + 6 * person_loo.integration_error
    assert arviz_loo.elpd == pytest.approx(person_loo.elpd, abs=tolerance)
    # Leaving out a person predicts no better than leaving out a task, and its effective number of
    # parameters counts only the population's and any item effects.
    assert person_loo.elpd < fit.loo().elpd + 2
    effect_count = fit.idata["posterior"].sizes.get("group_level", 0)
    assert person_loo.p < 2 * len(fit.summary()) + effect_count

    sensitivity = az.psense_summary(idata, var_names="coef")
    assert (sensitivity["prior"] < sensitivity["likelihood"]).all()

    observed = idata["observed_data"]["choice"]
    replicated = idata["posterior_predictive"]["choice"]
    choice, probability = fit.predict(persons="new")[["choice", "probability"]].to_numpy().T
    expected_match_count = choice @ probability
    if CASES[name].is_binary:
        expected_match_count += (1 - choice) @ (1 - probability)
    # An upper bound, which holds if each person's tasks are perfectly correlated.
    standard_error = 0.5 / np.sqrt(1000 * 80)
    assert (replicated == observed).mean() == pytest.approx(
        expected_match_count / len(observed), abs=4 * standard_error
    )


@parametrize_cases()
def test_load_restores_fit(name, tmp_path):
    fit = get_cached_fit(name)
    path = tmp_path / "fit.nc"

    fit.save(path)
    loaded_fit = cz.load(path)

    assert loaded_fit.idata.identical(fit.idata)
    assert loaded_fit.predict().equals(fit.predict())
    assert loaded_fit.diagnose().equals(fit.diagnose())
    assert az.from_netcdf(path)["posterior"]["coef"].equals(fit.idata["posterior"]["coef"])


def compute_conditional_loglik(case, params, tasks_by_person):
    """Return the log-probability of repeating each choice, given all of the person's choices."""
    logliks = []
    for person, tasks in enumerate(tasks_by_person):
        mixture = numpy_likelihoods.list_components(case.kind, params, person, **case.numpy_options)
        person_loglik = numpy_likelihoods.compute_person_loglik(tasks, mixture)
        for x, alts, chosen, weight in tasks:
            extended_tasks = [*tasks, (x, alts, chosen, 1)]
            extended_loglik = numpy_likelihoods.compute_person_loglik(extended_tasks, mixture)
            logliks += [extended_loglik - person_loglik] * weight
    return logliks


@parametrize_cases()
def test_loo_and_score_match_brute_force_conditioning(name):
    """The expected LOO is ArviZ's, on the reference log-likelihood of every draw."""
    case = CASES[name]
    frame = simulate_table(case, 4, 12 if case.is_binary else 5, seed=22, is_ragged=True)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        fit = fit_case(name, frame, chains=2, draws=60, tune=30, **UNCOMPILED_SAMPLER_OPTIONS)
    tasks_by_person = numpy_likelihoods.group_tasks_by_person(frame, case.terms)
    draws = [
        case.resolve_params(get_draw(fit.idata["posterior"], chain, draw), len(tasks_by_person))
        for chain, draw in np.ndindex(2, 60)
    ]
    expected_loglik = np.array(
        [
            numpy_likelihoods.compute_leave_one_out_loglik(
                case.kind, params, tasks_by_person, **case.numpy_options
            )
            for params in draws
        ]
    )
    # A task with one alternative has a constant log-likelihood, so PSIS has no tail to fit.
    is_varying = np.ptp(expected_loglik, axis=0) > 1e-9
    groups = {
        "log_likelihood": {"choice": expected_loglik.reshape(2, 60, -1)[..., is_varying]},
        "posterior": {"x": np.zeros((2, 60))},
    }
    relative_efficiency = np.clip(fit.summary()["ess_bulk"].mean() / 120, 0.05, 1)

    with warnings.catch_warnings(action="ignore"):  # Pareto k is high with so few tasks
        expected = az.loo(az.from_dict(groups), pointwise=True, reff=relative_efficiency)
        actual = fit.loo(refits=0)
        idata = fit.complete("task")

    is_psis = (actual.method_i == "psis").to_numpy()
    assert np.allclose(actual.elpd_i[is_varying & is_psis], expected.elpd_i[is_psis[is_varying]])
    assert np.allclose(actual.elpd_i[~is_varying], 0)
    # Pareto k is NaN where repeated draws tie in the tail.
    assert np.allclose(
        actual.influence_pareto_k[is_varying], expected.pareto_k, atol=1e-4, equal_nan=True
    )
    assert actual.p + actual.elpd == pytest.approx(expected.p + expected.elpd)
    stored_loglik = idata["log_likelihood"]["choice"].to_numpy().reshape(120, -1)
    assert np.allclose(stored_loglik[:, is_psis], expected_loglik[:, is_psis])

    conditional_loglik = [
        compute_conditional_loglik(case, params, tasks_by_person) for params in draws
    ]
    expected_score = np.log(np.exp(conditional_loglik).mean(axis=0)).sum()
    assert fit.score()["loglik"] == pytest.approx(expected_score)


@parametrize_cases(SLOW_CASES | {"tastes-picks"})
@pytest.mark.filterwarnings("error::pymc.exceptions.ImplicitFreezeWarning")
def test_build_supports_pymc_sampling_functions(name):
    case = CASES[name]
    frame = simulate_table(case, 12, 8, seed=23, is_ragged=True)
    if name in COMPILED_PYMC_CASES:
        pytensor_flags = {}
        sampler_options = {"tune": 100, "chains": 2}
    else:
        pytensor_flags = {"mode": "FAST_COMPILE"}
        sampler_options = UNCOMPILED_SAMPLER_OPTIONS | {"tune": 40, "chains": 1}

    with (
        pytensor.config.change_flags(**pytensor_flags),
        case.create_model().build(case.read_data(frame)) as model,
    ):
        pm.Deterministic("doubled", 2 * model["coef"])
        prior = pm.sample_prior_predictive(20, random_seed=0)
        idata = pm.sample(30, random_seed=0, progressbar=False, **sampler_options)
        predictive = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)
        pm.compute_log_likelihood(idata, progressbar=False)

    posterior = idata["posterior"]
    observed = idata["observed_data"]["choice"]
    prior_choices = prior["prior_predictive"]["choice"]
    posterior_choices = predictive["posterior_predictive"]["choice"]
    assert np.allclose(posterior["doubled"], 2 * posterior["coef"])
    for choices in (prior_choices, posterior_choices):
        assert choices.dims[2:] == observed.dims
        assert ((choices < 0) == (observed < 0)).all()
        assert (choices != choices[0, 0]).any()
    loglik = idata["log_likelihood"]["choice"][-1, 7].sum()
    assert loglik == pytest.approx(case.compute_loglik(get_draw(posterior, -1, 7), frame))
    assert (posterior_choices == observed).mean() > (prior_choices == observed).mean()


@pytest.mark.xdist_group("tastes-picks")
def test_fit_is_reproducible_with_same_seed():
    expected = get_cached_fit("tastes-picks")

    actual = fit_case("tastes-picks", get_cached_table("tastes-picks"), chains=2, draws=500)

    assert actual.idata["posterior"].to_dataset().equals(expected.idata["posterior"].to_dataset())
    assert actual.cross_check().table.equals(expected.cross_check().table)
    assert actual.predict(persons="new").equals(expected.predict(persons="new"))


@pytest.mark.xdist_group("latent")
def test_compare_ranks_true_model_first_and_rejects_different_data():
    shuffled_frame = get_cached_table("latent").sample(frac=1, random_state=0)
    mnl_fit = fit_case("mnl", shuffled_frame, chains=2, draws=500)
    latent_fit = get_cached_fit("latent")

    ranking = cz.compare({"mnl": mnl_fit, "latent": latent_fit})

    assert list(ranking.index) == ["latent", "mnl"]
    assert ranking.loc["mnl", "elpd_diff"] < -4 * ranking.loc["mnl", "dse"]

    other_data_fit = fit_case("mnl", get_cached_table("mnl"), chains=2, draws=500)
    with pytest.raises(ValueError, match="different data"):
        cz.compare({"mnl": other_data_fit, "latent": latent_fit})


@parametrize_cases()
def test_postestimation_of_fit_matches_predictions_and_estimate(name):
    fit = get_cached_fit(name)
    market = CASES[name].read_data(get_cached_table(name).query("person < 2 and task < 2"))

    shares = fit.scenario(market, baseline=market).shares
    predictions = fit.predict(market, persons="new")
    expected_shares = predictions.groupby(market.tasks.roles.alt)["probability"].mean()
    # The scenario uses 400 of the draws. An 89% interval spans 3.2 standard deviations.
    standard_error = (shares["upper"] - shares["lower"]) / 3.2 / np.sqrt(400)
    assert (abs(shares["share"] - expected_shares) < 4 * standard_error + 0.002).all()

    elasticities = fit.elasticities("a", market, draws=20)
    assert elasticities.dims == ("draw", "alt", "wrt")
    assert (elasticities["lower"] <= elasticities["upper"]).all()

    estimate = fit.cross_check().estimate
    if estimate.se is not None:
        actual = fit.part_worths(draws=200)
        expected = estimate.part_worths(draws=200)
        actual_widths = actual["upper"] - actual["lower"]
        expected_widths = expected["upper"] - expected["lower"]
        assert (abs(actual["worth"] - expected["worth"]) <= actual_widths).all()
        assert 0.7 < actual_widths.sum() / expected_widths.sum() < 1.4
