"""`save_layers` writes the source again, with the layers' values, or else writes nothing."""

import errno
import os
import re
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import MoE, WeightFormat, dequantize, load_layer, quantize, save_layers
from tests.support.marks import slow_except
from tests.support.processes import launch

from .test_quantized import EVERY_CHECKPOINT, EXPERTS, FORMATS
from .tiny import (
    DOWN,
    FAMILIES,
    QUANTIZED,
    TINY,
    assert_same_layers,
    differing_tensors,
    edit_tensors,
    relative_error,
    tensors_of,
)

# What says nothing about the experts' values.
_KEPT = re.compile("input_|weight_shape|g_idx")


def files_of(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def changed(layer, name="w_down"):
    getattr(layer, name)[...] *= -2
    return layer


def test_only_what_changed_differs_and_the_source_is_untouched(sharded, tmp_path):
    (sharded / "templates").mkdir()
    (sharded / "templates/chat.jinja").write_text("{{ messages }}")
    before, layer = files_of(sharded), changed(load_layer(sharded, 0, dtype=jnp.float32))
    save_layers(
        saved := tmp_path / "new/saved", {0: layer, 1: load_layer(sharded, 1)}, like=sharded
    )
    assert files_of(sharded) == before
    assert files_of(saved).keys() == before.keys()
    assert sum(content != before[name] for name, content in files_of(saved).items()) == 1
    assert differing_tensors(saved, sharded) == [DOWN]
    assert_same_layers(load_layer(saved, 0, dtype=jnp.float32), layer)
    assert os.listdir(saved.parent) == ["saved"]


def test_a_source_made_of_read_only_links_is_copied(tmp_path, single):
    (links := tmp_path / "links").mkdir()
    for path in single.iterdir():
        path.chmod(0o444)
        (links / path.name).symlink_to(path)
    (tmp_path / "saved").mkdir()
    save_layers(tmp_path / "saved", {0: changed(load_layer(links, 0))}, like=links)
    assert differing_tensors(single, TINY / "original") == []
    assert differing_tensors(tmp_path / "saved", single) == [DOWN]


def test_other_copies_of_the_weights_are_left_out(single, tmp_path):
    (single / "pytorch_model.bin").write_text("old")
    with pytest.warns(UserWarning, match=r"leaves out pytorch_model\.bin"):
        save_layers(tmp_path / "saved", {}, like=single)
    assert sorted(os.listdir(tmp_path / "saved")) == ["config.json", "model.safetensors"]


def test_values_that_were_only_narrowed_on_loading_keep_their_bits(single, tmp_path):
    with edit_tensors(single) as tensors:
        tensors[DOWN] = tensors[DOWN].astype(np.float32) * np.float32(1.001)
    save_layers(tmp_path / "saved", {0: load_layer(single, 0, dtype=jnp.bfloat16)}, like=single)
    assert differing_tensors(tmp_path / "saved", single) == []


@pytest.mark.parametrize("name", slow_except(FORMATS, "gptq_gpt_oss", "modelopt_nvfp4_fused"))
def test_each_encoding_is_written_bit_for_bit(copy, tmp_path, name):
    """Into a source whose quantised experts have other codes and scales."""
    source, spoiled = QUANTIZED / name, copy(QUANTIZED / name)
    with edit_tensors(spoiled) as tensors:
        for key, tensor in tensors.items():
            if re.search(r"[._]experts?\.", key) and not _KEPT.search(key):
                tensors[key] = np.roll(tensor, 1) if tensor.size > 1 else np.array(tensor + tensor)
    assert differing_tensors(spoiled, source)
    save_layers(tmp_path / "saved", {0: load_layer(source, 0)}, like=spoiled)
    for key in differing_tensors(tmp_path / "saved", source):
        # The layer holds the reciprocal of this one, which two neighbouring numbers may share.
        assert key.endswith("weight_global_scale")
        pair = (tensors_of(folder)[key] for folder in (tmp_path / "saved", source))
        np.testing.assert_array_max_ulp(*pair, 1)


@pytest.mark.parametrize("as_floats", slow_except([True, False]))
@pytest.mark.parametrize("name", EVERY_CHECKPOINT)
def test_each_encoding_survives_a_load_and_a_save(tmp_path, name, as_floats):
    layer = load_layer(QUANTIZED / name, 0, dequantize=as_floats or name not in FORMATS)
    save_layers(tmp_path / "saved", {0: layer}, like=QUANTIZED / name)
    assert files_of(tmp_path / "saved") == files_of(QUANTIZED / name)


@pytest.mark.parametrize("name", slow_except(["awq", "fp8_block_fused", "modelopt_fp8"], "awq"))
def test_changed_floats_are_quantised_with_a_warning(tmp_path, name):
    layer = changed(load_layer(QUANTIZED / name, 0, dequantize=True))
    with pytest.warns(UserWarning, match="quantised layer 0's w_down, as"):
        save_layers(tmp_path / "saved", {0: layer}, like=QUANTIZED / name)
    saved = load_layer(tmp_path / "saved", 0)
    assert saved.weight_format == FORMATS[name]
    assert relative_error(dequantize(saved.experts.w_down), np.asarray(layer.w_down[...])) < 0.02
    assert all(
        "down_proj" in key for key in differing_tensors(tmp_path / "saved", QUANTIZED / name)
    )


@pytest.mark.slow
def test_new_static_input_scales_are_written(tmp_path):
    layer = load_layer(QUANTIZED / "modelopt_fp8", 0)
    layer.w_down.input_scale[...] = jnp.full(3, 0.25)
    save_layers(tmp_path / "saved", {0: layer}, like=QUANTIZED / "modelopt_fp8")
    assert tensors_of(tmp_path / "saved")[f"{EXPERTS}1.down_proj.input_scale"] == 0.25


def as_floats(name, matrix="w_down"):
    return changed(load_layer(QUANTIZED / name, 0, dequantize=True), matrix)


@pytest.mark.filterwarnings("ignore:save_layers quantised")
@pytest.mark.parametrize("growth", slow_except([0.8, 3], 3))
@pytest.mark.parametrize("name", slow_except(["modelopt_nvfp4", "fp8_fused"], "modelopt_nvfp4"))
def test_gate_and_up_keep_a_common_scale(tmp_path, name, growth):
    layer, old = (load_layer(QUANTIZED / name, 0, dequantize=each) for each in (True, False))
    layer.w_up[...] *= growth
    save_layers(tmp_path / "saved", {0: layer}, like=QUANTIZED / name)
    new = load_layer(tmp_path / "saved", 0).experts
    is_fp8 = name == "fp8_fused"
    np.testing.assert_array_equal(
        *(w.scales if is_fp8 else w.global_scale for w in (new.w_gate, new.w_up))
    )
    for saved, wanted in (new.w_gate, layer.w_gate), (new.w_up, layer.w_up):
        assert relative_error(dequantize(saved), np.float32(wanted[...])) < (
            0.04 if is_fp8 else 0.1
        )
    if growth < 1:
        jax.tree.map(np.testing.assert_array_equal, new.w_gate, old.experts.w_gate)


def too_large():
    layer = load_layer(TINY / "original", 0, dtype=jnp.float32)
    layer.w_up[...] = jnp.full_like(layer.w_up[...], jnp.finfo(jnp.float32).max)
    return layer


MISFITS = {
    "top_k=2, but .* calls for 3": (lambda: MoE(16, 8, 5, 2, rngs=nnx.Rngs(0)), TINY / "original"),
    "use_bias=True": (lambda: MoE(16, 8, 5, 3, use_bias=True, rngs=nnx.Rngs(0)), TINY / "original"),
    "BF16, which cannot hold": (too_large, TINY / "original"),
    "w_router must have shape": (
        lambda: jax.tree.map(lambda a: a[None], load_layer(TINY / "original", 0)),
        TINY / "original",
    ),
    "Layer 0 is dense": (lambda: load_layer(TINY / "original", 0), FAMILIES / "qwen3_moe/fused"),
    "is not quantised. Save moe_jax.dequantize": (
        lambda: quantize(load_layer(TINY / "original", 0), WeightFormat("int8")),
        TINY / "original",
    ),
    "shared_w_gate is in .* is not quantised": (
        lambda: quantize(load_layer(QUANTIZED / "gptq_symmetric", 0), "int4", shared=True),
        QUANTIZED / "gptq_symmetric",
    ),
    "reordered groups.*cannot write": (
        lambda: as_floats("gptq_reordered"),
        QUANTIZED / "gptq_reordered",
    ),
    "one scale for several matrices": (  # Here all the experts share one.
        lambda: jax.tree.map(lambda w: 3 * w, as_floats("modelopt_nvfp4_fused", "w_up")),
        QUANTIZED / "modelopt_nvfp4_fused",
    ),
    "servers that fuse the two": (
        lambda: quantize(as_floats("modelopt_nvfp4", "w_up"), "nvfp4"),
        QUANTIZED / "modelopt_nvfp4",
    ),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_layer_that_does_not_fit_leaves_nothing_behind(tmp_path, message):
    make, source = MISFITS[message]
    with pytest.raises(ValueError, match=message):
        save_layers(tmp_path / "saved", {0: make()}, like=source)
    assert os.listdir(tmp_path) == []


def test_nothing_is_overwritten(single, sharded, tmp_path):
    (tmp_path / "link").symlink_to(single)
    for folder in single, single / "inside", tmp_path / "link":
        with pytest.raises(ValueError, match="is the source checkpoint or lies within it"):
            save_layers(folder, {}, like=single)
    for folder in sharded, sharded / "config.json":
        with pytest.raises(FileExistsError, match="overwrites nothing"):
            save_layers(folder, {}, like=single)
    with pytest.raises(TypeError, match=r"as in \{3: layer\}"):
        save_layers(tmp_path / "saved", [load_layer(single, 0)], like=single)


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        save_layers(tmp_path / "saved", {}, like=TINY / "sharded")
    assert os.listdir(tmp_path) == []


DIE_WHILE_WRITING = """
import os, signal, sys, moe_jax
from moe_jax._checkpoints.tensors import Tensor
Tensor.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
layer = moe_jax.load_layer(sys.argv[1], 0)
layer.w_up[...] *= 2
moe_jax.save_layers(sys.argv[2], {0: layer}, like=sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_save_leaves_nothing_that_loads(tmp_path):
    process = launch("-c", DIE_WHILE_WRITING, TINY / "sharded", tmp_path / "saved")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    (partial,) = tmp_path.iterdir()
    assert partial.name.startswith(".saved.partial")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load_layer(partial, 0)
    shutil.rmtree(partial)
