"""Run independent jobs on a `concurrent.futures.Executor` or a Dask client.

A job must be a pure function of its item, which includes any random seed. Its result then does not
depend on the worker, and it can be retried.
"""

import pickle
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import cloudpickle
from joblib.externals import loky
from threadpoolctl import threadpool_limits

from choicezoo.utils.threads import (
    get_cpu_count,
    get_reduction_chunk_count,
    limit_threads,
    map_in_threads,
)
from choicezoo.utils.warnings import issue_warning


@runtime_checkable
class DaskClientProtocol(Protocol):
    """The required methods of `distributed.Client`, which is an optional dependency."""

    def get_executor(self, **options: Any) -> Executor: ...

    def nthreads(self) -> Any: ...

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Any: ...


type ExecutorLike = Executor | DaskClientProtocol | None
type RecordedWarning = tuple[type[Warning], str]  # the category and the message

_POLL_INTERVAL_SECONDS = 1  # between checks for workers that have joined a cluster
_BROKEN_POOL_WARNING = (
    RuntimeWarning,
    "A worker process terminated and broke the process pool, so its jobs ran sequentially in a "
    "fallback process. Create a new pool, with fewer workers if memory ran out.",
)
# A process runs one job at a time, because warning filters, PyTensor's flags and thread limits are
# process-wide.
_JOB_LOCK = threading.RLock()
_start_executor: ContextVar[ExecutorLike] = ContextVar("start_executor", default=None)


class JobResult[R](NamedTuple):
    """The return value or the exception of one job, and its distinct warnings."""

    value: R | None
    error: Exception | None = None
    warnings: tuple[RecordedWarning, ...] = ()


def validate_executor(executor: Any) -> ExecutorLike:
    """Return `executor`, or raise `TypeError` if its type is not supported."""
    if executor is not None and not isinstance(executor, Executor | DaskClientProtocol):
        raise TypeError(
            "executor= takes a concurrent.futures.Executor or a Dask Client, not "
            f"{type(executor).__name__}. For a Dask cluster, pass cluster.get_client()."
        )
    return executor


def try_map_jobs[T, R](
    function: Callable[[T], R], items: Iterable[T], executor: ExecutorLike
) -> Iterator[JobResult[R]]:
    """Yield the `JobResult` of each item in order. Without `executor`, jobs run in this thread."""
    if executor is None:
        return (_run_job(function, item) for item in items)
    validate_executor(executor)
    return _run_jobs_on_executor(function, list(items), executor)


def map_jobs[T, R](
    function: Callable[[T], R], items: Iterable[T], executor: ExecutorLike
) -> Iterator[R]:
    """Yield `function(item)` in order, and then reissue the warnings. Raise the first exception."""
    recorded_warnings: list[RecordedWarning] = []
    for result in try_map_jobs(function, items, executor):
        recorded_warnings += result.warnings
        if result.error is not None:
            reissue_warnings(recorded_warnings)
            raise result.error
        yield cast(R, result.value)
    reissue_warnings(recorded_warnings)


def reissue_warnings(recorded_warnings: Iterable[RecordedWarning], prefix: str = "") -> None:
    """Issue each distinct warning at the user's call site, with `prefix` before its message."""
    for category, message in dict.fromkeys(recorded_warnings):
        issue_warning(prefix + message, category)


@contextmanager
def use_executor(executor: ExecutorLike) -> Iterator[None]:
    """Set the executor that `map_starts` uses within this context."""
    with _start_executor.set(validate_executor(executor)):
        yield


def map_starts[T, R](
    function: Callable[[T], R], starts: Iterable[T], *, threaded: bool = True
) -> list[R]:
    """Apply `function` to an estimator's `starts`, on the executor of `use_executor` or in threads.

    Pass `threaded=False` if `function` already uses all CPUs.
    """
    executor = _start_executor.get()
    starts = list(starts)
    if isinstance(executor, ThreadPoolExecutor) and threaded:
        return list(executor.map(function, starts))
    if executor is not None and len(starts) > 1:
        return list(map_jobs(function, starts, executor))
    return map_in_threads(function, starts) if threaded else list(map(function, starts))


def _run_job[T, R](function: Callable[[T], R], item: T) -> JobResult[R]:
    """Call `function(item)`, and record its exception and warnings."""
    # Unlike `limit_blas_threads`, this also limits libraries loaded later, such as OpenMP.
    with warnings.catch_warnings(record=True) as records, threadpool_limits(1):
        for category in (UserWarning, RuntimeWarning):  # the caller's filters apply on reissue
            warnings.simplefilter("always", category)
        try:
            result = JobResult(function(item))
        except Exception as error:
            result = JobResult(None, error)
    distinct_warnings = dict.fromkeys((record.category, str(record.message)) for record in records)
    return result._replace(warnings=tuple(distinct_warnings))


def _run_pickled_job(function: bytes, item: bytes, thread_count: int, chunk_count: int) -> bytes:
    """Run a job in a worker. With cloudpickle's bytes, any executor can transfer a closure."""
    if "distributed" in sys.modules:
        with suppress(ValueError):  # raised outside a Dask worker
            thread_count = sys.modules["distributed"].get_worker().state.nthreads
    with _JOB_LOCK, limit_threads(thread_count, chunk_count):
        result = _run_job(pickle.loads(function), pickle.loads(item))

    if (error := result.error) is not None:
        traceback_note = "In a worker:\n" + "".join(traceback.format_tb(error.__traceback__))
        try:
            error = pickle.loads(cloudpickle.dumps(error))
        except Exception:  # the exception is not picklable
            error = RuntimeError(f"{type(error).__name__}: {error}")
        error.add_note(traceback_note)
    return bytes(cloudpickle.dumps((result.value, error, result.warnings)))


def _submit_job(executor: Executor, function: Any, item: bytes, thread_count: int) -> Future[bytes]:
    """Submit a pickled job. The future has any `BrokenProcessPool` that submission raises."""
    chunk_count = get_reduction_chunk_count()
    try:
        return executor.submit(_run_pickled_job, function, item, thread_count, chunk_count)
    except BrokenProcessPool as error:
        future: Future[bytes] = Future()
        future.set_exception(error)
        return future


class _PoolDispatcher:
    """Submits jobs to an `Executor` without queuing any, which could prevent cancellation."""

    def __init__(self, executor: Executor, function: bytes) -> None:
        self.executor = executor
        self.function = function
        # There is no public attribute for the worker count. If it is unknown, a job gets one CPU.
        self.worker_count: int = getattr(executor, "_max_workers", sys.maxsize)
        process_count = 1 if isinstance(executor, ThreadPoolExecutor) else self.worker_count
        self.thread_count = max(get_cpu_count() // process_count, 1)

    def try_submit(self, item: bytes, running: Collection[Future[bytes]]) -> Future[bytes] | None:
        """Submit the job for `item`, or return None if `running` occupies every worker."""
        if len(running) >= self.worker_count:
            return None
        return _submit_job(self.executor, self.function, item, self.thread_count)


class _DaskDispatcher:
    """Submits one job at a time to each Dask worker.

    Dask counts a worker's death against all its jobs, so queued jobs could otherwise fail too.
    """

    def __init__(self, client: DaskClientProtocol, function: bytes) -> None:
        self.client = client
        self.worker_by_future: dict[Future[bytes], str | None] = {}
        # A task's result is sent once and, unlike scattered data, is recomputed if it is lost.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            self.function = client.submit(bytes, function, pure=False)

    def try_submit(self, item: bytes, running: Collection[Future[bytes]]) -> Future[bytes] | None:
        """Submit the job for `item`, or return None if `running` occupies every worker."""
        workers = list(self.client.nthreads()) or [None]  # an empty cluster queues one job
        if len(running) >= len(workers):
            return None
        self.worker_by_future = {future: self.worker_by_future[future] for future in running}
        idle_worker = next(name for name in workers if name not in self.worker_by_future.values())
        options = {"workers": [idle_worker], "allow_other_workers": True} if idle_worker else {}
        executor = self.client.get_executor(pure=False, **options)
        future = _submit_job(executor, self.function, item, thread_count=1)
        self.worker_by_future[future] = idle_worker
        return future


class FallbackProcess:
    """A process that runs the jobs of a broken pool sequentially. It starts on first use."""

    def __init__(self, function: bytes) -> None:
        self.function = function
        self.pool: Any = None

    def run_job(self, item: bytes) -> JobResult[Any]:
        """Run the job for `item`, and raise `RuntimeError` if it terminates this process too."""
        self.pool = self.pool or loky.ProcessPoolExecutor(1)
        future = _submit_job(self.pool, self.function, item, get_cpu_count())
        if isinstance(future.exception(), BrokenProcessPool):
            self.close()
            raise RuntimeError(
                "This job killed its process, most likely because memory ran out. Reduce the size "
                "of the job, or run it on a machine with more memory."
            )
        value, error, job_warnings = pickle.loads(future.result())
        return JobResult(value, error, (_BROKEN_POOL_WARNING, *job_warnings))

    def close(self) -> None:
        """Terminate the process, if it is running."""
        if self.pool is not None:
            self.pool.shutdown(kill_workers=True)
        self.pool = None


def _run_jobs_on_executor[T, R](
    function: Callable[[T], R], items: list[T], executor: Executor | DaskClientProtocol
) -> Iterator[JobResult[R]]:
    """Submit the jobs as workers become idle, and yield their results in order."""
    if not items:
        return
    pickled_function = cloudpickle.dumps(function)
    pickled_items = [cloudpickle.dumps(item) for item in items]
    dispatcher = (
        _PoolDispatcher(executor, pickled_function)
        if isinstance(executor, Executor)
        else _DaskDispatcher(executor, pickled_function)
    )
    fallback = FallbackProcess(pickled_function)

    unsubmitted = deque(pickled_items)
    submitted: deque[Future[bytes]] = deque()  # in order, until the result is yielded
    running: set[Future[bytes]] = set()
    try:
        for item in pickled_items:
            while not submitted or submitted[0] in running:
                while unsubmitted and (future := dispatcher.try_submit(unsubmitted[0], running)):
                    unsubmitted.popleft()
                    submitted.append(future)
                    running.add(future)
                running = wait(running, _POLL_INTERVAL_SECONDS, FIRST_COMPLETED).not_done
            yield _get_job_result(submitted.popleft(), item, fallback)
    finally:
        for future in running:
            future.cancel()
        fallback.close()


def _get_job_result(
    future: Future[bytes], item: bytes, fallback: FallbackProcess
) -> JobResult[Any]:
    """Return the result of a completed `future`, or run its job again if the pool is broken."""
    try:
        if isinstance(future.exception(), BrokenProcessPool):
            return fallback.run_job(item)
        return JobResult(*pickle.loads(future.result()))
    except Exception as error:  # such as Dask's `KilledWorker`, after its retries
        return JobResult(None, error)
