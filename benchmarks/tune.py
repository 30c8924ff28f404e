"""Finds the fastest tactics for some layers on this GPU, and stores them for moe-jax to use.

  python -m benchmarks.tune --preset=olmoe --dtype=bf16,fp8_block --jobs=2
  python -m benchmarks.tune --standard --jobs=9 --table=standard.json

Run it again to go on where it stopped. Exits with status 1 if a layer could not be tuned.
"""

import math
from collections.abc import Sequence

import moe_jax
from benchmarks import _values as values
from benchmarks._flags import Flag, Options, parse_flags, run_command
from benchmarks._problems import devices, layer_flags
from benchmarks._problems.layer import Entry
from benchmarks._problems.standard import STANDARD
from benchmarks._results import table
from benchmarks._running import allocator, tuning
from moe_jax._benchmarking.instruments import TUNABLE

FLAGS = {
    **layer_flags.SHAPE_FLAGS,
    **layer_flags.TRAIN_FLAG,
    "standard": Flag(False, "Tune the suite's standard layers, as the shipped table has them."),
    "tokens": Flag(None, "Over all the ranks. Default: every bucket, on each.", values.sizes()),
    "table": Flag(None, "The file to add to. Default: the one in use.", values.path),
    "backend": Flag("auto", "Whose tactics to tune.", values.word(["auto", *TUNABLE])),
    "budget": Flag(
        "300",
        "Seconds for each layer, times the number that run at once.",
        values.number(0, math.inf),
    ),
    "jobs": Flag("1", "Layers that compile at once. They are timed in turn.", values.whole(1, 256)),
    **table.FLAGS,
}
# Powers of two go first, in case the budget runs out.
_BUCKETS = tuple(sorted(moe_jax.tuning.BUCKETS, key=lambda tokens: tokens.bit_count() > 1))
_STANDARD_TRAINING_TOKENS = 2048, 4096, 8192


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    if options.jobs > 1:
        allocator.share_the_device()
    return tuning.run(options, _standard(options) if options.standard else _described(options))


def _standard(options: Options) -> list[Entry]:
    if clashes := [n for n in (*layer_flags.SHAPE_FLAGS, "train") if n in options.given]:
        raise values.UsageError(
            f"--standard says which layers to tune, so leave out --{clashes[0]}."
        )
    entries = []
    for name, layer in STANDARD.items():
        usual = _STANDARD_TRAINING_TOKENS if layer.settings.get("is_training") else _BUCKETS
        entries.append(layer.entry(name, tokens=options.tokens or usual))
    return entries


def _described(options: Options) -> list[Entry]:
    entries, points = [], layer_flags.points(options)
    values.require_size(len(points) * len(options.tokens or _BUCKETS))
    for point in points:
        workload = layer_flags.workload_at(
            point, is_full_size=devices.has_gpu(), is_training=options.train
        )
        name, ep, tp = point["preset"] or "", point["ep"], point["tp"]
        tokens = tuple(dict.fromkeys(math.ceil(count / ep) for count in options.tokens or ()))
        entries.append(Entry(workload, tokens or _BUCKETS, name, ep=ep, tp=tp, rank=0))
    return entries


if __name__ == "__main__":
    run_command(main)
