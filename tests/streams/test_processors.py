"""The processors without a broker. A valid record that crashed one would block its partition after every restart."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_CASE_MINUTES, MAX_MAGNITUDE
from orcast.common.time import to_utc_datetime
from orcast.schemas.control import Watermark
from orcast.schemas.records import MILESTONES
from orcast.schemas.wire.avro import decode_message
from orcast.services.worker.task_manager import IDLE_INTERVAL_SECONDS, TaskManager
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.processors.sites import IDLE_PARTITION_TIMEOUT_SECONDS, RoomProcessor, SiteProcessor
from orcast.streams.topics import INPUT_TOPICS, compute_partition
from tests.builders import NOON, SITES, make_booking, make_event, make_medication, make_vitals, to_timestamp
from tests.streams.helpers import make_router

EXTREME_TIMES = [
    datetime(1800, 1, 1, 0, 0, 1, tzinfo=UTC),
    datetime(2399, 12, 31, 23, 59, tzinfo=UTC),
    to_utc_datetime(0),
    to_utc_datetime(NOON),
]
numbers = st.sampled_from([0, 1e-300, 1, -1, MAX_MAGNITUDE, -MAX_MAGNITUDE])
names = st.sampled_from(["", " ", "|", "{}", "\0", "手" * 200, "OR 1"])
minutes = st.sampled_from([0, 1, 2.5] * 2 + [(EXTREME_TIMES[0].timestamp() - NOON) / 60, -NOON / 60, -2900, 500_000])


def build_record_strategy(build, *positional_strategies, **keyword_strategies):
    def build_record(arguments, occurred_minute, documented_minute, keywords):
        return build(*arguments, occurred_minute, delay_minutes=documented_minute - occurred_minute, **keywords)

    return st.builds(
        build_record,
        st.tuples(*positional_strategies),
        minutes,
        st.sampled_from([0, 1, 2.5]),
        st.fixed_dictionaries(keyword_strategies),
    )


extreme_records = st.one_of(
    build_record_strategy(
        make_event, st.sampled_from([*MILESTONES, "anaesthesia_start", "room_estimate", " "]), value=numbers
    ),
    build_record_strategy(make_medication, st.sampled_from(["rocuronium", " "]), dose=numbers, unit=names),
    build_record_strategy(make_vitals, st.dictionaries(st.sampled_from(["bis", "heart_rate", " "]), numbers)),
    st.builds(
        make_booking,
        st.sampled_from([-1, 1]),
        room=names,
        procedure=names,
        scheduled_start=st.sampled_from([None, *EXTREME_TIMES]),
        scheduled_minutes=st.sampled_from([0, 1e-300, 1, MAX_CASE_MINUTES]),
        attributes=st.dictionaries(st.sampled_from(["age", "asa"]), numbers | names | st.booleans()),
    ),
)


def run_processors(context, records):
    """Run all three processors to 12:03 with no broker, and return the forecasts of the case "bystander"."""
    processors = [
        processor_type(context, 0, processor_type.build_initial_checkpoint(context))
        for processor_type in (CaseProcessor, SiteProcessor, RoomProcessor)
    ]
    queue = [context.router.build_record(record) for record in records]
    for topic in INPUT_TOPICS:
        queue += context.router.build_broadcast_records(topic, Watermark(as_of=to_utc_datetime(to_timestamp(3))))
    forecasts = []
    while queue:
        forecasts += [decode_message(record.value) for record in queue if record.topic == "forecasts"]
        for processor in processors:
            for record in queue:
                if record.topic not in processor.input_topics:
                    continue
                try:
                    processor.process_message(record.topic, decode_message(record.value), record.value)
                except OrcastError as error:
                    assert "far in the future" in str(error)
            processor.advance_clock(None)
        commits = [processor.take_pending() for processor in processors]
        queue = [record for commit in commits for record in commit.outputs + commit.watermarks]
    assert processors[1].checkpoint.now == to_timestamp(3)
    return [forecast for forecast in forecasts if forecast.case_id == "bystander"]


# Each step is a time in seconds after the reference minute, and the case partitions that send a watermark then.
ALL_ACTIVE = [(-1, range(4))]
OTHERS_IDLE = [*ALL_ACTIVE, (1, [0])]
OTHERS_TIMED_OUT = [*OTHERS_IDLE, (IDLE_PARTITION_TIMEOUT_SECONDS + 1, [0])]
ALL_IDLE = [*OTHERS_TIMED_OUT, (600, [])]
ONE_RESUMED = [*ALL_IDLE, (605, [0])]
TIMED_OUT_AFTER_RESUMING = [*ONE_RESUMED, (605 + IDLE_PARTITION_TIMEOUT_SECONDS, [0])]


@pytest.mark.parametrize(
    ("steps", "expected_seconds"),
    [
        pytest.param(ALL_ACTIVE, -1, id="follows all partitions"),
        pytest.param(OTHERS_IDLE, -1, id="waits for idle partitions"),
        pytest.param(OTHERS_TIMED_OUT, 20, id="advances after the timeout"),
        pytest.param(ALL_IDLE, 20, id="stops while all are idle"),
        pytest.param(ONE_RESUMED, 20, id="waits again when one resumes"),
        pytest.param(TIMED_OUT_AFTER_RESUMING, 625, id="advances after a second timeout"),
    ],
)
def test_site_clock_waits_for_idle_partitions_until_timeout(model, steps, expected_seconds):
    context = ProcessorContext(model, SITES, "wall", make_router(partition_count=4))
    processor = SiteProcessor(context, compute_partition("main", 4), SiteProcessor.build_initial_checkpoint(context))
    reference_minute = time.time() // 60 * 60 - 600

    for seconds, sources in steps:
        timestamp = reference_minute + seconds
        for source in sources:
            processor.process_message("updates", Watermark(as_of=to_utc_datetime(timestamp), source=source), b"")
        processor.advance_clock(timestamp)

    assert processor.checkpoint.now == reference_minute + expected_seconds


def test_task_manager_stops_committing_after_fatal_error(model):
    router = make_router(partition_count=1)
    context = ProcessorContext(model, SITES, "stream", router)
    task = Mock(context=context, has_pending_reads=True, commit=AsyncMock(side_effect=KeyError))
    manager = TaskManager(Mock(transient_errors=()), CaseProcessor, context)
    manager.assigned_partitions = {0}
    manager.tasks[0] = task

    for _ in range(2):
        with suppress(KeyError, TimeoutError):
            asyncio.run(asyncio.wait_for(manager.run_idle_commits(), 5 * IDLE_INTERVAL_SECONDS))

    assert task.commit.call_count == 1


def test_extreme_records_do_not_affect_other_cases(model):
    context = ProcessorContext(model, SITES, "stream", make_router(partition_count=1))
    unrelated_records = [
        make_booking(-1, case_id="bystander", room="OR 1"),
        make_event("anaesthesia_start", 0, case_id="bystander"),
    ]
    expected = run_processors(context, unrelated_records)

    @given(st.lists(extreme_records, min_size=1, max_size=5), st.booleans())
    @settings(max_examples=80)
    def assert_forecasts_unchanged(records, is_running):
        start_events = [make_event("anaesthesia_start", 0)] if is_running else []
        assert run_processors(context, unrelated_records + start_events + records) == expected

    assert_forecasts_unchanged()
