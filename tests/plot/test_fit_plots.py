"""Figures of coefficients, model rankings and cross-checks."""

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from tests.support.report_fits import (
    LARGE_MODEL,
    SMALL_MODEL,
    get_fits,
    make_ranking,
    uses_report_fits,
)

pytestmark = uses_report_fits


def get_marker_positions(figure):
    return {line.get_label(): list(line.get_xdata()) for line in figure.axes[0].lines}


def test_coefficients_matches_results_by_term():
    fit = get_fits()[LARGE_MODEL]
    estimate = get_fits()[SMALL_MODEL].cross_check().estimate
    draws = fit.idata["posterior"]["coef"]

    figure = cz.plot.coefficients({LARGE_MODEL: fit, "estimate": estimate}, ci_prob=0.95)

    (axes,) = figure.axes
    assert figure._repr_png_()
    assert figure.legends[0].get_texts()[0].get_text() == LARGE_MODEL
    np.testing.assert_allclose(axes.lines[0].get_xdata(), draws.median(("chain", "draw")))
    np.testing.assert_allclose(axes.lines[1].get_xdata(), [*estimate.params["coef"].data, np.nan])
    interval_width = np.ptp(axes.collections[1].get_segments()[2][:, 0])
    standard_error = estimate.se["coef"].sel(term="time").item()
    assert interval_width == pytest.approx(2 * 1.96 * standard_error, rel=1e-3)

    table = fit.data.to_frame()
    task_mean = table.groupby(["person", "trip"])["cost"].transform("mean")
    within_task_sd = (table["cost"] - task_mean).std()
    scaled_coef = cz.plot.coefficients(fit, scaled=True).axes[0].lines[0].get_xdata()[-1]
    expected = within_task_sd * draws.sel(term="cost").median().item()
    assert scaled_coef == pytest.approx(expected, rel=0.01)

    assert len(cz.plot.coefficients(fit, top=2).axes[0].get_yticks()) == 2
    assert len(cz.plot.coefficients(dict.fromkeys("abcdefg", estimate)).axes) == 7
    with pytest.raises(ValueError, match="Unknown variable 'coef_sd'"):
        cz.plot.coefficients(fit, "coef_sd")


def test_ranking_and_cross_check_mark_each_outcome():
    ranking = make_ranking([0, -3, -20], [0, 1, 3], ["", "", "rough"])
    markers = get_marker_positions(cz.plot.ranking(ranking))
    assert markers["Tied with it"] == [-3]
    assert markers["Worse"] == [-20]
    assert markers["In doubt"] == [-20]

    table = pd.DataFrame({"z": [0.1, -3, 0.5], "limit": 1, "passed": [True, False, True]})
    cross_check = cz.CrossCheck(table, get_fits()[SMALL_MODEL].cross_check().estimate)
    markers = get_marker_positions(cz.plot.cross_check(cross_check, top=2))
    assert markers == {"Agrees": [0.5], "Disagrees": [-3]}
