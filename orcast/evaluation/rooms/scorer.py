"""Scores room end-time forecasts and overrun alerts over a replay.

A room's day ends when it has no remaining cases and receives none for an hour. The outcome therefore includes add-ons
and swaps that were unknown at forecast time, and excludes an emergency that reopens the room in the evening.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import time, timedelta
from statistics import fmean, median
from typing import NamedTuple

from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.sites import Site
from orcast.engine.multi_site import MultiSiteEngine
from orcast.engine.rooms.case_status import CaseStatus
from orcast.evaluation.rooms.overruns import ShiftEndOutcome
from orcast.evaluation.rooms.queries import QUERY_TIMES
from orcast.evaluation.rooms.recovery import RecoverySample, RecoveryScores, score_recovery
from orcast.evaluation.scores import ReportModel
from orcast.models.rooms.room_days import CompletedCase, compute_day_end
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX, CaseUpdate
from orcast.schemas.rooms import Alert, Room


class EndOfDayScores(ReportModel):
    """Mean absolute errors in minutes, over the rooms that had work at `hour` and were fully scheduled."""

    hour: time
    room_days: int
    error: float
    schedule_error: float
    shifted_schedule_error: float
    coverage: float


class OverrunAlertScores(ReportModel):
    """`precision` is the fraction of alerts followed by an overrun; `raised_again` the fraction that were repeats."""

    raised: int
    per_room_day: float | None
    precision: float
    median_lead_minutes: float
    raised_again: float


class RoomScores(ReportModel):
    """The room scores in report.json. A section is None if the records have nothing to score for it."""

    end_of_day: EndOfDayScores | None
    overrun_alerts: OverrunAlertScores | None
    other_alerts: dict[str, int]
    recovery: RecoveryScores | None


@dataclass(slots=True)
class _TrackedCase:
    """A case's latest status, the time of its assignment to its current room, and its scheduled duration."""

    status: CaseStatus
    assigned_at: float
    scheduled_minutes: float = 0.0

    @property
    def booked_end(self) -> float:
        return self.status.due_time + self.scheduled_minutes * MINUTE


@dataclass(slots=True)
class RoomForecastSample:
    """A room's forecast with two schedule baselines, which are None if the room has an unscheduled case.

    Attributes:
        room: The room message.
        scheduled_end: The scheduled end of its day, in epoch seconds.
        shifted_end: `scheduled_end` plus the current delay.
    """

    room: Room
    scheduled_end: float | None = None
    shifted_end: float | None = None


class _SampleErrors(NamedTuple):
    """One sample's absolute errors in minutes, and whether the 80% interval covered the actual end."""

    forecast: float
    schedule: float
    shifted_schedule: float
    is_covered: bool


class RoomScorer:
    """Runs the site engines on a replay's case updates. Call `add_updates` in time order, then `compute_scores`.

    Args:
        sites: Site settings, by name. Updates for other sites are ignored.
        site_parameters: The model's turnover and delay distributions.
        every_minutes: The engines' tick interval.
        hour: The local time at which end-of-day errors are measured.
        decision_hours: How long before a shift end the overrun decision is made.

    Attributes:
        samples: Every room at `hour`, at each of `QUERY_TIMES`, and at each decision time.
        alerts: Every alert message from the engines.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        site_parameters: RoomModel,
        *,
        every_minutes: int = 1,
        hour: time = time(13),
        decision_hours: int = 1,
    ) -> None:
        self._sites = sites
        self._hour = hour
        self._decision_lead_seconds = decision_hours * HOUR
        self._engines = MultiSiteEngine(
            sites, site_parameters, advisor_factory=ReassignmentAdvisor, every_minutes=every_minutes, emit_rooms=False
        )
        self._tracked_cases: dict[tuple[str, str], _TrackedCase] = {}
        self._cases_by_room: dict[tuple[str, str], list[_TrackedCase]] = defaultdict(list)
        self._next_sample_times: dict[str, float] = {}
        self._last_update_time = -math.inf
        self.samples: list[RoomForecastSample] = []
        self.alerts: list[Alert] = []
        self._recovery_samples: list[RecoverySample] = []

    def add_updates(self, updates: Iterable[CaseUpdate]) -> None:
        """Apply `updates`, sampling the rooms at each sample time that they pass."""
        self.add_cases(
            (update.site, CaseStatus.from_update(update, self._sites.get(update.site))) for update in updates
        )

    def add_cases(self, cases: Iterable[tuple[str, CaseStatus]]) -> None:
        """Apply `cases`, each with its site's name, as `add_updates` does."""
        for site, case_status in cases:
            if site in self._sites:
                self._collect_samples_before(site, case_status.as_of)
                self._engines[site].accept_message(case_status)
                self._track_case(site, case_status)
                self._last_update_time = case_status.as_of

    def _track_case(self, site: str, case_status: CaseStatus) -> None:
        previous = self._tracked_cases.get((site, case_status.case_id))
        tracked = previous or _TrackedCase(case_status, assigned_at=case_status.as_of)
        if previous is None or case_status.room != previous.status.room:
            tracked.assigned_at = case_status.as_of
            self._cases_by_room[site, case_status.room or ""].append(tracked)
        if case_status.booked_minutes:
            tracked.scheduled_minutes = case_status.booked_minutes
        elif case_status.quantiles and not tracked.scheduled_minutes:
            # Without a booked duration, the schedule baseline uses the model's median, so that it is not penalised.
            tracked.scheduled_minutes = case_status.quantiles[MEDIAN_INDEX]
        tracked.status = case_status
        self._tracked_cases[site, case_status.case_id] = tracked

    def _collect_samples_before(self, site_name: str, timestamp: float) -> None:
        """Sample a site's rooms at each of its sample times before `timestamp`."""
        engine = self._engines[site_name]
        if site_name not in self._next_sample_times:
            self._next_sample_times[site_name] = self._find_next_sample_time(site_name, timestamp - 1)
        while (sample_time := self._next_sample_times[site_name]) < timestamp:
            self.alerts += engine.advance_to(sample_time).alerts
            rooms = engine.build_current_rooms()
            self.samples += map(self._build_sample, rooms)
            if rooms and self._sites[site_name].to_local_datetime(sample_time).time() in QUERY_TIMES:
                shifted_end_times = [end for room in rooms for end in self._compute_shifted_end_times(room)]
                forecast = engine.build_recovery_forecast(sample_time)
                self._recovery_samples.append(RecoverySample(forecast, shifted_end_times))
            self._next_sample_times[site_name] = self._find_next_sample_time(site_name, sample_time)

    def _find_next_sample_time(self, site_name: str, timestamp: float) -> float:
        site = self._sites[site_name]
        today = site.to_local_datetime(timestamp).date()
        sample_times = [
            site.to_timestamp(day, query_time)
            for day in (today, today + timedelta(days=1))
            for query_time in (*QUERY_TIMES, self._hour)
        ]
        for room in (None, *site.rooms):
            sample_times += [
                end - self._decision_lead_seconds
                for end in site.get_shift_ends_between(room, timestamp, timestamp + DAY)
            ]
        return min(sample_time for sample_time in sample_times if sample_time > timestamp)

    def _build_sample(self, room: Room) -> RoomForecastSample:
        now = room.as_of.timestamp()
        room_cases = [self._tracked_cases[room.site, room_case.case_id] for room_case in room.cases]
        if not room_cases or any(tracked.status.scheduled_start is None for tracked in room_cases):
            return RoomForecastSample(room)
        scheduled_end = max(tracked.booked_end for tracked in room_cases)
        shifted_end = scheduled_end + self._compute_delay(room, room_cases[0], now)
        return RoomForecastSample(room, max(scheduled_end, now), max(shifted_end, now))

    def _compute_shifted_end_times(self, room: Room) -> list[float]:
        """Return the booked end plus the room's delay, for each of its cases that will go to the recovery room."""
        room_cases = [self._tracked_cases[room.site, room_case.case_id] for room_case in room.cases]
        delay = self._compute_delay(room, room_cases[0], room.as_of.timestamp()) if room_cases else 0.0
        return [tracked.booked_end + delay for tracked in room_cases if not tracked.status.bypasses_recovery]

    def _compute_delay(self, room: Room, first_case: _TrackedCase, now: float) -> float:
        """Return the room's delay in seconds.

        For a running case it is the larger of the start delay and the time past the booked end. Between cases it is the
        larger of the previous case's end delay and the time past the next case's scheduled start.
        """
        if first_case.status.state == "running":
            return max(first_case.status.effective_start - first_case.status.due_time, now - first_case.booked_end)
        finished_cases = [
            tracked
            for tracked in self._find_started_cases(room.site, room.room, now)
            if tracked.status.stop_time and tracked.status.scheduled_start
        ]
        last_case = max(finished_cases, key=lambda tracked: tracked.status.effective_start, default=None)
        last_delay = (
            last_case.status.stop_time - last_case.booked_end if last_case and last_case.status.stop_time else 0.0
        )
        return max(last_delay, now - first_case.status.due_time)

    def _find_started_cases(self, site: str, room: str, timestamp: float) -> list[_TrackedCase]:
        """Return the cases started in `room` on the working day of `timestamp`, or carried over from the day before."""
        day_end_time = self._sites[site].get_day_end(timestamp)

        def is_in_working_day(case_status: CaseStatus) -> bool:
            last_activity_time = case_status.stop_time or case_status.effective_start
            return case_status.effective_start < day_end_time and last_activity_time > day_end_time - DAY

        started_cases = (
            tracked
            for tracked in self._cases_by_room[site, room]
            if tracked.status.room == room and tracked.status.start_time
        )
        return [tracked for tracked in started_cases if is_in_working_day(tracked.status)]

    def find_day_end(self, site: str, room: str, timestamp: float) -> float | None:
        """Return the end of the room's day after `timestamp`, or None if a stop is missing or the records end first."""
        finished_cases = [
            CompletedCase(tracked.assigned_at, tracked.status.effective_start, _get_valid_stop_time(tracked.status))
            for tracked in self._find_started_cases(site, room, timestamp)
        ]
        end = compute_day_end(finished_cases, timestamp)
        if end == math.inf:
            return None
        if self._last_update_time < self._sites[site].get_day_end(timestamp):
            waiting_cases = (
                tracked.status for tracked in self._cases_by_room[site, room] if tracked.status.state == "waiting"
            )
            if any(
                case_status.room == room and abs(case_status.due_time - timestamp) < DAY / 2
                for case_status in waiting_cases
            ):
                return None
        return end

    def compute_scores(self) -> RoomScores:
        """Advance the engines to the last update, and score the samples and alerts."""
        if self._tracked_cases:
            self.alerts += self._engines.advance_to(self._last_update_time).alerts
        raised_alerts = [alert for alert in self.alerts if alert.state == "raised"]
        return RoomScores(
            end_of_day=self._score_end_of_day(),
            overrun_alerts=self._score_overrun_alerts(
                [alert for alert in raised_alerts if alert.type == "shift_overrun"]
            ),
            other_alerts=Counter(alert.type for alert in raised_alerts if alert.type != "shift_overrun"),
            recovery=score_recovery(
                self._recovery_samples, ((site, tracked.status) for (site, _), tracked in self._tracked_cases.items())
            ),
        )

    def iter_shift_end_outcomes(self) -> Iterator[ShiftEndOutcome]:
        """Yield each room that had work `decision_hours` before a shift end and was expected to open before it."""
        for sample in self.samples:
            room = sample.room
            now = room.as_of.timestamp()
            shift_end = now + self._decision_lead_seconds
            overrun = next(
                (candidate for candidate in room.overruns if candidate.shift_end.timestamp() == shift_end), None
            )
            opens_later = room.state == "waiting" and room.cases[0].expected_start.timestamp() >= shift_end
            if overrun is None or opens_later or (end := self.find_day_end(room.site, room.room, now)) is None:
                continue
            yield ShiftEndOutcome(
                site=room.site,
                shift_end=self._sites[room.site].to_local_datetime(shift_end).time(),
                overtime_minutes=max(end - shift_end, 0.0) / MINUTE,
                is_flagged_by_model=overrun.flag,
                is_flagged_by_schedule=None if sample.shifted_end is None else sample.shifted_end > shift_end,
            )

    def _score_end_of_day(self) -> EndOfDayScores | None:
        rows = [errors for sample in self.samples if (errors := self._compute_sample_errors(sample))]
        if not rows:
            return None
        return EndOfDayScores(
            hour=self._hour,
            room_days=len(rows),
            error=round(fmean(row.forecast for row in rows), 1),
            schedule_error=round(fmean(row.schedule for row in rows), 1),
            shifted_schedule_error=round(fmean(row.shifted_schedule for row in rows), 1),
            coverage=round(fmean(row.is_covered for row in rows), 3),
        )

    def _compute_sample_errors(self, sample: RoomForecastSample) -> _SampleErrors | None:
        room = sample.room
        now = room.as_of.timestamp()
        site = self._sites[room.site]
        if (
            sample.scheduled_end is None
            or sample.shifted_end is None
            or now != site.to_timestamp(site.to_local_datetime(now).date(), self._hour)
        ):
            return None
        end = self.find_day_end(room.site, room.room, now)
        if end is None:
            return None
        forecast_ends = [now + minutes * MINUTE for minutes in room.remaining_quantiles]
        return _SampleErrors(
            forecast=abs(forecast_ends[MEDIAN_INDEX] - end) / MINUTE,
            schedule=abs(sample.scheduled_end - end) / MINUTE,
            shifted_schedule=abs(sample.shifted_end - end) / MINUTE,
            is_covered=forecast_ends[P10_INDEX] <= end <= forecast_ends[P90_INDEX],
        )

    def _score_overrun_alerts(self, raised_alerts: Sequence[Alert]) -> OverrunAlertScores | None:
        true_positive_flags = []
        lead_minutes = []
        for alert in raised_alerts:
            shift_end = (alert.shift_end or alert.as_of).timestamp()
            lead_minutes.append((shift_end - alert.as_of.timestamp()) / MINUTE)
            if (end := self._find_actual_end(alert)) is not None:
                true_positive_flags.append(end > shift_end)
        if not true_positive_flags:
            return None
        room_day_count = self._count_room_days()
        distinct_subjects = {(alert.site, alert.room or alert.case_id, alert.shift_end) for alert in raised_alerts}
        return OverrunAlertScores(
            raised=len(raised_alerts),
            per_room_day=round(len(raised_alerts) / room_day_count, 2) if room_day_count else None,
            precision=round(fmean(true_positive_flags), 3),
            median_lead_minutes=median(lead_minutes),
            raised_again=round(1 - len(distinct_subjects) / len(raised_alerts), 3),
        )

    def _find_actual_end(self, alert: Alert) -> float | None:
        """Return the actual end time of the alert's room, or of its case if it has no room."""
        if alert.room:
            return self.find_day_end(alert.site, alert.room, alert.as_of.timestamp())
        return self._tracked_cases[alert.site, alert.case_id or ""].status.stop_time

    def _count_room_days(self) -> int:
        room_day_keys = set()
        for (site, _), tracked in self._tracked_cases.items():
            if tracked.status.room and tracked.status.start_time:
                room_day_keys.add(
                    (site, tracked.status.room, self._sites[site].get_working_day(tracked.status.effective_start))
                )
        return len(room_day_keys)


def _get_valid_stop_time(case_status: CaseStatus) -> float:
    """Return the stop time, or infinity if it is missing or precedes the start."""
    return math.inf if case_status.stop_time is None or case_status.has_stop_before_start else case_status.stop_time
