"""The site engine's view of a case, and detection of data issues in a running case."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any

from pydantic import Field, with_config

from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import Site, StaleCaseSettings, normalize_label
from orcast.schemas.base import STORED_BY_ALIAS
from orcast.schemas.forecasts import MEDIAN_INDEX, CaseState, CaseUpdate, Overrun, StartIssue
from orcast.schemas.rooms import CaseIssue

# A case with no current vitals is treated as ended once it exceeds both this duration and this multiple of its booking.
_MAX_UNMONITORED_SECONDS = 12 * HOUR
_MAX_BOOKED_DURATION_MULTIPLE = 3
# How long monitoring can continue after a closing milestone.
_EMERGENCE_SECONDS = 45 * MINUTE
# How long a case's vitals can overlap the next case in its room.
_VITALS_OVERLAP_SECONDS = 30 * MINUTE
# A shorter overlap is normal during a turnover, and is not reported.
_MIN_REPORTED_OVERLAP_SECONDS = 10 * MINUTE
# Values that schedulers enter when the surgeon is unknown.
_SURGEON_PLACEHOLDERS = frozenset({"", "-", "?", "n/a", "none", "tba", "tbc", "tbd", "unknown"})


# Treat it as immutable. `frozen=True` would triple the cost of constructing and pickling it.
@with_config(STORED_BY_ALIAS)
@dataclass(slots=True)
class CaseStatus:
    """The latest update of a case, in compact form. It holds no procedure or patient's details.

    Times are seconds since the epoch. The aliases, or the field names where there is none, are a stored format. Fields
    that are not listed here correspond to those of `CaseUpdate`.

    Attributes:
        quantiles: The remaining minutes of a running case, or the total minutes of a waiting one.
        overruns: Pairs of a shift end and the probability of running past it.
        closing_milestone_at: When the latest closing milestone was documented.
        room_out_time: When `room_out` was documented.
        future_record_time: The time of the latest future-dated record. If set, this is only a notice of such records.
        equipment: The names of the site's limited equipment that its procedure needs.
        due_time: The scheduled start, or else the booking time.
        effective_start: The start, or else `as_of`.
        exit_time: When a running or finished case left its room or, if that is unknown, the last evidence of it.
        has_started: Whether it is running, or is finished with a stop after its start.
    """

    case_id: str
    as_of: float
    state: CaseState
    room: str | None
    scheduled_start: Annotated[float | None, Field(alias="scheduled")]
    booked_at: Annotated[float, Field(alias="booked")]
    booked_minutes: float
    start_time: Annotated[float | None, Field(alias="start")]
    stop_time: Annotated[float | None, Field(alias="stop")]
    quantiles: tuple[float, ...]
    overruns: tuple[tuple[float, float], ...]
    last_vitals_at: Annotated[float | None, Field(alias="last_vitals")]
    closing_milestone_at: Annotated[float | None, Field(alias="leaving")]
    room_out_time: Annotated[float | None, Field(alias="left_room")]
    surgeon: str | None = None
    service: str | None = None
    pinned: bool = False
    issued_at: Annotated[float | None, Field(alias="issued")] = None
    start_issue: Annotated[StartIssue | None, Field(alias="start_fault")] = None
    last_event_at: Annotated[float | None, Field(alias="last_event")] = None
    last_medication_at: Annotated[float | None, Field(alias="last_medication")] = None
    last_booking_at: Annotated[float | None, Field(alias="last_booking")] = None
    has_procedure_start: bool = False
    vitals_gap_seconds: Annotated[float | None, Field(alias="vitals_gap")] = None
    future_record_time: Annotated[float | None, Field(alias="held_until")] = None
    moved_at: float | None = None
    has_original_start: bool = False
    equipment: tuple[str, ...] = ()
    bypasses_recovery: bool = False
    recovery_in_time: float | None = None
    recovery_out_time: float | None = None
    anaesthetist: str | None = None
    # Every tick reads these many times. They are derived from the others, and are not stored.
    due_time: Annotated[float, Field(exclude=True)] = field(default=0.0, init=False, repr=False)
    effective_start: Annotated[float, Field(exclude=True)] = field(default=0.0, init=False, repr=False)
    exit_time: Annotated[float | None, Field(exclude=True)] = field(default=None, init=False, repr=False)
    has_started: Annotated[bool, Field(exclude=True)] = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        self.due_time = self.booked_at if self.scheduled_start is None else self.scheduled_start
        self.effective_start = self.as_of if self.start_time is None else self.start_time
        self.has_started = self.start_time is not None and (
            self.state == "running" or (self.state == "finished" and not self.has_stop_before_start)
        )
        if self.state in ("running", "finished"):
            if self.stop_time is not None and not self.has_stop_before_start:
                self.exit_time = min(self.stop_time, self.as_of)
            elif self.state == "finished":
                self.exit_time = self.as_of
            else:
                self.exit_time = self.room_out_time or self.last_vitals_at or self.effective_start

    def __reduce__(self) -> tuple[type["CaseStatus"], tuple[Any, ...]]:
        """Support fast transfer to a subprocess. The default for a class with slots is several times slower."""
        return CaseStatus, _get_field_values(self)

    @classmethod
    def from_update(cls, update: CaseUpdate, site: Site | None = None) -> "CaseStatus":
        """Convert `update`. Without `site`, `equipment` is empty."""
        as_of = update.as_of.timestamp()
        return cls(
            case_id=update.case_id,
            as_of=as_of,
            state=update.state,
            room=update.room or None,
            scheduled_start=_to_optional_timestamp(update.scheduled_start),
            booked_at=(update.booked_at or update.as_of).timestamp(),
            booked_minutes=update.scheduled_minutes or 0.0,
            start_time=_to_optional_timestamp(update.started_at),
            stop_time=_to_optional_timestamp(update.ended_at),
            quantiles=tuple(update.quantiles),
            overruns=convert_overruns(update.overruns),
            last_vitals_at=_to_optional_timestamp(update.last_vitals_at),
            closing_milestone_at=_to_optional_timestamp(update.leaving_at),
            room_out_time=_to_optional_timestamp(update.left_room_at),
            surgeon=update.surgeon,
            anaesthetist=update.anaesthetist,
            service=update.service,
            pinned=update.pinned,
            issued_at=_to_optional_timestamp(update.issued_at),
            start_issue=update.start_fault,
            last_event_at=_to_optional_timestamp(update.last_event_at),
            last_medication_at=_to_optional_timestamp(update.last_medication_at),
            last_booking_at=_to_optional_timestamp(update.last_booking_at),
            has_procedure_start=update.has_procedure_start,
            vitals_gap_seconds=update.vitals_gap_minutes and update.vitals_gap_minutes * MINUTE,
            future_record_time=_to_optional_timestamp(update.held_until),
            moved_at=_to_optional_timestamp(update.moved_at),
            has_original_start=update.has_original_start,
            equipment=site.find_required_equipment(update.procedure) if site else (),
            bypasses_recovery=update.bypasses_recovery,
            recovery_in_time=_to_optional_timestamp(update.recovery_in_at),
            recovery_out_time=_to_optional_timestamp(update.recovery_out_at),
        )

    def advance_to_tick(self, tick: "StatusTick") -> "CaseStatus":
        """Return the status of this running case at a later tick."""
        values = list(_get_field_values(self))  # `dataclasses.replace` is several times slower
        for index, value in zip(_TICK_FIELD_INDICES, tick, strict=True):
            values[index] = value
        return CaseStatus(*values)

    @property
    def version_key(self) -> tuple[float, float]:
        """A key by which the newer of two updates of a case is the greater."""
        return self.issued_at or self.as_of, self.as_of

    @property
    def median_end_time(self) -> float:
        return self.as_of + self.quantiles[MEDIAN_INDEX] * MINUTE

    @property
    def has_stop_before_start(self) -> bool:
        """Whether the case is finished with a stop at or before its start."""
        if self.state != "finished" or self.start_time is None or self.stop_time is None:
            return False
        return self.stop_time <= self.start_time

    def has_fresh_vitals(self, settings: StaleCaseSettings) -> bool:
        # The gap is measured to `as_of`, so that a lagging worker does not cause `dead_feed`.
        return self.last_vitals_at is not None and self.as_of - self.last_vitals_at < settings.silent_minutes * MINUTE

    def is_superseded(self, next_start: float | None, settings: StaleCaseSettings) -> bool:
        """Return whether a case that started at `next_start` has replaced this one, which fresh vitals prevent."""
        return next_start is not None and not self.has_fresh_vitals(settings)

    def detect_issue(self, timestamp: float, next_start: float | None, settings: StaleCaseSettings) -> CaseIssue | None:
        """Return the data issue of a running case at `timestamp`, or None.

        Args:
            timestamp: The current time.
            next_start: When a later case started in the same room, if one has.
            settings: The timeouts for missing vitals and for a missing stop.
        """
        if self.has_fresh_vitals(settings):
            return None
        end_evidence_times = [
            evidence_time
            for evidence_time in (next_start, self.room_out_time, self._get_monitor_disconnect_time())
            if evidence_time
        ]
        if end_evidence_times and self.as_of - min(end_evidence_times) >= settings.uncharted_minutes * MINUTE:
            return "no_stop"
        max_duration_seconds = max(
            _MAX_UNMONITORED_SECONDS, _MAX_BOOKED_DURATION_MULTIPLE * self.booked_minutes * MINUTE
        )
        if timestamp - self.effective_start > max_duration_seconds:
            return "no_stop"
        if self.last_vitals_at is not None and not end_evidence_times:
            return "dead_feed"
        return None

    def _get_monitor_disconnect_time(self) -> float | None:
        """Return the time of the last vitals if they stopped soon after a closing milestone, which is a normal
        disconnection.
        """
        if (
            self.closing_milestone_at
            and self.last_vitals_at
            and self.last_vitals_at - self.closing_milestone_at < _EMERGENCE_SECONDS
        ):
            return self.last_vitals_at
        return None


_FIELD_NAMES = [status_field.name for status_field in fields(CaseStatus) if status_field.init]
_get_field_values = attrgetter(*_FIELD_NAMES)
_TICK_FIELD_INDICES = [
    _FIELD_NAMES.index(name) for name in ("as_of", "quantiles", "overruns", "last_vitals_at", "vitals_gap_seconds")
]
# The values of those fields, which are all that changes in a running case at a tick with no new record but vitals.
StatusTick = tuple[float, tuple[float, ...], tuple[tuple[float, float], ...], float | None, float | None]

# By room name, and then by case id.
CasesByRoom = Mapping[str, Mapping[str, CaseStatus]]


def find_next_start(case: CaseStatus, cases: Collection[CaseStatus]) -> float | None:
    """Return the earliest start among `cases` that is evidence that `case` has ended, or None.

    A start is no evidence if the vitals of `case` continued well past it, or past that other case's stop.
    """
    last_vitals_at = case.last_vitals_at or 0.0
    next_start = None
    for other in cases:
        if (
            other.effective_start > case.effective_start
            and other.has_started
            and last_vitals_at < other.effective_start + _VITALS_OVERLAP_SECONDS
            and (other.stop_time is None or last_vitals_at <= other.stop_time)
        ):
            next_start = min(other.effective_start, next_start or math.inf)
    return next_start


def has_overlap(case: CaseStatus, cases: Collection[CaseStatus]) -> bool:
    """Return whether the vitals of `case` continued after a later one of `cases` had started."""
    latest_start = (case.last_vitals_at or 0.0) - _MIN_REPORTED_OVERLAP_SECONDS
    for other in cases:
        if (
            case.effective_start <= other.effective_start <= latest_start
            and other.has_started
            and (case.effective_start, case.case_id) < (other.effective_start, other.case_id)
        ):
            return True
    return False


@lru_cache(maxsize=4096)
def normalize_surgeon(name: str | None) -> str | None:
    """Return `name` with case and whitespace normalized, or None if it is a placeholder such as "TBD"."""
    normalized_name = normalize_label(name)
    return None if normalized_name in _SURGEON_PLACEHOLDERS else normalized_name


def convert_overruns(overruns: list[Overrun]) -> tuple[tuple[float, float], ...]:
    return tuple([(overrun.shift_end.timestamp(), overrun.probability) for overrun in overruns])


def _to_optional_timestamp(value: datetime | None) -> float | None:
    return None if value is None else value.timestamp()
