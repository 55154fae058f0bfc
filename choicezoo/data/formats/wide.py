"""Reshape a table in wide format, which has one row per task, to long format."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from choicezoo.data.responses import is_malformed_response
from choicezoo.data.task_index import ColumnRoles
from choicezoo.data.validation import (
    TaskFormatter,
    parse_booleans,
    validate_no_blanks,
    validate_role_columns,
)
from choicezoo.utils.labels import (
    format_values,
    get_label_indices,
    make_unknown_name_error,
    normalize_label,
)
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

# A pattern such as "price.{alt}", or a mapping from alternative to a column name or a constant.
type WideColumnSpec = str | Mapping[Any, str | float]
# The same with any pattern resolved: alternative -> column name or constant.
type SourceByAlternative = dict[Any, str | float]

RANK_COLUMN = "rank"
_ATTRIBUTES_EXAMPLE = "{'price': 'price.{alt}'}"


def convert_wide_to_long(
    table: pd.DataFrame,
    choice: str | None,
    attributes: Mapping[str, WideColumnSpec],
    available: WideColumnSpec | None,
    person: str | None,
    weight: str | None,
    worst: str | None = None,
    ranks: WideColumnSpec | list[str] | None = None,
    outside: Any = None,
) -> tuple[pd.DataFrame, ColumnRoles]:
    """Return the long format, without rows for unavailable alternatives, and its column roles.

    The arguments are those of `ChoiceData.from_wide`, except that rankings are passed as `ranks`
    with `choice=None`. Unless `table` has a column "task", tasks are numbered by row from 0.
    """
    observed_worst = choice and worst  # data without choices need no `worst` column
    validate_role_columns(table, choice=choice, person=person, weight=weight, worst=observed_worst)
    if person is not None:
        validate_no_blanks(table[person])
    role_columns = [name for name in (choice, person, weight, observed_worst) if name]
    attribute_sources, availability_sources, rank_sources = resolve_patterns(
        table.columns.drop(role_columns), attributes, available, ranks
    )
    if reserved_names := [name for name in ("task", "alt") if name in attributes]:
        raise ValueError(
            f"The long form needs the name {reserved_names[0]!r}. Rename that attribute."
        )

    # A ranking is either a column of labels per rank position, or a rank per alternative.
    position_columns: Any = []
    if isinstance(ranks, list | tuple):
        position_columns = ranks
        ranks = None
    validate_role_columns(
        table, **{f"choice[{index}]": name for index, name in enumerate(position_columns)}
    )
    is_ranked = ranks is not None or bool(position_columns)
    if is_ranked and RANK_COLUMN in attributes:
        raise ValueError(f"The long form needs the name {RANK_COLUMN!r}. Rename that attribute.")
    if ranks is not None:
        attribute_sources[RANK_COLUMN] = rank_sources

    # The alternatives are all labels that any source mentions, in order of appearance.
    all_sources = [*attribute_sources.values(), availability_sources]
    labels: dict[str, Any] = {}
    for sources in all_sources:
        labels |= {
            normalize_label(alt): alt for alt in sources if normalize_label(alt) not in labels
        }
    if len(labels) < (2 if outside is None else 1):
        raise ValueError(
            f"attributes= must cover two or more alternatives, not [{format_values(labels)}]."
        )
    alts = pd.Index(list(labels.values()))

    # The remaining columns describe the task or the person.
    source_columns = {
        source for sources in all_sources for source in sources.values() if isinstance(source, str)
    }
    response_columns = (choice, worst, *position_columns)
    task_table = table.drop(
        columns=[name for name in table if name in response_columns or name in source_columns]
    )
    if conflicting_names := [name for name in ("alt", *attribute_sources) if name in task_table]:
        raise ValueError(
            f"The long form needs the name {conflicting_names[0]!r}, but the table has such a "
            "column. Rename that column."
        )
    if "task" not in task_table:
        task_table.insert(0, "task", np.arange(len(table)))
    roles = ColumnRoles(
        choice="chosen" if choice in ("task", "alt", *attributes) else choice,
        alt="alt",
        task="task",
        person=person,
        weight=weight,
        worst="chosen_worst" if worst in ("task", "alt", *attributes) else worst,
    )
    format_tasks = roles.make_task_formatter(task_table)
    duplicate_rows = np.flatnonzero(task_table.duplicated([key for key in (person, "task") if key]))
    if len(duplicate_rows):
        raise ValueError(
            f"Column 'task' identifies tasks, but repeats in {format_tasks(duplicate_rows)}. "
            "Pass person= if it restarts for each person, or rename the column."
        )

    # Create one row for each available alternative.
    is_available = np.ones((len(table), len(alts)), bool)
    alt_indices = get_label_indices(availability_sources, alts)
    for alt_index, source in zip(alt_indices, availability_sources.values(), strict=True):
        is_available[:, alt_index] = (
            parse_booleans(table[source], format_tasks) if isinstance(source, str) else source
        )
    empty_tasks = np.flatnonzero(~is_available.any(axis=1))
    if len(empty_tasks):
        raise ValueError(
            f"available= leaves nothing available in {format_tasks(empty_tasks)}. Remove those "
            "rows."
        )
    row_task, row_alt = np.nonzero(is_available)
    if ranks is not None:
        _validate_ranked_available(
            table, attribute_sources[RANK_COLUMN], alts, is_available, format_tasks
        )
    long_table = task_table.iloc[row_task].reset_index(drop=True)
    long_table.insert(list(long_table).index("task") + 1, "alt", alts[row_alt])

    # Add the responses.
    if choice:
        for wide_name, long_name in ((worst, roles.worst), (choice, roles.choice)):
            if wide_name is None:
                continue
            chosen_alts = _parse_response_labels(
                table[wide_name],
                alts,
                is_available,
                outside,
                format_tasks,
                allow_blank=wide_name == worst,
            )
            indicator = (row_alt == chosen_alts[row_task]).astype(np.int64)
            long_table.insert(list(long_table).index("alt") + 1, long_name, indicator)
    if position_columns:
        ranked_alts = [
            _parse_response_labels(
                table[name], alts, is_available, None, format_tasks, allow_blank=True
            )
            for name in position_columns
        ]
        long_table[RANK_COLUMN] = _convert_orderings_to_ranks(
            np.transpose(ranked_alts), position_columns, format_tasks, len(alts)
        )[row_task, row_alt]
    if choice or is_ranked:
        response_labels = [
            table[name].unique() for name in (choice, observed_worst, *position_columns) if name
        ]
        confirmed_labels = chain(*response_labels, availability_sources, rank_sources, [outside])
        validate_inferred_alternatives(attributes, attribute_sources, confirmed_labels)

    # Add the attributes. An alternative that an attribute omits has a missing value.
    for name, sources in attribute_sources.items():
        source_by_alt = dict(zip(get_label_indices(sources, alts), sources.values(), strict=True))
        alt_sources = (source_by_alt.get(alt_index, np.nan) for alt_index in range(len(alts)))
        alt_columns = [
            table[source] if isinstance(source, str) else pd.Series(source, index=table.index)
            for source in alt_sources
        ]
        long_table[name] = pd.concat(alt_columns, ignore_index=True).array[
            row_alt * len(table) + row_task
        ]
    return long_table, replace(roles, choice=RANK_COLUMN) if is_ranked else roles


def resolve_patterns(
    columns: pd.Index,
    attributes: Mapping[str, WideColumnSpec],
    available: WideColumnSpec | None,
    ranks: WideColumnSpec | list[str] | None,
) -> tuple[dict[str, SourceByAlternative], SourceByAlternative, SourceByAlternative]:
    """Return the sources of each attribute, of the availability and of the ranks."""
    if not isinstance(attributes, Mapping):
        raise TypeError(f"attributes= is a dict such as {_ATTRIBUTES_EXAMPLE}, not {attributes!r}.")
    patterns = [spec for spec in (*attributes.values(), available, ranks) if isinstance(spec, str)]
    attribute_sources = {
        name: _resolve_spec(columns, spec, patterns, f"attributes[{name!r}]")
        for name, spec in attributes.items()
    }
    availability_sources = (
        {} if available is None else _resolve_spec(columns, available, patterns, "available=")
    )
    if ranks is None or isinstance(ranks, list | tuple):
        return attribute_sources, availability_sources, {}
    rank_sources = _resolve_spec(columns, ranks, patterns, "choice=")
    return attribute_sources, availability_sources, rank_sources


def validate_inferred_alternatives(
    attributes: Mapping[str, WideColumnSpec],
    attribute_sources: Mapping[str, SourceByAlternative],
    confirmed_labels: Iterable[Any],
) -> None:
    """Reject an alternative whose only evidence is a column name, such as price_paid.

    `attribute_sources` is `attributes` with its patterns resolved. `confirmed_labels` are the
    labels that occur in the responses, or that another argument names.
    """
    explicit_specs = [spec for spec in attributes.values() if not isinstance(spec, str)]
    confirmed_strings = set(map(normalize_label, chain(confirmed_labels, *explicit_specs)))
    for name, pattern in attributes.items():
        sources = attribute_sources[name]
        is_numbered = set(sources) == set(range(1, len(sources) + 1))
        unconfirmed_labels = [
            label for label in sources if normalize_label(label) not in confirmed_strings
        ]
        if unconfirmed_labels and not is_numbered:
            confirmed_sources = {
                label: sources[label] for label in sources if label not in unconfirmed_labels
            }
            raise ValueError(
                f"The pattern {pattern!r} makes the alternative "
                f"{format_values(unconfirmed_labels)} from column "
                f"{format_values(sources[label] for label in unconfirmed_labels)}, but it is never "
                "chosen. If that column belongs to no alternative, drop it or pass "
                f"attributes={{{name!r}: {confirmed_sources}}}. If the alternative was offered, "
                f"name it in a dict: available={dict.fromkeys(unconfirmed_labels, 1)}."
            )


def _convert_orderings_to_ranks(
    orderings: IntArray, position_columns: list[str], format_tasks: TaskFormatter, alt_count: int
) -> FloatArray:
    """Convert alternative indices (task, rank position) to ranks (task, alternative).

    Ranks start at 1. A blank position is -1, and an unranked alternative gets NaN.
    """
    invalid_tasks = np.flatnonzero(is_malformed_response(orderings))
    if len(invalid_tasks):
        raise ValueError(
            f"The columns {format_values(position_columns)} repeat an alternative or skip a rank "
            f"in {format_tasks(invalid_tasks)}. Name each at most once, and leave only the last "
            "ranks blank."
        )
    ranks = np.full((len(orderings), alt_count), np.nan)
    task_indices, rank_positions = np.nonzero(orderings >= 0)
    ranks[task_indices, orderings[task_indices, rank_positions]] = rank_positions + 1
    return ranks


def _validate_ranked_available(
    table: pd.DataFrame,
    rank_sources: dict[Any, Any],
    alts: pd.Index,
    is_available: BoolArray,
    format_tasks: TaskFormatter,
) -> None:
    """Reject a rank for an unavailable alternative, which the long format would silently drop."""
    for alt_index, source in zip(
        get_label_indices(rank_sources, alts), rank_sources.values(), strict=True
    ):
        if source not in table:
            continue
        invalid_tasks = np.flatnonzero(table[source].notna() & ~is_available[:, alt_index])
        if len(invalid_tasks):
            raise ValueError(
                f"Column {source!r} ranks an alternative that available= marks unavailable in "
                f"{format_tasks(invalid_tasks)}. Leave that rank blank, or correct available=."
            )


def _parse_response_labels(
    column: pd.Series,
    alts: pd.Index,
    is_available: BoolArray,
    outside: Any,
    format_tasks: TaskFormatter,
    *,
    allow_blank: bool,
) -> IntArray:
    """Convert each task's label to an index into `alts`.

    The index is -1 for an allowed blank, or for an outside option that is not in `alts`.
    """
    codes, labels = pd.factorize(column)
    valid_labels = list(alts) if outside is None else [outside, *alts]
    # A blank has code -1.
    alt_indices = np.append(get_label_indices(labels, valid_labels), -1)[codes]
    invalid_tasks = np.flatnonzero((alt_indices < 0) & ~(allow_blank & (codes < 0)))
    if len(invalid_tasks):
        raise ValueError(
            f"Column {column.name!r} holds {format_values(column.iloc[invalid_tasks].unique())} in "
            f"{format_tasks(invalid_tasks)}, but the alternatives are "
            f"{format_values(valid_labels, 20)}. Remove those rows, or add the alternative to "
            "attributes=."
        )
    if outside is not None:
        alt_indices = alt_indices - 1

    # The extra column makes index -1 available.
    is_available = np.pad(is_available, [(0, 0), (0, 1)], constant_values=True)
    invalid_tasks = np.flatnonzero(~is_available[np.arange(len(column)), alt_indices])
    if len(invalid_tasks):
        raise ValueError(
            f"Column {column.name!r} chooses an alternative that available= marks unavailable in "
            f"{format_tasks(invalid_tasks)}. Correct one of the two, or remove those rows."
        )
    return alt_indices


def _resolve_spec(
    columns: pd.Index, spec: WideColumnSpec, all_patterns: list[str], argument_name: str
) -> SourceByAlternative:
    """Return each alternative's column name or constant. Labels that are all digits become int."""
    if not isinstance(spec, str | Mapping):
        raise TypeError(f"{argument_name} takes a pattern or a dict by alternative, not {spec!r}.")
    if not isinstance(spec, str):
        for source in spec.values():
            if isinstance(source, str) and source not in columns:
                raise make_unknown_name_error("column", source, columns, argument_name)
        return dict(spec)

    # The longest pattern takes precedence: "price_sq_bus" matches "price_sq_{alt}", and is not
    # "price_{alt}" for an alternative "sq_bus".
    longer_patterns = [pattern for pattern in all_patterns if len(pattern) > len(spec)]
    candidate_names = [
        name
        for name in map(str, columns)
        if not any(_match_pattern(pattern, name) for pattern in longer_patterns)
    ]
    matches = [match for name in candidate_names if (match := _match_pattern(spec, name))]
    if not matches:
        raise ValueError(
            f"No column matches {spec!r} in {argument_name}. Write a pattern such as "
            "'price.{alt}', or a dict from alternative to column. The columns are "
            f"{format_values(columns, 20)}."
        )
    is_numbered = all(re.fullmatch(r"0|[1-9]\d*", match[1]) for match in matches)
    return {int(match[1]) if is_numbered else match[1]: match[0] for match in matches}


def _match_pattern(pattern: str, name: str) -> re.Match[str] | None:
    """Match a column name against `pattern`. Group 1 is the label that replaces "{alt}"."""
    prefix, placeholder, suffix = pattern.partition("{alt}")
    if not placeholder:
        return None
    return re.fullmatch(f"{re.escape(prefix)}(.+){re.escape(suffix)}", name)
