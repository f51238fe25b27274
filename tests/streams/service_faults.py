"""Wall-clock faults in the records, the board's entries and the notifier. Each takes a `WallClockScenario`."""

import signal
from collections import Counter
from datetime import timedelta

from orcast.common.time import HOUR, to_utc_datetime
from orcast.notify.delivery import format_alert_message
from orcast.schemas.records import CaseRecord, EventRecord, VitalsRecord
from tests.notify.receivers import write_notify_settings
from tests.streams.harness import ForkedProcess, wait_until


def add_contradictory_records(records, start):
    """Return `records` with overlapping cases, skewed cancellations, resent bookings and site names in upper case."""
    bookings = {record.case_id: record for record in records if record.kind == "case"}
    additions = []
    for index, booking in enumerate(list(bookings.values())[:8]):
        now = to_utc_datetime(start + index * HOUR / 2)
        fields = {"room": booking.room, "scheduled_start": now, "scheduled_minutes": 15}
        short_id, cancelled_id = f"overlapping {index}", f"cancelled {index}"
        additions += [
            CaseRecord(case_id=short_id, documented_at=now, site="MAIN", **fields),
            CaseRecord(case_id=cancelled_id, documented_at=now, cancelled=True, **fields),
            CaseRecord(case_id=cancelled_id, documented_at=now + timedelta(minutes=1), **fields),
        ]
        for name, minutes in (("anaesthesia_start", 0), ("anaesthesia_stop", 15)):
            event_time = now + timedelta(minutes=minutes)
            additions.append(EventRecord(case_id=short_id, name=name, occurred_at=event_time, documented_at=event_time))
    repeated_booking = next(iter(bookings.values()))
    additions += [
        repeated_booking.model_copy(update={"documented_at": to_utc_datetime(start + 10 * index)})
        for index in range(1_001)
    ]
    return sorted([*records, *additions], key=lambda record: record.documented_at)


def send_rejected_record(scenario):
    now = to_utc_datetime(scenario.watermark)
    case_id = scenario.records[scenario.sent_count - 1].case_id
    scenario.send_messages(VitalsRecord(case_id=case_id, documented_at=now, occurred_at=now, values={}, retracted=True))
    scenario.send_batch(minutes=1)


def return_backlog_in_parts(scenario):
    """Stop the feed, and then send its backlog over three minutes. At most one `stale_feed` alert may result."""
    outage_start = scenario.watermark
    scenario.advance_clock(18)
    scenario.deployment.wait_for_clock(scenario.watermark)
    for part_index in (1, 2, 3):
        scenario.send_records_until(outage_start + (scenario.watermark - outage_start) * part_index / 3)
        wait_until(scenario.deployment.has_stored_every_record, "the workers to read the backlog")
        scenario.advance_clock(1)
        scenario.deployment.wait_for_clock(scenario.watermark)
    raised_ids = {
        alert.id
        for alert in scenario.read_alerts()
        if (alert.type, alert.state) == ("stale_feed", "raised") and alert.as_of.timestamp() > outage_start
    }
    assert len(raised_ids) <= 1, f"one outage raised {len(raised_ids)} stale_feed alerts"


def _build_entry(scenario):
    return {"action": "reopened", "room": scenario.board.get_json("rooms")[0]["room"]}, f"key {scenario.watermark}"


def submit_entry_while_kafka_is_paused(scenario):
    body, idempotency_key = _build_entry(scenario)
    scenario.servers.send_signal("kafka", signal.SIGSTOP)
    try:
        response = scenario.board.post_entry(body, idempotency_key)
    finally:
        scenario.servers.send_signal("kafka", signal.SIGCONT)
    assert response.headers.get("orcast-outcome") == "unknown", response.text
    wait_until(lambda: scenario.board.post_entry(body, idempotency_key).is_success, "the entry to be saved")
    scenario.expect_entry(scenario.board.post_entry(body, idempotency_key))


def repeat_entry_after_board_restart(scenario):
    body, idempotency_key = _build_entry(scenario)
    scenario.expect_entry(scenario.board.post_entry(body, idempotency_key))
    scenario.restart_board()
    scenario.board.post_entry(body, idempotency_key).raise_for_status()


def restart_notifier(scenario):
    """Run the notifier twice. Every open alert must be delivered, and none more often than it was raised."""
    directory, webhooks = scenario.deployment.directory, scenario.webhooks
    route = '[[notify.routes]]\nto = "desk"\ntypes = ["shift_overrun", "finishing_soon", "stale_case", "stale_feed"]'
    settings_path = write_notify_settings(directory, {"desk": webhooks.get_url("desk")}, route)
    command = [directory, "notify", "--config", settings_path, "--state", directory / "notify.json"]

    def count_texts(alerts):
        alerts_by_id = {alert.id: alert for alert in alerts if alert.state == "raised" and alert.type != "move_case"}
        options = {"include_site": False, "board_url": None}
        return Counter(format_alert_message(alert, "raised", **options).text for alert in alerts_by_id.values())

    def has_delivered_open_alerts():
        alerts = scenario.read_alerts()
        cleared_ids = {alert.id for alert in alerts if alert.state == "cleared"}
        open_texts = count_texts(alert for alert in alerts if alert.id not in cleared_ids)
        return not open_texts - Counter(webhooks.get_messages("desk"))

    for _ in range(2):
        notifier = ForkedProcess(list(map(str, command)), scenario.deployment.environment, directory / "notify.log")
        try:
            scenario.send_batch(minutes=2)
            scenario.deployment.wait_for_clock(scenario.watermark)
            wait_until(has_delivered_open_alerts, "the open alerts to be delivered")
        finally:
            notifier.send_signal(signal.SIGTERM)
            notifier.wait(60)
    # The clock's jumps can look like stopped forecasts, which are not alerts on the topic.
    delivered_texts = Counter(text for text in webhooks.get_messages("desk") if not text.startswith("Forecasts "))
    assert not (repeats := delivered_texts - count_texts(scenario.read_alerts())), f"repeated: {repeats}"


SERVICE_FAULTS = {
    "rejected record": send_rejected_record,
    "backlog in parts": return_backlog_in_parts,
    "entry while kafka is paused": submit_entry_while_kafka_is_paused,
    "entry repeated after board restart": repeat_entry_after_board_restart,
    "notifier restarts": restart_notifier,
}
