"""Resolve the persons and candidate items of `recommend`, and encode their pairs as tasks."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.read_table import read_table
from choicezoo.data.validation import validate_no_blanks
from choicezoo.design.design_matrix import DesignMatrix, PersonCovariates
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values, get_label_indices, normalize_label
from choicezoo.utils.typing import IntArray

type _Entity = Literal["person", "item"]


@dataclass(frozen=True, eq=False)
class CandidateGrid:
    """The Cartesian product of a set of persons and a set of candidate items.

    Attributes
    ----------
    problem : Problem
        The model bound to its training data.
    persons, items : pandas.DataFrame
        The columns that the model uses, indexed by id. Each index is named after its id column
        in the training data.
    supplied_items : pandas.DataFrame
        All the columns of the argument `items`, indexed like `items`.
    """

    problem: Problem
    persons: pd.DataFrame
    items: pd.DataFrame
    supplied_items: pd.DataFrame

    @classmethod
    def from_arguments(
        cls, problem: Problem, datasets: list[ChoiceData], persons: Any, items: Any
    ) -> Self:
        """Build the grid from the `persons` and `items` arguments of `recommend`.

        Each column is read from those arguments if they have it, and otherwise from the first of
        `datasets` that has a value for the id.
        """
        roles = problem.data.tasks.roles
        tables: dict[_Entity, pd.DataFrame] = {
            "person": _parse_ids(persons, str(roles.person), "persons=", problem.design.persons),
            "item": _parse_ids(items, roles.alt, "items=", problem.design.alts),
        }
        column_names = dict.fromkeys(
            [*problem.encoder.required_columns, *problem.encoder.person_covariate_columns]
        )

        columns: dict[_Entity, dict[str, Any]] = {"person": {}, "item": {}}
        entity: _Entity | None
        for name in column_names:
            if name in ("alt", roles.alt, roles.person):
                entity = "person" if name == roles.person else "item"
                ids = tables[entity].index
                columns[entity][str(ids.name)] = ids.array
                continue

            entity = _infer_column_entity(name, problem.data)
            supplied_entities = [key for key, table in tables.items() if name in table]
            if supplied_entities:
                if entity not in supplied_entities:
                    entity = supplied_entities[-1]
                columns[entity][name] = tables[entity][name].array
            elif entity is None:
                raise ValueError(
                    f"The utility uses {name!r}, which varies between responses, so its value for "
                    "an unseen item is unknown. Supply it as a column of items= or persons=, or "
                    "call predict on a table of person-item pairs."
                )
            else:
                columns[entity][name] = _look_up_column(
                    name, entity, tables[entity].index, datasets
                )

        return cls(
            problem,
            persons=pd.DataFrame(columns["person"], tables["person"].index),
            items=pd.DataFrame(columns["item"], tables["item"].index),
            supplied_items=tables["item"],
        )

    def build_design(
        self, person_indices: IntArray, item_indices: IntArray
    ) -> tuple[DesignMatrix, IntArray]:
        """Return the design matrix of person-item pairs, and the pair index of each of its tasks.

        Both arguments have one element per pair.
        """
        person_column = str(self.persons.index.name)
        item_column = str(self.items.index.name)

        # Unless the model uses an id column, indices replace the ids, because they are faster.
        table = self.persons.iloc[person_indices].reset_index(drop=True)
        if person_column not in table:
            table[person_column] = person_indices
        catalog = self.items.reset_index(drop=True)
        if item_column not in catalog:
            catalog[item_column] = np.arange(len(catalog))
        table[item_column] = catalog[item_column].array[item_indices]

        data = ChoiceData.from_picks(
            table, person=person_column, item=item_column, items=catalog, observed=False
        )
        return self.problem.encoder.transform(data), data.tasks.rows

    def build_person_covariates(self, person_indices: IntArray) -> PersonCovariates:
        """Return the encoded covariates of `person_indices`, in that order."""
        design, pair_indices = self.build_design(person_indices, np.zeros_like(person_indices))
        return design.person_covariates.select_persons(np.argsort(pair_indices))

    def build_seen_mask(self, datasets: list[ChoiceData], include_negative: bool) -> csr_array:
        """Mark the (person, item) pairs with a positive response, or any if `include_negative`."""
        shape = len(self.persons), len(self.items)
        seen_mask = csr_array(shape, dtype=bool)
        for data in datasets:
            tasks = data.tasks
            person_indices = get_label_indices(tasks.persons, self.persons.index)[tasks.person]
            item_indices = get_label_indices(tasks.alts, self.items.index)[tasks.alt]
            is_seen = (person_indices >= 0) & (item_indices >= 0)
            if not include_negative:
                is_seen &= tasks.chosen == 0  # 0 encodes a positive response

            coordinates = person_indices[is_seen], item_indices[is_seen]
            seen_mask += csr_array((is_seen[is_seen], coordinates), shape)
        return seen_mask


def _parse_ids(
    value: Any, id_column: str, argument_name: str, default_ids: pd.Index
) -> pd.DataFrame:
    """Convert a table, a path, an iterable of ids, one id or None to a table indexed by id."""
    is_catalog_path = argument_name == "items=" and isinstance(value, str)
    if isinstance(value, pd.DataFrame | PathLike) or is_catalog_path:
        table = read_table(value)
        if id_column not in table:
            raise ValueError(
                f"{argument_name} needs the column {id_column!r} as its key, but has "
                f"{format_values(table.columns, 20)}. Rename its id column to {id_column!r}, as in "
                "the training data."
            )
    else:
        ids: pd.Index | list[Any]
        if value is None:
            ids = default_ids
        elif isinstance(value, str) or not isinstance(value, Iterable):
            ids = [value]
        else:
            ids = list(value)
        if not len(ids):
            raise ValueError(
                f"{argument_name} is empty. Omit it to use the ids in the training data."
            )
        table = pd.DataFrame({id_column: ids})

    validate_no_blanks(table[id_column])
    is_duplicate = table[id_column].astype(object).map(normalize_label).duplicated()
    if is_duplicate.any():
        duplicates = table[id_column][is_duplicate].unique()
        raise ValueError(f"{argument_name} repeats {format_values(duplicates)}. List each once.")
    return table.set_index(id_column)


def get_values_by_id(name: str, entity: _Entity, data: ChoiceData) -> pd.Series | None:
    """Return the column `name` indexed by `entity` id, or None unless it has one value per id."""
    if data.catalogue is not None and name in data.catalogue:
        return data.catalogue[name] if entity == "item" else None
    if name not in data.table:
        return None

    tasks = data.tasks
    group_indices = tasks.person if entity == "person" else tasks.alt
    ids = tasks.persons if entity == "person" else tasks.alts
    column = data.table[name].iloc[tasks.rows]
    _, first_rows, row_group = np.unique(group_indices, return_index=True, return_inverse=True)
    codes = pd.factorize(column)[0]
    is_constant_within_id = (codes == codes[first_rows][row_group]).all()
    return (
        column.iloc[first_rows].set_axis(ids[group_indices[first_rows]])
        if is_constant_within_id
        else None
    )


def _infer_column_entity(name: str, data: ChoiceData) -> _Entity | None:
    """Return whether the column `name` describes the person or the item, or None if neither.

    If it is constant within both, the entity with fewer ids is returned.
    """
    id_counts: dict[_Entity, int] = {}
    entities: tuple[_Entity, ...] = ("item", "person")
    for entity in entities:
        values = get_values_by_id(name, entity, data)
        if values is None:
            continue
        # Any column is trivially constant within ids that never repeat, so those do not count.
        if name not in data.table or len(values) < len(data.table):
            id_counts[entity] = len(values)
    return min(id_counts, key=id_counts.__getitem__, default=None)


def _look_up_column(name: str, entity: _Entity, ids: pd.Index, datasets: list[ChoiceData]) -> Any:
    """Return the column `name` for `ids`, each from the first of `datasets` that has its value."""
    # `get_label_indices` returns the last occurrence of a repeated id, so the order is reversed.
    columns = [get_values_by_id(name, entity, data) for data in reversed(datasets)]
    values = pd.concat([column for column in columns if column is not None])

    indices = get_label_indices(ids, values.index)
    is_missing = indices < 0
    if is_missing.any():
        raise ValueError(
            f"The model uses {name!r}, which is unknown for the {entity} "
            f"{format_values(ids[is_missing])}. Pass {entity}s= as a table with the columns "
            f"{ids.name!r} and {name!r}."
        )
    return values.array[indices]
