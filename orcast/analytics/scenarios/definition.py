"""The scenario file: the changes to simulate."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from orcast.common.errors import OrcastError, format_validation_error
from orcast.config.settings_file import read_toml
from orcast.config.sites import WEEKDAYS, Settings, ShiftEnds, TimeOfDay, WeekdayInput
from orcast.schemas.records import Name

_MAX_LIST_LENGTH = 500


class AddedRoom(Settings):
    """A room that does not exist today.

    Attributes:
        name: Its name.
        services: The services that it takes. The default is any.
    """

    name: Name
    services: tuple[Name, ...] = ()


class MovedBlock(Settings):
    """A service's cases in one room on one weekday, moved to another room or to another day of the same week.

    Attributes:
        service: The service whose cases move.
        room: The room that they leave.
        weekday: The weekday that they leave.
        to_room: The room that they go to. The default is `room`.
        to_weekday: The weekday that they go to. The default is `weekday`.
    """

    service: Name
    room: Name
    weekday: WeekdayInput
    to_room: Name | None = None
    to_weekday: WeekdayInput | None = None


class RosterShift(Settings):
    """A number of teams that each cover one room for the same hours.

    Attributes:
        count: The number of teams.
        start: The local time at which they start.
        end: The local time at which they end. If it is not after `start`, it is on the next day.
        weekdays: The days on which they work. The default is Monday to Friday.
    """

    count: int = Field(ge=1, le=1000)
    start: TimeOfDay
    end: TimeOfDay
    weekdays: tuple[WeekdayInput, ...] = WEEKDAYS[:5]


class Scenario(Settings):
    """The changes of one scenario. Any may be combined.

    Attributes:
        version: The file format's version.
        site: The one site to change. The default is every site.
        closed_rooms: Rooms that close. Their cases go to other rooms on the same day.
        added_rooms: Rooms that open on every working day, and take cases from rooms that run late.
        moved_blocks: Blocks that move to another room or weekday.
        shift_ends: The new usual shift ends, in place of those of the site and its rooms.
        roster: The usual shifts as they were. With it, cases are also compared with the teams on shift.
        new_roster: The usual shifts in the scenario. It needs `roster`, which is also its default.
        first_cases_on_time: Whether each room's first case starts no later than scheduled.
        turnover_reduction_minutes: The minutes by which every turnover is shorter, down to zero.
        volume_increases: The fraction by which each service's case count grows, as in `{ ENT = 0.1 }`.
        max_overtime_minutes: A case is left unplaced if it would end this long after every suitable room's shift end.
    """

    version: Literal[1] = 1
    site: Name | None = None
    closed_rooms: tuple[Name, ...] = Field(default=(), max_length=_MAX_LIST_LENGTH)
    added_rooms: tuple[AddedRoom, ...] = Field(default=(), max_length=_MAX_LIST_LENGTH)
    moved_blocks: tuple[MovedBlock, ...] = Field(default=(), max_length=_MAX_LIST_LENGTH)
    shift_ends: ShiftEnds | None = None
    roster: tuple[RosterShift, ...] = Field(default=(), max_length=_MAX_LIST_LENGTH)
    new_roster: tuple[RosterShift, ...] = Field(default=(), max_length=_MAX_LIST_LENGTH)
    first_cases_on_time: bool = False
    turnover_reduction_minutes: float = Field(default=0, ge=0, le=90)
    volume_increases: dict[Name, Annotated[float, Field(gt=0, le=2)]] = Field(default_factory=dict)
    max_overtime_minutes: float = Field(default=240, ge=0, le=24 * 60)

    @model_validator(mode="after")
    def _validate_rosters(self) -> Self:
        if self.new_roster and not self.roster:
            raise ValueError("new_roster needs roster, the shifts to compare it with")
        return self


def load_scenario(path: Path) -> Scenario:
    """Load the TOML file at `path`, or raise `OrcastError` with the invalid key."""
    return parse_scenario(read_toml(path), str(path))


def parse_scenario(values: object, location: str) -> Scenario:
    """Validate the dictionary `values`. `location` names its source in an error."""
    try:
        return Scenario.model_validate(values)
    except ValidationError as error:
        raise OrcastError(f"{location}: {format_validation_error(error)}") from None
