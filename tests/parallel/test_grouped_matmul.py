"""`grouped_matmul` with sharded operands."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from moe_jax import grouped_matmul, quantize
from tests.support.compiler import absent_h100s, assert_clean, compile_for_h100
from tests.support.data import assert_close, normal
from tests.support.grouped import assert_all_close, both_passes, widened
from tests.support.marks import slow_except
from tests.support.meshes import collectives_in, make_mesh
from tests.support.targets import TRITON_SLOW, on

P = jax.P
SIZES = jnp.array([5, 0, 14, 3])
# The specs of lhs, rhs and the result, and the collectives that the forward pass needs.
SPLITS = {
    "columns": (P(), P(None, None, "tensor"), P(None, "tensor"), set()),
    "rows and columns": (P("data"), P(None, None, "tensor"), P("data", "tensor"), set()),
    "depth": (P("data", "tensor"), P(None, "tensor"), P("data"), {"all-reduce"}),
    "groups": (P(), P(("data", "tensor")), P(), {"all-reduce"}),
    "gathered weights": (P("data"), P(None, "data"), P("data"), {"all-gather"}),
}
either_type = pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)


def placed(mesh, arrays, specs):
    return [
        jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=False)
    ]


@either_type
@pytest.mark.parametrize("name", slow_except(SPLITS, "columns", "depth"))
def test_operands_stay_where_they_lie(axis_type, name):
    mesh, (*specs, needed) = make_mesh(axis_type, data=2, tensor=2), SPLITS[name]
    arrays = normal(0, (24, 16)), normal(1, (4, 16, 8)), normal(2, (24, 8))
    expected = both_passes(lambda *a: jax.lax.ragged_dot(*a, SIZES), *widened(*arrays))
    with jax.set_mesh(mesh):
        multiply = jax.jit(lambda *a: grouped_matmul(*a, SIZES))
        arrays = placed(mesh, arrays, specs)
        assert collectives_in(multiply.lower(*arrays[:2]).compile()) == needed
        actual = jax.jit(functools.partial(both_passes, multiply))(*arrays)
    assert_all_close(actual, expected)
    assert actual[0].sharding.is_equivalent_to(arrays[2].sharding, 2)


def test_so_do_they_if_only_jit_knows_the_mesh():
    shardings = [jax.NamedSharding(make_mesh(data=2, tensor=2), s) for s in SPLITS["columns"][:2]]
    arrays = normal(0, (24, 16)), normal(1, (4, 16, 8))
    multiply = jax.jit(lambda *a: grouped_matmul(*a, SIZES), in_shardings=shardings)
    assert not collectives_in(multiply.lower(*arrays).compile())
    assert_close(multiply(*arrays), jax.lax.ragged_dot(*widened(*arrays), SIZES))


def test_and_on_a_mesh_of_both_types():
    mesh = jax.make_mesh((2, 3), ("data", "tensor"), (AxisType.Explicit, AxisType.Auto))
    arrays = normal(0, (24, 16)), normal(1, (4, 16, 9)), normal(2, (24, 9))
    expected = both_passes(lambda *a: jax.lax.ragged_dot(*a, SIZES), *widened(*arrays))
    with jax.set_mesh(mesh):
        multiply = jax.jit(lambda *a: grouped_matmul(*a, SIZES))
        arrays = placed(mesh, arrays, SPLITS["rows and columns"])
        assert not collectives_in(multiply.lower(*arrays[:2]).compile())
        assert_all_close(jax.jit(functools.partial(both_passes, multiply))(*arrays), expected)


@either_type
def test_it_is_exported_for_an_abstract_mesh(axis_type):
    mesh, specs = make_mesh(axis_type, data=2, tensor=2), SPLITS["rows and columns"]
    arrays = normal(0, (24, 16)), normal(1, (4, 16, 8))
    shapes = (
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh.abstract_mesh, s))
        for a, s in zip(arrays, specs, strict=False)
    )
    exported = jax.export.export(jax.jit(lambda *a: grouped_matmul(*a, SIZES)))(*shapes)
    y = exported.call(*placed(mesh, arrays, specs))
    assert_close(y, jax.lax.ragged_dot(*widened(*arrays), SIZES))


def test_matrices_that_are_typed_as_reduced():
    mesh = make_mesh(AxisType.Explicit, data=2)
    arrays = normal(0, (24, 16)), normal(1, (4, 16, 8)), normal(2, (24, 8))
    expected = both_passes(lambda *a: jax.lax.ragged_dot(*a, SIZES), *widened(*arrays))

    def multiply(lhs, rhs):
        return grouped_matmul(lhs, jax.reshard(rhs, P(reduced={"data"})), SIZES)

    with jax.set_mesh(mesh):
        arrays = placed(mesh, arrays, [P("data"), P(), P("data")])
        assert_all_close(jax.jit(functools.partial(both_passes, multiply))(*arrays), expected)


@either_type
def test_out_sharding_even_outside_jit(axis_type):
    mesh, wanted = make_mesh(axis_type, data=2, tensor=2), P("tensor", "data")
    arrays = normal(0, (24, 16)), normal(1, (4, 16, 8))
    with jax.set_mesh(mesh):
        y = grouped_matmul(*placed(mesh, arrays, SPLITS["depth"]), SIZES, None, None, None, wanted)
    assert y.sharding.spec == wanted
    assert_close(y, jax.lax.ragged_dot(*widened(*arrays), SIZES))


@either_type
@pytest.mark.parametrize("name", slow_except(["nvfp4", "fp8_block", "fp8"], "nvfp4"))
def test_quantised_columns_are_not_gathered(axis_type, name):
    lhs, rhs = normal(0, (24, 128)), quantize(normal(1, (4, 128, 256)), name)
    mesh = make_mesh(axis_type, tensor=2)

    def by_columns(array):
        spec = P(None, None, "tensor") if array.shape[2:3] > (1,) else P()
        return jax.device_put(array, jax.NamedSharding(mesh, spec))

    multiply, sharded = (
        jax.jit(lambda rhs: grouped_matmul(lhs, rhs, SIZES)),
        jax.tree.map(by_columns, rhs),
    )
    assert not collectives_in(multiply.lower(sharded).compile())
    assert_close(multiply(sharded), multiply(rhs))


def test_vmap_over_explicitly_sharded_operands():
    mesh = make_mesh(AxisType.Explicit, data=2, tensor=2)
    arrays = normal(0, (3, 24, 16)), normal(1, (4, 16, 8))
    expected = jnp.stack([jax.lax.ragged_dot(*widened(x, arrays[1]), SIZES) for x in arrays[0]])
    with jax.set_mesh(mesh):
        arrays = placed(mesh, arrays, [P(None, "data"), P(None, None, "tensor")])
        y = jax.jit(jax.vmap(lambda *a: grouped_matmul(*a, SIZES), (0, None)))(*arrays)
    assert_close(y, expected)


def block(multiply, x, ids, w_in, w_out):
    """As MaxText arranges it: sort, two grouped matmuls in a `shard_map`, and unsort."""

    @jax.shard_map(
        in_specs=(P("data"), P("data"), P(None, None, "tensor"), P(None, "tensor")),
        out_specs=P("data"),
    )
    def on_shard(x, ids, w_in, w_out):
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(w_in))
        options = {"group_sizes": sizes, "preferred_element_type": x.dtype}
        hidden = jax.nn.silu(multiply(lhs=x[order // ids.shape[1]], rhs=w_in, **options))
        rows = jax.lax.psum(multiply(lhs=hidden, rhs=w_out, **options), "tensor")
        return rows[jnp.argsort(order)].reshape(*ids.shape, -1).sum(1)

    return jnp.square(on_shard(x, ids, w_in, w_out).astype(jnp.float32)).sum()


@on("xla", TRITON_SLOW)
def test_a_block_in_which_only_the_name_was_changed(backend):
    x, ids = normal(0, (8, 64)), jnp.arange(16).reshape(8, 2) ** 2 % 3
    weights = normal(1, (3, 64, 128), scale=1 / 8), normal(2, (3, 128, 64), scale=1 / 8)

    def gradients(multiply, x, *weights):
        loss = jax.checkpoint(block, static_argnums=0) if backend == "xla" else block
        return jax.jit(jax.grad(loss, (1, 3, 4)), static_argnums=0)(multiply, x, ids, *weights)

    with jax.set_mesh(make_mesh(data=2, tensor=2)):
        actual = gradients(functools.partial(grouped_matmul, backend=backend), x, *weights)
        assert_all_close(actual, gradients(jax.lax.ragged_dot, *widened(x, *weights)), 1e-2)


def test_each_rank_multiplies_its_own_groups():
    def on_shard(lhs, rhs):
        offset = jax.lax.axis_index("expert") * len(rhs)
        return jax.lax.psum(grouped_matmul(lhs, rhs, SIZES, group_offset=offset), "expert")

    specs = {"in_specs": (P(), P("expert")), "out_specs": P()}
    multiply = jax.shard_map(on_shard, mesh=make_mesh(expert=2), **specs)
    arrays = normal(0, (24, 16)), normal(1, (4, 16, 8)), normal(2, (24, 8))
    expected = both_passes(lambda *a: jax.lax.ragged_dot(*a, SIZES), *widened(*arrays))
    assert_all_close(jax.jit(functools.partial(both_passes, multiply))(*arrays), expected)


@pytest.mark.compile
@either_type
def test_the_kernels_are_split_too(axis_type):
    mesh = jax.sharding.Mesh(absent_h100s(2), ("tensor",), (axis_type,))
    shapes = [((512, 256), jnp.bfloat16), ((4, 256, 512), jnp.bfloat16), ((4,), jnp.int32)]
    specs = (jax.NamedSharding(mesh, s) for s in (P(), P(None, None, "tensor"), P()))
    operands = (jax.ShapeDtypeStruct(*a, sharding=s) for a, s in zip(shapes, specs, strict=True))
    report = compile_for_h100(grouped_matmul, *operands, is_sharded=True)
    assert_clean(report, "grouped_matmul")
    assert "all-gather" not in report.hlo
    assert "bf16[4,256,256]" in report.hlo
