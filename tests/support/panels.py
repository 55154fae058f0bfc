"""Simulated panels with columns that are computed from each person's earlier choices."""

import numpy as np
import pandas as pd

import choicezoo as cz

HISTORY_COLUMNS = [
    "last",
    "second_last",
    "count",
    "log_count",
    "running_share",
    "loyalty",
    "ever",
    "tasks_since",
    "days_since",
    "recent_count",
]


def simulate_panel(
    person_count=60, task_count=12, coef=None, brand_sd=0.0, offered_count=4, seed=0
):
    """Return a long table of logit choices among `offered_count` of 4 brands, in random slots.

    `coef` maps columns to coefficients, and `brand_sd` is the standard deviation of the
    individual-level brand constants.
    """
    rng = np.random.default_rng(seed)
    shape = person_count, 4
    brand_constants = brand_sd * rng.standard_normal(shape)
    choices = np.zeros((3, *shape))  # zero padding, so that lags up to 3 are defined
    loyalty = np.full(shape, 0.25)
    tasks_since = np.zeros(shape)
    days_since = np.zeros(shape)

    tables = []
    for task in range(task_count):
        choice_count = choices.sum(axis=0)
        columns = {
            "price": rng.normal(8, 1.5, shape),
            "last": choices[-1],
            "second_last": choices[-2],
            "count": choice_count,
            "log_count": np.log1p(choice_count),
            "running_share": choice_count / max(task, 1),
            "loyalty": loyalty,
            "ever": choice_count.clip(max=1),
            "tasks_since": tasks_since,
            "days_since": days_since,
            "recent_count": choices[-3:].sum(axis=0),
        }

        utility = brand_constants + rng.gumbel(size=shape)
        for name, value in ({"price": -0.4} | (coef or {})).items():
            utility = utility + value * columns[name]
        slot = rng.random(shape).argsort(axis=1)
        available_utility = np.where(slot < offered_count, utility, -np.inf)
        chosen = np.eye(4)[available_utility.argmax(axis=1)]

        person, brand = np.indices(shape)
        columns |= {"person": person, "brand": np.array(list("ABCD"))[brand], "slot": slot}
        table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        tables.append(table.assign(task=task, chosen=chosen.ravel()))

        choices = np.concatenate([choices, chosen[None]])
        loyalty = 0.8 * loyalty + 0.2 * chosen
        tasks_since = np.where(chosen, 0, tasks_since) + 1
        days_since = np.where(chosen, 0, days_since) + rng.poisson(3, (person_count, 1)) ** 2

    table = pd.concat(tables, ignore_index=True)
    return table[table["slot"] < offered_count].reset_index(drop=True)


def read_panel(table, alt="brand", **options):
    return cz.ChoiceData.from_long(
        table, choice="chosen", alt=alt, task="task", person="person", **options
    )
