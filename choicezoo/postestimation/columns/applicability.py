"""Determine which alternatives a column applies to: a fare applies to the bus, not to walking."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from choicezoo.data.choice_data import ChoiceData
from choicezoo.postestimation.columns.metadata import (
    cache_per_problem,
    get_required_columns,
    is_chooser_level,
)
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.typing import BoolArray, FloatArray

# Bound on the probability that some alternative has only zeros although the column applies to it.
_MAX_FALSE_POSITIVE_PROBABILITY = 0.01


def get_inside_mask(data: ChoiceData) -> BoolArray:
    """Return a mask by alternative that is False only for the declared outside option."""
    mask = np.ones(len(data.tasks.alts), bool)
    mask[0] = data.tasks.roles.outside is None
    return mask


def read_numeric_column(data: ChoiceData, name: str) -> FloatArray:
    """Read numeric column `name` in sorted row order, with 0 for the outside option."""
    values = data.column(name, "the utility").to_numpy(float, na_value=0)
    return np.where(get_inside_mask(data)[data.tasks.alt], values, 0)


@cache_per_problem
def summarize_column(problem: Problem, name: str) -> pd.DataFrame | None:
    """Summarize a fitted column by inside alternative, or return None if it is not numeric.

    Numbers that only label the levels of a group term are not numeric.

    The table has the columns `min`, `max`, and the row counts `size`, `zeros` and `ones`.
    """
    data = problem.data
    column = data.column(name, "the utility")
    encoder = problem.encoder
    is_identifier = name in encoder.grouping_columns and name not in encoder.fixed_columns
    if is_identifier or not is_numeric_dtype(column):
        return None

    values = column.to_numpy(float, na_value=0)[data.tasks.inside_rows]
    alt_indices = data.tasks.alt[data.tasks.inside_rows]
    row_counts = np.bincount(alt_indices)
    minimum = np.full(len(row_counts), np.inf)
    maximum = np.full(len(row_counts), -np.inf)
    np.minimum.at(minimum, alt_indices, values)
    np.maximum.at(maximum, alt_indices, values)

    columns = {
        "min": minimum,
        "max": maximum,
        "size": row_counts,
        "zeros": np.bincount(alt_indices, values == 0),
        "ones": np.bincount(alt_indices, values == 1),
    }
    return pd.DataFrame(columns, data.tasks.alts[: len(row_counts)])[row_counts > 0]


def is_binary_column(problem: Problem, name: str) -> bool:
    """Return whether the fitted column contains both 0 and 1, and no other value."""
    summary = summarize_column(problem, name)
    if summary is None:
        return False
    zero_count = summary["zeros"].sum()
    one_count = summary["ones"].sum()
    return bool(zero_count and one_count and zero_count + one_count == summary["size"].sum())


def is_alternative_indicator(problem: Problem, name: str) -> bool:
    """Return whether the fitted column is one constant for some alternatives and 0 for others."""
    summary = summarize_column(problem, name)
    if summary is None or (summary["min"] < summary["max"]).any():
        return False
    return summary["max"].nunique() == 2 and bool((summary["max"] == 0).any())


@cache_per_problem
def find_inapplicable_labels(problem: Problem, name: str) -> list[Any]:
    """Find the fitted alternatives for which column `name` is a structural zero.

    A catalog item or a numbered profile has one value of each attribute, and a 0 there is an
    ordinary level. So is a 0 in the few rows of a rarely offered alternative.
    """
    summary = summarize_column(problem, name)
    if summary is None:
        return []
    is_always_zero = summary["zeros"] == summary["size"]
    if is_always_zero.nunique() == 1 or is_chooser_level(problem.data, name):
        return []

    if (summary["min"] < summary["max"]).any():
        other_zero_counts = summary["zeros"].sum() - summary["zeros"]
        other_row_counts = summary["size"].sum() - summary["size"]
        zero_rate = other_zero_counts / other_row_counts
        # Bonferroni bound over the alternatives.
        false_positive_probability = len(summary) * zero_rate ** summary["size"]
        is_structural = false_positive_probability < _MAX_FALSE_POSITIVE_PROBABILITY
    else:
        is_structural = 2 * summary["size"] > len(problem.data.tasks.person)
    return list(summary.index[is_always_zero & is_structural])


@cache_per_problem
def find_attributeless_labels(problem: Problem) -> list[Any]:
    """Find the alternatives in every task whose only attribute is a constant, such as "walk".

    The data do not identify whether such an alternative is an undeclared outside option.
    """
    tasks = problem.data.tasks
    if tasks.is_binary or tasks.roles.outside is not None:
        return []

    labels = list(tasks.alts[np.bincount(tasks.alt) == len(tasks.person)])
    has_attribute = False
    for name in get_required_columns(problem):
        if not labels:
            break
        if summarize_column(problem, name) is None or is_alternative_indicator(problem, name):
            continue
        if not is_chooser_level(problem.data, name):
            has_attribute = True
            labels = [label for label in labels if label in find_inapplicable_labels(problem, name)]
    return labels if has_attribute else []


def get_applicable_mask(
    problem: Problem, data: ChoiceData, name: str, template_labels: Mapping[Any, Any]
) -> BoolArray:
    """Return, for each alternative of the market `data`, whether column `name` applies to it.

    `template_labels` maps each new alternative to the fitted alternative that it copies.
    """
    mask = get_inside_mask(data)
    labels = find_inapplicable_labels(problem, name)
    # 0 means that a feature is absent.
    if is_binary_column(problem, name) and is_alternative_indicator(problem, name):
        labels = [label for label in labels if label in find_attributeless_labels(problem)]
    summary = summarize_column(problem, name)
    if not labels or summary is None or not is_numeric_dtype(data.column(name, "the utility")):
        return mask

    alts = data.tasks.alts
    copy_labels = [
        label
        for label, template in template_labels.items()
        if get_label_indices([template], labels)[0] >= 0
    ]
    is_candidate = get_label_indices(alts, [*labels, *copy_labels]) >= 0
    is_always_zero = (
        np.bincount(data.tasks.alt, read_numeric_column(data, name) != 0, len(alts)) == 0
    )
    # If 0 is not a level of the fitted column, it is a structural zero for a new alternative too.
    if not summary["zeros"].drop(labels).any() and not is_always_zero.all():
        is_candidate |= get_label_indices(alts, summary.index) < 0
    return mask & ~(is_candidate & is_always_zero)


def check_binary_columns(problem: Problem, data: ChoiceData, names: list[str]) -> None:
    """Raise `ValueError` if a column that was binary in the fit has values outside [0, 1]."""
    for name in names:
        if name not in data.attributes or not is_numeric_dtype(data.column(name, "the market")):
            continue
        values = read_numeric_column(data, name)
        is_invalid = (values < 0) | (values > 1)
        if is_invalid.any() and is_binary_column(problem, name):
            labels = data.tasks.alts[np.unique(data.tasks.alt[is_invalid])]
            raise ValueError(
                f"Column {name!r} holds only 0 and 1 in the fitted data, but the market has "
                f"{format_values(np.unique(values[is_invalid]))} for {format_values(labels)}. Use "
                "0, 1 or a proportion between them. To extrapolate on purpose, pass a ChoiceData "
                "to predict."
            )


def check_outside_is_unambiguous(problem: Problem, data: ChoiceData) -> None:
    """Raise `ValueError` if a plain table omits a possible undeclared outside option."""
    labels = find_attributeless_labels(problem)
    if not labels:
        return

    names = [
        name for name in get_required_columns(problem) if find_inapplicable_labels(problem, name)
    ]
    columns = [
        data.column(name, "the market")
        for name in names
        if not is_alternative_indicator(problem, name)
    ]
    has_attribute = np.any([column.fillna(0).to_numpy() != 0 for column in columns], axis=0)
    if np.bincount(data.tasks.alt, has_attribute).all():
        label = format_values(labels[:1])
        raise ValueError(
            f"Every fitted task offers {format_values(labels)} with all attributes at 0, and this "
            f"market has no such row, so its shares depend on whether {label} is the outside "
            f"option. If it is, read the fitted data with outside={label}, or add its row to the "
            "market. For a market without it, pass ChoiceData.from_long(table, choice=None, ...)."
        )
