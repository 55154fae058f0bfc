"""Simulate choice sets that vary between tasks, and choices from them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.validation import validate_table_size
from choicezoo.models.tree_logit import TreeLogit
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer

_NINE_ITEM_NESTS = {"ABC": [*"ABC"], "DE": [*"DE"], "FGHI": [{"FG": [*"FG"], "HI": [*"HI"]}]}
# The choice probabilities of A to I when all nine are available.
_NINE_ITEM_SHARES = np.array([0.15, 0.06, 0.09, 0.09, 0.21, 0.04, 0.16, 0.08, 0.12])


def random_slates(
    alternatives: Iterable[Any],
    *,
    tasks: int = 10_000,
    sizes: Iterable[int] = (2, 3, 4),
    random_seed: RandomSeed = None,
) -> ChoiceData:
    """Draw random slates (choice sets) without choices, as input to a model's ``simulate``.

    Each task draws a size uniformly from ``sizes``, and then that many distinct alternatives.

    Parameters
    ----------
    alternatives : iterable
        The labels of all alternatives.
    tasks : int, default 10000
        Number of tasks.
    sizes : iterable of int, default (2, 3, 4)
        The possible choice set sizes, each from 1 to the number of alternatives.
    random_seed : int or numpy.random.Generator, optional
        Seed for the simulation.

    Returns
    -------
    ChoiceData
        Data without choices, with the columns ``task`` and ``alt``.

    Examples
    --------
    >>> import choicezoo as cz
    >>> cz.datasets.random_slates("ABCDE", tasks=100, random_seed=0)
    ChoiceData(100 tasks, 5 alternatives, no choices)
    """
    labels = pd.Index(list(alternatives))
    sizes = list(sizes)
    validate_integer("tasks", tasks, 1)
    for size in sizes or [0]:  # an empty `sizes` is reported as a size of 0
        validate_integer("sizes", size, 1, len(labels))
    validate_table_size(tasks, len(labels), "Drawing the choice sets")

    rng = np.random.default_rng(random_seed)
    is_available = np.arange(len(labels)) < rng.choice(sizes, tasks)[:, None]
    row_task, row_alt = np.nonzero(rng.permuted(is_available, axis=1))
    table = pd.DataFrame({"task": row_task + 1, "alt": labels[row_alt]})
    return ChoiceData.from_long(table, choice=None, alt="alt", task="task")


def nine_items(*, tasks: int = 81_000, random_seed: RandomSeed = None) -> ChoiceData:
    """Simulate Benson, Kumar and Tomkins's synthetic study of nine nested alternatives.

    Choices among A to I follow a ``TreeLogit``, on random choice sets of 2 to 4 alternatives. The
    nests are ABC, DE and FGHI, and the last contains the nests FG and HI.

    Parameters
    ----------
    tasks : int, default 81000
        Number of tasks.
    random_seed : int or numpy.random.Generator, optional
        Seed for the simulation.

    Returns
    -------
    ChoiceData
        Data with the columns ``task``, ``alt`` and ``choice``.

    References
    ----------
    Benson, A. R., Kumar, R. and Tomkins, A. (2016). On the relevance of irrelevant alternatives.
    *Proceedings of the 25th International Conference on World Wide Web*.

    Examples
    --------
    >>> import choicezoo as cz
    >>> cz.datasets.nine_items(tasks=500, random_seed=0)
    ChoiceData(500 tasks, 9 alternatives)
    """
    rng = np.random.default_rng(random_seed)
    choice_sets = random_slates("ABCDEFGHI", tasks=tasks, random_seed=rng)
    coef = np.log(_NINE_ITEM_SHARES[1:] / _NINE_ITEM_SHARES[0])
    model = TreeLogit(_NINE_ITEM_NESTS)
    try:
        return model.simulate(choice_sets, {"coef": coef}, random_seed=rng)
    except ValueError:
        # Too few tasks to identify all nine constants. Add a temporary task 0 that offers them all.
        full_task = pd.DataFrame({"task": 0, "alt": [*"ABCDEFGHI"]})
        table = pd.concat([full_task, choice_sets.to_frame()], ignore_index=True)
        choice_sets = ChoiceData.from_long(table, choice=None, alt="alt", task="task")
        table = model.simulate(choice_sets, {"coef": coef}, random_seed=rng).to_frame()
        table = table[table["task"] > 0].reset_index(drop=True)
        return ChoiceData.from_long(table, choice="choice", alt="alt", task="task")
