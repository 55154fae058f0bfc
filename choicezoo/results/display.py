"""Text and HTML summaries of results. Displaying a result never predicts or refits."""

from typing import TYPE_CHECKING

import pandas as pd

from choicezoo.data.display import format_data_size
from choicezoo.diagnostics.recurrence import RECURRENCE_CHECK_NAME
from choicezoo.display.html import FormattedTable, format_table
from choicezoo.display.summary import MAX_SUMMARY_ROWS, DisplaySummary, make_truncation_notes

if TYPE_CHECKING:
    from choicezoo.results.cross_check import CrossCheck
    from choicezoo.results.estimate import Estimate
    from choicezoo.results.fit import Fit
    from choicezoo.results.partitioned import PartitionedEstimate

_COLUMN_FORMATS = {"r_hat": ".2f", "ess_bulk": ",.0f", "z": "z.2f", "limit": "g"}


def make_fit_card(fit: Fit) -> DisplaySummary:
    """Summarize a posterior's parameters and its failed checks, and what recurs in its modes."""
    table = fit.summary()
    checks = fit.diagnose()
    failed_checks = checks[~checks["passed"]]
    hidden_columns = table.filter(regex="^(mcse_|ess_tail)").columns
    notes = list(failed_checks["finding"] + " " + failed_checks["remedy"])
    notes += list(checks["finding"][checks["passed"] & (checks.index == RECURRENCE_CHECK_NAME)])
    return _make_result_card(fit, table.drop(columns=hidden_columns), notes)


def make_estimate_card(estimate: Estimate) -> DisplaySummary:
    """Summarize an estimate's parameters and its notes."""
    table = estimate.summary()
    hidden_columns = ["se"] if estimate.se is None else []
    return _make_result_card(estimate, table.drop(columns=hidden_columns), [*estimate.notes])


def make_partitioned_card(estimate: PartitionedEstimate) -> DisplaySummary:
    """Summarize a partitioned estimate, which has no data to describe."""
    fields = [("Model", repr(estimate.model))]
    return _make_table_card(repr(estimate), fields, estimate.summary(), [*estimate.notes])


def _make_result_card(
    result: Fit | Estimate, table: pd.DataFrame, notes: list[str]
) -> DisplaySummary:
    fields = [("Model", repr(result.model)), ("Data", format_data_size(result.data))]
    return _make_table_card(repr(result), fields, table, notes)


def _make_table_card(
    title: str, fields: list[tuple[str, str]], table: pd.DataFrame, notes: list[str]
) -> DisplaySummary:
    truncation_notes = make_truncation_notes(len(table), "parameters", "summary()")
    formatted_table = format_table(table.head(MAX_SUMMARY_ROWS), _COLUMN_FORMATS)
    return DisplaySummary(title, fields, formatted_table, [*truncation_notes, *notes])


def format_cross_check_table(check: CrossCheck, max_row_count: int | None = None) -> FormattedTable:
    """Format the table of a cross-check, with the failed comparisons first."""
    table = check.table.sort_values("passed", kind="stable")
    return format_table(table.iloc[:max_row_count], _COLUMN_FORMATS)


def make_cross_check_card(check: CrossCheck) -> DisplaySummary:
    """Summarize a cross-check's comparisons and its verdict."""
    title = f"CrossCheck({check.table['passed'].sum():,} of {len(check.table):,} passed)"
    max_row_count = 2 * MAX_SUMMARY_ROWS
    truncation_notes = make_truncation_notes(
        len(check.table), "comparisons", "table", max_row_count
    )
    notes = [*truncation_notes, check.verdict]
    return DisplaySummary(title, table=format_cross_check_table(check, max_row_count), notes=notes)
