"""Integration over a deviation that a person's tastes share, compared with quadrature."""

from itertools import product

import numpy as np
import pytest
import xarray as xr
from scipy.special import logsumexp, softmax

import choicezoo as cz
from choicezoo.cross_validation import pointwise_loglik
from choicezoo.cross_validation.loo import MIN_INTEGRATION_PAIRS
from choicezoo.cross_validation.marginal_likelihood import estimate_marginal_loglik
from choicezoo.posterior.mode_weights import estimate_mode_weights
from choicezoo.problem.posterior_draws import PosteriorDraws
from tests.support.shared_deviations import (
    compute_picks_loglik,
    compute_subset_log_prior,
    list_subsets,
    simulate_picks,
)

PERSON_COUNT = 4
DRAW_COUNT = 300


def create_problem(picks):
    model = cz.MultiTaste(picks.utility, len(picks.params["coef"]))
    return model._create_problem(picks.to_data(), for_estimation=False)


def integrate_persons(picks, params, responses):
    """Return the nodes' noise (node, term + taste), and their log joint weights (person, node)."""
    taste_count, term_count = params["coef"].shape
    # Gauss-Hermite nodes, of which the tastes' intercepts need fewer.
    rules = [np.polynomial.hermite_e.hermegauss(n) for n in [13] * term_count + [7] * taste_count]
    noise = np.array(list(product(*(nodes for nodes, _ in rules))))
    log_weight = np.log(list(product(*(w / w.sum() for _, w in rules)))).sum(axis=1)
    is_relevant = log_weight > -18
    noise, log_weight = noise[is_relevant], log_weight[is_relevant]

    coef = params["coef"] + (noise[:, :term_count] * params["coef_sd"])[:, None]
    coef[..., 0] += noise[:, term_count:] * params.get("taste_sd", 0)
    subsets = list_subsets(taste_count)
    log_prior = compute_subset_log_prior(subsets, params["membership"])
    utility = coef @ picks.x.T + params["group_effect"]
    log_joint = compute_picks_loglik(utility, responses[:, None], subsets, log_prior)
    return noise, logsumexp(log_joint, axis=-1) + log_weight


def sample_posterior(picks, problem, params, rng):
    """Return draws of the persons given `params`, and their exact log marginal likelihoods."""
    taste_count, term_count = params["coef"].shape
    noise, log_joint = integrate_persons(picks, params, picks.responses)
    nodes = [rng.choice(len(noise), DRAW_COUNT, p=p) for p in softmax(log_joint, axis=1)]
    person_noise = noise[np.transpose(nodes)][None]

    posterior = problem.to_dataset(params | {"share": params["membership"]})
    posterior = posterior.expand_dims(chain=[0], draw=range(DRAW_COUNT))
    dims = ("chain", "draw", "person")
    posterior["person_noise"] = (*dims, "term"), person_noise[..., :term_count]
    if taste_count > 1:
        posterior["taste_noise"] = (*dims, "taste"), person_noise[..., term_count:]
    return xr.DataTree.from_dict({"posterior": posterior}), logsumexp(log_joint, axis=1)


def assert_unbiased(log_ratio):
    ratio = np.exp(log_ratio)
    error = ratio.std(axis=1) / np.sqrt(ratio.shape[1])
    assert (abs(ratio.mean(axis=1) - 1) < 4 * error + 1e-3).all()
    assert error.max() < 0.03


@pytest.mark.parametrize("taste_count", [1, 2, 3])
def test_person_loglik_matches_quadrature(taste_count):
    """The estimate is unbiased for the likelihood, or with the draws for its reciprocal."""
    rng = np.random.default_rng(0)
    picks = simulate_picks(PERSON_COUNT, 14, 2, taste_count, seed=1, missing_fraction=0.1)
    problem = create_problem(picks)
    tree, expected = sample_posterior(picks, problem, picks.params, rng)
    arguments = (
        PosteriorDraws(problem, tree),
        np.arange(DRAW_COUNT),
        np.arange(PERSON_COUNT),
        4,
        rng,
    )

    [fitted] = pointwise_loglik.iter_person_loglik(*arguments)
    [held_out] = pointwise_loglik.iter_person_loglik(*arguments, held_out_design=problem.design)

    assert_unbiased(expected[:, None] - fitted.loglik)
    assert_unbiased(held_out.loglik - expected[:, None])
    sd_ratio = np.sqrt(held_out.integration_variance / held_out.loglik.var(axis=1))
    assert np.allclose(sd_ratio, 1, atol=0.4)


def test_proposal_adapts_to_each_population():
    rng = np.random.default_rng(0)
    picks = simulate_picks(PERSON_COUNT, 14, 2, 2, seed=2)
    problem = create_problem(picks)
    other_params = picks.params | {
        "coef": picks.params["coef"] + [0.6, -0.4],
        "coef_sd": picks.params["coef_sd"] * [0.6, 1.5],
        "taste_sd": np.array(0.0),
    }
    all_params = [picks.params, other_params]
    populations = [*map(problem.distribution_factory, all_params)] * DRAW_COUNT

    actual = estimate_marginal_loglik(problem.likelihood, populations, MIN_INTEGRATION_PAIRS, rng)

    for index, params in enumerate(all_params):
        expected = logsumexp(integrate_persons(picks, params, picks.responses)[1], axis=1)
        assert_unbiased(actual.loglik[:, index::2] - expected[:, None])


def test_task_loglik_matches_quadrature():
    rng = np.random.default_rng(0)
    picks = simulate_picks(PERSON_COUNT, 14, 2, 2, seed=3)
    problem = create_problem(picks)
    tree, full_loglik = sample_posterior(picks, problem, picks.params, rng)
    tasks = np.array([0, 5, 20, 55])
    persons, items = np.divmod(tasks, 14)
    reduced_responses = picks.responses[persons]
    reduced_responses[range(len(tasks)), items] = np.nan
    reduced_loglik = logsumexp(integrate_persons(picks, picks.params, reduced_responses)[1], axis=1)

    [block] = pointwise_loglik.iter_marginal_task_loglik(
        PosteriorDraws(problem, tree), np.arange(DRAW_COUNT), tasks, MIN_INTEGRATION_PAIRS, rng
    )

    assert_unbiased((full_loglik[persons] - reduced_loglik)[:, None] - block.loglik)


def test_mode_weights_match_stacking_by_quadrature():
    rng = np.random.default_rng(0)
    picks = simulate_picks(16, 14, 2, 2, seed=4)
    problem = create_problem(picks)
    mode_params = [picks.params | {"coef": picks.params["coef"] + [x, 0]} for x in (-0.8, 0.8)]
    trees, logliks = zip(
        *(sample_posterior(picks, problem, params, rng) for params in mode_params), strict=True
    )
    grid = np.linspace(0, 1, 1001)
    scores = np.log(np.column_stack([grid, 1 - grid]) @ np.exp(logliks)).sum(axis=1)

    weights, weighting = estimate_mode_weights(problem, trees, False, rng)

    assert weighting == "stacking"
    assert 0.05 < grid[scores.argmax()] < 0.95
    assert weights[0] == pytest.approx(grid[scores.argmax()], abs=0.02)
