"""Download of the full database from VitalDB's web API, into a directory that `read_vitaldb_records` reads."""

import gzip
import io
import ssl
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from orcast.common.errors import OrcastError
from orcast.common.files import open_atomic_text
from orcast.common.time import DAY, MINUTE
from orcast.connectors.vitaldb.cases import read_cases
from orcast.connectors.vitaldb.reader import TRACK_SIGNALS, get_recording_path
from orcast.connectors.vitaldb.recordings import TrackReadings, read_recording

RETRY_DELAYS_SECONDS = (1, 5)
TIMEOUT_SECONDS = 60
MAX_RESPONSE_BYTES = 200_000_000

Result = TypeVar("Result")

_GZIP_MAGIC = b"\x1f\x8b"
_DOWNLOAD_ERRORS = (httpx.HTTPError, gzip.BadGzipFile, EOFError, zlib.error)

DATASET_VERSION = "1.0.1"
CONNECTION_COUNT = 4
_MAX_RECORDING_SECONDS = 2 * DAY


class VitalDbClient:
    """A thread-safe client with retries. It uses the proxy from the environment, and follows redirects."""

    def __init__(self, base_url: str) -> None:
        if not base_url.startswith(("https://", "http://")):
            raise OrcastError(f"{base_url} is not a valid URL; it must start with https://")
        self._base_url = base_url.rstrip("/")
        try:
            self._client = httpx.Client(
                headers={"Accept-Encoding": "gzip"},
                timeout=TIMEOUT_SECONDS,
                follow_redirects=True,
                verify=ssl.create_default_context(),  # the system's authorities, which include the hospital's
            )
        except (ImportError, ValueError, httpx.InvalidURL):
            raise OrcastError("a proxy in the environment can't be used; check ALL_PROXY and NO_PROXY") from None

    def close(self) -> None:
        self._client.close()

    def build_url(self, name: str) -> str:
        return f"{self._base_url}/{name}"

    def fetch_table(self, name: str) -> bytes:
        """Fetch the table `name`, and decompress it if necessary."""

        def read_decompressed(stream: IO[bytes]) -> bytes:
            body = _read_limited(stream, self.build_url(name))
            # The API serves gzip files regardless of the request and response headers.
            is_compressed = body.startswith(_GZIP_MAGIC)
            return (
                _read_limited(gzip.GzipFile(fileobj=io.BytesIO(body)), self.build_url(name)) if is_compressed else body
            )

        return self.fetch_file(name, read_decompressed)

    def fetch_file(self, name: str, parse_stream: Callable[[IO[bytes]], Result]) -> Result:
        """Stream the file `name` to `parse_stream`, and return its result.

        `parse_stream` may stop reading early, and is called again on each retry.

        Raises:
            OrcastError: The error is permanent, or the retries are exhausted.
        """
        url = self.build_url(name)
        retry_delays = list(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return self._stream_response(url, parse_stream)
            except httpx.InvalidURL as error:
                raise OrcastError(f"{self._base_url} is not a valid URL: {error}") from None
            except _DOWNLOAD_ERRORS as error:
                if _is_permanent_error(error) or not retry_delays:
                    raise OrcastError(f"could not fetch {url}: {error}. Run the command again to resume.") from None
                time.sleep(retry_delays.pop(0))

    def _stream_response(self, url: str, parse_stream: Callable[[IO[bytes]], Result]) -> Result:
        with self._client.stream("GET", url) as response:
            if not response.is_success:
                raise httpx.HTTPStatusError(
                    f"HTTP status {response.status_code}", request=response.request, response=response
                )
            return parse_stream(io.BufferedReader(_ResponseStream(response.iter_raw())))


class _ResponseStream(io.RawIOBase):
    """A readable file object over the chunks of a response."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._remainder = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._remainder or next(self._chunks, b"")
        data, self._remainder = chunk[: len(buffer)], chunk[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def _read_limited(stream: IO[bytes] | gzip.GzipFile, url: str) -> bytes:
    body = stream.read(MAX_RESPONSE_BYTES + 1)
    if len(body) > MAX_RESPONSE_BYTES:
        raise OrcastError(f"{url} returned more than {MAX_RESPONSE_BYTES:,} bytes")
    return body


def _is_permanent_error(error: Exception) -> bool:
    """Return whether a retry would fail with the same `error`."""
    if not isinstance(error, httpx.HTTPStatusError):
        return False
    return not error.response.is_server_error and error.response.status_code != httpx.codes.TOO_MANY_REQUESTS


def download_dataset(base_url: str, directory: Path, limit: int | None = None) -> None:
    """Download the files that `directory` lacks. Each is written atomically, so an interrupted download can resume.

    Args:
        base_url: The URL of the API.
        directory: The cache directory.
        limit: If given, download the tracks of only this many of the earliest cases.

    Raises:
        OrcastError: A request failed, or a response is invalid.
    """
    with closing(VitalDbClient(base_url)) as client:
        _download_cases(client, directory / "cases.csv")
        _download_tracks(client, directory, limit)


def _download_cases(client: VitalDbClient, path: Path) -> None:
    if path.exists():
        return
    text = client.fetch_table("cases").decode("utf-8-sig", errors="replace")
    headings, _, _ = text.partition("\n")
    if "caseid" not in headings:
        raise OrcastError(f"{client.build_url('cases')} did not return VitalDB's clinical table")
    with open_atomic_text(path) as file:
        file.write(text)


def _download_tracks(client: VitalDbClient, directory: Path, limit: int | None) -> None:
    case_numbers = [case.number for case in read_cases(directory / "cases.csv")[:limit]]
    missing_numbers = [
        case_number for case_number in case_numbers if not get_recording_path(directory, case_number).exists()
    ]

    def download_case(case_number: int) -> None:
        tracks = _fetch_recording(client, case_number)
        path = get_recording_path(directory, case_number)
        path.parent.mkdir(exist_ok=True)
        partial_path = path.with_suffix(".part")
        pq.write_table(_resample_to_minutes(case_number, tracks), partial_path)
        partial_path.replace(path)

    pool = ThreadPoolExecutor(CONNECTION_COUNT)
    try:
        with tqdm(
            total=len(case_numbers), initial=len(case_numbers) - len(missing_numbers), unit="case", disable=None
        ) as progress:
            for _ in pool.map(download_case, missing_numbers):
                progress.update()
    finally:
        pool.shutdown(cancel_futures=True)


def _resample_to_minutes(case_number: int, tracks: dict[str, TrackReadings]) -> pa.Table:
    """Resample `tracks` to one row per minute, using the last reading at or before each row to avoid lookahead."""
    end_times = [track.times[-1] for track in tracks.values() if len(track.times)]
    last_minute = int(max(end_times) // MINUTE) + 1 if end_times else 0
    row_count = last_minute + 1
    columns = {"caseid": np.full(row_count, case_number), "seconds": np.arange(row_count) * MINUTE}
    for name, track in tracks.items():
        minute = np.ceil(track.times / MINUTE).astype(int)
        is_last_of_minute = np.diff(minute, append=row_count) > 0
        column = np.full(row_count, np.nan)
        column[minute[is_last_of_minute]] = track.values[is_last_of_minute]
        columns[name] = column
    return pa.table(columns)


def _fetch_recording(client: VitalDbClient, case_number: int) -> dict[str, TrackReadings]:
    name = f"{DATASET_VERSION}/{case_number}.vital"
    try:
        tracks = client.fetch_file(name, partial(read_recording, track_names=TRACK_SIGNALS))
    except ValueError as error:
        raise OrcastError(f"{client.build_url(name)} did not return a valid recording: {error}") from None
    return {track: _sort_valid_readings(readings) for track, readings in tracks.items()}


def _sort_valid_readings(readings: TrackReadings) -> TrackReadings:
    times, values = readings
    is_valid = (times >= 0) & (times < _MAX_RECORDING_SECONDS) & np.isfinite(values)
    order = np.argsort(times[is_valid], kind="stable")
    return TrackReadings(times[is_valid][order], values[is_valid][order])
