"""From a checkpoint's quantisation settings to its encoding. What has none is refused by name."""

from moe_jax._checkpoints.block import Block
from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.encodings import fp4, fp8, int4
from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.files import Source, read_json
from moe_jax._checkpoints.tensors import FLOATS
from moe_jax._quant.format import WeightFormat

_MODELOPT_FILE = "hf_quant_config.json"
_INT4_GROUP_SIZES = {32: 32, 64: 64, 128: 128, -1: None}


def declared_encoding(config: Config) -> Encoding | None:
    """The encoding that config.json names, if any."""
    if not config.values.get("quantization_config"):
        return None
    settings = config.section("quantization_config")
    if "quant_algo" in settings:  # ModelOpt has not always written a quant_method.
        return _modelopt(settings)
    return settings.choice("quant_method", _METHODS)(settings)


def undeclared_encoding(source: Source, block: Block) -> Encoding | None:
    """For a config.json that names none: ModelOpt may keep its settings in a file of their own."""
    codes = next((tensor for tensor in block.tensors() if tensor.dtype not in FLOATS), None)
    if codes is None:
        return None  # Without a look for that file: offline, its absence cannot be confirmed.
    path = source.find(_MODELOPT_FILE)
    if path is None:
        raise ValueError(
            f"{codes} is stored as {codes.dtype}, but config.json has no quantization_config to "
            f"say how to read that, and there is no {_MODELOPT_FILE}."
        )
    return _modelopt(Config(path, read_json(path)).section("quantization"))


def _fp8(settings: Config) -> Encoding:
    settings = settings.with_defaults(activation_scheme="dynamic")
    if "weight_block_size" not in settings:
        return settings.choice("activation_scheme", {"dynamic": fp8.DYNAMIC, "static": fp8.STATIC})
    settings.one_of("weight_block_size", [fp8.BLOCK, fp8.BLOCK])
    return settings.choice("activation_scheme", {"dynamic": fp8.BLOCKS})


def _modelopt(settings: Config) -> Encoding:
    encodings = {"FP8": fp8.STATIC, "NVFP4": fp4.MODELOPT, "W4A16_NVFP4": fp4.MODELOPT}
    return settings.choice("quant_algo", encodings)


def _int4_format(settings: Config, bits: str, zero_point: bool) -> WeightFormat:
    settings.one_of(bits, 4)
    return WeightFormat("int4", settings.choice("group_size", _INT4_GROUP_SIZES), zero_point)


def _gptq(settings: Config) -> Encoding:
    settings = settings.with_defaults(
        checkpoint_format=settings.values.get("format") or "gptq",
        desc_act=False,
        static_groups=False,
    )
    weight_format = _int4_format(settings, "bits", zero_point=not settings.flag("sym"))
    is_reordered = settings.flag("desc_act") and not settings.flag("static_groups")
    if is_reordered and weight_format.group_size is not None:
        raise settings.unsupported("desc_act", "The int4 format cannot hold reordered groups.")
    is_v1 = settings.choice("checkpoint_format", {"gptq": True, "gptq_v2": False})
    return int4.gptq(weight_format, is_v1=is_v1)


def _awq(settings: Config) -> Encoding:
    settings = settings.with_defaults(version=settings.values.get("format") or "gemm")
    settings.one_of("version", "gemm", "GEMM")
    return int4.awq(_int4_format(settings, "bits", settings.one_of("zero_point", True)))


def _compressed_tensors(settings: Config) -> Encoding:
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.values.get(key):
            raise settings.unsupported(key, "It takes only checkpoints without one.")
    layouts = {
        "pack-quantized": _packed_integers,
        "nvfp4-pack-quantized": lambda _: fp4.COMPRESSED,
        "float-quantized": _floats,
    }
    encoding_of = settings.choice("format", layouts)
    groups = settings.section("config_groups")
    if len(groups.values) != 1:
        raise settings.unsupported("config_groups", "It takes one group for the whole model.")
    return encoding_of(groups.section(*groups.values))


def _packed_integers(group: Config) -> Encoding:
    weights = group.section("weights")
    if weights.one_of("strategy", "group", "channel") == "channel":
        weights = weights.with_defaults(group_size=-1)
    return int4.compressed(_int4_format(weights, "num_bits", not weights.flag("symmetric")))


def _floats(group: Config) -> Encoding:
    weights = group.section("weights")
    if "input_activations" not in group:
        raise group.unsupported("input_activations", "The fp8 formats quantise activations too.")
    if weights.one_of("strategy", "tensor", "block") == "block":
        weights.one_of("block_structure", [fp8.BLOCK, fp8.BLOCK])
        return fp8.BLOCKS
    return fp8.DYNAMIC if group.section("input_activations").flag("dynamic") else fp8.STATIC


_METHODS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: fp4.GPT_OSS,
}
