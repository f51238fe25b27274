"""Schedules automatic training, which runs in a child process at low priority."""

import logging
import os
import subprocess
import time
from collections.abc import Sequence
from threading import Event
from typing import Literal

from pydantic import BaseModel, ValidationError

from orcast.common.files import open_atomic_text
from orcast.common.time import DAY
from orcast.services.serve.data_directory import DataDirectory
from orcast.streams.logs import log_event

_CHECK_INTERVAL_SECONDS = 2
_CANDIDATE_INTERVAL_SECONDS = 30 * DAY
_RETRY_INTERVAL_SECONDS = DAY  # while there is no model, and after a failure


class TrainingState(BaseModel):
    """The contents of training.json.

    Attributes:
        version: The file format's version.
        next_attempt_at: When training is next due, in epoch seconds.
        history_files: The history files that the last attempt read. A new one makes training due immediately.
        outcome: The last attempt's decision and its evidence.
    """

    version: Literal[1] = 1
    next_attempt_at: float
    history_files: list[str] = []
    outcome: str | None = None


class TrainingScheduler:
    """Runs `command` when there is new history, daily until there is a model, and then monthly.

    Args:
        data: The directory with the history, the archive and the model.
        command: Trains and promotes a candidate, and prints the outcome. It must exit when its standard input closes.

    Attributes:
        state: The schedule and the last outcome.
        is_running: Whether the child process is running.
    """

    def __init__(self, data: DataDirectory, command: Sequence[str]) -> None:
        self._data = data
        self._command = command
        self._state_path = data.state / "training.json"
        self.is_running = False
        try:
            self.state = TrainingState.model_validate_json(self._state_path.read_bytes())
        except (FileNotFoundError, ValidationError):
            self.state = TrainingState(next_attempt_at=time.time() + _RETRY_INTERVAL_SECONDS)

    def run_until_stopped(self, stop_event: Event) -> None:
        self._save_state()
        while not stop_event.wait(_CHECK_INTERVAL_SECONDS):
            history_files = sorted(path.name for path in self._data.history.glob("*.jsonl"))
            if time.time() >= self.state.next_attempt_at or history_files != self.state.history_files:
                self.is_running = True
                try:
                    self._run_attempt(history_files, stop_event)
                finally:
                    self.is_running = False

    def _run_attempt(self, history_files: list[str], stop_event: Event) -> None:
        log_event("Training a candidate model")
        with subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            encoding="utf-8",
        ) as child:
            while child.poll() is None:
                if stop_event.wait(0.2):
                    child.terminate()
                    return
            assert child.stdout
            outcome = child.stdout.read().strip()
        has_failed = child.returncode != 0
        if has_failed:
            outcome = f"Training failed: {outcome or f'its process exited with status {child.returncode}'}."
        log_event("Training finished", logging.ERROR if has_failed else logging.INFO, outcome=outcome)
        is_retry_needed = has_failed or not self._data.model.exists()
        delay_seconds = _RETRY_INTERVAL_SECONDS if is_retry_needed else _CANDIDATE_INTERVAL_SECONDS
        self.state = TrainingState(
            next_attempt_at=time.time() + delay_seconds, history_files=history_files, outcome=outcome
        )
        self._save_state()

    def _save_state(self) -> None:
        with open_atomic_text(self._state_path, private=True) as file:
            file.write(self.state.model_dump_json())
