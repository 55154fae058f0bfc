"""Plot willingness to pay, part-worths, attribute importance and preference heterogeneity."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from choicezoo.plot import style
from choicezoo.utils.numerics import TINY
from choicezoo.utils.validation import validate_integer

_COMPONENT_DIMS = ("segment", "taste")
_MAX_PART_WORTH_ROWS = 100  # by default


def _validate_table(table: Any, required_column: str, method_name: str) -> None:
    if not isinstance(table, pd.DataFrame) or required_column not in table:
        raise TypeError(f"Pass the table that {method_name}() returns.")


def _iter_panels(
    table: pd.DataFrame, row_labels: Any = None, extra_width: float = 0.0
) -> Iterator[tuple[Axes, pd.DataFrame]]:
    """Yield a labeled panel and its rows of `table` for the population, or each component."""
    outer_level = table.index.names[0]
    panel_tables = {None: table}
    if outer_level in _COMPONENT_DIMS:
        panel_tables = {name: table.xs(name) for name in table.index.unique(outer_level)}
    if row_labels is None:
        row_labels = next(iter(panel_tables.values())).index

    width = (
        (4.5 if len(panel_tables) == 1 else 2.6)
        + extra_width
        + style.estimate_label_width(row_labels)
    )
    height = 1 + style.ROW_HEIGHT * 1.2 * len(row_labels)
    _, panels = style.create_panels(len(panel_tables), width, height, sharex=True)
    for axes, (name, panel_table) in zip(panels, panel_tables.items(), strict=True):
        style.label_rows(axes, row_labels)
        axes.axvline(0, color=style.GRAY, linewidth=0.8)
        axes.spines["left"].set_visible(False)
        axes.set_title("" if name is None else f"{outer_level.capitalize()} {name}")
        yield axes, panel_table


def _finalize_parent_figure(axes: Axes, table: pd.DataFrame, title: str) -> Figure:
    ci_prob = table.attrs.get("ci_prob") if table["lower"].notna().any() else None
    return style.finalize_figure(axes.get_figure(root=True), title, ci_prob)  # type: ignore[arg-type]


def _draw_quantiles(axes: Axes, table: pd.DataFrame) -> None:
    """Draw each row's median with its interval, and any quantiles over persons as bands."""
    # A price coefficient of 0 makes a ratio infinite. Clip its band just beyond the finite values.
    magnitudes = table.abs()
    finite_magnitudes = magnitudes.where(np.isfinite(magnitudes)).filter(regex="^q|median|er$")
    limit = 1.2 * finite_magnitudes.max(axis=None)
    table = table.clip(-limit, limit)

    y = np.arange(len(table))
    if "q10" in table:
        axes.hlines(
            y, table["q10"], table["q90"], style.LIGHT_BLUE, linewidth=3, label="80% of persons"
        )
        axes.hlines(
            y, table["q25"], table["q75"], style.LIGHT_BLUE, linewidth=10, label="50% of persons"
        )
    style.shade_alternate_rows(axes, len(table))
    style.draw_intervals(axes, table)
    axes.plot(table["median"], y, "o", color=style.FOREGROUND_COLOR, markersize=4, label="Median")


def wtp(table: pd.DataFrame) -> Figure:
    """Plot the median willingness to pay for each term, and its quantiles over persons.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that a result's ``wtp`` returns, by population, segment or taste.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel for the population, or one per segment or taste.

    Raises
    ------
    ValueError
        If the table was computed with ``by="person"``.
    """
    _validate_table(table, "median", "wtp")
    if "wrong_sign" not in table:
        raise ValueError("There are too many persons to draw. Pass wtp() without by='person'.")

    for axes, panel_table in _iter_panels(table):
        _draw_quantiles(axes, panel_table)
        x_label = f"Value of one unit, in {table.attrs.get('price', 'money')}"
        axes.set_xlabel(x_label, parse_math=False)
    return _finalize_parent_figure(axes, table, "Willingness to pay")


def spread(table: pd.DataFrame) -> Figure:
    """Plot the distribution of each coefficient over persons.

    Terms have different units, so each row is scaled separately.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that a result's ``spread`` returns.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel for the population, or one per segment or taste.
    """
    _validate_table(table, "positive", "spread")
    columns = ["median", "lower", "upper", "q10", "q25", "q75", "q90"]
    term_scales = table[columns].abs().max(axis=1).groupby(level="term").max() + TINY

    for axes, panel_table in _iter_panels(table, extra_width=1.9):
        _draw_quantiles(axes, panel_table[columns].div(term_scales[panel_table.index], axis=0))
        texts = [
            f"{row.q10:.3g}, with no variation"
            if row.q10 == row.q90
            else f"{row.q10:.3g} to {row.q90:.3g}, {row.positive:.0%} above 0"
            for row in panel_table.itertuples()
        ]
        style.annotate_rows(axes, texts)
        axes.set(xlim=(-1.05, 1.05), xticks=[0], xlabel="Coefficient, each on its own scale")
    return _finalize_parent_figure(axes, table, "Preference heterogeneity")


def part_worths(table: pd.DataFrame, top: int | None = None) -> Figure:
    """Plot the part-worth of each level, grouped by attribute.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that a result's ``part_worths`` returns.
    top : int, optional
        The maximum number of attributes. Those with the widest range of part-worths are shown. By
        default, as many as fit in 100 rows.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel for the population, or one per segment or taste.
    """
    _validate_table(table, "worth", "part_worths")
    grouped_values = table["worth"].groupby(level="attribute", sort=False)
    ranges = grouped_values.max() - grouped_values.min()
    attribute_order = ranges.sort_values(ascending=False, kind="stable").index
    if top is None:
        level_counts = table.index.to_frame(index=False).groupby("attribute")["level"].nunique()
        top = max(int((level_counts[attribute_order].cumsum() <= _MAX_PART_WORTH_ROWS).sum()), 1)
    validate_integer("top", top, 1)

    title = "Part-worths"
    if len(attribute_order) > top:
        title += f": widest {top} of {len(attribute_order)} attributes"
    table = table[table.index.isin(attribute_order[:top], level="attribute")]
    rows = table.index.to_frame()[["attribute", "level"]].drop_duplicates()
    attribute_codes = pd.factorize(rows["attribute"])[0]

    for axes, panel_table in _iter_panels(table, list(rows["attribute"] + " = " + rows["level"])):
        values = panel_table["worth"]
        axes.barh(range(len(panel_table)), values, 0.7, color=style.get_sign_colors(values))
        style.draw_intervals(axes, panel_table)
        for row in np.flatnonzero(attribute_codes % 2 == 0):
            axes.axhspan(row - 0.5, row + 0.5, color=style.STRIPE_COLOR, linewidth=0, zorder=0)
        axes.use_sticky_edges = False
        axes.set_xlabel("Mean utility, against the attribute's first level")
    return _finalize_parent_figure(axes, table, title)


def importance(table: pd.DataFrame) -> Figure:
    """Plot the relative importance of each attribute, in descending order.

    Parameters
    ----------
    table : pandas.DataFrame
        The table that a result's ``importance`` returns.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel for the population, or one per segment or taste.
    """
    _validate_table(table, "importance", "importance")
    mean_importance = table["importance"].groupby(level="attribute", sort=False).mean()
    attribute_order = mean_importance.sort_values(ascending=False, kind="stable").index

    for axes, panel_table in _iter_panels(table, attribute_order):
        values = panel_table["importance"][attribute_order]
        axes.barh(range(len(panel_table)), values, 0.7, color=style.LIGHT_BLUE)
        style.draw_intervals(axes, panel_table.loc[attribute_order])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_xlabel("Share of a person's utility range")
    return _finalize_parent_figure(axes, table, "Importance of attributes")
