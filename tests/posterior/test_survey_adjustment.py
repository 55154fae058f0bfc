"""Survey weights in the panel estimators, the posterior and LOO."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp

import choicezoo as cz
from tests.support import surveys

pytestmark = pytest.mark.xdist_group("survey")


@cache
def draw_survey(seed=0, person_count=200):
    return surveys.draw_survey(person_count, 8, np.random.default_rng(seed))


def read_survey(x, choice, weight):
    return surveys.read_table(surveys.make_table(x, choice, weight))


def compute_task_loglik(x, choice, coef):
    """Return the log-likelihood (point, person, task) at `coef` (point, term)."""
    log_probability = log_softmax(np.einsum("ptjd,nd->nptj", x, coef), axis=-1)
    return np.take_along_axis(log_probability, choice[None, ..., None], axis=-1)[..., 0]


def compute_mixed_loglik(x, choice, theta):
    """Return each person's marginal log-likelihood by Gauss-Hermite quadrature.

    `theta` has the means of the coefficients of `a` and `b`, and the first's standard deviation.
    """
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(31)
    coef = theta[:2] + np.outer(nodes, [theta[2], 0])
    loglik = compute_task_loglik(x, choice, coef).sum(axis=2)
    return logsumexp(loglik, axis=0, b=node_weights[:, None] / node_weights.sum())


def compute_latent_class_loglik(x, choice, theta):
    """Return each person's log-likelihood. `theta` has two segments' coefficients, and a share."""
    loglik = compute_task_loglik(x, choice, theta[:4].reshape(2, 2)).sum(axis=2)
    return logsumexp(loglik, axis=0, b=np.array([[theta[4]], [1 - theta[4]]]))


def maximize_weighted_loglik(compute_loglik, weight, initial_theta):
    """Return the maximizer, and its sandwich standard errors by central differences."""

    def compute_objective(theta):
        return -weight @ compute_loglik(theta)

    theta = minimize(compute_objective, initial_theta, method="SLSQP", tol=1e-10).x
    steps = 1e-4 * np.eye(len(theta))

    def compute_scores(theta):
        differences = [
            compute_loglik(theta + step) - compute_loglik(theta - step) for step in steps
        ]
        return np.array(differences) / 2e-4

    hessian = [
        (compute_scores(theta + step) - compute_scores(theta - step)) @ weight / 2e-4
        for step in steps
    ]
    influence = np.linalg.solve(hessian, compute_scores(theta) * weight)
    return theta, np.linalg.norm(influence, axis=1)


@cache
def get_mixed_reference(seed):
    x, choice, weight = draw_survey(seed)
    return maximize_weighted_loglik(
        lambda theta: compute_mixed_loglik(x, choice, theta), weight, [-1, 1, 1]
    )


@cache
def fit_mixed_logit():
    x, choice, weight = draw_survey()
    data = read_survey(x, choice, 1e4 * weight)
    model = cz.MixedLogit("a + b", random=["a"])
    return model.fit(data, chains=2, random_seed=0, progressbar=False)


@pytest.mark.parametrize(("seed", "scale"), [(0, 1e-3), (1, 1e6)])
def test_estimate_mixed_logit_matches_weighted_quadrature(seed, scale):
    x, choice, weight = draw_survey(seed)
    expected, expected_se = get_mixed_reference(seed)
    model = cz.MixedLogit("a + b", random=["a"])

    estimate = model.estimate(read_survey(x, choice, scale * weight), random_seed=0, draws=256)

    assert (abs(estimate.summary()["estimate"] - expected) / expected_se).max() < 0.05
    np.testing.assert_allclose(estimate.summary()["se"], expected_se, rtol=0.03)
    expected_loglik = scale * weight @ compute_mixed_loglik(x, choice, expected)
    assert estimate.loglik == pytest.approx(expected_loglik, rel=1e-3)


def test_estimate_finds_no_spurious_heterogeneity_with_integer_weights():
    rng = np.random.default_rng(0)
    x, choice = surveys.draw_choices(np.tile(surveys.MEAN, (200, 1)), 8, rng)
    table = surveys.make_table(x, choice, rng.integers(3, 10, 200))
    with pytest.raises(ValueError, match=r"weight_type='survey'.*weight_type='frequency'"):
        surveys.read_table(table, None)

    summary = cz.MixedLogit("a + b").estimate(surveys.read_table(table), random_seed=0).summary()

    assert (abs(summary["estimate"] - [*surveys.MEAN, 0, 0]) < 3 * summary["se"]).all()


@pytest.mark.slow
def test_fit_mixed_logit_sd_matches_sandwich_se():
    expected, expected_se = get_mixed_reference(0)

    fit = fit_mixed_logit()

    summary = fit.summary()
    assert fit.converged
    assert (abs(summary["mean"] - expected) / expected_se).max() < 0.3
    np.testing.assert_allclose(summary["sd"], expected_se, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["person", "task"])
def test_loo_mixed_logit_matches_weighted_importance_sampling(by):
    """The reference samples the three parameters, and integrates each person by quadrature."""
    x, choice, weight = draw_survey()
    center, se = get_mixed_reference(0)
    noise = np.random.default_rng(0).standard_normal((400, 3))
    thetas = center + 1.2 * se * np.vstack([noise, -noise])
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(15)

    person_loglik = []
    unit_loglik = []
    for theta in thetas:
        task_loglik = compute_task_loglik(x, choice, theta[:2] + np.outer(nodes, [theta[2], 0]))
        log_joint = task_loglik.sum(axis=2) + np.log(node_weights / node_weights.sum())[:, None]
        marginal_loglik = logsumexp(log_joint, axis=0)
        person_loglik.append(marginal_loglik)
        training_loglik = 0
        if by == "task":
            training_loglik = logsumexp(log_joint[..., None] - task_loglik, axis=0)
        unit_loglik.append(marginal_loglik[:, None] - training_loglik)

    log_ratio = person_loglik @ weight + np.tile((noise**2).sum(axis=1), 2) / 2
    log_weight = log_softmax(log_ratio[:, None, None] - weight[:, None] * unit_loglik, axis=0)
    expected = weight @ logsumexp(log_weight + unit_loglik, axis=0).sum(axis=1)

    assert fit_mixed_logit().loo(by).elpd == pytest.approx(expected, abs=1)


def test_latent_class_matches_weighted_maximum_likelihood():
    rng = np.random.default_rng(0)
    is_first_segment = np.arange(300) < 150
    coef = np.where(is_first_segment[:, None], [-1.5, 1], [1, 0.5])
    x, choice = surveys.draw_choices(coef, 8, rng)
    weight = np.where(is_first_segment, 1.5, 0.5)
    model = cz.LatentClass("a + b", 2)
    data = read_survey(x, choice, weight / 300)
    expected, expected_se = maximize_weighted_loglik(
        lambda theta: compute_latent_class_loglik(x, choice, theta), weight, [-1.5, 1, 1, 0.5, 0.75]
    )

    estimate_summary = model.estimate(data, random_seed=0).summary()[:5]
    np.testing.assert_allclose(estimate_summary["estimate"], expected, atol=1e-3)
    np.testing.assert_allclose(estimate_summary["se"], expected_se, rtol=0.01)

    posterior_summary = model.fit(data, method="laplace", random_seed=0).summary()[:5]
    assert (abs(posterior_summary["mean"] - expected) / expected_se).max() < 0.3
    np.testing.assert_allclose(posterior_summary["sd"], expected_se, rtol=0.15)


def test_fit_mnl_sd_matches_sandwich_se_at_any_weight_scale(tmp_path):
    x, choice, weight = draw_survey()
    expected, covariance = surveys.fit_weighted_logit(x, choice, weight)
    expected_se = np.sqrt(np.diag(covariance))

    fits = [
        cz.MNL("a + b").fit(read_survey(x, choice, scale * weight), method="laplace", random_seed=0)
        for scale in (1 / weight.sum(), 1, 1e6)
    ]

    summary = fits[0].summary()
    assert (abs(summary["mean"] - expected) / expected_se).max() < 0.3
    np.testing.assert_allclose(summary["sd"], expected_se, rtol=0.15)

    fits[0].save(tmp_path / "fit.nc")
    for fit in [*fits[1:], cz.load(tmp_path / "fit.nc")]:
        pd.testing.assert_frame_equal(fit.summary(), summary, rtol=1e-3)
        assert fit.loo().elpd == pytest.approx(fits[0].loo().elpd, abs=1e-3)


@pytest.mark.parametrize("by", ["person", "task"])
def test_loo_mnl_matches_weighted_refits(by):
    rng = np.random.default_rng(0)
    x, choice = surveys.draw_choices(np.tile(surveys.MEAN, (60, 1)), 4, rng)
    weight = rng.lognormal(0, 0.7, 60)
    weight /= weight.mean()

    fit = cz.MNL("a + b").fit(read_survey(x, choice, 500 * weight), method="laplace", random_seed=0)

    if by == "task":
        x = x.reshape(240, 1, 3, 2)
        choice = choice.reshape(240, 1)
        weight = weight.repeat(4)
    expected = 0
    for unit in range(len(x)):
        training_weight = np.where(np.arange(len(x)) == unit, 0, weight)
        coef, _ = surveys.fit_weighted_logit(x, choice, training_weight)
        expected += weight[unit] * compute_task_loglik(x[[unit]], choice[[unit]], coef[None]).sum()
    # The tolerance covers the difference between plug-in and posterior predictive densities.
    assert fit.loo(by).elpd == pytest.approx(expected, abs=0.7)


def test_compare_does_not_favor_noise_terms_with_expansion_weights():
    rng = np.random.default_rng(0)
    x, choice = surveys.draw_choices(np.tile(surveys.MEAN, (200, 1)), 8, rng)
    x = np.concatenate([x, rng.normal(size=(*x.shape[:3], 5))], axis=-1)
    data = read_survey(x, choice, rng.lognormal(7, 0.7, 200))
    utilities = {"true": "a + b", "noise": "a + b + c + d + e + f + g"}
    fits = {
        name: cz.MNL(utility).fit(data, method="laplace", random_seed=0)
        for name, utility in utilities.items()
    }

    comparison = cz.compare(fits)

    assert -comparison.loc["true", "elpd_diff"] <= comparison.loc["true", "dse"]
    # Each of the five noise terms adds one design effect to the effective parameter count.
    design_effect = (data.tasks.weight**2).mean()
    extra_parameter_count = comparison.loc["noise", "p"] - comparison.loc["true", "p"]
    assert extra_parameter_count == pytest.approx(5 * design_effect, rel=0.25)


def make_weighted_and_duplicated_data():
    """Return a utility, binary choices with weights of 1 and 2, and their unweighted expansion."""
    study = cz.datasets.multi_taste_study(
        persons=60, items=150, shown=150, attributes=6, random_seed=0
    )
    table = study.data.to_frame()
    roles = study.data.tasks.roles
    columns = {"person": roles.person, "item": roles.alt, "picked": roles.choice}

    positive_rate = table.query("x1 == 1").groupby(roles.person)[roles.choice].mean()
    person_weight = 1 + (positive_rate > positive_rate.median()).astype(int)
    table["weight"] = table[roles.person].map(person_weight)
    duplicates = table.query("weight == 2")
    duplicates = duplicates.assign(**{roles.person: duplicates[roles.person] + 1000})

    weighted = cz.ChoiceData.from_picks(table, **columns, weight="weight", weight_type="survey")
    duplicated = cz.ChoiceData.from_picks(pd.concat([table, duplicates]), **columns)
    return study.utility, weighted, duplicated


@pytest.mark.parametrize("method", ["imml", "laplace"])
@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
def test_estimate_multi_taste_weights_match_duplicated_persons(method):
    utility, weighted_data, duplicated_data = make_weighted_and_duplicated_data()

    actual = cz.MultiTaste(utility, 3).estimate(weighted_data, method=method, random_seed=0)
    expected = cz.MultiTaste(utility, 3).estimate(duplicated_data, method=method, random_seed=0)

    np.testing.assert_allclose(actual.params["share"], expected.params["share"], atol=0.03)
    assert actual.loglik == pytest.approx(expected.loglik, rel=0.01)


def test_estimate_rejects_survey_weights_that_vary_within_person():
    table = surveys.make_table(*draw_survey())
    table.loc[table.eval("person == 7 and task == 3"), "weight"] *= 2

    with pytest.raises(ValueError, match=r"'weight' holds survey weights that vary.*\(7, 0\)"):
        cz.MixedLogit("a + b").estimate(surveys.read_table(table))


@pytest.mark.parametrize(
    ("weights", "expected"),
    [([0.5, 0.5, 2, 2], "survey"), ([1, 2, 3, 3], "frequency"), ([0, 0, 1, 1], "frequency")],
)
def test_from_wide_infers_weight_type(weights, expected):
    table = pd.DataFrame({"id": [1, 1, 2, 2], "y": list("abab"), "x_a": 1, "x_b": 2, "w": weights})

    data = cz.ChoiceData.from_wide(
        table, choice="y", attributes={"x": "x_{alt}"}, person="id", weight="w"
    )

    assert data.tasks.roles.weight_type == expected
    assert data.split(0.5, random_seed=0)[0].tasks.roles.weight_type == expected
