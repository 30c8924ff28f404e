"""Runs the real Triton kernels on the CPU, in Triton's interpreter, from a host callback.

It is stricter than a GPU: outputs start as NaN or -1, and an access outside the arrays, or a store
to an input, raises. The interpreter holds bfloat16 and fp8 as integers and rounds them wrongly, so
its conversions and products are replaced here.
"""

import contextlib
import functools
import inspect
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_TRITON_TYPES = {
    jnp.dtype(jnp.float8_e4m3fn): tl.float8e4nv,
    jnp.dtype(jnp.float8_e5m2): tl.float8e5,
    **{
        jnp.dtype(name): getattr(tl, name)
        for name in ("bfloat16", "float16", "float32", "int32", "uint32", "int8", "uint8")
    },
}
_HELD_AS_INTEGERS = {
    tl.bfloat16: jnp.bfloat16,
    tl.float8e4nv: jnp.float8_e4m3fn,
    tl.float8e5: jnp.float8_e5m2,
}
_BUILDER = interpreter.interpreter_builder

# One thread, since the interpreter patches Triton's modules. It starts now, so that it does not
# inherit the flushing of subnormals from one of XLA's.
_worker = ThreadPoolExecutor(1)
_worker.submit(int).result()


def call(*, kernel, out_type, grid, input_output_aliases, **arguments):
    """Stands in for `jax_triton.triton_call`."""
    given = [p for p in kernel.params if p.name in arguments]
    inputs = {p.name: arguments[p.name] for p in given if not p.is_constexpr}
    constants = {p.name: arguments[p.name] for p in given if p.is_constexpr}

    def on_host(inputs):
        inputs = jax.tree.map(np.ascontiguousarray, inputs)
        outputs = tuple(np.empty(out.shape, out.dtype) for out in out_type)
        for output in outputs:
            output.view(np.uint8).fill(255)
        updated = [outputs[0]] if input_output_aliases else []
        for output in updated:  # It is the first parameter.
            output[...] = inputs.pop(kernel.params[0].name)
        _worker.submit(_run, kernel, grid, inputs, outputs, updated, constants).result()
        return outputs

    return jax.pure_callback(on_host, out_type, inputs)


def _run(kernel, blocks, inputs, outputs, updated, constants):
    left_over = [p.name for p in kernel.params if not p.is_constexpr and p.name not in inputs]
    pointers = jax.tree.map(_pointer_to, inputs | dict(zip(left_over, outputs, strict=True)))
    with _interpreting(readable=jax.tree.leaves(inputs) + updated, writable=outputs):
        _BUILDER.set_grid_dim(blocks, 1, 1)
        # Backwards, so that a stray store is not covered up by the next block's right one.
        for block in reversed(range(blocks)):
            _BUILDER.set_grid_idx(block, 0, 0)
            kernel(**pointers, **constants)


def _pointer_to(array):
    kind = tl.pointer_type(_TRITON_TYPES[array.dtype])
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


@contextlib.contextmanager
def _interpreting(readable, writable):
    replacements = {
        "cast_impl": _convert,
        "create_fp_to_fp": lambda source, kind, _: _convert(source, kind),
        "create_dot": _dot,
        "create_masked_load": _checked(_BUILDER.create_masked_load, readable, mask_at=1),
        "create_masked_store": _checked(_BUILDER.create_masked_store, writable, mask_at=2),
    }
    patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"a": tl, "b": tl.core}))
    # Triton 3.6 converts arrays to integers in a way that NumPy has dropped.
    patches.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
    with (
        mock.patch.multiple(_BUILDER, **replacements),
        mock.patch.object(triton.JITFunction, "__call__", _call_device_function),
        np.errstate(all="ignore"),
    ):
        try:
            yield
        finally:
            patches.restore()


def _call_device_function(function, *arguments, **keywords):
    return _rewritten(function.fn)(*arguments, **keywords)


@functools.cache
def _rewritten(function):
    """Rewriting adds names to a function's globals, so it gets a copy of them."""
    copy = types.FunctionType(function.__code__, dict(function.__globals__))
    copy.__annotations__ = inspect.get_annotations(function)
    return interpreter.FunctionRewriter(copy).rewrite_ast()


def _checked(access, arrays, mask_at):
    bounds = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]

    def checked_access(*arguments):
        addresses = arguments[0].data[arguments[mask_at].data]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            if not any(start <= low and high < end for start, end in bounds):
                raise IndexError(f"{access.__name__} is out of bounds")
        return access(*arguments)

    return checked_access


def _values(handle):
    return handle.data.view(_HELD_AS_INTEGERS.get(handle.dtype.scalar, handle.data.dtype))


def _convert(source, kind):
    storage = interpreter._get_np_dtype(kind.scalar)
    values = _values(source).astype(_HELD_AS_INTEGERS.get(kind.scalar, storage))
    return TensorHandle(values.view(storage), kind.scalar)


def _dot(left, right, total, precision, _):
    operands = [_values(handle).astype(total.data.dtype) for handle in (left, right)]
    if left.dtype.scalar == tl.float32 and precision.name == "TF32":
        operands = [(a.view(np.int32) & -(2**13)).view(np.float32) for a in operands]
    return TensorHandle(np.matmul(*operands) + total.data, total.dtype.scalar)
