"""Selects cases by date."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import TYPE_CHECKING

from orcast.common.arguments import parse_date
from orcast.common.errors import OrcastError

if TYPE_CHECKING:
    from orcast.charts.chart import Chart
    from orcast.config.sites import Site


@dataclass(frozen=True)
class DateRange:
    """A range of dates, inclusive at both ends."""

    first: date = date.min
    last: date = date.max

    @classmethod
    def from_bounds(cls, first: str | date | None, last: str | date | None) -> DateRange:
        """Parse the bounds `first` and `last`, where None is unbounded. Raise `OrcastError` if they are reversed."""
        date_range = cls(
            date.min if first is None else parse_date(first), date.max if last is None else parse_date(last)
        )
        if date_range.first > date_range.last:
            raise OrcastError(f"the first day, {date_range.first}, is after the last, {date_range.last}")
        return date_range

    def expand_bounds(self, margin_days: int) -> DateRange:
        """Return the range extended by `margin_days` at each end, clamped to `date.min` and `date.max`."""
        margin = timedelta(days=margin_days)
        first = max(self.first, date.min + margin) - margin
        last = min(self.last, date.max - margin) + margin
        return DateRange(first, last)

    def contains_case(self, chart: Chart, sites: Mapping[str, Site]) -> bool:
        """Return whether the case's working day is in the range.

        The day is that of its first milestone, or else of its scheduled start, or else of its last record. It is the
        UTC date if `sites` lacks the case's site.
        """
        from orcast.charts.chart import END_OF_TIME
        from orcast.common.time import to_utc_datetime

        booking = chart.get_booking(END_OF_TIME)
        if milestones := chart.get_milestones(END_OF_TIME):
            timestamp = min(entry.occurred_time for entry in milestones.values())
        elif booking and booking.scheduled_start:
            timestamp = booking.scheduled_start.timestamp()
        else:
            timestamp = chart.last_documented_time
        site = sites.get(booking.site) if booking else None
        day = site.get_working_day(timestamp) if site else to_utc_datetime(timestamp).date()
        return self.first <= day <= self.last

    def __str__(self) -> str:
        since = "" if self.first == date.min else f" from {self.first}"
        until = "" if self.last == date.max else f" up to {self.last}"
        return since + until


ALL_DATES = DateRange()
