"""The `choicezoo` command: `demo`, `compare`, and argument validation."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import choicezoo as cz
from choicezoo.cli import _create_parser, _read_choice_data, main
from choicezoo.models.base import Model
from tests.support.model_cases import CASES, simulate_table

SAMPLER_ARGUMENTS = ["--draws", "150", "--tune", "150", "--chains", "2"]
LONG_FORMAT_ARGUMENTS = [
    "--choice",
    "choice",
    "--alt",
    "alt",
    "--task",
    "task",
    "--person",
    "person",
]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_create_parser_imports_no_numerical_library():
    code = "import sys, choicezoo.cli as cli; cli._create_parser(); print(*sys.modules)"

    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert "choicezoo.cli" in process.stdout
    assert not {"numpy", "jinja2"} & set(process.stdout.split())


def run_installed_command(*arguments):
    executable = Path(sys.executable).with_name("choicezoo")
    return subprocess.run([executable, *arguments], capture_output=True, text=True)


def test_installed_command_prints_help():
    assert "compare" in run_installed_command("--help").stdout


def test_installed_command_prints_version():
    process = run_installed_command("--version")

    assert process.returncode == 0
    assert process.stdout == f"choicezoo {version('choicezoo')}\n"


def test_demo_prints_results_and_writes_new_report(capsys):
    Path("choicezoo-report.html").write_text("mine")

    assert main(["demo", "--persons", "25", *SAMPLER_ARGUMENTS]) == 0

    stdout = capsys.readouterr().out
    assert "multi-taste predicts best" in stdout
    assert "agrees with IMML" in stdout
    assert "True and recovered tastes" in stdout
    assert "The report is in choicezoo-report-2.html" in stdout
    assert Path("choicezoo-report.html").read_text() == "mine"

    html = Path("choicezoo-report-2.html").read_text(encoding="utf-8")
    assert "multi-taste predicts best" in html
    assert "True and recovered tastes" in html
    assert "could not be" not in html


def test_compare_ranks_models_on_long_file(tmp_path, capsys):
    data_path = tmp_path / "long.csv"
    simulate_table(CASES["nested"], 100, 15, seed=0).to_csv(data_path, index=False)
    report_path = tmp_path / "named.html"
    report_path.touch()
    arguments = ["compare", str(data_path), "--utility", "a + b + c", *LONG_FORMAT_ARGUMENTS]
    arguments += ["--models", "mnl,nested", "--nest", "odd=p,r", "--nest", "even=q,s"]
    arguments += ["--report", str(report_path), *SAMPLER_ARGUMENTS]

    assert main(arguments) == 0

    stdout = capsys.readouterr().out
    assert "nested predicts best" in stdout
    assert "dissimilarity[odd]" in stdout

    html = report_path.read_text(encoding="utf-8")
    assert "nested predicts best" in html
    assert "Choice models of long.csv" in html


@pytest.mark.slow
def test_compare_ranks_models_on_binary_choice_file(tmp_path, capsys):
    data_path = tmp_path / "picks.csv"
    simulate_table(CASES["tastes-picks"], 40, 80, seed=0).to_csv(data_path, index=False)
    arguments = ["compare", str(data_path), "--utility", "a + b + c"]
    arguments += ["--person", "person", "--item", "task", "--picked", "choice"]
    arguments += ["--models", "mnl", "multi-taste", "--tastes", "2", "--no-report"]

    assert main([*arguments, *SAMPLER_ARGUMENTS]) == 0

    assert "multi-taste predicts best" in capsys.readouterr().out
    assert not list(tmp_path.glob("*.html"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--utility", "a"], "--choice, --alt and --task"),
        (["--utility", "price", *LONG_FORMAT_ARGUMENTS], "Unknown column 'price'"),
        (
            ["--utility", "a", *LONG_FORMAT_ARGUMENTS, "--models", "probit"],
            "Unknown model 'probit'",
        ),
        (["--utility", "a", *LONG_FORMAT_ARGUMENTS, "--models", "nested"], "needs --nest"),
        (["--utility", "a", *LONG_FORMAT_ARGUMENTS, "--random", "b"], "'b' in random="),
        (
            ["--utility", "a", *LONG_FORMAT_ARGUMENTS, "--weight-type", "survey"],
            "needs --weight COLUMN",
        ),
        (["--utility", "a", *LONG_FORMAT_ARGUMENTS, "--titles", "b"], "need a pick file"),
        (["--utility", "a", "--person", "p", "--item", "i", "--outside", "5"], "no --outside"),
        (["--utility", "a", *LONG_FORMAT_ARGUMENTS, "--report", "long.csv"], "with .html"),
        (
            ["--utility", "a", *LONG_FORMAT_ARGUMENTS, "--report", "nowhere/r.html"],
            "a directory that exists",
        ),
    ],
)
def test_compare_rejects_invalid_arguments_before_fitting(arguments, message, tmp_path, capsys):
    data_path = tmp_path / "long.csv"
    simulate_table(CASES["mnl"], 4, 4, seed=0).to_csv(data_path, index=False)

    assert main(["compare", str(data_path), *arguments]) == 2

    output = capsys.readouterr()
    assert message in output.err
    assert "Fitted" not in output.out


@pytest.mark.parametrize(
    ("utility", "options", "expected"),
    [
        ("a + b", [], "a + b + (1 | task)"),
        ("a + b", ["--no-item-effects"], "a + b"),
        ("a + (1 | alt)", [], "a + (1 | alt)"),
        ("a + C(task)", [], "a + C(task)"),
    ],
)
def test_compare_adds_same_item_effects_to_every_model(
    utility, options, expected, monkeypatch, capsys
):
    simulate_table(CASES["tastes-picks"], 30, 6, seed=0).drop(
        columns="alt", errors="ignore"
    ).to_csv("picks.csv", index=False)
    utilities = []

    def record_utility(model, *_, **__):
        utilities.append(model.utility)
        raise ValueError("Sampling is disabled.")

    monkeypatch.setattr(Model, "fit", record_utility)
    arguments = ["--person", "person", "--item", "task", "--picked", "choice", *options]

    main(["compare", "picks.csv", "--utility", utility, *arguments])

    assert utilities == [expected] * 4
    has_note = "Every model has the item effects (1 | task)" in capsys.readouterr().out
    assert has_note == (expected != utility)


def read_data_from_arguments(*arguments):
    options = _create_parser().parse_args(
        ["compare", "long.csv", "--utility", "a", *LONG_FORMAT_ARGUMENTS, *arguments]
    )
    return _read_choice_data(options)


@pytest.mark.parametrize("label", [5, 0, "none"])
def test_read_choice_data_matches_outside_label_as_text(label):
    table = simulate_table(CASES["mnl"], 20, 5, seed=0)
    table["alt"] = table["alt"].map({"p": 1, "q": 2, "r": 3, "s": 4, "t": label})
    table.loc[table["alt"] == label, ["a", "b", "c"]] = 0
    table.to_csv("long.csv", index=False)
    roles = {"choice": "choice", "alt": "alt", "task": "task", "person": "person"}

    expected = cz.MNL("a + b").estimate(cz.ChoiceData.from_long(table, **roles, outside=label))
    actual = cz.MNL("a + b").estimate(read_data_from_arguments("--outside", str(label)))

    assert len(actual.data.tasks.alts) == 5
    assert "coef[Intercept]" in actual.summary().index
    assert actual.loglik == pytest.approx(expected.loglik)


@pytest.mark.parametrize("weight_type", ["frequency", "survey"])
def test_read_choice_data_passes_weight_type(weight_type):
    simulate_table(CASES["mnl"], 4, 4, seed=0).assign(w=2).to_csv("long.csv", index=False)

    data = read_data_from_arguments("--weight", "w", "--weight-type", weight_type)

    assert data.tasks.roles.weight_type == weight_type
