"""The case processor, which turns a partition's records into forecasts and case updates."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.engine.cases.batch import CaseOutputs
from orcast.engine.cases.engine import CaseEngine
from orcast.schemas.control import Watermark
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX, CaseUpdate, Message
from orcast.schemas.records import Record
from orcast.schemas.wire import avro
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams import metrics
from orcast.streams.logs import warn_once
from orcast.streams.processors.base import Processor, ProcessorContext
from orcast.streams.state import Checkpoint
from orcast.streams.topics import INPUT_TOPICS, ProducerRecord

_SAMPLE_INTERVAL_SECONDS = 10 * MINUTE

# Limits on how far a timestamp may lead the wall time. On the stream clock the reference is the later of the wall time
# and the topic's watermark, and the initial limit applies until there is a watermark.
MAX_WALL_CLOCK_LEAD_SECONDS = DAY
MAX_STREAM_CLOCK_LEAD_SECONDS = 366 * DAY
MAX_INITIAL_LEAD_SECONDS = 10 * 366 * DAY

# The stream clock advances in steps of at least `MIN_STEP_SECONDS`, and in longer steps when few cases are open,
# because inference is fastest on large batches.
MIN_STEP_SECONDS = 2 * HOUR
CASE_SECONDS_PER_STEP = 2_000 * HOUR
MAX_OUTPUTS_PER_COMMIT = 5_000
# On the wall clock a large tick is emitted in slices, so that a new event waits for at most one slice. Slices take
# longer in total, so for a smaller tick they would delay more events than they save.
MAX_UNSLICED_CASE_COUNT = 120
CASES_PER_SLICE = 24

_EPSILON_SECONDS = 0.001
# The fields of a stored case that do not hold records.
_PUBLISHED_STATUS_FIELD = "announced"
_TOMBSTONE_FIELD = "ending"


class _ForecastSample(NamedTuple):
    """A forecast's 80% interval and median, in minutes after `as_of`."""

    as_of: float
    low: float
    median: float
    high: float


class LiveAccuracyMonitor:
    """Samples each running case's forecast every ten minutes, and scores the samples when the case finishes.

    The samples are held in memory only. The scores are exported as metrics.
    """

    def __init__(self) -> None:
        self._samples: dict[str, list[_ForecastSample]] = {}

    def observe_updates(self, updates: Iterable[CaseUpdate]) -> None:
        for update in updates:
            if update.state == "running":
                self._record_sample(update)
                continue
            samples = self._samples.pop(update.case_id, [])
            if update.state == "finished" and update.ended_at:
                _record_accuracy_metrics(samples, update.ended_at.timestamp())

    def _record_sample(self, update: CaseUpdate) -> None:
        as_of = update.as_of.timestamp()
        quantiles = update.quantiles
        if quantiles and as_of % _SAMPLE_INTERVAL_SECONDS == 0:
            sample = _ForecastSample(as_of, quantiles[P10_INDEX], quantiles[MEDIAN_INDEX], quantiles[P90_INDEX])
            self._samples.setdefault(update.case_id, []).append(sample)


def _record_accuracy_metrics(samples: list[_ForecastSample], end_time: float) -> None:
    for sample in samples:
        remaining_minutes = (end_time - sample.as_of) / MINUTE
        if remaining_minutes <= 0:
            continue
        metrics.LIVE_ERROR_MINUTES.observe(abs(remaining_minutes - sample.median))
        if sample.low <= remaining_minutes <= sample.high:
            metrics.LIVE_COVERED_FORECASTS.inc()


class CaseProcessor(Processor):
    """Runs a `CaseEngine` for one partition's cases, and sends watermarks to the site processors."""

    name = "cases"
    input_topics = (*INPUT_TOPICS, "forwarded")

    def __init__(self, context: ProcessorContext, partition: int, checkpoint: Checkpoint) -> None:
        super().__init__(context, partition, checkpoint)
        self._engine = CaseEngine(context.model, context.sites, now=checkpoint.now, explain_changes=True)
        self._accuracy_monitor = LiveAccuracyMonitor()
        self._updated_case_ids: set[str] = set()  # cases with new records since the last advance
        self._forwarded_watermark = -math.inf  # the last one sent to the case partitions
        self._site_watermark = -math.inf  # the last one sent to the site partitions

    @property
    def entry_count(self) -> int:
        return self._engine.open_case_count

    def restore_entry(self, state_key: str, fields: dict[str, bytes]) -> None:
        published_status = fields.get(_PUBLISHED_STATUS_FIELD, b"").decode()
        tombstone = fields.get(_TOMBSTONE_FIELD, b"").decode()
        records = decode_stored_records(fields)
        self._engine.restore_case(state_key, records, published_status, tombstone, self.checkpoint.earliest_late_time)

    def process_message(self, topic: str, message: AnyMessage, data: bytes) -> None:
        if isinstance(message, Watermark):
            self._accept_watermark(topic, message)
        else:
            self._accept_record(topic, _require_record(message), data)

    def _accept_record(self, topic: str, record: Record, data: bytes) -> None:
        # A forwarded record was validated by the partition that received it first.
        if topic != "forwarded":
            self._validate_timestamp(topic, _get_latest_timestamp(record))
        owner_partition = self._get_partition(record.case_id)
        if owner_partition != self.partition:
            self.pending.outputs.append(ProducerRecord("forwarded", owner_partition, record.case_id.encode(), data))
        elif field_name := self._engine.accept_record(record):
            self.pending.changes.put_field(record.case_id, field_name, data)
            self._updated_case_ids.add(record.case_id)

    def _accept_watermark(self, topic: str, watermark: Watermark) -> None:
        timestamp = watermark.as_of.timestamp()
        if self.uses_wall_clock:
            if abs(timestamp - self.context.get_wall_time()) > DAY:
                warn_once("Ignoring a watermark over a day from the wall time; replaying a file needs --clock stream")
            return
        if topic in self.checkpoint.watermarks:
            self._validate_timestamp(topic, timestamp)
        source = str(watermark.source) if topic == "forwarded" else topic
        self._update_watermark(source, timestamp)

    def _validate_timestamp(self, topic: str, timestamp: float) -> None:
        now = self.context.get_wall_time()
        if self.uses_wall_clock:
            max_lead_seconds = MAX_WALL_CLOCK_LEAD_SECONDS
        elif topic in self.checkpoint.watermarks:
            max_lead_seconds = MAX_STREAM_CLOCK_LEAD_SECONDS
            now = max(now, self._get_watermark(topic))
        else:
            max_lead_seconds = MAX_INITIAL_LEAD_SECONDS
        if timestamp > now + max_lead_seconds:
            raise OrcastError(
                f"the timestamp is far in the future: over {max_lead_seconds / HOUR:,.0f} hours ahead of the clock"
            )

    def is_tick_due(self, wall_time: float) -> bool:
        minute_start = wall_time - wall_time % MINUTE
        return self.uses_wall_clock and self._engine.now < minute_start

    @property
    def has_deferred_work(self) -> bool:
        return self._engine.has_deferred_cases

    def run_deferred_slice(self) -> None:
        self._emit_outputs(self._engine.resume_deferred_cases(CASES_PER_SLICE))

    def advance_clock(self, wall_time: float | None) -> bool:
        updated_case_ids = self._updated_case_ids
        self._updated_case_ids = set()
        if not self.uses_wall_clock:
            return self._advance_stream_clock()
        # A rebuild reads months of bookings before the clock advances, so expired ones must be evicted as it reads.
        self._record_state_changes(self._engine.evict_expired_cases(updated_case_ids, self.context.get_wall_time()))
        has_more_work = wall_time is not None and self._advance_wall_clock(wall_time)
        self.checkpoint.earliest_late_time = self._engine.stale_since
        return has_more_work

    def _advance_wall_clock(self, wall_time: float) -> bool:
        engine = self._engine
        minute_start = wall_time - wall_time % MINUTE
        is_new_minute = engine.now < minute_start
        if is_new_minute and engine.has_deferred_cases:
            self._emit_outputs(engine.resume_deferred_cases())
        if engine.now < minute_start - MINUTE:
            # After an outage, only the latest minute's forecasts are published.
            engine.skip_to(minute_start - 2 * _EPSILON_SECONDS)
            self.checkpoint.now = engine.now
        if is_new_minute and engine.stale_since is not None:
            self._emit_reissued_outputs(wall_time)
            if engine.stale_since is not None:
                return True
        self._emit_outputs(engine.advance_to(wall_time, MAX_UNSLICED_CASE_COUNT))
        if is_new_minute:
            self._emit_updates(engine.build_future_record_notices(), wall_time)
        if engine.now // MINUTE * MINUTE > self._site_watermark and not engine.has_deferred_cases:
            self._emit_site_watermark()
        return False

    def _emit_reissued_outputs(self, wall_time: float) -> None:
        outputs = self._engine.reissue_updates(max_case_minutes=MAX_OUTPUTS_PER_COMMIT)
        self.emit_messages(outputs.forecasts)
        self._emit_updates(outputs.updates, wall_time)
        self._record_state_changes(outputs)
        # Reissued forecasts include late records, so they would score better than the ones originally published.
        self._accuracy_monitor.observe_updates(update for update in outputs.updates if update.state != "running")

    def _advance_stream_clock(self) -> bool:
        input_watermark = self._get_min_watermark(INPUT_TOPICS)
        if input_watermark > self._forwarded_watermark:
            self._forwarded_watermark = input_watermark
            self._broadcast_watermark("forwarded", input_watermark)

        # Any partition may still forward a record to this one, so the clock waits for every partition's watermark. This
        # partition's own broadcast may predate a rebuild, and be ahead of `input_watermark`.
        target_time = min(input_watermark, self._get_min_watermark(self._case_partitions))

        engine = self._engine
        step_seconds = max(MIN_STEP_SECONDS, CASE_SECONDS_PER_STEP / max(engine.open_case_count, 1))
        while engine.now < target_time and len(self.pending.outputs) < MAX_OUTPUTS_PER_COMMIT:
            step_start = max(engine.now, engine.next_visit_time)
            self._emit_outputs(engine.advance_to(min(target_time, step_start + step_seconds)))
        if engine.now > self._site_watermark:
            self._emit_site_watermark()
        return engine.now < target_time

    def _emit_outputs(self, outputs: CaseOutputs) -> None:
        # After a crash in the middle of a tick, the next owner emits all of it again.
        if not self._engine.has_deferred_cases:
            self.checkpoint.now = self._engine.now
        self.emit_messages(outputs.forecasts)
        self._emit_updates(outputs.updates, self._engine.now)
        self._record_state_changes(outputs)
        self._report_diagnostics(outputs)

    def _emit_updates(self, updates: list[CaseUpdate], now: float) -> None:
        if self.uses_wall_clock:
            issue_time_field = {"issued_at": to_utc_datetime(now)}
            updates = [update.model_copy(update=issue_time_field) for update in updates]
        self.emit_messages(updates)

    def _record_state_changes(self, outputs: CaseOutputs) -> None:
        changes = self.pending.changes
        for case_id, published_status in outputs.published_states.items():
            changes.put_field(case_id, _PUBLISHED_STATUS_FIELD, published_status.encode())
        for case_id in outputs.expired_case_ids:
            changes.delete_entry(case_id)
        for case_id, tombstone in outputs.tombstones.items():
            changes.put_field(case_id, _TOMBSTONE_FIELD, tombstone.encode())

    def _report_diagnostics(self, outputs: CaseOutputs) -> None:
        self._accuracy_monitor.observe_updates(outputs.updates)
        if fallback_count := sum(forecast.fallback for forecast in outputs.forecasts):
            metrics.FALLBACK_FORECASTS.inc(fallback_count)
        for failure in outputs.failures:
            warn_once("The model failed on a case; using the Bayesian fallback", cause=failure)
        ignored_inputs = {name for update in outputs.updates for name in update.ignored}
        for name in ignored_inputs:
            warn_once("The model was not trained on this input, and ignores it", input=name)

    def _emit_site_watermark(self) -> None:
        self._site_watermark = self._engine.now
        # On the wall clock, a partition that owns no site needs no watermarks.
        self._broadcast_watermark(
            "updates", self._site_watermark, self._site_partitions if self.uses_wall_clock else None
        )

    def _broadcast_watermark(self, topic: str, timestamp: float, partitions: Container[int] | None = None) -> None:
        watermark = Watermark(as_of=to_utc_datetime(timestamp), source=self.partition)
        records = self.context.router.build_broadcast_records(topic, watermark)
        self.pending.watermarks += (
            record for record in records if partitions is None or record.partition in partitions
        )


def decode_stored_records(fields: dict[str, bytes]) -> list[Record]:
    """Return the records among the `fields` of a stored case."""
    return [
        _require_record(avro.decode_message(data))
        for name, data in fields.items()
        if name not in (_PUBLISHED_STATUS_FIELD, _TOMBSTONE_FIELD)
    ]


def _require_record(message: AnyMessage) -> Record:
    if isinstance(message, Message):
        raise OrcastError(f"the message type {type(message).__name__} is not a record")
    return message


def _get_latest_timestamp(record: Record) -> float:
    if record.kind == "case":
        return record.documented_at.timestamp()
    return max(record.documented_at, record.occurred_at).timestamp()
