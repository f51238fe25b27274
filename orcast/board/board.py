"""The board's core, which applies incoming messages to site states and publishes the changes to subscribers.

The feed's thread calls `Board.enqueue_message`. Everything else runs in the event loop.
"""

import asyncio
import math
import queue
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from orcast.analytics.daily_review.day_log import DayLog
from orcast.board.event_streams import EventLog, PageStore, encode_event
from orcast.board.page_sections import update_page_sections
from orcast.board.planning.planner import Planner
from orcast.board.service_status import Operations
from orcast.board.staff_state import SiteStaffState, StaffMessage
from orcast.board.state import SiteMessage, SiteState
from orcast.charts.chart import Chart
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.presentation.text import TextFormatter
from orcast.schemas.base import Instant
from orcast.schemas.control import Workers
from orcast.schemas.forecasts import CaseUpdate, Forecast, Message
from orcast.schemas.records import EventRecord
from orcast.schemas.rooms import Alert, RoomAction
from orcast.schemas.staff import Roster, StaffAction

STALE_AFTER_SECONDS = 150
# On the stream clock, a worker with a backlog can have processed cases days beyond its rooms.
_MAX_ROOM_LAG_SECONDS = 3_600
_HEARTBEAT_INTERVAL_SECONDS = 5
_PUBLISH_INTERVAL_SECONDS = 0.1
_MIN_PUBLISH_INTERVAL_SECONDS = 0.01
_MAX_BUFFERED_FORECASTS = 2_000
_MAX_QUEUE_SIZE = 5_000
_TIMESTAMP_INCREMENT_SECONDS = 0.001
_MAX_CLOCK_SKEW_SECONDS = 300

# A float is a watermark: the feed is alive, and has reached that time.
BoardInput = SiteMessage | StaffMessage | Forecast | float
# Loads a site's messages for the given days. It can be slow, and is called from any thread.
DayLogLoader = Callable[[str, list[date]], list[DayLog]]
# Loads the stored cases from a first to a last day, for all sites. It is as slow as `DayLogLoader`.
HistoryLoader = Callable[[date, date], list[Chart]]
ActionSender = Callable[[RoomAction | EventRecord | StaffAction | Roster], None]


class PlaybackState(BaseModel):
    """The playback speed and pause state of a demo."""

    paused: bool = False
    speed: float = Field(default=30, gt=0, le=3600, description="Simulated seconds for each real one")
    ended: bool = Field(default=False, description="The day has been played to its end. It cannot be set")


class Status(Message):
    """The freshness of one site's data."""

    site: str
    timezone: str
    as_of: Instant | None = Field(description="The time of the newest data")
    stale: bool = Field(description="Its data is old, or its records have stopped")
    notice: str | None = Field(default=None, description='If they have stopped, such as "No records since 10:00"')
    silent_since: Instant | None = Field(default=None, description="If they have stopped, the time of the last")
    demo: PlaybackState | None
    workers: Workers | None = Field(default=None, description="The live model, and progress through any backlog")
    service_notice: str | None = Field(default=None, description="Such as a refused export, or that there is no model")


@dataclass(slots=True)
class SiteChannel:
    """One site's state and the two streams derived from it: `event_log` for bots and `page_store` for the page."""

    state: SiteState
    event_log: EventLog = field(default_factory=EventLog)
    page_store: PageStore = field(default_factory=PageStore)
    is_dirty: bool = False
    staff: SiteStaffState = field(default_factory=SiteStaffState)
    service_notice: str | None = None
    # The latest case forecasts with their sequence numbers, once a subscriber has asked for them.
    forecasts: deque[tuple[int, Forecast]] = field(default_factory=lambda: deque(maxlen=_MAX_BUFFERED_FORECASTS))


class Board:
    """Consumes case updates, rooms, alerts and actions, and keeps each site's subscribers up to date.

    Args:
        sites: The site settings, by name.
        send: Publishes a coordinator's action or estimate to the workers.
        clock: Whether the current time is the wall clock's or the newest message's.
        playback: The playback state of a demo. None for a live board.
        wall_clock: Returns seconds since the epoch. Defaults to `time.time`.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        send: ActionSender,
        *,
        clock: Literal["wall", "stream"] = "wall",
        playback: PlaybackState | None = None,
        wall_clock: Callable[[], float] | None = None,
    ) -> None:
        self.channels = {name: SiteChannel(SiteState(name, site)) for name, site in sites.items()}
        self.send = send
        self.playback = playback
        self.workers: Workers | None = None
        self.day_log_loader: DayLogLoader | None = None
        self.history_loader: HistoryLoader | None = None
        self.planner: Planner | None = None
        self.operations: Operations | None = None
        self.subscriber_count = 0
        self.is_closing = False
        self._clock = clock
        self._wall_clock = wall_clock or time.time
        self._queue: queue.Queue[BoardInput] = queue.Queue(_MAX_QUEUE_SIZE)
        self._last_message_at = -math.inf  # monotonic time of the last message from a worker
        self._last_action_time = 0.0
        self._update_event = asyncio.Event()
        self._wake_loop: Callable[[], object] | None = None  # set while `process_queue` waits for a message

    def enqueue_message(self, message: BoardInput) -> None:
        """Queue `message` from any thread. It blocks while the queue is full."""
        self._queue.put(message)
        if wake_loop := self._wake_loop:
            self._wake_loop = None
            with suppress(RuntimeError):  # the loop has closed
                wake_loop()

    def apply_message(self, message: BoardInput, *, is_historical: bool = False) -> None:
        """Apply a message immediately. Subscribers receive it at the next `publish_updates`.

        Args:
            message: A site's message, or a watermark.
            is_historical: Whether it is replayed history, which does not show that a worker is alive.
        """
        if isinstance(message, Forecast):
            self._apply_forecast(message)
            return
        if isinstance(message, StaffMessage):
            self._apply_staff_message(message)
            return
        if isinstance(message, Alert) and message.staff_keys:
            # Only the notifier needs to know whom an alert concerns. The Staff page shows reliefs, with their names.
            if message.type == "relief":
                return
            message = message.model_copy(update={"staff_keys": []})
        if isinstance(message, RoomAction):
            self._record_action_time(message.as_of.timestamp())
        elif not is_historical:
            self._last_message_at = time.monotonic()
        if isinstance(message, float | int):
            self._advance_clock(message)
            return
        channel = self.channels.get(message.site)
        if channel and channel.state.apply_message(message):
            channel.is_dirty = True
            if not isinstance(message, CaseUpdate):
                channel.event_log.append_message(message)

    def _apply_staff_message(self, message: StaffMessage) -> None:
        if isinstance(message, StaffAction):
            self._record_action_time(message.as_of.timestamp())
        if channel := self.channels.get(message.site):
            channel.staff.apply_message(message)
            channel.is_dirty = True

    def _apply_forecast(self, forecast: Forecast) -> None:
        if channel := self.channels.get(forecast.site):
            channel.forecasts.append((channel.forecasts[-1][0] + 1 if channel.forecasts else 1, forecast))
            self._notify_subscribers()

    def _record_action_time(self, timestamp: float) -> None:
        """Record an action's `timestamp`, so that a later undo sorts after it, even across restarts and replicas."""
        if self._clock == "stream" or timestamp < self._wall_clock() + _MAX_CLOCK_SKEW_SECONDS:
            self._last_action_time = max(self._last_action_time, timestamp)

    def _advance_clock(self, timestamp: float) -> None:
        for channel in self.channels.values():
            if timestamp // MINUTE > channel.state.now // MINUTE:
                channel.is_dirty = True
            channel.state.advance_clock(timestamp)

    def publish_updates(self) -> None:
        """Update each site's page sections, and wake the subscribers if anything has changed."""
        for channel in self.channels.values():
            previous_version = channel.page_store.version
            if channel.is_dirty and channel.state.now:
                update_page_sections(channel.state, channel.page_store)
            channel.page_store.set_section("status", self.get_status(channel).model_dump(mode="json"))
            if channel.is_dirty or channel.page_store.version > previous_version:
                self._notify_subscribers()
            channel.is_dirty = False

    def _notify_subscribers(self) -> None:
        self._update_event.set()
        self._update_event = asyncio.Event()

    async def process_queue(self) -> None:
        """Apply and publish the queued messages, and wait for more. A slow update delays the next, to batch a burst."""
        started_at = time.thread_time()
        for _ in range(self._queue.qsize()):
            self.apply_message(self._queue.get_nowait())
        self.publish_updates()
        cpu_seconds = time.thread_time() - started_at
        await asyncio.sleep(min(max(2 * cpu_seconds, _MIN_PUBLISH_INTERVAL_SECONDS), _PUBLISH_INTERVAL_SECONDS))
        message_event = asyncio.Event()
        self._wake_loop = partial(asyncio.get_running_loop().call_soon_threadsafe, message_event.set)
        if self._queue.empty():
            with suppress(TimeoutError):
                await asyncio.wait_for(message_event.wait(), _PUBLISH_INTERVAL_SECONDS)

    def close(self) -> None:
        """End all event streams."""
        self.is_closing = True
        self._update_event.set()

    def get_status(self, channel: SiteChannel) -> Status:
        """Return the time of the newest data in `channel`, and whether it is stale."""
        state = channel.state
        if self._clock == "wall":
            data_time = state.room_data_time
            age_seconds = abs(self._wall_clock() - data_time)
        else:
            data_time = state.now
            age_seconds = time.monotonic() - self._last_message_at
        are_rooms_lagging = state.now - state.room_data_time > _MAX_ROOM_LAG_SECONDS
        stale_feed_alert = state.find_stale_feed_alert()
        notice = None
        if stale_feed_alert and stale_feed_alert.cause and stale_feed_alert.since:
            formatter = TextFormatter(state.site, state.now)
            notice = formatter.format_feed_stopped(stale_feed_alert.cause, stale_feed_alert.since.timestamp()).headline
        is_outdated = not state.now or age_seconds > STALE_AFTER_SECONDS or are_rooms_lagging
        return Status(
            site=state.name,
            timezone=state.site.timezone.key,
            as_of=to_utc_datetime(data_time // MINUTE * MINUTE) if data_time else None,
            stale=is_outdated or stale_feed_alert is not None,
            notice=notice,
            silent_since=stale_feed_alert.since if stale_feed_alert else None,
            demo=self.playback,
            workers=self.workers,
            service_notice=channel.service_notice,
        )

    def allocate_action_time(self, state: SiteState) -> float:
        """Return the timestamp for a new action. It increases strictly, even while the clock is stopped."""
        now = self._wall_clock() if self._clock == "wall" else state.now
        self._last_action_time = max(now, self._last_action_time) + _TIMESTAMP_INCREMENT_SECONDS
        return round(self._last_action_time, 3)

    async def stream_events(self, read_events: Callable[[], bytes]) -> AsyncIterator[bytes]:
        """Yield server-sent events until the board closes.

        Heartbeats let a subscriber distinguish an idle stream from a lost connection.

        Args:
            read_events: Returns the encoded events since its last call. It is called after every update.
        """
        self.subscriber_count += 1
        try:
            yield b"retry: 2000\n\n"
            last_sent_at = time.monotonic()
            while not self.is_closing:
                update_event = self._update_event
                events = read_events()
                if events or time.monotonic() - last_sent_at >= _HEARTBEAT_INTERVAL_SECONDS:
                    yield events or encode_event("heartbeat", "{}")
                    last_sent_at = time.monotonic()
                with suppress(TimeoutError):
                    await asyncio.wait_for(update_event.wait(), _HEARTBEAT_INTERVAL_SECONDS)
        finally:
            self.subscriber_count -= 1
