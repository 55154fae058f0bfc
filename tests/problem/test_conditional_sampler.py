"""Draws of individual-level coefficients given the population parameters and the choices."""

import numpy as np
import pytest

import choicezoo as cz
from choicezoo.parameters.population import MixingDistribution
from choicezoo.problem.conditional_sampler import ConditionalSampler
from tests.support.panels import read_panel, simulate_panel


def test_conditional_sampler_matches_quadrature():
    table = simulate_panel(5, 10)
    likelihood = cz.MixedLogit("price")._create_problem(read_panel(table)).likelihood
    population = MixingDistribution(np.array([[-1.0]]), sd=np.array([[0.8]]))
    sampler = ConditionalSampler(likelihood, [population], np.random.default_rng(0))

    draws = np.array([draw.coef.ravel() for draw in sampler.iter_draws(2000)])

    table = table.sort_values(["person", "task"])
    grid = np.linspace(-5, 3, 401)
    utility = grid[:, None, None, None] * table["price"].to_numpy().reshape(5, 10, 4)
    chosen_utility = (utility * table["chosen"].to_numpy().reshape(5, 10, 4)).sum(axis=3)
    loglik = (chosen_utility - np.logaddexp.reduce(utility, axis=3)).sum(axis=2)
    density = np.exp(loglik - ((grid[:, None] + 1) / 0.8) ** 2 / 2)
    density /= density.sum(axis=0)
    expected_mean = grid @ density
    expected_sd = np.sqrt(grid**2 @ density - expected_mean**2)
    assert draws.mean(axis=0) == pytest.approx(expected_mean, abs=0.04)
    assert draws.std(axis=0) == pytest.approx(expected_sd, rel=0.1)
