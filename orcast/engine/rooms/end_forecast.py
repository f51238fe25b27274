"""Forecasts the time at which a room finishes its day."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import time
from operator import attrgetter
from typing import NamedTuple

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.engine.rooms.end_distribution import ForecastBatch, RoomEndForecast
from orcast.engine.rooms.schedule import RoomSchedule
from orcast.engine.rooms.surgeon_links import link_schedules
from orcast.models.rooms.calibration import FORECAST_LEAD_SECONDS, WorkingDay
from orcast.models.rooms.day_start import DEFAULT_DAY_START_HOUR
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.simulation import RoomSimulator, RoomTick, ScheduledCase
from orcast.models.rooms.site_parameters import REFILL_MINUTES

# The fields of a schedule on which its forecast depends, apart from its room and its running case.
_get_forecast_inputs = attrgetter("waiting", "first_start", "free_since", "is_closed", "is_booked_ahead")


class _CachedForecasts(NamedTuple):
    """A room's schedule, and by timestamp the status of its running case with the resulting forecast."""

    schedule: RoomSchedule
    entries: dict[float, tuple[ScheduledCase | None, RoomEndForecast]]

    def find_forecast(self, schedule: RoomSchedule, timestamp: float) -> RoomEndForecast | None:
        """Return the forecast at `timestamp` if it was computed from the same inputs as those of `schedule`."""
        if timestamp not in self.entries or schedule.surgeon_ready_times:
            return None
        running, forecast = self.entries[timestamp]
        is_valid = running is schedule.running and _get_forecast_inputs(schedule) == _get_forecast_inputs(self.schedule)
        return forecast if is_valid else None


class RoomEndForecaster:
    """Forecasts one site's rooms: simulates each schedule, then calibrates it on historical end times.

    Args:
        site_name: The key of the site in `room_model`.
        site: The site's settings.
        room_model: The fitted simulation parameters and calibrators.
    """

    def __init__(self, site_name: str, site: Site, room_model: RoomModel) -> None:
        self._site_name = site_name
        self._site = site
        self._room_model = room_model
        self._cache: dict[str, _CachedForecasts] = {}
        self.site_parameters = site_parameters = room_model.get_site_parameters(site_name)
        self.simulator = RoomSimulator(site_parameters, site.advice.notice_minutes * MINUTE)
        self._opening_time = (
            time(DEFAULT_DAY_START_HOUR)
            if site_parameters.day_start is None
            else site.to_local_datetime(site_parameters.day_start).time()
        )

    def predict_end_time(
        self, schedule: RoomSchedule, timestamp: float, next_ticks: Iterable[RoomTick] | None = None
    ) -> RoomEndForecast:
        """Return the end-time forecast of `schedule` as of `timestamp`.

        Args:
            schedule: The room's schedule.
            timestamp: The current time, in seconds since the epoch.
            next_ticks: If given, these later ticks are forecast in the same batch, on the assumption that only the
                running case's status changes. All are cached until `clear_cache`. It never changes a result.
        """
        if (cached := self._cache.get(schedule.room)) and (forecast := cached.find_forecast(schedule, timestamp)):
            return forecast
        ticks = [RoomTick(timestamp, schedule.running)]
        if next_ticks is None or schedule.surgeon_ready_times:
            return self._forecast_ticks(schedule, ticks)[0]
        day_end = self._site.get_day_end(timestamp)
        ticks += (tick for tick in next_ticks if tick.timestamp < day_end)
        forecasts = self._forecast_ticks(schedule, ticks)
        entries = {tick.timestamp: (tick.running, forecast) for tick, forecast in zip(ticks, forecasts, strict=True)}
        self._cache[schedule.room] = _CachedForecasts(schedule, entries)
        return forecasts[0]

    def clear_cache(self) -> None:
        self._cache.clear()

    def _forecast_ticks(self, schedule: RoomSchedule, ticks: Sequence[RoomTick]) -> list[RoomEndForecast]:
        """Return the forecast of `schedule` at each of `ticks`, which are in one working day."""
        simulation = self.simulator.simulate_ticks(schedule, ticks)
        calibrated_end_times = None
        calibrator = (
            self._room_model.booked_calibrator if schedule.is_booked_ahead else self._room_model.unbooked_calibrator
        )
        # A closed room accepts no more cases, so historical end times do not apply.
        if calibrator is not None and not schedule.is_closed:
            # Before the first case is nearly due, the passage of time carries no information.
            earliest_time = 0.0 if schedule.first_start else schedule.start_time - FORECAST_LEAD_SECONDS
            observation_times = [max(tick.timestamp, earliest_time) for tick in ticks]
            day = self._get_working_day(schedule, ticks[0].timestamp)
            calibrated_end_times = calibrator.calibrate_end_times(schedule, simulation, day, observation_times)
        batch = ForecastBatch([tick.timestamp for tick in ticks], simulation, calibrated_end_times)
        return [RoomEndForecast(batch, row) for row in range(len(ticks))]

    def link_schedules(self, schedules: Iterable[RoomSchedule], timestamp: float) -> dict[str, RoomSchedule]:
        """Return `schedules` by room, with each moved case and its surgeon's adjacent cases made sequential."""
        return link_schedules(schedules, self.simulator, self._site.advice.surgeon_travel_minutes * MINUTE, timestamp)

    def get_usual_hours(self, room: str, timestamp: float) -> tuple[float, float] | None:
        """Return the start and end of the learned hours of `room` in the working day of `timestamp`, if it has any."""
        profile = self.site_parameters.room_profiles.get(room)
        if profile is None or profile.usual_minutes is None:
            return None
        day_start = self._site.to_timestamp(self._site.get_working_day(timestamp), self._opening_time)
        start_minutes, end_minutes = profile.usual_minutes
        return day_start + start_minutes * MINUTE, day_start + end_minutes * MINUTE

    def apply_add_on_expectation(self, schedule: RoomSchedule, timestamp: float) -> RoomSchedule:
        """Set `expects_add_on` on an empty `schedule` that is not booked ahead, if another case has probability above
        0.5.
        """
        if (
            self._room_model.unbooked_calibrator is None
            or schedule.is_booked_ahead
            or schedule.has_work
            or schedule.is_closed
        ):
            return schedule
        if schedule.first_start is None or timestamp - (schedule.free_since or 0.0) >= REFILL_MINUTES * MINUTE:
            return schedule
        return replace(
            schedule,
            expects_add_on=self.predict_end_time(schedule, timestamp).compute_further_case_probability(timestamp) > 0.5,
        )

    def _get_working_day(self, schedule: RoomSchedule, timestamp: float) -> WorkingDay:
        """Return the day of `schedule`. A night case belongs to the day of its start, unless morning cases follow."""
        reference_time = max(schedule.waiting[-1].due_time, timestamp) if schedule.waiting else schedule.start_time
        day = self._site.get_working_day(reference_time)
        return WorkingDay(self._site_name, self._site.to_timestamp(day, self._opening_time), day.weekday())
