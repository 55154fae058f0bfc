"""Reject the data from which a utility's group terms cannot be estimated."""

from choicezoo.design.group_effects import INTERCEPT_TERM
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values


def validate_group_effects(problem: Problem) -> None:
    """Raise `ValueError` for a factor with one level, a duplicate term or unsupported weights."""
    design = problem.design
    if design.group_effects is None:
        return

    weight_column = problem.data.tasks.roles.weight
    for block in design.group_effects.blocks:
        term = f"({block.term} | {block.factor})"
        if len(block.levels) < 2:
            raise ValueError(
                f"The group term {term} needs two or more levels, but {block.factor!r} is always "
                f"{format_values(block.levels)}. Remove the term."
            )
        has_qualities = design.lookups is not None and len(design.lookups.axes.items) > 0
        if has_qualities and block.is_by_alternative and block.term == INTERCEPT_TERM:
            raise ValueError(
                f"The group term {term} duplicates the model's item qualities. Remove the term, or "
                "pass quality=False."
            )
        if design.has_survey_weights and block.is_by_person:
            raise ValueError(
                f"The survey weights in column {weight_column!r} would overstate what a person's "
                f"choices show about their own effect in {term}. Remove the term, and fit "
                "MixedLogit with random=, which weights each person's marginal likelihood."
            )
        if design.has_survey_weights and problem.likelihood.is_panel:
            raise ValueError(
                f"The survey weights in column {weight_column!r} apply to whole persons in "
                f"{type(problem.model).__name__}, which does not support them with the group term "
                f"{term}. Fit MNL or NestedLogit, remove the term, or read the data without "
                "weight= and pass population_weight= to the decisions."
            )
