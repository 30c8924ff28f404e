"""Compiled for many H100s, with the kernels inside: the collectives, and the scratch memory."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._parallel.dispatch import fitted
from moe_jax._parallel.dispatch.exchange import Traffic
from moe_jax._parallel.layout import Layout
from tests.support.compiler import absent_h100s, compile_for_h100, spec
from tests.support.data import random_routes
from tests.support.meshes import STRATEGIES, make_mesh, roles_of

pytestmark = pytest.mark.compile
slow = pytest.mark.slow
_KINDS = "all-gather|all-reduce|reduce-scatter|ragged-all-to-all|all-to-all|collective-permute"
HIDDEN, INNER, TOKENS = 512, 384, 40
SMALL, DEEPSEEK = (16, 2, HIDDEN, INNER), (256, 8, 7168, 2048)


def forward(parallel, x, ids, weights, experts):
    return moe_jax.apply_experts(x, ids, weights, experts, backend="hopper", parallel=parallel)


def train(parallel, x, ids, weights, experts):
    y, pull_back = jax.vjp(lambda x, w, e: forward(parallel, x, ids, w, e), x, weights, experts)
    return y, pull_back(-x)


def compile_layer(step, dispatch, shape, tokens, weight_format=None, **sizes):
    """`tokens` is per device."""
    (count, top_k, hidden, inner), devices = shape, absent_h100s(math.prod(sizes.values()))
    mesh = make_mesh(devices=devices, **sizes)
    parallel = moe_jax.Parallel(mesh, dispatch=dispatch, **roles_of(mesh))
    layout = Layout.of(parallel)

    def place(array, partition):
        return jax.ShapeDtypeStruct(
            array.shape, array.dtype, sharding=jax.NamedSharding(mesh, partition)
        )

    up, down = spec(count, hidden, inner), spec(count, inner, hidden)
    experts = moe_jax.Experts(up, up, down)
    if weight_format:
        experts = jax.eval_shape(lambda experts: moe_jax.quantize(experts, weight_format), experts)
    matrices = {
        name: jax.tree.map(place, w, layout.specs(name, w))
        for name, w in vars(experts).items()
        if w
    }
    rows = tokens * layout.size(layout.token_axes)
    routed = (
        spec(rows, hidden),
        spec(rows, top_k, dtype=jnp.int32),
        spec(rows, top_k, dtype=jnp.float32),
    )
    arguments = *(place(a, jax.P(layout.token_axes)) for a in routed), moe_jax.Experts(**matrices)
    return compile_for_h100(functools.partial(step, parallel), *arguments, is_sharded=True)


def arrays_moved(report):
    """The kind of collective, dtype and shape of each array that one returns.

    Later rounds lie in a loop, and are left out: uniform routing needs none.
    """
    *others, entry = re.split(r"\n(?=%|ENTRY)", report.hlo)
    called = set(re.findall(r"async-start\(.*calls=(%[\w.-]+)", entry))
    hlo = entry + "".join(part for part in others if part.split()[0] in called)
    for types, kind in re.findall(rf"= (.+?) ({_KINDS})(?:-start)?\(", hlo):
        # An asynchronous one has the type ((operands), results).
        results = re.split(r"\), ", types, maxsplit=1)[1] if types.startswith("((") else types
        for dtype, sizes in re.findall(r"(\w+)\[([\d,]+)\]", results):
            yield kind, dtype, tuple(map(int, sizes.split(",")))


def rows_moved(report):
    """How many arrays of rows each kind of collective moves. For an all-reduce, how many rows."""
    found = collections.Counter()
    for kind, _, shape in arrays_moved(report):
        assert len(shape) <= 2, f"{kind} moves the experts' weights"
        if kind == "all-reduce":
            found[kind] += math.prod(shape) // HIDDEN
        else:
            found[kind] += shape[-1] == HIDDEN
    return dict(found)


# x goes out and y comes back, then dy and dx do; `ring` does that for three peers. The tensor axis
# adds up y and dx, beside the experts.
@pytest.mark.parametrize(
    ("dispatch", "expected"),
    [
        ("ragged", {"ragged-all-to-all": 4, "all-to-all": 0}),
        ("all_to_all", {"all-to-all": 4}),
        ("ring", {"collective-permute": 12}),
        ("all_gather", {"all-gather": 2, "reduce-scatter": 2}),
    ],
)
@slow
@pytest.mark.ci_sample("ragged-*", "all_gather-*")
def test_a_training_step_has_just_these_collectives(dispatch, expected):
    report = compile_layer(train, dispatch, SMALL, TOKENS, expert=4, tensor=2)
    rows = TOKENS if dispatch == "all_gather" else fitted.rooms(Traffic(4, 4, TOKENS, 2))[0].rows
    assert rows_moved(report) == expected | {"all-reduce": 2 * 4 * rows}
    assert {"moe_up", "moe_weight_gradient"} < {kernel.name for kernel in report.kernels}


@slow
def test_fsdp_gathers_only_its_own_experts():
    report = compile_layer(train, "all_to_all", SMALL, TOKENS, fsdp=2, expert=4)
    weights = [
        (kind, math.prod(shape)) for kind, _, shape in arrays_moved(report) if len(shape) == 3
    ]
    size = 4 * HIDDEN * INNER
    assert sorted(weights) == [("all-gather", size)] * 3 + [("reduce-scatter", size // 2)] * 3


@slow
@pytest.mark.parametrize(("dispatch", "pushes"), [("direct", 2), ("direct_ring", 16)])
def test_a_direct_dispatch_has_no_collective(dispatch, pushes):
    report = compile_layer(forward, dispatch, SMALL, TOKENS, "fp8_block", expert=8)
    assert not re.search(_KINDS, report.hlo)
    assert report.hlo.count("xla_replica_ids") == pushes  # Kernels that reach other devices.
    assert not any(kernel.spill_bytes for kernel in report.kernels)


@slow
@pytest.mark.parametrize("dispatch", [name for name in STRATEGIES if "direct" not in name])
def test_fp8_activations_travel_as_bytes(dispatch):
    report = compile_layer(forward, dispatch, SMALL, TOKENS, "fp8_block", expert=2)
    dtypes = [dtype for _, dtype, shape in arrays_moved(report) if shape[-1] == HIDDEN]
    assert sorted(dtypes) == ["f32" if dispatch == "all_gather" else "bf16", "u8"]


@slow
@pytest.mark.parametrize("dispatch", ["auto", "all_to_all", "ring", "all_gather"])
@pytest.mark.ci_sample("auto")
def test_scratch_on_32_ranks_is_under_three_times_that_on_one(dispatch):
    assert scratch(forward, dispatch, 32) < 3 * scratch(forward, "auto", 1)


@slow
@pytest.mark.parametrize("dispatch", ["direct", "direct_ring"])
@pytest.mark.ci_sample("direct")
def test_so_is_that_of_a_direct_dispatch_on_a_whole_host(dispatch):
    assert scratch(forward, dispatch, 8) < 3 * scratch(forward, "auto", 1)


@slow
@pytest.mark.exhaustive
def test_a_training_steps_scratch_does_not_grow_with_the_ranks():
    """On few ranks, XLA hides most scratch in the buffers of the weights' large gradients."""
    assert scratch(train, "auto", 128) < 1.2 * scratch(train, "auto", 32)


@slow
@pytest.mark.parametrize("ranks", [32, 64])
@pytest.mark.ci_sample("32")
def test_auto_sends_little_more_than_the_live_rows(ranks):
    report = deepseek(forward, "auto", ranks)
    assert "ragged-all-to-all" not in report.hlo
    sent = sum(
        math.prod(shape) * int(re.search(r"\d+", dtype)[0]) // 8
        for _, dtype, shape in arrays_moved(report)
    )
    owners = random_routes(4096, 256, 8)[0] // (256 // ranks)
    live_rows = (owners[..., None] == np.arange(ranks)).any(1).sum()
    ratio = sent / (live_rows * (2 * 2 * 7168 + 8 * 8))
    print(f"{ranks} ranks: {ratio:.3f} times the bytes of ragged")
    assert 1 < ratio <= 1.3


@slow
@pytest.mark.parametrize(("step", "tokens"), [(forward, 1), (forward, 4096), (train, 4096)])
@pytest.mark.ci_sample("forward-*")
def test_a_shard_of_96_stays_on_the_kernels(step, tokens):
    report = compile_layer(step, "auto", (128, 8, 2048, 768), tokens, tensor=8)
    assert {"moe_up", "moe_down"} < {kernel.name for kernel in report.kernels}
    assert [
        (k.name, k.spill_bytes, k.warnings) for k in report.kernels if k.spill_bytes or k.warnings
    ] == []
    assert {kind for kind, _, _ in arrays_moved(report)} == {"all-reduce"}
    assert step is train or " pad(" not in report.hlo


@functools.cache
def deepseek(step, dispatch, ranks):
    return compile_layer(step, dispatch, DEEPSEEK, 4096, expert=ranks)


def scratch(step, dispatch, ranks):
    nbytes = deepseek(step, dispatch, ranks).scratch_bytes
    print(f"{step.__name__}, {dispatch}, {ranks} ranks: {nbytes / 1e9:.2f} GB")
    return nbytes
