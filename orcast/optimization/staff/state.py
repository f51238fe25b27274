"""The staff advisor's part of the site snapshot. The field names are a stored format. Times are epoch seconds."""

from dataclasses import dataclass, field
from typing import Literal

from orcast.optimization.staff.timelines import RoomTimeline
from orcast.schemas.staff import PositionSource, ReliefKind, StaffAction


@dataclass(slots=True)
class Position:
    """One person's current assignment to a room.

    Attributes:
        staff_id: The person.
        since: When they took the room.
        source: How the assignment is known.
        is_pinned: Whether it must not change before the person has had a case there.
        case_id: The last case that has run during this assignment.
        supervisor_id: Their supervisor, if their role needs one.
    """

    staff_id: str
    since: float
    source: PositionSource
    is_pinned: bool = False
    case_id: str | None = None
    supervisor_id: str | None = None


@dataclass(slots=True)
class PlannedRelief:
    """The advice for one room. The fields are those of `ReliefAdvice`."""

    kind: ReliefKind
    outgoing_id: str
    incoming_id: str | None
    at: float
    shift_end: float


@dataclass(slots=True)
class Entry:
    """A coordinator's entry that has not been undone.

    Attributes:
        action: The entry.
        shift_day: The roster date of the shift that it applies to.
        relief: For `accept`, the accepted advice.
        is_done: For `accept`, whether the change has happened or has lapsed.
        displaced_id: The person whom it removed from the room, and whom an undo puts back.
        vacated_room: The room that its own person had, and to which an undo returns them.
    """

    action: StaffAction
    shift_day: str
    relief: PlannedRelief | None = None
    is_done: bool = False
    displaced_id: str | None = None
    vacated_room: str | None = None

    @property
    def entry_time(self) -> float:
        return self.action.as_of.timestamp()


@dataclass(slots=True)
class AdvisorState:
    """Everything on which later advice depends.

    Attributes:
        version: The format's version.
        rosters: Each date's `Roster`, as JSON so that a snapshot does not serialize every shift again.
        entries: The entries in effect, oldest first.
        seen_entry_times: The time of every recent entry, so that a duplicate has no effect.
        positions: The assignments, by room.
        last_providers: By room, who had its last case.
        released_at: By person, when they last left a room or stopped supervising.
        vacated_at: By room, when its last assignment ended.
        late_stays: By person, when they were last in a case after their shift end.
        booked_providers: By running case, the `anaesthetist` of its booking that has been applied.
        timelines: The sampled days, by room.
        reliefs: The advice, by room.
        uncovered_since: By room, from when it has no provider.
        input_digest: A hash of the inputs at the last solve. A change triggers a solve.
        next_solve_time: When to solve again if no input changes.
    """

    version: Literal[1] = 1
    rosters: dict[str, str] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    seen_entry_times: list[float] = field(default_factory=list)
    positions: dict[str, Position] = field(default_factory=dict)
    last_providers: dict[str, str] = field(default_factory=dict)
    released_at: dict[str, float] = field(default_factory=dict)
    vacated_at: dict[str, float] = field(default_factory=dict)
    late_stays: dict[str, float] = field(default_factory=dict)
    booked_providers: dict[str, str] = field(default_factory=dict)
    timelines: dict[str, RoomTimeline] = field(default_factory=dict)
    reliefs: dict[str, PlannedRelief] = field(default_factory=dict)
    uncovered_since: dict[str, float] = field(default_factory=dict)
    input_digest: int = 0
    next_solve_time: float = 0.0

    def get_engaged_ids(self) -> set[str]:
        """Return the people who cover or supervise a room."""
        positions = self.positions.values()
        return {position.staff_id for position in positions} | {
            position.supervisor_id for position in positions if position.supervisor_id
        }

    def get_pending_acceptances(self) -> dict[str, Entry]:
        """Return the accepted changes that have not happened yet, by room."""
        return {entry.action.room or "": entry for entry in self.entries if entry.relief and not entry.is_done}
