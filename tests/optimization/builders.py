"""Builders of bookings, scheduling problems and plans."""

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.plans import build_plan
from orcast.optimization.problem import SchedulingProblem
from tests.site_builders import make_quantiles, make_update, make_waiting_update, parse_local_time

DAY_START = parse_local_time("05:00")
# A scheduler's spreadsheet, with one room overbooked and one mostly empty.
BOOKINGS_CSV = """Case,Date,Room,Scheduled start,Booked minutes,Procedure,Surgeon
c1,2027-03-03,OR 1,07:30,180,Total knee replacement,s1
c2,2027-03-03,OR 1,10:30,150,=Total hip replacement,s2
c3,2027-03-03,OR 1,13:00,150,Laparoscopic cholecystectomy <img src=x>,s3
c4,2027-03-03,OR 1,15:30,120,Laparoscopic cholecystectomy,s4
c5,2027-03-03,OR 2,07:30,60,Colonoscopy,s5
"""


def make_site(**settings):
    return Site(**{"timezone": "America/Chicago", "shift_ends": ["16:00"], **settings})


def make_room_bookings(room, *minutes, first_start="08:00", **fields):
    """Return consecutive bookings of `minutes`, 30 minutes apart, with the ids `ROOM 1`, `ROOM 2` and so on."""
    scheduled_start = parse_local_time(first_start)
    cases = []
    for number, duration_minutes in enumerate(minutes, 1):
        cases.append(
            make_waiting_update(
                f"{room} {number}",
                scheduled_start,
                duration_minutes,
                room=room,
                scheduled_minutes=duration_minutes,
                **fields,
            )
        )
        scheduled_start += (duration_minutes + 30) * MINUTE
    return cases


def make_running_update(room, now, expected_end, start="08:00", **fields):
    remaining_quantiles = make_quantiles((parse_local_time(expected_end) - parse_local_time(now)) / MINUTE)
    start_fields = {"scheduled_start": parse_local_time(start), "started_at": parse_local_time(start)}
    return make_update(
        f"{room} 0", "running", parse_local_time(now), room, quantiles=remaining_quantiles, **start_fields, **fields
    )


def make_problem(updates, now=DAY_START, overrides=None, **settings):
    return SchedulingProblem("main", make_site(**settings), RoomModel(), now, list(updates), overrides or {})


def make_plan(updates, now=DAY_START, **settings):
    return build_plan(make_problem(updates, now, **settings))


def get_room_changes(plan):
    return {case.case_id: case.room for case in plan.cases if case.room != case.booked_room}
