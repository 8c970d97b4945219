"""Warm speed of complex arithmetic, Fourier transforms and solvers, beside eager PyTorch, with results checked."""

import re
from collections.abc import Iterator

import rules
import torch
from algebra_cases import GROUPS
from rule_cases import Call

FLOOR = 0.33


def rows(pattern: str) -> Iterator[tuple[str, str, Call]]:
    for group, table in GROUPS.items():
        for name, make in table.items():
            if re.search(pattern, name) or pattern == group:
                torch.manual_seed(0)
                yield name, group, make()


if __name__ == "__main__":
    rules.run(__doc__, rows, FLOOR)
