"""Simulate recipe collections of the size and sparsity that the multi-taste paper reports."""

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

from choicezoo.datasets.study import Study, compute_max_utility, draw_memberships, simulate_study
from choicezoo.utils.typing import RandomSeed

_INGREDIENTS_PER_RECIPE = 6  # on average
_POSITIVE_COEFS_PER_TASTE = 8
_NEGATIVE_COEFS_PER_TASTE = 6
_MIN_ATTRIBUTES = 30


def recipes(
    *,
    persons: int = 1000,
    items: int = 1000,
    attributes: int = 84,
    tastes: int = 4,
    pick_rate: float = 0.12,
    spread: float = 0.2,
    random_seed: RandomSeed = None,
) -> Study:
    """Simulate multi-taste binary choices of recipes, in which every person rates every recipe.

    The data are entirely synthetic, since the multi-taste paper's recipe data are not public. A
    recipe has about six ingredients, and the most common is 17 times as frequent as the rarest.
    Each taste has eight positive and six negative coefficients with magnitudes from 1 to 2.5. Their
    ingredients are drawn in proportion to frequency, so tastes overlap and conflict. Its other
    coefficients are Normal(0, 0.2). The membership probabilities decrease from 0.75 to 0.3.

    Parameters
    ----------
    persons : int, default 1000
        Number of persons.
    items : int, default 1000
        Number of recipes.
    attributes : int, default 84
        Number of ingredient indicators, named ``ingredient_1`` and so on. At least 30.
    tastes : int, default 4
        Number of tastes in the population.
    pick_rate : float, default 0.12
        Expected fraction of positive responses, which a common shift of the intercepts attains.
    spread : float, default 0.2
        Standard deviation of the individual-level coefficients around each taste's mean.
    random_seed : int or numpy.random.Generator, optional
        Seed for the simulation.

    Returns
    -------
    Study
        The data, the utility formula and the true parameters.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.recipes(persons=50, items=200, random_seed=0)
    >>> round(float(study.data.table["true_probability"].mean()), 2)
    0.12
    """
    if attributes < _MIN_ATTRIBUTES or min(persons, items, tastes) < 1 or not 0 < pick_rate < 1:
        raise ValueError(
            f"recipes() needs attributes >= {_MIN_ATTRIBUTES}, persons, items and tastes >= 1, and "
            f"0 < pick_rate < 1, not {attributes=}, {persons=}, {items=}, {tastes=} and "
            f"{pick_rate=}."
        )

    rng = np.random.default_rng(random_seed)
    frequency = 1 / np.linspace(1, 17, attributes)
    frequency /= frequency.sum()
    ingredient_probability = np.minimum(_INGREDIENTS_PER_RECIPE * frequency, 0.5)
    item_attributes = (rng.random((items, attributes)) < ingredient_probability).astype(int)

    coef = rng.normal(0, 0.2, (tastes, attributes + 1))
    sign_counts = [_POSITIVE_COEFS_PER_TASTE, _NEGATIVE_COEFS_PER_TASTE]
    for taste_coef in coef:
        term_indices = 1 + rng.choice(attributes, sum(sign_counts), replace=False, p=frequency)
        signs = rng.permutation(np.repeat([1, -1], sign_counts))
        taste_coef[term_indices] = signs * rng.uniform(1, 2.5, len(term_indices))
    # Center each taste's utility, so that no taste dominates the maximum.
    coef[:, 0] = -coef[:, 1:] @ item_attributes.mean(axis=0)
    person_coef = coef + spread * rng.standard_normal((persons, *coef.shape))
    has_taste = draw_memberships(np.linspace(0.75, 0.3, tastes), persons, rng)

    shown_items = [np.arange(items)] * persons
    utility = compute_max_utility(item_attributes, person_coef, has_taste, shown_items)
    intercept_shift = brentq(
        lambda shift: expit(utility + shift).mean() - pick_rate, -60, 60, xtol=1e-6
    )
    coef[:, 0] += intercept_shift
    person_coef[..., 0] += intercept_shift

    attribute_names = [f"ingredient_{index + 1}" for index in range(attributes)]
    catalog = pd.DataFrame(item_attributes, columns=attribute_names)
    formula = "columns('ingredient_*')"
    return simulate_study(catalog, formula, coef, spread, person_coef, has_taste, shown_items, rng)
