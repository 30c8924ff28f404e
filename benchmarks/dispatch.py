"""Times the exchange of tokens alone, for each dispatch strategy, and checks where rows arrive.

  python -m benchmarks.dispatch --ep=8 --tokens=1:4096:x4

Exits with status 1 if a row went astray.
"""

from collections.abc import Sequence

import jax

from benchmarks._flags import Flag, parse_flags, run_command
from benchmarks._problems import devices
from benchmarks._results import table
from benchmarks._running import exchange
from benchmarks._values import product, require_size, sizes, whole, words
from moe_jax._benchmarking.instruments import STRATEGIES

_CPU_RANKS = 4
_ROUTINGS = [*exchange.ROUTINGS]
FLAGS = {
    "ep": Flag(None, f"Ranks. Default: every GPU, or {_CPU_RANKS} virtual CPUs.", whole()),
    "tokens": Flag("384", "Tokens on each rank.", sizes()),
    "experts": Flag("16", "Number of experts.", sizes()),
    "top_k": Flag("2", "Experts per token.", sizes()),
    "hidden": Flag("8192", "bfloat16 values in a row.", sizes()),
    "dispatch": Flag(",".join(STRATEGIES), "Strategies.", words(STRATEGIES)),
    "routing": Flag(",".join(_ROUTINGS), "static loads every rank alike.", words(_ROUTINGS)),
    **table.FLAGS,
    **devices.FLAGS,
}
_AXES = "experts", "top_k", "hidden", "tokens", "routing"


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    points = product({name: getattr(options, name) for name in _AXES})
    require_size(len(points) * len(options.dispatch))
    devices.start(options, options.ep or _CPU_RANKS)
    ep = options.ep or jax.device_count()
    return exchange.run(options, [exchange.Exchange(**point, ep=ep) for point in points])


if __name__ == "__main__":
    run_command(main)
