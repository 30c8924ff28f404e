"""One rank of a job: checks sharded layers and their gradients against one device's.

python -m tests.parallel.rank ADDRESS RANKS RANK DISPATCH:TP:TOKENS:FORMAT[:CALLS] ...
"""

import functools
import itertools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from moe_jax._quant.rounding import RowRounding

EXPERTS, TOP_K, HIDDEN, INNER = 16, 2, 256, 256
TOLERANCE = 1e-2  # Both sides round to bfloat16, in different places.
ROUTINGS = "uniform", "skewed", "one rank"
rng, lag = np.random.default_rng(0), np.random.default_rng(1)


def normal(*shape, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)


def step(parallel, x, ids, weights, experts):
    def layer(x, weights, experts):
        return moe_jax.apply_experts(x, ids, weights, experts, parallel=parallel)

    y, pull_back = jax.vjp(layer, x, weights, experts)
    is_frozen = isinstance(experts.w_up, moe_jax.QuantizedArray)
    return jax.tree.leaves((y, pull_back(x)[: 2 if is_frozen else 3]))


def draw(tokens, routing, weight_format):
    """x, ids and routing weights."""
    among = TOP_K if routing == "one rank" else EXPERTS
    ranking = rng.random((tokens, among)) * (np.arange(1, among + 1) if routing == "skewed" else 1)
    ids = np.argsort(ranking)[:, :TOP_K].astype(np.int32)
    x = normal(tokens, HIDDEN)
    if weight_format == "fp8_block":  # It travels rounded, so that is where gradients are taken.
        x = np.asarray(RowRounding("block")(jnp.float32(x)).astype(x.dtype))
    return x, ids, rng.random((tokens, TOP_K), np.float32)


def check(dispatch, tensor, tokens, weight_format, calls=3):
    """Calls are queued without a wait between them, while the last rank lags at random."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, int(tensor))), ("expert", "tensor"))
    whole, by_token = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("expert")))
    up, down = (EXPERTS, HIDDEN, INNER), (EXPERTS, INNER, HIDDEN)
    experts = moe_jax.Experts(*(normal(*shape, scale=shape[1] ** -0.5) for shape in (up, up, down)))
    if weight_format != "bf16":
        experts = jax.device_get(moe_jax.quantize(experts, weight_format))

    def spread(tree, sharding):
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), tree
        )

    parallel = moe_jax.Parallel(mesh, "expert", "tensor", dispatch=dispatch)
    sharded, alone = (jax.jit(functools.partial(step, each)) for each in (parallel, None))
    everywhere, here, worst = spread(experts, whole), jax.device_put(experts), 0
    for batch in itertools.batched(range(int(calls)), 25):
        operands, results = (
            [draw(int(tokens), ROUTINGS[call % 3], weight_format) for call in batch],
            [],
        )
        for rows in operands:
            if jax.process_index() == jax.process_count() - 1:
                time.sleep(lag.choice([0, 0, 0.002, 0.03]))
            results.append(sharded(*spread(rows, by_token), everywhere))
        for call, rows, actual in zip(batch, operands, results, strict=True):
            errors = list(map(error_of, actual, jax.device_get(alone(*rows, here))))
            assert all(error < TOLERANCE for error in errors), (call, errors)
            worst = max(worst, *errors)
    print(f"{dispatch}, {calls} calls: the largest error is {worst:.1e}", flush=True)


def error_of(actual, expected):
    """Of this rank's shard. The ranks' shards cover the array."""
    (shard,), expected = actual.addressable_shards, np.float32(expected)
    wanted = expected[shard.index]
    size = np.linalg.norm(wanted) or np.linalg.norm(expected)  # Unused experts' gradients are zero.
    return np.linalg.norm(np.float32(shard.data) - wanted) / size


if __name__ == "__main__":
    address, ranks, rank, *cases = sys.argv[1:]
    jax.distributed.initialize(address, int(ranks), int(rank), local_device_ids=[0])
    for case in cases:
        check(*case.split(":"))
