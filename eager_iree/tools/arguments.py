"""What `run` and `bench` share of their command lines."""

import argparse
from collections.abc import Sequence


def add_iree_flag(parser: argparse.ArgumentParser) -> None:
    summary = "a flag for IREE's compiler; may be repeated"
    parser.add_argument("--iree-flag", action="append", default=[], type=str.strip, metavar="FLAG", help=summary)


def with_flags_as_values(argv: Sequence[str]) -> list[str]:
    """argparse would take what follows `--iree-flag` for an option of its own, unless it starts with a space."""
    return [f" {word}" if before == "--iree-flag" else word for before, word in zip(["", *argv], argv)]


def as_given(argv: Sequence[str], rest: Sequence[str]) -> list[str]:
    """The `rest` that argparse left for a script, as it was before any word was rewritten."""
    return list(argv[len(argv) - len(rest) :])
