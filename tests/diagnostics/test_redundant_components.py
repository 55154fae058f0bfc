"""Detection of tastes and segments that are empty or duplicates of others."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.special import expit

import choicezoo as cz
from choicezoo.diagnostics.redundant_components import compute_best_taste_probabilities
from choicezoo.parameters.population import MixingDistribution
from choicezoo.results.result import Result
from tests.support.component_results import get_study, simulate_three_segments
from tests.support.model_cases import UTILITY, make_choice_sets, read_data
from tests.support.short_fits import call_without_convergence_warnings

TASTE_COEF = np.array([[-4.0, 5, 0, 0], [-4, 0, 5, 0], [-4, 0, 0, 5]])


@cache
def simulate_binary_choices(membership):
    """Simulate from the first `len(membership)` rows of TASTE_COEF, with the exact maximum."""
    rng = np.random.default_rng(0)
    table = make_choice_sets(True, 100, 80, rng)
    table[list("abc")] = (table[list("abc")] > 0.5).astype(float)

    has_taste = rng.permuted(np.arange(100)[:, None] < 100 * np.array(membership), axis=0)
    has_taste[~has_taste.any(axis=1), 0] = True

    design = np.insert(table[list("abc")].to_numpy(), 0, 1, axis=1)
    utility = design @ TASTE_COEF[: len(membership)].T
    max_utility = np.where(has_taste[table["person"]], utility, -np.inf).max(axis=1)
    is_chosen = rng.random(len(max_utility)) < expit(max_utility)
    return read_data(table.assign(choice=is_chosen), True)


class StubPopulationResult(Result):
    """Result with specified population parameters. Without `membership`, all tastes are shared."""

    _get_state = _get_moments = _summarize_variable = None  # never saved, and has no item effects

    def __init__(self, data, coef, membership=None):
        coef = np.array(coef, float)
        problem = cz.MultiTaste(UTILITY, tastes=len(coef))._create_problem(data)
        if membership is None:
            likelihood = problem.likelihood.from_design(
                problem.design, is_panel=False, taste_count=len(coef)
            )
            problem = replace(problem, likelihood=likelihood)
            log_weight = np.where(likelihood.subset_membership.all(axis=1), 0, -np.inf)
            self.population = MixingDistribution(coef, log_weight, np.array([0.25]))
        else:
            params = {"coef": coef, "coef_sd": 0 * coef, "membership": np.array(membership)}
            self.population = problem.distribution_factory(params)
        super().__init__(problem)

    def _get_populations(self):
        return [self.population]

    def _iter_conditional_parameters(self):
        raise AssertionError("redundant_components must not read individual-level draws.")


def find_redundant_tastes(data, coef, membership=None):
    return list(StubPopulationResult(data, coef, membership).redundant_components)


def test_compute_best_taste_probabilities_matches_enumeration():
    rng = np.random.default_rng(0)
    subset_membership = np.array(list(np.ndindex(2, 2, 2))[1:])
    utility = rng.normal(size=(20, 3))
    subset_weights = rng.dirichlet(np.ones(7), 20)
    best_tastes = np.where(subset_membership > 0, utility[:, None], -np.inf).argmax(axis=2)
    expected = [
        np.bincount(tastes, weights, 3)
        for tastes, weights in zip(best_tastes, subset_weights, strict=True)
    ]

    actual = compute_best_taste_probabilities(utility, subset_weights, subset_membership)

    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("third_coef", "third_membership", "expected"),
    [
        (TASTE_COEF[2], 1e-6, "is empty: nobody holds it"),
        ([-12, 0, 0, 0], 0.3, "is empty: it is almost never the best"),
        ([-4, 0.1, 5, -0.1], 0.2, "is a duplicate of taste 2"),
        ([-3.5, 2.2, 2.2, 0], 0.1, "is a duplicate of"),
    ],
)
def test_redundant_components_names_cause(third_coef, third_membership, expected):
    data = simulate_binary_choices((0.7, 0.5))
    coef = [*TASTE_COEF[:2], third_coef]

    (message,) = find_redundant_tastes(data, coef, [0.7, 0.5, third_membership])

    assert message.startswith(f"Taste 3 {expected}")
    assert message.split(". ", 1)[1] == "Fit fewer tastes."


def test_redundant_components_accepts_rare_taste():
    data = simulate_binary_choices((0.7, 0.5, 0.03))

    assert find_redundant_tastes(data, TASTE_COEF, [0.7, 0.5, 0.03]) == []


def test_redundant_components_handles_shared_tastes():
    data = simulate_binary_choices((1, 1))
    with_empty_taste = [*TASTE_COEF[:2], [-12, 0, 0, 0]]
    with_duplicate = [*TASTE_COEF[:2], [-4, 5, -0.1, 0.1]]

    assert find_redundant_tastes(data, TASTE_COEF[:2]) == []
    assert "Taste 3 is empty" in find_redundant_tastes(data, with_empty_taste)[0]
    assert "Taste 3 is a duplicate of taste 1" in find_redundant_tastes(data, with_duplicate)[0]


@pytest.mark.parametrize("scale", [1, 1000])
def test_redundant_components_accepts_rare_segment_at_any_scale(scale):
    table = simulate_three_segments((0.6, 0.36, 0.04)).to_frame()
    data = read_data(table.assign(a=scale * table["a"], b=table["b"] / scale), False)

    redundant_counts = []
    for segment_count in (1, 3, 4):
        model = cz.LatentClass(UTILITY, segment_count)
        estimate = call_without_convergence_warnings(model.estimate, data, random_seed=0, starts=6)
        redundant_counts.append(len(estimate.redundant_components))

    assert redundant_counts == [0, 0, 1]


def test_redundant_components_is_empty_for_mnl():
    assert list(cz.MNL("x1").estimate(get_study().data).redundant_components) == []
