import time
from types import SimpleNamespace

import pytest

from benchmarks._flags import parse_flags
from benchmarks._problems import devices
from benchmarks._running import method


@pytest.mark.slow
def test_limits_are_found_on_this_device():
    found = method.Method(parse_flags([], None, method.FLAGS)).limits("float32")
    assert "measured here" in str(found)
    assert found.flops == found.dense_flops > 0


@pytest.mark.parametrize(
    ("allocator", "has_gpu", "waits"),
    [("platform", True, ["wait"]), ("default", True, []), ("", True, []), ("platform", False, [])],
)
def test_a_row_waits_once_if_the_driver_may_have_got_memory_back(
    monkeypatch, allocator, has_gpu, waits
):
    events = []
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", allocator)
    monkeypatch.setattr(devices, "has_gpu", lambda: has_gpu)
    monkeypatch.setattr(time, "sleep", lambda _: events.append("wait"))

    def program():
        events.append("run")
        return ["result"]

    def bind():
        events.append("bind")  # It may allocate and free too.
        return program, 1

    method.Method(parse_flags([], None, method.FLAGS)).time("row", SimpleNamespace(bind=bind))
    first_run = events.index("run")
    assert (events[:first_run], set(events[first_run:])) == (["bind", *waits], {"run"})
