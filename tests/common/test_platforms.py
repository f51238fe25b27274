"""Behaviour that differs between operating systems, reproduced on this one."""

import codecs
import mimetypes
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import suppress
from textwrap import dedent

import pyarrow as pa
import pytest

from orcast.board.access.authentication import Authenticator
from orcast.board.board import Board
from orcast.board.server import create_app
from orcast.common.certificates import describe_certificate_error
from orcast.common.errors import OrcastError
from orcast.common.files import create_atomic_directory
from orcast.common.locks import acquire_file_lock
from orcast.presentation.tables import write_table


def run_script(directory, source):
    (directory / "script.py").write_text(dedent(source))
    result = subprocess.run([sys.executable, "script.py"], cwd=directory, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_table_is_reviewed_without_fcntl(tmp_path):
    (tmp_path / "log.csv").write_text("Room,Surgeon,In,Out\n1,Dr A,2027-03-01 08:00,2027-03-01 16:00\n")
    (tmp_path / "sites.toml").write_text('[sites.main]\ntimezone = "UTC"\nshift_ends = ["15:00"]\n')
    source = """
        import pathlib, sys
        sys.modules["fcntl"] = None
        import orcast, orcast.archive.writer, orcast.connectors.hl7.listener
        from orcast.common.locks import acquire_file_lock
        with acquire_file_lock(pathlib.Path("state/lock"), "held"):
            print(orcast.review("log.csv", config="sites.toml")["sites"]["main"]["overtime_hours"])
    """

    assert run_script(tmp_path, source) == "1.0"


def test_unguarded_script_reads_in_parallel_with_spawn(tmp_path):
    line = '{{"kind": "case", "case_id": "{}", "documented_at": "2027-03-01T08:00:00Z"}}\n'
    (tmp_path / "records.jsonl").write_text("".join(map(line.format, range(50))))
    source = """
        import multiprocessing, os, pathlib
        multiprocessing.set_start_method("spawn")
        from orcast.charts import reader
        reader.BYTES_PER_PROCESS, os.cpu_count = 100, lambda: 2
        chunks = reader.split_file(pathlib.Path("records.jsonl"))
        print(len(chunks), len(reader.read_charts(chunks)))
    """

    assert run_script(tmp_path, source) == "2 50"


def test_held_lock_is_refused(tmp_path):
    with (
        acquire_file_lock(tmp_path / "lock", "first"),
        pytest.raises(OrcastError, match="second"),
        acquire_file_lock(tmp_path / "lock", "second"),
    ):
        pass


def test_shared_output_is_not_staged_in_owner_only_directory(tmp_path):
    with create_atomic_directory(tmp_path / "report", "marker") as staging_directory:
        assert staging_directory.parent.stat().st_mode & 0o777 != 0o700


@pytest.mark.parametrize(("text", "has_mark"), [("Hüfte", True), ("Hip", False)])
def test_only_non_ascii_csv_has_byte_order_mark(tmp_path, text, has_mark):
    write_table(tmp_path / "table.csv", pa.table({"procedure": [text]}), "Sheet")

    assert (tmp_path / "table.csv").read_bytes().startswith(codecs.BOM_UTF8) == has_mark


def test_board_overrides_registered_script_type():
    mimetypes.add_type("text/plain", ".js")

    create_app(Board({}, print), Authenticator())

    assert mimetypes.guess_type("today.js")[0] == "text/javascript"


def test_authority_without_key_usage_is_explained(tmp_path):
    for arguments in (
        "-keyout ca.key -out ca.pem -subj /CN=ca",
        "-keyout server.key -out server.pem -subj /CN=server -CA ca.pem -CAkey ca.key "
        "-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost",
    ):
        command = f"openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 {arguments}"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    client_context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    client_context.verify_flags |= ssl.VERIFY_X509_STRICT
    client_socket, server_socket = socket.socketpair()

    def accept_connection():
        with suppress(OSError), server_context.wrap_socket(server_socket, server_side=True):
            pass

    server_thread = threading.Thread(target=accept_connection)
    server_thread.start()
    with pytest.raises(ssl.SSLError) as error_info:
        client_context.wrap_socket(client_socket, server_hostname="localhost")
    server_thread.join()

    assert "no key usage extension" in describe_certificate_error(error_info.value)
