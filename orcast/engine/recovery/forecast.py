"""Forecasts recovery-room arrivals and occupancy from the rooms' forecasts.

Timestamps are seconds since the epoch.
"""

from collections.abc import Iterable, Iterator
from statistics import fmean

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.engine.rooms.schedule import RoomSchedule
from orcast.models.rooms.sampling import SAMPLE_COUNT, compute_median, expand_quantiles
from orcast.models.rooms.site_parameters import RecoveryParameters, SiteParameters
from orcast.schemas.recovery import RecoveryForecast, RecoveryInterval

INTERVAL_SECONDS = 30 * MINUTE
LIVE_INTERVAL_COUNT = 8

# The time that one unbooked case adds to a list, at a site with no fitted add-ons.
_DEFAULT_ADD_ON_SECONDS = 120 * MINUTE
_MIN_ADD_ON_SECONDS = 20 * MINUTE
_MAX_ADD_ONS_PER_ROOM = 6
_STAY_SAMPLE_STRIDE = 10
# A patient whose stay has outlasted this fraction of past stays is assumed to have left without being charted.
_MIN_STAY_PROBABILITY = 0.002


def forecast_recovery(
    site_name: str,
    site: Site,
    parameters: SiteParameters,
    rooms: Iterable[tuple[RoomSchedule, RoomEndForecast]],
    cases: Iterable[CaseStatus],
    timestamp: float,
    *,
    start_time: float | None = None,
    interval_count: int = LIVE_INTERVAL_COUNT,
) -> RecoveryForecast:
    """Forecast the recovery room for consecutive half hours.

    Args:
        site_name: The site's name.
        site: The site's settings.
        parameters: The site's fitted parameters. Occupancy is forecast only if they include recovery-room stays.
        rooms: The schedule and the end-time forecast of each room that has work.
        cases: All known cases, including finished ones and those with no room.
        timestamp: The current time.
        start_time: A time in the first half hour. The default is `timestamp`.
        interval_count: The number of half hours.
    """
    cases = list(cases)
    add_on_seconds = max(fmean(parameters.refill_minutes), fmean(parameters.add_on_minutes)) * MINUTE
    add_on_seconds = max(add_on_seconds or _DEFAULT_ADD_ON_SECONDS, _MIN_ADD_ON_SECONDS)
    arrivals = [arrival for room in rooms for arrival in _iter_room_arrivals(*room, add_on_seconds, timestamp)]
    arrivals += (
        _sample_running_arrival(case, timestamp)
        for case in cases
        if case.state == "running" and not case.room and case.quantiles and _is_expected(case)
    )
    first_time = timestamp if start_time is None else start_time
    local_time = site.to_local_datetime(first_time)
    first_edge = first_time - (local_time.minute * MINUTE + local_time.second + first_time % 1) % INTERVAL_SECONDS
    edges = round(first_edge) + INTERVAL_SECONDS * np.arange(interval_count + 1)
    end_times = np.reshape(arrivals, (len(arrivals), SAMPLE_COUNT))
    arrival_counts = np.diff(np.sort(end_times[end_times < edges[-1]]).searchsorted(edges)) / SAMPLE_COUNT

    occupancies: list[dict[str, float | None]] = [{} for _ in arrival_counts]
    if parameters.recovery:
        probabilities = _compute_presence_probabilities(parameters.recovery, end_times, cases, timestamp, edges[1:])
        occupancies = [_summarize_occupancy(column, site.recovery.bays) for column in probabilities.T]
    intervals = [
        RecoveryInterval.model_validate(
            {"start": to_utc_datetime(start), "end": to_utc_datetime(start + INTERVAL_SECONDS)}
            | {"expected_arrivals": round(count, 3), **occupancy}
        )
        for start, count, occupancy in zip(edges[:-1].tolist(), arrival_counts.tolist(), occupancies, strict=True)
    ]
    return RecoveryForecast(
        site=site_name, as_of=to_utc_datetime(timestamp), bays=site.recovery.bays, intervals=intervals
    )


def _is_expected(case: CaseStatus) -> bool:
    return not case.bypasses_recovery and case.recovery_in_time is None


def _sample_running_arrival(case: CaseStatus, timestamp: float) -> FloatArray:
    end_times: FloatArray = np.maximum(case.as_of + expand_quantiles(case.quantiles), timestamp)
    return end_times


def _iter_room_arrivals(
    schedule: RoomSchedule, forecast: RoomEndForecast, add_on_seconds: float, timestamp: float
) -> Iterator[FloatArray]:
    """Yield samples of the end of the running case, of each waiting case, and of each add-on that `forecast` allows.

    A sample is infinite if the case does not take place in it. `add_on_seconds` is an add-on's usual length.
    """
    free_time = timestamp
    if schedule.running:
        free_time = max(schedule.running.median_end_time, timestamp)
        if _is_expected(schedule.running):
            yield forecast.running_end_time_samples
    case_times = forecast.compute_case_times(free_time)
    for case, timing, (_, median_end) in zip(schedule.waiting, forecast.timings, case_times, strict=True):
        if _is_expected(case):
            # The samples are centred on the calibrated end that the room's message gives.
            end_times = np.maximum(timing.end_times + median_end - compute_median(timing.end_times), timestamp)
            yield np.where(timing.is_removed, np.inf, end_times)

    extra_seconds = forecast.end_time_samples - forecast.booked_end_time_samples
    # Each sample's time past the booked list is divided among as many cases as would usually fill it.
    add_on_counts = np.where(
        extra_seconds < _MIN_ADD_ON_SECONDS, 0, np.maximum(np.rint(extra_seconds / add_on_seconds), 1)
    )
    for index in range(min(int(add_on_counts.max()), _MAX_ADD_ONS_PER_ROOM)):
        end_times = forecast.booked_end_time_samples + extra_seconds * (index + 1) / np.maximum(add_on_counts, 1)
        yield np.where(index < add_on_counts, end_times, np.inf)


def _compute_presence_probabilities(
    parameters: RecoveryParameters, end_times: FloatArray, cases: Iterable[CaseStatus], now: float, times: FloatArray
) -> FloatArray:
    """Return the probability that each patient is in the recovery room at each of `times`, with a row per patient."""
    stay_seconds = expand_quantiles(parameters.stay_minutes)
    transfer_seconds = parameters.transfer_minutes * MINUTE

    def compute_stay_probability(elapsed_seconds: FloatArray | float) -> FloatArray:
        """Return P(stay > `elapsed_seconds`), or 0 for a patient who has not yet arrived."""
        longer_fraction = 1 - stay_seconds.searchsorted(elapsed_seconds, side="right") / SAMPLE_COUNT
        return np.where(np.greater_equal(elapsed_seconds, 0), longer_fraction, 0.0)

    in_times = np.sort(end_times)[:, _STAY_SAMPLE_STRIDE // 2 :: _STAY_SAMPLE_STRIDE, None] + transfer_seconds
    rows = [parameters.admission_fraction * compute_stay_probability(times - in_times).mean(axis=1)]
    for case in cases:
        if case.recovery_out_time is not None:
            continue
        if case.recovery_in_time is not None:
            present_probability = float(compute_stay_probability(max(now - case.recovery_in_time, 0.0)))
            if present_probability >= _MIN_STAY_PROBABILITY:
                later_probabilities = compute_stay_probability(times - case.recovery_in_time)
                rows.append(later_probabilities[None] / present_probability)
        elif case.state == "finished" and case.stop_time is not None and not case.bypasses_recovery:
            # The arrival may not have been charted yet.
            elapsed_seconds = times - case.stop_time - transfer_seconds
            rows.append(parameters.admission_fraction * compute_stay_probability(elapsed_seconds)[None])
    return np.concatenate(rows)


def _summarize_occupancy(probabilities: FloatArray, bay_count: int | None) -> dict[str, float | None]:
    """Return the occupancy fields of `RecoveryInterval`, treating patients as independent."""
    count_probabilities = np.ones(1)
    # Sorting makes the rounding errors independent of the order in which cases arrived.
    for probability in np.sort(probabilities[probabilities > 0]):
        count_probabilities = np.convolve(count_probabilities, (1 - probability, probability))
    low, high = count_probabilities.cumsum().searchsorted((0.1, 0.9)).tolist()
    return {
        "expected_occupancy": round(float(probabilities.sum()), 2),
        "occupancy_low": low,
        "occupancy_high": high,
        "full_probability": round(float(count_probabilities[bay_count:].sum()), 3) if bay_count else None,
    }
