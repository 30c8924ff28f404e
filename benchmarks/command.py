"""What every command does with its arguments."""

import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import flags

type Flags = flags.FlagValues


class UsageError(ValueError):
    """The user can mend this, so it is reported in one line."""


def parse(
    argv: Sequence[str], doc: str | None, *definers: Callable[[Flags], None], files: bool = False
) -> tuple[Flags, list[str]]:
    """Each call has flags of its own, so that commands can share names and be imported together."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for define in definers:
        define(values)
    if {"--help", "-h"} & set(argv):
        print(doc, *(_describe(values[name]) for name in values), sep="\n")
        sys.exit(0)
    try:
        rest = values(["command", *argv])[1:]
    except flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}. --help lists the flags.") from error
    if rest and not files:
        raise UsageError(f"Unexpected argument {rest[0]!r}; flags look like --name=value.")
    return values, rest


def run(main: Callable[[Sequence[str]], int]) -> NoReturn:
    try:
        sys.exit(main(sys.argv[1:]))
    except FileExistsError as error:  # Only `mkdir` raises it.
        sys.exit(f"{error.filename} is a file, but a folder is needed there.")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(" ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


def _describe(flag: flags.Flag) -> str:
    default = f" Default: {flag.default_unparsed}." if flag.default_unparsed else ""
    return f"  --{'[no]' * flag.boolean}{flag.name}\n      {flag.help}{default}"
