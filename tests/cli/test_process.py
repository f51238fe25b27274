import subprocess
import sys

import pytest

from orcast.common.progress import track_progress

PROGRAM = """
import atexit, sys
from orcast.cli.process import skip_teardown_on_success
atexit.register(print, "teardown")
with skip_teardown_on_success():
    atexit.register(print, "a library's handler")
    print("unflushed")
    sys.exit({status})
"""


@pytest.mark.parametrize(("status", "final_lines"), [(0, []), (3, ["teardown"])])
def test_skip_teardown_on_success_keeps_the_output_the_status_and_the_exit_handlers_of_libraries(status, final_lines):
    process = subprocess.run([sys.executable, "-c", PROGRAM.format(status=status)], capture_output=True, text=True)
    assert (process.returncode, process.stdout.splitlines()) == (
        status,
        ["unflushed", "a library's handler", *final_lines],
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_is_shown_only_on_terminal(monkeypatch, capsys, is_terminal):
    clock = iter(range(0, 1000, 10))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert list(track_progress("abcd", "Replaying")) == list("abcd")
    stderr = capsys.readouterr().err
    assert ("Replaying:  50%" in stderr and " left" in stderr) if is_terminal else stderr == ""
