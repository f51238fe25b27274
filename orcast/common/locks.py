"""An exclusive file lock, which limits a state directory to one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orcast.common.errors import OrcastError


@contextmanager
def acquire_file_lock(lock_path: Path, error_message: str) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path` for the block. The operating system releases it if the process dies.

    Raises:
        OrcastError: With `error_message`, if another process holds the lock.
    """
    from filelock import FileLock, Timeout  # It imports asyncio, which most commands do not need.

    lock_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        held_lock = FileLock(lock_path, mode=0o600, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise OrcastError(error_message) from None
    with held_lock:
        yield
