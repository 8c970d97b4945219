"""Finds the sides of selects that are worth a branch, so that a vector none of whose lanes takes one skips it.

A rule can then have a quick formula for usual values and a slow one for the rest, and pay only for what it meets.
"""

import collections
from typing import NamedTuple

from ..linalg import Formula

# In simple instructions.
_WORTH_A_BRANCH = 40
_COSTS = dict.fromkeys(("math.exp", "math.log", "math.tanh", "math.erf"), 16)
_COSTS |= {"math.powf": 60, "arith.divsi": 24, "arith.divf": 4, "math.sqrt": 6, "constant": 0}
# These are computed where the schedule says.
_PLACED = ("parameter", "take", "reduce", "scan", "matmul")


class Choice(NamedTuple):
    """The `sides` of a select (1 or 2) to branch around, and the instructions that must be known beforehand."""

    sides: list[int]
    inputs: list[int]


def find_choices(formula: Formula) -> dict[int, Choice]:
    instructions, guards = formula.instructions, _guards(formula)
    choices: dict[int, Choice] = {}
    # Outer choices come first. No instruction is under more than two, since each may write it again.
    copies: collections.Counter[int] = collections.Counter()
    for number in sorted(guards, reverse=True):
        op, _, args, _ = instructions[number]
        sides, inputs = [], list(args[:1])
        for side in (1, 2) if op == "arith.select" else ():
            inside, outside, stack = set(), set(), [args[side]]
            while stack:
                found = stack.pop()
                if (args[0], side) not in guards[found]:
                    outside.add(found)
                elif found not in inside:
                    inside.add(found)
                    stack += instructions[found].args
            costs = {found: _COSTS.get(instructions[found].op, 1) for found in inside}
            if sum(costs.values()) >= _WORTH_A_BRANCH and all(copies[found] < 2 for found in inside if costs[found]):
                copies.update(inside)
                sides.append(side)
                inputs += sorted(outside)
            else:
                inputs.append(args[side])
        if sides:
            choices[number] = Choice(sides, inputs)
    return choices


def _guards(formula: Formula) -> dict[int, frozenset[tuple[int, int]]]:
    """For each instruction in use: the conditions, each with a side, without which nothing needs it."""
    guards: dict[int, frozenset[tuple[int, int]]] = dict.fromkeys(formula.results.values(), frozenset())
    for number, (op, _, args, _) in reversed(list(enumerate(formula.instructions))):
        if op in _PLACED:
            guards[number] = frozenset()
        for side, arg in enumerate(args if number in guards else ()):
            own = guards[number] | {(args[0], side)} if op == "arith.select" and side else guards[number]
            guards[arg] = guards.get(arg, own) & own
    return guards
