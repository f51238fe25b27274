"""HL7 v2 syntax: errors, delimiters, character sets, escapes, segments and fields.

Fields are addressed by the standard's numbers, and are parsed on access.
"""

import codecs
import re
import string
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

from orcast.common.errors import OrcastError

_PUNCTUATION = r"[!-/:-@\[-`{-~]"
_HEADER_START = re.compile(f"MSH{_PUNCTUATION}")
# Early HL7 versions allow MSH-2 to omit the last two. From version 2.7, a truncation character may follow all four.
_ENCODING_CHARACTERS = re.compile(f"{_PUNCTUATION}{{2,3}}|{_PUNCTUATION}{{4}}#?")
_MISSING_DELIMITER = "\uffff"  # replaces a delimiter that MSH-2 omits; it never occurs in text

_CHARACTER_SET_FIELD = 18
_MAX_QUOTED_CHARSET_LENGTH = 30
_JAPANESE_ENCODING = "iso2022_jp_ext"
# Names from HL7 table 0211 that differ from Python's. Senders that declare Latin-1 use Windows-1252 in practice.
_CHARACTER_SETS = {
    **dict.fromkeys(("UNICODE UTF-8", "UNICODE", "ISO IR192"), "utf-8"),
    **dict.fromkeys(("8859/1", "ISO IR100"), "cp1252"),
    **{f"8859/{part}": f"iso8859-{part}" for part in (2, 3, 4, 5, 6, 7, 8, 9, 15)},
    **dict.fromkeys(("ISO IR13", "ISO IR14", "ISO IR87", "ISO IR159"), _JAPANESE_ENCODING),
    **dict.fromkeys(("JIS X 0201", "JIS X 0202", "JIS X 0208", "JIS X 0212", "JAS2020"), _JAPANESE_ENCODING),
    "GB 18030-2000": "gb18030",
    "KS X 1001": "euc-kr",
    "BIG-5": "big5",
}
_SUPERSET_ENCODINGS = {"iso8859-1": "cp1252", "shift_jis": "cp932"}
_ASCII_PROBE = "MSH|^~\\&\\u0041+1"
# A run of ISO 2022 Japanese text between escape sequences. Its bytes can equal those of delimiters.
_JAPANESE_RUN = re.compile("\x1b\\$[^\x1b]*")
_JIS_ROMAN_ESCAPE_SEQUENCE = b"\x1b(J"  # ASCII, except that the backslash (HL7's escape character) is ¥
_ASCII_ESCAPE_SEQUENCE = b"\x1b(B"
# A byte that "surrogateescape" could not decode, or an unprocessed ISO 2022 escape sequence.
_UNDECODED = re.compile("[\udc80-\udcff\x1b]")

_ESCAPES = (
    r"(?P<delimiter>[FSTRE])"
    r"|(?P<highlight>[HN])"
    r"|(?P<layout>\.[a-z]{2}[ +-]?\d*)"
    r"|X(?P<hexadecimal>(?:[\dA-Fa-f]{2})+)"
)

MAX_MESSAGE_BYTES = 10_000_000
MAX_FIELDS = 200_000
NULL = '""'  # deletes a value, whereas an empty field leaves it unchanged

_PARSED_SEGMENTS = {"MSH", "SCH", "TQ1", "AIS", "AIL", "AIP", "PID", "PV1", "DG1", "OBR", "OBX", "ORC", "RXA"}
_IGNORED_SEGMENTS = {
    "NTE",
    "RGS",
    "AIG",
    "EVN",
    "PD1",
    "PV2",
    "NK1",
    "AL1",
    "IN1",
    "RXR",
    "RXE",
    "RXO",
    "SPM",
    r"Z\w\w",
}
_FIRST_LINE = re.compile(rb"(?P<text>[^\r\n]*)(?P<end>\r?\n?)")
_MAX_CODED_FIELD_LENGTH = 1_000  # only this prefix of a field is searched for codes and identifiers

Components = tuple[tuple[str, ...], ...]  # each component is a tuple of subcomponents
Parsed = TypeVar("Parsed")


class ErrorCode(IntEnum):
    """Message error condition codes from HL7 table 0357."""

    SEGMENT_SEQUENCE_ERROR = 100
    REQUIRED_FIELD_MISSING = 101
    DATA_TYPE_ERROR = 102
    UNSUPPORTED_MESSAGE_TYPE = 200
    UNSUPPORTED_EVENT_CODE = 201
    UNSUPPORTED_PROCESSING_ID = 202
    UNSUPPORTED_VERSION_ID = 203
    APPLICATION_INTERNAL_ERROR = 207

    @property
    def is_unsupported(self) -> bool:
        """Whether the code reports an unsupported message type, trigger event, processing id or version."""
        return ErrorCode.UNSUPPORTED_MESSAGE_TYPE <= self <= ErrorCode.UNSUPPORTED_VERSION_ID


class FieldLocation(NamedTuple):
    """The location of a field. `sequence` is the 1-based index among the segments of that name."""

    segment: str
    sequence: int
    field: int


class Hl7Error(OrcastError):
    """A message is rejected. The error text contains no patient data.

    Attributes:
        code: The error code for the ERR segment of the acknowledgement.
        location: The invalid field, or None if the error concerns the whole message.
    """

    def __init__(self, code: ErrorCode, reason: str, location: FieldLocation | None = None) -> None:
        super().__init__(f"{location.segment}-{location.field} {reason}" if location else reason)
        self.code = code
        self.location = location


@dataclass(frozen=True, slots=True, eq=False)
class Dialect:
    r"""The delimiters and character set of a message. The delimiters are almost always `|^~\&`.

    Attributes:
        encoding: The Python codec name.
        decode_error_reason: The predicate of the error message for undecodable text, such as "is not utf-8".
        is_plain: Returns a truthy value if a field has no delimiter, escape or whitespace to process.
    """

    field: str
    component: str
    repetition: str
    escape: str
    subcomponent: str
    encoding: str
    decode_error_reason: str
    is_plain: Callable[[str], object]

    @property
    def delimiters(self) -> str:
        """The delimiters in the order of MSH-1 and MSH-2."""
        delimiters = (self.field, self.component, self.repetition, self.escape, self.subcomponent)
        return "".join(delimiters).replace(_MISSING_DELIMITER, "")

    def decode(self, data: bytes) -> str:
        """Decode `data`. An undecodable byte raises an error only when the field that contains it is read."""
        if self.encoding.startswith("iso2022_jp"):
            data = data.replace(_JIS_ROMAN_ESCAPE_SEQUENCE, _ASCII_ESCAPE_SEQUENCE)
        try:
            return data.decode(self.encoding, "surrogateescape")
        except UnicodeError:
            raise Hl7Error(ErrorCode.DATA_TYPE_ERROR, f"message {self.decode_error_reason}") from None

    def normalize_text(self, text: str) -> str:
        """Unescape `text` and collapse its whitespace. Raise `UnicodeError` if it has undecodable bytes."""
        if self.escape in text:
            escape = re.escape(self.escape)
            text = re.sub(f"{escape}(?:{_ESCAPES}){escape}", self._replace_escape, text)
        if not (text.isascii() and text.isprintable()):
            if _UNDECODED.search(text):
                raise UnicodeError
            text = unicodedata.normalize("NFC", text).replace("\0", "")
        return " ".join(text.split())

    def _replace_escape(self, escape: re.Match[str]) -> str:
        if escape["hexadecimal"]:
            return bytes.fromhex(escape["hexadecimal"]).decode(self.encoding, "surrogateescape")
        if letter := escape["delimiter"]:
            delimiters_by_letter = {"F": self.field, "S": self.component, "R": self.repetition, "E": self.escape}
            return delimiters_by_letter.get(letter, self.subcomponent.replace(_MISSING_DELIMITER, "&"))
        return " " if escape["layout"] else ""


def detect_dialect(header: bytes, default_encoding: str) -> Dialect:
    """Detect the dialect from an undecoded MSH segment.

    Args:
        header: The bytes of the MSH segment.
        default_encoding: The encoding to use if MSH-18 is empty or unknown.

    Raises:
        Hl7Error: `header` is not an MSH segment, or MSH-2 is invalid.
    """
    text = header.decode("latin-1")
    if not _HEADER_START.match(text):
        raise Hl7Error(ErrorCode.SEGMENT_SEQUENCE_ERROR, "message does not begin with an MSH segment")
    separator = text[3]
    if "\x1b" in text:
        text = _JAPANESE_RUN.sub("", text)
    # MSH-1 is the separator itself, so the fields that follow the name are numbered from 2.
    fields = text[4:].split(separator, _CHARACTER_SET_FIELD)
    character_sets = fields[_CHARACTER_SET_FIELD - 2] if len(fields) > _CHARACTER_SET_FIELD - 2 else ""
    return _build_dialect(separator, fields[0][:10], character_sets[:100], default_encoding)


@lru_cache(maxsize=256)
def _build_dialect(separator: str, characters: str, character_sets: str, default_encoding: str) -> Dialect:
    if not _ENCODING_CHARACTERS.fullmatch(characters) or len(set(characters)) < len(characters):
        reason = "must list different delimiters for components, repetitions, escapes and subcomponents"
        raise Hl7Error(ErrorCode.DATA_TYPE_ERROR, reason, FieldLocation("MSH", 1, 2))
    component, repetition, *optional_delimiters = list(characters)
    if optional_delimiters == ["&"]:
        optional_delimiters = [_MISSING_DELIMITER, "&"]
    escape, subcomponent, *_ = *optional_delimiters, _MISSING_DELIMITER, _MISSING_DELIMITER

    # MSH-18 lists the default character set, then any alternates. All of them include ASCII.
    names = [name.strip().upper() for name in character_sets.split(repetition)]
    declared_name = next((name for name in names if name not in ("", "ASCII", "US-ASCII", "ISO IR6")), None)
    encoding = resolve_encoding(declared_name) if declared_name else None
    if encoding:
        decode_error_reason = f"is not {encoding}, the encoding that MSH-18 declares"
    elif declared_name:
        quoted_name = declared_name[:_MAX_QUOTED_CHARSET_LENGTH]
        decode_error_reason = f"is not {default_encoding}, and MSH-18's {quoted_name!r} is unknown; set [hl7] encoding"
    else:
        decode_error_reason = f"is not {default_encoding}; declare the character set in MSH-18 or [hl7] encoding"
    plain_characters = "".join(set(string.ascii_letters + string.digits + ".+-") - set(characters))
    is_plain = re.compile(f"[{re.escape(plain_characters)}]+").fullmatch
    encoding = encoding or default_encoding
    return Dialect(separator, component, repetition, escape, subcomponent, encoding, decode_error_reason, is_plain)


def resolve_encoding(name: str) -> str | None:
    """Return the Python codec for the character set `name`, or None if it is unknown or not ASCII-compatible.

    ASCII compatibility is required because the header is parsed before it is decoded.
    """
    standard_name = re.sub(r"^ISO\W?(?=8859/)", "", name.upper())
    try:
        encoding = codecs.lookup(_CHARACTER_SETS.get(standard_name, name)).name
        is_ascii_compatible = _ASCII_PROBE.encode().decode(encoding) == _ASCII_PROBE
    except (LookupError, ValueError):
        return None
    return _SUPERSET_ENCODINGS.get(encoding, encoding) if is_ascii_compatible else None


@dataclass(slots=True)
class Segment:
    """One segment of a message. For a PV1 segment, `segment(3, 2)` returns PV1-3.2.

    Attributes:
        name: The segment id, such as "PV1".
        sequence: The 1-based index among the segments of this name, or 0 if the message has no such segment.
        fields: The raw fields, indexed by field number.
        dialect: The delimiters and character set of the message.
    """

    name: str
    sequence: int
    fields: list[str]
    dialect: Dialect

    def get_raw(self, field: int) -> str:
        """Return field number `field` as it was sent, or "" if it is missing."""
        return self.fields[field] if field < len(self.fields) else ""

    def __call__(self, field: int, component: int = 1) -> str:
        """Return a code, number or time: the first subcomponent of `component` in the first repetition."""
        if field >= len(self.fields):
            return ""
        raw = self.fields[field]
        # Fast path: most fields are empty, or a single word or number.
        dialect = self.dialect
        if not raw or dialect.is_plain(raw):
            return raw if component == 1 else ""
        components = raw.partition(dialect.repetition)[0].split(dialect.component, component)
        if component > len(components):
            return ""
        try:
            return dialect.normalize_text(components[component - 1].partition(dialect.subcomponent)[0])
        except UnicodeError:
            raise self.build_error(field, dialect.decode_error_reason) from None

    def get_text(self, field: int, component: int = 1) -> str:
        """Return `component` of `field` as free text, allowing unescaped delimiters as in `D&C` and `lesion ~2 cm`."""
        try:
            return _parse_text(self.get_raw(field), self.dialect, component)
        except UnicodeError:
            raise self.build_error(field, self.dialect.decode_error_reason) from None

    def get_names(self, field: int) -> tuple[str, ...]:
        """Return the non-empty values among the code, text, alternate code and alternate text of `field`."""
        return self._parse_coded_field(field, _parse_names)

    def get_repetitions(self, field: int) -> tuple[Components, ...]:
        """Return every repetition of `field`, split into components and subcomponents. A null part is ""."""
        return self._parse_coded_field(field, _parse_repetitions)

    def get_message_type(self) -> tuple[str, ...]:
        """Return the message type and trigger event of an MSH segment, such as ("SIU", "S12")."""
        return self._parse_coded_field(9, _parse_message_type) or ("", "")

    def _parse_coded_field(self, field: int, parse: Callable[[str, Dialect], tuple[Parsed, ...]]) -> tuple[Parsed, ...]:
        raw = self.get_raw(field)
        try:
            return parse(raw[:_MAX_CODED_FIELD_LENGTH], self.dialect) if raw else ()
        except UnicodeError:
            raise self.build_error(field, self.dialect.decode_error_reason) from None

    def build_error(self, field: int, reason: str, code: ErrorCode = ErrorCode.DATA_TYPE_ERROR) -> Hl7Error:
        """Build the error for `field` of this segment. `reason` is the predicate that follows the field's name."""
        return Hl7Error(code, reason, FieldLocation(self.name, self.sequence, field))


def _parse_text(raw: str, dialect: Dialect, component: int) -> str:
    first_repetition = re.split(rf"(?<![ (]){re.escape(dialect.repetition)}", raw, maxsplit=1)[0]
    components = first_repetition.split(dialect.component, component)
    if component > len(components):
        return ""
    return dialect.normalize_text(components[component - 1].rstrip(dialect.subcomponent))


# Cached, because a feed repeats a small set of codes, rooms and patients.
@lru_cache(maxsize=8192)
def _parse_names(raw: str, dialect: Dialect) -> tuple[str, ...]:
    return tuple(name for component in (1, 2, 4, 5) if (name := _parse_text(raw, dialect, component)))


@lru_cache(maxsize=256)
def _parse_message_type(raw: str, dialect: Dialect) -> tuple[str, ...]:
    return _parse_text(raw, dialect, 1).upper(), _parse_text(raw, dialect, 2).upper()


@lru_cache(maxsize=8192)
def _parse_repetitions(raw: str, dialect: Dialect) -> tuple[Components, ...]:
    def parse_subcomponents(component: str) -> tuple[str, ...]:
        return tuple(dialect.normalize_text(part).replace(NULL, "") for part in component.split(dialect.subcomponent))

    repetitions = raw.split(dialect.repetition)
    return tuple(tuple(map(parse_subcomponents, repetition.split(dialect.component))) for repetition in repetitions)


class Hl7Message:
    """A message split into the segments that orcast uses. Other segments, including free-text notes, are never parsed.

    Args:
        data: The message, without MLLP framing.
        encoding: The encoding to use if MSH-18 is empty or unknown.

    Raises:
        Hl7Error: The header is invalid or repeated, or the message has more than `MAX_FIELDS` fields.
    """

    def __init__(self, data: bytes, encoding: str = "utf-8") -> None:
        data = data.removeprefix(BOM_UTF8).strip()
        first_line, line_end = _split_first_line(data)
        self.dialect = detect_dialect(first_line, encoding)
        self.data = data
        lines = _split_segments(self.dialect.decode(data), self.dialect.field, ends_in_cr=line_end.startswith(b"\r"))
        self.segments: list[Segment] = []
        self._segments_by_name: dict[str, list[Segment]] = {}
        self._split_fields(lines)
        self.header = self.segments[0]
        self.message_type, self.trigger_event = self.header.get_message_type()
        if len(self.get_segments("MSH")) > 1:
            reason = "message has two MSH segments; send each message in its own frame"
            raise Hl7Error(ErrorCode.SEGMENT_SEQUENCE_ERROR, reason)

    def _split_fields(self, lines: list[str]) -> None:
        separator = self.dialect.field
        field_count = 0
        for line in lines:
            name = line[:3]
            if name not in _PARSED_SEGMENTS:
                continue
            fields = line.split(separator, MAX_FIELDS)
            field_count += len(fields)
            if field_count > MAX_FIELDS:
                raise Hl7Error(ErrorCode.DATA_TYPE_ERROR, f"message has more than {MAX_FIELDS:,} fields")
            if name == "MSH":
                fields.insert(1, separator)
            same_name_segments = self._segments_by_name.setdefault(name, [])
            segment = Segment(name, len(same_name_segments) + 1, fields, self.dialect)
            same_name_segments.append(segment)
            self.segments.append(segment)

    def get_segments(self, name: str) -> list[Segment]:
        """Return all segments with the id `name`, in message order."""
        return self._segments_by_name.get(name, [])

    def get_first_segment(self, name: str) -> Segment:
        """Return the first segment with the id `name`, or an empty segment if there is none."""
        segments = self.get_segments(name)
        return segments[0] if segments else self.build_empty_segment(name)

    def build_empty_segment(self, name: str) -> Segment:
        """Build a segment whose fields all read as empty."""
        return Segment(name, 0, [], self.dialect)


def parse_header(data: bytes, encoding: str) -> Segment:
    """Parse only the MSH segment of `data`, which is much faster. Raise `Hl7Error` if it is invalid."""
    first_line, _ = _split_first_line(data)
    dialect = detect_dialect(first_line, encoding)
    name, *fields = dialect.decode(first_line).split(dialect.field, MAX_FIELDS)
    return Segment(name, 1, [name, dialect.field, *fields], dialect)


def _split_first_line(data: bytes) -> tuple[bytes, bytes]:
    """Return the first line of `data` and its terminator (CR, LF or CRLF)."""
    match = _FIRST_LINE.match(data)
    assert match  # the pattern matches the empty string
    return match["text"], match["end"]


def _split_segments(text: str, separator: str, ends_in_cr: bool) -> list[str]:
    """Split `text` into segments. A line break that is not followed by a segment id is part of a field."""
    *lines, last_line = _compile_segment_separator(separator, ends_in_cr).split(text)
    # Discard text after the last segment, such as a separator line in a log, unless it contains fields.
    last_segment, _, trailing_text = last_line.partition("\r" if ends_in_cr else "\n")
    return [*map(str.rstrip, lines), last_line if separator in trailing_text else last_segment.rstrip()]


@cache
def _compile_segment_separator(separator: str, ends_in_cr: bool) -> re.Pattern[str]:
    after_name = rf"(?:{re.escape(separator)}|[\r\n]|$)"
    any_segment = rf"[ \t]*(?=[A-Z][A-Z\d]{{2}}{after_name})"
    if not ends_in_cr:
        return re.compile(rf"[\r\n]{any_segment}")
    # With CR terminators a bare LF is text, unless a known segment follows: some senders mix the two.
    known_segment = rf"(?=(?:{'|'.join(sorted(_PARSED_SEGMENTS | _IGNORED_SEGMENTS))}){re.escape(separator)})"
    return re.compile(rf"\r\n?{any_segment}|\n{known_segment}")
