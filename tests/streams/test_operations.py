"""Model reloading, start-up validation, fatal errors, health probes and logs."""

import json
import logging
import re
import shutil
import sys
from contextlib import closing
from datetime import UTC, datetime, time
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
import yaml
from prometheus_client import generate_latest

from orcast.models.model import Model
from orcast.models.storage.manifest import verify_model
from orcast.services.worker import health
from orcast.services.worker.task_manager import TaskManager
from orcast.simulator.hospital.scheduling import FIRST_DAY, SITES, simulate
from orcast.streams import metrics
from orcast.streams.backends.redis import worker_status
from orcast.streams.client import Producer
from orcast.streams.logs import JsonLinesFormatter
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.publish import publish_records
from orcast.streams.runtime.lag import LagTracker
from tests.builders import make_booking
from tests.streams.harness import REPOSITORY_ROOT, Deployment, wait_until
from tests.streams.outputs import Outputs

SECRET = "Zebediah"


def save_perturbed_model(source_directory, output_directory):
    model = Model.load(source_directory)
    with torch.no_grad():
        for weights in model.members[0].parameters():
            weights.mul_(1.05)
    model.save(output_directory)


def dump_redis(deployment):
    return {key: deployment.redis.dump(key) for key in deployment.list_redis_keys()}


@pytest.fixture(scope="module")
def rollout(tmp_path_factory, small_model):
    """A stopped deployment that ran a third of the records on each of the old, new and old models.

    A corrupt model was also deployed during the first third.
    """
    directory = tmp_path_factory.mktemp("rollout")
    new_model, corrupt_model, model_link = directory / "new", directory / "corrupt", directory / "live"
    save_perturbed_model(small_model, new_model)
    shutil.copytree(new_model, corrupt_model)
    (corrupt_model / "live.safetensors").write_bytes(b"")
    records = list(simulate(8, 3, rooms=4))
    cutoffs = [records[len(records) * third // 3 - 1].documented_at for third in (1, 2, 3)]
    periods = pairwise([datetime.min.replace(tzinfo=UTC), *cutoffs])

    def switch_model(model_directory):
        (directory / "next").symlink_to(model_directory)
        (directory / "next").replace(model_link)

    def has_loaded_model(model_directory, load_count):
        status = worker_status.load_worker_status(deployment.connection)
        task_count = 3 * deployment.connection.partitions
        has_reloaded = len(worker.find_events("Partition initialized")) >= load_count * task_count
        return has_reloaded and status and [model.id for model in status.models] == [verify_model(model_directory).id]

    with closing(Deployment(directory, small_model)) as deployment:
        switch_model(small_model)
        worker = deployment.start_instrumented_worker(model=model_link)
        expected_forecasts = {}
        with Producer(deployment.connection) as producer:
            for load_count, model_directory in enumerate((small_model, new_model, small_model), 1):
                after, until = next(periods)
                switch_model(model_directory)
                wait_until(partial(has_loaded_model, model_directory, load_count), "the model to load")
                if load_count == 1:
                    switch_model(corrupt_model)
                    wait_until(lambda: worker.read_metric("orcast_model_refused"), "the corrupt model to fail")
                deployment.model_directory = model_directory
                publish_records((record for record in records if after < record.documented_at <= until), producer)
                replayed = Outputs.from_replay(records, deployment).forecasts
                expected_forecasts |= {key: forecast for key, forecast in replayed.items() if after < key[1] <= until}
                deployment.wait_for_clock(until.timestamp())
        assert worker.terminate() == 0
        yield SimpleNamespace(
            deployment=deployment, worker=worker, corrupt_model=corrupt_model, expected_forecasts=expected_forecasts
        )


@pytest.mark.services
def test_forecasts_use_model_that_was_deployed_at_their_time(rollout):
    expected_model_ids = {key: forecast.model for key, forecast in rollout.expected_forecasts.items()}

    outputs = Outputs.from_messages(rollout.deployment.read_messages("forecasts"), [])

    assert outputs.compare_with(Outputs(rollout.expected_forecasts, set())) == ([], [])
    assert {key: forecast.model for key, forecast in outputs.forecasts.items()} == expected_model_ids
    assert len(set(expected_model_ids.values())) == 2


@pytest.mark.services
def test_failed_model_reload_logs_cause(rollout):
    event, *_ = rollout.worker.find_events("Model reload failed; keeping the current model")

    assert "checksum" in event["cause"]


@pytest.mark.services
@pytest.mark.parametrize(
    ("clock", "is_model_corrupt", "cause"), [("stream", True, "checksum"), ("wall", False, "for the stream clock")]
)
def test_invalid_start_up_exits_without_modifying_state(rollout, clock, is_model_corrupt, cause):
    state_before = dump_redis(rollout.deployment)

    worker = rollout.deployment.start_instrumented_worker(clock, rollout.corrupt_model if is_model_corrupt else None)

    assert worker.process.wait(240) == 1
    assert cause in worker.log
    assert dump_redis(rollout.deployment) == state_before


@pytest.fixture(scope="module")
def crash(tmp_path_factory, small_model):
    """A deployment whose worker, started without --port, raised an unexpected exception on a record."""
    patch_code = (
        "from orcast.engine.cases.engine import CaseEngine; "
        "from tests.streams.fault_injection import override_attribute; "
        "override_attribute(CaseEngine, 'accept_record', lambda _, record: {}[record.note])"
    )
    with closing(Deployment(tmp_path_factory.mktemp("crash"), small_model)) as deployment:
        launcher = (sys.executable, "-c", f"{patch_code}; import orcast.cli.__main__")
        worker = deployment.start_worker(launcher=launcher, serves_http=False)
        wait_until(lambda: worker.find_events("Partition initialized"), "the worker to start")
        socket_states = {connection.status for connection in psutil.Process(worker.process.pid).net_connections()}
        with Producer(deployment.connection) as producer:
            producer.send(make_booking(note=SECRET))
        exit_code = worker.process.wait(240)
        yield SimpleNamespace(deployment=deployment, worker=worker, socket_states=socket_states, exit_code=exit_code)


@pytest.mark.services
def test_worker_without_port_option_does_not_listen(crash):
    assert psutil.CONN_LISTEN not in crash.socket_states


@pytest.mark.services
def test_unexpected_exception_exits_without_committing_record(crash):
    checkpoints = crash.deployment.load_checkpoints("cases")

    assert crash.exit_code == 1
    assert crash.deployment.count_uncommitted_offsets() == 1
    assert not any(checkpoint.get("offsets", {}).get("cases") for checkpoint in checkpoints)


@pytest.mark.services
def test_unexpected_exception_is_logged_without_record_values(crash):
    assert crash.worker.find_events("The worker failed")[0]["error"] == "KeyError"
    assert SECRET not in crash.worker.log


@pytest.mark.services
def test_stale_feed_metric_is_set_when_vitals_stop(deployment):
    cutoff = SITES["main"].to_timestamp(FIRST_DAY, time(9))
    records = list(simulate(30, 5, rooms=8))
    earlier_records = [record for record in records if record.documented_at.timestamp() <= cutoff]
    later_records = [record for record in records if cutoff < record.documented_at.timestamp() <= cutoff + 1800]
    worker = deployment.start_instrumented_worker().wait_until_ready()

    with Producer(deployment.connection) as producer:
        publish_records(earlier_records, producer)
        deployment.wait_for_clock(cutoff - 300)
        assert 'orcast_stale_feed{site="main"} 0.0' in worker.http_get("metrics").text
        publish_records((record for record in later_records if record.kind != "vitals"), producer)

    wait_until(lambda: worker.read_metric("orcast_stale_feed", site="main") == 1, "the metric to be set")


@pytest.mark.parametrize(
    ("tasks", "is_live"),
    [
        ({}, False),
        (
            {0: Mock(last_progress_at=100.0, lag_tracker=LagTracker(), last_tick_at=0, entry_count=0, stale_feeds={})},
            True,
        ),
    ],
    ids=["stalled", "rebuild"],
)
def test_liveness_requires_recent_progress_of_manager_or_task(monkeypatch, tasks, is_live):
    manager = TaskManager(Mock(transient_errors=()), CaseProcessor, Mock())
    manager.last_progress_at = 0.0
    manager.tasks = tasks
    monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=lambda: health.LIVENESS_TIMEOUT_SECONDS + 1))

    assert health.HealthServer([manager]).is_live() == is_live


def test_log_formatter_omits_values_from_arguments_or_exceptions():
    try:
        raise ValueError(SECRET)
    except ValueError as error:
        record = logging.LogRecord(
            "faust", 40, "", 0, "Bad value %r", (SECRET,), (ValueError, error, error.__traceback__)
        )
    line = JsonLinesFormatter().format(record)
    assert SECRET not in line
    assert json.loads(line)["error"] == "ValueError"


def test_alert_rules_reference_existing_metrics():
    rules = yaml.safe_load((REPOSITORY_ROOT / "deploy" / "alert-rules.yml").read_text())["groups"][0]["rules"]
    referenced_metrics = {name for rule in rules for name in re.findall(r"orcast_\w+", rule["expr"])}
    assert metrics.LAG_MESSAGES.describe()[0].name in referenced_metrics
    assert referenced_metrics <= set(re.findall(r"orcast_\w+", generate_latest().decode()))
