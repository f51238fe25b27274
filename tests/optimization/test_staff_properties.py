"""Properties of the assignments on random days."""

from collections import defaultdict
from itertools import combinations
from random import Random

import pytest

from orcast.common.time import MINUTE
from orcast.schemas.forecasts import CaseUpdate
from tests.optimization.staff_builders import make_case_updates, make_entry, make_roster, make_shift, make_staff_engine
from tests.site_builders import SITE, parse_local_time

SERVICES = ("General", "Cardiac")
DAY_END = parse_local_time("23:00")
SEEDS = range(4)


def generate_day(seed, *, has_constraints):
    """Return a roster, and the updates of five rooms. Without constraints, there is a person for every room."""
    rng = Random(seed)
    shifts = []
    for index in range(7):
        fields = {}
        if has_constraints:
            fields = {
                "role": rng.choice([None, "attending", "attending", "crna", "resident", "resident"]),
                "services": rng.choice([[], [], ["general"], ["cardiac"]]),
            }
        start = "07:00" if index < 5 else "14:10"
        shifts.append(make_shift(f"p{index}", f"{rng.randint(15, 18)}:{rng.choice(['00', '20'])}", start, **fields))
    updates = []
    for room in range(5):
        start = parse_local_time("12:00")
        for index in range(rng.randint(1, 3)):
            stop = start + rng.randint(30, 140) * MINUTE
            updates += make_case_updates(f"{room}-{index}", f"OR {room}", start, stop, service=rng.choice(SERVICES))
            start = stop + rng.randint(5, 40) * MINUTE
    return make_roster(*shifts), updates


def run_day(messages, until=DAY_END):
    engine = make_staff_engine(messages)
    engine.is_staff_only = True
    return engine.advance_to(until).assignments + engine.list_open_assignments(until)


def list_finished_cases(updates):
    return [update for update in updates if update.state == "finished"]


def overlaps_case(assignment, case):
    return assignment.room == case.room and assignment.start < case.ended_at and case.started_at < assignment.end


@pytest.fixture(scope="module", params=SEEDS)
def constrained_day(request):
    roster, updates = generate_day(request.param, has_constraints=True)
    return {shift.staff_id: shift for shift in roster.shifts}, updates, run_day([roster, *updates])


@pytest.mark.parametrize("seed", SEEDS)
def test_every_case_is_covered(seed):
    roster, updates = generate_day(seed, has_constraints=False)

    assignments = run_day([roster, *updates])

    for case in list_finished_cases(updates):
        periods = [
            (max(item.start, case.started_at), min(item.end, case.ended_at))
            for item in assignments
            if overlaps_case(item, case)
        ]
        covered_seconds = sum((end - start).total_seconds() for start, end in periods)
        assert covered_seconds == (case.ended_at - case.started_at).total_seconds()


def test_nobody_is_in_two_places(constrained_day):
    _, _, assignments = constrained_day

    for first, second in combinations(assignments, 2):
        if first.start < second.end and second.start < first.end:
            assert first.room != second.room
            assert first.staff_id not in (second.staff_id, second.supervisor_id)
            assert second.staff_id != first.supervisor_id


def test_nobody_works_outside_their_services_or_before_their_shift(constrained_day):
    shifts, updates, assignments = constrained_day

    assert assignments
    for assignment in assignments:
        for shift in (shifts[name] for name in (assignment.staff_id, assignment.supervisor_id) if name):
            services = {
                case.service.lower() for case in list_finished_cases(updates) if overlaps_case(assignment, case)
            }
            assert shift.start <= assignment.start
            assert not shift.services or services <= set(shift.services)


def test_supervision_ratios_hold(constrained_day):
    shifts, _, assignments = constrained_day

    for time in {assignment.start for assignment in assignments}:
        ratios_by_supervisor = defaultdict(list)
        for item in (item for item in assignments if item.start <= time < item.end):
            if ratio := SITE.staffing.find_role(shifts[item.staff_id].role).supervision_ratio:
                assert shifts[item.supervisor_id].role == "attending"
                ratios_by_supervisor[item.supervisor_id].append(ratio)
        assert all(len(ratios) <= min(ratios) for ratios in ratios_by_supervisor.values())


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_assignments_do_not_depend_on_later_records(seed):
    roster, updates = generate_day(seed, has_constraints=True)
    until = parse_local_time("15:10")
    earlier_updates = [update for update in updates if update.as_of.timestamp() <= until]

    assert run_day([roster, *earlier_updates], until) == run_day([roster, *updates], until)


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_restarts_and_arrival_order_change_nothing(seed):
    roster, updates = generate_day(seed, has_constraints=bool(seed))
    entries = [make_entry("accept", "14:20", "p6", room="OR 1"), make_entry("sick", "13:00", "p2")]
    messages = [roster, *updates, *entries]
    duplicates = [message for message in messages if not isinstance(message, CaseUpdate)]
    engine = make_staff_engine(Random(seed).sample(messages + duplicates, len(messages) + len(duplicates)))

    assignments = []
    for timestamp in [*range(int(parse_local_time("12:07")), int(parse_local_time("18:00")), 2_300), DAY_END]:
        assignments += engine.advance_to(timestamp).assignments
        engine = make_staff_engine([], snapshot=engine.create_snapshot())

    assert assignments == run_day(messages)
