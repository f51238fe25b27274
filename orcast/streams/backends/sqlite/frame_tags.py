"""Lets a worker skip, without decoding them, the vitals in a backlog that a later frame supersedes.

A chart keeps only the latest frame of each case, set of signals and minute, so at a frame a second 59 in 60 have no
effect. The producer tags each frame with its group and its time. The archive still reads every frame.
"""

import struct
from functools import lru_cache
from hashlib import blake2b

from orcast.charts.vitals_frames import ceil_to_minute
from orcast.schemas.records import VitalsRecord

_TIME_BYTES = 8


def build_frame_tag(message: object, now: float) -> bytes:
    """Return the tag of `message`, or b"" if it must always be processed. `now` is the wall time in epoch seconds."""
    if not isinstance(message, VitalsRecord) or message.id is not None or message.retracted:
        return b""
    documented_time = message.documented_at.timestamp()
    occurred_time = message.occurred_at.timestamp()
    # A frame from the future may be rejected, and must then supersede nothing.
    if not (0 < occurred_time <= now and documented_time <= now):
        return b""
    # Positive big-endian doubles sort as their bytes do.
    return _hash_signal_names(tuple(message.values)) + struct.pack(
        ">dd", ceil_to_minute(documented_time), occurred_time
    )


@lru_cache(maxsize=1024)
def _hash_signal_names(names: tuple[str, ...]) -> bytes:
    return blake2b(repr(sorted(names)).encode(), digest_size=8).digest()


def find_current_frames(keys: list[bytes], tags: list[bytes]) -> list[int]:
    """Return the indices of the messages that no other supersedes, given each one's key and tag."""
    groups = [key + tag[:-_TIME_BYTES] for key, tag in zip(keys, tags, strict=True)]
    latest_tags: dict[bytes, bytes] = {}
    for group, tag in zip(groups, tags, strict=True):
        if tag > latest_tags.get(group, b""):
            latest_tags[group] = tag
    return [index for index, tag in enumerate(tags) if not tag or tag == latest_tags[groups[index]]]
