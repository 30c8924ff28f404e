import jax
import pytest


@pytest.fixture
def on_the_cpu():
    """Even where there is a GPU, since the virtual devices are CPUs."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
