"""Checks docker-compose.yml without Docker, by running its commands as processes against the test servers."""

import re
import subprocess
import sys
from contextlib import closing

import pytest
import yaml

from tests.streams.harness import ORCAST_COMMAND, REPOSITORY_ROOT, Deployment, WorkerProcess, wait_until

SERVICES = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]


def test_published_ports_bind_to_loopback():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]

    assert ports
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_kafka_image_matches_tested_version():
    version = re.search(r'KAFKA_VERSION = "(.+)"', (REPOSITORY_ROOT / "scripts" / "services").read_text())[1]

    assert SERVICES["kafka"]["image"] == f"apache/kafka:{version}"


def list_dockerfile_sources():
    copies = re.findall(r"^COPY (.+) \S+$", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.MULTILINE)
    return {source for copy in copies for source in copy.split()}


def test_dockerignore_allows_exactly_dockerfile_sources():
    allowed_paths = set(re.findall(r"^!(.+)$", (REPOSITORY_ROOT / ".dockerignore").read_text(), re.MULTILINE))

    assert list_dockerfile_sources() == allowed_paths


def test_dockerfile_sources_exist():
    assert all((REPOSITORY_ROOT / source).exists() for source in list_dockerfile_sources())


def build_command(service, data_directory):
    """Return the arguments of `service`, with the container's paths and bind address replaced by local ones."""
    substitutions = {
        "/data": str(data_directory),
        "/etc/orcast": str(REPOSITORY_ROOT / "deploy"),
        "0.0.0.0": "127.0.0.1",
    }
    return [
        re.sub("|".join(substitutions), lambda match: substitutions[match[0]], argument)
        for argument in SERVICES[service]["command"]
    ]


@pytest.fixture(scope="module")
def compose_deployment(orcast, tmp_path_factory):
    directory = tmp_path_factory.mktemp("compose")
    for service in ("history", "train", "days"):
        orcast(*build_command(service, directory))
    with closing(Deployment(directory, None)) as deployment:
        command = [*ORCAST_COMMAND, *build_command("worker", directory)]
        deployment.workers.append(WorkerProcess(command, deployment.environment, directory / "worker.log"))
        deployment.workers[0].wait_until_ready()
        yield deployment


@pytest.mark.services
def test_worker_health_check_succeeds(compose_deployment):
    port = compose_deployment.workers[0].find_events("Serving health and metrics")[0]["port"]
    _, _, *arguments = (word.replace("8151", str(port)) for word in SERVICES["worker"]["healthcheck"]["test"])

    assert subprocess.run([sys.executable, *arguments]).returncode == 0


@pytest.mark.services
def test_feed_service_produces_outputs(compose_deployment, request):
    command = [*ORCAST_COMMAND, *build_command("feed", compose_deployment.directory)]
    feed_process = subprocess.Popen(command, env=compose_deployment.environment)
    request.addfinalizer(feed_process.kill)

    wait_until(lambda: compose_deployment.read_messages("forecasts"), "forecasts")
    wait_until(lambda: compose_deployment.read_messages("rooms"), "rooms")

    assert feed_process.poll() is None
