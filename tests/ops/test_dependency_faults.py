"""Calls that torch-mlir or IREE get silently wrong, or crash on, when an op is imported as it is."""

import math

import pytest
import torch
from torch.nn import functional

import eager_iree

from ..support import assert_matches_eager

NAN, INF = math.nan, math.inf
LOWEST = torch.iinfo(torch.int64).min

INDEXING = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "index_put": lambda x, i: x.index_put_((i,), x.new_ones(())),
    "nll_loss": lambda x, i: functional.nll_loss(x[:2], i),
}
DIVISIONS = [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]


@pytest.mark.parametrize("name", INDEXING)
def test_bad_indices_raise_pytorchs_error_and_write_nothing(fuse, name):
    plain = torch.randn(4, 4)
    for bad in (4, -5, 10**6, -1):
        index = torch.tensor([0, bad])
        if bad == -1 and name in ("index", "index_put"):
            assert_matches_eager(INDEXING[name], plain, index)
            continue
        with pytest.raises((IndexError, RuntimeError)) as expected:
            INDEXING[name](plain.clone(), index)
        x = eager_iree.wrap(plain)
        with pytest.raises(expected.type, match=r"out of (bounds|range)"):
            eager_iree.unwrap(INDEXING[name](x, eager_iree.wrap(index)))
        assert torch.equal(eager_iree.unwrap(x), plain)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_division_by_zero_raises(dtype):
    a, b = eager_iree.wrap(torch.tensor([[7, 8], [1, 0]], dtype=dtype))
    for divide in DIVISIONS:
        for divisor in (b, 0):
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                eager_iree.unwrap(divide(a, divisor))


def test_lowest_integer_by_minus_one_wraps_around():
    # PyTorch itself dies on some of these.
    a, b = eager_iree.wrap(torch.tensor([[LOWEST, 7], [-1, -1]]))
    assert [divide(a, b).tolist() for divide in DIVISIONS] == [[LOWEST, -7], [0, 0], [0, 0], [LOWEST, -7]]


def test_integer_division_is_exact_beyond_float64():
    a, b = torch.tensor([[2**53 + 1, -(2**62) - 1, 7, -7], [1, 3, -2, 2]])
    assert_matches_eager(lambda a, b: [divide(a, b) for divide in DIVISIONS], a, b)


def test_float64_remainders_link_and_are_exact():
    sizes = [0.0, -0.0, 0.1, -0.3, 1.0, 5.5, 3e15, -1e22, 1e-290, 1.7e308, INF, NAN]
    a, b = torch.cartesian_prod(*[torch.tensor(sizes, dtype=torch.float64)] * 2).unbind(1)
    exact = [math.fmod(x, y) if y and math.isfinite(x) else NAN for x, y in zip(a.tolist(), b.tolist())]
    actual = eager_iree.unwrap(torch.fmod(*eager_iree.wrap((a, b))))
    torch.testing.assert_close(actual, torch.tensor(exact, dtype=a.dtype), rtol=0, atol=0, equal_nan=True)
    assert_matches_eager(lambda a, b: (a % b, a // b), *torch.randn(2, 50, dtype=torch.float64))


def test_float64_functions_link():
    x = torch.randn(50, dtype=torch.float64) * 3
    assert_matches_eager(lambda x: (x.tanh(), x.sin(), x.erf()), x, rtol=1e-14, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    assert_matches_eager(lambda x: (x.sum(), x.mean(), x @ x), torch.ones(5000, dtype=dtype), rtol=0, atol=0)


def test_uint8_is_unsigned():
    x = torch.tensor([0, 1, 127, 128, 200, 255], dtype=torch.uint8)
    assert_matches_eager(lambda x: (x.sum(), x / 255, x.abs(), x.max(), x // 3, x >> 1, x.to(torch.int8).max()), x)


def test_any_nonzero_byte_is_true():
    x = torch.tensor([0, 1, 2, 128], dtype=torch.uint8)
    assert eager_iree.wrap(x).view(torch.bool).logical_not().tolist() == [True, False, False, False]


def test_empty_and_zero_dimensional_operands():
    assert_matches_eager(lambda a, b: (a @ b, a.sum(1), a.mean()), torch.ones(2, 0), torch.ones(0, 3))
    assert_matches_eager(lambda x: (x.argmax(), x.softmax(0), x.log_softmax(0)), torch.tensor(2.5))


def test_nan_is_passed_on():
    def run(x):
        y = x.flip(0)
        return x.clamp(0, 1), x.clamp(y), x.maximum(y), x.minimum(y), x.argmax(), x.argmin(), *x.max(0), x.relu()

    assert_matches_eager(run, torch.tensor([1.0, NAN, 3.0, NAN, -INF, 0.5, 2.0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_powers_keep_signs_and_special_cases(dtype):
    values = torch.tensor([-INF, -3, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, INF, NAN], dtype=dtype)
    assert_matches_eager(torch.pow, values[:, None], values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sines_of_huge_angles(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.logspace(-3, math.log10(limits.max) - 0.01, 500, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.arange(1, 100, dtype=dtype) * (math.pi / 2)])
    assert_matches_eager(lambda x: (x.sin(), x.cos()), x, rtol=4 * limits.eps, atol=0)


def test_long_sums_stay_accurate():
    assert_matches_eager(lambda x: (x.sum(), x.mean(), x.view(-1, 4).sum(0)), torch.full((10**6,), 0.1))
