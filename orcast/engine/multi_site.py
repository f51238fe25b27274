"""The engines of several sites behind one interface, and the limit on cases per room."""

from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from operator import attrgetter

from orcast.common import limits
from orcast.common.errors import OrcastError
from orcast.config.sites import Site
from orcast.engine.advisor import AdvisorFactory, StaffAdvisorFactory
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.site import SiteEngine, SiteOutputs
from orcast.models.rooms.room_model import RoomModel
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.rooms import RoomAction
from orcast.schemas.staff import StaffInput

_COUNT_RETENTION = timedelta(days=4)


class RoomCaseLimiter:
    """Enforces `MAX_CASES_PER_ROOM_AND_DAY` at one site, so that one room cannot stall every site of its worker."""

    def __init__(self, site: Site, known_cases: Iterable[CaseStatus] = ()) -> None:
        self._site = site
        self._case_ids: dict[tuple[date, str], set[str]] = {}
        for case in known_cases:
            if case.room:
                self._get_case_ids(case.room, case.start_time or case.due_time).add(case.case_id)

    def admit_case(self, case: CaseStatus) -> None:
        """Count `case` towards its room and working day, or raise `OrcastError` if that would exceed the limit."""
        if not case.room or case.state in ("withdrawn", "cancelled"):
            return
        case_ids = self._get_case_ids(case.room, case.start_time or case.due_time)
        max_cases = limits.MAX_CASES_PER_ROOM_AND_DAY
        if case.case_id not in case_ids and len(case_ids) >= max_cases:
            raise OrcastError(f"its room already has {max_cases:,} cases on that day")
        case_ids.add(case.case_id)

    def _get_case_ids(self, room: str, timestamp: float) -> set[str]:
        day = self._site.get_working_day(timestamp)
        return self._case_ids.setdefault((day, room), set())

    def evict_expired(self, now: float) -> None:
        """Discard the counts of working days more than `_COUNT_RETENTION` before `now`."""
        oldest_day = self._site.get_working_day(now) - _COUNT_RETENTION
        self._case_ids = {(day, room): cases for (day, room), cases in self._case_ids.items() if day >= oldest_day}


class MultiSiteEngine:
    """One `SiteEngine` per configured site. The arguments are those of `SiteEngine`, with `snapshots` by site name."""

    def __init__(
        self,
        sites: Mapping[str, Site],
        room_model: RoomModel,
        *,
        advisor_factory: AdvisorFactory,
        staff_advisor_factory: StaffAdvisorFactory | None = None,
        every_minutes: int = 1,
        emit_rooms: bool = True,
        emit_recovery: bool = False,
        snapshots: Mapping[str, bytes] | None = None,
    ) -> None:
        snapshots = snapshots or {}
        self._sites = sites
        self._engines = {
            name: SiteEngine(
                name,
                site,
                room_model,
                advisor_factory=advisor_factory,
                staff_advisor_factory=staff_advisor_factory,
                every_minutes=every_minutes,
                emit_rooms=emit_rooms,
                emit_recovery=emit_recovery,
                snapshot=snapshots.get(name),
            )
            for name, site in sites.items()
        }
        self._limiters = {name: RoomCaseLimiter(site, self._engines[name].cases) for name, site in sites.items()}

    def __getitem__(self, name: str) -> SiteEngine:
        return self._engines[name]

    def accept_messages(self, messages: Iterable[CaseUpdate | RoomAction | StaffInput]) -> None:
        """Route each of `messages` to its site's engine. Messages for unconfigured sites are ignored."""
        for message in messages:
            if isinstance(message, CaseUpdate):
                self.accept_case(message.site, CaseStatus.from_update(message, self._sites.get(message.site)))
            elif message.site in self._engines:
                self._engines[message.site].accept_message(message)

    def accept_case(self, site: str, case: CaseStatus) -> None:
        """Route `case` to the engine of `site`, or raise `OrcastError` if its room is over the case limit."""
        if site not in self._engines:
            return
        try:
            self._limiters[site].admit_case(case)
        except OrcastError as error:
            raise OrcastError(f"case {case.case_id}, in {case.room}: {error}") from None
        self._engines[site].accept_message(case)

    def advance_to(self, until: float) -> SiteOutputs:
        """Advance every engine to `until`, and return the merged outputs in time order."""
        merged = SiteOutputs()
        for engine in self._engines.values():
            outputs = engine.advance_to(until)
            merged.rooms += outputs.rooms
            merged.alerts += outputs.alerts
            merged.staff_advice += outputs.staff_advice
            merged.assignments += outputs.assignments
            merged.recovery += outputs.recovery
        merged.rooms.sort(key=attrgetter("as_of"))
        merged.alerts.sort(key=attrgetter("as_of"))
        merged.recovery.sort(key=attrgetter("as_of"))
        return merged

    def create_snapshots(self) -> dict[str, bytes]:
        """Return each engine's snapshot, by site name."""
        return {name: engine.create_snapshot() for name, engine in self._engines.items()}
