"""A site's time zone, shifts, rooms and alert thresholds."""

import re
from collections.abc import Collection
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self, get_args
from zoneinfo import ZoneInfo

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from orcast.common.limits import MAX_MOVES

Weekday = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday)


def normalize_label(label: str | None) -> str:
    """Return `label` with letter case and whitespace normalized, for comparison."""
    return " ".join((label or "").casefold().split())


def _parse_time_of_day(value: object) -> time:
    # By default, pydantic would parse 15 or 1500 as seconds after midnight.
    if isinstance(value, time) and value.tzinfo is None:
        return value
    if isinstance(value, str) and (match := re.fullmatch(r"(\d\d?):(\d\d)(:00)?", value.strip())):
        hour, minute = int(match[1]), int(match[2])
        return time(0) if (hour, minute) == (24, 0) else time(hour, minute)
    raise ValueError('write a local time on the 24-hour clock, in quotes, as in "15:00"')


def _parse_date(value: object) -> object:
    return date.fromisoformat(value) if isinstance(value, str) else value


def _parse_weekday(value: object) -> object:
    text = str(value).strip().lower()
    return next((day for day in WEEKDAYS if text in (day, day[:3])), value)


TimeOfDay = Annotated[time, BeforeValidator(_parse_time_of_day)]
WeekdayInput = Annotated[Weekday, BeforeValidator(_parse_weekday)]
ShiftEnds = Annotated[tuple[TimeOfDay, ...], Field(max_length=48)]
Minutes = Annotated[float, Field(gt=0, le=24 * 60, strict=True)]


class Settings(BaseModel):
    """The base of every settings model: it is immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class AlertThresholds(Settings):
    """The probability thresholds of an alert. The gap between them stops it from switching on and off repeatedly.

    Attributes:
        enabled: Whether the alert is raised at all.
        raise_at: The probability at which the alert is raised, from 0.5 to 0.95.
        clear_at: The probability below which the alert clears. It must be at least 0.05, and below `raise_at`.
    """

    enabled: bool = True
    raise_at: float = Field(default=0.7, ge=0.5, le=0.95)
    clear_at: float = Field(default=0.15, ge=0.05, le=0.95)

    @model_validator(mode="after")
    def _validate_hysteresis(self) -> Self:
        if self.clear_at >= self.raise_at:
            raise ValueError(f"clear_at must be below raise_at; got clear_at={self.clear_at}, raise_at={self.raise_at}")
        return self


class ShiftOverrunSettings(AlertThresholds):
    """The `[sites.NAME.alerts.shift_overrun]` table.

    Attributes:
        lead_minutes: How long before a shift end the alert can be raised, up to 1440.
        least_minutes: The alert is raised only if the room is likely to run at least this many minutes past the shift
            end, from 0 to 1440.
    """

    lead_minutes: Minutes = 120
    least_minutes: float = Field(default=0, ge=0, le=24 * 60, strict=True)


class FinishingSoonSettings(AlertThresholds):
    """The `[sites.NAME.alerts.finishing_soon]` table.

    Attributes:
        lead_minutes: The alert is raised when the case is likely to end within this many minutes, up to 1440.
    """

    lead_minutes: Minutes = 20


class StaleCaseSettings(Settings):
    """The `[sites.NAME.alerts.stale_case]` table.

    Attributes:
        enabled: Whether the alert is raised at all.
        silent_minutes: How long a running case's vitals can be missing, up to 1440.
        uncharted_minutes: How long the stop can be missing once the case appears to have ended, up to 1440.
    """

    enabled: bool = True
    silent_minutes: Minutes = 15
    uncharted_minutes: Minutes = 30


class StaleFeedSettings(Settings):
    """The `[sites.NAME.alerts.stale_feed]` table.

    Attributes:
        enabled: Whether a site whose records have stopped gets this alert. No new overrun is raised while it is open.
    """

    enabled: bool = True


class MoveCaseSettings(Settings):
    """The `[sites.NAME.alerts.move_case]` table.

    Attributes:
        enabled: Whether the alert is raised at all.
        lead_minutes: How long before the case would start in its new room the alert can be raised, up to 1440.
    """

    enabled: bool = True
    lead_minutes: Minutes = 60


class RecoveryFullSettings(AlertThresholds):
    """The `[sites.NAME.alerts.recovery_full]` table. The alert needs `bays`, and a model that learned stays.

    Attributes:
        raise_at: The probability at which the alert is raised, from 0.5 to 0.95.
        lead_minutes: How far ahead the alert looks, up to 240.
    """

    raise_at: float = Field(default=0.5, ge=0.5, le=0.95)
    lead_minutes: float = Field(default=90, gt=0, le=240, strict=True)


class AlertSettings(Settings):
    """The `[sites.NAME.alerts]` table, with one subtable for each type of alert.

    Attributes:
        shift_overrun: A room is likely to run past a shift end.
        finishing_soon: A case is likely to end soon.
        stale_case: A case's records are missing or inconsistent.
        stale_feed: The site's records have stopped.
        move_case: Moving a case to another room would save overtime.
        recovery_full: Every bay of the recovery room is likely to be in use.
    """

    shift_overrun: ShiftOverrunSettings = ShiftOverrunSettings()
    finishing_soon: FinishingSoonSettings = FinishingSoonSettings()
    stale_case: StaleCaseSettings = StaleCaseSettings()
    stale_feed: StaleFeedSettings = StaleFeedSettings()
    move_case: MoveCaseSettings = MoveCaseSettings()
    recovery_full: RecoveryFullSettings = RecoveryFullSettings()


class AdviceSettings(Settings):
    """The `[sites.NAME.advice]` table: the limits and costs that plans, moves and add-on placements use.

    Attributes:
        max_moves: The maximum number of moves in a plan, and of open `move_case` alerts, from 0 to 20.
        least_saving_minutes: The minimum expected overtime that a move must save, before the day starts. It is a mean:
            such a move saves nothing on most days, and an hour on some.
        least_saving_today_minutes: The same minimum, once the day's first case has started.
        surgeon_travel_minutes: The time from the end of a surgeon's case to the start of their next case in another
            room, from 0 to 1440.
        notice_minutes: The time from assigning a case to a room until it can start there, from 0 to 1440.
        room_waits: The fraction of patients for whom a room may have to wait, from 0.01 to 0.5. It sets the times by
            which patients must be ready.
        overtime_cost: The cost of an hour of overtime, in idle hours, from 0.1 to 20.
        first_start: The local time at which a list with no start times begins.
        match_services: Whether a room gets only cases of the services that it takes, within its usual hours. Both are
            learned in training. A room with no history takes the services on its list that day. `false` lets any case
            go to any room.
    """

    max_moves: int = Field(default=4, ge=0, le=MAX_MOVES, strict=True)
    least_saving_minutes: Minutes = 3
    least_saving_today_minutes: Minutes = 10
    surgeon_travel_minutes: float = Field(default=10, ge=0, le=24 * 60, strict=True)
    notice_minutes: float = Field(default=20, ge=0, le=24 * 60, strict=True)
    room_waits: float = Field(default=0.05, ge=0.01, le=0.5, strict=True)
    overtime_cost: float = Field(default=1.75, ge=0.1, le=20, strict=True)
    first_start: TimeOfDay = time(8)
    match_services: bool = True


class EquipmentSettings(Settings):
    """A `[sites.NAME.equipment.ITEM]` table: equipment of which the site has a limited number, such as a robot.

    Attributes:
        count: How many the site has, from 1 to 100. A case holds one from its start to its end.
        procedures: A case needs one if its procedure contains any of these texts, in any letter case. It is required.
        rooms: The only rooms to which such a case can be moved or added. The default is any room.
    """

    count: int = Field(default=1, ge=1, le=100, strict=True)
    procedures: tuple[Annotated[str, Field(pattern=r"\S")], ...] = Field(min_length=1)
    rooms: tuple[str, ...] = ()


class CapacitySettings(Settings):
    """The `[sites.NAME.capacity]` table, for block allocation and scenarios.

    Attributes:
        block_schedule: The path of a sheet with the site's blocks. By default, they are inferred from history.
        hour_cost: The cost of staffing one room for one hour. With it, savings are also given in money.
        currency: The symbol to print before amounts of money, such as `"$"`.
    """

    block_schedule: Path | None = None
    hour_cost: float | None = Field(default=None, gt=0, le=1e9)
    currency: str = Field(default="", max_length=8)


class RoleSettings(Settings):
    """A `[sites.NAME.staffing.roles.ROLE]` table. An empty one describes someone who can cover a room alone.

    Attributes:
        covers_rooms: Whether the role can be a room's provider. If it is false, the role gets no advice.
        can_supervise: Whether the role can supervise other providers, while it does not cover a room itself.
        supervision_ratio: If set, the role needs a supervisor, who then has at most this many rooms, from 1 to 10.
    """

    covers_rooms: bool = True
    can_supervise: bool = False
    supervision_ratio: int | None = Field(default=None, ge=1, le=10, strict=True)

    @model_validator(mode="after")
    def _validate_supervision(self) -> Self:
        if self.can_supervise and self.supervision_ratio:
            raise ValueError("a role with a supervision_ratio cannot have can_supervise = true")
        return self


_SUPERVISOR_ROLES = ("attending", "consultant", "anaesthetist", "anesthetist", "anaesthesiologist", "anesthesiologist")
_BUILT_IN_ROLES = {
    **dict.fromkeys(("", "provider"), RoleSettings()),
    **dict.fromkeys(_SUPERVISOR_ROLES, RoleSettings(can_supervise=True)),
    **dict.fromkeys(("crna", "caa", "nurse anaesthetist", "nurse anesthetist"), RoleSettings(supervision_ratio=4)),
    **dict.fromkeys(("resident", "trainee", "registrar", "fellow"), RoleSettings(supervision_ratio=2)),
}


class StaffingSettings(Settings):
    """The `[sites.NAME.staffing]` table: the costs and rules of the advice about a roster.

    Attributes:
        handoff_cost_minutes: The overtime that is worth paying to avoid one change of provider during a case, from 0
            to 1440.
        break_minutes: The length of a break, up to 1440.
        call_in_at: The probability of too few teams at which a `call_in` alert is raised, from 0.1 to 0.95.
        show_names_to: Who sees the names of staff: `"writers"` of the site, or all its `"readers"`. A wall display
            never does.
        roles: Roles by name, in any letter case. They add to or replace the built-in ones.
    """

    handoff_cost_minutes: float = Field(default=30, ge=0, le=24 * 60, strict=True)
    break_minutes: Minutes = 30
    call_in_at: float = Field(default=0.6, ge=0.1, le=0.95, strict=True)
    show_names_to: Literal["writers", "readers"] = "writers"
    roles: dict[str, RoleSettings] = Field(default_factory=dict)

    def find_role(self, name: str | None) -> RoleSettings | None:
        """Return the settings of the role `name`, or None if it is unknown. No name means a sole provider."""
        key = (name or "").casefold()
        configured_roles = (role for role_name, role in self.roles.items() if role_name.casefold() == key)
        return next(configured_roles, _BUILT_IN_ROLES.get(key))


class RecoverySettings(Settings):
    """The `[sites.NAME.recovery]` table.

    Attributes:
        bays: The number of staffed bays in the recovery room, from 1 to 500.
    """

    bays: int | None = Field(default=None, ge=1, le=500, strict=True)


class ShiftSettings(Settings):
    """Exceptions to the usual shift ends, for a site or a room.

    Attributes:
        weekdays: The local times of the shift ends on a weekday, as in `saturday = ["13:00"]`. An empty list means
            none.
        dates: The local times of the shift ends on a date, as in `2027-12-24 = ["12:00"]`. It overrides `weekdays`.
    """

    weekdays: dict[WeekdayInput, ShiftEnds] = Field(default_factory=dict)
    dates: dict[Annotated[date, BeforeValidator(_parse_date)], ShiftEnds] = Field(default_factory=dict)


class RoomSettings(ShiftSettings):
    """A `[sites.NAME.rooms.ROOM]` table. ROOM must be spelt as in the bookings, and unset keys default to the site's.

    A room with a table is on the board, and is offered for add-ons, even on a day when it has no cases.

    Attributes:
        shift_ends: The local times of the room's usual shift ends, in place of the site's.
        staffed_hours: The local start and end of the period in which an add-on can start, and within which the room
            must finish if it gets a moved case. `["19:00", "07:00"]` crosses midnight. The default is learned in
            training.
        services: The services whose add-ons and moved cases the room accepts, in any letter case. The default is
            learned in training.
        closed_on: Dates on which the room gets no add-on or moved case, and its bookings need another room.
    """

    shift_ends: ShiftEnds | None = None
    staffed_hours: tuple[TimeOfDay, TimeOfDay] | None = None
    services: tuple[str, ...] = ()
    closed_on: tuple[Annotated[date, BeforeValidator(_parse_date)], ...] = ()


class Site(ShiftSettings):
    """A `[sites.NAME]` table. NAME is the `site` of the bookings, which is `main` by default.

    Times of day are local, on the 24-hour clock and in quotes. The methods take and return seconds since the epoch.

    Attributes:
        timezone: The IANA name of the site's time zone, such as `"America/Chicago"`. It is required.
        shift_ends: The local times of the usual shift ends, at most 48.
        day_starts: The local time at which a working day starts. Earlier cases belong to the previous day.
        no_show_minutes: A case is no longer expected once its room has been empty for this long since it was due, up to
            1440. The next case of a list that has started is kept for longer.
        handover_minutes: A room that should end within this many minutes of a shift end is marked as about to finish.
        estimate_grace_minutes: A room's own estimate leaves the board this many minutes after the time that it named.
        rooms: Settings for the rooms that differ from the site, by room name.
        alerts: The thresholds and lead times of the alerts.
        advice: The limits and costs for plans, moves and add-ons.
        staffing: The costs and rules of the advice about a roster.
        capacity: The block schedule and the cost of an hour.
        recovery: The size of the recovery room.
        equipment: The equipment that is limited in number, by name.
    """

    timezone: ZoneInfo
    shift_ends: ShiftEnds = ()
    day_starts: TimeOfDay = time(5)
    no_show_minutes: Minutes = 120
    handover_minutes: Minutes = 20
    estimate_grace_minutes: Minutes = 10
    rooms: dict[str, RoomSettings] = Field(default_factory=dict)
    alerts: AlertSettings = AlertSettings()
    advice: AdviceSettings = AdviceSettings()
    staffing: StaffingSettings = StaffingSettings()
    capacity: CapacitySettings = CapacitySettings()
    recovery: RecoverySettings = RecoverySettings()
    equipment: dict[str, EquipmentSettings] = Field(default_factory=dict)

    def find_required_equipment(self, procedure: str | None) -> tuple[str, ...]:
        """Return the names of the equipment that `procedure` needs."""
        if not (self.equipment and procedure):
            return ()
        text = normalize_label(procedure)
        return tuple(
            name
            for name, settings in self.equipment.items()
            if any(normalize_label(pattern) in text for pattern in settings.procedures)
        )

    def get_shift_ends_between(self, room: str | None, after: float, until: float) -> list[float]:
        """Return the timestamps of the shift ends in (`after`, `until`], sorted. With no `room`, use the site's."""
        days = _list_dates(_get_local_date(self.timezone, after), _get_local_date(self.timezone, until))
        return [end for day in days for end in self.get_shift_ends_on(room, day) if after < end <= until]

    def get_shift_ends_on(self, room: str | None, day: date) -> tuple[float, ...]:
        """Return the timestamps of the shift ends of `room` on the local date `day`, sorted.

        The first that is set applies: the room's `dates`, the site's `dates`, the room's `weekdays`, the site's
        `weekdays`, the room's `shift_ends`, the site's `shift_ends`.
        """
        room_settings, weekday = self.rooms.get(room or "", _DEFAULT_ROOM_SETTINGS), WEEKDAYS[day.weekday()]
        for ends in (
            room_settings.dates.get(day),
            self.dates.get(day),
            room_settings.weekdays.get(weekday),
            self.weekdays.get(weekday),
        ):
            if ends is not None:
                return _compute_timestamps(self.timezone, day, ends)
        return _compute_timestamps(
            self.timezone, day, self.shift_ends if room_settings.shift_ends is None else room_settings.shift_ends
        )

    def to_local_datetime(self, timestamp: float) -> datetime:
        """Convert `timestamp` to an aware datetime in the site's time zone."""
        return datetime.fromtimestamp(timestamp, self.timezone)

    def to_timestamp(self, day: date, time_of_day: time) -> float:
        """Convert the local `day` and `time_of_day` to a timestamp."""
        return _compute_timestamps(self.timezone, day, (time_of_day,))[0]

    def get_working_day(self, timestamp: float) -> date:
        """Return the working day that contains `timestamp`. Times before `day_starts` belong to the previous date."""
        day, _ = _compute_working_day(self.timezone, self.day_starts, timestamp)
        return day

    def get_day_end(self, timestamp: float) -> float:
        """Return the timestamp at which the working day that contains `timestamp` ends."""
        _, day_end = _compute_working_day(self.timezone, self.day_starts, timestamp)
        return day_end


_DEFAULT_ROOM_SETTINGS = RoomSettings()


def resolve_site_name(name: str, site_names: Collection[str]) -> str:
    """Return the one of `site_names` that equals `name` but for letter case and surrounding spaces, or else `name`."""
    if name in site_names:
        return name
    matches = [site_name for site_name in site_names if site_name.casefold() == name.strip().casefold()]
    return matches[0] if len(matches) == 1 else name


@lru_cache(maxsize=4096)
def _compute_working_day(zone: ZoneInfo, day_starts: time, timestamp: float) -> tuple[date, float]:
    """Return the working day and its end. It is cached because every room queries the same timestamps at each tick."""
    day = datetime.fromtimestamp(timestamp, zone).date()
    if timestamp < datetime.combine(day, day_starts, zone).timestamp():
        day -= timedelta(days=1)
    return day, datetime.combine(day + timedelta(days=1), day_starts, zone).timestamp()


@lru_cache(maxsize=4096)
def _get_local_date(zone: ZoneInfo, timestamp: float) -> date:
    return datetime.fromtimestamp(timestamp, zone).date()


@lru_cache(maxsize=256)
def _list_dates(first_day: date, last_day: date) -> tuple[date, ...]:
    return tuple(map(date.fromordinal, range(first_day.toordinal(), last_day.toordinal() + 1)))


@lru_cache(maxsize=4096)
def _compute_timestamps(zone: ZoneInfo, day: date, times_of_day: tuple[time, ...]) -> tuple[float, ...]:
    return tuple(sorted({datetime.combine(day, time_of_day, zone).timestamp() for time_of_day in times_of_day}))
