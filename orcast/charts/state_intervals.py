"""Splits a case's timeline at each state change and each correction."""

import math
from dataclasses import dataclass
from itertools import pairwise

from orcast.charts.case_id_reuse import EncounterBoundary
from orcast.charts.chart import Chart, ChartEntry
from orcast.charts.recovery import NO_RECOVERY_TIMES, RecoveryTimes, find_recovery_times, list_recovery_entries
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.schemas.forecasts import CaseState, StartIssue
from orcast.schemas.records import CaseRecord, Span


@dataclass(frozen=True, slots=True)
class StateInterval:
    """An interval [`since`, `until`) in which the state is constant and the chart is append-only.

    The network can therefore process it incrementally. `start` and `stop` are the case's times as known in the
    interval.
    """

    since: float
    until: float
    state: CaseState
    booking: CaseRecord
    start: float | None
    stop: float | None
    recovery_times: RecoveryTimes = NO_RECOVERY_TIMES
    # Set only by `reconcile_intervals`: why `start` is an estimate, and the boundary of a later encounter.
    start_issue: StartIssue | None = None
    encounter_boundary: EncounterBoundary | None = None


def build_blank_booking(case_id: str) -> CaseRecord:
    return CaseRecord(case_id=case_id, documented_at=to_utc_datetime(0))


def build_state_intervals(chart: Chart, span: Span) -> list[StateInterval]:
    """Return the state intervals of `chart` in order. The last one extends to infinity."""
    boundary_times = chart.revision_times | {entry.documented_time for entry in list_recovery_entries(chart)}
    seen_names = set()
    for entry in chart.get_state_entries():
        if entry.booking or entry.name in (span.start, span.stop) or entry.name in seen_names:
            boundary_times.add(entry.documented_time)
        if entry.name == span.start:
            boundary_times.add(max(entry.documented_time, _compute_abandonment_time(entry)))
        seen_names.add(entry.name)
    return [
        _build_interval(chart, span, since, until) for since, until in pairwise([*sorted(boundary_times), math.inf])
    ]


def _compute_abandonment_time(start: ChartEntry) -> float:
    return min(start.occurred_time, start.documented_time) + MAX_CASE_MINUTES * MINUTE


def _build_interval(chart: Chart, span: Span, since: float, until: float) -> StateInterval:
    booking = chart.get_booking(since)
    milestones = chart.get_milestones(since)
    start = milestones[span.start].occurred_time if span.start in milestones else None
    stop = milestones[span.stop].occurred_time if span.stop in milestones else None
    state: CaseState
    if stop is not None:
        state = "finished"
    elif start is not None:
        state = "running" if since < _compute_abandonment_time(milestones[span.start]) else "abandoned"
    elif booking is None:
        state = "withdrawn"
    else:
        state = "cancelled" if booking.cancelled else "waiting"
    booking = booking or build_blank_booking(chart.case_id)
    return StateInterval(since, until, state, booking, start, stop, find_recovery_times(chart, since))
