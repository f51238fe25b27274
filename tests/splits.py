"""The train/test split shared by tests and benchmarks."""

from orcast.charts.history import assign_fold


def split_by_patient(cases, fold_count, seed):
    """Return the training cases, and the held-out cases of about one patient in `fold_count`."""
    training_cases = []
    held_out_cases = []
    for case in cases:
        if assign_fold(case.patient, fold_count, seed) == 0:
            held_out_cases.append(case)
        else:
            training_cases.append(case)
    return training_cases, held_out_cases
