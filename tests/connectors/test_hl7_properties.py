"""Property-based tests of the HL7 intake."""

from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.connectors.hl7.message import Hl7Message
from orcast.connectors.hl7.settings import Hl7Settings
from orcast.connectors.hl7.state import Hl7StateStore
from orcast.schemas.wire import avro
from tests.connectors.hl7_intake import make_intake, process_messages
from tests.connectors.hl7_messages import make_booking_message, make_milestone_message, make_oru, make_ras, make_siu

STARTED_CASE = [make_booking_message(), make_milestone_message("In Room", "0800")]
SEED_MESSAGES = [
    *STARTED_CASE,
    make_oru("0810"),
    make_ras("0820"),
    make_siu("S14", "0830", "OBX|1|NM|asa||2", f9=5, f11="^^M60^202703021000"),
]
SETTINGS = Hl7Settings(age_and_sex=True, fields={"asa": "attributes.asa"})
FRAGMENTS = [
    b"|",
    b"^",
    b"~",
    b"&",
    b"\\",
    b"\r",
    b'""',
    b"\\X",
    b"\\XFF\\",
    b"\\.sp999999999\\",
    b"\\Z\\",
    b"\xff",
    b"\0",
]
FRAGMENTS += [b"MSH|", b"-", b"+9999", b".", b"1e9", b"9" * 300, b"D", b"U", b"\x1c", b"\xc2\xb2", b"|" * 9, b"1800"]
FRAGMENTS += [b"\n", b"\x1b$B", b"S20", b"&&", b"^^", b"W", b"C"]
EDITS = st.tuples(st.integers(0, 400), st.integers(0, 12), st.sampled_from(FRAGMENTS) | st.binary(max_size=4))


def run_intake(messages):
    sent_records = []
    with closing(Hl7StateStore()) as state:
        return process_messages(make_intake(state, sent_records.extend, SETTINGS), *messages), sent_records


@settings(max_examples=500)
@given(st.sampled_from(SEED_MESSAGES), st.lists(EDITS, min_size=1, max_size=4))
def test_mutated_message_never_causes_internal_error(seed, edits):
    data = seed.encode()
    for index, removed_count, fragment in edits:
        index %= len(data)
        data = data[:index] + fragment + data[index + removed_count :]

    (*_, ack), sent_records = run_intake([*STARTED_CASE, data])
    if ack:
        assert b"207" + ack[4:5] + b"Application" not in ack
        assert Hl7Message(ack).header(9) == "ACK"

    assert [avro.decode_message(avro.encode_message(record)) for record in sent_records] == sent_records


UPDATES = [
    make_booking_message(),
    *(make_siu("S14", f"07{number}0", f"AIL|1||^OR {number}") for number in range(3)),
    make_siu("S15", "0740"),
    make_siu("S13", "0750", "TQ1|||||||202703021300"),
    make_milestone_message("In Room", "1300"),
    make_milestone_message("In Room", "1302"),
]


@given(st.permutations(UPDATES * 2))
def test_final_state_is_independent_of_delivery_order(messages):
    _, sent_records = run_intake(messages)

    chart = build_charts(sent_records)["c1"]
    booking = chart.get_booking(END_OF_TIME)
    assert (booking.room, booking.procedure, booking.cancelled) == ("OR 2", "Lap chole", False)
    assert booking.scheduled_start.hour == 13
    assert chart.get_milestones(END_OF_TIME)["room_in"].occurred_time % 3600 == 120
