"""Reloads a model when its directory is replaced, for processes that must keep running."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from orcast.common.errors import OrcastError
from orcast.models.storage.manifest import MANIFEST_FILE_NAME

LoadedModel = TypeVar("LoadedModel")


class ModelReloader(Generic[LoadedModel]):
    """Holds the last model that loaded successfully from a directory. It is thread-safe.

    A change is detected by comparing the manifest, which holds the checksum of every other file.

    Args:
        directory: The model directory. It may be a symbolic link that is later repointed.
        load_model: Loads the directory, such as `Model.load`.
        retry_delay_seconds: The minimum interval between attempts to load the same manifest. A failed load is retried
            because the files may still have been in transfer.
        on_error: Called with the exception the first time that each manifest fails to load.

    Attributes:
        model: The result of the last successful `load_model` call.
        has_load_error: Whether the directory holds a different model that failed to load.

    Raises:
        OrcastError: The initial model cannot be loaded.
    """

    def __init__(
        self,
        directory: Path,
        load_model: Callable[[Path], LoadedModel],
        *,
        retry_delay_seconds: float = 0.0,
        on_error: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        self._directory = directory
        self._load_model = load_model
        self._retry_delay_seconds = retry_delay_seconds
        self._on_error = on_error
        self._lock = threading.Lock()
        self._failed_manifest: bytes | None = None
        self._failed_at = -math.inf
        self.has_load_error = False
        self.model, self._manifest = self._load_with_manifest()

    def get_latest_model(self) -> LoadedModel:
        """Reload the directory if it has changed, and return `model`."""
        self.reload_if_changed()
        return self.model

    def reload_if_changed(self) -> bool:
        """Load the directory if its manifest has changed. This can block for seconds.

        Returns:
            Whether `model` was replaced. If the load fails, the previous model stays in use.
        """
        with self._lock:
            manifest = self._read_manifest()
            if manifest == self._manifest:
                self.has_load_error = False
                return False
            has_failed_before = manifest == self._failed_manifest
            is_retry_due = time.monotonic() - self._failed_at >= self._retry_delay_seconds
            if manifest is None or (has_failed_before and not is_retry_due):
                return False
            try:
                self.model, self._manifest = self._load_with_manifest()
            except Exception as error:  # no defect in the new model may stop the process
                self.has_load_error = True
                self._failed_manifest = manifest
                self._failed_at = time.monotonic()
                if not has_failed_before:
                    self._on_error(error)
                return False
            self.has_load_error = False
            return True

    def _load_with_manifest(self) -> tuple[LoadedModel, bytes]:
        manifest = self._read_manifest()
        model = self._load_model(self._directory)
        if manifest is None or self._read_manifest() != manifest:
            raise OrcastError(f"the model directory {self._directory} changed while it was being read")
        return model, manifest

    def _read_manifest(self) -> bytes | None:
        """Return the manifest's bytes, or None if it is absent, as it briefly is during a replacement."""
        try:
            return (self._directory / MANIFEST_FILE_NAME).read_bytes()
        except OSError:
            return None
