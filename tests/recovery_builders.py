"""Adds recovery-room times to synthetic records."""

import math
from datetime import timedelta

from orcast.schemas.records import EventRecord


def add_recovery_stays(records, rng, median_minutes=70):
    """Yield `records`, and a stay that begins two minutes after each `anaesthesia_stop`."""
    admitted_case_ids = set()
    for record in records:
        yield record
        if record.kind == "event" and record.name == "anaesthesia_stop" and record.case_id not in admitted_case_ids:
            admitted_case_ids.add(record.case_id)
            in_time = record.occurred_at + timedelta(minutes=2)
            out_time = in_time + timedelta(minutes=round(rng.lognormvariate(math.log(median_minutes), 0.4)))
            for name, time in (("recovery_in", in_time), ("recovery_out", out_time)):
                yield EventRecord(case_id=record.case_id, name=name, occurred_at=time, documented_at=time)
