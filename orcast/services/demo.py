"""The `orcast demo` process, which plays a simulated or recorded day on the board or as text."""

import math
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date, datetime, timedelta
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Unpack
from zoneinfo import ZoneInfo

import numpy as np

from orcast.board.access import audit
from orcast.board.access.authentication import Authenticator
from orcast.board.board import Board, PlaybackState
from orcast.board.server import DEFAULT_PORT, BoardServer
from orcast.board.state import SiteMessage, SiteState
from orcast.charts.chart import Chart, build_charts
from orcast.charts.history import History
from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.config.settings_file import load_board_sites
from orcast.config.sites import Site
from orcast.models.intraop.training import MIN_TRAINING_CASES
from orcast.models.model import Model
from orcast.models.training import train_model
from orcast.presentation.text import TextFormatter, format_room_label
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX
from orcast.schemas.records import CaseRecord, EventRecord
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.staff import Roster, StaffAdvice, StaffInput
from orcast.services.board.day_history import InMemoryDayHistory
from orcast.services.board.planner import ModelPlanner
from orcast.simulator.hospital.roster import generate_roster
from orcast.simulator.hospital.scheduling import FIRST_DAY, SITES, simulate
from orcast.simulator.playback import DEMO_START_TIME, Playback, select_demo_start
from orcast.sources.loading import load_model_expectations
from orcast.sources.records import Records, RecordSource
from orcast.sources.rosters import build_past_rosters, load_roster
from orcast.sources.tables import TableOptions

_TABLE_INTERVAL_SECONDS = 2 * HOUR
_SHIFT_END_HORIZON_SECONDS = 8 * HOUR

_SIMULATED_TRAINING_CASE_COUNT = 700
_MAX_TRAINING_CASES = 2_000
_CASES_PER_ROOM_DAY = 3
_FRAME_INTERVAL_SECONDS = 0.1


def print_demo_day(
    playback: Playback, sites: Mapping[str, Site], start_time: float, on_output: ProgressCallback
) -> None:
    """Play the whole day, passing alerts and periodic tables of rooms to `on_output`."""
    states = {name: SiteState(name, site) for name, site in sites.items()}
    for timestamp in [*range(int(start_time), int(playback.end), int(_TABLE_INTERVAL_SECONDS)), playback.end]:
        messages = _exclude_staff_advice(playback.advance_to(timestamp))
        for message in messages:
            states[message.site].apply_message(message)
        if timestamp == start_time:
            # Of the alerts before the start time, print only those that are still open.
            print_alerts([alert for state in states.values() for alert in state.list_open_alerts()], sites, on_output)
        else:
            print_alerts(messages, sites, on_output)
        for state in states.values():
            _print_rooms(state, timestamp, on_output)
    on_output("The day is over. `orcast demo --board` plays it in a browser.")


def _exclude_staff_advice(messages: Iterable[SiteMessage | StaffAdvice]) -> list[SiteMessage]:
    return [message for message in messages if not isinstance(message, StaffAdvice)]


def print_alerts(
    messages: Iterable[SiteMessage | StaffAdvice], sites: Mapping[str, Site], on_output: ProgressCallback
) -> None:
    for alert in messages:
        if isinstance(alert, Alert) and (alert.state == "raised" or alert.type == "shift_overrun"):
            local_time = _format_local_time(sites[alert.site], alert.as_of.timestamp())
            on_output(f"{local_time}  {alert.type:<14}  {alert.state:<7}  {_escape_control_characters(alert.message)}")


def _print_rooms(state: SiteState, timestamp: float, on_output: ProgressCallback) -> None:
    rooms = [room for room in state.list_rooms() + state.list_unassigned_cases_as_rooms() if room.cases]
    if not rooms:
        return
    on_output(f"\nForecasts at {_format_local_time(state.site, timestamp)}")
    on_output(f"  {'Room':<14}Cases left  Day ends  80% range    Overrun")
    for room in sorted(rooms, key=lambda room: (len(room.room), room.room)):
        on_output(_format_room_row(room, state.site, timestamp))
    on_output("")


def _format_room_row(room: Room, site: Site, timestamp: float) -> str:
    format_time = TextFormatter(site, timestamp).format_time
    low, median, high = (
        format_time(timestamp + room.remaining_quantiles[index] * MINUTE)
        for index in (P10_INDEX, MEDIAN_INDEX, P90_INDEX)
    )
    overrun_text = ", ".join(
        f"{min(overrun.probability, 0.99):.0%} past {format_time(overrun.shift_end.timestamp())}"
        for overrun in room.overruns
        if 0 < overrun.shift_end.timestamp() - timestamp < _SHIFT_END_HORIZON_SECONDS
    )
    label = _escape_control_characters(format_room_label(room.room))
    return f"  {label:<13} {len(room.cases):<12}{median:<10}{low}-{high}  {overrun_text}"


def _format_local_time(site: Site, timestamp: float) -> str:
    return f"{site.to_local_datetime(timestamp):%H:%M}"


def _escape_control_characters(text: str) -> str:
    """Replace non-printable characters, so that a name from a record cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


class DemoDay(NamedTuple):
    """A day that is ready for playback from `start_time`, in seconds since the epoch."""

    playback: Playback
    sites: dict[str, Site]
    start_time: float
    planner: ModelPlanner
    past_charts: list[Chart]


def create_demo_server(port: int | None, config: Path | None) -> BoardServer:
    """Create the board's server. A demo may show real records, so it applies the live board's authentication."""
    access = Authenticator.load(config)
    if not access.is_anonymous:
        audit.enable_stderr_logging()
    try:
        return BoardServer("127.0.0.1", DEFAULT_PORT if port is None else port, access)
    except OrcastError:
        # The identity provider redirects to a fixed port.
        if port is not None or access.provider:
            raise
        return BoardServer("127.0.0.1", 0, access)


def prepare_demo_day(
    records: "Records | None",
    model_directory: Path | None,
    config: Path | None,
    *,
    start: datetime | None,
    room_count: int,
    seed: int,
    on_progress: ProgressCallback,
    roster: Path | None = None,
    **table: Unpack[TableOptions],
) -> DemoDay:
    """Prepare a day for playback. Simulate a hospital if `records` is None, and train if `model_directory` is None."""
    sites = load_board_sites(config)
    model = Model.load(model_directory) if model_directory else None
    if records:
        source = RecordSource(
            records, sites, on_progress, table, expectations=load_model_expectations(model) if model else None
        )
        on_progress(f"Reading {source.name}")
        charts = source.read_charts()
    else:
        on_progress(f"Simulating a hospital with {room_count} rooms. Nothing in it is real.")
        charts, default_start_time = simulate_demo_days(
            room_count, seed, training_case_count=0 if model else _SIMULATED_TRAINING_CASE_COUNT
        )
        sites = sites or SITES
        start = start or default_start_time
    history = History.from_charts(charts.values(), model.span if model else None)
    if not sites:
        on_progress("Without --config, times are in UTC and there are no shift ends.")
        sites = {case.booking.site: Site(timezone=ZoneInfo("UTC")) for case in history.cases}
    start_time = start.timestamp() // MINUTE * MINUTE if start else select_demo_start(history, sites)
    rosters: list[Roster] = []
    if roster:
        rosters = build_past_rosters(load_roster(roster, sites, table), sites, [start_time])
    elif not records and "main" in sites:
        today = sites["main"].get_working_day(start_time)
        rosters = [
            generate_roster("main", sites["main"], today + timedelta(days=offset), room_count) for offset in range(4)
        ]
        rosters = [message.model_copy(update={"as_of": rosters[0].as_of}) for message in rosters]
    model = model or _train_demo_model(history, start_time, seed, on_progress)
    playback = Playback(charts, model, sites, start_time, rosters)
    if playback.end < start_time + MINUTE:
        raise OrcastError("no case ends after --start on that day")
    past_charts = [
        case.chart
        for case in history.cases
        if (site := sites.get(case.booking.site)) and site.get_day_end(case.start) <= start_time
    ]
    return DemoDay(playback, sites, start_time, _create_planner(charts, model, sites, playback), past_charts)


def _create_planner(charts: dict[str, Chart], model: Model, sites: dict[str, Site], playback: Playback) -> ModelPlanner:
    def get_documented_bookings() -> list[CaseRecord]:
        return [booking for chart in charts.values() if (booking := chart.get_booking(playback.now))]

    return ModelPlanner(sites, lambda: model, get_documented_bookings)


def simulate_demo_days(room_count: int, seed: int, *, training_case_count: int) -> tuple[dict[str, Chart], datetime]:
    """Simulate enough whole days for `training_case_count`. Return the charts and the last day's playback start."""
    weekdays_before = math.ceil(training_case_count / (_CASES_PER_ROOM_DAY * room_count)) + 1
    day = date.fromisoformat(str(np.busday_offset(FIRST_DAY, weekdays_before)))
    site = SITES["main"]
    default_start_time = site.to_timestamp(day, DEMO_START_TIME)
    # Include the stop events of cases that run past their working day.
    until = to_utc_datetime(default_start_time + DAY)
    record_stream = simulate(sys.maxsize - 1, seed, rooms=room_count)
    charts = build_charts(takewhile(lambda record: record.documented_at < until, record_stream))
    return charts, to_utc_datetime(default_start_time)


def _train_demo_model(history: History, start: float, seed: int, on_progress: ProgressCallback) -> Model:
    # Exclude the played day, and the previous day, on which the board measures accuracy.
    training_cases = [case for case in history.cases if case.stop < start - 1.5 * DAY][-_MAX_TRAINING_CASES:]
    if len(training_cases) < MIN_TRAINING_CASES:
        raise OrcastError(
            f"only {len(training_cases)} cases come before the day to play, too few to train on; give --model"
        )
    on_progress(f"Training a small model on {len(training_cases):,} earlier cases, which takes under a minute")
    return train_model(replace(history, cases=training_cases), preset="quick", seed=seed)


def serve_demo_board(
    day: DemoDay,
    server: BoardServer,
    *,
    speed: float,
    paused: bool,
    on_progress: ProgressCallback,
    on_output: ProgressCallback,
) -> None:
    """Serve the board until it is stopped. `on_output` receives its URL and the alerts."""
    playback = day.playback
    day_history = InMemoryDayHistory(day.sites)

    def submit_entry(entry: RoomAction | EventRecord | StaffInput) -> None:
        playback.submit_input(entry)
        if isinstance(entry, RoomAction):
            day_history.add_messages([entry])

    board = Board(day.sites, submit_entry, clock="stream", playback=PlaybackState(speed=speed, paused=paused))
    board.day_log_loader = day_history.get_day_logs
    board.planner = day.planner
    board.history_loader = lambda first_day, last_day: day.past_charts
    initial_messages = playback.advance_to(day.start_time)
    day_history.add_messages(_exclude_staff_advice(initial_messages))
    for message in initial_messages:
        board.apply_message(message)
    for channel in board.channels.values():
        print_alerts(channel.state.list_open_alerts(), day.sites, on_output)

    def run_playback() -> None:
        last_frame_time = time.monotonic()
        while board.playback and not board.is_closing:
            time.sleep(_FRAME_INTERVAL_SECONDS)
            # Cap the step, so that an overloaded machine slows playback and skips nothing.
            wall_seconds = min(time.monotonic() - last_frame_time, 1.0)
            last_frame_time = time.monotonic()
            simulated_seconds = 0.0 if board.playback.paused else wall_seconds * board.playback.speed
            until = min(playback.now + simulated_seconds, playback.end)
            if playback.now < until == playback.end:
                board.playback = board.playback.model_copy(update={"ended": True})
                on_progress("The day's last case has ended. The board stays up until Ctrl-C.")
            messages = playback.advance_to(until)
            day_history.add_messages(_exclude_staff_advice(messages))
            print_alerts(messages, day.sites, on_output)
            for update in (*messages, playback.now):
                board.enqueue_message(update)

    on_output(f"The board is at {server.url} (Ctrl-C stops it)")
    server.run(board, run_playback)
