"""Runs the processors and the board on the wall clock in memory, with lists for Kafka and dicts for Redis."""

import copy
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from orcast.board.board import Board
from orcast.charts.chart import build_charts
from orcast.common.errors import OrcastError
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.engine.multi_site import MultiSiteEngine
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.schemas.control import Watermark
from orcast.schemas.rooms import RoomAction
from orcast.schemas.wire.avro import decode_message
from orcast.simulator.replay import replay_cases
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.processors.published_alerts import build_alert_key
from orcast.streams.processors.sites import SiteProcessor
from orcast.streams.state import Checkpoint
from tests.streams.helpers import make_router

PARTITION_COUNT = 2


class SimulatedCrashError(Exception):
    """The worker crashed after sending some of a commit's outputs, and before storing its state."""


@dataclass
class StoredState:
    """The stored state of one partition of one processor."""

    checkpoint: str | None = None
    entries: dict = field(default_factory=dict)


class InMemoryDeployment:
    """A worker, a board and an alert subscriber. `commit_at` commits every partition at a given wall time."""

    def __init__(self, model, sites, now):
        self.now = now
        self.context = ProcessorContext(
            model, sites, "wall", make_router(PARTITION_COUNT), get_wall_time=lambda: self.now
        )
        self.topics = defaultdict(list)  # (message, bytes) pairs, by topic and partition
        self.redis = defaultdict(StoredState)
        self.rejections = []
        self.pending_crash = None  # a processor name, and the fraction of its next outputs that are sent
        self._processors = {}
        self.restart_board()

    def send(self, *messages, partition=None):
        for message in messages:
            encoded_record = self.context.router.build_record(message)
            self._append_record(encoded_record if partition is None else encoded_record._replace(partition=partition))

    def read_messages(self, topic):
        return [message for partition in range(PARTITION_COUNT) for message, _ in self.topics[topic, partition]]

    def restart_worker(self):
        self._processors = {}

    def reset_redis(self, snapshot=None):
        """Empty the state store, or restore `snapshot`, a result of `snapshot_redis`."""
        self.redis = snapshot or defaultdict(StoredState)
        self.restart_worker()

    def snapshot_redis(self):
        return copy.deepcopy(self.redis)

    def restart_board(self):
        self.board = Board(self.context.sites, self.send, wall_clock=lambda: self.now)
        self._board_offsets = defaultdict(int)

    def get_board_state(self, site="main"):
        """Apply all unread messages to the board, and return its state for `site`."""
        for topic_partition in [
            (topic, partition) for topic in ("alerts", "updates", "rooms") for partition in range(PARTITION_COUNT)
        ]:
            for message, _ in self.topics[topic_partition][self._board_offsets[topic_partition] :]:
                self.board.apply_message(message.as_of.timestamp() if isinstance(message, Watermark) else message)
            self._board_offsets[topic_partition] = len(self.topics[topic_partition])
        return self.board.channels[site].state

    def get_board_status(self, site="main"):
        self.get_board_state(site)
        return self.board.get_status(self.board.channels[site])

    def list_subscriber_alerts(self):
        return find_subscriber_open_alerts(self.read_messages("alerts"))

    def commit_at(self, now):
        self.now = now
        try:
            # Forwarding is immediate in production, so every partition reads before any advances its clock.
            self.commit_without_clock()
            for processor_type in (CaseProcessor, SiteProcessor):
                for partition in range(PARTITION_COUNT):
                    self._commit_partition(processor_type, partition, now)
        except SimulatedCrashError:
            self.restart_worker()

    def commit_without_clock(self):
        """Read the inputs without advancing the clock, as a lagging worker does."""
        for partition in range(PARTITION_COUNT):
            self._commit_partition(CaseProcessor, partition, None)

    def run_until(self, until):
        """Commit just after the start of each minute up to `until`."""
        while (tick := (self.now // MINUTE + 1) * MINUTE) <= until:
            self.commit_at(tick + 0.5)

    def _append_record(self, encoded_record):
        self.topics[encoded_record.topic, encoded_record.partition].append(
            (decode_message(encoded_record.value), encoded_record.value)
        )

    def _restore_processor(self, processor_type, partition):
        stored_state = self.redis[processor_type.name, partition]
        initial_checkpoint = processor_type.build_initial_checkpoint(self.context)
        processor = processor_type(
            self.context,
            partition,
            Checkpoint.model_validate_json(stored_state.checkpoint or initial_checkpoint.model_dump_json()),
        )
        for state_key, fields in sorted(stored_state.entries.items()):
            processor.restore_entry(state_key, dict(fields))
        for topic in processor.reconciled_topics:
            processor.restore_published(self.read_messages(topic))
        return processor

    def _commit_partition(self, processor_type, partition, wall_time):
        if (processor_type, partition) not in self._processors:
            self._processors[processor_type, partition] = self._restore_processor(processor_type, partition)
        processor = self._processors[processor_type, partition]
        offsets = processor.checkpoint.offsets
        for topic in processor_type.input_topics:
            for message, data in self.topics[topic, partition][offsets[topic] :]:
                offsets[topic] += 1
                try:
                    processor.process_message(topic, message, data)
                except OrcastError as error:
                    self.rejections.append(str(error))
        has_more_work = True
        while has_more_work:
            if processor.has_deferred_work:
                processor.run_deferred_slice()
            has_more_work = processor.advance_clock(wall_time) or processor.has_deferred_work
            pending = processor.take_pending()
            self._send_outputs(
                processor_type.name, pending.outputs + pending.watermarks, can_crash=bool(pending.outputs)
            )
            self._write_state(self.redis[processor_type.name, partition], processor.checkpoint, pending.changes)

    def _send_outputs(self, processor_name, encoded_records, can_crash):
        should_crash = can_crash and self.pending_crash and self.pending_crash[0] == processor_name
        for encoded_record in (
            encoded_records[: round(len(encoded_records) * self.pending_crash[1])] if should_crash else encoded_records
        ):
            self._append_record(encoded_record)
        if should_crash:
            self.pending_crash = None
            raise SimulatedCrashError

    def _write_state(self, stored_state, checkpoint, changes):
        stored_state.checkpoint = checkpoint.model_dump_json()
        for state_key in changes.deleted_keys:
            stored_state.entries.pop(state_key, None)
        for state_key, fields in changes.fields.items():
            stored_state.entries.setdefault(state_key, {}).update(fields)


class ReplayOracle:
    """The expected state: a replay of the records, and of any room actions given to `engines`."""

    def __init__(self, records, model, sites, until):
        case_outputs = replay_cases(build_charts(records).values(), model, sites, every_minutes=1, until=until)
        self._updates = [update for case_output in case_outputs for update in case_output.updates][::-1]
        self.engines = MultiSiteEngine(sites, model.habits, advisor_factory=ReassignmentAdvisor)
        self.rooms = {}

    def advance_to(self, until):
        while self._updates and self._updates[-1].as_of.timestamp() <= until:
            self.engines.accept_messages([self._updates.pop()])
        self.rooms |= {(room.site, room.room): room for room in self.engines.advance_to(until).rooms}


def find_subscriber_open_alerts(alerts):
    """Return the alerts that are open for a subscriber that handles each id once and never reopens a cleared id."""
    open_by_id = {}
    seen_ids = set()
    for alert in alerts:
        if alert.state == "raised" and alert.id not in seen_ids:
            open_by_id[alert.id] = alert
        elif alert.state == "cleared":
            open_by_id.pop(alert.id, None)
        seen_ids.add(alert.id)
    return list(open_by_id.values())


def find_site_differences(name, oracle, board_alerts, subscriber_alerts, board_rooms):
    mismatches = []
    expected = Counter(map(build_alert_key, oracle.engines[name].open_alerts))
    for consumer_name, alerts in (("board", board_alerts), ("subscriber", subscriber_alerts)):
        actual = Counter(map(build_alert_key, alerts))
        if actual != expected:
            mismatches.append((consumer_name, (actual - expected) + (expected - actual)))
    actual_rooms = {room.room: _get_comparable_fields(room) for room in board_rooms if room.cases or room.stranded}
    rooms = (room for (site, _), room in oracle.rooms.items() if site == name)
    expected_rooms = {room.room: _get_comparable_fields(room) for room in rooms if room.cases or room.stranded}
    return mismatches + [
        (room, actual_rooms.get(room), expected_rooms.get(room))
        for room in actual_rooms | expected_rooms
        if _is_room_different(room, actual_rooms, expected_rooms)
    ]


def find_differences(deployment, oracle):
    """List the differences of the board's rooms and alerts, and the subscriber's alerts, from `oracle`."""
    mismatches = []
    for name in deployment.context.sites:
        state = deployment.get_board_state(name)
        subscriber_alerts = [alert for alert in deployment.list_subscriber_alerts() if alert.site == name]
        mismatches += find_site_differences(
            name, oracle, state.list_open_alerts(), subscriber_alerts, state.list_rooms()
        )
        running_case_ids = {case_id for case_id, case in state.cases.items() if case.update.state == "running"}
        if mismatched_ids := running_case_ids ^ {
            case.case_id for case in oracle.engines[name].cases if case.state == "running"
        }:
            mismatches.append(("running", mismatched_ids))
    return mismatches


def _get_comparable_fields(room):
    cases = [(case.case_id, case.state) for case in room.cases]
    relief = [(overrun.shift_end, overrun.relieved) for overrun in room.overruns]
    return (room.as_of, room.state, room.closed, cases, room.stranded, relief), room.remaining_quantiles


def _is_room_different(room, actual_rooms, expected_rooms):
    if room not in actual_rooms or room not in expected_rooms or actual_rooms[room][0] != expected_rooms[room][0]:
        return True
    return any(
        abs(actual_value - expected_value) > 0.05
        for actual_value, expected_value in zip(actual_rooms[room][1], expected_rooms[room][1], strict=True)
    )


class FaultInjectionScenario:
    """Sends records with seeded faults, and compares with a replay at each minute when no message is delayed."""

    def __init__(self, records, model, sites, start, until, seed):
        self.deployment = InMemoryDeployment(model, sites, start)
        self.faults = []
        self.comparison_count = 0
        self._random = random.Random(seed)
        self._oracle = ReplayOracle(records, model, sites, until)
        self._unsent_records = sorted(records, key=lambda record: record.documented_at, reverse=True)
        self._delayed_messages = []  # (arrival time, record or room action) pairs
        self._until = until
        self._delay = (0.0, 0.0)  # the fraction of records that are delayed, and the end of the delay
        self._outage_end = 0.0
        self._inconsistent_until = 0.0
        self._redis_snapshot = None
        self._actions = set()

    def run(self):
        tick = self.deployment.now
        while (tick := tick + MINUTE) <= self._until:
            self._inject_faults(tick - 40)
            for timestamp in (tick - 30, tick + 0.5):
                self._deliver_due_messages(timestamp)
                self._commit_if_up(timestamp)
            self._oracle.advance_to(tick)
            if self._delayed_messages:
                self._inconsistent_until = max(self._inconsistent_until, tick + 1)
            elif tick > self._inconsistent_until:
                self._assert_matches_replay(tick)

    def _commit_if_up(self, timestamp):
        deployment = self.deployment
        if timestamp > self._outage_end:
            may_crash = deployment.pending_crash is not None
            deployment.commit_at(timestamp)
            if may_crash:
                self._inconsistent_until = max(self._inconsistent_until, timestamp + 30)

    def _assert_matches_replay(self, tick):
        self.comparison_count += 1
        mismatches = find_differences(self.deployment, self._oracle)
        assert not mismatches, f"at {to_utc_datetime(tick)}, after {self.faults[-4:]}: {mismatches}"
        actions = {
            action for name in self.deployment.context.sites for action in self.deployment.get_board_state(name).actions
        }
        assert actions == self._actions

    def _deliver_due_messages(self, timestamp):
        delayed_fraction, delayed_until = self._delay
        while self._unsent_records and self._unsent_records[-1].documented_at.timestamp() <= timestamp:
            is_delayed = timestamp < delayed_until and self._random.random() < delayed_fraction
            arrival_time = delayed_until + self._random.uniform(0, 3 * MINUTE) if is_delayed else timestamp
            self._delayed_messages.append((arrival_time, self._unsent_records.pop()))
        due_messages = [message for arrival_time, message in self._delayed_messages if arrival_time <= timestamp]
        self._delayed_messages = [
            (arrival_time, message) for arrival_time, message in self._delayed_messages if arrival_time > timestamp
        ]
        self._random.shuffle(due_messages)
        for message in due_messages + due_messages[:1]:
            is_misrouted = not isinstance(message, RoomAction) and self._random.random() < 0.1
            self.deployment.send(message, partition=0 if is_misrouted else None)

    def _inject_faults(self, now):
        rng = self._random
        if rng.random() < 0.12:
            self._submit_room_action(now)
        if rng.random() > 0.07:
            return
        deployment = self.deployment
        fault = rng.choice(["late", "late", "feed", "restart", "outage", "crash", "crash", "redis", "old", "board"])
        minutes = rng.choice([1.5, 4, 12, 45])
        self.faults.append((fault, f"{to_utc_datetime(now):%H:%M}", minutes))
        if fault in ("late", "feed") and not self._delayed_messages:
            self._delay = (1.0 if fault == "feed" else 0.3, now + minutes * MINUTE)
        elif fault == "restart":
            deployment.restart_worker()
        elif fault == "outage":
            deployment.restart_worker()
            self._outage_end = now + minutes * MINUTE
            self._inconsistent_until = self._outage_end
        elif fault == "crash":
            deployment.pending_crash = (rng.choice(["cases", "sites"]), rng.choice([0.5, 1]))
        elif fault == "redis":
            deployment.reset_redis()
        elif fault == "old":
            snapshot = self._redis_snapshot
            self._redis_snapshot = deployment.snapshot_redis()
            deployment.reset_redis(snapshot)
        elif fault == "board":
            deployment.restart_board()

    def _submit_room_action(self, now):
        """Submit a coordinator's action for an active room. Some are delayed by minutes."""
        rng = self._random
        rooms = [room for _, room in sorted(self._oracle.rooms.items()) if room.overruns or room.closed]
        if not rooms:
            return
        room = rng.choice(rooms)
        overruns = [overrun for overrun in room.overruns if overrun.shift_end.timestamp() < now + 3 * HOUR]
        if room.closed or not overruns or rng.random() < 0.1:
            details = {"action": "reopened" if room.closed else "closed"}
        else:
            selected_overrun = rng.choice(overruns)
            details = {
                "action": "unrelieved" if selected_overrun.relieved else "relieved",
                "shift_end": selected_overrun.shift_end,
            }
        room_action = RoomAction(site=room.site, room=room.room, as_of=to_utc_datetime(now), **details)
        self._actions.add(room_action)
        self._oracle.engines.accept_messages([room_action])
        self._delayed_messages.append((now + rng.choice([0, 0, 0, 3 * MINUTE]), room_action))
