"""All of a model's blocks in one call, and its settings with no weights."""

import collections
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import load_layer, load_layers, load_settings
from tests.support.data import assert_close, normal
from tests.support.marks import slow_except
from tests.support.meshes import make_mesh, roles_of

from .tiny import (
    DOWN,
    FAMILIES,
    QUANTIZED,
    TINY,
    assert_same_layers,
    edit_settings,
    edit_tensors,
    shards_of,
)


def test_a_list_with_a_progress_bar_opens_each_shard_once(monkeypatch, capsys):
    opened, real_open = collections.Counter(), Path.open

    def count(path, *arguments, **options):
        opened[path.name] += 1
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", count)
        layers = load_layers(TINY / "sharded")
    assert "2/2" in capsys.readouterr().err
    needed = set().union(*(shards_of(f"model.layers.{i}.block_sparse_moe") for i in (0, 1)))
    assert {shard: opened[shard] for shard in shards_of("") if opened[shard]} == dict.fromkeys(
        needed, 1
    )
    for number, layer in zip((0, 1), layers, strict=True):
        assert_same_layers(layer, load_layer(TINY / "original", number))


@nnx.jit
@nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
def through(layer, x):
    return x + layer(x)


@pytest.mark.parametrize("axis_type", slow_except([None, "Auto", "Explicit"], None))
@pytest.mark.parametrize("is_quantized", slow_except([False, True], False))
def test_stacked_for_scan(copy, axis_type, is_quantized):
    folder = copy(
        QUANTIZED / "compressed_int8_packed" if is_quantized else FAMILIES / "mixtral/fused"
    )
    if is_quantized:
        edit_settings(folder, {"num_hidden_layers": 2})
        with edit_tensors(folder) as tensors:
            tensors |= {
                n.replace("layers.0", "layers.1"): np.roll(t, 1) for n, t in tensors.items()
            }
    options = {"dtype": jnp.float32, "progress": False}
    second, first = load_layers(folder, [1, 0], **options)
    x = normal(0, (4, first.hidden_size), jnp.float32)
    expected = jax.jit(lambda x: (y := x + first(x)) + second(y))(x)
    if axis_type is None:
        return assert_close(through(load_layers(folder, stacked=True, **options), x), expected)
    mesh = make_mesh(getattr(jax.sharding.AxisType, axis_type), expert=2)
    with jax.set_mesh(mesh):
        parallel = moe_jax.Parallel(**roles_of(mesh))
        stack = load_layers(folder, stacked=True, parallel=parallel, **options)
        assert_close(through(stack, np.asarray(x)), expected)
    assert {a.sharding.spec[:2] for a in jax.tree.leaves(stack.w_up)} == {(None, "expert")}
    assert stack.w_up.get_metadata()["out_sharding"] == (None, "expert", None, None)


def test_4_bit_experts_can_be_loaded_with_fp8_activations():
    source = QUANTIZED / "awq"
    expected = moe_jax.quantize(load_layer(source, 0), "int4", activations="fp8")
    layer = load_layer(source, 0, activations="fp8")
    stack = load_layers(source, [0], stacked=True, progress=False, activations="fp8")
    assert layer.weight_format == stack.weight_format == expected.weight_format
    assert_same_layers(layer, expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("awq", {"activations": "int8"}, "activations must be"),
        ("awq", {"activations": "fp8", "dequantize": True}, "layer 0 loads as floats"),
        ("fp8_block", {"activations": "fp8"}, "fp8_block has no choice of activations"),
    ],
)
def test_other_experts_cannot(name, options, message):
    with pytest.raises(ValueError, match=message):
        load_layer(QUANTIZED / name, 0, **options)


def test_layers_that_differ_are_not_stacked(single):
    with edit_tensors(single) as tensors:
        tensors[DOWN] = tensors[DOWN].astype(np.float32)
    with pytest.raises(ValueError, match=r"Layers 0 and 1 cannot be stacked, .* other formats"):
        load_layers(single, stacked=True, progress=False)
    edit_settings(single, {"num_experts_per_tok": [2, 3]})
    with pytest.raises(ValueError, match="cannot be stacked, as they differ in top_k"):
        load_layers(single, stacked=True, progress=False)


def test_the_settings_alone_build_the_same_architecture(copy):
    folder = copy(FAMILIES / "deepseek_v3/original")
    loaded = load_layer(folder, 1, dtype=jnp.float32)
    (folder / "model.safetensors").unlink()
    settings = load_settings(folder)
    built = nnx.eval_shape(lambda: moe_jax.MoE(**settings, rngs=nnx.Rngs(0)))
    assert (built.routing, built.shared_intermediate_size) == (loaded.routing, 16)
    assert [a.shape for a in jax.tree.leaves(built)] == [a.shape for a in jax.tree.leaves(loaded)]
    assert moe_jax.linen.MoE(**settings).use_selection_bias
