"""Fits the parameters of each site and the end-time calibrators."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from orcast.charts.chart import Chart
from orcast.charts.history import History, PastCase
from orcast.common.arrays import FloatArray
from orcast.common.time import HOUR, MINUTE
from orcast.models.rooms import schedule_changes
from orcast.models.rooms.calibration import EndTimeCalibrator
from orcast.models.rooms.calibration_fitting import fit_calibrators
from orcast.models.rooms.day_start import DayStartEstimator
from orcast.models.rooms.recovery import fit_recovery_parameters
from orcast.models.rooms.room_days import build_room_days
from orcast.models.rooms.room_profiles import fit_room_profiles
from orcast.models.rooms.site_parameters import (
    MIN_SAMPLE_COUNT,
    SAME_DAY_SECONDS,
    FittedParameters,
    Quantiles,
    SiteParameters,
    compute_quantiles,
)
from orcast.schemas.forecasts import QUANTILE_LEVELS

# A longer gap between two cases starts a new room-day.
_MAX_SAME_DAY_GAP_SECONDS = 6 * HOUR
# A gap outside this range is a documentation error or idle time.
_MIN_TURNOVER_MINUTES = -60.0
_MAX_TURNOVER_MINUTES = 180.0
# The offsets from the due time at which readiness is estimated.
_DELAY_GRID_MINUTES = np.arange(-360.0, 361.0, 2.0)
_MIN_PAIR_COUNT = 5 * MIN_SAMPLE_COUNT
_MAX_CORRELATION = 0.6
# The pseudo-count that shrinks a group's mean residual towards zero.
_GROUP_PRIOR_CASES = 2


class _CasePair(NamedTuple):
    """Consecutive cases in one room-day."""

    before: PastCase
    after: PastCase


class _Gap(NamedTuple):
    room: str
    minutes: float
    is_next_case_due: bool


class RoomModel(BaseModel):
    """The model components for room forecasts.

    Version 1 has only `sites`, so its forecasts are uncalibrated and an unknown site gets the default parameters.
    Version 3 adds each site's room profiles, estimate reliability and recovery-room stays.

    Attributes:
        sites: The parameters of each training site.
        default_site: The parameters for any other site, copied from the largest one.
        booked_calibrator: The calibrator for days whose cases are booked in advance.
        unbooked_calibrator: The calibrator for days whose cases are unknown until they start.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    version: Literal[1, 2, 3] = 3
    sites: dict[str, SiteParameters] = Field(default_factory=dict)
    default_site: Annotated[SiteParameters, Field(alias="elsewhere")] = SiteParameters()
    booked_calibrator: Annotated[EndTimeCalibrator | None, Field(alias="listed")] = None
    unbooked_calibrator: Annotated[EndTimeCalibrator | None, Field(alias="unlisted")] = None

    def get_site_parameters(self, site: str) -> SiteParameters:
        return self.sites.get(site, self.default_site)

    @classmethod
    def fit(cls, history: History, estimates: Mapping[str, Quantiles]) -> "RoomModel":
        """Fit the parameters and calibrators.

        Args:
            history: The training cases.
            estimates: The out-of-fold duration quantiles in minutes, by case id.
        """
        by_site: dict[str, list[PastCase]] = defaultdict(list)
        for case in history.cases:
            if case.booking.room:
                by_site[case.booking.site].append(case)
        sites = {}
        days = []
        for site, cases in sorted(by_site.items()):
            room_days = _split_room_days(cases)
            day_starts = DayStartEstimator([first.start for first, *_ in room_days])
            parameters = _fit_site_parameters(site, cases, room_days, history.unstarted_charts)
            sites[site] = SiteParameters(
                **parameters,
                day_start=day_starts.select_reference_day_start(),
                room_profiles=fit_room_profiles(cases, day_starts),
                recovery=fit_recovery_parameters(cases),
            )
            days += build_room_days(site, cases, history, estimates, day_starts)
        if not sites:
            return cls()
        largest_site = max(sites, key=lambda site: len(by_site[site]))
        default_site = sites[largest_site].model_copy(
            update={"room_turnover_offsets": {}, "day_start": None, "room_profiles": {}, "recovery": None}
        )
        booked_calibrator, unbooked_calibrator = fit_calibrators(days, sites)
        return cls(
            sites=sites,
            default_site=default_site,
            booked_calibrator=booked_calibrator,
            unbooked_calibrator=unbooked_calibrator,
        )


def _fit_site_parameters(
    site: str, cases: list[PastCase], room_days: schedule_changes.RoomDayCases, unstarted_charts: Sequence[Chart]
) -> FittedParameters:
    pairs = [_CasePair(before, after) for day_cases in room_days for before, after in pairwise(day_cases)]
    parameters = _estimate_turnovers(pairs)
    turnover = parameters.get("turnover", SiteParameters().turnover)
    room_free_times = {after.chart.case_id: before.stop for before, after in pairs}

    first_cases = [first for first, *_ in room_days if first.booking.scheduled_start]
    if delay := _estimate_delay(first_cases, room_free_times, turnover):
        parameters["first_delay"] = delay
    later_cases = [after for _, after in pairs if after.booking.scheduled_start]
    if delay := _estimate_delay(later_cases, room_free_times, turnover):
        parameters["later_delay"] = delay

    unscheduled = [case for case in cases if case.booking.scheduled_start is None and _get_due_time(case) < case.start]
    same_day = [case for case in unscheduled if case.start - _get_due_time(case) < SAME_DAY_SECONDS]
    if delay := _estimate_delay(same_day, room_free_times, turnover):
        parameters["unscheduled_wait"] = delay
    if len(unscheduled) >= MIN_SAMPLE_COUNT:
        parameters["same_day_fraction"] = len(same_day) / len(unscheduled)

    if len(pairs) >= _MIN_PAIR_COUNT:
        parameters["correlation"] = _estimate_correlation(cases, pairs)
    parameters["cancellation_rates"] = schedule_changes.estimate_cancellation_rates(site, cases, unstarted_charts)
    parameters |= schedule_changes.estimate_add_on_parameters(room_days)
    parameters |= schedule_changes.estimate_move_parameters(room_days)
    return parameters


def _split_room_days(cases: Iterable[PastCase]) -> list[list[PastCase]]:
    """Group `cases` by room, splitting at gaps longer than `_MAX_SAME_DAY_GAP_SECONDS`."""
    room_days: list[list[PastCase]] = []
    current_day_by_room: dict[str | None, list[PastCase]] = {}
    for case in cases:
        room = case.booking.room
        if (
            room not in current_day_by_room
            or case.start - current_day_by_room[room][-1].stop > _MAX_SAME_DAY_GAP_SECONDS
        ):
            current_day_by_room[room] = []
            room_days.append(current_day_by_room[room])
        current_day_by_room[room].append(case)
    return room_days


def _estimate_turnovers(pairs: Sequence[_CasePair]) -> FittedParameters:
    """Estimate turnovers, preferring gaps before cases that were already due: other gaps may include idle time."""
    gaps = [gap for gap in map(_measure_gap, pairs) if _MIN_TURNOVER_MINUTES < gap.minutes < _MAX_TURNOVER_MINUTES]
    before_due_cases = [gap for gap in gaps if gap.is_next_case_due]
    if len(before_due_cases) >= MIN_SAMPLE_COUNT:
        gaps = before_due_cases
    if len(gaps) < MIN_SAMPLE_COUNT:
        return {}
    median_minutes = np.median([gap.minutes for gap in gaps])
    excesses = defaultdict(list)
    for gap in gaps:
        excesses[gap.room].append(gap.minutes - median_minutes)
    offsets = {room: _compute_shrunk_median(excesses[room]) for room in sorted(excesses)}
    turnover = compute_quantiles([gap.minutes - offsets[gap.room] for gap in gaps])
    return FittedParameters(turnover=turnover, room_turnover_offsets=offsets)


def _measure_gap(pair: _CasePair) -> _Gap:
    before, after = pair
    # An unscheduled case needs preparation time after it is booked.
    notice_seconds = 0 if after.booking.scheduled_start else HOUR
    minutes = (after.start - before.stop) / MINUTE
    return _Gap(
        after.booking.room or "", minutes, is_next_case_due=_get_due_time(after) <= before.stop - notice_seconds
    )


def _compute_shrunk_median(minutes: Sequence[float]) -> float:
    """Return the median of `minutes`, shrunk towards zero for small samples."""
    return round(float(np.median(minutes)) * len(minutes) / (len(minutes) + MIN_SAMPLE_COUNT), 2)


def _estimate_delay(
    cases: Sequence[PastCase], room_free_times: dict[str, float], turnover: Quantiles
) -> Quantiles | None:
    """Estimate the quantiles of minutes from a case's due time until it is ready, or None with too little data.

    A case starts when both it and its room are ready, so P(started by x) = P(ready by x) P(room ready by x), and
    P(ready by x) is a ratio of counts.
    """
    if len(cases) < MIN_SAMPLE_COUNT:
        return None
    due_times = np.array([_get_due_time(case) for case in cases])
    start_times = np.array([case.start for case in cases])
    free_times = np.array([room_free_times.get(case.chart.case_id, -math.inf) for case in cases])
    minutes_to_start = (start_times - due_times) / MINUTE
    minutes_to_free = (free_times - due_times) / MINUTE

    # At each of `_DELAY_GRID_MINUTES`: the number of cases started, and the expected number of rooms ready.
    started_counts = np.sort(minutes_to_start).searchsorted(_DELAY_GRID_MINUTES, side="right")
    ready_room_counts = np.array(
        [
            np.interp(delay - minutes_to_free, turnover, QUANTILE_LEVELS, left=0, right=1).sum()
            for delay in _DELAY_GRID_MINUTES
        ]
    )
    ready_fractions = np.where(
        ready_room_counts >= MIN_SAMPLE_COUNT / 2, started_counts / np.maximum(ready_room_counts, 1), 0.0
    )
    if ready_fractions[-1] < 0.5:
        return None
    grid_indices = _make_monotonic(ready_fractions).searchsorted(QUANTILE_LEVELS)
    return tuple(_DELAY_GRID_MINUTES.take(grid_indices, mode="clip").tolist())


def _make_monotonic(fractions: FloatArray) -> FloatArray:
    """Return the mean of the upper and lower non-decreasing envelopes of the noisy `fractions`."""
    upper = np.maximum.accumulate(fractions)
    lower = np.minimum.accumulate(fractions[::-1])[::-1]
    return np.asarray((upper + lower) / 2)


def _estimate_correlation(cases: Sequence[PastCase], pairs: Sequence[_CasePair]) -> float:
    """Estimate the correlation between the duration residuals of consecutive cases."""
    residuals = _compute_residuals(cases)
    residual_by_case_id = {case.chart.case_id: residual for case, residual in zip(cases, residuals, strict=True)}
    before = [residual_by_case_id[pair.before.chart.case_id] for pair in pairs]
    after = [residual_by_case_id[pair.after.chart.case_id] for pair in pairs]
    covariance = np.cov(before, after)[0, 1]
    correlation = covariance / (residuals.var() + 1e-9)
    return round(float(np.clip(correlation, 0.0, _MAX_CORRELATION)), 3)


def _compute_residuals(cases: Sequence[PastCase]) -> FloatArray:
    """Return log durations minus the effects of booked minutes, service, surgeon and procedure."""
    residuals = np.log([case.minutes for case in cases])
    log_booked = np.log([case.booking.scheduled_minutes or np.nan for case in cases])
    is_unbooked = np.isnan(log_booked)
    if not is_unbooked.all():
        log_ratios = residuals - log_booked
        residuals = np.where(is_unbooked, residuals - residuals.mean(), log_ratios - np.nanmean(log_ratios))
    for field in ("service", "surgeon", "procedure"):
        names = [getattr(case.booking, field) or "" for case in cases]
        _, group, size = np.unique(names, return_inverse=True, return_counts=True)
        group_means = np.bincount(group, residuals) / (size + _GROUP_PRIOR_CASES)
        residuals = residuals - group_means[group]
    return np.asarray(residuals)


def _get_due_time(case: PastCase) -> float:
    if case.booking.scheduled_start:
        return case.booking.scheduled_start.timestamp()
    return schedule_changes.get_assignment_time(case)
