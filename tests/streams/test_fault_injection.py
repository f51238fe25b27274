"""The fault-injection hooks must fail if their target is missing, or a fault test would pass without its fault."""

import pytest

from orcast.streams.runtime import task
from tests.streams.fault_injection import add_after_hook, override_attribute


def test_overriding_missing_constant_raises_error():
    with pytest.raises(AttributeError, match="MISSING_SECONDS"):
        override_attribute(task, "MISSING_SECONDS", 1)


def test_hooking_missing_method_raises_error():
    with pytest.raises(AttributeError, match="missing_method"):
        add_after_hook(task.StreamTask, "missing_method", print)
