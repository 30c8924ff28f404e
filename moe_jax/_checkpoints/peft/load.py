"""From a folder that PEFT wrote to layers with adapters."""

import contextlib
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from moe_jax._base import checks
from moe_jax._checkpoints.block import ROOT
from moe_jax._checkpoints.files import Source, listing, open_source, runs
from moe_jax._checkpoints.model import Model
from moe_jax._checkpoints.peft.config import AdapterConfig
from moe_jax._checkpoints.peft.targets import (
    WEIGHTS,
    WRAPPER,
    Factors,
    Target,
    held_targets,
    target_of,
)
from moe_jax._checkpoints.save import checked_layers
from moe_jax._checkpoints.tensors import FLOATS, Shard
from moe_jax._experts.weights import MATRICES, SHARED, adapter_names
from moe_jax._layer.adapters import add_lora
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.parameters import shapes_of
from moe_jax._layer.settings import matrices_of


class _Piece(NamedTuple):
    """The adapter of one matrix: for all the experts, or for the target's own."""

    matrix: str
    target: Target
    factors: Factors


def load_adapters(
    source: str | os.PathLike[str],
    layers: Mapping[int, MoE],
    *,
    like: str | os.PathLike[str],
    dtype: DTypeLike = jnp.float32,
    ignore_others: bool = False,
    ignore_settings: Collection[str] = (),
    revision: str | None = None,
    token: str | bool | None = None,
) -> dict[int, MoE]:
    """Copies of the layers, as `add_lora` makes them, with the LoRA adapters that PEFT saved.

    A layer takes the largest rank among its adapters, and the others are filled up with zeros. A
    layer that has none in the file is returned as it is.

    Args:
      source: A folder with adapter_config.json, or the id of such a repository on the Hub.
      layers: By decoder layer, the base model's `MoE`, in any weight format.
      like: The base model: a folder, or the id of a Hub repository. Only its config.json is read,
        from the main branch.
      dtype: The adapters' dtype.
      ignore_others: Whether to leave out the tensors that are for anything but these layers'
        experts, such as attention or a router. Otherwise they are an error. Leaving out any
        within these layers' own blocks gives a warning.
      ignore_settings: Names in config.json or adapter_config.json that are unknown here, and that
        you know to be harmless.
      revision: A branch, tag or commit of `source`.
      token: As for `load_layer`.

    Raises:
      OSError: A file is missing or cannot be fetched.
      ValueError: The adapters are damaged, are not plain LoRA, or do not fit the layers.
    """
    layers = checked_layers(layers)
    checks.flag("ignore_others", ignore_others)
    model = Model(open_source(like, None, token), ignore_settings)
    for number, layer in layers.items():
        model.check_layer(number, layer)
        if layer.lora_rank:
            raise ValueError(f"layers[{number}] has adapters already. Pass its base layer instead.")
    adapters = open_source(source, revision, token)
    with contextlib.closing(_File(adapters, model, ignore_settings)) as file:
        pieces = {number: file.pieces(number, layer) for number, layer in layers.items()}
    if not any(pieces.values()):
        raise ValueError(
            f"{file.shard.path} has no adapters for the experts of layers {runs(sorted(layers))}. "
            f"It holds {listing(file.unused, 3)}."
        )
    file.refuse_unused(layers, ignore_others)
    return {
        number: _adapted(layer, pieces[number], file.config, dtype) if pieces[number] else layer
        for number, layer in layers.items()
    }


class _File:
    """Hands out each layer's adapters, and notes which tensors were never asked for."""

    def __init__(self, source: Source, model: Model, ignore_settings: Collection[str]) -> None:
        self.config = AdapterConfig(source, ignore_settings)
        if (path := source.find(WEIGHTS)) is None:
            raise FileNotFoundError(
                f"{source} has no {WEIGHTS}, and pickles are never opened, since they can run "
                f"code. It holds {listing(source.names())}."
            )
        self.shard, self._model = Shard(path, "rb"), model
        self._tensors = self.shard.tensors
        for held, spelled in model.family.held.respelled:
            self._tensors = {
                key if held in key else key.replace(spelled, held): tensor
                for key, tensor in self._tensors.items()
            }
        self.unused = set(self._tensors)

    def close(self) -> None:
        self.shard.close()

    def refuse_unused(self, layers: Collection[int], ignore_others: bool) -> None:
        """What is left within these layers' own blocks changes what they compute."""
        names = "|".join(re.escape(name) for n in layers for name in self._model.names_of(n))
        blocks = "|".join(re.escape(f"{block}.") for block in self._model.family.blocks)
        pattern = re.compile(
            rf"{re.escape(WRAPPER)}{ROOT}(?:{names})(?:{blocks or 'router|experts'})(.*)"
        )
        within = {match.string: match[1] for match in map(pattern.match, self.unused) if match}
        if of_experts := [key for key, rest in within.items() if rest.startswith("experts")]:
            raise ValueError(
                f"{self.shard.path} has {listing(of_experts, 3)}, which the target_parameters of "
                "adapter_config.json do not account for."
            )
        if self.unused and not ignore_others:
            raise ValueError(
                f"{self.shard.path} also has {listing(within or self.unused, 3)}, which are not "
                "for the experts of these layers. If you apply those yourself, pass "
                "ignore_others=True."
            )
        if within:
            warnings.warn(
                f"load_adapters left out {listing(within, 3)}, which belong to these layers' own "
                "blocks. Until you add them, the layers compute something else than PEFT does.",
                stacklevel=3,
            )

    def pieces(self, number: int, layer: MoE) -> list[_Piece]:
        names, shapes = "|".join(map(re.escape, self._model.names_of(number))), shapes_of(layer)
        matches = map(re.compile(rf"{re.escape(WRAPPER)}({ROOT}(?:{names}))").match, self.unused)
        found: list[_Piece] = []
        for prefix in sorted({match[1] for match in matches if match}):
            targets = [
                target
                for target in dict.fromkeys(_candidates(self._model, prefix, layer.num_experts))
                if shapes.keys() >= set(target.layout.parameters)
                and (self.config.names_parameter(target) or not target.is_stacked)
            ]
            for target in targets:
                if target.is_stacked or not self.unused.isdisjoint(target.keys(targets)):
                    found += self._read(target, target.keys(targets), shapes)
        return found

    def _read(
        self, target: Target, keys: tuple[str, str], shapes: Mapping[str, tuple[int, ...]]
    ) -> list[_Piece]:
        *stack, inputs, outputs = shapes[target.layout.parameters[0]]
        count, rank = stack[0] if target.is_stacked else 1, self.config.rank_of(target)
        a, b = map(self._take, keys, target.shapes(count, inputs, outputs, rank))
        adapters = _without_zeros(target.unpack(a, b, count), self.config.rank)
        return [_Piece(matrix, target, factors) for matrix, factors in adapters.items()]

    def _take(self, key: str, shape: tuple[int, int]) -> np.ndarray:
        if (tensor := self._tensors.get(key)) is None:
            raise ValueError(f"{self.shard.path} lacks the tensor {key}.")
        if tensor.shape != shape:
            raise ValueError(
                f"{tensor} has shape {tensor.shape}, but the layer and the adapter's rank call for "
                f"{shape}."
            )
        self.unused.discard(key)
        return tensor.checked(FLOATS, shape).read(tuple(map(range, shape))).astype(np.float32)


def _candidates(model: Model, prefix: str, experts: int) -> Iterator[Target]:
    """What transformers 5 holds, and then the linear layers that earlier versions had."""
    family = model.family
    yield from held_targets(model, prefix)
    for block in family.blocks or [""]:
        for layout in family.layouts:
            first = layout.parameters[0]
            if first.removeprefix(SHARED) not in MATRICES:
                continue
            if first.startswith(SHARED):
                yield target_of(family, prefix, block, layout)
            elif "{expert}" in layout.name:
                yield from (target_of(family, prefix, block, layout, e) for e in range(experts))


def _without_zeros(adapters: dict[str, Factors], rank: int) -> dict[str, Factors]:
    """Undoes the padding with which `Target.pack` puts gate's and up's adapters in one tensor."""
    if len(adapters) == 1:
        return adapters
    (gate, (a, b_gate)), (up, (_, b_up)) = adapters.items()
    if a.shape[2] == 2 * rank and not (b_gate[:, rank:].any() or b_up[:, :rank].any()):
        return {gate: (a[..., :rank], b_gate[:, :rank]), up: (a[..., rank:], b_up[:, rank:])}
    return {name: factors for name, factors in adapters.items() if factors[1].any()} or adapters


def _adapted(layer: MoE, pieces: list[_Piece], config: AdapterConfig, dtype: DTypeLike) -> MoE:
    """The layer has one rank and one alpha, so a B whose scale differs takes the ratio in."""
    rank = max(piece.factors[0].shape[2] for piece in pieces)
    alpha, adapted = config.alpha_of(pieces[0].target, rank), {piece.matrix for piece in pieces}
    matrices = matrices_of(layer)
    targets: str | list[str] = [name for name in matrices if name in adapted]
    if targets == [name for name in matrices if name in MATRICES]:
        targets = "routed"
    elif targets == matrices:
        targets = "all"
    tuned = add_lora(layer, rank, alpha, targets=targets, dtype=dtype, rngs=nnx.Rngs(0))
    for matrix in sorted(adapted):
        variables = [getattr(tuned, name) for name in adapter_names(matrix)]
        a, b = (np.zeros(variable.shape, np.float32) for variable in variables)
        is_filled = np.zeros(a.shape[:-2], bool)
        for _, target, (own_a, own_b) in (piece for piece in pieces if piece.matrix == matrix):
            where = ... if target.expert is None else target.expert
            if is_filled[where].any():
                raise ValueError(f"The adapters have {target.name} under another name too.")
            is_filled[where], own_rank = True, own_a.shape[2]
            a[where][..., :own_rank] = own_a
            b[where][..., :own_rank, :] = own_b * (config.alpha_of(target, rank) / alpha)
        for variable, values in zip(variables, (a, b), strict=True):
            sharding = variable[...].sharding
            on_mesh = sharding if isinstance(sharding, jax.NamedSharding) else None
            variable.set_value(jax.device_put(values.astype(dtype), on_mesh))
    return tuned
