"""The context that is shared by the parsers of one message."""

import re
from dataclasses import dataclass, field

from orcast.common.numbers import parse_number
from orcast.connectors.hl7.identifiers import Location, PatientIdentifiers, parse_patient
from orcast.connectors.hl7.message import Hl7Message, Segment
from orcast.connectors.hl7.settings import Hl7Settings
from orcast.connectors.hl7.terminology import ChannelCache, CodeResolver
from orcast.connectors.hl7.timestamps import MessageClock

# Stricter than the table importer's pattern, as HL7 has no thousands separator.
_NUMBER = re.compile(r"[+-]?(\d{1,12}([.,]\d{0,20})?|[.,]\d{1,20})([eE][+-]?\d)?", re.ASCII)


@dataclass(slots=True)
class MessageContext:
    """A message with a valid header, and everything needed to parse its body.

    Attributes:
        staff_key: The secret for staff pseudonyms, or None if `keep_staff_names` is set.
        salt: The salt for hashing patient identifiers.
        skipped_parts: A description of each part of the message that was ignored, with the reason.
        warnings: A description of each part that was used but should be checked.
    """

    message: Hl7Message
    settings: Hl7Settings
    resolver: CodeResolver
    channels: ChannelCache
    staff_key: str | None
    salt: str
    site: str
    clock: MessageClock
    skipped_parts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def parse_location(self, segment: Segment, field: int) -> Location | None:
        """Parse the first repetition of the location in `field` of `segment`."""
        repetitions = segment.get_repetitions(field)
        return self.resolver.resolve_location(repetitions[0], self.site) if repetitions else None

    def parse_patient(self, pid_segment: Segment) -> PatientIdentifiers:
        """Return the hashed identifiers in `pid_segment`, or none if the sender is in `ignore_patient_from`."""
        ignored_senders = self.settings.ignore_patient_from
        if ignored_senders and self.message.header(3).upper() in ignored_senders:
            return ()
        return parse_patient(pid_segment, self.salt)


def parse_hl7_number(text: str) -> float | None:
    """Parse `text` as a number, or return None. `1,200` gives None: it is ambiguous, and invalid in HL7."""
    if not _NUMBER.fullmatch(text):
        return None
    try:
        return parse_number(text) if "," in text else float(text)
    except ValueError:
        return None
