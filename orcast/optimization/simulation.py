"""Joint Monte Carlo simulation of rooms that share surgeons, so that no surgeon is in two rooms at once.

Unlike a room's forecast, it models no cancellation, add-on or move: each queue runs as given. It provides patients'
times and the feasibility of a move. A room's end time and overtime come from `SiteSchedule.forecast_room`.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE
from orcast.config.sites import AdviceSettings
from orcast.engine.rooms.end_forecast import RoomEndForecaster
from orcast.models.rooms.sampling import SAMPLE_COUNT, compute_median, decorrelate_samples
from orcast.models.rooms.simulation import RoomSimulator, get_slot
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.optimization.room_queue import QueuedCase, RoomQueue


class SimulatedCase(NamedTuple):
    """One case's sampled times. It starts when the room is ready and so are the patient and surgeon
    (`case_ready_times`).

    `dependencies` are the end times that it waits for: the previous case's, and its surgeon's in each room.
    """

    room_ready_times: FloatArray
    case_ready_times: FloatArray
    start_times: FloatArray
    end_times: FloatArray
    dependencies: tuple[FloatArray, ...]


@dataclass(slots=True)
class SimulatedRoom:
    """The sampled times of `room`: when it is first free, and an entry in `cases` for each queued case."""

    room: RoomQueue
    first_free_times: FloatArray
    cases: list[SimulatedCase] = field(default_factory=list)

    @property
    def end_times(self) -> FloatArray:
        return self.cases[-1].end_times if self.cases else self.first_free_times


class ScheduleSimulator:
    """Simulates room queues.

    Args:
        forecaster: The site's room forecaster, whose turnover and delay distributions are used.
        settings: The surgeon's travel time and the notice that a moved case needs.
    """

    def __init__(self, forecaster: RoomEndForecaster, settings: AdviceSettings) -> None:
        self.forecaster = forecaster
        site_parameters = forecaster.site_parameters
        self.travel_seconds = settings.surgeon_travel_minutes * MINUTE
        self._notice_seconds = settings.notice_minutes * MINUTE
        self._room_simulator = forecaster.simulator
        self.start_delays = _sample_start_delays(site_parameters, self._room_simulator)
        self._has_fitted_later_delays = site_parameters.later_delay != SiteParameters().later_delay
        self._mean_turnovers: dict[str, float] = {}

    def get_mean_turnover(self, room: str) -> float:
        """Return the mean turnover of `room`, in seconds."""
        if room not in self._mean_turnovers:
            self._mean_turnovers[room] = float(self._room_simulator.sample_turnovers(room, get_slot(0)).mean())
        return self._mean_turnovers[room]

    def has_fixed_arrival(self, case: QueuedCase, room: RoomQueue) -> bool:
        """Return whether the patient arrives relative to the booked time, with the site's fitted delays.

        Once a room has started, it is too late to call its patients earlier. Only a moved case is called specially.
        """
        is_as_booked = case.moved_at is None and case.due_time < math.inf
        return self._has_fitted_later_delays and is_as_booked and room.schedule.first_start is not None

    def simulate_rooms(
        self,
        rooms: Sequence[RoomQueue],
        surgeon_stop_times: Mapping[str, Mapping[str, float]],
        timestamp: float,
        previous_results: Mapping[str, SimulatedRoom],
    ) -> dict[str, SimulatedRoom]:
        """Simulate `rooms` jointly from `timestamp`.

        Args:
            rooms: The queues. They must include every room in which their surgeons have work.
            surgeon_stop_times: By surgeon and then by room, when the last finished case stopped.
            timestamp: The current time, in seconds since the epoch.
            previous_results: Results for the same `timestamp` and `surgeon_stop_times`. A case is reused from them if
                its queue and its dependencies are unchanged, which is true of most cases after one move.

        Returns:
            The simulations, by room name.
        """
        reusable_results = {
            room.name: result for room in rooms if (result := previous_results.get(room.name)) and result.room is room
        }
        results = {
            room.name: SimulatedRoom(
                room,
                reusable_results[room.name].first_free_times
                if room.name in reusable_results
                else self._room_simulator.sample_first_free_times(room.schedule, timestamp),
            )
            for room in rooms
        }
        # By surgeon and then by room, the end of the surgeon's latest case there.
        surgeon_end_times: dict[str | None, dict[str, FloatArray]] = defaultdict(dict)
        for room in rooms:
            surgeon_end_times[room.running_surgeon][room.name] = results[room.name].end_times

        # Always taking the earliest-due queue head preserves each surgeon's order and cannot deadlock.
        queue_heads = sorted((room.queue[0].due_time, index) for index, room in enumerate(rooms) if room.queue)
        while queue_heads:
            _, room_index = heapq.heappop(queue_heads)
            room = rooms[room_index]
            simulated_room = results[room.name]
            case = room.queue[len(simulated_room.cases)]
            dependencies = (
                simulated_room.end_times,
                *(surgeon_end_times[case.surgeon].values() if case.surgeon else ()),
            )
            simulated_case = _find_reusable_case(
                reusable_results.get(room.name), len(simulated_room.cases), dependencies
            )
            if simulated_case is None:
                case_ready_times = self._sample_patient_ready_times(case, room, simulated_room, timestamp)
                if case.surgeon:
                    arrival_times = self._sample_surgeon_arrival_times(
                        room.name, surgeon_end_times[case.surgeon], surgeon_stop_times.get(case.surgeon, {})
                    )
                    case_ready_times = np.maximum(case_ready_times, arrival_times)
                simulated_case = self._simulate_case(case, simulated_room, case_ready_times, dependencies)
            simulated_room.cases.append(simulated_case)
            surgeon_end_times[case.surgeon][room.name] = simulated_case.end_times
            if len(simulated_room.cases) < len(room.queue):
                heapq.heappush(queue_heads, (room.queue[len(simulated_room.cases)].due_time, room_index))
        return results

    def _sample_patient_ready_times(
        self, case: QueuedCase, room: RoomQueue, simulated_room: SimulatedRoom, timestamp: float
    ) -> FloatArray:
        sample_slot = get_slot(len(simulated_room.cases))
        if self.has_fixed_arrival(case, room):
            ready_times = case.due_time + self._room_simulator.sample_later_delays(sample_slot)
        else:
            ready_times = case.session_start + self.start_delays
        if case.moved_at is not None:
            ready_times = np.maximum(ready_times, max(case.moved_at + self._notice_seconds, room.staffed_hours.start))
        elif not (simulated_room.cases or room.schedule.running):
            # Condition on the time that the empty room has already waited, which predicts a longer wait.
            start_times = np.maximum(
                ready_times, simulated_room.end_times + self._room_simulator.sample_turnovers(room.name, sample_slot)
            )
            if start_times.min() < timestamp:
                ready_times = self._room_simulator.condition_start_times(start_times, timestamp, sample_slot)
        clipped_ready_times: FloatArray = np.maximum(ready_times, timestamp)
        return clipped_ready_times

    def _sample_surgeon_arrival_times(
        self, room: str, surgeon_end_times: Mapping[str, FloatArray], stop_times: Mapping[str, float]
    ) -> FloatArray | float:
        """Return when the surgeon can reach `room`, after finishing in every other room and travelling."""
        free_times: FloatArray | float = max(
            (stop for other_room, stop in stop_times.items() if other_room != room), default=0.0
        )
        for other_room, end_times in surgeon_end_times.items():
            if other_room != room:
                free_times = np.maximum(free_times, decorrelate_samples(end_times, other_room, room))
        return free_times + self.travel_seconds

    def _simulate_case(
        self,
        case: QueuedCase,
        simulated_room: SimulatedRoom,
        case_ready_times: FloatArray,
        dependencies: tuple[FloatArray, ...],
    ) -> SimulatedCase:
        room = simulated_room.room
        sample_slot = get_slot(len(simulated_room.cases))
        room_ready_times = simulated_room.end_times + self._room_simulator.sample_turnovers(room.name, sample_slot)
        start_times = np.maximum(room_ready_times, case_ready_times)
        return SimulatedCase(
            room_ready_times,
            case_ready_times,
            start_times,
            start_times + self._room_simulator.sample_durations(case.quantiles, sample_slot),
            dependencies,
        )


def _find_reusable_case(
    previous_result: SimulatedRoom | None, index: int, dependencies: tuple[FloatArray, ...]
) -> SimulatedCase | None:
    """Return the case at `index` in `previous_result`, if it was simulated from the same arrays."""
    if previous_result is None:
        return None
    case = previous_result.cases[index]
    return case if list(map(id, case.dependencies)) == list(map(id, dependencies)) else None


def _sample_start_delays(site_parameters: SiteParameters, room_simulator: RoomSimulator) -> FloatArray:
    """Return samples of a session's start delay, in seconds.

    They are zero unless the delay was fitted to the site's records. Early starts are clipped at the median, or at zero
    if the median is positive.
    """
    if site_parameters.first_delay == SiteParameters().first_delay:
        return np.zeros(SAMPLE_COUNT)
    delays = room_simulator.sample_first_delays(get_slot(0))
    clipped_delays: FloatArray = np.maximum(delays, min(compute_median(delays), 0.0))
    return clipped_delays
