"""Times the standard layers beside their peers: the table of results in docs/performance.md.

  python -m benchmarks.suite --output=results.csv
  python -m benchmarks.report results.csv

It needs a GPU with 80 GB of memory. The default baselines are those of tokamax, pytorch and humming
that suit a layer. One that is not installed gets a `not_run` row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import _values as values
from benchmarks._flags import Flag, parse_flags, run_command
from benchmarks._problems import devices
from benchmarks._problems.layer import Entry, Workload
from benchmarks._problems.layer_flags import PRESETS, TOKEN_COUNTS
from benchmarks._running import layer


class Layer(NamedTuple):
    preset: str
    dtype: str = "bfloat16"
    is_training: bool = False

    def entry(self, tokens: tuple[int, ...] | None, seed: int) -> Entry:
        shape = *PRESETS[self.preset][:4], "swiglu"  # The activation that every peer has.
        workload = Workload(*shape, self.dtype, is_training=self.is_training, seed=seed)
        usual = TOKEN_COUNTS[-1:] if self.is_training else TOKEN_COUNTS
        return Entry(workload, tokens or usual, self.preset)

    @property
    def peers(self) -> tuple[str, ...]:
        if self.dtype != "bfloat16":
            return ("humming",)
        # On an H100, tokamax 0.0.17's weight gradients are wrong.
        return ("pytorch",) if self.is_training else ("tokamax", "pytorch")


_PLAIN = "olmoe", "qwen3-30b", "mixtral"
LAYERS = {
    **{preset: Layer(preset) for preset in _PLAIN},
    **{f"{preset}-train": Layer(preset, is_training=True) for preset in _PLAIN},
    "qwen3-30b-fp8": Layer("qwen3-30b", "fp8_block"),
    "deepseek-v3-fp8": Layer("deepseek-v3", "fp8_block"),
    "gpt-oss-20b-mxfp4": Layer("gpt-oss-20b", "mxfp4"),
}
FLAGS = {
    "layers": Flag(",".join(LAYERS), "Which to run.", values.words(LAYERS)),
    "tokens": Flag(None, "Default: 1,32,512,8192; in training, 8192.", values.sizes()),
    **layer.FLAGS,
}


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    peers = [layer.baselines(options, each.peers) for each in options.layers]
    if not (devices.has_gpu() or options.dry_run):
        raise values.UsageError("These layers would take hours with no GPU. Try `moe-jax layer`.")
    entries = [each.entry(options.tokens, options.seed) for each in options.layers]
    return layer.run(options, entries, peers)


if __name__ == "__main__":
    run_command(main)
