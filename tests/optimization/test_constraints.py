"""On randomly generated days, the plan is feasible and its savings are consistent."""

from collections import defaultdict
from itertools import pairwise
from random import Random

import pytest

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.optimization.moves import Move, evaluate_move, find_constraint_violation
from orcast.optimization.plans import build_plan
from orcast.optimization.search import find_best_moves
from tests.optimization.builders import DAY_START, get_room_changes, make_problem, make_running_update
from tests.site_builders import (
    make_waiting_update,
    parse_local_datetime,
    parse_local_time,
)

SERVICES = ("eyes", "bones", "hearts")
SEEDS = range(30)


def generate_problem(seed, shared_surgeons=("shared", "Shared ")):
    """Return a day with every kind of room constraint, and shared surgeons. An even `seed` gives a day in progress."""
    rng = Random(seed)
    now = DAY_START if seed % 2 else parse_local_time("10:00")
    updates = []
    rooms = {"unused": {}}
    for room_index in range(rng.randint(3, 6)):
        room = f"OR {room_index}"
        rooms[room] = rng.choice(
            [{}, {}, {}, {"services": [rng.choice(SERVICES).upper()]}, {"staffed_hours": ["08:00", "14:00"]}]
        )
        if room_index == 2 and rng.random() < 0.3:
            rooms[room] = {"closed_on": ["2027-03-02"]}
        start = parse_local_time(rng.choice(["08:00", "08:00", "08:00", "13:00"]))
        if now > start:
            updates.append(make_running_update(room, "10:00", "10:40", surgeon=f"own {room}"))
            start = parse_local_time("10:30")
        for index in range(rng.randint(1, 5)):
            minutes = rng.choice([30, 60, 90, 150])
            fields = {
                "surgeon": rng.choice([f"own {room}", *shared_surgeons, f"visitor {room} {index}", None]),
                "service": rng.choice(SERVICES),
                "pinned": rng.random() < 0.15,
            }
            updates.append(
                make_waiting_update(f"{room}.{index}", start, minutes, room=room, scheduled_minutes=minutes, **fields)
            )
            start += (minutes + 30) * MINUTE
    advice = {
        "match_services": seed % 3 == 0,
        "max_moves": rng.randint(1, 4),
        "surgeon_travel_minutes": rng.choice([0, 10, 45]),
    }
    return make_problem(updates, now, rooms=rooms, advice=advice)


@pytest.fixture(scope="module")
def solutions():
    """A (problem, plan) pair for each seed."""
    return [(problem, build_plan(problem)) for problem in map(generate_problem, SEEDS)]


def test_generated_problems_cover_every_kind_of_plan(solutions):
    moves = [move for _, plan in solutions for move in plan.moves]

    assert sum(bool(move.swap_with) for move in moves) >= 5
    assert sum(not move.swap_with for move in moves) >= 5
    assert any(plan.summary.startswith("Nothing to change") for _, plan in solutions)


def test_plan_contains_every_case(solutions):
    for problem, plan in solutions:
        assert sorted(case.case_id for case in plan.cases) == sorted(update.case_id for update in problem.updates)


def test_pinned_or_running_case_is_not_moved(solutions):
    for problem, plan in solutions:
        fixed_ids = {update.case_id for update in problem.updates if update.pinned or update.state == "running"}
        assert not fixed_ids & {case_id for case_id, room in get_room_changes(plan).items() if room}


def test_target_room_satisfies_its_constraints(solutions):
    for problem, plan in solutions:
        services = {update.case_id: update.service for update in problem.updates}
        end_times = {room.room: room.planned.expected_end for room in plan.rooms}
        for case_id, room in get_room_changes(plan).items():
            if room is None:
                continue
            settings = problem.site.rooms[room]
            assert room != "unused"
            assert not settings.closed_on
            assert (
                not (settings.services and problem.site.advice.match_services)
                or services[case_id].upper() in settings.services
            )
            assert not settings.staffed_hours or end_times[room] <= parse_local_datetime("14:01")


def test_cases_sharing_room_or_surgeon_do_not_overlap(solutions):
    for problem, plan in solutions:
        surgeons = {update.case_id: (update.surgeon or update.case_id).strip().lower() for update in problem.updates}
        travel_seconds = problem.site.advice.surgeon_travel_minutes * MINUTE
        cases_by_resource = defaultdict(list)
        for case in plan.cases:
            if case.expected_start:
                cases_by_resource["room", case.room or case.suggested_room].append(case)
                cases_by_resource["surgeon", surgeons[case.case_id]].append(case)
        for cases in cases_by_resource.values():
            for first, second in pairwise(sorted(cases, key=lambda case: case.expected_start)):
                gap_seconds = (second.expected_start - first.expected_end).total_seconds()
                assert (
                    gap_seconds
                    >= (
                        travel_seconds
                        if (first.room or first.suggested_room) != (second.room or second.suggested_room)
                        else 0
                    )
                    - 1
                )


def test_ready_time_is_between_earliest_start_and_expected_start(solutions):
    for problem, plan in solutions:
        starts_by_room = defaultdict(list)
        for case in plan.cases:
            starts_by_room[case.booked_room].append(case.scheduled_start)
        now = to_utc_datetime(problem.timestamp)
        for case in plan.cases:
            if case.state == "waiting":
                earliest_start = max(now, min(starts_by_room[case.booked_room]), min(starts_by_room[case.room]))
                assert earliest_start <= case.ready_by <= case.expected_start


def test_move_count_is_within_max_moves(solutions):
    for problem, plan in solutions:
        assert len(plan.moves) <= problem.site.advice.max_moves


def test_each_move_reaches_minimum_saving(solutions):
    for problem, plan in solutions:
        settings = problem.site.advice
        has_started = any(update.started_at for update in problem.updates)
        min_saving = settings.least_saving_today_minutes if has_started else settings.least_saving_minutes
        assert all(move.saves_minutes >= min_saving for move in plan.moves)


def test_move_savings_sum_to_overtime_reduction(solutions):
    for _, plan in solutions:
        total_saving = sum(move.saves_minutes for move in plan.moves)
        assert plan.overtime_as_booked - plan.overtime_planned == pytest.approx(total_saving, abs=0.4)


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_plan_is_invariant_to_booking_order(seed, solutions):
    problem = generate_problem(seed)
    Random(seed).shuffle(problem.updates)

    assert build_plan(problem) == solutions[seed][1]


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_candidate_search_matches_exhaustive_search(seed):
    # The approximation ignores a move's effect on a third room, so no surgeon is shared here.
    schedule = generate_problem(seed, shared_surgeons=()).build_site_schedule()
    rooms = {case_id: schedule.get_case_room(case_id).name for case_id in schedule.case_positions}
    moves = [Move(case_id, room) for case_id in rooms for room in schedule.rooms]
    moves += [Move(case_id, rooms[other_id], other_id) for case_id in rooms for other_id in rooms if case_id < other_id]
    evaluations = (evaluate_move(schedule, move) for move in moves if move.to_room != rooms[move.case_id])
    feasible = (
        evaluation
        for evaluation in evaluations
        if find_constraint_violation(evaluation) is None
        and min(evaluation.saving_minutes, evaluation.queue_saving_minutes) >= 1
    )
    best_saving = max((evaluation.score for evaluation in feasible), default=0)

    result = find_best_moves(schedule, 1, min_saving_minutes=1)

    assert sum(evaluation.score for evaluation in result) > best_saving - 2
