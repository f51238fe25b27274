"""The order of a commit's steps, which makes a crash between any two of them safe. No server is needed."""

import asyncio
from types import SimpleNamespace

import pytest

from orcast.common.time import to_utc_datetime
from orcast.schemas.control import Watermark
from orcast.schemas.wire.avro import encode_message
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.runtime.message_log import FetchResult
from orcast.streams.runtime.task import StreamTask
from orcast.streams.state import FencedError
from tests.builders import SITES, to_timestamp
from tests.streams.helpers import make_router

INVALID_MESSAGE = SimpleNamespace(offset=0, value=b"nonsense", headers=[])
WATERMARK_MESSAGE = SimpleNamespace(
    offset=1, value=encode_message(Watermark(as_of=to_utc_datetime(to_timestamp(0)))), headers=[]
)


EXPECTED_STEPS = ["send rejected", "send forwarded", "store up to 2", "acknowledge"]


class FakeDependencies:
    """A fake state store, reader and producer. It records each step, and raises at `failing_step`."""

    def __init__(self, failing_step=None):
        self.steps = []
        self.failing_step = failing_step

    def record_step(self, step):
        if step == self.failing_step:
            raise ConnectionError
        self.steps.append(step)

    async def verify_ownership(self):
        pass

    async def fetch_end_offsets(self):
        return dict.fromkeys(CaseProcessor.input_topics, 0)

    async def read_messages(self, start_offsets, end_offsets, record_filter):
        [topic] = end_offsets
        self.record_step(f"read {topic}")
        next_offsets = {topic: WATERMARK_MESSAGE.offset + 1}
        return FetchResult({topic: [INVALID_MESSAGE, WATERMARK_MESSAGE]}, next_offsets=next_offsets)

    async def send_records(self, records):
        if records:
            self.record_step(f"send {records[0].topic}")

    async def write_state(self, checkpoint, changes):
        self.record_step(f"store up to {checkpoint.offsets['cases']}")

    def acknowledge_offsets(self, offsets):
        self.record_step("acknowledge")


class FencedDependencies(FakeDependencies):
    async def write_state(self, checkpoint, changes):
        raise FencedError(has_other_owner=True)

    async def claim_ownership(self):
        self.record_step("claim")


def run_commit(model, dependencies, case_messages):
    """Commit `case_messages` with a watermark on each other input, so that the task has watermarks to send."""
    context = ProcessorContext(model, SITES, "stream", make_router(partition_count=1))
    task = StreamTask(CaseProcessor, 0, context, dependencies, dependencies, dependencies.send_records)
    watermark = SimpleNamespace(offset=0, value=WATERMARK_MESSAGE.value, headers=[])
    batch = {"cases": case_messages, "events": [watermark], "vitals": [watermark], "medications": [watermark]}
    asyncio.run(task.commit(batch, dependencies.acknowledge_offsets))


def test_commit_order_is_outputs_watermarks_state_acknowledgement(model):
    dependencies = FakeDependencies()

    run_commit(model, dependencies, [INVALID_MESSAGE, WATERMARK_MESSAGE])

    assert dependencies.steps == EXPECTED_STEPS


@pytest.mark.parametrize("step", EXPECTED_STEPS)
def test_commit_stops_at_failed_step(model, step):
    dependencies = FakeDependencies(failing_step=step)

    with pytest.raises(ConnectionError):
        run_commit(model, dependencies, [INVALID_MESSAGE, WATERMARK_MESSAGE])

    assert dependencies.steps == EXPECTED_STEPS[: EXPECTED_STEPS.index(step)]


def test_commit_reads_offset_gap_first(model):
    dependencies = FakeDependencies()

    run_commit(model, dependencies, [WATERMARK_MESSAGE])

    assert dependencies.steps == ["read cases", *EXPECTED_STEPS]


@pytest.mark.parametrize(("reconciled_topics", "last_step"), [((), "send forwarded"), (("rejected",), "claim")])
def test_fenced_task_reclaims_only_after_sending_to_reconciled_topic(model, monkeypatch, reconciled_topics, last_step):
    monkeypatch.setattr(CaseProcessor, "reconciled_topics", reconciled_topics)
    dependencies = FencedDependencies()

    with pytest.raises(FencedError):
        run_commit(model, dependencies, [INVALID_MESSAGE, WATERMARK_MESSAGE])

    assert dependencies.steps[-1] == last_step
