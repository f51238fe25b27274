"""Parser for the numeric tracks of a `.vital` file, which is a gzip stream of a header followed by packets.

Its tracks share one time base with the clinical table, whereas the API's per-track files may be offset.
"""

import gzip
import io
import struct
from collections.abc import Collection
from typing import IO, NamedTuple

import numpy as np

MAX_UNPACKED_BYTES = 4_000_000_000
_MAX_PACKET_READ_BYTES = 100_000  # longer packets are waveforms

_SIGNATURE = struct.Struct("<4sIH")  # magic, version, header length
_HEADER = struct.Struct("<10xd8x")  # recording start time
_PACKET = struct.Struct("<BI")  # packet type, length
_TRACK_START = struct.Struct("<HBB")  # track id, track type, value format; name and unit follow
_TRACK_END = struct.Struct("<33xI")  # display and scaling fields (skipped), device id
_RECORD = struct.Struct("<HdH")  # value offset, time, track id
_COUNT = struct.Struct("<I")

_TRACK_PACKET = 0
_RECORD_PACKET = 1
_DEVICE_PACKET = 9
_NUMERIC_TRACK = 2
_VALUE_FORMATS = dict(enumerate(["<f", "<d", "<b", "<B", "<h", "<H", "<i", "<I"], 1))


class TrackReadings(NamedTuple):
    """The readings of one track. `times` are seconds from the start of the recording."""

    times: np.ndarray
    values: np.ndarray


class _Track(NamedTuple):
    name: str
    value_format: str
    readings: list[tuple[float, float]]


def read_recording(stream: IO[bytes], track_names: Collection[str]) -> dict[str, TrackReadings]:
    """Read the tracks in `track_names`, such as `BIS/BIS`, from `stream`. Missing tracks are omitted from the result.

    Raises:
        ValueError: The file is malformed. Errors from gzip also propagate.
    """
    with io.BufferedReader(gzip.GzipFile(fileobj=stream)) as file:
        try:
            return _RecordingParser(file, track_names).parse_tracks()
        except struct.error:
            raise ValueError("a packet is too short") from None


class _RecordingParser:
    def __init__(self, file: IO[bytes], track_names: Collection[str]) -> None:
        self._file = file
        self._track_names = track_names
        self._devices: dict[int, str] = {}
        self._tracks: dict[int, _Track] = {}
        self._earliest_time = np.inf
        self._unread_bytes: dict[int, int] = {}  # by track id, for the requested tracks

    def parse_tracks(self) -> dict[str, TrackReadings]:
        signature, _, header_length = _SIGNATURE.unpack(self._file.read(_SIGNATURE.size))
        if signature != b"VITA":
            raise ValueError("the file does not begin with VITA")
        header = self._file.read(header_length)
        header_start = _HEADER.unpack_from(header)[0] if len(header) >= _HEADER.size else 0
        is_packed = header[_HEADER.size : _HEADER.size + 1] == b"\x01"
        self._read_packets(is_packed)

        start = header_start or self._earliest_time
        readings_by_track = {}
        for track in self._tracks.values():
            times, values = np.array(track.readings).reshape(-1, 2).T
            readings_by_track[track.name] = TrackReadings(times - start, values)
        return readings_by_track

    def _read_packets(self, is_packed: bool) -> None:
        """Read the packets. A packed file has track definitions first and waveforms last, so reading can stop early."""
        unpacked_bytes = 0
        while packet_header := self._file.read(_PACKET.size):
            kind, length = _PACKET.unpack(packet_header)
            unpacked_bytes += _PACKET.size + length
            if unpacked_bytes > MAX_UNPACKED_BYTES:
                raise ValueError(f"the file decompresses to more than {MAX_UNPACKED_BYTES:,} bytes")
            if kind == _RECORD_PACKET and is_packed and not self._unread_bytes:
                return
            packet = self._read_packet(length)
            if kind == _RECORD_PACKET:
                self._add_record(packet)
            elif kind == _DEVICE_PACKET:
                self._add_device(packet)
            elif kind == _TRACK_PACKET:
                self._add_track(packet)

    def _read_packet(self, length: int) -> bytes:
        """Consume a packet of `length` bytes, and return at most its first `_MAX_PACKET_READ_BYTES`."""
        packet = self._file.read(min(length, _MAX_PACKET_READ_BYTES))
        remaining_bytes = length - len(packet)
        while remaining_bytes:
            skipped_bytes = len(self._file.read(min(remaining_bytes, _MAX_PACKET_READ_BYTES)))
            if not skipped_bytes:
                raise ValueError("the file ends inside a packet")
            remaining_bytes -= skipped_bytes
        return packet

    def _add_device(self, packet: bytes) -> None:
        [device_id] = _COUNT.unpack_from(packet)
        kind, end = _unpack_string(packet, _COUNT.size)
        name, _ = _unpack_string(packet, end)
        self._devices[device_id] = name or kind

    def _add_track(self, packet: bytes) -> None:
        track_id, kind, value_format = _TRACK_START.unpack_from(packet)
        if kind != _NUMERIC_TRACK or value_format not in _VALUE_FORMATS:
            return
        name, end = _unpack_string(packet, _TRACK_START.size)
        if end < len(packet):
            _, end = _unpack_string(packet, end)
        trailer = packet[end:]
        if len(trailer) >= _TRACK_END.size and (device := self._devices.get(_TRACK_END.unpack_from(trailer)[0])):
            name = f"{device}/{name}"
        if name in self._track_names:
            self._tracks.setdefault(track_id, _Track(name, _VALUE_FORMATS[value_format], []))
            declared_bytes = int.from_bytes(trailer[_TRACK_END.size :][: _COUNT.size], "little")
            self._unread_bytes[track_id] = declared_bytes or MAX_UNPACKED_BYTES

    def _add_record(self, packet: bytes) -> None:
        value_offset, time, track_id = _RECORD.unpack_from(packet)
        if 0 < time < self._earliest_time:
            self._earliest_time = time
        track = self._tracks.get(track_id)
        if track is None:
            return
        # The offset counts from the end of its own two bytes.
        [value] = struct.unpack_from(track.value_format, packet, 2 + value_offset)
        track.readings.append((time, value))
        unread_bytes = self._unread_bytes.pop(track_id, 0) - _PACKET.size - len(packet)
        if unread_bytes > 0:
            self._unread_bytes[track_id] = unread_bytes


def _unpack_string(packet: bytes, start: int) -> tuple[str, int]:
    """Return the length-prefixed string at offset `start`, and the offset of its end."""
    [length] = _COUNT.unpack_from(packet, start)
    end = start + _COUNT.size + length
    return packet[start + _COUNT.size : end].decode(errors="replace"), end
