"""An unchanged repeat is no new version, and file readers skip the records that a worker rejects."""

import math

from hypothesis import given
from hypothesis import strategies as st

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.schemas.record_files import write_records
from orcast.sources.records import RecordSource
from tests.builders import SITES, make_booking, make_event, make_vitals, to_timestamp


def describe_versions(records):
    [chart] = build_charts(records).values()
    entries = chart.get_documented_entries(-math.inf, math.inf)
    return [(entry.precedence, entry.superseded_time) for entry in entries], chart.revision_times


def test_repeats_do_not_count_towards_limits():
    repeats = [make_booking(minute, room="OR 1") for minute in range(2_100)]
    repeats += [make_event("room_in", 0, delay_minutes=minute) for minute in range(2_100)]

    [chart] = build_charts([*repeats, make_booking(3_000, room="OR 2")]).values()

    assert len(chart.get_state_entries()) == 3
    assert chart.get_booking(END_OF_TIME).room == "OR 2"


@given(
    st.dictionaries(st.integers(0, 12), st.tuples(st.sampled_from([None, "x"]), st.sampled_from("AB")), min_size=1),
    st.randoms(),
)
def test_latest_booking_applies_in_any_arrival_order(bookings_by_minute, random):
    bookings = [make_booking(minute, id=id, room=room) for minute, (id, room) in sorted(bookings_by_minute.items())]
    events = [
        make_event(name, 0, delay_minutes=minute, id="e", retracted=id is None)
        for minute, (id, name) in sorted(bookings_by_minute.items())
    ]
    shuffled_records = random.sample(2 * (bookings + events), 4 * len(bookings))

    [chart] = build_charts(shuffled_records).values()

    assert describe_versions(shuffled_records) == describe_versions(bookings + events)
    for minute, (_, room) in bookings_by_minute.items():
        assert chart.get_booking(to_timestamp(minute)).room == room


def test_reader_skips_and_counts_rejected_records(tmp_path):
    retractions = [make_vitals({}, 1, case_id=case_id, retracted=True) for case_id in ("c1", "c2")]
    write_records(tmp_path / "export.jsonl", [make_booking(), *retractions])
    messages = []

    charts = RecordSource(tmp_path / "export.jsonl", SITES, messages.append, {}).read_charts()

    assert list(charts) == ["c1"]
    [message] = messages
    assert message.startswith("Skipped 2 records that a worker would reject, first in case c1: id: required")
