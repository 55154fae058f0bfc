"""Stratified samples from a heterogeneous population, for the tests of survey weights."""

import numpy as np
import pandas as pd
from scipy.special import softmax

import choicezoo as cz

# The population mean and standard deviation of the coefficients of `a` and `b`.
MEAN = np.array([-1.0, 0.7])
SD = np.array([0.8, 0.6])
POPULATION_SHARES = np.array([0.8, 0.2])  # by stratum
ALTERNATIVE_COUNT = 3

_STRATUM_THRESHOLD = 0.8416  # the 80% quantile of the standard normal distribution


def draw_persons(person_count, rng):
    """Return coefficients and strata. Stratum 1 has a less negative coefficient of `a`."""
    noise = rng.standard_normal((person_count, 2))
    score = 0.5 * noise[:, 0] + np.sqrt(0.75) * rng.standard_normal(person_count)
    return MEAN + SD * noise, (score > _STRATUM_THRESHOLD).astype(int)


def draw_choices(coef, task_count, rng):
    """Return attributes (person, task, alternative, term) and choices (person, task)."""
    x = rng.standard_normal((len(coef), task_count, ALTERNATIVE_COUNT, 2))
    utility = np.einsum("ptjd,pd->ptj", x, coef)
    return x, (utility + rng.gumbel(size=utility.shape)).argmax(axis=-1)


def draw_survey(person_count, task_count, rng):
    """Return the attributes, choices and person weights of a sample with two equal strata."""
    coef, strata = draw_persons(20 * person_count, rng)
    sampled_indices = np.concatenate(
        [np.flatnonzero(strata == stratum)[: person_count // 2] for stratum in (0, 1)]
    )
    x, choice = draw_choices(coef[sampled_indices], task_count, rng)
    return x, choice, 2 * POPULATION_SHARES[strata[sampled_indices]]


def make_table(x, choice, weight):
    """Return a long table, with the terms of `x` in columns `a`, `b`, and so on."""
    index = pd.MultiIndex.from_product(map(range, x.shape[:3]), names=["person", "task", "alt"])
    table = pd.DataFrame(x.reshape(len(index), -1), index, list("abcdefg")[: x.shape[-1]])
    table = table.reset_index()
    is_chosen = table["alt"] == choice.ravel().repeat(x.shape[2])
    return table.assign(chosen=is_chosen, weight=weight[table["person"]])


def read_table(table, weight_type="survey"):
    roles = {"choice": "chosen", "alt": "alt", "task": "task", "person": "person"}
    return cz.ChoiceData.from_long(table, **roles, weight="weight", weight_type=weight_type)


def fit_weighted_logit(x, choice, weight):
    """Return the weighted estimate, and its sandwich covariance clustered by person."""
    coef = np.zeros(x.shape[-1])
    is_chosen = np.eye(x.shape[2])[choice]
    for _ in range(10):
        probability = softmax(x @ coef, axis=-1)
        deviation = x - np.einsum("ptj,ptjd->ptd", probability, x)[:, :, None]
        scores = np.einsum("p,ptj,ptjd->pd", weight, is_chosen, deviation)
        weighted_deviation = deviation * (weight[:, None, None] * probability)[..., None]
        information = np.tensordot(weighted_deviation, deviation, ([0, 1, 2], [0, 1, 2]))
        inverse_information = np.linalg.inv(information)
        coef = coef + inverse_information @ scores.sum(axis=0)
    return coef, inverse_information @ scores.T @ scores @ inverse_information
