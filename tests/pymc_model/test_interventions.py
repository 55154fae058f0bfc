"""`pm.do` on each documented variable changes `choice` as the reference likelihood predicts."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, optimize, stats

import choicezoo as cz
from tests.support import numpy_likelihoods
from tests.support.model_cases import CASES, UTILITY, read_data, simulate_table
from tests.support.pymc_graphs import (
    BUILT_CASE_PERSON_COUNT,
    build_case,
    compute_choice_logp,
    draw_point,
    evaluate_variables,
)
from tests.support.specialized_cases import SPECIALIZED_CASES

pytestmark = pytest.mark.usefixtures("python_backend")


def restrict_point(model, point):
    """Return the entries of `point` that are inputs of `model`."""
    return {variable.name: point[variable.name] for variable in model.value_vars}


def evaluate_intervention(model, values, point):
    """Return the log-likelihood and the value of every variable under `pm.do(model, values)`."""
    intervened_model = pm.do(model, values)
    variables = intervened_model.unobserved_RVs
    outputs = intervened_model.replace_rvs_by_values(variables)
    loglik, *output_values = intervened_model.compile_fn(
        [intervened_model.logp(intervened_model.observed_RVs), *outputs],
        inputs=intervened_model.value_vars,
        on_unused_input="ignore",
    )(restrict_point(intervened_model, point))
    names = [variable.name for variable in variables]
    return loglik, dict(zip(names, output_values, strict=True)) | values


def compute_reference_loglik(case, frame, params, point):
    """Return the log-likelihood with person coefficients from `params` and the noise in `point`."""
    rng = None
    if "coef_sd" in params and "person_noise" not in params:
        noise = np.zeros((BUILT_CASE_PERSON_COUNT, *params["coef"].shape))
        is_random = np.atleast_2d(params["coef_sd"])[0] > 0
        noise[..., is_random] = point.get("person_coef_noise__", point.get("person_normal_noise__"))
        rng = SimpleNamespace(normal=lambda size: noise)
    resolved_params = case.resolve_params(params, BUILT_CASE_PERSON_COUNT, rng)
    tasks_by_person = numpy_likelihoods.group_tasks_by_person(frame, case.terms)
    return numpy_likelihoods.compute_loglik(
        case.kind, resolved_params, tasks_by_person, **case.numpy_options
    )


@pytest.mark.parametrize("name", CASES)
def test_do_matches_reference_likelihood(name):
    case, frame, model = build_case(name)
    point = draw_point(model, 0)
    baseline_loglik = compute_choice_logp(model, point)

    for variable in set(case.true_params) & set(case.create_model().variable_dims):
        actual, params = evaluate_intervention(model, {variable: case.true_params[variable]}, point)

        expected = compute_reference_loglik(case, frame, params, point)
        assert actual != pytest.approx(baseline_loglik), variable
        assert actual == pytest.approx(expected), variable


@pytest.mark.parametrize("name", ["mixed", "money-worst", "tastes"])
def test_do_sets_person_coefficients(name):
    case, frame, model = build_case(name)
    variable = "person_normal" if "person_normal" in model else "person_coef"
    value = np.random.default_rng(0).normal(size=model[variable].type.shape)

    actual, params = evaluate_intervention(model, {variable: value}, draw_point(model, 0))

    assert actual == pytest.approx(case.compute_loglik(params, frame))


@pytest.mark.parametrize("name", SPECIALIZED_CASES)
def test_do_changes_likelihood_of_specialized_models(name):
    model, make_data = SPECIALIZED_CASES[name]
    _, data = make_data().split(0.1, random_seed=0)
    pymc_model = model.build(data)
    problem = model._create_problem(data)
    point = draw_point(pymc_model, 0)
    values = evaluate_variables(pymc_model, draw_point(pymc_model, 1))
    baseline_loglik = compute_choice_logp(pymc_model, point)

    for variable in model.variable_dims:
        actual, params = evaluate_intervention(pymc_model, {variable: values[variable]}, point)

        population = problem.distribution_factory(params)
        parameters = population.transform_noise(problem.design.person_covariates)
        expected = problem.likelihood.compute_group_loglik(parameters).sum()
        assert actual != pytest.approx(baseline_loglik, rel=1e-9), variable
        assert actual == pytest.approx(expected), variable


@pytest.mark.parametrize("name", ["families-shifted", "money-worst"])
def test_do_on_skewed_moments_sets_underlying_normals(name):
    case, _, model = build_case(name)
    moments = {variable: case.true_params[variable] for variable in ("coef", "coef_sd")}

    _, params = evaluate_intervention(model, moments, draw_point(model, 0))

    for variable in ("normal_mean", "normal_sd"):
        assert params[variable] == pytest.approx(case.true_params[variable], abs=1e-4)


def test_do_on_censored_mean_keeps_standard_deviation():
    _, _, model = build_case("families-shifted")
    values = {"coef": np.array([0.5, -0.2, 0.1])}

    _, params = evaluate_intervention(model, values, draw_point(model, 0))

    normal = stats.norm(params["normal_mean"][1], params["normal_sd"][1])
    mean, _ = integrate.quad(lambda x: x * normal.pdf(x), -np.inf, 0)
    second_moment, _ = integrate.quad(lambda x: x**2 * normal.pdf(x), -np.inf, 0)
    assert mean == pytest.approx(-0.2)
    assert np.sqrt(second_moment - mean**2) == pytest.approx(params["coef_sd"][1])


@pytest.mark.parametrize("share", [[0.8, 0.5], [0.35, 0.9]])
def test_do_on_taste_shares_sets_memberships(share):
    case, frame, model = build_case("tastes")
    point = draw_point(model, 0)

    actual, params = evaluate_intervention(model, {"share": np.array(share)}, point)

    params["membership"] = optimize.fsolve(
        lambda membership: membership / (1 - np.prod(1 - membership)) - share, share
    )
    assert actual == pytest.approx(compute_reference_loglik(case, frame, params, point))


def test_do_keeps_gradient_of_other_variables():
    """With `coef` set, `coef_sd` affects `choice` only through the inverse of the moment map."""
    case, _, model = build_case("families-shifted")
    intervened_model = pm.do(model, {"coef": case.true_params["coef"]})
    point = restrict_point(intervened_model, draw_point(model, 0))

    actual = intervened_model.compile_dlogp([intervened_model["normal_sd_standard"]])(point)

    compute_logp = intervened_model.compile_logp()
    name = "normal_sd_standard_log__"
    expected = []
    for step in 1e-5 * np.eye(2):
        forward_logp = compute_logp(point | {name: point[name] + step})
        backward_logp = compute_logp(point | {name: point[name] - step})
        expected.append((forward_logp - backward_logp) / 2e-5)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_do_changes_simulated_choices():
    _, frame, model = build_case("mnl")
    intervened_model = pm.do(model, {"coef": np.array([0, 0, 1e6])})

    choices = pm.draw(intervened_model["choice"], random_seed=0)

    available_rows = frame[frame["available"] == 1]
    expected = available_rows.loc[available_rows.groupby(["person", "task"])["c"].idxmax(), "alt"]
    assert list(np.array(model.coords["alt"])[choices]) == list(expected)


def test_do_changes_survey_weight_potential():
    case = CASES["latent"]
    frame = simulate_table(case, BUILT_CASE_PERSON_COUNT, 7, seed=1)
    weights = np.linspace(0.5, 1.5, BUILT_CASE_PERSON_COUNT)
    model = case.create_model().build(case.read_data(frame.assign(weight=weights[frame["person"]])))
    intervened_model = pm.do(model, case.true_params)

    actual = intervened_model.compile_fn(intervened_model.datalogp, inputs=[])({})

    logliks = [case.compute_loglik(case.true_params, rows) for _, rows in frame.groupby("person")]
    assert actual == pytest.approx(weights @ logliks)


@pytest.mark.parametrize(
    ("name", "variable", "value", "message"),
    [
        ("latent-money-ranked", "share", [0.9, 0.1], "Set 'membership_coef'"),
        ("tastes-traits", "share", [0.9, 0.4], "Set 'membership_coef'"),
        ("tastes-traits", "membership", [0.9, 0.4], "Set 'membership_coef'"),
        ("latent", "share", [0.9, 0.4], "sum to 1"),
        ("tastes", "share", [0.3, 0.4], "at least one taste"),
        ("tastes", "membership", [1.3, 0.4], "between 0 and 1"),
        ("mixed", "coef_sd", [1, 1, 1], "not in random="),
        ("mixed", "coef_sd", [-1, 0, 1], "at least 0"),
        ("mixed-correlated", "coef_corr", 1.9 * np.eye(3) - 0.9, "positive definite"),
        ("families-shifted", "coef_corr", 0.7 * np.eye(3) + 0.3, "uniform and triangular"),
        ("families-shifted", "coef", [-1, -1, 1], "family's sign"),
        ("nested", "dissimilarity", [-0.5, 0.5], "positive"),
        ("crossed-ranked", "allocation", [0.5, 0.7], "sum to 1"),
    ],
)
def test_do_rejects_invalid_values(name, variable, value, message):
    _, _, model = build_case(name)

    with pytest.raises(ValueError, match=message):
        evaluate_intervention(model, {variable: np.array(value, float)}, draw_point(model, 0))


def test_do_rejects_share_of_single_segment():
    _, frame, _ = build_case("mnl")
    model = cz.LatentClass(UTILITY, 1).build(read_data(frame.drop(columns="weight"), False))

    with pytest.raises(ValueError, match="always 1"):
        evaluate_intervention(model, {"share": np.array([0.5])}, model.initial_point())
