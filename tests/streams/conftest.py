from contextlib import closing

import pytest

from tests.streams.harness import Deployment, LocalServers


@pytest.fixture
def deployment(tmp_path, small_model):
    with closing(Deployment(tmp_path, small_model)) as deployment:
        yield deployment


@pytest.fixture
def empty_deployment(tmp_path, monkeypatch):
    """A deployment with no model. Its prefix is also set for commands that run in this process."""
    with closing(Deployment(tmp_path, None)) as deployment:
        monkeypatch.setenv("ORCAST_PREFIX", deployment.connection.prefix)
        yield deployment


@pytest.fixture
def servers(tmp_path):
    servers = LocalServers(tmp_path / "servers")
    yield servers
    servers.run_command("stop")
