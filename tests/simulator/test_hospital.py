"""The synthetic hospital's determinism and statistics."""

from collections import Counter, defaultdict
from datetime import date
from hashlib import blake2b
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.schemas.record_files import read_records
from orcast.simulator.hospital import SITES, simulate

SITE = SITES["main"]


@pytest.fixture(scope="module")
def records():
    return list(simulate(1200, 5))


@pytest.fixture(scope="module")
def history(records):
    return History.from_charts(build_charts(record for record in records if record.kind != "vitals").values())


@pytest.fixture(scope="module")
def room_days(history):
    """The cases in order, by room and working day."""
    cases = defaultdict(list)
    for case in history.cases:
        cases[case.booking.room, SITE.get_working_day(case.start)].append(case)
    return cases


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(0, 1000), st.integers(1, 6), st.dates(date(2026, 1, 1), date(2028, 1, 1)))
def test_simulation_yields_requested_cases_in_documentation_order(case_count, seed, room_count, start):
    records = list(simulate(case_count, seed, rooms=room_count, start=start))

    assert len({record.case_id for record in records}) == case_count
    assert all(first.documented_at <= second.documented_at for first, second in pairwise(records))
    assert all(record.occurred_at <= record.documented_at for record in records if record.kind != "case")
    assert SITE.to_local_datetime(records[0].scheduled_start.timestamp()).date() == start


def test_seed_determines_command_output(orcast, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        orcast("simulate", "--cases", 20, "--seed", seed, "--out", tmp_path / name)

    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()
    assert list(read_records(tmp_path / "a")) == list(simulate(20, 1))


def test_records_are_generated_lazily():
    assert len(list(islice(simulate(10**9, 1), 100))) == 100


def test_case_durations_match_frozen_digest(history):
    # Accuracy targets are set on this hospital, so any change to it must be deliberate.
    durations = repr([(case.booking.procedure, case.stop - case.start) for case in history.cases])

    assert blake2b(durations.encode(), digest_size=6).hexdigest() == "f2188e4bc1cb"


def test_mean_duration_is_about_two_hours(history):
    assert 105 < np.mean([case.minutes for case in history.cases]) < 135


def test_booking_error_is_in_published_range(history):
    errors = [
        abs(case.booking.scheduled_minutes - case.minutes) for case in history.cases if case.booking.scheduled_minutes
    ]

    assert 32 < np.mean(errors) < 42


def test_some_bookings_have_no_duration(history):
    assert 0.02 < np.mean([case.booking.scheduled_minutes is None for case in history.cases]) < 0.15


def test_about_half_of_procedure_names_are_new(history):
    known_names = {case.booking.procedure for case in history.cases[:-200]}

    assert 0.4 < np.mean([case.booking.procedure not in known_names for case in history.cases[-200:]]) < 0.7


def test_cases_in_one_room_do_not_overlap(room_days):
    assert all(first.stop < second.start for cases in room_days.values() for first, second in pairwise(cases))


def test_weekday_end_times_spread_across_shift_ends(room_days):
    end_times = [(day, cases[-1].stop) for (_, day), cases in room_days.items() if day.weekday() < 5]

    overruns = [np.greater(end_time, SITE.get_shift_ends_on(None, day)) for day, end_time in end_times]

    first_overrun_rate, second_overrun_rate = np.mean(overruns, axis=0)
    assert 0.5 < first_overrun_rate < 0.85
    assert 0.15 < second_overrun_rate < 0.45


def test_small_case_count_opens_few_rooms():
    history = History.from_charts(build_charts(simulate(12, 1)).values())

    assert len({case.booking.room for case in history.cases}) <= 4


def test_bookings_include_schedule_changes(records, history):
    bookings = [record for record in records if record.kind == "case"]

    room_counts = Counter(case_id for case_id, _ in {(booking.case_id, booking.room) for booking in bookings})

    assert sum(count > 1 for count in room_counts.values()) > 5
    assert sum(booking.urgency != "elective" for booking in bookings) > 60
    assert history.exclusion_counts["cancelled"] > 20


def test_age_attribute_has_mixed_types(records):
    age_types = {type(record.attributes.get("age")) for record in records if record.kind == "case"}

    assert age_types == {float, str, type(None)}


def test_entries_include_documentation_errors(records):
    entries = [record for record in records if record.kind in ("event", "medication")]

    version_counts = Counter((entry.case_id, entry.id) for entry in entries if not entry.retracted)

    assert sum(count > 1 for count in version_counts.values()) > 100
    assert sum(entry.retracted for entry in entries) > 10
    assert sum((entry.documented_at - entry.occurred_at).total_seconds() > 600 for entry in entries) > 500


def test_some_milestones_are_omitted(history):
    assert 0 < history.exclusion_counts["no anaesthesia_stop"] < 10
    assert sum("procedure_finish" not in case.milestones for case in history.cases) > 10


def test_vitals_change_at_extubation(records, history):
    extubation_times = {
        case.chart.case_id: case.milestones["extubation"] for case in history.cases if "extubation" in case.milestones
    }
    before, after = defaultdict(list), defaultdict(list)

    for frame in (record for record in records if record.kind == "vitals" and record.case_id in extubation_times):
        values_by_signal = after if frame.occurred_at.timestamp() > extubation_times[frame.case_id] else before
        for signal, value in frame.values.items():
            values_by_signal[signal].append(value)

    assert np.median(before["bis"]) < 55 < 80 < np.median(after["bis"])
    assert np.median(before["expired_sevoflurane"]) > 1.3 > 0.3 > np.median(after["expired_sevoflurane"])
    assert np.median(before["heart_rate"]) + 10 < np.median(after["heart_rate"])
