"""The forecast for a site's recovery room. It contains no case ids."""

from pydantic import Field

from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message


class RecoveryInterval(Message):
    """One half hour on the clock. The occupancy fields are null at a site with no recovery-room times."""

    start: Instant = Field(description="The start of the half hour")
    end: Instant = Field(description="The end of the half hour")
    expected_arrivals: float = Field(description="The mean number of cases that end in it, from now on")
    expected_occupancy: float | None = Field(default=None, description="The mean number of patients at its end")
    occupancy_low: int | None = Field(default=None, description="The 10% quantile of that number")
    occupancy_high: int | None = Field(default=None, description="The 90% quantile of that number")
    full_probability: float | None = Field(default=None, description="The probability that every bay is then in use")


class RecoveryForecast(Message):
    """Arrivals in a site's recovery room, and its occupancy where that is known."""

    site: str = Field(description="The site's name")
    as_of: Instant = Field(description="The time of the forecast")
    bays: int | None = Field(default=None, description="The number of bays, if the settings give it")
    intervals: list[RecoveryInterval] = Field(description="Consecutive half hours, from the one that contains `as_of`")
