import pytest

from benchmarks._flags import parse_flags
from benchmarks._running import method


@pytest.mark.slow
def test_limits_are_found_on_this_device():
    found = method.Method(parse_flags([], None, method.FLAGS)).limits("float32")
    assert "measured here" in str(found)
    assert found.flops == found.dense_flops > 0
