"""What every command does with its arguments and its errors."""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

from absl import flags as absl_flags

from benchmarks._values import Parser, UsageError, checked
from moe_jax._benchmarking.instruments import ProfilerError

# Each flag's parsed value, or None. `given` names those that the user set; `files` is the rest.
type Options = SimpleNamespace


class Flag(NamedTuple):
    default: str | bool | None  # A bool makes it a switch.
    help: str
    parse: Parser = lambda value: value


def parse_flags(
    argv: Sequence[str], doc: str | None, flags: Mapping[str, Flag], takes_files: bool = False
) -> Options:
    if {"--help", "-h"} & set(argv):
        print(doc, *(_describe(*pair) for pair in flags.items()), sep="\n")
        sys.exit(0)
    # Not absl's global flags, so that commands can share names and be imported together.
    texts = absl_flags.FlagValues()
    texts.set_gnu_getopt()
    for name, flag in flags.items():
        if isinstance(flag.default, bool):
            absl_flags.DEFINE_bool(name, flag.default, flag.help, flag_values=texts)
        else:
            absl_flags.DEFINE_string(name, flag.default, flag.help, flag_values=texts)
    try:
        rest = texts(["command", *argv])[1:]
    except absl_flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}. --help lists the flags.") from error
    if rest and not takes_files:
        raise UsageError(f"Unexpected argument {rest[0]!r}; flags look like --name=value.")
    values = {
        name: None if (text := texts[name].value) is None else checked(f"--{name}", f.parse, text)
        for name, f in flags.items()
    }
    return SimpleNamespace(**values, given=[n for n in flags if texts[n].present], files=rest)


def run_command(main: Callable[[Sequence[str]], int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal has no µ.
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(main(sys.argv[1:]))
    except FileExistsError as error:  # Only `mkdir` raises it.
        sys.exit(f"{error.filename} is a file, but a folder is needed there.")
    except (ValueError, OSError, MemoryError, ProfilerError) as error:
        sys.exit(" ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)


def _describe(name: str, flag: Flag) -> str:
    default = f" Default: {flag.default}." if flag.default else ""
    return f"  --{'[no]' * isinstance(flag.default, bool)}{name}\n      {flag.help}{default}"
