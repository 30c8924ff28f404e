import pytest

from moe_jax._tuning import lookup
from moe_jax._tuning.table import merge


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """The default table of a user who has none yet. The shipped one starts empty."""
    monkeypatch.delenv("MOE_JAX_TUNING")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(lookup, "_chosen", None)
    monkeypatch.setattr(lookup, "SHIPPED", tmp_path / "shipped.json")
    merge(lookup.SHIPPED)
    return tmp_path / "moe_jax" / "tuning.json"
