"""What every service does at start-up and shutdown, and a supervisor for a process with several components."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from orcast.common.errors import OrcastError
from orcast.streams.logs import configure_logging, log, log_event

# A service exits this long after a signal, even if a server does not respond. Its state is consistent at any point.
SHUTDOWN_TIMEOUT_SECONDS = 12
_RESTART_DELAY_SECONDS = 2
_EVENT_POLL_SECONDS = 0.1

Component = Callable[[], None]


def initialize_process() -> threading.Event:
    """Configure JSON logging, and return an event that SIGINT or SIGTERM sets. Call it in the main thread."""
    configure_logging()
    stop_event = threading.Event()

    def handle_signal(*_: object) -> None:
        # The handler may interrupt a thread that holds the event's lock, so another thread sets the event.
        threading.Thread(target=stop_event.set, daemon=True).start()
        _start_exit_timer(exit_code=0)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    return stop_event


async def wait_for_event(event: threading.Event) -> None:
    """Return once `event` is set. It polls, because a thread blocked on the event could not be cancelled."""
    while not event.is_set():
        await asyncio.sleep(_EVENT_POLL_SECONDS)


def _start_exit_timer(exit_code: int) -> None:
    timer = threading.Timer(SHUTDOWN_TIMEOUT_SECONDS, os._exit, [exit_code])
    timer.daemon = True
    timer.start()


class Supervisor:
    """Runs components in threads until `stop_event` is set.

    A component that fails with `OrcastError` or `OSError`, as on a full disk, is restarted while the others continue.
    Any other exception stops them all.

    Attributes:
        failures: The cause of each component's latest failure, until it has run for a while without another.
    """

    def __init__(self, stop_event: threading.Event) -> None:
        self._stop_event = stop_event
        self._failed_components: list[str] = []
        self.failures: dict[str, str] = {}

    @contextmanager
    def run_components(self, components: Mapping[str, Component]) -> Iterator[None]:
        """Run `components` during the block. Each must return once the stop event is set, which leaving the block does.

        Raises:
            OrcastError: A component failed with an unexpected exception, which has been logged.
        """
        threads = [
            threading.Thread(target=self._run_component, args=item, name=item[0], daemon=True)
            for item in components.items()
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            _start_exit_timer(exit_code=1 if self._failed_components else 0)
            for thread in threads:
                thread.join()
        if self._failed_components:
            raise OrcastError(f"the component {self._failed_components[0]!r} failed; the log has its stack")

    def _run_component(self, name: str, component: Component) -> None:
        while not self._stop_event.is_set():
            recovery_timer = threading.Timer(5 * _RESTART_DELAY_SECONDS, self.failures.pop, [name, None])
            recovery_timer.daemon = True
            recovery_timer.start()
            try:
                component()
                return
            except (OrcastError, OSError) as error:
                recovery_timer.cancel()
                cause = (error.strerror if isinstance(error, OSError) else None) or str(error)
                if self.failures.get(name) != cause:
                    log_event("A component failed, and will be restarted", logging.ERROR, component=name, cause=cause)
                self.failures[name] = cause
                self._stop_event.wait(_RESTART_DELAY_SECONDS)
            except Exception:
                log.exception("The component %s failed", name)
                self._failed_components.append(name)
                self._stop_event.set()
