"""The operating-room performance metrics for any group of cases, and the definitions that reports display."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from orcast.analytics.review import estimators
from orcast.analytics.review.cases import MAX_TURNOVER_MINUTES, BookedCase, PerformedCase, RoomDay, SiteCases
from orcast.common.time import MINUTE

ON_TIME_GRACE_MINUTES = 5
MINUTES_PER_HOUR = 60

MetricName = Literal[
    "first_case_late",
    "turnover",
    "overtime",
    "in_use",
    "in_use_or_turnover",
    "idle",
    "cancelled",
    "over_booking",
    "out_of_hours",
]
KeyT = TypeVar("KeyT", bound=Hashable)


class Observation(NamedTuple):
    """One value of one metric, in minutes or as a fraction. It is grouped by the attributes of `case`."""

    metric: MetricName
    case: BookedCase
    value: float
    weight: float = 1.0


def collect_observations(site_cases: SiteCases, days: Sequence[RoomDay]) -> list[Observation]:
    """Return the observations of every metric, from one site's cases and room-days."""
    observations = [Observation("cancelled", case, 1) for case in site_cases.cancelled]
    for case in site_cases.performed:
        observations.append(Observation("cancelled", case, 0))
        if case.booked_minutes and case.room_out_time:
            observations.append(Observation("over_booking", case, compute_duration_minutes(case) - case.booked_minutes))
    has_shifts = any(day.shift_end for day in days)
    for day in days:
        observations += _iter_day_observations(day)
        if has_shifts:
            out_of_hours_cases = day.cases[len(day.regular_cases) :] if day.shift_end else day.cases
            observations += (
                Observation("out_of_hours", case, compute_duration_minutes(case)) for case in out_of_hours_cases
            )
    return observations


def compute_duration_minutes(case: PerformedCase) -> float:
    return ((case.room_out_time or case.room_in_time) - case.room_in_time) / MINUTE


def _iter_day_observations(day: RoomDay) -> Iterator[Observation]:
    first_case = day.cases[0]
    if first_case.scheduled_start and day.regular_cases:
        yield Observation(
            "first_case_late", first_case, (first_case.room_in_time - first_case.scheduled_start) / MINUTE
        )
    for case, minutes in day.iter_turnovers():
        yield Observation("turnover", case, minutes)
    if day.shift_end and day.last_room_out_time:
        yield Observation("overtime", day.regular_cases[-1], max(day.last_room_out_time - day.shift_end, 0) / MINUTE)
    if staffed_hours := day.staffed_hours:
        longest_case = max(day.cases, key=compute_duration_minutes)
        minutes = (staffed_hours.end - staffed_hours.start) / MINUTE
        case_minutes = day.compute_busy_minutes(staffed_hours, include_turnovers=False)
        case_and_turnover_minutes = day.compute_busy_minutes(staffed_hours, include_turnovers=True)
        yield Observation("in_use", longest_case, case_minutes / minutes, minutes)
        yield Observation("in_use_or_turnover", longest_case, case_and_turnover_minutes / minutes, minutes)
        yield Observation("idle", longest_case, minutes - case_and_turnover_minutes)


def group_observations(
    observations: Iterable[Observation], key: Callable[[BookedCase], KeyT]
) -> dict[KeyT, list[Observation]]:
    groups = defaultdict(list)
    for observation in observations:
        groups[key(observation.case)].append(observation)
    return groups


def compute_metrics(
    observations: Sequence[Observation], *, has_cancellations: bool, has_shifts: bool
) -> dict[str, Any]:
    """Aggregate `observations` into the metrics of review.json.

    Args:
        observations: The observations of one group.
        has_cancellations: Whether the site's records have any cancellation. If not, the export probably omits them, and
            the cancellation rate is None.
        has_shifts: Whether any of the site's room-days has a shift end. If not, the totals in hours are None.
    """
    values: dict[MetricName, list[float]] = defaultdict(list)
    weights: dict[MetricName, list[float]] = defaultdict(list)
    for observation in observations:
        values[observation.metric].append(observation.value)
        weights[observation.metric].append(observation.weight)
    return {
        "cases": values["cancelled"].count(0),
        "utilisation": estimators.estimate_mean_fraction(values["in_use"], weights["in_use"]),
        "adjusted_utilisation": estimators.estimate_mean_fraction(
            values["in_use_or_turnover"], weights["in_use_or_turnover"]
        ),
        "first_cases_on_time": estimators.estimate_proportion(
            [delay_minutes <= ON_TIME_GRACE_MINUTES for delay_minutes in values["first_case_late"]]
        ),
        "turnover": estimators.estimate_median(values["turnover"]),
        "overtime": estimators.estimate_nonnegative_mean(values["overtime"]),
        "idle": estimators.estimate_nonnegative_mean(values["idle"]),
        "cancelled": estimators.estimate_proportion(values["cancelled"]) if has_cancellations else None,
        "booking_error": estimators.estimate_nonnegative_mean([abs(minutes) for minutes in values["over_booking"]]),
        "booking_bias": estimators.estimate_mean(values["over_booking"]),
        "overtime_hours": sum(values["overtime"]) / MINUTES_PER_HOUR if has_shifts else None,
        "idle_hours": sum(values["idle"]) / MINUTES_PER_HOUR if has_shifts else None,
        "out_of_hours_hours": sum(values["out_of_hours"]) / MINUTES_PER_HOUR if has_shifts else None,
        "out_of_hours_cases": len(values["out_of_hours"]) if has_shifts else None,
    }


class MetricColumn(NamedTuple):
    """A metric's display settings. `key` is its key in review.json. Its unit is minutes unless `is_fraction`."""

    key: str
    title: str
    is_fraction: bool
    definition: str

    @property
    def heading(self) -> str:
        return self.title if self.is_fraction else f"{self.title}, min"


METRIC_COLUMNS = (
    MetricColumn(
        "utilisation",
        "Utilisation",
        True,
        "The share of staffed time with a patient in the room. A room is staffed from its opening to the day's first"
        " shift end, or to the end of its staffed hours if that is sooner, on the days when it had a case in those"
        " hours.",
    ),
    MetricColumn(
        "adjusted_utilisation", "With turnovers", True, "Adjusted utilisation: the same, counting turnovers as use."
    ),
    MetricColumn(
        "first_cases_on_time",
        "First cases on time",
        True,
        f"The share of rooms' first patients who were in the room no more than {ON_TIME_GRACE_MINUTES} minutes after"
        " the scheduled start.",
    ),
    MetricColumn(
        "turnover",
        "Turnover",
        False,
        f"The median time from one patient out to the next in, of the gaps from 0 to {MAX_TURNOVER_MINUTES} minutes.",
    ),
    MetricColumn(
        "overtime",
        "Overtime",
        False,
        "The time from the day's first shift end to the end of the room's day, as a mean for each room and day. The day"
        " ends once the room has no case left and gets none within an hour. Later cases are out-of-hours work.",
    ),
    MetricColumn(
        "idle", "Idle", False, "Staffed time with neither a patient nor a turnover, as a mean for each room and day."
    ),
    MetricColumn(
        "cancelled",
        "Cancelled",
        True,
        "The share of booked cases that were cancelled, at any notice. It is unknown if the records show none.",
    ),
    MetricColumn("booking_error", "Bookings off by", False, "The mean gap between booked and actual time, either way."),
    MetricColumn(
        "booking_bias",
        "Longer than booked by",
        False,
        "The mean of actual less booked time. Above zero, cases are booked too short; below zero, too long.",
    ),
)
