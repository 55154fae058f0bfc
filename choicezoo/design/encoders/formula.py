"""Encode choice data as a design matrix with exactly the formula's identified terms."""

from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.parser.types import Factor
from pandas.api.types import is_numeric_dtype
from scipy.sparse import coo_array, csr_array

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.validation import validate_table_size
from choicezoo.design import formula, matrix_operations
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.formula_inputs import FormulaInputs, parse_formula
from choicezoo.design.identification import find_identified_columns
from choicezoo.design.model_matrix import (
    MAX_TERMS,
    ModelMatrixSpec,
    build_model_matrix,
    count_row_entries,
    fit_model_matrix,
    get_categorical_factors,
    get_factor_column,
    select_columns_in_place,
)
from choicezoo.utils.labels import get_label_indices, make_unknown_name_error
from choicezoo.utils.typing import IntArray

if TYPE_CHECKING:
    from choicezoo.design.encoders.groups import GroupEncoder

# Columns with a higher rank are dropped first, so the base alternative is dropped in preference to
# any other reference level.
_BASE_ALTERNATIVE_RANK = 100
_REFERENCE_LEVEL_RANK = 1


@dataclass(frozen=True, eq=False)
class FormulaEncoder:
    """The state that a utility formula learns from training data, for reuse on new data.

    Attributes
    ----------
    utility
        The formula text, without its group terms.
    spec
        The parsed formula with its factor levels and transform state.
    column_indices : (term,)
        The columns of `spec` that are terms of the design matrix.
    alts
        The labels of the inside alternatives, with the base alternative first.
    is_binary
        Whether the training data were binary choices.
    numeric_columns
        The data columns that were read as numbers.
    reference_ranks
        For each column of `spec`, its rank for `find_identified_columns`. It is 0 for a column
        that involves no reference level.
    outside_label
        The label of the training data's outside option, or None.
    group_encoder
        The encoder of the utility's group terms, or None.
    """

    utility: str
    spec: ModelMatrixSpec
    column_indices: IntArray
    alts: pd.Index
    is_binary: bool
    numeric_columns: frozenset[str] = frozenset()
    reference_ranks: tuple[int, ...] = ()
    outside_label: Any = None
    group_encoder: GroupEncoder | None = None

    @classmethod
    def fit_transform(
        cls,
        utility: str,
        data: ChoiceData,
        base: Any,
        *,
        keep_intercept: bool = False,
        require_terms: bool = True,
    ) -> tuple[Self, DesignMatrix]:
        """Fit an encoder to `data`, and return it with the design matrix of the identified terms.

        `base` is the base alternative, or None for the first. `keep_intercept` retains the
        intercept even where it is not identified. With `require_terms`, a utility without any
        identified term raises `ValueError`.
        """
        encoder, full_design = cls.fit_transform_all_columns(utility, data, base)
        column_indices = find_identified_columns(
            full_design, encoder.spec, encoder.reference_ranks, keep_intercept, utility
        )
        if require_terms and not len(column_indices):
            raise ValueError(
                "The utility has no term that can be identified. Add an attribute or 'alt'. Group "
                "terms need one too, as in 'price + (price | store)'."
            )

        terms = tuple(full_design.terms[column] for column in column_indices)
        term_groups = tuple(full_design.term_groups[column] for column in column_indices)
        matrix = select_columns_in_place(full_design.matrix, column_indices)
        design = replace(full_design, terms=terms, term_groups=term_groups, matrix=matrix)
        vars(design)["gram"] = full_design.gram[np.ix_(column_indices, column_indices)]
        return replace(encoder, column_indices=column_indices), design

    @classmethod
    def fit_transform_all_columns(
        cls, utility: str, data: ChoiceData, base: Any = None
    ) -> tuple[Self, DesignMatrix]:
        """Fit an encoder that keeps a column for every factor level, identified or not."""
        tasks = data.tasks
        alts = tasks.alts[np.unique(tasks.alt[tasks.inside_rows])]
        if base is not None:
            if tasks.roles.outside is not None and get_label_indices([base], tasks.alts)[0] == 0:
                raise ValueError(
                    f"base= cannot be the outside option {base!r}. To measure every constant "
                    "against it, start the utility with '0 + alt'."
                )
            base_index = get_label_indices([base], alts)[0]
            if base_index < 0:
                raise make_unknown_name_error("alternative", base, alts, "base=")
            alts = alts[np.argsort(np.arange(len(alts)) != base_index, kind="stable")]

        parsed_formula, column_names = parse_formula(utility, data)
        inputs = FormulaInputs.from_data(column_names, data, alts)
        alt_aliases = ("alt", tasks.roles.alt)
        for reference in dict.fromkeys(formula.get_column_references(parsed_formula)):
            inputs.validate_reference(reference)
            names_alternative = reference.column in alt_aliases and reference.label is not None
            if names_alternative and reference.label not in tasks.alts:
                raise make_unknown_name_error(
                    "alternative", reference.label, tasks.alts, "the utility"
                )

        row_count = len(inputs.frame)
        column_count = _count_columns(parsed_formula, inputs.frame)
        entry_count = count_row_entries(parsed_formula)
        is_sparse = matrix_operations.should_be_sparse(row_count, column_count, entry_count)
        validate_table_size(row_count, entry_count if is_sparse else column_count, "The utility")

        spec, matrix = fit_model_matrix(parsed_formula, inputs.frame, utility, is_sparse)
        column_indices = np.arange(len(spec.column_names))
        design = _build_design(matrix, spec, column_indices, inputs, data)

        factor_ranks = {
            factor: (
                _BASE_ALTERNATIVE_RANK
                if get_factor_column(factor) in alt_aliases
                else _REFERENCE_LEVEL_RANK
            )
            for factor in spec.levels
        }
        reference_ranks = tuple(
            sum(factor_ranks[factor] for factor in reference_factors)
            for reference_factors in spec.find_reference_factors()
        )
        numeric_columns = frozenset(
            name for name in column_names if is_numeric_dtype(inputs.frame[name])
        )
        encoder = cls(
            utility,
            spec,
            column_indices,
            alts,
            tasks.is_binary,
            numeric_columns,
            reference_ranks,
            tasks.roles.outside,
        )
        return encoder, design

    @property
    def required_columns(self) -> list[str]:
        """The data columns that the utility reads, including those of its group terms."""
        if self.group_encoder is None:
            return self.fixed_columns
        group_columns = self.group_encoder.expression_columns + self.group_encoder.factor_columns
        return list(dict.fromkeys(self.fixed_columns + group_columns))

    @property
    def grouping_columns(self) -> list[str]:
        """The data columns that define the levels of the group terms."""
        return [] if self.group_encoder is None else self.group_encoder.factor_columns

    @property
    def fixed_columns(self) -> list[str]:
        """The data columns that the formula reads, with selectors resolved on the training data."""
        references = formula.get_column_references(self.spec.formula)
        return list(dict.fromkeys(reference.column for reference in references))

    @property
    def factor_columns(self) -> list[str]:
        """The data columns that the formula treats as categorical."""
        columns = [name for _, name, _ in get_categorical_factors(self.spec) if name is not None]
        return columns + (self.group_encoder.categorical_columns if self.group_encoder else [])

    @property
    def person_covariate_columns(self) -> list[str]:
        """The data columns that the person-level formulas read."""
        return []

    def get_term_columns(self) -> list[tuple[str, ...]]:
        """Return, for each term, the data columns from which it is computed."""
        data_columns = {
            column: tuple(
                dict.fromkeys(
                    reference.column for reference in formula.get_column_references([term])
                )
            )
            for term, column_indices in self.spec.term_indices.items()
            for column in column_indices
        }
        return [data_columns[column] for column in self.column_indices]

    def get_block_columns(self) -> list[tuple[str, ...]]:
        """Return, for each block of group effects, the data columns of the term that it varies."""
        return [] if self.group_encoder is None else self.group_encoder.get_block_columns()

    def get_state(self) -> dict[str, Any]:
        """Return the state that a saved result must store, since its data may not reproduce it."""
        return {}

    def transform(self, data: ChoiceData) -> DesignMatrix:
        """Encode `data` with the terms, factor levels and transform state of the training data."""
        if data.tasks.is_binary != self.is_binary:
            training_kind = "binary choices" if self.is_binary else "choice sets"
            new_kind = "choice sets" if self.is_binary else "binary choices"
            raise ValueError(
                f"The model was fitted to {training_kind}, so it cannot predict {new_kind}."
            )
        if (data.tasks.roles.outside is None) != (self.outside_label is None):
            raise ValueError(
                f"The model was fitted with outside={self.outside_label!r}. Pass the same outside= "
                "when reading these data."
            )

        references = formula.get_column_references(self.spec.formula)
        inputs = FormulaInputs.from_data(self.fixed_columns, data, self.alts)
        for _, column, levels in get_categorical_factors(self.spec):
            if column is not None:
                inputs.match_levels(column, levels)
        for name in sorted(self.numeric_columns):
            if not is_numeric_dtype(inputs.frame[name]):
                raise inputs.make_non_numeric_error(name)
        for reference in references:
            if reference.context == "compared":
                inputs.validate_reference(reference)

        matrix = build_model_matrix(self.spec, inputs.frame, self.column_indices, self.utility)
        design = _build_design(matrix, self.spec, self.column_indices, inputs, data)
        if self.group_encoder is None:
            return design
        return self.group_encoder.add_effects(design, data)


def _count_columns(parsed_formula: SimpleFormula, frame: pd.DataFrame) -> int:
    """Count the model matrix columns before building them: a factor of ids would exhaust memory."""

    def count_factor_columns(factor: Factor) -> int:
        columns = [
            frame[reference.column]
            for reference in formula.get_factor_references(factor)
            if reference.context != "compared"
        ]
        if (
            get_factor_column(factor)
            and formula.get_factor_references(factor)[0].context == "factor"
        ):
            return int(columns[0].nunique())
        level_counts = [column.nunique() for column in columns if not is_numeric_dtype(column)]
        return max(level_counts, default=formula.get_polynomial_degree(factor))

    column_counts = {
        str(term): prod(map(count_factor_columns, term.factors)) for term in parsed_formula
    }
    total_count = sum(column_counts.values())
    if total_count > MAX_TERMS:
        largest_term = max(column_counts, key=column_counts.__getitem__)
        raise ValueError(
            f"The utility generates {total_count:,} terms, chiefly through {largest_term!r}, and "
            f"the limit is {MAX_TERMS:,}. Merge levels, use numbers in place of a factor, or use "
            "fewer columns."
        )
    return total_count


def _validate_finite(
    matrix: matrix_operations.Matrix, terms: tuple[str, ...], inputs: FormulaInputs
) -> None:
    """Raise `ValueError`, naming one term and its tasks, if `matrix` contains inf or NaN."""
    values = matrix.data if isinstance(matrix, csr_array) else matrix
    if np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        return

    entries = coo_array(matrix)
    rows, columns = (index[~np.isfinite(entries.data)] for index in entries.coords)
    # 0 * inf is NaN in an interaction, so report an infinite term, the cause, if there is one.
    infinite_columns = entries.col[np.isinf(entries.data)]
    term_index = (infinite_columns if len(infinite_columns) else columns).min()
    raise ValueError(
        f"Term {terms[term_index]!r} is infinite or undefined in "
        f"{inputs.describe_rows(rows[columns == term_index])}. Correct those values, or change the "
        "term."
    )


def _build_design(
    matrix: matrix_operations.Matrix,
    spec: ModelMatrixSpec,
    column_indices: IntArray,
    inputs: FormulaInputs,
    data: ChoiceData,
) -> DesignMatrix:
    """Combine `matrix`, which has one row per row of `inputs.frame`, with the tasks of `data`."""
    terms = tuple(spec.column_names[column] for column in column_indices)
    unique_row_index = inputs.frame_row_index
    _validate_finite(matrix, terms, inputs)

    tasks = data.tasks
    if tasks.roles.outside is not None:
        matrix = matrix_operations.pad_with_zeros(matrix, row_count=1)
    elif isinstance(matrix, np.ndarray) and len(matrix) < len(unique_row_index):
        matrix, inverse = np.unique(matrix, axis=0, return_inverse=True)
        unique_row_index = inverse[unique_row_index]

    nonzero_count = matrix_operations.count_nonzeros_per_row(matrix)
    row_count = len(unique_row_index)
    if not tasks.is_binary and matrix_operations.should_be_sparse(
        row_count, len(terms), nonzero_count
    ):
        matrix = csr_array(matrix)  # the kernels would store a dense row for every row of each task

    offset = None
    if data.listed:
        offset = np.log(data.table[tasks.roles.stands_for].to_numpy(float)[tasks.rows])

    return DesignMatrix(
        terms=terms,
        matrix=matrix,
        unique_row_index=unique_row_index,
        alt=tasks.alt,
        alts=tasks.alts,
        task_offsets=tasks.task_offsets,
        person=tasks.person,
        persons=tasks.persons,
        chosen=tasks.chosen,
        weight=tasks.weight,
        is_binary=tasks.is_binary,
        has_outside_option=tasks.roles.outside is not None,
        later_responses=tasks.later_responses,
        has_survey_weights=tasks.has_survey_weights,
        term_groups=tuple(spec.term_groups[column] for column in column_indices),
        has_worst_response=tasks.roles.worst is not None,
        offset=offset,
    )
