from collections import Counter

from orcast.charts.history import assign_fold
from tests.builders import make_booking
from tests.models.builders import build_history, generate_unbooked_cases


def test_exclude_latest_also_removes_earlier_cases_of_held_out_patients():
    bookings = [make_booking(case_id=f"0-{index}", patient_key="same") for index in (0, 39)]
    history = build_history([*generate_unbooked_cases(40), *bookings])

    training = history.exclude_latest(0.25)

    assert [case.chart.case_id for case in training.cases] == [f"0-{index}" for index in range(1, 30)]


def test_assign_fold_distributes_patients_evenly():
    fold_sizes = Counter(assign_fold(f"patient {index}", 4, seed=3) for index in range(4000))

    assert sorted(fold_sizes) == [0, 1, 2, 3]
    assert min(fold_sizes.values()) > 900
