"""Rewrite the formulas of formats 1 and 2 to explicit equivalents that produce the same terms.

Those formats accepted formulas that are now errors, and matched `random=` by term names.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import pandas as pd
from formulaic.parser.types import Factor, Term

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design import formula
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.formula_inputs import has_numeric_text, parse_formula
from choicezoo.design.group_terms import iter_group_spans
from choicezoo.design.term_algebra import AmbiguousFormulaError
from choicezoo.serialization.alias_collisions import find_colliding_calls, iter_state_candidates
from choicezoo.utils.warnings import issue_warning

_MAX_CANDIDATE_COUNT = 1024  # enough for ten pairs of colliding columns


def migrate_formulas(
    arguments: dict[str, Any], data: ChoiceData
) -> tuple[dict[str, Any], ChoiceData]:
    """Return model `arguments` and `data` that have the fitted meaning under the current rules."""
    arguments = dict(arguments)
    references: list[formula.ColumnReference] = []

    def migrate_formula(text: str, argument_name: str) -> str:
        if _has_group_terms(text):
            return text
        parsed_terms = formula.parse_utility(text, data.attributes, strict=False)[0]
        references.extend(formula.get_column_references(parsed_terms))
        if argument_name != "utility" and find_colliding_calls(parsed_terms):
            issue_warning(
                f"{argument_name}={text!r} was fitted with one state of center, scale or poly "
                "for columns with similar names, and the file does not record which. The estimates "
                "are intact, but predictions may differ from the fitted ones. Fit the model again."
            )
        return _make_explicit(text, data)

    for name in ("utility", "covariates", "membership"):
        value = arguments.get(name)
        if isinstance(value, Mapping):
            arguments[name] = {term: migrate_formula(text, name) for term, text in value.items()}
        elif value is not None:
            arguments[name] = migrate_formula(value, name)
    data = _declare_factors(data, references)

    random_name = arguments.get("random")
    if isinstance(random_name, str):
        random_names = _migrate_term_names((random_name,), arguments, data)
        arguments["random"] = random_name if random_names == (random_name,) else random_names
    for name in ("random", "covariates"):
        if isinstance(arguments.get(name), Mapping | tuple):
            arguments[name] = _migrate_term_names(arguments[name], arguments, data)
    return arguments, data


def _has_group_terms(text: str) -> bool:
    """Return whether `text` has group terms. They postdate the old rules, so it stays as it is."""
    return next(iter_group_spans(text), None) is not None


def _make_explicit(text: str, data: ChoiceData) -> str:
    """Return `text` if it is still valid, and otherwise the sum of the terms that it produced."""
    try:
        parse_formula(text, data)
    except AmbiguousFormulaError:
        return _format_terms(formula.parse_utility(text, data.attributes, strict=False)[0])
    return text


def _format_terms(parsed_terms: Iterable[Term]) -> str:
    """Return a formula that lists the terms in `parsed_terms` explicitly."""
    literal = Factor.EvalMethod.LITERAL  # such a factor was ignored
    terms = [
        Term(factor for factor in term.factors if factor.eval_method is not literal)
        for term in parsed_terms
    ]
    explicit_formula = formula.format_formula(term for term in terms if term.factors)
    has_intercept = any(not term.factors for term in terms)
    return explicit_formula if has_intercept else f"0 + {explicit_formula}"


def list_formula_candidates(text: str, data: ChoiceData) -> list[str]:
    """Return each possible interpretation of `text`. There are several if its aliases collided."""
    if _has_group_terms(text):
        return [text]
    parsed_terms = formula.parse_utility(text, data.attributes)[0]
    if not find_colliding_calls(parsed_terms):
        return [text]
    states = FormulaEncoder.fit_transform_all_columns(text, data)[
        0
    ].spec.aliased_spec.transform_state
    candidates = islice(iter_state_candidates(list(parsed_terms), states), _MAX_CANDIDATE_COUNT)
    return [_format_terms(terms) for terms in candidates]


def _declare_factors(data: ChoiceData, references: list[formula.ColumnReference]) -> ChoiceData:
    """Convert to `Categorical` the text, such as 'R$ 5,00', that was fitted as a factor."""
    column_names = {
        reference.column
        for reference in references
        if reference.context != "factor" and not isinstance(reference.label, str)
    }

    factor_names = [
        name
        for name in column_names - {"alt", data.tasks.roles.alt}
        if has_numeric_text(data.column(name, "the formula").iloc[data.tasks.inside_rows])
    ]

    def convert_columns(table: pd.DataFrame) -> pd.DataFrame:
        table = table.copy(deep=False)
        for name in table.columns.intersection(factor_names):
            table[name] = table[name].astype("str").astype("category")
        return table

    catalog = None if data.catalogue is None else convert_columns(data.catalogue)
    return replace(data, table=convert_columns(data.table), catalogue=catalog)


def _migrate_term_names(
    option: Mapping[str, str] | tuple[str, ...], arguments: dict[str, Any], data: ChoiceData
) -> dict[str, str] | tuple[str, ...]:
    """Replace each name that now selects other terms with the terms that it selected."""
    settings = dict(option) if isinstance(option, Mapping) else dict.fromkeys(option, "")
    if settings.keys() <= {"*"} or _has_group_terms(arguments["utility"]):
        return settings if isinstance(option, Mapping) else option

    design = FormulaEncoder.fit_transform(arguments["utility"], data, arguments["base"])[1]
    migrated_settings: dict[str, str] = {}
    for name, setting in settings.items():
        # The earlier rule: a term belongs to the name that remains without its brackets.
        previous_terms = [
            term for term in design.terms if name in (term, re.sub(r"\[[^\]]*\]", "", term))
        ]
        current_terms = [
            term
            for term, group in zip(design.terms, design.term_groups, strict=True)
            if name in (term, group)
        ]
        for key in [name] if previous_terms == current_terms else previous_terms:
            # A term's own name takes precedence.
            migrated_settings[key] = settings.get(key, setting)
    return migrated_settings if isinstance(option, Mapping) else tuple(migrated_settings)
