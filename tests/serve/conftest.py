from contextlib import ExitStack, closing

import pytest

from orcast.services.serve.data_directory import DataDirectory
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.log import SqliteLog
from tests.serve.builders import UTC_SETTINGS
from tests.serve.harness import ServeProcess


@pytest.fixture
def data(tmp_path):
    data = DataDirectory(tmp_path / "data")
    data.state.mkdir(parents=True)
    data.history.mkdir()
    return data


@pytest.fixture
def database(data):
    with closing(Database(data.database)) as database:
        yield database


@pytest.fixture
def message_log(database):
    return SqliteLog(database)


@pytest.fixture
def start_service(tmp_path):
    """A function that starts `orcast serve` with the given options, and returns it once it is ready."""
    with ExitStack() as stack:

        def start_process(*options, settings=UTC_SETTINGS, **keywords):
            return stack.enter_context(closing(ServeProcess(tmp_path, *options, settings=settings, **keywords))).start()

        yield start_process
