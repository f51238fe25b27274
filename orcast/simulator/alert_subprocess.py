"""Computation of a long replay's site outputs other than rooms in a subprocess, beside the case forecasts."""

import os
import signal
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing import current_process

from orcast.common.errors import OrcastError
from orcast.common.processes import open_process_pool
from orcast.config.sites import Site
from orcast.engine.cases.batch import CaseOutputs
from orcast.engine.site import SiteOutputs
from orcast.models.rooms.room_model import RoomModel
from orcast.simulator.case_statuses import CompactStatus, build_compact_statuses, expand_statuses
from orcast.simulator.site_replay import SiteReplay, StaffReplay

_MAX_PENDING_BATCHES = 15
# With fewer cases, running in parallel saves too little.
_MIN_CASE_COUNT = 400

# Set only in the subprocess.
_site_replay: SiteReplay


def should_use_subprocess(case_count: int) -> bool:
    """Return whether `case_count` justifies a subprocess and one can run. A daemon, such as a pool worker, cannot start
    one.
    """
    return case_count >= _MIN_CASE_COUNT and (os.cpu_count() or 1) > 1 and not current_process().daemon


def compute_alerts_in_subprocess(
    batches: Iterable[CaseOutputs],
    room_model: RoomModel,
    sites: Mapping[str, Site],
    *,
    every_minutes: int,
    until: float,
    staff: StaffReplay | None = None,
    emit_recovery: bool = False,
) -> Iterator[SiteOutputs]:
    """Yield the same outputs as `replay_sites`, with the same arguments.

    Raises:
        OrcastError: If the subprocess is killed.
    """
    initializer = partial(_initialize_subprocess, sites, room_model, every_minutes, staff, emit_recovery)
    pending_results: deque[Future[SiteOutputs]] = deque()
    try:
        with open_process_pool(1, initializer) as pool:
            # Start the subprocess now, before the neural networks start threads.
            pool.submit(int).result()
            for updates in filter(None, (batch.compact_updates for batch in batches)):
                cases = build_compact_statuses(updates, sites)
                pending_results.append(pool.submit(_process_batch, cases, min(updates[-1].timestamp, until)))
                if len(pending_results) > _MAX_PENDING_BATCHES:
                    yield pending_results.popleft().result()
            pending_results.append(pool.submit(_finish_replay, until))
            while pending_results:
                yield pending_results.popleft().result()
    except BrokenProcessPool:
        raise OrcastError("the alert subprocess was killed, possibly because it ran out of memory") from None


def _initialize_subprocess(
    sites: Mapping[str, Site], room_model: RoomModel, every_minutes: int, staff: StaffReplay | None, emit_recovery: bool
) -> None:
    global _site_replay
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _site_replay = SiteReplay(sites, room_model, staff, every_minutes=every_minutes, emit_recovery=emit_recovery)


def _process_batch(cases: list[CompactStatus], until: float) -> SiteOutputs:
    return _site_replay.process_cases(expand_statuses(cases), until)


def _finish_replay(until: float) -> SiteOutputs:
    return _site_replay.finish_at(until)
