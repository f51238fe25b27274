"""The interface through which a site engine obtains recommendations, without importing an optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from orcast.common.time import DAY
from orcast.config.sites import Site
from orcast.engine.alerts.manager import AlertManager
from orcast.engine.rooms.case_status import CasesByRoom, CaseStatus
from orcast.engine.rooms.end_forecast import RoomEndForecaster
from orcast.engine.rooms.schedule import RoomOverrides, RoomSchedule
from orcast.schemas.rooms import RoomAction
from orcast.schemas.staff import Assignment, StaffAdvice, StaffInput


@dataclass(slots=True)
class Cooldowns:
    """The advisor's part of the site snapshot. The field names are a stored format.

    Attributes:
        cases: By case id, the timestamp until which advice about the case is suppressed.
        rooms: The same, by room name.
        decisions: By case id, a coordinator's latest action on the advice to move it.
        is_search_requested: Whether the next tick searches for moves, even if no search is due.
    """

    cases: dict[str, float] = field(default_factory=dict)
    rooms: dict[str, float] = field(default_factory=dict)
    decisions: dict[str, RoomAction] = field(default_factory=dict)
    is_search_requested: bool = False

    def evict_expired(self, timestamp: float) -> None:
        """Remove the cooldowns that have ended by `timestamp`."""
        self.cases = {case_id: until for case_id, until in self.cases.items() if until > timestamp}
        self.rooms = {room: until for room, until in self.rooms.items() if until > timestamp}
        self.decisions = {
            case_id: action for case_id, action in self.decisions.items() if action.as_of.timestamp() > timestamp - DAY
        }


class Advisor(Protocol):
    """Raises and clears one site's recommendation alerts.

    It must be deterministic, and keep all its state in the `AlertManager` and `Cooldowns` that it was created with,
    since only those are in the engine's snapshot. Times are seconds since the epoch.
    """

    def apply_decision(self, action: RoomAction, timestamp: float) -> None:
        """Apply a coordinator's action from `MOVE_ACTIONS`.

        Args:
            action: Identifies the recommendation by `alert_id` or `case_id`.
            timestamp: The engine's current time.
        """

    def update_advice(
        self,
        cases: Mapping[str, CaseStatus],
        rooms: CasesByRoom,
        overrides: Mapping[str, RoomOverrides],
        timestamp: float,
        *,
        is_feed_stale: bool,
    ) -> None:
        """Raise and clear recommendations. The engine calls it at each tick, after its own alerts are evaluated.

        Args:
            cases: The site's cases, by id. It must not be modified.
            rooms: The same cases, by room.
            overrides: Coordinators' closures and reliefs, by room.
            timestamp: The tick.
            is_feed_stale: Whether the site's records have stopped, so that `cases` may be out of date.
        """


class AdvisorFactory(Protocol):
    """Creates a site engine's advisor. An advisor class with this constructor signature is its own factory."""

    def __call__(
        self,
        site: Site,
        forecaster: RoomEndForecaster,
        alert_manager: AlertManager,
        cooldowns: Cooldowns,
        tick_seconds: float,
    ) -> Advisor:
        """Return the advisor for one site.

        Args:
            site: The site's settings.
            forecaster: The engine's room forecaster, on which savings must be based.
            alert_manager: The engine's alert manager.
            cooldowns: State that the advisor updates in place.
            tick_seconds: The interval between ticks.
        """


class StaffAdvisor(Protocol):
    """Assigns one site's staff to its rooms. It must be deterministic. Times are seconds since the epoch."""

    @property
    def is_active(self) -> bool:
        """Whether it needs every tick, even if no room has work."""

    def apply_input(self, message: StaffInput, timestamp: float) -> None:
        """Apply a roster or a coordinator's entry. The engine then calls `update_advice`."""

    def update_advice(
        self, rooms: CasesByRoom, overrides: Mapping[str, RoomOverrides], timestamp: float, *, is_feed_stale: bool
    ) -> bool:
        """Update the assignments and the staff alerts, and return whether the advice may have changed.

        The arguments are those of `Advisor.update_advice`.
        """

    def build_advice(self, rooms: CasesByRoom, timestamp: float) -> StaffAdvice:
        """Return the current advice, without changing the state."""

    def drain_assignments(self) -> list[Assignment]:
        """Return the assignments that have ended since the last call."""

    def list_open_assignments(self, end: float) -> list[Assignment]:
        """Return the current assignments as if they ended at `end`."""

    def create_snapshot(self) -> str:
        """Return the state, apart from that of the alerts."""


class StaffContext(NamedTuple):
    """What a site engine shares with its staff advisor.

    Attributes:
        site_name: The site's name.
        site: The site's settings.
        forecaster: The engine's room forecaster.
        build_schedule: Returns a room's schedule at a time.
        alert_manager: The engine's alert manager.
        tick_seconds: The interval between ticks.
    """

    site_name: str
    site: Site
    forecaster: RoomEndForecaster
    build_schedule: Callable[[str, float], RoomSchedule]
    alert_manager: AlertManager
    tick_seconds: float


# Creates a staff advisor, from a result of `create_snapshot` if one is given.
StaffAdvisorFactory = Callable[[StaffContext, str | None], StaffAdvisor]
