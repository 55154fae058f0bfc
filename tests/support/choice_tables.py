"""A long table of three tasks, and the helpers that compare a `ChoiceData` with it."""

import numpy as np
import pandas as pd

from choicezoo import ChoiceData

ROLES = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "who"}
EXPECTED_TASKS = [
    ("al", ["bus", "rail"], "rail", 1),
    ("al", ["bus", "car"], "car", 3),
    ("bo", ["bus", "car"], "bus", 2),
]


def make_long_table(**overrides):
    rows = [
        ("bo", 1, "car", 0, 1, 4.0, 2),
        ("bo", 1, "bus", 1, 1, 2.0, 2),
        ("al", 1, "bus", 0, 1, 2.5, 1),
        ("al", 1, "car", 0, 0, np.nan, 1),
        ("al", 1, "rail", 1, 1, 3.0, 1),
        ("al", 2, "car", 1, 1, 5.0, 3),
        ("al", 2, "bus", 0, 1, 1.5, 3),
    ]
    columns = ["who", "trip", "mode", "chosen", "open", "price", "n"]
    return pd.DataFrame(rows, columns=columns).assign(**overrides)


def read_long_table(table, **roles):
    return ChoiceData.from_long(table, **ROLES | {"available": "open", "weight": "n"} | roles)


def list_tasks(data):
    """Return (person, choice set, chosen label or None, weight) for each task."""
    tasks = data.tasks
    choice_sets = [list(tasks.alts[alts]) for alts in np.split(tasks.alt, tasks.task_offsets[1:-1])]
    records = zip(tasks.person, choice_sets, tasks.chosen, tasks.weight, strict=True)
    return [
        (tasks.persons[person], choice_set, choice_set[index] if index >= 0 else None, weight)
        for person, choice_set, index, weight in records
    ]
