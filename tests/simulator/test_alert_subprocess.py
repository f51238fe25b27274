"""Alerts computed in a subprocess."""

from itertools import groupby
from operator import attrgetter

from orcast.engine.cases.batch import CaseOutputs
from orcast.engine.cases.compact_updates import CompactUpdate
from orcast.models.rooms.room_model import RoomModel
from orcast.simulator.alert_subprocess import compute_alerts_in_subprocess
from orcast.simulator.replay import replay_sites
from tests.site_builders import (
    SITE,
    make_afternoon_updates,
    make_finished_update,
    parse_local_time,
)


def test_subprocess_alerts_equal_in_process_alerts():
    updates = [
        *make_afternoon_updates(["OR 4", "OR 5"], "13:59"),
        make_finished_update("a0", parse_local_time("12:00"), parse_local_time("13:59:20")),
    ]
    updates.sort(key=attrgetter("as_of"))
    compact_updates = [CompactUpdate(update.as_of.timestamp(), update.case_id, update) for update in updates]
    groups = [[], *(list(group) for _, group in groupby(compact_updates, attrgetter("timestamp")))]
    batches = [CaseOutputs(compact_updates=group) for group in groups]
    arguments = (RoomModel(), {"main": SITE})
    options = {"every_minutes": 1, "until": parse_local_time("23:00")}
    expected = [alert for outputs in replay_sites(batches, *arguments, **options) for alert in outputs.alerts]

    actual = [
        alert for outputs in compute_alerts_in_subprocess(batches, *arguments, **options) for alert in outputs.alerts
    ]

    assert len(expected) > 4
    assert actual == expected
