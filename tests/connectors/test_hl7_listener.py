"""The MLLP listener, with a list in place of Kafka. test_end_to_end.py runs the command against Kafka."""

import asyncio
import select
import socket
import ssl
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest
import trustme
from hl7.client import MLLPClient

from orcast.common.errors import OrcastError
from orcast.connectors.hl7 import listener
from orcast.connectors.hl7.state import Hl7StateStore
from tests.connectors.hl7_intake import make_intake
from tests.connectors.hl7_messages import (
    SENSITIVE_VALUES,
    make_booking_message,
    make_message,
    make_milestone_message,
    make_oru,
    make_siu,
)


@contextmanager
def run_listener(send_records, state_path=None, tls=None):
    stop, loop = asyncio.Event(), asyncio.new_event_loop()
    with closing(Hl7StateStore(state_path)) as state_store, closing(loop):
        server = listener.MllpListener(make_intake(state_store, send_records))
        server_socket = socket.create_server(("127.0.0.1", 0))
        thread = threading.Thread(target=loop.run_until_complete, args=[server.serve(server_socket, tls, stop)])
        address = server_socket.getsockname()
        thread.start()
        try:
            yield address
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


def send_messages(address, *messages):
    with MLLPClient(*address) as client:
        return [client.send_message(text).decode() for text in messages]


def encode_frame(text):
    return b"\x0b" + text.encode() + b"\x1c\r"


@pytest.mark.parametrize(
    ("text", "code", "error"),
    [
        (make_booking_message(), "AA", None),
        (make_booking_message(case=""), "AE", "SCH^1^2|101^Required field missing^HL70357|E"),
        (make_siu("S12", "0600", "TQ1|||||||soon"), "AE", "TQ1^1^7|102^"),
        (make_message("SIU^S12", "0600"), "AE", "|100^"),
        (make_message("MDM^T02", "0600"), "AR", "MSH^1^9|200^"),
        (make_siu("S24", "0600"), "AR", "MSH^1^9|201^"),
        (make_booking_message().replace("|P|2.5.1", "|X|2.5.1"), "AR", "MSH^1^11|202^"),
        (make_booking_message().replace("|P|2.5.1", "|T|2.5.1"), "AR", "MSH^1^11|202^"),
        (make_booking_message().replace("2.5.1", "3.0"), "AR", "MSH^1^12|203^"),
        (make_booking_message().replace("2.5.1", "2.6|||NE|AL"), "AA", None),
        (make_booking_message().replace("2.5.1", "2.6|||AL|NE"), "CA", None),
        (make_booking_message(case="").replace("2.5.1", "2.6|||AL|AL"), "CE", "SCH^1^2|101^"),
        (make_message("MDM^T02", "0600", header_suffix="|||ER|NE"), "CR", "MSH^1^9|200^"),
    ],
)
def test_ack_reports_outcome_without_patient_data(text, code, error, caplog):
    sent_records = []

    with run_listener(sent_records.extend) as address:
        [ack] = send_messages(address, text)

    assert f"\rMSA|{code}|{text.split('|')[9]}" in ack
    assert ack.startswith("\x0bMSH|^~\\&|ORCAST||OPS|HOSP|")
    assert f"\rERR||{error}" in ack if error else "ERR" not in ack
    assert bool(sent_records) == (error is None)
    assert not [secret for secret in SENSITIVE_VALUES if secret in ack + caplog.text]


def test_message_resent_after_kafka_failure_is_stored_once():
    sent_records, outages = [], [OrcastError("Kafka is unavailable")]

    def send_records(records):
        if outages:
            raise outages.pop()
        sent_records.extend(records)

    with run_listener(send_records) as address:
        acks = send_messages(address, *[make_booking_message()] * 3)

    assert [ack.split("MSA|")[1][:2] for ack in acks] == ["AR", "AA", "AA"]
    assert len(sent_records) == 1


def test_concurrent_messages_are_batched_until_delivery_is_confirmed():
    batch_sizes, delivery_confirmed = [], threading.Event()

    def send_records(records):
        batch_sizes.append(len(records))
        assert delivery_confirmed.wait(30)

    with run_listener(send_records) as address, ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(20)]
        for number, connection in enumerate(connections):
            connection.sendall(encode_frame(make_booking_message(f"c{number}")))
        readable_connections, _, _ = select.select(connections, [], [], 0.5)
        delivery_confirmed.set()
        assert not readable_connections
        assert all(b"MSA|AA" in connection.recv(4096) for connection in connections)

    assert sum(batch_sizes) == 20
    assert len(batch_sizes) < 20


INITIAL_MESSAGES = [
    make_booking_message(),
    make_siu("S14", "0700", "AIL|1||^OR 5"),
    make_booking_message("c2", "^OR 6"),
    make_milestone_message("In Room", "0800"),
]


@pytest.fixture
def state_path(tmp_path):
    """The state file of a stopped listener that has stored `INITIAL_MESSAGES` and one pending reading."""
    with run_listener(list, tmp_path / "state") as address:
        send_messages(address, *INITIAL_MESSAGES, make_oru("0805", room="^OR 6"))
    return tmp_path / "state"


def test_duplicates_are_detected_after_restart(state_path):
    sent_records = []

    with run_listener(sent_records.extend, state_path) as address:
        send_messages(address, *INITIAL_MESSAGES, INITIAL_MESSAGES[0].replace("0600", "0900"), make_booking_message())

    assert sent_records == []


def test_case_state_survives_restart(state_path):
    sent_records = []

    with run_listener(sent_records.extend, state_path) as address:
        send_messages(address, make_oru("0810", room="^OR 5"), make_siu("S14", "0815", f9=20))

    assert [(record.kind, record.case_id) for record in sent_records] == [("vitals", "c1"), ("case", "c1")]
    booking = sent_records[1]
    assert (booking.room, booking.procedure, booking.scheduled_minutes) == ("OR 5", "Lap chole", 20)


def test_pending_entry_survives_restart(state_path):
    sent_records = []

    with run_listener(sent_records.extend, state_path) as address:
        send_messages(address, make_milestone_message("In Room", "0801", case="c2"))

    assert [(record.kind, record.case_id) for record in sent_records] == [("event", "c2"), ("vitals", "c2")]


def test_state_file_contains_no_patient_identifiers(state_path):
    assert not [value for value in SENSITIVE_VALUES if value.encode() in state_path.read_bytes()]


def test_frames_are_reassembled_across_tcp_segments():
    sent_records = []
    no_ack_message = make_booking_message("c0").replace("2.5.1", "2.5.1|||NE|NE")
    stream = encode_frame(no_ack_message) + b"\n" + encode_frame("not HL7") + encode_frame(make_booking_message())

    with run_listener(sent_records.extend) as address, socket.create_connection(address, 30) as connection:
        for start in range(0, len(stream), 7):
            connection.sendall(stream[start : start + 7])
        connection.shutdown(socket.SHUT_WR)
        acks = connection.makefile("rb").read().decode()

    assert [ack[:2] for ack in acks.split("MSA|")[1:]] == ["AR", "AA"]
    assert [record.case_id for record in sent_records] == ["c0", "c1"]


@pytest.mark.parametrize(
    ("data", "ack"),
    [
        (b"hello\r\n" + encode_frame(make_booking_message()), b""),
        (b"\x0bMSH|", b""),
        (b"\x0b" + b"x" * 3000, b"longer than"),
    ],
)
def test_protocol_violation_closes_only_that_connection(monkeypatch, data, ack):
    monkeypatch.setattr(listener, "FRAME_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(listener, "MAX_MESSAGE_BYTES", 2000)
    sent_records = []
    with run_listener(sent_records.extend) as address, socket.create_connection(address, 30) as connection:
        connection.sendall(data)
        assert ack in connection.makefile("rb").read()
        assert sent_records == []
        assert "MSA|AA" in send_messages(address, make_booking_message())[0]


@pytest.fixture
def authority():
    return trustme.CA()


@pytest.fixture
def server_tls_context(authority, tmp_path):
    """A server context that requires a client certificate from `authority`."""
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    return listener.create_server_tls_context(tmp_path / "server.pem", None, tmp_path / "ca.pem")


def send_booking_over_tls(address, authority, client_certificate=None):
    """Return the ACK of a booking, or b"" if the server closes the connection."""
    context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    if client_certificate:
        client_certificate.configure_cert(context)
    with context.wrap_socket(socket.create_connection(address, 30), server_hostname="127.0.0.1") as connection:
        try:
            connection.sendall(encode_frame(make_booking_message()))
            return connection.recv(4096)
        except OSError:
            return b""


def test_mutual_tls_rejects_client_without_certificate(authority, server_tls_context):
    sent_records = []

    with run_listener(sent_records.extend, tls=server_tls_context) as address:
        ack = send_booking_over_tls(address, authority)

    assert (ack, sent_records) == (b"", [])


def test_mutual_tls_accepts_client_with_certificate(authority, server_tls_context):
    with run_listener(list, tls=server_tls_context) as address:
        ack = send_booking_over_tls(address, authority, authority.issue_cert("sender.test"))

    assert b"MSA|AA" in ack
