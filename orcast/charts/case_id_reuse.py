"""Splits a chart into encounters when its case id is reused, for another day's case or a return to the room."""

from typing import NamedTuple

from orcast.charts.chart import Chart, ChartEntry
from orcast.common.time import HOUR
from orcast.schemas.records import OPENING_MILESTONES, CaseRecord, Span

# An opening milestone this long after a stop starts a new encounter. An earlier one may be a documentation error.
_MIN_GAP_AFTER_STOP_SECONDS = 6 * HOUR
# The corresponding gap after a start that has no documented stop.
_MIN_GAP_AFTER_START_SECONDS = 18 * HOUR


class EncounterBoundary(NamedTuple):
    """The start of a new encounter: records documented from `documented_from` that occurred after `occurred_after`."""

    documented_from: float
    occurred_after: float

    def extract_chart(self, chart: Chart) -> Chart:
        """Return the part of `chart` for this and later encounters, with the booking valid at `documented_from`."""

        def is_in_encounter(entry: ChartEntry) -> bool:
            if entry.documented_time < self.documented_from:
                return initial_booking is not None and entry.booking is initial_booking
            return entry.occurred_time > self.occurred_after

        initial_booking = chart.get_booking(self.documented_from)
        return chart.filter_entries(is_in_encounter, frames_after=self.documented_from)


def find_encounter_boundaries(chart: Chart, span: Span) -> list[EncounterBoundary]:
    """Return the boundary of each encounter after the first, in order. Each depends only on earlier records."""
    boundaries = []
    encounter = _EncounterTracker()
    for entry in chart.get_state_entries():
        if not entry.is_valid_at(entry.documented_time):
            continue
        boundary = encounter.find_boundary(entry, span)
        if boundary is not None:
            boundaries.append(EncounterBoundary(entry.documented_time, boundary))
            encounter = _EncounterTracker(encounter.booking)
        encounter.add_entry(entry, span)
    return boundaries


class _EncounterTracker:
    """The current encounter's booking, start and stop, updated in documentation order."""

    def __init__(self, booking: CaseRecord | None = None) -> None:
        self.booking = booking
        self._start: ChartEntry | None = None
        self._stop: ChartEntry | None = None

    def add_entry(self, entry: ChartEntry, span: Span) -> None:
        if entry.booking:
            self.booking = entry.booking
        elif entry.name == span.start:
            self._start = entry
        elif entry.name == span.stop:
            self._stop = entry

    def find_boundary(self, entry: ChartEntry, span: Span) -> float | None:
        """Return a time that separates the two encounters' events if `entry` starts a new encounter, else None."""
        start = self._start
        if self._stop and self._stop.is_valid_at(entry.documented_time):
            stop_time = _clamp_occurred_time(self._stop)
            return stop_time if self._is_new_encounter_after_stop(entry, self._stop, span) else None
        if (
            start
            and entry.name == span.start
            and _clamp_occurred_time(entry) > start.documented_time + _MIN_GAP_AFTER_START_SECONDS
        ):
            return _clamp_occurred_time(entry) - _MIN_GAP_AFTER_STOP_SECONDS
        return None

    def _is_new_encounter_after_stop(self, entry: ChartEntry, stop: ChartEntry, span: Span) -> bool:
        if booking := entry.booking:
            scheduled_start = booking.scheduled_start
            is_start_unchanged = self.booking is not None and scheduled_start == self.booking.scheduled_start
            if scheduled_start is None or is_start_unchanged or booking.cancelled:
                return False
            return scheduled_start.timestamp() > stop.documented_time + _MIN_GAP_AFTER_STOP_SECONDS
        if entry.name not in OPENING_MILESTONES:
            return False
        # A second start that is not a correction begins a new encounter regardless of the gap.
        is_second_start = (
            entry.name == span.start and self._start is not None and self._start.is_valid_at(entry.documented_time)
        )
        return _clamp_occurred_time(entry) > stop.documented_time + (
            0 if is_second_start else _MIN_GAP_AFTER_STOP_SECONDS
        )


def _clamp_occurred_time(entry: ChartEntry) -> float:
    """Return the occurred time of `entry`, capped at its documentation time in case the sender's clock is ahead."""
    return min(entry.occurred_time, entry.documented_time)
