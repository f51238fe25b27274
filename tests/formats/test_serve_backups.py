"""The backup of each release's `orcast serve` restores, and its contents still load."""

from contextlib import closing
from pathlib import Path

import pytest

from orcast.connectors.table.options import ColumnMapping
from orcast.services.serve.backup import restore_backup
from orcast.services.serve.data_directory import DataDirectory
from orcast.services.serve.import_state import ImportState
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.log import SqliteLog
from tests.serve.builders import UTC_SETTINGS
from tests.serve.harness import ServeProcess

BACKUPS = sorted(Path(__file__).with_name("serve_backups").glob("*.zip"))


@pytest.fixture(params=BACKUPS, ids=lambda path: path.stem)
def data(request, tmp_path):
    data = DataDirectory(tmp_path / "data")
    restore_backup(request.param, data)
    return data


def read_topic(data, topic):
    messages = []
    with (
        closing(Database(data.database)) as database,
        closing(SqliteLog(database).open_subscription(topic, from_start=True)) as subscription,
    ):
        while not subscription.is_caught_up:
            messages += subscription.poll(0)
    return messages


def test_released_log_has_its_bookings(data):
    assert {booking.case_id for booking in read_topic(data, "cases")} == {"c1", "c2"}


def test_released_import_state_has_its_exported_case(data):
    with closing(ImportState(data.state / "imports.sqlite")) as state:
        assert state.get_case("c2") is not None


def test_released_mapping_keeps_its_statuses(data):
    assert ColumnMapping.load(data.state / "mappings" / "main.bookings.toml").statuses == {"on hold": "cancelled"}


def test_service_starts_on_released_data(data, tmp_path):
    with closing(ServeProcess(tmp_path, settings=UTC_SETTINGS)) as service:
        assert service.start().terminate() == 0
