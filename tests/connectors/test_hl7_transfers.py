"""ADT transfers into and out of the recovery room."""

import pytest

from tests.connectors.hl7_messages import (
    PATIENT_SEGMENT,
    make_booking_message,
    make_message,
    make_milestone_message,
    make_pid,
    make_segment,
)

STARTED_CASE = [make_booking_message(), make_milestone_message("In Room", "0800")]


def make_transfer(time, location, prior_location="", trigger_event="A02", patient=PATIENT_SEGMENT):
    event = make_segment("EVN", f2=f"20270302{time}")
    return make_message(
        f"ADT^{trigger_event}", time, event, patient, make_segment("PV1", f3=location, f6=prior_location)
    )


def list_recovery_events(result):
    events = [record for record in result.records if record.kind == "event" and record.name.startswith("recovery")]
    return [(event.case_id, event.name, f"{event.occurred_at:%H%M}") for event in events]


@pytest.mark.parametrize(
    "departure",
    [
        make_transfer("1100", "4WEST^12", "PACU^2"),
        make_transfer("1100", "4WEST"),
        make_transfer("1100", "PACU", "", "A03"),
    ],
)
def test_transfers_give_one_arrival_and_one_departure(import_hl7, departure):
    moves = [make_transfer("0930", "PACU^1", "OR^OR 4"), make_transfer("1000", "PACU^2", "PACU^1"), departure]

    result = import_hl7(*STARTED_CASE, *moves, make_transfer("1500", "5EAST", "4WEST"))

    assert list_recovery_events(result) == [("c1", "recovery_in", "0930"), ("c1", "recovery_out", "1100")]


@pytest.mark.parametrize(
    "transfer",
    [make_transfer("0930", "PACU", patient=make_pid("5")), make_transfer("0700", "PACU"), make_transfer("0930", "ICU")],
)
def test_unrelated_transfer_gives_no_event(import_hl7, transfer):
    assert list_recovery_events(import_hl7(*STARTED_CASE, transfer)) == []


def test_settings_name_the_recovery_units(import_hl7):
    result = import_hl7(*STARTED_CASE, make_transfer("0930", "AWR1"), settings='[hl7]\nrecovery_units = ["awr"]')

    assert list_recovery_events(result) == [("c1", "recovery_in", "0930")]
