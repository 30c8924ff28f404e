"""The one place where kernels are launched, on a GPU or in Pallas's interpreter."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import vary_like

MEMBER = "member"  # The axis over the blocks of a cluster.
_MAX_ELEMENTS = 2**16 - 1
_REDUCTION_BYTES = 1024

_interpreter = jax.make_user_context(None)


@contextlib.contextmanager
def interpret(*, detect_races: bool = False) -> Iterator[None]:
    """Kernels traced in this context run on the CPU, slowly, with memory that starts as NaN."""
    with _interpreter(plgpu.InterpretGPUParams(detect_races=detect_races)):
        yield


def interpreting() -> bool:
    return _interpreter.value is not None


@custom_vmap
def _within_grid(arrays: list[jax.Array]) -> list[jax.Array]:
    return arrays


@_within_grid.def_vmap
def _check_elements(size: int, is_mapped: Any, arrays: list[jax.Array]) -> Any:
    """Pallas adds the mapped axis to the grid, and CUDA would refuse it only at the launch."""
    if size > _MAX_ELEMENTS:
        raise ValueError(
            f"A vmap over weights or gradients takes up to {_MAX_ELEMENTS:,} "
            f"elements on 'hopper', but got {size:,}. Use jax.lax.map with a batch_size."
        )
    return _within_grid(arrays), is_mapped[0]


def _checked(inputs: list[Any]) -> list[Any]:
    return inputs if any(isinstance(each, jax.Ref) for each in inputs) else _within_grid(inputs)


def launch(
    body: Callable[..., None],
    inputs: Any,
    *,
    name: str,
    outputs: Any,
    blocks: int,
    cluster: int = 1,
    warpgroups: int = 1,
    scratch: Mapping[str, Any] | None = None,
    approx_math: bool = False,
    auto_barriers: bool = True,
    dependent: bool = True,
    reduces_across_warps: bool = False,
) -> Any:
    """Runs `body(inputs, outputs, **scratch)` over the axes "block" and "warpgroup".

    `inputs` is a pytree of arrays and `outputs` one of `jax.ShapeDtypeStruct`s; `body` gets the
    same trees, holding references. With a `cluster`, each "block" is that many, along `MEMBER`.
    With `auto_barriers`, Pallas syncs a warpgroup around each of its writes to shared memory; a
    kernel without them orders its own. A `dependent` kernel is set up while the one before it
    still runs. An input that is a `jax.Ref` may be written to.
    """
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_leaves, output_tree = jax.tree.flatten(outputs)

    def kernel(*refs: Any, **scratch_refs: Any) -> None:
        if dependent and not interpreting():
            # It must not touch global memory before this wait.
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        input_refs = jax.tree.unflatten(input_tree, refs[: len(input_leaves)])
        output_refs = jax.tree.unflatten(output_tree, refs[len(input_leaves) :])
        with jax.enable_x64(False):  # Kernels count in 32 bits, whatever the user's setting.
            body(input_refs, output_refs, **scratch_refs)

    results = plgpu.kernel(
        kernel,
        out_type=tuple(output_leaves),
        scratch_types=scratch or {},
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=(MEMBER,) if cluster > 1 else (),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        interpret=_interpreter.value,
        compiler_params=plgpu.CompilerParams(
            # Every layout in these kernels is explicit, so none needs to be inferred.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=approx_math,
            unsafe_no_auto_barriers=not auto_barriers,
            reduction_scratch_bytes=_REDUCTION_BYTES * reduces_across_warps,
        ),
    )(*_checked(input_leaves))
    # Pallas types every output as the same on all devices, which `shard_map` would believe.
    return jax.tree.unflatten(output_tree, vary_like(results, input_leaves))
