"""IMML with group effects or shared deviations, against the truth and direct integration."""

from functools import cache

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import log_expit, logsumexp, softmax

import choicezoo as cz
from choicezoo.estimation.multi_taste.fit import estimate_by_cccp, estimate_by_imml
from choicezoo.estimation.multi_taste.imml.extended import responses
from choicezoo.likelihood.numba.smooth_maximum import build_subset_membership
from tests.support.taste_picks import PAPER_COEF, simulate_taste_picks

STRUCTURES = pytest.mark.parametrize(
    ("is_shared", "has_effects"),
    [(True, True), (True, False), (False, True)],
    ids=["shared-effects", "shared", "by-taste-effects"],
)
WEAK_COEF = np.array([[-2.0, 2, 0], [-2.0, 0, 2]])


def fit_imml(picks, taste_count, group_terms, is_shared=True):
    problem = cz.MultiTaste(picks.utility + group_terms, taste_count)._create_problem(picks.data)
    rng = np.random.default_rng(0)
    return problem, estimate_by_imml(
        problem.design, taste_count, 3, rng, None, has_shared_deviations=is_shared
    )


@cache
def fit_paper_simulation(is_shared, has_effects):
    picks = simulate_taste_picks(
        PAPER_COEF, 100, 600, 250, item_sd=0.7 * has_effects, is_shared=is_shared
    )
    return picks, *fit_imml(picks, 3, " + (1 | item)" * has_effects, is_shared)


@STRUCTURES
def test_recovers_paper_simulation(is_shared, has_effects):
    picks, _, estimate = fit_paper_simulation(is_shared, has_effects)
    params = estimate.params
    order = linear_sum_assignment(PAPER_COEF @ params["coef"].T, maximize=True)[1]
    has_taste = np.exp(estimate.conditional_parameters.log_weight) @ build_subset_membership(3)

    assert not estimate.diagnostics
    assert params["coef_sd"].shape == ((9,) if is_shared else (3, 9))
    assert ("taste_sd" in params) == is_shared
    # The largest standard errors, those of the intercepts, are about 0.25.
    assert abs(params["coef"][order] - PAPER_COEF).max() < 4 * 0.25
    assert abs(has_taste[:, order] - picks.has_taste).mean() < 0.02
    assert params["coef_sd"].max() < 0.4
    if has_effects:
        # An item's 42 responses have an information of about 2.5, so the reliability is 0.55.
        assert np.corrcoef(params["group_effect"], picks.item_effects)[0, 1] > 0.6
        assert params["group_sd"] == pytest.approx([0.7], abs=4 * 0.04)


@STRUCTURES
def test_loglik_matches_model_likelihood(is_shared, has_effects):
    _, problem, estimate = fit_paper_simulation(is_shared, has_effects)

    expected = problem.likelihood.predict_probabilities([estimate.conditional_parameters])[1].sum()

    assert estimate.loglik == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "by-taste"])
def test_laplace_approximation_matches_monte_carlo_integration(is_shared):
    picks = simulate_taste_picks(WEAK_COEF, 150, 30, 30, coef_sd=0.4, is_shared=is_shared)
    problem, estimate = fit_imml(picks, 2, " + (1 | item)", is_shared)
    design, params = problem.design, estimate.params
    rng = np.random.default_rng(1)
    noise = rng.standard_normal((20_000, 1 if is_shared else 2, 3))
    coef = params["coef"] + noise * params["coef_sd"]
    coef[..., 0] += rng.normal(0, params.get("taste_sd", 0), coef.shape[:2])
    item_effects = design.group_effects.matrix @ params["group_effect"]
    taste_utility = coef @ design.dense_matrix.T + item_effects
    is_picked = np.zeros((150, 30))
    is_picked[design.person, design.unique_row_index] = design.chosen == 0

    def compute_log_joint(utility_offset):
        log_joint = []
        for subset in build_subset_membership(2) > 0:
            utility = taste_utility[:, subset].max(axis=1) + utility_offset
            loglik = is_picked @ utility.T + log_expit(-utility).sum(axis=1)
            prior = np.where(subset, params["membership"], 1 - params["membership"]).prod()
            log_joint.append(logsumexp(loglik, axis=1) + np.log(prior))
        return np.transpose(log_joint)

    log_joints = [compute_log_joint(offset) for offset in (-0.1, 0, 0.1)]
    expected = softmax(log_joints[1], axis=1)
    lower, center, upper = logsumexp(log_joints, axis=2).sum(axis=1)

    actual = np.exp(estimate.conditional_parameters.log_weight)
    assert expected.max(axis=1).mean() < 0.9  # the subsets are uncertain
    assert abs(actual - expected).mean() < 0.02
    # The common intercept is within half a standard error of the marginal likelihood's maximum.
    assert abs(upper - lower) / 2 / np.sqrt(2 * center - lower - upper) < 0.5


def test_catalog_and_padded_layouts_agree(monkeypatch):
    picks = simulate_taste_picks(WEAK_COEF, 40, 60, 45)
    expected = fit_imml(picks, 2, " + (1 | item)")[1]

    monkeypatch.setattr(responses, "_MIN_CATALOG_DENSITY", 2)
    actual = fit_imml(picks, 2, " + (1 | item)")[1]

    # Rounding can move a response across the kink of the maximum.
    for name, values in expected.params.items():
        assert actual.params[name] == pytest.approx(values, abs=0.02)


def test_one_taste_solves_normal_equations_of_several_group_terms():
    picks = simulate_taste_picks(WEAK_COEF[:1], 60, 50, 50)
    problem, estimate = fit_imml(picks, 1, " + (1 | item) + (0 + I(10 * x1) | shelf)")
    design, params = problem.design, estimate.params
    index = design.group_effects

    probability = problem.likelihood.predict_probabilities([estimate.conditional_parameters])[0]
    residual = np.bincount(design.unique_row_index, (design.chosen == 0) - probability)
    information = np.bincount(design.unique_row_index, probability * (1 - probability))
    precision = params["group_sd"][index.effect_blocks] ** -2
    gradient = residual @ index.matrix - precision * params["group_effect"]

    assert "taste_sd" not in params
    # Each effect is within a fifth of a standard error of its mode.
    assert abs(gradient / np.sqrt(information @ index.matrix**2 + precision)).max() < 0.2


def test_cccp_rejects_group_terms():
    picks = simulate_taste_picks(WEAK_COEF, 5, 20, 20)
    design = cz.MultiTaste(picks.utility + " + (1 | item)", 2)._create_problem(picks.data).design

    with pytest.raises(ValueError, match=r"cannot estimate the group effects '1\|item'"):
        estimate_by_cccp(design, 2, 1, np.random.default_rng(0), None)
