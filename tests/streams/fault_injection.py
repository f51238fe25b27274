"""Runs a real command with fault-injection hooks: `python -m tests.streams.fault_injection DIRECTORY worker ...`.

A test controls the process through files in DIRECTORY:

- `trap-PID` holds a processor name, a commit step and a signal number. The worker sends itself that signal when it
  next finishes that step of a commit that has outputs.
- `fail-PID` makes the next consumer group commit fail.
- `shift` holds the number of seconds to add to `time.time()`. It must exist when the process starts.
"""

import inspect
import os
import sys
import time
from contextvars import ContextVar
from pathlib import Path

COMMIT_STEPS = ("process", "advance", "outputs", "watermarks", "store", "acknowledge")
SESSION_TIMEOUT_SECONDS = 2  # shorter than in production, so that tests wait less for a rebalance
LAUNCHER = (sys.executable, "-m", "tests.streams.fault_injection")


def override_attribute(owner, name, value):
    """Replace an existing attribute. A plain assignment to a misspelt or renamed one would silently do nothing."""
    if not hasattr(owner, name):
        raise AttributeError(f"cannot override {name}: {owner.__name__} has no such attribute")
    setattr(owner, name, value)


def add_after_hook(owner, name, hook):
    """Call `hook` with the same arguments after each call of the method `name`."""
    original = getattr(owner, name)

    def call_with_hook(*arguments):
        result = original(*arguments)
        hook(*arguments)
        return result

    async def await_with_hook(*arguments):
        result = await original(*arguments)
        hook(*arguments)
        return result

    override_attribute(owner, name, await_with_hook if inspect.iscoroutinefunction(original) else call_with_hook)


def install_fault_hooks(directory):
    from aiokafka import AIOKafkaConsumer
    from aiokafka.errors import RequestTimedOutError

    from orcast.services.worker import kafka_backend, supervisor
    from orcast.services.worker.task_manager import TaskManager
    from orcast.streams.backends.kafka import faust_app
    from orcast.streams.backends.redis.state_store import RedisStateStore
    from orcast.streams.backends.sqlite.state_store import SqliteStateStore
    from orcast.streams.backends.sqlite.worker_backend import SqliteWorkerBackend
    from orcast.streams.runtime.task import StreamTask

    override_attribute(faust_app, "SESSION_TIMEOUT_SECONDS", SESSION_TIMEOUT_SECONDS)
    override_attribute(kafka_backend, "REDIS_REQUEST_TIMEOUT_SECONDS", 4)
    override_attribute(supervisor, "MODEL_CHECK_INTERVAL_SECONDS", 0.3)
    trap_path = directory / f"trap-{os.getpid()}"
    failure_path = directory / f"fail-{os.getpid()}"
    clock_offset_path = directory / "shift"
    get_real_time = time.time
    # The processor name and pending commit of the current asyncio task, if that commit has outputs.
    current_commit = ContextVar("current_commit", default=(None, None))

    def signal_if_trapped(processor_name, step):
        if trap_path.exists() and (fields := trap_path.read_text().split())[:2] == [processor_name, step]:
            trap_path.unlink()
            os.kill(os.getpid(), int(fields[2]))

    def finish_step(step):
        processor_name, _ = current_commit.get()
        signal_if_trapped(processor_name, step)

    def on_advanced(task, _wall_time):
        processor = task._processor
        current_commit.set((processor.name, processor.pending) if processor.pending.outputs else (None, None))
        finish_step("advance")

    def on_sent(_app, records):
        _, pending = current_commit.get()
        finish_step("outputs" if pending and records is pending.outputs else "watermarks")

    def fail_if_requested(*_):
        if failure_path.exists():
            failure_path.unlink()
            raise RequestTimedOutError

    add_after_hook(StreamTask, "_process_messages", lambda task, *_: signal_if_trapped(task.labels["stage"], "process"))
    add_after_hook(StreamTask, "_advance_clock", on_advanced)
    for sender, store in ((faust_app.FaustApp, RedisStateStore), (SqliteWorkerBackend, SqliteStateStore)):
        add_after_hook(sender, "send_records", on_sent)
        add_after_hook(store, "write_state", lambda *_: finish_step("store"))
    add_after_hook(TaskManager, "_acknowledge_offsets", lambda *_: finish_step("acknowledge"))
    add_after_hook(AIOKafkaConsumer, "commit", fail_if_requested)
    if clock_offset_path.exists():
        override_attribute(time, "time", lambda: get_real_time() + float(clock_offset_path.read_text()))


def install_short_intervals():
    """Shorten the periodic tasks' intervals, so that tests do not wait for them."""
    from orcast.services import archiver, lifecycle
    from orcast.services.serve import file_import, training, trimming, watcher, worker

    override_attribute(archiver, "_COMMIT_INTERVAL_SECONDS", 0.3)
    override_attribute(lifecycle, "_RESTART_DELAY_SECONDS", 0.3)
    override_attribute(trimming, "TRIM_INTERVAL_SECONDS", 0.5)
    override_attribute(worker, "MODEL_CHECK_INTERVAL_SECONDS", 0.2)
    override_attribute(training, "_CHECK_INTERVAL_SECONDS", 0.2)
    override_attribute(watcher, "SCAN_INTERVAL_SECONDS", 0.1)
    override_attribute(watcher, "SETTLE_SECONDS", 0.2)
    override_attribute(file_import, "REMOVAL_DELAY_SECONDS", 0.2)


def run_forked(arguments, environment, log_path):
    """Run the command in a process forked after the imports, which take most of the start-up time."""
    os.environ.clear()
    os.environ.update(environment)
    with log_path.open("a") as file:
        for file_descriptor in (1, 2):
            os.dup2(file.fileno(), file_descriptor)
    sys.orig_argv = [*LAUNCHER, *arguments]  # used by a worker that re-executes itself
    run_instrumented(arguments)


def run_instrumented(arguments):
    from orcast.cli.main import main

    directory, *command = arguments
    install_fault_hooks(Path(directory))
    if command[0] == "serve":
        install_short_intervals()
    main(command)


def write_atomically(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


if __name__ == "__main__":
    run_instrumented(sys.argv[1:])
