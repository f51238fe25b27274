"""A site's cases, indexed by room."""

from collections.abc import Iterable

from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.surgeon_links import find_rooms_linked_by_moves


class RoomCaseIndex:
    """The latest status of each case, by room and then by case id in `by_room`."""

    def __init__(self, cases: Iterable[CaseStatus]) -> None:
        self.by_room: dict[str, dict[str, CaseStatus]] = {}
        self._moved_cases: dict[str, CaseStatus] = {}
        self._linked_rooms_cache: dict[str, list[str]] = {}
        for case in cases:
            self.put_case(case, previous=None)

    def put_case(self, case: CaseStatus, previous: CaseStatus | None) -> None:
        """Add `case`, in place of its `previous` status if it has one."""
        if previous is None:
            self._linked_rooms_cache.clear()
        elif previous.room != case.room or previous.surgeon != case.surgeon or previous.moved_at != case.moved_at:
            self.remove_case(previous)
        if case.moved_at:
            self._moved_cases[case.case_id] = case
        if case.room:
            self.by_room.setdefault(case.room, {})[case.case_id] = case

    def remove_case(self, case: CaseStatus) -> None:
        self._linked_rooms_cache.clear()
        self._moved_cases.pop(case.case_id, None)
        if case.room:
            del self.by_room[case.room][case.case_id]
            if not self.by_room[case.room]:
                del self.by_room[case.room]

    def get_linked_rooms(self, room: str) -> list[str]:
        """Return `room` and every room that is connected to it through the surgeon of a moved case, sorted."""
        if room not in self._linked_rooms_cache:
            linked_rooms = find_rooms_linked_by_moves(room, self.by_room, self._moved_cases.values())
            self._linked_rooms_cache[room] = sorted(linked_rooms)
        return self._linked_rooms_cache[room]
