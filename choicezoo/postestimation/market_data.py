"""Build a market's data: read a plain table, and change, add or remove alternatives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.read_table import TableLike, read_table
from choicezoo.data.responses import extract_task_rows
from choicezoo.data.validation import validate_table_size
from choicezoo.design.encoders.person_covariates import build_person_data
from choicezoo.postestimation.columns.applicability import (
    check_binary_columns,
    check_outside_is_unambiguous,
    get_applicable_mask,
)
from choicezoo.postestimation.columns.derived import check_derived_columns_for_change
from choicezoo.postestimation.columns.metadata import (
    compute_population_weights,
    get_required_columns,
    is_chooser_level,
)
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values, get_label_indices, make_unknown_name_error
from choicezoo.utils.typing import BoolArray

# By column: a value, a function of the old values, or a dict of those by alternative.
type ColumnChanges = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class NewAlternative:
    """An alternative that is not in the fitted data, for the ``add`` argument of a market.

    If the model has alternative-specific constants or nests, give either ``like``, or
    ``constant`` and ``nest``. Alternative-specific coefficients, such as those of ``alt:income``,
    require ``like``.

    Parameters
    ----------
    like : label, optional
        A fitted alternative whose attributes, constant, coefficients and nest are the defaults.
        Its own effect in a term such as ``(1 | item)`` is not copied, but integrated over.
    attributes : mapping, optional
        Attribute values by column. A callable receives the values copied from ``like``.
    constant : float, optional
        The alternative-specific constant, relative to the base alternative and on the scale of
        ``summary()``.
    nest : label, optional
        The name of the alternative's nest, or ``"alone"`` for no nest.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> result = cz.MNL("alt + time + cost").estimate(data)
    >>> express = cz.NewAlternative(like="bus", attributes={"time": 28, "cost": 3})
    >>> list(result.scenario(add={"express": express}, draws=20).shares.index)
    ['bus', 'car', 'rail', 'express']
    """

    like: Any = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    constant: float | None = None
    nest: Any = None


def parse_new_alternatives(add: Mapping[Any, Any] | None) -> dict[Any, NewAlternative]:
    """Validate `add`, and convert each value that is a label to `NewAlternative(like=label)`."""
    add = add or {}
    if not isinstance(add, Mapping) or any(isinstance(value, Mapping) for value in add.values()):
        raise TypeError(
            "add= must be a dict such as "
            "{'express': cz.NewAlternative(like='bus', attributes={...})}."
        )
    return {
        label: value if isinstance(value, NewAlternative) else NewAlternative(like=value)
        for label, value in add.items()
    }


def build_market_data(
    problem: Problem, user_data: ChoiceData | TableLike | None, weight_column: str | None
) -> ChoiceData:
    """Convert `user_data`, by default the fitted data, to choice data without responses.

    A plain table must use the fitted data's column names.
    """
    data = problem.data if user_data is None else user_data
    if not isinstance(data, ChoiceData):
        data = _read_market_table(problem, read_table(data), weight_column)
        check_outside_is_unambiguous(problem, data)
    if user_data is not None:
        check_binary_columns(problem, data, get_required_columns(problem))

    roles = replace(data.tasks.roles, choice=None, worst=None, ranked=False)
    return replace(data, tasks=replace(data.tasks, roles=roles, chosen=None, later_responses=None))


def _read_market_table(
    problem: Problem, table: pd.DataFrame, weight_column: str | None
) -> ChoiceData:
    """Convert a plain table with a row per alternative to choice data.

    A table without a task column is one task. If it omits person-level columns, it is repeated for
    each fitted person, with that person's values.
    """
    if problem.design.lookups is not None:
        raise TypeError(
            "A model with qualities or curves cannot read a plain table. Pass a ChoiceData that "
            "was made in the same way as the fitted data."
        )
    fitted_data = problem.data
    roles = fitted_data.tasks.roles
    if roles.alt not in table and "alt" not in table:
        raise ValueError(
            f"The market needs a column {roles.alt!r} that names its alternatives, but has "
            f"{format_values(table.columns, 20)}. Give it a row for each alternative. Read a wide "
            "table with ChoiceData.from_wide(choice=None)."
        )
    table = table if roles.alt in table else table.rename(columns={"alt": roles.alt})

    person_column = roles.person or roles.task
    missing_columns = [
        name
        for name in [*get_required_columns(problem), weight_column]
        if name and name not in table
    ]
    if missing_columns and person_column not in table:
        try:
            person_table = build_person_data([*dict.fromkeys(missing_columns)], fitted_data).table
        except ValueError:
            raise ValueError(
                f"The market lacks {format_values(missing_columns)}. Add each column that "
                "describes alternatives. Those that describe persons come from the fitted data."
            ) from None
        if roles.weight not in (None, weight_column):
            person_table[roles.weight] = compute_population_weights(problem, None)
        row_count = len(person_table) * len(table)
        validate_table_size(row_count, table.shape[1], "That market, for each person,")
        table = table.drop(columns=list(person_table), errors="ignore")
        table = person_table.merge(table, how="cross")

    table = table.assign(**{name: 0 for name in roles.task_keys if name not in table})
    if roles.task is None:
        return ChoiceData.from_picks(
            table, person=str(person_column), item=roles.alt, observed=False
        )

    optional_roles = {
        role: name for role in ("available", "weight") if (name := getattr(roles, role)) in table
    }
    key_roles: dict[str, Any] = {"alt": roles.alt, "task": roles.task, "person": roles.person}
    outside_label = roles.outside
    attribute_columns = [
        name
        for name in get_required_columns(problem)
        if name in table
        and name not in problem.encoder.grouping_columns
        and not is_chooser_level(fitted_data, name)
    ]
    outside_rows = table[attribute_columns][
        get_label_indices(table[roles.alt], [outside_label]) == 0
    ]
    if outside_label is not None and outside_rows.select_dtypes("number").fillna(0).any(axis=None):
        raise ValueError(
            f"In the fitted data {format_values([outside_label])} is the outside option, but the "
            "market gives it attributes. Give that product another label."
        )
    return ChoiceData.from_long(
        table, choice=None, outside=outside_label, **key_roles, **optional_roles
    )


def get_alternative_mask(labels: Any, data: ChoiceData, argument_name: str) -> BoolArray:
    """Convert one label, or several, to a mask over the alternatives of `data`."""
    labels = [labels] if isinstance(labels, str) or not isinstance(labels, Iterable) else [*labels]
    tasks = data.tasks
    alt_indices = get_label_indices(labels, tasks.alts)
    for label, alt_index in zip(labels, alt_indices, strict=True):
        if alt_index < 0:
            raise make_unknown_name_error("alternative", label, tasks.alts, argument_name)
        if alt_index == 0 and tasks.roles.outside is not None:
            raise ValueError(f"{argument_name} names the outside option, which cannot be changed.")
    return np.isin(np.arange(len(tasks.alts)), alt_indices)


def _get_row_mask(alt_mask: BoolArray, data: ChoiceData) -> BoolArray:
    """Expand a mask by alternative to the rows of `data.table`, including unavailable rows."""
    codes, labels = pd.factorize(data.table[data.tasks.roles.alt])
    return alt_mask[get_label_indices(labels, data.tasks.alts)][codes]


def with_column_values(
    data: ChoiceData, name: str, value: Any, alt_mask: BoolArray | None = None
) -> ChoiceData:
    """Return `data` with column `name` replaced for the alternatives in `alt_mask`, or for all.

    `value` is a scalar, an array by selected row, or a function of the old values.
    """
    is_in_catalog = data.catalogue is not None and name in data.catalogue
    frame = data.catalogue if is_in_catalog and data.catalogue is not None else data.table
    if name not in frame:
        raise make_unknown_name_error("column", name, data.attributes, "the market")

    column = frame[name]
    row_mask = np.ones(len(frame), bool)
    if alt_mask is not None:
        row_mask = alt_mask if is_in_catalog else _get_row_mask(alt_mask, data)

    value = value(column[row_mask]) if callable(value) else value
    if isinstance(value, pd.Series) and not value.index.equals(column.index[row_mask]):
        raise ValueError(
            f"The new values of {name!r} do not line up with the market's rows. Give a dict by "
            "alternative, or a function of the old values."
        )
    new_values = np.asarray(value)
    if new_values.shape not in ((), (row_mask.sum(),)):
        raise ValueError(
            f"Column {name!r} needs one new value, or {row_mask.sum():,}, not {new_values.size:,}."
        )

    is_numeric = is_numeric_dtype(column) and new_values.dtype.kind in "biuf"
    values = column.to_numpy(float if is_numeric else object, copy=True, na_value=np.nan)
    values[row_mask] = new_values
    frame = frame.copy(deep=False)
    frame[name] = values
    return replace(data, catalogue=frame) if is_in_catalog else replace(data, table=frame)


def apply_changes(
    problem: Problem,
    data: ChoiceData,
    change: ColumnChanges,
    argument_name: str,
    new_alternatives: Mapping[Any, NewAlternative],
) -> ChoiceData:
    """Return `data` with `change` applied.

    A value that names no alternative skips those to which its column does not apply.
    """
    if not isinstance(change, Mapping):
        raise TypeError(
            f"{argument_name} must be a dict by column, such as {{'cost': {{'bus': 2.5}}}}."
        )

    original_data = data
    for name, value in change.items():
        if name not in get_required_columns(problem):
            raise make_unknown_name_error(
                "attribute of the model", name, get_required_columns(problem), argument_name
            )
        if (
            isinstance(value, pd.Series)
            and (get_label_indices(value.index, data.tasks.alts) >= 0).all()
        ):
            value = value.to_dict()

        if isinstance(value, Mapping):
            for label, alt_value in value.items():
                alt_mask = get_alternative_mask([label], data, f"{argument_name}[{name!r}]")
                data = with_column_values(data, name, alt_value, alt_mask)
        else:
            template_labels = get_template_labels(new_alternatives)
            alt_mask = get_applicable_mask(problem, data, name, template_labels)
            is_chooser_column = is_chooser_level(problem.data, name)
            data = with_column_values(data, name, value, None if is_chooser_column else alt_mask)

    check_binary_columns(problem, data, list(change))
    other_remedy = f", or set it in {argument_name} too"
    for name in change:
        check_derived_columns_for_change(problem, original_data, data, name, change, other_remedy)
    return data


def get_template_labels(new_alternatives: Mapping[Any, NewAlternative]) -> dict[Any, Any]:
    """Map each new alternative that has a `like` to the label of that fitted alternative."""
    return {
        label: alternative.like
        for label, alternative in new_alternatives.items()
        if alternative.like is not None
    }


def remove_alternatives(data: ChoiceData, labels: Any) -> ChoiceData:
    """Return `data` without the alternatives in `labels`."""
    tasks = data.tasks
    is_removed = get_alternative_mask(labels, data, "remove=")
    remaining_counts = np.add.reduceat(~is_removed[tasks.alt], tasks.task_offsets[:-1])
    if not remaining_counts.any() or (not tasks.is_binary and not remaining_counts.all()):
        empty_task_rows = tasks.rows[tasks.task_offsets[:-1][remaining_counts == 0]]
        location = tasks.roles.make_task_formatter(data.table)(empty_task_rows)
        raise ValueError(
            f"remove= leaves nothing available in {location}. Remove fewer alternatives."
        )

    table = data.table[~_get_row_mask(is_removed, data)].reset_index(drop=True)
    return ChoiceData.from_prepared_table(table, data.catalogue, tasks.roles)


def add_alternative(
    problem: Problem, data: ChoiceData, label: Any, alternative: NewAlternative
) -> ChoiceData:
    """Return `data` with a new alternative in the tasks that offer its `like`, or in all tasks.

    If `label` is in `data` already, only its attributes are set.
    """
    roles = data.tasks.roles
    argument_name = f"add[{label!r}]"
    catalog = data.catalogue
    if get_label_indices([label], data.tasks.alts)[0] < 0:
        if alternative.like is not None:
            is_template = get_alternative_mask([alternative.like], data, argument_name)
            new_rows = data.table[_get_row_mask(is_template, data)]
            if catalog is not None:
                catalog_row = catalog[is_template].set_axis(pd.Index([label], name=roles.alt))
                catalog = pd.concat([catalog, catalog_row])
        elif data.tasks.is_binary:
            raise ValueError(
                f"With binary choices, {argument_name} needs like=, an item that is shown to the "
                "same persons."
            )
        else:
            new_rows = extract_task_rows(data.table, roles)
            missing_columns = [
                name
                for name in get_required_columns(problem)
                if name not in new_rows and name not in alternative.attributes
            ]
            if missing_columns:
                raise ValueError(
                    f"{argument_name} lacks the attributes {format_values(missing_columns)}. Add "
                    "them, or like=."
                )
        table = pd.concat([data.table, new_rows.assign(**{roles.alt: label})], ignore_index=True)
        data = ChoiceData.from_prepared_table(table, catalog, roles)

    change = {name: {label: value} for name, value in alternative.attributes.items()}
    return apply_changes(problem, data, change, argument_name, {})
