"""The test statistics of the predictive checks, for observed and replicated choices.

Choices are represented as a count for each row: the task's weight if the row was chosen, else 0.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy.sparse import csr_array

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.matrix_operations import compute_share_above
from choicezoo.design.outliers import compute_mean_and_sd, discount_outlying_rows
from choicezoo.diagnostics.item_popularity import can_test_popularity
from choicezoo.utils.labels import normalize_label
from choicezoo.utils.numerics import TINY
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray

ITEM_POPULARITY_CHECK = "item popularity"
MAX_GROUP_COUNT = 10_000
_MAX_TERM_COUNT = 40
_MAX_BINNED_TERM_COUNT = 12
_MAX_BIN_COUNT = 8
_MAX_INSPECTED_ROWS = 20_000  # to decide whether a term has more than two values
_CALIBRATION_BIN_EDGES = np.array([0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1])
_MIN_CALIBRATION_BIN_ROWS = 30


def _format_short_number(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"


class PredictiveCheck(NamedTuple):
    """A named vector of test statistics.

    Attributes
    ----------
    name : str
        The value of the index level `check` in the table.
    labels : sequence of str
        A label for each statistic.
    compute_statistics : callable
        Computes the statistics from each row's count and each row's probability.
    resolution : FloatArray or float
        The change in each statistic from one choice more or fewer. It is a lower bound on the
        standard deviation in the statistic's z-score.
    is_additive : bool
        Whether the statistics are sums over tasks. Only such sums can be compared with replicates
        that reuse the observed values of a column that depends on earlier choices.
    """

    name: str
    labels: Sequence[str]
    compute_statistics: Callable[[FloatArray, FloatArray], FloatArray]
    resolution: FloatArray | float = 0.0
    is_additive: bool = True


class PredictiveCheckFactory:
    """A factory of the predictive checks that apply to one data set.

    Attributes
    ----------
    row_task, row_person : IntArray
        The task index and the person index of each row.
    row_weight : FloatArray
        The weight of each row's task.
    choice_weight : FloatArray
        By row, the weight of one independent choice: the survey weight, or else 1.
    has_frequency_weights : bool
        Whether a task can represent several independent choices.
    term_indices : IntArray
        The terms that the checks use.
    """

    def __init__(self, data: ChoiceData, design: DesignMatrix) -> None:
        self.data = data
        self.design = design
        self.row_task = offsets_to_group_indices(design.task_offsets)
        self.row_weight = design.weight[self.row_task]
        self.row_person = design.person[self.row_task]
        self.has_frequency_weights = not design.has_survey_weights and design.weight.max() > 1
        self.choice_weight = (
            self.row_weight if design.has_survey_weights else np.ones(len(self.row_task))
        )

        # The terms that split the rows most evenly at their mean are the most informative.
        unique_row_weight = np.bincount(
            design.unique_row_index, self.row_weight, design.unique_row_count
        )
        share_above_mean = compute_share_above(
            design.matrix, design.robust_moments.mean, unique_row_weight
        )
        attribute_indices = np.flatnonzero(np.array(design.terms) != INTERCEPT)
        order = np.argsort(abs(share_above_mean[attribute_indices] - 0.5), kind="stable")
        self.term_indices = np.sort(attribute_indices[order][:_MAX_TERM_COUNT])

    def count_choices(self, chosen: IntArray) -> FloatArray:
        """Convert each task's chosen index, which is negative for no choice, to counts by row."""
        counts = np.zeros(len(self.row_task))
        has_choice = chosen >= 0
        counts[(self.design.task_offsets[:-1] + chosen)[has_choice]] = self.design.weight[
            has_choice
        ]
        return counts

    def iter_checks(
        self, by: Sequence[str], along: Sequence[str] | None, reference_probability: FloatArray
    ) -> Iterator[PredictiveCheck]:
        """Yield the applicable checks. `reference_probability` by row sets the calibration bins."""
        design = self.design
        source = self.data.source
        if along is None and source is not None and source.predictive_check_columns:
            along = source.predictive_check_columns

        if design.is_binary:
            yield self._make_rate_check("share", np.zeros(len(self.row_task), int), ["picked"])
        elif source is None:  # a catalog has too many items to list
            yield self._make_rate_check("share", design.alt, design.alts)
        yield from map(self._make_group_check, by)

        if along is None:
            numeric_terms = [
                term_index
                for term_index in self.term_indices
                if len(np.unique(design.get_columns(term_index)[:_MAX_INSPECTED_ROWS])) > 2
            ]
            for term_index in numeric_terms[:_MAX_BINNED_TERM_COUNT]:
                yield self._make_binned_check(
                    design.terms[term_index],
                    design.get_columns(term_index)[design.unique_row_index],
                )
        for name in along or ():
            yield self._make_binned_check(name, self._get_numeric_column(name))
        yield self._make_calibration_check(reference_probability)

        has_person_ids = self.data.tasks.roles.person is not None
        has_panel = has_person_ids and len(design.persons) < len(design.person)
        # The tasks of events depend on earlier choices, so only sums over tasks can be replicated.
        if source is not None and self.data.times is None:
            yield self._make_popularity_check()
        if self.data.times is None and can_test_popularity(design):
            yield self._make_item_dispersion_check(reference_probability)
        if has_panel and self.data.times is None:
            if design.is_binary:
                yield self._make_positive_count_check()
            else:
                yield from self._iter_loyalty_checks()
            yield self._make_heterogeneity_check()
        yield self._make_pair_check()

    def _compute_resolution(self, row_cell: IntArray) -> FloatArray:
        """Return the change in each cell's rate from one choice: 1 over its effective size."""
        cell_weight = np.bincount(row_cell, self.row_weight)
        squared_weight = np.bincount(row_cell, self.row_weight * self.choice_weight)
        return np.divide(
            squared_weight, cell_weight**2, np.full(len(cell_weight), np.inf), where=cell_weight > 0
        )

    def _make_rate_check(
        self, name: str, row_cell: IntArray, labels: Sequence[Any] | pd.Index
    ) -> PredictiveCheck:
        """Check how often each cell's rows are chosen, relative to how often they are available."""
        cell_weight = np.bincount(row_cell, self.row_weight)
        nonempty_cells = np.flatnonzero(cell_weight)
        return PredictiveCheck(
            name,
            [normalize_label(labels[cell]) for cell in nonempty_cells.tolist()],
            lambda counts, _: (
                np.bincount(row_cell, counts)[nonempty_cells] / cell_weight[nonempty_cells]
            ),
            self._compute_resolution(row_cell)[nonempty_cells],
        )

    def _make_group_check(self, name: str) -> PredictiveCheck:
        """Check the choice rates within each value of the column `name`."""
        design = self.design
        row_cell, groups = pd.factorize(
            self.data.column(name, "by="), sort=True, use_na_sentinel=False
        )
        labels = [normalize_label(group) for group in groups]

        # A column that is constant within tasks is crossed with the alternatives.
        is_task_level = (
            not design.is_binary
            and (row_cell == row_cell[design.task_offsets[self.row_task]]).all()
        )
        cell_count = len(labels) * (len(design.alts) if is_task_level else 1)
        if cell_count > MAX_GROUP_COUNT:
            raise ValueError(
                f"Column {name!r} makes {cell_count:,} groups, and the limit is "
                f"{MAX_GROUP_COUNT:,}. Merge its values, or pass numbers as along=."
            )
        if is_task_level:
            row_cell = row_cell * len(design.alts) + design.alt
            labels = [f"{group}: {normalize_label(alt)}" for group in labels for alt in design.alts]
        return self._make_rate_check(f"share by {name}", row_cell, labels)

    def _get_numeric_column(self, name: str) -> FloatArray:
        column = self.data.column(name, "along=")
        # The outside option's row may be blank, so use the next row's.
        if self.design.has_outside_option:
            row_indices = np.arange(len(column)) + (self.design.alt == 0)
            column = column.iloc[np.minimum(row_indices, len(column) - 1)]
        if not is_numeric_dtype(column) or not np.isfinite(column.astype(float)).all():
            raise ValueError(
                f"along= needs a number in every available row, and column {name!r} lacks some. "
                "Pass it as by=."
            )
        return np.asarray(column, float)

    def _make_binned_check(self, name: str, values: FloatArray) -> PredictiveCheck:
        """Check the choice rates within quantile bins of `values`, which has a number by row."""
        design = self.design
        is_task_level = (
            not design.is_binary and (values == values[design.task_offsets[self.row_task]]).all()
        )
        # The outside option has no attributes, so its rows get a separate, last cell.
        is_binned = (design.alt >= design.has_outside_option) | is_task_level
        binned_values = values[is_binned]

        upper_edges = np.unique(binned_values)
        if len(upper_edges) > _MAX_BIN_COUNT:
            quantiles = np.arange(1, _MAX_BIN_COUNT + 1) / _MAX_BIN_COUNT
            upper_edges = np.unique(np.quantile(binned_values, quantiles, method="lower"))
        row_cell = np.where(is_binned, np.searchsorted(upper_edges, values), len(upper_edges))
        lower_edges = pd.Series(binned_values).groupby(row_cell[is_binned]).min()

        # Use the first format that gives distinct labels.
        for format_edge in (_format_short_number, "{:g}".format):
            labels = [
                f"{format_edge(lower)} to {format_edge(upper)}"
                if lower < upper
                else format_edge(lower)
                for lower, upper in zip(lower_edges, upper_edges, strict=True)
            ]
            if len({format_edge(upper) for upper in upper_edges}) == len(upper_edges):
                break

        if is_task_level:
            row_cell = design.alt * len(upper_edges) + row_cell
            labels = [f"{normalize_label(alt)}: {label}" for alt in design.alts for label in labels]
        # The last cell is the outside option's, if there is one, and that is the first alternative.
        return self._make_rate_check(f"share along {name}", row_cell, [*labels, design.alts[0]])

    def _make_calibration_check(self, reference_probability: FloatArray) -> PredictiveCheck:
        """Check the choice rates within bins of predicted probability."""
        edges = _CALIBRATION_BIN_EDGES

        def assign_bins(probability: FloatArray) -> tuple[IntArray, FloatArray]:
            row_bin = np.searchsorted(edges[1:-1], probability)
            return row_bin, np.bincount(row_bin, self.row_weight, len(edges) - 1)

        reference_bins = assign_bins(reference_probability)
        resolution = self._compute_resolution(reference_bins[0])
        reported_bins = np.flatnonzero(resolution < 1 / (_MIN_CALIBRATION_BIN_ROWS - 0.5))

        def compute_statistics(counts: FloatArray, probability: FloatArray) -> FloatArray:
            row_bin, bin_weight = (
                reference_bins if probability is reference_probability else assign_bins(probability)
            )
            rates = np.bincount(row_bin, counts, len(bin_weight)) / np.maximum(bin_weight, TINY)
            return rates[reported_bins]

        labels = [f"{edges[index]:g} to {edges[index + 1]:g}" for index in reported_bins]
        return PredictiveCheck("calibration", labels, compute_statistics, resolution[reported_bins])

    def _make_popularity_check(self) -> PredictiveCheck:
        """Check how concentrated the choices are over the items of a catalog."""

        def compute_statistics(counts: FloatArray, _: FloatArray) -> FloatArray:
            share = np.bincount(self.design.alt, counts) / counts.sum()
            return np.array([np.count_nonzero(share), share.max(), share @ share])

        labels = ["items ever chosen", "the top item's share", "sum of squared shares"]
        weight = self.design.weight
        choice_weight = self.choice_weight[self.design.task_offsets[:-1]]
        resolution = np.array([1, weight @ choice_weight / weight.sum() ** 2, 0])
        return PredictiveCheck(
            "popularity", labels, compute_statistics, resolution, is_additive=False
        )

    def _make_item_dispersion_check(self, reference_probability: FloatArray) -> PredictiveCheck:
        """Check the root mean square Pearson residual of the items' choice counts."""
        alt = self.design.alt
        row_expected = self.row_weight * reference_probability
        expected = np.bincount(alt, row_expected)
        # The 1 keeps a single choice of an improbable item from dominating.
        variance = 1 + np.bincount(
            alt, self.choice_weight * row_expected * (1 - reference_probability)
        )

        def compute_statistics(counts: FloatArray, _: FloatArray) -> FloatArray:
            residuals = np.bincount(alt, counts) - expected
            return np.sqrt(np.mean(residuals**2 / variance, keepdims=True))

        labels = ["dispersion of the items' counts"]
        return PredictiveCheck(ITEM_POPULARITY_CHECK, labels, compute_statistics, is_additive=False)

    def _make_positive_count_check(self) -> PredictiveCheck:
        """Check the distribution over persons of the number of positive binary responses."""

        def compute_statistics(counts: FloatArray, _: FloatArray) -> FloatArray:
            person_counts = np.bincount(self.row_person, counts)
            quantiles = np.quantile(person_counts, [0.1, 0.5, 0.9])
            return np.array([*quantiles, person_counts.std(), np.sum(person_counts == 0)])

        labels = ["10th percentile", "median", "90th percentile", "sd", "persons with none"]
        resolution = np.array([1, 1, 1, 0, 1])
        return PredictiveCheck(
            "picks per person", labels, compute_statistics, resolution, is_additive=False
        )

    def _iter_loyalty_checks(self) -> Iterator[PredictiveCheck]:
        """Yield checks of the Herfindahl index within persons, and of the switching rate."""
        design = self.design
        # A cell is one alternative of one person.
        row_cell = np.unique(self.row_person * len(design.alts) + design.alt, return_inverse=True)[
            1
        ]
        person_totals = np.bincount(design.person, design.weight)
        inverse_total = 1 / np.maximum(person_totals, TINY)[self.row_person]
        cell_weight = np.zeros(row_cell.max() + 1)
        cell_weight[row_cell] = design.person_weight[self.row_person]
        cell_weight /= design.person_weight[person_totals > 0].sum()
        yield PredictiveCheck(
            "concentration",
            ["sum of a person's squared shares"],
            lambda counts, _: (
                np.bincount(row_cell, counts * inverse_total)[None] ** 2 @ cell_weight
            ),
            is_additive=False,
        )

        is_same_person = np.diff(design.person[design.weight > 0]) == 0
        # The repeats of a task have no order.
        if is_same_person.any() and not self.has_frequency_weights:
            weight = design.weight[design.weight > 0][1:][is_same_person]
            weight = weight / weight.sum()

            def compute_switching_rate(counts: FloatArray, _: FloatArray) -> FloatArray:
                is_switch = np.diff(design.alt[counts > 0])[is_same_person] != 0
                return np.atleast_1d(weight @ is_switch)

            labels = ["from one task to the next"]
            resolution = float(weight @ weight)
            yield PredictiveCheck(
                "switching", labels, compute_switching_rate, resolution, is_additive=False
            )

    def _compute_outlier_discounts(self, columns: FloatArray) -> FloatArray:
        """Return a factor for each row, near 0 where `columns` has an outlier such as a 999 code.

        Its mean is 1 within each task, or within each person for binary choices.
        """
        design = self.design
        discount = discount_outlying_rows(columns, np.ones(len(columns)))[0][
            design.unique_row_index
        ]
        discount[design.alt < design.has_outside_option] = 1
        group = self.row_person if design.is_binary else self.row_task
        return np.asarray(discount / (np.bincount(group, discount) / np.bincount(group))[group])

    def _make_heterogeneity_check(self) -> PredictiveCheck:
        """Check the sd over persons of each term's mean in chosen minus available rows."""
        design = self.design
        columns = design.get_columns(self.term_indices)
        person_totals = np.bincount(design.person, design.weight)
        has_weight = person_totals > 0
        person_weight = design.person_weight[has_weight]
        # The expected counts if every available alternative were equally likely.
        uniform_counts = (
            self.row_weight
            * self._compute_outlier_discounts(columns)
            / np.diff(design.task_offsets)[self.row_task]
        )
        csr_structure = design.unique_row_index, design.task_offsets[design.person_offsets]
        csr_shape = len(person_totals), len(columns)

        def compute_statistics(counts: FloatArray, _: FloatArray) -> FloatArray:
            person_rate = np.bincount(self.row_person, counts) / np.maximum(person_totals, TINY)
            residuals = counts - person_rate[self.row_person] * uniform_counts
            deviation_sums = csr_array((residuals, *csr_structure), csr_shape) @ columns
            mean_deviations = deviation_sums[has_weight] / person_totals[has_weight, None]
            _, sd = compute_mean_and_sd(mean_deviations, person_weight)
            return np.asarray(sd / design.term_scale[self.term_indices])

        labels = [design.terms[term_index] for term_index in self.term_indices]
        return PredictiveCheck("spread over persons", labels, compute_statistics, is_additive=False)

    def _make_pair_check(self) -> PredictiveCheck:
        """Check the choice rate of the rows that are above the mean in both of two terms."""
        design = self.design
        term_indices = self.term_indices
        is_above_mean = design.get_columns(term_indices) > design.robust_moments.mean[term_indices]

        def count_cooccurrences(counts: FloatArray) -> FloatArray:
            unique_counts = np.bincount(design.unique_row_index, counts, len(is_above_mean))
            indicators = is_above_mean[unique_counts > 0].astype(float)
            return np.asarray((indicators.T * unique_counts[unique_counts > 0]) @ indicators)

        available = count_cooccurrences(self.row_weight)
        pair_indices = np.nonzero(np.triu(available, 1))
        labels = [
            " & ".join(design.terms[term_indices[index]] for index in pair)
            for pair in zip(*pair_indices, strict=True)
        ]
        squared_weight = count_cooccurrences(self.row_weight * self.choice_weight)[pair_indices]
        return PredictiveCheck(
            "pairs",
            labels,
            lambda counts, _: count_cooccurrences(counts)[pair_indices] / available[pair_indices],
            squared_weight / available[pair_indices] ** 2,
        )
