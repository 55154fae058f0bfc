"""Replace the responses in a long table and its task index, as simulation does."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from choicezoo.data.responses import is_malformed_response
from choicezoo.data.task_index import TaskIndex
from choicezoo.data.weights import get_weight_scale, infer_weight_type
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import IntArray


def replace_responses(
    table: pd.DataFrame, tasks: TaskIndex, chosen: IntArray, attributes: list[Hashable]
) -> tuple[pd.DataFrame, TaskIndex]:
    """Return copies of `table` and `tasks` with `chosen`, as in `ChoiceData.with_choices`.

    Data without choices gain a column whose name is in neither `table` nor `attributes`.
    """

    def make_unique_name(name: str) -> str:
        while name in table or name in attributes:
            name += "_simulated"
        return name

    responses = _validate_responses(table, tasks, chosen)
    roles = tasks.roles
    row_task = offsets_to_group_indices(tasks.task_offsets)
    if roles.choice is None:
        if tasks.is_binary:
            choice_column = "picked"
        elif roles.ranked:
            choice_column = "rank"
        else:
            choice_column = "choice"
        roles = replace(
            roles,
            choice=make_unique_name(choice_column),
            worst=roles.worst and make_unique_name(roles.worst),
        )

    # The weight type is inferred only once there are choices.
    if roles.weight is not None and roles.weight_type is None:
        weight_type = infer_weight_type(tasks.weight, tasks.person, roles.weight)
        roles = replace(roles, weight_type=weight_type)
        weight_scale = get_weight_scale(tasks.weight, weight_type)
        tasks = replace(tasks, weight=tasks.weight / weight_scale, weight_scale=weight_scale)

    row_rank = np.zeros(len(table), np.int64)  # 0 if unranked. The worst of best-worst has 2.
    for rank, chosen_indices in enumerate(responses.T, 1):
        has_rank = (
            np.arange(len(row_task)) - tasks.task_offsets[row_task] == chosen_indices[row_task]
        )
        row_rank[tasks.rows[has_rank]] = rank

    table = table.copy()
    if roles.ranked:
        table[roles.choice] = np.where(row_rank, row_rank, np.nan)
    else:
        table[roles.choice] = (row_rank == 1).astype(np.int64)
    if roles.worst is not None:
        table[roles.worst] = (row_rank == 2).astype(np.int64)
    later_responses = None if tasks.later_responses is None else responses[:, 1:]
    return table, replace(
        tasks, roles=roles, chosen=responses[:, 0], later_responses=later_responses
    )


def _validate_responses(table: pd.DataFrame, tasks: TaskIndex, chosen: IntArray) -> IntArray:
    """Validate `chosen`, and pad it with -1 to the shape (task, rank position) of `tasks`."""
    task_sizes = np.diff(tasks.task_offsets)
    task_count = len(task_sizes)
    position_count = 1 if tasks.later_responses is None else 1 + tasks.later_responses.shape[1]
    valid_shapes = (task_sizes.shape, (task_count, position_count))
    if chosen.shape not in valid_shapes or chosen.dtype.kind not in "iu":
        raise ValueError(f"chosen must hold an integer for each of {task_count:,} tasks.")

    responses = np.full((task_count, position_count), -1)
    responses[:, : chosen.size // task_count] = chosen.reshape(task_count, -1)

    min_first_response = -1 if tasks.is_binary else 0
    is_out_of_range = ((responses < -1) | (responses >= task_sizes[:, None])).any(axis=1)
    invalid_tasks = np.flatnonzero(
        is_out_of_range | (responses[:, 0] < min_first_response) | is_malformed_response(responses)
    )
    if len(invalid_tasks):
        task_ids = tasks.roles.make_task_formatter(table)(
            tasks.rows[tasks.task_offsets[invalid_tasks]]
        )
        raise ValueError(
            f"chosen is out of range in {task_ids}. Index each task's available alternatives "
            "from 0, and use each index at most once. For binary choices, 0 is a positive response "
            "and -1 a negative one."
        )
    return responses
