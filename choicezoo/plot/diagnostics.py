"""Plot predictive checks, the cross-check against a point estimate, and a model comparison."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from choicezoo.analysis.ranking import (
    compute_tie_margin,
    has_unreliable_elpd,
    is_ranked,
    is_tied_with_best,
    validate_ranking,
)
from choicezoo.plot import style
from choicezoo.results.cross_check import CrossCheck
from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.validation import validate_integer

_MAX_ROWS_MULTI_PANEL = 12
_MAX_ROWS_SINGLE_PANEL = 60


def ppc(
    table: pd.DataFrame, checks: str | Sequence[str] | None = None, *, top: int | None = None
) -> Figure:
    """Plot observed statistics against their predictive intervals, with one panel per check.

    A check that does not apply to the model is omitted.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that ``ppc`` or ``prior_ppc`` returns.
    checks : str or sequence of str, optional
        The names of the checks to plot. By default, all.
    top : int, optional
        The maximum number of statistics per panel. Those with the largest absolute z-score are
        shown. By default, 60 for one check and 12 for several.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    if not isinstance(table, pd.DataFrame) or table.index.names != ["check", "statistic"]:
        raise TypeError("Pass the table that ppc() or prior_ppc() returns.")
    available_names = list(table.index.unique("check"))
    if checks is None:
        names = available_names
    else:
        names = [checks] if isinstance(checks, str) else list(checks)
    for name in names:
        if name not in available_names:
            raise make_unknown_name_error("check", name, available_names, "checks=")

    if top is None:
        top = _MAX_ROWS_MULTI_PANEL if len(names) > 1 else _MAX_ROWS_SINGLE_PANEL
    validate_integer("top", top, 1)
    names = [name for name in names if table.xs(name)["lower"].notna().any()]
    if not names:
        raise ValueError("None of these checks applies to this model. Read the column 'note'.")

    full_tables = {name: table.xs(name) for name in names}
    panel_tables = {
        name: rows[rows["z"].abs().rank(method="first", ascending=False, na_option="top") <= top]
        for name, rows in full_tables.items()
    }
    label_width = max(style.estimate_label_width(rows.index) for rows in panel_tables.values())
    row_count = max(3, *map(len, panel_tables.values()))
    width = 2.6 + label_width
    if len(names) == 1:
        width = max(width, 4.2)
    figure, panels = style.create_panels(len(names), width, 0.8 + style.ROW_HEIGHT * row_count)

    for axes, (name, rows) in zip(panels, panel_tables.items(), strict=True):
        y = np.arange(len(rows))
        is_flagged = rows["flagged"].to_numpy()
        axes.hlines(
            y, rows["lower"], rows["upper"], style.LIGHT_BLUE, linewidth=7, label="Replicates"
        )
        series = (
            (~is_flagged, "o", 4, style.FOREGROUND_COLOR, "Observed"),
            (is_flagged, "X", 7, style.ORANGE, "Flagged"),
        )
        for mask, marker, size, color, label in series:
            if mask.any():
                axes.plot(rows["observed"][mask], y[mask], marker, c=color, ms=size, label=label)
        style.label_rows(axes, rows.index)
        axes.locator_params(axis="x", nbins=4)

        title = style.abbreviate_labels([name[:1].upper() + name[1:]])[0]
        if len(full_tables[name]) > top:
            title += f"\nworst {top} of {len(full_tables[name])}"
        axes.set_title(title, parse_math=False)
    return style.finalize_figure(figure, "Observed against replicated choices", 0.89)


def cross_check(check: CrossCheck, top: int = 30) -> Figure:
    """Plot each comparison of a posterior with a point estimate, against its tolerance.

    Parameters
    ----------
    check : CrossCheck
        The result of a fit's ``cross_check``.
    top : int, default 30
        The maximum number of comparisons. Those that are worst relative to their tolerance are
        shown.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    if not isinstance(check, CrossCheck):
        raise TypeError("Pass what a fit's cross_check() returns.")
    validate_integer("top", top, 1)

    table = check.table
    if "z" in table:
        values = table["z"]
        lower = -table["limit"]
        upper = table["limit"]
        discrepancy = values.abs() / upper
        x_label = "Difference, in standard errors"
    else:
        values = table["agreement"]
        lower = table["limit"]
        upper = table["limit"] * 0 + 1
        discrepancy = (1 - values) / (1 - lower)
        x_label = "Agreement, where 1 is perfect"

    is_shown = discrepancy.rank(method="first", ascending=False, na_option="top") <= top
    values = values[is_shown]
    has_passed = table["passed"][is_shown].to_numpy(bool)
    y = np.arange(is_shown.sum())
    figure, (axes,) = style.create_panels(
        1, 3.2 + style.estimate_label_width(values.index), 1 + style.ROW_HEIGHT * len(y)
    )

    axes.hlines(y, lower[is_shown], upper[is_shown], style.LIGHT_BLUE, linewidth=7, label="Allowed")
    series = (
        (has_passed, "o", 4, style.FOREGROUND_COLOR, "Agrees"),
        (~has_passed, "X", 7, style.ORANGE, "Disagrees"),
    )
    for mask, marker, size, color, label in series:
        if mask.any():
            axes.plot(values[mask], y[mask], marker, c=color, ms=size, label=label)
    for row in y[~np.isfinite(values)]:
        axes.text(0.01, row, "undefined", va="center", transform=axes.get_yaxis_transform())
    style.label_rows(axes, values.index)
    axes.set_xlabel(x_label)
    axes.locator_params(axis="x", nbins=5)

    title = "The posterior against the estimate"
    if len(table) > top:
        title += f": worst {top} of {len(table)}"
    return style.finalize_figure(figure, title)


def ranking(table: pd.DataFrame) -> Figure:
    """Plot each model's difference in elpd from the best model.

    Each line extends two standard errors of the difference, and at least 4, to either side. A model
    whose line reaches 0 is tied with the best.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that ``cz.compare`` returns, in its original order.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    validate_ranking(table)
    difference = table["elpd_diff"]
    tie_margin = compute_tie_margin(table)
    y = np.arange(len(table))
    tied_mask = is_tied_with_best(table).to_numpy()
    unreliable_mask = has_unreliable_elpd(table).to_numpy()
    ranked_mask = is_ranked(table).to_numpy()
    height = 1 + 1.5 * style.ROW_HEIGHT * len(table)
    figure, (axes,) = style.create_panels(1, 3.8 + style.estimate_label_width(table.index), height)

    lower = difference - tie_margin
    upper = difference + tie_margin
    axes.hlines(y[1:], lower[1:], upper[1:], style.GRAY, linewidth=1.4)
    series = (
        ((y == 0) & (ranked_mask.sum() > 1), "*", 12, style.BLUE, "Best"),
        (tied_mask & (y > 0), "o", 6, style.BLUE, "Tied with it"),
        (ranked_mask & ~tied_mask, "s", 6, style.FOREGROUND_COLOR, "Worse"),
    )
    for mask, marker, size, color, label in series:
        if mask.any():
            axes.plot(difference[mask], y[mask], marker, c=color, ms=size, label=label)
    if unreliable_mask.any():
        axes.plot(
            difference[unreliable_mask],
            y[unreliable_mask],
            "o",
            c=style.ORANGE,
            ms=14,
            fillstyle="none",
            label="In doubt",
        )

    for row in y[~ranked_mask]:
        text = "Not converged, so not ranked"
        axes.text(0.01, row, text, va="center", transform=axes.get_yaxis_transform())
    if ranked_mask.sum() == 1:
        axes.text(0.01, 0, "The only usable fit", va="center", transform=axes.get_yaxis_transform())

    axes.axvline(0, color=style.GRAY, linewidth=0.8, zorder=1)
    axes.spines["left"].set_visible(False)
    axes.margins(x=0.08)
    style.label_rows(axes, table.index)
    axes.set_xlabel("Difference in elpd from the best, ± the tie margin")
    title_suffix = f", by {table.attrs['by']}" if "by" in table.attrs else ""
    return style.finalize_figure(figure, f"Predicting held-out choices{title_suffix}")
