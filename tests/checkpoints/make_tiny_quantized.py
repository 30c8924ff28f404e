"""Writes tiny_quantized/: a small checkpoint in each quantised format, and what it stands for.

Beside each are the experts' values, as the format's own library reads them, and the output of
transformers' block with those values. Needs no JAX, but:

    pip install torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0
    pip install nvidia-modelopt==0.49.0 gptqmodel==7.6.0 autoawq==0.2.9
    python tests/checkpoints/make_tiny_quantized.py

It writes only the folders that are missing.
"""

import copy
import functools
import json
from pathlib import Path

import make_quantizers as quantizers
import modelopt.torch.quantization as modelopt
import numpy as np
import torch
from awq.models._config import AwqConfig
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization import preset_name_to_scheme as preset
from gptqmodel import QuantizeConfig
from make_tiny_families import MODELS, build, moe_blocks, output_of
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FOLDER = Path(__file__).with_name("tiny_quantized")
# Changes to the families' settings, for a first layer that is sparse and has few experts.
CHANGES = {
    "glm4_moe": {"n_routed_experts": 2, "first_k_dense_replace": 0},
    "gpt_oss": {"num_local_experts": 3},
    "mixtral": {"num_local_experts": 2},
    "llama4_text": {"num_local_experts": 3},
    "qwen2_moe": {"num_experts": 3, "mlp_only_layers": [], "shared_expert_intermediate_size": 32},
    "qwen3_moe": {"num_experts": 3, "decoder_sparse_step": 1},
}


class Checkpoint:
    """A model of one layer, whose weights are replaced by quantised values as they are encoded."""

    def __init__(self, name, family, hidden=64, width=96):
        self.folder = FOLDER / name
        sizes = {"hidden_size": hidden, "intermediate_size": width, "moe_intermediate_size": width}
        self.settings = MODELS[family][1] | sizes | CHANGES[family]
        self.settings |= {"num_hidden_layers": 1, "head_dim": 8}
        self.model = build(MODELS[family][0], self.settings).float()
        self.block = moe_blocks(self.model)[0]
        self.is_input_major = family in ("gpt_oss", "llama4_text")
        self.prefix = next(n for n, module in self.model.named_modules() if module is self.block)
        self.tensors = {
            name: tensor.clone() if "correction_bias" in name else tensor.bfloat16()
            for name, tensor in self.block.state_dict().items()
            if name not in ("experts.gate_up_proj", "experts.down_proj")
        }

    def stacks(self):
        """Views of the experts' matrices, [E, outputs, inputs]."""
        gate_up, down = self.block.experts.gate_up_proj, self.block.experts.down_proj
        if self.is_input_major:
            gate_up, down = gate_up.mT, down.mT
        is_interleaved = self.model.config.model_type == "gpt_oss"
        gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if is_interleaved else gate_up.chunk(2, 1)
        return {"gate": gate, "up": up, "down": down}

    def linears(self, with_shared=False):
        """Views of matrices, by the names they have when each expert is a module."""
        routed = {
            f"experts.{expert}.{name}_proj": weight
            for name, stack in self.stacks().items()
            for expert, weight in enumerate(stack)
        }
        shared = {
            name.removesuffix(".weight"): weight
            for name, weight in self.block.named_parameters()
            if with_shared and name.startswith("shared_expert") and "_proj" in name
        }
        return routed | shared

    def save(self, quantization_config):
        self.model.config.quantization_config = quantization_config
        self.model.config.save_pretrained(self.folder)
        named = {f"{self.prefix}.{name}": t.contiguous() for name, t in self.tensors.items()}
        if self.model.config.model_type == "mixtral":
            named = {as_in_mixtral(name): tensor for name, tensor in named.items()}
        save_file(named, self.folder / "model.safetensors")
        self.save_expected()

    def save_expected(self):
        hidden = self.model.config.hidden_size
        x = torch.randn(1, 8, hidden)
        step = 1 if hidden < 128 else 5  # Only a sample of large matrices, to keep the file small.
        values = {f"w_{name}": w.mT[:, ::step, ::step] for name, w in self.stacks().items()}
        y = output_of(self.block, x)
        np.savez_compressed(self.folder / "expected.npz", x=x, y=y, step=step, **values)


def as_in_mixtral(name):
    for new, old in {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj"}.items():
        name = name.replace(old, new)
    return name.replace("down_proj", "w2")


def replace(weight, values, tolerance=0.2):
    """Checks that the values are the weight's own, in the same order, before taking them."""
    assert values.dtype == torch.float32 and (values - weight).norm() < tolerance * weight.norm()
    weight.copy_(values)


def write_linears(checkpoint, encode, config, with_shared=False, tolerance=0.2):
    for module, weight in checkpoint.linears(with_shared).items():
        # Outputs of one sign, which get the zero points 0 and 15.
        weight[2], weight[5] = weight[2].abs(), -weight[5].abs()
        tensors, values = encode(weight.contiguous())
        replace(weight, values, tolerance)
        checkpoint.tensors.pop(f"{module}.weight", None)
        checkpoint.tensors |= {f"{module}.{member}": t for member, t in tensors.items()}
    checkpoint.save(config)


def write_fused_fp8(checkpoint, config):
    for name, stack in checkpoint.block.experts.named_parameters():
        tensors, values = quantizers.transformers_fp8(config, stack)
        replace(stack, values)
        checkpoint.tensors[f"experts.{name}"] = tensors["weight"]
        checkpoint.tensors[f"experts.{name}_scale_inv"] = tensors["weight_scale_inv"]
    checkpoint.save(config.to_dict())


def write_mxfp4(checkpoint):
    """transformers' own writer needs a GPU, so ModelOpt encodes and transformers decodes."""
    for name in ("gate_up_proj", "down_proj"):
        stack = getattr(checkpoint.block.experts, name)
        codes, scales = MXFP4QTensor.quantize(stack.mT.contiguous(), 32)
        scales = scales.reshape(*stack.mT.shape[:2], -1)
        blocks = codes._quantized_data.reshape(*scales.shape, 16)
        replace(stack, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        checkpoint.tensors |= {f"experts.{name}_blocks": blocks, f"experts.{name}_scales": scales}
    checkpoint.save(Mxfp4Config().to_dict())


def write_modelopt(checkpoint, recipe):
    model = build(checkpoint.model.config.model_type, checkpoint.settings)
    model.config.architectures = [type(model).__name__]

    def calibrate(model):
        x = torch.randn(1, 256, model.config.hidden_size, dtype=torch.bfloat16)
        model(inputs_embeds=x)
        moe_blocks(model)[0](x)  # The static scales must cover inputs as large as the tests'.

    modelopt.quantize(model, recipe, calibrate)
    export_hf_checkpoint(model, export_dir=checkpoint.folder)
    (checkpoint.folder / "generation_config.json").unlink()
    tensors = load_file(checkpoint.folder / "model.safetensors")

    def read_back(weight, codes_name, scale_name, orient=lambda tensor: tensor):
        codes, scales = orient(tensors[codes_name]), orient(tensors[scale_name])
        if codes.dtype != torch.uint8:
            return replace(weight, codes.float() * (scales[:, None] if scales.ndim else scales))
        values = NVFP4QTensor(weight.shape, torch.float32, codes).dequantize(
            scale=scales, double_scale=tensors[f"{scale_name}_2"], block_sizes={-1: 16}
        )
        return replace(weight, values)

    for module, weight in checkpoint.linears(with_shared=True).items():
        usual = f"{checkpoint.prefix}.{module}.weight"
        for name in {usual, as_in_mixtral(usual)}:
            if name in tensors:
                read_back(weight, name, f"{name}_scale")
    for module, stack in checkpoint.block.experts.named_parameters():
        if (name := f"{checkpoint.prefix}.experts.{module}") in tensors:
            read_back(stack.mT, name, f"{name}_weight_scale", _outputs_first)
    checkpoint.save_expected()


def _outputs_first(tensor):
    return tensor.mT.contiguous() if tensor.ndim else tensor


def write_compressed_tensors(checkpoint, scheme):
    encode = functools.partial(quantizers.compressed_tensors, scheme)
    write_linears(checkpoint, encode, quantizers.compressed_tensors_config(scheme))


def write_two_config_groups(checkpoint):
    experts = int4_scheme(targets=["re:.*experts.*"], group_size=32)
    groups = {"attention": preset("FP8_DYNAMIC", ["Linear"]), "experts": experts}
    model = copy.deepcopy(checkpoint.model)
    config = quantizers.compressed_tensors_model_config(model, config_groups=groups)
    encode = functools.partial(quantizers.compressed_tensors, int4_scheme(group_size=32))
    write_linears(checkpoint, encode, config)


def write_only_the_cache(checkpoint):
    config = quantizers.compressed_tensors_model_config(
        copy.deepcopy(checkpoint.model),
        config_groups={},
        kv_cache_scheme=QuantizationArgs(num_bits=8, type="float"),
    )
    write_linears(checkpoint, lambda w: ({"weight": w.bfloat16()}, w), config)


def gptq_config(**options):
    return QuantizeConfig(**{"bits": 4, "desc_act": False, "offload_to_disk": False} | options)


def write_gptq(checkpoint, **options):
    config = gptq_config(**options)
    encode = functools.partial(quantizers.gptq, config)
    write_linears(checkpoint, encode, config.to_dict(), tolerance=0.8 / min(config.bits, 4))


def write_gptq_dynamic(checkpoint):
    rules = {"-:.*self_attn.*": {}, r"+:.*\.experts\.": {"bits": 4, "group_size": 32}}
    whole = gptq_config(bits=8, group_size=64, dynamic=rules)
    name = "model.layers.0.block_sparse_moe.experts.0.w1"
    own = gptq_config(**{key: whole.dynamic_get(name, key) for key in ("bits", "group_size")})
    write_linears(checkpoint, functools.partial(quantizers.gptq, own), whole.to_dict())


def write_gpt_oss_as_linears(checkpoint):
    """Each expert has one linear layer for gate and up, whose outputs take turns."""
    config = gptq_config(group_size=32, sym=False)
    for name in ("gate_up_proj", "down_proj"):
        biases = checkpoint.tensors.pop(f"experts.{name}_bias")
        for expert, weight in enumerate(getattr(checkpoint.block.experts, name).mT):
            tensors, values = quantizers.gptq(config, weight.contiguous())
            replace(weight, values)
            for member, tensor in (tensors | {"bias": biases[expert].clone()}).items():
                checkpoint.tensors[f"experts.{name}s.{expert}.{member}"] = tensor
    checkpoint.save(config.to_dict())


def write_deepseek_fp4(checkpoint):
    """ModelOpt encodes the routed experts and transformers decodes them. The shared one is fp8."""
    config = FineGrainedFP8Config(scale_fmt="ue8m0")
    for module, weight in checkpoint.linears(with_shared=True).items():
        if module.startswith("shared"):
            tensors, values = quantizers.transformers_fp8(config, weight)
            codes, scales = tensors.values()
        else:
            codes, scales = MXFP4QTensor.quantize(weight.contiguous(), 32)
            codes = codes._quantized_data.view(torch.int8)
            scales = scales.reshape(len(weight), -1).view(torch.float8_e8m0fnu)
            values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        replace(weight, values)
        checkpoint.tensors |= {f"{module}.weight": codes, f"{module}.scale": scales}
    checkpoint.model.config.expert_dtype = "fp4"
    settings = config.to_dict()
    del settings["expert_dtype"]  # The publisher has it beside the quantisation settings.
    checkpoint.save(settings)


def write_modelopt_mixed(checkpoint):
    recipe = copy.deepcopy(modelopt.W4A16_NVFP4_CFG)
    for kind in ("weight", "input"):
        fp8 = {"num_bits": (4, 3), "axis": None}
        recipe["quant_cfg"].append({"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": fp8})
    write_modelopt(checkpoint, recipe)
    config = json.loads((checkpoint.folder / "config.json").read_bytes())
    assert config["quantization_config"]["quant_algo"] == "MIXED_PRECISION"


def write_fp8_block(checkpoint):
    config = FineGrainedFP8Config()
    encode = functools.partial(quantizers.transformers_fp8, config)
    write_linears(checkpoint, encode, config.to_dict(), with_shared=True)


def write_awq(checkpoint):
    config = AwqConfig(q_group_size=32)
    encode = functools.partial(quantizers.awq, config)
    write_linears(checkpoint, encode, config.to_transformers_dict(), with_shared=True)


def int4_scheme(targets=("Linear",), **options):
    weights = QuantizationArgs(**{"num_bits": 4} | options)
    return QuantizationScheme(targets=list(targets), weights=weights)


def compressed(scheme):
    scheme = preset(scheme, ["Linear"]) if isinstance(scheme, str) else scheme
    return functools.partial(write_compressed_tensors, scheme=scheme)


def by_modelopt(recipe):
    return functools.partial(write_modelopt, recipe=recipe)


def by_gptq(**options):
    return functools.partial(write_gptq, **options)


def fused_fp8(**options):
    return functools.partial(write_fused_fp8, config=FineGrainedFP8Config(**options))


SMALL = "mixtral", 64, 32
# By folder: the writer, the family, and maybe H and I.
CASES = {
    "fp8_block": (write_fp8_block, "glm4_moe", 256, 128),
    "fp8_block_fused": (fused_fp8(scale_fmt="ue8m0"), "glm4_moe", 128, 256),
    "fp8_fused": (fused_fp8(weight_block_size=None), "qwen3_moe"),
    "fp8_with_fp4_experts": (write_deepseek_fp4, "glm4_moe", 128, 128),
    "mxfp4": (write_mxfp4, "gpt_oss", 64, 64),
    "modelopt_fp8": (by_modelopt(modelopt.FP8_DEFAULT_CFG), "qwen3_moe"),
    "modelopt_fp8_channel": (by_modelopt(modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG), *SMALL),
    "modelopt_mixed": (write_modelopt_mixed, *SMALL),
    "modelopt_nvfp4": (by_modelopt(modelopt.NVFP4_DEFAULT_CFG), "qwen3_moe"),
    "modelopt_nvfp4_fused": (by_modelopt(modelopt.NVFP4_DEFAULT_CFG), "llama4_text"),
    "compressed_cache": (write_only_the_cache, "mixtral", 16, 8),
    "compressed_fp8": (compressed("FP8"), "qwen3_moe"),
    "compressed_fp8_block": (compressed("FP8_BLOCK"), "glm4_moe", 136, 144),  # Short last blocks.
    "compressed_fp8_channel": (compressed("FP8_DYNAMIC"), *SMALL),
    "compressed_int4_channel": (compressed(int4_scheme(strategy="channel")), "qwen3_moe"),
    "compressed_int4_zeros": (compressed(int4_scheme(group_size=32, symmetric=False)), "qwen3_moe"),
    "compressed_int8": (compressed("W8A8"), *SMALL),
    "compressed_int8_packed": (
        compressed(int4_scheme(num_bits=8, group_size=32, symmetric=False)),
        *SMALL,
    ),
    "compressed_mixed": (write_two_config_groups, *SMALL),
    "compressed_mxfp4": (compressed("MXFP4A16"), *SMALL),
    "compressed_nvfp4": (compressed("NVFP4"), "qwen3_moe"),
    "gptq": (by_gptq(group_size=32, sym=False), "qwen3_moe"),
    "gptq_dynamic": (write_gptq_dynamic, *SMALL),
    "gptq_gpt_oss": (write_gpt_oss_as_linears, "gpt_oss", 64, 32),
    "gptq_int2": (by_gptq(bits=2, group_size=16, sym=False), *SMALL),
    "gptq_int8": (by_gptq(bits=8, group_size=32, sym=True), *SMALL),
    "gptq_reordered": (by_gptq(group_size=32, sym=False, desc_act=True), *SMALL),
    "gptq_symmetric": (by_gptq(group_size=-1, sym=True), "llama4_text"),
    "gptq_v2": (by_gptq(group_size=32, sym=False, format="gptq_v2"), "qwen3_moe"),
    "awq": (write_awq, "qwen2_moe"),
}


def main():
    torch.set_grad_enabled(False)
    for name, (write, *model) in CASES.items():
        if not (FOLDER / name).exists():
            write(Checkpoint(name, *model))


if __name__ == "__main__":
    main()
