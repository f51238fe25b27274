"""The notifier's loop under failures of a recipient, the disk, the workers and the log."""

import errno
import time
from concurrent.futures import wait
from contextlib import closing
from types import SimpleNamespace

import pytest

from orcast.common.errors import OrcastError
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.settings_file import load_sites
from orcast.notify.settings import load_notify_settings
from orcast.notify.state import NotifierState
from orcast.schemas.control import Watermark
from orcast.schemas.rooms import Alert
from orcast.services import notifier
from tests.notify.receivers import write_notify_settings
from tests.site_builders import make_update


class ServiceHarness:
    """Runs a `NotifierService` with a scripted consumer and a clock that the test advances."""

    def __init__(self, directory, monkeypatch):
        self.now = 1_800_000_000.0
        self.is_log_reachable = True
        self._directory = directory
        self._batch = []
        monkeypatch.setattr(notifier, "CheckpointedConsumer", self._open_consumer)
        clock = SimpleNamespace(time=lambda: self.now, monotonic=time.monotonic, sleep=lambda seconds: None)
        monkeypatch.setattr(notifier, "time", clock)

    def start_service(self, url, route_options=""):
        path = write_notify_settings(self._directory, {"desk": url}, f'[[notify.routes]]\nto = "desk"\n{route_options}')
        sites = load_sites(path)
        self._service = notifier.NotifierService(None, load_notify_settings(path, sites), sites, self._directory / "s")
        return closing(self._service)

    def process_batches(self, *batches, seconds=0):
        """Advance the clock by `seconds`, read each of `batches`, and attempt the pending deliveries."""
        self.now += seconds
        for self._batch in (*batches, [], [], [], []):
            self._service.process_batch()
            channels = self._service._notifier._channels.values()
            wait([channel.in_flight[1] for channel in channels if channel.in_flight])

    def make_alert(self, alert_id, state="raised"):
        as_of = to_utc_datetime(self.now)
        return Alert(id=alert_id, type="shift_overrun", state=state, site="main", as_of=as_of, message=alert_id)

    def make_watermark(self, age_seconds=0):
        return Watermark(as_of=to_utc_datetime(self.now - age_seconds))

    def _open_consumer(self, *arguments):
        if not self.is_log_reachable:
            raise OrcastError("Kafka is unreachable")
        return SimpleNamespace(poll=self._poll_batch, close=list, offsets=[], topic_ids={}, is_caught_up=True)

    def _poll_batch(self):
        return [SimpleNamespace(message=message, sent_at=self.now) for message in self._batch]


@pytest.fixture
def harness(tmp_path, monkeypatch):
    return ServiceHarness(tmp_path, monkeypatch)


def list_first_words(messages):
    return [" ".join(message.split()[:3]) for message in messages]


def test_alert_cleared_in_backlog_is_not_sent(harness, webhooks):
    with harness.start_service(webhooks.get_url("desk")):
        harness.process_batches(
            [harness.make_alert("a")], [harness.make_alert("a", "cleared"), harness.make_alert("b")]
        )

    assert webhooks.get_messages("desk") == ["b"]


def test_valid_mailbox_gets_each_message_once_while_another_fails(harness, smtp_server, caplog):
    url = f"{smtp_server.url},unknown@example.org"
    with harness.start_service(url, "all_clear = true"):
        harness.process_batches([harness.make_alert("a")])
        harness.process_batches(seconds=20)
    with harness.start_service(url, "all_clear = true"):
        harness.process_batches(seconds=20)
        harness.process_batches([harness.make_alert("a", "cleared")], seconds=20)
        harness.process_batches(seconds=20)

    assert [mail["Subject"] for mail in smtp_server.mails] == ["orcast alert", "orcast all clear"]
    failures = [record.message for record in caplog.records if record.name.startswith("orcast")]
    assert len(failures) == 5
    assert "example.org" not in " ".join(failures)


def test_every_alert_is_sent_once_while_disk_is_full(harness, webhooks, monkeypatch, caplog):
    def fail_save(state, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(NotifierState, "save", fail_save)

    with harness.start_service(webhooks.get_url("desk")):
        harness.process_batches([harness.make_alert(alert_id) for alert_id in "abc"])

    assert webhooks.get_messages("desk") == ["a", "b", "c"]
    assert "No space left on device" in caplog.text


def test_route_is_told_once_that_forecasts_stopped_and_resumed(harness, webhooks):
    with harness.start_service(webhooks.get_url("desk"), 'types = "move_case"'):
        harness.process_batches([harness.make_watermark()])
        harness.process_batches(seconds=2 * MINUTE)
        assert webhooks.get_messages("desk") == []
        harness.process_batches(seconds=2 * MINUTE)
        harness.process_batches(seconds=2 * MINUTE)
        harness.process_batches([harness.make_watermark()])

    assert list_first_words(webhooks.get_messages("desk")) == ["Forecasts have stopped,", "Forecasts are back,"]


def test_outage_is_reported_when_log_is_unreachable_at_start(harness, webhooks):
    with harness.start_service(webhooks.get_url("desk")):
        harness.process_batches([harness.make_watermark()])
    harness.is_log_reachable = False

    with harness.start_service(webhooks.get_url("desk")):
        harness.process_batches(seconds=4 * MINUTE)

    assert list_first_words(webhooks.get_messages("desk")) == ["Forecasts have stopped,"]


def test_idle_worker_on_stream_clock_is_not_reported(harness, webhooks):
    with harness.start_service(webhooks.get_url("desk")):
        harness.process_batches([harness.make_watermark(age_seconds=600 * MINUTE)])
        harness.process_batches(seconds=60 * MINUTE)

    assert webhooks.get_messages("desk") == []


def test_route_room_that_no_case_has_had_is_logged(harness, webhooks, caplog):
    with harness.start_service(webhooks.get_url("desk"), 'rooms = ["or 4", "OR4"]'):
        harness.process_batches([make_update("a", "waiting", harness.now, room="OR 4")])

    assert [record.args for record in caplog.records if record.name == notifier.log.name] == [("OR4",)]
