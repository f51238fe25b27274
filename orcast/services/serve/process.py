"""Assembles the components of `orcast serve`, and runs them until a signal."""

import socket
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path
from threading import Event

from orcast.board.access import audit
from orcast.board.board import Board
from orcast.board.server import BoardServer
from orcast.charts.chart import Chart, build_charts
from orcast.common.arguments import ProgressCallback
from orcast.config.settings_file import load_sites, read_toml
from orcast.config.sites import Site
from orcast.connectors.hl7.state import Hl7StateStore
from orcast.connectors.hl7.translator import Translator
from orcast.connectors.pseudonyms import load_secret_key
from orcast.models.storage.manifest import verify_model
from orcast.notify.delivery import Destination
from orcast.notify.settings import load_notify_settings
from orcast.services.archiver import run_archiver
from orcast.services.board.day_history import read_day_logs
from orcast.services.board.feed import BoardFeed
from orcast.services.board.operations import LogOperations
from orcast.services.hl7_listener import create_intake, serve_hl7
from orcast.services.lifecycle import Component, Supervisor, initialize_process
from orcast.services.notifier import run_notifier
from orcast.services.serve.data_directory import DataDirectory
from orcast.services.serve.file_import import FileImporter
from orcast.services.serve.import_state import ImportState
from orcast.services.serve.local_status import LocalStatus
from orcast.services.serve.roster_feed import RosterFeed
from orcast.services.serve.training import TrainingScheduler
from orcast.services.serve.trimming import LogTrimmer
from orcast.services.serve.watcher import FileIntake
from orcast.services.serve.worker import EmbeddedWorker
from orcast.sources.records import RecordSource, between
from orcast.sources.tables import TableOptions
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.log import SqliteLog
from orcast.streams.backends.sqlite.worker_backend import SqliteWorkerBackend
from orcast.streams.logs import log_event
from orcast.streams.upcoming_bookings import UpcomingBookingsView

_STATUS_INTERVAL_SECONDS = 0.5
_MAX_ARCHIVE_DEFERRAL_SECONDS = 60


@dataclass(frozen=True)
class ServeOptions:
    """The options of `orcast serve`.

    Attributes:
        config: The settings file.
        data: The directory for all state.
        training_command: The command for `TrainingScheduler`.
        model: A model that the operator maintains. If None, one is trained automatically under `data`.
        roster: A spreadsheet of shifts to follow.
        watch: A directory of files to import.
        table: The options for reading tables.
        hl7_socket: The bound socket of the HL7 listener, if there is one.
        hl7_tls: Its TLS context.
    """

    config: Path
    data: DataDirectory
    training_command: Sequence[str]
    model: Path | None = None
    watch: Path | None = None
    roster: Path | None = None
    table: TableOptions = field(default_factory=lambda: TableOptions())
    hl7_socket: socket.socket | None = None
    hl7_tls: ssl.SSLContext | None = None


def run_service(
    options: ServeOptions, server: BoardServer, *, on_loaded: Callable[[], None], on_output: ProgressCallback
) -> None:
    """Run every component until SIGINT or SIGTERM. The caller has opened `options.data` for serving.

    Args:
        options: The command's options.
        server: The board's HTTP server.
        on_loaded: Called once the model and the board's history are in memory.
        on_output: Receives the board's URL.

    Raises:
        OrcastError: The settings, the model or the stored state are invalid.
    """
    stop_event = initialize_process()
    audit.enable_stderr_logging()
    sites = load_sites(options.config)
    server.authenticator.validate_sites(sites)
    if options.model:
        verify_model(options.model)
    load_secret_key()
    with ExitStack() as stack:
        service = _Service(options, sites, stop_event, stack)
        feed = BoardFeed(service.message_log, service.board, defers_history=True)
        on_loaded()
        components = service.components | {"shutdown": partial(_stop_server_on_event, server, stop_event)}
        log_event("Starting", models=[model.id for model in service.worker.get_status().models], sites=sorted(sites))
        on_output(f"The board is at {server.url}")
        with service.supervisor.run_components(components):
            server.run(service.board, feed.consume_messages)
    log_event("Stopped")


def _stop_server_on_event(server: BoardServer, stop_event: Event) -> None:
    stop_event.wait()
    server.stop()


class _Service:
    """Creates the components, so that invalid settings fail before any runs. `stack` closes their files."""

    def __init__(self, options: ServeOptions, sites: Mapping[str, Site], stop_event: Event, stack: ExitStack) -> None:
        self._options = options
        self._sites = sites
        self._stop_event = stop_event
        data = options.data
        database = stack.enter_context(closing(Database(data.database)))
        self.message_log = SqliteLog(database)
        self._producer = self.message_log.open_producer()
        backend = SqliteWorkerBackend(database, self.message_log)
        self.supervisor = Supervisor(stop_event)
        self.worker = EmbeddedWorker(backend, sites, options.model or data.model)
        self.board = Board(sites, self._producer.send)
        self.board.history_loader = self._read_past_charts
        self.board.day_log_loader = partial(
            read_day_logs, self.message_log, sites, "wall", archive_directory=self._options.data.archive
        )
        self._bookings = UpcomingBookingsView(self.message_log, time.time)
        self.components: dict[str, Component] = {
            "forecasts": partial(self.worker.run_tasks, stop_event),
            "model": partial(self.worker.watch_model, stop_event),
            "bookings": partial(self._bookings.consume_until, stop_event.is_set),
            "board status": self._update_board,
            "archive": self._run_archiver,
            "trimming": partial(LogTrimmer(data, database, backend).run_until_stopped, stop_event),
        }
        if options.hl7_socket:
            hl7_state = stack.enter_context(closing(Hl7StateStore(data.hl7_state)))
            intake = create_intake(Translator.from_config(options.config, None, hl7_state), self._producer)
            self.components["HL7"] = partial(serve_hl7, intake, options.hl7_socket, options.hl7_tls, stop_event)

        import_state = stack.enter_context(closing(ImportState(data.state / "imports.sqlite")))
        importer = FileImporter(self.message_log, import_state, data.history, sites, options.table)
        file_intake = FileIntake(importer, import_state, data.root / ".imports")
        if options.watch:
            self.components["watched directory"] = partial(file_intake.watch_directory, options.watch, stop_event)
        if options.roster:
            roster_feed = RosterFeed(options.roster, sites, options.table, self._producer.send)
            self.components["roster"] = partial(roster_feed.run_until_stopped, stop_event)
        trainer = None if options.model else TrainingScheduler(data, options.training_command)
        if trainer:
            self.components["training"] = partial(trainer.run_until_stopped, stop_event)

        self._local_status = LocalStatus(
            data.root, import_state, trainer, self._add_notifier(), self.supervisor.failures
        )
        self.board.operations = LogOperations(
            self.message_log,
            self._producer,
            self.board,
            probes=self.worker.health,
            extend_status=self._local_status.extend_status,
            import_history=file_intake.import_upload if trainer else None,
        )

    def _add_notifier(self) -> list[str]:
        """Add the notifier if the settings have a `[notify]` section, and return its destinations' names."""
        config = self._options.config
        if "notify" not in read_toml(config):
            return []
        destinations = load_notify_settings(config, self._sites).destinations
        for name, url in destinations.items():
            Destination(name, url)
        self.components["notifications"] = partial(
            run_notifier, self.message_log, self._stop_event, config, self._options.data.notifier_state, log_event
        )
        return list(destinations)

    def _read_past_charts(self, first_day: date, last_day: date) -> list[Chart]:
        paths = self._options.data.list_case_sources()
        if not paths:
            return []
        selection = between(paths, first_day, last_day)
        source = RecordSource(selection, self._sites, lambda message: None, {}, skip_measurements=True)
        return list(build_charts(source.iter_records(), skip_rejected=True).values())

    def _run_archiver(self) -> None:
        # After downtime, current forecasts are more urgent than the archive.
        deadline = time.monotonic() + _MAX_ARCHIVE_DEFERRAL_SECONDS
        while not (self.worker.health.is_ready() or time.monotonic() > deadline):
            if self._stop_event.wait(_STATUS_INTERVAL_SECONDS):
                return
        archive_directory = self._options.data.archive
        run_archiver(self.message_log, self._stop_event, archive_directory, None, once=False, on_progress=log_event)

    def _update_board(self) -> None:
        while True:
            self.board.workers = self.worker.get_status()
            for site, channel in self.board.channels.items():
                channel.service_notice = self._local_status.build_notice(
                    site, has_model=bool(self.worker.model_monitor)
                )
            if self.board.planner is None and (monitor := self.worker.model_monitor):
                from orcast.services.board.planner import ModelPlanner  # imports PyTorch

                self.board.planner = ModelPlanner(self._sites, monitor.get_model, self._bookings.get_records)
            if self._stop_event.wait(_STATUS_INTERVAL_SECONDS):
                return
