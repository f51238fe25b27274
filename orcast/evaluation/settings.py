"""The `[evaluation]` table of the settings file."""

from datetime import time
from typing import Annotated

from pydantic import Field

from orcast.config.sites import Settings, TimeOfDay

Fraction = Annotated[float, Field(ge=0, le=1, strict=True)]


class EvaluationSettings(Settings):
    """The `[evaluation]` table: the report's assumptions, and limits on how much it replays.

    Attributes:
        decision_hours: How many hours before a shift end the relief decision is made, from 1 to 4.
        relief_share: The fraction of detected overruns that lead to a handover, from 0 to 1.
        needless_share: The fraction of false alarms that lead to a handover, from 0 to 1.
        input_cases: The maximum number of cases used to measure the value of each input. 0 skips that section.
        room_days: The maximum number of days replayed to score rooms and alerts. 0 skips that section.
        advice_days: The maximum number of site-days simulated to score advice. 0 skips that section.
        relief_days: The maximum number of each site's latest days on which the relief advice is simulated.
        room_every_minutes: The minutes between forecasts in the replay of rooms, from 1 to 60.
        room_hour: The local time of day at which rooms' end times are compared with the schedule.
    """

    # The defaults of these three are the live-duration paper's.
    decision_hours: int = Field(default=1, ge=1, le=4, strict=True)
    relief_share: Fraction = 0.1
    needless_share: Fraction = 0.1
    # Limits for the slower sections.
    input_cases: int = Field(default=200, ge=0, strict=True)
    room_days: int = Field(default=20, ge=0, strict=True)
    advice_days: int = Field(default=20, ge=0, strict=True)
    relief_days: int = Field(default=60, ge=1, strict=True)
    room_every_minutes: int = Field(default=5, ge=1, le=60, strict=True)
    room_hour: TimeOfDay = time(13)
