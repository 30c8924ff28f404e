"""Checkpoints that every release must open, with the same results."""

import jax
import pytest
from flax import nnx, serialization

import moe_jax
from tests.stored.cases import COLLECTIONS, FOLDER, SETTINGS, inputs_for, variables_of
from tests.support.data import assert_close
from tests.support.formats import OPTIONS
from tests.support.marks import slow_except

every_layer = pytest.mark.parametrize("name", slow_except(SETTINGS, *SETTINGS.keys() - OPTIONS))


def read(name):
    stored = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    return stored["variables"], stored["x"], stored["y"]


def layout(variables):
    return jax.tree.map(lambda array: f"{array.dtype}{array.shape}", variables)


def test_every_file_is_opened():
    assert {path.stem for path in FOLDER.iterdir()} == SETTINGS.keys()


@every_layer
def test_opens_in_nnx(name):
    variables, x, y = read(name)
    layer = nnx.eval_shape(lambda: moe_jax.MoE(**SETTINGS[name], backend="xla", rngs=nnx.Rngs(0)))
    assert layout(variables_of(layer)) == layout(variables)
    for collection, arrays in variables.items():
        state = nnx.state(layer, COLLECTIONS[collection])
        nnx.replace_by_pure_dict(state, arrays)
        nnx.update(layer, state)
    assert_close(nnx.jit(lambda layer: layer(x, **inputs_for(SETTINGS[name])))(layer), y)


@every_layer
def test_opens_in_linen(name):
    variables, x, y = read(name)
    module = moe_jax.linen.MoE(**SETTINGS[name], backend="reference")
    inputs = inputs_for(SETTINGS[name])
    assert layout(jax.eval_shape(module.init, jax.random.key(0), x, **inputs)) == layout(variables)
    assert_close(jax.jit(module.apply)(variables, x, **inputs), y)
