"""Reports of unconverged fits and inapplicable checks, and the parameter counts of models."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.reporting import sections
from choicezoo.reporting.report_data import ReportEntry
from tests.support.paths import SAVED_DIRECTORY
from tests.support.synthetic_fits import (
    format_ranking_summary,
    get_figure_text,
    make_fit,
    skip_report_figures,
    uses_synthetic_fits,
)

pytestmark = uses_synthetic_fits


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
@pytest.mark.parametrize("chain_offset", [0, 5])
def test_report_names_no_best_model_without_two_usable_fits(chain_offset, tmp_path, monkeypatch):
    skip_report_figures(monkeypatch)
    fits = {"both": make_fit("time + cost", 5), "cost": make_fit("cost", chain_offset)}
    ranking = cz.compare(fits)
    assert ranking["weight"].sum() == (1 if chain_offset == 0 else 0)
    assert "Best" not in get_figure_text(cz.plot.ranking(ranking))
    ppc_tables = {name: fit.ppc(draws=100).loc[["share"]] for name, fit in fits.items()}

    html = cz.report(fits, tmp_path / "report.html", ppc=ppc_tables).read_text(encoding="utf-8")

    assert "could not be ranked" in html
    assert "both did not converge (R-hat" in html
    assert "predicts best" not in html


def test_build_predictive_section_omits_inapplicable_check(monkeypatch):
    skip_report_figures(monkeypatch)
    entry = ReportEntry("cost", make_fit("time + cost"))
    entry.ppc = entry.fit.ppc(draws=100).loc[["share", "switching"]].assign(flagged=False, note="")
    entry.ppc.loc["switching", ["replicated", "lower", "upper", "z"]] = np.nan
    entry.ppc.loc["switching", "note"] = "does not apply"

    section = sections.build_predictive_section(entry)

    assert [row[0] for row in section.table.rows] == ["share"]
    assert section.text == ["Note on switching: does not apply."]
    assert [axes.get_title() for axes in cz.plot.ppc(entry.ppc).axes] == ["Share"]


@pytest.mark.parametrize(
    ("differences", "expected", "unexpected"),
    [
        ([0, -30], "mixed predicts best", "simpler"),
        ([0, -2], "Prefer latent, the simplest", "Prefer mixed"),
    ],
)
def test_summarize_ranking_compares_effective_parameters(differences, expected, unexpected):
    columns = {"elpd": differences, "elpd_diff": differences, "dse": [0, 5], "p": [900, 310]}
    ranking = pd.DataFrame(columns, ["mixed", "latent"]).assign(diag_elpd="")

    text = format_ranking_summary(ranking, {"mixed": 12, "latent": 20})

    assert expected in text
    assert unexpected not in text


def test_parameter_count_counts_free_shares_only():
    entry = ReportEntry("latent", make_fit("time + cost", segments=2))

    assert entry.parameter_count == 2 * 2 + 1


def test_parameter_count_counts_skewed_terms_once():
    estimate = cz.load(SAVED_DIRECTORY / "families-2.nc")
    rng = np.random.default_rng(0)
    posterior = estimate.params.expand_dims(chain=range(2), draw=range(100))
    posterior = posterior.map(lambda values: values * rng.uniform(0.9, 1, values.shape))
    fit = cz.Fit(estimate._problem, xr.DataTree.from_dict({"posterior": posterior}), None)

    # Means, standard deviations, one correlation and the covariate effects.
    assert ReportEntry("families", fit).parameter_count == 3 + 3 + 1 + 2
