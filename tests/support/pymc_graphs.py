"""Evaluate PyMC models at points of the sampler's unconstrained space."""

from functools import cache

import numpy as np

from tests.support.model_cases import CASES, simulate_table

# Keyword arguments of `pm.sample`. On tiny data, compilation takes far longer than sampling.
UNCOMPILED_SAMPLER_OPTIONS = {
    "nuts_sampler": "pymc",
    "cores": 1,
    "nuts": {"max_treedepth": 2, "early_max_treedepth": 3},
}
BUILT_CASE_PERSON_COUNT = 6


@cache
def build_case(name):
    """Return the case `CASES[name]`, a small ragged table and the PyMC model of that table."""
    case = CASES[name]
    frame = simulate_table(case, BUILT_CASE_PERSON_COUNT, 7, seed=1, is_ragged=True)
    return case, frame, case.create_model().build(case.read_data(frame))


def draw_point(model, seed):
    """Return the model's initial point plus normal noise."""
    rng = np.random.default_rng(seed)
    point = model.initial_point()
    return {name: value + 0.5 * rng.normal(size=value.shape) for name, value in point.items()}


def evaluate_variables(model, point):
    """Return the value of each unobserved variable at `point`, by name."""
    variables = model.unobserved_value_vars
    values = model.compile_fn(variables, inputs=model.value_vars, on_unused_input="ignore")(point)
    return {variable.name: value for variable, value in zip(variables, values, strict=True)}


def compute_choice_logp(model, point, **logp_options):
    """Return the log-likelihood of the observed choices at `point`."""
    logp = model.logp(model.observed_RVs, **logp_options)
    return model.compile_fn(logp, inputs=model.value_vars, on_unused_input="ignore")(point)


def compute_gradients(model, point):
    """Return the gradient of the log density at `point`, as a flat array for each variable name."""
    names = [variable.name for variable in model.value_vars]
    offsets = np.cumsum([point[name].size for name in names])
    gradients = np.split(model.compile_dlogp()(point), offsets[:-1])
    return dict(zip(names, gradients, strict=True))
