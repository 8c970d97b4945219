"""A fused value is rounded as eager rounds it, and so is the same number in each of its uses."""

import pytest
import torch

import eager_iree
from eager_iree.kernels.cpu.rounding import MULTIPLY_ADD, contract_series
from eager_iree.kernels.linalg import Formula, Instruction
from tests.support import assert_matches_eager


@pytest.fixture(autouse=True)
def _fused():
    with eager_iree.options(fuse=True):
        yield


def softmaxes(x):
    return (x * 0.18).softmax(-1), (x * 0.18).softmax(0), (x * 0.18).log_softmax(-1), (x * 0.18).logsumexp(-1)


def differences(a, b, product):
    """In the last, the product is computed once for the maximum, and again by another kernel."""
    scaled = a * 0.18
    return a * b - a * b, a * 0.3 - a * 0.3, a * b - product, a * b + a, scaled - scaled.amax(0).amax(0)


def test_a_scaled_softmax_of_huge_numbers():
    x = torch.randn(5, 33) * 1e11
    x[1] = x[:, 2] = torch.finfo(torch.float32).min
    assert_matches_eager(softmaxes, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_are_rounded_before_they_are_added(dtype):
    a, b = torch.randn(2, 5, 33, dtype=dtype)
    assert_matches_eager(differences, a, b, a * b, rtol=0, atol=0)


@pytest.mark.parametrize(("coefficient", "fused"), [("constant", 3), ("parameter", 0)])
def test_only_a_polynomial_is_contracted(coefficient, fused):
    instructions = [Instruction("parameter", "f32"), Instruction(coefficient, "f32")]
    for last in range(1, 9, 2):
        instructions += [Instruction("arith.mulf", "f32", (last, 0)), Instruction("arith.addf", "f32", (last + 1, 1))]
    assert [found.op for found in contract_series(Formula(instructions, {})).instructions].count(MULTIPLY_ADD) == fused
