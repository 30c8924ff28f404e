"""Times the exchange of tokens alone, for each dispatch strategy, and checks where rows arrive.

  python -m benchmarks.dispatch --ep=8

Exits with status 1 if a row went astray.
"""

import functools
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from benchmarks import devices, timer
from benchmarks.runner import require_memory
from benchmarks.workload import ROUTINGS
from moe_jax import _checks
from moe_jax._parallel.dispatch import STRATEGIES
from moe_jax._parallel.dispatch.exchange import Exchange, Routed, take

_ROUTINGS = {
    "static": ROUTINGS["balanced"],
    "uniform": ROUTINGS["uniform"],
    "skewed": ROUTINGS["skewed"],
}
_DTYPE = jnp.dtype(jnp.bfloat16)
_CPU_RANKS = 4

_RANKS = flags.DEFINE_integer("ep", None, "Ranks. Default: every GPU, or 4 virtual CPUs.")
_TOKENS = flags.DEFINE_integer("tokens", 384, "Tokens on each rank.")
_EXPERTS = flags.DEFINE_integer("experts", 16, "Number of experts.")
_TOP_K = flags.DEFINE_integer("top_k", 2, "Experts per token.")
_HIDDEN = flags.DEFINE_integer("hidden", 8192, "bfloat16 values in a row.")
_DISPATCH = flags.DEFINE_list("dispatch", list(STRATEGIES), "Strategies.")
_ROUTING = flags.DEFINE_list("routing", list(_ROUTINGS), "Routings; static loads every rank alike.")


def _stamp(arrived: Routed, marks: jax.Array, _: float) -> jax.Array:
    """Stands in for the experts: each multiplies a row by its own mark."""
    assert arrived.weights is not None
    factors = (take(marks, arrived.ids) * arrived.weights).sum(1, keepdims=True)
    return (arrived.x * factors).astype(_DTYPE)


def _measure(mesh: jax.sharding.Mesh, strategy: str, ids: np.ndarray) -> tuple[float, bool]:
    """The microseconds of an exchange there and back, and whether it was right."""
    rng, experts = np.random.default_rng(1), _EXPERTS.value
    x = rng.integers(1, 9, (len(ids), _HIDDEN.value), np.int8).astype(_DTYPE)
    weights, marks = (1 + rng.random(shape, np.float32) for shape in (ids.shape, experts))
    factors = (marks[ids] * weights).sum(1, keepdims=True)
    arrays = Routed(x, ids, weights), marks, factors  # type: ignore[arg-type]
    routed, own_marks, own_factors = jax.device_put(
        arrays, jax.NamedSharding(mesh, jax.P("expert"))
    )

    exchange = Exchange(("expert",), experts // mesh.size, _stamp)
    run = functools.partial(STRATEGIES[strategy].run, exchange)
    spread = jax.shard_map(run, mesh=mesh, in_specs=jax.P("expert"), out_specs=jax.P("expert"))
    program = functools.partial(jax.jit(lambda *a: spread(*a).astype(_DTYPE)), routed, own_marks)
    is_right = jax.jit(lambda y, x, factors: jnp.allclose(y.astype(jnp.float32), x * factors, 1e-2))
    return timer.microseconds(program), bool(is_right(program(), routed.x, own_factors))


def _bytes_sent(strategy: str, ids: np.ndarray, ranks: int) -> float:
    """By one rank to the others, on average, there and back."""
    owners = (ids // (_EXPERTS.value // ranks)).reshape(ranks, -1, ids.shape[1])
    goes_to = (owners[..., None] == np.arange(ranks)).any(2).sum(1)  # [sender, receiver]
    module = STRATEGIES[strategy]
    rows = (
        (ranks - 1) * _TOKENS.value
        if module.SENDS_PADDING
        else (goes_to.sum() - goes_to.trace()) / ranks
    )
    returned_bytes = 4 if module.RETURNS_SUMS else _DTYPE.itemsize
    return rows * (_HIDDEN.value * (_DTYPE.itemsize + returned_bytes) + 8 * ids.shape[1])


def _checked_mesh(argv: Sequence[str]) -> jax.sharding.Mesh:
    if argv[1:]:
        raise ValueError(f"Unexpected argument {argv[1]!r}; flags look like --ep=8.")
    for flag in _TOKENS, _HIDDEN, _EXPERTS:
        _checks.count(f"--{flag.name}", flag.value)
    _checks.count("--top_k", _TOP_K.value, most=_EXPERTS.value)
    for names, options in (_DISPATCH, STRATEGIES), (_ROUTING, _ROUTINGS):
        for name in names.value or [""]:
            _checks.choice(f"--{names.name}", name, options)
    devices.start(_CPU_RANKS if _RANKS.value is None else _RANKS.value)
    ranks = _RANKS.value or jax.device_count()
    if _EXPERTS.value % ranks:
        raise ValueError(
            f"--experts must be a multiple of the {ranks} ranks, not {_EXPERTS.value}."
        )
    _checks.rows("--tokens × --top_k × ranks", _TOKENS.value * _TOP_K.value * ranks)
    require_memory(ranks * _TOKENS.value * (_HIDDEN.value * 8 + _EXPERTS.value * 16))
    return devices.make_mesh(expert=ranks)


def main(argv: Sequence[str]) -> int:
    try:
        mesh = _checked_mesh(argv)
    except MemoryError as error:
        sys.exit(f"This exchange {error}.")
    except ValueError as error:
        sys.exit(str(error))

    devices.say(
        f"devices:  {mesh.size} × {jax.local_devices()[0].device_kind}, JAX {jax.__version__}"
    )
    devices.say(
        f"exchange: {_TOKENS.value} tokens a rank, top-{_TOP_K.value} of {_EXPERTS.value} experts, "
        f"rows of {_HIDDEN.value * _DTYPE.itemsize:,} bytes"
    )
    if jax.default_backend() != "gpu":
        devices.say("note:     these are virtual devices, so the times say nothing about a network")
    devices.say(
        f"\n{'routing':<8}  {'dispatch':<10}  {'µs':>11}  {'bytes sent':>13}  {'GB/s':>7}  status"
    )
    failures = 0
    for routing in _ROUTING.value:
        shape = mesh.size * _TOKENS.value, _EXPERTS.value, _TOP_K.value
        ids = _ROUTINGS[routing](np.random.default_rng(0), *shape).astype(np.int32)
        for strategy in _DISPATCH.value:
            microseconds, is_right = _measure(mesh, strategy, ids)
            sent, failures = _bytes_sent(strategy, ids, mesh.size), failures + (not is_right)
            devices.say(
                f"{routing:<8}  {strategy:<10}  {microseconds:>11,.1f}  {sent:>13,.0f}  "
                f"{sent / microseconds / 1e3:>7.3g}  {'passed' if is_right else 'incorrect'}"
            )
    return int(failures > 0)


if __name__ == "__main__":
    app.run(main)
