"""The accuracy of the simulated likelihood with many random coefficients."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import multivariate_normal, norm

import choicezoo as cz
from choicezoo.design.scaling import compute_whitening_matrix
from choicezoo.estimation.simulated_ml.objective import SimulatedLikelihood, draw_importance_points
from choicezoo.estimation.simulated_ml.parameterization import PopulationParameterization
from tests.support.numpy_likelihoods import logsumexp


def test_simulated_likelihood_is_accurate_with_85_random_terms():
    """The reference is importance sampling with 5,000 draws around each person's mode."""
    study = cz.datasets.recipes(persons=16, items=400, random_seed=0)
    rng = np.random.default_rng(0)
    model = cz.MixedLogit("columns('ingredient_*')")
    true_coef = study.truth["coef"][0].to_numpy()
    data = model.simulate(study.data, {"coef": true_coef, "coef_sd": 0.4}, random_seed=0)

    likelihood = model._create_problem(data).likelihood
    design = likelihood.design
    parameterization = PopulationParameterization(
        design, model._coefficient_options.resolve_terms(design), 1, true_coef
    )
    theta = np.append(compute_whitening_matrix(design) @ true_coef, 0.4 * design.term_scale)
    objective = SimulatedLikelihood(
        likelihood, parameterization, theta, draw_importance_points(16, 256, 85, rng)
    )

    def compute_loglik(noise, x, y):
        utility = (true_coef + 0.4 * noise) @ x.T
        return utility @ y - np.logaddexp(0, utility).sum(axis=-1)

    expected_loglik = 0.0
    naive_loglik = 0.0  # by Monte Carlo integration with draws from the population distribution
    for person in range(16):
        x = design.get_rows(design.person == person)
        y = design.chosen[design.person == person] == 0

        mode = np.zeros(85)
        for _ in range(20):
            probability = expit(x @ (true_coef + 0.4 * mode))
            precision = 0.16 * (x.T * probability * (1 - probability)) @ x + np.eye(85)
            mode += np.linalg.solve(precision, 0.4 * (y - probability) @ x - mode)

        proposal = multivariate_normal(mode, np.linalg.inv(precision), seed=rng)
        draws = proposal.rvs(5000)
        log_joint = compute_loglik(draws, x, y) + norm.logpdf(draws).sum(axis=1)
        expected_loglik += logsumexp(log_joint - proposal.logpdf(draws)) - np.log(5000)

        population_draws = rng.standard_normal((256, 85))
        naive_loglik += logsumexp(compute_loglik(population_draws, x, y)) - np.log(256)

    standard_error = np.sqrt(16 / 256)  # if each person's weights have a relative variance of 1
    assert objective(theta)[0].sum() == pytest.approx(expected_loglik, abs=3 * standard_error)
    assert naive_loglik < expected_loglik - 10 * standard_error
