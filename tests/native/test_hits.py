"""A call that has been seen runs in the native core, with no Python of ours, and does what the first one did."""

import contextlib
import copy
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import eager_iree
from eager_iree import native, options, synchronize, unwrap, wrap
from eager_iree.lowering.numbers import BOUNDARIES
from eager_iree.runtime import observe
from tests.conformance.cases import ENTRIES, applies
from tests.support import ROOT

from .repeat import differences

pytestmark = pytest.mark.skipif(native.load() is None, reason="the native core is not in use")


@contextlib.contextmanager
def python_calls():
    """Lists the package's functions that run inside."""
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(str(ROOT / "eager_iree")):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def _in_inference_mode(x, y):
    with torch.inference_mode():
        return F.linear(x.reshape(1, 4, 4), y).contiguous().float()


def _gradient(x, y):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad((leaf @ y).tanh()[1].sum(), leaf)


CALLS = {
    "operators": lambda x, y: (x + y) * y - x / 3,
    "functions": lambda x, y: torch.add(x, y, alpha=2.5).relu().sum(0),
    "views": lambda x, y: (x.t()[1:], y.view(-1).split(3), x.unsqueeze(0).expand(2, -1, -1), x.detach()),
    "a plain operand": lambda x, y: x * torch.arange(4.0) + torch.tensor(2.0),
    "lists": lambda x, y: torch.stack([x, y, x]).add(torch.cat([x, y])[2:6]),
    "a guard": lambda x, y: x[torch.tensor([1, -1])],
    "in place": lambda x, y: x[1:].add_(1).copy_(y[:3]),
    "out": lambda x, y: torch.mul(y, y, out=x),
    "several results": lambda x, y: x.max(1),
    "foreach": lambda x, y: (torch._foreach_mul_([x, y], 0.5), torch._foreach_add([x, y], [y, x]))[1],
    "a read": lambda x, y: x.sum().item(),
    "inference mode": _in_inference_mode,
    "backward": _gradient,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_runs_no_python(name, fuse):
    plain = torch.randn(4, 4), torch.randn(4, 4)
    expected = CALLS[name](*copy.deepcopy(plain))
    for _ in range(5):
        arguments = wrap(plain)
        with python_calls() as calls:
            results = CALLS[name](*arguments)
        torch.testing.assert_close(unwrap(results), expected)
        synchronize()
    assert calls == []


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_training_step_dispatches_no_op_in_python_and_counts_the_same(layer, fuse):
    plain, x = layer(6, 8), torch.randn(5, 3, 6)
    model, inputs, counts = wrap(copy.deepcopy(plain)), wrap(x), []
    optimizers = [torch.optim.AdamW(m.parameters(), foreach=False) for m in (plain, model)]

    def step(model, x, optimizer):
        optimizer.zero_grad()
        loss = model(x)[0][-1].square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(7):
        eager_iree.reset_stats()
        with python_calls() as calls:
            loss = step(model, inputs, optimizers[1])
        assert loss == pytest.approx(step(plain, x, optimizers[0]), rel=1e-4)
        counts.append(eager_iree.stats().launches)
    assert "dispatch" not in calls and "KernelPlan.start" not in calls and len(set(counts[1:])) == 1


def test_a_recorded_composite_follows_its_operands_offsets():
    plain = nn.LSTM(6, 8)
    model, batches = wrap(copy.deepcopy(plain)), torch.randn(6, 5, 3, 6)
    with torch.no_grad():
        for batch, ours in zip(batches, wrap(batches)):
            torch.testing.assert_close(unwrap(model(ours)), plain(batch))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32, torch.bool])
def test_a_number_is_checked_and_converted_whatever_came_before(dtype, fuse):
    def outcome(x, number):
        try:
            return repr(x.fill_(number).tolist())
        except RuntimeError as error:
            return str(error)

    whole = [int(x) + step for x in BOUNDARIES if abs(x) < 1 << 63 for step in (-1, 0, 1)]
    numbers = [n for n in whole if abs(n) < 1 << 63] + [
        x * k for x in map(float, BOUNDARIES) for k in (0.999, 1, 1.001)
    ]
    numbers = [*numbers, True, False, math.nan, 0.0, -0.0] * 2
    random.Random(0).shuffle(numbers)
    plain = torch.zeros(2, dtype=dtype)
    x = wrap(plain)
    assert [n for n in numbers if outcome(x, n) != outcome(plain, n)] == []


def test_a_number_that_equals_its_default_is_not_mistaken_for_another():
    plain = torch.tensor([-1.0, 30.0])
    x = wrap(plain)
    for slope in [0.01, 0.2, 0.01, 0.3] * 3:
        assert F.leaky_relu(x, slope).tolist() == F.leaky_relu(plain, slope).tolist()


def test_a_failed_guard_raises_and_writes_nothing_on_a_hit(fuse):
    x, index = wrap(torch.zeros(3)), wrap(torch.tensor([1]))
    for _ in range(4):
        x.index_fill_(0, index, 1.0)
    with pytest.raises(IndexError):
        x.index_fill_(0, index + 2, 5.0)
    assert x.tolist() == [0, 1, 0]


def test_modes_and_the_profiler_see_repeated_calls():
    class Seeing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    x, seen = wrap(torch.ones(4)), []
    for _ in range(4):
        (x + x).t().tolist()
    with Seeing():
        (x + x).t()
    with torch.profiler.profile() as profile:
        x + x
    assert seen == ["aten.add.Tensor", "aten.t.default"]
    assert "eager_iree::aten.add.Tensor" in {event.name for event in profile.events()}


def test_a_dead_value_of_a_repeated_region_is_not_allocated():
    x = wrap(torch.ones(1))
    with options(fuse=True):
        for _ in range(4):
            corner = (x.expand(1 << 24, 1 << 24) + 1)[:2, :2].mul(2)
            assert corner.tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize("start", [0, 17])
def test_opinfo_entries_repeat_themselves(start):
    names = [name for name, entry in ENTRIES.items() if applies(entry, "float32")][start::51]
    assert differences(names, "float32") == []


def test_calls_that_differ_in_strides_of_size_one_share_a_program_and_keep_eagers_strides(fuse):
    def last_token(tokens):
        return tokens[:, -1:] + 1, tokens[:, -1:].clone(), tokens[:, -3:] * 2

    programs = set()
    for length in range(4, 12):
        tokens, runs = torch.arange(length)[None], []
        for got, want in zip(last_token(wrap(tokens)), last_token(tokens)):
            assert (got.tolist(), got.stride()) == (want.tolist(), want.stride())
        with observe.listening(runs.append):
            assert (wrap(tokens)[:, -1] + 1).item() == length
        programs |= {run.runner for run in runs}
    assert len(programs) == 1
