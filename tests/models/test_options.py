"""Mixing distributions, covariates and nests: their reported parameters and their priors."""

import warnings

import numpy as np
import preliz as pz
import pytest
from scipy import stats

import choicezoo as cz
from tests.support.model_cases import (
    CASES,
    MULTILEVEL_NESTS,
    UTILITY,
    compute_person_covariate,
    make_choice_sets,
    read_data,
    simulate_table,
)
from tests.support.prior_draws import assert_distributed_as, draw_from_prior

DATA_WITHOUT_CHOICES = read_data(make_choice_sets(False, 3, 4, np.random.default_rng(0)), False)


@pytest.mark.parametrize(
    "family", ["lognormal", "-lognormal", "censored", "-censored", "uniform", "triangular"]
)
def test_params_are_on_natural_scale(family):
    """The mean, sd, covariate effect and sign of the correlation are those of the coefficient."""
    draw_count = 200_000
    true_mean = -0.8 if family.startswith("-") else 0.8
    is_correlated = family not in ("uniform", "triangular")
    correlation = np.eye(3)
    if is_correlated:
        correlation[0, 1] = correlation[1, 0] = 0.5
    true_params = {"coef": [true_mean, 0, 0], "coef_sd": [0.6, 1, 1], "coef_corr": correlation}
    model = cz.MixedLogit(UTILITY, {"a": family, "*": "normal"}, True, covariates="z")
    problem = model._create_problem(DATA_WITHOUT_CHOICES, for_estimation=False)
    population = model._parse_params(true_params | {"coef_shift": {"a": {"z": 0.001}}}, problem)
    noise = np.random.default_rng(0).normal(size=(draw_count, 1, 3))
    covariates = problem.design.person_covariates

    low_z_coef, mean_z_coef, high_z_coef = (
        population.transform_noise(covariates.select_persons([person]), noise).coef[:, 0]
        for person in range(3)
    )

    tolerance = 4 * 0.6 / np.sqrt(draw_count)
    assert mean_z_coef[:, 0].mean() == pytest.approx(true_mean, abs=tolerance)
    # The tolerance is wider for the standard deviation, since a lognormal has a heavy tail.
    assert mean_z_coef[:, 0].std() == pytest.approx(0.6, abs=3 * tolerance)
    z_range = np.ptp(compute_person_covariate(range(3)))
    assert (high_z_coef - low_z_coef)[:, 0].mean() / z_range == pytest.approx(0.001, rel=0.01)
    expected_correlation = 0.47 if is_correlated else 0
    assert np.corrcoef(mean_z_coef.T)[0, 1] == pytest.approx(expected_correlation, abs=0.04)
    reported_params = model._coefficient_options.resolve_terms(problem.design).to_params(population)
    for name, true_value in true_params.items():
        assert np.allclose(reported_params[name], true_value, atol=1e-7)


def test_params_keep_covariate_center_on_other_data():
    case = CASES["families-shifted"]
    frame = simulate_table(case, 60, 8, seed=0)
    with warnings.catch_warnings(action="ignore"):
        estimate = case.create_model().estimate(case.read_data(frame), random_seed=0, draws=32)
    subset_data = case.read_data(frame[frame["z"] > 5])
    problem = case.create_model()._create_problem(subset_data)

    population = case.create_model()._parse_params(estimate.params, problem)
    actual = population.compute_person_means(problem.design.person_covariates)

    expected_center = compute_person_covariate(range(60)).mean()
    assert estimate.params["centre"].item() == pytest.approx(expected_center)
    covariates = estimate._problem.encoder.transform(subset_data).person_covariates
    assert np.allclose(actual, estimate._get_populations()[0].compute_person_means(covariates))


def test_check_warns_of_family_with_wrong_sign():
    data = read_data(simulate_table(CASES["mnl"], 40, 10, seed=0), False)

    for model, message in (
        (cz.MixedLogit(UTILITY, {"b": "lognormal"}), "'b'.*'-lognormal' or"),
        (cz.MixedLogit(UTILITY, wtp_space="a"), "'a'.*'lognormal' or"),
    ):
        with pytest.warns(cz.ConvergenceWarning, match=message):
            model.check(data)
    with warnings.catch_warnings(action="error"):
        cz.MixedLogit(UTILITY, {"a": "censored", "b": "-lognormal"}).check(data)


def test_priors_apply_to_named_variables():
    priors = {
        "coef": {"a": pz.Normal(30, 5)},
        "normal_mean": pz.Normal(-1, 0.2),
        "normal_sd": pz.Gamma(4, 8),
    }
    model = cz.MixedLogit(UTILITY, {"c": "fixed", "*": "normal"}, wtp_space="b", priors=priors)
    coef, coef_sd, normal_mean, normal_sd = draw_from_prior(
        model, ["coef", "coef_sd", "normal_mean", "normal_sd"]
    )
    assert_distributed_as(coef[:, 0], stats.norm(30, 5))
    assert not coef_sd[:, 2].any()
    assert_distributed_as(normal_mean[:, 0], stats.norm(-1, 0.2))
    assert_distributed_as(normal_sd[:, 0], stats.gamma(4, scale=1 / 8))
    assert np.allclose(coef[:, 1], -np.exp(normal_mean + normal_sd**2 / 2)[:, 0])

    priors = {
        "dissimilarity": {"outer": pz.Uniform(0.5, 0.9)},
        "dissimilarity_ratio": pz.Beta(3, 3),
    }
    model = cz.NestedLogit(UTILITY, MULTILEVEL_NESTS, priors=priors)
    [dissimilarity] = draw_from_prior(model, ["dissimilarity"])
    inner, outer, even = dissimilarity.T
    assert_distributed_as(outer, stats.uniform(0.5, 0.4))
    assert_distributed_as(even, stats.beta(2, 1))
    assert_distributed_as(inner / outer, stats.beta(3, 3))

    model = cz.CrossNestedLogit(UTILITY, {"x": ["p", "t"], "y": ["q", "t"], "w": ["r", "t"]})
    [allocations] = draw_from_prior(model, ["allocation"])
    for allocation in allocations.T:
        assert_distributed_as(allocation, stats.beta(2, 4))


def test_likelihood_reduces_to_single_level_nested_logit():
    """It does so with an allocation of 1, or a subnest with its parent's dissimilarity."""
    data = read_data(simulate_table(CASES["nested"], 20, 5, seed=0, is_ragged=True), False)

    def compute_loglik(model, **params):
        problem = model._create_problem(data)
        population = model._parse_params({"coef": [1, -0.7, 0.4]} | params, problem)
        parameters = population.transform_noise(problem.design.person_covariates)
        return problem.likelihood.compute_group_loglik(parameters).sum()

    single_level_model = cz.NestedLogit(UTILITY, {"odd": ["p", "r", "t"], "even": ["q", "s"]})
    expected = pytest.approx(compute_loglik(single_level_model, dissimilarity=[0.4, 0.7]))
    case = CASES["crossed-ranked"]
    cross_nested_model = case.create_model()
    fixed_allocation_model = case.create_model(allocation={"t": {"odd": 1 - 1e-12, "even": 1e-12}})
    multilevel_model = cz.NestedLogit(UTILITY, MULTILEVEL_NESTS)

    assert (
        compute_loglik(cross_nested_model, dissimilarity=[0.4, 0.7], allocation=[1, 0]) == expected
    )
    assert compute_loglik(fixed_allocation_model, dissimilarity=[0.4, 0.7]) == expected
    assert compute_loglik(multilevel_model, dissimilarity=[0.4, 0.4, 0.7]) == expected

    estimate = cz.NestedLogit(UTILITY, MULTILEVEL_NESTS, shared=True).estimate(data)
    dissimilarity = estimate.params["dissimilarity"].to_series()
    assert dissimilarity["inner"] <= dissimilarity["outer"] == dissimilarity["even"]


def test_summary_robust_errors_are_invariant_to_weight_scale():
    frame = simulate_table(CASES["mnl"], 40, 5, seed=0)
    weight = 1 + frame["person"] % 3

    expected = cz.MNL(UTILITY).estimate(read_data(frame.assign(weight=0.5 * weight), False))
    actual = cz.MNL(UTILITY).estimate(read_data(frame.assign(weight=1000.5 * weight), False))

    for se_kind in ("robust", "clustered"):
        assert np.allclose(expected.summary(se_kind), actual.summary(se_kind), rtol=1e-4)


def test_choose_count_fits_one_segment_baseline_with_membership():
    data = read_data(simulate_table(CASES["mnl"], 60, 10, seed=0), False)
    model = cz.LatentClass(UTILITY, 2, "z")

    with warnings.catch_warnings(action="ignore"):
        count_choice = cz.choose_count(model, data, counts=[1, 2], random_seed=0)

    assert count_choice.table["loglik"].notna().all()
