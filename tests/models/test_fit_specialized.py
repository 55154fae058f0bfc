"""PyMC graphs and posteriors of `GeographicChoice`, `RepeatChoice` and `TreeLogit`."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy.special import logsumexp

import choicezoo as cz
from tests.support import numpy_likelihoods
from tests.support.model_cases import CASES, MULTILEVEL_NESTS, read_data, simulate_table
from tests.support.pymc_graphs import (
    UNCOMPILED_SAMPLER_OPTIONS,
    compute_choice_logp,
    compute_gradients,
    draw_point,
    evaluate_variables,
)
from tests.support.specialized_cases import SPECIALIZED_CASES

# The tests of a case share a cached fit, so they run in one process.
CASE_PARAMS = [
    pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SPECIALIZED_CASES
]
FIT_OPTIONS = {"chains": 2, "draws": 500, "random_seed": 0, "progressbar": False}


@cache
def get_cached_fit(name):
    model, make_data = SPECIALIZED_CASES[name]
    with warnings.catch_warnings(action="ignore", category=cz.ConvergenceWarning):  # short chains
        return model.fit(make_data(), **FIT_OPTIONS)


def test_tree_logit_loglik_is_product_of_softmax_per_level():
    frame = simulate_table(CASES["nested"], 30, 10, 0, is_ragged=True)
    # Each alternative's path from the root. A node is the string of the leaves below it.
    paths = {
        "p": ["prt", "p"],
        "r": ["prt", "rt", "r"],
        "t": ["prt", "rt", "t"],
        "q": ["qs", "q"],
        "s": ["qs", "s"],
    }

    estimate = cz.TreeLogit(MULTILEVEL_NESTS).estimate(read_data(frame, False))

    leaf_weights = pd.Series(np.exp(np.append(0, estimate.params["coef"])), list("pqrst"))
    expected = 0.0
    for tasks in numpy_likelihoods.group_tasks_by_person(frame, []):
        for _, alts, chosen, task_weight in tasks:
            path = paths[alts[chosen]]
            for depth, node in enumerate(path):
                siblings = {paths[alt][depth] for alt in alts if paths[alt][:depth] == path[:depth]}
                node_weight = leaf_weights[list(node)].sum()
                total_weight = leaf_weights[list("".join(siblings))].sum()
                expected += task_weight * np.log(node_weight / total_weight)
    assert estimate.loglik == pytest.approx(expected)


@pytest.mark.parametrize("name", CASE_PARAMS)
@pytest.mark.parametrize("use_pilot", [False, True], ids=["build", "fit"])
def test_logp_and_gradient_match_likelihood(name, use_pilot):
    model, make_data = SPECIALIZED_CASES[name]
    problem = model._create_problem(make_data())
    rng = np.random.default_rng(0)

    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        pilot = model._fit_pilot(problem.likelihood, rng, None) if use_pilot else None
        pymc_model = model._build_pymc_model(problem, pilot)[0]
        point = draw_point(pymc_model, 0)
        compute_logp = pymc_model.compile_logp()
        population = problem.distribution_factory(evaluate_variables(pymc_model, point))
        parameters = population.transform_noise(problem.design.person_covariates)
        choice_logp = compute_choice_logp(pymc_model, point)
        gradients = compute_gradients(pymc_model, point)

    assert choice_logp == pytest.approx(problem.likelihood.compute_group_loglik(parameters).sum())
    for variable, gradient in gradients.items():
        value = point[variable]
        step = 1e-5 * rng.normal(size=value.shape)
        forward_logp = compute_logp(point | {variable: value + step})
        backward_logp = compute_logp(point | {variable: value - step})
        assert (forward_logp - backward_logp) / 2 == pytest.approx(
            gradient @ step.ravel(), rel=1e-4, abs=1e-9
        ), variable


@pytest.mark.parametrize("name", CASE_PARAMS)
def test_fit_agrees_with_estimate(name):
    fit = get_cached_fit(name)

    cross_check = fit.cross_check()

    estimate = cross_check.estimate
    assert cross_check.passed, cross_check
    assert fit.summary()["r_hat"].max() < 1.05, cross_check
    assert list(fit.summary().index) == list(estimate.summary().index)
    assert 0.8 < (cross_check.table["se"] / cross_check.table["sd"]).median() < 1.2
    if name != "tree":
        assert not fit.ppc(draws=100)["flagged"].any()
        expected_sd = cz.quality(estimate)["sd"].mean()
        assert cz.quality(fit)["sd"].mean() == pytest.approx(expected_sd, rel=0.1)
        for result in (fit, estimate):
            for figure in (cz.plot.curves(cz.curves(result)), cz.plot.quality(cz.quality(result))):
                assert figure._repr_png_().startswith(b"\x89PNG")


def score_test_split(result):
    _, test_data = result.data.split(0.05, random_seed=0)
    return result.score(test_data)


@pytest.mark.parametrize("name", CASE_PARAMS)
def test_load_restores_fit_and_estimate(name, tmp_path):
    fit = get_cached_fit(name)
    path = tmp_path / "result.nc"

    for expected in (fit, fit.cross_check().estimate):
        expected.save(path)
        actual = cz.load(path)

        assert actual.summary().equals(expected.summary())
        assert actual.predict().equals(expected.predict())
        assert score_test_split(actual).equals(score_test_split(expected))
        simulated_tasks = actual.simulate(random_seed=0).tasks
        assert simulated_tasks.has_same_choices(expected.simulate(random_seed=0).tasks)


@pytest.mark.parametrize("name", CASE_PARAMS)
def test_build_supports_pymc_sampling_functions(name):
    model, make_data = SPECIALIZED_CASES[name]
    _, data = make_data().split(0.1, random_seed=0)

    with pytensor.config.change_flags(mode="FAST_COMPILE"), model.build(data):
        prior = pm.sample_prior_predictive(5, random_seed=0)
        idata = pm.sample(
            5, tune=10, chains=1, random_seed=0, progressbar=False, **UNCOMPILED_SAMPLER_OPTIONS
        )
        predictive = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)
        pm.compute_log_likelihood(idata, progressbar=False)

    groups = prior["prior_predictive"], predictive["posterior_predictive"], idata["log_likelihood"]
    for group in groups:
        assert group["choice"].shape[2:] == idata["observed_data"]["choice"].shape


@pytest.mark.xdist_group("trips")
def test_loo_effective_parameters_include_venue_qualities():
    """Each quality contributes about 1 minus the ratio of its posterior and prior variances."""
    fit = get_cached_fit("trips")
    prior_sd = fit.summary().loc["quality_sd", "mean"]
    effective_quality_count = (1 - (cz.quality(fit)["sd"] / prior_sd) ** 2).sum()

    actual = fit.loo().p

    assert effective_quality_count < actual < effective_quality_count + len(fit.summary()) + 10


@pytest.mark.xdist_group("events")
def test_loo_of_events_trains_only_on_earlier_events(monkeypatch):
    fit = get_cached_fit("events")
    times = fit.data.times
    likelihood = fit._problem.likelihood
    sample_with_weights = cz.Fit._sample_with_weights
    refits = []

    def record_refit(self, weight, rng):
        draws = sample_with_weights(self, weight, rng)
        refits.append((times[weight > 0].max(), draws))
        return draws

    monkeypatch.setattr(cz.Fit, "_sample_with_weights", record_refit)

    loo = fit.loo(refits=2)

    assert len(refits) == 2
    assert len(loo.elpd_i) == pytest.approx(len(times) / 2, abs=2)
    for task in loo.elpd_i["task"].to_numpy()[::150]:
        earlier_draws = [draws for end_time, draws in refits if end_time < times[task]][-1]
        logliks = [
            likelihood.predict_probabilities([parameters])[1][task]
            for parameters in earlier_draws.iter_person_parameters(slice(None), slice(0, None, 10))
        ]
        expected = logsumexp(logliks, b=1 / len(logliks))
        standard_error = np.std(logliks) / np.sqrt(len(logliks))
        assert loo.elpd_i.sel(task=task) == pytest.approx(expected, abs=5 * standard_error)
    assert fit.kfold(folds=2) is loo

    count_fit = cz.MNL("np.log(count)").fit(fit.data, **FIT_OPTIONS)
    assert cz.compare({"count": count_fit, "repeat": fit}, refits=2).index[0] == "repeat"
