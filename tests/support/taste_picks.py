"""Picks simulated in plain NumPy from tastes with item effects and the hard maximum."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import choicezoo as cz

# The paper's simulation: each taste likes two attributes of its own.
PAPER_COEF = np.column_stack([np.full(3, -6.0), 4 * np.eye(3).repeat(2, axis=1), np.zeros((3, 2))])


class TastePicks(NamedTuple):
    data: cz.ChoiceData
    utility: str  # without group terms
    has_taste: np.ndarray  # (person, taste)
    item_effects: np.ndarray  # (item,)


def simulate_taste_picks(
    coef, person_count, item_count, shown_count, *, item_sd=0.7, coef_sd=0.1, is_shared=True
):
    """Simulate picks of items with 0/1 attributes. The first column of `coef` is the intercept."""
    rng = np.random.default_rng(0)
    taste_count, term_count = coef.shape
    x = np.column_stack([np.ones(item_count), rng.random((item_count, term_count - 1)) < 0.3])
    item_effects = rng.normal(0, item_sd, item_count)
    has_taste = rng.random((10 * person_count, taste_count)) < 0.5
    has_taste = has_taste[has_taste.any(axis=1)][:person_count]
    shape = (person_count, 1 if is_shared else taste_count, term_count)
    taste_utility = (coef + rng.normal(0, coef_sd, shape)) @ x.T
    utility = np.where(has_taste[..., None], taste_utility, -np.inf).max(axis=1) + item_effects

    is_shown = np.tile(np.arange(item_count) < shown_count, (person_count, 1))
    person, item = np.nonzero(rng.permuted(is_shown, axis=1))
    picked = rng.random(len(person)) < expit(utility[person, item])
    names = [f"x{index}" for index in range(1, term_count)]
    catalog = pd.DataFrame(x[:, 1:], columns=names).rename_axis("item").reset_index()
    data = cz.ChoiceData.from_picks(
        pd.DataFrame({"person": person, "item": item, "picked": picked}),
        person="person",
        item="item",
        picked="picked",
        items=catalog.assign(shelf=catalog["item"] % 5),
    )
    return TastePicks(data, " + ".join(names), has_taste, item_effects)
