from contextlib import closing

import pytest

from tests.notify.receivers import SmtpServer, WebhookServer
from tests.streams.conftest import empty_deployment  # noqa: F401


@pytest.fixture
def webhooks():
    with closing(WebhookServer()) as server:
        yield server


@pytest.fixture
def smtp_server():
    with closing(SmtpServer()) as server:
        yield server
