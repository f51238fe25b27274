"""Subprocesses in which a large evaluation simulates its rooms and its advice, while other sections are scored."""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from orcast.common.errors import OrcastError
from orcast.common.processes import open_process_pool
from orcast.simulator.alert_subprocess import should_use_subprocess

_PROCESS_COUNT = 2

_Section = TypeVar("_Section")


@contextmanager
def open_section_pool(case_count: int) -> Iterator[Executor | None]:
    """Yield a pool with started processes, or None if `case_count` does not justify one.

    Raises:
        OrcastError: A subprocess was killed.
    """
    if not should_use_subprocess(case_count):
        yield None
        return
    try:
        with open_process_pool(_PROCESS_COUNT, partial(signal.signal, signal.SIGINT, signal.SIG_DFL)) as pool:
            # Start them now, before the neural networks start threads.
            pool.submit(int).result()
            yield pool
    except BrokenProcessPool:
        raise OrcastError("a subprocess of the evaluation was killed, possibly because it ran out of memory") from None


def submit_section(pool: Executor | None, compute_section: Callable[[], _Section]) -> Callable[[], _Section]:
    """Start `compute_section` in `pool`, if any. The returned function waits for its result, or computes it."""
    return compute_section if pool is None else pool.submit(compute_section).result
