"""The published messages of one site's working day."""

from copy import copy
from datetime import date
from typing import NamedTuple

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX, CaseUpdate
from orcast.schemas.rooms import Alert, Room, RoomAction

_SAMPLE_INTERVAL_SECONDS = 15 * MINUTE
# A forecast is not shown for a time this long after it was published.
_MAX_FORECAST_AGE_SECONDS = 5 * MINUTE


class PublishedForecast(NamedTuple):
    """The median and 80% interval of a room's end time, as published. All fields are seconds since the epoch."""

    issued_at: float
    low: float
    expected: float
    high: float


class CaseTimes(NamedTuple):
    """The times of a started case, in seconds since the epoch. `room_out_time` is None if it has no end."""

    room: str
    room_in_time: float
    room_out_time: float | None


class DayLog:
    """Collects one working day's messages. The result does not depend on their order or on duplicates.

    Args:
        name: The site's name.
        site: The site's settings.
        day: The working day.
    """

    def __init__(self, name: str, site: Site, day: date) -> None:
        self.name = name
        self.site = site
        self.day = day
        self.start_time = site.to_timestamp(day, site.day_starts)
        self.end_time = site.get_day_end(self.start_time)
        # By room and then by time.
        self.forecasts: dict[str, dict[float, PublishedForecast]] = {}
        self.alerts: dict[tuple[str, str], Alert] = {}
        self.actions: set[RoomAction] = set()
        self._updates: dict[str, CaseUpdate] = {}
        self._last_idle_times: dict[str, float] = {}  # by room, its last message with no remaining work
        # The times of cases according to their records, by case id. Updates take precedence.
        self.archived_cases: dict[str, CaseTimes] = {}

    def add_message(self, message: Room | Alert | RoomAction | CaseUpdate) -> None:
        """Store `message`, unless it belongs to another site or day."""
        timestamp = message.as_of.timestamp()
        if message.site != self.name or timestamp < self.start_time:
            return
        if isinstance(message, CaseUpdate):
            self._add_update(message)
        elif timestamp >= self.end_time:
            return
        elif isinstance(message, Room):
            self._add_room(message, timestamp)
        elif isinstance(message, Alert):
            self.alerts.setdefault((message.id, message.state), message)
        else:
            self.actions.add(message)

    def copy(self) -> "DayLog":
        """Return a copy that later calls to `add_message` do not affect."""
        log = copy(self)
        log.forecasts = {room: dict(forecasts) for room, forecasts in self.forecasts.items()}
        log.alerts = dict(self.alerts)
        log.actions = set(self.actions)
        log._updates = dict(self._updates)
        log._last_idle_times = dict(self._last_idle_times)
        return log

    def list_case_times(self) -> list[CaseTimes]:
        """Return the day's cases according to their updates and `archived_cases`."""
        cases = [case for case_id, case in self.archived_cases.items() if case_id not in self._updates]
        for update in self._updates.values():
            room_in_time = update.started_at and update.started_at.timestamp()
            if update.room and room_in_time and self.start_time <= room_in_time < self.end_time:
                room_out_time = update.ended_at.timestamp() if update.ended_at and update.state == "finished" else None
                cases.append(CaseTimes(update.room, room_in_time, room_out_time))
        return cases

    def _add_update(self, update: CaseUpdate) -> None:
        previous = self._updates.get(update.case_id)
        recency = (update.as_of, update.state == "finished")
        if previous is None or recency >= (previous.as_of, previous.state == "finished"):
            self._updates[update.case_id] = update

    def list_sampled_forecasts(self, room: str) -> list[PublishedForecast]:
        """Return the first forecast of `room` in each `_SAMPLE_INTERVAL_SECONDS`, in order."""
        forecasts = sorted(self.forecasts.get(room, {}).values(), reverse=True)
        return sorted({forecast.issued_at // _SAMPLE_INTERVAL_SECONDS: forecast for forecast in forecasts}.values())

    def find_forecast(self, room: str, timestamp: float) -> PublishedForecast | None:
        """Return the forecast of `room` that was current at `timestamp`, or None."""
        oldest_time = timestamp - _MAX_FORECAST_AGE_SECONDS
        forecasts = self.forecasts.get(room, {})
        return max((forecasts[time] for time in forecasts if oldest_time < time <= timestamp), default=None)

    def has_remaining_work(self, room: str, last_exit_time: float) -> bool:
        """Return whether the last message of `room` expected more work after its last case left at `last_exit_time`."""
        last_forecast_time = max(self.forecasts.get(room, ()), default=0.0)
        is_last_message = last_forecast_time > self._last_idle_times.get(room, 0.0)
        # At the end of the working day, any remaining work belongs to the next one.
        return is_last_message and last_exit_time <= last_forecast_time < self.end_time - _SAMPLE_INTERVAL_SECONDS

    def _add_room(self, room: Room, timestamp: float) -> None:
        if not room.remaining_quantiles:
            self._last_idle_times[room.room] = max(timestamp, self._last_idle_times.get(room.room, 0.0))
            return
        low, expected, high = (
            timestamp + room.remaining_quantiles[index] * MINUTE for index in (P10_INDEX, MEDIAN_INDEX, P90_INDEX)
        )
        self.forecasts.setdefault(room.room, {}).setdefault(
            timestamp, PublishedForecast(timestamp, low, expected, high)
        )
