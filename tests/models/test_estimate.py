"""Point estimates, predictions and simulation for every model case."""

from ast import literal_eval

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import choicezoo as cz
from tests.support import numpy_likelihoods
from tests.support.case_estimates import (
    FITTED_PERSON_COUNT,
    estimate_case,
    get_cached_estimate,
    get_cached_table,
    get_param_arrays,
    get_temperature,
    simulate_population_probabilities,
)
from tests.support.model_cases import (
    CASES,
    COEF,
    MULTILEVEL_NESTS,
    NESTS,
    OVERLAPPING_NESTS,
    UTILITY,
    compute_person_covariate,
    make_choice_sets,
    read_data,
    simulate_table,
)

CLOSED_FORM_CASES = [
    name
    for name, case in CASES.items()
    if "coef_sd" not in case.true_params and case.kind != "tastes"
]


@pytest.mark.parametrize("name", CLOSED_FORM_CASES)
def test_estimate_maximizes_reference_likelihood(name):
    case = CASES[name]
    frame = get_cached_table(name)
    estimate = get_cached_estimate(name)
    params = get_param_arrays(estimate)
    direction = np.random.default_rng(0).normal(size=params["coef"].shape)
    step = 0.1 * estimate.se["coef"].to_numpy() * direction

    assert estimate.loglik == pytest.approx(case.compute_loglik(params, frame), abs=1e-6)
    for sign in (1, -1):
        perturbed_params = params | {"coef": params["coef"] + sign * step}
        assert case.compute_loglik(perturbed_params, frame) < estimate.loglik


def test_estimate_simulated_loglik_matches_quadrature():
    case = CASES["mixed"]
    frame = simulate_table(case, 40, 8, seed=5)

    estimate = estimate_case("mixed", frame)

    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    grid = np.array([[a, 0, c] for a in nodes for c in nodes])
    log_weights = np.log(np.outer(weights, weights).ravel() / (2 * np.pi))
    coef = estimate.params["coef"].to_numpy() + estimate.params["coef_sd"].to_numpy() * grid
    expected = 0.0
    for tasks in numpy_likelihoods.group_tasks_by_person(frame, case.terms):
        node_logliks = sum(
            numpy_likelihoods.log_softmax(x @ coef.T, axis=0)[chosen] for x, _, chosen, _ in tasks
        )
        expected += numpy_likelihoods.logsumexp(node_logliks + log_weights)
    # 1,024 Monte Carlo draws with a weight variance under 1 have an error of sqrt(40 / 1024).
    assert estimate.loglik == pytest.approx(expected, abs=0.2)


def get_estimate_outputs(estimate, row_count):
    """Return the log-likelihood, the coefficients and the first `row_count` probabilities."""
    return estimate.loglik, estimate.params["coef"], estimate.predict()["probability"][:row_count]


@pytest.mark.parametrize("name", CASES)
def test_estimate_is_invariant_to_row_order_labels_and_units(name):
    case = CASES[name]
    frame = get_cached_table(name)
    new_labels = dict(zip("pqrst", ["z", "ü 1", "10", "9", "A"], strict=True))
    transformed_frame = frame.sample(frac=1, random_state=1).assign(
        a=frame["a"] * 1000,
        c=frame["c"] / 1e4,
        alt=frame["alt"].map(new_labels),
        person=frame["person"].map("id {:04}".format),
        task=frame["task"] * 7 - 3,
    )
    scales = [{"a": 1000, "c": 1e-4}.get(term, 1) for term in case.terms]
    model_options = {}
    if "nests" in case.options:
        nests_literal = repr(case.options["nests"])
        for old_label, new_label in new_labels.items():
            nests_literal = nests_literal.replace(repr(old_label), repr(new_label))
        model_options["nests"] = literal_eval(nests_literal)

    original_estimate = get_cached_estimate(name)
    transformed_estimate = estimate_case(name, transformed_frame, **model_options)

    loglik, coef, probability = get_estimate_outputs(transformed_estimate, len(frame))
    probability = probability.set_axis(transformed_frame.index).sort_index()
    actual_outputs = loglik, coef * scales, probability
    expected_outputs = get_estimate_outputs(original_estimate, len(frame))
    tolerances = [1e-3] * 3
    if "censored" in repr(case.options):
        # At the censoring point, rounding error moves the centers of the importance draws. That
        # effect must be small relative to the effect of another seed.
        reseeded_estimate = case.create_model().estimate(original_estimate.data, random_seed=1)
        reseeded_outputs = get_estimate_outputs(reseeded_estimate, len(frame))
        tolerances = [
            np.max(abs(reseeded - expected)) / 4
            for reseeded, expected in zip(reseeded_outputs, expected_outputs, strict=True)
        ]
    for actual, expected, atol in zip(actual_outputs, expected_outputs, tolerances, strict=True):
        assert np.allclose(actual, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", ["mnl", "nested", "latent"])
def test_estimate_is_invariant_to_offsets_and_base(name):
    frame = get_cached_table(name)
    shifted_frame = frame.assign(a=frame["a"] + 1e6, b=frame["b"] + 50 * frame["task"])

    expected = estimate_case(name, frame, utility=f"alt + {UTILITY}")
    actual = estimate_case(name, shifted_frame, utility=f"alt + {UTILITY}", base="s")

    actual_coef = actual.params["coef"]
    expected_coef = expected.params["coef"]
    terms = list("abc")
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-5)
    assert np.allclose(actual_coef.sel(term=terms), expected_coef.sel(term=terms), atol=1e-4)
    assert np.allclose(actual_coef.sel(term="alt[p]"), -expected_coef.sel(term="alt[s]"), atol=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if "tastes" not in name])
def test_estimate_recovers_true_params(name):
    estimate = estimate_case(name, get_cached_table(name).drop(columns="weight", errors="ignore"))

    for variable, true_value in CASES[name].true_params.items():
        error = abs(estimate.params[variable] - true_value)
        assert (error <= 4 * estimate.se[variable] + 1e-9).all(), variable


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("tastes", None),
        pytest.param("tastes", "em", marks=pytest.mark.slow),
        ("tastes-shared", None),
        ("tastes-traits", None),
        ("tastes-picks", "laplace"),
        ("tastes-picks", "em"),
        ("tastes-picks", "imml"),
        ("tastes-items", "imml"),
        ("tastes-items", "variational"),
    ],
)
def test_estimate_recovers_tastes_without_standard_errors(name, method):
    case = CASES[name]
    data = case.read_data(get_cached_table(name))

    estimate = case.create_model().estimate(data, random_seed=0, method=method)

    actual = estimate.params["coef"].to_numpy()[:, 1:]
    expected = case.true_params["coef"][:, 1:]
    norm_product = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    cosine_similarity = np.vecdot(actual, expected) / norm_product
    assert (cosine_similarity > 0.95).all()
    assert estimate.summary()["se"].isna().all()
    assert "no standard errors" in str(estimate.summary())
    assert estimate.conditional == (method in ("imml", "variational"))


@pytest.mark.parametrize("seed", range(3))
def test_estimate_with_one_taste_matches_mixed_logit_sd(seed):
    """The Laplace approximation's bias is O(1 / task count), which is small at 30 tasks."""
    data = read_data(simulate_table(CASES["mixed-correlated"], 30, 30, seed), False)

    expected = cz.MixedLogit(UTILITY).estimate(data, random_seed=0)
    actual = cz.MultiTaste(UTILITY, 1).estimate(data, random_seed=0)

    error = abs(actual.params["coef_sd"][0] - expected.params["coef_sd"])
    assert (error < expected.se["coef_sd"]).all()


def test_estimate_imml_reports_hard_maximum_loglik():
    frame = get_cached_table("tastes-picks")
    estimate = get_cached_estimate("tastes-picks")

    person_values = estimate.persons().loc[frame["person"]].to_numpy()
    has_taste = person_values[:, :2] > 0
    person_coef = person_values[:, 2:].reshape(-1, 2, 4)
    x = frame.assign(Intercept=1.0)[CASES["tastes-picks"].terms].to_numpy()
    utility = np.where(has_taste, np.matvec(person_coef, x), -np.inf).max(axis=1)
    expected = (frame["choice"] * utility - np.logaddexp(0, utility)).sum()

    assert estimate.loglik == pytest.approx(expected)
    assert estimate.score()["loglik"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (cz.NestedLogit(UTILITY, NESTS), {"dissimilarity": 1}),
        (cz.NestedLogit(UTILITY, MULTILEVEL_NESTS), {"dissimilarity": 1}),
        (
            cz.CrossNestedLogit(UTILITY, OVERLAPPING_NESTS),
            {"dissimilarity": 1, "allocation": [0.2, 0.8]},
        ),
        (cz.MixedLogit(UTILITY), {"coef_sd": 0}),
        (
            CASES["families-shifted"].create_model(),
            {"coef_sd": 0, "coef_shift": 0, "coef_corr": np.eye(3)},
        ),
        (
            cz.MixedLogit(UTILITY, {"a": "censored", "b": "-lognormal", "c": "triangular"}),
            {"coef_sd": 0},
        ),
        (
            cz.LatentClass(UTILITY, 2, "z", random=True),
            {"coef_sd": 0, "membership_coef": [[1, 2], [0, 1]]},
        ),
        (cz.LatentClass(UTILITY, 1), {"share": 1}),
        (cz.LatentClass(UTILITY, 3), {"share": [0.2, 0.3, 0.5]}),
        (cz.MultiTaste(UTILITY, 1, heterogeneous=False), {}),
        (cz.MultiTaste(UTILITY, 1), {"coef_sd": 0, "membership": 0.5}),
        (cz.MultiTaste(UTILITY, 3), {"coef_sd": 0, "membership": [0.2, 0.5, 0.9]}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_likelihood_reduces_to_mnl(model, params):
    frame = get_cached_table("mnl")
    problem = model._create_problem(read_data(frame, False))
    attribute_coef = dict(zip("abc", COEF, strict=True))
    coef_by_term = {term: attribute_coef.get(term, 0) for term in problem.design.terms}
    population = model._parse_params(params | {"coef": coef_by_term}, problem)
    parameters = population.sample_parameters(problem.likelihood, np.random.default_rng(0))

    actual = problem.likelihood.compute_group_loglik(parameters).sum()

    assert actual == pytest.approx(CASES["mnl"].compute_loglik({"coef": COEF}, frame), rel=1e-12)


@pytest.mark.parametrize("name", ["mnl", "nested", "latent", "crossed-ranked", "deep-outside"])
def test_estimate_treats_weights_as_repeated_tasks(name):
    frame = get_cached_table(name)
    repeated_frame = frame.loc[frame.index.repeat(frame["weight"])]
    repeat_index = repeated_frame.groupby(level=0).cumcount()
    repeated_frame = repeated_frame.assign(task=repeated_frame["task"] * 5 + repeat_index)

    actual = estimate_case(name, repeated_frame.drop(columns="weight"))

    expected = get_cached_estimate(name)
    assert np.allclose(actual.summary(), expected.summary(), atol=1e-4)
    assert np.allclose(actual.score(), expected.score())


def test_estimate_warns_of_perfect_separation():
    frame = get_cached_table("mnl")
    frame = frame.assign(leak=frame["choice"].where(frame["task"] == 0, 0))

    with pytest.warns(cz.ConvergenceWarning, match="predict the choices perfectly"):
        estimate_case("mnl", frame, utility="a + leak")


@pytest.mark.parametrize("name", CASES)
def test_predict_integrates_over_population_for_new_persons(name):
    case = CASES[name]
    rng = np.random.default_rng(3)
    estimate = get_cached_estimate(name)
    task = make_choice_sets(case.is_binary, 1, 1, rng)
    params = get_param_arrays(estimate)
    person_probabilities = simulate_population_probabilities(
        case, params, task, rng, 2000, FITTED_PERSON_COUNT, get_temperature(estimate)
    )
    expected = person_probabilities.mean(axis=0)
    standard_error = person_probabilities.std(axis=0) / np.sqrt(len(person_probabilities))

    for frame, persons in ((task, "new"), (task.assign(person=-5), "known")):
        actual = estimate.predict(case.read_data(frame), persons=persons)["probability"]
        assert (abs(actual - expected) <= 5 * standard_error + 1e-12).all()


@pytest.mark.parametrize("name", CASES)
def test_predict_accepts_known_and_new_persons_in_one_table(name):
    case = CASES[name]
    estimate = get_cached_estimate(name)
    frame = get_cached_table(name).query("person < 6").reset_index(drop=True)
    is_odd = frame["person"] % 2 == 1
    relabeled_frame = frame.assign(person=frame["person"].mask(is_odd, -frame["person"]))
    conditional = estimate.predict(case.read_data(frame), persons="known")["probability"]
    unconditional = estimate.predict(case.read_data(frame), persons="new")["probability"]

    actual = estimate.predict(case.read_data(relabeled_frame))

    is_new_person = actual["person"] < 0
    assert np.allclose(actual["probability"], conditional.mask(is_new_person, unconditional))
    if not case.is_binary:
        assert np.allclose(actual.groupby(["person", "task"])["probability"].sum(), 1)


@pytest.mark.parametrize("name", CASES)
def test_simulate_matches_reference_probabilities(name):
    case = CASES[name]
    rng = np.random.default_rng(4)
    person_count = 20_000
    task = make_choice_sets(case.is_binary, 1, 1, rng)
    persons = pd.DataFrame({"person": range(person_count)})
    replicated_tasks = task.drop(columns="person").merge(persons, how="cross")
    # One more person, with other tasks and another covariate value, identifies every term.
    extra_tasks = make_choice_sets(case.is_binary, 1, 9, rng)
    extra_tasks = extra_tasks.assign(person=-1, z=compute_person_covariate(1))
    template = case.read_data(pd.concat([replicated_tasks, extra_tasks]))

    data = case.create_model().simulate(template, case.get_simulation_params(9), random_seed=0)

    frame = data.to_frame().query("person >= 0")
    is_first_choice = frame[data.tasks.roles.choice] == 1
    actual = is_first_choice.groupby(frame["alt"], sort=False).mean()
    person_probabilities = simulate_population_probabilities(
        case, case.true_params, task, rng, 2000, [0] * person_count + [1]
    )
    expected = person_probabilities.mean(axis=0)
    binomial_variance = expected * (1 - expected) / person_count
    reference_variance = person_probabilities.var(axis=0) / len(person_probabilities)
    assert (abs(actual - expected) < 4 * np.sqrt(binomial_variance + reference_variance)).all()


def test_persons_segment_probabilities_follow_bayes_rule():
    terms = CASES["latent"].terms
    estimate = get_cached_estimate("latent")
    params = get_param_arrays(estimate)
    mixture = numpy_likelihoods.list_components("latent", params, 0, False)
    tasks_by_person = numpy_likelihoods.group_tasks_by_person(get_cached_table("latent"), terms)

    for person, tasks in enumerate(tasks_by_person[:10]):
        log_joint = [
            numpy_likelihoods.compute_person_loglik(tasks, [component]) for component in mixture
        ]
        posterior = np.exp(numpy_likelihoods.log_softmax(log_joint))
        row = estimate.persons().loc[person]
        assert np.allclose(row[["segment[1]", "segment[2]"]], posterior)
        assert np.allclose(row[terms], posterior @ params["coef"])


def test_score_matches_scikit_learn_on_binary_choices():
    estimate = get_cached_estimate("mnl-picks")
    frame = estimate.predict()
    observed = frame["choice"]
    predicted = frame["probability"] > 0.5

    score = estimate.score()

    expected_loglik = -metrics.log_loss(observed, frame["probability"]) * len(frame)
    assert score["loglik"] == pytest.approx(expected_loglik)
    for metric_name in ("accuracy", "precision", "recall", "f1"):
        compute_metric = getattr(metrics, f"{metric_name}_score")
        assert score[metric_name] == pytest.approx(compute_metric(observed, predicted))
    assert score["true_positives"] == (observed & predicted).sum()
