"""Recovery-room forecasts, their alert, and the path of recovery times from records to the site engine."""

from random import Random

import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import RecoverySettings
from orcast.models.rooms.recovery import fit_recovery_parameters
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import RecoveryParameters, SiteParameters
from tests.builders import make_booking, make_event, to_timestamp
from tests.engine.builders import BOOKING, START_EVENT, make_case_engine
from tests.site_builders import (
    SITE,
    format_transitions,
    make_finished_update,
    make_quantiles,
    make_running_updates,
    make_site_engine,
    make_waiting_update,
    parse_local_time,
)

NOW = parse_local_time("10:00")
# Stays are uniform from 48 to 72 minutes.
STAYS = RecoveryParameters(stay_minutes=make_quantiles(60), transfer_minutes=0, admission_fraction=1)
ROOM_MODEL = RoomModel(sites={"main": SiteParameters(recovery=STAYS, cancellation_rates=(0.0,) * 7)})


def make_running_case(case_id, expected_end, until=NOW, **fields):
    return make_running_updates(
        case_id, NOW - 10 * MINUTE, until, parse_local_time(expected_end), room=case_id, **fields
    )


def make_admitted_case(case_id, minutes_ago, **fields):
    in_time = NOW - minutes_ago * MINUTE
    return make_finished_update(case_id, in_time - HOUR, in_time, room=case_id, recovery_in_at=in_time, **fields)


def forecast_intervals(messages, bays=None, room_model=ROOM_MODEL, now=NOW):
    site = SITE.model_copy(update={"recovery": RecoverySettings(bays=bays)})
    engine = make_site_engine(messages, site, room_model, emit_rooms=False)
    engine.advance_to(now)
    return engine.build_recovery_forecast(now).intervals


def test_intervals_are_eight_half_hours_on_the_clock():
    intervals = forecast_intervals([], now=parse_local_time("10:47"))

    assert [interval.start.timestamp() for interval in intervals] == [
        NOW + index * 30 * MINUTE for index in range(1, 9)
    ]
    assert intervals[-1].end.timestamp() == parse_local_time("14:30")


def test_running_case_arrives_in_the_half_hour_of_its_end():
    intervals = forecast_intervals(make_running_case("a", "10:45"))

    assert [interval.expected_arrivals for interval in intervals] == [0, 1, 0, 0, 0, 0, 0, 0]


def test_case_ending_on_a_boundary_is_split_between_half_hours():
    intervals = forecast_intervals(make_running_case("a", "11:00"))

    assert [interval.expected_arrivals for interval in intervals[1:3]] == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_each_case_arrives_exactly_once(seed):
    rng = Random(seed)
    rooms = [f"OR {number}" for number in range(rng.randint(1, 6))]
    messages = [update for room in rooms for update in make_running_case(room, f"10:{rng.randint(10, 40)}")]
    messages += (make_waiting_update(f"next {room}", NOW + HOUR, rng.uniform(20, 50), room=room) for room in rooms)

    total = sum(interval.expected_arrivals for interval in forecast_intervals(messages))

    assert total == pytest.approx(2 * len(rooms), abs=0.02 * len(rooms))


def test_case_bound_for_intensive_care_is_not_an_arrival():
    intervals = forecast_intervals(make_running_case("a", "10:45", bypasses_recovery=True))

    assert sum(interval.expected_arrivals for interval in intervals) == 0


@pytest.mark.parametrize(
    ("destination", "expected"),
    [("ICU", True), ("cticu", True), ("PACU bypass", True), ("PACU then ICU", False), ("Ward", False), ("", False)],
)
def test_destination_decides_whether_a_case_bypasses_recovery(destination, expected):
    assert make_booking(attributes={"destination": destination}).bypasses_recovery is expected


def test_site_without_stays_has_no_occupancy():
    intervals = forecast_intervals(make_running_case("a", "10:45"), bays=2, room_model=RoomModel())

    assert {(interval.expected_occupancy, interval.full_probability) for interval in intervals} == {(None, None)}


def test_occupancy_counts_present_and_arriving_patients():
    messages = [
        make_admitted_case("present", 10),
        make_admitted_case("half gone", 30),
        make_admitted_case("gone", 20, recovery_out_at=NOW - MINUTE),
        *make_running_case("arriving", "10:15"),
    ]

    first, *_, last = forecast_intervals(messages, bays=3)

    assert (first.expected_occupancy, first.full_probability) == pytest.approx((2.5, 0.5), abs=0.03)
    assert (first.occupancy_low, first.occupancy_high, last.expected_occupancy) == (2, 3, 0)


def test_alert_is_raised_before_the_bays_fill_and_clears_afterwards():
    stop_time = parse_local_time("10:45")
    messages = [update for case_id in "ab" for update in make_running_case(case_id, "10:45", until=stop_time - MINUTE)]
    messages += (make_finished_update(name, NOW, stop_time, room=name, recovery_in_at=stop_time) for name in "ab")
    site = SITE.model_copy(update={"recovery": RecoverySettings(bays=2)})

    outputs = make_site_engine(messages, site, ROOM_MODEL, emit_rooms=False).advance_to(NOW + 5 * HOUR)

    alerts = [alert for alert in outputs.alerts if alert.type == "recovery_full"]
    assert format_transitions(alerts) == [("raised", "09:50"), ("cleared", "11:30")]
    assert "full by 11:00" in alerts[0].message


def test_recovery_events_after_the_stop_are_published(model):
    engine = make_case_engine(model, BOOKING, START_EVENT, make_event("anaesthesia_stop", 3))
    engine.advance_to(to_timestamp(4))
    engine.accept_record(make_event("recovery_in", 5))
    engine.accept_record(make_event("recovery_out", 50))

    outputs = engine.advance_to(to_timestamp(60))

    times = [(update.recovery_in_at, update.recovery_out_at) for update in outputs.updates]
    assert [tuple(time and time.timestamp() for time in pair) for pair in times] == [
        (to_timestamp(5), None),
        (to_timestamp(5), to_timestamp(50)),
    ]
    assert not outputs.forecasts


def test_stays_are_learned_from_admitted_cases():
    records = []
    for index in range(40):
        times = {"anaesthesia_start": 0, "anaesthesia_stop": 60}
        if index % 4 < 3:
            times |= {"recovery_in": 63, "recovery_out": 153}
        records.append(make_booking(case_id=f"c{index}"))
        records += (make_event(name, 200 * index + minute, case_id=f"c{index}") for name, minute in times.items())
    cases = History.from_charts(build_charts(records).values()).cases

    assert fit_recovery_parameters(cases) == RecoveryParameters(
        stay_minutes=(90,) * 19, transfer_minutes=3, admission_fraction=0.75
    )
    assert fit_recovery_parameters(cases[:20]) is None
