"""Reject an analysis that varies a column while columns precomputed from it stay constant."""

from collections.abc import Container, Iterable

import numpy as np

from choicezoo.data.choice_data import ChoiceData
from choicezoo.postestimation.columns.applicability import read_numeric_column
from choicezoo.postestimation.columns.dependencies import DependencySearch
from choicezoo.postestimation.columns.metadata import cache_per_problem, get_required_columns
from choicezoo.postestimation.columns.relations import Relation
from choicezoo.postestimation.columns.row_sample import ColumnSample
from choicezoo.problem.problem import Problem
from choicezoo.utils.typing import BoolArray, FloatArray

_get_sample = cache_per_problem(ColumnSample)


@cache_per_problem
def find_derived_columns(problem: Problem, source: str) -> dict[str, Relation]:
    """Find the model's other columns that are functions of column `source` in the fitted data."""
    if source not in get_required_columns(problem) or len(get_required_columns(problem)) < 2:
        return {}
    sample = _get_sample(problem)
    if source not in sample.numeric_table:
        return {}
    return DependencySearch(problem, sample, source).find_relations()


def _make_error(source: str, target: str, relation: Relation, other_remedy: str = "") -> ValueError:
    return ValueError(
        f"In the fitted data, column {target!r} is a function of {source!r}, but the model reads "
        f"it as a separate column, so it would stay constant while {source!r} varies. Refit with "
        f"{target!r} replaced in the formula by {relation.expression}{other_remedy}."
    )


def check_derived_columns_for_derivative(problem: Problem, source: str) -> None:
    """Raise `ValueError` if a derivative with respect to `source` would omit a derived column.

    A step function of `source` is allowed, since it contributes nothing to the derivative.
    """
    for target, relation in find_derived_columns(problem, source).items():
        if relation.boundaries is None:
            raise _make_error(source, target, relation)


def check_derived_columns_for_change(
    problem: Problem,
    old_data: ChoiceData,
    new_data: ChoiceData,
    source: str,
    changed_columns: Container[str] = (),
    other_remedy: str = "",
) -> None:
    """Raise `ValueError` if the new values of `source` leave a derived column stale.

    The user is responsible for keeping `changed_columns` consistent with them. `other_remedy` is
    appended to the last sentence of the message.
    """
    for target, relation in find_derived_columns(problem, source).items():
        if target in changed_columns:
            continue

        old_values = read_numeric_column(old_data, source)
        new_values = read_numeric_column(new_data, source)
        is_stale = old_values != new_values
        if relation.boundaries is not None:
            is_stale = _crosses_boundary(relation.boundaries, old_values, new_values)
        if relation.exempt_alternatives is not None:
            is_stale &= ~old_data.tasks.alts.isin(relation.exempt_alternatives)[old_data.tasks.alt]
        if is_stale.any():
            raise _make_error(source, target, relation, other_remedy)


def _crosses_boundary(
    boundaries: FloatArray, old_values: FloatArray, new_values: FloatArray
) -> BoolArray:
    """Return whether each value may change its bin.

    The true threshold can lie anywhere between the two fitted values in a row of `boundaries`.
    """
    low = np.minimum(old_values, new_values)[:, None]
    high = np.maximum(old_values, new_values)[:, None]
    overlaps_boundary = (low < high) & (low < boundaries[:, 1]) & (high > boundaries[:, 0])
    return np.asarray(overlaps_boundary.any(1))


def check_derived_columns_for_part_worths(
    problem: Problem, attributes: Iterable[tuple[str, ...]]
) -> None:
    """Raise `ValueError` unless each derived column shares an attribute with its source.

    Part-worths vary the columns of one attribute together, and hold all others constant.
    """
    attributes = list(attributes)
    for source in dict.fromkeys(name for columns in attributes for name in columns):
        for target, relation in find_derived_columns(problem, source).items():
            if not any(source in columns and target in columns for columns in attributes):
                groups = {source: [source, target]}
                raise _make_error(source, target, relation, f", or pass groups={groups!r}")
