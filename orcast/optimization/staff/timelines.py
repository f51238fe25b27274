"""A room's remaining cases as a small set of sampled days, drawn from the room's forecast."""

import base64
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.engine.rooms.schedule import RoomSchedule
from orcast.models.rooms.sampling import SAMPLE_COUNT

DAY_COUNT = 64
# Cases beyond this many are merged into the last one, which bounds the size of the solver's arrays.
_MAX_CASE_COUNT = 12
_STRATUM_INDICES = ((np.arange(DAY_COUNT) + 0.5) * SAMPLE_COUNT / DAY_COUNT).astype(np.intp)
_MIN_ADD_ON_SECONDS = 10 * MINUTE


def _decode_minutes(value: object) -> FloatArray:
    return np.frombuffer(base64.b64decode(str(value)), "<i2").astype(np.float64).reshape(2, -1, DAY_COUNT)


def _encode_minutes(minutes: FloatArray) -> str:
    return base64.b64encode(minutes.astype("<i2").tobytes()).decode()


@dataclass(slots=True)
class RoomTimeline:
    """The sampled days of one room. It is part of the stored state, so that a restart does not change the advice.

    Attributes:
        sampled_at: When it was sampled, in seconds since the epoch.
        case_ids: The running case, if any, and then the waiting ones.
        is_running: Whether the first case is running.
        running_median_end: The median end of the running case when it was sampled, or 0.
        minutes: Whole minutes after `sampled_at`, with shape (2, cases, `DAY_COUNT`): the starts, then the ends. A case
            that does not take place has no length. A last row beyond `case_ids` is for unbooked cases.
    """

    sampled_at: float
    case_ids: list[str]
    is_running: bool
    running_median_end: float
    minutes: Annotated[FloatArray, PlainValidator(_decode_minutes), PlainSerializer(_encode_minutes)]


@lru_cache(maxsize=4096)
def _get_sample_ranks(room: str) -> IndexArray:
    """Return stratified ranks in an order specific to `room`, since all rooms' forecasts share one set of draws."""
    return np.random.RandomState(zlib.crc32(room.encode())).permutation(_STRATUM_INDICES)


def sample_timeline(
    schedule: RoomSchedule, forecast: RoomEndForecast, free_times: FloatArray, turnover_seconds: float, timestamp: float
) -> RoomTimeline:
    """Draw `DAY_COUNT` days from a room's forecast, so that their ends have its calibrated distribution.

    Args:
        schedule: The room's remaining cases.
        forecast: The forecast of `schedule`.
        free_times: The end of the running case in each of the forecast's simulations.
        turnover_seconds: The gap before an unbooked case.
        timestamp: The current time.
    """
    ranks = _get_sample_ranks(schedule.room)
    timings = forecast.timings
    indices = np.argsort(timings[-1].end_times if timings else free_times, kind="stable")[ranks]
    free_time = np.maximum(free_times[indices], timestamp)
    spans = [(np.full(DAY_COUNT, timestamp), free_time)] if schedule.running else []
    booked_end = np.maximum(forecast.booked_end_time_samples[ranks], free_time)
    if timings:
        times = np.array([(timing.start_times[indices], timing.end_times[indices]) for timing in timings])
        # The calibration of the room's end is spread linearly over the waiting cases.
        first_start = np.minimum(times[0, 0], booked_end)
        scale = (booked_end - first_start) / np.maximum(times[-1, 1] - times[0, 0], 1.0)
        times = first_start + (times - times[0, 0]) * scale
        times[1:, 0] = np.minimum(np.maximum(times[1:, 0], times[:-1, 1]), times[1:, 1])
        spans += [(start, end) for start, end in times[:_MAX_CASE_COUNT]]
        spans[-1] = (spans[-1][0], booked_end)
    room_end = np.maximum(forecast.end_time_samples[ranks], booked_end)
    add_on_start = booked_end + turnover_seconds
    has_add_on = room_end - add_on_start >= _MIN_ADD_ON_SECONDS
    if has_add_on.any() or not spans:
        spans.append((np.where(has_add_on, add_on_start, booked_end), np.where(has_add_on, room_end, booked_end)))
    return RoomTimeline(
        sampled_at=timestamp,
        case_ids=list_case_ids(schedule),
        is_running=schedule.running is not None,
        running_median_end=schedule.running.median_end_time if schedule.running else 0.0,
        minutes=np.ceil((np.array(spans).swapaxes(0, 1) - timestamp) / MINUTE).clip(0, np.iinfo(np.int16).max),
    )


def list_case_ids(schedule: RoomSchedule) -> list[str]:
    return [case.case_id for case in (schedule.running, *schedule.waiting[:_MAX_CASE_COUNT]) if case]
