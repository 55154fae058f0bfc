"""Out-of-core estimation and fault tolerance on a local Dask cluster.

Usage: python -m tests.benchmarks.cluster [--tasks 1200000] [--limit 900]

The first part estimates an MNL on data that exceed the workers' total memory limit, and writes
about 2 GB to a temporary directory. The second runs a sweep in which one worker is killed and one
model fails, and compares the remaining fits with a sweep run without Dask.
"""

import argparse
import os
import resource
import signal
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from scipy.special import softmax

import choicezoo as cz

WORKER_COUNT = 2
ALTERNATIVE_COUNT = 10
TASKS_PER_FILE = 10_000
TERMS = [f"x{index}" for index in range(20)]
TRUE_COEF = np.linspace(-0.5, 0.5, len(TERMS))
COLUMN_ROLES = {"choice": "chosen", "alt": "alt", "task": "task", "person": "person"}


def create_cluster(memory_limit_mb=None):
    return LocalCluster(
        WORKER_COUNT,
        threads_per_worker=1,
        memory_limit=memory_limit_mb and memory_limit_mb * 10**6,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False},
    )


def get_max_rss_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def write_partition(output_directory, file_index):
    rng = np.random.default_rng(file_index)
    x = rng.standard_normal((TASKS_PER_FILE, ALTERNATIVE_COUNT, len(TERMS)))
    choices = (x @ TRUE_COEF + rng.gumbel(size=x.shape[:2])).argmax(axis=1)
    task, alt = np.divmod(np.arange(TASKS_PER_FILE * ALTERNATIVE_COUNT), ALTERNATIVE_COUNT)

    table = pd.DataFrame(x.reshape(-1, len(TERMS)), columns=TERMS)
    table = table.assign(person=(file_index * TASKS_PER_FILE + task) // 10, task=task, alt=alt)
    table = table.assign(chosen=alt == choices[task])

    path = output_directory / f"{file_index:05}.parquet"
    table.to_parquet(path, use_dictionary=False)
    return path


def compute_reference_loglik_and_gradient(coef, path):
    """Return the log-likelihood of one file followed by its gradient, computed in NumPy."""
    table = pd.read_parquet(path, use_threads=False)
    x = table[TERMS].to_numpy()
    is_chosen = table["chosen"].to_numpy()
    probabilities = softmax((x @ coef).reshape(-1, ALTERNATIVE_COUNT), axis=1).ravel()
    return np.append(np.log(probabilities[is_chosen]).sum(), (is_chosen - probabilities) @ x)


def run_out_of_core_estimate(task_count, memory_limit_mb):
    with (
        tempfile.TemporaryDirectory() as directory,
        create_cluster(memory_limit_mb) as cluster,
        Client(cluster) as client,
    ):
        worker_pids = client.run(os.getpid)
        file_indices = range(task_count // TASKS_PER_FILE)
        paths = client.gather(client.map(partial(write_partition, Path(directory)), file_indices))
        print(f"Memory limit: {WORKER_COUNT} workers x {memory_limit_mb} MB.")

        for selected_paths in (paths[: len(paths) // 4], paths):
            partitions = cz.Partitions.from_long(selected_paths, **COLUMN_ROLES)
            start_time = time.perf_counter()
            estimate = partitions.estimate(cz.MNL(" + ".join(TERMS)), executor=client)
            size_mb = sum(path.stat().st_size for path in selected_paths) / 1e6
            print(
                f"{estimate.tasks:,.0f} tasks, {size_mb:,.0f} MB of Parquet: "
                f"{time.perf_counter() - start_time:.0f} s, {estimate.passes} Newton passes. "
                f"Maximum RSS in MB: driver {get_max_rss_mb():.0f}, "
                f"workers {max(client.run(get_max_rss_mb).values()):.0f}."
            )

        coef = estimate.params["coef"].to_numpy()
        se = estimate.se["coef"].to_numpy()
        futures = client.map(partial(compute_reference_loglik_and_gradient, coef), paths)
        loglik, *gradient = sum(client.gather(futures))
        print(
            f"The NumPy log-likelihood differs by {abs(loglik - estimate.loglik):.1g}, and the "
            f"maximum |gradient * se| is {abs(gradient * se).max():.1g}. The true coefficients "
            f"are within {abs((coef - TRUE_COEF) / se).max():.1f} standard errors."
        )
        assert client.run(os.getpid) == worker_pids, "A worker was restarted."


def run_sweep_with_worker_failure():
    table = cz.datasets.commutes(random_seed=0)
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    utility = "alt + time + cost"
    models = {
        "mnl": cz.MNL(utility),
        "mixed": cz.MixedLogit(utility, ["time", "cost"]),
        "typo": cz.MNL("tme"),
    }
    options = {"chains": 2, "draws": 500, "random_seed": 0, "progressbar": False}
    warnings.simplefilter("ignore", UserWarning)  # the printed sweep lists the same failures

    local_fits = cz.sweep(models, data, **options)
    with create_cluster() as cluster, Client(cluster) as client:
        worker_pids = client.run(os.getpid)

        def kill_busy_worker():
            time.sleep(3)
            address = next(address for address, jobs in client.processing().items() if jobs)
            os.kill(worker_pids[address], signal.SIGKILL)
            print("Killed a worker during a fit.")

        threading.Thread(target=kill_busy_worker).start()
        cluster_fits = cz.sweep(models, data, executor=client, **options)

    print(cluster_fits)
    for name in local_fits:
        is_equal = local_fits[name].idata["posterior"].equals(cluster_fits[name].idata["posterior"])
        print(
            f"{name}: the draws with and without Dask are {'equal' if is_equal else 'DIFFERENT'}."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tasks", type=int, default=1_200_000, help="task count of the MNL; 0 skips that part"
    )
    parser.add_argument("--limit", type=int, default=900, help="memory limit per worker, in MB")
    arguments = parser.parse_args()

    if arguments.tasks:
        run_out_of_core_estimate(arguments.tasks, arguments.limit)
    run_sweep_with_worker_failure()


if __name__ == "__main__":
    main()
