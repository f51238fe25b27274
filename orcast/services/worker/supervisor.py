"""Starts the worker's task managers and background loops, and shuts them down."""

import asyncio
import os
import signal
import threading
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from orcast.common.errors import OrcastError
from orcast.services.lifecycle import SHUTDOWN_TIMEOUT_SECONDS
from orcast.services.worker.health import HealthServer
from orcast.services.worker.kafka_backend import KafkaWorkerBackend, WorkerContext, connect_redis
from orcast.services.worker.model_monitor import ModelMonitor
from orcast.services.worker.room_subprocess import RoomSubprocess
from orcast.services.worker.stage_status import Stage
from orcast.services.worker.task_manager import RETRY_DELAY_SECONDS, TaskManager
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import ensure_topics
from orcast.streams.backends.kafka.faust_app import FaustApp
from orcast.streams.backends.redis import worker_status
from orcast.streams.logs import log, log_event
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.processors.sites import SiteProcessor
from orcast.streams.runtime.lag import CatchUpMonitor

SETTINGS_CHECK_INTERVAL_SECONDS = 10
MODEL_CHECK_INTERVAL_SECONDS = 2


class FaustStoppedError(Exception):
    """Faust stopped, as it can during a Kafka outage. It cannot be started twice in one process."""


class _ShutdownSignal:
    """Records the first reason to stop: a signal, or an exception in any of the worker's coroutines."""

    def __init__(self) -> None:
        self._requested = asyncio.Event()
        self._error: Exception | None = None

    def request_shutdown(self, error: Exception | None = None) -> None:
        if not self._requested.is_set():
            self._error = error
            self._requested.set()

    async def run_guarded(self, coroutine_function: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        """Await `coroutine_function(*arguments)`. If it raises, request a shutdown and never return."""
        try:
            await coroutine_function(*arguments)
        except Exception as error:
            self.request_shutdown(error)
            # Faust would restart an agent that raised, and resume after the batch that failed.
            await _wait_forever()

    async def wait_for_shutdown(self) -> None:
        """Return after a signal, or raise the recorded exception."""
        await self._requested.wait()
        if self._error:
            raise self._error


async def _wait_forever() -> None:
    await asyncio.Future()


async def run_worker(context: WorkerContext, model_monitor: ModelMonitor, http_address: tuple[str, int] | None) -> None:
    """Run until SIGTERM or SIGINT. `http_address` is the host and port for probes and metrics, if any."""
    connection = context.connection
    redis = await connect_redis(context)
    shutdown = _ShutdownSignal()

    app = FaustApp(connection)
    backend = KafkaWorkerBackend(connection, app, redis)
    managers = [TaskManager(backend, processor_type, context) for processor_type in (CaseProcessor, SiteProcessor)]
    room_subprocess = RoomSubprocess(site_manager=managers[-1]) if context.clock == "stream" else None
    stages: list[Stage] = [*managers, room_subprocess] if room_subprocess else [*managers]
    for manager in managers:
        app.register_batch_handler(manager.name, manager.input_topics, manager.commit_batches, shutdown.run_guarded)
    app.register_rebalance_handlers(
        on_revoked=partial(_clear_assignments, managers),
        on_assigned=partial(_apply_assignment, managers, context.router.partition_count, shutdown),
    )

    if http_address:
        await HealthServer(stages).serve(*http_address)
    loop = asyncio.get_running_loop()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(shutdown.request_shutdown))

    log_event(
        "Starting", model=context.model.id, clock=context.clock, prefix=connection.prefix, sites=sorted(context.sites)
    )
    # The event loop holds only weak references to tasks, so this list keeps them alive.
    tasks = [asyncio.create_task(shutdown.run_guarded(manager.run_idle_commits)) for manager in managers]
    tasks.append(asyncio.create_task(shutdown.run_guarded(_run_faust, app, managers, connection)))
    tasks.append(asyncio.create_task(shutdown.run_guarded(_maintain_shared_settings, context)))
    tasks.append(asyncio.create_task(shutdown.run_guarded(_poll_model_directory, model_monitor, managers)))
    tasks.append(asyncio.create_task(shutdown.run_guarded(_send_heartbeats, connection, model_monitor, stages)))
    if room_subprocess:
        tasks.append(asyncio.create_task(shutdown.run_guarded(room_subprocess.run_until_exit)))

    await shutdown.wait_for_shutdown()
    await _drain_and_stop(app, managers)
    log_event("Stopped")


def _apply_assignment(
    managers: Sequence[TaskManager],
    partition_count: int,
    shutdown: _ShutdownSignal,
    partitions_by_topic: Mapping[str, set[int]],
) -> None:
    """Assign each manager its partitions, which must be the same in all its topics and below `partition_count`."""
    for manager in managers:
        partitions, *other_topics = (partitions_by_topic.get(topic, set()) for topic in manager.input_topics)
        is_valid = all(other == partitions for other in other_topics) and partitions <= set(range(partition_count))
        manager.assigned_partitions = partitions if is_valid else None
        if not is_valid:
            shutdown.request_shutdown(
                OrcastError(
                    f"a topic's partition count has changed from {partition_count}; see docs/guides/operations.md"
                )
            )
    log_event("Assigned", **{manager.name: sorted(manager.assigned_partitions or ()) for manager in managers})


def _clear_assignments(managers: Sequence[TaskManager]) -> None:
    for manager in managers:
        manager.assigned_partitions = None


async def _run_faust(app: FaustApp, managers: Sequence[TaskManager], connection: Connection) -> None:
    try:
        await app.start()
        await app.wait_until_stopped()
    except Exception:
        log.exception("Faust failed")
    _clear_assignments(managers)
    # A restarted worker would exit if Kafka were still unreachable.
    await _wait_for_kafka(connection)
    raise FaustStoppedError


async def _wait_for_kafka(connection: Connection) -> None:
    while True:
        try:
            await asyncio.to_thread(ensure_topics, connection)
            return
        except OrcastError:
            await asyncio.sleep(RETRY_DELAY_SECONDS)


async def _maintain_shared_settings(context: WorkerContext) -> None:
    """Save the settings for boards at start-up, and again whenever Redis has lost them."""
    connection = context.connection
    has_saved = False
    while True:
        with suppress(OrcastError):
            if not has_saved or not await asyncio.to_thread(worker_status.load_shared_settings, connection):
                await asyncio.to_thread(worker_status.save_shared_settings, connection, context.sites, context.clock)
                has_saved = True
        await asyncio.sleep(SETTINGS_CHECK_INTERVAL_SECONDS)


async def _poll_model_directory(model_monitor: ModelMonitor, managers: Sequence[TaskManager]) -> None:
    """Load a replacement model in a thread, so that the current one keeps forecasting meanwhile."""
    while True:
        await asyncio.sleep(MODEL_CHECK_INTERVAL_SECONDS)
        if await asyncio.to_thread(model_monitor.reload_if_changed):
            log_event("Loaded a new model", model=model_monitor.live_model.id)
            for manager in managers:
                manager.context = replace(manager.context, model=model_monitor.model)


async def _send_heartbeats(connection: Connection, model_monitor: ModelMonitor, stages: Sequence[Stage]) -> None:
    worker_id = uuid.uuid4().hex
    catch_up_monitor = CatchUpMonitor()
    while True:
        catching_up = catch_up_monitor.update_progress(task for stage in stages for task in stage.get_status().tasks)
        with suppress(OrcastError):  # the next commit fails too, and logs the cause
            await asyncio.to_thread(
                worker_status.save_heartbeat, connection, worker_id, model_monitor.live_model, catching_up
            )
        await asyncio.sleep(worker_status.HEARTBEAT_INTERVAL_SECONDS)


async def _drain_and_stop(app: FaustApp, managers: Sequence[TaskManager]) -> None:
    """Finish the current batches, commit their offsets, and leave the group so that it rebalances immediately."""
    # Exiting at any step is safe, and Faust's `stop` can block the event loop indefinitely if a server is unreachable.
    threading.Timer(SHUTDOWN_TIMEOUT_SECONDS, lambda: os._exit(0)).start()
    for manager in managers:
        await manager.commit_lock.acquire()
    await app.stop()
