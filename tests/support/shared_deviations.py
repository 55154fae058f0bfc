"""Picks from a catalog under tastes that share each person's deviation, in plain NumPy."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import log_expit

import choicezoo as cz
from tests.support.numpy_likelihoods import logsumexp


def list_subsets(taste_count):
    """Return the nonempty subsets of tastes, as a boolean matrix (subset, taste)."""
    tastes = range(taste_count)
    subsets = [subset for size in tastes for subset in combinations(tastes, size + 1)]
    return np.array([np.isin(tastes, subset) for subset in subsets])


def compute_subset_log_prior(subsets, membership):
    prior = np.where(subsets, membership, 1 - np.asarray(membership)).prod(axis=1)
    return np.log(prior / prior.sum())


def compute_subset_utility(taste_utility, subsets, temperature=0.25):
    """Return the smooth maxima (..., subset, item) of `taste_utility` (..., taste, item)."""
    scaled = taste_utility / temperature
    return temperature * np.stack([logsumexp(scaled[..., s, :], -2) for s in subsets], -2)


def compute_picks_loglik(taste_utility, responses, subsets, log_prior, temperature=0.25):
    """Return the log joint density (..., subset) of `responses` (..., item), which may be NaN."""
    utility = compute_subset_utility(taste_utility, subsets, temperature)
    sign = np.nan_to_num(2 * responses - 1)[..., None, :]
    return log_prior + (abs(sign) * log_expit(sign * utility)).sum(axis=-1)


@dataclass
class CatalogPicks:
    """Simulated `responses` (person, item) to items with the terms `x` (item, term)."""

    x: np.ndarray  # the first term is the intercept
    responses: np.ndarray  # NaN if missing
    params: dict

    @property
    def attributes(self):
        return [f"x{index}" for index in range(1, self.x.shape[1])]

    @property
    def utility(self):
        return " + ".join([*self.attributes, "(1 | item)"])

    def to_frame(self):
        person, item = np.nonzero(np.isfinite(self.responses))
        frame = pd.DataFrame(self.x[item, 1:], columns=self.attributes)
        return frame.assign(person=person, item=item, choice=self.responses[person, item])

    def to_data(self, frame=None):
        return cz.ChoiceData.from_picks(
            self.to_frame() if frame is None else frame,
            person="person",
            item="item",
            picked="choice",
            observed=True,
        )


def simulate_picks(person_count, item_count, term_count, taste_count, seed, missing_fraction=0.0):
    """Return `CatalogPicks` with one continuous attribute, and 0/1 attributes after it."""
    rng = np.random.default_rng(seed)
    x = (rng.random((item_count, term_count)) < 0.4).astype(float)
    x[:, 0] = 1
    x[:, 1] = rng.normal(size=item_count)
    coef = rng.normal(size=(taste_count, term_count))
    coef[:, 0] = rng.normal(-1.5, 0.3, taste_count)
    params = {
        "coef": coef,
        "coef_sd": np.append(0.7, rng.uniform(0.3, 0.6, term_count - 1)),
        "membership": rng.uniform(0.4, 0.7, taste_count),
        "group_sd": np.array([0.6]),
        "group_effect": rng.normal(0, 0.6, item_count),
    }
    if taste_count > 1:
        params["taste_sd"] = np.array(0.5)

    person_coef = coef + rng.normal(0, params["coef_sd"], (person_count, 1, term_count))
    person_coef[..., 0] += rng.normal(0, params.get("taste_sd", 0), (person_count, taste_count))
    subsets = list_subsets(taste_count)
    prior = np.exp(compute_subset_log_prior(subsets, params["membership"]))
    utility = compute_subset_utility(person_coef @ x.T + params["group_effect"], subsets)
    utility = utility[range(person_count), rng.choice(len(subsets), person_count, p=prior)]
    responses = (utility + rng.logistic(size=utility.shape) > 0).astype(float)
    responses[rng.random(responses.shape) < missing_fraction] = np.nan
    return CatalogPicks(x, responses, params)
