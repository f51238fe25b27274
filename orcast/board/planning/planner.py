"""The inputs of the board's advice: today's scheduling problem from its state, and a `Planner` for other days."""

from datetime import date
from typing import NamedTuple, Protocol

from orcast.board.state import SiteState
from orcast.config.import_config import DateOrder, ImportConfig
from orcast.engine.rooms.schedule import OverrideFlag, RoomOverrides
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.optimization.problem import SchedulingProblem
from orcast.schemas.records import CaseRecord
from orcast.schemas.rooms import Room


class UploadedSchedule(NamedTuple):
    """A file of bookings. `date_order` says how to parse an ambiguous date, and None means to infer it."""

    file_name: str
    content: bytes
    date_order: DateOrder | None


class Planner(Protocol):
    """Provides a model and the future bookings. Its methods are slow, and can be called from any thread."""

    def get_site_parameters(self) -> RoomModel:
        """Return the model's parameters for every site."""

    def get_import_config(self) -> ImportConfig:
        """Return the configuration with which the model's training data was imported."""

    def predict_duration_quantiles(self, booking: CaseRecord) -> list[float]:
        """Return the quantiles of the duration of `booking`, in minutes."""

    def is_out_of_distribution(self, booking: CaseRecord) -> bool:
        """Return whether training had no case like `booking`."""

    def build_problem_from_bookings(self, site: str, day: date) -> SchedulingProblem:
        """Build the problem for a future `day` at `site`, from the bookings received so far."""

    def build_problem_from_upload(
        self, site: str, day: date | None, upload: UploadedSchedule
    ) -> tuple[SchedulingProblem, list[str]]:
        """Build a problem from an uploaded file.

        Args:
            site: The site's name.
            day: The day to plan. None selects the file's next day.
            upload: The file.

        Returns:
            The problem, and the importer's messages.

        Raises:
            OrcastError: If the file cannot be imported.
        """


def build_current_problem(state: SiteState) -> SchedulingProblem:
    """Build today's problem from a copy of `state`, so that another thread can use it.

    Room messages carry only each room's turnover, so the other site parameters are defaults. A `Planner` has the fitted
    ones.
    """
    rooms = state.list_rooms()
    default_parameters = SiteParameters()
    turnover_offsets = {
        room.room: room.turnover_minutes - default_parameters.get_median_turnover(room.room) for room in rooms
    }
    return SchedulingProblem(
        site_name=state.name,
        site=state.site,
        room_model=RoomModel(sites={state.name: SiteParameters(room_turnover_offsets=turnover_offsets)}),
        timestamp=state.now,
        updates=[case.update for case in state.cases.values()],
        overrides={room.room: _build_overrides(room, state) for room in rooms},
    )


def _build_overrides(room: Room, state: SiteState) -> RoomOverrides:
    """Return the overrides that `room` shows, and the reliefs at shift ends that its message does not list."""
    overrides = RoomOverrides(closed=OverrideFlag(state.now, room.closed))
    for action in state.actions:
        if action.room == room.room and action.action in ("relieved", "unrelieved"):
            overrides.apply_action(action)
    for overrun in room.overruns:
        overrides.relieved[overrun.shift_end.timestamp()] = OverrideFlag(state.now, overrun.relieved)
    return overrides
