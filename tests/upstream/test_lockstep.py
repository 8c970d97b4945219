"""Lockstep on the upstream lowering, on fused regions and on whole graphs."""

import inspect
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import eager_iree
from eager_iree import lockstep, wrap
from tests.tools.support import Miscompiling
from tests.tools.test_lockstep import reproduce


@pytest.mark.parametrize(
    "op, work, value, blame",
    [("sin", torch.sin, 1e10, "IREE"), ("clamp", lambda x: x.clamp(0, 1), math.nan, "torch-mlir")],
)
def test_it_says_who_is_at_fault(op, work, value, blame, upstream, tmp_path):
    x = wrap(torch.tensor([[0.5, value], [0.25, 0.75], [2.0, 0.0]]), upstream).t()
    with lockstep() as report:
        work(x).neg()
    (mismatch,) = report.mismatches
    assert (mismatch.op, mismatch.blame, report.checked) == (f"aten.{op}.default", blame, 2)
    assert f"at fault: {blame}" in str(report)
    assert f"torch.aten.{op} " in Path(mismatch.reproducer, "input.mlir").read_text()
    script = Path(mismatch.reproducer, "reproduce.sh").read_text()
    assert "torch-mlir-opt" in script and "iree-compile" in script and "python" not in script.splitlines()[-1]
    done = reproduce(mismatch, tmp_path)
    assert done.returncode == 1 and "element at index 1 " in done.stdout, done.stdout + done.stderr


def test_it_finds_the_wrong_op_within_a_write(upstream):
    with lockstep() as report:
        wrap(torch.tensor([1e10, 1.0]), upstream).sin_()
    (mismatch,) = report.mismatches
    assert mismatch.call.startswith("aten.sin.default(float32[2]) in aten.sin_.default") and mismatch.blame == "IREE"


def test_a_fault_of_a_fused_region_alone(tmp_path):
    class WrongWhenFused(Miscompiling):
        def compile(self, imported_module):
            ops = {node.op for node in imported_module.spec.nodes}
            self._op = "" if {"sqrt", "mul"} <= ops else "no op"
            return super().compile(imported_module)

    x = wrap(torch.rand(4, 40) + 1, WrongWhenFused("", "sqrt", "log"))
    with eager_iree.options(fuse=True), lockstep() as report:
        y, line = (x * x).sqrt(), f"{__file__}:{inspect.currentframe().f_lineno}"
    (mismatch,) = report.mismatches
    assert (mismatch.op, mismatch.source, mismatch.blame) == ("aten.mul.Tensor + aten.sqrt.default", line, "fusion")
    assert eager_iree.stats().launches == 1 and report.checked == 2 and y.shape == x.shape
    assert "does not match" in reproduce(mismatch, tmp_path).stdout


def test_fused_training_is_clean():
    model, x = wrap((nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(6, 4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with eager_iree.options(fuse=True), lockstep() as report:
        for _ in range(2):
            model(x)[1:].square().mean().backward()
            optimizer.step()
    assert not report.mismatches and report.checked > 40, report


def test_the_side_that_is_nearer_float64_is_not_blamed():
    x, gradient = wrap(torch.randn(2, 10, 16).bfloat16()).unbind()
    with lockstep() as report:
        wrap(nn.LayerNorm(16))(x).backward(gradient)
    assert not report.mismatches and report.checked >= 2, report


def waves(x):
    return (x * 2).sin() + 1


def test_a_compiled_module_is_checked(tmp_path):
    compiled = eager_iree.compile_module(waves, torch.ones(2))
    with lockstep() as report:
        compiled(torch.ones(2))
        compiled(wrap(torch.tensor([1.0, 1e10])))
    (mismatch,) = report.mismatches
    assert (mismatch.op, mismatch.blame, report.checked) == ("aten.sin.default", "IREE", 2)
    assert "element at index 1 " in reproduce(mismatch, tmp_path).stdout


def test_torch_compile_is_checked_and_stays_on():
    compiled, x = torch.compile(waves, backend="eager_iree"), torch.tensor([1.0, 1e10])
    with lockstep() as report:
        compiled(x)
    assert [mismatch.op for mismatch in report.mismatches] == ["aten.sin.default"]
    eager_iree.reset_stats()
    compiled(x)
    assert eager_iree.stats().launches == 1
