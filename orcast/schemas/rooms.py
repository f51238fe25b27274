"""The site engine's output messages, and coordinators' actions. None contains a procedure or a patient's details."""

from typing import Literal, Self

from pydantic import Field, model_validator

from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message, Overrun, StartIssue

AlertType = Literal[
    "shift_overrun",
    "finishing_soon",
    "stale_case",
    "stale_feed",
    "move_case",
    "recovery_full",
    "relief",
    "call_in",
    "uncovered_room",
]
CaseIssue = Literal["dead_feed", "no_stop", "stop_before_start", StartIssue, "clock_ahead", "overlap"]
FeedIssue = Literal["no_records", "no_vitals", "no_events", "no_medications", "no_bookings"]
StaleCause = Literal[CaseIssue, FeedIssue]
ClearReason = Literal[
    "relieved",
    "unlikely",
    "no_more_cases",
    "room_closed",
    "case_ended",
    "case_moved",
    "case_started",
    "declined",
    "withdrawn",
    "corrected",
    "records_resumed",
    "replaced",
    "expired",
    "disabled",
    "recomputed",
]
RoomState = Literal["waiting", "running", "turnover", "done", "closed"]
ActionName = Literal[
    "acknowledge",
    "unacknowledge",
    "decline",
    "relieved",
    "unrelieved",
    "closed",
    "reopened",
    "estimate",
    "withdraw_estimate",
    "undecline",
    "accept",
    "unaccept",
]
# The actions on a `move_case` alert.
MOVE_ACTIONS: tuple[ActionName, ...] = ("accept", "unaccept", "decline", "undecline")

REQUIRED_ACTION_FIELDS: dict[ActionName, tuple[str, ...]] = {
    "acknowledge": ("alert_id",),
    "unacknowledge": ("alert_id",),
    "decline": ("alert_id",),
    "undecline": ("alert_id",),
    "accept": ("alert_id",),
    "unaccept": ("alert_id",),
    "estimate": ("case_id", "minutes"),
    "withdraw_estimate": ("case_id",),
    "relieved": ("room", "shift_end"),
    "unrelieved": ("room", "shift_end"),
    "closed": ("room",),
    "reopened": ("room",),
}


class RoomCase(Message):
    """A case that is running or still to come. Times are medians, given that it goes ahead in this room."""

    case_id: str
    state: Literal["running", "waiting"]
    scheduled_start: Instant | None = None
    expected_start: Instant
    expected_end: Instant


class RoomOverrun(Overrun):
    """The chance that a room's list runs past a shift end."""

    overtime_minutes: float = Field(description="The mean of the minutes past the shift end, counting none as zero")
    relieved: bool = False


class Room(Message):
    """When a room's day will end. The last one of the day is `done` or `closed`, and has no distribution."""

    site: str
    room: str
    as_of: Instant
    state: RoomState
    closed: bool = Field(default=False, description="A coordinator closed it; a case may still be running")
    cases: list[RoomCase] = Field(default_factory=list)
    remaining_quantiles: list[float] = Field(default_factory=list, description="Minutes, at 5%, 10%, ... 95%")
    listed_quantiles: list[float] = Field(default_factory=list, description="The same, if no case joins its list")
    expected_end: Instant | None = None
    overruns: list[RoomOverrun] = Field(
        default_factory=list,
        description="The shift end from which its overtime counts, the last one passed, and those of the next 24 hours",
    )
    turnover_minutes: float = Field(description="The room's median turnover")
    stranded: list[str] = Field(default_factory=list, description="If closed, the cases that now need another room")


class Alert(Message):
    """Something to act on. The message that clears it has the id of the one that raised it."""

    id: str
    type: AlertType
    state: Literal["raised", "cleared"]
    site: str
    room: str | None = None
    case_id: str | None = None
    as_of: Instant
    shift_end: Instant | None = None
    probability: float | None = None
    expected_end: Instant | None = None
    cause: StaleCause | None = None
    message: str
    to_room: str | None = Field(default=None, description="For `move_case`, where the case should go")
    saves_minutes: float | None = Field(default=None, description="For `move_case`, the overtime that it should save")
    since: Instant | None = Field(default=None, description="For `stale_feed`, when the last such record came")
    reason: ClearReason | None = Field(default=None, description="Why it was cleared; null while it is raised")
    staff_keys: list[str] = Field(
        default_factory=list, description="For `relief` and `call_in`, a hash of the id of each person concerned"
    )


class RoomAction(Message):
    """A coordinator's word on an alert, on a room's relief at a shift end, on a room, or on a running case.

    An estimate is charted as a `room_estimate` event. Its action goes beside that, so that no record names who gave it.
    """

    site: str
    as_of: Instant
    action: ActionName
    room: str | None = None
    shift_end: Instant | None = None
    alert_id: str | None = None
    by: str | None = Field(default=None, description="Who made the entry: a person's name, or a token's")
    case_id: str | None = None
    minutes: float | None = Field(default=None, description="For `estimate`, how many more the room expects")
    idempotency_key: str | None = Field(default=None, description="The `Idempotency-Key` header of its request")

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        required_fields = REQUIRED_ACTION_FIELDS[self.action]
        if any(getattr(self, name) in (None, "") for name in required_fields):
            raise ValueError(f"{self.action} needs {' and '.join(required_fields)}")
        return self
