"""Find the model's columns that were computed from a given column, in a sample of fitted rows.

A relation must hold exactly, and over enough distinct profiles to rule out a coincidence: in a
catalog with unique prices, every attribute is a function of price.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import gammaln

from choicezoo.postestimation.columns import relations
from choicezoo.postestimation.columns.applicability import find_inapplicable_labels
from choicezoo.postestimation.columns.relations import (
    Relation,
    compute_absolute_correlation,
    has_full_rank,
    is_determined,
)
from choicezoo.postestimation.columns.row_sample import ColumnSample, quote_name
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.typing import BoolArray, FloatArray

_SCREENING_ROW_COUNT = 64  # rows on which all products are tried before any is confirmed
_MIN_LOG_ODDS = np.log(1e4)  # against a coincidence
_MIN_DEGREES_OF_FREEDOM = 4  # of an exact fit that needs no other evidence
_MIN_SMOOTH_LEVEL_COUNT = 20  # of a smooth function that needs no other evidence
_EXPONENT_TOLERANCE = 1e-3  # within which a coefficient's log10 counts as an integer


class DependencySearch:
    """A search for the columns (targets) that were computed from the column `source`.

    If `source` has three or more values, the rows in which it is a structural zero are excluded.
    """

    def __init__(self, problem: Problem, sample: ColumnSample, source: str) -> None:
        self._sample = sample
        self._source = source
        self._quoted_source = quote_name(source)
        self._row_mask = np.ones(len(sample.alt_indices), bool)
        if sample.level_counts[source] > 2:
            labels = find_inapplicable_labels(problem, source)
            self._row_mask = (get_label_indices(sample.alts, labels) < 0)[sample.alt_indices]
        self._source_values = self._read_column(source)
        self._source_order = np.argsort(self._source_values)

    def find_relations(self) -> dict[str, Relation]:
        """Return the first relation that is found for each derived column."""
        searches = [self._find_binary_products]
        if self._sample.level_counts[self._source] > 2:
            searches = [
                self._find_functions,
                self._find_products,
                self._find_totals,
                self._find_multiples,
            ]

        target_relations: dict[str, Relation] = {}
        for search in searches:
            for target, relation in search():
                target_relations.setdefault(target, relation)
        return target_relations

    def _read_column(self, name: str) -> FloatArray:
        return self._sample.columns[name][self._row_mask]

    @cached_property
    def _targets(self) -> list[str]:
        """The model's other columns that vary over the searched rows."""
        names = [name for name in self._sample.model_columns if name != self._source]
        return [name for name in names if np.ptp(self._read_column(name))]

    def _is_supported(self, target: str, *, is_any_mapping: bool = False) -> bool:
        """Return whether there are enough distinct profiles to rule out a coincidental relation.

        `is_any_mapping` says that the relation would hold under any relabeling of `target`.
        """
        sample = self._sample
        profiles = sample.codes[self._row_mask]
        if sample.reads_alt:
            profiles = profiles.assign(alt=sample.alt_indices[self._row_mask])
        values = self._read_column(target)

        # If an identifier determines both columns, its rows repeat one observation of the relation.
        unit_rows = np.flatnonzero(~profiles.duplicated())
        is_determined_by_id = False
        for codes in sample.id_codes:
            ids = codes[self._row_mask]
            if is_determined(self._source_values, ids) and is_determined(values, ids):
                first_rows = np.unique(ids, return_index=True)[1]
                is_determined_by_id |= len(first_rows) < len(unit_rows)
                unit_rows = min(unit_rows, first_rows, key=len)

        value_counts = np.unique(values[unit_rows], return_counts=True)[1]
        log_odds = gammaln(len(unit_rows)) - gammaln(value_counts + 1).sum()
        if is_any_mapping:
            log_odds -= gammaln(len(value_counts) + 1)
        if log_odds > _MIN_LOG_ODDS or is_determined_by_id:
            return bool(log_odds > _MIN_LOG_ODDS)

        # A small design is conclusive if it crosses the source fully with the other columns.
        other_columns = [
            name
            for name in profiles
            if name != target and not is_determined(profiles[name].to_numpy(), self._source_values)
        ]
        other_profile_count = len(profiles[other_columns].drop_duplicates()) if other_columns else 0
        return len(unit_rows) == other_profile_count * len(np.unique(self._source_values))

    def _find_functions(self) -> Iterator[tuple[str, Relation]]:
        """Yield the targets that need no other column: transformations, bins and masked copies."""
        order = self._source_order
        for target in self._targets:
            values = self._read_column(target)
            excluded_values = self._sample.columns[target][~self._row_mask]
            if (excluded_values != excluded_values[:1]).any():
                continue  # the target varies where the source is always 0
            if not relations.may_be_function(self._source_values[order], values[order]):
                continue

            relation = None
            if target in self._sample.tolerances:
                relation = self._find_transform(target, values)
            relation = relation or self._find_nonparametric_function(target, values)
            if relation is not None:
                yield target, relation

    def _find_multiples(self) -> Iterator[tuple[str, Relation]]:
        """Yield the targets that are the source times a chooser-level value not in the table."""
        chooser_indices = self._sample.chooser_indices[self._row_mask]
        values = self._source_values
        is_informative_pair = (
            (np.diff(chooser_indices) == 0)
            & (np.diff(values) != 0)
            & (values[1:] * values[:-1] != 0)
        )
        rows = np.flatnonzero(is_informative_pair)
        ratios = values[rows + 1] / values[rows]

        expression = f"{self._quoted_source}:z, where z is a column of the multipliers"
        for target in self._sample.tolerances.index.intersection(self._targets):
            column = self._read_column(target)
            if relations.has_ratios(column[rows + 1], column[rows], ratios):
                yield target, Relation(expression)

    def _find_transform(self, target: str, values: FloatArray) -> Relation | None:
        """Match `target` to a common transformation of the source, possibly times a dummy."""
        tolerance = self._sample.tolerances[target]
        fits = relations.iter_transform_fits(
            self._quoted_source, self._source_values, values, tolerance
        )
        for coef, degrees_of_freedom in fits:
            if degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM or (
                degrees_of_freedom and (len(coef) == 1 or self._is_supported(target))
            ):
                return Relation(f"I({relations.format_sum(coef)})")
        return self._find_masked_transform(target, values, values != 0)

    def _find_masked_transform(
        self, target: str, values: FloatArray, mask: BoolArray
    ) -> Relation | None:
        """Match `target` to a transformation of the source times the dummy `mask`.

        The coefficient must be a power of 10. Another multiple, as fuel cost is of distance, is a
        separate attribute.
        """
        source_values = self._source_values[mask]
        if mask.all():
            return None

        tolerance = self._sample.tolerances[target]
        fits = relations.iter_transform_fits(
            self._quoted_source, source_values, values[mask], tolerance
        )
        for coef, degrees_of_freedom in fits:
            exponent = np.log10(abs(coef.iloc[0]))
            if abs(exponent - exponent.round()) < _EXPONENT_TOLERANCE and (
                degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM or self._is_supported(target)
            ):
                factor = relations.format_sum(coef)
                factor = f"({factor})" if len(coef) > 1 else factor
                expression = f"I({factor} * {self._describe_mask(mask)})"
                return Relation(expression, exempt_alternatives=self._find_exempt_labels(mask))
        return None

    def _find_exempt_labels(self, mask: BoolArray) -> pd.Index | None:
        """Return the alternatives outside `mask`, if it depends only on the alternative."""
        is_informative = self._source_values != 0
        alt_indices = self._sample.alt_indices[self._row_mask][is_informative]
        if not is_determined(mask[is_informative].astype(int), alt_indices):
            return None
        return self._sample.alts[np.unique(alt_indices[~mask[is_informative]])]

    def _describe_mask(self, mask: BoolArray) -> str:
        """Express `mask` as a dummy, its complement, or a threshold on the source."""
        multipliers = self._sample.multipliers[self._row_mask]
        is_informative = self._source_values != 0
        for expression, column in multipliers[is_informative].items():
            if np.array_equal(column, mask[is_informative]):
                return str(expression)
            if np.array_equal(column == 0, mask[is_informative]):
                return f"({expression} == 0)"

        low = float(self._source_values[~mask].max())
        high = float(self._source_values[mask].min())
        if low < high:
            return f"({relations.format_threshold(self._quoted_source, low, high)})"
        return "(the condition under which it is not 0)"

    def _find_nonparametric_function(self, target: str, values: FloatArray) -> Relation | None:
        """Match `target` to bins, or to a smooth function of unknown form, as of a spline basis."""
        lookup_table = relations.tabulate_function(self._source_values, values)
        if lookup_table is None:
            return None
        alt_indices = self._sample.alt_indices[self._row_mask]
        if is_determined(values, alt_indices) and not is_determined(
            self._source_values, alt_indices
        ):
            return None  # the target describes alternatives whose source ranges do not overlap

        is_categorical = target not in self._sample.numeric_table
        relation = relations.find_step_function(
            self._quoted_source, *lookup_table, is_categorical=is_categorical
        )
        if relation is not None:
            if relations.has_separated_bins(*lookup_table):
                return None
            return relation if self._is_supported(target, is_any_mapping=True) else None

        if is_categorical or not relations.is_smooth(lookup_table[1]):
            return None
        has_many_levels = len(np.unique(values)) >= _MIN_SMOOTH_LEVEL_COUNT
        if has_many_levels or self._is_supported(target, is_any_mapping=True):
            return Relation(f"the expression that computed it, or poly({self._quoted_source}, 3)")
        return None

    def _find_binary_products(self) -> Iterator[tuple[str, Relation]]:
        """Yield the targets that equal a two-valued source times another column or a dummy."""
        sample = self._sample
        overlap_counts = sample.overlap_counts
        nonzero_counts = np.diag(overlap_counts)
        source_index = sample.numeric_table.columns.get_loc(self._source)
        source_overlaps = overlap_counts[source_index]

        # A product is nonzero exactly where both of its factors are.
        for target_index in np.flatnonzero(source_overlaps == nonzero_counts):
            if target_index == source_index or target_index >= sample.numeric_table.shape[1]:
                continue
            target = sample.numeric_table.columns[target_index]
            if target not in sample.model_columns:
                continue

            target_count = nonzero_counts[target_index]
            is_factor = (
                (source_overlaps == target_count)
                & (overlap_counts[target_index] == target_count)
                & (nonzero_counts > target_count)
            )
            for expression, column in sample.multipliers.loc[:, is_factor].items():
                product = self._source_values * column
                is_product = np.allclose(product, self._read_column(target), atol=0)
                if is_product and self._is_supported(target):
                    yield target, Relation(f"I({self._quoted_source} * {expression})")

    def _find_products(self) -> Iterator[tuple[str, Relation]]:
        """Yield the targets that are a sum, product or ratio of the source and one other column."""
        sample = self._sample
        targets = [name for name in self._targets if name in sample.tolerances]
        operand_names = [name for name in sample.numeric_table if name != self._source]
        if not targets or len(operand_names) < 2:
            return

        # The second operand is another column or, if that column has no zeros, its reciprocal.
        operand_expressions = [quote_name(name) for name in operand_names]
        operands = np.array([self._read_column(name) for name in operand_names])
        divisor_indices = np.flatnonzero(operands.all(axis=1))
        operand_names += [operand_names[index] for index in divisor_indices]
        operand_expressions += [f"{operand_expressions[index]} ** -1" for index in divisor_indices]
        operands = np.vstack([operands, 1 / operands[divisor_indices]])

        row_count = len(self._source_values)
        screening_rows = np.random.default_rng(0).permutation(row_count)[:_SCREENING_ROW_COUNT]
        target_values = np.column_stack(
            [self._read_column(name)[screening_rows] for name in targets]
        )
        tolerances = sample.tolerances[targets].to_numpy()

        source = self._quoted_source
        transforms = relations.transform_column(source, self._source_values)
        for expression in (source, f"np.log({source})", f"{source} ** -1"):
            if expression not in transforms:
                continue
            transformed_source = transforms[expression]
            left = transformed_source[screening_rows]
            right = operands[:, screening_rows]
            regressors = np.stack(np.broadcast_arrays(left, right, left * right), -1)
            is_match = relations.screen_fits(regressors, target_values, tolerances)
            is_match &= np.array(operand_names)[:, None] != np.array(targets)

            for operand_index, target_index in np.argwhere(is_match):
                operand = operands[operand_index]
                operand_expression = operand_expressions[operand_index]
                terms = {expression: transformed_source, operand_expression: operand}
                terms[f"{expression} * {operand_expression}"] = transformed_source * operand
                target = targets[target_index]
                relation = self._confirm_fit(target, [operand_names[operand_index]], terms)
                if relation is not None:
                    yield target, relation

    def _find_totals(self) -> Iterator[tuple[str, Relation]]:
        """Yield the targets that are a sum of the source and several other columns."""
        names = self._sample.collinear_columns
        if self._source not in names:
            return

        for target in [name for name in self._targets if name in names]:
            summands = [self._source]
            for name in names:
                is_copy = not has_full_rank([self._read_column(name), self._read_column(target)])
                if not is_copy and has_full_rank(
                    [self._read_column(summand) for summand in (*summands, name)]
                ):
                    summands.append(name)
            terms = {quote_name(name): self._read_column(name) for name in summands}
            relation = self._confirm_fit(target, summands[1:], terms)
            if relation is not None:
                yield target, relation

    def _confirm_fit(
        self, target: str, operand_names: list[str], terms: dict[str, FloatArray]
    ) -> Relation | None:
        """Regress `target` on `terms` over all rows, and return the relation if it is credible.

        The first of `terms` is the source's, followed by one for each of `operand_names`.
        """
        values = self._read_column(target)
        fit = relations.fit_exact_regression(values, terms, self._sample.tolerances[target])
        if fit is None:
            return None

        coef, degrees_of_freedom = fit
        term_coef = coef.drop("", errors="ignore")
        operand_expressions = list(terms)[1 : 1 + len(operand_names)]
        is_linear = set(term_coef.index) <= set(list(terms)[: 1 + len(operand_names)])
        if set(term_coef.index) <= set(operand_expressions):
            return None  # the source is not involved
        if is_linear and (term_coef < 0).all():
            return None  # the columns are shares of a constant
        if list(term_coef.index) == list(terms)[:1]:
            return None  # `_find_functions` handles a relation that involves no other column

        for name, expression in zip(operand_names, operand_expressions, strict=True):
            if name in self._sample.model_columns or (is_linear and expression not in term_coef):
                continue
            # An unused column may itself be the result, as a total is of price and shipping. An
            # input has no more distinct values than the result, and depends less on the source.
            column = self._read_column(name)
            if len(np.unique(column)) > len(np.unique(values)):
                return None
            operand_correlation = compute_absolute_correlation(self._source_values, column)
            if operand_correlation > compute_absolute_correlation(self._source_values, values):
                return None

        if degrees_of_freedom < 2 * _MIN_DEGREES_OF_FREEDOM and not (
            degrees_of_freedom and self._is_supported(target)
        ):
            return None
        return Relation(f"I({relations.format_sum(coef)})")
