"""The subprocess that forecasts rooms on the stream clock lives and dies with its worker."""

from contextlib import closing

import psutil
import pytest

from orcast.common.time import to_utc_datetime
from orcast.streams.client import Producer
from tests.builders import make_booking, make_event, to_timestamp
from tests.streams.harness import Deployment, wait_until

pytestmark = pytest.mark.services


@pytest.fixture
def deployment(tmp_path, small_model):
    with closing(Deployment(tmp_path, small_model)) as deployment:
        deployment.start_instrumented_worker().wait_until_ready()
        yield deployment


def find_subprocess(worker):
    [child] = psutil.Process(worker.process.pid).children()
    return child


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_worker_metrics_include_the_room_stage(deployment):
    [worker] = deployment.workers
    with Producer(deployment.connection) as producer:
        producer.send(make_booking(room="OR 1"), make_event("anaesthesia_start", 0))
        producer.mark(to_utc_datetime(to_timestamp(10)))
    deployment.wait_for_clock(to_timestamp(10))

    room_count = len(deployment.read_messages("rooms"))

    assert room_count > 10
    wait_until(lambda: worker.read_metric("orcast_messages_sent_total", topic="rooms") == room_count, "the counter")
    assert worker.read_metric("orcast_open", stage="rooms") == 1


def test_subprocess_exits_when_the_worker_is_killed(deployment):
    child = find_subprocess(deployment.workers[0])
    assert not has_exited(child)

    deployment.workers[0].kill()

    wait_until(lambda: has_exited(child), "the subprocess to exit", timeout_seconds=30)


def test_worker_exits_when_the_subprocess_is_killed(deployment):
    [worker] = deployment.workers

    find_subprocess(worker).kill()

    assert worker.process.wait(60) == 1
    assert "the subprocess that forecasts rooms exited" in worker.log
