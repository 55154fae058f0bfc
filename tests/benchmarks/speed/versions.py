"""Compare the sampling speed of this checkout with another's, in alternating subprocesses.

Usage: python -m tests.benchmarks.speed.versions DATA_DIRECTORY OTHER_CHECKOUT
"""

import os
import sys
from pathlib import Path

import numpy as np

from tests.benchmarks.speed.run import run_package
from tests.support.paths import REPOSITORY_ROOT

# Model name, dataset, draws in each of two chains (0 for the defaults), and seed count.
JOBS = [
    ("mnl", "electricity", 1000, 15),
    ("mixed", "electricity", 500, 10),
    ("correlated", "electricity", 0, 5),
    ("correlated", "camera", 0, 3),
]


def run_in_checkout(checkout, *arguments):
    # The script runs as a file, so the working directory does not precede PYTHONPATH in sys.path.
    os.environ["PYTHONPATH"] = str(checkout)
    return run_package("choicezoo", *arguments)


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise each subprocess recompiles imports
    data_directory, other_checkout = sys.argv[1:]
    checkouts = {"this": REPOSITORY_ROOT, "other": Path(other_checkout)}

    for model_name, data_name, draw_count, seed_count in JOBS:
        data_path = Path(data_directory, f"{data_name}.csv")
        for checkout in checkouts.values():
            run_in_checkout(checkout, model_name, data_path, 0, 10)  # fills the compilation caches

        measurements = {name: [] for name in checkouts}
        for seed in range(seed_count):
            for name, checkout in checkouts.items():
                result = run_in_checkout(checkout, model_name, data_path, seed, draw_count)
                measurements[name].append((result.wall_seconds, result.cpu_seconds, result.ess))

        for name, rows in measurements.items():
            wall_seconds, cpu_seconds, ess = np.transpose(rows)
            print(
                f"{model_name}, {data_name}, {name}: {wall_seconds.mean():.1f} s, "
                f"ESS {ess.mean():.0f}; {ess.sum() / wall_seconds.sum():.1f} per s, "
                f"{ess.sum() / cpu_seconds.sum():.1f} per CPU s",
                flush=True,
            )


if __name__ == "__main__":
    main()
