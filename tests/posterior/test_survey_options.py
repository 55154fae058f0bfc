"""Survey weights in the posteriors of models with mixing distributions, bounds or item effects."""

import numpy as np
import preliz as pz
import pytensor
import pytest
from pymc.initial_point import make_initial_point_fn
from scipy.special import logsumexp

import choicezoo as cz
from choicezoo.parameters.population import draw_qmc_normal
from tests.support import surveys
from tests.support.model_cases import CASES, NESTS, UTILITY, read_data, simulate_table

pytestmark = pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")  # short chains


@pytest.mark.parametrize(
    "name",
    ["mixed-correlated", "families-shifted", "latent-money-ranked", "latent-mixed", "tastes"],
)
def test_survey_potential_matches_qmc_integration(name):
    case = CASES[name]
    person_count = 40
    table = simulate_table(case, person_count, 8, seed=0)
    model = case.create_model()
    weight = np.where(np.arange(person_count) % 2, 0.25, 1.75)
    # Persons with larger weights have longer panels, so a constant error would not cancel.
    table = table.assign(weight=weight[table["person"]]).query("weight > 1 or task < 4")
    problem = model._create_problem(case.read_data(table))

    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        pilot = model._fit_pilot(problem.likelihood, np.random.default_rng(0), None)
        pymc_model, context = model._build_pymc_model(problem, pilot)
        draw_initial_point = make_initial_point_fn(
            model=pymc_model, overrides=context.initial_values, jitter_rvs=set()
        )
        point = draw_initial_point(0)
        output_names = ["survey_weights", *model.variable_dims]
        outputs = pymc_model.replace_rvs_by_values(
            [pymc_model[output_name] for output_name in output_names]
        )
        compute_outputs = pymc_model.compile_fn(
            outputs, inputs=pymc_model.value_vars, on_unused_input="ignore"
        )
        actual, *values = compute_outputs(point)

    population = problem.distribution_factory(dict(zip(model.variable_dims, values, strict=True)))
    loglik = [
        problem.likelihood.compute_group_loglik(
            population.transform_noise(problem.design.person_covariates, noise[None])
        )
        for noise in draw_qmc_normal(4096, population.mean.shape, 0)
    ]
    excess_weight = problem.design.person_weight - 1
    expected = excess_weight @ (logsumexp(loglik, axis=0) - np.log(len(loglik)))
    # Importance sampling gives each person's log-likelihood a standard error of about 0.1.
    tolerance = 1e-8 if population.sd is None else 4 * 0.1 * np.linalg.norm(excess_weight)
    assert actual == pytest.approx(expected, abs=tolerance)


def test_fit_keeps_adjusted_draws_within_bounds():
    """The choices follow an MNL, so the dissimilarities concentrate at their upper bound of 1."""
    table = simulate_table(CASES["mnl"], 100, 8, seed=0)
    table["weight"] = np.random.default_rng(0).lognormal(0, 1, 100)[table["person"]]
    model = cz.NestedLogit(UTILITY, NESTS, priors={"coef": {"c": pz.Uniform(0.35, 2)}})

    idata = model.fit(read_data(table, False), method="laplace", random_seed=0).idata

    posterior = idata["posterior"]
    pseudo_posterior = idata["pseudo_posterior"]
    assert posterior["dissimilarity"].max() <= 1
    assert posterior["coef"].sel(term="c").min() >= 0.35
    assert posterior["coef"].sel(term="a").std() > pseudo_posterior["coef"].sel(term="a").std()


def test_kfold_matches_loo_with_survey_weights():
    table = surveys.make_table(*surveys.draw_survey(100, 6, np.random.default_rng(0)))
    fit = cz.MNL("a + b").fit(surveys.read_table(table), method="laplace", random_seed=0)

    loo = fit.loo("person")
    kfold = fit.kfold("person", folds=5)

    paired_se = np.sqrt(100 * (kfold.elpd_i - loo.elpd_i).var().item())
    assert abs(kfold.elpd - loo.elpd) < 4 * paired_se < loo.p * 4


@pytest.mark.slow
def test_fit_item_effects_match_effective_sample():
    """Relative weights of 1 and nearly 0 select a subsample, whose unweighted fit is expected."""
    trips, venues = cz.datasets.dinners(trips=2400, venues=30, random_seed=0)
    is_selected = np.arange(len(trips)) % 3 == 0
    trip_options = {"venue": "venue", "origin": ("from_lat", "from_lon"), "venues": venues}
    weighted_trips = trips.assign(weight=np.where(is_selected, 1000.5, 1e-3))
    weighted_data = cz.ChoiceData.from_trips(weighted_trips, **trip_options, weight="weight")
    subsample_data = cz.ChoiceData.from_trips(trips[is_selected], **trip_options)
    fit_options = {"chains": 2, "random_seed": 0, "progressbar": False}

    actual = cz.GeographicChoice(rank=None).fit(weighted_data, **fit_options)
    expected = cz.GeographicChoice(rank=None).fit(subsample_data, **fit_options)

    expected_summary = expected.summary()
    mean_error = abs(actual.summary()["mean"] - expected_summary["mean"])
    assert (mean_error < 0.3 * expected_summary["sd"]).all()
    np.testing.assert_allclose(actual.summary()["sd"], expected_summary["sd"], rtol=0.2)
    assert actual.loo().elpd == pytest.approx(3 * expected.loo().elpd, abs=3)
