"""Shortens a board's start-up, by decoding first only the messages that its current state depends on."""

from collections import deque
from collections.abc import Iterable, Iterator

from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.rooms import Room
from orcast.schemas.wire import avro

_ROOM_KEY_FIELD_COUNT = 2  # site and room
_UPDATE_KEY_FIELD_COUNT = 4  # case_id, site, room and state


class HistoryFilter:
    """Drops superseded room messages, and defers running cases' earlier updates, which give only their history.

    Attributes:
        deferred_updates: The encoded updates that were deferred, in log order.
    """

    def __init__(self) -> None:
        self.deferred_updates: deque[bytes] = deque()

    def filter_messages(self, encoded_messages: Iterable[bytes]) -> Iterator[bytes]:
        """Yield those of `encoded_messages`, one topic's in orcast's native encoding, that must be applied now."""
        latest_by_key: dict[tuple[str, str], bytes] = {}
        for data in encoded_messages:
            message_type = avro.find_message_type(data)
            if message_type is Room:
                fields = avro.read_leading_fields(data, _ROOM_KEY_FIELD_COUNT)
                latest_by_key[fields["site"], fields["room"]] = data
            elif message_type is CaseUpdate:
                fields = avro.read_leading_fields(data, _UPDATE_KEY_FIELD_COUNT)
                key = (fields["site"], fields["case_id"])
                previous_data = latest_by_key.pop(key, None)
                if fields["state"] == "running":
                    self.deferred_updates += filter(None, [previous_data])
                    latest_by_key[key] = data
                else:
                    yield from filter(None, [previous_data, data])
            else:
                yield data
        yield from latest_by_key.values()
