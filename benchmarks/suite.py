"""Times the standard layers beside their peers: the table of results in docs/benchmarks.md.

  python -m benchmarks.suite --output=results.csv
  python -m benchmarks.report results.csv

It needs a GPU with 80 GB of memory. A peer that is not installed gets a `not_run` row.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from absl import flags

from benchmarks import command, method, output, runner, shapes, sweep
from benchmarks.command import Flags, UsageError
from benchmarks.entry import Entry
from benchmarks.routings import Routing
from benchmarks.workload import Workload


class Layer(NamedTuple):
    preset: str
    dtype: str = "bf16"
    is_training: bool = False

    def entry(self, tokens: Sequence[int] | None, seed: int) -> Entry:
        *sizes, _ = shapes.PRESETS[self.preset]
        workload = Workload.of(
            *sizes,
            dtype=self.dtype,
            activation_name="swiglu",  # The one that every peer has.
            routing=Routing("uniform"),
            is_training=self.is_training,
            seed=seed,
        )
        usual = shapes.TOKEN_COUNTS[-1:] if self.is_training else shapes.TOKEN_COUNTS
        return Entry(workload, tuple(tokens or usual), self.preset)

    @property
    def peers(self) -> tuple[str, ...]:
        if self.dtype != "bf16":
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
_PEERS = "tokamax", "pytorch", "humming"


def _define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    flags.DEFINE_string("layers", ",".join(LAYERS), "Which to run.", **own)
    flags.DEFINE_string("tokens", None, "Default: 1,32,512,8192; in training, 8192.", **own)
    runner.define_flags(values, default_baselines=f"those of {', '.join(_PEERS)} that apply")


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def main(argv: Sequence[str]) -> int:
    options, _ = command.parse(
        argv, __doc__, _define_flags, method.define_flags, output.define_flags
    )
    tokens = None if options.tokens is None else sweep.integers("tokens", options.tokens)
    layers = [LAYERS[name] for name in sweep.names("layers", options.layers, LAYERS)]
    entries = [layer.entry(tokens, options.seed) for layer in layers]
    with_all_peers = runner.Runner.of(options, _PEERS)
    with_all_peers.check(entries)
    if not (_has_gpu() or options.dry_run):
        raise UsageError("These layers would take hours with no GPU. Try benchmarks.layer.")
    table = runner.start_table(options, entries)
    for layer, entry in zip(layers, entries, strict=True):
        # One that the user named gets a row, if only to say why it did not run.
        peers = layer.peers if options.baselines is None else with_all_peers.baselines
        dataclasses.replace(with_all_peers, baselines=peers).run(entry, table)
    return table.exit_status(options.dry_run)


if __name__ == "__main__":
    command.run(main)
