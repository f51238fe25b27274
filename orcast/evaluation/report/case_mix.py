"""The characteristics of the training and test cases, as in Table 1 of the live-duration paper."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from orcast.charts.history import PastCase


def summarize_case_mix(cases: Sequence[PastCase]) -> dict[str, Any]:
    """Return counts, means and fractions for `cases`. A value is None if no case has the field that it needs."""
    bookings = [case.booking for case in cases]
    procedure_counts = Counter(booking.procedure for booking in bookings if booking.procedure)
    return {
        "cases": len(cases),
        "booked_minutes": _compute_mean(booking.scheduled_minutes or None for booking in bookings),
        "actual_minutes": _compute_mean(case.minutes for case in cases),
        "procedures": len(procedure_counts) or None,
        "single_procedures": list(procedure_counts.values()).count(1) if procedure_counts else None,
        "surgeons": len({booking.surgeon for booking in bookings if booking.surgeon}) or None,
        "rooms": len({(booking.site, booking.room) for booking in bookings if booking.room}) or None,
        "elective": _compute_mean(booking.urgency.casefold() == "elective" for booking in bookings if booking.urgency),
        "last_case": _compute_mean(booking.last_case for booking in bookings),
        "services": dict(Counter(booking.service for booking in bookings if booking.service).most_common()),
    }


def _compute_mean(values: Iterable[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return fmean(known_values) if known_values else None
