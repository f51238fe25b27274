"""A schedule that reuses its parent's simulated cases equals one simulated from nothing."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.optimization.moves import Move, apply_move
from orcast.optimization.problem import SiteSchedule
from tests.optimization.builders import DAY_START, make_problem, make_room_bookings

ROOMS = [f"OR {index}" for index in range(6)]


@settings(max_examples=20)
@given(st.randoms(use_true_random=False))
def test_reused_simulation_equals_a_new_one(random):
    updates = [
        update.model_copy(update={"surgeon": f"surgeon {random.randrange(8)}"})
        for room in ROOMS
        for update in make_room_bookings(room, *random.choices([45, 90, 150], k=3))
    ]
    schedule = make_problem(updates).build_site_schedule()
    for update in random.sample(updates, 3):
        schedule.compute_queue_overtime(ROOMS)
        target = random.choice([room for room in ROOMS if room != update.room])
        schedule = apply_move(schedule, Move(update.case_id, target), DAY_START)

    expected = SiteSchedule(
        schedule.site, schedule.simulator, DAY_START, schedule.rooms.values(), schedule.service_rules
    )

    for update in updates:
        np.testing.assert_array_equal(
            schedule.simulate_case(update.case_id).end_times, expected.simulate_case(update.case_id).end_times
        )
