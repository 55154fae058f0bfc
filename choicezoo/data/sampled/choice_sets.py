"""Sample alternatives from a long table that holds the full choice sets."""

from dataclasses import replace

import numpy as np
import pandas as pd

from choicezoo.data.sampled import stratified_sampling
from choicezoo.data.sampled.source import validate_reserved_columns
from choicezoo.data.sampled.stratified_sampling import STRATUM_SIZE_COLUMN
from choicezoo.data.task_index import ColumnRoles, TaskIndex
from choicezoo.utils.ragged import offsets_to_group_indices


def sample_choice_sets(
    table: pd.DataFrame, tasks: TaskIndex, sample_size: int, rng: np.random.Generator
) -> tuple[pd.DataFrame, ColumnRoles]:
    """Keep up to `sample_size` rows per task, in table order, and add their stratum sizes."""
    if (
        tasks.is_binary
        or tasks.later_responses is not None
        or tasks.roles.outside is not None
        or tasks.roles.stands_for
    ):
        raise ValueError(
            "Only single choices from full choice sets can be sampled: not binary choices, "
            "rankings, outside options, or choice sets that are samples already."
        )
    validate_reserved_columns([STRATUM_SIZE_COLUMN], table, "the table")

    choice_set_sizes = np.diff(tasks.task_offsets)
    stratum_count = stratified_sampling.resolve_sample_size(sample_size, choice_set_sizes)
    sample = stratified_sampling.draw_stratified_sample(
        stratified_sampling.make_equal_size_strata(choice_set_sizes, stratum_count),
        tasks.chosen,
        rng,
    )

    table_rows = tasks.rows[
        tasks.task_offsets[offsets_to_group_indices(sample.task_offsets)] + sample.position
    ]
    order = np.argsort(table_rows)
    table = table.iloc[table_rows[order]].reset_index(drop=True)
    table = table.assign(**{STRATUM_SIZE_COLUMN: sample.stratum_size[order]})
    return table, replace(tasks.roles, stands_for=STRATUM_SIZE_COLUMN)
