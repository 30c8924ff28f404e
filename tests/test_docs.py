"""Every example in the manual runs, and every link leads somewhere. New pages are found by name."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest

from tests.checkpoints.tiny import TINY
from tests.support.docs import (
    PAGES,
    ROOT,
    anchors_in,
    blocks_in,
    code_blocks,
    code_spans_in,
    links_in,
    run_examples,
)
from tests.support.marks import slow_except

# Blocks that need more than a CPU, or whose results are checked further, and the test of each.
RUN_ELSEWHERE = {
    ("docs/benchmarks.md", "sh"): "tests/benchmarks/test_commands.py",
    ("docs/checkpoints.md", "python"): "tests/checkpoints/test_guide.py",
    ("docs/finetuning.md", "python"): "tests/checkpoints/test_guide.py",
    ("docs/porting.md", "python"): "tests/checkpoints/test_porting.py",
    ("docs/tuning.md", "python"): "tests/tuning/test_tuner.py",
}
# Commands that are stages of CI. Those of `./run test` only select tests, so they are not run here.
RUN_BY_CI = {
    r"\./run benchmark --experts=64 --top_k=8": "./run benchmark --experts=64 --top_k=8",
    r"\./run docs": "./run docs",
    r"\./run lint": "./run lint",
    r"(\w+=\S+ )*\./run test(?!.* -m gpu).*": "./run test",
}
NEED_A_GPU = r"\./run test -m gpu", r"\S+ compute-sanitizer .*", r"moe-jax tune .*"


def commands_in(page):
    """Without comments, and with continued lines joined."""
    script = "".join(block.content for block in blocks_in(page, "sh")).replace("\\\n", "")
    return [command for line in script.splitlines() if (command := line.split(" #")[0].strip())]


def commands_to_run(page):
    if (page, "sh") in RUN_ELSEWHERE:
        return []
    others = "|".join(f"(?:{pattern})" for pattern in [*RUN_BY_CI, *NEED_A_GPU])
    return [command for command in commands_in(page) if not re.fullmatch(others, command)]


WITH_PYTHON = [p for p in PAGES if blocks_in(p, "python") and (p, "python") not in RUN_ELSEWHERE]


@pytest.mark.parametrize("page", slow_except(WITH_PYTHON, "README.md"))
def test_python_examples_run(page):
    run_examples(page)


@pytest.fixture
def tiny_hub(tmp_path):
    """A Hugging Face cache that holds a tiny model under the Granite example's name."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    from examples.granite.download import REPO_ID

    repository, commit = tmp_path / "hub" / f"models--{REPO_ID.replace('/', '--')}", "0" * 40
    snapshot = shutil.copytree(TINY / "whole", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "the": 3, "of": 4, "and": 5}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(snapshot / "tokenizer.json"))
    return {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the commands need bash")
@pytest.mark.parametrize("page", [page for page in PAGES if commands_to_run(page)])
def test_shell_examples_run(page, tmp_path, tiny_hub):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    console = "from {} import {} as main; main()".format(*project["scripts"]["moe-jax"].split(":"))
    script = [
        'python() { "$PYTHON" "$@"; }',
        f'moe-jax() {{ python -c "{console}" "$@"; }}',
        'pip() { echo "An example must not install into the environment of the tests."; false; }',
        *commands_to_run(page),
    ]
    variables = {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    environment = os.environ | variables | tiny_hub
    subprocess.run(["bash", "-ec", "\n".join(script)], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_these_tests(page):
    for block in code_blocks(page):
        where = f"{page}:{block.map[0] + 1}"
        assert block.info in ("python", "sh", "json", "text"), f"Name the language at {where}."
        if block.info == "json":
            json.loads(block.content)


def test_the_exceptions_still_hold():
    for (page, language), test in RUN_ELSEWHERE.items():
        assert blocks_in(page, language)
        assert f'"{page}"' in (ROOT / test).read_text(encoding="utf-8")
    for command in RUN_BY_CI.values():
        assert command in (ROOT / ".ci/run").read_text()
    commands = [command for page in PAGES for command in commands_in(page)]
    for pattern in [*RUN_BY_CI, *NEED_A_GPU]:
        assert any(re.fullmatch(pattern, command) for command in commands), pattern


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in map(urlsplit, links_in(page)):
        if not link.scheme:
            target = (ROOT / page).parent / link.path if link.path else ROOT / page
            assert target.exists(), link.path
            assert not link.fragment or link.fragment in anchors_in(target), link.geturl()


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])
def test_named_files_exist(page):
    folders = "benchmarks|docs|examples|moe_jax|pallas_kernels|requirements|scripts|tests"
    for span in code_spans_in(page):
        if re.fullmatch(rf"({folders})/[\w./]*", span):
            assert (ROOT / span).exists(), span
