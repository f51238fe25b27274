"""The `orcast notify` process, which feeds alerts and coordinators' actions to the notifier."""

import logging
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from threading import Event

from prometheus_client import Counter

from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.files import get_state_directory
from orcast.common.locks import acquire_file_lock
from orcast.common.time import to_utc_datetime
from orcast.config.sites import Site
from orcast.notify.delivery import TEST_MESSAGE, Destination, disable_apprise_logging
from orcast.notify.heartbeat import HeartbeatMonitor
from orcast.notify.notifier import Notifier
from orcast.notify.settings import NotifySettings, load_notify_settings
from orcast.notify.state import RETENTION_SECONDS, NotifierState
from orcast.schemas.control import Watermark
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.rooms import Alert, RoomAction
from orcast.sources.loading import load_required_sites
from orcast.streams.checkpointed_consumer import CheckpointedConsumer, ConsumerRecord
from orcast.streams.protocols import POLL_TIMEOUT_SECONDS, MessageLog

log = logging.getLogger(__name__)

SAVE_FAILURES = Counter("orcast_notify_save_failures", "Failed attempts to save the delivery state")

# When nothing was sent, a checkpoint only shortens the re-read after a restart.
_CHECKPOINT_INTERVAL_SECONDS = 30


def send_test_notifications(config: Path, destination_names: tuple[str, ...], on_progress: ProgressCallback) -> None:
    """Send a test message to each of `destination_names`, or to all destinations if it is empty. Kafka is not used."""
    disable_apprise_logging()
    urls = load_notify_settings(config, load_required_sites(config)).destinations
    if unknown_names := [name for name in destination_names if name not in urls]:
        raise OrcastError(f"{config} has no destination {unknown_names[0]!r}; it has {', '.join(urls)}")
    failed_names = []
    for name in destination_names or urls:
        try:
            Destination(name, urls[name]).send_message(TEST_MESSAGE)
        except OrcastError as error:
            on_progress(f"{name}: failed: {error}")
            failed_names.append(name)
        else:
            on_progress(f"{name}: sent")
    if failed_names:
        raise OrcastError(f"the test did not reach {', '.join(failed_names)}")


def run_notifier(
    message_log: MessageLog, stop_event: Event, config: Path, state_path: Path | None, on_progress: ProgressCallback
) -> None:
    """Send notifications by the routes in `config` until `stop_event` is set, with delivery state in `state_path`."""
    disable_apprise_logging()
    sites = load_required_sites(config)
    settings = load_notify_settings(config, sites)
    state_path = state_path or get_state_directory() / f"{message_log.prefix}.notify.json"
    with acquire_file_lock(
        state_path.with_suffix(".lock"), f"another `orcast notify` is using {state_path}; two would page people twice"
    ):
        service = NotifierService(message_log, settings, sites, state_path)
        on_progress(f"Sending alerts to {', '.join(settings.destinations)}")
        with closing(service):
            while not stop_event.is_set():
                service.process_batch()


class NotifierService:
    """Connects the topics of `message_log` to a `Notifier`, and stores its state in `state_path`.

    Raises:
        OrcastError: If a destination or the state is invalid, or the log is unreachable and no worker was ever seen.
    """

    def __init__(
        self, message_log: MessageLog, settings: NotifySettings, sites: Mapping[str, Site], state_path: Path
    ) -> None:
        self._message_log = message_log
        self._state_path = state_path
        self._state = NotifierState.load(state_path)
        self._notifier = Notifier(settings, sites, self._state)
        self._heartbeat_monitor = HeartbeatMonitor(self._state, time.time())
        self._unverified_rooms = {room for route in settings.routes for room in route.rooms}
        self._saved_at = time.monotonic()
        self._consumer = self._open_consumer()

    def process_batch(self) -> None:
        """Read the available messages, record finished deliveries and start the pending ones."""
        self._consumer = consumer = self._consumer or self._open_consumer()
        consumer_records = consumer.poll() if consumer else []
        now = time.time()
        for consumer_record in consumer_records:
            self._record_message(consumer_record, now)
        is_caught_up = False
        if consumer:
            self._state.offsets, self._state.topic_ids = consumer.offsets, consumer.topic_ids
            is_caught_up = consumer.is_caught_up
        if consumer_records and not is_caught_up:
            self._heartbeat_monitor.observe_backlog(now)
        self._heartbeat_monitor.update_alert(now)
        if self._notifier.collect_results(now) or time.monotonic() - self._saved_at > _CHECKPOINT_INTERVAL_SECONDS:
            self._state.evict_expired(now)
            self._save_state()
        if is_caught_up:
            self._report_unknown_rooms()
        has_new_alerts = any(isinstance(consumer_record.message, Alert) for consumer_record in consumer_records)
        self._notifier.dispatch_pending(now, is_caught_up=is_caught_up and not has_new_alerts)

    def close(self) -> None:
        """Wait for the deliveries in flight, and save the state."""
        self._notifier.drain_deliveries(time.time())
        self._save_state()
        if self._consumer:
            self._consumer.close()

    def _open_consumer(self) -> CheckpointedConsumer | None:
        state = self._state
        since = to_utc_datetime(time.time() - RETENTION_SECONDS)
        try:
            return CheckpointedConsumer(
                "notify", self._message_log, ("alerts", "updates"), state.offsets, since, state.topic_ids
            )
        except OrcastError as error:
            # A deployment that has worked before is having an outage, which the routes must be told of.
            if state.last_heartbeat_at is None:
                raise
            log.warning("Waiting for Kafka: %s", error)
            time.sleep(POLL_TIMEOUT_SECONDS)
            return None

    def _record_message(self, consumer_record: ConsumerRecord, now: float) -> None:
        message = consumer_record.message
        if isinstance(message, Alert):
            self._state.record_alert(message, consumer_record.sent_at, now)
        elif isinstance(message, RoomAction):
            self._state.record_action(message, now)
        elif isinstance(message, Watermark):
            self._heartbeat_monitor.observe_watermark(message.as_of.timestamp(), consumer_record.sent_at)
        elif isinstance(message, CaseUpdate) and message.room:
            self._state.known_rooms.add(message.room.casefold())

    def _report_unknown_rooms(self) -> None:
        if not self._state.known_rooms:
            return
        for room in sorted(self._unverified_rooms):
            if room.casefold() not in self._state.known_rooms:
                log.warning("A route names the room %r, which no case has had; check its spelling", room)
        self._unverified_rooms.clear()

    def _save_state(self) -> None:
        self._saved_at = time.monotonic()
        try:
            self._state.save(self._state_path)
        except OSError as error:
            # Exiting would withhold the pending alerts, and repeat the delivered ones at each restart.
            SAVE_FAILURES.inc()
            log.error("Cannot save %s (%s); a restart now would repeat messages", self._state_path, error.strerror)
