"""Helpers for case engine tests."""

from orcast.engine.cases.engine import CaseEngine
from tests.builders import SITES, make_booking, make_event, to_timestamp

BOOKING = make_booking(procedure="Laparoscopic cholecystectomy", scheduled_minutes=120, room="OR 4")
START_EVENT = make_event("anaesthesia_start", 0)


def make_case_engine(model, *records, **options):
    """Return an engine that has accepted `records`."""
    engine = CaseEngine(model, SITES, **options)
    for record in records:
        engine.accept_record(record)
    return engine


def compute_forecast(model, minute, *records):
    """Return the only forecast at `minute` after noon."""
    timestamp = to_timestamp(minute)
    [forecast] = make_case_engine(model, *records, now=timestamp - 1).advance_to(timestamp).forecasts
    return forecast
