"""From a checkpoint to filled layers, or to their settings."""

import functools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from jax.typing import DTypeLike

from moe_jax._backends.choice import BACKEND_NAMES
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._checkpoints.contents import Contents
from moe_jax._checkpoints.encodings.methods import Quantization
from moe_jax._checkpoints.files import import_extra, open_source
from moe_jax._checkpoints.model import Model
from moe_jax._checkpoints.reader import Reader
from moe_jax._checkpoints.stacking import check_stackable, stack_layers
from moe_jax._checkpoints.tensors import Weights
from moe_jax._layer.convert import quantize
from moe_jax._layer.nnx_module import MoE
from moe_jax._parallel.config import Parallel
from moe_jax._quant.format import resolve_format

type Location = str | os.PathLike[str]


def load_layer(
    source: Location,
    layer: int,
    *,
    dtype: DTypeLike | None = None,
    dequantize: bool = False,
    activations: str | None = None,
    backend: str = "auto",
    parallel: Parallel | None = None,
    ignore_settings: Collection[str] = (),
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
      layer: Which decoder layer, counting from 0; `list_moe_layers` gives the choices. The numbers
        after the last are those of any multi-token-prediction blocks.
      dtype: The dtype of the parameters that are not quantised; by default, the stored one.
        Routers are never rounded: they stay as stored unless this is float32.
      dequantize: Whether to give quantised experts as floats, by default in float32. This also
        takes encodings that no `WeightFormat` holds.
      activations: "fp8" gives 4-bit experts that option of `WeightFormat`, with the same codes.
      backend: As for `MoE`.
      parallel: As for `MoE`. Each process reads only what its own devices hold.
      ignore_settings: Names in config.json that are unknown here, and that you know to be harmless.
      revision: A branch, tag or commit of the Hub repository.
      token: A Hub access token; by default, the one that huggingface_hub has saved.
      **settings: Any other setting of `MoE` that the checkpoint leaves open, such as
        `router_dtype`. With `shared_weight_format=None`, a quantised shared expert becomes floats.

    Raises:
      OSError: A file is missing or cannot be fetched.
      ValueError: The checkpoint is damaged or unsupported, or has no such layer.
    """
    checks.count("layer", layer, least=0)
    (module,) = load_layers(
        source,
        [layer],
        progress=False,
        dtype=dtype,
        dequantize=dequantize,
        activations=activations,
        backend=backend,
        parallel=parallel,
        ignore_settings=ignore_settings,
        revision=revision,
        token=token,
        **settings,
    )
    return module


@overload
def load_layers(
    source: Location,
    layers: Sequence[int] | None = None,
    *,
    stacked: Literal[False] = False,
    **options: Any,
) -> list[MoE]: ...


@overload
def load_layers(
    source: Location, layers: Sequence[int] | None = None, *, stacked: Literal[True], **options: Any
) -> MoE: ...


@with_standard_promotion
def load_layers(
    source: Location,
    layers: Sequence[int] | None = None,
    *,
    stacked: bool = False,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    dequantize: bool = False,
    activations: str | None = None,
    ignore_settings: Collection[str] = (),
    revision: str | None = None,
    token: str | bool | None = None,
    **settings: Any,
) -> list[MoE] | MoE:
    """Loads all of a model's MoE blocks, and opens each shard once.

    It also takes the arguments of `load_layer`, such as `parallel`.

    Args:
      source: As for `load_layer`.
      layers: Which layers, in the order wanted; by default, `list_moe_layers(source)`.
      stacked: Whether to give one `MoE` whose arrays have a leading axis of layers, for `nnx.scan`,
        rather than a list. The layers must then have the same settings and format.
      progress: Whether to show a progress bar, on standard error.
    """
    for name, flag in {"stacked": stacked, "progress": progress, "dequantize": dequantize}.items():
        checks.flag(name, flag)
    checks.choice("backend", settings.get("backend", "auto"), BACKEND_NAMES)
    if dtype is not None:
        checks.float_dtype("dtype", dtype)
    if activations is not None:
        checks.choice("activations", activations, ("fp8",))
    if layers is not None:
        checks.counts("layers", layers, least=0)

    # Whatever config.json can rule out is ruled out before any weights are fetched.
    model = Model(open_source(source, revision, token), ignore_settings)
    numbers = [int(layer) for layer in (model.moe_layers if layers is None else layers)]
    if not numbers:
        cause = f"{model.config.path} describes none" if layers is None else "layers is empty"
        raise ValueError(f"There is no MoE layer to load: {cause}.")
    arguments = {layer: model.arguments(layer) for layer in numbers}
    if stacked:
        check_stackable(arguments)
    keeps_shared = not dequantize and "shared_weight_format" not in settings
    read = functools.partial(Reader, dtype=dtype, dequantize=dequantize, keeps_shared=keeps_shared)
    modules = _each_layer(model, numbers, settings, read, activations)
    if progress:
        bar = import_extra("tqdm.auto", "to show progress").tqdm
        modules = iter(bar(modules, "Loading MoE layers", len(numbers), unit="layer"))
    return stack_layers(modules, numbers) if stacked else list(modules)


def _each_layer(
    model: Model,
    numbers: Sequence[int],
    settings: Mapping[str, Any],
    reader_for: Any,
    activations: str | None,
) -> Iterator[MoE]:
    quantization = Quantization(model.source, model.configs)
    module = model.empty_layer(numbers[0], settings)  # Bad settings raise before any download.
    with Weights(model.source) as weights:
        for index, layer in enumerate(numbers):
            module = model.empty_layer(layer, settings) if index else module
            reader_for(module, Contents(model, weights, quantization, layer, module)).fill()
            if activations is not None:  # One at a time, since switching copies a layer.
                module = _switched(activations, layer, module)
            yield module


def _switched(activations: str, layer: int, module: MoE) -> MoE:
    if (held := resolve_format(module.weight_format)) is None:
        raise ValueError(
            f"activations={activations!r} is for 4-bit experts, but layer {layer} loads as floats."
        )
    return quantize(module, held.name, activations=activations)


def list_moe_layers(
    source: Location,
    *,
    ignore_settings: Collection[str] = (),
    revision: str | None = None,
    token: str | bool | None = None,
) -> list[int]:
    """The numbers of a checkpoint's layers that have an MoE block rather than a dense one.

    It reads only config.json, and so leaves out multi-token-prediction blocks, which a checkpoint
    may declare but not hold. The arguments and errors are those of `load_layer`.
    """
    model = Model(open_source(source, revision, token), ignore_settings)
    for layer in model.moe_layers[:1]:  # An unknown setting may be one that says which they are.
        model.arguments(layer)
    return model.moe_layers


def load_settings(
    source: Location,
    layer: int | None = None,
    *,
    ignore_settings: Collection[str] = (),
    revision: str | None = None,
    token: str | bool | None = None,
) -> dict[str, Any]:
    """The arguments with which `MoE` or `linen.MoE` builds a model's block, with new weights.

    It reads only config.json, and leaves out dtypes and quantisation. `layer` is by default the
    last MoE layer, since some models' first ones differ. The rest is as for `load_layer`.
    """
    model = Model(open_source(source, revision, token), ignore_settings)
    if layer is not None:
        checks.count("layer", layer, least=0)
    return model.arguments(max(model.moe_layers, default=0) if layer is None else int(layer))
