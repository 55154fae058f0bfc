"""Plot the number of persons by taste, segment and combination of tastes."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from choicezoo.analysis.patterns import TastePatterns, to_taste_patterns
from choicezoo.plot import style
from choicezoo.plot.taste_effects import finalize_patterns_figure
from choicezoo.results.result import Result

_NULL_BAND_COLOR = "#D9D9D9"


def holders(patterns: TastePatterns | Result) -> Figure:
    """Plot the number of persons who have each taste, or belong to each segment.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    patterns = to_taste_patterns(patterns)
    table = patterns.holders()
    figure, (axes,) = style.create_panels(1, 5.5, _compute_panel_height(table))
    _draw_person_counts(axes, table, patterns.label.capitalize())
    return finalize_patterns_figure(figure, f"Persons by {patterns.label}", patterns)


def per_person(patterns: TastePatterns | Result) -> Figure:
    """Plot the number of persons with each number of tastes, against independent memberships.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel of counts and a panel of their differences from independence.
    """
    patterns = to_taste_patterns(patterns)
    figure = _draw_independence_comparison(patterns.per_person(), "Number of tastes")
    return finalize_patterns_figure(figure, "Tastes per person", patterns)


def pairs(patterns: TastePatterns | Result) -> Figure:
    """Plot the number of persons with each pair of tastes, against independent memberships.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel of counts and a panel of their differences from independence.
    """
    patterns = to_taste_patterns(patterns)
    figure = _draw_independence_comparison(patterns.pairs(), "Tastes")
    return finalize_patterns_figure(figure, "Pairs of tastes", patterns)


def triples(patterns: TastePatterns | Result) -> Figure:
    """Plot the number of persons with each triple of tastes, against independent memberships.

    Parameters
    ----------
    patterns : TastePatterns or Result
        The object that ``cz.taste_patterns`` returns, or a fit or an estimate to pass to it.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel of counts and a panel of their differences from independence.
    """
    patterns = to_taste_patterns(patterns)
    figure = _draw_independence_comparison(patterns.triples(), "Tastes")
    return finalize_patterns_figure(figure, "Triples of tastes", patterns)


def _compute_panel_height(table: pd.DataFrame) -> float:
    return 1.1 + 1.2 * style.ROW_HEIGHT * max(len(table), 3)


def _draw_person_counts(axes: Axes, table: pd.DataFrame, y_label: str) -> None:
    axes.barh(range(len(table)), table["persons"], 0.7, color=style.LIGHT_BLUE)
    style.draw_intervals(axes, table)
    style.label_rows(axes, table.index)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.set(xlabel="Persons", ylabel=y_label)


def _draw_independence_comparison(table: pd.DataFrame, y_label: str) -> Figure:
    """Draw person counts, and their differences from the expected counts under independence."""
    figure, (count_axes, difference_axes) = style.create_panels(
        2, 4, _compute_panel_height(table) + 0.3
    )
    y = np.arange(len(table))
    _draw_person_counts(count_axes, table, y_label)
    count_axes.plot(table["independent"], y, "D", color=style.ORANGE, ms=5, label="If independent")

    half_width = 2 * table["chance"]  # two standard deviations under independence
    difference_axes.barh(
        y, 2 * half_width, 0.7, -half_width, color=_NULL_BAND_COLOR, label="Within chance (2 sd)"
    )
    difference_axes.axvline(0, color=style.GRAY, linewidth=0.8)
    style.draw_intervals(difference_axes, table, "difference_")
    difference_axes.plot(table["difference"], y, "o", color=style.BLUE, ms=5)
    style.label_rows(difference_axes, table.index)

    max_difference = table.filter(like="difference").abs().max(axis=None)
    x_limit = 1.1 * max(max_difference, half_width.max(), 1)
    difference_axes.set(xlabel="Persons more than if independent", xlim=(-x_limit, x_limit))
    return figure
