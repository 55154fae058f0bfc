"""Validate and recode a table in long format, which has one row per task and alternative."""

from dataclasses import replace

import numpy as np
import pandas as pd

from choicezoo.data.responses import (
    finalize_long_table,
    split_best_worst_column,
    validate_no_skipped_task,
    validate_response_options,
)
from choicezoo.data.task_index import ColumnRoles
from choicezoo.data.validation import (
    coerce_booleans,
    factorize_labels,
    parse_booleans,
    validate_no_blanks,
    validate_role_columns,
)
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.typing import BoolArray


def prepare_long_table(table: pd.DataFrame, roles: ColumnRoles) -> tuple[pd.DataFrame, ColumnRoles]:
    """Recode the choice and availability columns as 1 or 0, and add any outside option."""
    validate_response_options(roles)
    if roles.choice is not None and roles.worst == roles.choice:
        validate_role_columns(table, **roles.columns | {"worst": None})
        table, roles = split_best_worst_column(table, roles)
    # Data without choices need no `worst` column.
    validate_role_columns(table, **roles.columns | ({} if roles.choice else {"worst": None}))
    if roles.task is None:
        raise ValueError("task= must name a column. For yes/no decisions, use from_picks.")
    for key in filter(None, [roles.person, roles.task, roles.alt]):
        validate_no_blanks(table[key])

    is_available = np.ones(len(table), bool)
    if roles.available is not None:
        is_available = parse_booleans(table[roles.available], roles.make_task_formatter(table))
        table[roles.available] = is_available.astype(np.int64)

    if roles.choice is not None and not roles.ranked:
        table[roles.choice] = _parse_choices(table, roles, is_available).astype(np.int64)
    if roles.choice is not None and roles.worst is not None:
        worst_roles = replace(roles, choice=roles.worst)
        is_worst = _parse_choices(table, worst_roles, np.zeros(len(table), bool))
        table[roles.worst] = is_worst.astype(np.int64)
    return finalize_long_table(table, roles, is_available), roles


def _parse_choices(table: pd.DataFrame, roles: ColumnRoles, is_required: BoolArray) -> BoolArray:
    """Return whether each row is chosen, from a column of Booleans or of the chosen label.

    The column may be blank in rows where `is_required` is false.
    """
    column = table[roles.choice]
    format_tasks = roles.make_task_formatter(table)
    parsed_rows = np.flatnonzero(is_required | column.notna())
    value_codes, values = pd.factorize(column)
    alt_codes, alts = factorize_labels(table[roles.alt])
    valid_labels = alts if roles.outside is None else [roles.outside, *alts]
    value_label_indices = get_label_indices(values, valid_labels)
    is_label = value_label_indices >= 0
    is_all_boolean = (~np.isnan(coerce_booleans(column)))[parsed_rows].all()

    # A column of labels is constant within tasks, even where the labels are 0 and 1.
    if is_label.any() and (is_label.all() or not is_all_boolean):
        task_keys = [table[key].to_numpy()[parsed_rows] for key in roles.task_keys]
        codes_by_task = pd.Series(value_codes[parsed_rows]).groupby(task_keys)
        varies_in_task = codes_by_task.transform("nunique").to_numpy() > 1
        label_indices = np.append(value_label_indices, -1)[value_codes]  # a blank has code -1

        if not varies_in_task.any():
            invalid_rows = parsed_rows[label_indices[parsed_rows] < 0]
            if len(invalid_rows):
                raise ValueError(
                    f"Column {roles.choice!r} holds "
                    f"{format_values(column.iloc[invalid_rows].unique())} in "
                    f"{format_tasks(invalid_rows)}, but the alternatives are "
                    f"{format_values(alts, 20)}. Name one of them, or remove those tasks."
                )

            label_offset = 0 if roles.outside is None else 1  # of `alts` within `valid_labels`
            is_chosen = np.asarray(label_indices == alt_codes + label_offset)
            chosen_by_task = pd.Series(is_chosen[parsed_rows]).groupby(task_keys)
            task_has_choice = chosen_by_task.transform("any").to_numpy()
            is_inside_label = label_indices[parsed_rows] >= label_offset
            unmatched_rows = parsed_rows[~task_has_choice & is_inside_label]
            if not len(unmatched_rows):
                return is_chosen
            if not is_all_boolean:
                raise ValueError(
                    f"Column {roles.choice!r} holds "
                    f"{format_values(column.iloc[unmatched_rows].unique())} in "
                    f"{format_tasks(unmatched_rows)}, where no row offers it. Add its rows, or "
                    "drop those tasks."
                )
        elif varies_in_task.mean() < 0.5 and not is_all_boolean:
            raise ValueError(
                f"Column {roles.choice!r} holds the chosen label, but varies within "
                f"{format_tasks(parsed_rows[varies_in_task])}. Give every row of a task the same "
                "label."
            )

    is_chosen = np.zeros(len(table), bool)
    is_chosen[parsed_rows] = parse_booleans(
        column.iloc[parsed_rows], lambda indices: format_tasks(parsed_rows[indices])
    )
    validate_no_skipped_task(table, roles, is_chosen)
    return is_chosen
