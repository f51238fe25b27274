from tests.streams.conftest import empty_deployment  # noqa: F401
