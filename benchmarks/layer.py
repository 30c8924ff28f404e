"""Checks MoE layers against the dense reference, then times them beside their baselines.

  python -m benchmarks.layer --experts=64 --top_k=8
  python -m benchmarks.layer --preset=olmoe,mixtral --tokens=1:8192:x2 --output=results.csv
  python -m benchmarks.layer --model=ibm-granite/granite-3.1-1b-a400m-instruct --dtype=bf16,mxfp4
  python -m benchmarks.layer --preset=mixtral --train --ep=1:8:x2 --blocks=32 --estimate=h100
  python -m benchmarks.layer --preset=qwen3-30b --dtype=fp8_block --tokens=1 --blocks=6 --scan
  python -m benchmarks.layer --input_file=workloads.json

Most flags take lists, a,b,c, and ranges, start:end[:step], where a step of x2 doubles.
The default baselines are ragged_dot and, if it is installed and there is no --train, tokamax.
Exits with status 1 if a result is wrong, moe-jax fails to run, or nothing ran.
"""

from collections.abc import Sequence

from benchmarks import _values as values
from benchmarks._flags import Flag, Options, parse_flags, run_command
from benchmarks._peers import in_jax
from benchmarks._problems import devices, layer_flags, workload_file
from benchmarks._running import estimates, layer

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


def _estimate(options: Options) -> int:
    tactics = (name for name in FLAGS if name.endswith("_tactic"))
    for_runs = {"input_file", "part", "rank", "dispatch", "scan", *tactics}
    for_runs |= {*layer.FLAGS, *devices.FLAGS}
    if clashes := [name for name in options.given if name in for_runs]:
        raise values.UsageError(f"--{clashes[0]} cannot go with --estimate, which runs nothing.")
    return estimates.run(
        options.estimate, layer_flags.entries(options), layer_flags.blocks(options)
    )


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    if options.estimate:
        return _estimate(options)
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
    if not layer_flags.wants_module(options):
        return layer.run(options, [layer.alone(entry, peers) for entry in entries])
    if options.baselines:
        raise values.UsageError("The baselines have only routed experts, and no whole module.")
    return layer.run(options, layer.side_by_side(entries))


if __name__ == "__main__":
    run_command(main)
