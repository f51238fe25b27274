"""Records and exports that are dated relative to the real clock, on which `orcast serve` runs."""

import time
from datetime import datetime, timedelta

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.schemas.records import CaseRecord, EventRecord, VitalsRecord

UTC_SETTINGS = '[sites.main]\ntimezone = "UTC"\nshift_ends = ["15:00", "17:00"]\n'
UTC_SITES = {"main": Site(timezone="UTC")}


def get_time_ago(minutes):
    return to_utc_datetime(round(time.time() - minutes * MINUTE))


def make_running_case(case_id="c1", room="OR 1", elapsed_minutes=30):
    start = get_time_ago(elapsed_minutes)
    return [
        CaseRecord(
            case_id=case_id,
            documented_at=start - timedelta(hours=1),
            room=room,
            scheduled_start=start,
            scheduled_minutes=120,
        ),
        EventRecord(case_id=case_id, name="anaesthesia_start", occurred_at=start, documented_at=start),
    ]


def make_frame(minutes_ago, case_id="c1"):
    timestamp = get_time_ago(minutes_ago)
    return VitalsRecord(case_id=case_id, values={"heart_rate": 70}, occurred_at=timestamp, documented_at=timestamp)


def format_schedule(rooms_by_case, days_ahead=1):
    """Return a CSV export that books each case at 10:00, `days_ahead` from today."""
    day = (get_time_ago(0) + timedelta(days=days_ahead)).date()
    rows = [f"{case_id},{room},Knee replacement,{day} 10:00,90\n" for case_id, room in rooms_by_case.items()]
    return "Case ID,Room,Procedure,Scheduled Start,Scheduled Minutes\n" + "".join(rows)


def shift_records(records, offset):
    return [
        record.model_copy(update={name: value + offset for name, value in record if isinstance(value, datetime)})
        for record in records
    ]
