"""Compiles a JAX function's Triton kernels to machine code for a card that is absent."""

import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import core as mosaic_core

from tests.support.targets import assume_card


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What Triton and ptxas said about one kernel."""

    name: str
    smem_bytes: int
    registers: int
    spill_bytes: int
    warnings: list[str]  # Such as serialised wgmma.
    ptx: str = dataclasses.field(repr=False)


def compile_kernels(card, function, *args):
    """Lowers `function` through jax-triton, and assembles each kernel as JAX would."""
    from moe_jax._backends.triton.kernels import compat  # noqa: F401, I001  It must come before jax-triton.
    from jax_triton import triton_lib

    results, compile_ttir = [], triton_lib.compile_ttir_inplace

    def record(*arguments):
        results.append(compile_ttir(*arguments))
        return results[-1]

    with (
        assume_card(card),
        mock.patch.object(triton_lib, "compile_ttir_inplace", record),
        mock.patch.object(triton_lib.TritonFunction, "_kernel_cache", {}),
    ):
        jax.jit(lambda *xs: function(*xs)).trace(*args).lower(lowering_platforms=("cuda",))
    return [_assemble(result) for result in results]


def _assemble(result):
    ptxas = Path(mosaic_core.cuda_root, "bin", "ptxas")
    target = re.search(r"\.target (\w+)", result.binary)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(result.binary)
        command = [ptxas, "--verbose", f"--gpu-name={target}", "kernel.ptx"]
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    log = process.stderr
    spills = re.findall(r"(\d+) bytes spill", log)
    assert process.returncode == 0 and spills, log
    return Kernel(
        name=result.name,
        smem_bytes=result.shared_mem_bytes,
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        spill_bytes=sum(map(int, spills)),
        warnings=re.findall(r".*(?:\bwarning\b|Performance Loss).*", log),
        ptx=result.binary,
    )
