"""Rosters, coordinators' staff entries, and the staff advice. A `staff_id` can be a name, so it is never logged."""

from datetime import date, timedelta
from hashlib import blake2b
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from orcast.common import limits
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message
from orcast.schemas.records import Name

StaffActionName = Literal["accept", "move", "stay_late", "sick", "left", "call_in", "break_taken", "undo"]
PositionSource = Literal["advice", "roster", "booking", "coordinator"]
ReliefKind = Literal["between_cases", "during_case", "finish_case", "no_relief"]
StaffState = Literal["expected", "on_call", "free", "in_room", "supervising", "off_duty", "sick"]

REQUIRED_STAFF_ACTION_FIELDS: dict[StaffActionName, tuple[str, ...]] = {
    "accept": ("staff_id", "room"),
    "move": ("staff_id", "room"),
    "stay_late": ("staff_id", "until"),
    "sick": ("staff_id",),
    "left": ("staff_id",),
    "call_in": ("staff_id",),
    "break_taken": ("staff_id",),
    "undo": ("entry_time",),
}

_SITE_DESCRIPTION = "The site's name"
_ROOM_DESCRIPTION = "The room's name"
_STAFF_ID_DESCRIPTION = "The person's id on the roster"


class Shift(Message):
    """One person's period of duty."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    staff_id: Name = Field(description=_STAFF_ID_DESCRIPTION)
    start: Instant = Field(description="The start of the shift")
    end: Instant = Field(description="The end of the shift, at most 48 hours after its start")
    name: Name | None = Field(default=None, description="The name to display, if it differs from `staff_id`")
    role: Name | None = Field(default=None, description="A role in the site's settings. Null can cover a room alone")
    room: Name | None = Field(default=None, description="The room in which the shift starts")
    services: list[Name] = Field(
        default_factory=list,
        max_length=limits.MAX_NAMES_PER_RECORD,
        description="The services that the person can cover, in any letter case. Empty means all",
    )
    call_order: int | None = Field(
        default=None, ge=0, le=limits.MAX_SHIFTS_PER_DAY, description="1 is first call, and goes home last"
    )
    notice_minutes: Annotated[float, Field(ge=0, le=24 * 60, allow_inf_nan=False)] | None = Field(
        default=None, description="If set, the person is on call, and arrives this many minutes after being called"
    )

    @model_validator(mode="after")
    def _validate_duration(self) -> Self:
        if not 0 < self.end.timestamp() - self.start.timestamp() <= timedelta(hours=48).total_seconds():
            raise ValueError("end must be after start, by at most 48 hours")
        return self


class Roster(Message):
    """The shifts that start on one date at one site. It replaces any earlier roster for that date."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    site: Name = Field(description=_SITE_DESCRIPTION)
    as_of: Instant = Field(description="When the roster takes effect")
    day: str = Field(description="The local date, as YYYY-MM-DD")
    shifts: list[Shift] = Field(max_length=limits.MAX_SHIFTS_PER_DAY, description="Every shift that starts that day")

    @field_validator("day")
    @classmethod
    def _normalize_day(cls, day: str) -> str:
        try:
            return date.fromisoformat(day).isoformat()
        except ValueError:
            raise ValueError("expected a date as YYYY-MM-DD") from None


class StaffAction(Message):
    """A coordinator's entry about one person. `as_of` identifies it within its site."""

    site: str = Field(description=_SITE_DESCRIPTION)
    as_of: Instant = Field(description="When the entry was made")
    action: StaffActionName = Field(description="What was entered")
    staff_id: str | None = Field(default=None, description="The person. For `accept`, the one who takes the room")
    room: str | None = Field(default=None, description="For `accept` and `move`, the room")
    until: Instant | None = Field(default=None, description="For `stay_late`, the new end of the shift")
    entry_time: Instant | None = Field(default=None, description="For `undo`, the `as_of` of the entry to undo")
    by: str | None = Field(default=None, description="Who made the entry: a person's name, or a token's")
    idempotency_key: str | None = Field(default=None, description="The `Idempotency-Key` header of its request")

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        required_fields = REQUIRED_STAFF_ACTION_FIELDS[self.action]
        if any(getattr(self, name) in (None, "") for name in required_fields):
            raise ValueError(f"{self.action} needs {' and '.join(required_fields)}")
        return self


class Assignment(Message):
    """A period in which one person covers one room."""

    site: str = Field(description=_SITE_DESCRIPTION)
    staff_id: str = Field(description=_STAFF_ID_DESCRIPTION)
    room: str = Field(description=_ROOM_DESCRIPTION)
    start: Instant = Field(description="When the person took the room")
    end: Instant | None = Field(description="When the person left the room; null while they cover it")
    supervisor_id: str | None = Field(default=None, description="Who supervises, if the person's role needs it")


class StaffStatus(Message):
    """Where one person is."""

    staff_id: str = Field(description=_STAFF_ID_DESCRIPTION)
    name: str = Field(description="The name to display")
    role: str | None = Field(description="The role on the roster")
    services: list[str] = Field(description="The services that the person can cover. Empty means all")
    state: StaffState = Field(description="What the person is doing")
    start: Instant = Field(description="The start of the shift or, once called in, the arrival time")
    end: Instant = Field(description="The end of the shift, including any agreed extension")
    call_order: int | None = Field(description="1 is first call, and goes home last")
    rooms: list[str] = Field(description="The room that the person covers, or the rooms that they supervise")
    source: PositionSource | None = Field(
        description="How the room is known. `advice` means that the advice is assumed to have been followed"
    )
    has_had_break: bool = Field(description="Whether a break has been entered in this shift")


class ReliefAdvice(Message):
    """Who should take over a room from a person whose shift it may outlast."""

    room: str = Field(description=_ROOM_DESCRIPTION)
    kind: ReliefKind = Field(description="When the change happens, or why there is none")
    outgoing_id: str = Field(description="The person who has the room, or who had its last case")
    incoming_id: str | None = Field(description="The person who takes over; null for `finish_case` and `no_relief`")
    at: Instant = Field(description="The expected time of the change or, with no change, of the end of the work")
    shift_end: Instant = Field(description="The end of the outgoing person's shift")
    probability: float = Field(description="The probability that the room runs past `shift_end`")
    overtime_minutes: float = Field(description="The outgoing person's expected overtime if nobody takes over")
    reason: str = Field(description="The reason, as a sentence with no names")
    accepted_at: Instant | None = Field(description="The `as_of` of the entry that accepted it, if any")


class Departure(Message):
    """A person who can go home."""

    staff_id: str = Field(description=_STAFF_ID_DESCRIPTION)
    at: Instant = Field(description="From when the person is unlikely to be needed")
    probability: float = Field(description="The probability of needing the person between `at` and their shift end")


class BreakWindow(Message):
    """A period in which a room is very likely to be in steady surgery, so that its provider can take a break."""

    room: str = Field(description=_ROOM_DESCRIPTION)
    staff_id: str = Field(description="The person who has not had a break")
    start: Instant = Field(description="The earliest start of the break")
    end: Instant = Field(description="The latest end of the break")
    cover_ids: list[str] = Field(description="The free people who can cover the room for the break")


class UncoveredRoom(Message):
    """A room that no assignment covers within the supervision ratios and services."""

    room: str = Field(description=_ROOM_DESCRIPTION)
    since: Instant = Field(description="From when the room has, or is expected to have, a case and no provider")


class StaffingRisk(Message):
    """The demand for teams at one time."""

    at: Instant = Field(description="The time")
    team_count: int = Field(description="How many rooms the people on shift can cover")
    expected_room_count: float = Field(description="The expected number of rooms with a case running")
    probability: float = Field(description="The probability that more than `team_count` rooms have a case running")


class StaffAdvice(Message):
    """One site's staff and the advice about them. It replaces the site's previous message."""

    site: str = Field(description=_SITE_DESCRIPTION)
    as_of: Instant = Field(description="The time of the advice")
    staff: list[StaffStatus] = Field(default_factory=list, description="Everybody on today's roster")
    assignments: list[Assignment] = Field(default_factory=list, description="Who covers each room now")
    reliefs: list[ReliefAdvice] = Field(default_factory=list, description="The changes to come, earliest first")
    departures: list[Departure] = Field(default_factory=list, description="Who can go home, in order")
    breaks: list[BreakWindow] = Field(default_factory=list, description="The windows for breaks, earliest first")
    uncovered: list[UncoveredRoom] = Field(default_factory=list, description="The rooms that cannot be covered")
    risks: list[StaffingRisk] = Field(default_factory=list, description="The demand at each of the next hours")
    entries: list[StaffAction] = Field(default_factory=list, description="The entries in effect, oldest first")
    next_roster: Roster | None = Field(default=None, description="The roster of the next date that has one")


StaffInput = Roster | StaffAction


def compute_staff_key(site: str, staff_id: str) -> str:
    """Return the key by which an alert addresses a person, so that the alert has no name."""
    return blake2b(f"{site}\n{staff_id.casefold()}".encode(), digest_size=8).hexdigest()
