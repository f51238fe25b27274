"""The rules on services, usual hours and equipment, and the placement of a closed room's cases."""

from dataclasses import replace

import pytest

from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import RoomProfile, SiteParameters
from orcast.optimization.add_ons import AddOn, estimate_quantiles_from_booking, rank_placements
from orcast.optimization.plans import build_plan
from tests.optimization.builders import (
    get_room_changes,
    make_plan,
    make_problem,
    make_room_bookings,
    make_running_update,
)
from tests.site_builders import make_finished_update, make_waiting_update, parse_local_time

GENERAL_LIST = make_room_bookings("A", 200, 200, 120, service="General")
EYE_LIST = make_room_bookings("B", 100, service="Eyes")
ROBOT_SETTINGS = {"robot": {"count": 1, "procedures": ["robotic"]}}
ROBOT_BOOKINGS = [
    *make_room_bookings("A", 200, 200, 120, procedure="ROBOTIC prostatectomy"),
    *make_room_bookings("B", 100),
]


def plan_with_history(profile, **settings):
    """Plan the general and eye lists, where room B has the learned `profile`."""
    parameters = SiteParameters(room_profiles={"A": RoomProfile(services=("General",)), "B": profile})
    problem = make_problem([*GENERAL_LIST, *EYE_LIST], **settings)
    return build_plan(replace(problem, room_model=RoomModel(sites={"main": parameters})))


def rank_rooms(updates, now, urgent_case_ids=(), settings=None, **fields):
    schedule = make_problem(updates, parse_local_time(now), **settings or {}).build_site_schedule()
    return rank_placements(AddOn(quantiles=estimate_quantiles_from_booking(60), **fields), schedule, urgent_case_ids)


def test_room_without_history_takes_only_services_on_its_list():
    assert make_plan([*GENERAL_LIST, *EYE_LIST]).moves == []


def test_any_room_is_allowed_without_match_services():
    assert make_plan([*GENERAL_LIST, *EYE_LIST], advice={"match_services": False}).moves


@pytest.mark.parametrize(("services", "has_move"), [(("Eyes",), False), (("Eyes", "GENERAL"), True)])
def test_room_takes_its_learned_services(services, has_move):
    assert bool(plan_with_history(RoomProfile(services=services)).moves) == has_move


def test_configured_services_override_learned_services():
    assert plan_with_history(RoomProfile(services=("Eyes",)), rooms={"B": {"services": ["general"]}}).moves


@pytest.mark.parametrize(("rooms", "has_move"), [({}, False), ({"B": {"staffed_hours": ["08:00", "16:00"]}}, True)])
def test_usual_hours_apply_unless_staffed_hours_are_configured(rooms, has_move):
    morning_room = RoomProfile(services=("General",), usual_minutes=(0, 180))

    assert bool(plan_with_history(morning_room, rooms=rooms).moves) == has_move


def test_training_learns_services_and_hours_of_each_room(model):
    profiles = model.habits.get_site_parameters("main").room_profiles

    assert len({profile.services for profile in profiles.values()}) > 3
    assert all(len(profile.services) < 8 for profile in profiles.values())
    assert model.habits.default_site.room_profiles == {}


@pytest.mark.parametrize(("count", "has_move"), [(1, False), (2, True)])
def test_plan_does_not_exceed_equipment_count(count, has_move):
    plan = make_plan(ROBOT_BOOKINGS, equipment={"robot": {"count": count, "procedures": ["robotic"]}})

    assert bool(plan.moves) == has_move


def test_case_stays_in_rooms_that_have_its_equipment():
    assert (
        make_plan(ROBOT_BOOKINGS, equipment={"robot": {"count": 2, "procedures": ["robotic"], "rooms": ["A"]}}).moves
        == []
    )


def test_add_on_waits_for_its_equipment():
    updates = [
        make_running_update("A", "10:00", "12:00", procedure="Robotic colectomy"),
        make_running_update("B", "10:00", "10:10"),
    ]

    placements = rank_rooms(updates, "10:00", settings={"equipment": ROBOT_SETTINGS}, equipment=("robot",))

    assert len(placements.rooms) == 2
    assert all(placement.expected_start.timestamp() > parse_local_time("12:00") for placement in placements.rooms)


def test_evening_add_on_prefers_room_that_is_still_staffed():
    finished = make_finished_update("B 0", parse_local_time("08:00"), parse_local_time("15:00"), room="B")

    placements = rank_rooms([make_running_update("A", "19:00", "20:00"), finished], "19:00")

    assert [(placement.room, placement.needs_team) for placement in placements.rooms] == [("A", False), ("B", True)]


def test_urgent_add_on_uses_gap_before_later_urgent_case():
    updates = [
        make_running_update("A", "09:00", "12:00"),
        make_finished_update("B 0", parse_local_time("08:00"), parse_local_time("08:50"), room="B"),
        make_waiting_update("later", parse_local_time("14:00"), 60, room="B"),
    ]

    best = rank_rooms(updates, "09:00", {"later"}, urgent=True).rooms[0]

    assert (best.room, best.delays) == ("B", [])
    assert best.waiting_minutes < 40


def test_urgent_add_on_uses_unused_room_instead_of_waiting_for_hours():
    placements = rank_rooms(
        [make_running_update("A", "09:00", "13:00")], "09:00", settings={"rooms": {"B": {}}}, urgent=True
    )

    assert placements.rooms[0].room == "B"


def test_closed_room_cases_are_spread_and_counted():
    problem = make_problem([case for room in "ABCD" for case in make_room_bookings(room, 130, 130, 130)])

    plan = build_plan(problem.apply_constraints([], ["A"]), max_moves=0)

    assert sorted(case.suggested_room for case in plan.cases if case.state == "needs_room") == ["B", "C", "D"]
    assert plan.overtime_as_booked > build_plan(problem, max_moves=0).overtime_as_booked + 300


def test_case_that_no_room_takes_is_counted_as_overtime():
    problem = make_problem([*GENERAL_LIST, *EYE_LIST])

    plan = build_plan(problem.apply_constraints([], ["B"]))

    assert get_room_changes(plan) == {"B 1": None}
    assert plan.overtime_as_booked == pytest.approx(build_plan(problem).overtime_as_booked + 100, abs=0.2)


def test_move_reason_reports_patient_brought_forward():
    [move] = make_plan(
        [
            *make_room_bookings("A", 200, 200, 120, pinned=True)[:2],
            make_room_bookings("A", 200, 200, 120)[2],
            *make_room_bookings("B", 100),
        ]
    ).moves

    assert "case A 3 is needed about 5.5 hours earlier than booked" in move.reason
