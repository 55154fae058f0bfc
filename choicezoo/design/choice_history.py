"""Detect the utility's columns that are functions of the same person's earlier choices.

A series is one person's values of a column for one level of a key: an alternative, or an attribute
such as the brand. A lag, a count, a share, a smoothed loyalty, the time since a choice, and any
monotonic transform of them share one property: a change in one direction occurs only after the
level was chosen. An exogenous column can come close to that, through mean reversion or
heterogeneity, so each candidate must also pass a test on matched pairs of transitions.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.matrix_operations import to_dense
from choicezoo.design.reference_values import find_reference_columns
from choicezoo.utils.ragged import concatenate_ranges, offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_SAMPLE_TASK_COUNT = 2_000
_SAMPLE_ROW_COUNT = 20_000
_MIN_SAMPLE_PERSON_COUNT = 40
_MAX_ELEMENTS = 5_000_000  # sampled rows x candidate columns x attribute keys
_MAX_ATTRIBUTE_KEY_COUNT = 40
_MAX_REFERENCE_PAIR_COUNT = 400  # candidate columns x numeric attributes
_MAX_DATE_COLUMN_COUNT = 2
_MAX_LAG = 4
_MAX_SEPARATE_LEVEL_COUNT = 12  # a key with more levels is tested only over all of them
_MIN_STRATUM_SIZE = 20
_MIN_PURITY = 0.7  # below 1, since tasks may have been removed after the column was computed
_MIN_CONCORDANT_COUNT = 20  # an exogenous column has this many in a row with probability 1e-6
_DISCORDANT_PENALTY = 15  # the further concordant pairs that each discordant pair requires
_MIN_EVENT_POSITION_COUNT = 3
_RELATIVE_TOLERANCE = 1e-9


class _Sample(NamedTuple):
    """The rows of a sample of persons, in one candidate time order of their tasks.

    Each field has one element per sampled row.
    """

    rows: IntArray  # the index into the sorted rows of `TaskIndex`
    person: IntArray  # the index among the sampled persons
    position: IntArray  # the index of the row's task among its person's tasks
    is_chosen: BoolArray
    task: IntArray  # the index of the row's task among the sampled tasks, in this order


class _Series(NamedTuple):
    """An entry for each person, key level and task that offers the level, in that sort order."""

    series_index: IntArray  # one value for each pair of a person and a level
    level: IntArray
    position: IntArray  # the index of the task among its person's tasks
    is_chosen: BoolArray  # whether any row of the level was chosen in the task
    values: FloatArray  # (entry, column). NaN where the level's rows in the task differ.


def find_history_columns(
    data: ChoiceData, design: DesignMatrix, encoder: FormulaEncoder
) -> list[str]:
    """Return the columns and terms of the utility that depend on a person's earlier choices.

    The result is empty for `from_events` data, whose history is explicit. Only a sample of
    bounded size is read.
    """
    tasks = data.tasks
    if tasks.roles.person is None or tasks.chosen is None or data.times is not None:
        return []

    table_columns = [
        name for name in encoder.required_columns if name in data.table and name != tasks.roles.alt
    ]
    if not table_columns:
        return []

    detected_names: dict[str, None] = {}  # an ordered set
    for sample in _iter_samples(data):
        candidates = _get_candidates(data, design, encoder, table_columns, sample.rows)
        if not candidates:
            continue

        names = list(candidates)
        values = np.column_stack(list(candidates.values()))
        for key in _iter_keys(data, sample, _MAX_ELEMENTS // values.size):
            series = _build_series(sample, key, values)
            columns = _find_dependent_columns(series, tasks.is_binary)
            detected_names |= dict.fromkeys(names[column] for column in sorted(columns))
        if not tasks.is_binary:
            detected_names |= dict.fromkeys(_find_reference_columns(data, sample, candidates))
    return list(detected_names)


def _find_reference_columns(
    data: ChoiceData, sample: _Sample, candidates: dict[str, FloatArray]
) -> list[str]:
    """Test `candidates` against the table's numeric columns, those of the utility first."""
    names = [name for name in data.attributes if name in data.table]
    names = [name for name in names if is_numeric_dtype(data.table[name])]
    names.sort(key=lambda name: name not in candidates)
    attributes = {
        str(name): _get_column(data, name, sample.rows).to_numpy(float, na_value=np.nan)
        for name in names[: _MAX_REFERENCE_PAIR_COUNT // len(candidates)]
    }
    return find_reference_columns(
        candidates, attributes, sample.position, sample.is_chosen, sample.task
    )


def _iter_samples(data: ChoiceData) -> Iterator[_Sample]:
    """Yield a sample for each distinct order of the tasks: by id, by table row and by date."""
    tasks = data.tasks
    assert tasks.chosen is not None
    task_counts = np.bincount(tasks.person)
    persons = np.flatnonzero(task_counts > 1)
    if not len(persons):
        return

    task_budget = _SAMPLE_ROW_COUNT * len(tasks.person) / len(tasks.rows)
    if not tasks.is_binary:
        task_budget = min(task_budget, _SAMPLE_TASK_COUNT)
    person_count = max(task_budget / task_counts[persons].mean(), _MIN_SAMPLE_PERSON_COUNT)
    persons = np.random.default_rng(0).permutation(persons)[: int(person_count)]
    max_position = max(2 * task_budget / len(persons), 2 * _MAX_LAG)

    person_offsets, sampled_tasks = concatenate_ranges(
        np.append(0, task_counts.cumsum()), np.sort(persons)
    )
    person = offsets_to_group_indices(person_offsets)
    position = np.arange(len(sampled_tasks)) - person_offsets[person]
    is_included = position < max_position

    table_rows = tasks.rows[tasks.task_offsets[sampled_tasks]]
    if tasks.roles.outside is not None:  # its rows may have been appended to the table
        table_rows = tasks.rows[tasks.task_offsets[sampled_tasks + 1] - 1]

    # `TaskIndex` sorts repeated binary choices of one item by response, which is not a time order.
    sort_keys = [tasks.alt[sampled_tasks] if tasks.is_binary else sampled_tasks, table_rows]
    date_columns = [
        name for name, dtype in data.table.dtypes.items() if is_datetime64_any_dtype(dtype)
    ]
    for name in date_columns[:_MAX_DATE_COLUMN_COUNT]:
        sort_keys.append(pd.factorize(data.table[name].iloc[table_rows], sort=True)[0])

    orders = [
        sampled_tasks[np.lexsort((table_rows, key, person))][is_included] for key in sort_keys
    ]
    distinct_orders = {order.tobytes(): order for order in orders}
    for order in distinct_orders.values():
        row_offsets, rows = concatenate_ranges(tasks.task_offsets, order)
        task = offsets_to_group_indices(row_offsets)
        is_chosen = rows == (tasks.task_offsets[order] + tasks.chosen[order])[task]
        yield _Sample(rows, person[is_included][task], position[is_included][task], is_chosen, task)


def _get_column(data: ChoiceData, name: Hashable, rows: IntArray) -> pd.Series:
    """Return `data.column(name)` for only the sorted rows in `rows`."""
    if data.catalogue is not None and name in data.catalogue:
        return data.catalogue[name].iloc[data.tasks.alt[rows]]
    return data.table[name].iloc[data.tasks.rows[rows]]


def _get_candidates(
    data: ChoiceData,
    design: DesignMatrix,
    encoder: FormulaEncoder,
    table_columns: list[str],
    rows: IntArray,
) -> dict[str, FloatArray]:
    """Return the numeric `table_columns`, and the terms that read any `table_columns`, by name."""
    candidates = {}
    for name in table_columns:
        if is_numeric_dtype(data.table[name]):
            candidates[name] = _get_column(data, name, rows).to_numpy(float, na_value=np.nan)
    for term_index, term_columns in enumerate(encoder.get_term_columns()):
        if not set(term_columns).isdisjoint(table_columns):
            candidates.setdefault(
                design.terms[term_index],
                to_dense(design.matrix[design.unique_row_index[rows], term_index]),
            )

    # A column that is constant within each alternative cannot depend on the history.
    _, first_rows, alt = np.unique(design.alt[rows], return_index=True, return_inverse=True)
    if len(first_rows) > len(rows) / 2:  # too few repeats to identify the alternatives' attributes
        return candidates
    return {
        name: values
        for name, values in candidates.items()
        if (values != values[first_rows][alt]).any()
    }


def _iter_keys(data: ChoiceData, sample: _Sample, max_attribute_count: int) -> Iterator[IntArray]:
    """Yield each row's level under each key. Attributes that hold text come before numbers."""
    tasks = data.tasks
    alt = tasks.alt[sample.rows]
    yield pd.factorize(alt)[0]
    if tasks.is_binary:
        yield np.zeros_like(alt)
    elif tasks.roles.outside is not None:
        yield alt.clip(max=1)

    remaining_count = np.clip(max_attribute_count, 2, _MAX_ATTRIBUTE_KEY_COUNT)
    first_row = sample.rows[:1]
    attribute_names = sorted(
        data.attributes, key=lambda name: is_numeric_dtype(_get_column(data, name, first_row))
    )
    for name in attribute_names:
        column = _get_column(data, name, sample.rows)
        if column.dtype == object:  # it may hold lists of tags, which cannot be hashed
            column = column.astype(str)
        elif is_numeric_dtype(column) and (column.astype(float) % 1 > 0).any():
            continue

        key = pd.factorize(column, use_na_sentinel=False)[0]
        varies_within_person = np.diff(key)[np.diff(sample.person) == 0].any()
        if varies_within_person and key.max() < len(key) / 2:
            yield key
            remaining_count -= 1
        if not remaining_count:
            return


def _build_series(sample: _Sample, key: IntArray, values: FloatArray) -> _Series:
    """Merge the rows of a task that have the same level of `key`."""
    series_code = sample.person * (key.max() + 1) + key
    order = np.argsort(series_code, kind="stable")
    starts_series = np.diff(series_code[order], prepend=-1) != 0
    starts_entry = starts_series | (np.diff(sample.position[order], prepend=-1) != 0)
    entry = np.cumsum(starts_entry) - 1
    first_rows = order[starts_entry]

    entry_values = values[first_rows]
    other_entries = entry[~starts_entry]
    row, column = np.nonzero(values[order[~starts_entry]] != entry_values[other_entries])
    entry_values[other_entries[row], column] = np.nan
    return _Series(
        np.cumsum(starts_series[starts_entry]) - 1,
        key[first_rows],
        sample.position[first_rows],
        np.bincount(entry, sample.is_chosen[order]) > 0,
        entry_values,
    )


def _find_dependent_columns(series: _Series, is_binary: bool) -> set[int]:
    """Return the columns whose increases, or whose decreases, follow a choice of the level."""
    # A transition is a pair of consecutive entries of one series. `current` indexes the later one.
    current = np.flatnonzero(np.diff(series.series_index) == 0) + 1
    change = series.values[current] - series.values[current - 1]
    tolerance = _RELATIVE_TOLERANCE * abs(series.values[current])
    events = np.hstack([change > tolerance, change < -tolerance])

    # A task-level column, such as "the last mode was car", follows the choices of only one level.
    level_masks = np.ones((1, len(current)), bool)
    level_count = series.level.max() + 1
    if 1 < level_count <= _MAX_SEPARATE_LEVEL_COUNT:
        separate_masks = series.level[current] == np.arange(level_count)[:, None]
        level_masks = np.vstack([level_masks, separate_masks])
    event_matrix = events.astype(np.float32)
    event_counts = level_masks @ event_matrix

    dependent_columns: set[int] = set()
    for lag in range(1, _MAX_LAG + 1):
        was_chosen = _get_lagged_choices(series, current, lag, is_binary)
        hit_counts = (level_masks & was_chosen) @ event_matrix
        min_hit_counts = np.maximum(_MIN_PURITY * event_counts, _MIN_CONCORDANT_COUNT)
        for mask_index, event_index in np.argwhere(hit_counts >= min_hit_counts):
            column = int(event_index % change.shape[1])
            mask = level_masks[mask_index] & ~np.isnan(change[:, column])
            if column not in dependent_columns and _has_concordant_pairs(
                series, column, current[mask], events[mask, event_index], was_chosen[mask]
            ):
                dependent_columns.add(column)
    return dependent_columns


def _get_lagged_choices(series: _Series, current: IntArray, lag: int, is_binary: bool) -> BoolArray:
    """Return whether the level of each `current` entry was chosen `lag` steps before it.

    On choice sets, a lag above 1 counts tasks, whether or not they offered the level.
    """
    was_chosen = np.zeros(len(current), bool)
    is_lag_in_entries = is_binary or lag == 1
    steps = [lag] if is_lag_in_entries else range(1, lag + 1)
    for step in steps:
        earlier = (current - step).clip(0)
        is_same_series = series.series_index[earlier] == series.series_index[current]
        is_match = (current >= step) & is_same_series
        if not is_lag_in_entries:
            is_match &= series.position[current] - series.position[earlier] == lag
        was_chosen |= is_match & series.is_chosen[earlier]
    return was_chosen


def _has_concordant_pairs(
    series: _Series, column: int, current: IntArray, is_event: BoolArray, was_chosen: BoolArray
) -> bool:
    """Return whether the earlier choice determines the event, among matched transitions.

    Transitions are paired with their neighbors by level, current choice, previous value and
    position. That removes the association through heterogeneity, mean reversion and a fixed design.
    """
    position = series.position[current]
    level = series.level[current]
    min_position_count = _MIN_EVENT_POSITION_COUNT
    if np.ptp(level[is_event]):  # events on several levels are evidence even in a short panel
        min_position_count = min(min_position_count, len(np.unique(position)) - 1)
    if len(np.unique(position[is_event])) < min_position_count:
        return False

    stratum = np.where(np.bincount(level)[level] < _MIN_STRATUM_SIZE, -1, level)
    previous_value = series.values[current - 1, column]
    order = np.lexsort((position, previous_value, series.is_chosen[current], stratum))
    if not was_chosen[is_event].all():
        # Persons with the same version of a design would count one coincidence many times.
        is_distinct = _mark_distinct_series(series, column)
        order = order[is_distinct[series.series_index[current[order]]]]

    agreement = np.diff(is_event[order].astype(int)) * np.diff(was_chosen[order].astype(int))
    # Consecutive pairs share a transition, so each run of them counts once.
    signs = agreement[np.diff(agreement, prepend=0) != 0]
    required_count = _MIN_CONCORDANT_COUNT + _DISCORDANT_PENALTY * np.sum(signs < 0)
    return bool(np.sum(signs > 0) >= required_count)


def _mark_distinct_series(series: _Series, column: int) -> BoolArray:
    """Return a mask of the first series with each level and sequence of values of `column`."""
    entries = pd.DataFrame(
        {"level": series.level, "position": series.position, "value": series.values[:, column]}
    )
    entry_hashes = pd.util.hash_pandas_object(entries, index=False).to_numpy()
    series_offsets = np.flatnonzero(np.diff(series.series_index, prepend=-1))
    return ~pd.Index(np.add.reduceat(entry_hashes, series_offsets)).duplicated()
