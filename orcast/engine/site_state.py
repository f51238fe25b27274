"""The site engine's stored state, and the rules for replacing and expiring its cases."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError, with_config

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import DAY, MINUTE
from orcast.engine.advisor import Cooldowns
from orcast.engine.alerts.feed_monitor import FeedState
from orcast.engine.alerts.manager import AlertState
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.rooms.schedule import RoomOverrides
from orcast.schemas.base import STORED_BY_ALIAS
from orcast.schemas.rooms import RoomAction
from orcast.schemas.staff import StaffInput

# How long a case is retained after its last update or, if it is waiting, its scheduled start.
_RETENTION_SECONDS_BY_STATE = {"running": MAX_CASE_MINUTES * MINUTE, "waiting": 2 * DAY}
_ENDED_RETENTION_SECONDS = DAY
# Of two updates with equal times, the one with the higher rank wins.
_STATE_RANKS = {"waiting": 0, "running": 1}
_ENDED_RANK = 2


@with_config(STORED_BY_ALIAS)
@dataclass(slots=True)
class SiteEngineState:
    """The snapshot. The aliases, or the field names where there is none, are a stored format."""

    # Versions 2 and 3 added fields, each with a default.
    version: Literal[1, 2, 3] = 3
    now: float | None = None
    pending_updates: Annotated[list[CaseStatus], Field(alias="updates")] = field(default_factory=list)
    pending_actions: Annotated[list[RoomAction], Field(alias="actions")] = field(default_factory=list)
    cases: dict[str, CaseStatus] = field(default_factory=dict)
    overrides: Annotated[dict[str, RoomOverrides], Field(alias="marks")] = field(default_factory=dict)
    # The subjects that the next tick evaluates. If there is none, ticks are skipped.
    active_rooms: Annotated[set[str], Field(alias="busy_rooms")] = field(default_factory=set)
    active_case_ids: Annotated[set[str], Field(alias="busy_cases")] = field(default_factory=set)
    # The rooms that need a final message when they finish.
    published_rooms: Annotated[set[str], Field(alias="announced")] = field(default_factory=set)
    next_cleanup_time: Annotated[float, Field(alias="tidy_at")] = 0.0
    alerts: Annotated[AlertState, Field(alias="ledger")] = field(default_factory=AlertState)
    feed: FeedState = field(default_factory=FeedState)
    cooldowns: Annotated[Cooldowns, Field(alias="rests")] = field(default_factory=Cooldowns)
    # The latest notice, by case id.
    future_record_notices: Annotated[dict[str, CaseStatus], Field(alias="early")] = field(default_factory=dict)
    # Whether `skip_to` was called since the last tick, so that shift ends may have passed unevaluated.
    has_skipped: bool = False
    pending_staff_inputs: list[StaffInput] = field(default_factory=list)
    # The staff advisor's snapshot, if the site has had a roster.
    staff: str | None = None


_STATE_ADAPTER = TypeAdapter(SiteEngineState)


def load_site_state(site_name: str, snapshot: bytes) -> SiteEngineState:
    """Parse `snapshot` into the current version, or raise `OrcastError` if it is corrupt or from a newer release."""
    try:
        state = _STATE_ADAPTER.validate_json(snapshot)
    except ValidationError as error:
        raise OrcastError(
            f"the snapshot of site {site_name} is corrupt or from a newer release: {format_validation_error(error)}"
        ) from None
    state.version = 3
    return state


def serialize_site_state(state: SiteEngineState) -> bytes:
    return _STATE_ADAPTER.dump_json(state)


def is_newer_status(case: CaseStatus, previous: CaseStatus) -> bool:
    if (key := case.version_key) != (previous_key := previous.version_key):
        return key > previous_key
    return _build_tiebreak_key(case) > _build_tiebreak_key(previous)


def _build_tiebreak_key(case: CaseStatus) -> tuple[int, str]:
    """Order updates with equal times by state, then by `repr`, so that arrival order never matters."""
    return _STATE_RANKS.get(case.state, _ENDED_RANK), repr(case)


def is_case_expired(case: CaseStatus, timestamp: float) -> bool:
    last_relevant_time = max(case.as_of, case.due_time) if case.state == "waiting" else case.as_of
    return timestamp - last_relevant_time > _RETENTION_SECONDS_BY_STATE.get(case.state, _ENDED_RETENTION_SECONDS)
