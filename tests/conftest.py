import contextlib
import gc
from pathlib import Path

import hypothesis
import jax
import pytest

from moe_jax._base.context import warn_once
from tests.support.marks import mark_exhaustive_cases
from tests.support.targets import TARGETS, interpreted, triton_interpreted

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_MAPS = Path("/proc/self/maps")
_INTERPRETERS = {
    "interpreted": ("hopper", interpreted),
    "triton_interpreted": ("triton", triton_interpreted),
}


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Sees all the cases of one test function, even if only some of them will be selected."""
    cases = yield
    if isinstance(cases, list) and cases:
        mark_exhaustive_cases(cases)
    return cases


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled program maps memory, and Linux allows a process only 65,530 maps."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def fresh_warnings():
    """Or a check that nothing warns would pass whenever an earlier test had had the warning."""
    warn_once.cache_clear()


@pytest.fixture(params=TARGETS)
def backend(request):
    """A back end's name, with the interpreter switched on where the target asks for it."""
    name, context = _INTERPRETERS.get(request.param, (request.param, contextlib.nullcontext))
    with context():
        yield name
