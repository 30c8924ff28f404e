"""Writes tiny_quantized/: a small checkpoint in each quantised format, and what it stands for.

Beside each are the experts' values, as the format's own library reads them, and the output of
transformers' block with those values. Needs no JAX, but:

    pip install torch==2.13.0 transformers==5.27.1 compressed-tensors==0.21.0
    pip install nvidia-modelopt==0.49.0 gptqmodel==7.6.0 autoawq==0.2.9
    python tests/checkpoints/make_tiny_quantized.py
"""

import functools
import shutil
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
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FOLDER = Path(__file__).with_name("tiny_quantized")
# Changes to the families' settings, for a first layer that is sparse and has few experts.
CHANGES = {
    "glm4_moe": {"n_routed_experts": 2, "first_k_dense_replace": 0},
    "gpt_oss": {"num_local_experts": 3},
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
        save_file(named, self.folder / "model.safetensors")
        self.save_expected()

    def save_expected(self):
        hidden = self.model.config.hidden_size
        x = torch.randn(1, 8, hidden)
        step = 1 if hidden < 128 else 5  # Only a sample of large matrices, to keep the file small.
        values = {f"w_{name}": w.mT[:, ::step, ::step] for name, w in self.stacks().items()}
        y = output_of(self.block, x)
        np.savez_compressed(self.folder / "expected.npz", x=x, y=y, step=step, **values)


def replace(weight, values):
    """Checks that the values are the weight's own, in the same order, before taking them."""
    assert values.dtype == torch.float32 and (values - weight).norm() < 0.2 * weight.norm()
    weight.copy_(values)


def write_linears(checkpoint, encode, config, with_shared=False):
    for module, weight in checkpoint.linears(with_shared).items():
        # Outputs of one sign, which get the zero points 0 and 15.
        weight[2], weight[5] = weight[2].abs(), -weight[5].abs()
        tensors, values = encode(weight.contiguous())
        replace(weight, values)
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
            return replace(weight, codes.float() * scales)
        values = NVFP4QTensor(weight.shape, torch.float32, codes).dequantize(
            scale=scales, double_scale=tensors[f"{scale_name}_2"], block_sizes={-1: 16}
        )
        return replace(weight, values)

    for module, weight in checkpoint.linears(with_shared=True).items():
        if (name := f"{checkpoint.prefix}.{module}.weight") in tensors:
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


def write_gptq(checkpoint, **options):
    config = QuantizeConfig(bits=4, desc_act=False, offload_to_disk=False, **options)
    write_linears(checkpoint, functools.partial(quantizers.gptq, config), config.to_dict())


def int4_scheme(**options):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, **options))


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.set_grad_enabled(False)

    config = FineGrainedFP8Config()
    encode = functools.partial(quantizers.transformers_fp8, config)
    write_linears(Checkpoint("fp8_block", "glm4_moe", 256, 128), encode, config.to_dict(), True)
    config = FineGrainedFP8Config(scale_fmt="ue8m0")
    write_fused_fp8(Checkpoint("fp8_block_fused", "glm4_moe", 128, 256), config)
    config = FineGrainedFP8Config(weight_block_size=None)
    write_fused_fp8(Checkpoint("fp8_fused", "qwen3_moe"), config)

    write_mxfp4(Checkpoint("mxfp4", "gpt_oss", 64, 64))

    write_modelopt(Checkpoint("modelopt_fp8", "qwen3_moe"), modelopt.FP8_DEFAULT_CFG)
    write_modelopt(Checkpoint("modelopt_nvfp4", "qwen3_moe"), modelopt.NVFP4_DEFAULT_CFG)
    write_modelopt(Checkpoint("modelopt_nvfp4_fused", "llama4_text"), modelopt.NVFP4_DEFAULT_CFG)

    for name, scheme in {
        "compressed_nvfp4": preset("NVFP4", ["Linear"]),
        "compressed_fp8": preset("FP8", ["Linear"]),
        "compressed_int4_channel": int4_scheme(strategy="channel"),
        "compressed_int4_zeros": int4_scheme(group_size=32, symmetric=False),
    }.items():
        write_compressed_tensors(Checkpoint(name, "qwen3_moe"), scheme)
    checkpoint = Checkpoint("compressed_fp8_block", "glm4_moe", 136, 144)  # Short last blocks.
    write_compressed_tensors(checkpoint, preset("FP8_BLOCK", ["Linear"]))

    write_gptq(Checkpoint("gptq", "qwen3_moe"), group_size=32, sym=False)
    write_gptq(Checkpoint("gptq_v2", "qwen3_moe"), group_size=32, sym=False, format="gptq_v2")
    write_gptq(Checkpoint("gptq_symmetric", "llama4_text"), group_size=-1, sym=True)

    config = AwqConfig(q_group_size=32)
    encode = functools.partial(quantizers.awq, config)
    write_linears(Checkpoint("awq", "qwen2_moe"), encode, config.to_transformers_dict(), True)


if __name__ == "__main__":
    main()
