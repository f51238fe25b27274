"""Calibrates simulated room end times against historical days.

The simulation does not model that schedules are filled until the shift ends, that a room ends early on Fridays, or that
a room with no bookings runs until the afternoon. The end time is therefore a mixture of components derived from the
simulation, each reweighted by the time of day at which it would end:

    weight(component, bin) = probability(component, bin) ** (1 + sharpness) * exp(intercept + curve(time of day))

The intercept, sharpness and curve are sums of learned coefficients over the terms that describe the room's state.
Reweighting preserves a concentrated forecast, so the intraoperative forecast of the running case is retained.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import ndtr, ndtri

from orcast.common.arrays import FloatArray
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.models.rooms.sampling import MEDIAN_SAMPLE_INDEX, SAMPLE_COUNT, SAMPLE_LEVELS
from orcast.models.rooms.simulation import ScheduleView, SimulationResult

Float32Array = NDArray[np.float32]

# How long before its first case is due a schedule is first forecast.
FORECAST_LEAD_SECONDS = 2 * HOUR
# Bins of remaining time: under 3 minutes wide at 10 minutes, and 15 minutes wide at 5 hours.
BIN_COUNT = 128
HORIZON_SECONDS = 2 * DAY
BIN_EDGES = HORIZON_SECONDS * (np.arange(BIN_COUNT + 1) / BIN_COUNT) ** 2
_BIN_CENTRES = (BIN_EDGES[:-1] + BIN_EDGES[1:]) / 2

# A curve is a sum of smooth step functions, one per hour after the day's start.
_STEP_HOURS = np.arange(1.0, 16.0)
_STEP_WIDTH_HOURS = 0.4
# Wider steps for a room not seen in training, whose working hours are unknown.
_UNSEEN_ROOM_STEP_WIDTH_HOURS = 0.8
# One more basis function, about half the log of the remaining time, which rescales the whole forecast.
_SCALE_BASIS = np.log(np.arange(BIN_COUNT) + 6)
# A component has one coefficient per step function, followed by these three.
SCALE_INDEX, INTERCEPT_INDEX, SHARPNESS_INDEX = range(len(_STEP_HOURS), len(_STEP_HOURS) + 3)
BASIS_COUNT = SCALE_INDEX + 1
COEFFICIENTS_PER_COMPONENT = SHARPNESS_INDEX + 1

# The prior log weight of each component: booked cases with add-ons; booked cases only; booked cases at a much higher or
# lower speed; and booked cases with a long wait and extra work.
_PRIOR_INTERCEPTS = np.array([0.0, -1.0, -2.0, -2.0], dtype=np.float32)[:, np.newaxis]
COMPONENT_COUNT = len(_PRIOR_INTERCEPTS)
# The third component multiplies (remaining time + 15 minutes) by a log-normal with this sigma.
_SPEED_SIGMA = 0.25
# The fourth component adds an exponential wait and exponential extra work with these means.
_MEAN_WAIT_SECONDS = HOUR
_MEAN_EXTRA_WORK_SECONDS = 5 * HOUR
# The tails are widened by 5% to allow for parameter uncertainty and drift.
_WIDENED_LEVELS = ndtr(1.05 * ndtri(SAMPLE_LEVELS))
_MIN_BIN_PROBABILITY = 1e-6
_SATURDAY = 5


class WorkingDay(NamedTuple):
    """The working day of a schedule. `day_start` is the site's typical first-case start on that day."""

    site: str
    day_start: float
    weekday: int


class CalibrationTerm(NamedTuple):
    """One feature of a room's state, with a value for each tick. `kind` selects the prior of its coefficients."""

    kind: str
    values: Sequence[float] = (1.0,)
    category: str = ""

    @property
    def name(self) -> str:
        return f"{self.kind} {self.category}".strip()


def build_terms(
    schedule: ScheduleView, simulation: SimulationResult, day: WorkingDay, timestamps: Sequence[float]
) -> list[CalibrationTerm]:
    """Return the terms for `schedule`, which was simulated at `timestamps`, scaled to lie mostly in [-1, 1]."""

    def clip_day_hours(event_times: Iterable[float], min_hours: float, max_hours: float) -> list[float]:
        return [min(max((event_time - day.day_start) / HOUR, min_hours), max_hours) for event_time in event_times]

    def build_constant_term(kind: str, value: float = 1.0, category: str = "") -> CalibrationTerm:
        return CalibrationTerm(kind, [value] * len(timestamps), category)

    booked_end_times = simulation.booked_end_times[:, MEDIAN_SAMPLE_INDEX].tolist()
    [opening_hours] = clip_day_hours([schedule.start_time], 0.5, 2.5)
    terms = [
        build_constant_term("always"),
        build_constant_term("site", category=day.site),
        build_constant_term("room", category=f"{day.site}/{schedule.room}"),
        build_constant_term("weekday", category=str(day.weekday)),
        CalibrationTerm("hour", [hours / 4 - 1 for hours in clip_day_hours(timestamps, 0, 14)]),
        build_constant_term("late opening", opening_hours / 2 - 0.25),
        CalibrationTerm("listed end", [(hours - 7) / 4 for hours in clip_day_hours(booked_end_times, 3, 11)]),
    ]
    if day.weekday >= _SATURDAY:
        terms.append(build_constant_term("weekend"))
    if schedule.waiting:
        terms.append(build_constant_term("cases waiting", math.log1p(len(schedule.waiting))))
        # A schedule that appears far too long for one day usually has short cases.
        weight = min(len(schedule.waiting) / 4, 1)
        terms.append(
            CalibrationTerm("overfull", [(hours - 9) / 4 * weight for hours in clip_day_hours(booked_end_times, 9, 17)])
        )
    else:
        terms.append(build_constant_term("none waiting"))
    if schedule.first_start is None:
        terms.append(build_constant_term("not opened"))
    elif schedule.running is None:
        idle_seconds = (max(timestamp - (schedule.free_since or timestamp), 0.0) for timestamp in timestamps)
        terms.append(build_constant_term("between cases"))
        terms.append(CalibrationTerm("time idle", [math.log1p(seconds / (30 * MINUTE)) for seconds in idle_seconds]))
    return terms


def _build_speed_kernel() -> FloatArray:
    log_centres = np.log(_BIN_CENTRES + HOUR / 4)
    log_differences = np.subtract.outer(log_centres, log_centres)
    weights = np.exp(-((log_differences / _SPEED_SIGMA) ** 2) / 2) * np.gradient(log_centres)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _build_extra_work_kernel() -> FloatArray:
    delays = np.maximum(BIN_EDGES - _BIN_CENTRES[:, np.newaxis], 0.0)
    survival = (
        _MEAN_EXTRA_WORK_SECONDS * np.exp(-delays / _MEAN_EXTRA_WORK_SECONDS)
        - _MEAN_WAIT_SECONDS * np.exp(-delays / _MEAN_WAIT_SECONDS)
    ) / (_MEAN_EXTRA_WORK_SECONDS - _MEAN_WAIT_SECONDS)
    return -np.diff(survival)


# Maps the booked-only bin probabilities to those of the last two components, concatenated. Rounding removes subnormal
# numbers, which are slow to process.
_COMPONENT_KERNELS = np.hstack((_build_speed_kernel(), _build_extra_work_kernel())).round(9).astype(np.float32)


def compute_log_bin_probabilities(simulation: SimulationResult, timestamps: Sequence[float]) -> Float32Array:
    """Return the log probability of ending in each bin, with shape (ticks, components, bins)."""
    cumulative = np.zeros((len(timestamps), 2, BIN_COUNT + 1), dtype=np.float32)
    for row, upper_edges in enumerate(np.add.outer(timestamps, BIN_EDGES[1:])):
        cumulative[row, 0, 1:] = simulation.end_times[row].searchsorted(upper_edges)
        cumulative[row, 1, 1:] = simulation.booked_end_times[row].searchsorted(upper_edges)
    probabilities = np.empty((len(timestamps), COMPONENT_COUNT, BIN_COUNT), dtype=np.float32)
    np.divide(cumulative[..., 1:] - cumulative[..., :-1], SAMPLE_COUNT, out=probabilities[:, :2])
    # One product per tick, since the rounding of a single large product would depend on the number of ticks.
    probabilities[:, 2:] = (probabilities[:, 1:2] @ _COMPONENT_KERNELS).reshape(len(timestamps), -1, BIN_COUNT)
    probabilities += _MIN_BIN_PROBABILITY
    np.log(probabilities, out=probabilities)
    return probabilities


@lru_cache(maxsize=2048)
def evaluate_basis(minutes_since_day_start: int, step_width_hours: float = _STEP_WIDTH_HOURS) -> Float32Array:
    """Return the curve's basis functions, with shape (`BASIS_COUNT`, bins)."""
    hours = minutes_since_day_start / 60 + _BIN_CENTRES / HOUR
    step_scores = (hours - _STEP_HOURS[:, np.newaxis]) / step_width_hours
    step_values = (1 + np.tanh(step_scores / 2)) / 2
    return np.vstack((step_values, _SCALE_BASIS), dtype=np.float32)


def compute_joint_probabilities(
    coefficients: Float32Array, log_bin_probabilities: Float32Array, basis: Float32Array
) -> Float32Array:
    """Return the probability of each component and bin, for a batch along the first axis."""
    logits = coefficients[..., :BASIS_COUNT] @ basis
    logits += log_bin_probabilities * (1 + coefficients[..., SHARPNESS_INDEX, np.newaxis])
    logits += _PRIOR_INTERCEPTS + coefficients[..., INTERCEPT_INDEX, np.newaxis]
    logits -= logits.max(axis=(-2, -1), keepdims=True)
    weights: Float32Array = np.exp(logits, out=logits)
    weights /= weights.sum(axis=(-2, -1), keepdims=True)
    return weights


_COEFFICIENTS_PER_TERM = COMPONENT_COUNT * COEFFICIENTS_PER_COMPONENT


class EndTimeCalibrator(BaseModel):
    """Each term's coefficients, by component. The term of a site or room not seen in training is omitted."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    coefficients: dict[
        str, Annotated[tuple[float, ...], Field(min_length=_COEFFICIENTS_PER_TERM, max_length=_COEFFICIENTS_PER_TERM)]
    ]

    @cached_property
    def _arrays(self) -> dict[str, Float32Array]:
        return {name: np.array(values, dtype=np.float32) for name, values in self.coefficients.items()}

    def calibrate_end_times(
        self, schedule: ScheduleView, simulation: SimulationResult, day: WorkingDay, timestamps: Sequence[float]
    ) -> FloatArray:
        """Reweight the simulated end times.

        Args:
            schedule: The room's schedule.
            simulation: The result of `simulate_ticks` for `schedule`.
            day: The working day of `schedule`.
            timestamps: The time of each tick, in seconds since the epoch.

        Returns:
            Each tick's sorted samples of the day's end time, none earlier than the matching sample of the running
            case's end.
        """
        terms = build_terms(schedule, simulation, day, timestamps)
        known_terms = {name: term for term in terms if (name := term.name) in self._arrays}
        values = np.array([term.values for term in known_terms.values()], dtype=np.float32).T.copy()
        coefficients = values[:, np.newaxis] @ np.array([self._arrays[name] for name in known_terms])
        is_known_room = any(term.kind == "room" for term in known_terms.values())
        step_width = _STEP_WIDTH_HOURS if is_known_room else _UNSEEN_ROOM_STEP_WIDTH_HOURS
        basis = [evaluate_basis(round((timestamp - day.day_start) / MINUTE), step_width) for timestamp in timestamps]
        bin_probabilities = compute_joint_probabilities(
            coefficients.reshape(len(timestamps), COMPONENT_COUNT, -1),
            compute_log_bin_probabilities(simulation, timestamps),
            np.array(basis),
        ).sum(axis=1)
        cumulative = np.zeros((len(timestamps), BIN_COUNT + 1))
        bin_probabilities.cumsum(axis=1, out=cumulative[:, 1:])
        end_times = simulation.end_times.copy()
        for row, timestamp in enumerate(timestamps):
            if end_times.item(row, MEDIAN_SAMPLE_INDEX) - timestamp <= HORIZON_SECONDS * 3 / 4:
                end_times[row] = np.interp(_WIDENED_LEVELS, cumulative[row], timestamp + BIN_EDGES)
        return np.maximum(end_times, simulation.running_end_times, out=end_times)
