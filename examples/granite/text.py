"""The text that the commands read."""

import argparse
from pathlib import Path

OPTICKS = Path(__file__).with_name("opticks.txt")


def read_text(parser: argparse.ArgumentParser, path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"{path} cannot be read as UTF-8 text: {error}")
