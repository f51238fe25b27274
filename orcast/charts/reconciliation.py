"""Repairs missing or implausible start and stop times, so that every running case has a forecast.

Training uses `build_state_intervals`. The engine uses `reconcile_intervals`, which is identical for a consistent chart.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from orcast.charts.case_id_reuse import find_encounter_boundaries
from orcast.charts.chart import CLOCK_TOLERANCE_SECONDS, Chart, ChartEntry
from orcast.charts.state_intervals import StateInterval, build_state_intervals
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.schemas.forecasts import StartIssue
from orcast.schemas.records import SPANS, EventRecord, Span

# An uncorroborated start that is documented this late is assumed to have a date or AM/PM error.
_MAX_DOCUMENTATION_DELAY_SECONDS = 12 * HOUR
# The typical offset of each early milestone. For `_LATE_MILESTONES`, the offset is the booked duration.
_SECONDS_AFTER_START = {"room_in": 0, "anaesthesia_start": 0, "intubation": 10 * MINUTE, "procedure_start": 25 * MINUTE}
_LATE_MILESTONES = ("closing", "procedure_finish", "extubation")
_DEFAULT_CASE_MINUTES = 90
# How long to wait for a missing start, after a milestone that accompanies it or that follows it.
_START_DUE_TIMEOUT_SECONDS = 45 * MINUTE
_START_PASSED_TIMEOUT_SECONDS = 10 * MINUTE
_STOP_MILESTONES = [span.stop for span in SPANS.values()]


def reconcile_intervals(chart: Chart, span: Span) -> list[StateInterval]:
    """Return the repaired state intervals of all encounters in `chart`, in order. The last extends to infinity."""
    reconciled = [
        reconciled_interval
        for interval in build_state_intervals(chart, span)
        for reconciled_interval in _reconcile_interval(chart, interval, span)
    ]
    for boundary in find_encounter_boundaries(chart, span):
        encounter_chart = boundary.extract_chart(chart)
        later_intervals = [
            replace(reconciled_interval, encounter_boundary=boundary)
            for interval in build_state_intervals(encounter_chart, span)
            for reconciled_interval in _reconcile_interval(encounter_chart, interval, span)
        ]
        reconciled = _clip_intervals(reconciled, -math.inf, boundary.documented_from) + _clip_intervals(
            later_intervals, boundary.documented_from, math.inf
        )
    return reconciled


def reconcile_chart(chart: Chart, interval: StateInterval, span: Span) -> Chart:
    """Return the chart from which to forecast `interval`: that of its encounter, with the repaired start time."""
    if interval.encounter_boundary:
        chart = interval.encounter_boundary.extract_chart(chart)
    if interval.start_issue and interval.start is not None:
        chart = chart.filter_entries(lambda entry: entry.name != span.start)
        start_time = to_utc_datetime(interval.start)
        chart.add_record(
            EventRecord(case_id=chart.case_id, name=span.start, occurred_at=start_time, documented_at=start_time)
        )
    return chart


def _clip_intervals(intervals: list[StateInterval], since: float, until: float) -> list[StateInterval]:
    overlapping = (interval for interval in intervals if max(interval.since, since) < min(interval.until, until))
    return [
        replace(interval, since=max(interval.since, since), until=min(interval.until, until))
        for interval in overlapping
    ]


def _reconcile_interval(chart: Chart, interval: StateInterval, span: Span) -> list[StateInterval]:
    if interval.start is None and interval.stop is None:
        return _reconcile_missing_start(chart, interval)
    milestones = chart.get_milestones(interval.since)
    start_entry = milestones.get(span.start)
    start_issue = _find_start_issue(start_entry, milestones, interval)
    start_time = interval.start
    if start_issue:
        start_time = _estimate_start_time(
            _find_start_evidence(chart, interval, interval.since), interval, implausible_start=start_entry
        )
    if interval.stop is not None:
        stop = milestones[span.stop]
        stop_time = stop.documented_time if _is_in_future(stop) else stop.occurred_time
        return [
            interval
            if (start_time, stop_time) == (interval.start, interval.stop)
            else replace(interval, start=start_time, stop=stop_time)
        ]
    if start_issue and start_time is not None:
        return _build_running_intervals(start_time, replace(interval, start_issue=start_issue))
    return [interval]


def _find_start_issue(
    start: ChartEntry | None, milestones: dict[str, ChartEntry], interval: StateInterval
) -> StartIssue | None:
    if start is None:
        return "no_start"
    if _is_in_future(start):
        return "start_in_future"
    if not _is_documented_late(start):
        return None
    # A whole case may be documented on the next day, in which case its other times agree with the start.
    other_times = [entry.occurred_time for entry in milestones.values() if entry is not start]
    if interval.booking.scheduled_start:
        other_times.append(interval.booking.scheduled_start.timestamp())
    is_corroborated = any(
        abs(other - start.occurred_time) < _MAX_DOCUMENTATION_DELAY_SECONDS / 2 for other in other_times
    )
    return None if is_corroborated else "start_long_ago"


def _is_in_future(entry: ChartEntry) -> bool:
    return entry.occurred_time > entry.documented_time + CLOCK_TOLERANCE_SECONDS


def _is_documented_late(entry: ChartEntry) -> bool:
    return entry.occurred_time < entry.documented_time - _MAX_DOCUMENTATION_DELAY_SECONDS


def _reconcile_missing_start(chart: Chart, interval: StateInterval) -> list[StateInterval]:
    """Treat a case with no start as running from when other milestones imply a start, until either span's stop."""
    evidence = _find_start_evidence(chart, interval, math.nextafter(interval.until, -math.inf))
    if interval.state == "cancelled":
        evidence = [milestone for milestone in evidence if milestone.name != "room_in"]
    if not evidence:
        return [interval]
    stop = next((entry for entry in _iter_valid_milestones(chart, interval) if entry.name in _STOP_MILESTONES), None)
    running_until = max(stop.documented_time, evidence[0].documented_time) if stop else math.inf
    running_since = min(
        running_until, *(milestone.documented_time + _get_start_timeout(milestone) for milestone in evidence)
    )
    if running_since >= interval.until:
        return [interval]
    start_time = _estimate_start_time(
        [milestone for milestone in evidence if milestone.documented_time <= running_since], interval
    )
    if start_time is None:
        return [interval]
    intervals = _clip_intervals([interval], -math.inf, running_since)
    intervals += _clip_intervals(
        _build_running_intervals(start_time, replace(interval, start_issue="no_start")), running_since, running_until
    )
    if stop:
        finished_interval = replace(
            interval, state="finished", start=start_time, stop=min(stop.occurred_time, stop.documented_time)
        )
        intervals += _clip_intervals([finished_interval], running_until, math.inf)
    return intervals


def _get_start_timeout(milestone: ChartEntry) -> float:
    return (
        _START_DUE_TIMEOUT_SECONDS if _SECONDS_AFTER_START.get(milestone.name) == 0 else _START_PASSED_TIMEOUT_SECONDS
    )


def _iter_valid_milestones(chart: Chart, interval: StateInterval) -> Iterator[ChartEntry]:
    """Yield the milestones that are valid at some time in `interval`, within which none is corrected."""
    for entry in chart.get_state_entries():
        if (
            not entry.booking
            and entry.documented_time < interval.until
            and entry.is_valid_at(max(entry.documented_time, interval.since))
        ):
            yield entry


def _find_start_evidence(chart: Chart, interval: StateInterval, timestamp: float) -> list[ChartEntry]:
    """Return the plausible milestones, documented by `timestamp`, from which a start time can be estimated."""
    return [
        entry
        for entry in _iter_valid_milestones(chart, interval)
        if entry.documented_time <= timestamp and (entry.name in _SECONDS_AFTER_START or entry.name in _LATE_MILESTONES)
        if not _is_documented_late(entry)
    ]


def _estimate_start_time(
    evidence: list[ChartEntry], interval: StateInterval, implausible_start: ChartEntry | None = None
) -> float | None:
    """Estimate the start from the milestone nearest to it, or else use `implausible_start`'s documentation time."""
    case_seconds = (interval.booking.scheduled_minutes or _DEFAULT_CASE_MINUTES) * MINUTE
    candidates = []
    for milestone in evidence:
        delay = _SECONDS_AFTER_START.get(milestone.name, case_seconds)
        candidates.append((delay, min(milestone.occurred_time, milestone.documented_time) - delay))
    if implausible_start:
        candidates.append((_MAX_DOCUMENTATION_DELAY_SECONDS if candidates else 0, implausible_start.documented_time))
    return min(candidates)[1] if candidates else None


def _build_running_intervals(start_time: float, interval: StateInterval) -> list[StateInterval]:
    abandonment_time = start_time + MAX_CASE_MINUTES * MINUTE
    running_interval = replace(interval, state="running", start=start_time)
    return _clip_intervals([running_interval], -math.inf, abandonment_time) + _clip_intervals(
        [replace(running_interval, state="abandoned")], abandonment_time, math.inf
    )
