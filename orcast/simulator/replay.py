"""Replay of historical records through the engines. Each record is visible only from its documentation time."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, groupby

import numpy as np

from orcast.charts.chart import Chart
from orcast.charts.state_intervals import build_state_intervals
from orcast.common.progress import track_progress
from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import Site
from orcast.engine.cases.batch import CaseOutputs
from orcast.engine.cases.engine import CaseEngine
from orcast.engine.rooms.case_status import CaseStatus
from orcast.engine.site import SiteOutputs
from orcast.models.forecaster import Forecaster
from orcast.models.rooms.room_model import RoomModel
from orcast.schemas.records import Span
from orcast.simulator.case_statuses import build_compact_statuses, expand_statuses
from orcast.simulator.site_replay import SiteReplay, StaffReplay

# Larger batches waste less on padding, but delay the site engine, which needs each batch complete.
_CASE_MINUTES_PER_BATCH = 10_000
# Bounds the room messages that are in memory at once.
_SITE_STEP_SECONDS = 2 * HOUR


def replay_cases(
    charts: Collection[Chart],
    forecaster: Forecaster,
    sites: Mapping[str, Site],
    *,
    every_minutes: int,
    until: float,
    emit_updates: bool = True,
) -> Iterator[CaseOutputs]:
    """Yield the case engine's outputs in time order, in batches of similar size.

    Args:
        charts: The cases.
        forecaster: The model.
        sites: Site settings, by name.
        every_minutes: The interval between ticks.
        until: The end of the replay, in seconds since the epoch.
        emit_updates: Whether to include the updates that `replay_sites` consumes.

    Yields:
        Outputs with one forecast per running case and tick.
    """
    engine = CaseEngine(
        forecaster, sites, every_minutes=every_minutes, emit_provisional=False, emit_updates=emit_updates
    )
    for chart in charts:
        engine.add_chart(chart)
    for timestamp in track_progress(_compute_batch_ends(charts, forecaster.span, until), "Replaying"):
        outputs = engine.advance_to(timestamp)
        outputs.forecasts = [forecast for forecast in outputs.forecasts if forecast.state == "running"]
        yield outputs


def replay_sites(
    batches: Iterable[CaseOutputs],
    room_model: RoomModel,
    sites: Mapping[str, Site],
    *,
    every_minutes: int,
    until: float,
    emit_rooms: bool = False,
    staff: StaffReplay | None = None,
    emit_recovery: bool = False,
) -> Iterator[SiteOutputs]:
    """Yield the site engines' outputs in time order, a few hours at a time.

    Args:
        batches: The outputs of `replay_cases`.
        room_model: The fitted site parameters.
        sites: Site settings, by name.
        every_minutes: The interval between ticks.
        until: The end of the replay, in seconds since the epoch.
        emit_rooms: Whether to include room messages as well as alerts.
        staff: The rosters to follow.
        emit_recovery: Whether to include recovery-room forecasts.
    """
    site_replay = SiteReplay(
        sites, room_model, staff, every_minutes=every_minutes, emit_rooms=emit_rooms, emit_recovery=emit_recovery
    )
    cases = expand_statuses(
        chain.from_iterable(build_compact_statuses(batch.compact_updates, sites) for batch in batches)
    )
    for step_end, step_cases in groupby(cases, _get_step_end):
        yield site_replay.process_cases(step_cases, min(step_end, until))
    yield site_replay.finish_at(until)


def _get_step_end(site_case: tuple[str, CaseStatus]) -> float:
    _, case = site_case
    return math.ceil(case.as_of / _SITE_STEP_SECONDS) * _SITE_STEP_SECONDS


def _compute_batch_ends(charts: Collection[Chart], span: Span, end: float) -> list[float]:
    """Split time up to `end` into batches of equal case-minutes, so that batches are large and memory is bounded."""
    running_intervals = [
        (interval.since, min(interval.until, end))
        for chart in charts
        for interval in build_state_intervals(chart, span)
        if interval.state == "running" and interval.since < end
    ]
    if not running_intervals:
        return [end]
    # Each start adds one to the cases that run at once, and each stop takes one away.
    edges = np.ravel(running_intervals)
    count_changes = np.tile([1, -1], len(running_intervals))
    order = np.argsort(edges, kind="stable")
    timestamps = edges[order]
    concurrent_counts = np.cumsum(count_changes[order])
    case_seconds = np.cumsum(concurrent_counts[:-1] * np.diff(timestamps))
    cumulative_minutes = np.concatenate([[0], case_seconds]) / MINUTE
    boundary_minutes = np.arange(_CASE_MINUTES_PER_BATCH, cumulative_minutes[-1], _CASE_MINUTES_PER_BATCH)
    boundaries = np.interp(boundary_minutes, cumulative_minutes, timestamps)
    rounded_boundaries = np.floor(boundaries / MINUTE) * MINUTE
    return [*rounded_boundaries.tolist(), end]
