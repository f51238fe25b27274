"""Generates load: many rooms, each with a running case whose monitor sends one frame a second."""

import math
import random
import tempfile
from contextlib import closing, contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path

import psutil
from confluent_kafka import Producer
from fastavro import schemaless_writer

from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.schemas.control import Watermark
from orcast.schemas.records import EventRecord, VitalsRecord
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.backends.kafka.admin import ensure_topics
from orcast.streams.topics import INPUT_TOPICS
from tests.streams.harness import Deployment

ROOMS_PER_SITE = 50
CASE_MINUTES = 150
FRAME_SECONDS = 5


@contextmanager
def create_deployment(model=None):
    with tempfile.TemporaryDirectory() as directory, closing(Deployment(Path(directory), model)) as deployment:
        yield deployment


class LoadGenerator:
    """Generates `case_count` cases whose elapsed times at `now` are spread around `elapsed_minutes`."""

    def __init__(self, deployment, case_count, now, elapsed_minutes):
        self.deployment = deployment
        self.topics = ensure_topics(deployment.connection)
        self.now = now
        # librdkafka, because kafka-python would compete with the worker for a core.
        self._producer = Producer({"bootstrap.servers": deployment.connection.kafka, "queue.buffering.max.messages": 0})
        self._random = random.Random(0)
        samples = list(simulate(40, 1))
        self._frames = [record.values for record in samples if record.kind == "vitals"]
        self._bookings = [record for record in samples if record.kind == "case" and not record.cancelled]
        spread = min(elapsed_minutes / 2, 60 if elapsed_minutes <= 120 else 15)
        self.start_times = {}
        for index in range(case_count):
            relative_offset = 2 * index / case_count - 1  # from -1 to 1
            self.start_times[f"c{index}"] = now - (elapsed_minutes + spread * relative_offset) * MINUTE
        site = deployment.settings_path.read_text()
        sites = range(math.ceil(case_count / ROOMS_PER_SITE))
        deployment.settings_path.write_text("".join(site.replace("main", f"site{index}") for index in sites))

    def generate_history(self):
        """Yield each case's booking, start event and one frame for each past minute."""
        for index, (case_id, start) in enumerate(self.start_times.items()):
            location_fields = {
                "site": f"site{index // ROOMS_PER_SITE}",
                "room": f"OR {index}",
                "scheduled_start": to_utc_datetime(start),
            }
            booking = self._bookings[index % len(self._bookings)]
            yield booking.model_copy(
                update={"case_id": case_id, "documented_at": to_utc_datetime(start - MINUTE), **location_fields}
            )
            yield self.make_event(case_id, "anaesthesia_start", start)
            yield from (
                self.make_frame(case_id, timestamp) for timestamp in range(int(start) + 1, int(self.now), int(MINUTE))
            )

    def make_event(self, case_id, name, timestamp):
        return EventRecord(
            case_id=case_id, name=name, occurred_at=to_utc_datetime(timestamp), documented_at=to_utc_datetime(timestamp)
        )

    def make_frame(self, case_id, timestamp):
        values = self._random.choice(self._frames)
        return VitalsRecord(
            case_id=case_id,
            values=values,
            occurred_at=to_utc_datetime(timestamp),
            documented_at=to_utc_datetime(timestamp),
        )

    def encode_records(self, records):
        return [self.topics.build_record(record) for record in records]

    def encode_frames(self, timestamp):
        return self.encode_records(self.make_frame(case_id, timestamp) for case_id in self.start_times)

    def encode_watermarks(self, timestamp):
        return [
            producer_record
            for topic in INPUT_TOPICS
            for producer_record in self.topics.build_broadcast_records(
                topic, Watermark(as_of=to_utc_datetime(timestamp))
            )
        ]

    def send_records(self, producer_records, wait=True):
        for topic, partition, key, value in producer_records:
            self._producer.produce(self.deployment.connection.get_topic_name(topic), value, key, partition)
        self._producer.poll(0)
        if wait:
            assert self._producer.flush(120) == 0


class BacklogGenerator:
    """Generates days of back-to-back cases that end at `now`, with one frame every five seconds.

    Kafka timestamps every message with its send time, so the worker cannot skip the older days by timestamp.
    """

    def __init__(self, deployment, room_count, day_count, now):
        self._load = LoadGenerator(deployment, room_count, now, elapsed_minutes=CASE_MINUTES / 2)
        self._day_count = day_count
        self.running_case_by_room = {
            f"OR {index}": f"{case_id}-0" for index, case_id in enumerate(self._load.start_times)
        }

    def send_backlog(self):
        """Send the backlog and return its message count."""
        load = self._load
        bookings = [record for record in load.generate_history() if record.kind == "case"]
        message_count = 0
        for cases_ago in reversed(range(round(self._day_count * DAY / (CASE_MINUTES * MINUTE)))):
            for booking in bookings:
                start = load.start_times[booking.case_id] - cases_ago * CASE_MINUTES * MINUTE
                producer_records = self._encode_case(
                    booking, f"{booking.case_id}-{cases_ago}", start, has_ended=cases_ago > 0
                )
                load.send_records(producer_records, wait=False)
                message_count += len(producer_records)
            load.send_records([])
        return message_count

    def _encode_case(self, booking, case_id, start, has_ended):
        load = self._load
        stop = start + (CASE_MINUTES - 1) * MINUTE if has_ended else load.now
        times = {"documented_at": to_utc_datetime(start - MINUTE), "scheduled_start": to_utc_datetime(start)}
        records = [booking.model_copy(update={"case_id": case_id, **times})]
        records.append(load.make_event(case_id, "anaesthesia_start", start))
        if has_ended:
            records.append(load.make_event(case_id, "anaesthesia_stop", stop))
        return load.encode_records(records) + self._encode_frames(
            case_id, range(int(start) + 1, int(stop), FRAME_SECONDS)
        )

    def _encode_frames(self, case_id, timestamps):
        """Encode one frame and substitute each of `timestamps`, since encoding millions would take minutes."""
        producer_record = self._load.topics.build_record(self._load.make_frame(case_id, timestamps[0]))
        segments = producer_record.value.split(_encode_avro_timestamp(timestamps[0]))
        return [
            producer_record._replace(value=_encode_avro_timestamp(timestamp).join(segments)) for timestamp in timestamps
        ]


@cache
def _encode_avro_timestamp(seconds):
    buffer = BytesIO()
    schemaless_writer(buffer, "long", seconds * 1_000_000)
    return buffer.getvalue()


def get_cpu_seconds(process):
    """Return the CPU time of `process` and of its running children."""
    parent = psutil.Process(process.pid)
    return sum(sum(member.cpu_times()[:2]) for member in (parent, *parent.children(recursive=True)))


def get_resident_mib(process):
    return psutil.Process(process.pid).memory_info().rss / 2**20
