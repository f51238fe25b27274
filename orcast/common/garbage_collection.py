"""Tuning of the garbage collector, for orcast's own processes only."""

import gc


def tune_for_batches() -> None:
    """Raise the garbage collector's thresholds, so that it does not repeatedly traverse millions of live objects."""
    gc.set_threshold(200_000, 20, 20)
