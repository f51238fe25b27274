"""The worker's use of the model reloader, with its log events and metrics."""

import logging
from datetime import UTC, datetime
from pathlib import Path

from orcast.common.errors import OrcastError
from orcast.models.model import Model
from orcast.models.storage.manifest import MANIFEST_FILE_NAME
from orcast.models.storage.reloader import ModelReloader
from orcast.schemas.control import LiveModel
from orcast.streams import metrics
from orcast.streams.logs import log_event

_RETRY_DELAY_SECONDS = 30


class ModelMonitor:
    """Reloads the model in `directory`, and reports each result in the logs and metrics.

    Attributes:
        model: The last model that loaded successfully.
        live_model: Its id and training time, for heartbeats.

    Raises:
        OrcastError: The initial model cannot be loaded.
    """

    model: Model
    live_model: LiveModel

    def __init__(self, directory: Path) -> None:
        self._reloader = ModelReloader(
            directory, _load_model, retry_delay_seconds=_RETRY_DELAY_SECONDS, on_error=self._log_load_error
        )
        self._activate_model()

    def get_model(self) -> Model:
        return self.model

    def reload_if_changed(self) -> bool:
        """Load the directory if it has changed, and return whether `model` is new. This can block for seconds."""
        has_changed = self._reloader.reload_if_changed()
        metrics.MODEL_LOAD_FAILED.set(self._reloader.has_load_error)
        if has_changed:
            self._activate_model()
        return has_changed

    def _activate_model(self) -> None:
        self.model, self.live_model = self._reloader.model
        metrics.MODEL_TRAINED_TIMESTAMP.set(self.live_model.trained_at.timestamp())

    def _log_load_error(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, OrcastError) else type(error).__name__
        log_event(
            "Model reload failed; keeping the current model", logging.ERROR, model=self.live_model.id, cause=cause
        )


def _load_model(directory: Path) -> tuple[Model, LiveModel]:
    model = Model.load(directory)
    # A model saved by release 0.1.0 has no training time, so its manifest's modification time is used.
    trained_at = model.dates.trained_at or datetime.fromtimestamp((directory / MANIFEST_FILE_NAME).stat().st_mtime, UTC)
    return model, LiveModel(id=model.id, trained_at=trained_at)
