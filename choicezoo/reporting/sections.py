"""Build the text, tables and figures of each section of a report."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import StringIO
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import style
from matplotlib.figure import Figure

from choicezoo import plot
from choicezoo.analysis.ranking import has_unreliable_elpd, is_ranked, is_tied_with_best
from choicezoo.display.html import FormattedTable, format_table
from choicezoo.problem.parameter_table import flatten_parameters
from choicezoo.reporting import summary_text
from choicezoo.reporting.report_data import Failure, ReportEntry, try_compute
from choicezoo.results.display import format_cross_check_table
from choicezoo.results.reliability import ConvergenceGrade

_MAX_EXPANDED_ROWS = 30  # a longer table is collapsed at first
_MAX_PLOTTED_COEFFICIENTS = 48  # over all segments or tastes
_MIN_PLOTTED_TERMS = 5  # this takes precedence over the maximum
_MAX_PLOTTED_COMPARISONS = 15  # of a cross-check
_MAX_PLOTTED_CHECKS = 4  # failed predictive checks, with one figure each
_MAX_PLOTTED_STATISTICS = 12  # in the figure of one predictive check
_INTERVAL_QUANTILES = (0.055, 0.945)  # an 89% equal-tailed interval
_ADVICE_BY_GRADE = {
    ConvergenceGrade.MINOR_WARNINGS: (
        "The numbers are usable. Follow the remedies before you publish them."
    ),
    ConvergenceGrade.FAILED_CHECKS: "This model's numbers may be inaccurate. Follow the remedies.",
    ConvergenceGrade.NOT_CONVERGED: (
        "Do not rely on this model's numbers until it has been fitted again."
    ),
}


class SvgFigure(NamedTuple):
    """A figure as inline SVG."""

    svg: str  # Matplotlib has escaped its text
    width_inches: float
    description: str  # for screen readers


@dataclass
class ReportSection:
    """The content of one section of the report, for one fit."""

    status: str  # the text of its badge, in its heading and in the summary table
    passed: bool = True
    text: list[str] = field(default_factory=list)  # paragraphs
    figures: list[SvgFigure | Failure] = field(default_factory=list)
    table: FormattedTable | None = None
    highlighted_rows: Sequence[int] = ()  # indices of the rows of `table` that need attention
    collapsed_label: str = ""  # if not empty, `table` is collapsed under this label
    glossary: Mapping[str, str] = field(default_factory=dict)  # descriptions by variable name


def render_figure(create_figure: Callable[[], Figure], description: str) -> SvgFigure | Failure:
    """Render the figure that `create_figure` returns as inline SVG.

    Text is not converted to paths, so the browser can search it and select a font for any script.
    """

    def render_svg() -> SvgFigure:
        buffer = StringIO()
        with style.context(["default", {"svg.fonttype": "none"}]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            figure = create_figure()
            empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(buffer, format="svg", metadata=empty_metadata)

        svg = "<svg" + buffer.getvalue().partition("<svg")[2]
        # Group ids restart in each figure, but an id must be unique within a page.
        svg = re.sub(r'<g id="[^"]*"', "<g", svg)
        return SvgFigure(svg, figure.get_figwidth(), description)

    return try_compute(render_svg)


def build_ranking_table(
    comparison: pd.DataFrame, parameter_counts: Mapping[str, int]
) -> FormattedTable:
    """Format `comparison`, the table that `compare` returns."""
    is_tied = is_tied_with_best(comparison)
    outcome = np.where(is_tied, "tied" if is_tied.sum() > 1 else "best", "worse")
    outcome = outcome + np.where(has_unreliable_elpd(comparison), ", in doubt", "")
    columns = {
        "Result": np.where(is_ranked(comparison), outcome, "not converged"),
        "Score": comparison["elpd"],
        "Behind by": -comparison["elpd_diff"][1:],
        "Standard error": comparison["dse"][1:],
        "Parameters": [parameter_counts[name] for name in comparison.index],
        "Effective parameters": comparison.get("p", np.nan),
    }
    formats = dict.fromkeys(
        ["Score", "Behind by", "Standard error", "Effective parameters"], "z,.1f"
    )
    return format_table(pd.DataFrame(columns, comparison.index.rename("Model")), formats)


def build_diagnostics_section(entry: ReportEntry) -> ReportSection | Failure:
    """Build the section with the fit's convergence grade and each diagnostic check."""
    checks = entry.diagnostics
    if isinstance(checks, Failure):
        return checks
    reliability = entry.reliability
    if isinstance(reliability, Failure):
        return reliability

    passed = checks["passed"].to_numpy(bool)
    findings = (checks["finding"] + " " + checks["remedy"]).str.strip()
    table = pd.DataFrame({"Passed": passed, "Finding": findings})
    table = table.rename(index=summary_text.DIAGNOSTIC_DESCRIPTIONS).rename_axis("Check")

    section = ReportSection(reliability.grade, reliability.is_trusted, table=format_table(table))
    section.highlighted_rows = np.flatnonzero(~passed).tolist()
    if reliability.grade != ConvergenceGrade.CONVERGED:
        section.text = [_ADVICE_BY_GRADE[reliability.grade]]
    elif not passed.all():
        section.status = "converged, with cautions"
    else:
        section.collapsed_label = f"All {len(table)} checks passed"
    return section


def build_cross_check_section(entry: ReportEntry) -> ReportSection | Failure:
    """Build the section that compares the posterior with a point estimate."""
    check = entry.cross_check
    if isinstance(check, Failure):
        return check

    create_figure = partial(plot.cross_check, check, top=_MAX_PLOTTED_COMPARISONS)
    failed_count = int((~check.table["passed"]).sum())
    return ReportSection(
        status="agrees" if check.passed else "disagrees",
        passed=check.passed,
        text=[check.verdict],
        figures=[render_figure(create_figure, f"The cross-check of {entry.name}")],
        table=format_cross_check_table(check),
        highlighted_rows=range(failed_count),  # the table lists the failures first
        collapsed_label=f"All {len(check.table):,} comparisons",
    )


def build_coefficients_section(entry: ReportEntry) -> ReportSection:
    """Build the section with each population parameter's posterior median and 89% interval."""
    fit = entry.fit
    specs = fit._problem.parameter_specs
    draws = flatten_parameters(fit._draws.params, specs)
    quantiles = draws.quantile([0.5, *_INTERVAL_QUANTILES], ("chain", "draw")).to_numpy().T
    labels = pd.Index(draws["parameter"].to_numpy(), name="Parameter")
    table = pd.DataFrame(quantiles, labels, ["Median", "From", "To"])

    section = ReportSection("", table=format_table(table))
    variable_names = dict.fromkeys(label.partition("[")[0] for label in labels)
    section.glossary = {
        name: specs[name].description for name in variable_names if specs[name].description
    }
    if len(table) > _MAX_EXPANDED_ROWS:
        section.collapsed_label = f"All {len(table):,} parameters"

    component_dim = fit._problem.component_dim
    if component_dim:
        section.text.append(
            f"A number in brackets identifies a {component_dim}. Their order has no meaning."
        )
    price_term = fit.model.wtp_space
    if price_term:
        section.text.append(
            f"Terms other than {price_term} are stated as willingness to pay, in its units."
        )

    if "coef" in variable_names:
        component_count = len(fit._problem.coords[component_dim]) if component_dim else 1
        term_count = max(_MAX_PLOTTED_COEFFICIENTS // component_count, _MIN_PLOTTED_TERMS)
        term_count = min(term_count, _MAX_EXPANDED_ROWS)
        create_figure = partial(plot.coefficients, fit, scaled=True, top=term_count)
        section.figures.append(render_figure(create_figure, f"The coefficients of {entry.name}"))
    return section


def _describe_notes(ppc_table: pd.DataFrame) -> list[str]:
    """Return a sentence for each distinct `note` in `ppc_table`, naming the checks that have it."""
    if "note" not in ppc_table:
        return []
    return [
        f"Note on {summary_text.join_names(rows.index.unique('check'))}: {note}."
        for note, rows in ppc_table.groupby("note", sort=False)
        if note
    ]


def build_predictive_section(entry: ReportEntry) -> ReportSection | Failure:
    """Build the section with the posterior predictive checks.

    It plots the worst checks that fail or, if all pass, the shares and the calibration.
    """
    ppc_table = entry.ppc
    if isinstance(ppc_table, Failure):
        return ppc_table
    notes = _describe_notes(ppc_table)
    # A check that does not apply must not count as passed.
    ppc_table = ppc_table[ppc_table["replicated"].notna()]
    if ppc_table.empty:
        return ReportSection("none applies", text=notes, table=format_table(pd.DataFrame()))

    flags_by_check = ppc_table["flagged"].groupby(level="check", sort=False)
    flagged_counts = flags_by_check.sum()
    check_names = flagged_counts.index
    columns = {
        "What it measures": [summary_text.get_check_description(name) for name in check_names],
        "Flagged": [
            f"{flagged_count:,} of {statistic_count:,}"
            for flagged_count, statistic_count in zip(
                flagged_counts, flags_by_check.size(), strict=True
            )
        ],
    }
    table = format_table(pd.DataFrame(columns, check_names.rename("Check")))
    section = ReportSection("all pass", table=table)
    section.highlighted_rows = np.flatnonzero(flagged_counts).tolist()

    if flagged_counts.any():
        failed_names = check_names[flagged_counts > 0]
        section.status = f"fails {len(failed_names)} of {len(check_names)}"
        section.passed = False
        section.text = [f"The model does not reproduce: {summary_text.join_names(failed_names)}."]
        max_z_scores = ppc_table["z"].abs().groupby(level="check").max()[failed_names]
        plotted_names = list(max_z_scores.nlargest(_MAX_PLOTTED_CHECKS).index)
    else:
        section.collapsed_label = f"All {len(check_names)} checks passed"
        default_names = [name for name in ("share", "calibration") if name in check_names]
        plotted_names = default_names or [check_names[0]]
    section.text += notes

    for name in plotted_names:
        create_figure = partial(plot.ppc, ppc_table, name, top=_MAX_PLOTTED_STATISTICS)
        description = f"Observed and simulated {name}, for {entry.name}"
        section.figures.append(render_figure(create_figure, description))
    return section
