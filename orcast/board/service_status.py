"""The contents of the Status page, and the interface through which the board reaches the rest of the service."""

from collections.abc import Callable, Sequence
from typing import Protocol

from pydantic import BaseModel, Field

from orcast.schemas.base import Instant
from orcast.schemas.control import Workers
from orcast.schemas.records import Record


class FeedStatus(BaseModel):
    """When the last record of one kind arrived."""

    topic: str
    last_record_at: Instant | None


class RejectionGroup(BaseModel):
    """The stored messages that the worker rejected for one reason. They can be sent again."""

    topic: str
    reason: str
    count: int
    last_at: Instant


class RefusedInput(BaseModel):
    """An HL7 message or a request that was refused on arrival. It was not stored, so its sender must repeat it."""

    source: str
    at: Instant
    reason: str


class FileResult(BaseModel):
    """The result of importing one file."""

    name: str
    read_at: Instant
    error: str | None = Field(default=None, description="Why the whole file was refused")
    sent_record_count: int = Field(default=0, description="New or changed records of current and future cases")
    history_case_count: int = Field(default=0, description="Past cases that were added for training")
    skipped_rows: list[str] = []


class MissingCase(BaseModel):
    """A case that a newer export of its day no longer lists."""

    case_id: str
    site: str
    room: str | None
    scheduled_start: Instant | None
    file_name: str
    is_removed: bool = Field(description="It has been cancelled. A case that has started never is")


class TrainingStatus(BaseModel):
    """The state of automatic training."""

    is_running: bool
    outcome: str | None
    next_at: Instant


class DiskStatus(BaseModel):
    """The size of the data directory, and the space on its disk."""

    used_bytes: int
    free_bytes: int
    total_bytes: int


class DestinationStatus(BaseModel):
    """One destination's notifications since the service started."""

    name: str
    sent_count: int
    failure_count: int
    waiting_count: int


class ServiceStatus(BaseModel):
    """The state of the service. The fields from `files` onwards are filled only by `orcast serve`."""

    as_of: Instant
    timezone: str = Field(default="UTC", description="That of the requested site")
    problems: list[str] = Field(default=[], description="The components that are failing, with their causes")
    feeds: list[FeedStatus] = []
    rejections: list[RejectionGroup] = []
    refused: list[RefusedInput] = []
    workers: Workers | None = None
    files: list[FileResult] = []
    missing_cases: list[MissingCase] = []
    training: TrainingStatus | None = None
    disk: DiskStatus | None = None
    destinations: list[DestinationStatus] = []


class Probes(Protocol):
    """The sources of /live, /ready and /metrics. Its methods do not block."""

    def is_live(self) -> bool: ...

    def is_ready(self) -> bool: ...

    def refresh_metrics(self) -> None: ...


class Operations(Protocol):
    """A live board's access to its deployment. Its methods block, and raise `OrcastError` if the log is unavailable."""

    @property
    def probes(self) -> Probes: ...

    @property
    def import_history(self) -> Callable[[str, bytes], FileResult] | None:
        """Takes a file's name and content, and adds its past cases for training. None if nothing trains on them."""

    def send_records(self, records: Sequence[Record]) -> None:
        """Append `records`, and return once all are durable."""

    def record_refusal(self, reason: str) -> None:
        """Remember that a request with records was refused for `reason`."""

    def build_status(self) -> ServiceStatus:
        """Collect the contents of the Status page."""

    def resend_rejections(self, reason: str) -> int:
        """Send again the messages that were rejected for `reason`, and return their number."""

    def start_forecast_feed(self) -> None:
        """Start passing case forecasts to the board, unless that has already started."""
