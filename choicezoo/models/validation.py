"""Data validation that several models share."""

import numpy as np
from threadpoolctl import threadpool_limits

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.diagnostics.item_popularity import detect_item_popularity
from choicezoo.estimation.separation import detect_separation, find_rare_tags
from choicezoo.problem.problem import Problem
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.warnings import ItemPopularityWarning, SeparationWarning, issue_warning

# Each person has one (term, term) Hessian per segment or taste.
MAX_HESSIAN_ELEMENTS = 300_000_000
_WEIGHT_RELATIVE_TOLERANCE = 1e-9


def check_person_weights(data: ChoiceData) -> None:
    """Raise unless the weights are integer frequencies, or one survey weight for each person."""
    tasks = data.tasks
    column = data.tasks.roles.weight
    if tasks.has_survey_weights:
        max_person_weight = np.zeros(len(tasks.persons))
        np.maximum.at(max_person_weight, tasks.person, tasks.weight)
        min_valid_weight = max_person_weight[tasks.person] * (1 - _WEIGHT_RELATIVE_TOLERANCE)
        is_invalid = (tasks.weight > 0) & (tasks.weight < min_valid_weight)
        finding = "holds survey weights that vary within a person"
        remedy = (
            "In a panel model, the weight multiplies the person's marginal log-likelihood. Give "
            "all of a person's tasks the same weight, or fit MNL or NestedLogit."
        )
    else:
        is_invalid = tasks.weight % 1 > 0
        finding = "holds frequencies that are not integers"
        remedy = "If they are inverse sampling probabilities, pass weight_type='survey'."

    if is_invalid.any():
        format_rows = tasks.roles.make_task_formatter(data.table)
        location = format_rows(tasks.rows[tasks.task_offsets[:-1][is_invalid]])
        raise ValueError(f"Column {column!r} {finding}: {location}. {remedy}")


def check_hessian_size(design: DesignMatrix, component_count: int = 1) -> None:
    """Raise if the individual-level Hessians would exceed `MAX_HESSIAN_ELEMENTS` in total."""
    person_count = len(design.persons)
    term_count = len(design.terms)
    element_count = person_count * component_count * term_count**2
    if element_count > MAX_HESSIAN_ELEMENTS:
        max_term_count = int((MAX_HESSIAN_ELEMENTS / person_count / component_count) ** 0.5)
        raise ValueError(
            f"Individual-level coefficients for {person_count:,} persons and {term_count:,} terms "
            f"need {element_count:,} Hessian elements, and the limit is {MAX_HESSIAN_ELEMENTS:,}. "
            f"Use at most {max_term_count} terms (for binary choices, cz.attributes.select can "
            "choose them), or fewer persons."
        )


def check_panel_data(data: ChoiceData, component_name: str) -> None:
    """Raise unless some person has two tasks. `component_name` is "segments" or "tastes"."""
    tasks = data.tasks
    if np.bincount(tasks.person, tasks.weight > 0).max() < 2:
        if tasks.roles.person is None:
            remedy = "Pass person= when you create the data"
        else:
            remedy = "Add tasks"
        raise ValueError(
            f"No person has more than one task, and {component_name} cannot be identified without "
            f"a panel. {remedy}, or fit MNL or NestedLogit."
        )


def has_person_weights(problem: Problem) -> bool:
    """Return whether survey weights apply to persons' marginal likelihoods, not to single tasks."""
    design = problem.design
    return design.has_survey_weights and problem.likelihood.is_panel and design.chosen is not None


def warn_of_separation(problem: Problem, *, has_priors: bool = True) -> Diagnostics:
    """Warn of terms that predict some choices perfectly, and return those diagnostics.

    With `has_priors`, rare indicators from a selector are exempt. Among many tags some are never
    chosen, and the pooled prior of rare levels bounds their coefficients.
    """
    exempt_terms = find_rare_tags(problem.encoder, problem.design) if has_priors else ()
    with threadpool_limits(1):
        diagnostics = detect_separation(problem.likelihood, exempt_terms)
    for diagnostic in diagnostics:
        issue_warning(str(diagnostic), SeparationWarning)
    return diagnostics


def warn_of_item_popularity(problem: Problem) -> Diagnostics:
    """Warn of item popularity that needs item effects, and return those diagnostics."""
    with threadpool_limits(1):
        diagnostics = detect_item_popularity(problem)
    for diagnostic in diagnostics:
        issue_warning(str(diagnostic), ItemPopularityWarning)
    return diagnostics
