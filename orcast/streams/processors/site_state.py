"""The state of one site in a processor: its engine, and what is stored to restore it.

On the wall clock a message can arrive late. Alerts have hysteresis, so they depend on past probabilities as well as
current ones. The site therefore rewinds to a snapshot and reprocesses the same minutes as a replay would, which leaves
the same alerts open.
"""

import json
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Annotated

from pydantic import Field, TypeAdapter

from orcast.common.errors import OrcastError
from orcast.common.limits import REPROCESSING_WINDOW_MINUTES
from orcast.common.time import MINUTE
from orcast.engine.multi_site import RoomCaseLimiter
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.site import SiteEngine
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.optimization.staff.advisor import RosterAdvisor
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.staff import StaffAdvice, StaffInput
from orcast.schemas.wire import avro
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.state import StateChanges

SiteInput = CaseUpdate | RoomAction | StaffInput

SNAPSHOT_FIELD = "snapshot"  # the stored field that holds an engine snapshot
# On the stream clock one advance can cover days. This limit splits it into commits, so that consumers see progress.
MAX_ROOMS_PER_COMMIT = 6_000

# The history is stored in segments. Each has the snapshot at its start, and the messages in (start, end].
SEGMENT_SECONDS = 15 * MINUTE

HistoryEntry = CaseStatus | RoomAction | StaffInput
# History entries are stored as JSON, which decodes several times faster than Avro.
_HISTORY_ENTRY_ADAPTER: TypeAdapter[HistoryEntry] = TypeAdapter(
    Annotated[HistoryEntry, Field(union_mode="left_to_right")]
)

# The stored field that holds the timestamp of a site's earliest unprocessed late message.
_EARLIEST_LATE_FIELD = "late from"
# Most late messages are only slightly late, so there is a snapshot for each minute in this window.
_MINUTE_SNAPSHOT_WINDOW_SECONDS = 3 * MINUTE
_EPSILON_SECONDS = 0.001


@dataclass
class AdvanceResult:
    """The outputs of one clock advance.

    Attributes:
        rooms: Room messages and staff advice to publish.
        alerts: Alert messages to publish.
        replayed_alerts: Alerts raised or cleared in past minutes, which are not published directly.
        has_replayed: Whether past minutes were reprocessed.
    """

    rooms: list[Room | StaffAdvice] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    replayed_alerts: list[Alert] = field(default_factory=list)
    has_replayed: bool = False


class SiteStateHolder(ABC):
    """A site's engine and stored state. Subclasses store messages and advance the engine for one clock mode.

    Args:
        name: The site's name, which is also its state key.
        context: The worker's shared configuration.
        emits_rooms: Whether the engine produces room messages. On the stream clock it then produces no alerts.
    """

    def __init__(self, name: str, context: ProcessorContext, emits_rooms: bool) -> None:
        self._name = name
        self._site = context.sites[name]
        self._context = context
        self._emits_rooms = emits_rooms
        self._room_limit = RoomCaseLimiter(self._site)
        self.engine = self._create_engine(None)

    def restore_state(self, fields: dict[str, bytes], changes: StateChanges) -> None:
        """Restore the engine from the snapshot in `fields`, and reapply the messages stored after it."""
        self.engine = self._create_engine(fields.pop(SNAPSHOT_FIELD, None))
        self._room_limit = RoomCaseLimiter(self._site, self.engine.cases)
        for data in fields.values():
            self._store_message(self._to_entry(require_site_input(avro.decode_message(data))), data, changes)

    def accept_message(self, message: SiteInput, data: bytes, changes: StateChanges) -> None:
        """Accept `message`, whose encoding is `data`, and add what must be stored to `changes`.

        Raises:
            OrcastError: The message would exceed the limit of cases for its room and day.
        """
        entry = self._to_entry(message)
        if isinstance(entry, CaseStatus):
            self._room_limit.admit_case(entry)
        self._store_message(entry, data, changes)

    def _to_entry(self, message: SiteInput) -> HistoryEntry:
        return CaseStatus.from_update(message, self._site) if isinstance(message, CaseUpdate) else message

    def advance_clock(self, until: float, changes: StateChanges) -> AdvanceResult:
        """Advance towards `until`, in epoch seconds. If it stops early, `engine.now` is the time reached."""
        previous_time = self.engine.now
        result = self._advance_engine(until, changes)
        is_new_minute = previous_time is None or until // MINUTE > previous_time // MINUTE
        if is_new_minute:
            self._room_limit.evict_expired(self.engine.now or until)
        if is_new_minute or result.rooms or result.alerts or result.has_replayed:
            # The new snapshot replaces the old one and the messages stored with it.
            changes.delete_entry(self._name)
            changes.put_field(self._name, SNAPSHOT_FIELD, self.engine.create_snapshot())
        return result

    def _create_engine(self, snapshot: bytes | None) -> SiteEngine:
        return SiteEngine(
            self._name,
            self._site,
            self._context.model.habits,
            advisor_factory=ReassignmentAdvisor,
            staff_advisor_factory=RosterAdvisor,
            emit_rooms=self._emits_rooms,
            emit_alerts=self._context.clock == "wall" or not self._emits_rooms,
            snapshot=snapshot,
            on_room=self._wait_for_urgent_work,
        )

    def _wait_for_urgent_work(self) -> None:
        if self._context.clock == "wall":  # only then does the engine run in a thread
            self._context.priority_gate.wait_until_open()

    @abstractmethod
    def _store_message(self, message: HistoryEntry, data: bytes, changes: StateChanges) -> None: ...

    @abstractmethod
    def _advance_engine(self, until: float, changes: StateChanges) -> AdvanceResult: ...


class StreamClockSiteState(SiteStateHolder):
    """A site on the stream clock, where no message is late and the engine only moves forward."""

    def _store_message(self, message: HistoryEntry, data: bytes, changes: StateChanges) -> None:
        self.engine.accept_message(message)
        # Store the message until the next snapshot, which is much more expensive to write.
        changes.put_field(self._name, blake2b(data, digest_size=16).hexdigest(), data)

    def _advance_engine(self, until: float, changes: StateChanges) -> AdvanceResult:
        outputs = self.engine.advance_to(until, MAX_ROOMS_PER_COMMIT)
        return AdvanceResult([*outputs.rooms, *outputs.staff_advice], outputs.alerts)


def require_site_input(message: AnyMessage) -> SiteInput:
    if not isinstance(message, SiteInput):
        raise OrcastError(
            f"the message type is {type(message).__name__}; expected CaseUpdate, RoomAction, Roster or StaffAction"
        )
    return message


def compute_segment_start(timestamp: float) -> float:
    """Return the start of the history segment that holds a message with `timestamp`."""
    return (math.ceil(timestamp / SEGMENT_SECONDS) - 1) * SEGMENT_SECONDS


def parse_segment_key(state_key: str) -> tuple[str, float] | None:
    """Return the site and segment start in `state_key`, or None if it is not a segment's key."""
    try:
        site, segment_start = json.loads(state_key)
        return str(site), float(segment_start)
    except (TypeError, ValueError):
        return None


class SiteHistory:
    """A site's recent messages, and the engine snapshots from which they can be reprocessed.

    Messages stay encoded, because most are never read again. Only snapshots at segment boundaries are persisted.
    """

    def __init__(self, site: str) -> None:
        self.snapshots: dict[float, bytes] = {}
        self._site = site
        self._segments: dict[float, list[tuple[float, bytes]]] = {}

    def restore_segment(self, segment_start: float, fields: dict[str, bytes]) -> None:
        if SNAPSHOT_FIELD in fields:
            self.snapshots[segment_start] = fields.pop(SNAPSHOT_FIELD)
        try:
            entries = [(float(name.partition(" ")[0]), data) for name, data in fields.items()]
        except ValueError:
            raise OrcastError(f"the stored history of site={self._site!r} has an invalid timestamp") from None
        self._segments.setdefault(segment_start, []).extend(entries)

    def add_entry(self, as_of: float, entry: HistoryEntry, changes: StateChanges) -> None:
        data = _HISTORY_ENTRY_ADAPTER.dump_json(entry, exclude_defaults=True)
        segment_start = compute_segment_start(as_of)
        self._segments.setdefault(segment_start, []).append((as_of, data))
        changes.put_field(
            self._format_segment_key(segment_start), f"{as_of!r} {blake2b(data, digest_size=8).hexdigest()}", data
        )

    def add_snapshot(self, timestamp: float, snapshot: bytes, changes: StateChanges) -> None:
        self.snapshots[timestamp] = snapshot
        if timestamp % SEGMENT_SECONDS == 0:
            self._segments.setdefault(timestamp, [])
            changes.put_field(self._format_segment_key(timestamp), SNAPSHOT_FIELD, snapshot)

    def get_entries_between(self, after: float, until: float) -> list[HistoryEntry]:
        """Return the entries whose timestamps are in (after, until]."""
        segments = (
            segment
            for segment_start, segment in self._segments.items()
            if after < segment_start + SEGMENT_SECONDS and segment_start < until
        )
        return [
            _HISTORY_ENTRY_ADAPTER.validate_json(data)
            for segment in segments
            for as_of, data in segment
            if after < as_of <= until
        ]

    def evict_before(self, segment_cutoff: float, snapshot_cutoff: float, changes: StateChanges) -> None:
        """Delete segments that start before `segment_cutoff`, and other snapshots before `snapshot_cutoff`."""
        for segment_start in [segment_start for segment_start in self._segments if segment_start < segment_cutoff]:
            del self._segments[segment_start]
            changes.delete_entry(self._format_segment_key(segment_start))
        self.snapshots = {
            timestamp: snapshot
            for timestamp, snapshot in self.snapshots.items()
            if timestamp in self._segments or timestamp >= snapshot_cutoff
        }

    def _format_segment_key(self, segment_start: float) -> str:
        return json.dumps([self._site, int(segment_start)])


class ReplayingSiteState(SiteStateHolder):
    """A site on the wall clock. It buffers messages in `history`, and applies each when the clock reaches it."""

    def __init__(self, name: str, context: ProcessorContext, emits_rooms: bool) -> None:
        super().__init__(name, context, emits_rooms)
        self.history = SiteHistory(name)
        self._earliest_late_time = math.inf
        self._dirty_rooms: set[str] = set()  # rooms whose last published message may be out of date

    def restore_state(self, fields: dict[str, bytes], changes: StateChanges) -> None:
        try:
            self._earliest_late_time = float(fields.pop(_EARLIEST_LATE_FIELD, b"inf"))
        except ValueError:
            raise OrcastError(f"the stored field {_EARLIEST_LATE_FIELD!r} of site={self._name!r} is invalid") from None
        super().restore_state(fields, changes)

    def _store_message(self, message: HistoryEntry, data: bytes, changes: StateChanges) -> None:
        as_of = message.as_of if isinstance(message, CaseStatus) else message.as_of.timestamp()
        self.history.add_entry(as_of, message, changes)
        is_late = self.engine.now is None or as_of <= self.engine.now
        if is_late and as_of < self._earliest_late_time:
            self._earliest_late_time = as_of
            changes.put_field(self._name, _EARLIEST_LATE_FIELD, repr(as_of).encode())

    def _advance_engine(self, until: float, changes: StateChanges) -> AdvanceResult:
        """Advance to `until`. If several minutes have passed, only the last one's outputs are published."""
        last_tick = until // MINUTE * MINUTE
        oldest_segment_start = compute_segment_start(until - REPROCESSING_WINDOW_MINUTES * MINUTE)
        published_until = self.engine.now
        if published_until is None or published_until < last_tick - MINUTE:
            published_until = last_tick - _EPSILON_SECONDS

        result = AdvanceResult()
        if self.engine.now != published_until or self._earliest_late_time <= published_until:
            self._dirty_rooms = self.engine.published_rooms
            self._rewind_engine(oldest_segment_start, changes)
            self.engine.emit_rooms = False
            _, result.replayed_alerts = self._run_engine(published_until, until, changes)
            self.engine.emit_rooms = self._emits_rooms
            self.engine.request_room_messages(self._dirty_rooms)
            result.has_replayed = True
        result.rooms, result.alerts = self._run_engine(until, until, changes)
        self.history.evict_before(oldest_segment_start, last_tick - _MINUTE_SNAPSHOT_WINDOW_SECONDS, changes)
        return result

    def _rewind_engine(self, oldest_segment_start: float, changes: StateChanges) -> None:
        """Move the engine to a time before every unprocessed message, or as far back as the history allows."""
        now = self.engine.now
        unprocessed_after = min(self._earliest_late_time - _EPSILON_SECONDS, math.inf if now is None else now)
        self._earliest_late_time = math.inf
        if now is None or now < oldest_segment_start:
            self.engine.skip_to(oldest_segment_start)
        elif unprocessed_after < now:
            snapshot_times = [timestamp for timestamp in self.history.snapshots if timestamp <= now]
            earlier_times = [timestamp for timestamp in snapshot_times if timestamp <= unprocessed_after]
            if snapshot_times:
                rewind_time = max(earlier_times) if earlier_times else min(snapshot_times)
                self.engine = self._create_engine(self.history.snapshots[rewind_time])
        start = self._engine_time
        if unprocessed_after < start or start == oldest_segment_start:
            # Messages older than the engine's time take effect from its next tick.
            self._apply_history(unprocessed_after, start)
            if unprocessed_after < start:
                self.engine.skip_to(start)
            self.history.add_snapshot(start, self.engine.create_snapshot(), changes)

    def _run_engine(
        self, until: float, wall_time: float, changes: StateChanges
    ) -> tuple[list[Room | StaffAdvice], list[Alert]]:
        """Advance to `until`, stopping at each time that needs a snapshot."""
        rooms: list[Room | StaffAdvice] = []
        alerts = []
        while (now := self._engine_time) < until:
            step_seconds = (
                MINUTE if now >= wall_time - SEGMENT_SECONDS - _MINUTE_SNAPSHOT_WINDOW_SECONDS else SEGMENT_SECONDS
            )
            step_end = min((now // step_seconds + 1) * step_seconds, until)
            self._apply_history(now, step_end)
            outputs = self.engine.advance_to(step_end)
            rooms += [*outputs.rooms, *outputs.staff_advice]
            alerts += outputs.alerts
            if step_end % SEGMENT_SECONDS == 0 or (
                step_end % MINUTE == 0 and step_end >= wall_time - _MINUTE_SNAPSHOT_WINDOW_SECONDS - MINUTE
            ):
                self.history.add_snapshot(step_end, self.engine.create_snapshot(), changes)
            else:
                self.history.snapshots.pop(step_end, None)
        return rooms, alerts

    def _apply_history(self, after: float, until: float) -> None:
        today = self._site.get_working_day(until)
        for message in self.history.get_entries_between(after, until):
            self.engine.accept_message(message)
            # If the message concerns today, a previous owner may have published the room as active.
            if (
                not isinstance(message, StaffInput)
                and message.room
                and message.room not in self._dirty_rooms
                and self._site.get_working_day(_get_activity_time(message)) == today
            ):
                self._dirty_rooms.add(message.room)

    @property
    def _engine_time(self) -> float:
        return self.engine.now or 0.0


def _get_activity_time(message: CaseStatus | RoomAction) -> float:
    """Return the time at which the case or action in `message` applied to its room."""
    if isinstance(message, RoomAction):
        return message.as_of.timestamp()
    return message.as_of if message.state in ("running", "finished") else message.scheduled_start or message.as_of
