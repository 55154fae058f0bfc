"""Encode a market with the fitted encoder, including the constants and nests of new products."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design import matrix_operations
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.nesting import UNNESTED_ROUTES, Nesting
from choicezoo.postestimation.columns.applicability import get_applicable_mask, read_numeric_column
from choicezoo.postestimation.columns.derived import check_derived_columns_for_derivative
from choicezoo.postestimation.columns.metadata import get_required_columns, read_task_weights
from choicezoo.postestimation.design_rows import replace_rows
from choicezoo.postestimation.market_data import (
    NewAlternative,
    build_market_data,
    get_template_labels,
    with_column_values,
)
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import (
    format_values,
    get_label_indices,
    make_unknown_name_error,
    normalize_label,
)
from choicezoo.utils.numerics import TINY
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

# An extra last term for user-specified constants, on the scale of those in `summary()`.
USER_CONSTANT_TERM = "stated constant"
RELATIVE_STEP = 1e-6  # finite-difference step, relative to the column's magnitude
# A term that changes by more than this fraction of its magnitude over one step is discontinuous.
_DISCONTINUITY_THRESHOLD = 1e-3


@dataclass(frozen=True, eq=False)
class Market:
    """Choice tasks without responses, to be evaluated under a fitted model.

    Attributes
    ----------
    problem
        The model, bound to the fitted data.
    data
        The market's tasks, including the rows of any new alternatives.
    new_alternatives
        The declarations of the alternatives that are not in the fitted data, by label.
    population_weight
        The name of a column of survey weights, or None.
    """

    problem: Problem
    data: ChoiceData
    new_alternatives: dict[Any, NewAlternative]
    population_weight: str | None

    @classmethod
    def from_fitted_data(cls, problem: Problem) -> Self:
        return cls(problem, build_market_data(problem, None, None), {}, None)

    @cached_property
    def _new_alternatives_by_index(self) -> dict[int, NewAlternative]:
        """The validated new alternatives, by index into the market's alternatives."""
        alts = self.data.tasks.alts
        fitted_alts = self.problem.design.alts
        nesting = self.problem.likelihood.nesting
        declared_labels = list(self.new_alternatives)
        if not self.is_labeled:
            alt_indices = get_label_indices(declared_labels, alts)
            return {
                int(alt_index): alternative
                for alt_index, alternative in zip(
                    alt_indices, self.new_alternatives.values(), strict=True
                )
                if alt_index >= 0
            }

        alternatives = {}
        for alt_index in np.flatnonzero(get_label_indices(alts, fitted_alts) < 0):
            label = alts[alt_index]
            declared_index = get_label_indices([label], declared_labels)[0]
            if declared_index < 0:
                alternative = NewAlternative()
            else:
                alternative = self.new_alternatives[declared_labels[declared_index]]
            alternatives[int(alt_index)] = alternative

            like = alternative.like
            if like is not None and get_label_indices([like], fitted_alts)[0] < 0:
                raise make_unknown_name_error(
                    "fitted alternative", like, fitted_alts, f"add[{label!r}]"
                )

            missing_parameters = []
            if self._has_alt_specific_terms and alternative.constant is None:
                missing_parameters.append("constant")
            if nesting is not None and alternative.nest is None:
                missing_parameters.append("nest")
            if any(len(columns) > 1 for columns in self._alt_specific_inputs):
                missing_parameters.append("alternative-specific coefficients")
            if like is None and missing_parameters:
                raise ValueError(
                    f"The alternative {format_values([label])} is new, so the fit has no estimate "
                    f"of its {' or '.join(missing_parameters)}. Declare it in add= as a "
                    "cz.NewAlternative, with like= to copy from a fitted alternative, or with "
                    "constant= and nest=."
                )
        return alternatives

    @cached_property
    def _alt_specific_inputs(self) -> set[tuple[str, ...]]:
        """The input columns of each term or block of effects that reads the alternative's label."""
        alt_aliases = {"alt", self.problem.data.tasks.roles.alt}
        encoder = self.problem.encoder
        inputs = encoder.get_term_columns() + encoder.get_block_columns()
        return {columns for columns in inputs if alt_aliases & {*columns}}

    @property
    def _has_alt_specific_terms(self) -> bool:
        return bool(self._alt_specific_inputs)

    @property
    def is_labeled(self) -> bool:
        """Whether the model depends on the alternatives' labels, through its terms or nests."""
        return self._has_alt_specific_terms or self.problem.likelihood.nesting is not None

    @cached_property
    def nesting(self) -> Nesting | None:
        """The fitted nesting structure, extended with the new alternatives."""
        nesting = self.problem.likelihood.nesting
        for alt_index, alternative in self._new_alternatives_by_index.items():
            label = self.data.tasks.alts[alt_index]
            nest = alternative.nest
            if nesting is None:
                if nest not in (None, "alone"):
                    raise ValueError(f"add[{label!r}] names a nest, but this model has none.")
            elif nest is None:
                memberships = nesting.routes_by_alternative.get(
                    normalize_label(alternative.like), UNNESTED_ROUTES
                )
                nesting = nesting.with_routes(label, memberships)
            else:
                nest_index = get_label_indices([nest], nesting.names)[0]
                if nest_index < 0 and nest != "alone":
                    raise make_unknown_name_error(
                        "nest", nest, [*nesting.names, "alone"], f"add[{label!r}]"
                    )
                nesting = nesting.with_routes(label, ((int(nest_index), -1),))
        return nesting

    @cached_property
    def design(self) -> DesignMatrix:
        """The design matrix, whose weights are the tasks' weights in a market share."""
        tasks = self.data.tasks
        encoder = self.problem.encoder
        new_alternatives = self._new_alternatives_by_index

        # A new alternative is encoded under the label of its `like`, or of the base alternative.
        encoded_labels = list(tasks.alts)
        if self._has_alt_specific_terms:
            for alt_index, alternative in new_alternatives.items():
                like = alternative.like
                encoded_labels[alt_index] = encoder.alts[0] if like is None else like
        encoded_tasks = tasks
        if new_alternatives:
            encoded_tasks = replace(tasks, alts=pd.Index(encoded_labels, dtype=object))
        encoded_data = replace(self.data, tasks=encoded_tasks)
        design = encoder.transform(encoded_data)
        if new_alternatives and encoder.group_encoder:  # in (1 | item), it is still a new level
            design = encoder.group_encoder.add_effects(design, encoded_data, self.data)
        design = replace(design, alts=tasks.alts, weight=self.task_weights)

        constants = {
            alt_index: alternative.constant
            for alt_index, alternative in new_alternatives.items()
            if alternative.constant is not None
        }
        return self._with_constants(design, constants) if constants else design

    def _with_constants(self, design: DesignMatrix, constants: dict[int, Any]) -> DesignMatrix:
        """Append a term that replaces the fitted constant of each alternative in `constants`."""
        values = constants.values()
        if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
            raise ValueError(f"constant= must be a number, not {format_values(values)}.")

        constant_terms = [
            term_index
            for term_index, columns in enumerate(self.problem.encoder.get_term_columns())
            if columns in self._alt_specific_inputs and len(columns) == 1
        ]
        design = replace(
            design,
            terms=(*design.terms, USER_CONSTANT_TERM),
            matrix=matrix_operations.pad_with_zeros(design.matrix, column_count=1),
        )
        for alt_index, value in constants.items():
            rows = np.flatnonzero(design.alt == alt_index)
            new_block = design.get_rows(rows)
            new_block[:, constant_terms] = 0
            new_block[:, -1] = value
            design = replace_rows(design, rows, new_block)
        return design

    @cached_property
    def task_weights(self) -> FloatArray:
        """Each task's weight in the data, times its `population_weight`."""
        tasks = self.data.tasks
        weight_column = self.population_weight
        if weight_column is None or weight_column == tasks.roles.weight:
            return tasks.weight
        return tasks.weight * read_task_weights(self.data, weight_column)

    @cached_property
    def row_share_weights(self) -> FloatArray:
        """The weight of each row's probability in its alternative's share.

        For binary choices, an item's share is its rate of positive responses when it is shown.
        """
        design = self.design
        row_weights = design.weight[offsets_to_group_indices(design.task_offsets)]
        total_weight: Any
        if design.is_binary:
            total_weight = np.bincount(design.alt, row_weights)[design.alt]
        else:
            total_weight = design.weight.sum()
        return np.asarray(row_weights / np.maximum(total_weight, TINY))

    def get_applicable_mask(self, name: str) -> BoolArray:
        """Return, for each alternative, whether column `name` applies to it."""
        return get_applicable_mask(
            self.problem, self.data, name, get_template_labels(self.new_alternatives)
        )

    def read_column(self, name: str, argument_name: str) -> FloatArray:
        """Read a numeric column that the model uses, by row, with 0 for the outside option."""
        if name not in get_required_columns(self.problem):
            raise make_unknown_name_error(
                "attribute of the model", name, get_required_columns(self.problem), argument_name
            )
        if not is_numeric_dtype(self.data.column(name, argument_name)):
            raise _make_no_derivative_error(name, "is not numeric")
        return read_numeric_column(self.data, name)

    def perturb_column(
        self, name: str, argument_name: str, *, relative: bool
    ) -> tuple[DesignMatrix, float]:
        """Return the design after a finite-difference step in column `name`, and that step.

        The step is a fraction of each value if `relative`, and otherwise an absolute amount. Raise
        `ValueError` if utility has no derivative with respect to the column.
        """
        perturbed_design, step = self._increase_column(name, argument_name, relative=relative)
        check_derived_columns_for_derivative(self.problem, name)

        has_derivative, has_jump = self._compare_terms(perturbed_design)
        if has_jump.any():
            group_effects = perturbed_design.group_effects
            names = [*perturbed_design.terms]
            names += [block.label for block in group_effects.blocks] if group_effects else []
            terms = format_values(names[index] for index in np.flatnonzero(has_jump))
            raise _make_no_derivative_error(name, f"makes {terms} jump at a value in the market")
        if not has_derivative.any() and name not in self.problem.encoder.person_covariate_columns:
            # The derivative may be 0 only in this market, as under a fare exemption.
            fitted_market = Market.from_fitted_data(self.problem)
            if not fitted_market.classify_terms(name, argument_name)[0].any():
                raise _make_no_derivative_error(
                    name, "enters the utility only through steps, or not at all"
                )
        return perturbed_design, step

    def classify_terms(self, name: str, argument_name: str) -> tuple[BoolArray, BoolArray]:
        """Return masks of the terms with a nonzero derivative, and with a jump, in a column.

        The terms are followed by those of any blocks of group effects.
        """
        return self._compare_terms(self._increase_column(name, argument_name, relative=False)[0])

    def _increase_column(
        self, name: str, argument_name: str, *, relative: bool
    ) -> tuple[DesignMatrix, float]:
        values = self.read_column(name, argument_name)
        if name in self.problem.encoder.grouping_columns:
            raise _make_no_derivative_error(name, "defines the levels of a group term")
        # Use the median, since a code such as 99999 would inflate the mean and hence the step.
        magnitude = float(np.median(abs(values[values != 0]))) if values.any() else 1.0
        step = RELATIVE_STEP if relative else RELATIVE_STEP * magnitude

        def add_step(old_values: pd.Series) -> pd.Series:
            return old_values * (1 + step) if relative else old_values + step

        alt_mask = None if relative else self.get_applicable_mask(name)
        data = with_column_values(self.data, name, add_step, alt_mask)
        _ = self.design  # raises any error that the step does not cause
        try:
            return replace(self, data=data).design, step
        except ValueError as error:
            cause = "enters the utility as a factor, or is at the boundary of a term's domain"
            raise _make_no_derivative_error(name, cause) from error

    def _compare_terms(self, perturbed_design: DesignMatrix) -> tuple[BoolArray, BoolArray]:
        """Return masks of the terms that change continuously, and of those that jump.

        The terms are followed by those of any blocks of group effects.
        """
        design = self.design
        fitted_design = self.problem.design
        old_rows, new_rows = _find_unique_pairs(
            design.unique_row_index, perturbed_design.unique_row_index
        )
        extra_term_count = len(design.terms) - len(fitted_design.terms)
        fitted_scale = np.pad(fitted_design.term_scale, (0, extra_term_count))
        parts = [(design.matrix, perturbed_design.matrix, fitted_scale)]
        if (index := design.group_effects) and (perturbed_index := perturbed_design.group_effects):
            parts.append((index.block_values, perturbed_index.block_values, index.block_scale))

        compute_magnitudes = matrix_operations.compute_column_magnitudes
        change = np.concatenate(
            [compute_magnitudes(new[new_rows] - old[old_rows]) for old, new, _ in parts]
        )
        # The larger of each term's magnitude in the market and its scale in the fitted data.
        magnitudes = np.concatenate(
            [np.maximum(compute_magnitudes(old), scale) for old, _, scale in parts]
        )
        has_jump = change > _DISCONTINUITY_THRESHOLD * magnitudes
        return (change > 0) & ~has_jump, has_jump


def _find_unique_pairs(first: IntArray, second: IntArray) -> tuple[IntArray, IntArray]:
    """Return the distinct pairs `(first[i], second[i])` of nonnegative integers, as two arrays."""
    if np.array_equal(first, second):
        unique_values = np.flatnonzero(np.bincount(first))
        return unique_values, unique_values
    radix = second.max() + 1
    return np.divmod(np.unique(first * radix + second), radix)


def _make_no_derivative_error(name: str, cause: str) -> ValueError:
    return ValueError(
        f"Column {name!r} {cause}, so utility has no derivative with respect to it. Compare two of "
        f"its values with scenario(change={{{name!r}: ...}})."
    )
