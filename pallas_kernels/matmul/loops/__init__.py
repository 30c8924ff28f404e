"""The main loops: one for each way in which weights get into the tensor cores."""

from pallas_kernels.matmul.loops.base import MainLoop
from pallas_kernels.matmul.loops.dense import DenseLoop
from pallas_kernels.matmul.loops.fp8 import Fp8Loop
from pallas_kernels.matmul.loops.packed import PackedLoop
from pallas_kernels.matmul.weights import Coding


def loop_for(coding: Coding) -> type[MainLoop]:
    if coding.is_packed:
        return PackedLoop
    return Fp8Loop if coding.kind == "fp8" else DenseLoop
