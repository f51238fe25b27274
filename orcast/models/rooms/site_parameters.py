"""A site's distributions of turnovers, start delays, cancellations, add-ons and moves."""

from collections.abc import Sequence
from typing import Annotated, TypedDict

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from orcast.common.arrays import FloatArray
from orcast.common.time import HOUR
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS

Quantiles = Annotated[tuple[float, ...], Field(min_length=len(QUANTILE_LEVELS), max_length=len(QUANTILE_LEVELS))]

# The hours before a case is due at which the probability of cancellation or no-show is estimated.
LEAD_HOURS = (-2, -1, 0, 1, 2, 4, 8)
# The length of hourly parameters, counted from the start of a room's first case.
SCHEDULE_HOURS = 16
# An unscheduled case that starts within this time of its booking is a same-day case.
SAME_DAY_SECONDS = 12 * HOUR
# A case added within this time after a schedule ends belongs to the same day.
REFILL_MINUTES = 60
# The minimum number of observations for estimating a parameter.
MIN_SAMPLE_COUNT = 20
DEFAULT_CANCELLATION_RATE = 0.03
_MIN_NOTICE_SECONDS = HOUR / 2

HourlyValues = Annotated[tuple[float, ...], Field(min_length=SCHEDULE_HOURS, max_length=SCHEDULE_HOURS)]
_ZERO_BY_HOUR = (0.0,) * SCHEDULE_HOURS
_DEFAULT_CANCELLATION_RATES = (DEFAULT_CANCELLATION_RATE,) * len(LEAD_HOURS)


def is_booked_in_advance(booked_time: float, start_time: float, *, is_scheduled: bool) -> bool:
    """Return whether a case was on a schedule before `start_time`. With no scheduling feed, it appears at its start."""
    return is_scheduled or start_time - booked_time > _MIN_NOTICE_SECONDS


def compute_quantiles(minutes: Sequence[float] | FloatArray) -> tuple[float, ...]:
    return tuple(np.quantile(minutes, QUANTILE_LEVELS).round(2).tolist())


def _interpolate_quantiles(low: float, median: float, high: float) -> tuple[float, ...]:
    """Interpolate quantiles linearly through the 5th (`low`), 50th (`median`) and 95th (`high`) percentiles."""
    return tuple(np.interp(QUANTILE_LEVELS, (0.05, 0.5, 0.95), (low, median, high)).round(2).tolist())


class RoomProfile(BaseModel):
    """A room's use in the training data.

    Attributes:
        services: The services that it takes. An empty name represents cases with no service.
        usual_minutes: The start and end of its usual hours, in minutes from the site's `day_start`, if they are known.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    services: tuple[str, ...] = ()
    usual_minutes: tuple[float, float] | None = None


class EstimateReliability(BaseModel):
    """The accuracy of rooms' own estimates of their remaining time. The defaults are the prior.

    Attributes:
        weight: The mixture weight of a new estimate. The model's forecast has the rest.
        log_bias: The median of log(actual / estimated).
        log_sigma: The standard deviation of log(actual / estimated).
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    weight: float = Field(default=0.75, ge=0, lt=1)
    log_bias: float = 0.0
    log_sigma: float = Field(default=0.35, gt=0)


class RecoveryParameters(BaseModel):
    """A site's use of its recovery room.

    Attributes:
        stay_minutes: The quantiles of the time from `recovery_in` to `recovery_out`.
        transfer_minutes: The median time from the end of a case to `recovery_in`. It can be negative.
        admission_fraction: The fraction of cases that go there, among those whose `destination` allows it.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    stay_minutes: Quantiles
    transfer_minutes: float
    admission_fraction: float = Field(ge=0, le=1)


class SiteParameters(BaseModel):
    """One site's parameters, with durations in minutes. A field with too little training data keeps its default.

    `HourlyValues` are indexed by hours since the start of a room's first case, so they need no time zone. An add-on
    joins a schedule in progress; a refill joins within `REFILL_MINUTES` after it has ended.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True)

    turnover: Quantiles = _interpolate_quantiles(15, 30, 60)
    room_turnover_offsets: Annotated[dict[str, float], Field(alias="room_shifts")] = Field(
        default_factory=dict, description="Added to a room's turnovers"
    )
    first_delay: Quantiles = _interpolate_quantiles(-5, 5, 35)
    later_delay: Quantiles = Field(
        default=_interpolate_quantiles(-60, -10, 20), description="The start delay of a later case whose room is ready"
    )
    unscheduled_wait: Quantiles = Field(
        default=_interpolate_quantiles(15, 45, 120), description="From booking to start, if the room is free"
    )
    add_on_minutes: Quantiles = Field(
        default=_interpolate_quantiles(70, 130, 270), description="Including the preceding turnover"
    )
    refill_minutes: Quantiles = Field(
        default=_interpolate_quantiles(90, 150, 290), description="Measured from the end of the previous case"
    )
    add_on_rates: Annotated[HourlyValues, Field(alias="add_ons")] = Field(
        default=_ZERO_BY_HOUR, description="The expected number of add-ons in each hour"
    )
    refill_probabilities: Annotated[HourlyValues, Field(alias="refills")] = Field(
        default=_ZERO_BY_HOUR, description="The probability of a refill, by the hour in which a schedule ends"
    )
    move_probabilities: Annotated[HourlyValues, Field(alias="moves")] = Field(
        default=_ZERO_BY_HOUR, description="The probability of a move, by the hour in which a case would end"
    )
    remaining_move_fractions: Annotated[HourlyValues, Field(alias="moves_to_come")] = Field(
        default=_ZERO_BY_HOUR, description="The fraction of moves made in or after each hour"
    )
    cancellation_rates: Annotated[tuple[float, ...], Field(alias="cancellations")] = Field(
        default=_DEFAULT_CANCELLATION_RATES, description="At each of `LEAD_HOURS`"
    )
    same_day_fraction: Annotated[float, Field(alias="same_day")] = Field(
        default=0.9, description="The fraction of unscheduled cases done within 12 hours of booking"
    )
    correlation: float = Field(default=0.1, description="Of duration residuals within a room-day")
    day_start: Annotated[float | None, Field(alias="opening")] = Field(
        default=None, description="The typical first-case start on a reference day, in epoch seconds"
    )
    room_profiles: dict[str, RoomProfile] = Field(default_factory=dict)
    estimate_reliability: EstimateReliability = EstimateReliability()
    recovery: RecoveryParameters | None = None

    def get_median_turnover(self, room: str) -> float:
        return self.turnover[MEDIAN_INDEX] + self.room_turnover_offsets.get(room, 0.0)


class FittedParameters(TypedDict, total=False):
    """The fields of `SiteParameters` that had enough training data."""

    turnover: Quantiles
    room_turnover_offsets: dict[str, float]
    first_delay: Quantiles
    later_delay: Quantiles
    unscheduled_wait: Quantiles
    add_on_minutes: Quantiles
    refill_minutes: Quantiles
    add_on_rates: HourlyValues
    refill_probabilities: HourlyValues
    move_probabilities: HourlyValues
    remaining_move_fractions: HourlyValues
    cancellation_rates: tuple[float, ...]
    same_day_fraction: float
    correlation: float
