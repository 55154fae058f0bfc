"""Fit discrete-choice models, rank and check them, and write a report."""

import argparse
import re
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import choicezoo as cz
from choicezoo.reporting import output_path

if TYPE_CHECKING:
    import pandas as pd

    from choicezoo.models.base import Model
    from choicezoo.reporting.report_data import Failure, Ranking, ReportEntry

_MODEL_NAMES = ("mnl", "nested", "mixed", "latent-class", "multi-taste")
_PICK_OPTIONS = ("item", "picked", "items")
_REQUIRED_LONG_OPTIONS = ("choice", "alt", "task")
_LONG_OPTIONS = (*_REQUIRED_LONG_OPTIONS, "available", "weight", "weight_type", "outside")
_SAMPLER_OPTIONS = ("draws", "tune", "chains")
_MAX_PRINTED_FAILURES = 10  # rows of a cross-check
_PRINTED_ROWS_PER_TASTE = 5

_EXIT_FIT_FAILED = 1
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130


class _Comparison(NamedTuple):
    """The completed fits, their ranking, and an exit status that is 0 if all fits completed."""

    entries: list[ReportEntry]
    ranking: Ranking
    exit_status: int


def _parse_names(text: str) -> list[str]:
    """Split a comma-separated list."""
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_nest(text: str) -> tuple[str, list[str]]:
    """Parse NAME=ALT,ALT into the nest's name and its alternatives."""
    name, _, alternatives = text.partition("=")
    if not alternatives:
        raise argparse.ArgumentTypeError(f"write NAME=ALT,ALT, not {text!r}")
    return name, _parse_names(alternatives)


def _create_parser() -> argparse.ArgumentParser:
    """Create the argument parser. Each subcommand stores its handler in `run_command`."""
    parser = argparse.ArgumentParser(prog="choicezoo", description=__doc__)
    parser.add_argument("--version", action="version", version=f"choicezoo {cz.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="command")

    demo_parser = subparsers.add_parser(
        "demo", help="fit four models to the multi-taste paper's simulation"
    )
    demo_parser.set_defaults(run_command=_run_demo)
    demo_parser.add_argument(
        "--persons", type=int, default=100, help="default: 100, as in the paper"
    )
    _add_common_arguments(demo_parser)

    compare_parser = subparsers.add_parser("compare", help="fit and compare models on a data file")
    compare_parser.set_defaults(run_command=_run_compare)
    _add_data_arguments(compare_parser)
    _add_model_arguments(compare_parser)
    _add_common_arguments(compare_parser)
    return parser


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a CSV, TSV, Excel or Parquet file")
    parser.add_argument("--utility", required=True, help="a formula, such as 'price + time + alt'")
    parser.add_argument("--person", metavar="COLUMN", help="the decision maker")

    group = parser.add_argument_group("a long file, with a row per alternative")
    group.add_argument("--choice", metavar="COLUMN", help="a yes/no flag, or the chosen label")
    group.add_argument("--alt", metavar="COLUMN", help="the alternative")
    group.add_argument("--task", metavar="COLUMN", help="the task")
    group.add_argument("--available", metavar="COLUMN", help="a yes/no flag")
    group.add_argument("--weight", metavar="COLUMN", help="each task's weight")
    group.add_argument(
        "--weight-type",
        choices=("frequency", "survey"),
        help="frequency: identical repeats; survey: inverse sampling probabilities",
    )
    group.add_argument(
        "--outside", metavar="ALT", help="the label of the no-choice option, whose utility is 0"
    )

    group = parser.add_argument_group("a pick file, with a row per yes/no decision")
    group.add_argument("--item", metavar="COLUMN", help="the item")
    group.add_argument(
        "--picked", metavar="COLUMN", help="a yes/no flag; without it, every row is a pick"
    )
    group.add_argument("--items", metavar="FILE", help="a catalog of the items' attributes")
    group.add_argument(
        "--titles", metavar="COLUMN", help="the items' titles, for describing the tastes"
    )
    group.add_argument(
        "--no-item-effects",
        action="store_true",
        help="do not add (1 | item), a random effect for each item, to every model",
    )


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("models")
    group.add_argument(
        "--models",
        nargs="+",
        type=_parse_names,
        metavar="NAME",
        help=f"from {', '.join(_MODEL_NAMES)}. Default: mnl; nested with --nest; mixed and "
        "latent-class with --person; multi-taste for a pick file",
    )
    group.add_argument("--base", metavar="ALT", help="the reference alternative")
    group.add_argument(
        "--nest",
        type=_parse_nest,
        action="append",
        metavar="NAME=ALT,ALT",
        help="repeat for each nest",
    )
    group.add_argument(
        "--random",
        type=_parse_names,
        metavar="TERM,TERM",
        help="the terms with random coefficients; default: all",
    )
    group.add_argument("--correlated", action="store_true", help="let the random terms correlate")
    group.add_argument("--segments", type=int, default=3, help="default: 3")
    group.add_argument("--tastes", type=int, default=3, help="default: 3")


def _add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        choices=("task", "person"),
        help="LOO's held-out unit; default: task, or person if a column is a lagged choice",
    )

    report_group = parser.add_mutually_exclusive_group()
    report_group.add_argument(
        "--report",
        metavar="FILE.html",
        help="a new file or an earlier report; default: a new "
        f"{output_path.DEFAULT_REPORT_STEM}.html",
    )
    report_group.add_argument("--no-report", action="store_true", help="write no report")

    sampling_group = parser.add_argument_group("sampling")
    sampling_group.add_argument("--seed", type=int, default=0, help="default: 0")
    for name in _SAMPLER_OPTIONS:
        sampling_group.add_argument(f"--{name}", type=int, help="default: depends on the model")


def _print_table(title: str, table: pd.DataFrame, decimals: int = 3) -> None:
    text = table.to_string(float_format=lambda value: f"{value:.{decimals}f}")
    print(f"\n{title}\n{text}")


def _check_models(models: Mapping[str, Model], data: cz.ChoiceData) -> list[str]:
    """Validate `data` for all `models`. Return the warnings about the utility, and silence them."""
    warnings.simplefilter("ignore", cz.SeparationWarning)  # each fit's diagnostics report it
    categories = cz.IdentificationWarning, cz.ItemPopularityWarning
    with warnings.catch_warnings(record=True) as records:
        for category in categories:
            warnings.simplefilter("always", category)
        for model in models.values():
            model.check(data)
    for category in categories:
        warnings.simplefilter("ignore", category)
    return list(dict.fromkeys(str(record.message) for record in records))


def _fit_and_rank_models(
    models: Mapping[str, Model], data: cz.ChoiceData, options: argparse.Namespace, *, verbose: bool
) -> _Comparison:
    """Fit, check and rank `models`, printing the results. This also fills in `options.by`.

    If a fit fails or is interrupted, the completed fits are still ranked.
    """
    # These import PyMC, which is too slow for --help.
    from choicezoo.cross_validation.leakage import choose_holdout_unit, validate_task_holdout
    from choicezoo.reporting.report_data import Failure, ReportEntry, try_compute

    problem = next(iter(models.values()))._create_problem(data)  # the models share one utility
    if options.by is None:
        options.by = choose_holdout_unit([problem])
    elif options.by == "task":
        validate_task_holdout(problem)

    sampler_options = {name: getattr(options, name) for name in _SAMPLER_OPTIONS}
    entries: list[ReportEntry] = []
    errors: dict[str, Exception] = {}
    exit_status = 0
    for name, model in models.items():
        print(f"\n== {name} ==", flush=True)
        start_time = time.perf_counter()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cz.ConvergenceWarning)  # the diagnostics cover them
                fit = model.fit(
                    data,
                    random_seed=options.seed,
                    progressbar=sys.stdout.isatty(),
                    **sampler_options,
                )
                if fit.partial:
                    raise KeyboardInterrupt
                entries.append(ReportEntry(name, fit))
                fit_seconds = time.perf_counter() - start_time
                failure = try_compute(
                    partial(_print_fit, entries[-1], fit_seconds, verbose=verbose)
                )
                if failure is not None:
                    _print_error(
                        f"{name} was fitted, but its summary could not be printed. {failure.reason}"
                    )
        except KeyboardInterrupt:
            if not entries:
                raise
            _print_error("Interrupted. Reporting the finished fits; press Ctrl-C again to quit.")
            exit_status = _EXIT_INTERRUPTED
            break
        except Exception as error:
            errors[name] = error
            exit_status = _EXIT_FIT_FAILED
            print(f"The fit failed. {type(error).__name__}: {error}", flush=True)
    if not entries:
        raise next(iter(errors.values()))

    unfinished = {name: Failure("The run was interrupted.") for name in models}
    unfinished |= {
        name: Failure(f"{type(error).__name__}: {error}") for name, error in errors.items()
    }
    for entry in entries:
        del unfinished[entry.name]
    return _Comparison(entries, _rank_fits(entries, unfinished, options), exit_status)


def _print_fit(entry: ReportEntry, fit_seconds: float, *, verbose: bool) -> None:
    """Run the cross-check of `entry`, and print it with the failed diagnostics."""
    from choicezoo.reporting.report_data import Failure

    start_time = time.perf_counter()
    check = entry.cross_check
    check_seconds = time.perf_counter() - start_time
    print(f"Fitted in {fit_seconds:.0f} s, and checked in {check_seconds:.0f} s.")

    if isinstance(entry.reliability, Failure):
        print(f"The diagnostics could not be computed. {entry.reliability.reason}")
    else:
        print(f"{entry.reliability.grade.capitalize()}.")
        checks = entry.fit.diagnose()
        for row in checks[~checks["passed"]].itertuples():
            print(f"- {row.finding} {row.remedy}")

    if isinstance(check, cz.CrossCheck):
        _print_cross_check(check, verbose=verbose)
    else:
        print(f"The cross-check could not be computed. {check.reason}", flush=True)


def _print_error(message: str) -> None:
    """Print to stderr, with the option for any keyword argument that `message` recommends."""
    keywords = dict.fromkeys(re.findall(r"\b(outside|weight_type|by|titles)=", message))
    hints = [f"On the command line, {name}= is --{name.replace('_', '-')}." for name in keywords]
    print("choicezoo:", message, *hints, file=sys.stderr, flush=True)


def _print_cross_check(check: cz.CrossCheck, *, verbose: bool) -> None:
    """Print the verdict and the table. Unless `verbose`, omit the parameters that agree."""
    if verbose or "agreement" in check.table:
        _print_table("Cross-check", check.table)
    elif not check.passed:
        failed_rows = check.table[~check.table["passed"]]
        _print_table("Cross-check: the rows that fail", failed_rows.head(_MAX_PRINTED_FAILURES))
    print(check.verdict, flush=True)


def _rank_fits(
    entries: Sequence[ReportEntry], unfinished: Mapping[str, Failure], options: argparse.Namespace
) -> Ranking:
    """Rank `entries` by LOO and print the result, listing the `unfinished` models as unscored."""
    from choicezoo.reporting import report_data, summary_text

    ranking = report_data.rank_fits(entries, options.by)
    ranking.unscored.update(unfinished)

    table = ranking.table
    if table is not None:
        columns = ["elpd", "se", "elpd_diff", "dse", "p", "r_hat", "diag_elpd"]
        r_hat = table["r_hat"].map("{:.3f}".format, na_action="ignore")
        title = f"== LOO by {options.by}: {summary_text.PREDICTION_TARGETS[options.by]} =="
        _print_table(title, table[columns].assign(r_hat=r_hat), 1)
        verdict = summary_text.summarize_ranking(
            table, {entry.name: entry.parameter_count for entry in entries}
        )
        print(verdict.headline, *verdict.reasons, *verdict.cautions, *verdict.notes, sep="\n")
    for name, failure in ranking.unscored.items():
        print(f"{name} could not be scored, so it is not ranked. {failure.reason}")
    return ranking


def _write_report(
    comparison: _Comparison,
    options: argparse.Namespace,
    title: str,
    tables: Mapping[str, pd.DataFrame],
    notes: Sequence[str] = (),
) -> int:
    """Write the report, under the default name if `--report` fails. Return the exit status."""
    from choicezoo.reporting.report import render_report

    exit_status = comparison.exit_status
    if options.no_report:
        return exit_status
    print("\nRunning the predictive checks for the report.", flush=True)
    page = render_report(comparison.entries, comparison.ranking, title, tables, notes)
    for failure in page.failure_messages:
        _print_error(failure)

    if options.report:
        try:
            output_path.write_report(options.report, page.html)
        except OSError as error:
            _print_error(str(error))
            exit_status = _EXIT_BAD_INPUT
        else:
            print(f"The report is in {options.report}")
            return exit_status
    try:
        print(f"The report is in {output_path.write_default_report(page.html)}")
    except OSError as error:  # the user did not request this file, so the exit status is unchanged
        _print_error(f"No report: {error}. Name another path with --report.")
    return exit_status


def _get_usable_fits(entries: Sequence[ReportEntry]) -> dict[str, cz.Fit]:
    """Return the fits whose draws are reliable enough to score or summarize, by name."""
    from choicezoo.reporting.report_data import Failure

    return {
        entry.name: entry.fit
        for entry in entries
        if not isinstance(entry.reliability, Failure) and entry.reliability.is_usable
    }


def _run_demo(options: argparse.Namespace) -> int:
    """Run the `demo` subcommand, and return the exit status."""
    import pandas as pd

    study = cz.datasets.multi_taste_study(persons=options.persons, random_seed=options.seed)
    train_data, test_data = study.data.split(random_seed=options.seed)
    models: dict[str, Model] = {
        "mnl": cz.MNL(study.utility),
        "mixed": cz.MixedLogit(study.utility),
        "latent-class": cz.LatentClass(study.utility, segments=3),
        "multi-taste": cz.MultiTaste(study.utility, tastes=3),
    }
    print("Each simulated person holds two of three tastes. A fifth of the data is held out.")
    print(train_data, *_check_models(models, train_data), sep="\n", flush=True)
    comparison = _fit_and_rank_models(models, train_data, options, verbose=False)

    fits = _get_usable_fits(comparison.entries)
    print("\n== Held-out log-likelihood ==")
    scores = {name: fit.score(test_data)["loglik"] for name, fit in fits.items()}
    scores["the truth"] = study.true_loglik(test_data)
    for name, score in scores.items():
        print(f"{name:<14}{score:8.1f}")
    tables = {"Scores on the fifth of the data that was held out": pd.DataFrame({"Score": scores})}

    if "multi-taste" in fits:
        tastes = study.beside(fits["multi-taste"].idata["posterior"].to_dataset())
        _print_table("== True and recovered tastes ==", tastes, 2)
        tables["True and recovered tastes"] = tastes
    return _write_report(
        comparison, options, "Four models of a simulated multi-taste study", tables
    )


def _read_choice_data(options: argparse.Namespace) -> cz.ChoiceData:
    """Read `options.file` as a long file or as a pick file, depending on the column options."""
    keywords = {
        name: getattr(options, name)
        for name in (*_PICK_OPTIONS, *_LONG_OPTIONS)
        if getattr(options, name)
    }
    if options.weight_type and not options.weight:
        raise ValueError("--weight-type needs --weight COLUMN.")
    long_options = [name for name in _LONG_OPTIONS if name in keywords]
    if options.item and long_options:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in long_options)
        raise ValueError(f"A pick file, named with --item, takes no {flags}.")

    if not options.item and (options.titles or options.no_item_effects):
        raise ValueError("--titles and --no-item-effects need a pick file, named with --item.")

    if options.item and options.person:
        return cz.ChoiceData.from_picks(options.file, person=options.person, **keywords)
    if set(_REQUIRED_LONG_OPTIONS) <= keywords.keys() <= set(_LONG_OPTIONS):
        return cz.ChoiceData.from_long(options.file, person=options.person, **keywords)
    raise ValueError(
        "Name the columns of a long file with --choice, --alt and --task, or else those of a pick "
        "file with --person and --item."
    )


def _select_model_names(options: argparse.Namespace, data: cz.ChoiceData) -> list[str]:
    """Return the names in `--models`, or by default those that suit `data` and `options`."""
    if options.models:
        names = [name.lower().replace("_", "-") for group in options.models for name in group]
    else:
        has_panel = options.person is not None
        is_default = {
            "mnl": True,
            "nested": options.nest,
            "mixed": has_panel or options.random,
            "latent-class": has_panel,
            "multi-taste": data.tasks.is_binary,
        }
        names = [name for name in _MODEL_NAMES if is_default[name]]

    for name in names:
        if name not in _MODEL_NAMES:
            raise ValueError(f"Unknown model {name!r} in --models. Use {', '.join(_MODEL_NAMES)}.")
    if "nested" in names and not options.nest:
        raise ValueError("The nested logit needs --nest NAME=ALT,ALT.")
    return names


def _find_missing_item_term(options: argparse.Namespace, data: cz.ChoiceData) -> str | None:
    """Return the term for item effects, unless the utility or the data have no use for it."""
    from choicezoo.diagnostics.item_popularity import format_item_term, has_item_effects

    if options.no_item_effects or not data.tasks.is_binary:
        return None
    with warnings.catch_warnings(action="ignore", category=cz.IdentificationWarning):
        problem = cz.MNL(options.utility, base=options.base)._create_problem(data)
    design = problem.design
    item_names = {"alt", data.tasks.roles.alt, f"C({data.tasks.roles.alt})"}
    has_constants = not item_names.isdisjoint(design.term_groups)
    has_repeated_items = 1 < len(design.alts) < len(design.person)
    if has_item_effects(design) or has_constants or not has_repeated_items:
        return None
    return format_item_term(problem)


def _describe_tastes(fit: cz.Fit, titles: str | None) -> dict[str, pd.DataFrame]:
    """Print the patterns of the tastes, and return their tables by heading."""
    patterns = cz.taste_patterns(fit, titles=titles)
    print(f"\n== The tastes ==\n{patterns}")
    tables = {"The tastes' clearest attributes": patterns.attributes(_PRINTED_ROWS_PER_TASTE)}
    if len(fit._problem.component_labels) > 1:
        tables["The tastes' most characteristic items"] = patterns.items(_PRINTED_ROWS_PER_TASTE)
    tables = {heading: table for heading, table in tables.items() if not table.empty}
    for heading, table in tables.items():
        _print_table(heading, table, 2)
    return tables


def _create_model(name: str, utility: str, options: argparse.Namespace) -> Model:
    constructors: dict[str, tuple[Callable[..., Model], dict[str, Any]]] = {
        "mnl": (cz.MNL, {}),
        "nested": (cz.NestedLogit, {"nests": dict(options.nest or [])}),
        "mixed": (cz.MixedLogit, {"random": options.random, "correlated": options.correlated}),
        "latent-class": (cz.LatentClass, {"segments": options.segments}),
        "multi-taste": (cz.MultiTaste, {"tastes": options.tastes}),
    }
    model_class, keywords = constructors[name]
    return model_class(utility, base=options.base, **keywords)


def _run_compare(options: argparse.Namespace) -> int:
    """Run the `compare` subcommand, and return the exit status."""
    from choicezoo.analysis.item_titles import look_up_titles

    data = _read_choice_data(options)
    if options.titles:
        look_up_titles(options.titles, data.tasks.alts, [data])  # raises before the first fit
    if options.by == "person" and options.person is None:
        raise ValueError("--by person needs --person.")

    utility = options.utility
    notes = []
    if item_term := _find_missing_item_term(options, data):
        utility = f"{utility} + {item_term}"
        notes.append(
            f"Every model has the item effects {item_term}, so that none is ranked higher for "
            "fitting the items' popularity. To omit them, pass --no-item-effects."
        )
    names = _select_model_names(options, data)
    models = {name: _create_model(name, utility, options) for name in names}
    notes += _check_models(models, data)
    print(data, *notes, sep="\n", flush=True)

    comparison = _fit_and_rank_models(models, data, options, verbose=True)
    fits = _get_usable_fits(comparison.entries)
    tables = _describe_tastes(fits["multi-taste"], options.titles) if "multi-taste" in fits else {}
    title = f"Choice models of {Path(options.file).name}"
    return _write_report(comparison, options, title, tables, notes)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return the exit status."""
    options = _create_parser().parse_args(arguments)
    try:
        if options.report is not None:
            options.report = output_path.validate_report_path(options.report)
        return int(options.run_command(options))
    except (ValueError, OSError) as error:
        _print_error(str(error))
        return _EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
