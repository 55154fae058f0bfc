"""Plot scores by the number of components, and an estimator's trace by iteration."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from choicezoo.analysis.count import CountChoice
from choicezoo.plot import style

_METRIC_TITLES = {
    "objective": "Objective",
    "reassigned_picks": "Picks reassigned",
    "reassigned_persons": "Persons reassigned",
    "loglik": "Held-out log-likelihood",
    "accuracy": "Held-out accuracy",
    "precision": "Held-out precision",
    "recall": "Held-out recall",
    "f1": "Held-out F1",
    "true_positives": "Held-out true positives",
    "elpd": "LOO elpd",
}
# Differences beyond this many error bars are off scale, or they would compress the decisive ones.
_MAX_DIFFERENCE_IN_ERROR_BARS = 5
_MIN_ERROR_BAR = 4
_MAX_MARKED_ITERATIONS = 30  # a longer trace is a line without markers


def count(choice: CountChoice) -> Figure:
    """Plot the score for each number of tastes or segments, and its difference from the best.

    Parameters
    ----------
    choice : CountChoice
        The object that ``cz.choose_count`` returns.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with a panel of scores and a panel of differences with two standard errors.

    Raises
    ------
    ValueError
        If ``choice`` has no recommended number.
    """
    if not isinstance(choice, CountChoice):
        raise TypeError(f"Pass what choose_count returns, not a {type(choice).__name__}.")
    if choice.recommended is None:
        raise ValueError(choice.verdict)

    table = choice.table
    component_name = str(table.index.name)
    score_column = table.columns[0]
    scores = table[score_column]
    figure, (score_axes, difference_axes) = style.create_panels(2, 4, 3.2, sharex=True)
    score_axes.plot(scores.dropna(), "o-", color=style.BLUE, ms=5)
    score_axes.set(ylabel=_METRIC_TITLES[score_column], xticks=table.index)
    score_axes.ticklabel_format(axis="y", useOffset=False)

    # The recommended number and all larger ones set the scale of the differences.
    differences = table["difference"]
    error_bars = 2 * table["se"]
    contenders = table.loc[choice.recommended :]
    error_scale = max(2 * contenders["se"].max(), _MIN_ERROR_BAR)
    lower_limit = -_MAX_DIFFERENCE_IN_ERROR_BARS * error_scale + contenders["difference"].min()
    is_on_scale = differences >= lower_limit
    is_off_scale = differences < lower_limit
    difference_axes.axhline(0, color=style.GRAY, linewidth=0.8)
    difference_axes.errorbar(
        table.index[is_on_scale],
        differences[is_on_scale],
        error_bars[is_on_scale],
        fmt="o",
        color=style.BLUE,
        ms=5,
    )
    difference_axes.set(ylabel="Difference from the best, ± 2 se")

    edge_transform = difference_axes.get_xaxis_transform()
    is_unconverged = table["status"] == "not converged"
    edge_series = (
        (is_off_scale, "v", "Far below"),
        (scores.isna() & ~is_unconverged, "X", "Failed"),
        (is_unconverged, "P", "Not converged"),
    )
    for mask, marker, label in edge_series:
        if mask.any():
            x = table.index[mask]
            difference_axes.plot(
                x, [0.04] * len(x), marker, color=style.GRAY, label=label, transform=edge_transform
            )

    for axes, values in ((score_axes, scores), (difference_axes, differences[is_on_scale])):
        redundant_values = values[table["surplus"] > 0].dropna()
        if len(redundant_values):
            label = "With redundant components"
            axes.plot(redundant_values, "s", color=style.ORANGE, ms=6, label=label, zorder=3)
        recommended = values[[choice.recommended]]
        axes.plot(
            recommended,
            "o",
            color=style.FOREGROUND_COLOR,
            ms=13,
            fillstyle="none",
            label="Recommended",
        )
        x_limits = (table.index[0] - 0.5, table.index[-1] + 0.5)
        axes.set(xlabel=component_name.capitalize(), xlim=x_limits)
        axes.grid(axis="y", color=style.GRID_COLOR)
        axes.margins(y=0.12)
    return style.finalize_figure(figure, f"The number of {component_name}")


def trace(estimate: Any) -> Figure:
    """Plot each column of an estimate's ``trace`` by iteration.

    Several estimates are shown as their mean, with a band of one standard deviation. A run that
    stopped early is padded with its last values, so that every iteration averages the same runs.

    Parameters
    ----------
    estimate : Estimate or iterable of Estimate
        One or more estimates by IMML, CCCP or ``method="em"``.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, with one panel per column.

    Raises
    ------
    ValueError
        If an estimate has no trace.
    """
    is_collection = isinstance(estimate, Iterable) and not isinstance(estimate, str | pd.DataFrame)
    traces = [_get_trace(run) for run in (estimate if is_collection else [estimate])]
    if not traces:
        raise ValueError("The list of estimates is empty.")

    iterations = pd.Index(sorted({iteration for table in traces for iteration in table.index}))
    runs = pd.concat([table.reindex(iterations, method="ffill") for table in traces]).astype(float)
    mean = runs.groupby(level=0).mean()
    sd = runs.groupby(level=0).std()

    figure, panels = style.create_panels(
        len(mean.columns), 3.3 if len(mean.columns) > 1 else 5, 2.4
    )
    line_format = "o-" if len(iterations) <= _MAX_MARKED_ITERATIONS else "-"
    for axes, name in zip(panels, mean.columns, strict=True):
        axes.plot(mean[name], line_format, color=style.BLUE, ms=3)
        if len(traces) > 1:
            lower = mean[name] - sd[name]
            upper = mean[name] + sd[name]
            lower = lower.clip(lower=0) if runs[name].min() >= 0 else lower
            axes.fill_between(
                iterations, lower, upper, color=style.LIGHT_BLUE, alpha=0.6, linewidth=0
            )
        axes.set_title(_METRIC_TITLES.get(name, str(name)), parse_math=False)
        axes.set(xlabel="Iteration", xlim=(iterations[0] - 0.5, iterations[-1] + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(axis="y", color=style.GRID_COLOR)

    title_suffix = f": mean ± sd of {len(traces)} runs" if len(traces) > 1 else ""
    return style.finalize_figure(figure, f"Progress by iteration{title_suffix}")


def _get_trace(estimate: Any) -> pd.DataFrame:
    table = getattr(estimate, "trace", None)
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise ValueError(
            f"This {type(estimate).__name__} has no trace of iterations. Pass an estimate by IMML, "
            "CCCP or method='em', or a list of those. For a fit's chains, use ArviZ's plot_trace."
        )
    return table
