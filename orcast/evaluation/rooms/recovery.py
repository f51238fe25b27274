"""Scores recovery-room forecasts: the arrivals from 30 to 90 minutes ahead, and the occupancy an hour ahead."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE
from orcast.engine.rooms.case_status import CaseStatus
from orcast.evaluation.scores import ReportModel
from orcast.schemas.recovery import RecoveryForecast

_WINDOW_SECONDS = (30 * MINUTE, 90 * MINUTE)


class RecoverySample(NamedTuple):
    """A forecast made on the hour, and each unfinished case's end by the schedule plus its room's delay."""

    forecast: RecoveryForecast
    shifted_end_times: Sequence[float]


class OccupancyScores(ReportModel):
    """Root mean squared errors in patients. The baseline assumes that the current occupancy persists."""

    error: float
    unchanged_error: float
    coverage: float


class RecoveryScores(ReportModel):
    """Root mean squared errors in arrivals, over `hours` site-hours. `occupancy` is None without recovery times."""

    hours: int
    mean_arrivals: float
    mean_forecast: float
    error: float
    shifted_schedule_error: float
    occupancy: OccupancyScores | None


def score_recovery(samples: Sequence[RecoverySample], cases: Iterable[tuple[str, CaseStatus]]) -> RecoveryScores | None:
    """Score `samples` against the final status of `cases`, which are paired with their site. None if there are none."""
    if not samples:
        return None
    stop_times = defaultdict(list)
    stays = defaultdict(list)
    for site, case in cases:
        if case.stop_time is not None and not case.bypasses_recovery:
            stop_times[site].append(case.stop_time)
        if case.recovery_in_time is not None and case.recovery_out_time is not None:
            stays[site].append((case.recovery_in_time, case.recovery_out_time))

    arrival_rows = []
    occupancy_rows = []
    for forecast, shifted_end_times in samples:
        now = forecast.as_of.timestamp()
        _, second, third, *_ = forecast.intervals
        arrival_rows.append(
            (
                _count_in_window(stop_times[forecast.site], now),
                second.expected_arrivals + third.expected_arrivals,
                _count_in_window(shifted_end_times, now),
            )
        )
        if second.expected_occupancy is not None and stays[forecast.site]:
            current_count, later_count = (
                sum(in_time <= timestamp < out_time for in_time, out_time in stays[forecast.site])
                for timestamp in (now, second.end.timestamp())
            )
            is_covered = (second.occupancy_low or 0) <= later_count <= (second.occupancy_high or 0)
            occupancy_rows.append((later_count, second.expected_occupancy, current_count, is_covered))
    actual, expected, shifted = np.transpose(arrival_rows)
    return RecoveryScores(
        hours=len(samples),
        mean_arrivals=round(float(actual.mean()), 2),
        mean_forecast=round(float(expected.mean()), 2),
        error=_compute_rmse(expected, actual),
        shifted_schedule_error=_compute_rmse(shifted, actual),
        occupancy=_score_occupancy(np.transpose(occupancy_rows)) if occupancy_rows else None,
    )


def _count_in_window(times: Sequence[float], now: float) -> int:
    start_seconds, end_seconds = _WINDOW_SECONDS
    return sum(start_seconds <= timestamp - now < end_seconds for timestamp in times)


def _score_occupancy(columns: FloatArray) -> OccupancyScores:
    actual, expected, current, is_covered = columns
    return OccupancyScores(
        error=_compute_rmse(expected, actual),
        unchanged_error=_compute_rmse(current, actual),
        coverage=round(float(is_covered.mean()), 3),
    )


def _compute_rmse(forecasts: FloatArray, actual: FloatArray) -> float:
    return round(float(np.sqrt(np.mean((forecasts - actual) ** 2))), 3)
