"""The one place where Triton kernels are launched."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import triton

from moe_jax._backends.triton.kernels.compat import compiler_options, triton_call
from pallas_kernels.contract import Gpu, vary_like

_stand_in = jax.make_user_context(None)


@contextlib.contextmanager
def launching_with(call: Callable[..., Any]) -> Iterator[None]:
    """Kernels traced in this context go to `call`, such as an interpreter, not to jax-triton."""
    with _stand_in(call):
        yield


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for an entry point. Profilers show it under its argument `label`."""
    return triton.jit(function, repr=lambda specialization: specialization.constants["label"])


def launch(
    body: Any,
    inputs: Mapping[str, Any],
    outputs: Sequence[Any],
    *,
    name: str,
    blocks: int,
    gpu: Gpu,
    warps: int = 4,
    stages: int = 1,
    **constants: Any,
) -> Any:
    """Runs `body` in each block, with a pointer in place of each array.

    An input is an array, None, or nested tuples of arrays. `outputs` are shapes, for the parameters
    that are left over, in their order. `body` gets `name` as `label`.
    """
    call = _stand_in.value or triton_call

    @jax.custom_batching.sequential_vmap  # jax-triton has no batching rule.
    def run(inputs: Mapping[str, Any]) -> Any:
        results = call(
            **inputs,
            **constants,
            label=name,
            kernel=body,
            out_type=tuple(outputs),
            grid=blocks,
            name=name,
            num_warps=warps,
            num_stages=stages,
            compute_capability=gpu.capability,
            backend_options=compiler_options(gpu.capability),
        )
        # jax-triton types every output as the same on all devices, which `shard_map` would believe.
        return vary_like(results, inputs)

    return run(dict(inputs))
