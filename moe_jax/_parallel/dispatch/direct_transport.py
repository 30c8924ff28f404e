"""Rows that a kernel writes into its peers' memory, with a stand-in where there is no GPU."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental.compute_on import compute_on

from moe_jax._base.context import with_standard_promotion
from moe_jax._base.device import current_device
from moe_jax._base.indexing import take
from moe_jax._parallel.dispatch.exchange import spans, spans_hosts
from pallas_kernels.contract import Gpu, vary_like

_UNWRITTEN = 0x7FFF7FFF  # NaN in every float type, and no expert's id.
# Beside a matmul, a few blocks keep the links busy and leave it the other SMs.
_BLOCKS_PER_SM, _BLOCKS_BESIDE = 2, 32


class Link(NamedTuple):
    """Region j of a buffer goes to the rank that lies `distances[j]` further on along `axes`."""

    axes: tuple[str, ...]
    distances: range
    gpu: Gpu | None  # None for the stand-in.
    is_beside_work: bool = False  # Whether it runs on a stream of its own.

    @property
    def reversed(self) -> "Link":
        start, stop = self.distances.start, self.distances.stop
        return self._replace(distances=range(-start, -stop, -self.distances.step))

    @with_standard_promotion
    def push(
        self, tree: Any, sources: jax.Array | None, counts: jax.Array
    ) -> tuple[Any, jax.Array]:
        """`push_rows`, for a pytree of matrices in any dtype."""
        arrays, structure = jax.tree.flatten(tree)
        # Under `vmap`, every rank sends the elements in the same order.
        send = sequential_vmap(self._emulate if self.gpu is None else self._launch)
        operands = [*map(_as_words, arrays)], sources, counts
        moved, received = send(*vary_like(operands, operands))
        return jax.tree.unflatten(structure, map(_from_words, moved, arrays)), received

    def _launch(self, *operands: Any) -> Any:
        from pallas_kernels.hopper.push import push_rows

        assert self.gpu is not None
        blocks = _BLOCKS_BESIDE if self.is_beside_work else _BLOCKS_PER_SM * self.gpu.sms
        push = functools.partial(push_rows, axes=self.axes, distances=self.distances, blocks=blocks)
        if self.is_beside_work:
            device = jax.memory.Space.Device
            push = compute_on(push, compute_type="gpu_stream:1", out_memory_spaces=device)
        return push(*operands)

    def _emulate(self, arrays: list[jax.Array], sources: Any, counts: jax.Array) -> Any:
        ranks = lax.axis_size(self.axes)

        def shift(regions: jax.Array) -> jax.Array:
            def to(distance: int) -> list[tuple[int, int]]:
                return [(rank, (rank + distance) % ranks) for rank in range(ranks)]

            pairs = zip(regions, self.distances, strict=True)
            return jnp.stack([lax.ppermute(region, self.axes, to(d)) for region, d in pairs])

        def move(array: jax.Array) -> jax.Array:
            rows = array if sources is None else take(array, sources)
            regions = rows.reshape(len(counts), -1, rows.shape[1])
            is_written = jnp.arange(regions.shape[1]) < counts[:, None]
            return shift(jnp.where(is_written[..., None], regions, _UNWRITTEN)).reshape(rows.shape)

        return [*map(move, arrays)], shift(counts)


def check_mesh(groups: np.ndarray) -> None:
    """Mosaic's barrier spans the whole mesh, so all of that must be on one host."""
    if (device := current_device()).is_gpu and not device.is_hopper:
        raise ValueError(f"A direct dispatch needs H100s or H200s, not {device.name}. Use 'auto'.")
    if spans_hosts(groups.reshape(1, -1)):
        raise ValueError(
            "A direct dispatch needs every device of the mesh on one host, with no NCCL_HOSTID. "
            "dispatch='auto' works anywhere."
        )
    # In JAX 0.11, some programs' buffers are not aligned as NCCL needs in order to share them.
    if spans(groups.reshape(1, -1), "process_index") and jax.__version_info__ < (0, 12):
        raise ValueError(
            "A direct dispatch between processes needs JAX 0.12. dispatch='auto' works anywhere."
        )
    ids = sorted(each.id for each in groups.flat)
    if device.is_gpu and ids != list(range(len(ids))):
        raise ValueError(
            f"A direct dispatch needs a mesh whose devices' ids count up from 0, not {ids}. "
            "Choose the cards with CUDA_VISIBLE_DEVICES."
        )


def _as_words(array: jax.Array) -> jax.Array:
    if (per_word := 4 // array.dtype.itemsize) > 1:
        padded = jnp.pad(array, ((0, 0), (0, -array.shape[1] % per_word)))
        array = padded.reshape(len(array), -1, per_word)
    return lax.bitcast_convert_type(array, jnp.int32)


def _from_words(words: jax.Array, like: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(words, like.dtype).reshape(len(words), -1)[:, : like.shape[1]]
