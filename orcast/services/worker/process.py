"""The worker's entry points: initialization, and running until the process exits."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

import uvloop

from orcast.common.errors import OrcastError
from orcast.config.sites import Site
from orcast.services.worker.kafka_backend import WorkerContext
from orcast.services.worker.model_monitor import ModelMonitor
from orcast.services.worker.supervisor import FaustStoppedError, run_worker
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import ensure_topics, fetch_topic_settings
from orcast.streams.backends.kafka.retention import has_insufficient_retention
from orcast.streams.logs import configure_logging, log, log_event
from orcast.streams.state import ClockMode


def initialize_worker(
    model_directory: Path, sites: Mapping[str, Site], clock: ClockMode, connection: Connection
) -> tuple[WorkerContext, ModelMonitor]:
    """Configure logging, load the model, and then create any missing topics.

    Args:
        model_directory: The directory to load, and to watch for a replacement.
        sites: Site settings, by name.
        clock: Whether time follows the wall clock or the stream's watermarks.
        connection: The deployment.

    Returns:
        The first two arguments of `run_and_exit`.

    Raises:
        OrcastError: The model is invalid, or Kafka is unreachable or misconfigured.
    """
    configure_logging()
    model_monitor = ModelMonitor(model_directory)
    router = ensure_topics(connection)
    _check_topic_retention(connection)
    return WorkerContext(model_monitor.model, sites, clock, router, connection=connection), model_monitor


def _check_topic_retention(connection: Connection) -> None:
    settings = fetch_topic_settings(connection)
    if unreadable_topics := [name for name, configs in settings if not configs]:
        log_event(
            "This account lacks permission to check these topics' compaction and retention",
            logging.WARNING,
            topics=unreadable_topics,
        )
    if short_retention_topics := [
        name for name, configs in settings if has_insufficient_retention(name, configs, connection.retention_days)
    ]:
        log_event(
            "These topics' retention is shorter than required; see `orcast topics`",
            logging.WARNING,
            topics=short_retention_topics,
        )


def run_and_exit(
    context: WorkerContext,
    model_monitor: ModelMonitor,
    http_address: tuple[str, int] | None,
    show_error: Callable[[str], None],
) -> NoReturn:
    """Run the worker until a signal or a fatal error, and exit. If Faust stops, re-execute the process.

    Args:
        context: From `initialize_worker`.
        model_monitor: From `initialize_worker`.
        http_address: The host and port for probes and metrics, or None to open no port.
        show_error: Prints the message of an `OrcastError` before the process exits with status 1.
    """
    exit_code = 0
    try:
        uvloop.new_event_loop().run_until_complete(run_worker(context, model_monitor, http_address))
    except FaustStoppedError:
        log.error("Faust has stopped; restarting the process")
        os.execv(sys.executable, sys.orig_argv)
    except OrcastError as error:
        show_error(str(error))
        exit_code = 1
    except Exception:
        log.exception("The worker failed")
        exit_code = 1
    # A normal exit would join Faust's consumer thread, which may be blocked on an unreachable broker.
    os._exit(exit_code)
