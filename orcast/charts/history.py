"""Finished cases, for training and evaluation."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b

from orcast.charts.case_id_reuse import find_encounter_boundaries
from orcast.charts.chart import END_OF_TIME, Chart, normalize_name
from orcast.charts.state_intervals import build_blank_booking
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import HOUR, MINUTE
from orcast.schemas.records import SPANS, CaseRecord, Record, Span

_MAX_EMERGENCE_HOURS = 12  # a later stop is assumed to have the wrong date


@dataclass(frozen=True, slots=True)
class PastCase:
    """A finished case.

    Attributes:
        chart: All records of the case.
        booking: The booking that was valid when the case started.
        start: The span's start, in seconds since the epoch.
        stop: The span's stop, in seconds since the epoch.
        milestones: The final, corrected time of each milestone.
        patient: A grouping key for splits: from the patient key, or else from the case id.
    """

    chart: Chart
    booking: CaseRecord
    start: float
    stop: float
    milestones: dict[str, float]
    patient: str

    @property
    def minutes(self) -> float:
        return (self.stop - self.start) / MINUTE


@dataclass(frozen=True, slots=True)
class History:
    """The finished cases of a data set.

    Attributes:
        span: The milestones that define a case's duration.
        cases: The usable cases, in order of start.
        exclusion_counts: The number of excluded cases, by reason.
        unstarted_charts: Excluded charts that have no start.
        unfinished_charts: Excluded charts that have a start but no usable duration.
    """

    span: Span
    cases: list[PastCase]
    exclusion_counts: Counter[str]
    unstarted_charts: list[Chart] = field(default_factory=list)
    unfinished_charts: list[Chart] = field(default_factory=list)

    @classmethod
    def from_charts(cls, charts: Iterable[Chart], span: Span | None = None) -> "History":
        """Select the usable cases from `charts`.

        Args:
            charts: The charts of all cases.
            span: The span to measure. The default is anaesthesia, unless over twice as many cases have room times.
        """
        charts_with_times = [(chart, _get_final_milestone_times(chart)) for chart in charts]
        if span is None:
            span = _infer_span([times for _, times in charts_with_times])
        history = cls(span, [], Counter())
        for chart, times in charts_with_times:
            final_booking = chart.get_booking(END_OF_TIME)
            reason = _find_exclusion_reason(times, span, is_cancelled=bool(final_booking and final_booking.cancelled))
            if not reason and find_encounter_boundaries(chart, span):
                reason = "id used for more than one case"
            if reason:
                history.exclusion_counts[reason] += 1
                if span.start in times:
                    history.unfinished_charts.append(chart)
                else:
                    history.unstarted_charts.append(chart)
                continue
            start = times[span.start]
            patient = (
                f"patient {final_booking.patient_key}"
                if final_booking and final_booking.patient_key
                else f"case {chart.case_id}"
            )
            booking = get_booking_at_start(chart, span)
            history.cases.append(PastCase(chart, booking, start, times[span.stop], times, patient))
        history.cases.sort(key=lambda case: (case.start, case.chart.case_id))
        return history

    def exclude_latest(self, fraction: float) -> "History":
        """Return the history without its latest `fraction` of cases and all other cases of their patients."""
        return self.exclude_cases(self.cases[round(len(self.cases) * (1 - fraction)) :])

    def exclude_cases(self, latest_cases: list[PastCase]) -> "History":
        """Return the history before `latest_cases` started, without any case of their patients."""
        if not latest_cases:
            return self
        patients = {case.patient for case in latest_cases}
        cutoff = latest_cases[0].start
        unstarted = [chart for chart in self.unstarted_charts if chart.last_documented_time < cutoff]
        unfinished = [chart for chart in self.unfinished_charts if chart.last_documented_time < cutoff]
        cases = [case for case in self.cases if case.patient not in patients]
        return History(self.span, cases, self.exclusion_counts, unstarted, unfinished)


def get_booking_at_start(chart: Chart, span: Span) -> CaseRecord:
    """Return the booking valid at the case's start. Later versions may leak intraoperative information."""
    start = chart.get_milestones(END_OF_TIME).get(span.start)
    if start is None:
        booking = chart.get_booking(END_OF_TIME)
    else:
        first_documented_time = min(
            entry.documented_time for entry in chart.get_state_entries() if entry.name == span.start
        )
        booking = chart.get_booking(start.occurred_time) or chart.get_booking(first_documented_time)
    return booking or build_blank_booking(chart.case_id)


def compute_actual_minutes(chart: Chart, span: Span) -> float | None:
    """Return the case's duration, or None if its final start and stop do not give a valid one."""
    times = {name: time for name, time in _get_final_milestone_times(chart).items() if name in (span.start, span.stop)}
    if _find_exclusion_reason(times, span, is_cancelled=False) or find_encounter_boundaries(chart, span):
        return None
    return (times[span.stop] - times[span.start]) / MINUTE


def filter_bookings_and_boundaries(records: Iterable[Record], span: Span) -> Iterator[Record]:
    """Yield the `records` that are bookings, starts or stops, plus each case's first record to preserve case order."""
    seen_case_ids: set[str] = set()
    boundary_ids: set[tuple[str, str | None]] = set()
    other_events: list[Record] = []
    for record in records:
        is_boundary = record.kind == "event" and normalize_name(record.name) in (span.start, span.stop)
        if is_boundary:
            boundary_ids.add((record.case_id, record.id))
        if is_boundary or record.kind == "case" or record.case_id not in seen_case_ids:
            seen_case_ids.add(record.case_id)
            yield record
        elif record.kind == "event" and record.id:
            other_events.append(record)
    # An event that shares the id of a start or stop retracts or renames it.
    yield from (event for event in other_events if (event.case_id, event.id) in boundary_ids)


def _get_final_milestone_times(chart: Chart) -> dict[str, float]:
    return {name: entry.occurred_time for name, entry in chart.get_milestones(END_OF_TIME).items()}


def _infer_span(times_by_case: list[dict[str, float]]) -> Span:
    def count_complete_cases(span: Span) -> int:
        return sum(span.start in times and span.stop in times for times in times_by_case)

    if count_complete_cases(SPANS["room"]) > 2 * count_complete_cases(SPANS["anaesthesia"]):
        return SPANS["room"]
    return SPANS["anaesthesia"]


def _find_exclusion_reason(times: dict[str, float], span: Span, *, is_cancelled: bool) -> str | None:
    if span.start not in times:
        return "cancelled" if is_cancelled else f"no {span.start}"
    if span.stop not in times:
        return f"no {span.stop}"
    start = times[span.start]
    stop = times[span.stop]
    if stop <= start:
        return f"{span.stop} not after {span.start}"
    if stop - start > MAX_CASE_MINUTES * MINUTE:
        return f"longer than {MAX_CASE_MINUTES // 60} hours"
    if times.get("procedure_finish", math.inf) < times.get("procedure_start", -math.inf):
        return "procedure_finish before procedure_start"
    if stop - times.get("procedure_finish", stop) > _MAX_EMERGENCE_HOURS * HOUR:
        return f"{span.stop} more than {_MAX_EMERGENCE_HOURS} hours after procedure_finish"
    return None


def assign_fold(patient: str, fold_count: int, seed: int) -> int:
    """Return the fold of `patient`, from a hash that is independent of all other patients."""
    digest = blake2b(f"{seed}:{fold_count}:{patient}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) % fold_count
