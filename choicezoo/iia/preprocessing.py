"""Validation and preprocessing of choice data for the IIA tests, and notes on confounders."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.utils.labels import format_values

MAX_CHOICES = 999_999_999  # NumPy's limit for a hypergeometric draw
NOT_RANDOMIZED_NOTE = (
    "If the choice sets were not assigned at random, persons who saw different sets may have "
    "different preferences, which is indistinguishable from a violation of IIA."
)


def prepare_first_choices(
    data: ChoiceData, one_per_person: bool, rng: np.random.Generator
) -> tuple[ChoiceData, list[str]]:
    """Validate `data`, and reduce it to first choices with integer frequency weights.

    With `one_per_person`, one choice is drawn for each person and all others get the weight 0.
    Return the new data, and notes that describe the preprocessing.
    """
    validate_choice_data(data)
    tasks = data.tasks
    if tasks.is_binary:
        raise ValueError(
            "A pick is a decision on one item (a binary choice), so no other alternative can "
            "affect it, and there is no IIA to test and nothing to nest. Compare MNL with "
            "MixedLogit or MultiTaste."
        )
    if tasks.chosen is None:
        raise ValueError("These data have no choices to learn from. Name the choice column.")
    if len(tasks.alts) < 3:
        raise ValueError(
            f"IIA concerns a third alternative, and column {tasks.roles.alt!r} holds only "
            f"{format_values(tasks.alts)}. There is nothing to test or to nest."
        )

    weight = tasks.weight
    if tasks.has_survey_weights:
        raise ValueError(
            f"Column {tasks.roles.weight!r} holds survey weights, and this test needs counts of "
            "choices. Make the data without weight=, which is valid unless the sampling depended "
            "on the choice. Or estimate a NestedLogit on the weighted data, and compare its "
            "dissimilarities with 1 by their standard errors."
        )
    fractional_tasks = np.flatnonzero(weight % 1)
    if len(fractional_tasks):
        location = tasks.roles.make_task_formatter(data.table)(
            tasks.rows[tasks.task_offsets[fractional_tasks]]
        )
        raise ValueError(
            f"Column {tasks.roles.weight!r} holds weights that are not whole numbers in "
            f"{location}. The tests depend on the number of choices, so each weight must be a "
            "frequency. Correct them, or make the data without weight=."
        )
    if weight.sum() > MAX_CHOICES:
        raise ValueError(
            f"Column {tasks.roles.weight!r} counts {weight.sum():,.0f} choices, and the limit is "
            f"{MAX_CHOICES:,}. If it holds survey weights, make the data without weight=."
        )

    notes = []
    if tasks.roles.weight is not None:
        notes.append(f"Each weight in column {tasks.roles.weight!r} counts as that many choices.")
    if tasks.later_responses is not None:
        notes.append("Only each task's first choice is used.")

    if one_per_person and tasks.roles.person is None:
        raise ValueError("one_per_person= needs persons. Pass person= when you make the data.")
    if one_per_person:
        # The task with the largest weight / Exponential(1) is a draw in proportion to the weights.
        order = np.lexsort((-weight / rng.exponential(size=len(weight)), tasks.person))
        sampled_tasks = order[np.unique(tasks.person[order], return_index=True)[1]]
        weight = np.bincount(sampled_tasks, weight[sampled_tasks] > 0, len(weight))
        notes.append(
            f"One choice was drawn for each person, which leaves out "
            f"{tasks.weight.sum() - weight.sum():,.0f} of {tasks.weight.sum():,.0f}."
        )
    elif tasks.roles.person is not None and np.bincount(tasks.person, weight).max() > 1:
        notes.append(
            "Some persons chose more than once, and their choices are treated as independent, "
            "which overstates the evidence if preferences are heterogeneous. Check with "
            "one_per_person=True."
        )
    return replace(data, tasks=replace(tasks, weight=weight, later_responses=None)), notes


def split_alternative_attributes(data: ChoiceData) -> tuple[pd.DataFrame, list[Hashable]]:
    """Split the attributes into those that are constant for each alternative, and the others.

    Return a table of the former, with one row for each of `tasks.alts`, and the names of the
    latter.
    """
    tasks = data.tasks
    alt = tasks.alt[tasks.inside_rows]
    representative_row = np.zeros(len(tasks.alts), np.int64)
    representative_row[alt] = np.arange(len(alt))

    fixed_columns = {}
    varying_names = []
    for name in data.attributes:
        column = data.column(name, "the data").iloc[tasks.inside_rows]
        try:
            codes = pd.factorize(column)[0]
        except TypeError:  # lists of tags are not hashable
            codes = pd.factorize(column.map(repr))[0]
        if (codes == codes[representative_row][alt]).all():
            fixed_columns[name] = column.iloc[representative_row].array
        else:
            varying_names.append(name)
    return pd.DataFrame(fixed_columns, pd.RangeIndex(len(representative_row))), varying_names


def describe_ignored_columns(varying_names: list[Hashable], remedy: str) -> list[str]:
    """Return a note on the task-varying columns that choice counts ignore, if there are any."""
    if not varying_names:
        return []
    return [
        f"The values of {format_values(varying_names)} change from task to task, and are ignored. "
        "If they affect choices and vary with the choice set, that also looks like a violation. "
        f"{remedy}"
    ]
