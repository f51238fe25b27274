"""The priority of input that triggers a forecast at once, over the work of a tick."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The topics whose records trigger a provisional forecast.
URGENT_TOPICS = frozenset({"events", "medications"})

# Bounds each pause, so that continuous urgent input cannot stop the background thread.
_MAX_PAUSE_SECONDS = 0.05


class PriorityGate:
    """Pauses a background thread while the event loop does urgent work.

    Every PyTorch operation releases the GIL. While another thread computes, each must then wait to regain it, and a
    forecast takes about eight times as long.
    """

    def __init__(self) -> None:
        self._is_open = threading.Event()
        self._is_open.set()

    @contextmanager
    def pause_background(self) -> Iterator[None]:
        self._is_open.clear()
        try:
            yield
        finally:
            self._is_open.set()

    def wait_until_open(self) -> None:
        """Call this often in the background thread, and never in the event loop's."""
        self._is_open.wait(_MAX_PAUSE_SECONDS)
