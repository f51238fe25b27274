"""Plans for days whose results can be derived analytically."""

import pytest

from orcast.common.errors import OrcastError
from orcast.optimization.plans import build_plan
from tests.optimization.builders import get_room_changes, make_plan, make_problem, make_room_bookings
from tests.site_builders import (
    make_finished_update,
    make_waiting_update,
    parse_local_datetime,
    parse_local_time,
    run_site_engine,
)

UNBALANCED_BOOKINGS = [*make_room_bookings("A", 200, 200, 120), *make_room_bookings("B", 200)]
SINGLE_SURGEON_BOOKINGS = [*make_room_bookings("A", 200, 200, 120, surgeon="s1"), *make_room_bookings("B", 200)]
THREE_ROOM_PROBLEM = make_problem([*UNBALANCED_BOOKINGS, *make_room_bookings("C", 250)])


def index_cases(plan):
    return {case.case_id: case for case in plan.cases}


def make_overlapping_plan(first_surgeon, second_surgeon):
    return make_plan(
        [
            *make_room_bookings("A", 120, surgeon=first_surgeon),
            *make_room_bookings("B", 120, first_start="09:00", surgeon=second_surgeon),
        ]
    )


def make_estimated_booking(case_id, booked_minutes, **fields):
    """Return a booking whose estimated duration is 100 minutes."""
    return make_waiting_update(
        case_id, parse_local_time("08:00"), 100, room=case_id, scheduled_minutes=booked_minutes, **fields
    )


def test_case_moves_from_long_schedule_to_short_schedule():
    [move] = make_plan(UNBALANCED_BOOKINGS).moves

    # 520 minutes of cases plus two turnovers of 34 minutes, in a shift of 480 minutes, plus late starts.
    assert move.saves_minutes == pytest.approx(108 + 12, abs=4)
    assert (move.room, move.to_room, move.objection) == ("A", "B", None)
    assert move.before[0].overrun_probability > 0.95 > 0.2 > move.after[0].overrun_probability


def test_move_reason_compares_end_times():
    [move] = make_plan(UNBALANCED_BOOKINGS).moves

    assert "Room A ends at about" in move.reason
    assert "instead of 18:0" in move.reason


def test_full_schedules_swap_long_case_for_short_case():
    plan = make_plan([*make_room_bookings("A", 250, 280), *make_room_bookings("B", 170, 180)])

    [move] = plan.moves
    assert move.swap_with
    assert plan.overtime_planned < 45 < 80 < plan.overtime_as_booked


def test_single_surgeon_schedule_is_not_split_when_travel_exceeds_turnover():
    plan = make_plan(SINGLE_SURGEON_BOOKINGS, advice={"surgeon_travel_minutes": 40})

    assert plan.summary.startswith("Nothing to change")


def test_splitting_single_surgeon_schedule_saves_only_turnovers():
    plan = make_plan(SINGLE_SURGEON_BOOKINGS)

    assert 15 < sum(move.saves_minutes for move in plan.moves) < 50


def test_surgeon_conflict_delays_later_case():
    plan = make_overlapping_plan("s1", "S1")

    assert index_cases(plan)["B 1"].expected_start.timestamp() == pytest.approx(parse_local_time("10:10"), abs=30)


def test_surgeon_conflict_is_reported_in_notes():
    plan = make_overlapping_plan("s1", "S1")

    assert any("two rooms at once" in note and "B 1 for A 1" in note for note in plan.notes)


def test_placeholder_surgeon_causes_no_conflict():
    plan = make_overlapping_plan("TBD", "TBD")

    assert index_cases(plan)["B 1"].expected_start == parse_local_datetime("09:00")


def test_move_fills_gap_without_shifting_afternoon_session():
    afternoon_case = make_waiting_update("late", parse_local_time("14:00"), 110, room="B")

    plan = make_plan([*make_room_bookings("A", 200, 200, 120), *make_room_bookings("B", 60), afternoon_case])

    assert [(move.to_room, move.ahead_of) for move in plan.moves] == [("B", "late")]
    assert index_cases(plan)["late"].ready_by == parse_local_datetime("14:00")


def test_overdue_case_start_matches_room_forecast():
    updates = [
        make_finished_update("first", parse_local_time("08:00"), parse_local_time("11:00"), room="A"),
        make_waiting_update("late", parse_local_time("11:30"), 60, room="A"),
    ]
    room = run_site_engine(updates, parse_local_time("13:00")).rooms[-1]

    planned_start = index_cases(make_plan(updates, parse_local_time("13:00")))["late"].expected_start

    assert planned_start > parse_local_datetime("13:20")
    assert abs((planned_start - room.cases[0].expected_start).total_seconds()) < 5 * 60


def test_closed_room_receives_no_case():
    plan = build_plan(THREE_ROOM_PROBLEM.apply_constraints([], ["B"]))

    assert "B" not in {move.to_room for move in plan.moves}


def test_case_in_closed_room_gets_suggested_room():
    case = index_cases(build_plan(THREE_ROOM_PROBLEM.apply_constraints([], ["B"]), max_moves=0))["B 1"]

    assert (case.state, case.room, case.suggested_room) == ("needs_room", None, "C")


def test_pinned_cases_are_not_moved():
    plan = build_plan(THREE_ROOM_PROBLEM.apply_constraints(["A 1", "A 2", "A 3"], []))

    assert get_room_changes(plan) == {}


def test_pinning_unknown_case_raises_error():
    with pytest.raises(OrcastError, match="cannot pin 'A 9'"):
        THREE_ROOM_PROBLEM.apply_constraints(["A 9"], [])


def test_room_without_shift_end_receives_no_case():
    plan = make_plan(UNBALANCED_BOOKINGS, rooms={"B": {"shift_ends": []}})

    assert get_room_changes(plan) == {}
    assert any("No shift end" in note for note in plan.notes)


def test_higher_room_waits_setting_gives_later_ready_times():
    bookings = make_room_bookings("A", 100, 100)

    low, high = (index_cases(make_plan(bookings, advice={"room_waits": value})) for value in (0.05, 0.5))

    assert low["A 1"].ready_by == high["A 1"].ready_by == parse_local_datetime("08:00")
    assert (high["A 2"].expected_start - high["A 2"].ready_by).total_seconds() < 61
    assert 20 * 60 < (high["A 2"].ready_by - low["A 2"].ready_by).total_seconds() < 35 * 60


def test_wrong_bookings_are_sorted_by_error():
    bookings = [make_estimated_booking(*arguments) for arguments in (("near", 95), ("short", 60), ("long", 240))]

    wrong_bookings = make_plan(bookings).wrong_bookings

    assert [(booking.case_id, booking.suggested_minutes) for booking in wrong_bookings] == [
        ("long", 105),
        ("short", 105),
    ]


def test_out_of_distribution_case_is_not_a_wrong_booking():
    assert make_plan([make_estimated_booking("new", 10, unfamiliar=True)]).wrong_bookings == []


def test_staffing_level_increases_with_overtime_cost():
    bookings = [case for index in range(10) for case in make_room_bookings(f"OR {index}", 440 + 25 * index)]

    low, default, high = (make_plan(bookings, advice={"overtime_cost": cost}).staffing[0] for cost in (0.2, 1.75, 10))

    assert (default.shift_end, default.until) == (parse_local_datetime("16:00"), parse_local_datetime("18:00"))
    assert low.rooms < default.rooms < high.rooms
    assert 4 <= default.rooms <= 7
