"""Evaluate a formula on a data frame with Formulaic, in chunks of rows that bound the memory."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS, C, stateful_transform
from formulaic.utils.code import format_expr
from pandas.api.types import is_numeric_dtype
from scipy.sparse import csr_array

from choicezoo.design import formula
from choicezoo.design.expressions import alias_columns, format_term_name, restore_columns
from choicezoo.design.matrix_operations import Matrix, should_be_sparse, to_dense
from choicezoo.utils.typing import IntArray

MAX_TERMS = 2000
_CHUNK_ELEMENTS = 2_000_000  # matrix elements in one chunk of rows

# Every factor level gets a column here. `find_identified_columns` drops the reference levels.
_FORMULAIC_OPTIONS: dict[str, Any] = {
    "ensure_full_rank": False,
    "na_action": "ignore",
}


@dataclass(frozen=True, eq=False)
class ModelMatrixSpec:
    """A formula with its fitted levels and transform state, under the user's column names.

    Formulaic stores a transform's state under an alias that `cost ($)` and `cost (%)` would share.
    So the evaluation uses `aliased_spec`.

    Attributes
    ----------
    formula
        The parsed formula, with the user's column names.
    aliased_spec
        Formulaic's fitted specification, in which each quoted column has a unique identifier.
    aliases
        Maps each such identifier to its column name.
    """

    formula: SimpleFormula
    aliased_spec: ModelSpec
    aliases: dict[str, str]

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """The name of each column of the model matrix."""
        return tuple(map(format_term_name, self.aliased_spec.column_names))

    @cached_property
    def term_indices(self) -> dict[Term, list[int]]:
        """The column indices of each formula term."""
        return dict(zip(self.formula, self.aliased_spec.term_indices.values(), strict=True))

    @cached_property
    def levels(self) -> dict[Factor, list[Any]]:
        """The levels of each categorical factor."""
        encoder_states = self.aliased_spec.encoder_state
        factor_levels = {}
        for term in self.formula:
            for factor in term.factors:
                _, state = encoder_states.get(_alias_factor(factor).expr, (None, {}))
                if "categories" in state:
                    factor_levels[factor] = list(state["categories"])
        return factor_levels

    @cached_property
    def term_groups(self) -> tuple[str, ...]:
        """For each column, the name of its formula term, such as "alt" for "alt[bus]"."""
        groups: list[str] = []
        for term, column_indices in self.term_indices.items():
            factor_names = [format_term_name(factor.expr) for factor in _get_variable_factors(term)]
            group_name = ":".join(factor_names) or self.column_names[column_indices[0]]
            groups += [group_name] * len(column_indices)
        return tuple(groups)

    def find_reference_factors(self) -> list[list[Factor]]:
        """Return, for each column, the factors that are at their first level in it."""
        reference_factors = []
        for term in self.formula:
            markers = [self._mark_reference(factor) for factor in _get_variable_factors(term)]
            # A term's first factor varies fastest.
            for combination in product(*reversed(markers)):
                reference_factors.append([factor for factor in combination if factor is not None])
        return reference_factors

    def _mark_reference(self, factor: Factor) -> list[Factor | None]:
        """Return an entry per column of `factor`: itself for its first level, otherwise None."""
        if factor not in self.levels:
            return [None] * formula.get_polynomial_degree(factor)
        return [
            factor if index == 0 else None
            for index, level in enumerate(self.levels[factor])
            if not str(level).startswith("__")  # Formulaic makes no column for such a level
        ]

    def build_matrix(self, frame: pd.DataFrame, output: str = "numpy") -> Any:
        """Evaluate all columns on `frame`, in Formulaic's `output` format."""
        context = _make_context(frame, self.aliases)
        return self.aliased_spec.get_model_matrix(frame, context=context, output=output)


def count_row_entries(parsed_formula: SimpleFormula) -> int:
    """Return the number of columns that can be nonzero in one row."""
    return sum(prod(map(formula.get_polynomial_degree, term.factors)) for term in parsed_formula)


def _get_variable_factors(term: Term) -> list[Factor]:
    literal = Factor.EvalMethod.LITERAL
    return [factor for factor in term.factors if factor.eval_method is not literal]


def _alias_factor(factor: Factor) -> Factor:
    if factor.eval_method is not Factor.EvalMethod.PYTHON or "`" not in factor.expr:
        return factor
    return Factor(format_expr(alias_columns(factor.expr)[0]), eval_method="python")


def _make_context(frame: pd.DataFrame, aliases: dict[str, str]) -> dict[str, Any]:
    """Create the namespace in which Formulaic evaluates the factors."""
    transforms = {
        name: _accept_fixed_state(TRANSFORMS[name]) for name in formula.STATEFUL_TRANSFORMS
    }
    aliased_columns = {alias: frame[name] for alias, name in aliases.items()}
    return {"C": _make_categorical, **transforms} | aliased_columns


def _accept_fixed_state(transform: Callable[..., Any]) -> Any:
    """Add the keyword `fixed_state`: pairs of names and values that replace the learned state."""

    def apply_transform(*args: Any, _state: Any, fixed_state: Any = (), **kwargs: Any) -> Any:
        _state.update(fixed_state)
        return transform(*args, _state=_state, **kwargs)

    return stateful_transform(apply_transform)


def fit_model_matrix(
    parsed_formula: SimpleFormula, frame: pd.DataFrame, utility: str, is_sparse: bool = False
) -> tuple[ModelMatrixSpec, Matrix]:
    """Fit the levels and transforms to `frame`, and return them with the model matrix.

    The matrix has a column for every factor level. `utility` is the text for error messages.
    """
    aliased_formula = SimpleFormula(
        [Term(map(_alias_factor, term.factors)) for term in parsed_formula]
    )
    aliases: dict[str, str] = {}
    for term in parsed_formula:
        for factor in term.factors:
            if factor.eval_method is Factor.EvalMethod.PYTHON:
                aliases |= alias_columns(factor.expr)[1]

    def fit_spec(rows: pd.DataFrame) -> tuple[ModelMatrixSpec, Any]:
        output = "sparse" if is_sparse else "numpy"
        options = _FORMULAIC_OPTIONS | {"context": _make_context(rows, aliases), "output": output}
        model_matrix = _run_formulaic(
            lambda: aliased_formula.get_model_matrix(rows, **options), utility
        )
        return ModelMatrixSpec(parsed_formula, model_matrix.model_spec, aliases), model_matrix

    if frame.size > _CHUNK_ELEMENTS and not is_sparse:
        # One row per level determines the specification, unless a factor is computed or a transform
        # has state. The full matrix can then be built in chunks.
        explicit_factors = {
            reference.column
            for reference in formula.get_column_references(parsed_formula)
            if reference.context == "factor"
        }
        factor_columns = [
            name for name in frame if name in explicit_factors or not is_numeric_dtype(frame[name])
        ]
        first_rows = [np.flatnonzero(~frame[name].duplicated()) for name in factor_columns]
        if _is_rowwise(parsed_formula):
            spec = fit_spec(frame.iloc[np.unique(np.concatenate([[0], *first_rows]))])[0]
            if all(column is not None for _, column, _ in get_categorical_factors(spec)):
                return spec, build_model_matrix(
                    spec, frame, np.arange(len(spec.column_names)), utility
                )

    spec, model_matrix = fit_spec(frame)
    matrix = (
        _to_csr(model_matrix)
        if is_sparse
        else np.require(np.asarray(model_matrix), float, ["C", "W"])
    )
    if any(spec.aliased_spec.transform_state.values()):
        _validate_transform_state(spec, frame, matrix, utility)
    return spec, matrix


def _to_csr(matrix: Any) -> csr_array:
    return csr_array(matrix.tocsr(), dtype=float)


def _is_rowwise(parsed_formula: SimpleFormula) -> bool:
    """Return whether each row of the model matrix depends only on the same row of the data."""
    return not any(
        formula.has_stateful_transform(factor) for term in parsed_formula for factor in term.factors
    )


def build_model_matrix(
    spec: ModelMatrixSpec, frame: pd.DataFrame, column_indices: IntArray, utility: str
) -> Matrix:
    """Evaluate the columns `column_indices` of a fitted `spec` on `frame`."""
    if should_be_sparse(len(frame), len(spec.column_names), count_row_entries(spec.formula)):
        build_sparse_matrix = partial(spec.build_matrix, frame, "sparse")
        return _to_csr(_run_formulaic(build_sparse_matrix, utility))[:, column_indices]

    matrix = np.empty((len(frame), len(column_indices)))
    rows_per_chunk = _CHUNK_ELEMENTS // max(len(spec.column_names), 1)
    for start in range(0, len(frame), rows_per_chunk):
        stop = start + rows_per_chunk
        frame_chunk = frame.iloc[start:stop].reset_index(drop=True)
        matrix_chunk = _run_formulaic(partial(spec.build_matrix, frame_chunk), utility)
        matrix[start:stop] = np.asarray(matrix_chunk, float)[:, column_indices]
    return matrix


def select_columns_in_place(matrix: Matrix, column_indices: IntArray) -> Matrix:
    """Return the columns `column_indices`, overwriting a dense `matrix` to reuse its buffer."""
    if isinstance(matrix, csr_array):
        return matrix[:, column_indices]

    matrix = np.ascontiguousarray(matrix)
    row_count = len(matrix)
    column_count = len(column_indices)
    compacted = matrix.reshape(-1)[: row_count * column_count].reshape(row_count, column_count)
    rows_per_chunk = _CHUNK_ELEMENTS // max(matrix.shape[1], 1)
    for start in range(0, row_count, rows_per_chunk):
        stop = start + rows_per_chunk
        compacted[start:stop] = matrix[start:stop, column_indices]

    # A view keeps the entire buffer alive, so copy if at least half of it is unused.
    return compacted if 2 * compacted.size > matrix.size else compacted.copy()


def _make_categorical(values: Any, *, levels: Any = None) -> Any:
    """Call Formulaic's `C`, labeling an integer 2 whether the table stores 2 or 2.0."""
    values = pd.Series(np.asarray(values) if isinstance(values, np.ndarray) else values)
    if values.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(np.int64)

    level_count = values.nunique()
    if level_count > MAX_TERMS:
        raise FormulaicError(
            f"A factor has {level_count:,} levels, and the limit is {MAX_TERMS:,}."
        )
    return C(values, levels=levels)


def get_factor_column(factor: Factor) -> str | None:
    """Return the column that `factor` reads untransformed, as `x` and `C(x)` do, or None."""
    references = formula.get_factor_references(factor)
    is_direct = factor.eval_method is Factor.EvalMethod.LOOKUP or factor.expr.startswith("C(")
    if is_direct and references[0].context in ("alone", "factor"):
        return references[0].column
    return None


def get_categorical_factors(spec: ModelMatrixSpec) -> list[tuple[str, str | None, list[Any]]]:
    """Return the expression, column (None if computed) and levels of each categorical factor."""
    return [
        (factor.expr, get_factor_column(factor), levels) for factor, levels in spec.levels.items()
    ]


def _validate_transform_state(
    spec: ModelMatrixSpec, frame: pd.DataFrame, matrix: Matrix, utility: str
) -> None:
    """Verify that `spec` reproduces `matrix` on a subset of the rows.

    Formulaic does not store the state of a transform whose call is repeated within one factor.
    """
    rows = np.unique([matrix.argmin(axis=0), matrix.argmax(axis=0)])
    rows = rows[[0, *range(len(rows))]]  # repeat one row, so that the subset has a different mean
    recomputed = _run_formulaic(lambda: spec.build_matrix(frame.iloc[rows]), utility)
    is_mismatch = ~np.isclose(np.asarray(recomputed, float), to_dense(matrix[rows])).all(axis=0)
    if is_mismatch.any():
        raise ValueError(
            f"Term {spec.column_names[is_mismatch.argmax()]!r} would be centered again on new "
            "data. Call center, scale or poly once in it, or compute it as a column beforehand."
        )


def _run_formulaic(build_matrix: Callable[[], Any], utility: str) -> Any:
    """Call `build_matrix`, and raise Formulaic's errors and level mismatches as `ValueError`."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            return build_matrix()
    except DataMismatchWarning as error:
        raise ValueError(
            f"A factor of the utility {utility!r} has a level that levels= or the fitted data "
            f"lack. Use known levels. {str(error).split('. They')[0]}."
        ) from None
    except (FormulaicError, TypeError) as error:
        raise ValueError(
            f"Cannot evaluate the utility {utility!r} on these data. Check that its arithmetic "
            "uses only numeric columns, and that any text-valued expression is wrapped in C(). "
            f"{restore_columns(str(error))}"
        ) from None
