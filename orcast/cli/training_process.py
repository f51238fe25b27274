"""The child process in which `orcast serve` trains: `python -m orcast.cli.training_process DATA CONFIG PRESET`."""

import os
import sys
import threading
from pathlib import Path
from typing import cast

from orcast.cli.process import limit_blas_threads
from orcast.common.errors import OrcastError
from orcast.common.garbage_collection import tune_for_batches

_NICE_INCREMENT = 10


def _exit_with_parent() -> None:
    """Exit when standard input closes, which happens even if the parent is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def run_training(data_root: str, config: str, preset: str) -> int:
    """Train at low priority, print the outcome, and return the exit status."""
    if sys.platform != "win32":
        os.nice(_NICE_INCREMENT)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    limit_blas_threads()
    tune_for_batches()

    from orcast.api.automatic_training import train_candidate
    from orcast.api.training import PresetName
    from orcast.services.serve.data_directory import DataDirectory

    try:
        outcome = train_candidate(DataDirectory(Path(data_root)), Path(config), cast(PresetName, preset))
    except (OrcastError, OSError) as error:
        sys.stdout.buffer.write(str(error).encode())
        return 1
    sys.stdout.buffer.write(outcome.encode())
    return 0


if __name__ == "__main__":
    sys.exit(run_training(*sys.argv[1:]))
