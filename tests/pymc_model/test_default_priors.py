"""The default priors stay weak with outliers, missing-value codes, wide ranges and rare levels."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

import choicezoo as cz
from tests.support.paths import SAVED_DIRECTORY

# The limit on the distance from the posterior mean to the maximum likelihood estimate.
MAX_DISTANCE_IN_STANDARD_ERRORS = 0.3
DIRTY_UTILITY = "a + b + c + d + e"


def read_choices(columns, choice):
    """Return a `ChoiceData`. `columns` maps names to arrays of shape (task, alternative)."""
    task_count, alternative_count = next(iter(columns.values())).shape
    assert len(choice) == task_count
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    table["task"], table["alt"] = np.divmod(table.index, alternative_count)
    table["chosen"] = table["alt"] == choice.repeat(alternative_count)
    table["person"] = table["task"] // 10
    return cz.ChoiceData.from_long(table, choice="chosen", alt="alt", task="task", person="person")


def read_dirty_choices(x, choice):
    return read_choices(dict(zip("abcde", np.moveaxis(x, -1, 0), strict=True)), choice)


def maximize_likelihood(x, choice):
    """Return the estimate and its standard errors, by Newton's method with step halving."""
    task_indices = np.arange(len(x))

    def compute_loglik(coef):
        return log_softmax(x @ coef, axis=1)[task_indices, choice].sum()

    coef = np.zeros(x.shape[-1])
    for _ in range(100):
        probability = np.exp(log_softmax(x @ coef, axis=1))
        deviation = x - np.einsum("nj,njd->nd", probability, x)[:, None]
        information = np.einsum("nj,njd,nje->de", probability, deviation, deviation)
        step = np.linalg.solve(information, deviation[task_indices, choice].sum(axis=0))
        while compute_loglik(coef + step) < compute_loglik(coef) - 1e-9:
            step /= 2
        coef += step
    return coef, np.sqrt(np.diag(np.linalg.inv(information)))


def assert_mean_near_maximum_likelihood(fit, x, choice):
    expected, se = maximize_likelihood(x, choice)
    assert (abs(fit.summary()["mean"] - expected) / se).max() < MAX_DISTANCE_IN_STANDARD_ERRORS


def simulate_dirty_choices(defect, rng):
    """Return attributes and choices: a time, a cost with the given `defect`, and 3 rare levels."""
    shape = 1500, 3
    time = rng.uniform(10, 60, shape)
    cost = rng.uniform(1, 8, shape)
    level = rng.choice(4, shape, p=[0.94, 0.03, 0.02, 0.01])
    if defect == "wide range":
        cost = rng.lognormal(1.5, rng.uniform(1.5, 3), shape)
    elif defect == "one outlier":
        cost[rng.integers(shape[0]), 1] = 10 ** rng.uniform(3, 7)
    elif defect == "codes":
        cost[rng.random(shape) < [0, rng.uniform(0.05, 0.7), rng.uniform(0, 0.7)]] = 999
    elif defect == "code on one alternative":
        cost[rng.random(shape[0]) < rng.uniform(0.5, 0.95), 1] = rng.choice([99, 9999])

    x = np.stack([time, cost, *(level == value for value in (1, 2, 3))], axis=-1)
    coef = np.array([-0.05, -rng.uniform(0.2, 0.9), *rng.normal(0, 1, 3)])
    choice = (x @ coef + rng.gumbel(size=shape)).argmax(axis=1)
    scales = 10 ** rng.uniform(-3, 3, 5)
    return x * scales, choice


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "defect", ["clean", "wide range", "one outlier", "codes", "code on one alternative"]
)
@pytest.mark.xdist_group("default-priors")  # these cases share one compiled graph
def test_fit_matches_maximum_likelihood_on_dirty_columns(defect, seed):
    x, choice = simulate_dirty_choices(defect, np.random.default_rng([seed, len(defect)]))
    data = read_dirty_choices(x, choice)
    expected, se = maximize_likelihood(x, choice)

    fit = cz.MNL(DIRTY_UTILITY).fit(data, random_seed=seed, progressbar=False)
    estimate = cz.MNL(DIRTY_UTILITY).estimate(data)

    # A level is informative if its standard error is under 0.5 units of utility.
    is_informative = np.append([True, True], se[2:] * x[..., 2:].max(axis=(0, 1)) < 0.5)
    distance = abs(fit.summary()["mean"].to_numpy() - expected) / se
    assert distance[is_informative].max() < MAX_DISTANCE_IN_STANDARD_ERRORS
    assert fit.converged
    assert not estimate.notes
    np.testing.assert_allclose(estimate.params["coef"] / se, expected / se, atol=1e-3)


@pytest.mark.parametrize(("row_count", "code"), [(1, 99999), (200, 999)])
def test_fit_ignores_codes_on_unchosen_rows(row_count, code):
    table = cz.datasets.commutes(random_seed=0)
    table.loc[table.query("chosen == 0 and mode == 'rail'").index[:row_count], "cost"] = code
    x = table[["time", "cost"]].to_numpy().reshape(-1, 3, 2)
    expected, se = maximize_likelihood(x, table["chosen"].to_numpy().reshape(-1, 3).argmax(axis=1))
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")

    summary = cz.MNL("time + cost").fit(data, method="laplace", random_seed=0).summary()

    assert (abs(summary["mean"] - expected) / se).max() < MAX_DISTANCE_IN_STANDARD_ERRORS
    np.testing.assert_allclose(summary["sd"], se, rtol=0.1)


@pytest.mark.parametrize(
    ("levels", "shares", "code", "coded_fraction"),
    [
        ([0, 1], None, 99, 0.1),
        ([0, 1], None, 9, 0.4),
        ([0, 1], [0.95, 0.05], 999, 0.3),
        ([1, 2, 3, 4, 5], None, 99, 0.2),
        ([10, 20, 30], None, 999, 0.2),
        ([0, -1], None, -99, 0.1),
    ],
)
def test_fit_ignores_codes_in_discrete_column(levels, shares, code, coded_fraction):
    rng = np.random.default_rng(0)
    shape = 1500, 3
    is_coded = (rng.random(shape) < coded_fraction) & (np.arange(3) > 0)
    x = np.stack([rng.choice(levels, shape, p=shares), rng.normal(size=shape)], axis=-1)
    x[is_coded, 0] = code
    coef = [-1 / (levels[1] - levels[0]), 1]
    choice = (x @ coef + rng.gumbel(size=shape)).argmax(axis=1)
    data = read_choices({"a": x[..., 0], "b": x[..., 1]}, choice)

    fit = cz.MNL("a + b").fit(data, method="laplace", random_seed=0)

    assert_mean_near_maximum_likelihood(fit, x, choice)


def test_fit_allows_indicator_that_cancels_code():
    """The indicator's coefficient is in the hundreds, since it cancels 999 times the cost's."""
    rng = np.random.default_rng(0)
    cost = rng.uniform(1, 8, (2000, 3))
    is_missing = rng.random((2000, 3)) < 0.04
    choice = (-0.5 * cost + rng.gumbel(size=cost.shape)).argmax(axis=1)
    columns = {"cost": np.where(is_missing, 999, cost), "missing": is_missing.astype(float)}
    data = read_choices(columns, choice)

    fit = cz.MNL("cost + missing").fit(data, method="laplace", random_seed=0)

    assert_mean_near_maximum_likelihood(fit, np.stack(list(columns.values()), axis=-1), choice)


@pytest.mark.parametrize("coded_fraction", [0.001, 0.6])
def test_fit_ignores_codes_in_binary_choices(coded_fraction):
    rng = np.random.default_rng(1)
    row_count = 4000
    price = np.where(rng.random(row_count) < coded_fraction, 99999, rng.uniform(1, 8, row_count))
    is_picked = 2 - 0.6 * price + rng.logistic(size=row_count) > 0
    person, item = np.divmod(np.arange(row_count), 40)
    table = pd.DataFrame({"person": person, "item": item, "price": price, "picked": is_picked})
    data = cz.ChoiceData.from_picks(table, person="person", item="item", picked="picked")

    fit = cz.MNL("price").fit(data, method="laplace", random_seed=0)

    item_x = np.column_stack([np.ones(row_count), price])
    x = np.stack([np.zeros_like(item_x), item_x], axis=1)
    assert_mean_near_maximum_likelihood(fit, x, is_picked.astype(int))


def test_fit_ignores_outlier_in_membership_covariate():
    rng = np.random.default_rng(2)
    income = rng.normal(50, 10, 300)
    income[0] = 9_999_999
    is_high_income_segment = 0.1 * (income - 50) + rng.logistic(size=300) > 0
    cost = rng.uniform(1, 8, (3000, 3))
    utility = np.where(is_high_income_segment, 0.3, -1.0).repeat(10)[:, None] * cost
    columns = {"cost": cost, "income": income.repeat(30).reshape(cost.shape)}
    data = read_choices(columns, (utility + rng.gumbel(size=cost.shape)).argmax(axis=1))

    fit = cz.LatentClass("cost", 2, membership="income").fit(data, method="laplace", random_seed=0)

    # The choices identify each person's segment, so the reference is a logistic regression of the
    # true segments on income, without the outlier.
    def compute_logistic_loss(coef):
        logits = coef[0] + coef[1] * (income - 50)
        return np.logaddexp(0, np.where(is_high_income_segment, -logits, logits))[1:].sum()

    reference = minimize(compute_logistic_loss, [0, 0])
    reference_se = np.sqrt(reference.hess_inv[1, 1])
    actual = 2 * abs(fit.summary().loc["membership_coef[1, income]", "mean"])
    assert abs(actual - reference.x[1]) < MAX_DISTANCE_IN_STANDARD_ERRORS * reference_se


@pytest.mark.slow
@pytest.mark.parametrize(("level_count", "level_sd"), [(150, 0.5), (60, 0.8)])
@pytest.mark.filterwarnings("ignore::choicezoo.SeparationWarning")  # a level may never be chosen
@pytest.mark.filterwarnings("ignore:The likelihood is flat")
def test_fit_is_not_inflated_by_sparse_factor(level_count, level_sd):
    rng = np.random.default_rng(0)
    shape = 8 * level_count, 3
    brand = rng.integers(0, level_count, shape)
    attribute = rng.normal(size=shape)
    utility = -attribute + rng.normal(0, level_sd, level_count)[brand]
    choice = (utility + rng.gumbel(size=shape)).argmax(axis=1)
    data = read_choices({"a": attribute, "brand": np.char.add("b", brand.astype(str))}, choice)

    fit = cz.MNL("a + brand").fit(data, random_seed=0, progressbar=False)

    mean, sd = fit.summary().loc["coef[a]", ["mean", "sd"]]
    assert fit.converged
    assert abs(mean + 1) < 3 * sd
    assert abs(fit.cross_check().table.loc["coef[a]", "z"]) < 1


def draw_prior_coefficients(problem):
    model = problem.model._build_pymc_model(problem, None)[0]
    return pm.draw(model["coef"], 4000, 0, mode="FAST_COMPILE")


def test_default_prior_is_invariant_to_choices_and_units():
    x, choice = simulate_dirty_choices("codes", np.random.default_rng(0))
    scales = np.array([1e3, 1e-2, 7, 1, 0.1])
    model = cz.MNL(DIRTY_UTILITY)
    original_problem = model._create_problem(read_dirty_choices(x, choice))
    transformed_problem = model._create_problem(read_dirty_choices(x * scales, choice[::-1]))

    expected = draw_prior_coefficients(original_problem)
    actual = draw_prior_coefficients(transformed_problem)

    np.testing.assert_allclose(actual * scales, expected, rtol=1e-6)


def test_load_keeps_priors_of_earlier_formats(tmp_path):
    """The file's `cost` has one code of 99999, which narrowed the prior that it was fitted with."""
    fit = cz.load(SAVED_DIRECTORY / "outlier-2.nc")
    resaved_path = tmp_path / "resaved.nc"
    fit.save(resaved_path)
    x = fit._problem.design.get_rows(slice(None)).reshape(-1, 3, 4)
    deviation = (x - x.mean(axis=1, keepdims=True)).reshape(-1, 4)
    expected_sd = 5 * np.sqrt(np.diag(np.linalg.inv(deviation.T @ deviation / len(deviation))))

    for result in (fit, cz.load(resaved_path)):
        prior_sd = draw_prior_coefficients(result._problem).std(axis=0)
        np.testing.assert_allclose(prior_sd, expected_sd, rtol=0.05)
        assert result.data.tasks.roles.weight_type == "frequency"
        np.testing.assert_array_equal(result.data.tasks.weight, 2.5)
        np.testing.assert_allclose(result.predict()["probability"], fit.data.table["expected"])
