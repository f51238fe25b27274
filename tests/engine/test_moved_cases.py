"""Room forecasts after a booking changes room, and alerts after a relief is undone."""

import pytest

from orcast.charts.chart import build_charts
from orcast.charts.room_moves import RoomMove, find_room_move
from orcast.common.time import MINUTE
from orcast.engine.cases.engine import CaseEngine
from orcast.schemas.records import CaseRecord
from tests.site_builders import (
    make_action,
    make_finished_update,
    make_running_updates,
    make_site_engine,
    make_waiting_update,
    parse_local_datetime,
    parse_local_time,
    run_site_engine,
)

NOON = parse_local_time("12:00")


def make_booking(documented_at, room, start="15:00", day="2027-03-02"):
    return CaseRecord(
        case_id="a",
        documented_at=parse_local_datetime(documented_at),
        room=room,
        procedure="Colonoscopy",
        scheduled_start=parse_local_datetime(start, day),
    )


@pytest.mark.parametrize(
    ("later_bookings", "expected_move"),
    [
        ([make_booking("12:00", "OR 2")], RoomMove(NOON, "OR 1", has_original_start=True)),
        ([make_booking("12:00", "OR 2", "13:00")], RoomMove(NOON, "OR 1", has_original_start=False)),
        ([make_booking("12:00", "OR 2", day="2027-03-03")], None),
        ([make_booking("11:00", "OR 2"), make_booking("12:00", "OR 1")], None),
        ([make_booking("12:01", "OR 2")], None),
    ],
    ids=["same start", "new start", "another day", "moved back", "not yet documented"],
)
def test_move_is_found_in_bookings(later_bookings, expected_move):
    chart = build_charts([make_booking("06:00", "OR 1"), *later_bookings])["a"]

    assert find_room_move(chart, NOON) == expected_move


def test_move_does_not_change_duration_estimate(model):
    engine = CaseEngine(model, {}, now=parse_local_time("05:00"))
    engine.accept_record(make_booking("06:00", "OR 1"))
    engine.accept_record(make_booking("12:00", "OR 2"))

    booked, moved = engine.advance_to(NOON).updates

    assert (moved.room, moved.moved_at.timestamp(), moved.has_original_start) == ("OR 2", NOON, True)
    assert moved.quantiles == booked.quantiles


def forecast_start(scheduled_start, now, *other_updates, **fields):
    """Return the expected start at `now` of a case that was moved at noon to room B, which had finished."""
    updates = [
        make_finished_update("first", parse_local_time("08:00"), parse_local_time("09:00"), room="B"),
        make_waiting_update(
            "a", parse_local_time(scheduled_start), 60, NOON, room="B", moved_at=NOON, has_original_start=True, **fields
        ),
        *other_updates,
    ]
    engine = make_site_engine(updates)
    engine.skip_to(parse_local_time(now) - 1)
    [room] = [room for room in engine.advance_to(parse_local_time(now)).rooms if room.room == "B"]
    return room.cases[0].expected_start.timestamp()


@pytest.mark.parametrize("scheduled_start", ["09:30", "15:00"])
def test_moved_case_starts_after_notice_whatever_its_old_start(scheduled_start):
    assert forecast_start(scheduled_start, "12:00") == pytest.approx(NOON + 20 * MINUTE, abs=MINUTE)


def test_moved_case_returns_to_old_start_if_room_keeps_waiting():
    assert forecast_start("15:00", "13:30") > parse_local_time("14:30")


def test_moved_case_waits_for_its_surgeon():
    running = make_running_updates("other", NOON - MINUTE, NOON, parse_local_time("13:00"), room="A", surgeon="s1")

    assert forecast_start("12:30", "12:00", *running, surgeon="s1") == pytest.approx(
        parse_local_time("13:10"), abs=MINUTE
    )


def test_undoing_relief_raises_alert_before_next_tick():
    relief = {"room": "OR 4", "shift_end": parse_local_datetime("15:00")}
    updates = make_running_updates("a", parse_local_time("13:25"), parse_local_time("13:30"), parse_local_time("16:00"))
    actions = [make_action("relieved", "13:30:10", **relief), make_action("unrelieved", "13:30:20", **relief)]

    alerts = run_site_engine([*updates, *actions], parse_local_time("13:30:20")).alerts

    assert [alert.state for alert in alerts] == ["raised", "cleared", "raised"]
