"""Multimodal posteriors, compared with a NumPy reference that integrates over all modes."""

import pickle
from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import preliz as pz
import pytest
import xarray as xr
from scipy import stats
from scipy.special import logsumexp, softmax

import choicezoo as cz
from choicezoo.estimation.local_optima import LocalOptimum, select_modes
from choicezoo.posterior.mode_assignment import assign_modes
from choicezoo.posterior.mode_mixture import PosteriorModes, extract_mode, mix_modes
from choicezoo.posterior.mode_weights import estimate_log_mass, estimate_mode_weights
from tests.support.multimodal_posterior import TASK_COUNT, ThreeSegments

pytestmark = pytest.mark.xdist_group("modes")

SIMULATION_ARGUMENTS = [(6, 60, 2.0), (0, 45, 1.6)]  # seed, person_count, radius


@cache
def fit_two_segments(seed, person_count, radius):
    reference = ThreeSegments(seed, person_count, radius)
    fit = cz.LatentClass("a + b", 2).fit(reference.data, random_seed=0, progressbar=False)
    return reference, fit


def compute_expected_weights(reference):
    """Return the modes' posterior probabilities in descending order."""
    log_masses = reference.compute_log_masses(np.ones(reference.person_count))
    return np.sort(softmax(log_masses))[::-1]


@pytest.mark.parametrize("arguments", SIMULATION_ARGUMENTS)
def test_fit_weights_modes_by_posterior_mass(arguments):
    reference, fit = fit_two_segments(*arguments)
    expected = compute_expected_weights(reference)

    assert fit.modes.attrs["weighting"] == "mass"
    # A mode with negligible mass may not be sampled.
    actual = fit.modes["weight"].reindex([1, 2, 3], fill_value=0)
    np.testing.assert_allclose(actual, expected, atol=0.03)
    assert (fit.modes["chains"].map(len) >= 2).all()
    assert fit.converged
    assert fit.cross_check().passed
    assert f"{len(fit.modes)} modes" in repr(fit)


@pytest.mark.parametrize("arguments", SIMULATION_ARGUMENTS)
def test_loo_by_person_matches_exact_refits(arguments):
    reference, fit = fit_two_segments(*arguments)

    assert abs(fit.loo("person").elpd - reference.compute_exact_loo()) < 3


def test_summary_and_predict_average_over_modes():
    _, fit = fit_two_segments(*SIMULATION_ARGUMENTS[0])
    weight = fit.modes["weight"]
    mode_fits = [fit.select_mode(mode) for mode in fit.modes.index]

    summary = fit.summary()
    expected_mean = np.dot(weight, [mode_fit.summary()["mean"] for mode_fit in mode_fits])
    assert (abs(summary["mean"] - expected_mean) < 4 * summary["sd"] / np.sqrt(1000)).all()
    assert summary["r_hat"].max() == fit.modes["r_hat"].max()

    mode_probabilities = [mode_fit.predict()["probability"] for mode_fit in mode_fits]
    expected_probability = np.dot(weight, mode_probabilities)
    assert abs(fit.predict()["probability"] - expected_probability).max() < 0.03


def test_save_and_pickle_preserve_modes(tmp_path):
    _, fit = fit_two_segments(*SIMULATION_ARGUMENTS[0])

    fit.save(tmp_path / "fit.nc")

    for restored_fit in (cz.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(restored_fit.modes, fit.modes)
        assert restored_fit.loo("person").elpd == fit.loo("person").elpd


def test_refit_recomputes_mode_weights():
    """With two persons held out, the mode weights must follow the remaining persons' posterior."""
    reference = ThreeSegments(*SIMULATION_ARGUMENTS[0])
    fit = cz.LatentClass("a + b", 2).fit(reference.data, method="laplace", random_seed=0)
    is_training = np.arange(reference.person_count) >= 2
    task_weight = is_training.repeat(TASK_COUNT).astype(float)

    draws = fit._sample_with_weights(task_weight, np.random.default_rng(0))

    held_out_loglik = [
        fit._problem.likelihood.compute_group_loglik(parameters)[:2]
        for parameters in draws.iter_person_parameters(slice(None))
    ]
    actual = logsumexp(held_out_loglik, axis=0) - np.log(len(draws.complete_draw_indices))
    training_log_mass = logsumexp(reference.compute_log_masses(is_training.astype(float)))
    for person in range(2):
        is_included = is_training | (np.arange(reference.person_count) == person)
        log_mass = logsumexp(reference.compute_log_masses(is_included.astype(float)))
        assert actual[person] == pytest.approx(log_mass - training_log_mass, abs=0.3)


def test_fit_returns_chains_after_interrupt_during_weighting(monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("choicezoo.models.posterior_sampler.estimate_mode_weights", raise_interrupt)
    data = ThreeSegments(*SIMULATION_ARGUMENTS[0]).data

    with pytest.warns(cz.ConvergenceWarning, match="modes are not weighted"):
        fit = cz.LatentClass("a + b", 2).fit(data, method="laplace", random_seed=0)

    assert fit.partial
    assert fit.idata["posterior"].sizes["chain"] > 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")  # short chains
def test_fit_weights_modes_with_random_coefficients():
    """The priors concentrate the random coefficient at 0, so the reference's masses apply."""
    reference = ThreeSegments(*SIMULATION_ARGUMENTS[0])
    priors = {"coef": {"noise": pz.Normal(0, 0.01)}, "coef_sd": pz.HalfNormal(0.01)}
    model = cz.LatentClass("a + b + noise", 2, random=["noise"], priors=priors)

    fit = model.fit(reference.data, chains=2, draws=500, random_seed=0, progressbar=False)

    assert fit.modes.attrs["weighting"] == "mass"
    np.testing.assert_allclose(fit.modes["weight"], compute_expected_weights(reference), atol=0.03)


def test_estimate_mode_weights_uses_stacking_without_density():
    _, fit = fit_two_segments(*SIMULATION_ARGUMENTS[0])
    mode_fits = [fit.select_mode(mode) for mode in fit.modes.index]
    traces = [mode_fit.idata for mode_fit in mode_fits]

    actual, weighting = estimate_mode_weights(fit._problem, traces, False, np.random.default_rng(0))

    loo_results = {index: mode_fit.loo("person") for index, mode_fit in enumerate(mode_fits)}
    comparison = az.compare(loo_results, round_to="none")
    assert weighting == "stacking"
    np.testing.assert_allclose(actual, comparison["weight"].sort_index().astype(float), atol=0.02)


def test_select_modes_includes_optimum_penalized_by_one_person():
    best = LocalOptimum(0.0, np.zeros(40))
    duplicate = LocalOptimum(-0.1, np.full(40, -0.01))
    penalized_by_one_person = LocalOptimum(-20.0, np.append(-20.0, np.zeros(39)))
    penalized_by_all_persons = LocalOptimum(-20.0, np.full(40, -0.5))
    optima = [penalized_by_all_persons, duplicate, best, penalized_by_one_person]

    assert select_modes(optima, 3.0, 6) == ([2, 3], ())
    assert select_modes(optima, 3.0, 6, for_loo=False) == ([2], ())


def test_select_modes_reports_unsampled_mass():
    optima = [LocalOptimum(0.0, 10 * row) for row in np.eye(5)]

    _, diagnostics = select_modes(optima, 3.0, 3)

    assert "5 optima" in diagnostics[0].finding


def test_assign_modes_detects_mode_change_and_ignores_label_switching():
    rng = np.random.default_rng(0)
    centers = np.array([[[0.0, 0], [8, 8]], [[0, 8], [8, 0]]])
    expected = np.zeros((4, 500), int)
    expected[2] = 1
    expected[3, 200:] = 1
    points = centers[expected] + rng.normal(size=(4, 500, 2, 2))
    points[1] = points[1, :, ::-1]  # chain 1 has its component labels swapped

    np.testing.assert_array_equal(assign_modes(points), expected)


def test_assign_modes_merges_regions_between_which_chains_mix():
    rng = np.random.default_rng(0)
    upper_probability = np.array([0.3, 0.3, 0.7, 0.7])[:, None, None, None]  # by chain
    is_upper_region = rng.random((4, 500, 1, 1)) < upper_probability
    points = np.where(is_upper_region, 8, 0) + rng.normal(size=(4, 500, 1, 2))

    assert not assign_modes(points).any()


@pytest.mark.parametrize("dimension", [2, 20])
def test_estimate_log_mass_recovers_constant_of_skewed_density(dimension):
    distribution = stats.gamma(30)
    points = distribution.rvs((4000, dimension), random_state=0)

    log_mass, error = estimate_log_mass(points, 3.0 + distribution.logpdf(points).sum(axis=1))

    assert abs(log_mass - 3) < 4 * error < 0.15


def test_mix_modes_aligns_thinned_person_draws():
    draw_id = xr.DataArray(np.arange(400).reshape(4, 100), {"chain": range(4), "draw": range(100)})
    groups = {name: draw_id.to_dataset(name="id") for name in ("posterior", "sample_stats")}
    groups["posterior_persons"] = groups["posterior"].isel(draw=slice(0, None, 4))
    trace = xr.DataTree.from_dict(groups)
    mode_labels = draw_id.to_numpy() // 200
    modes = PosteriorModes(mode_labels, np.array([0.8, 0.2]))

    mixture = mix_modes(trace, modes, 2, np.random.default_rng(0))

    assert (mixture["posterior"]["id"] < 200).mean() == 0.8
    for tree in (mixture, extract_mode(trace, mode_labels, 1)):
        thinned_ids = tree["posterior_persons"]["id"]
        expected_ids = tree["posterior"]["id"].sel(draw=thinned_ids["draw"])
        np.testing.assert_array_equal(thinned_ids, expected_ids)
