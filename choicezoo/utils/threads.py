"""Thread-level parallelism, and the limits on the threads that a process uses."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from threading import Lock, current_thread

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

_THREAD_NAME_PREFIX = "choicezoo"


# (CPU count, reduction chunk count) while this process runs a job for another process.
_job_limits: tuple[int, int] | None = None


def get_cpu_count() -> int:
    """Return the number of usable CPUs, within any container limit and `limit_threads`."""
    return int(cpu_count()) if _job_limits is None else _job_limits[0]


def get_reduction_chunk_count() -> int:
    """Return the number of chunks in a parallel sum: the CPU count of the submitting process.

    Floating-point rounding depends on the chunk boundaries, so a worker uses the same ones
    regardless of its own CPU count.
    """
    return get_cpu_count() if _job_limits is None else _job_limits[1]


@contextmanager
def limit_threads(thread_count: int, chunk_count: int) -> Iterator[None]:
    """Override `get_cpu_count` and `get_reduction_chunk_count` for the whole process."""
    global _job_limits
    previous_limits = _job_limits
    _job_limits = (min(thread_count, get_cpu_count()), chunk_count)
    try:
        yield
    finally:
        _job_limits = previous_limits


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Return the controller of the BLAS thread pools, which would oversubscribe the CPUs.

    It is cached because scanning the loaded libraries is slow.
    """
    import scipy.linalg  # noqa: F401  # loads SciPy's BLAS, which Numba calls

    return ThreadpoolController()


@dataclass
class _ThreadLimit:
    """A reference-counted limit on the number of BLAS threads."""

    lock: Lock = field(default_factory=Lock)
    reference_count: int = 0  # active `limit_blas_threads` contexts
    restore_stack: ExitStack = field(default_factory=ExitStack)  # closing it removes the limit


_blas_limit = _ThreadLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread, so that its rounding does not depend on the CPU count.

    The limit is process-wide. It is restored when the last of any overlapping contexts exits.
    """
    with _blas_limit.lock:
        if _blas_limit.reference_count == 0:
            _blas_limit.restore_stack.enter_context(_get_threadpool_controller().limit(limits=1))
        _blas_limit.reference_count += 1
    try:
        yield
    finally:
        with _blas_limit.lock:
            _blas_limit.reference_count -= 1
            if _blas_limit.reference_count == 0:
                _blas_limit.restore_stack.close()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> list[R]:
    """Apply `function` to `items` in a thread pool, and return the results in order.

    `thread_count` defaults to the CPU count. Threads suffice because the kernels release the GIL.
    A nested call runs serially, since the outer call already occupies the CPUs.
    """
    items = list(items)
    if len(items) < 2 or current_thread().name.startswith(_THREAD_NAME_PREFIX):
        return list(map(function, items))
    with (
        limit_blas_threads(),
        ThreadPoolExecutor(thread_count or get_cpu_count(), _THREAD_NAME_PREFIX) as executor,
    ):
        return list(executor.map(function, items))
