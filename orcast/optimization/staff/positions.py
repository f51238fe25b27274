"""Tracks who is in which room, from coordinators' entries, bookings and the solver's decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from orcast.engine.rooms.schedule import RoomSchedule
from orcast.optimization.staff.coverage import Coverage, get_next_case
from orcast.optimization.staff.messages import build_assignment
from orcast.optimization.staff.providers import Provider
from orcast.optimization.staff.state import AdvisorState, Entry, PlannedRelief, Position
from orcast.schemas.staff import Assignment, PositionSource, StaffAction


class PositionTracker:
    """Updates the positions and entries in `state`, and buffers each assignment when it ends."""

    def __init__(self, site_name: str, state: AdvisorState, tick_seconds: float) -> None:
        self._site_name = site_name
        self._state = state
        self._tick_seconds = tick_seconds
        self._outbox: list[Assignment] = []

    def drain_outbox(self) -> list[Assignment]:
        """Return the assignments that have ended since the last call."""
        assignments, self._outbox = self._outbox, []
        return assignments

    def _release_room(self, room: str, timestamp: float) -> None:
        if position := self._state.positions.pop(room, None):
            self._state.vacated_at[room] = timestamp
            for staff_id in filter(None, (position.staff_id, position.supervisor_id)):
                self._state.released_at[staff_id] = timestamp
            if position.since < timestamp:
                self._outbox.append(build_assignment(self._site_name, room, position, timestamp))

    def _place_person(
        self, staff_id: str, room: str, source: PositionSource, timestamp: float, *, is_pinned: bool
    ) -> str | None:
        """Put a person in `room`, taking them out of any other, and return whom they displace."""
        current = self._state.positions.get(room)
        if current and current.staff_id == staff_id:
            current.source, current.is_pinned = source, is_pinned
            return None
        for other_room, position in sorted(self._state.positions.items()):
            if other_room == room or position.staff_id == staff_id:
                self._release_room(other_room, timestamp)
        self._state.positions[room] = Position(staff_id, timestamp, source, is_pinned)
        return current.staff_id if current else None

    def apply_action(self, action: StaffAction, providers: Mapping[str, Provider], timestamp: float) -> None:
        """Apply a coordinator's entry. A duplicate, a second claim, or an entry about an unknown person is ignored."""
        state = self._state
        if action.as_of.timestamp() in state.seen_entry_times:
            return
        state.seen_entry_times.append(action.as_of.timestamp())
        if action.action == "undo":
            self._undo_entry(action, timestamp)
            return
        provider = providers.get(action.staff_id or "")
        if provider is None:
            return
        held_rooms = (room for room, position in state.positions.items() if position.staff_id == provider.staff_id)
        entry = Entry(action, provider.shift_day, vacated_room=next(held_rooms, None))
        room = action.room or ""
        if action.action == "accept":
            pending = state.get_pending_acceptances()
            if room in pending or any(other.action.staff_id == provider.staff_id for other in pending.values()):
                return
            entry.relief = self._build_accepted_relief(room, provider, providers, timestamp)
        elif action.action == "move":
            entry.displaced_id = self._place_person(provider.staff_id, room, "coordinator", timestamp, is_pinned=True)
            if superseded := state.get_pending_acceptances().get(room):
                superseded.is_done = True
        state.entries.append(entry)

    def _build_accepted_relief(
        self, room: str, incoming: Provider, providers: Mapping[str, Provider], timestamp: float
    ) -> PlannedRelief:
        """Return the advice for `room` with `incoming` as its reliever. With no change advised, it is at shift end."""
        advised = self._state.reliefs.get(room)
        if advised and advised.incoming_id:
            return replace(advised, incoming_id=incoming.staff_id)
        position = self._state.positions.get(room)
        outgoing = providers.get(position.staff_id) if position else None
        if outgoing is None:
            return PlannedRelief("between_cases", incoming.staff_id, incoming.staff_id, timestamp, incoming.end)
        at = max(outgoing.end, timestamp)
        return PlannedRelief("during_case", outgoing.staff_id, incoming.staff_id, at, outgoing.end)

    def _undo_entry(self, action: StaffAction, timestamp: float) -> None:
        state = self._state
        entry = next((entry for entry in state.entries if entry.action.as_of == action.entry_time), None)
        if entry is None:
            return
        state.entries.remove(entry)
        room = entry.action.room or ""
        position = state.positions.get(room)
        if entry.action.action in ("sick", "left"):
            room, position = entry.vacated_room or "", state.positions.get(entry.vacated_room or "")
            if room and (position is None or position.source == "advice"):
                self._place_person(entry.action.staff_id or "", room, "advice", timestamp, is_pinned=False)
        elif position and position.staff_id == entry.action.staff_id and position.source == "coordinator":
            position.source, position.is_pinned = "advice", False
            if entry.action.action != "move":
                return
            if entry.displaced_id:
                self._place_person(entry.displaced_id, room, "advice", timestamp, is_pinned=False)
            vacated = state.positions.get(entry.vacated_room or "")
            if entry.vacated_room and (vacated is None or vacated.source == "advice"):
                self._place_person(position.staff_id, entry.vacated_room, "advice", timestamp, is_pinned=False)

    def apply_observations(
        self, schedules: Sequence[RoomSchedule], providers: Mapping[str, Provider], timestamp: float
    ) -> dict[str, str]:
        """Release absent people, apply the running cases' bookings, and return the person booked for each room."""
        state = self._state
        for room, position in sorted(state.positions.items()):
            provider = providers.get(position.staff_id)
            if provider is None or provider.absence or provider.start > timestamp:
                self._release_room(room, timestamp)
            elif provider.end < timestamp and position.case_id:
                state.late_stays[provider.staff_id] = timestamp
        for entry in state.get_pending_acceptances().values():
            incoming = providers.get(entry.action.staff_id or "")
            entry.is_done = incoming is None or incoming.absence is not None
        booked_ids = _resolve_booked_providers(schedules, providers)
        applied_ids, state.booked_providers = state.booked_providers, {}
        for schedule in schedules:
            case, staff_id = schedule.running, booked_ids.get(schedule.room)
            if case and staff_id:
                state.booked_providers[case.case_id] = staff_id
                if applied_ids.get(case.case_id) != staff_id:
                    self._apply_booking(
                        schedule, providers[staff_id], schedules, timestamp, case.case_id in applied_ids
                    )
        for schedule in schedules:
            self._record_running_case(schedule)
        return booked_ids

    def _apply_booking(
        self,
        schedule: RoomSchedule,
        provider: Provider,
        schedules: Sequence[RoomSchedule],
        timestamp: float,
        is_changed: bool,
    ) -> None:
        """Put the booked person in a running case, unless better evidence contradicts a booking made beforehand."""
        positions = self._state.positions
        position = positions.get(schedule.room)
        if provider.absence or provider.start > timestamp or (position and position.supervisor_id == provider.staff_id):
            return
        is_in_other_case = any(
            other is not schedule
            and other.running
            and other.room in positions
            and positions[other.room].staff_id == provider.staff_id
            for other in schedules
        )
        is_contradicted = (
            is_in_other_case or provider.end <= timestamp or (position and position.source == "coordinator")
        )
        if is_changed or not is_contradicted:
            self._place_person(provider.staff_id, schedule.room, "booking", timestamp, is_pinned=False)

    def _record_running_case(self, schedule: RoomSchedule) -> None:
        position = self._state.positions.get(schedule.room)
        if position and schedule.running:
            position.case_id, position.is_pinned = schedule.running.case_id, False
            self._state.last_providers[schedule.room] = position.staff_id

    def apply_coverage(self, coverage: Coverage, schedules: Sequence[RoomSchedule], timestamp: float) -> None:
        """Make the positions equal to `coverage`, except for people who have not arrived yet."""
        state = self._state
        providers = {room: provider for room, provider in coverage.providers.items() if provider.start <= timestamp}
        previous_positions = dict(state.positions)
        rooms_with_work = {schedule.room for schedule in schedules}
        for room, position in sorted(previous_positions.items()):
            staff_id = providers[room].staff_id if room in providers else None
            if (position.staff_id, position.supervisor_id) != (staff_id, coverage.supervisor_ids.get(room)):
                self._release_room(room, timestamp)
        for schedule in schedules:
            room = schedule.room
            if room in providers and room not in state.positions:
                state.positions[room] = self._build_position(
                    schedule,
                    providers[room],
                    coverage.supervisor_ids.get(room),
                    previous_positions.get(room),
                    timestamp,
                )
                self._record_running_case(schedule)
        state.last_providers = {room: key for room, key in state.last_providers.items() if room in rooms_with_work}
        state.uncovered_since = {
            room: min(since, previous) if (previous := state.uncovered_since.get(room, since)) <= timestamp else since
            for room, since in coverage.uncovered_since.items()
        }
        self._complete_acceptances(schedules)

    def _build_position(
        self,
        schedule: RoomSchedule,
        provider: Provider,
        supervisor_id: str | None,
        previous: Position | None,
        timestamp: float,
    ) -> Position:
        if previous and previous.staff_id == provider.staff_id:
            return replace(previous, since=timestamp, supervisor_id=supervisor_id)
        since = timestamp
        if schedule.running and not supervisor_id and schedule.room not in self._state.uncovered_since:
            # A case that began unannounced since the last tick is covered from its start, if the person was free.
            free_times = (
                self._state.released_at.get(provider.staff_id, 0.0),
                self._state.vacated_at.get(schedule.room, 0.0),
            )
            since = max(schedule.running.effective_start, timestamp - self._tick_seconds, provider.start, *free_times)
        is_rostered = provider.shift.room == schedule.room and schedule.room not in self._state.last_providers
        source: PositionSource = "roster" if is_rostered else "advice"
        return Position(provider.staff_id, min(since, timestamp), source, is_rostered, supervisor_id=supervisor_id)

    def _complete_acceptances(self, schedules: Sequence[RoomSchedule]) -> None:
        """Close each acceptance whose person now has the room, or whose room has no more work."""
        schedules_by_room = {schedule.room: schedule for schedule in schedules}
        for room, entry in self._state.get_pending_acceptances().items():
            position = self._state.positions.get(room)
            entry.is_done = room not in schedules_by_room
            if position and position.staff_id == entry.action.staff_id:
                entry.is_done = True
                position.source, position.is_pinned = "coordinator", schedules_by_room[room].running is None


def _resolve_booked_providers(schedules: Sequence[RoomSchedule], providers: Mapping[str, Provider]) -> dict[str, str]:
    """Return, by room, the id of the person whose id or name is the `anaesthetist` of its current or next case."""
    labels = {
        schedule.room: case.anaesthetist.casefold()
        for schedule in schedules
        if (case := get_next_case(schedule)) and case.anaesthetist
    }
    if not labels:
        return {}
    ids_by_label = {provider.shift.name.casefold(): key for key, provider in providers.items() if provider.shift.name}
    ids_by_label |= {staff_id.casefold(): staff_id for staff_id in providers}
    return {room: ids_by_label[label] for room, label in labels.items() if label in ids_by_label}
