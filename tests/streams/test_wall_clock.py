"""A real worker on the wall clock. The tests shift its clock, so that they need not wait for minutes to pass."""

import signal
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.schemas.records import CaseRecord, EventRecord, VitalsRecord
from orcast.streams.client import Producer
from tests.streams.fault_injection import write_atomically
from tests.streams.harness import Deployment, wait_until
from tests.streams.outputs import Outputs

pytestmark = pytest.mark.services


class WallClockDriver:
    """Controls a worker's clock. Minute 0 is six hours ago, because Kafka rejects timestamps in the future."""

    def __init__(self, deployment):
        self.deployment = deployment
        self.origin = time.time() // HOUR * HOUR - 6 * HOUR
        self.records = []
        deployment.settings_path.write_text(
            f'[sites.main]\ntimezone = "UTC"\nshift_ends = ["{self.to_datetime(30):%H:%M}"]\n'
        )
        self.set_clock(-0.9)

    def to_datetime(self, minutes):
        return to_utc_datetime(self.origin + minutes * MINUTE)

    def set_clock(self, minutes):
        write_atomically(self.deployment.directory / "shift", str(self.origin + minutes * MINUTE - time.time()))

    def start_worker(self):
        return self.deployment.start_instrumented_worker("wall").wait_until_ready()

    def send_records(self, *records):
        self.records += records
        with Producer(self.deployment.connection) as producer:
            producer.send(*records)

    def make_event(self, case_id, name, minutes):
        return EventRecord(
            case_id=case_id, name=name, occurred_at=self.to_datetime(minutes), documented_at=self.to_datetime(minutes)
        )

    def start_case(self, case_id, minutes):
        booking = CaseRecord(
            case_id=case_id, room=case_id, scheduled_minutes=400, documented_at=self.to_datetime(minutes - 5)
        )
        self.send_records(booking, self.make_event(case_id, "anaesthesia_start", minutes))

    def advance_to_minute(self, minute):
        """Let the workers catch up in the preceding minute, and then advance just past `minute`."""
        for clock_minute in (minute - 0.5, minute + 0.1):
            self.set_clock(clock_minute)
            # An idle partition stores its clock only at a tick.
            self.deployment.wait_for_clock(self.to_datetime(clock_minute).timestamp() // 60 * 60)
            wait_until(self.deployment.has_stored_every_record, "the workers to catch up")

    def read_forecasts(self, minute):
        return {
            forecast.case_id: forecast
            for forecast in self.deployment.read_messages("forecasts")
            if forecast.as_of == self.to_datetime(minute)
        }

    def read_overrun_alerts(self):
        return [alert for alert in self.deployment.read_messages("alerts") if alert.type == "shift_overrun"]

    def list_alerted_rooms(self):
        latest = {alert.id: alert for alert in self.read_overrun_alerts()}
        return sorted(alert.room for alert in latest.values() if alert.state == "raised")

    def compare_with_replay(self, minute):
        """Return the missing and mismatched forecasts of `minute`."""
        sentinel_record = CaseRecord(case_id="ends the replay", documented_at=self.to_datetime(minute))
        replayed = Outputs.from_replay([*self.records, sentinel_record], self.deployment).forecasts
        expected = {key: forecast for key, forecast in replayed.items() if key[1] == self.to_datetime(minute)}
        assert expected
        return Outputs.from_messages(self.read_forecasts(minute).values(), []).compare_with(Outputs(expected, set()))


class TestRealClock:
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory, small_model):
        """The outputs for a start event documented in three seconds, and a booking documented in two days."""
        with closing(Deployment(tmp_path_factory.mktemp("real-clock"), small_model)) as deployment:
            deployment.start_instrumented_worker("wall").wait_until_ready()
            now = time.time()
            start_event = EventRecord(
                case_id="c",
                name="anaesthesia_start",
                occurred_at=to_utc_datetime(now - 600),
                documented_at=to_utc_datetime(now + 3),
            )
            with Producer(deployment.connection) as producer:
                producer.send(start_event, CaseRecord(case_id="future", documented_at=to_utc_datetime(now + 2 * DAY)))
            forecast = wait_until(lambda: deployment.read_messages("forecasts"), "a forecast")[0]
            return SimpleNamespace(
                start_event=start_event,
                forecast=forecast,
                received_at=to_utc_datetime(time.time()),
                rejections=deployment.read_messages("rejected"),
            )

    def test_start_event_is_forecast_immediately(self, result):
        elapsed_seconds = (result.forecast.as_of - result.start_event.occurred_at).total_seconds()

        assert result.start_event.documented_at <= result.forecast.as_of <= result.received_at
        assert result.forecast.elapsed_minutes == pytest.approx(elapsed_seconds / 60, abs=0.01)

    def test_record_two_days_ahead_is_rejected(self, result):
        assert ["far in the future" in rejection.reason for rejection in result.rejections] == [True]


def run_normal_minute(driver):
    driver.start_case("A", -20)
    driver.start_case("B", -10)
    driver.start_worker()
    driver.advance_to_minute(1)
    return SimpleNamespace(differences=driver.compare_with_replay(1), alerted_rooms=driver.list_alerted_rooms())


def run_late_records(driver):
    forecasts_before = driver.read_forecasts(1)
    late_time = driver.to_datetime(-1)
    driver.send_records(
        driver.make_event("A", "procedure_start", -3),
        VitalsRecord(case_id="B", values={"bis": 40}, occurred_at=late_time, documented_at=late_time),
    )
    wait_until(lambda: driver.deployment.count_uncommitted_offsets() == 0, "the late records to be stored")
    driver.advance_to_minute(2)
    return SimpleNamespace(
        differences=driver.compare_with_replay(2),
        forecasts_before=forecasts_before,
        forecasts_after=driver.read_forecasts(1),
    )


def run_crash(driver):
    """Kill the worker after it sends an alert, and before it stores that state."""
    process = driver.deployment.workers[-1].process
    driver.start_case("unstored", 2.2)
    driver.set_clock(2.3)
    wait_until(lambda: driver.read_forecasts(2.2), "the new case")
    write_atomically(driver.deployment.directory / f"trap-{process.pid}", f"sites outputs {signal.SIGKILL:d}")
    driver.set_clock(3.1)
    assert process.wait(240) == -signal.SIGKILL
    return SimpleNamespace(alerted_rooms=driver.list_alerted_rooms())


def run_outage(driver):
    """Start and stop cases while no worker is running, and then start one."""
    driver.start_case("during outage", 5)
    driver.start_case("C", 8)
    for case_id in ("during outage", "unstored", "B"):
        driver.send_records(driver.make_event(case_id, "anaesthesia_stop", 12))
    driver.set_clock(15.05)
    driver.start_worker()
    driver.advance_to_minute(16)
    outputs = driver.deployment.read_messages("forecasts", "rooms", "alerts")
    return SimpleNamespace(
        differences=driver.compare_with_replay(16),
        alerted_rooms=driver.list_alerted_rooms(),
        stale_outputs=[
            output for output in outputs if driver.to_datetime(3.9) < output.as_of < driver.to_datetime(14.9)
        ],
        ever_alerted_rooms={alert.room for alert in driver.read_overrun_alerts()},
    )


def run_state_loss(driver):
    """Delete the deployment's Redis keys, and stop a case before the next minute."""
    deployment = driver.deployment
    earlier_alert_count = len(driver.read_overrun_alerts())
    deployment.redis.delete(*deployment.list_redis_keys())
    driver.send_records(driver.make_event("C", "anaesthesia_stop", 16.2))
    driver.advance_to_minute(17)
    return SimpleNamespace(
        differences=driver.compare_with_replay(17),
        new_alerts=driver.read_overrun_alerts()[earlier_alert_count:],
        case_states=[forecast.state for forecast in deployment.read_messages("forecasts") if forecast.case_id == "C"],
    )


@pytest.fixture(scope="module")
def phases(tmp_path_factory, small_model):
    """The observations from each phase of one scenario. Each phase continues from the previous one's state."""
    with closing(Deployment(tmp_path_factory.mktemp("recovery"), small_model)) as deployment:
        driver = WallClockDriver(deployment)
        return {
            "normal": run_normal_minute(driver),
            "late records": run_late_records(driver),
            "crash": run_crash(driver),
            "outage": run_outage(driver),
            "state loss": run_state_loss(driver),
        }


@pytest.mark.parametrize("phase", ["normal", "late records", "outage", "state loss"])
def test_next_minute_matches_replay(phases, phase):
    assert phases[phase].differences == ([], [])


@pytest.mark.parametrize(
    ("phase", "rooms"), [("normal", ["A", "B"]), ("crash", ["A", "B", "unstored"]), ("outage", ["A", "C"])]
)
def test_open_alerts_are_for_overrunning_rooms(phases, phase, rooms):
    assert phases[phase].alerted_rooms == rooms


def test_late_records_do_not_revise_published_forecasts(phases):
    assert phases["late records"].forecasts_after == phases["late records"].forecasts_before


def test_minutes_missed_in_outage_are_not_published(phases):
    assert phases["outage"].stale_outputs == []


def test_case_that_ended_during_outage_raises_no_alert(phases):
    assert "during outage" not in phases["outage"].ever_alerted_rooms


def test_rebuild_publishes_only_changed_alerts(phases):
    assert [(alert.room, alert.state) for alert in phases["state loss"].new_alerts] == [("C", "cleared")]


def test_case_that_ends_during_rebuild_gets_final_forecast(phases):
    assert phases["state loss"].case_states[-1] == "finished"
