"""Column metadata and person weights of the fitted data, for post-estimation analysis."""

from collections.abc import Callable
from typing import Any, Concatenate
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.validation import parse_weights
from choicezoo.problem.problem import Problem
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray


def cache_per_problem[**P, R](
    function: Callable[Concatenate[Problem, P], R],
) -> Callable[Concatenate[Problem, P], R]:
    """Cache `function` by its positional arguments, for the lifetime of the problem.

    A return value must not refer to the problem, which could then never be garbage-collected.
    """
    caches: WeakKeyDictionary[Problem, dict[Any, R]] = WeakKeyDictionary()

    def get_result(problem: Problem, /, *args: P.args, **kwargs: P.kwargs) -> R:
        cache = caches.setdefault(problem, {})
        if args not in cache:
            cache[args] = function(problem, *args, **kwargs)
        return cache[args]

    return get_result


@cache_per_problem
def get_required_columns(problem: Problem) -> list[str]:
    """Return the columns that the model reads, other than the alternative's label."""
    alt_aliases = ("alt", problem.data.tasks.roles.alt)
    encoder = problem.encoder
    columns = dict.fromkeys(encoder.required_columns + encoder.person_covariate_columns)
    return [name for name in columns if name not in alt_aliases]


def is_chooser_level(data: ChoiceData, name: str) -> bool:
    """Return whether a column is constant within each task (each person, for binary choices)."""
    tasks = data.tasks
    if name not in data.table:
        return False
    group_indices = (
        tasks.person if tasks.is_binary else offsets_to_group_indices(tasks.task_offsets)
    )[tasks.inside_rows]
    codes = pd.factorize(data.column(name, "the utility").iloc[tasks.inside_rows])[0]
    is_same_group = np.diff(group_indices) == 0
    return bool(is_same_group.any() and not np.diff(codes)[is_same_group].any())


def compute_population_weights(problem: Problem, population_weight: str | None) -> FloatArray:
    """Compute each fitted person's weight in population summaries.

    In a panel, a frequency weight counts repeated tasks, so it does not affect the person's weight.
    """
    design = problem.design
    weights: FloatArray = np.ones(len(design.weight))
    if population_weight is None or population_weight != problem.data.tasks.roles.weight:
        if design.has_survey_weights:
            weights = design.person_weight[design.person]
        elif not problem.likelihood.is_panel:
            weights = design.weight
    if population_weight is not None:
        weights = weights * read_task_weights(problem.data, population_weight)
    return np.bincount(design.person, weights) / np.bincount(design.person)


def read_task_weights(data: ChoiceData, name: str) -> FloatArray:
    """Read and validate one weight per task from the `population_weight` column `name`."""
    tasks = data.tasks
    inside_rows = np.arange(len(tasks.rows))[tasks.inside_rows]
    if not isinstance(name, str):
        raise TypeError("population_weight= must be the name of a column of the data.")

    locate_rows = tasks.roles.make_task_formatter(data.table)
    row_tasks = offsets_to_group_indices(tasks.task_offsets)[inside_rows]
    column = data.column(name, "population_weight=")
    row_weights = parse_weights(
        column.iloc[inside_rows], lambda invalid: locate_rows(tasks.rows[inside_rows[invalid]])
    )

    # A task may contain only the outside option, and then takes the weight of that row.
    first_row_values = pd.to_numeric(column.iloc[tasks.task_offsets[:-1]], errors="coerce")
    weights = np.nan_to_num(first_row_values.to_numpy(float))
    weights[row_tasks] = row_weights

    inconsistent_rows = inside_rows[row_weights != weights[row_tasks]]
    if len(inconsistent_rows):
        raise ValueError(
            f"Column {name!r} varies within a task: {locate_rows(tasks.rows[inconsistent_rows])}. "
            "Give every row of a task the same weight."
        )
    if not weights.any():
        raise ValueError(f"Column {name!r} is 0 throughout. Give some tasks a positive weight.")
    return weights
