"""Checks MoE layers against the dense reference, then times them beside their baselines.

  python -m benchmarks.layer --experts=64 --top_k=8
  python -m benchmarks.layer --preset=olmoe,mixtral --tokens=1:8192:x2 --output=results.csv
  python -m benchmarks.layer --input_file=workloads.json

Most flags take lists, a,b,c, and ranges, start:end[:step], where a step of x2 doubles.
The default baselines are ragged_dot and, if it is installed and there is no --train, tokamax.
Exits with status 1 if a result is wrong, moe-jax fails to run, or nothing ran.
"""

from collections.abc import Sequence

from benchmarks import _values as values
from benchmarks._flags import Flag, parse_flags, run_command
from benchmarks._peers import in_jax
from benchmarks._problems import devices, layer_flags, workload_file
from benchmarks._running import layer

FLAGS = {
    **layer_flags.FLAGS,
    **layer_flags.TRAIN_FLAG,
    "input_file": Flag(None, "A TensorRT-LLM workload file, in JSON.", values.path),
    "act_fn_numbering": Flag(
        "old",
        "TensorRT-LLM's old numbers have Swiglu at 3, and its new ones at 5.",
        values.word([*workload_file.NUMBERINGS]),
    ),
    **layer.FLAGS,
    **devices.FLAGS,
}


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    peers = layer.baselines(options, in_jax.default_names(options.train))
    if options.input_file is None:
        entries = layer_flags.entries(options)
    elif clashes := [name for name in options.given if name in layer_flags.FLAGS]:
        raise values.UsageError(f"--{clashes[0]} cannot go with --input_file, which sets it.")
    else:
        devices.start(options, 1)
        entries = workload_file.read(
            options.input_file,
            options.act_fn_numbering,
            is_training=options.train,
            seed=options.seed,
        )
    return layer.run(options, entries, [peers] * len(entries))


if __name__ == "__main__":
    run_command(main)
