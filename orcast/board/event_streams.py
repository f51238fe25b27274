"""The stores behind the two event streams. Neither has per-subscriber queues, so a stalled client uses no memory."""

import json
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import NamedTuple

from orcast.schemas.rooms import Alert, Room, RoomAction

_MAX_BUFFERED_EVENTS = 10_000
_MAX_TOMBSTONES = 1_000
_MAX_ID_DIGITS = 19


class _Event(NamedTuple):
    sequence_number: int
    kind: str
    message: Alert | Room | RoomAction


class _Section(NamedTuple):
    version: int
    json_text: str


class EventLog:
    """The stream for bots: recent alerts and actions, and each room's latest message, with resumable ids."""

    def __init__(self) -> None:
        self.last_sequence_number = 0
        self._run_id = secrets.token_hex(4)
        self._buffer: deque[_Event] = deque(maxlen=_MAX_BUFFERED_EVENTS)
        self._last_evicted = 0
        self._room_events: dict[str, _Event] = {}

    def append_message(self, message: Alert | Room | RoomAction) -> None:
        self.last_sequence_number += 1
        if isinstance(message, Room):
            self._room_events[message.room] = _Event(self.last_sequence_number, "room", message)
            return
        if len(self._buffer) == _MAX_BUFFERED_EVENTS:
            self._last_evicted = self._buffer[0].sequence_number
        kind = "alert" if isinstance(message, Alert) else "action"
        self._buffer.append(_Event(self.last_sequence_number, kind, message))

    def parse_event_id(self, event_id: str | None) -> int | None:
        """Return the sequence number in `event_id`, or None if this process did not issue that id."""
        run_id, _, digits = (event_id or "").partition("-")
        if run_id != self._run_id or not digits.isdecimal() or len(digits) > _MAX_ID_DIGITS:
            return None
        sequence_number = int(digits)
        return sequence_number if sequence_number <= self.last_sequence_number else None

    def encode_events_since(
        self, position: int | None, get_open_alerts: Callable[[], Iterable[Alert]], *, include_rooms: bool
    ) -> bytes:
        """Encode the events after `position`, or a snapshot if the subscriber is new or those events were evicted.

        Args:
            position: The last sequence number that the subscriber received.
            get_open_alerts: Returns the alerts for a snapshot.
            include_rooms: Whether to include `room` events.
        """
        room_events = list(self._room_events.values()) if include_rooms else []
        if position is None or position < self._last_evicted:
            return self._encode_snapshot(room_events, get_open_alerts())
        events = list(takewhile(lambda event: event.sequence_number > position, reversed(self._buffer)))
        events += [event for event in room_events if event.sequence_number > position]
        events.sort(key=lambda event: event.sequence_number)
        return b"".join(
            encode_event(event.kind, event.message.model_dump_json(), self._format_event_id(event.sequence_number))
            for event in events
        )

    def _encode_snapshot(self, room_events: list[_Event], open_alerts: Iterable[Alert]) -> bytes:
        # Only the last event has an id, so a subscriber that disconnects before it gets a new snapshot.
        frames = [encode_event("room", event.message.model_dump_json()) for event in room_events]
        alerts = ",".join(alert.model_dump_json() for alert in open_alerts)
        frames.append(encode_event("open_alerts", f"[{alerts}]", self._format_event_id(self.last_sequence_number)))
        return b"".join(frames)

    def _format_event_id(self, sequence_number: int) -> str:
        return f"{self._run_id}-{sequence_number}"


class PageStore:
    """The stream for the page: named, versioned sections, each serialized once for all subscribers."""

    def __init__(self) -> None:
        self.version = 0
        self._sections: dict[str, _Section] = {}
        self._last_evicted = 0

    def set_section(self, name: str, content: object) -> None:
        """Set section `name` to the JSON-compatible `content`. None deletes the section."""
        text = json.dumps(content, separators=(",", ":"))
        previous_text = self._sections[name].json_text if name in self._sections else "null"
        if text == previous_text:
            return
        self.version += 1
        self._sections[name] = _Section(self.version, text)
        if content is None:
            self._evict_tombstones()

    def encode_changes_since(self, version: int | None, *, include_procedures: bool) -> bytes:
        """Encode the sections changed after `version`, or all of them if the subscriber is new or too far behind."""
        if not version or version < self._last_evicted:
            return encode_event("page", self._join_changed_sections(0, include_procedures=include_procedures))
        changed_json = self._join_changed_sections(version, include_procedures=include_procedures)
        return b"" if changed_json == "{}" else encode_event("parts", changed_json)

    def _join_changed_sections(self, version: int, *, include_procedures: bool) -> str:
        """Concatenate the cached JSON of the sections changed after `version` into one object."""
        members = (
            f"{json.dumps(name)}:{section.json_text}"
            for name, section in self._sections.items()
            if section.version > version and (include_procedures or not name.startswith("names "))
        )
        return "{" + ",".join(members) + "}"

    def _evict_tombstones(self) -> None:
        tombstones = {name: section.version for name, section in self._sections.items() if section.json_text == "null"}
        if len(tombstones) > _MAX_TOMBSTONES:
            self._last_evicted = max(tombstones.values())
            for name in tombstones:
                del self._sections[name]


def encode_event(kind: str, data: str, event_id: str | None = None) -> bytes:
    """Encode one server-sent event of type `kind`."""
    id_line = f"id: {event_id}\n" if event_id else ""
    return f"{id_line}event: {kind}\ndata: {data}\n\n".encode()
