"""Record builders, and a Hypothesis strategy for unordered records with corrections and retractions."""

from datetime import UTC, datetime, time

from hypothesis import strategies as st

from orcast.common.time import to_utc_datetime
from orcast.config.sites import Site
from orcast.schemas.records import CaseRecord, EventRecord, MedicationRecord, VitalsRecord

NOON = datetime(2027, 3, 2, 18, tzinfo=UTC).timestamp()  # in Chicago
SITES = {"main": Site(timezone="America/Chicago", shift_ends=[time(13), time(15)])}


def to_timestamp(minutes):
    """Return the time `minutes` after `NOON`, in seconds since the epoch."""
    return NOON + round(minutes * 60, 3)


def make_booking(minutes=-600, case_id="c1", **fields):
    return CaseRecord(case_id=case_id, documented_at=to_utc_datetime(to_timestamp(minutes)), **fields)


def _build_time_fields(minutes, delay_minutes, case_id):
    return {
        "case_id": case_id,
        "occurred_at": to_utc_datetime(to_timestamp(minutes)),
        "documented_at": to_utc_datetime(to_timestamp(minutes + delay_minutes)),
    }


def make_event(name, minutes, delay_minutes=0, case_id="c1", **fields):
    return EventRecord(name=name, **_build_time_fields(minutes, delay_minutes, case_id), **fields)


def make_medication(name, minutes, delay_minutes=0, case_id="c1", **fields):
    return MedicationRecord(name=name, **_build_time_fields(minutes, delay_minutes, case_id), **fields)


def make_vitals(values, minutes, delay_minutes=0, case_id="c1", **fields):
    return VitalsRecord(values=values, **_build_time_fields(minutes, delay_minutes, case_id), **fields)


# Times are drawn on a coarse grid, so that ties and whole minutes are common.
_minutes = st.integers(-12, 160).map(lambda quarters: quarters / 4)
_case_ids = st.sampled_from(["c1", "c1", "c2"])
_identity_fields = st.sampled_from([{}, {}, {}, {"id": "a"}, {"id": "b"}, {"id": "a", "retracted": True}])
_delays = st.sampled_from([0, 0, 0.25, 1, 7, -2])
_event_names = [
    "anaesthesia_start",
    "procedure_start",
    "closing",
    "procedure_finish",
    "anaesthesia_stop",
    "never_heard_of",
]
_vitals_values = st.dictionaries(
    st.sampled_from(["bis", "heart_rate", "expired_sevoflurane", "odd"]), st.integers(0, 90)
)


def _build_record_strategy(build, *argument_strategies, **field_strategies):
    fields = st.fixed_dictionaries({"minutes": _minutes, "case_id": _case_ids, **field_strategies})
    return st.builds(
        lambda args, keyword_arguments, identity_fields: build(*args, **keyword_arguments, **identity_fields),
        st.tuples(*argument_strategies),
        fields,
        _identity_fields,
    )


_record_strategy = st.one_of(
    _build_record_strategy(make_event, st.sampled_from(_event_names), delay_minutes=_delays),
    _build_record_strategy(
        make_medication,
        st.sampled_from(["sugammadex", "rocuronium", "tea"]),
        delay_minutes=_delays,
        dose=st.sampled_from([None, 50, 200]),
    ),
    _build_record_strategy(make_vitals, _vitals_values, delay_minutes=_delays),
    _build_record_strategy(make_vitals, _vitals_values, delay_minutes=_delays),
    _build_record_strategy(
        make_booking, scheduled_minutes=st.sampled_from([None, 30, 240]), room=st.sampled_from([None, "OR 1", "OR 2"])
    ),
)

unordered_records = st.lists(_record_strategy, min_size=8, max_size=40).map(
    lambda records: [make_event("anaesthesia_start", 0.5, delay_minutes=1), *records]
)
