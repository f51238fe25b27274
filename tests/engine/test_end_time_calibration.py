"""Calibration of room end times, at a synthetic site whose rooms have different working hours."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.stats import lognorm

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.models.rooms.calibration import BIN_COUNT, COMPONENT_COUNT, CalibrationTerm
from orcast.models.rooms.calibration_fitting import CalibrationExample, CalibrationObjective
from orcast.models.rooms.day_start import DayStartEstimator
from orcast.models.rooms.room_model import RoomModel
from orcast.schemas.forecasts import P10_INDEX, P90_INDEX, QUANTILE_LEVELS
from orcast.schemas.records import CaseRecord, EventRecord
from tests.site_builders import (
    SITE,
    make_action,
    make_finished_update,
    make_running_updates,
    make_site_engine,
    make_update,
    make_waiting_update,
    parse_local_time,
    run_site_engine,
)

LAST_STARTS = {"OR 4": time(14, 45), "OR 5": time(11, 45)}
DURATION_QUANTILES = tuple(lognorm.ppf(QUANTILE_LEVELS, 0.5, scale=60).tolist())
FINISHED_MORNING_CASE = make_finished_update("a", parse_local_time("07:30"), parse_local_time("09:00"))


def generate_records(day_count, *, is_booked):
    """Fill each room until its last start. The records are in UTC, and span a daylight saving change."""
    rng = np.random.default_rng(0)
    for offset in range(day_count):
        day = date(2026, 10, 1) + timedelta(days=offset)
        for room, last_start in LAST_STARTS.items():
            scheduled_start = SITE.to_timestamp(day, time(7, 30))
            start = scheduled_start + rng.normal(0, 5) * MINUTE
            while start < SITE.to_timestamp(day, last_start):
                case_id = f"{room} {start}"
                stop = start + rng.lognormal(np.log(60), 0.5) * MINUTE
                yield CaseRecord(
                    case_id=case_id,
                    room=room,
                    documented_at=to_utc_datetime(scheduled_start - DAY if is_booked else start),
                    scheduled_start=to_utc_datetime(scheduled_start) if is_booked else None,
                )
                for name, timestamp in (("anaesthesia_start", start), ("anaesthesia_stop", stop)):
                    event_time = to_utc_datetime(timestamp)
                    yield EventRecord(case_id=case_id, name=name, occurred_at=event_time, documented_at=event_time)
                start = stop + rng.uniform(20, 40) * MINUTE
                scheduled_start += 10 * MINUTE


def fit_room_model(day_count, *, is_booked):
    """Fit a model, and return it after a JSON round trip."""
    history = History.from_charts(build_charts(generate_records(day_count, is_booked=is_booked)).values())
    room_model = RoomModel.fit(history, {case.chart.case_id: DURATION_QUANTILES for case in history.cases})
    return RoomModel.model_validate_json(room_model.model_dump_json())


@pytest.fixture(scope="module")
def booked_model():
    return fit_room_model(50, is_booked=True)


@pytest.fixture(scope="module")
def unbooked_model():
    return fit_room_model(50, is_booked=False)


def make_first_case(room="OR 4", **fields):
    return make_update(
        "a",
        "running",
        parse_local_time("08:00"),
        room,
        started_at=parse_local_time("07:30"),
        quantiles=DURATION_QUANTILES,
        **fields,
    )


def make_waiting_cases(case_count, as_of, first_start):
    return [
        make_update(
            f"w{index}",
            "waiting",
            parse_local_time(as_of),
            scheduled_start=parse_local_time(first_start) + index,
            quantiles=DURATION_QUANTILES,
        )
        for index in range(case_count)
    ]


def make_schedule(waiting_count):
    return [
        make_first_case(scheduled_start=parse_local_time("07:30")),
        *make_waiting_cases(waiting_count, "06:00", "07:40"),
    ]


def forecast_room(messages, time_text, room_model):
    return run_site_engine(messages, parse_local_time(time_text), room_model=room_model, every_minutes=5).rooms[-1]


def get_end_interval(room):
    return [room.as_of.timestamp() + room.remaining_quantiles[index] * MINUTE for index in (P10_INDEX, P90_INDEX)]


def test_calibration_extends_short_schedule_to_typical_end(booked_model):
    uncalibrated_model = booked_model.model_copy(update={"booked_calibrator": None})

    uncalibrated = forecast_room(make_schedule(3), "08:00", uncalibrated_model)
    calibrated = forecast_room(make_schedule(3), "08:00", booked_model)

    assert uncalibrated.expected_end.timestamp() < parse_local_time("14:15")
    assert parse_local_time("14:30") < calibrated.expected_end.timestamp() < parse_local_time("16:00")


def test_last_case_end_matches_calibrated_room_end(booked_model):
    room = forecast_room(make_schedule(3), "08:00", booked_model)

    assert abs(room.expected_end - room.cases[-1].expected_end) < timedelta(minutes=10)


def test_forecast_is_stable_before_schedule_starts(booked_model):
    cases = make_waiting_cases(2, "05:00", "13:00")

    early, later = (forecast_room(cases, time_text, booked_model) for time_text in ("05:00", "11:00"))

    assert early.cases[0].expected_start.timestamp() == pytest.approx(parse_local_time("13:00"), abs=5 * MINUTE)
    assert abs(early.expected_end - later.expected_end) < timedelta(minutes=2)


@pytest.mark.parametrize(("room_name", "typical_end"), [("OR 4", "15:10"), ("OR 5", "12:10")])
def test_unbooked_room_ends_at_its_typical_time(unbooked_model, room_name, typical_end):
    room = forecast_room([make_first_case(room_name)], "08:00", unbooked_model)

    lower, upper = get_end_interval(room)
    assert room.expected_end.timestamp() == pytest.approx(parse_local_time(typical_end), abs=25 * MINUTE)
    assert upper - lower < 3 * HOUR
    assert room.listed_quantiles == pytest.approx(DURATION_QUANTILES, rel=0.01)


def test_one_week_of_records_distinguishes_room_hours():
    room_model = fit_room_model(7, is_booked=False)

    short_day, long_day = (forecast_room([make_first_case(name)], "08:00", room_model) for name in ("OR 5", "OR 4"))

    assert (
        parse_local_time("11:00")
        < short_day.expected_end.timestamp()
        < long_day.expected_end.timestamp() - HOUR
        < parse_local_time("15:00")
    )


@pytest.mark.parametrize(("site_name", "room_name"), [("main", "OR 9"), ("annex", "OR 4")])
def test_unseen_location_gets_full_day_with_wider_interval(unbooked_model, site_name, room_name):
    known_lower, known_upper = get_end_interval(forecast_room([make_first_case()], "08:00", unbooked_model))
    engine = make_site_engine([make_first_case(room_name)], room_model=unbooked_model, site_name=site_name)

    room = engine.advance_to(parse_local_time("08:00")).rooms[-1]

    lower, upper = get_end_interval(room)
    assert parse_local_time("11:30") < room.expected_end.timestamp() < parse_local_time("16:00")
    assert upper - lower > known_upper - known_lower


def test_unbooked_records_also_train_booked_calibrator(unbooked_model):
    # The schedule has two cases, although the room's days typically have five.
    room = forecast_room(make_schedule(1), "08:00", unbooked_model)

    assert unbooked_model.booked_calibrator is not None
    assert room.expected_end.timestamp() < parse_local_time("15:00")


def test_booked_records_train_no_unbooked_calibrator(booked_model):
    assert booked_model.unbooked_calibrator is None


def test_unbooked_room_is_in_turnover_after_morning_case(unbooked_model):
    room = forecast_room([FINISHED_MORNING_CASE], "09:20", unbooked_model)

    assert (room.state, room.cases) == ("turnover", [])
    assert room.expected_end.timestamp() > parse_local_time("14:00")


def test_unbooked_room_is_done_after_long_gap(unbooked_model):
    assert forecast_room([FINISHED_MORNING_CASE], "11:00", unbooked_model).state == "done"


def test_unbooked_room_is_done_after_case_past_typical_end(unbooked_model):
    last_case = [
        *make_running_updates("z", parse_local_time("15:55"), parse_local_time("15:59"), parse_local_time("16:00")),
        make_finished_update("z", parse_local_time("15:55"), parse_local_time("16:00")),
    ]

    assert forecast_room([FINISHED_MORNING_CASE, *last_case], "16:05", unbooked_model).state == "done"


def test_closed_unbooked_room_expects_no_add_on(unbooked_model):
    closure = make_action("closed", "09:10", room="OR 4")

    assert forecast_room([FINISHED_MORNING_CASE, closure], "09:20", unbooked_model).state == "closed"


def test_overrun_alert_stays_open_between_cases_in_unbooked_room(unbooked_model):
    updates = [
        *make_running_updates("a", parse_local_time("12:50"), parse_local_time("13:09"), parse_local_time("13:10")),
        make_finished_update("a", parse_local_time("12:50"), parse_local_time("13:10")),
    ]
    site = SITE.model_copy(update={"shift_ends": (time(14),)})

    alerts = run_site_engine(updates, parse_local_time("13:30"), site, unbooked_model).alerts

    assert [alert.state for alert in alerts if alert.type == "shift_overrun"] == ["raised"]


def test_calibration_preserves_narrow_forecast_of_last_case(booked_model):
    updates = make_running_updates(
        "a",
        parse_local_time("14:00"),
        parse_local_time("15:00"),
        parse_local_time("15:12"),
        scheduled_start=parse_local_time("14:00"),
    )

    lower, upper = get_end_interval(forecast_room(updates, "15:00", booked_model))

    assert parse_local_time("15:09") < lower < upper < parse_local_time("15:25")


@settings(max_examples=25)
@given(st.integers(0, 23), st.floats(3, 1500), st.lists(st.floats(10, 600), max_size=5), st.booleans())
def test_room_never_ends_before_its_cases(booked_model, unbooked_model, hour, remaining_minutes, durations, is_booked):
    now = parse_local_time("00:00") + hour * HOUR
    updates = make_running_updates("a", now, now, now + remaining_minutes * MINUTE)
    updates += [
        make_waiting_update(f"w{index}", now + index, minutes, as_of=now) for index, minutes in enumerate(durations)
    ]

    [room] = run_site_engine(updates, now, room_model=booked_model if is_booked else unbooked_model).rooms

    times = [value for case in room.cases for value in (case.expected_start, case.expected_end)]
    assert times == sorted(times)
    assert times[-1] <= room.expected_end + timedelta(seconds=1)
    assert room.remaining_quantiles == sorted(room.remaining_quantiles)
    assert np.all(np.array(room.listed_quantiles) <= np.array(room.remaining_quantiles) + 0.01)


@pytest.mark.parametrize("zone", ["America/Chicago", "Europe/Berlin", "Asia/Kolkata", "Pacific/Auckland"])
def test_day_start_is_estimated_across_daylight_saving_changes(zone):
    rng = np.random.default_rng(1)
    days = [date(2026, 7, 1) + timedelta(days=offset) for offset in range(300)]
    day_starts = [datetime.combine(day, time(7, 45), ZoneInfo(zone)).timestamp() for day in days]
    delays = np.where(rng.random(len(days)) < 0.25, rng.uniform(0, 9 * HOUR, len(days)), 0)
    estimator = DayStartEstimator(day_starts + delays + rng.normal(0, 8 * MINUTE, len(days)))

    estimates = np.array([estimator.estimate_day_start(day_start + 6 * HOUR) for day_start in day_starts])
    reference = datetime.fromtimestamp(estimator.select_reference_day_start(), ZoneInfo(zone))

    assert np.mean(np.abs(estimates - day_starts) < 10 * MINUTE) > 0.95
    assert [estimator.compute_weekday(estimate) for estimate in estimates] == [day.weekday() for day in days]
    assert time(7, 35) < reference.time() < time(7, 55)


def test_objective_gradient_matches_finite_differences():
    rng = np.random.default_rng(2)
    log_probabilities = np.log(rng.dirichlet(np.ones(BIN_COUNT), (6, COMPONENT_COUNT))).astype(np.float32)
    terms = [CalibrationTerm("always"), CalibrationTerm("hour", [0.5])]
    objective = CalibrationObjective(
        [
            CalibrationExample(terms, row, 60 * index, index * HOUR, weight_hours=5)
            for index, row in enumerate(log_probabilities)
        ]
    )
    parameters = rng.normal(0, 0.2, objective.shape).ravel()

    _, gradient = objective.compute_loss(parameters)

    expected = approx_fprime(parameters, lambda point: objective.compute_loss(point)[0], 1e-3)
    assert gradient == pytest.approx(expected, abs=0.1)
