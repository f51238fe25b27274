"""Reads record files into charts in parallel processes, which is safe because charts are order-independent."""

import math
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from orcast.charts.chart import Chart, build_charts
from orcast.common.errors import OrcastError
from orcast.common.files import is_stream
from orcast.common.processes import open_process_pool
from orcast.presentation.text import format_count
from orcast.schemas.record_files import read_records
from orcast.schemas.records import Record

BYTES_PER_PROCESS = 8_000_000
_MAX_PROCESSES = 4
# Smaller chunks save memory (a chunk's charts exist three times during transfer), but each reader must skip to its own.
_BYTES_PER_ROUND = 300_000_000
_MAX_ROUNDS = 5


class RecordChunk(NamedTuple):
    """A picklable reader of some records, and their approximate size as text."""

    read_records: Callable[[], Iterable[Record]]
    size_bytes: int


def split_file(path: Path) -> list[RecordChunk]:
    """Split the file at `path` into chunks. A small, compressed or non-seekable file is a single chunk."""
    size_bytes = path.stat().st_size
    process_count = _choose_process_count(size_bytes)
    if process_count < 2 or is_stream(path) or path.suffix == ".gz":
        return [RecordChunk(partial(read_records, path), size_bytes)]
    chunk_count = process_count * min(1 + size_bytes // _BYTES_PER_ROUND, _MAX_ROUNDS)
    offsets = [size_bytes * index // chunk_count for index in range(chunk_count + 1)]
    return [
        RecordChunk(partial(read_records, path, range(start, end)), end - start) for start, end in pairwise(offsets)
    ]


def read_charts(chunks: Sequence[RecordChunk], on_idle: Callable[[], object] = lambda: None) -> dict[str, Chart]:
    """Read `chunks` into charts.

    Args:
        chunks: The record sources, in order.
        on_idle: Called once while worker processes read. It is not called if reading is in this process.

    Returns:
        The charts by case id, in order of their first records. Pass them to `report_rejections`.

    Raises:
        OrcastError: A record is invalid, or a worker process was killed.
    """
    size_bytes = sum(chunk.size_bytes for chunk in chunks)
    process_count = min(_choose_process_count(size_bytes), len(chunks))
    # A pipe has size 0, and a worker process cannot reliably reopen /dev/stdin.
    if process_count < 2 or any(chunk.size_bytes == 0 for chunk in chunks):
        return build_charts(chain.from_iterable(chunk.read_records() for chunk in chunks), skip_rejected=True)

    charts: dict[str, Chart] = {}
    try:
        with (
            open_process_pool(process_count, _restore_default_sigint_handler) as pool,
            tqdm(total=size_bytes, desc="Reading", unit="B", unit_scale=True, delay=3, disable=None) as progress,
        ):
            for chunk, chunk_charts in zip(
                chunks, _read_chunks_in_order(pool, chunks, 2 * process_count, on_idle), strict=True
            ):
                merge_charts(chunk_charts, into=charts)
                progress.update(chunk.size_bytes)
    except BrokenProcessPool:
        raise OrcastError("a record reader process was killed, possibly because it ran out of memory") from None
    return charts


def merge_charts(charts: dict[str, Chart], *, into: dict[str, Chart]) -> None:
    for case_id, chart in charts.items():
        if case_id not in into:
            into[case_id] = chart
        else:
            into[case_id].merge_chart(chart)


def report_rejections(charts: dict[str, Chart], on_progress: Callable[[str], None]) -> dict[str, Chart]:
    """Report the records that `charts` skipped, one line per cause, and return the charts that are not empty."""
    case_ids_by_cause: dict[str, list[str]] = {}
    for chart in charts.values():
        for cause in chart.rejection_counts:
            case_ids_by_cause.setdefault(cause, []).append(chart.case_id)
    for cause, case_ids in case_ids_by_cause.items():
        count = sum(charts[case_id].rejection_counts[cause] for case_id in case_ids)
        on_progress(
            f"Skipped {format_count(count, 'record')} that a worker would reject, first in case {case_ids[0]}: {cause}."
        )
    return {case_id: chart for case_id, chart in charts.items() if math.isfinite(chart.last_documented_time)}


def _choose_process_count(size_bytes: int) -> int:
    return min(size_bytes // BYTES_PER_PROCESS, os.cpu_count() or 1, _MAX_PROCESSES)


def _read_chunks_in_order(
    pool: Executor, chunks: Sequence[RecordChunk], max_pending: int, on_idle: Callable[[], object]
) -> Iterator[dict[str, Chart]]:
    """Yield each chunk's charts, with at most `max_pending` chunks in flight to bound memory."""
    pending: deque[Future[dict[str, Chart]]] = deque(pool.submit(_read_chunk, chunk) for chunk in chunks[:max_pending])
    on_idle()
    for chunk in chunks[max_pending:]:
        yield pending.popleft().result()
        pending.append(pool.submit(_read_chunk, chunk))
    while pending:
        yield pending.popleft().result()


def _restore_default_sigint_handler() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _read_chunk(chunk: RecordChunk) -> dict[str, Chart]:
    return build_charts(chunk.read_records(), skip_rejected=True)
