"""The board's view of one site's staff: the latest advice, and the entries and rosters on their way to the worker."""

from datetime import date, timedelta
from typing import Any

from orcast.common.time import DAY, MINUTE
from orcast.schemas.staff import Roster, StaffAction, StaffAdvice

StaffMessage = StaffAdvice | StaffAction | Roster

# An entry that the advice still lacks after this long was ignored by the worker.
_MAX_ENTRY_LAG_SECONDS = 2 * MINUTE
_RETENTION_SECONDS = 3 * DAY
_ID_FIELDS = frozenset({"staff_id", "supervisor_id", "outgoing_id", "incoming_id", "cover_ids"})


class SiteStaffState:
    """One site's staff messages, regardless of their order or duplicates.

    Attributes:
        advice: The latest advice, or None if the site has no roster.
        actions: The recent entries.
        version: Increases whenever `advice` or `actions` changes.
    """

    def __init__(self) -> None:
        self.advice: StaffAdvice | None = None
        self.actions: set[StaffAction] = set()
        self.version = 0
        self._rosters: dict[str, Roster] = {}

    def apply_message(self, message: StaffMessage) -> None:
        if isinstance(message, StaffAction):
            self.version += message not in self.actions
            self.actions.add(message)
        elif isinstance(message, Roster):
            self._apply_roster(message)
        elif self.advice is None or message.as_of >= self.advice.as_of:
            self.advice = message
            self.version += 1
            cutoff = message.as_of - timedelta(seconds=_RETENTION_SECONDS)
            self.actions = {action for action in self.actions if action.as_of > cutoff}
            self._rosters = {day: roster for day, roster in self._rosters.items() if day > cutoff.date().isoformat()}
            if message.next_roster:
                self._apply_roster(message.next_roster)

    def _apply_roster(self, roster: Roster) -> None:
        if roster.day not in self._rosters or roster.as_of >= self._rosters[roster.day].as_of:
            self._rosters[roster.day] = roster

    def find_roster(self, day: date) -> Roster | None:
        return self._rosters.get(day.isoformat())

    def build_current_advice(self) -> StaffAdvice | None:
        """Return the advice with the entries that it lacks, since a worker applies them only at its next tick."""
        if self.advice is None:
            return None
        undone_times = {action.entry_time for action in self.actions}
        pending_actions = self._list_pending_actions(self.advice, [])
        acceptances = {action.room: action for action in reversed(pending_actions) if action.action == "accept"}
        reliefs = []
        for relief in self.advice.reliefs:
            changes: dict[str, object] = {}
            if relief.accepted_at and relief.accepted_at in undone_times:
                changes["accepted_at"] = None
            if action := acceptances.get(relief.room):
                changes = {"accepted_at": action.as_of, "incoming_id": action.staff_id}
                if relief.incoming_id is None:
                    changes |= {"kind": "during_case", "at": max(relief.shift_end, action.as_of)}
            reliefs.append(relief.model_copy(update=changes))
        entries = [entry for entry in self.advice.entries if entry.as_of not in undone_times] + pending_actions
        return self.advice.model_copy(update={"reliefs": reliefs, "entries": entries})

    def list_claims(self, unsent_actions: list[StaffAction]) -> list[tuple[str, str]]:
        """Return the room and person of each accepted relief, including those that the advice does not show yet."""
        if self.advice is None:
            return []
        undone_times = {action.entry_time for action in self.actions}
        claims = [
            (relief.room, relief.incoming_id or "")
            for relief in self.advice.reliefs
            if relief.accepted_at and relief.accepted_at not in undone_times
        ]
        pending_actions = self._list_pending_actions(self.advice, unsent_actions)
        return claims + [(item.room or "", item.staff_id or "") for item in pending_actions if item.action == "accept"]

    def _list_pending_actions(self, advice: StaffAdvice, unsent_actions: list[StaffAction]) -> list[StaffAction]:
        """Return the recent entries that are neither in `advice` nor undone, oldest first."""
        settled_times = {action.entry_time for action in self.actions} | {entry.as_of for entry in advice.entries}
        cutoff = advice.as_of - timedelta(seconds=_MAX_ENTRY_LAG_SECONDS)
        actions = [*(action for action in self.actions if action.as_of > cutoff), *unsent_actions]
        return sorted(
            (action for action in actions if action.action != "undo" and action.as_of not in settled_times),
            key=lambda action: action.as_of,
        )


def remove_names(advice: StaffAdvice) -> StaffAdvice:
    """Return `advice` with each id and name replaced by an alias such as "Staff 3", and with no entries or roster."""
    ordered_staff = sorted(advice.staff, key=lambda person: (person.end, person.start))
    aliases = {person.staff_id: f"Staff {number}" for number, person in enumerate(ordered_staff, 1)}

    def replace_ids(value: Any, *, is_id: bool = False) -> Any:
        if isinstance(value, list):
            return [replace_ids(item, is_id=is_id) for item in value]
        if isinstance(value, dict):
            return {key: replace_ids(item, is_id=key in _ID_FIELDS) for key, item in value.items()}
        return aliases.get(value, "Staff") if is_id and value else value

    fields = replace_ids(
        advice.model_copy(update={"staff": ordered_staff}).model_dump(exclude={"entries", "next_roster"})
    )
    for person in fields["staff"]:
        person["name"] = person["staff_id"]
        # The reason for an absence is personal.
        person["state"] = "off_duty" if person["state"] == "sick" else person["state"]
    return StaffAdvice.model_validate(fields)
