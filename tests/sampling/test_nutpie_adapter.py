"""`fit` samples with any label types and sampler options, and does not affect other models."""

import datetime as dt
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from threadpoolctl import threadpool_info, threadpool_limits

from choicezoo.sampling import trace_storage
from choicezoo.sampling.compilation import IDENTITY_PRECONDITIONER, Preconditioner
from choicezoo.sampling.nutpie_adapter import CompiledModel
from choicezoo.utils.threads import limit_blas_threads
from tests.support.model_cases import CASES, read_data, simulate_table

pytestmark = pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")

CASE = CASES["mixed"]
FIT_OPTIONS = {"chains": 2, "tune": 100, "draws": 30, "random_seed": 0, "progressbar": False}
TIMEOUT_SECONDS = 600


@pytest.fixture(scope="module")
def table():
    """A table of the size in test_preconditioning.py, so that both share compiled graphs."""
    return simulate_table(CASE, 30, 40, seed=0)


@pytest.fixture(scope="module")
def expected_idata(table):
    return fit_model(table).idata


def fit_model(table, **options):
    return CASE.create_model().fit(read_data(table, False), **FIT_OPTIONS | options)


def compile_model(table):
    problem = CASE.create_model()._create_problem(read_data(table, False))
    pilot = CASE.create_model()._fit_pilot(problem.likelihood, np.random.default_rng(0), None)
    pymc_model, context = CASE.create_model()._build_pymc_model(problem, pilot)
    names = [variable.name for variable in pymc_model.unobserved_RVs]
    return CompiledModel.from_model(pymc_model, names, overrides=context.initial_values)


def make_date(day_offset):
    return dt.date(2024, 1, 1) + dt.timedelta(int(day_offset))


def test_compiled_log_density_matches_pymc_for_each_dataset(table):
    """The second model reuses the first model's compiled function with different data."""
    models = [compile_model(table), compile_model(simulate_table(CASE, 30, 40, seed=1))]
    assert models[0].log_density.function is models[1].log_density.function

    rng = np.random.default_rng(0)
    for compiled in models:
        reference = compiled.model.logp_dlogp_function(ravel_inputs=True, mode="FAST_COMPILE")
        reference.set_extra_values({})
        position = compiled.draw_initial_position(0) + rng.normal(0, 0.1)
        expected_value, expected_gradient = reference(position)

        value, gradient = compiled.bind_log_density(IDENTITY_PRECONDITIONER)(position)
        assert value == pytest.approx(expected_value, rel=1e-12)
        np.testing.assert_allclose(gradient, expected_gradient, atol=1e-9)

        preconditioner = Preconditioner(np.array([0, 3]), np.array([[2.0, 0.5], [-1.0, 3.0]]))
        compute_log_density = compiled.bind_log_density(preconditioner)
        value, gradient = compute_log_density(preconditioner.apply_inverse(position))
        expected_gradient[[0, 3]] = preconditioner.matrix.T @ expected_gradient[[0, 3]]
        assert value == pytest.approx(expected_value, rel=1e-12)
        np.testing.assert_allclose(gradient, expected_gradient, atol=1e-9)


def test_fit_does_not_affect_models_in_other_threads(table, expected_idata):
    """The fit blocks on entry to `nutpie.sample` while the main thread compiles and samples."""
    is_sampling = Event()
    is_released = Event()
    original_fastmath = pytensor.config.numba__fastmath

    def pause_chains(stack_frame, event, argument):
        if event == "call" and stack_frame.f_code is nutpie.sample.__code__:
            is_sampling.set()
            is_released.wait(TIMEOUT_SECONDS)

    def fit_with_pause():
        sys.setprofile(pause_chains)
        try:
            return fit_model(table)
        finally:
            sys.setprofile(None)
            is_sampling.set()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(fit_with_pause)
        try:
            assert is_sampling.wait(TIMEOUT_SECONDS)
            assert not future.done()
            assert pytensor.config.numba__fastmath == original_fastmath

            with pm.Model() as model:
                pm.Normal("x", pm.Data("center", 0.0), 0.01)
            idata = pm.sample(100, model=model, chains=1, random_seed=0, quiet=True)
            compiled = nutpie.compile_pymc_model(model).with_data(center=5.0)
            shifted_idata = nutpie.sample(compiled, draws=100, chains=1, seed=0, progress_bar=False)
        finally:
            is_released.set()

    assert float(idata["posterior"]["x"].mean()) == pytest.approx(0, abs=0.01)
    assert float(shifted_idata["posterior"]["x"].mean()) == pytest.approx(5, abs=0.01)
    assert future.result().idata["posterior"]["coef"].equals(expected_idata["posterior"]["coef"])


def test_limit_blas_threads_restores_limit_after_overlapping_calls():
    def get_blas_limits():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2):
        first_context = limit_blas_threads()
        second_context = limit_blas_threads()
        first_context.__enter__()
        second_context.__enter__()

        first_context.__exit__(None, None, None)
        assert get_blas_limits() == {1}

        second_context.__exit__(None, None, None)
        assert get_blas_limits() == {2}


@pytest.mark.parametrize("options", [{"cores": 1}, {"progressbar": "combined"}])
def test_fit_is_reproducible_across_options(table, expected_idata, options):
    posterior = fit_model(table, **options).idata["posterior"]

    xr.testing.assert_equal(posterior.dataset, expected_idata["posterior"].dataset)


@pytest.mark.parametrize(
    "convert_labels",
    [
        lambda labels: labels.map(make_date),
        lambda labels: labels.astype("Int32"),
        lambda labels: pd.to_datetime(labels.map(make_date)).dt.tz_localize("UTC"),
    ],
    ids=["date", "Int32", "timestamp"],
)
def test_fit_preserves_labels_of_any_type(table, expected_idata, convert_labels):
    labels = convert_labels(table["person"])

    posterior = fit_model(table.assign(person=labels)).idata["posterior"]

    assert list(posterior.indexes["person"]) == list(labels.unique())
    np.testing.assert_array_equal(
        posterior["person_coef"], expected_idata["posterior"]["person_coef"]
    )


@pytest.mark.usefixtures("expected_idata")
def test_fit_preserves_labels_with_pymc_sampler(table):
    """PyMC's trace function shares Ops with the earlier fit, and must not bind to its copies."""
    labels = table["person"].map(make_date)
    options = {"nuts_sampler": "pymc", "compile_kwargs": {"mode": "FAST_COMPILE"}, "cores": 1}

    with az.rc_context({"data.index_origin": 1}):
        fit = fit_model(
            table.assign(person=labels), tune=3, draws=10, nuts={"max_treedepth": 2}, **options
        )

    assert list(fit.idata["posterior"].indexes["person"]) == list(labels.unique())
    assert list(fit.idata["posterior"].indexes["draw"]) == list(range(10))


@pytest.mark.parametrize("in_memory_limit", [trace_storage.MAX_IN_MEMORY_ELEMENTS, 1000])
def test_fit_ignores_arviz_index_origin(table, expected_idata, in_memory_limit, monkeypatch):
    monkeypatch.setattr(trace_storage, "MAX_IN_MEMORY_ELEMENTS", in_memory_limit)
    expected_summary = fit_model(table).summary()

    with az.rc_context({"data.index_origin": 1}):
        fit = fit_model(table)
        pd.testing.assert_frame_equal(fit.summary(), expected_summary)

    assert fit.idata["posterior"]["coef"].equals(expected_idata["posterior"]["coef"])


@pytest.mark.parametrize("in_memory_limit", [trace_storage.MAX_IN_MEMORY_ELEMENTS, 1000])
@pytest.mark.parametrize("option_name", ["max_treedepth", "maxdepth"])
def test_fit_limits_tree_depth(table, option_name, in_memory_limit, monkeypatch):
    monkeypatch.setattr(trace_storage, "MAX_IN_MEMORY_ELEMENTS", in_memory_limit)

    fit = fit_model(table, nuts={option_name: 2})

    assert fit.idata["sample_stats"]["depth"].max() == 2


def test_fit_on_disk_stores_no_variable_names(table, monkeypatch):
    """A variable name such as `coef[a:b]` is not a valid directory name on Windows."""
    original_sample = nutpie.sample
    stored_names = set()

    def record_names(*arguments, **options):
        trace = original_sample(*arguments, **options)
        stored_names.update(trace["posterior"].data_vars)
        return trace

    monkeypatch.setattr(nutpie, "sample", record_names)
    monkeypatch.setattr(trace_storage, "MAX_IN_MEMORY_ELEMENTS", 1000)

    fit = fit_model(table)

    assert "posterior_persons" in fit.idata
    assert stored_names == {"outputs", "position"}


def test_fit_stores_warmup_and_transformed_draws_on_request(table, expected_idata):
    options = {"discard_tuned_samples": False, "idata_kwargs": {"include_transformed": True}}

    idata = fit_model(table, **options).idata

    assert idata["warmup_posterior"].sizes["draw"] == FIT_OPTIONS["tune"]
    assert idata["unconstrained_posterior"]["person_coef_noise__"].shape == (2, 30, 30, 2)
    np.testing.assert_allclose(idata["posterior"]["coef"], expected_idata["posterior"]["coef"])
