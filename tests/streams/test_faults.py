"""Injects each fault once. `make chaos` injects hundreds, in a seeded order."""

from contextlib import closing

import pytest

from tests.streams.harness import Deployment
from tests.streams.stream_clock_faults import STREAM_CLOCK_FAULTS, StreamClockScenario
from tests.streams.wall_clock_faults import WallClockScenario

pytestmark = pytest.mark.services

KILL_FAULTS = [fault for fault in STREAM_CLOCK_FAULTS if fault.startswith("kill")]
CONSUMER_GROUP_FAULTS = ["join", "pause past timeout", "leave", "faust crashes", "gaps and tombstones"]
SERVER_FAULTS = [fault for fault in STREAM_CLOCK_FAULTS if fault not in KILL_FAULTS + CONSUMER_GROUP_FAULTS]


@pytest.mark.parametrize("faults", [KILL_FAULTS, CONSUMER_GROUP_FAULTS], ids=["kills", "rebalances and gaps"])
def test_outputs_match_replay_after_worker_faults(deployment, faults):
    assert StreamClockScenario(deployment, None, 1, faults).run() == ([], [])
    assert not deployment.read_messages("rejected")


def test_wall_clock_consumers_match_replay_after_faults(deployment):
    faults = ["some records are late", "model replaced", "kill after site outputs", "long outage", "board restarts"]
    assert WallClockScenario(deployment, None, 3, faults).run() == ([], [])


def test_outputs_match_replay_after_server_faults(tmp_path, small_model, servers):
    with closing(Deployment(tmp_path, small_model, **servers.run_command("start"))) as deployment:
        assert StreamClockScenario(deployment, servers, 2, SERVER_FAULTS, outage_seconds=0).run() == ([], [])
