"""Writes synthetic input files for the importers."""

import random
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orcast.simulator.hospital.scheduling import simulate
from tests.connectors.hl7_messages import encode_feed
from tests.streams.harness import SETTINGS

HEADINGS = "index,Encounter ID,Date,OR Suite,Service,CPT Code,CPT Description,Booked Time (min),OR Schedule"
HEADINGS += ",Wheels In,Start Time,End Time,Wheels Out\n"
CLOCK_LABELS = [f"{(minute // 60 - 1) % 12 + 1:02}:{minute % 60:02} {'AP'[minute >= 720]}M" for minute in range(1440)]


def write_cases_table(directory, row_count):
    """Write `row_count` cases over ten years, so that few timestamps repeat."""
    generator = random.Random(0)
    days = [f"{date(2015, 1, 1) + timedelta(days=day):%m/%d/%y}" for day in range(3650)]
    with (directory / "export.csv").open("w") as file:
        file.write(HEADINGS)
        for row in range(row_count):
            day, code, minute = (
                days[row * len(days) // row_count],
                generator.randrange(2000),
                generator.randrange(420, 1000),
            )
            times = [
                f"{day} {CLOCK_LABELS[(minute := minute + generator.randint(1, max_minutes))]}"
                for max_minutes in (1, 40, 40, 240, 30)
            ]
            booking = (
                f'{generator.randrange(60)},Service {code % 20},{code},"Repair, kind {code}",{15 * (code % 16 + 2)}'
            )
            file.write(f"{row},{10_000 + row},{day},{booking},{','.join(times)}\n")


def write_messages(directory, case_count):
    messages, settings = encode_feed(simulate(case_count, 14))
    (directory / "feed.hl7").write_text("".join(messages), newline="")
    (directory / "hl7.toml").write_text(SETTINGS + settings)
    return messages


def write_vitaldb(directory, case_count):
    """Write `case_count` two-hour cases with two tracks each."""
    rows = (f"{case},{case},Repair {case % 50},0,900,6000,7200\n" for case in range(case_count))
    (directory / "cases.csv").write_text("caseid,subjectid,opname,anestart,opstart,opend,aneend\n" + "".join(rows))
    case, minute = np.divmod(np.arange(case_count * 120), 120)
    tracks = {name: np.random.default_rng(0).uniform(40, 90, len(case)) for name in ("BIS/BIS", "Solar8000/HR")}
    pq.write_table(pa.table({"caseid": case, "seconds": 60 * minute, **tracks}), directory / "tracks.parquet")
