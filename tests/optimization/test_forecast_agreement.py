"""After an advised move, the site engine publishes the forecasts on the move's card."""

from random import Random

import pytest

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.optimization.advice import build_advice
from orcast.optimization.moves import Move, evaluate_move
from orcast.optimization.plans import build_plan
from orcast.optimization.problem import SchedulingProblem
from tests.optimization.builders import DAY_START, make_room_bookings, make_running_update, make_site
from tests.site_builders import make_finished_update, make_site_engine, parse_local_time

SITE = make_site()
NOON = parse_local_time("12:00")
SEEDS = range(20)


def generate_updates(seed, now):
    """Return five rooms of uneven workload. At noon, some have finished and some have one surgeon."""
    rng = Random(seed)
    updates = []
    for number in range(1, 6):
        room = f"OR {number}"
        surgeon = rng.choice([None, None, f"surgeon {number}"])
        minutes = [rng.choice([45, 90, 150]) for _ in range(rng.choice([0, 0, 2, 3]))]
        if now == DAY_START:
            updates += make_room_bookings(room, 200, *minutes, surgeon=surgeon)
            continue
        if minutes or rng.random() < 0.5:
            updates.append(make_running_update(room, "12:00", rng.choice(["12:15", "12:30", "13:30"]), surgeon=surgeon))
        else:
            updates.append(make_finished_update(f"{room} 0", parse_local_time("08:00"), NOON - 10 * MINUTE, room=room))
        updates += make_room_bookings(room, *minutes, first_start=rng.choice(["10:30", "13:00"]), surgeon=surgeon)
    return [update.model_copy(update={"as_of": min(update.as_of, to_utc_datetime(now))}) for update in updates]


def run_tick(updates, room_model, now):
    """Return the rooms by name, and the `move_case` alerts, that a new engine publishes at `now`."""
    engine = make_site_engine(updates, SITE, room_model)
    engine.skip_to(now - 1)
    outputs = engine.advance_to(now)
    return {room.room: room for room in outputs.rooms}, [alert for alert in outputs.alerts if alert.type == "move_case"]


def get_overtime_minutes(rooms, name):
    return rooms[name].overruns[0].overtime_minutes if name in rooms else 0.0


def assert_matches_board(advice, rooms_before, rooms_after):
    for room_ends, rooms in ((advice.before, rooms_before), (advice.after, rooms_after)):
        for end in room_ends:
            assert end.expected_end == (rooms[end.room].expected_end if end.room in rooms else None)
            assert end.overtime_minutes == pytest.approx(get_overtime_minutes(rooms, end.room), abs=0.11)
    decrease = sum(
        get_overtime_minutes(rooms_before, name) - get_overtime_minutes(rooms_after, name)
        for name in (advice.room, advice.to_room)
    )
    assert advice.saves_minutes == pytest.approx(decrease, abs=0.25)


def test_live_move_card_equals_forecasts_after_booking_changes_only_its_room(model):
    move_count = 0
    for seed in SEEDS:
        updates = generate_updates(seed, NOON)
        rooms_before, alerts = run_tick(updates, model.habits, NOON)
        schedule = SchedulingProblem("main", SITE, model.habits, NOON, updates).build_site_schedule()
        for alert in alerts:
            advice = build_advice(evaluate_move(schedule, Move(alert.case_id, alert.to_room, keeps_start=True)))
            changes = {"room": alert.to_room, "moved_at": to_utc_datetime(NOON), "has_original_start": True}
            moved_updates = [
                update.model_copy(update=changes) if update.case_id == alert.case_id else update for update in updates
            ]

            assert_matches_board(advice, rooms_before, run_tick(moved_updates, model.habits, NOON)[0])
            assert alert.saves_minutes == advice.saves_minutes
            move_count += 1
    assert move_count >= 10


@pytest.mark.parametrize("now", [DAY_START, NOON], ids=["day before", "noon"])
def test_planned_move_equals_forecasts_after_rebooking(model, now):
    move_count = 0
    for seed in SEEDS:
        updates = generate_updates(seed, now)
        plan = build_plan(SchedulingProblem("main", SITE, model.habits, now, updates), max_moves=1)
        changes = {
            case.case_id: {
                "room": case.room,
                "scheduled_start": case.new_start or case.scheduled_start,
                "moved_at": to_utc_datetime(now) if case.room != case.booked_room else None,
            }
            for case in plan.cases
        }
        rebooked_updates = [update.model_copy(update=changes[update.case_id]) for update in updates]
        for advice in plan.moves:
            assert_matches_board(
                advice, run_tick(updates, model.habits, now)[0], run_tick(rebooked_updates, model.habits, now)[0]
            )
            move_count += 1
    assert move_count >= 5
