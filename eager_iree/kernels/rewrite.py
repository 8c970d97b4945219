"""Edits to IR that a compiler printed."""

import re


class RewriteError(Exception):
    """The IR does not look as it did in the IREE that we were written for."""


def rewrite(pattern: str, replacement: str, text: str, expected: int | None = None) -> str:
    """As `re.sub`, but the pattern must match: `expected` times, or else at least once.

    An edit that is silently lost would leave a kernel that compiles and computes something else.
    """
    edited, count = re.subn(pattern, replacement, text)
    if count == 0 if expected is None else count != expected:
        wanted = "at least one" if expected is None else expected
        raise RewriteError(f"IREE's IR has {count} matches of {pattern!r}, where there should be {wanted}")
    return edited
