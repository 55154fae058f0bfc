"""Integration over individual-level coefficients, compared with simple Monte Carlo in NumPy."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from choicezoo.cross_validation.loo import MIN_INTEGRATION_PAIRS
from choicezoo.cross_validation.marginal_likelihood import estimate_marginal_loglik
from tests.support.model_cases import CASES, simulate_table
from tests.support.numpy_likelihoods import (
    compute_person_loglik,
    group_tasks_by_person,
    list_components,
)

RANDOM_COEFFICIENT_CASES = [name for name, case in CASES.items() if "coef_sd" in case.true_params]
PERSON_COUNT = 3
PRIOR_DRAW_COUNT = 1500
POSTERIOR_DRAW_COUNT = 400


def compute_draw_loglik(case, tasks, params):
    """Return one person's log-likelihood under each population draw in `params`."""
    return [
        compute_person_loglik(tasks, list_components(case.kind, params, draw, **case.numpy_options))
        for draw in range(PRIOR_DRAW_COUNT)
    ]


@pytest.mark.parametrize("case_name", RANDOM_COEFFICIENT_CASES)
def test_estimate_marginal_loglik_is_unbiased(case_name):
    """The estimator is unbiased for the likelihood, or with `person_draws` for its reciprocal."""
    case = CASES[case_name]
    rng = np.random.default_rng(0)
    table = simulate_table(case, PERSON_COUNT, 8 if case.is_binary else 4, seed=1, is_ragged=True)
    model = case.create_model()
    problem = model._create_problem(case.read_data(table), for_estimation=False)

    params_by_person = [
        case.resolve_params(case.true_params, [person] * PRIOR_DRAW_COUNT, rng, PERSON_COUNT)
        for person in range(PERSON_COUNT)
    ]
    tasks_by_person = group_tasks_by_person(table, case.terms)
    draw_loglik = np.array(
        [
            compute_draw_loglik(case, tasks, params)
            for tasks, params in zip(tasks_by_person, params_by_person, strict=True)
        ]
    )
    expected_loglik = logsumexp(draw_loglik, axis=1) - np.log(PRIOR_DRAW_COUNT)
    importance_weights = softmax(draw_loglik, axis=1)
    reference_error = np.sqrt((importance_weights**2).sum(axis=1) - 1 / PRIOR_DRAW_COUNT)

    # Resampling the population draws by a person's likelihood gives draws from their posterior.
    draw_indices = np.transpose(
        [
            rng.choice(PRIOR_DRAW_COUNT, POSTERIOR_DRAW_COUNT, p=weights)
            for weights in importance_weights
        ]
    )
    normals = np.array([params["normals"] for params in params_by_person])
    person_draws = normals[range(PERSON_COUNT), draw_indices]
    person_draws = person_draws.reshape(POSTERIOR_DRAW_COUNT, PERSON_COUNT, -1, len(case.terms))
    params = case.get_simulation_params(table["task"].nunique())
    populations = [model._parse_params(params, problem)] * POSTERIOR_DRAW_COUNT

    for exponent, options in ((1, {}), (-1, {"person_draws": person_draws})):
        actual = estimate_marginal_loglik(
            problem.likelihood, populations, MIN_INTEGRATION_PAIRS, rng, **options
        )

        ratio = np.exp(exponent * (actual.loglik - expected_loglik[:, None]))
        ratio_error = ratio.std(axis=1) / np.sqrt(POSTERIOR_DRAW_COUNT)
        assert (abs(ratio.mean(axis=1) - 1) < 4 * np.hypot(reference_error, ratio_error)).all()

        # The reported variance matches the empirical variance.
        sd_ratio = np.sqrt(actual.integration_variance / actual.loglik.var(axis=1))
        assert np.allclose(sd_ratio, 1, atol=0.4)
