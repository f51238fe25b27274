"""Reading of a VitalDB directory as one record stream, with monitor and pump tracks as vitals frames."""

import heapq
import math
from collections.abc import Iterator
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.time import DAY
from orcast.connectors.vitaldb.cases import VitalDbCase, read_cases
from orcast.schemas.records import Record, VitalsRecord

_MAX_OFFSET_SECONDS = 7 * DAY  # from the start of a recording

_MAX_LISTED_CASES = 20


class TrackSignal(NamedTuple):
    """The signal of a track and its valid range. Other values are artefacts, such as a disconnected sensor or a line
    flush.
    """

    name: str
    min_value: float
    max_value: float


# If two tracks give the same signal, the later entry has priority whenever it has a valid reading.
TRACK_SIGNALS = {
    "Solar8000/HR": TrackSignal("heart_rate", 20, 250),
    "Solar8000/PLETH_HR": TrackSignal("heart_rate", 20, 250),
    "Solar8000/NIBP_MBP": TrackSignal("mean_arterial_pressure", 20, 200),
    "Solar8000/ART_MBP": TrackSignal("mean_arterial_pressure", 20, 200),
    "Solar8000/PLETH_SPO2": TrackSignal("spo2", 30, 100),
    "Solar8000/BT": TrackSignal("temperature", 25, 43),
    "BIS/BIS": TrackSignal("bis", 0.1, 100),
    "Primus/ETCO2": TrackSignal("etco2", 0, 120),
    "Primus/RR_CO2": TrackSignal("respiratory_rate", 0, 80),
    "Primus/FIO2": TrackSignal("fio2", 15, 100),
    "Primus/EXP_SEVO": TrackSignal("expired_sevoflurane", 0, 10),
    "Primus/EXP_DES": TrackSignal("expired_desflurane", 0, 20),
    "Primus/FEN2O": TrackSignal("expired_nitrous_oxide", 0, 90),
    "Primus/MAC": TrackSignal("mac", 0, 5),
    "Orchestra/PPF20_RATE": TrackSignal("propofol_rate", 0, 1200),
    "Orchestra/RFTN20_RATE": TrackSignal("remifentanil_rate", 0, 1200),
}


def get_recording_path(directory: Path, case_number: int) -> Path:
    """Return the path of the downloaded tracks of `case_number`."""
    return directory / "recordings" / f"{case_number}.parquet"


def _get_legacy_tracks_path(directory: Path, case_number: int) -> Path:
    """Return the path used by 0.1.0's per-track download, whose times may be offset from the case's milestones."""
    return directory / "tracks" / f"{case_number}.parquet"


class _TrackReader:
    """Reads tracks from a combined `tracks.parquet` or from downloaded `recordings/CASEID.parquet` files, if any."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._combined_columns = _read_track_columns(directory / "tracks.parquet")
        self.legacy_case_count = 0  # cases read from a 0.1.0 download

    def _read_downloaded_columns(self, case_number: int) -> dict[str, np.ndarray]:
        if columns := _read_track_columns(get_recording_path(self._directory, case_number)):
            return columns
        columns = _read_track_columns(_get_legacy_tracks_path(self._directory, case_number))
        if columns:
            self.legacy_case_count += 1
        return columns

    def read_vitals(self, case: VitalDbCase) -> Iterator[VitalsRecord]:
        columns = self._combined_columns or self._read_downloaded_columns(case.number)
        if not columns:
            return
        start, end = np.searchsorted(columns["caseid"], [case.number, case.number + 1])
        seconds = columns["seconds"][start:end].tolist()
        tracks = [
            (signal, columns[name][start:end].round(2).tolist())
            for name, signal in TRACK_SIGNALS.items()
            if name in columns
        ]
        for row, second in enumerate(seconds):
            values = {
                signal.name: track[row]
                for signal, track in tracks
                if signal.min_value <= track[row] <= signal.max_value
            }
            if values:
                time = case.recording_start + timedelta(seconds=second)
                yield VitalsRecord(case_id=case.booking.case_id, values=values, occurred_at=time, documented_at=time)


def _read_track_columns(path: Path) -> dict[str, np.ndarray]:
    """Read the known columns of `path`, sorted by case and time. Return {} if the file does not exist."""
    if not path.exists():
        return {}
    try:
        table = pq.ParquetFile(path).read().sort_by([("caseid", "ascending"), ("seconds", "ascending")])
        names = ["caseid", "seconds", *(name for name in TRACK_SIGNALS if name in table.column_names)]
        columns = {name: table[name].cast(pa.float64()).to_numpy() for name in names}
    except pa.ArrowException as error:
        reason = str(error).splitlines()[0]
        raise OrcastError(f"{path} is not Parquet with the columns caseid, seconds and tracks: {reason}") from None
    if not (np.abs(columns["seconds"]) < _MAX_OFFSET_SECONDS).all():
        raise OrcastError(f"{path}: seconds must count from the start of the recording, in every row")
    return columns


class _DocumentationQueue:
    """A priority queue of records, ordered by documentation time and then by insertion."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Record]] = []
        self._sequence_numbers = count()

    def push_records(self, *records: Record) -> None:
        for record in records:
            heapq.heappush(self._heap, (record.documented_at.timestamp(), next(self._sequence_numbers), record))

    def pop_before(self, timestamp: float) -> Iterator[Record]:
        while self._heap and self._heap[0][0] < timestamp:
            _, _, record = heapq.heappop(self._heap)
            yield record


def read_vitaldb_records(directory: Path, on_progress: ProgressCallback, limit: int | None = None) -> Iterator[Record]:
    """Yield the records of a VitalDB directory in documentation order, buffering only the cases in progress.

    Args:
        directory: A directory with `cases.csv` and, optionally, tracks.
        on_progress: Receives warnings and the final summary.
        limit: If given, read only this many of the earliest cases.

    Raises:
        OrcastError: `cases.csv` is missing, or a file is invalid.
    """
    if not (directory / "cases.csv").is_file():
        raise OrcastError(f"{directory} has no cases.csv, VitalDB's clinical table")
    cases = read_cases(directory / "cases.csv")[:limit]
    tracks = _TrackReader(directory)
    if corrupt_ids := [case.booking.case_id for case in cases if case.has_negative_duration]:
        listed_ids = ", ".join(corrupt_ids[:_MAX_LISTED_CASES])
        on_progress(f"Anaesthesia stops before it starts in case {listed_ids}; training excludes such cases.")
    queue = _DocumentationQueue()
    cases_with_tracks = 0
    for case in cases:
        # No later case has a record before this booking.
        booked_at = case.booking.documented_at
        yield from queue.pop_before(booked_at.timestamp())
        vitals = [frame for frame in tracks.read_vitals(case) if frame.documented_at >= booked_at]
        if vitals:
            cases_with_tracks += 1
        queue.push_records(case.booking, *case.events, *vitals)
    yield from queue.pop_before(math.inf)
    if tracks.legacy_case_count:
        on_progress(
            f"The tracks of {tracks.legacy_case_count:,} cases are from orcast 0.1.0, and may be shifted in time."
            f" Fetch them again with: orcast import vitaldb --cache {directory}"
        )
    on_progress(
        f"Read {len(cases):,} cases, {cases_with_tracks:,} of them with tracks. Dates and times of day are synthetic."
    )
