"""Build the text and HTML summaries of a `ChoiceData`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from choicezoo.data.sampled.events import EventSource
from choicezoo.data.task_index import TaskIndex
from choicezoo.display.html import FormattedTable, format_table
from choicezoo.display.summary import MAX_SUMMARY_ROWS, DisplaySummary, make_truncation_notes

if TYPE_CHECKING:
    from choicezoo.data.choice_data import ChoiceData


def format_data_size(data: ChoiceData) -> str:
    """Describe the size and response type in one line, as in "2 persons, 3 tasks, ..."."""
    tasks = data.tasks
    task_noun = "yes/no decision" if tasks.is_binary else "task"
    alt_noun = "item" if tasks.is_binary else "alternative"
    phrases = [
        _format_count(len(tasks.person), task_noun),
        _format_count(len(tasks.alts), alt_noun),
    ]
    if tasks.roles.person is not None:
        phrases.insert(0, _format_count(len(tasks.persons), "person"))
    if isinstance(data.source, EventSource):
        events = _format_count(int(data.source.is_included.sum()), "event")
        phrases[-2] = f"{_format_count(len(tasks.person), 'repeat')} among {events}"
    if data.listed:
        phrases.append(f"{data.listed:,} sampled for each task")

    if tasks.chosen is None:
        phrases.append("no choices")
    elif tasks.later_responses is not None:
        phrases.append("ranked" if tasks.roles.ranked else "best and worst")
    elif tasks.is_binary:
        phrases.append(f"{np.mean(tasks.chosen == 0):.1%} picked")
    return ", ".join(phrases)


def _format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, which is pluralized unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_data_properties(data: ChoiceData) -> list[tuple[str, str]]:
    """Return (name, value) pairs for the panel length, choice set size, weights and attributes."""
    tasks = data.tasks
    properties = []
    if tasks.roles.person is not None:
        name = "Decisions per person" if tasks.is_binary else "Tasks per person"
        properties.append((name, _format_range(np.bincount(tasks.person))))
    if not tasks.is_binary and not data.listed:
        properties.append(("Alternatives per task", _format_range(np.diff(tasks.task_offsets))))
    if tasks.roles.weight is not None:
        properties.append(("Weights", _describe_weights(tasks)))

    attributes = data.attributes
    attribute_list = ", ".join(map(str, attributes[:MAX_SUMMARY_ROWS]))
    if len(attributes) > MAX_SUMMARY_ROWS:
        attribute_list += f" and {len(attributes) - MAX_SUMMARY_ROWS:,} more"
    return [*properties, ("Attributes", attribute_list or "none")]


def _describe_weights(tasks: TaskIndex) -> str:
    """Return the weight column, its type if that is known, and its total on the user's scale."""
    total_weight = tasks.weight.sum() * tasks.weight_scale
    label = tasks.roles.weight
    if tasks.roles.weight_type is not None:
        label = f"{label} ({tasks.roles.weight_type} weights)"
    format_spec = ",.0f" if total_weight >= 1e5 else ",.6g"
    return f"{label}, adding up to {total_weight:{format_spec}}"


def _format_range(counts: np.ndarray) -> str:
    """Format the range and median of `counts`, or their value if all are equal."""
    minimum = counts.min()
    maximum = counts.max()
    if minimum == maximum:
        return f"{minimum:,}"
    return f"{minimum:,} to {maximum:,}, median {np.median(counts):,g}"


def build_alternatives_table(data: ChoiceData, max_rows: int) -> FormattedTable:
    """Tabulate weighted counts for the alternatives most often chosen, or ranked first."""
    tasks = data.tasks
    alt_count = len(tasks.alts)
    task_weight = tasks.weight * tasks.weight_scale
    table = pd.DataFrame(index=tasks.alts.rename(tasks.roles.alt))
    if not data.listed:  # sampled choice sets do not show how often an alternative was available
        table["offered"] = np.bincount(
            tasks.alt, np.repeat(task_weight, np.diff(tasks.task_offsets)), alt_count
        )

    if tasks.chosen is not None:
        if tasks.is_binary:
            count_column = "picked"
        elif tasks.later_responses is None:
            count_column = "chosen"
        else:
            count_column = "chosen first"
        has_choice = tasks.chosen >= 0
        chosen_rows = (tasks.task_offsets[:-1] + tasks.chosen)[has_choice]
        table[count_column] = np.bincount(
            tasks.alt[chosen_rows], task_weight[has_choice], alt_count
        )
        denominator = table["offered"] if tasks.is_binary else task_weight.sum()
        table["share"] = table[count_column] / denominator
        table = table.nlargest(max_rows, count_column)

    # Weights that sum to 1 need more decimals than counts do.
    decimal_count = max(3 - int(np.log10(task_weight.sum()).round()), 1)
    if np.allclose(task_weight, task_weight.round(), rtol=1e-9, atol=0):
        decimal_count = 0
    count_formats = dict.fromkeys(table.columns, f",.{decimal_count}f")
    return format_table(table.head(max_rows), count_formats | {"share": ".1%"})


def build_data_summary(data: ChoiceData) -> DisplaySummary:
    """Build the summary that a notebook displays."""
    alt_noun = "items" if data.tasks.is_binary else "alternatives"
    notes = make_truncation_notes(len(data.tasks.alts), alt_noun, "to_frame()")
    return DisplaySummary(
        repr(data),
        get_data_properties(data),
        build_alternatives_table(data, MAX_SUMMARY_ROWS),
        notes,
    )
