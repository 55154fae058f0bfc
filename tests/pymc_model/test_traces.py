"""PyMC's functions on a built model read the documented variables of a trace, or raise."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.results.fit import Fit, SamplingMetadata
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.sampling.trace_storage import make_labeled_dataset
from tests.support.model_cases import CASES, UTILITY, make_choice_sets, read_data, simulate_table
from tests.support.paths import SAVED_DIRECTORY
from tests.support.pymc_graphs import build_case, draw_point, evaluate_variables

pytestmark = pytest.mark.usefixtures("python_backend")


def make_single_draw_trace(model, params):
    values = {variable.name: params[variable.name][None, None] for variable in model.unobserved_RVs}
    posterior = make_labeled_dataset(model, values, "chain", "draw")
    return xr.DataTree.from_dict({"posterior": posterior})


@pytest.mark.parametrize("has_choices", [True, False])
def test_sample_posterior_predictive_matches_predict(has_choices):
    frame = simulate_table(CASES["mnl"], 30, 10, seed=0)
    fit = cz.MNL(UTILITY).fit(read_data(frame, False), method="laplace", random_seed=0)
    if has_choices:
        new_frame = frame[frame["person"] < 2]
    else:
        new_frame = make_choice_sets(False, 3, 4, np.random.default_rng(1))
    new_frame = new_frame.assign(a=3 * new_frame["a"], b=new_frame["b"] + new_frame["c"])
    new_data = read_data(new_frame, False)

    predictive = pm.sample_posterior_predictive(
        fit.idata, model=fit.model.build(new_data), random_seed=0, progressbar=False
    )

    choices = predictive["posterior_predictive"]["choice"].to_numpy()
    frequencies = (choices[..., None] == np.arange(5)).mean(axis=(0, 1)).ravel()
    assert frequencies == pytest.approx(fit.predict(new_data)["probability"].to_numpy(), abs=0.04)


@pytest.mark.parametrize(
    "name", ["crossed-ranked", "families-shifted", "latent-money-ranked", "tastes-traits"]
)
def test_compute_log_likelihood_ignores_stale_standardized_variables(name):
    case, frame, model = build_case(name)
    params = evaluate_variables(model, draw_point(model, 0))
    stale_params = {
        variable: value
        for variable, value in evaluate_variables(model, draw_point(model, 1)).items()
        if "_standard" in variable or "_free" in variable
    }
    idata = make_single_draw_trace(model, params | stale_params)
    new_frame = frame.assign(a=3 * frame["a"])
    new_model = case.create_model().build(case.read_data(new_frame))

    pm.compute_log_likelihood(idata, model=new_model, progressbar=False)

    expected = case.compute_loglik(params, new_frame)
    assert idata["log_likelihood"]["choice"].sum() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["mixed-1", "mixed-2"])
def test_compute_log_likelihood_reads_saved_fits(name):
    fit = cz.load(SAVED_DIRECTORY / f"{name}.nc")
    posterior = fit.idata["posterior"].to_dataset().isel(chain=[0], draw=[0])
    idata = xr.DataTree.from_dict({"posterior": posterior})

    pm.compute_log_likelihood(idata, model=fit.model.build(fit.data), progressbar=False)

    first_draw = next(fit._draws.iter_person_parameters(slice(None)))
    expected = fit._problem.likelihood.compute_group_loglik(first_draw).sum()
    assert idata["log_likelihood"]["choice"].sum() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["mnl", "mixed", "latent"])
def test_find_hessian_raises(name):
    _, _, model = build_case(name)

    with pytest.raises(NotImplementedError, match="first derivatives only"):
        pm.find_hessian(model.initial_point(), model=model)


@pytest.mark.filterwarnings("ignore:`find_MAP` will:FutureWarning")
def test_find_map_matches_estimate():
    data = read_data(simulate_table(CASES["mnl"], 30, 10, seed=0), False)

    posterior_mode = pm.find_MAP(model=cz.MNL(UTILITY).build(data).copy(), progressbar=False)

    expected = cz.MNL(UTILITY).estimate(data).params["coef"].to_numpy()
    assert posterior_mode["coef"] == pytest.approx(expected, abs=0.005)


def test_fit_build_keeps_fitted_transforms():
    frame = simulate_table(CASES["mnl"], 30, 10, seed=0)
    fit = cz.MNL("alt + scale(a) + poly(b, 2)").fit(read_data(frame, False), method="laplace")
    person_rows = frame[frame["person"] == 0]
    new_data = read_data(person_rows.assign(a=3 * person_rows["a"]), False)
    idata = fit.idata.isel(draw=slice(100))

    pm.compute_log_likelihood(idata, model=fit.build(new_data), progressbar=False)

    actual = np.exp(idata["log_likelihood"]["choice"]).mean(("chain", "draw")).to_numpy()
    expected = fit.predict(new_data).query("choice == 1")["probability"].to_numpy()
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["families-shifted", "latent-money-ranked", "tastes-traits"])
def test_fit_build_accepts_single_person(name):
    case, frame, model = build_case(name)
    idata = make_single_draw_trace(model, evaluate_variables(model, draw_point(model, 0)))
    problem = case.create_model()._create_problem(case.read_data(frame))
    fit = Fit(problem, idata, SamplingMetadata(SamplerConfig(), 0, ()))

    new_model = fit.build(case.read_data(frame[frame["person"] == 2]))

    predictive = pm.sample_posterior_predictive(idata, model=new_model, progressbar=False)
    choices = predictive["posterior_predictive"]["choice"]
    assert ((choices < 0) == (predictive["observed_data"]["choice"] < 0)).all()
    assert not {"person_coef", "person_normal"} & set(new_model.named_vars)
