"""The `orcast board` process, which feeds a deployment's topics to the board."""

import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Literal

from orcast.board.access import audit
from orcast.board.board import Board
from orcast.board.planning.planner import Planner
from orcast.board.server import BoardServer
from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.config.sites import Site
from orcast.services.board.day_history import read_day_logs
from orcast.services.board.feed import BoardFeed
from orcast.services.board.operations import LogOperations
from orcast.services.lifecycle import initialize_process
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.log import KafkaLog
from orcast.streams.backends.redis import worker_status
from orcast.streams.backends.redis.snapshot_store import RedisSnapshotStore
from orcast.streams.backends.redis.worker_status import SharedSettings, load_shared_settings
from orcast.streams.logs import configure_logging
from orcast.streams.upcoming_bookings import UpcomingBookingsView


def run_board(
    sites: dict[str, Site] | None,
    server: BoardServer,
    clock: Literal["wall", "stream"] | None,
    model_directory: Path | None = None,
    *,
    archive_directory: Path | None = None,
    on_progress: ProgressCallback,
    on_output: ProgressCallback,
) -> None:
    """Serve the board until it is stopped.

    Args:
        sites: The sites to show. If empty, the workers' settings are read from Redis.
        server: The HTTP server.
        clock: Overrides the workers' clock type.
        model_directory: The workers' model, which enables planning and add-on estimates.
        archive_directory: The archive, for days that the topics no longer hold.
        on_progress: Receives status messages.
        on_output: Receives the board's URL once the board has caught up.
    """
    configure_logging()
    audit.enable_stderr_logging()
    with closing(KafkaLog()) as message_log, message_log.open_producer(timeout=10) as producer:
        settings = (
            SharedSettings(sites=sites, clock="wall")
            if sites
            else _wait_for_worker_settings(producer.connection, on_progress)
        )
        board = Board(settings.sites, producer.send, clock=clock or settings.clock)
        board.day_log_loader = partial(
            read_day_logs, message_log, settings.sites, clock or settings.clock, archive_directory=archive_directory
        )
        if producer.connection.redis:
            threading.Thread(target=_poll_worker_reports, args=(board, producer.connection), daemon=True).start()
        on_progress("Reading the last days' messages")
        feed = BoardFeed(message_log, board)
        if model_directory:
            board.planner = _create_planner(message_log, board, settings.sites, model_directory)
        board.operations = LogOperations(message_log, producer, board, probes=feed)
        initialize_process()
        on_output(f"The board is at {server.url}")
        server.run(board, feed.consume_messages, producer.connection.prefix)


def _create_planner(message_log: KafkaLog, board: Board, sites: dict[str, Site], model_directory: Path) -> Planner:
    # Imported here so that a board with no model does not load PyTorch.
    from orcast.models.model import Model
    from orcast.models.storage.reloader import ModelReloader
    from orcast.services.board.planner import ModelPlanner

    bookings = UpcomingBookingsView(
        message_log,
        get_current_time=lambda: min(channel.state.now for channel in board.channels.values()),
        snapshot_store=RedisSnapshotStore(message_log.codec) if message_log.codec.redis else None,
    )
    threading.Thread(target=bookings.consume_until, args=(lambda: board.is_closing,), daemon=True).start()
    return ModelPlanner(sites, ModelReloader(model_directory, Model.load).get_latest_model, bookings.get_records)


def _poll_worker_reports(board: Board, connection: Connection) -> None:
    while not board.is_closing:
        try:
            board.workers = worker_status.load_worker_status(connection)
        except OrcastError:  # Without Redis the workers stop, and the board reports stale data.
            board.workers = None
        time.sleep(worker_status.HEARTBEAT_INTERVAL_SECONDS)


def _wait_for_worker_settings(connection: Connection, on_progress: ProgressCallback) -> SharedSettings:
    if not load_shared_settings(connection):
        on_progress(
            "Waiting for a worker to start, to learn the sites from it. With --config there is no need to wait."
        )
    while not (settings := load_shared_settings(connection)):
        time.sleep(1)
    return settings
