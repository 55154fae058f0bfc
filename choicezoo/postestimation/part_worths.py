"""Compute part-worths, attribute importance, and the distribution of coefficients over persons."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from choicezoo.design.matrix_operations import Matrix, to_dense
from choicezoo.postestimation.columns.applicability import get_inside_mask
from choicezoo.postestimation.columns.derived import check_derived_columns_for_part_worths
from choicezoo.postestimation.columns.levels import get_level_mask, get_outlier_mask
from choicezoo.postestimation.columns.metadata import get_required_columns, is_chooser_level
from choicezoo.postestimation.market import Market
from choicezoo.postestimation.market_data import build_market_data, with_column_values
from choicezoo.postestimation.population_summary import (
    PERSON_QUANTILE_LEVELS,
    PopulationSummarizer,
    compute_weighted_mean,
)
from choicezoo.postestimation.price_derivatives import get_row_weights
from choicezoo.problem.parameter_draws import ParameterDraws, compute_weighted_quantiles
from choicezoo.problem.posterior_draws import get_thinned_indices
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values, make_unknown_name_error, normalize_label
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray, IntArray

type AttributeGroups = Mapping[str, Iterable[str]] | None  # the columns of each attribute, by name

# A numeric attribute with more than `_MAX_LISTED_LEVELS` is reported at a few of its quantiles.
_MAX_LISTED_LEVELS = 12
_REPORTED_QUANTILE_COUNT = 7
_MAX_RANGE_LEVELS = 200  # levels of a numeric attribute over which a utility range is computed
_MAX_SCANNED_ROWS = 200_000


class _Attribute(NamedTuple):
    """The levels of one attribute, and their encoding.

    Attributes
    ----------
    term_indices
        The terms that make up the attribute.
    level_matrix
        The values of those terms at each level in order, with shape (level, term).
    labels
        The label of each reported level.
    reported_indices
        The rows of `level_matrix` that are reported.
    """

    term_indices: IntArray
    level_matrix: FloatArray
    labels: list[str]
    reported_indices: IntArray


def _build_attributes(problem: Problem, groups: AttributeGroups) -> dict[str, _Attribute]:
    """Group into attributes the terms that read the same columns, or those of one of `groups`.

    Columns that describe the chooser are fixed at their mean, or at their most frequent level.
    """
    if problem.design.lookups is not None:
        raise ValueError(
            "Part-worths do not cover qualities and curves. Use cz.quality and cz.curves."
        )
    data = build_market_data(problem, None, None)
    alt_column = problem.data.tasks.roles.alt
    formula_columns = problem.encoder.fixed_columns

    chooser_columns = [
        name
        for name in get_required_columns(problem)
        if name in formula_columns and is_chooser_level(data, name)
    ]
    for name in chooser_columns:
        column = data.column(name, "the utility").iloc[data.tasks.inside_rows]
        is_numeric = is_numeric_dtype(column) and name not in problem.encoder.factor_columns
        weights = get_row_weights(problem.design)[data.tasks.inside_rows]
        if is_numeric:
            typical_value = np.average(column.to_numpy(float), weights=weights)
        else:
            typical_value = pd.Series(weights).groupby(column.to_numpy()).sum().idxmax()
        data = with_column_values(data, name, typical_value)
    market = Market(problem, data, {}, None)

    term_columns = [
        tuple(name for name in formula_columns if name in columns and name not in chooser_columns)
        for columns in problem.encoder.get_term_columns()
    ]
    valid_columns = dict.fromkeys(name for columns in term_columns for name in columns)
    group_columns = {
        name: (columns,) if isinstance(columns, str) else tuple(columns)
        for name, columns in (groups or {}).items()
    }
    for name, columns in group_columns.items():
        for column_name in columns:
            if column_name not in valid_columns:
                raise make_unknown_name_error(
                    "attribute of the model", column_name, valid_columns, f"groups[{name!r}]"
                )

    attribute_terms: dict[str, list[int]] = {}
    for term_index, columns in enumerate(term_columns):
        if not columns:
            continue
        group_names = [name for name, members in group_columns.items() if {*columns} <= {*members}]
        if len(group_names) > 1:
            raise ValueError(
                f"groups= puts {format_values(columns)} in {format_values(group_names)}. Put each "
                "in one group."
            )
        default_name = ":".join(alt_column if name == "alt" else name for name in columns)
        attribute_name = group_names[0] if group_names else default_name
        attribute_terms.setdefault(attribute_name, []).append(term_index)
    if not attribute_terms:
        raise ValueError("The utility has no attribute. Add one.")

    attribute_columns = {
        name: group_columns.get(name, term_columns[term_indices[0]])
        for name, term_indices in attribute_terms.items()
    }
    check_derived_columns_for_part_worths(problem, attribute_columns.values())
    return {
        name: _build_attribute(
            market, np.array(term_indices), attribute_columns[name], name in group_columns
        )
        for name, term_indices in attribute_terms.items()
    }


def _thin_rows(matrix: Matrix, max_row_count: int) -> IntArray:
    """Select evenly spaced rows, and in addition those with each term's minimum and maximum."""
    extreme_rows = (matrix.argmin(axis=0), matrix.argmax(axis=0))
    return np.unique(
        np.concatenate([get_thinned_indices(matrix.shape[0], max_row_count), *extreme_rows])
    )


def _find_level_rows(problem: Problem, columns: tuple[str, ...], is_group: bool) -> IntArray:
    """Find the rows to which all of an interaction's columns apply, or any of a group's."""
    names = [name for name in columns if name in get_required_columns(problem)]
    mask = get_inside_mask(problem.data)[problem.data.tasks.alt]
    if names:
        is_applicable = np.array([get_level_mask(problem, name) for name in names])
        mask = is_applicable.all(axis=0)
        if is_group or not mask.any():
            mask = is_applicable.any(axis=0)
    for name in names:
        mask &= ~get_outlier_mask(problem, name)
    return np.flatnonzero(mask)


def _build_attribute(
    market: Market, term_indices: IntArray, columns: tuple[str, ...], is_group: bool
) -> _Attribute:
    """Collect, sort and label the distinct values of `columns` in the market."""
    data = market.data
    design = market.design
    matrix = design.matrix[:, term_indices]
    rows = _find_level_rows(market.problem, columns, is_group)
    rows = rows[_thin_rows(matrix[design.unique_row_index[rows]], _MAX_SCANNED_ROWS)]

    names = [data.tasks.roles.alt if column == "alt" else column for column in columns]
    levels = pd.DataFrame(
        {name: data.column(name, "the utility").array[rows] for name in names}, rows
    )
    levels = levels.drop_duplicates()

    # Dummies sort in descending order, so that their levels follow the order of the columns.
    is_dummy_group = is_group and len(names) > 1 and bool(levels.isin([0, 1]).all(axis=None))
    sort_sign = -1 if is_dummy_group else 1
    sort_keys = [pd.factorize(levels[name], sort=True)[0] * sort_sign for name in names]
    levels = levels.iloc[np.lexsort(sort_keys[::-1])]
    matrix = to_dense(matrix[design.unique_row_index[levels.index]])

    reported_indices: IntArray = np.arange(len(levels))
    # A factor has about one term per level. Any other attribute with many levels is numeric.
    if len(levels) > max(_MAX_LISTED_LEVELS, len(term_indices) + 1):
        thinned_indices = _thin_rows(matrix, _MAX_RANGE_LEVELS)
        levels = levels.iloc[thinned_indices]
        matrix = matrix[thinned_indices]
        reported_indices = get_thinned_indices(len(thinned_indices), _REPORTED_QUANTILE_COUNT)

    def format_level(values: tuple[object, ...]) -> str:
        if is_dummy_group:
            active_names = [name for name, value in zip(names, values, strict=True) if value]
            return " & ".join(active_names) or "none of these"
        return ", ".join(
            f"{value:g}" if isinstance(value, float) else normalize_label(value) for value in values
        )

    reported_levels = levels.iloc[reported_indices].itertuples(index=False)
    labels = [format_level(values) for values in reported_levels]
    return _Attribute(term_indices, matrix, labels, reported_indices)


def compute_part_worths(
    parameter_draws: ParameterDraws, summarizer: PopulationSummarizer, groups: AttributeGroups
) -> pd.DataFrame:
    """Compute the mean utility of each level, relative to the first level of its attribute."""
    attributes = _build_attributes(parameter_draws.problem, groups)
    mean_coef = summarizer.summarize_function(lambda coef: coef, compute_weighted_mean)

    attribute_values = []
    for attribute in attributes.values():
        contrasts = attribute.level_matrix[attribute.reported_indices] - attribute.level_matrix[0]
        attribute_values.append(mean_coef[..., attribute.term_indices] @ contrasts.T)
    values = np.concatenate(attribute_values, -1)

    columns = {
        "worth": parameter_draws.compute_mean(values),
        **parameter_draws.compute_interval(values),
    }
    rows = [(name, label) for name, attribute in attributes.items() for label in attribute.labels]
    return summarizer.build_table(
        columns, pd.MultiIndex.from_tuples(rows, names=["attribute", "level"])
    )


def compute_importance(
    parameter_draws: ParameterDraws, summarizer: PopulationSummarizer, groups: AttributeGroups
) -> pd.DataFrame:
    """Compute each attribute's fraction of the summed utility ranges, averaged over persons."""
    attributes = _build_attributes(parameter_draws.problem, groups)
    encodings = []
    for attribute in attributes.values():
        matrix = attribute.level_matrix
        if len(attribute.term_indices) == 1:  # two levels, the range and 0, give the same range
            matrix = np.ptp(matrix) * np.eye(2, 1)
        encodings.append((attribute.term_indices, matrix))

    def compute_relative_ranges(coef: FloatArray) -> FloatArray:
        ranges = np.stack(
            [
                np.ptp(np.tensordot(level_matrix, coef[..., term_indices], (1, 2)), axis=0)
                for term_indices, level_matrix in encodings
            ],
            -1,
        )
        return np.asarray(ranges / (ranges.sum(axis=-1, keepdims=True) + TINY))

    values = summarizer.summarize_function(compute_relative_ranges, compute_weighted_mean)
    columns = {
        "importance": parameter_draws.compute_mean(values),
        **parameter_draws.compute_interval(values),
    }
    return summarizer.build_table(columns, pd.Index(list(attributes), name="attribute"))


def summarize_heterogeneity(
    parameter_draws: ParameterDraws, summarizer: PopulationSummarizer
) -> pd.DataFrame:
    """Compute each coefficient's quantiles over persons, and the fraction that is positive."""

    def summarize_persons(values: FloatArray, weights: FloatArray) -> FloatArray:
        quantile_values = compute_weighted_quantiles(
            values, weights, [0.5, *PERSON_QUANTILE_LEVELS.values()]
        )
        return np.vstack([quantile_values, compute_weighted_mean(1.0 * (values > 0), weights)])

    statistics = summarizer.summarize_function(lambda coef: coef, summarize_persons)
    median, *other_quantiles, positive_fraction = np.moveaxis(statistics, 2, 0)

    columns = {
        "median": parameter_draws.compute_median(median),
        **parameter_draws.compute_interval(median),
    }
    columns |= dict(
        zip(
            PERSON_QUANTILE_LEVELS,
            map(parameter_draws.compute_median, other_quantiles),
            strict=True,
        )
    )
    columns |= {
        "positive": parameter_draws.compute_mean(positive_fraction),
        **parameter_draws.compute_interval(positive_fraction, "positive_"),
    }
    return summarizer.build_table(
        columns, pd.Index(parameter_draws.problem.design.terms, name="term")
    )
