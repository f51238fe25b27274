"""Compares a day's published forecasts, alerts, advice and actions with the outcomes. No forecast is recomputed.

The field names of the named tuples, and the dictionary keys, are the keys of review.json and `/api/day`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from statistics import fmean
from typing import Any, Literal, NamedTuple

from orcast.analytics.daily_review.day_log import CaseTimes, DayLog, PublishedForecast
from orcast.common.time import HOUR, MINUTE
from orcast.presentation.pages import to_json_value
from orcast.presentation.svg import LabelledAxis, Plot
from orcast.presentation.text import TextFormatter, build_natural_sort_key
from orcast.schemas.rooms import Alert

# A case after a longer gap is a separate call-out, and is excluded from the day that was being forecast.
_MAX_GAP_SECONDS = 3 * HOUR

_MAX_HOUR_LABELS = 6
# The height of the case bars at the bottom of a plot, as a fraction of the plot's height.
_BAR_HEIGHT_FRACTION = 0.06


class ClockTime(NamedTuple):
    """A time, as `hours` since the day's local midnight for plotting, and as `clock` text for display."""

    hours: float
    clock: str


class ScoredForecast(NamedTuple):
    """A forecast of a room's end time, with its outcome. The last three fields are None if that is unknown.

    Attributes:
        at: When the forecast was published.
        low: The 10th percentile.
        expected: The median.
        high: The 90th percentile.
        ended: The actual end.
        minutes_late: The actual end minus the median.
        inside: Whether the actual end is between `low` and `high`.
    """

    at: ClockTime
    low: ClockTime
    expected: ClockTime
    high: ClockTime
    ended: ClockTime | None
    minutes_late: float | None
    inside: bool | None


class TimelineEvent(NamedTuple):
    """An alert, a recommended move or a coordinator's action, with an action's author or an alert's outcome."""

    at: ClockTime
    kind: Literal["alert", "advice", "cleared", "entry"]
    text: str
    by: str | None = None
    outcome: str | None = None


def format_day_title(day: date) -> str:
    return f"{day:%A} {day.day} {day:%B %Y}"


def build_daily_review(log: DayLog, case_times: Iterable[CaseTimes], chosen_time: time | None = None) -> dict[str, Any]:
    """Build the review of one site's day.

    Args:
        log: The day's published messages.
        case_times: The actual times of the day's cases.
        chosen_time: A local time of the working day, at which each room's forecast is added as `chosen_forecast`.

    Returns:
        The review, in JSON-compatible types.
    """
    builder = _DailyReviewBuilder(log, case_times)
    summary: dict[str, Any] = to_json_value(builder.build_summary())
    if chosen_time is not None:
        day = log.day + timedelta(days=chosen_time < log.site.day_starts)
        timestamp = log.site.to_timestamp(day, chosen_time)
        summary["chosen_time"] = f"{chosen_time:%H:%M}"
        for room in summary["rooms"]:
            published = log.find_forecast(room["room"], timestamp)
            room["chosen_forecast"] = to_json_value(published and builder.score_forecast(published, room["room"]))
    return summary


class _DailyReviewBuilder:
    def __init__(self, log: DayLog, case_times: Iterable[CaseTimes]) -> None:
        self._log = log
        self._formatter = TextFormatter(log.site, log.start_time)
        self._cases: dict[str, list[CaseTimes]] = defaultdict(list)
        for case in sorted(case_times, key=lambda case: case.room_in_time):
            self._cases[case.room].append(case)
        self._unfinished_rooms = {
            room
            for room, cases in self._cases.items()
            if log.has_remaining_work(room, max(case.room_out_time or 0.0 for case in cases))
        }

    def build_summary(self) -> dict[str, Any]:
        events: dict[str | None, list[TimelineEvent]] = defaultdict(list)
        for room, event in sorted(self._iter_events(), key=lambda pair: _build_sort_key(pair[1])):
            events[room].append(event)
        names = {*self._cases, *self._log.forecasts, *filter(None, events)}
        rooms = [self._summarize_room(name, events[name]) for name in sorted(names, key=build_natural_sort_key)]
        scored = [forecast for room in rooms for forecast in room["forecasts"] if forecast.ended]
        return {
            "has_forecasts": bool(self._log.forecasts),
            "mean_error_minutes": fmean(abs(forecast.minutes_late) for forecast in scored) if scored else None,
            "inside_range": fmean(forecast.inside for forecast in scored) if scored else None,
            "happenings": events[None],
            "rooms": rooms,
        }

    def _summarize_room(self, name: str, events: list[TimelineEvent]) -> dict[str, Any]:
        cases = self._cases.get(name, [])
        ends = [case.room_out_time for case in cases if case.room_out_time]
        is_finished = cases and len(ends) == len(cases) and name not in self._unfinished_rooms
        shift_ends = self._log.site.get_shift_ends_between(name, self._log.start_time, self._log.end_time)
        return {
            "room": name,
            "cases": [
                {
                    "entered": self._to_clock_time(case.room_in_time),
                    "left": case.room_out_time and self._to_clock_time(case.room_out_time),
                }
                for case in cases
            ],
            "ended": self._to_clock_time(max(ends)) if is_finished else None,
            "shift_ends": [self._to_clock_time(end) for end in shift_ends],
            "forecasts": [self.score_forecast(published, name) for published in self._log.list_sampled_forecasts(name)],
            "happenings": events,
        }

    def score_forecast(self, published: PublishedForecast, room: str) -> ScoredForecast:
        at, low, expected, high = map(self._to_clock_time, published)
        end = self._find_room_end(room, published.issued_at)
        if end is None:
            return ScoredForecast(at, low, expected, high, None, None, None)
        minutes_late = (end - published.expected) / MINUTE
        return ScoredForecast(
            at, low, expected, high, self._to_clock_time(end), minutes_late, published.low <= end <= published.high
        )

    def _find_room_end(self, room: str, timestamp: float) -> float | None:
        return None if room in self._unfinished_rooms else _find_actual_end(self._cases.get(room, []), timestamp)

    def _iter_events(self) -> Iterator[tuple[str | None, TimelineEvent]]:
        """Yield (room, event) pairs. `finishing_soon` alerts are omitted, because every case raises one."""
        room_by_alert_id = {alert.id: alert.room for alert in self._log.alerts.values()}
        for alert in self._log.alerts.values():
            at = self._to_clock_time(alert.as_of.timestamp())
            if alert.type == "finishing_soon":
                continue
            if alert.state == "cleared":
                yield alert.room, TimelineEvent(at, "cleared", alert.message)
            elif alert.type == "move_case":
                yield alert.room, TimelineEvent(at, "advice", alert.message)
            else:
                yield alert.room, TimelineEvent(at, "alert", alert.message, outcome=self._describe_outcome(alert))
        for action in self._log.actions:
            text = self._formatter.format_action(action)
            event = TimelineEvent(
                self._to_clock_time(action.as_of.timestamp()), "entry", text[0].upper() + text[1:], action.by
            )
            yield action.room or room_by_alert_id.get(action.alert_id or ""), event

    def _describe_outcome(self, alert: Alert) -> str | None:
        end = self._find_room_end(alert.room or "", alert.as_of.timestamp())
        if alert.shift_end is None or end is None:
            return None
        minutes = (end - alert.shift_end.timestamp()) / MINUTE
        return f"It ran {minutes:.0f} min past" if minutes > 0 else f"It finished {abs(minutes):.0f} min before"

    def _to_clock_time(self, timestamp: float) -> ClockTime:
        local = self._log.site.to_local_datetime(timestamp)
        days = (local.date() - self._log.day).days
        return ClockTime(
            24 * days + local.hour + local.minute / 60 + local.second / 3600, self._formatter.format_time(timestamp)
        )


def _build_sort_key(event: TimelineEvent) -> tuple[float, bool, str]:
    return event.at.hours, event.kind == "entry", event.text


def _find_actual_end(cases: Sequence[CaseTimes], timestamp: float) -> float | None:
    """Return the actual end of the day that was being forecast at `timestamp`.

    The result is None if `cases` is empty, or if one of that day's cases has no end.
    """
    end = None
    for case in cases:
        if end is not None and case.room_in_time > max(end, timestamp) + _MAX_GAP_SECONDS:
            break
        if case.room_out_time is None:
            return None
        end = max(end or case.room_out_time, case.room_out_time)
    return end


def build_room_plot(room: Mapping[str, Any]) -> Plot | None:
    """Plot the forecast and actual end times of one of a review's `rooms`. Return None if it has no forecasts."""
    forecasts = room["forecasts"]
    if not forecasts:
        return None
    times, lows, medians, highs = (
        [forecast[field]["hours"] for forecast in forecasts] for field in ("at", "low", "expected", "high")
    )
    bars = [(case["entered"]["hours"], case["left"]["hours"]) for case in room["cases"] if case["left"]]
    ends = [room_out_hours for _, room_out_hours in bars[-1:]]
    x_axis = _build_clock_axis("Time of the forecast", [*times, *(hours for bar in bars for hours in bar)])
    y_axis = _build_clock_axis("The day ends at", [min(lows + ends) - 0.5, *highs, *ends])
    plot = Plot(f"The forecast end of the day in {room['room']}, beside its real end", x_axis, y_axis, height=240)

    plot.add_band(times, lows, highs, "range")
    for room_in_hours, room_out_hours in bars:
        plot.add_band(
            [room_in_hours, room_out_hours],
            [y_axis.start] * 2,
            [y_axis.start + _BAR_HEIGHT_FRACTION * (y_axis.end - y_axis.start)] * 2,
            "worked",
        )
    for shift_end in room["shift_ends"]:
        if y_axis.start < shift_end["hours"] < y_axis.end:
            plot.add_line([x_axis.start, x_axis.end], [shift_end["hours"]] * 2, "shift")
    scored_forecasts = [forecast for forecast in forecasts if forecast["ended"]]
    plot.add_line(
        [forecast["at"]["hours"] for forecast in scored_forecasts],
        [forecast["ended"]["hours"] for forecast in scored_forecasts],
        "truth",
    )
    plot.add_line(times, medians, "model")
    return plot


def _build_clock_axis(title: str, hours: list[float]) -> LabelledAxis:
    first_hour = math.floor(min(hours))
    last_hour = max(math.ceil(max(hours)), first_hour + 1)
    step = math.ceil((last_hour - first_hour) / _MAX_HOUR_LABELS)
    return LabelledAxis(
        title, {hour: f"{hour % 24:02}:00" for hour in range(first_hour, last_hour + 1, step)}, end=last_hour
    )
