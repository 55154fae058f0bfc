"""The multi-taste paper's estimators (CCCP, Monte Carlo EM, IMML), against direct references."""

from functools import cache

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

import choicezoo as cz
from choicezoo.estimation.multi_taste import cccp, monte_carlo_em
from choicezoo.estimation.multi_taste.subset_em import compute_subset_weights
from choicezoo.likelihood.likelihood import LikelihoodParameters
from tests.support import numpy_likelihoods
from tests.support.model_cases import (
    CASES,
    TASTE_COEF,
    UTILITY,
    ModelCase,
    make_choice_sets,
    read_data,
    simulate_table,
)

HOMOGENEOUS_MODEL = cz.MultiTaste(UTILITY, 2, heterogeneous=False)


def make_homogeneous_case(is_binary):
    return ModelCase("tastes", cz.MultiTaste, {"coef": TASTE_COEF}, is_binary=is_binary)


@cache
def get_split_study():
    """Return a simulated study, its training data and its test data."""
    study = cz.datasets.multi_taste_study(persons=60, attributes=8, random_seed=3)
    return study, *study.data.split(random_seed=0)


@pytest.mark.parametrize("is_binary", [True, False], ids=["binary", "choice-sets"])
@pytest.mark.parametrize("seed", range(3))
def test_cccp_is_monotonic_and_reports_hard_maximum_loglik(is_binary, seed):
    case = make_homogeneous_case(is_binary)
    table = simulate_table(case, 30, 40, seed, is_ragged=True)
    persons = numpy_likelihoods.group_tasks_by_person(table, case.terms)

    def compute_hard_maximum_loglik(params):
        return numpy_likelihoods.compute_loglik(
            "tastes", params, persons, is_binary, temperature=1e-10
        )

    estimate = HOMOGENEOUS_MODEL.estimate(read_data(table, is_binary), random_seed=seed, starts=4)

    expected = compute_hard_maximum_loglik({"coef": estimate.params["coef"].to_numpy()})
    assert (np.diff(estimate.trace["objective"]) >= -1e-9).all()
    assert estimate.loglik == pytest.approx(expected)
    assert estimate.score()["loglik"] == pytest.approx(expected)
    assert expected > compute_hard_maximum_loglik(case.true_params)
    assert set(estimate.params) == {"coef"}


@pytest.mark.parametrize("seed", range(3))
def test_cccp_convex_step_matches_constrained_minimum(seed):
    """The reference is the epigraph form: one variable per row bounds all tastes' utilities."""
    table = simulate_table(make_homogeneous_case(True), 2, 40, seed)
    rng = np.random.default_rng(seed)
    design = HOMOGENEOUS_MODEL._create_problem(read_data(table, True)).design
    objective = cccp.CCCPObjective(design)
    initial_coef = rng.normal(size=(2, 4))
    x = objective.x
    linearization = objective.compute_linearization(objective.assign_tastes(initial_coef))

    def compute_epigraph_objective(variables):
        coef = variables[:8]
        max_utility = variables[8:]
        return np.logaddexp(0, max_utility).sum() - linearization.ravel() @ coef + coef @ coef / 50

    def compute_slack(variables):
        return (variables[8:] - variables[:8].reshape(2, 4) @ x.T).ravel()

    expected = minimize(
        compute_epigraph_objective,
        np.append(initial_coef, (initial_coef @ x.T).max(axis=0)),
        constraints={"type": "ineq", "fun": compute_slack},
        options={"maxiter": 500, "ftol": 1e-10},
    )
    assert expected.success

    minimizer = objective.minimize_upper_bound(initial_coef, linearization, 200)

    actual = objective.compute_upper_bound(minimizer.ravel(), linearization)[0]
    assert actual == pytest.approx(expected.fun, abs=0.02)  # a fifth of a standard error


def test_cccp_with_one_taste_matches_ridge_logit():
    table = simulate_table(CASES["mnl-picks"], 20, 100, seed=0)
    x = table[list("abc")]
    standardized = ((x - x.mean()) / x.std(ddof=0)).assign(intercept=1)
    ridge_logit = LogisticRegression(alpha=1 / 25, fit_intercept=False, tol=1e-10)
    expected = ridge_logit.fit(standardized, table["choice"]).predict_proba(standardized)[:, 1]

    estimate = cz.MultiTaste(UTILITY, 1, heterogeneous=False).estimate(read_data(table, True))

    assert np.allclose(estimate.predict()["probability"], expected, atol=1e-5)


def test_cccp_recovers_three_homogeneous_tastes():
    study = cz.datasets.multi_taste_study(membership=[1, 1, 1], spread=0, random_seed=0)
    model = cz.MultiTaste(study.utility, 3, heterogeneous=False)

    params = study.aligned(model.estimate(study.data, random_seed=0).params)

    # Each taste is the maximum in about 2,700 rows with utilities of 2 or -2, so the standard
    # errors are about 0.2.
    assert abs(params["coef"] - study.truth["coef"]).max() < 4 * 0.2


def test_monte_carlo_em_iteration_matches_update_equations():
    case = CASES["tastes-picks"]
    table = simulate_table(case, 5, 8, seed=1)
    draw_count = 32
    likelihood = case.create_model()._create_problem(read_data(table, True)).likelihood
    log_weights = compute_subset_weights(case.true_params["membership"])[0][None]
    initial_parameters = LikelihoodParameters(TASTE_COEF[None], log_weights, np.array([0.25]))

    iterations = monte_carlo_em.iter_monte_carlo_em(
        likelihood, initial_parameters, draw_count, np.random.default_rng(0)
    )
    first_iteration = next(iterations)
    second_iteration = next(iterations)

    # The same seed reproduces the estimator's draws.
    noise = monte_carlo_em._draw_moment_matched_noise(
        draw_count, (5, 2, 4), np.random.default_rng(0)
    )
    assert np.allclose(np.cov(noise[:, 0].reshape(draw_count, -1).T, ddof=0), np.eye(8))

    # E-step: the log joint density by draw, person and subset of tastes.
    coef_sd = np.sqrt(np.diagonal(first_iteration.covariance, axis1=1, axis2=2))
    coef_draws = TASTE_COEF + noise * coef_sd
    persons = numpy_likelihoods.group_tasks_by_person(table, case.terms)
    log_joint = [
        numpy_likelihoods.compute_person_loglik(tasks, [component])
        for person_coef in coef_draws
        for person, tasks in enumerate(persons)
        for component in numpy_likelihoods.list_components(
            "tastes", {**case.true_params, "person_coef": person_coef}, person, True
        )
    ]
    log_joint = np.reshape(log_joint, (draw_count, 5, 3))
    log_normalizer = logsumexp(log_joint, axis=(0, 2))
    assert first_iteration.loglik == pytest.approx((log_normalizer - np.log(draw_count)).sum())

    # M-step: weighted moments. Subset 2 contains both tastes.
    responsibility = np.exp(log_joint - log_normalizer[:, None])
    for taste in range(2):
        weight = (responsibility[..., taste] + responsibility[..., 2]).ravel()
        taste_draws = coef_draws[:, :, taste].reshape(-1, 4)
        expected_mean = np.average(taste_draws, axis=0, weights=weight)
        expected_covariance = np.cov(taste_draws.T, aweights=weight, ddof=0)
        assert second_iteration.share[taste] == pytest.approx(weight.sum() / 5)
        assert np.allclose(second_iteration.mean[taste], expected_mean)
        assert np.allclose(second_iteration.covariance[taste], expected_covariance)


def test_monte_carlo_em_with_one_taste_matches_correlated_mixed_logit():
    data = read_data(simulate_table(CASES["mixed-correlated"], 200, 10, seed=2), False)
    expected = cz.MixedLogit(UTILITY, correlated=True).estimate(data, random_seed=0)
    model = cz.MultiTaste(UTILITY, 1)

    actual = model.estimate(data, method="em", draws=2048, random_seed=0)

    for name, value in expected.params.items():
        tolerance = 0.5 * expected.se[name] + 1e-9  # simulation error is below sampling error
        assert (abs(actual.params[name][0] - value) <= tolerance).all(), name
    assert "coef_corr[1, a, b]" in actual.summary().index

    new_data = read_data(make_choice_sets(False, 1, 20, np.random.default_rng(0)), False)
    actual_probability = actual.predict(new_data, persons="new")["probability"]
    expected_probability = expected.predict(new_data, persons="new")["probability"]
    assert np.allclose(actual_probability, expected_probability, atol=0.02)

    correlated_data = model.simulate(data, actual.params, random_seed=0)
    independent_data = model.simulate(data, actual.params.drop_vars("coef_corr"), random_seed=0)
    assert not correlated_data.tasks.has_same_choices(independent_data.tasks)


def test_monte_carlo_em_rejects_degenerate_importance_weights():
    study = cz.datasets.multi_taste_study(persons=10, random_seed=0)
    with pytest.raises(ValueError, match="With 31 terms"):
        cz.MultiTaste(study.utility, 3).estimate(study.data, method="em")

    long_panel = read_data(simulate_table(CASES["mixed-correlated"], 12, 600, seed=0), False)
    with pytest.raises(ValueError, match="count for the typical person"):
        cz.MultiTaste(UTILITY, 1).estimate(long_panel, method="em", random_seed=0)


def test_monte_carlo_em_rejects_minority_of_long_panels():
    table = simulate_table(CASES["mixed-correlated"], 14, 600, seed=0)
    data = read_data(table[(table["person"] < 6) | (table["task"] < 5)], False)

    with pytest.raises(ValueError, match="count for the typical person"):
        cz.MultiTaste(UTILITY, 1).estimate(data, method="em", random_seed=0)


def test_imml_trace_scores_test_data_without_changing_estimate():
    study, training_data, test_data = get_split_study()
    model = cz.MultiTaste(study.utility, 3)

    baseline = model.estimate(training_data, random_seed=0, test=None)
    estimate = model.estimate(training_data, random_seed=0, test=test_data)

    assert baseline.params.equals(estimate.params)
    assert list(baseline.trace) == ["objective", "reassigned_picks", "reassigned_persons"]
    trace = estimate.trace
    score = estimate.score(test_data)
    assert np.allclose(trace.iloc[-1][score.index], score)
    assert trace["loglik"].nunique() > 1
    assert trace["objective"].iloc[-1] > trace["objective"].iloc[0]
    assert trace["reassigned_picks"].iloc[-1] < trace["reassigned_picks"].iloc[0]
    assert (trace["reassigned_persons"] <= trace["reassigned_picks"].clip(upper=60)).all()


def test_imml_includes_persons_without_positive_responses():
    """With one taste, the intercept makes the probabilities sum to the count of positives."""
    study = cz.datasets.multi_taste_study(
        persons=400, shown=8, attributes=2, tastes=1, random_seed=0
    )
    positive_counts = study.data.table.groupby("person")["picked"].sum()
    assert (positive_counts == 0).mean() > 0.2

    estimate = cz.MultiTaste(study.utility, 1).estimate(study.data, random_seed=0)

    assert estimate.predict()["probability"].sum() == pytest.approx(positive_counts.sum(), rel=0.01)
    assert estimate.params["membership"].item() == 1


@pytest.mark.parametrize(
    ("model_options", "is_binary", "estimate_options", "message"),
    [
        ({}, False, {"method": "imml"}, "defined for picks"),
        ({}, True, {"method": "cccp"}, "'imml', 'laplace', 'em' on picks"),
        ({"heterogeneous": False}, True, {"method": "em"}, "'cccp' with heterogeneous=False"),
        ({}, True, {"method": "em", "draws": 8}, "at least draws=32"),
    ],
)
def test_estimate_rejects_inapplicable_method(model_options, is_binary, estimate_options, message):
    data = read_data(simulate_table(make_homogeneous_case(is_binary), 5, 20, seed=0), is_binary)

    with pytest.raises(ValueError, match=message):
        cz.MultiTaste(UTILITY, 2, **model_options).estimate(data, **estimate_options)


def test_simulated_studies_match_their_arguments():
    study = cz.datasets.multi_taste_study(
        persons=4000, shown=5, membership=[0.6, 0.6, 0.1], overlap=True, uneven=True, random_seed=0
    )
    expected_share = np.array([0.6, 0.6, 0.1]) / (1 - 0.4 * 0.4 * 0.9)
    share_se = np.sqrt(expected_share * (1 - expected_share) / 4000)
    assert (abs(study.truth["share"] - expected_share) < 4 * share_se).all()
    assert list((study.truth["coef"] == 4).sum("taste")[1:6]) == [1, 2, 2, 1, 0]
    assert study.data.table["person"].value_counts().nunique() > 10

    recipe_study = cz.datasets.recipes(persons=50, pick_rate=0.2, random_seed=0)
    responses = recipe_study.data.table["picked"]
    assert abs(responses.mean() - 0.2) < 4 * np.sqrt(0.2 * 0.8 / len(responses))


@pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(4))
def test_estimate_does_not_warn_at_zero_standard_deviation(seed):
    study = cz.datasets.multi_taste_study(persons=40, attributes=16, spread=0, random_seed=seed)

    estimate = cz.MixedLogit(study.utility).estimate(study.data, random_seed=seed)

    is_zero = estimate.params["coef_sd"] < 1e-3
    assert is_zero.any()
    assert (estimate.se["coef_sd"][is_zero] > 0.02).all()


@pytest.mark.parametrize("temperature", [0.25, 1])
@pytest.mark.parametrize("seed", range(3))
def test_estimate_with_few_starts_avoids_latent_class_optimum(temperature, seed):
    """At that local optimum each person has one averaged taste, so the shares sum to 1."""
    study = cz.datasets.multi_taste_study(attributes=10, shown=200, random_seed=seed)
    model = cz.MultiTaste(study.utility, 3, temperature=temperature)

    estimate = model.estimate(study.data, method="laplace", starts=4, random_seed=seed)

    assert estimate.params["share"].sum() == pytest.approx(2, abs=0.2)
