"""Sample the fitted rows, for the search for functional dependencies between columns."""

from functools import cached_property
from keyword import iskeyword

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from choicezoo.postestimation.columns import relations
from choicezoo.postestimation.columns.metadata import get_required_columns
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

_BLOCK_COUNT = 200
_BLOCK_SIZE = 20  # consecutive rows, so that some share a task
_MAX_DUMMY_COUNT = 30
_MAX_NULL_EIGENVALUE = 1e-9  # of a correlation matrix
_MIN_NULL_VECTOR_LOADING = 1e-4


def quote_name(name: str) -> str:
    """Quote a column name with backticks, if a formula requires it."""
    return name if name.isidentifier() and not iskeyword(name) else f"`{name}`"


def _sample_rows(problem: Problem) -> IntArray:
    """Select blocks of consecutive inside rows with a fixed seed, or all rows of small data."""
    tasks = problem.data.tasks
    rows = np.arange(len(tasks.alt))[tasks.inside_rows]
    if len(rows) <= _BLOCK_COUNT * _BLOCK_SIZE:
        return rows
    blocks = np.random.default_rng(0).choice(len(rows) // _BLOCK_SIZE, _BLOCK_COUNT, replace=False)
    return rows[(np.sort(blocks)[:, None] * _BLOCK_SIZE + np.arange(_BLOCK_SIZE)).ravel()]


class ColumnSample:
    """A sample of the fitted rows, with both the model's columns and the unused ones.

    Attributes
    ----------
    model_columns
        The names of the columns that the model reads.
    numeric_table
        The numeric columns that are finite and not constant.
    level_counts
        The number of distinct values in each column of `numeric_table`.
    alts
        The labels of the fitted alternatives.
    alt_indices
        Each row's index into `alts`.
    reads_alt
        Whether any term reads the alternative's label.
    chooser_indices
        Each row's task or, for binary choices, its person.
    codes
        The integer codes of `model_columns`.
    columns
        Float arrays by name: `numeric_table`, and the codes of the model's other columns.
    id_codes
        The integer codes of each identifier: alternative, task keys and unused text columns.
    """

    def __init__(self, problem: Problem) -> None:
        data = problem.data
        tasks = data.tasks
        rows = _sample_rows(problem)
        frames = [data.table.iloc[tasks.rows[rows]]]
        if data.catalogue is not None:
            frames.append(data.catalogue.iloc[tasks.alt[rows]])
        table = pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)

        inputs = problem.encoder.get_term_columns() + problem.encoder.get_block_columns()
        term_columns = {name for columns in inputs for name in columns}
        self.model_columns = [
            name
            for name in get_required_columns(problem)
            if name in term_columns or name in problem.encoder.person_covariate_columns
        ]
        names = [name for name in data.attributes if isinstance(name, str)]
        names = list(dict.fromkeys([*self.model_columns, *names]))

        numeric_names = [name for name in names if is_numeric_dtype(table[name])]
        numeric_table = pd.DataFrame(
            table[numeric_names].to_numpy(float, na_value=np.nan), columns=numeric_names
        )
        is_usable = np.isfinite(numeric_table).all() & (numeric_table.max() > numeric_table.min())
        self.numeric_table = numeric_table.loc[:, is_usable]
        self.level_counts = self.numeric_table.nunique()

        self.alts = tasks.alts
        self.alt_indices = tasks.alt[rows]
        self.reads_alt = bool({"alt", tasks.roles.alt} & term_columns)
        task_indices = offsets_to_group_indices(tasks.task_offsets)[rows]
        self.chooser_indices = tasks.person[task_indices] if tasks.is_binary else task_indices

        self.codes = pd.DataFrame(
            {name: pd.factorize(table[name])[0] for name in self.model_columns}
        )
        self.columns = {
            name: column.to_numpy(float, copy=True)
            for name, column in (*self.codes.items(), *self.numeric_table.items())
        }

        text_columns = [
            name
            for name in names
            if name not in self.model_columns
            and pd.api.types.infer_dtype(table[name]) in ("string", "categorical")
        ]
        id_columns = [tasks.roles.alt, *tasks.roles.task_keys, *text_columns]
        self.id_codes = [pd.factorize(table[name])[0] for name in dict.fromkeys(id_columns)]

    @cached_property
    def tolerances(self) -> pd.Series:
        """The rounding tolerance of each model column with three or more distinct values."""
        names = [name for name in self.model_columns if self.level_counts.get(name, 0) > 2]
        values = [
            relations.compute_tolerance(self.numeric_table[name].to_numpy()) for name in names
        ]
        return pd.Series(values, names, float)

    @cached_property
    def multipliers(self) -> pd.DataFrame:
        """The candidate factors of a product, by expression: numeric columns and alt dummies."""
        labels = self.alts if len(self.alts) <= _MAX_DUMMY_COUNT else []
        dummies = {
            f"(alt == {format_values([label])})": self.alt_indices == alt_index
            for alt_index, label in enumerate(labels)
        }
        frames = [self.numeric_table.rename(columns=quote_name), pd.DataFrame(dummies, dtype=float)]
        return pd.concat(frames, axis=1)

    @cached_property
    def overlap_counts(self) -> FloatArray:
        """For each pair of `multipliers`, the number of rows in which both are nonzero."""
        is_nonzero = (self.multipliers.to_numpy() != 0).astype(np.float32)
        return np.asarray(is_nonzero.T @ is_nonzero)

    @cached_property
    def collinear_columns(self) -> list[str]:
        """The columns with three or more values that are part of an exact linear relation."""
        table = self.numeric_table.loc[:, self.level_counts > 2].drop_duplicates()
        if not 2 < table.shape[1] < len(table) - 1:
            return []
        eigenvalues, eigenvectors = np.linalg.eigh(np.corrcoef(table.to_numpy().T))
        null_space = eigenvectors[:, eigenvalues < _MAX_NULL_EIGENVALUE]
        return list(table.columns[(abs(null_space) > _MIN_NULL_VECTOR_LOADING).any(axis=1)])
