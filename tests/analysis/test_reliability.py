"""Comparisons and analyses take each fit's convergence diagnostics and intervals into account."""

import warnings
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
from arviz_stats.utils import ELPDDataLFO

import choicezoo as cz
from tests.support.component_results import StubMultiTasteResult
from tests.support.synthetic_fits import (
    ROLES,
    format_ranking_summary,
    get_commute_data,
    get_estimate,
    get_figure_text,
    make_fit,
    patch_fit,
    uses_synthetic_fits,
)

pytestmark = uses_synthetic_fits

ELPD_FIELDS = (
    "elpd",
    "se",
    "p",
    "n_samples",
    "n_data_points",
    "scale",
    "warning",
    "good_k",
    "elpd_i",
)


@pytest.mark.parametrize(
    ("fit_options", "details"),
    [({"chain_offset": 5}, "R-hat 1."), ({"divergent_count": 300}, "300 of 2,000 draws divergent")],
)
def test_compare_does_not_rank_unconverged_fit(fit_options, details):
    usable_fits = {"cost": make_fit("cost"), "time": make_fit("time")}
    unconverged_fit = make_fit("time + cost", **fit_options)
    expected = az.compare({name: fit.loo() for name, fit in usable_fits.items()}, round_to="none")
    assert unconverged_fit.loo(refits=0).elpd > expected["elpd"].max()  # it would rank first

    with pytest.warns(cz.ConvergenceWarning, match=f"'both' did not converge \\({details}"):
        ranking = cz.compare({"both": unconverged_fit} | usable_fits)

    assert list(ranking.index) == [*expected.index, "both"]
    columns = ["elpd", "elpd_diff", "dse", "weight"]
    np.testing.assert_allclose(ranking[columns][:2], expected[columns])
    assert ranking.loc["both", ["rank", "elpd", "elpd_diff"]].isna().all()
    assert list(ranking.loc["both", ["weight", "diag_elpd"]]) == [0, "not converged"]

    text = format_ranking_summary(ranking, {"both": 2, "time": 1, "cost": 1})
    assert "provisional" in text
    assert f"both did not converge ({details}" in text
    assert "Not converged, so not ranked" in get_figure_text(cz.plot.ranking(ranking))


@pytest.mark.parametrize(
    ("fit_options", "expected_label", "is_provisional"),
    [
        ({}, "", False),
        ({"chain_offset": 0.3}, "minor warnings", False),
        ({"divergent_count": 2}, "minor warnings", False),
        ({"chain_offset": 0.75}, "failed checks", True),
        ({"divergent_count": 100}, "failed checks", True),
    ],
)
def test_compare_ranks_fit_with_mild_failures(fit_options, expected_label, is_provisional):
    fit = make_fit("time + cost", **fit_options)
    assert fit.converged == (not fit_options)

    with warnings.catch_warnings(action="error"):
        ranking = cz.compare({"cost": make_fit("cost"), "both": fit})

    assert list(ranking.loc["both", ["rank", "diag_elpd"]]) == [0, expected_label]
    assert ranking.loc["both", "r_hat"] == pytest.approx(az.rhat(fit.idata)["coef"].max().item())
    text = format_ranking_summary(ranking, {"both": 2, "cost": 1})
    assert ("provisional" in text) == is_provisional


def test_compare_accepts_leave_future_out(monkeypatch):
    fits = {"cost": make_fit("cost"), "both": make_fit("time + cost")}
    expected = cz.compare(fits)
    settings = {"forecast_horizon": 1, "min_observations": 5, "refits": [], "n_refits": 0}
    for fit in fits.values():
        score = ELPDDataLFO(**{name: getattr(fit.loo(), name) for name in ELPD_FIELDS}, **settings)
        monkeypatch.setattr(fit, "loo", lambda *_, score=score, **__: score)

    pd.testing.assert_frame_equal(cz.compare(fits), expected)


def test_taste_patterns_omits_effect_whose_interval_contains_zero():
    rng = np.random.default_rng(0)
    mean = np.array([[0, 3.0, 1.0, -2.0], [0, -1.0, 0.5, 1.0]])
    sd = np.array([[1, 4.0, 0.1, 0.1], [1, 3.0, 3.0, 3.0]])

    patterns = cz.taste_patterns(StubMultiTasteResult(rng.normal(mean, sd, (1000, 2, 4))))

    assert list(patterns.attributes()["term"]) == ["x2", "x3"]
    assert patterns.signs().empty
    assert len(patterns.effects()) == 6
    assert "likes x2; dislikes x3" in repr(patterns)
    assert "x1" not in repr(patterns)
    assert repr(patterns).count("no clear effect") == 1


def test_taste_patterns_filters_estimate_by_standard_errors():
    table = get_commute_data().to_frame()
    table["noise"] = np.random.default_rng(0).normal(size=len(table))
    data = cz.ChoiceData.from_long(table, **ROLES)
    estimate = cz.LatentClass("time + noise", 1).estimate(data, random_seed=0)
    z_values = (estimate.params["coef"] / estimate.se["coef"]).to_series().abs().droplevel(0)
    assert z_values["noise"] < 1.5
    assert z_values["time"] > 2

    assert list(cz.taste_patterns(estimate).attributes()["term"]) == ["time"]


def test_taste_patterns_and_figures_state_r_hat():
    fit = make_fit("time + cost", chain_offset=2, segments=2)
    expected = f"not converged: R-hat {fit.summary()['r_hat'].max():.2f}"

    with pytest.warns(cz.ConvergenceWarning, match="R-hat"):
        patterns = cz.taste_patterns(fit)

    assert expected in repr(patterns)
    assert expected in get_figure_text(cz.plot.effects(patterns))
    assert expected in get_figure_text(cz.plot.coefficients(fit))


@pytest.mark.parametrize(("chain_offset", "expected"), [(0, 1), (5, None)])
def test_choose_count_does_not_recommend_unconverged_fit(chain_offset, expected, monkeypatch):
    fits = {1: make_fit("cost", chain_offset), 2: make_fit("time + cost", 5)}
    patch_fit(monkeypatch, cz.LatentClass, lambda model: fits[model.segments])

    with pytest.warns(cz.ConvergenceWarning, match="R-hat"):
        selection = cz.choose_count(cz.LatentClass("cost", 1), get_commute_data(), [1, 2], by="loo")

    assert selection.best == selection.recommended == expected
    assert selection.table.loc[2, "status"] == "not converged"
    assert selection.results[2] is fits[2]
    assert "scores best" not in repr(selection)
    if expected is not None:
        assert "Not converged" in get_figure_text(cz.plot.count(selection))


def test_sweep_reports_convergence_status(monkeypatch):
    fits = {"cost": make_fit("cost"), "time": make_fit("time", 5)}
    patch_fit(monkeypatch, cz.MNL, lambda model: fits[model.utility])

    result = cz.sweep({name: cz.MNL(name) for name in fits}, get_commute_data())

    assert list(result.table["status"]) == ["ok", "not converged"]
    assert f"{fits['time'].summary()['r_hat'].max():.3f}" in repr(result)


def test_sweep_separates_conditional_loglik(monkeypatch):
    estimate = get_estimate("cost")
    point_estimate = replace(estimate._point_estimate, is_conditional=True, parameter_count=None)
    results = {"cost": estimate, "time": cz.Estimate(estimate._problem, point_estimate)}
    monkeypatch.setattr(cz.MNL, "estimate", lambda model, *_, **__: results[model.utility])
    models = {name: cz.MNL(name) for name in results}

    table = cz.sweep(models, get_commute_data(), how="estimate").table

    assert list(table["loglik"].dropna().index) == ["cost"]
    assert table.loc["time", "conditional_loglik"] == estimate.loglik
