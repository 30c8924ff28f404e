"""Turns result files into Markdown tables and plots.

  python -m benchmarks.report results.csv more.json --folder=report
  python -m benchmarks.report after.csv --against=before.csv --fail_on_regression
  python -m benchmarks.report sweep.csv --fail_on_cliff --folder=report

It prints the tables. With --folder, it writes them there as report.md, with a plot for each.
With --against, it prints only what has changed beyond noise. With --cliffs, it prints only the
steps between neighbouring sizes where moe-jax's time grows over 10% faster than the size.
"""

from collections.abc import Sequence

from benchmarks import _values as values
from benchmarks._flags import Flag, parse_flags, run_command
from benchmarks._results import changes, files, markdown, series

FLAGS = {
    "folder": Flag(None, "Where to write report.md and the plots.", values.path),
    "format": Flag("png", "Of the plots: png or svg.", values.word(["png", "svg"])),
    "overwrite": Flag(False, "Replace a report that is already there."),
    "against": Flag(None, "An earlier result file to compare with.", values.path),
    "noise": Flag(
        None,
        "Percent by which times may differ. Default: 5 if compute-bound, else 2.",
        values.number(0),
    ),
    "fail_on_regression": Flag(False, "Exit with status 1 if a row is worse or missing."),
    "cliffs": Flag(False, "List the cliffs, in place of the tables."),
    "fail_on_cliff": Flag(False, "List them, and exit with status 1 if there is one."),
}


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS, takes_files=True)
    rows = [row for name in options.files for row in files.read(values.path(name))]
    if not rows:
        raise values.UsageError("Name one or more result files that have rows.")
    wants_cliffs = options.cliffs or options.fail_on_cliff
    if options.against is not None:
        if wants_cliffs:
            raise values.UsageError("Ask for --against and for the cliffs in separate reports.")
        if options.folder is not None:
            raise values.UsageError("A comparison is only printed, so it takes no --folder.")
        comparison = changes.compare(files.read(options.against), rows, options.noise)
        print(markdown.comparison(comparison))
        return int(options.fail_on_regression and comparison.regressions > 0)
    if options.fail_on_regression or options.noise is not None:
        raise values.UsageError("--noise and --fail_on_regression need --against.")
    found = series.group(rows)
    if wants_cliffs and not any(each.steps for each in found):
        raise values.UsageError("To find cliffs, a problem must have passed at two sizes or more.")
    if options.folder is not None:
        markdown.write(found, options.folder, options.format, options.overwrite)
    if wants_cliffs:
        print(markdown.cliffs(found))
        return int(options.fail_on_cliff and any(each.cliffs for each in found))
    print("\n".join(map(markdown.section, found)), end="")
    return 0


if __name__ == "__main__":
    run_command(main)
