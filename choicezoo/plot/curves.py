"""Plot the weight curves and item effects of the geographic and repeat-consumption models."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from choicezoo.plot import style
from choicezoo.utils.validation import validate_integer

_AXIS_LABELS = {
    "distance": "Distance, in km",
    "rank": "Rank in distance",
    "lag": "Lag, in events",
    "elapsed": "Time elapsed",
}


def curves(table: pd.DataFrame) -> Figure:
    """Plot the estimated weight by distance, rank, lag or elapsed time, on logarithmic axes.

    A bucket is drawn at its upper edge. A bucket at 0 and an unbounded last bucket have separate
    markers beside the curve.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that ``cz.curves`` returns.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel per curve.
    """
    if not isinstance(table, pd.DataFrame) or "log_weight" not in table:
        raise TypeError("Pass the table that cz.curves() returns.")
    names = table.index.unique("curve")
    figure, panels = style.create_panels(len(names), 3.9, 3)

    for axes, name in zip(panels, names, strict=True):
        weight_table = np.exp(table.xs(name))
        weights = weight_table["log_weight"]
        lower = weight_table["lower"]
        upper = weight_table["upper"]
        x = table.xs(name).index.to_numpy()

        is_interior = (x > 0) & np.isfinite(x)
        interior_x = x[is_interior]
        axes.fill_between(
            interior_x, lower[is_interior], upper[is_interior], color=style.LIGHT_BLUE, linewidth=0
        )
        curve_marker = "" if is_interior.all() else "."
        axes.plot(interior_x, weights[is_interior], color=style.BLUE, marker=curve_marker)

        # A logarithmic axis cannot show 0 or infinity.
        endpoints = (
            (x == 0, interior_x[0] / 2, "s", "At 0"),
            (np.isinf(x), 2 * interior_x[-1], "D", "All larger values"),
        )
        for mask, endpoint_x, marker, label in endpoints:
            if mask.any():
                axes.vlines(endpoint_x, lower[mask], upper[mask], style.ORANGE)
                axes.plot(
                    endpoint_x, weights[mask], marker, color=style.ORANGE, markersize=4, label=label
                )
        axes.set(xscale="log", yscale="log", xlabel=_AXIS_LABELS[name], ylabel="Relative weight")
        axes.grid(color=style.GRID_COLOR)
    return style.finalize_figure(figure, "Learned weights", table.attrs.get("ci_prob"))


def quality(table: pd.DataFrame, top: int = 15) -> Figure:
    """Plot each item's log quality (item effect) against its choice count, and the top items.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that ``cz.quality`` returns.
    top : int, default 15
        The number of items with the highest quality to list in the second panel.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with two panels.
    """
    if not isinstance(table, pd.DataFrame) or "quality" not in table:
        raise TypeError("Pass the table that cz.quality() returns.")
    validate_integer("top", top, 1)

    top_items = table.nlargest(top, "quality")
    width = 3.6 + style.estimate_label_width(top_items.index) / 2
    height = max(1 + style.ROW_HEIGHT * len(top_items), 3)
    figure, (scatter_axes, top_axes) = style.create_panels(2, width, height)

    alpha = float(np.clip(300 / len(table), 0.15, 0.8))
    scatter_axes.plot(
        table["chosen"],
        table["quality"],
        ".",
        color=style.BLUE,
        alpha=alpha,
        markeredgewidth=0,
        rasterized=True,
    )
    scatter_axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    scatter_axes.set(xlabel="Times chosen", ylabel="Log quality", xlim=(-0.3, None))
    scatter_axes.grid(color=style.GRID_COLOR)

    y = range(len(top_items))
    top_axes.errorbar(
        top_items["quality"],
        y,
        xerr=top_items["sd"],
        fmt="o",
        color=style.FOREGROUND_COLOR,
        markersize=4,
    )
    style.label_rows(top_axes, top_items.index)
    top_axes.set(
        xlabel="Log quality, and one standard deviation", title=f"The best {len(top_items)}"
    )
    return style.finalize_figure(figure, "Learned quality")
