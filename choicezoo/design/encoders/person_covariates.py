"""Encode the person-level formulas, `covariates=` and `membership=`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.task_index import ColumnRoles
from choicezoo.design import formula
from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix, PersonCovariates
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.utils.ragged import offsets_to_group_indices

MAX_PERSON_COVARIATE_TERMS = 50  # terms in one person-level formula
# Matches a string's repr, which is user input, or else "utility" after an article, as group 1.
_QUOTED_TEXT_OR_UTILITY = re.compile(
    r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\b([Tt]he|[Aa]) utility\b"""
)


def validate_person_formula(formula_text: str, parameter_name: str) -> None:
    """Validate the type and syntax of the formula that was passed as `parameter_name`."""
    if not isinstance(formula_text, str):
        raise TypeError(
            f"{parameter_name}= takes a formula such as 'income + age', not {formula_text!r}."
        )
    with _add_parameter_to_errors(parameter_name):
        formula.parse_utility(formula_text)


@contextmanager
def _add_parameter_to_errors(parameter_name: str) -> Iterator[None]:
    """Reword the errors of the validation that is shared with utilities, for `parameter_name`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        message = _QUOTED_TEXT_OR_UTILITY.sub(
            lambda match: f"{match[1]} formula" if match[1] else match[0], str(error)
        )
        message = message.replace(
            " (0 where an attribute does not apply), mark those rows unavailable,", ","
        )
        raise type(error)(f"In {parameter_name}=: {message}") from None


def build_person_data(column_names: Sequence[str], data: ChoiceData) -> ChoiceData:
    """Return `column_names` as binary data with one row per person and no responses.

    Raise `ValueError` if a column varies within a person.
    """
    tasks = data.tasks
    inside_rows = np.arange(len(tasks.rows))[tasks.inside_rows]
    person_column = tasks.roles.person or tasks.roles.task
    person = tasks.person[offsets_to_group_indices(tasks.task_offsets)][inside_rows]
    first_rows = np.searchsorted(person, np.arange(len(tasks.persons))).clip(max=len(person) - 1)

    columns = {person_column: tasks.persons.array}
    for name in column_names:
        table_name = tasks.roles.alt if name == "alt" else name
        column = data.column(table_name, "the formula").iloc[inside_rows]
        codes = pd.factorize(column)[0]
        invalid_rows = inside_rows[codes != codes[first_rows][person]]
        if len(invalid_rows):
            raise ValueError(
                f"Column {name!r} must describe the person, but it varies within "
                f"{tasks.roles.make_task_formatter(data.table)(tasks.rows[invalid_rows])}. Give "
                "all of a person's rows the same value, or interact the column with an attribute "
                "in utility=."
            )
        columns[name] = column.array[first_rows]

    roles = ColumnRoles(None, str(person_column), None, person_column)
    return ChoiceData.from_prepared_table(pd.DataFrame(columns), None, roles)


def _fit_person_encoder(formula_text: str, data: ChoiceData, parameter_name: str) -> FormulaEncoder:
    """Fit an encoder of `formula_text`, plus an intercept, to the persons of `data`."""
    with _add_parameter_to_errors(parameter_name):
        column_names = formula.parse_utility(formula_text, data.attributes)[1]
        if not column_names:
            raise ValueError(
                f"{formula_text!r} names no column. Name one, or omit {parameter_name}=."
            )

        encoder, design = FormulaEncoder.fit_transform(
            f"{formula_text} + 1", build_person_data(column_names, data), None
        )
        if len(design.terms) > MAX_PERSON_COVARIATE_TERMS:
            raise ValueError(
                f"{formula_text!r} generates {len(design.terms):,} terms, and the limit is "
                f"{MAX_PERSON_COVARIATE_TERMS}. Merge levels, or use fewer columns."
            )
    return encoder


def _encode_persons(encoder: FormulaEncoder, data: ChoiceData, parameter_name: str) -> pd.DataFrame:
    """Return a table with one row per person and one column per term, the intercept first."""
    with _add_parameter_to_errors(parameter_name):
        design = encoder.transform(build_person_data(encoder.required_columns, data))
    table = pd.DataFrame(design.get_rows(slice(None)), columns=list(design.terms))
    return table[[INTERCEPT, *table.columns.drop(INTERCEPT)]]


@dataclass(frozen=True, eq=False, kw_only=True)
class PersonCovariateEncoder(FormulaEncoder):
    """A formula encoder that also fills the `person_covariates` of its design matrices.

    Attributes
    ----------
    covariate_encoders
        The encoder of each `covariates=` formula, keyed by its text.
    membership_encoder
        The encoder of the `membership=` formula, or None.
    covariate_means
        The weighted mean of each covariate term over the training persons, or None.
    """

    covariate_encoders: dict[str, FormulaEncoder]
    membership_encoder: FormulaEncoder | None
    covariate_means: pd.Series | None = None

    @classmethod
    def from_encoder(
        cls,
        utility_encoder: FormulaEncoder,
        design: DesignMatrix,
        data: ChoiceData,
        covariate_formulas: Sequence[str],
        membership_formula: str | None,
    ) -> tuple[Self, DesignMatrix]:
        """Fit the person-level formulas to `data`, and add their values to its `design`."""
        covariate_encoders = {
            formula_text: _fit_person_encoder(formula_text, data, "covariates")
            for formula_text in covariate_formulas
        }
        membership_encoder = None
        if membership_formula is not None:
            membership_encoder = _fit_person_encoder(membership_formula, data, "membership")
        encoder = cls(
            **vars(utility_encoder),
            covariate_encoders=covariate_encoders,
            membership_encoder=membership_encoder,
        )

        if covariate_formulas:
            table = encoder._encode_covariates(data)[0]
            weight = design.person_weight
            encoder = replace(
                encoder, covariate_means=table.mul(weight, axis=0).sum() / weight.sum()
            )

        extended_design = replace(design, person_covariates=encoder._build_person_covariates(data))
        vars(extended_design)["gram"] = design.gram
        return encoder, extended_design

    @property
    def person_covariate_columns(self) -> list[str]:
        encoders = list(self.covariate_encoders.values())
        if self.membership_encoder is not None:
            encoders.append(self.membership_encoder)
        return list(
            dict.fromkeys(name for encoder in encoders for name in encoder.required_columns)
        )

    def transform(self, data: ChoiceData) -> DesignMatrix:
        return replace(
            super().transform(data), person_covariates=self._build_person_covariates(data)
        )

    def _encode_covariates(
        self, data: ChoiceData
    ) -> tuple[pd.DataFrame, dict[str, tuple[str, ...]]]:
        """Return the distinct covariate terms by person, uncentered, and each formula's terms."""
        formula_tables = {
            formula_text: _encode_persons(encoder, data, "covariates").iloc[:, 1:]
            for formula_text, encoder in self.covariate_encoders.items()
        }
        table = pd.concat(formula_tables.values(), axis=1)
        formula_terms = {
            formula_text: tuple(formula_table)
            for formula_text, formula_table in formula_tables.items()
        }
        return table.loc[:, ~table.columns.duplicated()], formula_terms

    def _build_person_covariates(self, data: ChoiceData) -> PersonCovariates:
        person_covariates = PersonCovariates()
        if self.covariate_encoders:
            table, formula_terms = self._encode_covariates(data)
            person_covariates = replace(
                person_covariates,
                covariates=(table - self.covariate_means).to_numpy(),
                covariate_terms=tuple(table),
                formula_terms=formula_terms,
                covariate_means=np.asarray(self.covariate_means),
            )
        if self.membership_encoder is not None:
            table = _encode_persons(self.membership_encoder, data, "membership")
            person_covariates = replace(
                person_covariates, membership=table.to_numpy(), membership_terms=tuple(table)
            )
        return person_covariates
