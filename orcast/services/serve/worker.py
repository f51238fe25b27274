"""The worker of `orcast serve`: the case and site processors on the SQLite backend, and the model that they use."""

import asyncio
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orcast.config.sites import Site
from orcast.models.booked_lengths import BookedLengthModel, ServedModel
from orcast.models.storage.manifest import MANIFEST_FILE_NAME
from orcast.schemas.control import CatchingUp, Workers
from orcast.services.lifecycle import wait_for_event
from orcast.services.worker.health import HealthServer
from orcast.services.worker.task_manager import TaskManager
from orcast.streams.backends.sqlite.worker_backend import SqliteWorkerBackend
from orcast.streams.logs import log_event
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.processors.sites import SiteProcessor
from orcast.streams.runtime.lag import CatchUpMonitor

if TYPE_CHECKING:
    from orcast.services.worker.model_monitor import ModelMonitor

MODEL_CHECK_INTERVAL_SECONDS = 2
_PROGRESS_INTERVAL_SECONDS = 1


class EmbeddedWorker:
    """Runs the processors on the wall clock, with the model in `model_directory` as soon as there is one.

    Attributes:
        health: The worker's probes and metrics.
        model_monitor: Holds the trained model. It is None while forecasts come from booked lengths.

    Raises:
        OrcastError: `model_directory` holds a model that cannot be loaded.
    """

    def __init__(self, backend: SqliteWorkerBackend, sites: Mapping[str, Site], model_directory: Path) -> None:
        self._backend = backend
        self._model_directory = model_directory
        self._catching_up: CatchingUp | None = None
        self.model_monitor: ModelMonitor | None = None
        self._reload_model()
        model: ServedModel = self.model_monitor.model if self.model_monitor else BookedLengthModel.create()
        context = ProcessorContext(model, sites, "wall", backend.message_log.router)
        self._managers = [TaskManager(backend, processor, context) for processor in (CaseProcessor, SiteProcessor)]
        for manager in self._managers:
            manager.assigned_partitions = {0}
        self.health = HealthServer(self._managers)

    def get_status(self) -> Workers:
        """Return the trained model, if there is one, and the progress through any backlog."""
        models = [self.model_monitor.live_model] if self.model_monitor else []
        return Workers(models=models, catching_up=self._catching_up)

    def run_tasks(self, stop_event: threading.Event) -> None:
        """Process messages until `stop_event` is set.

        Raises:
            ExceptionGroup: A processor failed. Storage errors are retried instead.
        """
        asyncio.run(self._run_managers(stop_event))

    def watch_model(self, stop_event: threading.Event) -> None:
        """Switch to each new model until `stop_event` is set. The current one keeps forecasting during a load."""
        while not stop_event.wait(MODEL_CHECK_INTERVAL_SECONDS):
            if self._reload_model() and self.model_monitor:
                log_event("Loaded a new model", model=self.model_monitor.live_model.id)
                for manager in self._managers:
                    manager.context = replace(manager.context, model=self.model_monitor.model)

    def _reload_model(self) -> bool:
        if self.model_monitor:
            return self.model_monitor.reload_if_changed()
        if not (self._model_directory / MANIFEST_FILE_NAME).exists():
            return False
        from orcast.services.worker.model_monitor import ModelMonitor  # imports PyTorch, which takes seconds

        self.model_monitor = ModelMonitor(self._model_directory)
        return True

    async def _run_managers(self, stop_event: threading.Event) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._track_progress())]
            for manager in self._managers:
                tasks.append(group.create_task(manager.run_idle_commits()))
                tasks.append(
                    group.create_task(self._backend.consume_topics(manager.input_topics, manager.commit_batches))
                )
            await wait_for_event(stop_event)
            for manager in self._managers:
                await manager.commit_lock.acquire()
            for task in tasks:
                task.cancel()

    async def _track_progress(self) -> None:
        monitor = CatchUpMonitor()
        while True:
            tasks = (task for manager in self._managers for task in manager.get_status().tasks)
            self._catching_up = monitor.update_progress(tasks)
            await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)
