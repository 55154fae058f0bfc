"""The simulation study of Liu and Dzyabura's multi-taste paper, and variations on it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from choicezoo.datasets.study import Study, draw_memberships, simulate_study
from choicezoo.utils.typing import RandomSeed

_TASTES_PER_PERSON = 2
_ATTRIBUTE_PROBABILITY = 0.3
_TRUE_INTERCEPT = -6.0
_PREFERRED_ATTRIBUTE_COEF = 4.0
_MIN_MEMBERSHIP_PROBABILITY = 0.001


def multi_taste_study(
    *,
    persons: int = 100,
    items: int = 3000,
    shown: int = 300,
    attributes: int = 30,
    tastes: int = 3,
    spread: float = 0.1,
    membership: Sequence[float] | None = None,
    overlap: bool = False,
    continuous: bool = False,
    uneven: bool = False,
    random_seed: RandomSeed = None,
) -> Study:
    """Simulate the binary choices of Liu and Dzyabura's multi-taste simulation study.

    Each person is shown a random subset of the items. An item's utility is the maximum over the
    person's tastes. An item has each binary attribute with probability 0.3. Each taste has an
    intercept of -6, a coefficient of 4 on two attributes that no other taste uses, and 0 on the
    others. The defaults reproduce the paper's design, from which ``membership``, ``overlap``,
    ``continuous`` and ``uneven`` depart.

    Parameters
    ----------
    persons : int, default 100
        Number of persons.
    items : int, default 3000
        Number of items in the catalog.
    shown : int, default 300
        Number of items that each person responds to, at most ``items``.
    attributes : int, default 30
        Number of attributes, named ``x1``, ``x2`` and so on. At least ``2 * tastes``.
    tastes : int, default 3
        Number of tastes in the population.
    spread : float, default 0.1
        Standard deviation of the individual-level coefficients around each taste's mean.
    membership : sequence of float, optional
        For each taste, the probability that a person has it, from 0.001 to 1. Memberships are
        independent, conditional on at least one. By default each person has two random tastes.
    overlap : bool, default False
        Whether each taste shares one of its two attributes with the next taste.
    continuous : bool, default False
        Whether the attributes are normal, with the mean and variance of the binary ones.
    uneven : bool, default False
        Whether the number of items shown is log-normal across persons, with mean ``shown``.
    random_seed : int or numpy.random.Generator, optional
        Seed for the simulation.

    Returns
    -------
    Study
        The data, the utility formula and the true parameters.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    >>> study.truth["coef"].sel(taste=1).to_numpy().tolist()
    [-6.0, 4.0, 4.0, 0.0, 0.0, 0.0, 0.0]
    """
    if tastes < 1 or attributes < 2 * tastes or not 0 < shown <= items or persons < 1:
        raise ValueError(
            "The study needs persons >= 1, tastes >= 1, attributes >= 2 * tastes and "
            f"0 < shown <= items, not {persons=}, {tastes=}, {attributes=}, {shown=} and {items=}."
        )
    if membership is not None and (
        len(membership) != tastes
        or not all(_MIN_MEMBERSHIP_PROBABILITY <= probability <= 1 for probability in membership)
    ):
        raise ValueError(
            f"membership= needs {tastes} probabilities, from {_MIN_MEMBERSHIP_PROBABILITY} to 1."
        )

    rng = np.random.default_rng(random_seed)
    attribute_names = [f"x{index + 1}" for index in range(attributes)]
    if continuous:
        attribute_sd = np.sqrt(_ATTRIBUTE_PROBABILITY * (1 - _ATTRIBUTE_PROBABILITY))
        item_attributes = rng.normal(_ATTRIBUTE_PROBABILITY, attribute_sd, (items, attributes))
    else:
        item_attributes = (rng.random((items, attributes)) < _ATTRIBUTE_PROBABILITY).astype(int)

    coef = np.zeros((tastes, attributes + 1))
    coef[:, 0] = _TRUE_INTERCEPT
    taste_indices = np.arange(tastes)[:, None]
    stride = 1 if overlap else 2
    coef[taste_indices, stride * taste_indices + np.arange(1, 3)] = _PREFERRED_ATTRIBUTE_COEF
    person_coef = coef + spread * rng.standard_normal((persons, *coef.shape))

    if membership is None:
        has_first_tastes = np.tile(np.arange(tastes) < _TASTES_PER_PERSON, (persons, 1))
        has_taste = rng.permuted(has_first_tastes, axis=1)
    else:
        has_taste = draw_memberships(np.array(membership), persons, rng)

    relative_counts = rng.lognormal(-0.5, 1, persons) if uneven else np.ones(persons)  # mean 1
    shown_counts = np.ceil(shown * relative_counts).clip(1, items)
    shown_items = [
        rng.choice(items, int(shown_count), replace=False) for shown_count in shown_counts
    ]

    catalog = pd.DataFrame(item_attributes, columns=attribute_names)
    formula = " + ".join(attribute_names)
    return simulate_study(catalog, formula, coef, spread, person_coef, has_taste, shown_items, rng)
