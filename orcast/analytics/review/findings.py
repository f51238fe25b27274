"""Booking biases by procedure, and the review's recommendations, ranked by the hours per week at stake.

The field names of the named tuples are keys of review.json.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from statistics import fmean, median
from typing import NamedTuple

from orcast.analytics.review.cases import BookedCase, PerformedCase, RoomDay
from orcast.analytics.review.estimators import SampleEstimate, estimate_mean, is_significant
from orcast.analytics.review.metrics import (
    MINUTES_PER_HOUR,
    ON_TIME_GRACE_MINUTES,
    Observation,
    compute_duration_minutes,
)
from orcast.analytics.review.staffing import StaffingRecommendation
from orcast.common.time import HOUR
from orcast.presentation.text import build_natural_sort_key, format_room_label

# A smaller sample is unreliable, and a rare procedure could identify a patient.
MIN_CASES_PER_PROCEDURE = 5
_MAX_LISTED_PROCEDURES = 15

_MIN_OBSERVATIONS = 10
_MIN_FIRST_CASES_PER_ROOM = 3
_MAX_LATE_ROOM_ON_TIME_FRACTION = 0.25
_MIN_HOURS_PER_WEEK = 0.05
_MAX_NAMED_PROCEDURES = 3
_MAX_NAMED_ROOMS = 2
# A room that finishes less than this before its shift end could not have taken another room's case.
_MIN_SLACK_SECONDS = HOUR


class BookingBias(NamedTuple):
    """The systematic error in one procedure's booked durations.

    Attributes:
        procedure: The procedure's name.
        booked_minutes: The mean booked duration.
        mean_minutes: The mean actual duration.
        median_minutes: The median actual duration.
        bias: The mean of actual minus booked minutes.
        hours: The bias summed over all the procedure's cases.
    """

    procedure: str
    booked_minutes: float
    mean_minutes: float
    median_minutes: float
    bias: SampleEstimate
    hours: float


def find_booking_biases(cases: Iterable[PerformedCase]) -> list[BookingBias]:
    """Return the procedures in `cases` with a statistically significant bias, largest absolute `hours` first."""
    cases_by_procedure: dict[str, list[PerformedCase]] = defaultdict(list)
    for case in cases:
        if case.procedure.strip() and case.booked_minutes and case.room_out_time:
            cases_by_procedure[" ".join(case.procedure.casefold().split())].append(case)
    rows = [
        row
        for procedure_cases in cases_by_procedure.values()
        if len(procedure_cases) >= MIN_CASES_PER_PROCEDURE and (row := _estimate_booking_bias(procedure_cases))
    ]
    return sorted(rows, key=lambda row: -abs(row.hours))[:_MAX_LISTED_PROCEDURES]


def _estimate_booking_bias(cases: list[PerformedCase]) -> BookingBias | None:
    booked_minutes = [case.booked_minutes or 0 for case in cases]
    actual_minutes = [compute_duration_minutes(case) for case in cases]
    bias = estimate_mean([actual - planned for actual, planned in zip(actual_minutes, booked_minutes, strict=True)])
    if bias is None or not is_significant(bias):
        return None
    hours = bias.value * len(cases) / MINUTES_PER_HOUR
    return BookingBias(
        cases[0].procedure, fmean(booked_minutes), fmean(actual_minutes), median(actual_minutes), bias, hours
    )


class Finding(NamedTuple):
    """A recommended `action`, the `evidence` for it, and an upper bound on the hours that it would save."""

    action: str
    evidence: str
    hours_a_week: float


def rank_findings(
    observations: Sequence[Observation],
    days: Sequence[RoomDay],
    booking_biases: Sequence[BookingBias],
    staffing: StaffingRecommendation,
    week_count: float,
) -> list[Finding]:
    """Return the recommendations for one site, most hours per week first.

    Args:
        observations: The site's metric observations.
        days: Its room-days.
        booking_biases: The result of `find_booking_biases`.
        staffing: The result of `recommend_staffing`.
        week_count: The number of weeks that have cases.
    """

    def select_observations(metric: str) -> list[Observation]:
        return [observation for observation in observations if observation.metric == metric]

    cancelled = [observation.case for observation in select_observations("cancelled") if observation.value]
    candidates = [
        _assess_late_starts(select_observations("first_case_late"), week_count),
        _assess_slow_turnovers(select_observations("turnover"), week_count),
        _assess_load_imbalance(days, week_count),
        _assess_booking_biases(booking_biases, week_count),
        _assess_cancellations(cancelled, len(select_observations("cancelled")), week_count),
        _assess_late_staffing(staffing),
    ]
    material_findings = [finding for finding in candidates if finding and finding.hours_a_week >= _MIN_HOURS_PER_WEEK]
    return sorted(material_findings, key=lambda finding: -finding.hours_a_week)


def describe_late_rooms(observations: Iterable[Observation]) -> list[str]:
    """Return a sentence for each room whose first cases are rarely on time."""
    delays_by_room: dict[str, list[float]] = defaultdict(list)
    for observation in observations:
        if observation.metric == "first_case_late":
            delays_by_room[observation.case.room].append(observation.value)
    sentences = []
    for room in sorted(delays_by_room, key=build_natural_sort_key):
        delays = delays_by_room[room]
        on_time_fraction = fmean(delay <= ON_TIME_GRACE_MINUTES for delay in delays)
        if len(delays) >= _MIN_FIRST_CASES_PER_ROOM and on_time_fraction <= _MAX_LATE_ROOM_ON_TIME_FRACTION:
            sentences.append(
                f"{format_room_label(room)} started {on_time_fraction:.0%} of its {len(delays):,} first cases on time,"
                f" and was usually {median(delays):.0f} minutes late."
            )
    return sentences


def _assess_late_starts(first_cases: Sequence[Observation], week_count: float) -> Finding | None:
    late_cases = [first_case for first_case in first_cases if first_case.value > ON_TIME_GRACE_MINUTES]
    if len(first_cases) < _MIN_OBSERVATIONS or not late_cases:
        return None
    median_delay = median(first_case.value for first_case in late_cases)
    return Finding(
        "Start first cases on time",
        f"{len(late_cases) / len(first_cases):.0%} of first cases were late, usually by {median_delay:.0f} minutes."
        + (
            "".join(f" {sentence}" for sentence in describe_late_rooms(first_cases)[:_MAX_NAMED_ROOMS])
            or _describe_worst_room((first_case.case, first_case.value) for first_case in late_cases)
        ),
        sum(first_case.value for first_case in late_cases) / MINUTES_PER_HOUR / week_count,
    )


def _assess_slow_turnovers(turnovers: Sequence[Observation], week_count: float) -> Finding | None:
    if len(turnovers) < _MIN_OBSERVATIONS:
        return None
    median_turnover = median(turnover.value for turnover in turnovers)
    # Half of all turnovers always exceed the median, so only those well above it count.
    slow_threshold = 1.5 * median_turnover
    excess = [
        (turnover.case, turnover.value - slow_threshold) for turnover in turnovers if turnover.value > slow_threshold
    ]
    if not excess:
        return None
    return Finding(
        "Shorten the slowest turnovers",
        f"The usual turnover took {median_turnover:.0f} minutes,"
        f" but {len(excess) / len(turnovers):.0%} took over {slow_threshold:.0f}." + _describe_worst_room(excess),
        sum(minutes for _, minutes in excess) / MINUTES_PER_HOUR / week_count,
    )


def _assess_load_imbalance(days: Iterable[RoomDay], week_count: float) -> Finding | None:
    overtime_seconds: dict[date, float] = defaultdict(float)
    slack_seconds: dict[date, float] = defaultdict(float)
    for day in days:
        if day.staffed_hours and day.shift_end and day.last_room_out_time:
            overtime_seconds[day.day] += max(day.last_room_out_time - day.shift_end, 0)
            early_finish_seconds = day.staffed_hours.end - day.last_room_out_time
            slack_seconds[day.day] += early_finish_seconds if early_finish_seconds >= _MIN_SLACK_SECONDS else 0
    movable_seconds = [min(overtime_seconds[day], slack_seconds[day]) for day in overtime_seconds]
    imbalanced_day_count = sum(seconds > 0 for seconds in movable_seconds)
    if not imbalanced_day_count:
        return None
    return Finding(
        "Even out the lists between rooms",
        f"On {imbalanced_day_count:,} of {len(movable_seconds):,} days, one room ran past its shift while another had"
        " finished an hour or more early. orcast's plan for the next day suggests such moves.",
        sum(movable_seconds) / HOUR / week_count,
    )


def _assess_booking_biases(booking_biases: Sequence[BookingBias], week_count: float) -> Finding | None:
    # Lengthening a booking makes a schedule realistic, but frees no time.
    long_bookings = [row for row in booking_biases if row.hours < 0]
    if not long_bookings:
        return None
    descriptions = [
        f"{row.procedure} is booked for {row.booked_minutes:.0f} minutes and takes {row.mean_minutes:.0f}."
        for row in long_bookings[:_MAX_NAMED_PROCEDURES]
    ]
    hours = -sum(row.hours for row in long_bookings)
    return Finding("Shorten the bookings that are too long", " ".join(descriptions), hours / week_count)


def _assess_cancellations(cancelled: Sequence[BookedCase], booked_count: int, week_count: float) -> Finding | None:
    if booked_count < _MIN_OBSERVATIONS or not cancelled:
        return None
    losses = [(case, case.booked_minutes or 0) for case in cancelled]
    return Finding(
        "Look into cancellations",
        f"{len(cancelled):,} of {booked_count:,} booked cases were cancelled." + _describe_worst_room(losses),
        sum(minutes for _, minutes in losses) / MINUTES_PER_HOUR / week_count,
    )


def _assess_late_staffing(staffing: StaffingRecommendation) -> Finding | None:
    savings = staffing.savings
    if savings is None or savings.against_none_late is None or savings.against_all_late is None:
        return None
    # The site's current staffing is unknown, so report the smaller of the two savings.
    saved_hours = min(savings.against_none_late.value, savings.against_all_late.value)
    return Finding(
        "Match late staffing to each weekday",
        f"On weeks not used to choose them, the numbers below would have saved {saved_hours:.0f} hours' pay a week"
        " against the better of staffing no room late and keeping them all.",
        saved_hours,
    )


def _describe_worst_room(losses: Iterable[tuple[BookedCase, float]]) -> str:
    minutes_by_room: dict[str, float] = defaultdict(float)
    for case, minutes in losses:
        if case.room and minutes:
            minutes_by_room[case.room] += minutes
    if len(minutes_by_room) < 2:
        return ""
    worst_room = max(minutes_by_room, key=minutes_by_room.__getitem__)
    loss_fraction = minutes_by_room[worst_room] / sum(minutes_by_room.values())
    return f" {format_room_label(worst_room)} had the most, {loss_fraction:.0%} of the time lost."
