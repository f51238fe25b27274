"""Atomic writes of files and directories."""

import os
import signal
import subprocess
import sys

import pytest

from orcast.common.errors import OrcastError
from orcast.common.files import create_atomic_directory, list_visible_files, open_atomic_text


def test_interrupted_write_preserves_existing_file(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("original")

    with pytest.raises(KeyboardInterrupt), open_atomic_text(path) as file:
        file.write("partial")
        raise KeyboardInterrupt

    assert path.read_text() == "original"
    assert list(tmp_path.iterdir()) == [path]


def test_directory_without_marker_file_is_not_replaced(tmp_path):
    (tmp_path / "thesis.txt").write_text("original")

    with pytest.raises(OrcastError, match=r"has no model\.json"), create_atomic_directory(tmp_path, "model.json"):
        pass

    assert (tmp_path / "thesis.txt").read_text() == "original"


def test_abandoned_copy_is_deleted_by_next_write(tmp_path):
    abandoned_path = tmp_path / ".out.txt.0a1b2c3d" / "new"
    abandoned_path.parent.mkdir()
    abandoned_path.touch()
    os.utime(abandoned_path, (0, 0))

    with open_atomic_text(tmp_path / "out.txt", private=True) as file:
        file.write("complete")

    assert [path.name for path in tmp_path.iterdir()] == ["out.txt"]


@pytest.mark.parametrize(("private", "signal_name"), [(False, "SIGINT"), (True, "SIGKILL")])
def test_signal_during_write_leaves_no_file(tmp_path, private, signal_name):
    script = f"""
import os, pathlib, signal, time
from orcast.common.files import open_atomic_text
signal.signal(signal.SIGINT, signal.default_int_handler)
with open_atomic_text(pathlib.Path({str(tmp_path / "r.jsonl")!r}), private={private}) as file:
    file.write("record" * 10_000)
    os.kill(os.getpid(), signal.{signal_name})
    time.sleep(60)
"""

    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.Signals[signal_name]
    )
    assert not list(tmp_path.iterdir())


def test_listing_does_not_enter_hidden_directories(tmp_path, monkeypatch):
    for name in ("b/2.txt", "a.txt", ".hidden.txt", ".temporary/3.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    scanned_paths = []
    scan_directory = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scanned_paths.append(path) or scan_directory(path))

    assert list_visible_files(tmp_path) == [tmp_path / "a.txt", tmp_path / "b" / "2.txt"]
    assert str(tmp_path / ".temporary") not in scanned_paths
