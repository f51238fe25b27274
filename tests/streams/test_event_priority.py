"""An event is answered at once, even while a minute's forecasts are being emitted. No server is needed."""

import asyncio
import threading

import pytest

from orcast.schemas.wire.avro import decode_message, encode_message
from orcast.streams import priority
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.processors.cases import CASES_PER_SLICE, MAX_UNSLICED_CASE_COUNT, CaseProcessor
from orcast.streams.runtime import batch_buffer
from tests.builders import SITES, make_event, to_timestamp
from tests.streams.helpers import make_router

CASE_IDS = [f"c{index}" for index in range(MAX_UNSLICED_CASE_COUNT + 5)]
TICK_TIME = to_timestamp(2)


def send_record(processor, record):
    processor.process_message("events", record, encode_message(record))


def take_forecasts(processor):
    return [decode_message(record.value) for record in processor.take_pending().outputs if record.topic == "forecasts"]


def run_all_slices(processor):
    while processor.has_deferred_work:
        processor.run_deferred_slice()


@pytest.fixture
def processor(model):
    """A processor that has started the tick at `TICK_TIME`, and has emitted none of it."""
    context = ProcessorContext(model, SITES, "wall", make_router(partition_count=1), get_wall_time=lambda: TICK_TIME)
    processor = CaseProcessor(context, 0, CaseProcessor.build_initial_checkpoint(context))
    processor.advance_clock(to_timestamp(1))
    for case_id in CASE_IDS:
        send_record(processor, make_event("anaesthesia_start", 1.2, case_id=case_id))
    processor.advance_clock(to_timestamp(1.5))
    processor.take_pending()
    processor.advance_clock(TICK_TIME + 1)
    return processor


def test_event_is_answered_before_the_other_cases_of_a_tick(processor):
    send_record(processor, make_event("intubation", 2.05, case_id=CASE_IDS[-1]))

    processor.advance_clock(TICK_TIME + 4)

    answers = [(forecast.case_id, forecast.as_of.timestamp()) for forecast in take_forecasts(processor)]
    assert answers == [(CASE_IDS[-1], TICK_TIME), (CASE_IDS[-1], TICK_TIME + 3)]


def test_slice_has_a_bounded_number_of_cases(processor):
    processor.run_deferred_slice()

    assert len(take_forecasts(processor)) == CASES_PER_SLICE


def test_checkpoint_and_watermark_wait_for_the_last_slice(processor):
    processor.run_deferred_slice()
    processor.advance_clock(TICK_TIME + 2)
    assert processor.checkpoint.now < TICK_TIME
    assert processor.pending.watermarks == []

    run_all_slices(processor)
    processor.advance_clock(TICK_TIME + 3)

    assert processor.checkpoint.now == TICK_TIME + 3
    assert len(processor.pending.watermarks) == 1
    assert sorted(forecast.case_id for forecast in take_forecasts(processor)) == sorted(CASE_IDS)


def test_unfinished_tick_is_completed_before_the_next(processor):
    processor.advance_clock(TICK_TIME + 61)
    run_all_slices(processor)

    times = [forecast.as_of.timestamp() for forecast in take_forecasts(processor)]
    assert times == [TICK_TIME] * len(CASE_IDS) + [TICK_TIME + 60] * len(CASE_IDS)


def collect_flushed_batches(topics):
    """Add a message to each of `topics` in turn, and return the batches that are flushed without a timeout."""

    async def run_buffer():
        buffer, batches = batch_buffer.BatchBuffer(), []

        async def handle_batches(batches_by_partition):
            batches.append(batches_by_partition[0])

        flusher = asyncio.create_task(buffer.flush_continuously(handle_batches))
        for offset, topic in enumerate(topics):
            await buffer.add_message(topic, 0, offset)
            for _ in range(5):
                await asyncio.sleep(0)
        flusher.cancel()
        return batches

    return asyncio.run(run_buffer())


@pytest.mark.parametrize(
    ("topics", "expected_batches"),
    [
        (["vitals", "vitals"], []),
        (["vitals", "events", "vitals"], [{"vitals": [0], "events": [1]}]),
        (["vitals"] * 4, [{"vitals": [0, 1, 2]}]),
    ],
    ids=["vitals wait", "an event flushes", "a full batch flushes"],
)
def test_batch_is_flushed_early_only_if_urgent_or_full(monkeypatch, topics, expected_batches):
    monkeypatch.setattr(batch_buffer, "MAX_BATCH_WAIT_SECONDS", 3600)
    monkeypatch.setattr(batch_buffer, "MAX_BATCH_MESSAGES", 3)

    assert collect_flushed_batches(topics) == expected_batches


def test_background_thread_pauses_during_urgent_work(monkeypatch):
    monkeypatch.setattr(priority, "_MAX_PAUSE_SECONDS", 3600)
    gate = priority.PriorityGate()
    thread = threading.Thread(target=gate.wait_until_open, daemon=True)

    with gate.pause_background():
        thread.start()
        thread.join(0.1)
        assert thread.is_alive()

    thread.join(30)
    assert not thread.is_alive()
