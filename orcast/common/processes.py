"""A process pool that never re-imports the caller's script, so the script needs no `__main__` guard."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager


@contextmanager
def open_process_pool(process_count: int, initializer: Callable[[], object]) -> Iterator[Executor]:
    """Yield a pool of `process_count` workers that each call `initializer`. Pending tasks are cancelled on exit.

    The `spawn` and `forkserver` start methods import `__main__` in every worker, so loky's workers replace them.
    """
    start_method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if start_method == "fork":
        pool = ProcessPoolExecutor(process_count, initializer=initializer)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        import loky

        loky_pool = loky.ProcessPoolExecutor(process_count, initializer=initializer)
        try:
            yield loky_pool
        finally:
            loky_pool.shutdown(kill_workers=True)
