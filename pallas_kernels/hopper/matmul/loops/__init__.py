"""The main loops: one for each way in which weights get into the tensor cores."""

from pallas_kernels.contract import DENSE, WIDTH_STEP, Operands, Transposed
from pallas_kernels.hopper.matmul.loops.base import MainLoop
from pallas_kernels.hopper.matmul.loops.decoding import DecodingLoop
from pallas_kernels.hopper.matmul.loops.dense import DenseLoop, TransposedLoop, UnevenLoop
from pallas_kernels.hopper.matmul.loops.fp8 import ByteLoop, Fp8Loop
from pallas_kernels.hopper.matmul.loops.packed import PackedLoop
from pallas_kernels.hopper.matmul.loops.packed_fp8 import PackedFp8Loop
from pallas_kernels.hopper.matmul.loops.saved import SavedDecodingLoop, SavedLoop


def loop_for(operands: Operands) -> type[MainLoop]:
    if operands.saved:
        return SavedLoop if operands.coding == DENSE else SavedDecodingLoop
    if operands.coding == DENSE and operands.x.dtype.itemsize == 1:
        return ByteLoop
    if isinstance(operands.weights[0], Transposed):
        return TransposedLoop if operands.coding == DENSE else DecodingLoop
    if operands.coding.is_packed:
        return PackedFp8Loop if operands.coding.to_fp8 else PackedLoop
    if operands.coding.kind == "fp8":
        return Fp8Loop
    is_even = all(size % WIDTH_STEP == 0 for size in operands.weights[0].shape[1:])
    return DenseLoop if is_even else UnevenLoop
