"""Playback of one day of records through the engines, at a speed that the caller controls."""

import math
import queue
from collections.abc import Iterable, Mapping
from datetime import date, time
from typing import NamedTuple

from orcast.charts.chart import Chart
from orcast.charts.history import History
from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.sites import Site
from orcast.engine.cases.engine import CaseEngine
from orcast.engine.multi_site import MultiSiteEngine
from orcast.models.model import Model
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.optimization.staff.advisor import RosterAdvisor
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.records import EventRecord
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.staff import Roster, StaffAdvice, StaffInput

DEMO_START_TIME = time(13)
# The previous day is run first, so that the board has finished cases to score the forecasts on.
_WARM_UP_SECONDS = DAY + 8 * HOUR


class _SiteDay(NamedTuple):
    site: str
    day: date


def select_demo_start(history: History, sites: Mapping[str, Site]) -> float:
    """Return `DEMO_START_TIME` on the busiest recent day, which leaves most of `history` for training.

    Raises:
        OrcastError: If `history` has no finished case at any of `sites`.
    """
    running_counts = _count_running_at_demo_start(history, sites)
    if not running_counts:
        raise OrcastError(f"the records have no finished case at the sites in the settings: {', '.join(sites)}")
    latest_first = sorted(running_counts, key=lambda site_day: site_day.day, reverse=True)
    # The last quarter of the days, and at least two for each site.
    recent_days = latest_first[: max(2 * len(sites), len(latest_first) // 4)]
    busiest_day = max(recent_days, key=lambda site_day: running_counts[site_day])
    if running_counts[busiest_day]:
        return sites[busiest_day.site].to_timestamp(busiest_day.day, DEMO_START_TIME)
    last_start = next(case.start for case in reversed(history.cases) if case.booking.site in sites)
    return last_start // MINUTE * MINUTE


def _count_running_at_demo_start(history: History, sites: Mapping[str, Site]) -> dict[_SiteDay, int]:
    """Count the cases running at `DEMO_START_TIME`, for each site and day on which a case started."""
    running_counts: dict[_SiteDay, int] = {}
    for case in history.cases:
        if site := sites.get(case.booking.site):
            site_day = _SiteDay(case.booking.site, site.to_local_datetime(case.start).date())
            running_counts.setdefault(site_day, 0)
            if case.start <= site.to_timestamp(site_day.day, DEMO_START_TIME) < case.stop:
                running_counts[site_day] += 1
    return running_counts


class Playback:
    """Runs the case engine and the site engines on historical charts, for the demo.

    Args:
        charts: The cases, by id.
        model: The forecaster and site parameters.
        sites: Site settings, by name.
        start: The first visible time, in seconds since the epoch.
        rosters: The rosters of the days around `start`.

    Attributes:
        now: The time reached.
        end: When the last case of that working day stops.
    """

    def __init__(
        self,
        charts: Mapping[str, Chart],
        model: Model,
        sites: Mapping[str, Site],
        start: float,
        rosters: Iterable[Roster] = (),
    ) -> None:
        self.now = start - _WARM_UP_SECONDS
        self._site_names = set(sites)
        self._input_queue: queue.SimpleQueue[StaffInput | RoomAction | EventRecord] = queue.SimpleQueue()
        self._case_engine = CaseEngine(model, sites, now=self.now, emit_provisional=False, explain_changes=True)
        day_end = max(site.get_day_end(start) for site in sites.values())
        last_stop = start
        for chart in charts.values():
            if chart.last_documented_time > self.now - DAY:
                self._case_engine.add_chart(chart)
                if stop := chart.get_milestones(day_end).get(model.span.stop):
                    last_stop = max(last_stop, stop.documented_time)
        self.end = math.ceil(last_stop / MINUTE) * MINUTE
        # Room messages from the warm-up are never displayed, and omitting them is much faster.
        self._site_engine = MultiSiteEngine(
            sites,
            model.habits,
            advisor_factory=ReassignmentAdvisor,
            staff_advisor_factory=RosterAdvisor,
            emit_rooms=False,
        )
        self._site_engine.accept_messages(rosters)
        self._warm_up_messages = self._run_engines(start - MINUTE)
        self._site_engine = MultiSiteEngine(
            sites,
            model.habits,
            advisor_factory=ReassignmentAdvisor,
            staff_advisor_factory=RosterAdvisor,
            snapshots=self._site_engine.create_snapshots(),
        )

    def submit_input(self, user_input: StaffInput | RoomAction | EventRecord) -> None:
        """Queue a coordinator's action or event. It is thread-safe."""
        self._input_queue.put(user_input)

    def advance_to(self, until: float) -> list[CaseUpdate | Room | Alert | StaffAdvice]:
        """Return the messages up to `until`. The first call also returns those of the warm-up."""
        while not self._input_queue.empty():
            user_input = self._input_queue.get()
            if isinstance(user_input, StaffInput | RoomAction):
                self._site_engine[user_input.site].accept_message(user_input)
                # Advance to the action's time even when paused, so that the room updates immediately.
                until = max(until, user_input.as_of.timestamp())
            else:
                self._case_engine.accept_record(user_input)
        messages = self._warm_up_messages + self._run_engines(until)
        self._warm_up_messages = []
        return messages

    def _run_engines(self, until: float) -> list[CaseUpdate | Room | Alert | StaffAdvice]:
        updates = [update for update in self._case_engine.advance_to(until).updates if update.site in self._site_names]
        self._site_engine.accept_messages(updates)
        outputs = self._site_engine.advance_to(until)
        self.now = max(self.now, until)
        return [*updates, *outputs.rooms, *outputs.alerts, *outputs.staff_advice]
