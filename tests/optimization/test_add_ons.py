"""Placement of add-on cases."""

import pytest

from orcast.common.time import MINUTE
from orcast.engine.rooms.schedule import OverrideFlag, RoomOverrides
from orcast.optimization.add_ons import AddOn, estimate_quantiles_from_booking, rank_placements
from tests.optimization.builders import make_problem, make_room_bookings, make_running_update
from tests.site_builders import (
    make_finished_update,
    parse_local_datetime,
    parse_local_time,
)

ROOM_SETTINGS = {
    "eyes": {"services": ["Ophthalmology"]},
    "days": {"staffed_hours": ["07:00", "14:30"]},
    "long": {"shift_ends": ["21:00"], "services": ["general "]},
    "spare": {},
}
AFTERNOON_UPDATES = [
    make_running_update(room, "14:00", end)
    for room, end in {"eyes": "14:05", "days": "14:20", "soon": "14:30", "long": "15:30"}.items()
]
# Room A is in turnover with two cases waiting, and room B is running.
MORNING_UPDATES = [
    make_finished_update("A 0", parse_local_time("08:00"), parse_local_time("09:55"), room="A"),
    *make_room_bookings("A", 60, 60, first_start="10:00"),
    make_running_update("B", "10:00", "11:00"),
]


def place_add_on(updates, now, minutes=90, *, overrides=None, urgent_case_ids=(), rooms=None, **fields):
    problem = make_problem(updates, parse_local_time(now), overrides, shift_ends=["15:00", "17:00"], rooms=rooms or {})
    add_on = AddOn(quantiles=estimate_quantiles_from_booking(minutes), **fields)
    return rank_placements(add_on, problem.build_site_schedule(), urgent_case_ids)


def compute_added_overtime(now, overrides=None):
    placements = place_add_on([make_running_update("A", now, "15:20")], now, overrides=overrides)
    return placements.rooms[0].added_overtime_minutes


@pytest.fixture(scope="module")
def placements():
    return place_add_on(AFTERNOON_UPDATES, "14:00", service="General", rooms=ROOM_SETTINGS)


def test_infeasible_rooms_are_ruled_out_with_reason(placements):
    assert placements.ruled_out == {"days": "not staffed at 14:50", "eyes": "takes only Ophthalmology"}


def test_staffed_rooms_are_ranked_first_by_added_overtime(placements):
    ranking = [(placement.room, placement.needs_team) for placement in placements.rooms]

    assert ranking == [("long", False), ("soon", False), ("spare", True)]
    assert [round(placement.added_overtime_minutes, -1) for placement in placements.rooms[:2]] == [0, 100]


def test_waiting_minutes_match_expected_start(placements):
    for placement in placements.rooms:
        expected = (placement.expected_start.timestamp() - parse_local_time("14:00")) / MINUTE
        assert placement.waiting_minutes == pytest.approx(expected, abs=0.1)


def test_urgent_case_prefers_earliest_room():
    placements = place_add_on(AFTERNOON_UPDATES, "14:00", service="General", urgent=True, rooms=ROOM_SETTINGS)

    assert placements.rooms[0].room == "soon"


def test_night_room_starts_case_when_staffed_hours_begin():
    [night] = place_add_on([], "14:00", 60, rooms={"night": {"staffed_hours": ["19:00", "07:00"]}}).rooms

    assert (night.expected_start, night.added_overtime_minutes, night.needs_team) == (
        parse_local_datetime("19:00"),
        0,
        False,
    )


def test_urgent_case_takes_next_free_slot():
    best = place_add_on(MORNING_UPDATES, "10:00", urgent=True).rooms[0]

    assert (best.room, best.waiting_minutes) == ("A", pytest.approx(25, abs=1))


def test_urgent_placement_reports_delayed_cases():
    best = place_add_on(MORNING_UPDATES, "10:00", urgent=True).rooms[0]

    assert [(delay.case_id, round(delay.minutes, -1)) for delay in best.delays] == [("A 1", 130), ("A 2", 130)]


def test_non_urgent_case_delays_no_case():
    assert place_add_on(MORNING_UPDATES, "10:00").rooms[0].delays == []


def test_urgent_case_does_not_precede_earlier_urgent_case():
    assert place_add_on(MORNING_UPDATES, "10:00", urgent=True, urgent_case_ids={"A 1"}).rooms[0].room == "B"


def test_added_overtime_is_continuous_across_shift_end():
    assert compute_added_overtime("14:58") == pytest.approx(compute_added_overtime("15:02"), abs=1)


def test_relief_reduces_added_overtime():
    overrides = {
        "A": RoomOverrides(relieved={parse_local_time("15:00"): OverrideFlag(parse_local_time("14:50"), is_set=True)})
    }

    assert compute_added_overtime("15:02", overrides) < 40 < 120 < compute_added_overtime("15:02")


def test_add_on_waits_for_its_surgeon():
    updates = [make_running_update("A", "10:00", "12:00", surgeon="s1"), make_running_update("B", "10:00", "10:10")]

    placements = place_add_on(updates, "10:00", surgeon="s1")

    start_times = {placement.room: placement.expected_start.timestamp() for placement in placements.rooms}
    assert start_times["B"] == pytest.approx(parse_local_time("12:10"), abs=30)
