from tests.board.conftest import browser, page  # noqa: F401
from tests.streams.conftest import empty_deployment  # noqa: F401
