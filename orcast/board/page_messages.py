"""The models of the messages that the board sends to its own pages.

The stream at `/api/page` sends a JSON object of named sections:

- `status`: a `Status`.
- `row KEY`: a `TimelineRow`. KEY is `room NAME`, or `case ID` for a case that has no room.
- `names KEY`: that row's procedure names by case id. A wall display never receives these.
- One section for each field of `PanelSections`.

A page that is open during an upgrade reconnects without reloading its scripts, so the serialized names must stay
stable. `page/messages.d.ts` is generated from these models by `python -m tests.board.message_types`.
Fields of type `float` or `int` that hold times are seconds since the epoch.
"""

import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from orcast.board.accuracy import Accuracy
from orcast.board.action_history import HistoryEntry
from orcast.board.state import OpenAlert
from orcast.optimization.plans import Plan
from orcast.optimization.relief import Relief, RoomsRunning
from orcast.schemas.base import Instant
from orcast.schemas.recovery import RecoveryForecast
from orcast.schemas.rooms import RoomOverrun, RoomState

# In descending order of priority.
Severity = Literal["urgent", "warning", "calm", "done"]
# `unstopped`: its stop was never charted. `stranded`: its room is closed. `left-out`: it is overdue, and the room's
# forecast excludes it.
BarState = Literal["finished", "running", "waiting", "unstopped", "stranded", "left-out"]
# `overdue`: accepted, and the booking should have changed by now. `failed`: accepted, and no longer possible.
MoveStatus = Literal["advised", "accepted", "overdue", "failed", "declined"]


class PageMessage(BaseModel):
    """The base class of the page's messages."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


class EndTimeInterval(PageMessage):
    """The 10th and 90th percentiles of an end time."""

    low: int
    high: int


class EndTimeQuantiles(EndTimeInterval):
    """The 80% interval, quartiles and median of an end time."""

    lower_quartile: int
    median: int
    upper_quartile: int


class EstimateMarker(PageMessage):
    """A room's own estimate of when its case will end."""

    entered_at: float = Field(serialization_alias="given")
    end: float


class CaseBar(PageMessage):
    """A case on the timeline. Only a running case has `low`, `high`, `as_of` and `estimate`."""

    id: str
    scheduled: float | None = Field(description="The scheduled start")
    unfamiliar: bool
    fallback: bool
    state: BarState
    start: float
    end: float
    low: int | None = Field(default=None, description="The 10th percentile of the end")
    high: int | None = Field(default=None, description="The 90th percentile of the end")
    as_of: float | None = None
    estimate: EstimateMarker | None = None


class TimelineRow(PageMessage):
    """A row of the timeline: a room, or a running case that has no room."""

    name: str
    label: str
    is_room: bool
    state: RoomState
    closed: bool
    stranded: str | None = Field(description="For a closed room, the text that says how many cases need another room")
    as_of: float
    end: EndTimeQuantiles | None
    listed_end: EndTimeInterval | None = Field(description="The end if no case is added to the schedule")
    shift_ends: list[float]
    overruns: list[RoomOverrun]
    cases: list[CaseBar]


class Acknowledgement(PageMessage):
    """The time and author of the latest acknowledgement of a row's alerts."""

    at: Instant
    by: str | None
    alert_ids: list[str]


class AlertRow(PageMessage):
    """The open alerts and the need for relief of one room, one case that has no room, or the whole site."""

    key: str = Field(description="The key of the matching timeline row, or `site`")
    room: str | None
    label: str
    severity: Severity = Field(serialization_alias="tone")
    headline: str
    reason: str
    probability: float | None = Field(serialization_alias="chance", description="The probability of the overrun")
    other_messages: list[str] = Field(serialization_alias="also", description="The messages of the other alerts")
    relief_shift_end: Instant | None = Field(serialization_alias="relieve_at", description="The shift end to relieve")
    is_closed: bool
    unacknowledged_ids: list[str] = Field(serialization_alias="unseen", description="The unacknowledged alerts' ids")
    acknowledgement: Acknowledgement | None = Field(
        serialization_alias="seen", description="Set once all the alerts are acknowledged"
    )
    relief: HistoryEntry | None = Field(description="A recent relief that can still be undone")
    is_likely: bool = Field(description="It needs action, or its overrun is likely. Such a row is never collapsed")
    overtime_minutes: float = Field(description="The mean overtime from the shift end in the headline")
    is_about_to_finish: bool = Field(description="The room should end near that shift end")
    expected_end: Instant | None


class MoveCard(OpenAlert):
    """A `move_case` alert, with the coordinators' decision on it."""

    status: MoveStatus
    decided_at: Instant | None
    decided_by: str | None


class FinishingCase(PageMessage):
    """A case with an open `finishing_soon` alert, and its current expected end."""

    label: str
    end: int


class PanelSections(PageMessage):
    """The sections that are recomputed on every update. Each field is sent separately, and only when it changes."""

    hours: list[float] = Field(description="The ticks of the time axis")
    running: list[RoomsRunning]
    relief: list[Relief]
    alerts: list[OpenAlert]
    alert_rows: list[AlertRow] = Field(serialization_alias="alert rows")
    finishing: list[FinishingCase]
    actions: list[HistoryEntry] = Field(serialization_alias="entries", description="The latest actions")
    accuracy: Accuracy
    moves: list[MoveCard]
    services: list[str]
    ignored: list[tuple[str, int]] = Field(description="The input names that the model ignores, with case counts")
    unassigned_count: int = Field(serialization_alias="unplaced", description="Today's waiting cases with no room")


class PlanSheet(Plan):
    """The response of `/api/plan?format=sheet`."""

    sheet: str = Field(description="The plan as an HTML fragment")
    remarks: list[str] = Field(description="The importer's messages about an uploaded file")
    workbook: str = Field(description="The same plan as an .xlsx file, in Base64")
    recovery: RecoveryForecast = Field(description="The recovery room's day, with the cases as booked")


class DailyReviewSheet(PageMessage):
    """The response of `/api/day?format=sheet`."""

    date: datetime.date
    title: str
    today: datetime.date
    sheet: str = Field(description="The review as an HTML fragment")
