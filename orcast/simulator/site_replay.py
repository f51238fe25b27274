"""The site engines of a replay, with the rosters that they are given as time advances."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from orcast.config.sites import Site
from orcast.engine.advisor import StaffAdvisor, StaffContext
from orcast.engine.multi_site import MultiSiteEngine
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.site import SiteOutputs
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.schemas.staff import Roster


@dataclass(frozen=True)
class StaffReplay:
    """The staff's part of a replay.

    Attributes:
        rosters: The rosters, in any order.
        is_staff_only: Whether to skip rooms and other alerts, which is faster and gives the same assignments.
    """

    rosters: list[Roster] = field(default_factory=list)
    is_staff_only: bool = False


def _create_staff_advisor(context: StaffContext, snapshot: str | None) -> StaffAdvisor:
    from orcast.optimization.staff.advisor import ReplayRosterAdvisor  # its solver is slow to import

    return ReplayRosterAdvisor(context, snapshot)


class SiteReplay:
    """Runs every site's engine forward once. The arguments are those of `replay_sites`."""

    def __init__(
        self,
        sites: Mapping[str, Site],
        room_model: RoomModel,
        staff: StaffReplay | None,
        *,
        every_minutes: int,
        emit_rooms: bool = False,
        emit_recovery: bool = False,
    ) -> None:
        self._sites = sites
        self._engine = MultiSiteEngine(
            sites,
            room_model,
            advisor_factory=ReassignmentAdvisor,
            staff_advisor_factory=_create_staff_advisor,
            every_minutes=every_minutes,
            emit_rooms=emit_rooms,
            emit_recovery=emit_recovery,
        )
        staff = staff or StaffReplay()
        for name in sites:
            self._engine[name].is_staff_only = staff.is_staff_only
            self._engine[name].emit_staff_advice = False
        self._pending_rosters = sorted(staff.rosters, key=lambda roster: roster.as_of, reverse=True)

    def process_cases(self, cases: Iterable[tuple[str, CaseStatus]], until: float) -> SiteOutputs:
        """Accept `cases`, each with its site's name, and return the outputs up to `until`."""
        for site_name, case in cases:
            self._engine.accept_case(site_name, case)
        while self._pending_rosters and self._pending_rosters[-1].as_of.timestamp() <= until:
            self._engine.accept_messages([self._pending_rosters.pop()])
        return self._engine.advance_to(until)

    def finish_at(self, until: float) -> SiteOutputs:
        """Return the last outputs, in which every open assignment ends at `until`."""
        outputs = self.process_cases([], until)
        for name in self._sites:
            outputs.assignments += self._engine[name].list_open_assignments(until)
        return outputs
