"""Picks simulated in NumPy from a mixed logit whose covariance is diagonal plus low rank."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import choicezoo as cz


class LowRankStudy(NamedTuple):
    utility: str
    data: cz.ChoiceData
    mean: np.ndarray  # (term,), with the intercept first
    covariance: np.ndarray  # (term, term)
    information: np.ndarray  # (term, term), of one person's picks about their coefficients
    item_effects: np.ndarray  # (item,)


def simulate_low_rank_picks(person_count, item_count, term_count, rank, item_sd=0.0, seed=0):
    """Return picks of items with 0/1 attributes x1, x2, ..., and the unrelated column `age`."""
    rng = np.random.default_rng(seed)
    names = [f"x{index}" for index in range(1, term_count)]
    attributes = 1.0 * (rng.random((item_count, term_count - 1)) < 0.3)
    mean = np.append(-1.0, rng.normal(0, 0.4, term_count - 1))
    unique_sd = rng.uniform(0.2, 0.4, term_count)
    loadings = rng.normal(0, 0.35, (term_count, rank))
    covariance = np.diag(unique_sd**2) + loadings @ loadings.T
    person_coef = rng.multivariate_normal(mean, covariance, person_count)

    item_effects = item_sd * np.random.default_rng(seed + 1).standard_normal(item_count)
    probability = expit(item_effects + person_coef[:, :1] + person_coef[:, 1:] @ attributes.T)
    person, item = np.indices(probability.shape).reshape(2, -1)
    table = pd.DataFrame(attributes[item], columns=names).assign(
        person=person,
        item=item,
        age=rng.normal(size=person_count)[person],
        picked=(rng.random(probability.shape) < probability).ravel(),
    )
    data = cz.ChoiceData.from_picks(table, person="person", item="item", picked="picked")
    terms = np.column_stack([np.ones(item_count), attributes])
    information = terms.T * (probability * (1 - probability)).mean(axis=0) @ terms
    return LowRankStudy(" + ".join(names), data, mean, covariance, information, item_effects)


def compute_covariance(params):
    """Return the covariance that `coef_sd` and `coef_corr` of `params` give."""
    sd = np.asarray(params["coef_sd"])
    return sd[..., :, None] * np.asarray(params["coef_corr"]) * sd[..., None, :]
