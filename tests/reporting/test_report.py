"""The HTML report and the notebook displays, rendered in Chromium."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.reporting.summary_text import summarize_ranking
from tests.support.report_fits import (
    JAPANESE_LABEL,
    LARGE_MODEL,
    MARKUP_LABEL,
    MATHTEXT_LABEL,
    SMALL_MODEL,
    get_fits,
    make_ranking,
    uses_report_fits,
)

pytestmark = uses_report_fits


@cache
def get_ppc_tables():
    return {name: fit.ppc(draws=100).loc[["share"]] for name, fit in get_fits().items()}


def raise_error(*_, **__):
    raise ArithmeticError("<i>it broke</i>")


@pytest.fixture(scope="module")
def page_and_events(browser, tmp_path_factory):
    """The loaded report, and the URLs of its requests together with its console messages."""
    path = tmp_path_factory.mktemp("report") / "r.html"
    table = pd.DataFrame({MARKUP_LABEL: [MARKUP_LABEL]})
    with warnings.catch_warnings(action="error"):
        cz.report(get_fits(), path, title=MARKUP_LABEL, tables={MARKUP_LABEL: table})

    page = browser.new_context(offline=True).new_page()
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    return page, events


def test_report_is_self_contained(page_and_events):
    page, events = page_and_events

    element_ids = page.evaluate("[...document.querySelectorAll('[id]')].map(node => node.id)")
    link_targets = page.evaluate("[...document.links].map(link => link.hash.slice(1))")

    assert events == [page.url]
    assert page.locator(".headline").inner_text() == f"{LARGE_MODEL} predicts best."
    assert page.locator("figure svg").count() >= 7
    assert len(element_ids) == len(set(element_ids))
    assert set(link_targets) <= set(element_ids)


def test_report_escapes_labels(page_and_events):
    page, _ = page_and_events

    headers = set(page.locator("#data th").all_inner_texts())
    svg_texts = set(page.locator("svg text").all_text_contents())

    assert page.locator("img, b, script").count() == 0
    assert page.title() == page.locator("h1").inner_text() == MARKUP_LABEL
    assert {MARKUP_LABEL, MATHTEXT_LABEL, JAPANESE_LABEL} <= headers
    assert {SMALL_MODEL, LARGE_MODEL, f"alt[{MARKUP_LABEL}]", f"alt[{MATHTEXT_LABEL}]"} <= svg_texts


def test_report_values_match_fit(page_and_events):
    page, _ = page_and_events
    fit = get_fits()[LARGE_MODEL]

    cells = page.locator("#coefficients-1 tr", has_text="coef[cost]").locator("td")
    quantiles = [float(text) for text in cells.all_inner_texts()]
    draws = fit.idata["posterior"]["coef"].sel(term="cost")
    np.testing.assert_allclose(quantiles, np.quantile(draws, [0.5, 0.055, 0.945]), rtol=5e-3)

    elpd_text = page.locator("#ranking tbody tr").first.locator("td").nth(1).inner_text()
    assert float(elpd_text) == pytest.approx(fit.loo().elpd, abs=0.05)

    cells = page.locator("#data tbody tr", has_text=JAPANESE_LABEL).locator("td")
    choice_counts = fit.data.to_frame().groupby("mode")["chosen"].sum()
    assert int(cells.nth(1).inner_text()) == choice_counts[JAPANESE_LABEL]


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("print", 670)])
def test_report_fits_mobile_and_print_widths(page_and_events, media, width):
    page, _ = page_and_events

    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 700})

    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("nav").is_visible() == (media == "screen")


def test_report_reuses_precomputed_results(tmp_path, monkeypatch):
    fits = get_fits()
    ranking = cz.compare(fits, by="person")
    cross_checks = {name: fit.cross_check() for name, fit in fits.items()}
    ppc_tables = get_ppc_tables()
    for method_name in ("loo", "cross_check", "ppc"):
        monkeypatch.setattr(cz.Fit, method_name, raise_error)

    path = cz.report(
        fits, tmp_path / "r.html", ranking=ranking, cross_checks=cross_checks, ppc=ppc_tables
    )

    html = path.read_text(encoding="utf-8")
    assert "could not be" not in html
    assert "all of a new person" in html


def test_report_is_written_despite_failed_sections(tmp_path, monkeypatch):
    get_fits()[LARGE_MODEL].save(tmp_path / "fit.nc")
    failing_fit = cz.load(tmp_path / "fit.nc")
    for method_name in ("loo", "cross_check", "ppc"):
        monkeypatch.setattr(failing_fit, method_name, raise_error)
    monkeypatch.setattr(cz.plot, "coefficients", raise_error)
    fits = {"broken": failing_fit} | get_fits()

    with pytest.warns(RuntimeWarning, match="The report lacks") as warning_records:
        path = cz.report(fits, tmp_path / "r.html", ppc=get_ppc_tables())

    html = path.read_text(encoding="utf-8")
    assert len(warning_records) == 3 + 3  # three methods of one fit, and one figure per fit
    assert f"{LARGE_MODEL} predicts best" in html
    assert "broken could not be scored" in html
    assert "&lt;i&gt;it broke" in html
    assert html.count("coef[time]</th>") == 3 + 2


def test_report_of_single_fit_skips_loo_and_flags_nonconvergence(tmp_path, monkeypatch):
    monkeypatch.setattr(cz.Fit, "converged", False)
    monkeypatch.setattr(cz.Fit, "loo", raise_error)
    fit = get_fits()[SMALL_MODEL]
    ppc_tables = {"MNL": get_ppc_tables()[SMALL_MODEL]}

    path = cz.report(fit, tmp_path / "r.html", ppc=ppc_tables)

    html = path.read_text(encoding="utf-8")
    assert "there is no ranking" in html
    assert "these numbers may be wrong" in html

    cz.report(fit, path, title="Second run", ppc=ppc_tables)
    assert "Second run" in path.read_text(encoding="utf-8")


def test_report_rejects_invalid_arguments_before_writing(tmp_path):
    fit = get_fits()[SMALL_MODEL]
    train, _ = fit.data.split(random_seed=0)
    train_fit = fit.model.fit(train, method="laplace", random_seed=0)
    ranking = cz.compare(get_fits())
    arguments = {"fits": get_fits(), "path": tmp_path / "r.html"}
    cases = [
        ({"path": tmp_path / "data.csv"}, "with .html"),
        ({"path": tmp_path / "absent" / "r.html"}, "a directory that exists"),
        ({"fits": {}}, "a dict of those"),
        ({"fits": {"a": fit.cross_check().estimate}}, "needs a model's fit"),
        ({"fits": {"a": fit, "b": train_fit}}, "different data"),
        ({"by": "item"}, "'task' or 'person'"),
        ({"ranking": ranking, "by": "person"}, "is by task"),
        ({"ranking": ranking.iloc[::-1]}, "start with its best"),
        ({"ranking": ranking, "fits": {"a": fit}}, "of these fits"),
        ({"ppc": {"typo": get_ppc_tables()[SMALL_MODEL]}}, "Unknown fit 'typo'"),
        ({"cross_checks": get_ppc_tables()}, r"what cross_check\(\) returns"),
        ({"tables": {"a": 1}}, "dict of DataFrames"),
    ]

    for overrides, message in cases:
        with pytest.raises((TypeError, ValueError, OSError), match=message):
            cz.report(**arguments | overrides)

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ranking", "parameter_counts", "expected", "unexpected"),
    [
        (
            make_ranking([0, -9, -20], [0, 2, 3]),
            (9, 5, 2),
            "a predicts best. b and c predict",
            "simpler",
        ),
        (make_ranking([0, -9, -20], [0, 2, 3]), (3, 2, 9), "ones in c do not improve", "tie"),
        (
            make_ranking([0, -3, -20], [0, 0.1, 3]),
            (9, 5, 2),
            "Prefer b, the simplest",
            "predicts best",
        ),
        (make_ranking([0, -9, -20], [0, 2, 11]), (9, 5, 2), "cannot tell a from c.", "from b"),
        (
            make_ranking([0, -1, -2], [0, 2, 3]),
            (4, 4, 5),
            "Of a and b, none is clearly simpler",
            "worse",
        ),
        (
            make_ranking([0, -9, -20], [0, 2, 3], ["rough, failed checks", "", ""]),
            (9, 5, 2),
            "a has an unreliable score estimate and failed some diagnostics",
            "b failed",
        ),
    ],
)
def test_summarize_ranking_describes_outcome(ranking, parameter_counts, expected, unexpected):
    counts_by_model = dict(zip("abc", parameter_counts, strict=True))

    summary = summarize_ranking(ranking.assign(p=parameter_counts), counts_by_model)

    text = " ".join([summary.headline, *summary.reasons, *summary.cautions])
    assert expected in text
    assert unexpected not in text
    assert ("provisional" in summary.headline) == any(ranking["diag_elpd"])


def test_repr_html_escapes_labels_and_runs_no_computation(browser, monkeypatch):
    fit = get_fits()[LARGE_MODEL]
    cross_check = fit.cross_check()
    method_names = ("loo", "_sample_with_weights", "_compute_predictions", "cross_check", "ppc")
    for method_name in method_names:
        monkeypatch.setattr(cz.Fit, method_name, raise_error)
    page = browser.new_context(offline=True).new_page()
    results = (fit, cross_check, cross_check.estimate)

    for instance in (*results, fit.data, cz.MNL("alt", base=MARKUP_LABEL)):
        page.set_content(instance._repr_html_())
        assert MARKUP_LABEL in page.inner_text("body")
        assert page.locator("img").count() == 0

    for result in results:
        assert "coef[cost]" in str(result)
        assert len(str(result).splitlines()) < 12
