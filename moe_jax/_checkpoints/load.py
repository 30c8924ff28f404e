"""From a checkpoint to a filled `MoE`."""

import os

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from moe_jax import _checks
from moe_jax._backends import BACKEND_NAMES
from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.families import FAMILIES, Family, Matrices
from moe_jax._checkpoints.sources import open_source
from moe_jax._checkpoints.weights import Weights
from moe_jax._layer import MoE


def load_layer(
    source: str | os.PathLike[str],
    layer: int,
    *,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    revision: str | None = None,
    token: str | bool | None = None,
) -> MoE:
    """Loads one MoE block of a GraniteMoE checkpoint. Needs the `checkpoints` extra.

    For example, `load_layer("ibm-granite/granite-3.1-1b-a400m-instruct", layer=3)`.

    Args:
      source: A folder with config.json and safetensors weights, or the id of a repository on the
        Hugging Face Hub. A folder of that name comes first.
      layer: Which decoder layer, counting from 0.
      dtype: The dtype of the parameters; by default, the one they are stored in.
      backend: As for `MoE`.
      revision: A branch, tag or commit of the Hub repository.
      token: A Hub access token; by default, the one that huggingface_hub has saved.

    Raises:
      OSError: A file is missing or cannot be fetched.
      ValueError: The checkpoint is damaged or unsupported, or has no such layer.
    """
    _checks.count("layer", layer, least=0)
    _checks.choice("backend", backend, BACKEND_NAMES)
    if dtype is not None:
        _checks.float_dtype("dtype", dtype)

    # Whatever config.json can rule out is ruled out before any weights are fetched.
    files = open_source(source, revision, token)
    config = Config(files)
    family = config.choice("model_type", FAMILIES)
    config.refuse_quantised()
    if layer >= (num_layers := config.count("num_hidden_layers")):
        raise ValueError(
            f"layer must be between 0 and {num_layers - 1}, as num_hidden_layers in "
            f"{config.path} is {num_layers}, but got {layer}."
        )
    module = _empty_module(family, config, backend)

    weights = Weights(files)
    for tensor in family.tensors:
        _fill(module, tensor, weights, family.spellings(tensor, layer), dtype)
    module.param_dtype = jnp.result_type(module.experts.w_up)
    return module


def _empty_module(family: Family, config: Config, backend: str) -> MoE:
    """A module whose parameters are only shapes, so that no random weights are drawn."""
    settings = family.settings(config)
    try:
        return nnx.eval_shape(lambda: MoE(**settings, backend=backend, rngs=nnx.Rngs(0)))
    except ValueError as error:
        raise ValueError(f"{config.path} describes no valid layer: {error}") from error


def _fill(
    module: MoE, tensor: Matrices, weights: Weights, spellings: list[str], dtype: DTypeLike | None
) -> None:
    """The host's copy of the tensor is freed on return, before the next is read."""
    shape = tensor.stored_shape(getattr(module, tensor.parameters[0]).shape)
    for name, value in tensor.split(weights.read(spellings, shape)).items():
        getattr(module, name).set_value(jnp.asarray(value, dtype))
