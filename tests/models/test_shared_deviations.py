"""The multi-taste model whose tastes share each person's deviation."""

from functools import cache

import numpy as np
import preliz as pz
import pymc as pm
import pytensor
import pytest
from pytensor.graph.traversal import ancestors
from scipy.special import logsumexp

import choicezoo as cz
from choicezoo.estimation.multi_taste.variational import SharedDeviationDensity
from choicezoo.likelihood.catalog.factored import FactoredLikelihood
from choicezoo.pymc_model import choice_distribution
from tests.support import numpy_likelihoods
from tests.support.model_cases import CASES, UTILITY, compute_person_covariate, simulate_table
from tests.support.pymc_graphs import (
    UNCOMPILED_SAMPLER_OPTIONS,
    compute_choice_logp,
    draw_point,
    evaluate_variables,
)
from tests.support.shared_deviations import (
    compute_picks_loglik,
    compute_subset_log_prior,
    list_subsets,
    simulate_picks,
)
from tests.support.short_fits import fit_two_chains

pytestmark = pytest.mark.xdist_group("shared-deviations")

PICKS = simulate_picks(12, 20, 3, 2, seed=0, missing_fraction=0.1)


@pytest.fixture(autouse=True)
def python_backend():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


def compute_person_coef(params, has_intercept=True):
    """Return the coefficients (person, taste, term), from the variables of one draw."""
    coef = params["coef"] + (params["coef_sd"] * params["person_noise"])[:, None]
    if has_intercept and len(params["coef"]) > 1:
        coef[..., 0] += params["taste_sd"] * params["taste_noise"]
    return coef


def compute_reference_loglik(params):
    subsets = list_subsets(len(params["coef"]))
    utility = compute_person_coef(params) @ PICKS.x.T + params["group_effect"]
    log_prior = compute_subset_log_prior(subsets, params["membership"])
    return logsumexp(compute_picks_loglik(utility, PICKS.responses, subsets, log_prior), 1).sum()


@pytest.mark.parametrize(
    ("utility", "deviations", "expected_dims"),
    [
        ("x1", "auto", ("taste", "term")),
        ("x1 + (x1 | x2)", "auto", ("taste", "term")),
        ("x1 + (1 | item)", "auto", ("term",)),
        ("x1 + (1 | item)", "by_taste", ("taste", "term")),
        ("x1", "shared", ("term",)),
    ],
)
def test_deviations_resolve_by_item_effects(utility, deviations, expected_dims):
    model = cz.MultiTaste(utility, 2, deviations=deviations).build(PICKS.to_data())

    assert model.named_vars_to_dims["coef_sd"] == expected_dims
    assert ("taste_sd" in model) == (expected_dims == ("term",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deviations": "share"}, "'shared'"),
        ({"deviations": "shared", "heterogeneous": False}, "heterogeneous=True"),
        ({"deviations": "shared", "covariates": "z"}, "deviations='by_taste'"),
        ({"covariates": "z"}, "deviations='by_taste'"),
        ({"deviations": "by_taste", "priors": {"taste_sd": pz.HalfNormal(1)}}, "taste_sd"),
    ],
)
def test_invalid_options_raise(options, message):
    frame = PICKS.to_frame()
    data = PICKS.to_data(frame.assign(z=frame["person"] % 3))

    with pytest.raises(ValueError, match=message):
        cz.MultiTaste(PICKS.utility, 2, **options).build(data)


@pytest.mark.parametrize("deviations", ["auto", "shared"])
def test_survey_weights_raise(deviations):
    frame = simulate_table(CASES["tastes"], 6, 8, seed=0)
    data = CASES["tastes"].read_data(frame.assign(weight=0.5 + frame["person"] / 7))

    with pytest.raises(ValueError, match="Survey weights need deviations='by_taste'"):
        cz.MultiTaste("a + (1 | alt)", 2, deviations=deviations).check(data)


def test_transform_noise_has_stated_covariance():
    picks = simulate_picks(4, 20, 3, 3, seed=0)
    problem = cz.MultiTaste(picks.utility, 3)._create_problem(picks.to_data())
    population = problem.distribution_factory(picks.params)

    coef = population.transform_noise(problem.design.person_covariates, np.eye(9).reshape(9, 3, 3))

    factor = (coef.coef - picks.params["coef"]).reshape(9, 9)
    expected = np.kron(np.ones((3, 3)), np.diag(picks.params["coef_sd"] ** 2))
    expected += np.kron(np.eye(3), np.diag([picks.params["taste_sd"] ** 2, 0, 0]))
    np.testing.assert_allclose(factor.T @ factor, expected, atol=1e-12)


@pytest.mark.parametrize("taste_count", [1, 3])
def test_documented_variables_determine_choice(taste_count):
    model = cz.MultiTaste(PICKS.utility, taste_count).build(PICKS.to_data())
    point = draw_point(model, 0)
    params = evaluate_variables(model, point)
    other_params = evaluate_variables(model, draw_point(model, 1))
    names = ["coef", "coef_sd", "group_effect"] + ["taste_sd", "membership"] * (taste_count > 1)

    assert compute_choice_logp(model, point) == pytest.approx(compute_reference_loglik(params))
    documented = {model[name] for name in (*names, "group_sd", "share")}
    assert documented <= set(ancestors([model["choice"]]))
    for name in names:
        intervened = pm.do(model, {name: other_params[name]})
        actual = compute_choice_logp(
            intervened, {variable.name: point[variable.name] for variable in intervened.value_vars}
        )
        expected = compute_reference_loglik(params | {name: other_params[name]})
        assert actual == pytest.approx(expected), name


@pytest.mark.parametrize(
    ("case_name", "utility", "taste_count", "options"),
    [
        ("tastes", UTILITY, 2, {}),
        ("tastes", UTILITY, 1, {}),
        ("tastes-traits", UTILITY, 2, {"membership": "z"}),
        ("tastes-picks", f"0 + {UTILITY}", 2, {"temperature": 0.5}),
    ],
    ids=["choice sets", "one taste", "outside option", "no intercept"],
)
@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
def test_likelihood_and_estimators_support_other_data(case_name, utility, taste_count, options):
    case = CASES[case_name]
    frame = simulate_table(case, 9, 12, seed=1, is_ragged=True)
    data = case.read_data(frame)
    model = cz.MultiTaste(utility, taste_count, deviations="shared", **options)
    terms = model.get_terms(data)
    pymc_model = model.build(data)
    point = draw_point(pymc_model, 0)

    params = evaluate_variables(pymc_model, point)
    params["person_coef"] = compute_person_coef(params, "Intercept" in terms)
    if "membership" in options:
        z = compute_person_covariate(range(9))
        params["person_logits"] = np.transpose(params["membership_coef"] @ [np.ones(9), z])
    expected = numpy_likelihoods.compute_loglik(
        "tastes",
        params,
        numpy_likelihoods.group_tasks_by_person(frame, terms),
        case.has_zero_utility_option,
        temperature=model.temperature,
    )
    assert compute_choice_logp(pymc_model, point) == pytest.approx(expected)

    # The pilot's model has a finite density, and an estimate has all that `simulate` needs.
    problem = model._create_problem(data)
    start = model._parse_params({name: params[name] for name in model.variable_dims}, problem)
    pilot = model._fit_pilot(problem.likelihood, np.random.default_rng(0), start)
    pilot_model, _ = model._build_pymc_model(problem, pilot)
    assert np.isfinite(pilot_model.compile_logp()(pilot_model.initial_point()))
    estimate = model.estimate(data, method="variational", starts=1, random_seed=0)
    assert set(estimate.params) == set(model.variable_dims)
    assert (estimate.summary()["estimate"] != 0).all()  # a constant would have no R-hat in a fit
    assert ("taste_sd" in estimate.summary().index) == ("Intercept" in terms)
    assert not model.simulate(data, estimate.params).tasks.has_same_choices(data.tasks)
    assert estimate.score()["loglik"] > estimate.score(persons="new")["loglik"]


def test_user_priors_replace_defaults():
    priors = {
        "taste_sd": pz.Uniform(2, 2.1),
        "coef_sd": {"Intercept": pz.Uniform(3, 3.1), "x1": pz.Uniform(4, 4.1)},
        "coef": {"x2": pz.Uniform(5, 5.1)},
    }
    model = cz.MultiTaste(PICKS.utility, 2, priors=priors).build(PICKS.to_data())

    variables = [model[name] for name in priors]
    taste_sd, coef_sd, coef = pm.draw(variables, draws=20, random_seed=0)

    actual = np.column_stack([taste_sd, coef_sd[:, :2], coef[..., 2]])
    np.testing.assert_allclose(actual - [2, 3, 4, 5, 5], 0.05, atol=0.05)
    assert np.ptp(coef_sd[:, 2]) > 0.1


def test_simulate_matches_moments_of_reference():
    """The dependence between a person's picks reflects the correlation between their tastes."""
    person_count = 6000
    picks = simulate_picks(person_count, 6, 2, 3, seed=2)

    data = cz.MultiTaste(picks.utility, 3).simulate(picks.to_data(), picks.params, random_seed=0)

    actual = data.to_frame().pivot(index="person", columns="item", values="choice").to_numpy()
    moments = [np.einsum("pi,pj->ij", x, x) / person_count for x in (1.0 * actual, picks.responses)]
    standard_error = np.sqrt(2 * moments[1] * (1 - moments[1]) / person_count)
    assert (abs(moments[0] - moments[1]) < 4 * standard_error).all()


def test_prior_ppc_covers_observed_statistics():
    table = cz.MultiTaste(PICKS.utility, 2).prior_ppc(PICKS.to_data(), draws=100)

    assert np.isfinite(table["z"]).all()
    assert not table["flagged"].any()


@pytest.mark.parametrize("taste_count", [1, 3])
def test_variational_gradient_matches_finite_differences(taste_count):
    rng = np.random.default_rng(0)
    model = cz.MultiTaste(f"{PICKS.utility} + (x1 | x2)", taste_count)
    likelihood = model._create_problem(PICKS.to_data()).likelihood
    density = SharedDeviationDensity(FactoredLikelihood.from_likelihood(likelihood, 0.25), 0.25)
    vector = rng.normal(0, 0.4, density.offsets[-1])

    _, actual = density.compute_log_density(vector)

    differences = [
        density.compute_log_density(vector + x)[0] - density.compute_log_density(vector - x)[0]
        for x in 1e-6 * np.eye(len(vector))
    ]
    np.testing.assert_allclose(actual, np.array(differences) / 2e-6, rtol=1e-5, atol=1e-6)


def test_mixed_logit_has_same_density_with_catalog_kernel(monkeypatch):
    picks = simulate_picks(5, 60, 3, 1, seed=0, missing_fraction=0.1)
    model = cz.MixedLogit(picks.utility)
    catalog_model = model.build(picks.to_data())
    monkeypatch.setattr(choice_distribution, "_MIN_CATALOG_ITEMS", np.inf)
    general_model = model.build(picks.to_data())
    point = draw_point(general_model, 0)

    assert catalog_model["choice"].owner.op.factored is not None
    assert general_model["choice"].owner.op.factored is None
    for compile_function in (pm.Model.compile_logp, pm.Model.compile_dlogp):
        actual, expected = (compile_function(x)(point) for x in (catalog_model, general_model))
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


@cache
def get_fit():
    model = cz.MultiTaste(PICKS.utility, 2)
    options = UNCOMPILED_SAMPLER_OPTIONS | {"var_names": ["coef"], "start": PICKS.params}
    return fit_two_chains(model, PICKS.to_data(), draws=50, tune=10, **options)


def test_fit_with_var_names_keeps_person_coefficients(tmp_path):
    fit = get_fit()
    fit.save(tmp_path / "fit.nc")
    loaded_fit = cz.load(tmp_path / "fit.nc")
    params = {name: x[1, -1].to_numpy() for name, x in fit.idata["posterior"].data_vars.items()}

    *_, draw = loaded_fit._draws.iter_person_parameters(slice(None))

    actual = fit._problem.likelihood.compute_group_loglik(draw).sum()
    assert actual == pytest.approx(compute_reference_loglik(params))
    assert loaded_fit.model.deviations == "shared"
    assert loaded_fit.predict().equals(fit.predict())
    assert loaded_fit.diagnose().equals(fit.diagnose())


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImplicitFreezeWarning")  # from var_names=
def test_fit_build_draws_new_persons_and_items():
    fit = get_fit()
    frame = PICKS.to_frame().query("person == 0").drop(columns=["person", "choice"])
    frame = frame.assign(item=frame["item"] + 10)  # half of the items are new
    frame = frame.iloc[np.tile(range(len(frame)), 30)].assign(
        person=np.repeat(range(100, 130), len(frame))
    )
    data = cz.ChoiceData.from_picks(frame, person="person", item="item", observed=False)

    predictive = pm.sample_posterior_predictive(
        fit.idata, model=fit.build(data), var_names=["choice"], random_seed=0, progressbar=False
    )

    shares = predictive["posterior_predictive"]["choice"].mean("person").stack(i=("chain", "draw"))
    expected = fit.predict(data).groupby("item")["probability"].mean().to_numpy()
    assert (abs(shares.mean("i") - expected) < 4 * shares.std("i") / np.sqrt(100)).all()
