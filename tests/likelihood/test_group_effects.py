"""The likelihood with group effects, against NumPy and finite differences, for each choice rule."""

import numpy as np
import pytest

from choicezoo.likelihood.likelihood import LikelihoodParameters
from tests.support import numpy_likelihoods
from tests.support.model_cases import CASES, UTILITY, simulate_table

PERSON_COUNT = 7
CASE_NAMES = [
    "mnl",
    "mnl-picks",
    "nested",
    "mixed",
    "latent",
    "tastes",
    "tastes-picks",
    "tastes-shared",
    "deep-outside",
    "crossed-ranked",
    "money-worst",
    "latent-money-ranked",
]


@pytest.mark.parametrize("name", CASE_NAMES)
def test_value_and_gradient_match_numpy(name):
    case = CASES[name]
    rng = np.random.default_rng(0)
    table = simulate_table(case, PERSON_COUNT, 6, seed=1, is_ragged=True)
    table["brand"] = rng.choice(["x", "y", "z"], len(table))
    table["store"] = (table["person"] + table["task"]) % 3
    group_terms = "(1 | task)" if case.is_binary else "(alt | store)"
    options = {"deviations": "by_taste"} if hasattr(case.model_class, "deviations") else {}
    model = case.create_model(f"{UTILITY} + {group_terms} + (c | brand)", **options)
    problem = model._create_problem(case.read_data(table), for_estimation=False)

    labels = problem.coords["group_level"]
    effects = dict(zip(labels, rng.normal(size=len(labels)), strict=True))
    params = case.true_params | {"group_sd": 1.0, "group_effect": effects}
    distribution = model._parse_params(params, problem)
    parameters = distribution.transform_noise(problem.design.person_covariates)
    numpy_params = case.resolve_params(case.true_params, PERSON_COUNT, rng)
    if "person_coef" in numpy_params:
        coef = numpy_params["person_coef"].reshape(PERSON_COUNT, -1, len(case.terms))
        parameters = parameters._replace(coef=coef)

    table["effect"] = numpy_likelihoods.compute_group_utility(table, effects)
    expected = numpy_likelihoods.compute_loglik(
        case.kind,
        numpy_likelihoods.append_unit_coefficient(numpy_params),
        numpy_likelihoods.group_tasks_by_person(table, [*case.terms, "effect"]),
        **case.numpy_options,
    )
    gradient = problem.likelihood.compute_gradient(parameters)
    assert gradient.loglik.sum() == pytest.approx(expected, rel=1e-9)

    def compute_loglik(coef, structural_parameters):
        values = LikelihoodParameters(coef, parameters.log_weight, structural_parameters)
        return problem.likelihood.compute_group_loglik(values).sum()

    coef, _, structural = parameters
    coef_step = 1e-6 * rng.normal(size=coef.shape)
    effect_step = np.zeros(len(structural))
    effect_step[-len(labels) :] = 1e-6 * rng.normal(size=len(labels))
    for steps in ((coef_step, 0 * effect_step), (0 * coef_step, effect_step)):
        difference = compute_loglik(coef + steps[0], structural + steps[1])
        difference -= compute_loglik(coef - steps[0], structural - steps[1])
        slope = np.vdot(gradient.coef, steps[0]) + gradient.structural_parameters @ steps[1]
        assert slope == pytest.approx(difference / 2, rel=1e-5)
