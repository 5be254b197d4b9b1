"""A thread pool for kernels that release the GIL.

Numba's own OpenMP layer is not used: it kills forked children, and stalls when another process
holds a core.
"""

import bisect
import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from costtogo.errors import ModelError
from costtogo.runtime.resources import get_cpu_count

# Array entries that take about as long to visit as a thread takes to wake.
WORK_PER_THREAD = 150_000
# Each multiple of this work adds a chunk for each thread, to even out their loads.
BALANCED_WORK = 24 * WORK_PER_THREAD
_SLICE_LENGTH, _MIN_SLICE_COUNT = 2**17, 4


def get_thread_count() -> int:
    """Return COSTTOGO_THREADS if it is set, or the number of CPUs available to this process."""
    if setting := os.environ.get("COSTTOGO_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ModelError(f"COSTTOGO_THREADS must be a positive integer, got {setting!r}.")
        return int(setting)
    return get_cpu_count()


class _WorkItem:
    """A callable that a worker thread runs, unless it is cancelled first."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._lock = work, threading.Lock()
        self.error: BaseException | None = None

    def run_work(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._work()
            except BaseException as error:
                self.error = error
            self._lock.release()

    def cancel_or_wait(self) -> None:
        """Cancel the work if it has not started, and otherwise wait for it to finish."""
        self._lock.acquire()
        del self._work


class _Pool:
    """Worker threads. `concurrent.futures` has twice the dispatch latency, and jobs are short."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[_WorkItem] = SimpleQueue()
        self._size = 0

    def submit_work(self, work: Callable[[], None], worker_count: int) -> list[_WorkItem]:
        while self._size < worker_count:
            self._size += 1
            threading.Thread(target=self._serve_queue, name="costtogo", daemon=True).start()
        items = [_WorkItem(work) for _ in range(worker_count)]
        for item in items:
            self._queue.put(item)
        return items

    def _serve_queue(self) -> None:
        while True:
            self._queue.get().run_work()


@functools.cache
def _get_pool(name: str) -> _Pool:
    return _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def run_jobs[T](jobs: Sequence[Callable[[], T]], threads: int, pool_name: str = "jobs") -> list[T]:
    """Run `jobs` on `threads` threads, including the caller's, and return results in order."""
    results: list[Any] = [None] * len(jobs)
    queue = enumerate(jobs)

    def drain_queue() -> None:
        for index, job in queue:
            results[index] = job()

    items = _get_pool(pool_name).submit_work(drain_queue, min(threads, len(jobs)) - 1)
    try:
        drain_queue()
    finally:
        for item in items:
            item.cancel_or_wait()
    for item in items:
        if item.error:
            raise item.error
    return results


def run_pipeline(tasks: Iterator[Iterator[None]], threads: int) -> None:
    """Run `tasks` on `threads` threads. Each task is a generator that yields twice.

    The code between the yields runs in one task at a time, in the order of `tasks`, and the rest
    concurrently. After an exception, the tasks that are still before their first yield end there.
    """
    queue_lock, is_aborted = threading.Lock(), False
    last_turn: threading.Event | None = None

    def drain_tasks() -> None:
        nonlocal last_turn, is_aborted
        turn = threading.Event()  # set when the current task has passed its ordered part
        try:
            while not is_aborted:
                with queue_lock:
                    if (task := next(tasks, None)) is None:
                        return
                    previous_turn, last_turn = last_turn, (turn := threading.Event())
                next(task)
                if previous_turn:
                    previous_turn.wait()
                if is_aborted:
                    return
                next(task)
                turn.set()
                next(task, None)
        except BaseException:
            is_aborted = True
            raise
        finally:
            turn.set()

    # A separate pool leaves the usual one free for parallel work within the ordered part.
    run_jobs([drain_tasks] * threads, threads, "pipeline")


def parallel_for[T](
    kernel: Callable[..., T], span: range, work: int, *arguments: Any, cumulative_work: Any = None
) -> list[T]:
    """Call `kernel(begin, end, *arguments)` on chunks of `span`, and return the results.

    `work` is the number of array entries visited, and sets the thread count. For uneven work,
    the nondecreasing array `cumulative_work` gives the work that precedes each index.
    """
    if work < 2 * WORK_PER_THREAD or (threads := min(get_thread_count(), len(span))) <= 1:
        return [kernel(span.start, span.stop, *arguments)]
    threads = min(threads, work // WORK_PER_THREAD)
    chunk_count = threads * min(4, 1 + work // BALANCED_WORK)
    # The caller gets a larger chunk so that it finishes last, and avoids the latency of a wake-up.
    caller_share = WORK_PER_THREAD / (2 * work)
    low, high = span.start, span.stop
    if cumulative_work is not None:
        low, high = (offsets := memoryview(cumulative_work))[low], offsets[high]
    boundaries = [
        low + int((high - low) * (caller_share + (1 - caller_share) * n / chunk_count))
        for n in range(1, chunk_count)
    ]
    if cumulative_work is not None:
        boundaries = [bisect.bisect_left(offsets, cut, span.start, span.stop) for cut in boundaries]
    chunks = itertools.pairwise(sorted({span.start, *boundaries, span.stop}))
    return run_jobs([functools.partial(kernel, *chunk, *arguments) for chunk in chunks], threads)


def map_slices[T](function: Callable[..., T], *arrays: Any) -> list[T]:
    """Call `function` on corresponding slices of equally long `arrays`, and return the results.

    This parallelizes NumPy operations, which release the GIL, and keeps their temporary arrays in
    the cache. The slices do not depend on the thread count.
    """
    if (slice_count := (length := len(arrays[0])) // _SLICE_LENGTH) < _MIN_SLICE_COUNT:
        return [function(*arrays)]
    boundaries = [length * n // slice_count for n in range(slice_count + 1)]
    jobs = [
        # The context holds NumPy's error state.
        functools.partial(contextvars.copy_context().run, function, *(a[begin:end] for a in arrays))
        for begin, end in itertools.pairwise(boundaries)
    ]
    return run_jobs(jobs, get_thread_count())
