"""Planning is linear in the length of a region or of a list of tensors, and kernels stay small."""

import sys

import pytest
import torch
import torch.nn.functional as F

import eager_iree
from eager_iree.core.program import Launch
from eager_iree.graph.expr import Expr, concatenate
from eager_iree.graph.nodes import Buffer, Place
from eager_iree.lowering import regions
from eager_iree.lowering.assembly import assemble
from tests.backends.numpy_backend import NumpyBackend
from tests.support import assert_matches_eager

# Each gives the next value, after any others that stay alive.
STEPS = {
    "symmetrize": lambda x: [(x + x.T) * 0.5],
    "neighbours": lambda x: [(x[1:] + x[:-1]) * 0.5],
    "heat": lambda x: [(x[2:] + x[1:-1] + x[:-2]) / 3],
    "roll": lambda x: [(x.roll(1, 0) + x + x.roll(-1, 0)) / 3],
    "flip": lambda x: [(x + x.flip(0)) * 0.5],
    "swap_halves": lambda x: [torch.cat(x.chunk(2)[::-1]) * 0.5],
    "glu": lambda x: [F.glu(torch.cat([x, x + 3], 1))],
    "pool": lambda x: [F.avg_pool1d(x, 3, 1, 1) * 0.9],
    "sine": lambda x: [x.sin()],
    "live_softmax": lambda x: [(y := x.softmax(1)), y],
    "live_means": lambda x: [(mean := x.mean(1, keepdim=True)), (y := x - mean), y],
}


@pytest.fixture
def kernels(monkeypatch):
    """The spec of each launch of the regions that are planned."""
    found = []

    def record(*arguments):
        program = assemble(*arguments)
        found.extend(step.source for step in program.steps if isinstance(step, Launch))
        return program

    monkeypatch.setattr(regions, "assemble", record)
    with eager_iree.options(fuse=True):
        yield found


@pytest.mark.parametrize("name", STEPS)
def test_a_long_loop_makes_small_kernels(name, kernels):
    def loop(x):
        kept = []
        for _ in range(70):
            *others, x = STEPS[name](x)
            kept += others
        return x, kept

    assert_matches_eager(loop, torch.rand(144, 144), device=NumpyBackend())
    assert 0 < len(kernels) <= 5 * 70
    assert max(len(spec.nodes) for spec in kernels) <= 1024
    assert max(len(spec.bindings) for spec in kernels) <= 24


def test_a_sum_by_pairs_stores_every_few_levels(kernels):
    def total(x):
        while len(x) > 1:
            x = x[0::2] + x[1::2]
        return x

    assert_matches_eager(total, torch.rand(1 << 18), device=NumpyBackend())
    assert len(kernels) <= 9
    assert max(len(spec.nodes) for spec in kernels) <= 16


def operands(count):
    return [
        Expr.leaf("load", torch.float32, (4, 8), Place(Buffer(0, torch.float32, i), 0, (8, 1))) for i in range(count)
    ]


def buffers(loads):
    return [load.attr.buffer for load in loads]


def joined(count):
    parts = operands(count)
    return assemble("cat", buffers(parts), buffers([concatenate(parts, 0)]), [])


def unrelated_results(count):
    parts = operands(count)
    return assemble("scale", buffers(parts), buffers((part * 2).copy() for part in parts), [])


def results_of_one_operand(count):
    (x,) = operands(1)
    return assemble("scale", buffers([x]), buffers((x * i).copy() for i in range(count)), [])


def transposed_in_place(count):
    parts = operands(count)
    for part in parts:
        part.assign(part.flip(1))
    return assemble("flip", buffers(parts), [], [])


def python_calls(function, count):
    calls = 0

    def profile(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        function(count)
    finally:
        sys.setprofile(before)
    return calls


@pytest.mark.parametrize("plan", [joined, unrelated_results, results_of_one_operand, transposed_in_place])
def test_many_tensors_take_linear_work(plan):
    assert python_calls(plan, 2400) < 2.2 * python_calls(plan, 1200)
