"""The worker's staff advice equals replay's, through restarts and the loss of its state."""

import pytest

from orcast.charts.chart import build_charts
from orcast.common.time import to_utc_datetime
from orcast.schemas.staff import Roster, Shift, StaffAction
from orcast.simulator.replay import replay_cases, replay_sites
from orcast.simulator.site_replay import StaffReplay
from tests.builders import SITES, make_booking, make_event, to_timestamp
from tests.streams.in_memory import InMemoryDeployment


def to_datetime(minutes):
    return to_utc_datetime(to_timestamp(minutes))


ROSTER = Roster(
    site="main",
    as_of=to_datetime(-5),
    day="2027-03-02",
    shifts=[
        Shift(staff_id=name, start=to_datetime(start), end=to_datetime(end))
        for name, start, end in (("a", -300, 10), ("b", -300, 20), ("c", 5, 500), ("d", 15, 400))
    ],
)
RECORDS = [
    record
    for room in ("OR 1", "OR 2")
    for record in (
        make_booking(-4, room, room=room, scheduled_start=to_datetime(0), scheduled_minutes=300),
        make_event("anaesthesia_start", 0, case_id=room),
    )
]


def run_deployment(model, until_minutes, inject_fault=lambda deployment: None):
    deployment = InMemoryDeployment(model, SITES, to_timestamp(-6))
    deployment.send(ROSTER, *RECORDS)
    for minutes in (*range(3, until_minutes, 8), until_minutes):
        deployment.run_until(to_timestamp(minutes))
        inject_fault(deployment)
    return deployment


def get_board_assignments(deployment):
    deployment.get_board_state()
    return deployment.board.channels["main"].staff.advice.assignments


@pytest.mark.parametrize("inject_fault", [InMemoryDeployment.restart_worker, InMemoryDeployment.reset_redis])
def test_assignments_equal_replay(model, inject_fault):
    options = {"every_minutes": 1, "until": to_timestamp(30)}
    batches = replay_cases(build_charts(RECORDS).values(), model, SITES, **options)
    *_, last_outputs = replay_sites(batches, model.habits, SITES, staff=StaffReplay([ROSTER]), **options)

    assignments = get_board_assignments(run_deployment(model, 30, inject_fault))

    assert {assignment.staff_id for assignment in assignments} == {"c", "d"}
    assert [item.model_copy(update={"end": to_datetime(30)}) for item in assignments] == last_outputs.assignments


def test_entry_takes_effect_at_the_next_tick(model):
    deployment = run_deployment(model, 6)
    deployment.commit_at(to_timestamp(6) + 20)

    deployment.send(StaffAction(site="main", as_of=to_datetime(6.1), action="sick", staff_id="a"))
    deployment.restart_worker()
    deployment.run_until(to_timestamp(7))

    assert {assignment.staff_id for assignment in get_board_assignments(deployment)} == {"b", "c"}
