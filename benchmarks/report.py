"""Turns result files into Markdown tables and plots.

  python -m benchmarks.report results.csv more.json --folder=report

It prints the tables. With --folder, it writes them there as report.md, with a plot for each.
"""

from collections.abc import Sequence

from benchmarks import _values as values
from benchmarks._flags import Flag, parse_flags, run_command
from benchmarks._results import files, markdown, series

FLAGS = {
    "folder": Flag(None, "Where to write report.md and the plots.", values.path),
    "format": Flag("png", "Of the plots: png or svg.", values.word(["png", "svg"])),
    "overwrite": Flag(False, "Replace a report that is already there."),
}


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS, takes_files=True)
    found = series.group(row for name in options.files for row in files.read(values.path(name)))
    if not found:
        raise values.UsageError("Name one or more result files that have rows.")
    if options.folder is not None:
        markdown.write(found, options.folder, options.format, options.overwrite)
    print("\n".join(map(markdown.section, found)), end="")
    return 0


if __name__ == "__main__":
    run_command(main)
