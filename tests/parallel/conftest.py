import jax
import pytest

from moe_jax._parallel.dispatch import exchange, fitted
from moe_jax._parallel.shard import apply_in_parallel


@pytest.fixture
def on_the_cpu():
    """Even where there is a GPU, since the virtual devices are CPUs."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def small_rounds(monkeypatch):
    """So that a few tokens overflow the first round, and need several more."""
    monkeypatch.setattr(exchange, "_MIN_ROUND_ROWS", 1)
    monkeypatch.setattr(fitted, "_DEVIATIONS", 0)
    monkeypatch.setattr(fitted, "_ROW_HEADROOM", 0.7)
    apply_in_parallel.clear_cache()
    yield
    apply_in_parallel.clear_cache()
