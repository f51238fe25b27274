"""The deployment files' commands are valid, and a service exits on time whatever it is waiting for."""

import re
import subprocess
import sys

import click
import pytest
import yaml

from orcast.cli.main import main
from tests.streams.harness import REPOSITORY_ROOT


def list_deployed_commands():
    unit = (REPOSITORY_ROOT / "deploy" / "orcast.service").read_text()
    yield re.search(r"^ExecStart=\S+ (.+)$", unit, re.MULTILINE)[1].split()
    yield yaml.safe_load((REPOSITORY_ROOT / "docker-compose.serve.yml").read_text())["services"]["orcast"]["command"]
    for path in sorted((REPOSITORY_ROOT / "deploy" / "kubernetes").glob("*.yaml")):
        for manifest in yaml.safe_load_all(path.read_text()):
            if manifest["kind"] in ("Deployment", "StatefulSet"):
                yield manifest["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("arguments", list(list_deployed_commands()), ids=lambda arguments: arguments[0])
def test_deployed_command_uses_existing_options(arguments):
    command = main
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), arguments[0])
        arguments = arguments[1:]

    known_options = {name for parameter in command.params for name in parameter.opts}
    assert {argument.partition("=")[0] for argument in arguments if argument.startswith("--")} <= known_options


def test_blocked_service_exits_after_shutdown_timeout():
    program = """
import signal, threading
from orcast.services import lifecycle
lifecycle.SHUTDOWN_TIMEOUT_SECONDS = 0.1
lifecycle.initialize_process()
signal.raise_signal(signal.SIGTERM)
threading.Event().wait()
"""

    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
