"""Builders of rosters, staff entries and site engines that have a staff advisor."""

from orcast.common.time import MINUTE
from orcast.optimization.staff.advisor import RosterAdvisor
from orcast.schemas.staff import Roster, Shift, StaffAction
from tests.site_builders import (
    make_finished_update,
    make_running_updates,
    make_site_engine,
    make_waiting_update,
    parse_local_datetime,
    parse_local_time,
)


def make_shift(staff_id, end, start="07:00", **fields):
    return Shift(staff_id=staff_id, start=parse_local_datetime(start), end=parse_local_datetime(end), **fields)


def make_roster(*shifts, as_of="06:00"):
    return Roster(site="main", as_of=parse_local_datetime(as_of), day="2027-03-02", shifts=list(shifts))


def make_entry(action, time_text, staff_id=None, **fields):
    return StaffAction(site="main", as_of=parse_local_datetime(time_text), action=action, staff_id=staff_id, **fields)


def make_case_updates(case_id, room, start, stop, **fields):
    """Return every update of a case that is booked, forecast and done from the local time `start` to `stop`."""
    start, stop = (parse_local_time(time) if isinstance(time, str) else time for time in (start, stop))
    return [
        make_waiting_update(case_id, start, (stop - start) / MINUTE, parse_local_time("06:00"), room=room, **fields),
        *make_running_updates(case_id, start, stop - 1, stop, room=room, **fields),
        make_finished_update(case_id, start, stop, room=room, **fields),
    ]


def make_staff_engine(messages, **options):
    return make_site_engine(messages, staff_advisor_factory=RosterAdvisor, **{"emit_rooms": False, **options})


def get_advice(messages, time_text, **options):
    engine = make_staff_engine(messages, **options)
    engine.advance_to(parse_local_time(time_text))
    return engine.build_staff_advice()


def get_providers_by_room(advice):
    return {assignment.room: assignment.staff_id for assignment in advice.assignments}


def make_large_site_engine(room_count, staff_count, *, has_roles):
    """Return an engine whose first step, at 13:00, samples every room and solves from nothing."""
    now = parse_local_time("13:00")
    roles = ("attending", "crna", "crna", "resident") if has_roles else (None,)
    shifts = [
        make_shift(f"p{index}", f"{15 + index % 6}:{index % 4 * 15:02}", role=roles[index % len(roles)])
        for index in range(staff_count)
    ]
    messages = [make_roster(*shifts, as_of="13:00")]
    for index in range(room_count):
        room = f"OR {index}"
        messages += make_running_updates(f"a{index}", now, now, now + (20 + index) * MINUTE, room=room)
        messages += [
            make_waiting_update(f"{name}{index}", now + minutes * MINUTE, 70, now, room=room)
            for name, minutes in (("b", 60), ("c", 160))
        ]
    engine = make_staff_engine(messages)
    engine.is_staff_only = True
    return engine
