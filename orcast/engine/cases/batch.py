"""Collection of the work in one advance of the case engine's clock, so that the forecaster gets a single batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from orcast.charts.chart import Chart
from orcast.charts.room_moves import find_room_move
from orcast.charts.state_intervals import StateInterval
from orcast.common.arrays import FloatArray
from orcast.config.sites import Site, resolve_site_name
from orcast.engine.cases.compact_updates import CompactUpdate
from orcast.engine.cases.explanations import UpdateInputs, explain_updates
from orcast.engine.cases.forecasts import NO_ESTIMATE, estimate_durations, forecast_requests
from orcast.engine.cases.state import OpenCase, PublishedState
from orcast.engine.cases.updates import build_running_updates, build_state_change_update, resolve_message_sites
from orcast.models.forecaster import ForecastCache, Forecaster, ForecastRequest
from orcast.schemas.forecasts import CaseUpdate, Forecast
from orcast.schemas.records import CaseRecord


@dataclass
class CaseOutputs:
    """The outputs of one advance of the clock.

    Attributes:
        forecasts: The forecasts to publish.
        compact_updates: The updates for the site engine.
        published_states: By case id, a value to store with the case and pass to `CaseEngine.restore_case`.
        expired_case_ids: The cases whose stored state can be deleted.
        tombstones: For expired cases that had started, the only value to store, also for `CaseEngine.restore_case`.
        failures: The reasons for which the fallback forecaster was used.
    """

    forecasts: list[Forecast] = field(default_factory=list)
    compact_updates: list[CompactUpdate] = field(default_factory=list)
    published_states: dict[str, str] = field(default_factory=dict)
    expired_case_ids: list[str] = field(default_factory=list)
    tombstones: dict[str, str] = field(default_factory=dict)
    failures: set[str] = field(default_factory=set)

    @cached_property
    def updates(self) -> list[CaseUpdate]:
        """The messages of `compact_updates`."""
        return [update.to_message() for update in self.compact_updates]


class _PendingForecast(NamedTuple):
    case: OpenCase
    interval: StateInterval
    request: ForecastRequest
    cache: ForecastCache | None


class _StateChange(NamedTuple):
    chart: Chart
    interval: StateInterval
    timestamp: float


def _restore_original_room(change: _StateChange) -> CaseRecord:
    """Return the booking from which to estimate a waiting case, so that a move does not change its duration."""
    move = find_room_move(change.chart, change.timestamp)
    booking = change.interval.booking
    return booking.model_copy(update={"room": move.original_room}) if move else booking


class OutputBatch:
    """Accumulates each case's state changes and forecast requests, in time order, until `build_outputs` is called."""

    def __init__(
        self, forecaster: Forecaster, sites: Mapping[str, Site], tick_seconds: float, *, emit_updates: bool
    ) -> None:
        self.outputs = CaseOutputs()
        self._forecaster = forecaster
        self._sites = sites
        self._tick_seconds = tick_seconds
        self._emit_updates = emit_updates
        self._pending_forecasts: list[_PendingForecast] = []
        self._state_changes: list[_StateChange] = []

    def has_state_changed(self, case: OpenCase, interval: StateInterval) -> bool:
        return PublishedState.from_interval(interval, self._forecaster.id) != case.published_state

    def publish_state(self, case: OpenCase, interval: StateInterval, timestamp: float) -> None:
        """Record `interval` as published, and queue its update and a withdrawal from any site that the case has left.

        A running interval queues no update of its own, since each tick emits one.
        """
        previous_state = case.published_state
        case.published_state = PublishedState.from_interval(interval, self._forecaster.id)
        self.outputs.published_states[case.chart.case_id] = case.published_state.to_text()
        if interval.state != "running":
            case.clear_checkpoints()
        previous_site = resolve_site_name(previous_state.site, self._sites)
        current_site = resolve_site_name(interval.booking.site, self._sites)
        has_left_site = interval.state == "withdrawn" or current_site != previous_site
        if previous_state.site and has_left_site:
            previous_site_booking = interval.booking.model_copy(update={"site": previous_state.site})
            withdrawal = replace(interval, state="withdrawn", booking=previous_site_booking)
            self._state_changes.append(_StateChange(case.chart, withdrawal, timestamp))
        if interval.state not in ("running", "withdrawn"):
            self._state_changes.append(_StateChange(case.get_reconciled_chart(interval), interval, timestamp))

    def add_request(self, case: OpenCase, interval: StateInterval, timestamps: FloatArray) -> None:
        if interval.start is None or len(timestamps) == 0:
            return
        first_time = float(timestamps[0])
        if not case.is_published_as_running:
            self.publish_state(case, interval, first_time)
        request = ForecastRequest(case.get_reconciled_chart(interval), interval.booking, interval.start, timestamps)
        self._pending_forecasts.append(
            _PendingForecast(case, interval, request, case.find_cache(interval, before=first_time))
        )

    def build_outputs(self, explain_after: float = math.inf) -> CaseOutputs:
        """Run the batch. Updates later than `explain_after` get their `entry_effects`."""
        self._run_forecasts(explain_after)
        if self._emit_updates:
            self._emit_state_changes()
        self.outputs.forecasts = resolve_message_sites(self.outputs.forecasts, self._sites)
        return self.outputs

    def _run_forecasts(self, explain_after: float) -> None:
        requests = [pending.request for pending in self._pending_forecasts]
        caches = [pending.cache for pending in self._pending_forecasts]
        results = forecast_requests(self._forecaster, requests, caches, self._sites)
        inputs_by_index: dict[int, UpdateInputs] = {}
        updates = self.outputs.compact_updates
        for (case, interval, request, cache), result in zip(self._pending_forecasts, results, strict=True):
            if case.is_published_as_running:
                case.save_checkpoint(interval, float(request.timestamps[-1]), result.cache)
            self.outputs.forecasts += result.forecasts
            if result.failure:
                self.outputs.failures.add(result.failure)
            if self._emit_updates:
                for compact in build_running_updates(
                    request, interval, result.forecasts, self._tick_seconds, self._forecaster, self._sites
                ):
                    if compact.timestamp > explain_after and not compact.changes and compact.update.entries:
                        inputs_by_index[len(updates)] = UpdateInputs(compact.update, request, cache)
                    updates.append(compact)
        explained_updates = explain_updates(self._forecaster, list(inputs_by_index.values()), self._tick_seconds)
        for index, update in zip(inputs_by_index, explained_updates, strict=True):
            updates[index] = updates[index]._replace(update=update)

    def _emit_state_changes(self) -> None:
        waiting_bookings = [
            _restore_original_room(change) for change in self._state_changes if change.interval.state == "waiting"
        ]
        estimates = iter(estimate_durations(self._forecaster, waiting_bookings))
        for chart, interval, timestamp in self._state_changes:
            estimate = next(estimates) if interval.state == "waiting" else NO_ESTIMATE
            [update] = resolve_message_sites(
                [build_state_change_update(chart, interval, timestamp, estimate)], self._sites
            )
            self.outputs.compact_updates.append(CompactUpdate(update.as_of.timestamp(), chart.case_id, update))
            if estimate.failure:
                self.outputs.failures.add(estimate.failure)
