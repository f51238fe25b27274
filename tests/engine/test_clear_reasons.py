"""An alert clears only on evidence, and the cleared message gives the reason and names the alert."""

import pytest

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.schemas.rooms import Alert
from orcast.streams.processors.published_alerts import PublishedAlerts
from tests.site_builders import (
    make_action,
    make_finished_update,
    make_running_updates,
    make_site_engine,
    parse_local_datetime,
    parse_local_time,
    run_site_engine,
)


def make_monitored_updates(until="14:30", vitals_until="18:00", expected_end="18:00", room="OR 4"):
    """Return the updates of a case that starts at 12:30 and has vitals every minute."""
    times = map(parse_local_time, ("12:30", until, expected_end, vitals_until))
    return make_running_updates(f"long {room}", *times, room=room)


def make_short_case_updates():
    start, stop = parse_local_time("13:30"), parse_local_time("13:45")
    return [*make_running_updates("short", start, stop - MINUTE, stop), make_finished_update("short", start, stop)]


def list_cleared_alerts(messages, until, **options):
    outputs = run_site_engine(messages, parse_local_time(until), **options)
    return [alert for alert in outputs.alerts if alert.state == "cleared"]


@pytest.mark.parametrize("vitals_until", ["18:00", "13:50", "14:05"])
def test_monitored_case_keeps_room_when_another_case_is_charted_in_it(vitals_until):
    updates = make_monitored_updates(vitals_until=vitals_until) + make_short_case_updates()

    outputs = run_site_engine(updates, parse_local_time("14:30"))

    assert [alert.state for alert in outputs.alerts if alert.type == "shift_overrun"] == ["raised"]
    assert min(room.overruns[0].probability for room in outputs.rooms) > 0.95


def test_overlapping_cases_raise_one_overlap_alert():
    outputs = run_site_engine(make_monitored_updates() + make_short_case_updates(), parse_local_time("14:30"))

    [alert] = [alert for alert in outputs.alerts if alert.type == "stale_case"]

    assert (alert.cause, alert.case_id, alert.as_of) == ("overlap", "long OR 4", parse_local_datetime("13:40"))


@pytest.mark.parametrize("emit_rooms", [True, False])
def test_relieved_overrun_keeps_current_probability(emit_rooms):
    relief = make_action("relieved", "14:00:30", room="OR 4", shift_end=parse_local_datetime("15:00"))

    [alert] = list_cleared_alerts([*make_monitored_updates(), relief], "14:10", emit_rooms=emit_rooms)

    assert alert.reason == "relieved"
    assert alert.probability > 0.95


def test_overrun_of_finished_room_clears_with_no_more_cases():
    stop = make_finished_update("long OR 4", parse_local_time("12:30"), parse_local_time("14:00:30"))

    [alert] = list_cleared_alerts([*make_monitored_updates(until="14:00"), stop], "14:10")

    assert alert.reason == "no_more_cases"


def test_overrun_of_room_that_will_finish_in_time_clears_with_unlikely():
    updates = make_monitored_updates(until="14:00") + make_monitored_updates(expected_end="14:40")[91:]

    [alert] = list_cleared_alerts(updates, "14:05")

    assert alert.reason == "unlikely"


def test_cleared_case_issue_names_issue():
    updates = make_monitored_updates(until="14:00", vitals_until="13:00") + make_monitored_updates()[91:]

    [alert] = list_cleared_alerts(updates, "14:05")

    assert alert.reason == "corrected"
    assert alert.message.startswith("The alert about missing vitals in OR 4 is closed.")


def make_outage_updates(until, vitals_until, first_index=0, **options):
    rooms = ("OR 1", "OR 2", "OR 3", "OR 4")
    by_room = (make_monitored_updates(until, vitals_until, room=room, **options) for room in rooms)
    return [update for updates in by_room for update in updates[first_index:]]


def test_forecast_from_stale_feed_does_not_clear_overrun():
    updates = make_outage_updates("14:00", "13:00") + make_outage_updates("14:05", "13:00", 91, expected_end="14:40")

    assert list_cleared_alerts(updates, "14:05") == []


def test_partial_backlog_does_not_restart_stale_feed_alert():
    updates = make_outage_updates("14:00", "13:00") + make_outage_updates("14:15", "13:20", first_index=91)
    engine = make_site_engine(updates + make_outage_updates("14:20", "18:00", first_index=106))

    alerts = [alert for alert in engine.advance_to(parse_local_time("14:20")).alerts if alert.type == "stale_feed"]

    assert [(alert.state, alert.reason) for alert in alerts] == [("raised", None), ("cleared", "records_resumed")]
    assert alerts[1].as_of == parse_local_datetime("14:16")


def test_recomputed_outage_keeps_published_stale_feed_alert():
    published = Alert(
        id="a",
        type="stale_feed",
        state="raised",
        site="main",
        as_of=to_utc_datetime(900),
        cause="no_records",
        since=to_utc_datetime(600),
        message="No records since 00:10.",
    )
    recomputed = published.model_copy(update={"id": "b", "since": to_utc_datetime(1800)})

    assert PublishedAlerts([published]).reconcile_alerts([recomputed], [], 3600) == []
