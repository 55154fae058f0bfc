"""Plot the effects of attributes on utility, by taste or segment."""

from collections.abc import Hashable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from choicezoo.analysis.patterns import (
    UNTESTED_CAVEAT,
    TastePatterns,
    get_item_labels,
    to_taste_patterns,
)
from choicezoo.plot import style
from choicezoo.results.result import Result
from choicezoo.utils.validation import validate_integer

_MAX_TITLE_LENGTH = 40  # in characters


def attributes(patterns: TastePatterns | Result, top: int = 10) -> Figure:
    """Plot the attributes with the largest positive and negative effects in each taste or segment.

    If ``patterns.uses_contrasts``, the bars are the contrasts.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.
    top : int, default 10
        The maximum number of attributes of each sign in a panel.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel per taste or segment.
    """
    patterns = to_taste_patterns(patterns)
    column = "contrast" if patterns.uses_contrasts else "effect"
    table = patterns.attributes(top).sort_values(column, ascending=False)
    title = "Top and bottom attributes"
    if table.empty and patterns.is_tested and not patterns.effects().empty:
        return _draw_message(f"No {column}'s interval excludes 0.", title, patterns)
    if table.empty:
        raise ValueError("The utility has no attribute with an effect, so there is none to draw.")
    return _draw_ranked_panels(patterns, table.assign(label=table["term"]), title)


def items(patterns: TastePatterns | Result, top: int = 10) -> Figure:
    """Plot the items that are most characteristic of each taste or segment.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it. For
        titles instead of ids, pass ``cz.taste_patterns(result, titles=...)``.
    top : int, default 10
        The maximum number of items in a panel.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel per taste or segment.
    """
    patterns = to_taste_patterns(patterns)
    table = patterns.items(top)
    title = "Characteristic items"
    if table.empty:
        return _draw_message("No item's contrast is clearly positive.", title, patterns)
    # Titles differ at the start, unlike the factor levels for which `style` keeps the end.
    labels = [
        label if len(label) <= _MAX_TITLE_LENGTH else f"{label[: _MAX_TITLE_LENGTH - 1]}…"
        for label in get_item_labels(table)
    ]
    return _draw_ranked_panels(patterns, table.assign(label=labels), title, max_columns=2)


def contrasts(patterns: TastePatterns | Result) -> Figure:
    """Plot how the effect of every attribute in each taste or segment differs from their mean.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one row per attribute and one panel per taste or segment.
    """
    patterns = to_taste_patterns(patterns)
    return _draw_all_terms(patterns, patterns.contrasts(), "Contrasts of attributes")


def effects(patterns: TastePatterns | Result) -> Figure:
    """Plot the effect of every attribute on utility in each taste or segment.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one row per attribute and one panel per taste or segment.
    """
    patterns = to_taste_patterns(patterns)
    return _draw_all_terms(patterns, patterns.effects(), "Effects of attributes")


def signs(patterns: TastePatterns | Result, least: float = 0.25, top: int = 20) -> Figure:
    """Plot the attributes whose effects have opposite signs in different tastes or segments.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.
    least : float, default 0.25
        The threshold, in utility, that both opposite effects must exceed in absolute value.
    top : int, default 20
        The maximum number of attributes. The most strongly opposed is first.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel per taste or segment. For a fit, each row also has the posterior
        probability that the signs differ.
    """
    validate_integer("top", top, 1)
    patterns = to_taste_patterns(patterns)
    table = patterns.signs(least)
    title = "Attributes whose sign differs"
    if table.empty:
        message = f"None does clearly, by more than {least:g} on each side."
        return _draw_message(message, title, patterns)

    if len(table) > top:
        title += f" ({top} of {len(table)})"
    table = table.head(top)
    figure = _draw_effect_panels(patterns, patterns.effects(), table.index)
    if "probability" in table:
        texts = [f"{probability:.2f}" for probability in table["probability"]]
        right_axis = style.annotate_rows(figure.axes[-1], texts)
        right_axis.set_ylabel("P(differs)", fontsize=style.FONT_SIZE, color=style.FOREGROUND_COLOR)
    return finalize_patterns_figure(figure, title, patterns)


def finalize_patterns_figure(figure: Figure, title: str, patterns: TastePatterns) -> Figure:
    """Finalize `figure` with the interval probability and the caveats of `patterns`."""
    return style.finalize_figure(figure, title, patterns.ci_prob, patterns.caveats)


def _draw_message(message: str, title: str, patterns: TastePatterns) -> Figure:
    """Draw a figure that contains only `message`, for an empty result."""
    figure, (axes,) = style.create_panels(1, 5, 0.8)
    axes.set_axis_off()
    axes.text(0.5, 0.5, message, ha="center")
    return style.finalize_figure(figure, title, caveats=patterns.caveats)


def _draw_ranked_panels(
    patterns: TastePatterns, table: pd.DataFrame, title: str, max_columns: int = 3
) -> Figure:
    """Draw a panel per taste or segment with its rows of `table`, named by the column `label`."""
    components = patterns.effects().index.unique(patterns.label)
    row_components = table.index.get_level_values(patterns.label)
    row_count = row_components.value_counts().max()
    width = max(2.6 + style.estimate_label_width(table["label"]), 5 / len(components))
    figure, panels = style.create_panels(
        len(components),
        width,
        0.8 + style.ROW_HEIGHT * row_count,
        max_columns=max_columns,
        sharex=True,
    )
    for axes, name in zip(panels, components, strict=True):
        rows = table[row_components == name]
        _draw_effect_bars(axes, rows, patterns.label, name)
        style.label_rows(axes, rows["label"], row_count)
        if rows.empty:
            axes.text(0.5, 0.5, "None is clear", ha="center", transform=axes.transAxes)
    caveats = patterns.caveats if patterns.is_tested else [*patterns.caveats, UNTESTED_CAVEAT]
    return style.finalize_figure(figure, title, patterns.ci_prob, caveats)


def _draw_all_terms(patterns: TastePatterns, table: pd.DataFrame, title: str) -> Figure:
    """Draw every row of `table`, which has the effects or their contrasts."""
    terms = table.index.unique("term")
    if terms.empty:
        raise ValueError("The utility has no attribute, so there is none to draw.")
    return finalize_patterns_figure(_draw_effect_panels(patterns, table, terms), title, patterns)


def _draw_effect_panels(patterns: TastePatterns, table: pd.DataFrame, terms: pd.Index) -> Figure:
    """Draw the `terms` of `table` in one row of panels, with a panel per taste or segment."""
    groups = table.groupby(level=patterns.label)
    panel_count = groups.ngroups
    width = max(1.6, 4.5 / panel_count) + (0.5 + style.estimate_label_width(terms)) / panel_count
    height = 0.9 + style.ROW_HEIGHT * len(terms)
    figure, panels = style.create_panels(
        panel_count, width, height, max_columns=panel_count, sharex=True
    )

    for axes, (name, group_table) in zip(panels, groups, strict=True):
        _draw_effect_bars(axes, group_table.loc[name].loc[terms], patterns.label, name)
        style.label_rows(axes, terms if axes is panels[0] else [], len(terms))
        style.shade_alternate_rows(axes, len(terms))
    return figure


def _draw_effect_bars(axes: Axes, table: pd.DataFrame, label: str, name: Hashable) -> None:
    """Draw the effects or contrasts in `table`, for the component `name` of the kind `label`."""
    is_contrast = "contrast" in table
    values = table["contrast" if is_contrast else "effect"]
    axes.barh(range(len(table)), values, 0.7, color=style.get_sign_colors(values))
    style.draw_intervals(axes, table)
    axes.axvline(0, color=style.GRAY, linewidth=0.8)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.use_sticky_edges = False
    x_label = f"Utility minus mean {label}" if is_contrast else "Effect on utility"
    axes.set(title=f"{label.capitalize()} {name}", xlabel=x_label)
