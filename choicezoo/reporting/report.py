"""Validate the arguments of `report`, and render its sections as one HTML page."""

import os
import warnings
from collections.abc import Mapping, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from choicezoo import __version__, plot
from choicezoo.analysis.ranking import is_ranked, validate_ranking
from choicezoo.cross_validation.leakage import choose_holdout_unit
from choicezoo.cross_validation.pointwise_loglik import HoldoutUnit
from choicezoo.data import display
from choicezoo.display.html import format_table, get_template_environment
from choicezoo.reporting import sections, summary_text
from choicezoo.reporting.output_path import validate_report_path, write_report
from choicezoo.reporting.report_data import Failure, Ranking, ReportEntry, rank_fits, try_compute
from choicezoo.results.cross_check import CrossCheck
from choicezoo.results.fit import Fit
from choicezoo.utils.labels import format_values, make_unknown_name_error

DEFAULT_TITLE = "Choice models compared"
_MAX_LISTED_ALTERNATIVES = 20
_TRUNCATED_ALTERNATIVE_COUNT = 10  # the number listed if there are more than the maximum
_SECTION_BUILDERS = {
    "diagnostics": sections.build_diagnostics_section,
    "cross-check": sections.build_cross_check_section,
    "coefficients": sections.build_coefficients_section,
    "predictive checks": sections.build_predictive_section,
}


class RenderedReport(NamedTuple):
    """A rendered report, and a message for each of its parts that could not be computed."""

    html: str
    failure_messages: list[str]


def report(
    fits: Fit | Mapping[str, Fit],
    path: str | os.PathLike[str],
    *,
    by: HoldoutUnit | None = None,
    title: str | None = None,
    ranking: pd.DataFrame | None = None,
    cross_checks: Mapping[str, CrossCheck] | None = None,
    ppc: Mapping[str, pd.DataFrame] | None = None,
    tables: Mapping[str, pd.DataFrame] | None = None,
) -> Path:
    """Write a self-contained HTML report on one fit, or on several fits to the same data.

    The report ranks the fits by leave-one-out cross-validation (LOO), and shows each fit's
    convergence diagnostics, cross-check, coefficients and posterior predictive checks. It contains
    no script and no row of the data, and makes no network request.

    Parameters
    ----------
    fits : Fit or dict of str to Fit
        The result of a model's ``fit``, or several of them by name.
    path : str or path-like
        The output file, which must end in ``.html`` or ``.htm``. An earlier report or an empty file
        is replaced atomically.
    by : {"task", "person"}, optional
        The unit that LOO leaves out. The default is the unit of ``ranking`` if that is passed, and
        otherwise ``"task"``, or ``"person"`` if a column depends on a person's earlier choices.
    title : str, optional
        The heading of the page.
    ranking : pandas.DataFrame, optional
        The table that :func:`choicezoo.compare` returned for these fits. By default it is computed.
    cross_checks : dict of str to CrossCheck, optional
        Results of ``Fit.cross_check``, by fit name. Missing ones are computed.
    ppc : dict of str to pandas.DataFrame, optional
        Results of ``Fit.ppc``, by fit name. Missing ones are computed.
    tables : dict of str to pandas.DataFrame, optional
        Additional tables to include, by heading.

    Returns
    -------
    pathlib.Path
        The path of the report.

    Raises
    ------
    TypeError
        If ``fits`` holds anything but fits, such as a point estimate.
    ValueError
        If the fits have different data, or ``ranking`` does not match ``fits`` or ``by``.
    FileExistsError
        If ``path`` is a non-empty file that is not a choicezoo report.

    Warns
    -----
    RuntimeWarning
        For each part that could not be computed. The report shows the error in its place.

    See Also
    --------
    compare : Rank fits by cross-validation.

    Examples
    --------
    >>> import tempfile
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> fit = cz.MNL("alt + time + cost").fit(data, random_seed=0, progressbar=False)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = cz.report(fit, f"{directory}/commutes.html", title="Commuting")
    >>> path.name
    'commutes.html'
    """
    path = validate_report_path(path)
    entries = _create_entries(fits)
    _assign_precomputed(entries, "cross_checks", "cross_check", cross_checks)
    _assign_precomputed(entries, "ppc", "ppc", ppc)
    if tables is not None and not (
        isinstance(tables, Mapping)
        and all(isinstance(table, pd.DataFrame) for table in tables.values())
    ):
        raise TypeError("tables= must be a dict of DataFrames by heading.")

    page = render_report(entries, _resolve_ranking(entries, by, ranking), title, tables or {})
    write_report(path, page.html)
    for message in page.failure_messages:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return path


def _create_entries(fits: Any) -> list[ReportEntry]:
    """Validate the argument `fits`, and return an entry for each fit."""
    if isinstance(fits, Fit):
        fits = {type(fits.model).__name__: fits}
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("fits must be the result of a model's fit(), or a dict of those by name.")

    entries = [ReportEntry(name, fit) for name, fit in fits.items()]
    for entry in entries:
        if not isinstance(entry.fit, Fit):
            raise TypeError(
                f"{entry.name!r} is a {type(entry.fit).__name__}, but a report needs a model's "
                "fit(), since an estimate has no draws to check or score."
            )
        if not entry.fit.data.tasks.has_same_choices(entries[0].fit.data.tasks):
            raise ValueError(
                f"{entry.name!r} and {entries[0].name!r} were fitted to different data. Fit both "
                "to the same ChoiceData, or write a report for each."
            )
    return entries


def _assign_precomputed(
    entries: Sequence[ReportEntry], argument_name: str, method_name: str, results_by_name: Any
) -> None:
    """Cache the user's results of the `Fit` method `method_name` in the matching entries."""
    type_error = TypeError(
        f"{argument_name}= must be a dict of what {method_name}() returns, by the fits' names."
    )
    if results_by_name is not None and not isinstance(results_by_name, Mapping):
        raise type_error

    entries_by_name = {entry.name: entry for entry in entries}
    for name, result in (results_by_name or {}).items():
        if name not in entries_by_name:
            raise make_unknown_name_error("fit", name, entries_by_name, f"{argument_name}=")
        is_valid = _is_ppc_table(result) if method_name == "ppc" else isinstance(result, CrossCheck)
        if not is_valid:
            raise type_error
        setattr(entries_by_name[name], method_name, result)


def _is_ppc_table(value: Any) -> bool:
    return isinstance(value, pd.DataFrame) and value.index.names == ["check", "statistic"]


def _resolve_ranking(
    entries: Sequence[ReportEntry], by: HoldoutUnit | None, table: pd.DataFrame | None
) -> Ranking:
    """Validate the user's comparison `table`, or compute a ranking if it is None."""
    if by not in (None, *summary_text.PREDICTION_TARGETS):
        raise ValueError(f"by must be 'task' or 'person', not {by!r}.")
    if table is None:
        if by == "person" and entries[0].fit.data.tasks.roles.person is None:
            raise ValueError("by='person' needs data with a person column. Use by='task'.")
        return rank_fits(
            entries, by or choose_holdout_unit(entry.fit._problem for entry in entries)
        )

    validate_ranking(table)
    if set(table.index) != {entry.name for entry in entries}:
        raise ValueError(
            f"ranking= holds {format_values(table.index)}. Pass cz.compare() of these fits."
        )
    holdout_unit = table.attrs.get("by", by)
    if holdout_unit is None:
        raise ValueError("ranking= does not record its held-out unit. Pass by= as well.")
    if by not in (None, holdout_unit):
        raise ValueError(f"This ranking is by {holdout_unit}, not by {by}. Leave by= out.")
    return Ranking(holdout_unit, table)


def render_report(
    entries: Sequence[ReportEntry],
    ranking: Ranking,
    title: str | None,
    tables: Mapping[str, pd.DataFrame],
    notes: Sequence[str] = (),
) -> RenderedReport:
    """Compute every section, and render the page with the models in order of rank."""
    data = entries[0].fit.data
    comparison = ranking.table
    failure_messages = [
        _format_failure(f"a score for {name}", failure)
        for name, failure in ranking.unscored.items()
    ]

    ranking_context: dict[str, Any] = {"verdict": None, "ranking_table": None}
    if comparison is not None:
        rank_by_name = {name: index for index, name in enumerate(comparison.index)}
        entries = sorted(entries, key=lambda entry: rank_by_name.get(entry.name, len(rank_by_name)))
        parameter_counts = {
            entry.name: entry.parameter_count for entry in entries if entry.name in rank_by_name
        }
        ranking_context["verdict"] = summary_text.summarize_ranking(comparison, parameter_counts)
        if is_ranked(comparison).sum() > 1:
            ranking_context["ranking_table"] = sections.build_ranking_table(
                comparison, parameter_counts
            )
            ranking_context["fold_count"] = comparison.attrs.get("folds")
            figure = sections.render_figure(partial(plot.ranking, comparison), "The models' scores")
            ranking_context["ranking_figure"] = figure
            if isinstance(figure, Failure):
                failure_messages.append(_format_failure("the ranking's figure", figure))

    models = []
    for entry in entries:
        model_sections = {
            section_name: try_compute(partial(build_section, entry))
            for section_name, build_section in _SECTION_BUILDERS.items()
        }
        for section_name, section in model_sections.items():
            failure_messages += _list_failures(section, f"the {section_name} of {entry.name}")
        models.append({"name": entry.name, "model": entry.fit.model, "sections": model_sections})

    alternative_count = len(data.tasks.alts)
    max_listed_count = _MAX_LISTED_ALTERNATIVES
    if alternative_count > _MAX_LISTED_ALTERNATIVES:
        max_listed_count = _TRUNCATED_ALTERNATIVE_COUNT

    environment = get_template_environment(__package__)
    environment.tests["failed"] = lambda value: isinstance(value, Failure)
    html = environment.get_template("report.html").render(
        title=title or (DEFAULT_TITLE if len(entries) > 1 else f"Choice model: {entries[0].name}"),
        today=date.today().isoformat(),
        version=__version__,
        data_sizes=display.format_data_size(data),
        data_properties=display.get_data_properties(data),
        is_binary=data.tasks.is_binary,
        is_leave_future_out=data.times is not None and ranking.by == "task",
        alternatives=display.build_alternatives_table(data, max_listed_count),
        alternative_count=alternative_count,
        prediction_target=summary_text.PREDICTION_TARGETS[ranking.by],
        unscored=ranking.unscored,
        models=models,
        notes=notes,
        tables={heading: format_table(table) for heading, table in tables.items()},
        **ranking_context,
    )
    return RenderedReport(html, failure_messages)


def _list_failures(section: sections.ReportSection | Failure, description: str) -> list[str]:
    """Return a message for `section` if it failed, and otherwise for each figure that failed."""
    if isinstance(section, Failure):
        return [_format_failure(description, section)]
    return [
        _format_failure(f"a figure of {description}", figure)
        for figure in section.figures
        if isinstance(figure, Failure)
    ]


def _format_failure(description: str, failure: Failure) -> str:
    return f"The report lacks {description}. {failure.reason}"
