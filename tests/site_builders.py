"""Builders of case updates, actions and site engines, for tests of rooms, alerts and the board."""

from datetime import datetime
from zoneinfo import ZoneInfo

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.site import SiteEngine
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.schemas.forecasts import QUANTILE_LEVELS, CaseUpdate
from orcast.schemas.rooms import RoomAction

SITE = Site(timezone="America/Chicago", shift_ends=["15:00", "17:00"])


def parse_local_time(time_text, day="2027-03-02"):
    """Return `time_text` on `day` in Chicago, in seconds since the epoch."""
    return datetime.fromisoformat(f"{day}T{time_text}").replace(tzinfo=ZoneInfo("America/Chicago")).timestamp()


def parse_local_datetime(time_text, day="2027-03-02"):
    """Return `time_text` on `day` in Chicago as a UTC datetime."""
    return to_utc_datetime(parse_local_time(time_text, day))


def make_quantiles(minutes, relative_width=0.4):
    """Return uniform quantiles with a median of `minutes` and a range of `relative_width` times that."""
    return [minutes * (1 + relative_width * (level - 0.5)) for level in QUANTILE_LEVELS]


def make_update(case_id, state, as_of, room="OR 4", **fields):
    """Return a `CaseUpdate`. `as_of`, and `fields` whose names end in `_at` or `_start`, are timestamps."""
    times = {
        name: to_utc_datetime(value)
        for name, value in fields.items()
        if name.endswith(("_at", "_start")) and isinstance(value, float | int) and not isinstance(value, bool)
    }
    return CaseUpdate(
        case_id=case_id, site="main", room=room, state=state, as_of=to_utc_datetime(as_of), **fields | times
    )


def make_waiting_update(case_id, scheduled_start, minutes, as_of=None, **fields):
    as_of = as_of or scheduled_start - 12 * 60 * MINUTE
    return make_update(
        case_id,
        "waiting",
        as_of,
        scheduled_start=scheduled_start,
        booked_at=as_of,
        quantiles=make_quantiles(minutes),
        **fields,
    )


def make_running_updates(case_id, start, until, expected_end, vitals_until=None, **fields):
    """Return an update for each minute from `start` to `until`, each with a median end of `expected_end`."""
    return [
        make_update(
            case_id,
            "running",
            timestamp,
            started_at=start,
            quantiles=make_quantiles(max((expected_end - timestamp) / MINUTE, 3)),
            last_vitals_at=vitals_until and min(timestamp, vitals_until),
            **fields,
        )
        for timestamp in range(int(start), int(until) + 1, 60)
    ]


def make_finished_update(case_id, start, stop, as_of=None, **fields):
    return make_update(case_id, "finished", as_of or stop, started_at=start, ended_at=stop, **fields)


def make_action(action, time_text, **fields):
    return RoomAction(site="main", as_of=parse_local_datetime(time_text), action=action, **fields)


def make_site_engine(messages=(), site=SITE, room_model=None, site_name="main", **options):
    """Return an engine with the reassignment advisor that has accepted `messages`."""
    engine = SiteEngine(site_name, site, room_model or RoomModel(), advisor_factory=ReassignmentAdvisor, **options)
    for message in messages:
        engine.accept_message(message)
    return engine


def run_site_engine(messages, until, site=SITE, room_model=None, **options):
    """Return the outputs of a new engine up to the timestamp `until`."""
    return make_site_engine(messages, site, room_model, **options).advance_to(until)


def format_transitions(alerts):
    """Return each alert's state and its local time as HH:MM."""
    return [(alert.state, f"{SITE.to_local_datetime(alert.as_of.timestamp()):%H:%M}") for alert in alerts]


def make_afternoon_updates(rooms=("OR 4",), until="13:30", procedure="LAP CHOLE"):
    """Yield a case that starts at noon and a waiting case for each room. Each room ends a minute after the previous
    one.
    """
    for index, room in enumerate(rooms):
        fields = {"room": room, "procedure": procedure, "service": "General"}
        yield from make_running_updates(
            f"a{index}",
            parse_local_time("12:00"),
            parse_local_time(until),
            parse_local_time("14:00") + index * 60,
            **fields,
        )
        yield make_waiting_update(f"b{index}", parse_local_time("13:30"), 120, **fields)


def get_alert_transitions(outputs, alert_type):
    """Return the state and timestamp of each alert of `alert_type`."""
    return [(alert.state, alert.as_of.timestamp()) for alert in outputs.alerts if alert.type == alert_type]
