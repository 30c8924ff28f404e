"""Finds the fastest tactics for some layers on this GPU, and stores them for moe-jax to use.

  python -m benchmarks.tune --preset=olmoe --dtype=bf16,fp8_block

Run it again to go on where it stopped. Exits with status 1 if a layer could not be tuned.
"""

import math
from collections.abc import Sequence

import moe_jax
from benchmarks import _values as values
from benchmarks._flags import Flag, parse_flags, run_command
from benchmarks._problems import devices, layer_flags
from benchmarks._problems.layer import Entry
from benchmarks._results import table
from benchmarks._running import tuning
from moe_jax._benchmarking.instruments import TUNABLE

FLAGS = {
    **layer_flags.SHAPE_FLAGS,
    **layer_flags.TRAIN_FLAG,
    "tokens": Flag(None, "Over all the ranks. Default: every bucket, on each.", values.sizes()),
    "table": Flag(None, "The file to add to. Default: the one in use.", values.path),
    "backend": Flag("auto", "Whose tactics to tune.", values.word(["auto", *TUNABLE])),
    "budget": Flag("300", "Seconds for each layer.", values.number(0, math.inf)),
    **table.FLAGS,
}
# Powers of two go first, in case the budget runs out.
_BUCKETS = tuple(sorted(moe_jax.tuning.BUCKETS, key=lambda tokens: tokens.bit_count() > 1))


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    entries, points = [], layer_flags.points(options)
    values.require_size(len(points) * len(options.tokens or _BUCKETS))
    for point in points:
        workload = layer_flags.workload_at(
            point, is_full_size=devices.has_gpu(), is_training=options.train
        )
        name, ep, tp = point["preset"] or "", point["ep"], point["tp"]
        tokens = tuple(dict.fromkeys(math.ceil(count / ep) for count in options.tokens or ()))
        entries.append(Entry(workload, tokens or _BUCKETS, name, ep=ep, tp=tp, rank=0))
    return tuning.run(options, entries)


if __name__ == "__main__":
    run_command(main)
