"""One rank of a job: checks sharded layers and their gradients against one device's.

python -m tests.parallel.rank ADDRESS RANKS RANK DISPATCH:TP:TOKENS:FORMAT ...
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax

EXPERTS, TOP_K, HIDDEN, INNER = 16, 2, 256, 256
TOLERANCE = 1e-2  # Both sides round to bfloat16, in different places.
rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)


def step(parallel, x, ids, weights, experts):
    def layer(x, weights, experts):
        return moe_jax.apply_experts(x, ids, weights, experts, parallel=parallel)

    y, pull_back = jax.vjp(layer, x, weights, experts)
    is_frozen = isinstance(experts.w_up, moe_jax.QuantizedArray)
    return jax.tree.leaves((y, pull_back(x)[: 2 if is_frozen else 3]))


def check(dispatch, tensor, tokens, weight_format):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, int(tensor))), ("expert", "tensor"))
    whole, tokens = jax.NamedSharding(mesh, jax.P()), int(tokens)
    up, down = (EXPERTS, HIDDEN, INNER), (EXPERTS, INNER, HIDDEN)
    experts = moe_jax.Experts(*(normal(*shape, scale=shape[1] ** -0.5) for shape in (up, up, down)))
    if weight_format != "bf16":
        experts = jax.device_get(moe_jax.quantize(experts, weight_format))

    def everywhere(array):
        return jax.make_array_from_callback(array.shape, whole, lambda _: array)

    parallel = moe_jax.Parallel(mesh, "expert", "tensor", dispatch=dispatch)
    sharded = jax.jit(functools.partial(step, parallel), out_shardings=whole)
    alone = jax.jit(functools.partial(step, None))
    for routing, among in ("uniform", EXPERTS), ("one rank", TOP_K):
        ids = np.argsort(rng.random((tokens, among)))[:, :TOP_K].astype(np.int32)
        arguments = normal(tokens, HIDDEN), ids, rng.random((tokens, TOP_K), np.float32), experts
        results = sharded(*jax.tree.map(everywhere, arguments))
        actual = [np.float32(array.addressable_data(0)) for array in results]
        pairs = zip(actual, map(np.float32, alone(*arguments)), strict=True)
        errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
        assert all(error < TOLERANCE for error in errors), (routing, errors)
        print(f"{dispatch}, {routing}: the largest error is {max(errors):.1e}", flush=True)


if __name__ == "__main__":
    address, ranks, rank, *cases = sys.argv[1:]
    jax.distributed.initialize(address, int(ranks), int(rank), local_device_ids=[0])
    for case in cases:
        check(*case.split(":"))
