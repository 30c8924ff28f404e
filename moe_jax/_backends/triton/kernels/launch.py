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
    in_place: bool = False,
    **constants: Any,
) -> Any:
    """Runs `body` in each block, with a pointer in place of each array.

    An input is an array, None, or nested tuples of arrays. `outputs` are shapes, for the parameters
    that are left over, in their order. `body` gets `name` as `label`. With `in_place`, the first
    output takes no parameter: it is what `body` leaves in its first.
    """
    call = _stand_in.value or triton_call
    # On a card, jax-triton passes all inputs before any output, whatever the parameters' order.
    names = [each.name for each in body.params if not each.is_constexpr]
    is_output = [name not in inputs for name in names if inputs.get(name, True) is not None]
    assert is_output == sorted(is_output), f"{name} has an output before an input."

    @jax.custom_batching.sequential_vmap  # jax-triton has no batching rule.
    def run(inputs: Mapping[str, Any]) -> Any:
        results = call(
            **inputs,
            **constants,
            label=name,
            kernel=body,
            out_type=tuple(outputs),
            input_output_aliases={0: 0} if in_place else {},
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


def launch_by_name(
    body: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], **options: Any
) -> dict[str, Any]:
    """`launch` with named outputs. Parameters in neither mapping are None, and so in the result."""
    names = [parameter.name for parameter in body.params if not parameter.is_constexpr]
    absent = dict.fromkeys(name for name in names if name not in inputs and name not in outputs)
    written = [name for name in names if name in outputs]
    results = launch(body, {**inputs, **absent}, [outputs[name] for name in written], **options)
    return absent | dict(zip(written, results, strict=True))
