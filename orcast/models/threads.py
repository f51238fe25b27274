"""Thread-level parallelism for array code. NumPy and PyTorch release the GIL during computation."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

_THREAD_COUNT = 2

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit PyTorch to one intra-op thread, and restore the previous count on exit.

    The tensors are small, so more threads give no speed-up, and they stall when another process occupies a core.
    """
    previous_thread_count = torch.get_num_threads()
    if previous_thread_count == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


@contextmanager
def open_thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool in which PyTorch is single-threaded. Its threads are joined on exit."""
    with limit_torch_threads(), ThreadPoolExecutor(_THREAD_COUNT, "orcast", torch.set_num_threads, (1,)) as pool:
        yield pool


def map_in_parallel(function: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Return `function(job)` for each of `jobs`, in order. A single job runs in the calling thread."""
    if len(jobs) <= 1:
        with limit_torch_threads():
            return [function(job) for job in jobs]
    with open_thread_pool() as pool:
        return list(pool.map(function, jobs))
