"""Figures show the values of their tables, render labels literally and change no global state."""

import sys
from dataclasses import replace
from functools import cache
from io import BytesIO
from itertools import pairwise
from types import SimpleNamespace

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import choicezoo as cz
from tests.support.component_results import (
    StubMultiTasteResult,
    get_holdout_selection,
    get_latent_class_estimate,
    get_multi_taste_estimate,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a collapsed layout

PATTERN_TABLES = [
    "effects",
    "contrasts",
    "attributes",
    "items",
    "signs",
    "holders",
    "per_person",
    "pairs",
    "triples",
]


@cache
def get_patterns():
    """Return taste patterns with intervals, and with term names that are invalid mathtext."""
    rng = np.random.default_rng(0)
    coef = rng.normal(rng.normal(0, 2, (3, 5)), 0.2, (50, 3, 5))
    term_names = ["$5 to $10", "$a_^$", "_under", "very " * 30 + "long"]
    result = StubMultiTasteResult(
        coef, person_count=60, conditional_draw_count=25, term_names=term_names
    )
    return cz.taste_patterns(result)


@cache
def get_estimate_and_market():
    """Return a mixed logit estimate and one choice set, with labels that are invalid mathtext."""
    table = cz.datasets.commutes(persons=80, random_seed=0).rename(columns={"cost": "$a_^$"})
    table["mode"] = table["mode"].replace("bus", "$b_^$")
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    model = cz.MixedLogit("alt + time + `$a_^$`", {"time": "normal", "$a_^$": "-censored"})
    return model.estimate(data, random_seed=0, draws=64), table.head(3)


def get_tick_labels(axes):
    return [text.get_text() for text in axes.get_yticklabels()]


def get_bar_widths(axes):
    return [bar.get_width() for bar in axes.containers[0]]


def get_intervals(axes):
    return [segment[:, 0] for segment in axes.collections[0].get_segments()]


def get_open_figure_numbers():
    pyplot = sys.modules.get("matplotlib.pyplot")
    return pyplot.get_fignums() if pyplot else []


def make_estimate_with_trace(**columns):
    table = pd.DataFrame(columns)
    return SimpleNamespace(trace=table.set_axis(pd.RangeIndex(1, len(table) + 1, name="round")))


@pytest.mark.parametrize("table_name", PATTERN_TABLES)
def test_pattern_plot_preserves_global_state(table_name):
    plot_table = getattr(cz.plot, table_name)
    initial_rc_params = mpl.rcParams.copy()
    initial_figure_numbers = get_open_figure_numbers()

    figure = plot_table(get_patterns())

    assert isinstance(figure, Figure)
    assert "89% intervals" in figure.get_suptitle()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict.__eq__(mpl.rcParams, initial_rc_params)
    assert get_open_figure_numbers() == initial_figure_numbers
    assert "intervals" not in plot_table(get_multi_taste_estimate()).get_suptitle()


def test_attributes_and_signs_bars_match_tables():
    patterns = get_patterns()

    attributes = patterns.attributes(top=1).sort_values("effect", ascending=False)
    for taste, axes in enumerate(cz.plot.attributes(patterns, top=1).axes, 1):
        expected = attributes.loc[taste]
        np.testing.assert_allclose(get_bar_widths(axes), expected["effect"])
        np.testing.assert_allclose(get_intervals(axes), expected[["lower", "upper"]])
        assert [label[:9] for label in get_tick_labels(axes)] == list(expected["term"].str[:9])

    signs = patterns.signs()
    for taste, axes in enumerate(cz.plot.signs(patterns).axes, 1):
        np.testing.assert_allclose(get_bar_widths(axes), signs[f"taste[{taste}]"])


def test_pairs_bars_match_table():
    table = get_patterns().pairs()

    count_axes, difference_axes = cz.plot.pairs(get_patterns()).axes

    assert get_tick_labels(count_axes) == list(table.index)
    np.testing.assert_allclose(get_bar_widths(count_axes), table["persons"])
    np.testing.assert_allclose(count_axes.lines[0].get_xdata(), table["independent"])
    np.testing.assert_allclose(difference_axes.lines[-1].get_xdata(), table["difference"])
    expected_intervals = table[["difference_lower", "difference_upper"]]
    np.testing.assert_allclose(get_intervals(difference_axes), expected_intervals)


def test_effects_does_not_parse_mathtext():
    figure = cz.plot.effects(get_patterns())
    svg_buffer = BytesIO()

    figure.savefig(svg_buffer, format="svg")  # raises if "$a_^$" is parsed as mathtext

    assert get_tick_labels(figure.axes[0])[:3] == ["$5 to $10", "$a_^$", "_under"]
    assert not any(text.get_parse_math() for text in figure.axes[0].get_yticklabels())
    assert b"$5 to $10" in svg_buffer.getvalue()


def test_effects_labels_do_not_overlap_with_84_terms_and_6_tastes():
    coef = np.random.default_rng(0).normal(size=(1, 6, 85))

    figure = cz.plot.effects(StubMultiTasteResult(coef))
    figure.draw_without_rendering()

    boxes = [text.get_window_extent() for text in figure.axes[0].get_yticklabels()]
    assert len(boxes) == 84
    assert len(figure.axes) == 6
    assert all(upper.y0 >= lower.y1 and lower.x0 >= 0 for upper, lower in pairwise(boxes))


def test_signs_shows_message_for_empty_table():
    (axes,) = cz.plot.signs(get_patterns(), least=99).axes

    assert "None does" in axes.texts[0].get_text()


def test_pattern_plots_label_segments_and_reject_pairs():
    estimate = get_latent_class_estimate()

    assert cz.plot.attributes(estimate).axes[1].get_title() == "Segment 2"
    with pytest.raises(ValueError, match="exactly one segment"):
        cz.plot.pairs(estimate)


def test_count_marks_each_status():
    selection = get_holdout_selection()
    table = selection.table

    figure = cz.plot.count(replace(selection, table=table.reindex([*table.index, 5])))
    figure.draw_without_rendering()

    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), table["loglik"])
    markers = {line.get_label(): list(line.get_xdata()) for line in figure.axes[1].lines}
    assert markers["Recommended"] == [3]
    assert markers["With redundant components"] == [4]
    assert markers["Failed"] == [5]
    with pytest.raises(TypeError, match="choose_count"):
        cz.plot.count(table)


def test_trace_has_one_panel_per_column():
    estimate = make_estimate_with_trace(objective=[-9, -5, -4], f1=[np.nan, 0.5, 0.7])

    figure = cz.plot.trace(estimate)

    assert [axes.get_title() for axes in figure.axes] == ["Objective", "Held-out F1"]
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), [[1, -9], [2, -5], [3, -4]])
    cz.plot.trace(make_estimate_with_trace(objective=[-9])).draw_without_rendering()


def test_trace_pads_shorter_run_with_last_value():
    estimates = [
        make_estimate_with_trace(objective=[-9, -5, -4]),
        make_estimate_with_trace(objective=[-7, -2]),
    ]

    (axes,) = cz.plot.trace(estimates).axes

    np.testing.assert_allclose(axes.lines[0].get_ydata(), [-8, -3.5, -3])
    vertices = axes.collections[0].get_paths()[0].vertices
    last_bounds = vertices[vertices[:, 0] == 3, 1]
    np.testing.assert_allclose([last_bounds.min(), last_bounds.max()], [-3 - 2**0.5, -3 + 2**0.5])


@pytest.mark.parametrize(
    ("argument", "message"), [([], "empty"), (object(), "no trace of iterations")]
)
def test_trace_rejects_missing_trace(argument, message):
    with pytest.raises(ValueError, match=message):
        cz.plot.trace(argument)


def test_postestimation_plots_match_tables():
    estimate, market = get_estimate_and_market()
    price_column = "$a_^$"
    tables = {
        "wtp": estimate.wtp(price_column, draws=20),
        "spread": estimate.spread(draws=20),
        "part_worths": estimate.part_worths(draws=20),
        "importance": estimate.importance(draws=20),
        "elasticities": estimate.elasticities(price_column, market, draws=20),
        "scenario": estimate.scenario(market, remove="car", draws=20),
        "demand": estimate.demand(
            "$b_^$", market, price=price_column, prices=[0, 3, 6, 9], cost=-1e-9, draws=20
        ),
    }

    figures = {name: getattr(cz.plot, name)(table) for name, table in tables.items()}

    for name, figure in figures.items():
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert "89%" in figure.get_suptitle()
        with pytest.raises(TypeError, match=rf"{name}\(\)"):
            getattr(cz.plot, name)(estimate)

    axes = {name: figure.axes for name, figure in figures.items()}
    sorted_importance = np.sort(tables["importance"]["importance"])
    assert np.allclose(axes["wtp"][0].lines[-1].get_xdata(), tables["wtp"]["median"])
    assert np.allclose(get_bar_widths(axes["part_worths"][0]), tables["part_worths"]["worth"])
    assert np.allclose(get_bar_widths(axes["importance"][0])[::-1], sorted_importance)
    assert np.allclose(axes["elasticities"][0].images[0].get_array(), tables["elasticities"])
    assert np.allclose(get_bar_widths(axes["scenario"][1]), tables["scenario"].shares["change"])
    assert np.allclose(axes["demand"][1].lines[0].get_ydata(), tables["demand"].table["profit"])


def test_tree_truncates_long_labels_to_distinct_strings():
    names = [
        f"{'the same start ' * 3}{color}{' and the same end' * 3}"
        for color in ("red", "rose", "tan")
    ]

    labels = get_tick_labels(cz.plot.tree({"nest": [*names, "two\nlines"]}).axes[0])

    assert len(set(labels)) == 4
    assert max(map(len, labels)) <= 40
    assert "two lines" in labels


def test_part_worths_shows_attributes_with_largest_ranges():
    index = pd.MultiIndex.from_product([range(84), [*"abcd"]], names=["attribute", "level"])
    table = pd.DataFrame({"worth": np.outer(range(84), range(4)).ravel(), "lower": 0, "upper": 0})
    table = table.set_axis(index).rename(index=str)

    figure = cz.plot.part_worths(table)

    assert "widest 25 of 84" in figure.get_suptitle()
    assert get_tick_labels(figure.axes[0])[0] == "59 = a"
    assert len(get_tick_labels(cz.plot.part_worths(table, top=2).axes[0])) == 8


def test_ppc_title_and_legend_fit_narrow_figure():
    index = pd.MultiIndex.from_product([["share"], ["a", "b"]], names=["check", "statistic"])
    columns = {"observed": 1, "lower": 0, "upper": 2, "z": 0, "flagged": [True, False]}

    figure = cz.plot.ppc(pd.DataFrame(columns, index))
    figure.draw_without_rendering()

    for artist in (*figure.texts, *figure.legends):
        box = artist.get_window_extent()
        assert box.x0 >= 0
        assert box.x1 <= figure.bbox.x1
