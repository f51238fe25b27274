"""Fits the distribution of a site's recovery-room stays."""

from collections.abc import Sequence

from orcast.charts.chart import END_OF_TIME
from orcast.charts.history import PastCase
from orcast.charts.recovery import find_recovery_times
from orcast.common.time import DAY, MINUTE
from orcast.models.rooms.site_parameters import MIN_SAMPLE_COUNT, RecoveryParameters, compute_quantiles


def fit_recovery_parameters(cases: Sequence[PastCase]) -> RecoveryParameters | None:
    """Return the parameters for one site's `cases`, or None if too few have both recovery-room times."""
    stay_minutes = []
    transfer_minutes = []
    admitted_stop_times = []
    for case in cases:
        in_time, out_time = find_recovery_times(case.chart, END_OF_TIME)
        if in_time is None:
            continue
        admitted_stop_times.append(case.stop)
        if out_time is not None and 0 < out_time - in_time < DAY:
            stay_minutes.append((out_time - in_time) / MINUTE)
            transfer_minutes.append((in_time - case.stop) / MINUTE)
    if len(stay_minutes) < MIN_SAMPLE_COUNT:
        return None
    # Cases from before the site began to send these times say nothing about admissions.
    first_time = min(admitted_stop_times)
    candidates = [case for case in cases if case.stop >= first_time and not case.booking.bypasses_recovery]
    transfer_quantiles = compute_quantiles(transfer_minutes)
    return RecoveryParameters(
        stay_minutes=compute_quantiles(stay_minutes),
        transfer_minutes=transfer_quantiles[len(transfer_quantiles) // 2],
        admission_fraction=min(len(admitted_stop_times) / max(len(candidates), 1), 1.0),
    )
