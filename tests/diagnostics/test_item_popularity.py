"""Detection of item popularity that no function of the attributes explains."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime

import choicezoo as cz
from choicezoo.diagnostics import popularity_regression as regression
from choicezoo.diagnostics.item_popularity import estimate_unexplained_popularity

UTILITY = "columns('x*')"
PERSON_COUNT = 300
ITEM_COUNT = 200
TERM_COUNT = 6


def simulate_utilities(heterogeneity, item_sd, rng):
    """Return a catalog, and the utilities (person, item) of a model with this heterogeneity."""
    attributes = rng.normal(size=(ITEM_COUNT, TERM_COUNT))
    component_utility = rng.normal(0, 0.6, (3, TERM_COUNT)) @ attributes.T
    component = rng.integers(3, size=PERSON_COUNT)
    utility = {
        "none": component_utility[[0] * PERSON_COUNT],
        "mixed": rng.normal(0.3, 0.6, (PERSON_COUNT, TERM_COUNT)) @ attributes.T,
        "segments": component_utility[component],
        "tastes": np.maximum(component_utility[component], component_utility[component - 1]),
    }[heterogeneity]
    catalog = pd.DataFrame(attributes).add_prefix("x").assign(dish=range(ITEM_COUNT))
    return catalog, utility + rng.normal(0, item_sd, ITEM_COUNT)


def simulate_picks(heterogeneity, item_sd, **options):
    rng = np.random.default_rng(0)
    catalog, utility = simulate_utilities(heterogeneity, item_sd, rng)
    is_picked = rng.logistic(size=utility.shape) < utility - 2
    picks = pd.DataFrame(np.argwhere(is_picked), columns=["cook", "dish"])
    picks["weight"] = rng.lognormal(size=PERSON_COUNT)[picks["cook"]]
    return cz.ChoiceData.from_picks(picks, person="cook", item="dish", items=catalog, **options)


def estimate_popularity(data):
    return estimate_unexplained_popularity(cz.MNL(UTILITY)._create_problem(data).likelihood)


@pytest.mark.parametrize("heterogeneity", ["none", "mixed", "segments", "tastes"])
def test_only_item_effects_are_detected(heterogeneity):
    assert not estimate_popularity(simulate_picks(heterogeneity, 0)).is_detected

    estimate = estimate_popularity(simulate_picks(heterogeneity, 0.3))
    assert estimate.is_detected
    assert estimate.sd == pytest.approx(0.3, abs=0.1)


def test_survey_weights_cause_no_warning():
    assert not estimate_popularity(simulate_picks("tastes", 0, weight="weight")).is_detected


def test_paper_simulation_causes_no_warning():
    study = cz.datasets.multi_taste_study(random_seed=0)
    with warnings.catch_warnings(action="error"):
        cz.MNL(study.utility).check(study.data)


@pytest.mark.parametrize("item_sd", [0, 0.6])
def test_catalog_choices_with_repeats(item_sd):
    rng = np.random.default_rng(0)
    catalog, utility = simulate_utilities("mixed", item_sd, rng)
    person = np.arange(PERSON_COUNT).repeat(20)
    chosen = (utility[person] + rng.gumbel(size=(len(person), ITEM_COUNT))).argmax(axis=1)
    table = pd.DataFrame({"cook": person, "dish": chosen})
    data = cz.ChoiceData.from_catalogue(
        table, item="dish", person="cook", items=catalog, alternatives=25
    )

    assert estimate_popularity(data).is_detected == (item_sd > 0)


def test_warning_names_a_remedy_that_removes_it():
    data = simulate_picks("tastes", 0.5)

    with pytest.warns(cz.ItemPopularityWarning, match=r"Add \(1 \| dish\) to") as record:
        cz.MultiTaste(UTILITY, tastes=3).check(data)
    assert not any(issubclass(warning.category, cz.ConvergenceWarning) for warning in record)
    with warnings.catch_warnings(action="error"):
        cz.MNL(f"{UTILITY} + (1 | dish)").check(data)
        cz.MNL("alt").check(data)


@pytest.mark.parametrize("item_sd", [0, 0.5])
def test_ppc_flags_item_effects_and_not_tastes(item_sd):
    checks = cz.MNL(UTILITY).estimate(simulate_picks("tastes", item_sd)).ppc(draws=100)

    row = checks.loc["item popularity"].iloc[0]
    assert row["observed"] > row["upper"]
    assert row["flagged"] == ("(1 | dish)" in row["note"]) == (item_sd > 0)


def test_regression_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    counts = regression.ClusterCounts(
        rng.random((2, 5)), np.full((2, 5), 3.0), rng.normal(size=(2, 5)), rng.normal(size=(5, 3))
    )
    shapes = (3,), (2, 3), (4, 3), (4, 2), (2,), (5,)
    parameters = regression.RegressionParameters(*(rng.normal(size=shape) for shape in shapes))

    gradient = regression._compute_loss(counts, parameters)[1]

    for name, value in parameters._asdict().items():

        def compute_loss(vector, name=name, shape=value.shape):
            changed = parameters._replace(**{name: vector.reshape(shape)})
            return regression._compute_loss(counts, changed)[0]

        expected = approx_fprime(value.ravel(), compute_loss)
        np.testing.assert_allclose(getattr(gradient, name).ravel(), expected, atol=1e-4)
