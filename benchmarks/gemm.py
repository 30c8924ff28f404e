"""Profiles the grouped matmul alone: D = alpha · A · B + beta · C, with a B for each group of rows.

  python -m benchmarks.gemm --m=512:4096:x2 --n=4096 --k=4096
  python -m benchmarks.gemm --groups=64 --m=16 --n=2048 --k=1024 --dtype=bf16,int4 --tactic=all

Most flags take lists, a,b,c, and ranges, start:end[:step], where a step of x2 doubles.
Exits with status 1 if a result is wrong, moe-jax fails to run, or nothing ran.
"""

from collections.abc import Sequence

from benchmarks import _values as values
from benchmarks._flags import Flag, parse_flags, run_command
from benchmarks._problems import devices
from benchmarks._problems.gemm import GROUP_SIZES, LAYOUTS, Distribution, Gemm
from benchmarks._problems.problem import DTYPES
from benchmarks._results import table
from benchmarks._running import gemm, method
from benchmarks._values import sizes, words
from moe_jax._benchmarking.instruments import Matmul

FLAGS = {
    "m": Flag(None, "Rows in a group. Default: 4096; 256 on a CPU.", sizes()),
    "n": Flag(None, "Columns. Default: 4096; 256 on a CPU.", sizes()),
    "k": Flag(None, "Depth. Default: 4096; 256 on a CPU.", sizes()),
    "groups": Flag("1", "One is a plain GEMM, and equal ones a batch.", sizes()),
    "group_sizes": Flag("equal", f"Of {', '.join(GROUP_SIZES)}.", words(GROUP_SIZES)),
    "dtype": Flag("bf16", f"Of {', '.join(DTYPES)}. A format is B's alone.", words(DTYPES)),
    "layout": Flag("kn", "Of B: kn, or nk as the backward pass reads it.", words(LAYOUTS)),
    "alpha": Flag("1", "Scales the product.", values.several(values.number())),
    "beta": Flag("0", "Scales C.", values.several(values.number())),
    "dist": Flag(
        "gaussian,mean:0,stddev:1,scale:-1",
        "Or uniform,min:A,max:B or sequential,start:A,delta:D. A scale of S rounds to S bits.",
        Distribution.parse,
    ),
    "tactic": Flag("auto", "Indices, auto or all.", values.picks),
    **dict.fromkeys(Matmul.FIELDS, Flag(None, "Sets this field of the tactic.", sizes())),
    **dict.fromkeys(
        Matmul.SWITCHES, Flag(None, "Sets this field of the tactic: 0 or 1.", sizes(0))
    ),
    "verify": Flag("device,host", "Empty for none.", words([*gemm.REFERENCES], may_be_empty=True)),
    "save_workspace": Flag(
        "never", "Or incorrect, or always.", values.word(["never", "incorrect", "always"])
    ),
    "workspace": Flag(".", "The folder to save the arrays in.", values.path),
    "baseline": Flag(True, "Time cuBLAS too, for equal 16- or 32-bit groups."),
    **method.FLAGS,
    **table.FLAGS,
}
_AXES = "dtype", "layout", "group_sizes", "alpha", "beta", "groups", "m", "n", "k"


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    usual_size = [4096 if devices.has_gpu() else 256]
    points = values.product({name: getattr(options, name) or usual_size for name in _AXES})
    return gemm.run(options, [Gemm(**p, dist=options.dist, seed=options.seed) for p in points])


if __name__ == "__main__":
    run_command(main)
