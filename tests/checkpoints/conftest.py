import shutil

import pytest

from .tiny import TINY


@pytest.fixture
def single(tmp_path):
    """A copy of the one-file checkpoint, free to damage."""
    return shutil.copytree(TINY / "original", tmp_path / "single")


@pytest.fixture
def sharded(tmp_path):
    """A copy of the sharded checkpoint, free to damage."""
    return shutil.copytree(TINY / "sharded", tmp_path / "sharded")


@pytest.fixture
def copy(tmp_path):
    """Copies any checkpoint, to be damaged."""
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")
