"""Plot elasticities, scenarios and demand curves."""

import numpy as np
import xarray as xr
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from choicezoo.plot import style
from choicezoo.postestimation.demand import Demand
from choicezoo.postestimation.scenario import Scenario

_MAX_ALTERNATIVE_COUNT = 40  # in one figure
_MAX_ROWS_WITH_INTERVALS = 20  # of a heatmap
_MAX_COLUMNS_WITH_INTERVALS = 8
_DIVERGING_COLORMAP = LinearSegmentedColormap.from_list(
    "signed", [style.ORANGE, "white", style.BLUE]
)


def _format_percent(share: float, _: float) -> str:
    return f"{round(100 * share, 10):zg}%".replace("-", "\N{MINUS SIGN}")


def elasticities(values: xr.DataArray) -> Figure:
    """Plot own and cross elasticities as an annotated heatmap.

    With more than 40 alternatives, those with the largest absolute elasticities are shown.
    Intervals are printed for up to 20 rows and 8 columns.

    Parameters
    ----------
    values : xarray.DataArray
        The array that a result's ``elasticities`` returns, with the coordinates ``median``,
        ``lower`` and ``upper``.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    if not isinstance(values, xr.DataArray) or "wrt" not in values.dims:
        raise TypeError(
            f"values must be the DataArray from elasticities(), not this {type(values).__name__}."
        )

    title = "Elasticities of shares"
    for dim, other_dim in (("alt", "wrt"), ("wrt", "alt")):
        if values.sizes[dim] > _MAX_ALTERNATIVE_COUNT:
            order = np.argsort(-abs(values["median"]).max(other_dim).to_numpy(), kind="stable")
            values = values.isel({dim: np.sort(order[:_MAX_ALTERNATIVE_COUNT])})
            title = f"The {_MAX_ALTERNATIVE_COUNT} alternatives with the largest elasticities"

    median = values["median"].to_numpy()
    lower = values["lower"].to_numpy()
    upper = values["upper"].to_numpy()
    row_labels = list(values["alt"].to_numpy())
    column_labels = list(values["wrt"].to_numpy())
    shows_intervals = (
        len(column_labels) <= _MAX_COLUMNS_WITH_INTERVALS
        and len(row_labels) <= _MAX_ROWS_WITH_INTERVALS
        and not np.isnan(lower).all()
    )

    cell_width = 1.05 if shows_intervals else 0.5
    cell_height = 0.5 if shows_intervals else 0.26
    column_label_height = 0 if shows_intervals else style.estimate_label_width(column_labels)
    width = max(cell_width * len(column_labels), 2.5) + 0.8 + style.estimate_label_width(row_labels)
    height = cell_height * len(row_labels) + 0.8 + column_label_height
    figure, (axes,) = style.create_panels(1, width, height)

    # The color scale extends past the largest value, so that dark text is readable on every cell.
    norm = CenteredNorm(halfrange=1.6 * np.nanmax(abs(median)) or 1)
    axes.imshow(median, _DIVERGING_COLORMAP, norm, aspect="auto")
    for (row, column), value in np.ndenumerate(median):
        text = f"{value:z.2f}"
        if shows_intervals:
            text += f"\n{lower[row, column]:.2f} to {upper[row, column]:.2f}"
        axes.text(column, row, text, ha="center", va="center")

    style.label_rows(axes, row_labels)
    rotation = 90 if not shows_intervals or style.estimate_label_width(column_labels) > 1 else 0
    tick_labels = style.abbreviate_labels(column_labels)
    axes.set_xticks(
        range(len(column_labels)), tick_labels, parse_math=False, usetex=False, rotation=rotation
    )
    axes.tick_params(labeltop=False)
    axes.set_ylim(len(row_labels) - 0.5, -0.5)
    axes.grid(False)
    axes.set_ylabel("Percent change in the share of")
    axes.set_xlabel(f"when {values.attrs.get('column', 'it')} rises 1% for", parse_math=False)
    return style.finalize_figure(
        figure, title, values.attrs.get("ci_prob") if shows_intervals else None
    )


def scenario(result: Scenario) -> Figure:
    """Plot each alternative's share with its baseline, and the change between them.

    With more than 40 alternatives, those with the largest absolute change are shown.

    Parameters
    ----------
    result : Scenario
        The object that a result's ``scenario`` returns.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel of shares and a panel of changes.
    """
    if not isinstance(result, Scenario):
        raise TypeError(
            f"result must be the Scenario from scenario(), not a {type(result).__name__}."
        )

    table = result.shares
    title = "Shares"
    if len(table) > _MAX_ALTERNATIVE_COUNT:
        title += f" of the {_MAX_ALTERNATIVE_COUNT} that change most"
        change_ranks = table["change"].abs().rank(method="first", ascending=False)
        table = table[change_ranks <= _MAX_ALTERNATIVE_COUNT]

    width = 3 + style.estimate_label_width(table.index) / 2
    figure, (share_axes, change_axes) = style.create_panels(
        2, width, 1.1 + 1.4 * style.ROW_HEIGHT * len(table)
    )
    y = np.arange(len(table))
    share_axes.barh(y, table["share"], 0.7, color=style.LIGHT_BLUE, label="Scenario")
    share_axes.plot(table["baseline"], y, "D", color=style.ORANGE, markersize=5, label="Baseline")
    change_axes.barh(y, table["change"], 0.7, color=style.get_sign_colors(table["change"]))
    change_axes.axvline(0, color=style.GRAY, linewidth=0.8)
    change_axes.spines["left"].set_visible(False)
    change_axes.use_sticky_edges = False

    for axes, prefix, label in ((share_axes, "", "Share"), (change_axes, "change_", "Change")):
        style.draw_intervals(axes, table, prefix)
        style.label_rows(axes, [] if prefix else table.index, len(table))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(_format_percent)
        axes.set_xlabel(label)
    return style.finalize_figure(
        figure, title, result.ci_prob if table["lower"].notna().any() else None
    )


def demand(result: Demand) -> Figure:
    """Plot share and profit against price, and mark the price that maximizes expected profit.

    Parameters
    ----------
    result : Demand
        The object that a result's ``demand`` returns.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel for the share and a panel for the profit.
    """
    if not isinstance(result, Demand):
        raise TypeError(f"result must be the Demand from demand(), not a {type(result).__name__}.")

    table = result.table
    best = result.best
    has_intervals = np.isfinite(best["lower"])
    figure, (share_axes, profit_axes) = style.create_panels(2, 3.8, 3)
    for axes, name, prefix in ((share_axes, "share", ""), (profit_axes, "profit", "profit_")):
        lower = table[f"{prefix}lower"]
        upper = table[f"{prefix}upper"]
        axes.fill_between(table.index, lower, upper, color=style.LIGHT_BLUE, linewidth=0)
        axes.plot(table.index, table[name], color=style.BLUE)
        if has_intervals:
            axes.axvspan(best["lower"], best["upper"], color=style.ORANGE, alpha=0.15, linewidth=0)
        label = f"Best price, {best['price']:.4g}"
        axes.axvline(best["price"], color=style.ORANGE, linestyle="--", label=label)
        axes.set_xlabel(str(table.index.name), parse_math=False)
        axes.set_ylabel(name.capitalize())
        axes.grid(color=style.GRID_COLOR)

    share_axes.yaxis.set_major_formatter(_format_percent)
    share_axes.set_ylim(bottom=0)
    title = f"Demand for {style.abbreviate_labels([result.alt])[0]}"
    return style.finalize_figure(figure, title, result.ci_prob if has_intervals else None)
