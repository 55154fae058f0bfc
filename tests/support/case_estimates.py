"""Cached point estimates of the model cases, and reference predictions to compare them with."""

from functools import cache

import numpy as np

from tests.support import numpy_likelihoods
from tests.support.model_cases import CASES, simulate_table

FITTED_PERSON_COUNT = 150
_DEFAULT_TEMPERATURE = 0.25
_HARD_MAXIMUM_TEMPERATURE = 1e-9


@cache
def get_cached_table(name):
    case = CASES[name]
    task_count = 120 if case.is_binary else 20
    return simulate_table(
        case, FITTED_PERSON_COUNT, task_count, seed=11, is_ragged=case.kind != "tastes"
    )


def estimate_case(name, frame, **model_options):
    case = CASES[name]
    return case.create_model(**model_options).estimate(case.read_data(frame), random_seed=0)


@cache
def get_cached_estimate(name):
    return estimate_case(name, get_cached_table(name))


def get_param_arrays(estimate):
    return {name: value.to_numpy() for name, value in estimate.params.items()}


def get_temperature(estimate):
    """Return the temperature of the maximum over tastes. IMML and CCCP use a hard maximum."""
    if estimate.method in ("IMML", "CCCP"):
        return _HARD_MAXIMUM_TEMPERATURE
    return _DEFAULT_TEMPERATURE


def simulate_population_probabilities(
    case, params, frame, rng, person_count, fitted_persons, temperature=_DEFAULT_TEMPERATURE
):
    """Return the reference probabilities of the one task in `frame`, for simulated persons.

    The persons have the covariate of person 0. The result has one row for each of them, or a
    single row if the model has no individual-level coefficients.
    """
    [[(x, alts, *_)]] = numpy_likelihoods.group_tasks_by_person(frame.assign(choice=0), case.terms)
    params = case.resolve_params(params, [0] * person_count, rng, fitted_persons)

    rows = []
    for person in range(person_count if "person_coef" in params else 1):
        mixture = numpy_likelihoods.list_components(
            case.kind, params, person, **case.numpy_options, temperature=temperature
        )
        rows.append(sum(np.exp(log_prior + rule(x, alts)) for log_prior, rule in mixture))
    probabilities = np.array(rows)
    return probabilities[:, :1] if case.is_binary else probabilities
