"""The modules behave like Flax's own."""

import dataclasses
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE
from tests.support.data import assert_close, normal

FULL = {
    "use_bias": True,
    "use_router_bias": True,
    "use_selection_bias": True,
    "shared_intermediate_size": 7,
    "use_shared_gate": True,
}
# A stored format: users' checkpoints hold these names and shapes.
PARAMETERS = {
    "w_router": (8, 4),
    "b_router": (4,),
    "w_gate": (4, 8, 6),
    "w_up": (4, 8, 6),
    "w_down": (4, 6, 8),
    "b_gate": (4, 6),
    "b_up": (4, 6),
    "b_down": (4, 8),
    "shared_w_router": (8, 1),
    "shared_w_gate": (8, 7),
    "shared_w_up": (8, 7),
    "shared_w_down": (7, 8),
    "shared_b_gate": (7,),
    "shared_b_up": (7,),
    "shared_b_down": (8,),
}
X = np.random.default_rng(0).standard_normal((5, 8), np.float32)


def shapes(tree):
    return {name: array.shape for name, array in tree.items()}


def test_nnx_parameter_names_and_shapes():
    layer = nnx.eval_shape(
        lambda: MoE(8, 6, 4, 2, **FULL, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    )
    assert shapes(nnx.to_pure_dict(nnx.state(layer, nnx.Param))) == PARAMETERS
    assert isinstance(layer.selection_bias, moe_jax.SelectionBias)
    assert (layer.selection_bias.shape, layer.selection_bias.dtype) == ((4,), jnp.float32)
    plain = MoE(8, 6, 4, 2, activation="gelu", rngs=nnx.Rngs(0))
    assert set(nnx.state(plain)) == {"w_router", "w_up", "w_down"}


def test_linen_has_the_same_parameters_and_results():
    module = moe_jax.linen.MoE(8, 6, 4, 2, **FULL)
    variables = module.init(jax.random.key(0), X)
    assert shapes(variables["params"]) == PARAMETERS
    assert shapes(variables["router_state"]) == {"selection_bias": (4,)}

    layer = MoE(8, 6, 4, 2, **FULL, rngs=nnx.Rngs(0))
    variables["router_state"]["selection_bias"] = normal(0, (4,), jnp.float32)
    nnx.update(layer, variables["params"] | variables["router_state"])
    options = {"mask": np.arange(5) < 4, "return_aux": True}
    for from_linen, from_nnx in [
        (module.apply(variables, X, **options), layer(X, **options)),
        (module.apply(variables, X, method="route"), layer.route(X)),
        (module.bind(variables).experts, layer.experts),
    ]:
        jax.tree.map(np.testing.assert_array_equal, from_linen, from_nnx)


def test_linen_takes_the_same_settings():
    arguments = inspect.signature(MoE.__init__).parameters
    ours = {name: a.default for name, a in arguments.items() if name not in ("self", "rngs")}
    theirs = {
        field.name: inspect.Parameter.empty
        if field.default is dataclasses.MISSING
        else field.default
        for field in dataclasses.fields(moe_jax.linen.MoE)
        if field.name not in ("parent", "name")
    }
    assert theirs == ours


@pytest.mark.parametrize("batch_axis", [(), (0,)])
def test_initialisers_see_one_experts_fan_in(batch_axis):
    init = nnx.initializers.lecun_normal(batch_axis=batch_axis)
    layer = MoE(256, 64, 16, 2, shared_intermediate_size=64, kernel_init=init, rngs=nnx.Rngs(0))
    for matrix, fan_in in [(layer.w_up, 256), (layer.w_down, 64), (layer.shared_w_up, 256)]:
        assert matrix[...].std() == pytest.approx(fan_in**-0.5, rel=0.03)
    assert not np.array_equal(layer.w_up[0], layer.w_up[1])
    assert not np.array_equal(layer.w_up[...], layer.w_gate[...])


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda *_: jnp.ones((4, 8, 6)), r"shape \(1, 8, 6\), but it gave \(4, 8, 6\)"),
        (lambda *_: nnx.initializers.lecun_normal(), "but it gave function"),
        (None, "kernel_init must be a function"),
    ],
    ids=["all the experts", "no array", "none"],
)
def test_a_bad_initialiser_is_refused(init, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MoE(8, 6, 4, 2, kernel_init=init, rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_building_leaks_no_tracer():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), ("expert", None, None))
    with jax.checking_leaks():
        assert MoE(8, 6, 4, 2, rngs=nnx.Rngs(0)).w_up.shape == (4, 8, 6)
        moe_jax.linen.MoE(8, 6, 4, 2, kernel_init=init).init(jax.random.key(0), X)


def test_down_init_sets_only_the_down_matrices():
    layer = MoE(8, 6, 4, 2, **FULL, down_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    assert not layer.w_down[...].any()
    assert not layer.shared_w_down[...].any()
    assert layer.w_up[...].all()


@pytest.mark.slow
def test_nnx_sharding_metadata():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("expert",))
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("expert", None, None))
    metadata = {"w_down": {"out_sharding": (None, "expert", None)}}
    with jax.set_mesh(mesh):
        layer = MoE(
            8,
            6,
            4,
            2,
            **FULL,
            kernel_init=init,
            param_metadata=metadata,
            backend="xla",
            rngs=nnx.Rngs(0),
        )
        y = nnx.jit(lambda layer: layer(X))(layer)
    assert layer.w_up[...].addressable_shards[0].data.shape == (2, 8, 6)
    assert layer.w_down[...].addressable_shards[0].data.shape == (4, 3, 8)
    assert_close(y, MoE(8, 6, 4, 2, **FULL, rngs=nnx.Rngs(0))(X))


def test_linen_sharding_metadata():
    init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("expert", "in", "out"))
    metadata = {"w_down": {"out_sharding": (None, "mlp", None)}}
    module = moe_jax.linen.MoE(8, 6, 4, 2, **FULL, kernel_init=init, param_metadata=metadata)
    variables = module.init(jax.random.key(0), X)
    specs = nn.get_partition_spec(variables)["params"]
    assert (specs["w_up"], specs["w_down"]) == (
        jax.P("expert", "in", "out"),
        jax.P(None, "mlp", None),
    )
    assert jax.jit(module.apply)(variables, X).shape == X.shape


def test_optax_trains_everything_but_the_selection_bias():
    layer = MoE(8, 6, 4, 2, **FULL, backend="xla", rngs=nnx.Rngs(0))
    layer.selection_bias[...] = jnp.full(4, 0.5)
    before = nnx.to_pure_dict(nnx.state(layer))
    optimizer = nnx.Optimizer(layer, optax.adamw(1e-2, weight_decay=0.1), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        loss = nnx.remat(lambda layer: ((layer(X) - X) ** 2).mean())
        value, gradients = nnx.value_and_grad(loss)(layer)
        optimizer.update(layer, gradients)
        return value

    # Weight decay would move a parameter that has no gradient too.
    gradients = nnx.grad(lambda layer: (layer(X) ** 2).sum())(layer)
    assert all(jnp.abs(gradient).max() > 1e-3 for gradient in jax.tree.leaves(gradients))
    losses = [step(layer, optimizer) for _ in range(30)]
    after = nnx.to_pure_dict(nnx.state(layer))
    assert losses[-1] < losses[0] / 4
    assert [name for name in after if np.array_equal(after[name], before[name])] == [
        "selection_bias"
    ]


def test_orbax_restores_into_an_abstract_layer(tmp_path):
    layer = MoE(8, 6, 4, 2, **FULL, rngs=nnx.Rngs(1))
    graph, abstract_state = nnx.split(
        nnx.eval_shape(lambda: MoE(8, 6, 4, 2, **FULL, rngs=nnx.Rngs(0)))
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "layer", abstract_state))
    np.testing.assert_array_equal(restored(X), layer(X))


def test_the_down_matrices_split_the_same_axis_as_the_others():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), ("expert", "embed", "mlp"))
    layer = moe_jax.linen.MoE(8, 6, 4, 2, kernel_init=init)
    params = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 8)))["params"]
    assert params["w_up"].names == ("expert", "embed", "mlp")
    assert params["w_down"].names == ("expert", "mlp", "embed")
