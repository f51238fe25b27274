"""Builds past periods of cases for the block and scenario tests."""

from datetime import date, time, timedelta
from zoneinfo import ZoneInfo

from orcast.analytics.blocks.usage import RoomHistory
from orcast.analytics.review.cases import PerformedCase, SiteCases, build_room_days
from orcast.analytics.scenarios.definition import Scenario
from orcast.analytics.scenarios.summary import build_scenario_report
from orcast.common.time import HOUR
from orcast.config.sites import Site

SITE = Site(timezone=ZoneInfo("America/Chicago"), shift_ends=("16:00",))
MONDAY = date(2027, 1, 4)
OPENING = time(8)


def make_case(room, start_hour, end_hour, service="ENT", *, day_offset=0, surgeon="", due_hour=None, notice_days=1):
    day = MONDAY + timedelta(days=day_offset)
    midnight = SITE.to_timestamp(day, time(0))
    return PerformedCase(
        day=day,
        room=room,
        service=service,
        surgeon=surgeon,
        procedure="",
        scheduled_start=midnight + (due_hour or start_hour) * HOUR,
        booked_minutes=(end_hour - start_hour) * 60,
        room_in_time=midnight + start_hour * HOUR,
        room_out_time=midnight + end_hour * HOUR,
        booked_at=midnight - notice_days * 24 * HOUR,
    )


def make_history(cases, site=SITE):
    return RoomHistory(build_room_days(cases, site, OPENING), site, OPENING)


def run_scenario(cases, site=SITE, /, **changes):
    """Return the site's section of scenario.json."""
    return build_scenario_report({"main": SiteCases(cases)}, {"main": site}, Scenario(**changes))["sites"]["main"]
