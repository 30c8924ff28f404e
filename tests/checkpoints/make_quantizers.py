"""For make_tiny_quantized.py: one matrix through each library's own writer and reader.

Each function takes a float32 matrix [outputs, inputs]. It returns the library's tensors, by
member name, and the float32 values that the library reads back from them.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import compressed_tensors.quantization as ct
import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def linear(weight, dtype):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=dtype).requires_grad_(False)
    layer.weight.copy_(weight)
    return layer


def transformers_fp8(config, weight):
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"layer.weight": weight}).values()
    values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, values


def gptq(config, weight):
    outputs, inputs = weight.shape
    size = inputs if config.group_size == -1 else config.group_size
    order = torch.randperm(inputs) if config.desc_act else torch.arange(inputs)
    back, weight = order.argsort(), weight[:, order]
    quantizer = Quantizer(config)
    quantizer.configure(perchannel=True)
    quantizer.find_params(weight.reshape(-1, size), weight=True)
    rounded = quantizer.quantize(weight.reshape(-1, size)).reshape(weight.shape)[:, back]
    layer = TorchLinear(config.bits, config.group_size, config.sym, False, inputs, outputs)
    layer.pack_original(
        linear(rounded, torch.float16),
        quantizer.scale.reshape(outputs, -1),
        quantizer.zero.reshape(outputs, -1),
        back.int() // size,
    )
    scales, layer.scales = layer.scales, layer.scales.float()  # So that products are not rounded.
    layer.post_init()
    values = layer.dequantize_weight().T
    if config.format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "g_idx")}
    return tensors | {"scales": scales}, values


def awq(config, weight):
    size = config.q_group_size
    options = SimpleNamespace(group_size=size, zero_point=True, w_bit=4)
    rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, weight.half())
    layer = WQLinear_GEMM.from_linear(
        linear(rounded, torch.float16), 4, size, scales=scales.T, zeros=zeros.T
    )
    values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
    return layer.state_dict(), values.T


def compressed_tensors_config(scheme):
    return _config_of(_calibrated(scheme, torch.ones(128, 128)))


def compressed_tensors_model_config(model, **settings):
    """For a whole model, whose experts become linear layers under Mixtral's names."""
    for layer in model.model.layers:
        experts = torch.nn.ModuleList(
            torch.nn.ModuleDict({f"w{i}": torch.nn.Linear(64, 64, bias=False) for i in (1, 2, 3)})
            for _ in range(model.config.num_local_experts)
        )
        layer.block_sparse_moe, layer.mlp = torch.nn.ModuleDict({"experts": experts}), None
    ct.apply_quantization_config(model, ct.QuantizationConfig(**settings))
    return _config_of(model)


def _config_of(model):
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text("{}")
        compressor.update_config(folder)
        return json.loads(path.read_bytes())["quantization_config"]


def compressed_tensors(scheme, weight):
    model = _calibrated(scheme, weight)
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    tensors = model[0].state_dict()
    scales = tensors["weight_scale"].float()  # So that products are not rounded.
    if scheme.weights.type == "int" and "weight_packed" in tensors:
        widened = tensors | {"weight_scale": scales}
        return tensors, PackedQuantizationCompressor.decompress(widened, scheme)["weight"]
    if tensors["weight_scale"].dtype == torch.uint8:
        return tensors, MXFP4PackedCompressor.decompress(tensors, scheme)["weight"].float()
    codes = tensors.get("weight")
    if codes is None:
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
    global_scale = tensors.get("weight_global_scale")
    return tensors, ct.dequantize(codes, scales, args=scheme.weights, global_scale=global_scale)


def _calibrated(scheme, weight):
    """A model of one layer, whose scales come from each block's least and greatest weights."""
    model = torch.nn.Sequential(linear(weight, torch.bfloat16))
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    layer, args = model.requires_grad_(False)[0], scheme.weights
    block = args.block_structure or (1, args.group_size or weight.shape[1])
    block = weight.shape if args.strategy == "tensor" else block
    high, negated_low = torch.max_pool2d(torch.stack([weight, -weight]), block, ceil_mode=True)
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zero_points = calculate_qparams(-negated_low, high, args, global_scale)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    if not args.symmetric:
        layer.weight_zero_point.copy_(zero_points)
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).uniform_(0.1, 0.2)
    return model
