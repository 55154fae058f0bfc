"""Results on an executor equal in-process results, even if a worker process is killed."""

import os
import signal
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, KilledWorker, LocalCluster
from threadpoolctl import threadpool_info

import choicezoo as cz
from choicezoo.utils import executors
from choicezoo.utils.threads import get_cpu_count

pytestmark = pytest.mark.xdist_group("clusters")

ROLES = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
TABLE = cz.datasets.commutes(persons=80, random_seed=0)
DATA = cz.ChoiceData.from_long(TABLE, **ROLES)
UTILITY = "alt + time + cost"
MNL = cz.MNL(UTILITY)
LATENT_CLASS = cz.LatentClass(UTILITY, 2)
TRUE_PARAMS = {"coef": {"time": -0.08, "cost": -0.6}}


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": None,
        "scheduler_kwargs": {"dashboard": False, "allowed_failures": 1},
    }
    with LocalCluster(2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


# The next two functions return closures, which cloudpickle serializes by value.


def make_process_killer(marker_path):
    """Return a function that kills the first process to call it, and creates `marker_path`."""

    def kill_process_once():
        try:
            marker_path.touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    return kill_process_once


def make_crashing_job():
    """Return a function that squares its argument, but always kills its process for 1."""

    def square_or_crash(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return number * number

    return square_or_crash


def assert_identical_estimates(actual, expected):
    xr.testing.assert_identical(actual.params, expected.params)
    assert actual.loglik == expected.loglik


def test_sweep_recovers_from_killed_worker_and_failed_model(client, tmp_path):
    kill_process_once = make_process_killer(tmp_path / "killed")

    @dataclass(frozen=True, eq=False)
    class CrashingMNL(cz.MNL):
        def _validate_data(self, data, design):
            kill_process_once()

    models = {
        "mixed": cz.MixedLogit("time + cost"),
        "typo": cz.MNL("tme"),
        "mnl": CrashingMNL(UTILITY),
        "segments": LATENT_CLASS,
        "leak": cz.MNL("time + I(leak)"),
    }
    data = cz.ChoiceData.from_long(TABLE.assign(leak=TABLE["chosen"]), **ROLES)

    with pytest.warns(UserWarning) as records:
        sweep = cz.sweep(models, data, how="estimate", executor=client, random_seed=1)

    assert (tmp_path / "killed").exists()
    assert list(sweep) == ["mixed", "mnl", "segments", "leak"]
    assert list(sweep.table["status"]) == ["ok", "failed", "ok", "ok", "doubtful"]
    assert "In a worker" in sweep.errors["typo"].__notes__[0]

    issued_warnings = {
        (record.category, str(record.message)[:26], record.filename) for record in records
    }
    assert (UserWarning, "typo: Failed with ValueErr", __file__) in issued_warnings
    assert (cz.SeparationWarning, "leak: Some choices are pre", __file__) in issued_warnings

    for name in ("mixed", "mnl", "segments"):
        assert_identical_estimates(sweep[name], models[name].estimate(data, random_seed=1))
    pd.testing.assert_frame_equal(sweep["mnl"].predict(), MNL.estimate(data).predict())


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
def test_choose_count_on_cluster_matches_local_result(client):
    actual = cz.choose_count(LATENT_CLASS, DATA, [1, 2, 3], executor=client, random_seed=0)
    expected = cz.choose_count(LATENT_CLASS, DATA, [1, 2, 3], executor=None, random_seed=0)

    pd.testing.assert_frame_equal(actual.table, expected.table, check_exact=True)
    assert actual.notes == expected.notes


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
@pytest.mark.parametrize("estimator", ["segments", "mixed segments", "imml", "laplace", "cccp"])
def test_estimate_starts_on_cluster_match_local_result(estimator, client):
    data = DATA
    options = {"starts": 3, "random_seed": 0}
    if estimator == "segments":
        model = LATENT_CLASS
    elif estimator == "mixed segments":
        model = cz.LatentClass("time + cost", 2, random=["cost"])
        options["draws"] = 16
    else:
        study = cz.datasets.multi_taste_study(persons=12, attributes=8, random_seed=0)
        # With fewer than 5 tastes, all of IMML's starts have the same clustering.
        taste_count = 5 if estimator == "imml" else 2
        model = cz.MultiTaste(study.utility, taste_count, heterogeneous=estimator != "cccp")
        data = study.data
        options["method"] = estimator

    def count_scheduled_jobs():
        return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)

    initial_job_count = count_scheduled_jobs()

    actual = model.estimate(data, executor=client, **options)

    assert count_scheduled_jobs() > initial_job_count
    assert_identical_estimates(actual, model.estimate(data, **options))


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
def test_sweep_compare_and_loo_on_cluster_match_local_results(client):
    table = TABLE.assign(rare=(TABLE.index == TABLE["chosen"].idxmax()).astype(float))
    data = cz.ChoiceData.from_long(table, **ROLES)
    models = {"all": cz.MNL("time + cost + rare"), "time": cz.MNL("time")}

    with warnings.catch_warnings(action="ignore", category=cz.SeparationWarning):
        actual = cz.sweep(models, data, method="laplace", executor=client, random_seed=0)
        expected = cz.sweep(models, data, method="laplace", executor=None, random_seed=0)
    xr.testing.assert_equal(actual["all"].idata["posterior"], expected["all"].idata["posterior"])

    actual_comparison = cz.compare(actual, folds=2, executor=client)
    expected_comparison = cz.compare(expected, folds=2)
    pd.testing.assert_frame_equal(actual_comparison, expected_comparison, check_exact=True)

    loo = actual["all"].loo(executor=client)
    assert (loo.method_i == "refit").any()
    xr.testing.assert_identical(loo.elpd_i, expected["all"].loo().elpd_i)


def test_recovery_on_cluster_matches_calibrated_local_result(client):
    model = cz.MNL("time + cost")

    actual = cz.recovery(model, DATA, TRUE_PARAMS, runs=4, executor=client, random_seed=0)
    expected = cz.recovery(model, DATA, TRUE_PARAMS, runs=60, executor=None, random_seed=0)

    pd.testing.assert_frame_equal(actual.runs, expected.runs.loc[:4], check_exact=True)
    table = expected.table
    assert list(table["truth"]) == [-0.08, -0.6]
    assert (abs(table["bias"]) < 4 * table["bias_se"]).all()
    np.testing.assert_allclose(table["sd"], table["se"], rtol=4 / np.sqrt(2 * 60))
    np.testing.assert_allclose(table["coverage"], 0.89, atol=4 * np.sqrt(0.89 * 0.11 / 60))


def test_recovery_matches_labels_and_reports_failed_runs():
    call_indices = iter(range(9))

    @dataclass(frozen=True, eq=False)
    class FlakyLatentClass(cz.LatentClass):
        def _validate_data(self, data, design):
            if next(call_indices) == 1:
                raise ArithmeticError("injected failure")

    model = FlakyLatentClass("time + cost", 2)
    # Estimates list the largest segment first, and these parameters list it last.
    true_params = {"coef": [[-0.2, 0.0], [0.0, -1.5]], "share": [0.3, 0.7]}

    with pytest.warns(UserWarning, match="lacks run 2.*injected failure"):
        recovery = cz.recovery(model, DATA, true_params, runs=3, starts=4, random_seed=0)

    runs = recovery.runs
    assert list(recovery.errors) == [2]
    assert list(runs.index.unique("run")) == [1, 3]
    assert (abs(runs["estimate"] - runs["truth"]) < 4 * runs["se"]).all()


def test_recovery_summarizes_posteriors():
    options = {"how": "fit", "method": "laplace", "runs": 2, "random_seed": 0}

    runs = cz.recovery(cz.MNL("time + cost"), DATA, TRUE_PARAMS, **options).runs

    assert (abs(runs["estimate"] - runs["truth"]) < 4 * runs["se"]).all()
    # The central 89% interval of a normal distribution has a half-width of 1.598 SDs.
    np.testing.assert_allclose(runs["upper"] - runs["lower"], 2 * 1.598 * runs["se"], rtol=0.15)


def test_partitions_estimate_recovers_from_killed_worker(client, tmp_path):
    for file_index, partition in TABLE.groupby(TABLE["person"] % 3):
        partition.to_parquet(tmp_path / f"{file_index}.parquet")
    partitions = cz.Partitions.from_long(tmp_path, **ROLES)
    kill_process_once = make_process_killer(tmp_path / "killed")

    def read_or_crash(table, **roles):
        if table["person"].iloc[0] == 2:
            kill_process_once()
        return cz.ChoiceData.from_long(table, **roles)

    crashing_files = type(partitions._files)(partitions.paths, read_or_crash, ROLES, None)
    model = cz.NestedLogit(UTILITY, {"transit": ["bus", "rail"]})

    actual = cz.Partitions(crashing_files).estimate(model, executor=client)

    assert_identical_estimates(actual, partitions.estimate(model))
    assert (tmp_path / "killed").exists()


def test_map_jobs_limits_threads_per_worker(client):
    def get_worker_limits(_):
        max_thread_count = max(pool["num_threads"] for pool in threadpool_info())
        return os.getpid(), get_cpu_count(), max_thread_count

    client.wait_for_workers(2)
    pids, *limits = zip(*executors.map_jobs(get_worker_limits, range(4), client), strict=True)
    assert len(set(pids) - {os.getpid()}) == 2
    assert set(np.ravel(limits)) == {1}

    with ProcessPoolExecutor(2) as pool:
        worker_cpu_count = next(executors.map_jobs(lambda _: get_cpu_count(), [0], pool))
        assert worker_cpu_count == max(get_cpu_count() // 2, 1)


def test_try_map_jobs_isolates_job_that_always_kills_worker(client):
    results = list(executors.try_map_jobs(make_crashing_job(), range(4), client))

    assert [result.value for result in results] == [0, None, 4, 9]
    assert isinstance(results[1].error, KilledWorker)


def test_map_jobs_completes_jobs_of_broken_process_pool(tmp_path):
    with ProcessPoolExecutor(2) as pool:
        results = list(executors.try_map_jobs(make_crashing_job(), range(4), pool))
    assert [result.value for result in results] == [0, None, 4, 9]
    assert "killed its process" in str(results[1].error)

    kill_process_once = make_process_killer(tmp_path / "killed")

    def crash_once(number):
        kill_process_once()
        return number

    with ProcessPoolExecutor(2) as pool, pytest.warns(RuntimeWarning, match="fallback process"):
        assert list(executors.map_jobs(crash_once, range(3), pool)) == [0, 1, 2]


def test_try_map_jobs_isolates_warnings_and_errors_across_threads():
    def run_job(index):
        warnings.warn(f"job {index}", stacklevel=1)
        if index == 2:
            raise OSError(threading.Lock())  # a lock cannot be pickled

    initial_cpu_count = get_cpu_count()

    with ThreadPoolExecutor(3) as pool:
        results = list(executors.try_map_jobs(run_job, range(6), pool))
        estimate = LATENT_CLASS.estimate(DATA, executor=pool, random_seed=0)

    expected_warnings = [((UserWarning, f"job {index}"),) for index in range(6)]
    assert [result.warnings for result in results] == expected_warnings
    assert "OSError" in str(results[2].error)
    assert get_cpu_count() == initial_cpu_count
    assert_identical_estimates(estimate, LATENT_CLASS.estimate(DATA, random_seed=0))


def test_sweep_and_recovery_reject_invalid_arguments():
    with pytest.raises(TypeError, match="Executor or a Dask Client, not int"):
        cz.sweep({"mnl": MNL}, DATA, executor=4)
    with pytest.raises(TypeError, match="not the class MNL"):
        cz.sweep({"mnl": cz.MNL}, DATA)
    with pytest.raises(ValueError, match="Did you mean 'estimate'"):
        cz.sweep({"mnl": MNL}, DATA, how="estimates")
    with pytest.raises(ValueError, match="Unknown column 'tme'"):
        cz.sweep({"typo": cz.MNL("tme")}, DATA, how="estimate")
    with pytest.raises(ValueError, match="no value for the term"):
        cz.recovery(MNL, DATA, TRUE_PARAMS)
