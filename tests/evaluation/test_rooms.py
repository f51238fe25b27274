"""The report's section on rooms: the queries, the overrun counts and the verdict."""

from datetime import time

import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import to_utc_datetime
from orcast.evaluation.report.verdicts import build_room_verdict
from orcast.evaluation.rooms.hourly_scores import compute_hourly_scores
from orcast.evaluation.rooms.overruns import ShiftEndOutcome, score_shift_overruns
from orcast.evaluation.rooms.queries import build_room_queries
from orcast.evaluation.settings import EvaluationSettings
from orcast.schemas.records import CaseRecord, EventRecord
from tests.site_builders import SITE, parse_local_time


def build_queries(*, is_booked_ahead):
    records = []
    for case_id, start, stop in (("a", "08:30", "09:30"), ("b", "10:15", "11:30"), ("c", "13:30", "14:30")):
        booked_at = to_utc_datetime(parse_local_time("06:00" if is_booked_ahead else start))
        records.append(
            CaseRecord(case_id=case_id, site="main", room="1", scheduled_minutes=50, documented_at=booked_at)
        )
        for name, local_time in (("anaesthesia_start", start), ("anaesthesia_stop", stop)):
            timestamp = to_utc_datetime(parse_local_time(local_time))
            records.append(EventRecord(case_id=case_id, name=name, occurred_at=timestamp, documented_at=timestamp))
    return build_room_queries(History.from_charts(build_charts(records).values()), {"main": SITE})


@pytest.mark.parametrize(
    ("is_booked_ahead", "expected"),
    [(True, {9: 330, 10: 270, 11: 210, 12: 150, 13: 90, 14: 30}), (False, {9: 150, 11: 30, 14: 30})],
)
def test_long_gap_ends_day_only_without_waiting_cases(is_booked_ahead, expected):
    queries = build_queries(is_booked_ahead=is_booked_ahead)

    assert {query.features.hour: query.remaining_minutes for query in queries} == expected


def test_features_describe_room_between_cases():
    assert build_queries(is_booked_ahead=True)[1].features == (10, 1, False, 30, 0, 1, 2, 100)


def test_missing_forecast_is_scored_as_zero_remaining_minutes():
    scores = compute_hourly_scores(build_queries(is_booked_ahead=True), samples=[], lightgbm_quantiles=None)
    assert (scores.missing_forecast_count, scores.model.crps, scores.model.coverage.value) == (6, 180, 0)
    assert [(day.forecasts, day.model) for day in scores.days] == [(6, 180)]


@pytest.fixture
def shift_scores():
    rooms = [(120, True, False), (30, False, True), (60, True, None), (0, True, False), (0, False, False)]
    outcomes = [ShiftEndOutcome("main", time(15), *room) for room in rooms]
    [scores] = score_shift_overruns(outcomes, EvaluationSettings(relief_share=0.5))
    return scores


def test_overruns_are_counted_by_room(shift_scores):
    assert (shift_scores.room_day_count, shift_scores.overrun_count, shift_scores.overtime_hours) == (5, 3, 3.5)
    assert shift_scores.has_too_few_overruns


def test_model_flags_are_scored_against_overruns(shift_scores):
    scores = shift_scores.model

    assert (scores.true_positives, scores.false_negatives, scores.false_positives) == (2, 1, 1)
    assert (scores.detected_overtime_hours, scores.hours_avoided) == (3, 1.5)


def test_schedule_baseline_does_not_flag_unscheduled_room(shift_scores):
    scores = shift_scores.shifted_schedule

    assert (scores.true_positives, scores.false_negatives) == (1, 2)


def make_interval(value):
    return value and {"value": value, "low": value - 0.03, "high": value + 0.03}


@pytest.mark.parametrize(
    ("schedule_ratio", "lightgbm_ratio", "coverage", "fixed_hour_error", "room_days", "grade"),
    [
        (0.8, 1.0, 0.8, 30, 100, "good"),
        (None, 1.0, 0.8, None, 100, "good"),
        (None, None, 0.8, None, 100, "fair"),
        (0.99, 1.0, 0.8, 30, 100, "fair"),
        (0.8, 1.1, 0.8, 30, 100, "fair"),
        (0.8, 1.0, 0.9, 30, 100, "fair"),
        (0.8, 1.0, 0.8, 44, 100, "fair"),
        (1.2, 1.0, 0.8, 44, 100, "poor"),
        (0.8, 1.0, 0.7, 30, 100, "poor"),
        (0.8, 1.0, 0.8, 30, 29, "unproven"),
    ],
)
def test_room_grade_follows_confidence_intervals(
    schedule_ratio, lightgbm_ratio, coverage, fixed_hour_error, room_days, grade
):
    hourly = {
        "room_days": room_days,
        "model": {"error": 50, "coverage": make_interval(coverage)},
        "against_schedule": schedule_ratio
        and {"ratio": make_interval(schedule_ratio), "model": 50, "shifted_schedule": 60},
        "model_over_lightgbm": make_interval(lightgbm_ratio),
    }
    end_of_day = fixed_hour_error and {"hour": "13:00:00", "error": fixed_hour_error, "shifted_schedule_error": 37}
    assert build_room_verdict({"hourly": hourly, "end_of_day": end_of_day, "shifts": []}).grade == grade
