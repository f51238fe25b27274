"""Helpers for testing `MessageIntake` without an MLLP server or Kafka."""

from zoneinfo import ZoneInfo

from orcast.connectors.hl7.intake import MessageIntake
from orcast.connectors.hl7.settings import Hl7Settings
from orcast.connectors.hl7.translator import Translator

ZONE = ZoneInfo("America/Chicago")


def make_intake(state, send_records, settings=None):
    return MessageIntake(Translator(settings or Hl7Settings(), {"main": ZONE}, state), send_records)


def process_messages(intake, *messages):
    """Process `messages` (text or bytes) as one batch, and return their ACKs."""
    return intake.process_batch([data if isinstance(data, bytes) else data.encode() for data in messages])


def parse_ack_codes(acks):
    return [ack.split(b"MSA|")[1][:2].decode() for ack in acks]
