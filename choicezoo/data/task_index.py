"""Index a long table by person, task and alternative, and validate its choices."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from choicezoo.data.validation import TaskFormatter, factorize_labels, parse_weights
from choicezoo.data.weights import WeightType, get_weight_scale, infer_weight_type
from choicezoo.utils.labels import get_label_indices, normalize_label
from choicezoo.utils.ragged import offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_MAX_TASKS_IN_MESSAGE = 5


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns with a special meaning, and the options for reading them.

    The fields are named after the arguments of `ChoiceData.from_long`, and error messages quote
    those names.
    """

    choice: str | None  # None if no choices were observed
    alt: str
    task: str | None  # None for binary choices, where each row is a task
    person: str | None = None
    available: str | None = None
    weight: str | None = None
    worst: str | None = None
    ranked: bool = False  # whether `choice` holds ranks
    outside: Any = None  # the label of the outside option, whose utility is 0
    stands_for: str | None = None  # the inverse sampling probability of a sampled alternative
    weight_type: WeightType | None = None  # inferred once there are weights and choices

    @property
    def columns(self) -> dict[str, str | None]:
        """The column name for each role, without the fields that are options."""
        options = ("ranked", "outside", "weight_type")
        return {role: name for role, name in asdict(self).items() if role not in options}

    @property
    def task_keys(self) -> list[str]:
        """The columns that together identify a task."""
        return [key for key in dict.fromkeys([self.person, self.task or self.alt]) if key]

    def make_task_formatter(self, table: pd.DataFrame) -> TaskFormatter:
        """Return a function that formats the task ids of rows of `table` for an error message."""
        keys = self.task_keys

        def format_tasks(rows: IntArray) -> str:
            distinct_tasks = table[keys].iloc[rows].drop_duplicates()
            task_ids = [
                ", ".join(map(normalize_label, key))
                for key in distinct_tasks.head(_MAX_TASKS_IN_MESSAGE).itertuples(index=False)
            ]
            omitted_count = len(distinct_tasks) - _MAX_TASKS_IN_MESSAGE
            suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
            if len(keys) == 1:
                return f"{keys[0]} = {', '.join(task_ids)}{suffix}"
            return f"({', '.join(keys)}) = ({'), ('.join(task_ids)}){suffix}"

        return format_tasks


@dataclass(frozen=True, eq=False)
class TaskIndex:
    """An index of the available rows of a long table, sorted by person, task and alternative.

    The sort makes every result independent of the table's row order. Below, the dimension `row`
    is the sorted available rows.
    """

    roles: ColumnRoles
    persons: pd.Index  # sorted labels. Without a person column, each task is a separate person.
    alts: pd.Index  # sorted labels, with any outside option first
    rows: IntArray  # (row,): index into the table
    alt: IntArray  # (row,): index into `alts`
    task_offsets: IntArray  # (task + 1,): offsets of the tasks' rows
    person: IntArray  # (task,): index into `persons`
    # (task,): index of the chosen row within the task, or -1 for a negative binary response.
    chosen: IntArray | None
    weight: FloatArray  # (task,). Positive survey weights are normalized to a mean of 1.
    task_of_table_row: IntArray  # (table row,): task index, for unavailable rows too
    # (task, rank position): within-task indices of the rows ranked second, third and so on, or of
    # the worst. Shorter responses are padded with -1.
    later_responses: IntArray | None = None
    weight_scale: float = 1.0  # the user's weights are `weight_scale * weight`

    @property
    def has_survey_weights(self) -> bool:
        """Whether the weights are inverse sampling probabilities rather than frequencies."""
        return self.roles.weight is not None and self.roles.weight_type == "survey"

    @property
    def is_binary(self) -> bool:
        """Whether each task is a binary choice on one item."""
        return self.roles.task is None

    @property
    def inside_rows(self) -> IntArray | slice:
        """The sorted rows other than the outside option, which comes first in each task."""
        return slice(None) if self.roles.outside is None else np.flatnonzero(self.alt)

    def has_same_choices(self, other: TaskIndex) -> bool:
        """Return whether `other` has the same choice sets, responses and weights, task by task."""
        return (
            self.chosen is not None
            and other.chosen is not None
            and self.is_binary == other.is_binary
            and np.array_equal(self.task_offsets, other.task_offsets)
            and np.array_equal(self.chosen, other.chosen)
            and np.array_equal(self.later_responses, other.later_responses)  # type: ignore[arg-type]
            and (self.roles.worst is None) == (other.roles.worst is None)
            and self.has_survey_weights == other.has_survey_weights
            and np.allclose(self.weight, other.weight, rtol=1e-12, atol=0)
            and np.array_equal(get_label_indices(self.alts, other.alts)[self.alt], other.alt)
        )


def _compute_sort_order(*keys: Any) -> IntArray:
    """Return `np.lexsort(keys)`, skipping the slow sort if the rows are already in order."""
    is_nondecreasing = np.ones(len(keys[0]) - 1, bool)
    for key in keys:
        is_nondecreasing = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & is_nondecreasing)
    return np.arange(len(keys[0])) if is_nondecreasing.all() else np.lexsort(keys)


def index_tasks(table: pd.DataFrame, roles: ColumnRoles) -> TaskIndex:
    """Validate and index a long table whose choice and availability columns are coded 1 or 0."""
    format_tasks = roles.make_task_formatter(table)
    alt_codes, alts = factorize_labels(table[roles.alt])
    if roles.outside is not None:
        outside_first_order = np.argsort(
            get_label_indices(alts, [roles.outside]) < 0, kind="stable"
        )
        alt_codes = np.argsort(outside_first_order)[alt_codes]
        alts = alts[outside_first_order]
    task_codes = alt_codes if roles.task is None else factorize_labels(table[roles.task])[0]
    person_codes, persons = factorize_labels(table[roles.person or roles.task])
    is_chosen = np.zeros(len(table), bool) if roles.choice is None else table[roles.choice] == 1
    is_chosen = np.asarray(is_chosen)

    # Sort the rows and number the tasks. For binary choices, every row starts a task.
    order = _compute_sort_order(is_chosen, alt_codes, task_codes, person_codes)
    is_task_start = np.ones(len(table), bool)
    if roles.task is not None:
        is_task_start[1:] = (np.diff(person_codes[order]) != 0) | (np.diff(task_codes[order]) != 0)
        duplicate_rows = order[1:][~is_task_start[1:] & (np.diff(alt_codes[order]) == 0)]
        if len(duplicate_rows):
            hint = "" if roles.person else "If task numbers restart for each person, pass person=. "
            raise ValueError(
                f"Column {roles.alt!r} repeats an alternative within a task: "
                f"{format_tasks(duplicate_rows)}. {hint}Give each row of a task its own label, or "
                "remove the duplicates."
            )
    row_task = np.empty(len(table), np.int64)
    row_task[order] = np.cumsum(is_task_start) - 1
    first_rows = order[is_task_start]
    task_count = len(first_rows)

    # Drop the unavailable rows.
    is_available = np.ones(len(table), bool)
    if roles.available is not None:
        is_available = np.asarray(table[roles.available] == 1)
    invalid_rows = np.flatnonzero(is_chosen & ~is_available)
    if len(invalid_rows):
        raise ValueError(
            f"Column {roles.choice!r} chooses an alternative that column {roles.available!r} marks "
            f"unavailable: {format_tasks(invalid_rows)}. Correct one of the two, or remove those "
            "tasks."
        )
    rows = order[is_available[order]]
    task_sizes = np.bincount(row_task[rows], minlength=task_count)
    if not task_sizes.all():
        raise ValueError(
            f"Column {roles.available!r} leaves nothing available in "
            f"{format_tasks(first_rows[task_sizes == 0])}. Remove those tasks."
        )
    task_offsets = sizes_to_offsets(task_sizes)

    chosen_indices = None
    if roles.choice is not None:
        if roles.task is not None:
            choice_counts = np.bincount(row_task, is_chosen)
            _validate_single_choice(choice_counts, first_rows, roles.choice, format_tasks)
        chosen_rows = np.flatnonzero(is_chosen[rows])
        chosen_tasks = row_task[rows[chosen_rows]]
        chosen_indices = np.full(task_count, -1)
        chosen_indices[chosen_tasks] = chosen_rows - task_offsets[chosen_tasks]

    task_weight: FloatArray = np.ones(task_count)
    weight_scale = 1.0
    if roles.weight is not None:
        row_weight = parse_weights(
            table[roles.weight].iloc[rows], lambda indices: format_tasks(rows[indices])
        )
        task_weight = row_weight[task_offsets[:-1]]
        invalid_rows = rows[row_weight != task_weight[row_task[rows]]]
        if len(invalid_rows):
            raise ValueError(
                f"Column {roles.weight!r} varies within a task: {format_tasks(invalid_rows)}. "
                "Give every row of a task the same weight."
            )
        if not task_weight.any():
            raise ValueError(f"Column {roles.weight!r} is 0 throughout. Correct it.")
        if roles.weight_type is None and roles.choice is not None:
            weight_type = infer_weight_type(task_weight, person_codes[first_rows], roles.weight)
            roles = replace(roles, weight_type=weight_type)
        weight_scale = get_weight_scale(task_weight, roles.weight_type)
        task_weight = task_weight / weight_scale

    person_codes = person_codes[first_rows]  # now one for each task
    later_responses = _index_later_responses(table, roles, rows, task_offsets)
    return TaskIndex(
        roles,
        persons,
        alts,
        rows,
        alt_codes[rows],
        task_offsets,
        person_codes,
        chosen_indices,
        task_weight,
        row_task,
        later_responses,
        weight_scale,
    )


def _index_later_responses(
    table: pd.DataFrame, roles: ColumnRoles, rows: IntArray, task_offsets: IntArray
) -> IntArray | None:
    """Return `TaskIndex.later_responses`, or None unless the data are rankings or best-worst.

    Data without choices get placeholders of full length, so that simulated responses are complete.
    """
    if not roles.ranked and roles.worst is None:
        return None

    row_task = offsets_to_group_indices(task_offsets)
    index_in_task = np.arange(len(rows)) - task_offsets[row_task]
    # The rank position is 0 for both the best row and the unranked rows.
    if roles.choice is None:
        rank_position = index_in_task if roles.ranked else np.where(index_in_task == 1, 1, 0)
    elif roles.ranked:
        rank_position = table[roles.choice].fillna(1).to_numpy(np.int64)[rows] - 1
    else:
        rank_position = table[roles.worst].to_numpy(np.int64)[rows]

    later_responses = np.full((len(task_offsets) - 1, max(rank_position.max(), 1)), -1)
    is_later = rank_position > 0
    later_responses[row_task[is_later], rank_position[is_later] - 1] = index_in_task[is_later]
    return later_responses


def _validate_single_choice(
    choice_counts: FloatArray, first_rows: IntArray, column_name: str, format_tasks: TaskFormatter
) -> None:
    """Raise `ValueError` unless every task has exactly one chosen row. Both arrays are (task,)."""
    if (choice_counts == 0).any():
        raise ValueError(
            f"Column {column_name!r} marks no choice in "
            f"{format_tasks(first_rows[choice_counts == 0])}. Mark one alternative, pass "
            "outside='none' if none was chosen, or remove those tasks."
        )
    if (choice_counts > 1).any():
        raise ValueError(
            f"Column {column_name!r} marks more than one choice in "
            f"{format_tasks(first_rows[choice_counts > 1])}. Mark one alternative in each task. "
            "For separate yes/no decisions, use from_picks."
        )


def draw_test_mask(
    tasks: TaskIndex, test_fraction: float, by: str, rng: np.random.Generator
) -> BoolArray:
    """Draw the mask (task,) of a random test set, as `ChoiceData.split` documents."""
    task_person = tasks.person
    if by == "person" or tasks.roles.person is None:
        person_count = len(tasks.persons)
        is_test_person = rng.permutation(person_count) < round(test_fraction * person_count)
        return is_test_person[task_person]

    # Systematic sampling along a random order of each person's tasks. Binary choices are
    # stratified by response.
    task_count = len(task_person)
    stratum = tasks.chosen if tasks.is_binary and tasks.chosen is not None else task_person
    order = np.lexsort((rng.random(task_count), stratum, task_person))
    person_first_task = np.searchsorted(task_person, task_person)
    random_start = rng.random(task_person[-1] + 1)[task_person]
    phase = (np.arange(task_count) - person_first_task) * test_fraction + random_start
    is_test = np.empty(task_count, bool)
    is_test[order] = np.floor(phase + test_fraction) > np.floor(phase)

    # Every person keeps at least one training task.
    has_no_training_task = np.bincount(task_person, ~is_test) == 0
    is_test[person_first_task[has_no_training_task[task_person]]] = False
    return is_test
