"""A synthetic hospital. Its parameters are frozen: they reflect operating room practice, and are never tuned to a
model.

A seed must always produce the same records, so the order of random draws must not change either.
"""

from orcast.simulator.hospital.scheduling import DEFAULT_ROOM_COUNT, FIRST_DAY, SITES, simulate

__all__ = ["DEFAULT_ROOM_COUNT", "FIRST_DAY", "SITES", "simulate"]
