"""Sample alternatives for choices from one large catalog, which every task offers in full."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from choicezoo.data.formats.binary import index_catalog, select_catalog_rows
from choicezoo.data.sampled import stratified_sampling
from choicezoo.data.sampled.source import (
    CHOSEN_COLUMN,
    AlternativeSource,
    make_categorical,
    take_columns,
    validate_reserved_columns,
)
from choicezoo.data.sampled.stratified_sampling import STRATUM_SIZE_COLUMN, StratifiedSample
from choicezoo.data.task_index import ColumnRoles
from choicezoo.data.validation import parse_weights, validate_no_blanks, validate_role_columns
from choicezoo.data.weights import WeightType
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class CatalogSource(AlternativeSource):
    """The input of `ChoiceData.from_catalogue`. The string fields are column names."""

    choices: pd.DataFrame  # one row per task
    items: pd.DataFrame  # one row per item, with its key as a column
    item: str  # in both tables
    person: str | None
    weight: str | None
    importance: str | None = None  # in `items`: the weights that balance the strata
    weight_type: WeightType | None = None
    # The public argument that sets `item`, for error messages.
    item_argument_name: ClassVar[str] = "item"

    @property
    def task_column(self) -> str:
        """The name of the task id column."""
        return "task"

    @property
    def generated_columns(self) -> list[str]:
        """The columns that the long table adds."""
        return [CHOSEN_COLUMN, STRATUM_SIZE_COLUMN]

    @property
    def _dropped_columns(self) -> list[str]:
        """The columns of `choices` that are not copied to the long table."""
        return [self.item]

    def validate_tables(self, observed: bool) -> Self:
        """Validate both tables, and return a copy whose `choices` has a task id column."""
        choices = self.choices
        choice_column = self.item if observed else None
        validate_role_columns(
            choices,
            **{self.item_argument_name: choice_column},
            person=self.person,
            weight=self.weight,
        )
        validate_reserved_columns(self.generated_columns, choices, "the choices")
        validate_reserved_columns(
            [*self.generated_columns, self.task_column], self.items, "the catalog"
        )
        copied_columns = [name for name in choices if name not in self._dropped_columns]
        index_catalog(self.items, self.item, copied_columns)
        if len(self.items) < 2:
            raise ValueError("The catalog needs two or more rows to choose from.")

        if self.task_column not in choices:
            choices = choices.assign(**{self.task_column: np.arange(len(choices))})
        for name in filter(None, [self.task_column, self.person, choice_column]):
            validate_no_blanks(choices[name])
        duplicate_rows = np.flatnonzero(choices.duplicated(self.roles.task_keys))
        if len(duplicate_rows):
            raise ValueError(
                f"Column {self.task_column!r} identifies tasks, but repeats in "
                f"{self.roles.make_task_formatter(choices)(duplicate_rows)}. Rename the column."
            )
        return replace(self, choices=choices)

    @property
    def roles(self) -> ColumnRoles:
        return ColumnRoles(
            CHOSEN_COLUMN,
            self.item,
            self.task_column,
            self.person,
            weight=self.weight,
            stands_for=STRATUM_SIZE_COLUMN,
            weight_type=self.weight_type,
        )

    @cached_property
    def catalog(self) -> pd.DataFrame:
        return self.items.set_index(self.item)

    @cached_property
    def _task_ids(self) -> pd.MultiIndex:
        return pd.MultiIndex.from_frame(self.choices[self.roles.task_keys])

    def get_task_indices(self, rows: pd.DataFrame) -> IntArray:
        return self._task_ids.get_indexer(pd.MultiIndex.from_frame(rows[self.roles.task_keys]))

    def get_choice_set_sizes(self, task_indices: IntArray) -> IntArray:
        return np.full(len(task_indices), len(self.items))

    def sample_long_table(
        self,
        task_indices: IntArray,
        chosen_labels: pd.Index | None,
        sample_size: int,
        rng: np.random.Generator,
    ) -> pd.DataFrame:
        chosen_items = None
        if chosen_labels is not None:
            codes, labels = pd.factorize(chosen_labels)
            select_catalog_rows(self.catalog, labels)  # raises for an unknown item
            chosen_items = get_label_indices(labels, self.catalog.index)[codes]
        sample, row_item, extra_columns = self._sample_items(
            task_indices, chosen_items, sample_size, rng
        )

        row_task = task_indices[offsets_to_group_indices(sample.task_offsets)]
        columns = take_columns(self.choices, row_task, {*self._dropped_columns} & {*self.choices})
        columns[self.item] = make_categorical(row_item, self.catalog.index)
        if chosen_labels is not None:
            columns[CHOSEN_COLUMN] = sample.is_chosen
        return pd.DataFrame(
            columns | extra_columns | {STRATUM_SIZE_COLUMN: sample.stratum_size}, copy=False
        )

    def _sample_items(
        self,
        task_indices: IntArray,
        chosen_items: IntArray | None,
        sample_size: int,
        rng: np.random.Generator,
    ) -> tuple[StratifiedSample, IntArray, dict[Any, Any]]:
        """Return the sample, each row's index into `items`, and any extra long-table columns."""
        item_weights: FloatArray = np.ones(len(self.items))
        if self.importance is not None:
            validate_role_columns(self.items, importance=self.importance)
            item_weights = parse_weights(
                self.items[self.importance],
                lambda indices: format_values(self.catalog.index[indices]),
            )

        # All tasks share one order: by descending weight, with ties broken at random.
        item_order = np.lexsort((rng.random(len(item_weights)), -item_weights))
        shared_edges = stratified_sampling.make_equal_weight_strata(
            item_weights[item_order], sample_size
        )
        edges = np.broadcast_to(shared_edges, (len(task_indices), sample_size + 1))
        chosen_positions = None if chosen_items is None else np.argsort(item_order)[chosen_items]
        sample = stratified_sampling.draw_stratified_sample(edges, chosen_positions, rng)
        return sample, item_order[sample.position], {}
