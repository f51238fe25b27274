"""The case engine: accepts records in any order, and emits forecasts as the caller advances its clock."""

import heapq
import math
from collections.abc import Iterable, Mapping
from itertools import islice
from operator import attrgetter

import numpy as np

from orcast.charts.chart import CLOCK_TOLERANCE_SECONDS, Chart
from orcast.charts.state_intervals import StateInterval
from orcast.common.arrays import FloatArray
from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_OPEN_CASES, REPROCESSING_WINDOW_MINUTES
from orcast.common.time import DAY, MINUTE
from orcast.config.sites import Site
from orcast.engine.cases.batch import CaseOutputs, OutputBatch
from orcast.engine.cases.state import (
    ENDED_RETENTION_SECONDS,
    UNPUBLISHED,
    CaseTombstone,
    OpenCase,
    PublishedState,
    TombstoneIndex,
)
from orcast.engine.cases.updates import build_final_forecast, build_future_record_notice, resolve_message_sites
from orcast.models.forecaster import Forecaster, build_tick_times
from orcast.schemas.forecasts import CaseUpdate, Forecast
from orcast.schemas.records import RECOVERY_EVENTS, Record

_EPSILON_SECONDS = 0.001
# Earlier ticks of one advance are not explained, so that a backlog is not forecast again for each of its records.
_EXPLANATION_WINDOW_SECONDS = 5 * MINUTE


class CaseEngine:
    """Tracks cases from booking to end. It has no clock and does no I/O, so the worker and replay share it.

    Call `accept_record` in any order, and `advance_to` to move time. At each tick, every running case gets a forecast
    from the records documented by then. A late record takes effect at the next tick; call `reissue_updates` first to
    obtain the updates that it would have produced on time. All times are seconds since the epoch.

    Args:
        forecaster: The model.
        sites: Site settings by name, for shift ends.
        now: The initial time. Nothing is emitted for this time or earlier.
        every_minutes: The interval between ticks.
        emit_provisional: Whether each event or medication also triggers an immediate forecast.
        emit_updates: Whether to emit the `CaseUpdate` messages that the site engine consumes.
        explain_changes: Whether the latest updates get `entry_effects`, which costs a forecast for each new record.
    """

    def __init__(
        self,
        forecaster: Forecaster,
        sites: Mapping[str, Site],
        *,
        now: float | None = None,
        every_minutes: int = 1,
        emit_provisional: bool = True,
        emit_updates: bool = True,
        explain_changes: bool = False,
    ) -> None:
        self.now = -math.inf if now is None else now
        self._forecaster = forecaster
        self._sites = sites
        self._every_minutes = every_minutes
        self._tick_seconds = every_minutes * MINUTE
        self._emit_provisional = emit_provisional
        self._emit_updates = emit_updates
        self._explanation_window_seconds = _EXPLANATION_WINDOW_SECONDS if explain_changes else 0.0
        self._cases: dict[str, OpenCase] = {}
        # (time, case id). An entry is stale unless its time is the case's `next_visit_time`.
        self._visit_heap: list[tuple[float, str]] = []
        self._tombstones = TombstoneIndex()
        # By case id, the time from which its published updates are wrong or missing.
        self._stale_since: dict[str, float] = {}
        # By case id, the time after which its outputs are deferred.
        self._deferred_since: dict[str, float] = {}

    @property
    def has_deferred_cases(self) -> bool:
        """Whether some outputs up to `now` are waiting for `resume_deferred_cases`."""
        return bool(self._deferred_since)

    @property
    def open_case_count(self) -> int:
        return len(self._cases)

    @property
    def next_visit_time(self) -> float:
        """A lower bound on the time of the next output, unless more records arrive."""
        return self._visit_heap[0][0] if self._visit_heap else math.inf

    @property
    def stale_since(self) -> float | None:
        """The earliest time from which `reissue_updates` has pending work, or None."""
        return min(self._stale_since.values(), default=None)

    def accept_record(self, record: Record) -> str | None:
        """Add `record` to its case's chart.

        Returns:
            The key under which to store the record within its case, or None if it changes nothing.

        Raises:
            OrcastError: If the record would exceed `MAX_OPEN_CASES` or a per-case limit.
        """
        case = self._cases.get(record.case_id)
        if case is None:
            case = self._open_case(record.case_id)
        state_version = case.chart.state_version
        key = case.chart.add_record(record)
        if key is None:
            return None
        self._cases[record.case_id] = case
        documented_at = record.documented_at.timestamp()
        case.invalidate_checkpoints(documented_at)
        if documented_at <= self._get_last_tick(self.now):
            self._mark_stale(record.case_id, documented_at)
        if case.chart.state_version != state_version or (record.kind == "event" and record.name in RECOVERY_EVENTS):
            case.invalidate_intervals(documented_at, self.now)
        elif record.kind == "vitals" and case.next_visit_time < math.inf:
            return key  # the next tick will read it
        if self._emit_provisional and record.kind in ("event", "medication"):
            case.trigger_times.add(documented_at)
        self._schedule_visit(case, documented_at)
        return key

    def restore_case(
        self,
        case_id: str,
        records: Iterable[Record],
        published_state: str | None,
        tombstone: str | None = None,
        stale_since: float | None = None,
    ) -> None:
        """Restore a case from the state store.

        Args:
            case_id: The case.
            records: Its stored records, in any order.
            published_state: Its last value in `CaseOutputs.published_states`, if any.
            tombstone: Its last value in `CaseOutputs.tombstones`, if any.
            stale_since: The value of the `stale_since` property when the state was stored.
        """
        if tombstone:
            self._tombstones.add_tombstone(case_id, CaseTombstone.from_json(tombstone))
        for record in records:
            self.accept_record(record)
        if case := self._cases.get(case_id):
            case.published_state = PublishedState.from_text(published_state) if published_state else UNPUBLISHED
            case.drop_triggers(until=self.now)
            self._stale_since.pop(case_id, None)
            if stale_since is not None:
                self._mark_stale(case_id, stale_since)

    def add_chart(self, chart: Chart) -> None:
        """Add a case whose `chart` is already complete, as in replay."""
        case = OpenCase(chart, self._forecaster.span)
        self._cases[chart.case_id] = case
        intervals = case.get_intervals_from(-math.inf)
        self._schedule_visit(case, intervals[0].since if intervals else chart.last_documented_time)

    def skip_to(self, timestamp: float) -> None:
        """Move the clock to `timestamp` with no outputs. Skipped changes appear at the next tick, or on reissue."""
        if timestamp <= self.now:
            return
        for case_id, case in self._cases.items():
            if case.next_visit_time <= timestamp:
                self._mark_stale(case_id, max(case.next_visit_time, self.now + _EPSILON_SECONDS))
        self.now = timestamp

    def advance_to(self, until: float, max_case_count: float = math.inf) -> CaseOutputs:
        """Move the clock to `until`.

        Args:
            until: The target time.
            max_case_count: If more running cases than this are due with no new event or medication, they are deferred.
                Resume them all before calling `skip_to` or `reissue_updates`.

        Returns:
            The outputs in (`now`, `until`], sorted by time and case id.
        """
        if until <= self.now:
            return CaseOutputs()
        due_cases = self._pop_due_cases(until)
        deferrable_cases = {case for case in due_cases if case.is_published_as_running and not case.trigger_times}
        if len(deferrable_cases) > max_case_count:
            for case in filter(deferrable_cases.__contains__, due_cases):
                self._deferred_since.setdefault(case.chart.case_id, self.now)
                self._schedule_visit(case, self._get_next_tick(until))
            due_cases = [case for case in due_cases if case not in deferrable_cases]
        return self._visit_cases(due_cases, until)

    def resume_deferred_cases(self, max_case_count: int | None = None) -> CaseOutputs:
        """Return the outputs up to `now` of at most `max_case_count` of the cases that `advance_to` deferred."""
        cases = [self._cases[case_id] for case_id in islice(self._deferred_since, max_case_count)]
        for case in cases:
            case.next_visit_time = math.inf
        return self._visit_cases(cases, self.now)

    def _visit_cases(self, cases: list[OpenCase], until: float) -> CaseOutputs:
        batch = self._create_batch()
        for case in cases:
            self._visit_case(case, self._deferred_since.pop(case.chart.case_id, self.now), until, batch)
        outputs = batch.build_outputs(explain_after=until - self._explanation_window_seconds)
        self.now = until
        self._evict_tombstones(until, outputs)
        outputs.forecasts.sort(key=attrgetter("as_of", "case_id"))
        outputs.compact_updates.sort(key=attrgetter("timestamp", "case_id"))
        return outputs

    def reissue_updates(self, max_case_minutes: float = math.inf) -> CaseOutputs:
        """Recompute the updates up to `now` that late records or `skip_to` have invalidated.

        Args:
            max_case_minutes: An approximate limit on the work of one call, in minutes summed over cases.

        Returns:
            Updates that replace those published for the same minutes. The newest is first, so that a consumer with a
            partial batch does not regress. The only forecasts are the final ones of ended cases.
        """
        batch = self._create_batch()
        final_forecasts = []
        case_minutes = 0.0
        while self._stale_since and case_minutes < max_case_minutes:
            case_id, since = self._stale_since.popitem()
            case_minutes += 1 + min((self.now - since) / MINUTE, REPROCESSING_WINDOW_MINUTES)
            final_forecasts += self._reissue_case(self._cases[case_id], since, batch)
        outputs = batch.build_outputs(explain_after=self.now - self._explanation_window_seconds)
        outputs.forecasts = resolve_message_sites(final_forecasts, self._sites)
        outputs.compact_updates.sort(key=attrgetter("timestamp", "case_id"), reverse=True)
        return outputs

    def evict_expired_cases(self, case_ids: Iterable[str], now: float) -> CaseOutputs:
        """Evict the unpublished cases among `case_ids` that have expired by `now`, to bound memory during catch-up."""
        outputs = CaseOutputs()
        for case_id in case_ids:
            case = self._cases.get(case_id)
            if case is None or case.published_state != UNPUBLISHED:
                continue
            # The first condition is much cheaper than the second.
            if case.chart.last_documented_time + ENDED_RETENTION_SECONDS <= now and case.compute_expiry_time() <= now:
                self._expire_case(case, outputs)
        self._evict_tombstones(now, outputs)
        return outputs

    def build_future_record_notices(self) -> list[CaseUpdate]:
        """Return a notice for each case with records dated well after `now`. With the wall clock, that is a sender's
        error.
        """
        charts = (case.chart for case in self._cases.values())
        notices = (
            build_future_record_notice(chart, self.now)
            for chart in charts
            if chart.last_documented_time > self.now + CLOCK_TOLERANCE_SECONDS
        )
        return resolve_message_sites(notices, self._sites)

    def _create_batch(self) -> OutputBatch:
        return OutputBatch(self._forecaster, self._sites, self._tick_seconds, emit_updates=self._emit_updates)

    def _open_case(self, case_id: str) -> OpenCase:
        """Create a case, restoring it from its tombstone if it has one."""
        if len(self._cases) >= MAX_OPEN_CASES:
            raise OrcastError(f"cannot open another case: the limit of {MAX_OPEN_CASES:,} open cases is reached")
        case = OpenCase(Chart(case_id), self._forecaster.span)
        if tombstone := self._tombstones.pop_tombstone(case_id):
            for record in tombstone.build_records(case_id, self._forecaster.span):
                case.chart.add_record(record)
            self._cases[case_id] = case
            self._schedule_visit(case, tombstone.ended_at)
        return case

    def _mark_stale(self, case_id: str, since: float) -> None:
        self._stale_since[case_id] = min(since, self._stale_since.get(case_id, math.inf))

    def _reissue_case(self, case: OpenCase, since: float, batch: OutputBatch) -> list[Forecast]:
        """Add the work in [`since`, `now`] to `batch`. Return the final forecast if it may have been missed."""
        window_start = self.now - REPROCESSING_WINDOW_MINUTES * MINUTE
        may_be_published_as_active = case.published_state.state in ("running", "waiting", "withdrawn")
        end_interval = None
        for interval in case.get_intervals_from(since):
            if interval.since > self.now:
                break
            if interval.state == "waiting" and interval.until <= window_start:
                continue
            if interval.state == "running":
                end_interval = None
            elif case.is_published_as_running:
                end_interval = interval
            if batch.has_state_changed(case, interval):
                batch.publish_state(case, interval, interval.since)
            if interval.state == "running":
                batch.add_request(case, interval, self._get_tick_times(interval, max(since, window_start), self.now))
        if end_interval is None or not may_be_published_as_active or end_interval.since < self.now - DAY:
            return []
        return [build_final_forecast(case.chart, end_interval, self.now + _EPSILON_SECONDS, self._forecaster)]

    def _get_last_tick(self, timestamp: float) -> float:
        return self._get_next_tick(timestamp) - self._tick_seconds

    def _pop_due_cases(self, until: float) -> list[OpenCase]:
        due_cases = []
        while self.next_visit_time <= until:
            timestamp, case_id = heapq.heappop(self._visit_heap)
            case = self._cases.get(case_id)
            if case is not None and case.next_visit_time == timestamp:
                case.next_visit_time = math.inf
                due_cases.append(case)
        return due_cases

    def _schedule_visit(self, case: OpenCase, timestamp: float) -> None:
        if timestamp < case.next_visit_time:
            case.next_visit_time = timestamp
            heapq.heappush(self._visit_heap, (timestamp, case.chart.case_id))

    def _get_next_tick(self, timestamp: float) -> float:
        if not math.isfinite(timestamp):
            return timestamp
        return (math.floor(timestamp / self._tick_seconds) + 1) * self._tick_seconds

    def _visit_case(self, case: OpenCase, after: float, until: float, batch: OutputBatch) -> None:
        """Add the work of `case` in (`after`, `until`] to `batch`, then reschedule or expire it."""
        next_visit_time = math.inf
        for interval in case.get_intervals_from(after):
            if interval.since > until:
                next_visit_time = min(next_visit_time, interval.since)
                break
            next_visit_time = min(next_visit_time, self._publish_if_changed(case, interval, after, until, batch))
            if interval.state == "running":
                batch.add_request(case, interval, self._get_forecast_times(case, interval, after, until))
                if interval.until > until:
                    next_visit_time = min(next_visit_time, self._get_next_tick(until))
        case.drop_triggers(until)
        next_visit_time = min([next_visit_time, *case.trigger_times])
        if next_visit_time == math.inf:
            next_visit_time = case.compute_expiry_time()
            if next_visit_time <= until:
                self._expire_case(case, batch.outputs)
                return
        self._schedule_visit(case, next_visit_time)

    def _expire_case(self, case: OpenCase, outputs: CaseOutputs) -> None:
        case_id = case.chart.case_id
        del self._cases[case_id]
        self._stale_since.pop(case_id, None)
        self._deferred_since.pop(case_id, None)
        outputs.published_states.pop(case_id, None)
        outputs.expired_case_ids.append(case_id)
        if tombstone := case.build_tombstone():
            self._tombstones.add_tombstone(case_id, tombstone)
            outputs.tombstones[case_id] = tombstone.to_json()

    def _evict_tombstones(self, now: float, outputs: CaseOutputs) -> None:
        for case_id in self._tombstones.evict_expired(now):
            outputs.tombstones.pop(case_id, None)
            outputs.expired_case_ids.append(case_id)

    def _publish_if_changed(
        self, case: OpenCase, interval: StateInterval, after: float, until: float, batch: OutputBatch
    ) -> float:
        """Publish `interval` if it is a change. Return the time to which that is deferred, or infinity if it is not."""
        # A change from a late record is deferred to the next tick, because a past minute is never emitted again.
        timestamp = interval.since if interval.since > self._get_last_tick(after) else self._get_next_tick(after)
        if timestamp >= interval.until or not batch.has_state_changed(case, interval):
            return math.inf
        if timestamp > until:
            return timestamp
        if case.is_published_as_running and interval.state != "running":
            batch.outputs.forecasts.append(build_final_forecast(case.chart, interval, timestamp, self._forecaster))
        batch.publish_state(case, interval, timestamp)
        return math.inf

    def _get_forecast_times(self, case: OpenCase, interval: StateInterval, after: float, until: float) -> FloatArray:
        """Return the ticks and trigger times in `interval` from the last tick at `after`, exclusive, to `until`."""
        first_time = math.nextafter(self._get_last_tick(after), math.inf)
        timestamps = self._get_tick_times(interval, first_time, until)
        triggers = [
            trigger_time
            for trigger_time in case.trigger_times
            if first_time <= trigger_time <= until and interval.since <= trigger_time < interval.until
        ]
        return np.union1d(timestamps, triggers) if triggers else timestamps

    def _get_tick_times(self, interval: StateInterval, first_time: float, last_time: float) -> FloatArray:
        """Return the ticks of `interval` in [`first_time`, `last_time`]."""
        first_time = max(first_time, interval.since)
        last_time = min(last_time, math.nextafter(interval.until, -math.inf))
        # Division can round a time onto a tick, so the range is widened and then filtered.
        timestamps = build_tick_times(
            first_time - self._tick_seconds, last_time + self._tick_seconds, self._every_minutes
        )
        return timestamps[(first_time <= timestamps) & (timestamps <= last_time)]
