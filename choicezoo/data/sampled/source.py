"""The interface from which sampled data regenerate their choice sets, and shared helpers."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from choicezoo.data.task_index import ColumnRoles
from choicezoo.utils.labels import format_values
from choicezoo.utils.typing import FloatArray, IntArray

CHOSEN_COLUMN = "chosen"


@dataclass(frozen=True, eq=False)
class AlternativeSource(ABC):
    """The input of sampled data, from which any sample of alternatives can be drawn.

    The fields of a subclass must be DataFrames and plain values, which a saved result stores
    unchanged. Task indices refer to the source, and stay valid when the data are split.
    """

    # The columns that predictive checks bin by default.
    predictive_check_columns: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def roles(self) -> ColumnRoles:
        """The column roles of the long table."""

    @property
    @abstractmethod
    def catalog(self) -> pd.DataFrame | None:
        """The item attributes, indexed by item."""

    @abstractmethod
    def get_task_indices(self, rows: pd.DataFrame) -> IntArray:
        """Return the task index of each of these rows of the long table."""

    @abstractmethod
    def get_choice_set_sizes(self, task_indices: IntArray) -> IntArray:
        """Return the size of each task's full choice set."""

    @abstractmethod
    def sample_long_table(
        self,
        task_indices: IntArray,
        chosen_labels: pd.Index | None,
        sample_size: int,
        rng: np.random.Generator,
    ) -> pd.DataFrame:
        """Sample up to `sample_size` alternatives per task, and return them as a long table."""

    def get_task_times(self, task_indices: IntArray) -> FloatArray | None:
        """Return each task's time if later tasks depend on earlier choices, and otherwise None."""
        return None


def validate_reserved_columns(
    reserved_names: Iterable[str], table: pd.DataFrame, table_description: str
) -> None:
    """Raise `ValueError` if `table` has a column with a name that the long table needs."""
    if conflicting_names := [name for name in reserved_names if name in table]:
        raise ValueError(
            f"The long form needs the name {format_values(conflicting_names)}. Rename that column "
            f"of {table_description}."
        )


def make_categorical(codes: IntArray, labels: pd.Index) -> pd.Categorical:
    """Return `labels[codes]` as a Categorical, which takes at most four bytes per row."""
    return pd.Categorical.from_codes(codes, labels.rename(None), validate=False)


def take_columns(
    table: pd.DataFrame, row_indices: IntArray, excluded_columns: Iterable[Hashable]
) -> dict[Hashable, Any]:
    """Return the columns of `table`, other than `excluded_columns`, at `row_indices`."""
    return {
        name: column.array.take(row_indices)
        for name, column in table.drop(columns=[*excluded_columns]).items()
    }
