"""Process-wide tuning for commands. The library never applies it, because the process belongs to the caller."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


def limit_blas_threads() -> None:
    """Limit OpenBLAS to one thread, since the matrices are small and idle threads spin. Call before importing numpy."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the garbage collector, for work that retains almost every object that it allocates."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def tune_for_latency() -> None:
    """Shorten garbage collection pauses and the thread switch interval. Call after loading the model."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    sys.setswitchinterval(0.0003)


@contextmanager
def skip_teardown_on_success() -> Iterator[None]:
    """Exit without interpreter teardown after a successful command, which saves about a second with PyTorch loaded.

    Exit handlers run in reverse order, so those of libraries that the command imports still run.
    """
    has_succeeded = False

    def exit_immediately() -> None:
        if has_succeeded:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    atexit.register(exit_immediately)
    try:
        yield
    except SystemExit as exit_request:
        has_succeeded = not exit_request.code
        raise


@contextmanager
def raise_exit_on_sigterm() -> Iterator[None]:
    """Convert SIGTERM to `SystemExit`, so that temporary directories are removed before the process ends."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread can set handlers.
        yield
        return
    command_pid = os.getpid()
    is_terminated = False

    def terminate_immediately() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_terminated
        if os.getpid() != command_pid:  # A forked child inherits the handler but owns no directory.
            terminate_immediately()
        if not is_terminated:
            is_terminated = True
            raise SystemExit(128 + signal_number)

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        if is_terminated:
            terminate_immediately()
        signal.signal(signal.SIGTERM, previous_handler)
