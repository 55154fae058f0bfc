"""Simulate a small travel mode choice survey, for examples."""

import numpy as np
import pandas as pd

from choicezoo.utils.typing import RandomSeed

# mode -> (alternative-specific constant, mean time in minutes, mean cost)
_MODES = {"bus": (0.0, 40, 2.0), "car": (0.8, 25, 5.0), "rail": (0.4, 30, 3.5)}
# The population distribution of the time and cost coefficients.
_COEF_MEAN = np.array([-0.08, -0.6])
_COEF_SD = np.array([0.04, 0.3])


def commutes(
    *, persons: int = 200, tasks: int = 10, random_seed: RandomSeed = None
) -> pd.DataFrame:
    """Simulate a panel of choices among bus, car and rail from a mixed logit.

    The coefficients of ``time`` and ``cost`` are independent normals across persons, with means
    -0.08 and -0.6 and standard deviations 0.04 and 0.3. The alternative-specific constants are 0
    for bus, 0.8 for car and 0.4 for rail.

    Parameters
    ----------
    persons : int, default 200
        Number of persons.
    tasks : int, default 10
        Number of trips for each person.
    random_seed : int or numpy.random.Generator, optional
        Seed for the simulation.

    Returns
    -------
    pandas.DataFrame
        A table for ``ChoiceData.from_long``, with the columns ``person``, ``trip``, ``mode``,
        ``time`` (in minutes), ``cost`` and ``chosen`` (1 or 0).

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    ChoiceData(200 persons, 2,000 tasks, 3 alternatives)
    """
    rng = np.random.default_rng(random_seed)
    mode_parameters = np.array(list(_MODES.values()))
    constants = mode_parameters[:, 0]
    attribute_means = mode_parameters[:, 1:]

    shape = (persons, tasks, len(_MODES), 2)
    attributes = (attribute_means * rng.uniform(0.5, 1.5, shape)).round(1)
    person_coef = rng.normal(_COEF_MEAN, _COEF_SD, (persons, 1, 1, 2))
    utility = constants + np.vecdot(attributes, person_coef) + rng.gumbel(size=shape[:-1])
    is_chosen = utility == utility.max(axis=-1, keepdims=True)

    levels = {"person": range(1, persons + 1), "trip": range(1, tasks + 1), "mode": _MODES}
    index = pd.MultiIndex.from_product(levels.values(), names=levels)
    table = pd.DataFrame(attributes.reshape(-1, 2), index, ["time", "cost"])
    return table.assign(chosen=is_chosen.ravel().astype(int)).reset_index()
