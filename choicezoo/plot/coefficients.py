"""Plot coefficients and their intervals, for one result or several."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from choicezoo.design.scaling import compute_standardization_matrix
from choicezoo.plot import style
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit
from choicezoo.results.reliability import assess_reliability
from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.validation import validate_integer, validate_probability

_MAX_MARKERS_PER_PANEL = 90  # with more, each series gets a separate panel
_MAX_PANEL_COLUMNS = 6


def coefficients(
    results: Fit | Estimate | Mapping[str, Fit | Estimate],
    variable: str = "coef",
    *,
    scaled: bool = False,
    top: int | None = None,
    ci_prob: float = 0.89,
) -> Figure:
    """Draw a forest plot, with a row per term and a series per result, segment or taste.

    A fit is shown by its posterior median and equal-tailed interval, and an estimate by its value
    and Wald interval.

    Parameters
    ----------
    results : Fit, Estimate or mapping
        One result, or a dict of results by name.
    variable : str, default "coef"
        The variable to plot. It must have a value for each term or nest, as ``"coef_sd"`` does.
    scaled : bool, default False
        Whether to multiply by each term's standard deviation, which makes terms with different
        units comparable.
    top : int, optional
        The maximum number of terms. Those with the largest absolute values are shown.
    ci_prob : float, default 0.89
        The probability of the intervals.

    Returns
    -------
    matplotlib.figure.Figure
        The figure. Its title names any fit whose diagnostics are unreliable.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> figure = cz.plot.coefficients(cz.MNL("alt + time + cost").estimate(data))
    >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
    ['alt[car]', 'alt[rail]', 'time', 'cost']
    """
    validate_probability("ci_prob", ci_prob)
    series = _collect_series(results, variable, scaled, ci_prob)
    combined_table = pd.concat(series.values())
    magnitudes = combined_table["centre"].abs().groupby(level=0, sort=False).max()

    row_labels = magnitudes.index
    title = "Coefficients" if variable == "coef" else variable
    if top is not None:
        validate_integer("top", top, 1)
        if len(row_labels) > top:
            title += f": largest {top} of {len(row_labels)}"
            row_labels = row_labels[magnitudes.rank(method="first", ascending=False) <= top]
    series = {name: table.reindex(row_labels) for name, table in series.items()}

    marker_count = len(series) * len(row_labels)
    fits_one_panel = (
        len(series) <= len(style.SERIES_STYLES) and marker_count <= _MAX_MARKERS_PER_PANEL
    )
    if fits_one_panel or len(series) == 1:
        figure = _draw_overlaid_series(series, row_labels)
    else:
        figure = _draw_faceted_series(series, row_labels)

    is_single_panel = len(figure.axes) == 1
    x_label = "Coefficient" if variable == "coef" else "Value"
    if scaled:
        separator = " " if is_single_panel else "\n"
        x_label += f"{separator}times the term's sd"
    for axes in figure.axes:
        axes.axvline(0, color=style.GRAY, linewidth=0.8)
        axes.spines["left"].set_visible(False)
        axes.locator_params(axis="x", nbins=6 if is_single_panel else 3)
        style.shade_alternate_rows(axes, len(row_labels))
        axes.set_xlabel(x_label)

    shown_ci_prob = ci_prob if combined_table["lower"].notna().any() else None
    return style.finalize_figure(figure, title, shown_ci_prob, _list_caveats(results))


def _list_caveats(results: Any) -> list[str]:
    """Return a line of warning for each fit whose draws are unreliable."""
    named_results = results if isinstance(results, Mapping) else {"This fit": results}
    caveats = []
    for name, result in named_results.items():
        if isinstance(result, Fit):
            reliability = assess_reliability(result)
            if not reliability.is_trusted:
                caveats.append(f"{name} may be wrong ({reliability}).")
    return caveats


def _collect_series(
    results: Any, variable: str, scaled: bool, ci_prob: float
) -> dict[str, pd.DataFrame]:
    """Return a table for each result and component that has `variable`, by legend label."""
    named_results = results if isinstance(results, Mapping) else {"": results}
    if not named_results or not all(
        isinstance(result, Fit | Estimate) for result in named_results.values()
    ):
        raise TypeError("Pass a fit or an estimate, or a dict of them by name.")

    series = {
        ", ".join(filter(None, (str(name), component_label))): table
        for name, result in named_results.items()
        if variable in result.model.variable_dims
        for component_label, table in _iter_component_tables(result, variable, scaled, ci_prob)
    }
    if not series:
        valid_names = dict.fromkeys(
            name for result in named_results.values() for name in result.model.variable_dims
        )
        raise make_unknown_name_error("variable", variable, valid_names, "variable=")
    return series


def _iter_component_tables(
    result: Fit | Estimate, variable: str, scaled: bool, ci_prob: float
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield a label and a table of intervals for the population, or each segment or taste."""
    problem = result._problem
    values = _compute_intervals(result, variable, ci_prob)
    dims = result.model.variable_dims[variable]
    component_dim = (
        problem.component_dim if len(dims) > 1 and dims[0] == problem.component_dim else None
    )
    if len(dims) != (2 if component_dim else 1):
        raise ValueError(
            f"{variable!r} has the dims {dims}, so it cannot be drawn with one row per value. Read "
            "it in summary()."
        )

    if scaled:
        if dims[-1] != "term":
            raise ValueError(f"scaled= needs a value for each term, unlike {variable!r}.")
        term_sd = np.diag(compute_standardization_matrix(problem.design))[: values.sizes["term"]]
        values = values * xr.DataArray(term_sd, dims="term")

    # In WTP space the other terms are in money, and must not be mistaken for utilities.
    unit_label = f"in units of {result.model.wtp_space}" if result.model.wtp_space else ""
    for component in problem.coords[component_dim] if component_dim else [None]:
        component_values = values
        component_label = ""
        if component_dim:
            component_values = values.sel({component_dim: component}, drop=True)
            component_label = f"{component_dim} {component}"
        table = component_values.to_dataframe()[["centre", "lower", "upper"]].rename(index=str)
        yield ", ".join(filter(None, (component_label, unit_label))), table


def _compute_intervals(result: Fit | Estimate, variable: str, ci_prob: float) -> xr.Dataset:
    """Compute the central value and the interval of `variable`.

    A posterior uses the median, since the mean of a ratio or a log-normal can be unstable.
    """
    tail_probability = (1 - ci_prob) / 2
    if isinstance(result, Fit):
        draws = result.idata["posterior"].to_dataset()[variable]
        quantiles = draws.quantile([0.5, tail_probability, 1 - tail_probability], ("chain", "draw"))
        center, lower, upper = (quantiles.isel(quantile=i, drop=True) for i in range(3))
    else:
        center = result.params[variable]
        half_width = np.nan if result.se is None else -ndtri(tail_probability) * result.se[variable]
        lower = center - half_width
        upper = center + half_width

    arrays = {"centre": center, "lower": lower, "upper": upper}
    return xr.Dataset({name: array.reset_coords(drop=True) for name, array in arrays.items()})


def _draw_overlaid_series(series: dict[str, pd.DataFrame], row_labels: pd.Index) -> Figure:
    """Draw all series in one panel, offset vertically within each row."""
    series_count = len(series)
    row_height = max(style.ROW_HEIGHT, 0.085 * series_count + 0.1) * (
        1.3 if len(row_labels) < 8 else 1
    )
    height = 0.7 + row_height * len(row_labels)
    if series_count > 1:
        height += 0.25  # for the legend
    figure, (axes,) = style.create_panels(1, 3.6 + style.estimate_label_width(row_labels), height)

    for series_index, (name, table) in enumerate(series.items()):
        y_offset = (series_index - (series_count - 1) / 2) * 0.75 / series_count
        _draw_series(axes, table, y_offset, *style.SERIES_STYLES[series_index])
        if name:
            # Matplotlib omits from the legend a label that starts with an underscore.
            axes.lines[-1].set_label(f" {name}" if name.startswith("_") else name)
    style.label_rows(axes, row_labels)
    return figure


def _draw_faceted_series(series: dict[str, pd.DataFrame], row_labels: pd.Index) -> Figure:
    """Draw each series in a separate panel."""
    column_count = min(len(series), _MAX_PANEL_COLUMNS)
    width = max(1.7, 4.5 / column_count) + style.estimate_label_width(row_labels) / column_count
    height = 1.3 + style.ROW_HEIGHT * len(row_labels)
    figure, panels = style.create_panels(
        len(series), width, height, max_columns=column_count, sharex=True
    )

    for axes, (name, table) in zip(panels, series.items(), strict=True):
        _draw_series(axes, table, 0, *style.SERIES_STYLES[0])
        is_first_column = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
        style.label_rows(axes, row_labels if is_first_column else [], len(row_labels))
        axes.set_title("\n".join(style.abbreviate_labels(name.split(", "), 22)))
    return figure


def _draw_series(axes: Axes, table: pd.DataFrame, y_offset: float, color: str, marker: str) -> None:
    y = np.arange(len(table)) + y_offset
    axes.hlines(y, table["lower"], table["upper"], color, linewidth=1.4)
    axes.plot(table["centre"], y, marker, color=color, markersize=4.5)
