"""Validate rankings and best-worst responses in a long table, and add an outside option."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from choicezoo.data.task_index import ColumnRoles
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.typing import BoolArray, IntArray


def validate_response_options(roles: ColumnRoles) -> None:
    """Validate the types and the combination of `ranked`, `worst`, `outside` and `stands_for`."""
    if not isinstance(roles.ranked, bool | np.bool_):
        raise TypeError("ranked= must be True or False. Pass the column of ranks as choice=.")
    if roles.outside is not None and not isinstance(roles.outside, str | int | np.integer):
        raise TypeError(f"outside= is a label, such as 'none', not {roles.outside!r}.")
    if isinstance(roles.outside, bool):
        raise TypeError("outside= is the outside option's label, such as 'none'.")
    if roles.ranked and roles.worst is not None:
        raise ValueError(
            "A ranking already includes the worst alternative. Pass ranked=True or worst=, not "
            "both."
        )
    if roles.stands_for and (roles.ranked or roles.worst is not None or roles.outside is not None):
        raise ValueError(
            "stands_for= corrects only a single choice among the listed rows, so it cannot be "
            "combined with ranked=, worst= or outside=."
        )
    if roles.outside is not None and (roles.ranked or roles.worst is not None):
        raise ValueError(
            "outside= gives the outside option no rank, so it cannot be combined with ranked= or "
            "worst=. Give it a row of its own in each task, with its attributes at 0, and omit "
            "outside=."
        )


def finalize_long_table(
    table: pd.DataFrame, roles: ColumnRoles, is_available: BoolArray
) -> pd.DataFrame:
    """Validate ranks, worst responses and `stands_for`, and add any outside option.

    The Boolean columns of `table` must already be coded 1 or 0. `table` is modified in place.
    """
    if roles.choice is not None and roles.ranked:
        table[roles.choice] = _parse_ranks(table, roles, is_available)
    if roles.choice is not None and roles.worst is not None:
        _validate_worst(table, roles, is_available)
    if roles.stands_for is not None:
        expansion_factor = pd.to_numeric(table[roles.stands_for], errors="coerce").astype(float)
        is_positive = ((expansion_factor > 0) & np.isfinite(expansion_factor)).to_numpy()
        problem = f"Column {roles.stands_for!r} is not above 0"
        _reject_rows(is_available & ~is_positive, table, roles, problem, "Correct it.")
        table[roles.stands_for] = expansion_factor
    return _add_outside_option(table, roles)


def _get_row_tasks(table: pd.DataFrame, roles: ColumnRoles) -> IntArray:
    """Return each row's task index, with tasks numbered in order of appearance."""
    return np.asarray(table.groupby(roles.task_keys, sort=False).ngroup())


def _reject_rows(
    is_invalid: BoolArray, table: pd.DataFrame, roles: ColumnRoles, problem: str, remedy: str
) -> None:
    """Raise `ValueError` with the tasks of the invalid rows, if there are any."""
    if is_invalid.any():
        format_tasks = roles.make_task_formatter(table)
        raise ValueError(f"{problem} in {format_tasks(np.flatnonzero(is_invalid))}. {remedy}")


def _parse_ranks(table: pd.DataFrame, roles: ColumnRoles, is_available: BoolArray) -> pd.Series:
    """Return ranks 1, 2, ... within each task, and NaN for the unranked rows.

    Rows that tie for the last rank of a task without blanks count as unranked.
    """
    column = table[roles.choice]
    subject = f"Column {roles.choice!r}"
    ranks = pd.to_numeric(column, errors="coerce").astype(float)
    row_task = _get_row_tasks(table, roles)

    is_invalid = (column.notna() & ~((ranks >= 1) & (ranks % 1 == 0))).to_numpy()
    problem = f"{subject} holds {format_values(column[is_invalid].unique())} in place of a rank"
    remedy = "Count from 1 for the best, and leave the unranked blank."
    _reject_rows(is_invalid, table, roles, problem, remedy)

    problem = f"{subject} ranks an alternative that column {roles.available!r} marks unavailable"
    is_invalid = ranks.notna().to_numpy() & ~is_available
    _reject_rows(is_invalid, table, roles, problem, "Leave that rank blank.")

    ranks_by_task = ranks.groupby(row_task)
    is_tied = ranks_by_task.rank(method="min") < ranks_by_task.rank(method="max")
    task_has_blank = (ranks.isna() & is_available).groupby(row_task).transform("any")
    is_tied_for_last = is_tied & (ranks == ranks_by_task.transform("max"))
    ranks = ranks.mask(is_tied_for_last & (ranks > 1) & ~task_has_blank)
    is_invalid = (is_tied & ranks.notna()).to_numpy()
    remedy = "Break the ties, or leave those ranks and all below them blank."
    _reject_rows(is_invalid, table, roles, f"{subject} has tied ranks", remedy)

    follows_gap = ranks.notna() & (ranks != ranks.groupby(row_task).rank())
    remedy = "Number each task's ranks 1, 2, 3 without gaps."
    _reject_rows(follows_gap.to_numpy(), table, roles, f"{subject} skips a rank", remedy)

    task_has_no_rank = (ranks.groupby(row_task).transform("count") == 0).to_numpy()
    _reject_rows(task_has_no_rank, table, roles, f"{subject} ranks nothing", "Remove those tasks.")
    return ranks


def split_best_worst_column(
    table: pd.DataFrame, roles: ColumnRoles
) -> tuple[pd.DataFrame, ColumnRoles]:
    """Split a choice column coded 1 for the best and -1 for the worst into two 0/1 columns."""
    column = table[roles.choice]
    worst_column = f"{roles.choice}_worst"
    if worst_column in table:
        raise ValueError(
            f"The worst responses need the column name {worst_column!r}. Rename that column."
        )

    signs = pd.to_numeric(column, errors="coerce")
    is_invalid = (column.notna() & ~signs.isin([1, 0, -1])).to_numpy()
    problem = f"Column {roles.choice!r} holds {format_values(column[is_invalid].unique())}"
    remedy = "As both choice= and worst=, it needs 1 for the best, -1 for the worst and else 0."
    _reject_rows(is_invalid, table, roles, problem, remedy)

    table[roles.choice] = signs.isin([1]).astype(np.int64)
    table[worst_column] = signs.isin([-1]).astype(np.int64)
    return table, replace(roles, worst=worst_column)


def _validate_worst(table: pd.DataFrame, roles: ColumnRoles, is_available: BoolArray) -> None:
    """Validate the `worst` column. A task may have no worst, and then only its best is modeled."""
    is_worst = table[roles.worst].to_numpy() == 1
    subject = f"Column {roles.worst!r}"
    if not is_worst.any():
        raise ValueError(
            f"{subject} marks no alternative as the worst. Correct it, or omit worst=."
        )

    row_task = _get_row_tasks(table, roles)
    remedy = "Correct it, or remove those tasks."
    mask_by_problem = {
        "more than one worst": np.bincount(row_task, is_worst)[row_task] > 1,
        "the best as the worst": is_worst & (table[roles.choice].to_numpy() == 1),
        "an unavailable alternative": is_worst & ~is_available,
    }
    for problem, is_invalid in mask_by_problem.items():
        _reject_rows(is_invalid, table, roles, f"{subject} marks {problem}", remedy)


def is_malformed_response(responses: IntArray) -> BoolArray:
    """Return whether each task's response repeats an index, or continues after a -1.

    `responses` has shape (task, rank position).
    """
    sorted_responses = np.sort(responses, axis=1)
    is_duplicate = (np.diff(sorted_responses, axis=1) == 0) & (sorted_responses[:, 1:] >= 0)
    follows_padding = (responses[:, :-1] < 0) & (responses[:, 1:] >= 0)
    return np.asarray((is_duplicate | follows_padding).any(axis=1))


def extract_task_rows(table: pd.DataFrame, roles: ColumnRoles) -> pd.DataFrame:
    """Return one available, unchosen row per task, with the columns that are constant in tasks."""
    row_task = _get_row_tasks(table, roles)
    is_informative = ~_is_outside_option(table, roles)
    if roles.available is not None:  # all attributes of an unavailable row may be blank
        is_informative &= table[roles.available].to_numpy() == 1
    order = np.lexsort((~is_informative, row_task))
    first_rows = order[np.unique(row_task[order], return_index=True)[1]]

    codes_by_column = {}
    for name in table:
        with suppress(TypeError):  # a column of lists is unhashable, and is not task-level
            codes_by_column[name] = pd.factorize(table[name])[0]
    task_columns = [
        name
        for name, codes in codes_by_column.items()
        if (codes == codes[first_rows][row_task])[is_informative].all()
    ]

    output_columns = [name for name in table if name in (*task_columns, roles.weight)]
    task_rows = table[output_columns].iloc[first_rows]
    for name, value in ((roles.available, 1), (roles.choice, 0)):
        if name is not None:
            task_rows[name] = value
    return task_rows


def _is_outside_option(table: pd.DataFrame, roles: ColumnRoles) -> BoolArray:
    """Return whether each row has the label `roles.outside`."""
    codes, labels = pd.factorize(table[roles.alt])
    return (get_label_indices(labels, [] if roles.outside is None else [roles.outside]) == 0)[codes]


def validate_no_skipped_task(table: pd.DataFrame, roles: ColumnRoles, is_chosen: BoolArray) -> None:
    """Reject tasks with no chosen row, if any task explicitly chooses the outside option.

    Such a task then has no response, and does not imply the outside option.
    """
    if roles.outside is None or not (is_chosen & _is_outside_option(table, roles)).any():
        return
    row_task = _get_row_tasks(table, roles)
    problem = (
        f"Column {roles.choice!r} marks the outside option {roles.outside!r} in some tasks, "
        "but marks nothing"
    )
    remedy = f"Remove those tasks if they were skipped, or mark {roles.outside!r} in them."
    _reject_rows(np.bincount(row_task, is_chosen)[row_task] == 0, table, roles, problem, remedy)


def _add_outside_option(table: pd.DataFrame, roles: ColumnRoles) -> pd.DataFrame:
    """Append an outside option to each task that lacks one, and choose it if no row is chosen."""
    if roles.outside is None:
        return table

    row_task = _get_row_tasks(table, roles)
    is_outside = _is_outside_option(table, roles)
    if is_outside.all():
        raise ValueError(f"Column {roles.alt!r} holds nothing but the outside option.")
    if roles.available is not None:
        problem = f"Column {roles.available!r} marks the outside option unavailable"
        is_invalid = is_outside & (table[roles.available].to_numpy() == 0)
        _reject_rows(is_invalid, table, roles, problem, "Mark it available, or omit outside=.")

    tasks_without_outside = np.flatnonzero(np.bincount(row_task, is_outside) == 0)
    if len(tasks_without_outside):
        new_rows = extract_task_rows(table, roles).iloc[tasks_without_outside]
        # Prefer the table's spelling and type of the label.
        label = table[roles.alt][is_outside].iloc[0] if is_outside.any() else roles.outside
        new_rows[roles.alt] = label
        table = pd.concat([table, new_rows], ignore_index=True)
        is_outside = np.append(is_outside, np.ones(len(new_rows), bool))
        row_task = np.append(row_task, tasks_without_outside)

    if roles.choice is not None:
        has_no_choice = np.bincount(row_task, table[roles.choice]) == 0
        table.loc[is_outside & has_no_choice[row_task], roles.choice] = 1
    return table
