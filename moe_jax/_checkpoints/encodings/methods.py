"""From a checkpoint's quantisation settings to each matrix's encoding.

A rule is looked at only for a matrix that is stored as codes. So what the settings say about
attention or its cache never matters, and neither do their lists of what they leave out.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.encodings import fp4, fp8
from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.encodings.integers import Integers
from moe_jax._checkpoints.files import Source, read_json
from moe_jax._checkpoints.stored import Stored
from moe_jax._checkpoints.tensors import FLOATS
from moe_jax._quant.schemes import SCHEMES

CODES = "weight", "weight_packed", "qweight", "blocks"  # What any method calls a matrix's codes.
_MODELOPT_FILE = "hf_quant_config.json"


class Method(NamedTuple):
    rule: Callable[[Config, Stored], Encoding]
    takes: dict[str, str]  # For the table in docs/checkpoints.md: what loads, and in which format.


class Quantization:
    def __init__(self, source: Source, configs: Sequence[Config]) -> None:
        """Refuses at once what rules out every layer, so that no weights are fetched for it."""
        self._source, self._declared = source, None
        # A multimodal model may describe its quantisation at any level.
        if config := next((c for c in configs if c.values.get("quantization_config")), None):
            settings = config.section("quantization_config")
            expert_dtype = configs[0].values.get("expert_dtype") or "fp8"
            settings = settings.with_defaults(expert_dtype=expert_dtype)
            for key in "transform_config", "moe_sparsity_config":
                if settings.values.get(key):
                    raise settings.unsupported(key, "It takes only checkpoints without one.")
            is_modelopt = "quant_algo" in settings.values  # It has not always written its name.
            method = (
                METHODS["modelopt"] if is_modelopt else settings.choice("quant_method", METHODS)
            )
            self._declared = functools.partial(method.rule, settings)

    def encoding_of(self, matrix: Stored) -> Encoding:
        if self._declared:
            return self._declared(matrix)
        if self._own_file is None:
            codes = matrix.tensor(*CODES)
            if codes.dtype in FLOATS:  # It only has the name of codes.
                raise matrix.block.weights.lacks([matrix.block.full_name(matrix.name)])
            raise ValueError(
                f"{codes} is stored as {codes.dtype}, but config.json has no quantization_config "
                f"to say how to read that, and there is no {_MODELOPT_FILE}."
            )
        return _modelopt(self._own_file, matrix)

    @functools.cached_property
    def _own_file(self) -> Config | None:
        """Looked for only when it is needed: offline, its absence cannot be confirmed."""
        path = self._source.find(_MODELOPT_FILE)
        return Config(path, read_json(path)).section("quantization") if path else None


def _modules(matrix: Stored) -> Iterator[str]:
    """What a rule may call the matrix. Some writers rename tensors but not the rules for them."""
    names = matrix.block.full_name(matrix.name), *matrix.block.aliases(matrix.name)
    return (name.removesuffix(".weight") for name in names)


def _no_rule(settings: Config, key: str, matrix: Stored) -> ValueError:
    codes = matrix.tensor(*CODES)
    return ValueError(
        f"{codes} is stored as {codes.dtype}, but nothing in {settings.prefix}{key} in "
        f"{settings.path} says how to read that."
    )


def _matches(settings: Config, key: str, pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise settings.unsupported(key, f"{pattern!r} is no regular expression: {error}.") from None


def _no_format(settings: Config, key: str, detail: str) -> str:
    return str(settings.unsupported(key, detail))


def _blocks(settings: Config, key: str, is_static: bool, **options: bool) -> Encoding:
    if len(block := settings.integers(key)) != 2 or 0 in block:
        raise settings.unsupported(key, "A block has two positive sizes.")
    obstacle = None
    if tuple(block) != fp8.BLOCK:
        obstacle = _no_format(settings, key, "The fp8_block format has blocks of 128 × 128.")
    elif is_static:
        static_key = "activation_scheme" if "activation_scheme" in settings else key
        obstacle = _no_format(settings, static_key, "With blocks, activations' scales are dynamic.")
    return fp8.encoding((block[0], block[1]), is_static=is_static, obstacle=obstacle, **options)


def _fp8(settings: Config, matrix: Stored) -> Encoding:
    settings = settings.with_defaults(activation_scheme="dynamic", scale_fmt="float")
    if settings.one_of("expert_dtype", "fp8", "fp4") == "fp4" and matrix.expert is not None:
        return fp4.DEEPSEEK
    is_static = settings.choice("activation_scheme", {"dynamic": False, "static": True})
    if "weight_block_size" not in settings:
        settings.one_of("scale_fmt", "float")
        return fp8.encoding(fp8.PER_MATRIX, is_static=is_static)
    power_of_two = settings.choice("scale_fmt", {"float": False, "ue8m0": True})
    return _blocks(settings, "weight_block_size", is_static, power_of_two=power_of_two)


_MODELOPT = {
    "FP8": fp8.encoding(fp8.PER_MATRIX, is_static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8.encoding(fp8.PER_CHANNEL),
    "NVFP4": fp4.MODELOPT,
    "W4A16_NVFP4": fp4.MODELOPT,
}


def _modelopt(settings: Config, matrix: Stored) -> Encoding:
    if settings.one_of("quant_algo", *_MODELOPT, "MIXED_PRECISION") != "MIXED_PRECISION":
        return settings.choice("quant_algo", _MODELOPT)
    layers = settings.section("quantized_layers")
    for module in _modules(matrix):
        parts = module.split(".")  # A rule may name the matrix, or a module that holds it.
        for name in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
            if name in layers:
                return layers.section(name).choice("quant_algo", _MODELOPT)
    if settings.values.get("quant_method") == "fp8":  # It requantised a part of such a model.
        return _fp8(settings, matrix)
    raise _no_rule(settings, "quantized_layers", matrix)


def _integers(settings: Config, bits_key: str, is_symmetric: bool) -> Integers:
    bits, size = settings.one_of(bits_key, 2, 4, 8), settings.count("group_size", least=-1)
    group, obstacle = size if size > 0 else None, None
    if (name := f"int{bits}") not in SCHEMES:
        obstacle = _no_format(settings, bits_key, "The integer formats have 4 or 8 bits.")
    elif group not in SCHEMES[name].group_sizes:
        obstacle = _no_format(settings, "group_size", "The formats' groups are 32, 64 or 128 long.")
    return Integers(bits, group, is_symmetric, obstacle)


def _gptq(settings: Config, matrix: Stored) -> Encoding:
    if "dynamic" in settings:  # The first pattern that matches overrides the other settings.
        rules, module = settings.section("dynamic"), next(_modules(matrix))
        for key in rules.values:
            if _matches(settings, "dynamic", re.sub("^[+-]:", "", key), module):
                if key.startswith("-:"):
                    raise _no_rule(settings, "dynamic", matrix)
                values = {**settings.values, **rules.section(key).values}
                settings = dataclasses.replace(settings, values=values)
                break
    settings = settings.with_defaults(
        checkpoint_format=settings.values.get("format") or "gptq",
        desc_act=False,
        static_groups=False,
    )
    integers = _integers(settings, "bits", settings.flag("sym"))
    if settings.flag("desc_act") and not settings.flag("static_groups") and integers.group:
        obstacle = _no_format(settings, "desc_act", "No weight format holds reordered groups.")
        integers = dataclasses.replace(integers, obstacle=obstacle)
    return integers.gptq(
        is_v1=settings.choice("checkpoint_format", {"gptq": True, "gptq_v2": False})
    )


def _awq(settings: Config, _: Stored) -> Encoding:
    settings = settings.with_defaults(version=settings.values.get("format") or "gemm")
    settings.one_of("version", "gemm", "GEMM")
    settings.one_of("bits", 4)
    return _integers(settings, "bits", not settings.one_of("zero_point", True)).awq()


def _compressed_tensors(settings: Config, matrix: Stored) -> Encoding:
    group = _config_group(settings, matrix)
    rules: dict[str, Callable[[Config], Encoding]] = {
        "float-quantized": _compressed_floats,
        "int-quantized": functools.partial(_compressed_integers, is_packed=False),
        "mxfp4-pack-quantized": lambda _: fp4.COMPRESSED_MX,
        "naive-quantized": _compressed_naively,
        "nvfp4-pack-quantized": lambda _: fp4.COMPRESSED_NV,
        "pack-quantized": functools.partial(_compressed_integers, is_packed=True),
    }
    return (group if "format" in group else settings).choice("format", rules)(group)


def _config_group(settings: Config, matrix: Stored) -> Config:
    """As in compressed-tensors: a name comes before a pattern, and that before a class."""
    sections = settings.section("config_groups")
    groups = [group for group in map(sections.section, sections.values) if "weights" in group]
    if len(groups) == 1:
        return groups[0]
    by_target = {target: group for group in groups for target in group.strings("targets")}
    patterns = sorted(target for target in by_target if target.startswith("re:"))
    for module in _modules(matrix):
        matching = [p for p in patterns if _matches(settings, "config_groups", p[3:], module)]
        for target in module, *matching, "Linear":
            if target in by_target:
                return by_target[target]
    raise _no_rule(settings, "config_groups", matrix)


def _compressed_naively(group: Config) -> Encoding:
    if group.section("weights").one_of("type", "int", "float") == "float":
        return _compressed_floats(group)
    return _compressed_integers(group, is_packed=False)


def _compressed_integers(group: Config, is_packed: bool) -> Encoding:
    weights = group.section("weights")
    if weights.one_of("strategy", "group", "channel") == "channel":
        weights = weights.with_defaults(group_size=-1)
    if not is_packed:
        weights.one_of("num_bits", 8)
    return _integers(weights, "num_bits", weights.flag("symmetric")).compressed(is_packed=is_packed)


def _compressed_floats(group: Config) -> Encoding:
    weights, has_activations = group.section("weights"), "input_activations" in group
    is_static = has_activations and not group.section("input_activations").flag("dynamic")
    blocks = {"tensor": fp8.PER_MATRIX, "channel": fp8.PER_CHANNEL, "block": None}
    if block := weights.choice("strategy", blocks):
        encoding = fp8.encoding(block, is_static=is_static)
    else:
        encoding = _blocks(weights, "block_structure", is_static)
    if has_activations:
        return encoding
    obstacle = _no_format(group, "input_activations", "The fp8 formats quantise activations too.")
    return dataclasses.replace(encoding, format=obstacle)


METHODS = {
    "awq": Method(_awq, {"`gemm`, with zero points": "int4"}),
    "compressed-tensors": Method(
        _compressed_tensors,
        {
            "`float-quantized`, by tensor or by channel": "fp8",
            "`float-quantized`, in blocks of 128 × 128": "fp8_block",
            "`pack-quantized`, with 4 bits": "int4",
            "`pack-quantized` or `int-quantized`, with 8 bits": "int8",
            "`mxfp4-pack-quantized`": "mxfp4",
            "`nvfp4-pack-quantized`": "nvfp4",
        },
    ),
    "fp8": Method(
        _fp8,
        {
            "one scale a matrix, with dynamic or static activation scales": "fp8",
            "blocks of 128 × 128, with `scale_fmt` `float` or `ue8m0`": "fp8_block",
            "`expert_dtype` `fp4`": "mxfp4",
        },
    ),
    "gptq": Method(
        _gptq, {f"`gptq` or `gptq_v2`, with {bits} bits": f"int{bits}" for bits in (4, 8)}
    ),
    "modelopt": Method(
        _modelopt,
        {
            f"`{name}`, alone or in `MIXED_PRECISION`": getattr(encoding.format, "name", "")
            for name, encoding in _MODELOPT.items()
        },
    ),
    "mxfp4": Method(lambda *_: fp4.GPT_OSS, {"gpt-oss's blocks and scales": "mxfp4"}),
}
