"""The log density and the gradient of the PyMC graph of every model case."""

from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytest

from tests.support.model_cases import CASES, simulate_table
from tests.support.pymc_graphs import (
    compute_choice_logp,
    compute_gradients,
    draw_point,
    evaluate_variables,
)

pytestmark = pytest.mark.parametrize("name", CASES)

PERSON_COUNT = 9


@pytest.fixture(autouse=True)
def python_backend():
    """Skip graph compilation. test_fit.py covers the Numba backend."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


@cache
def get_cached_table(name):
    return simulate_table(CASES[name], persons=PERSON_COUNT, tasks=7, seed=1, is_ragged=True)


def build_with_pilot(case, data):
    """Return the PyMC model that `fit` samples."""
    problem = case.create_model()._create_problem(data)
    model = problem.model  # whose defaults are resolved
    pilot = model._fit_pilot(problem.likelihood, np.random.default_rng(0), None)
    return model._build_pymc_model(problem, pilot)[0]


def test_logp_matches_reference_likelihood(name):
    case = CASES[name]
    frame = get_cached_table(name)
    model = case.create_model().build(case.read_data(frame))

    for seed in range(3):
        point = draw_point(model, seed)
        expected = case.compute_loglik(evaluate_variables(model, point), frame)
        [pointwise_logp, *_] = compute_choice_logp(model, point, sum=False)
        assert compute_choice_logp(model, point) == pytest.approx(expected, rel=1e-10)
        assert pointwise_logp.sum() == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("use_pilot", [False, True], ids=["build", "fit"])
def test_gradient_matches_finite_differences(name, use_pilot):
    case = CASES[name]
    data = case.read_data(simulate_table(case, persons=6, tasks=24, seed=2, is_ragged=True))
    model = build_with_pilot(case, data) if use_pilot else case.create_model().build(data)
    point = draw_point(model, 0)
    compute_logp = model.compile_logp()
    rng = np.random.default_rng(0)

    for variable, gradient in compute_gradients(model, point).items():
        value = point[variable]
        for _ in range(2):
            step = 1e-6 * rng.normal(size=value.shape)
            forward_logp = compute_logp(point | {variable: value + step})
            backward_logp = compute_logp(point | {variable: value - step})
            assert (forward_logp - backward_logp) / 2 == pytest.approx(
                gradient @ step.ravel(), rel=1e-5, abs=1e-10
            ), variable


def compile_untransformed_logp(model):
    """Return the joint log density as a function of the free variables' constrained values."""
    free_values = {variable: variable.type(name=variable.name) for variable in model.free_RVs}
    observed_values = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
    terms = pm.logprob.conditional_logp(free_values | observed_values).values()
    return pytensor.function(list(free_values.values()), sum(term.sum() for term in terms))


def compute_declared_log_jacobian(model, variable, point):
    """Return the log-Jacobian term that the transform of `variable` adds to the log density."""
    logp_with_jacobian = model.logp([model[variable]], jacobian=True)
    logp_without_jacobian = model.logp([model[variable]], jacobian=False)
    return model.compile_fn(
        logp_with_jacobian - logp_without_jacobian,
        inputs=model.value_vars,
        on_unused_input="ignore",
    )(point)


def test_pilot_preserves_density_of_built_model(name):
    """The pilot only reparameterizes the sampler's space, with the correct Jacobian."""
    case = CASES[name]
    data = case.read_data(simulate_table(case, persons=3, tasks=24, seed=3))
    built_model = case.create_model().build(data)
    pilot_model = build_with_pilot(case, data)
    compute_expected_logp = compile_untransformed_logp(built_model)
    free_names = [variable.name for variable in built_model.free_RVs]
    variables = {variable.name: variable for variable in pilot_model.unobserved_value_vars}
    compute_free_values = pilot_model.compile_fn(
        [variables[free_name] for free_name in free_names], inputs=pilot_model.value_vars
    )

    log_jacobian_errors = []
    for seed in range(3):
        point = draw_point(pilot_model, seed)
        free_values = compute_free_values(point)
        actual = pilot_model.compile_logp(jacobian=False)(point)
        assert actual == pytest.approx(compute_expected_logp(*free_values), rel=1e-9)

        for variable in {"person_coef", "person_normal"} & set(variables):
            # The transform is affine in the noise, so unit steps give its exact Jacobian.
            index = free_names.index(variable)
            noise_name = f"{variable}_noise__"
            noise = point[noise_name]
            jacobian = []
            for step in np.eye(noise.size).reshape(-1, *noise.shape):
                perturbed_values = compute_free_values(point | {noise_name: noise + step})
                jacobian.append((perturbed_values[index] - free_values[index]).ravel())
            log_jacobian = compute_declared_log_jacobian(pilot_model, variable, point)
            log_jacobian_errors.append(log_jacobian - np.linalg.slogdet(jacobian).logabsdet)
    assert np.allclose(log_jacobian_errors, 0, atol=1e-7)


def test_logp_is_accurate_at_utilities_of_700(name):
    case = CASES[name]
    frame = get_cached_table(name)
    model = case.create_model().build(case.read_data(frame))
    point = draw_point(model, 4)
    x = frame.assign(Intercept=1.0)[case.terms].dropna().to_numpy()

    def compute_max_utility():
        params = case.resolve_params(evaluate_variables(model, point), PERSON_COUNT)
        coef = params["person_coef"] if "normal_mean" in params else params["coef"]
        return abs(np.inner(x, coef)).max()

    while compute_max_utility() < 700:
        point["coef_standard"] *= 1.5

    expected = case.compute_loglik(evaluate_variables(model, point), frame)
    assert compute_choice_logp(model, point) == pytest.approx(expected, rel=1e-10)
    assert np.isfinite(model.compile_dlogp()(point)).all()


def test_logp_keeps_person_prior_as_sd_vanishes(name):
    """If rounding removed the noise's prior, the density would be flat in it and chains stuck."""
    case = CASES[name]
    if "coef_sd" not in case.true_params:
        pytest.skip("The model has no random coefficients.")
    model = case.create_model().build(case.read_data(get_cached_table(name)))
    point = draw_point(model, 6)
    compute_logp = model.compile_logp()
    sd_name = next(key for key in point if key.startswith(("coef_sd_standard", "coef_sd_overall")))
    sd_names = {sd_name, "normal_sd_standard_log__"}
    for key in (key for key in point if key in sd_names or key.startswith("coef_sd_intercept")):
        point[key] = np.full_like(point[key], -55)
    [noise_name] = [key for key in point if key.startswith("person_")]
    noise = point[noise_name]

    actual = compute_logp(point) - compute_logp(point | {noise_name: np.zeros_like(noise)})

    assert actual == pytest.approx(-0.5 * (noise**2).sum(), rel=1e-3)


def test_logp_is_invariant_to_row_order_and_units(name):
    """A point of the sampler's space has the same density, which includes the default priors."""
    case = CASES[name]
    frame = get_cached_table(name)
    transformed_frame = frame.sample(frac=1, random_state=0).assign(
        a=frame["a"] * 1e4, c=frame["c"] / 500, z=30 * frame["z"] - 7
    )
    scales = [{"a": 1e4, "c": 1 / 500}.get(term, 1) for term in case.terms]

    original_model = case.create_model().build(case.read_data(frame))
    transformed_model = case.create_model().build(case.read_data(transformed_frame))

    point = draw_point(original_model, 5)
    expected_logp = original_model.compile_logp()(point)
    assert transformed_model.compile_logp()(point) == pytest.approx(expected_logp, rel=1e-9)
    assert np.allclose(
        evaluate_variables(transformed_model, point)["coef"] * scales,
        evaluate_variables(original_model, point)["coef"],
    )
