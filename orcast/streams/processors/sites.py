"""The site and room processors, which turn case updates into room forecasts and alerts."""

import math
from collections.abc import Iterable

from orcast.common.errors import OrcastError
from orcast.common.limits import REPROCESSING_WINDOW_MINUTES
from orcast.common.time import HOUR, MINUTE
from orcast.schemas.control import Watermark
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.rooms import Alert, Room
from orcast.schemas.staff import StaffAdvice
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.logs import warn_once
from orcast.streams.processors.base import Processor, ProcessorContext
from orcast.streams.processors.published_alerts import PublishedAlerts
from orcast.streams.processors.site_state import (
    SEGMENT_SECONDS,
    AdvanceResult,
    ReplayingSiteState,
    SiteInput,
    SiteStateHolder,
    StreamClockSiteState,
    parse_segment_key,
    require_site_input,
)
from orcast.streams.state import Checkpoint

# On the wall clock, a case partition that sends no watermark for this long no longer holds the clock back.
IDLE_PARTITION_TIMEOUT_SECONDS = 20
CLOCK_STEP_SECONDS = 5  # on the wall clock, the longest that an action waits
# An older watermark predates an outage. The clock waits rather than publish outputs that are this stale.
MAX_WATERMARK_AGE_SECONDS = 60
# On the wall clock, watermarks that lead by more, and running cases' updates that are older, are ignored.
MAX_WATERMARK_LEAD_SECONDS = HOUR
MAX_UPDATE_AGE_SECONDS = REPROCESSING_WINDOW_MINUTES * MINUTE + SEGMENT_SECONDS


class SiteProcessor(Processor):
    """Runs a `SiteEngine` for each site of one partition. Its clock follows the case partitions' watermarks."""

    name = "sites"
    input_topics = ("updates",)

    def __init__(self, context: ProcessorContext, partition: int, checkpoint: Checkpoint) -> None:
        super().__init__(context, partition, checkpoint)
        self._site_states: dict[str, SiteStateHolder] = {}
        self._published_alerts = PublishedAlerts()
        self._watermarks_resumed_at = -math.inf  # the end of the last gap in all partitions' watermarks

    @property
    def entry_count(self) -> int:
        return len(self._site_states)

    @property
    def stale_feeds(self) -> dict[str, bool]:
        return {name: site_state.engine.is_feed_stale for name, site_state in self._site_states.items()}

    @property
    def emits_rooms(self) -> bool:
        """Whether it publishes rooms. On the stream clock, `RoomProcessor` does so instead."""
        return self.uses_wall_clock

    @property
    def should_advance_in_thread(self) -> bool:
        # One tick of a thousand rooms takes about a second.
        return self.uses_wall_clock and bool(self._site_states)

    @property
    def reconciled_topics(self) -> tuple[str, ...]:
        return ("alerts",) if self.uses_wall_clock else ()

    def restore_published(self, messages: Iterable[AnyMessage]) -> None:
        alerts = (message for message in messages if isinstance(message, Alert))
        self._published_alerts = PublishedAlerts(
            alert for alert in alerts if self._get_partition(alert.site) == self.partition
        )

    def restore_entry(self, state_key: str, fields: dict[str, bytes]) -> None:
        if state_key in self.context.sites:
            self._get_site_state(state_key).restore_state(fields, self.pending.changes)
        elif segment := parse_segment_key(state_key):
            self._restore_segment(state_key, *segment, fields)

    def _restore_segment(self, state_key: str, name: str, segment_start: float, fields: dict[str, bytes]) -> None:
        site_state = self._get_site_state(name) if name in self.context.sites else None
        if isinstance(site_state, ReplayingSiteState):
            site_state.history.restore_segment(segment_start, fields)
        else:
            self.pending.changes.delete_entry(state_key)

    def _get_site_state(self, name: str) -> SiteStateHolder:
        if name not in self._site_states:
            state_type = ReplayingSiteState if self.uses_wall_clock else StreamClockSiteState
            self._site_states[name] = state_type(name, self.context, self.emits_rooms)
        return self._site_states[name]

    def process_message(self, topic: str, message: AnyMessage, data: bytes) -> None:
        if isinstance(message, Watermark):
            self._accept_watermark(message)
        elif not isinstance(message, StaffAdvice):  # its own output
            self._accept_site_input(require_site_input(message), data)

    def _accept_watermark(self, watermark: Watermark) -> None:
        timestamp = watermark.as_of.timestamp()
        if self.uses_wall_clock and timestamp >= self.context.get_wall_time() + MAX_WATERMARK_LEAD_SECONDS:
            return
        if timestamp > self._max_watermark + IDLE_PARTITION_TIMEOUT_SECONDS:
            self._watermarks_resumed_at = timestamp
        self._update_watermark(str(watermark.source), timestamp)

    @property
    def _max_watermark(self) -> float:
        return max(self.checkpoint.watermarks.values(), default=-math.inf)

    def _accept_site_input(self, message: SiteInput, data: bytes) -> None:
        if message.site not in self.context.sites:
            warn_once("The site is not in the settings, so it has no overruns, rooms or alerts", site=message.site)
            return
        expected_partition = self._get_partition(message.site)
        if expected_partition != self.partition:
            raise OrcastError(
                f"message for site={message.site!r} is on partition {self.partition}; "
                f"expected partition {expected_partition}"
            )
        if isinstance(message, CaseUpdate) and self._is_superseded(message):
            return
        self._get_site_state(message.site).accept_message(message, data, self.pending.changes)

    def _is_superseded(self, update: CaseUpdate) -> bool:
        as_of = update.as_of.timestamp()
        if self.uses_wall_clock:
            # A rebuild reads days of these updates, and each is superseded a minute later.
            return update.state == "running" and as_of < self.context.get_wall_time() - MAX_UPDATE_AGE_SECONDS
        # A case partition republishes all its updates when it rebuilds its state.
        source = str(self._get_partition(update.case_id))
        return as_of <= self._get_watermark(source) - MINUTE

    def advance_clock(self, wall_time: float | None) -> bool:
        until = self._compute_target_time(wall_time)
        previous_time = -math.inf if self.checkpoint.now is None else self.checkpoint.now
        if until is None or until <= previous_time:
            return False

        results = [site_state.advance_clock(until, self.pending.changes) for site_state in self._site_states.values()]
        for result in results:
            self.emit_messages(result.rooms)
            self.emit_messages(
                self._published_alerts.publish_changes(result.alerts) if self.uses_wall_clock else result.alerts
            )
        if any(site_state.engine.now and site_state.engine.now < until for site_state in self._site_states.values()):
            return True
        self.checkpoint.now = until
        if self.uses_wall_clock:
            self._reconcile_alerts(results, until)
            if until // HOUR != previous_time // HOUR:
                self._published_alerts.evict_expired_ids(until)
        return False

    def _compute_target_time(self, wall_time: float | None) -> float | None:
        """Return the time to which the clock may advance, or None if it must wait."""
        min_watermark = self._get_min_watermark(self._case_partitions)
        if not self.uses_wall_clock:
            return min_watermark
        if wall_time is None:
            return None
        step_start = wall_time - wall_time % CLOCK_STEP_SECONDS
        if self.partition not in self._site_partitions:
            return step_start
        target_time = min_watermark
        # After an outage the case partitions resume one at a time, so none counts as idle until the timeout passes.
        if wall_time - IDLE_PARTITION_TIMEOUT_SECONDS >= self._watermarks_resumed_at:
            active_watermark = min(self._max_watermark, wall_time - IDLE_PARTITION_TIMEOUT_SECONDS)
            target_time = max(min_watermark, active_watermark)
        # Watermarks come once a minute. Between two ticks the clock moves only to apply actions, and needs none.
        if target_time >= wall_time - wall_time % MINUTE:
            return max(target_time, step_start)
        return None if target_time < wall_time - MAX_WATERMARK_AGE_SECONDS else target_time

    def _reconcile_alerts(self, results: list[AdvanceResult], timestamp: float) -> None:
        open_alerts = [alert for site_state in self._site_states.values() for alert in site_state.engine.open_alerts]
        replayed_alerts = [alert for result in results for alert in result.replayed_alerts]
        self.emit_messages(self._published_alerts.reconcile_alerts(open_alerts, replayed_alerts, timestamp))


class RoomProcessor(SiteProcessor):
    """Reads the same updates as `SiteProcessor` on the stream clock, and publishes only rooms.

    Forecasting every room at every minute is most of the cost of a backlog, and alerts need few of those forecasts.
    With a separate processor, alerts do not wait for them.
    """

    name = "rooms"
    has_live_consumer = False

    @property
    def emits_rooms(self) -> bool:
        return True

    def emit_messages(self, messages: Iterable[AnyMessage]) -> None:
        super().emit_messages(message for message in messages if isinstance(message, Room | StaffAdvice))
