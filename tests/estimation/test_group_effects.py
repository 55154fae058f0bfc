"""Point estimates and pilots with group effects, against quadrature and dense linear algebra."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp

import choicezoo as cz
from choicezoo.estimation.group_effects import information
from choicezoo.estimation.group_effects.logit import fit_group_logit
from choicezoo.models import workflow
from choicezoo.utils.numerics import compute_jacobian
from tests.support.group_cases import make_pick_table, read_pick_table

ITEM_UTILITY = "x + (1 | item)"
REGION_UTILITY = "alt + price + (0 + price | region)"
NESTS = {"bc": ["b", "c"]}
# A dense grid, since Gauss-Hermite nodes would miss the narrow posteriors.
NODES = np.linspace(-5, 5, 81)
LOG_WEIGHTS = -(NODES**2) / 2 - logsumexp(-(NODES**2) / 2)


def make_item_table(person_count, item_count, seed=0):
    """Return picks with an intercept of -1, a coefficient of 0.5 and an item SD of 0.7."""
    rng = np.random.default_rng([seed, 1])
    x, noise = rng.standard_normal((2, item_count))
    table = make_pick_table(person_count, item_count, -1 + 0.5 * x + 0.7 * noise, seed)
    return table.assign(x=x[table["item"]])


def compute_nested_log_probability(utility, dissimilarity):
    """Return the log-probabilities of a, b and c on the last axis, with b and c in a nest."""
    inner = utility[..., 1:] / dissimilarity
    inclusive = np.logaddexp(inner[..., :1], inner[..., 1:])
    log_sum = np.logaddexp(utility[..., :1], dissimilarity * inclusive)
    nested = inner + (dissimilarity - 1) * inclusive
    return np.concatenate([utility[..., :1], nested], axis=-1) - log_sum


@cache
def make_region_table(region_count, task_count, dissimilarity=1.0, person_sd=0.0):
    """Return choices whose price coefficient has a mean of -1, and an SD of 0.5 by region."""
    rng = np.random.default_rng(0)
    task = np.arange(region_count * task_count)
    person, region = task // 10, task // task_count
    price = rng.standard_normal((len(task), 3))
    slope = rng.normal(-1, 0.5, region_count)[region] + rng.normal(0, person_sd, len(task))[person]
    utility = compute_nested_log_probability([0, 0.5, -0.3] + slope[:, None] * price, dissimilarity)
    utility += rng.gumbel(size=utility.shape)
    table = pd.DataFrame({"task": task, "person": person, "region": region}).loc[task.repeat(3)]
    return table.reset_index(drop=True).assign(
        alt=np.tile(list("abc"), len(task)),
        price=price.ravel(),
        choice=(utility == utility.max(axis=1, keepdims=True)).ravel(),
    )


def read_region_table(table, **options):
    return cz.ChoiceData.from_long(
        table, choice="choice", alt="alt", task="task", person="person", **options
    )


def compute_region_logliks(table, constants, slopes, dissimilarity=1.0):
    """Return the log-likelihood (slope, task) under each of `slopes`."""
    utility = np.append(0, constants) + slopes[:, None, None] * table["price"].values.reshape(-1, 3)
    log_probability = compute_nested_log_probability(utility, dissimilarity)
    return log_probability[:, table["choice"].values.reshape(-1, 3)]


def assert_matches_quadrature(estimate, compute_loglik, loglik_tolerance):
    """Compare with the maximum of `compute_loglik`, whose argument has the summary's order."""
    values, se = estimate.summary().to_numpy().T

    def compute_loss(z):
        return -compute_loglik(values + se * z)

    optimum = minimize(compute_loss, np.zeros(len(se)), method="BFGS", tol=1e-2)
    hessian = compute_jacobian(lambda z: compute_jacobian(compute_loss, z, 0.02), optimum.x, 0.02)
    # REML raises `group_sd` by about sqrt(1 / (2 * level count)) standard errors for each term.
    assert abs(optimum.x).max() < 0.25
    assert_allclose(np.linalg.inv(hessian).diagonal() ** 0.5, 1, atol=0.12)
    assert estimate.loglik == pytest.approx(-optimum.fun, abs=loglik_tolerance)
    assert estimate.aic == pytest.approx(2 * len(se) - 2 * estimate.loglik)
    assert not estimate.conditional
    assert not estimate.notes


def test_item_effects_match_quadrature():
    table = make_item_table(40, 80)
    estimate = cz.MNL(ITEM_UTILITY).estimate(read_pick_table(table))
    counts, x = table.groupby("item").agg({"choice": "sum", "x": "first"}).to_numpy().T

    def compute_log_joint(values):
        utility = values[0] + values[1] * x + values[2] * NODES[:, None]
        return LOG_WEIGHTS[:, None] + counts * utility + 40 * log_expit(-utility)

    # The variational bound is within 0.01 of each of the 80 items' log-likelihoods.
    assert_matches_quadrature(estimate, lambda v: logsumexp(compute_log_joint(v), 0).sum(), 0.8)
    values = estimate.summary()["estimate"].to_numpy()
    log_joint = compute_log_joint(values)
    assert estimate.loglik < logsumexp(log_joint, axis=0).sum()
    mass = np.exp(log_joint - logsumexp(log_joint, axis=0))
    mean = values[2] * NODES @ mass
    sd = np.sqrt((values[2] * NODES) ** 2 @ mass - mean**2)
    assert_allclose(estimate.params["group_effect"], mean, atol=0.01)
    # The standard errors add the uncertainty of the other parameters to `sd`.
    assert_allclose(estimate.se["group_effect"] / sd, 1.08, atol=0.1)


def test_nested_logit_matches_quadrature():
    table = make_region_table(40, 20, dissimilarity=0.4)
    estimate = cz.NestedLogit(REGION_UTILITY, nests=NESTS).estimate(read_region_table(table))

    def compute_loglik(values):
        slopes = values[2] + values[4] * NODES
        logliks = compute_region_logliks(table, values[:2], slopes, values[3])
        return logsumexp(logliks.reshape(-1, 40, 20).sum(2) + LOG_WEIGHTS[:, None], 0).sum()

    assert_matches_quadrature(estimate, compute_loglik, 1.0)


def test_mixed_logit_matches_quadrature():
    table = make_region_table(30, 60, person_sd=0.6)
    model = cz.MixedLogit(REGION_UTILITY, random=["price"])
    estimate = model.estimate(read_region_table(table), draws=32, random_seed=0)
    slopes = np.linspace(-5, 3, 41)

    def compute_loglik(values):
        logliks = compute_region_logliks(table, values[:2], slopes).reshape(-1, 180, 10).sum(2)
        log_weight = -((slopes - values[2] - values[4] * NODES[:, None]) ** 2) / 2 / values[3] ** 2
        weight = np.exp(log_weight - logsumexp(log_weight, axis=1, keepdims=True))
        region_logliks = np.log(weight @ np.exp(logliks)).reshape(-1, 30, 6).sum(2)
        return logsumexp(region_logliks + LOG_WEIGHTS[:, None], 0).sum()

    assert_matches_quadrature(estimate, compute_loglik, 1.0)


def test_crossed_effects_match_dense_algebra(monkeypatch):
    table = make_item_table(30, 40)
    table["choice"] |= (table["person"] % 3 == 0) & (table["item"] % 2 == table["person"] % 2)
    design = cz.MNL(f"{ITEM_UTILITY} + (1 | person)")._create_problem(read_pick_table(table)).design
    fit = fit_group_logit(design)
    dummies = [pd.get_dummies(table[name]) for name in ("item", "person")]
    matrix = np.column_stack([np.ones(len(table)), table["x"], *dummies])
    probability = expit(matrix @ np.append(fit.coef, fit.effects))
    prior_precision = np.append([0, 0], fit.sd.repeat([40, 30]) ** -2)
    hessian = (matrix.T * probability * (1 - probability)) @ matrix + np.diag(prior_precision)
    variance = np.linalg.inv(hessian).diagonal()
    assert_allclose(fit.posterior.coef_covariance.diagonal(), variance[:2], rtol=0.04)
    assert_allclose(fit.posterior.marginal_variance, variance[2:], rtol=0.06)

    monkeypatch.setattr(information, "_COMPONENT_SIZE_RANGE", (1, 1))
    diagonal_fit = fit_group_logit(design)
    assert diagonal_fit.converged
    assert_allclose(diagonal_fit.coef, fit.coef, atol=0.01)
    assert (abs(diagonal_fit.sd - fit.sd) < 0.25 * fit.sd_standard_errors).all()


def test_standard_errors_are_calibrated():
    replicate_count = 40
    z_scores = []
    for seed in range(replicate_count):
        estimate = cz.MNL(ITEM_UTILITY).estimate(read_pick_table(make_item_table(30, 50, seed)))
        tables = [estimate.summary(kind) for kind in ("hessian", "robust", "clustered")]
        z_scores.append([(table["estimate"] - [-1, 0.5, 0.7]) / table["se"] for table in tables])
    assert abs(np.mean(z_scores, axis=0)).max() < 3.5 / np.sqrt(replicate_count)
    assert_allclose(np.std(z_scores, axis=0), 1, atol=3.5 / np.sqrt(2 * replicate_count))


def test_weights_and_saving_preserve_estimate(tmp_path):
    table = make_region_table(40, 20, dissimilarity=0.4)
    model = cz.MNL(REGION_UTILITY)
    copies = pd.concat([table, table.assign(task=table["task"] + len(table))], ignore_index=True)
    expected = model.estimate(read_region_table(copies))
    weighted = read_region_table(table.assign(w=2), weight="w", weight_type="frequency")
    model.estimate(weighted).save(tmp_path / "estimate.nc")
    loaded = cz.load(tmp_path / "estimate.nc")
    for kind in ("hessian", "robust", "clustered"):
        assert_allclose(loaded.summary(kind), expected.summary(kind), rtol=1e-3)
    assert loaded.loglik == pytest.approx(expected.loglik)


def test_absent_variation_gives_sd_near_zero():
    table = make_region_table(40, 20, dissimilarity=0.4).query("region < 5")
    copies = [table.assign(task=table["task"] + i * len(table), region=i) for i in range(4)]
    data = read_region_table(pd.concat(copies, ignore_index=True))
    estimate = cz.MNL(REGION_UTILITY).estimate(data)
    pooled = cz.MNL("alt + price").estimate(data)
    assert estimate.params["group_sd"].item() < 0.01
    assert_allclose(estimate.summary().iloc[:3], pooled.summary(), atol=0.01)
    assert estimate.loglik == pytest.approx(pooled.loglik, abs=0.01)


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (cz.LatentClass(REGION_UTILITY, segments=2), {"starts": 2}),
        (cz.MixedLogit(REGION_UTILITY, random=["alt", "price"], correlated=True, rank=1), {}),
        (cz.MultiTaste(REGION_UTILITY, tastes=2), {"starts": 1}),
        (cz.MultiTaste(REGION_UTILITY, tastes=1), {"starts": 1, "method": "em", "draws": 64}),
    ],
    ids=["segments", "low_rank", "laplace", "em"],
)
def test_mixtures_recover_effects(model, options):
    data = read_region_table(make_region_table(30, 60, person_sd=0.6))
    logit = cz.MNL(REGION_UTILITY).estimate(data)
    estimate = model.estimate(data, random_seed=0, **options)
    assert "group_effects" not in [check.name for check in estimate._point_estimate.diagnostics]
    assert estimate.loglik > logit.loglik
    assert estimate.params["group_sd"].item() == pytest.approx(0.5, abs=0.2)
    assert np.corrcoef(estimate.params["group_effect"], logit.params["group_effect"])[0, 1] > 0.95
    assert estimate.score(data)["loglik"] > estimate.loglik


def test_qualities_are_one_more_block():
    trips, venues = cz.datasets.dinners(trips=400, venues=30, random_seed=0)
    data = cz.ChoiceData.from_trips(
        trips,
        venue="venue",
        origin=("from_lat", "from_lon"),
        venues=venues.assign(chain=venues["venue"] % 6),
    )
    estimate = cz.GeographicChoice("(1 | chain)", rank=None).estimate(data)
    distance_terms = "np.log(distance) + I(np.log(distance) ** 2)"
    expected = cz.MNL(f"{distance_terms} + (1 | chain) + (1 | alt)").estimate(data)
    for kind in ("hessian", "robust"):
        actual_table, expected_table = (
            result.summary(kind).sort_values("estimate") for result in (estimate, expected)
        )
        assert_allclose(actual_table, expected_table, atol=0.01)
    assert_allclose(estimate.params["quality"], expected.params["group_effect"][6:], atol=0.01)
    assert estimate.score(data)["loglik"] == pytest.approx(expected.score(data)["loglik"], abs=0.1)


def test_pilot_integrates_out_effects():
    model = cz.MNL(ITEM_UTILITY)
    data = read_pick_table(make_item_table(40, 80))
    pilot = workflow.fit_pilot(model, model._create_problem(data), np.random.default_rng(0), None)
    estimate = model.estimate(data)
    se = np.linalg.inv(pilot.information).diagonal() ** 0.5
    assert_allclose(se, estimate.se["coef"], rtol=0.05)
    precision, linear_term, coupling = pilot.group_quadratic
    total_precision = precision + pilot.params["group_sd"] ** -2
    effects = (linear_term - coupling @ pilot.params["coef"]) / total_precision
    assert_allclose(effects, estimate.params["group_effect"], atol=0.02)
