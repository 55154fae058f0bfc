"""Compare choicezoo with other packages, in sequential subprocesses on the same data and cores.

Usage: python -m tests.benchmarks.speed.run DATA_DIRECTORY [JOB ...] [--seeds N]

The environment variables RSCRIPT, XLOGIT_PYTHON and MARKETING_PYTHON give the interpreters of the
other packages. Each job reports whether the estimates agree. An untimed run of choicezoo first
fills its compilation caches.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats

from tests.support.paths import REPOSITORY_ROOT

SCRIPT_DIRECTORY = REPOSITORY_ROOT / "tests" / "benchmarks" / "speed"
COMMANDS = {
    "choicezoo": (sys.executable, SCRIPT_DIRECTORY / "with_choicezoo.py"),
    "bayesm": (os.environ.get("RSCRIPT", "Rscript"), SCRIPT_DIRECTORY / "with_bayesm.R"),
    "xlogit": (os.environ.get("XLOGIT_PYTHON", "python"), SCRIPT_DIRECTORY / "with_xlogit.py"),
    "marketing": (
        os.environ.get("MARKETING_PYTHON", "python"),
        SCRIPT_DIRECTORY / "with_marketing.py",
    ),
}


class RunResult(NamedTuple):
    # Posterior draws with a `chain` column, or one row of estimates and one of standard errors.
    table: pd.DataFrame
    wall_seconds: float
    cpu_seconds: float
    max_rss_gb: float

    @property
    def draws(self):
        return self.table.drop(columns="chain")

    @property
    def ess(self):
        """The minimum bulk ESS over the parameters."""
        shape = (self.draws.shape[1], self.table["chain"].nunique(), -1)
        return array_stats.ess(self.draws.to_numpy().T.reshape(shape), method="bulk").min()


def run_package(package, model_name, data_path, seed=0, draw_count=0):
    """Run a package's script with `draw_count` draws in each of two chains, or its default if 0."""
    with TemporaryDirectory() as directory:
        output_path = Path(directory, "out.csv")
        log_path = Path(directory, "log")
        arguments = [model_name, data_path, str(seed), str(draw_count), output_path]
        command = [*COMMANDS[package], *arguments]

        start_time = time.perf_counter()
        with log_path.open("w") as log_file:
            process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
            _, exit_status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time

        if exit_status:
            sys.exit(log_path.read_text()[-3000:])
        return RunResult(
            pd.read_csv(output_path),
            wall_seconds,
            cpu_seconds=usage.ru_utime + usage.ru_stime,
            max_rss_gb=usage.ru_maxrss * 1024 / 1e9,
        )


def format_agreement(differences, tolerance):
    max_difference = np.abs(np.asarray(differences)).max()
    status = "agree" if max_difference < tolerance else f"DISAGREE at tolerance {tolerance}"
    return f"{status}: maximum difference {max_difference:.3g}"


def print_ratio(label, unit, value, reference_value, *, higher_is_better):
    """Print a measurement of choicezoo and of another package. A ratio above 1 favors choicezoo."""
    ratio = value / reference_value if higher_is_better else reference_value / value
    print(f"  {label}: {value:.3g} versus {reference_value:.3g} {unit}, {ratio:.1f}x", flush=True)


def benchmark_bayesm(data_directory, seed_count):
    """The covariance priors differ, so only the population means are checked for agreement."""
    for data_name in ("electricity", "camera"):
        data_path = data_directory / f"{data_name}.csv"
        run_package("choicezoo", "correlated", data_path, draw_count=10)

        for seed in range(seed_count):
            result = run_package("choicezoo", "correlated", data_path, seed)
            reference = run_package("bayesm", "correlated", data_path, seed)
            differences = (result.draws.mean() - reference.draws.mean()) / result.draws.std()
            agreement = format_agreement(differences.filter(like="mean"), 1.5)
            print(
                f"{data_name}, seed {seed}: {agreement} sd, "
                f"ESS {result.ess:.0f}, {reference.ess:.0f}"
            )
            print_ratio(
                "ESS",
                "per CPU s",
                result.ess / result.cpu_seconds,
                reference.ess / reference.cpu_seconds,
                higher_is_better=True,
            )

            # Target an ESS of 200 in each of two chains. The time of bayesm is extrapolated.
            draw_count = int(len(result.table) * 200 / result.ess)
            short_result = run_package("choicezoo", "correlated", data_path, seed, draw_count)
            print_ratio(
                "time to an ESS of 400",
                "s",
                short_result.wall_seconds * max(400 / short_result.ess, 1),
                reference.wall_seconds * 400 / reference.ess,
                higher_is_better=False,
            )


def benchmark_marketing(data_directory, seed_count):
    data_path = data_directory / "electricity.csv"
    for model_name, draw_count in (("mnl", 1000), ("mixed", 500)):
        run_package("choicezoo", model_name, data_path, draw_count=10)

        for seed in range(seed_count):
            result = run_package("choicezoo", model_name, data_path, seed, draw_count)
            reference = run_package("marketing", model_name, data_path, seed, draw_count)
            differences = (result.draws.mean() - reference.draws.mean()) / result.draws.std()
            print(
                f"{model_name}, seed {seed}: {format_agreement(differences, 1)} sd, "
                f"ESS {result.ess:.0f}, {reference.ess:.0f}"
            )
            print_ratio(
                "ESS",
                "per s",
                result.ess / result.wall_seconds,
                reference.ess / reference.wall_seconds,
                higher_is_better=True,
            )


def compare_with_xlogit(model_name, data_path, tolerance):
    result = run_package("choicezoo", model_name, data_path)
    reference = run_package("xlogit", model_name, data_path)

    estimates = result.table.drop(columns="seconds")
    reference_estimates = reference.table.drop(columns="seconds")
    differences = (estimates.loc[0] - reference_estimates.loc[0]) / estimates.loc[1]
    print(f"{model_name}: {format_agreement(differences, tolerance)} standard errors")

    for label, unit, value, reference_value in (
        ("estimation time", "s", result.table["seconds"][0], reference.table["seconds"][0]),
        ("process time", "s", result.wall_seconds, reference.wall_seconds),
        ("maximum RSS", "GB", result.max_rss_gb, reference.max_rss_gb),
    ):
        print_ratio(label, unit, value, reference_value, higher_is_better=False)


def benchmark_xlogit(data_directory, seed_count):
    """The tolerance of 3 standard errors covers the simulation error of 600 non-adaptive draws."""
    data_path = data_directory / "electricity.csv"
    run_package("choicezoo", "simulated", data_path)
    compare_with_xlogit("simulated", data_path, 3)


def benchmark_million_tasks(data_directory, seed_count):
    with TemporaryDirectory() as directory:
        # A pickle loads without a temporary copy, so the maximum RSS is that of the estimation.
        data_path = Path(directory, "million.pickle")
        run_package("choicezoo", "write", data_path)
        compare_with_xlogit("likelihood", data_path, 0.1)


def benchmark_overhead(data_directory, seed_count):
    data_path = data_directory / "electricity.csv"
    run_package("choicezoo", "mnl", data_path, draw_count=10)

    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import pymc"], check=True)
    import_seconds = time.perf_counter() - start_time

    fit_seconds = run_package("choicezoo", "mnl", data_path, draw_count=10).wall_seconds
    print(
        f"fit with ten draws: {fit_seconds - import_seconds:.1f} s, "
        f"excluding {import_seconds:.1f} s to import PyMC"
    )


def benchmark_multi_taste(data_directory, seed_count):
    command = [sys.executable, "-m", "tests.benchmarks.speed.tastes"]
    subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)


JOBS = {
    "bayesm": benchmark_bayesm,
    "marketing": benchmark_marketing,
    "xlogit": benchmark_xlogit,
    "million": benchmark_million_tasks,
    "overhead": benchmark_overhead,
    "tastes": benchmark_multi_taste,
}


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise each subprocess recompiles imports
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("jobs", nargs="*", choices=JOBS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()

    for name in arguments.jobs or JOBS:
        JOBS[name](arguments.data_directory, arguments.seeds)


if __name__ == "__main__":
    main()
