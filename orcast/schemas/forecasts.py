"""The case engine's output messages."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from orcast.schemas.base import Instant
from orcast.schemas.records import SpanName

QUANTILE_LEVELS = tuple(step / 20 for step in range(1, 20))
MEDIAN_INDEX = QUANTILE_LEVELS.index(0.5)
P10_INDEX, P90_INDEX = QUANTILE_LEVELS.index(0.1), QUANTILE_LEVELS.index(0.9)  # the bounds of the 80% interval

# `abandoned`: no stop was documented within `MAX_CASE_MINUTES`. `withdrawn`: the start was retracted, or the case moved
# to another site.
CaseState = Literal["waiting", "running", "finished", "cancelled", "abandoned", "withdrawn"]
# Why a running case's start is imputed: it is missing, or is dated long before or after it was documented.
StartIssue = Literal["no_start", "start_long_ago", "start_in_future"]


class Message(BaseModel):
    """Anything that orcast emits. Times are in UTC."""

    model_config = ConfigDict(frozen=True)


class LogNormal(Message):
    """The mean and standard deviation of log total minutes, given that the case is still running."""

    mu: float
    sigma: float


class Overrun(Message):
    """The chance of still running at a shift end; `flag` is a chance above one half."""

    shift_end: Instant
    probability: float
    flag: bool


class Forecast(Message):
    """A running case's time left, or, with another state and no distribution, word that it has ended."""

    case_id: str
    site: str
    room: str | None = None
    state: CaseState
    span: SpanName
    as_of: Instant
    elapsed_minutes: float
    remaining_quantiles: list[float] = Field(default_factory=list)
    lognormal: LogNormal | None = None
    expected_end: Instant | None = None
    overruns: list[Overrun] = Field(default_factory=list)
    model: str
    fallback: bool = Field(default=False, description="The network failed on this case; this is the Bayesian forecast")
    unfamiliar: bool = Field(default=False, description="Training had nothing like this case, so the forecast is wide")


class EntryEffect(Message):
    """How much a newly documented event or drug changed a case's expected end."""

    name: str = Field(description="The event or drug")
    minutes: float = Field(description="The median with its new records, minus the median without them")


class CaseUpdate(Message):
    """What the room engine and the board need to know of a case. Internal: it names the procedure.

    A running case has one at every tick. Any other case has one when it changes, from a day before it is due.

    On the wall clock a worker says past minutes again when a record comes late, so the update that counts for a
    moment is, of those up to that moment, the one issued last.
    """

    case_id: str
    site: str
    room: str | None = None
    state: CaseState
    as_of: Instant
    procedure: str | None = None
    service: str | None = None
    urgency: str | None = None
    scheduled_start: Instant | None = None
    scheduled_minutes: float | None = None
    booked_at: Instant | None = None
    started_at: Instant | None = None
    ended_at: Instant | None = None
    quantiles: list[float] = Field(default_factory=list, description="Minutes: left if running, in all if waiting")
    overruns: list[Overrun] = Field(default_factory=list)
    last_vitals_at: Instant | None = Field(default=None, description="The last minute in which vitals were documented")
    entries: list[str] = Field(default_factory=list, description="Events and drugs documented since the tick before")
    ignored: list[str] = Field(default_factory=list, description="Names in this case's record that the model ignores")
    room_estimate_end: Instant | None = Field(default=None, description="From the latest `room_estimate` event")
    room_estimate_at: Instant | None = None
    surgeon: str | None = None
    unfamiliar: bool = False
    fallback: bool = False
    pinned: bool = Field(default=False, description="The scheduler wants it left in its room")
    issued_at: Instant | None = Field(default=None, description="On the wall clock, when the worker said this")
    start_fault: StartIssue | None = None
    leaving_at: Instant | None = Field(default=None, description="When a milestone last showed that it was ending")
    left_room_at: Instant | None = Field(default=None, description="When `room_out` was documented")
    last_event_at: Instant | None = None
    last_medication_at: Instant | None = None
    last_booking_at: Instant | None = None
    has_procedure_start: bool = False
    vitals_gap_minutes: float | None = Field(default=None, description="Between its last two minutes with vitals")
    held_until: Instant | None = Field(
        default=None, description="Makes this only a notice: the case has records dated ahead of the clock, up to then"
    )
    moved_at: Instant | None = Field(default=None, description="When its booking changed room and kept its day")
    has_original_start: bool = Field(default=False, description="It was moved, and `scheduled_start` did not change")
    bypasses_recovery: bool = Field(default=False, description="Its `destination` is not the recovery room")
    recovery_in_at: Instant | None = None
    recovery_out_at: Instant | None = None
    anaesthetist: str | None = Field(default=None, description="From the booking, to find the person on a roster")
    entry_effects: list[EntryEffect] = Field(default_factory=list, description="Set only for the latest ticks")
