"""Guard against leakage of a held-out choice through the columns of later tasks."""

from collections.abc import Iterable

from choicezoo.cross_validation.pointwise_loglik import HoldoutUnit
from choicezoo.design.choice_history import find_history_columns
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values


def choose_holdout_unit(problems: Iterable[Problem]) -> HoldoutUnit:
    """Return "task", or "person" if a later task's columns would reveal a held-out choice."""
    for problem in problems:
        if find_history_columns(problem.data, problem.design, problem.encoder):
            return "person"
    return "task"


def validate_task_holdout(problem: Problem) -> None:
    """Raise ValueError if the utility has a column that depends on earlier choices."""
    if columns := find_history_columns(problem.data, problem.design, problem.encoder):
        raise ValueError(
            f"Cross-validation by task does not apply: a person's earlier choices determine "
            f"{format_values(columns)}, so later tasks would reveal the held-out choice. Pass "
            "by='person'."
        )
