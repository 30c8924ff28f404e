import contextlib

import hypothesis
import pytest

from tests.support.targets import TARGETS, interpreted

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=TARGETS)
def backend(request):
    """A back end's name, with the interpreter switched on where the target asks for it."""
    is_interpreted = request.param == "interpreted"
    with interpreted() if is_interpreted else contextlib.nullcontext():
        yield "hopper" if is_interpreted else request.param
