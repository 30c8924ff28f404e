import shutil

import pytest

from .tiny import TINY

# Scripts for PyTorch's interpreter, which the search for doctests would import.
collect_ignore = ["make_tiny_granite.py", "record_granite.py"]


@pytest.fixture
def single(tmp_path):
    """A copy of the one-file checkpoint, free to damage."""
    return shutil.copytree(TINY / "original", tmp_path / "single")


@pytest.fixture
def sharded(tmp_path):
    """A copy of the sharded checkpoint, free to damage."""
    return shutil.copytree(TINY / "sharded", tmp_path / "sharded")
