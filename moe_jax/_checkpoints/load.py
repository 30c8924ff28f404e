"""From a checkpoint to a filled `MoE`."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from moe_jax._backends.choice import BACKEND_NAMES
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._checkpoints.block import Block
from moe_jax._checkpoints.config import Config, read_config
from moe_jax._checkpoints.encodings.methods import declared_encoding, undeclared_encoding
from moe_jax._checkpoints.families import FAMILIES, Family
from moe_jax._checkpoints.files import open_source, runs
from moe_jax._checkpoints.reader import Reader
from moe_jax._checkpoints.tensors import Weights
from moe_jax._experts.weights import AXES, MATRICES
from moe_jax._layer.convert import metadata_for
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.parameters import NAMES
from moe_jax._layer.settings import layout_of, sizes_of
from moe_jax._layer.variables import QuantizedWeight
from moe_jax._parallel.config import Parallel
from moe_jax._quant.array import format_of
from moe_jax._quant.stacks import check_range

_ROUTING = "w_router", "b_router", "shared_w_router"


@with_standard_promotion
def load_layer(
    source: str | os.PathLike[str],
    layer: int,
    *,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    parallel: Parallel | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    **settings: Any,
) -> MoE:
    """Loads one MoE block of a Hugging Face checkpoint. Needs the `checkpoints` extra.

    For example, `load_layer("ibm-granite/granite-3.1-1b-a400m-instruct", layer=3)`. Quantised
    experts keep their codes and scales. docs/checkpoints.md lists the families and formats.

    Args:
      source: A folder with config.json and safetensors weights, or the id of a repository on the
        Hugging Face Hub. A folder of that name comes first.
      layer: Which decoder layer, counting from 0; `list_moe_layers` gives the choices.
      dtype: The dtype of the parameters that are not quantised; by default, the stored one.
        Routers are never rounded: they stay as stored unless this is float32.
      backend: As for `MoE`.
      parallel: As for `MoE`. Each device gets only its shard of the experts.
      revision: A branch, tag or commit of the Hub repository.
      token: A Hub access token; by default, the one that huggingface_hub has saved.
      **settings: Any other setting of `MoE` that the checkpoint leaves open, such as
        `router_dtype`.

    Raises:
      OSError: A file is missing or cannot be fetched.
      ValueError: The checkpoint is damaged or unsupported, or has no such layer.
    """
    checks.count("layer", layer, least=0)
    checks.choice("backend", backend, BACKEND_NAMES)
    if dtype is not None:
        checks.float_dtype("dtype", dtype)

    # Whatever config.json can rule out is ruled out before any weights are fetched.
    files = open_source(source, revision, token)
    config = read_config(files)
    family = config.choice("model_type", FAMILIES)
    _check_layer(layer, family, config)
    encoding = declared_encoding(config)
    module = _empty_module(family, config, settings | {"backend": backend, "parallel": parallel})

    block = Block(Weights(files), family, layer)
    reader = Reader(block, encoding or undeclared_encoding(files, block), module.num_experts)
    _fill(module, reader, dtype)
    block.refuse_unused()
    return module


def list_moe_layers(
    source: str | os.PathLike[str], *, revision: str | None = None, token: str | bool | None = None
) -> list[int]:
    """The numbers of a checkpoint's layers that have an MoE block rather than a dense one.

    It reads only config.json. The arguments and errors are those of `load_layer`.
    """
    config = read_config(open_source(source, revision, token))
    return config.choice("model_type", FAMILIES).moe_layers(config)


def _check_layer(layer: int, family: Family, config: Config) -> None:
    moe_layers = family.moe_layers(config)
    if layer in moe_layers:
        return
    if layer < (count := config.count("num_hidden_layers")):
        cause = f"Layer {layer} is dense, according to {config.path}."
    else:
        cause = (
            f"layer must be between 0 and {count - 1}, as num_hidden_layers in {config.path} "
            f"is {count}, but got {layer}."
        )
    raise ValueError(f"{cause} The MoE layers are: {runs(moe_layers)}.")


def _empty_module(family: Family, config: Config, settings: Mapping[str, Any]) -> MoE:
    """A module whose parameters are only shapes, so that no random weights are drawn."""
    arguments = family.arguments(config)
    if fixed := sorted(settings.keys() & {*arguments, "weight_format", "param_dtype"}):
        raise TypeError(f"The checkpoint decides {fixed[0]}, so load_layer does not take it.")

    def build(**settings: Any) -> MoE:
        return nnx.eval_shape(lambda: MoE(**arguments, **settings, rngs=nnx.Rngs(0)))

    try:
        build()
    except ValueError as error:
        raise ValueError(f"{config.path} describes no valid layer: {error}") from error
    return build(**settings)  # Apart, since a mesh that does not fit is no fault of the file's.


def _fill(module: MoE, reader: Reader, dtype: DTypeLike | None) -> None:
    variables = {name: held for name in NAMES if (held := getattr(module, name)) is not None}
    places = {name: reader.locate(name, variable.shape) for name, variable in variables.items()}
    is_quantized = reader.are_quantized([matrix for name in MATRICES for matrix in places[name]])
    for name, pieces in places.items():
        place = functools.partial(_place, module, name)
        if is_quantized and name in MATRICES:
            peers = pieces if name == "w_down" else [*places["w_gate"], *places["w_up"]]
            matrices = reader.read_quantized(pieces, peers, place)
            check_range(f"the checkpoint's {name}", matrices)
            module.weight_format = matrices.format
            setattr(module, name, QuantizedWeight(matrices, metadata_for(module, name)))
        else:
            array = reader.read_floats(pieces, _dtype_for(name, dtype), place)
            variables[name].set_value(array if name in AXES else place(np.asarray(array)))
    stored_dtype = variables["w_router" if is_quantized else "w_up"].dtype
    module.param_dtype = stored_dtype if dtype is None else jnp.dtype(dtype)


def _dtype_for(name: str, wanted: DTypeLike | None) -> DTypeLike | None:
    """None keeps the stored one. A rounded router would choose other experts near a tie."""
    if name == "selection_bias":
        return jnp.float32
    may_round = wanted is not None and jnp.dtype(wanted) != jnp.float32
    return None if name in _ROUTING and may_round else wanted


def _place(module: MoE, name: str, stack: Any) -> Any:
    """Moves a parameter from the host to its devices."""
    if (layout := layout_of(module)) is None:
        return jax.device_put(stack)
    layout = layout.fit(sizes_of(module), format_of(stack))
    mesh = layout.parallel.mesh or jax.sharding.get_mesh()

    def shard(array: Any, spec: jax.P) -> jax.Array:
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(shard, stack, layout.specs(name, stack))
