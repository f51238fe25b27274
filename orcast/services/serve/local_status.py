"""What the Status page shows and does in `orcast serve`, beyond what any deployment has."""

import os
import shutil
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import REGISTRY

from orcast.board.service_status import (
    DestinationStatus,
    DiskStatus,
    FileResult,
    MissingCase,
    RefusedInput,
    ServiceStatus,
    TrainingStatus,
)
from orcast.common.time import HOUR, to_utc_datetime
from orcast.connectors.hl7.intake import RECENT_REJECTIONS
from orcast.presentation.text import format_count
from orcast.services.serve.file_import import MISSING_CASE_DISPLAY_SECONDS
from orcast.services.serve.import_state import ImportState
from orcast.services.serve.training import TrainingScheduler

_MAX_LISTED_FILES = 20
_MISSING_CASE_NOTICE_SECONDS = HOUR


@dataclass(frozen=True)
class LocalStatus:
    """Adds the status of the components in this process to a `ServiceStatus`.

    Attributes:
        data_root: The data directory.
        import_state: The results of imported files.
        trainer: The training schedule, or None if the operator supplies the model.
        destination_names: The notifier's destinations.
        failures: The cause of each failing component's error, by its name.
    """

    data_root: Path
    import_state: ImportState
    trainer: TrainingScheduler | None
    destination_names: Collection[str]
    failures: Mapping[str, str]

    def extend_status(self, status: ServiceStatus) -> None:
        usage = shutil.disk_usage(self.data_root)
        status.disk = DiskStatus(
            used_bytes=_measure_directory(self.data_root), free_bytes=usage.free, total_bytes=usage.total
        )
        status.problems += [f"{name}: {cause}" for name, cause in dict(self.failures).items()]
        status.destinations = [_read_destination_status(name) for name in self.destination_names]
        status.refused += [
            RefusedInput(source="HL7", at=to_utc_datetime(timestamp), reason=reason)
            for timestamp, reason in list(RECENT_REJECTIONS)
        ]
        status.files = self._list_file_results()
        status.missing_cases = [
            MissingCase(
                case_id=case.case_id,
                site=case.booking.site,
                room=case.booking.room,
                scheduled_start=case.booking.scheduled_start,
                file_name=case.missing_from or "",
                is_removed=case.is_removed,
            )
            for case in self.import_state.list_missing_cases(time.time() - MISSING_CASE_DISPLAY_SECONDS)
            if case.booking
        ]
        if self.trainer:
            status.training = TrainingStatus(
                is_running=self.trainer.is_running,
                outcome=self.trainer.state.outcome,
                next_at=to_utc_datetime(self.trainer.state.next_attempt_at),
            )

    def build_notice(self, site: str, *, has_model: bool) -> str | None:
        """Return the text for the banner of `site`, which says why its list or forecasts may be unreliable."""
        sentences = [] if has_model else ["No model yet: forecasts come from booked lengths, and are wide."]
        if (file := self.import_state.get_latest_file()) and file.result.error:
            sentences.append("The latest file was refused.")
        elif file and file.result.skipped_rows:
            sentences.append("Some rows of the latest file were left out.")
        missing_cases = self.import_state.list_missing_cases(time.time() - _MISSING_CASE_NOTICE_SECONDS)
        if count := sum(case.booking is not None and case.booking.site == site for case in missing_cases):
            sentences.append(f"The latest export no longer lists {format_count(count, 'case')}.")
        if self.failures:
            sentences.append(f"Not working: {', '.join(list(self.failures))}.")
        return " ".join(sentences) or None

    def _list_file_results(self) -> list[FileResult]:
        """Return the latest results. Refused files come first, so that frequent exports do not hide them."""
        results = [file.result for file in self.import_state.list_files()]
        return sorted(results, key=lambda result: result.error is None)[:_MAX_LISTED_FILES]


def _read_destination_status(name: str) -> DestinationStatus:
    sent_count, failure_count, waiting_count = (
        round(REGISTRY.get_sample_value(f"orcast_notify_{metric}", {"destination": name}) or 0)
        for metric in ("sent_total", "failures_total", "waiting")
    )
    return DestinationStatus(name=name, sent_count=sent_count, failure_count=failure_count, waiting_count=waiting_count)


def _measure_directory(directory: Path) -> int:
    total_bytes = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):
                total_bytes += Path(parent, name).stat().st_size
    return total_bytes
