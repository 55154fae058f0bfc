"""Measure the time and the additional memory of PSIS-LOO on a large MNL fit. Requires Linux.

Usage: python -m tests.benchmarks.million [TASKS]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import choicezoo as cz

PAGE_SIZE_GB = 4096e-9


def get_rss_gb(pid="self"):
    """Return the total resident set size of a process and its descendants."""
    process_directory = Path("/proc", pid)
    try:
        children_paths = process_directory.glob("task/*/children")
        child_pids = " ".join(path.read_text() for path in children_paths).split()
        page_count = int((process_directory / "statm").read_text().split()[1])
    except OSError:  # the process has exited
        return 0
    return page_count * PAGE_SIZE_GB + sum(map(get_rss_gb, child_pids))


def main():
    task_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    rng = np.random.default_rng(0)
    task, alt = np.divmod(np.arange(3 * task_count), 3)
    table = pd.DataFrame(rng.normal(size=(3 * task_count, 2)), columns=["a", "b"])
    table = table.assign(task=task, alt=alt, person=task // 20)
    data = cz.ChoiceData.from_long(table, choice=None, alt="alt", task="task", person="person")
    model = cz.MNL("a + b")
    fit = model.fit(model.simulate(data, {"coef": [1, -0.5]}, random_seed=0), progressbar=False)

    for unit in ("task", "person"):
        baseline_rss = get_rss_gb()
        max_rss = baseline_rss
        with ThreadPoolExecutor(1) as executor:
            start_time = time.perf_counter()
            future = executor.submit(fit.loo, unit)
            while not future.done():
                max_rss = max(max_rss, get_rss_gb())
                time.sleep(0.05)
        print(
            f"{fit} by {unit}: p = {future.result().p:.2f}, "
            f"{time.perf_counter() - start_time:.0f} s, "
            f"{max_rss - baseline_rss:.2f} GB above a baseline of {baseline_rss:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
