"""`choicezoo compare` when a fit, the report path or the holdout unit fails."""

from pathlib import Path

import pytest

import choicezoo as cz
from choicezoo.cli import main
from choicezoo.cross_validation.leakage import choose_holdout_unit
from choicezoo.reporting.output_path import DEFAULT_REPORT_STEM
from tests.support.synthetic_fits import (
    ROLES,
    get_commute_data,
    make_fit,
    patch_fit,
    skip_report_figures,
    uses_synthetic_fits,
)

pytestmark = uses_synthetic_fits


@pytest.fixture
def compare_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_report_figures(monkeypatch)
    get_commute_data().to_frame().to_csv("trips.csv", index=False)
    patch_fit(monkeypatch, cz.MNL, lambda _: make_fit("cost"))
    role_arguments = [token for role, column in ROLES.items() for token in (f"--{role}", column)]
    return ["compare", "trips.csv", "--utility", "cost", *role_arguments]


@pytest.mark.parametrize(
    ("error", "exit_status", "reason"),
    [(MemoryError("no memory"), 1, "no memory"), (KeyboardInterrupt(), 130, "was interrupted")],
)
def test_main_reports_finished_fits(error, exit_status, reason, compare_arguments, monkeypatch):
    def raise_error(_):
        raise error

    patch_fit(monkeypatch, cz.MixedLogit, raise_error)

    assert main([*compare_arguments, "--models", "mnl,mixed"]) == exit_status

    html = Path("choicezoo-report.html").read_text(encoding="utf-8")
    assert "coef[cost]" in html
    assert "mixed could not be scored" in html
    assert reason in html


def test_main_writes_default_report_if_named_path_fails(compare_arguments, monkeypatch, capsys):
    def create_conflicting_file_and_fit(_):
        Path("named.html").write_text("another page")
        return make_fit("time + cost", chain_offset=5)

    patch_fit(monkeypatch, cz.MixedLogit, create_conflicting_file_and_fit)

    assert main([*compare_arguments, "--models", "mnl,mixed", "--report", "named.html"]) == 2

    html = Path(f"{DEFAULT_REPORT_STEM}.html").read_text(encoding="utf-8")
    stdout = capsys.readouterr().out
    assert Path("named.html").read_text() == "another page"
    assert "mixed did not converge" in html
    assert "mixed did not converge (R-hat" in stdout
    assert "predicts best" not in stdout


def test_main_holds_out_persons_for_lagged_choice(compare_arguments, capsys):
    table = cz.datasets.commutes(persons=100, tasks=8, random_seed=0)
    table["previous"] = table.groupby(["person", "mode"])["chosen"].shift(fill_value=0)
    table.to_csv("trips.csv", index=False)
    arguments = [*compare_arguments, "--utility", "cost + previous", "--models", "mnl"]

    assert main([*arguments, "--by", "task"]) == 2

    output = capsys.readouterr()
    assert "by= is --by" in output.err
    assert "Fitted" not in output.out

    data = cz.ChoiceData.from_long(table, **ROLES)
    problems = [cz.MNL(utility)._create_problem(data) for utility in ("cost", "cost + previous")]
    assert choose_holdout_unit(problems[:1]) == "task"
    assert choose_holdout_unit(problems) == "person"


def test_main_distinguishes_print_error_from_failed_fit(compare_arguments, monkeypatch, capsys):
    def raise_error(*args, **kwargs):
        raise UnicodeError("cannot encode")

    monkeypatch.setattr("choicezoo.cli._print_cross_check", raise_error)

    assert main([*compare_arguments, "--models", "mnl", "--no-report"]) == 0

    output = capsys.readouterr()
    assert "The fit failed" not in output.out
    assert "mnl was fitted, but its summary could not be printed. UnicodeError" in output.err
