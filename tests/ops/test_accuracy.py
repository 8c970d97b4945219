"""Functions over their whole range, with NaN, infinities and signed zeros, against PyTorch's float64."""

import math
import operator

import mpmath
import pytest
import torch
from torch import special

import eager_iree

from ..support import assert_matches_eager

EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 3.0, math.inf, -math.inf, math.nan]
FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
ELEMENTARY = "exp exp2 expm1 log log2 log10 log1p sinh cosh tanh asinh acosh atanh tan asin acos atan erf erfc erfinv"
SPECIAL = """gammaln digamma erfcx log_ndtr ndtri i0 i0e i1 i1e modified_bessel_k0 scaled_modified_bessel_k1
spherical_bessel_j0"""


def _points(dtype, largest):
    sizes = torch.cat([torch.logspace(-largest, largest, 120), torch.rand(100), torch.rand(200) * 30])
    return torch.cat([torch.tensor(EDGES), sizes, -sizes]).to(dtype)


def _compare(functions, *inputs, rtol, atol=0.0, signs=False):
    """All the functions are issued before any result is read, so that their kernels compile together."""
    wrapped, limits = eager_iree.wrap(inputs), torch.finfo(inputs[0].dtype)
    actual = eager_iree.unwrap({name: function(*wrapped) for name, function in functions.items()})
    problems = []
    for name, function in functions.items():
        found, expected = actual[name], function(*(x.double() for x in inputs)).to(actual[name].dtype)
        # Subnormal results have few digits.
        wrong = ~torch.isclose(found, expected, rtol, max(atol, limits.tiny * 2), equal_nan=True)
        wrong |= (expected == 0) & (found.signbit() != expected.signbit()) & signs
        if wrong.any():
            rows = torch.stack([*torch.broadcast_tensors(*inputs), found, expected], -1)[wrong]
            problems.append(f"{name}: {len(rows)} wrong, as (inputs, found, expected): {rows[:3].tolist()}")
    assert not problems, "\n".join(problems)


@FLOATS
def test_elementary_functions(dtype):
    functions = {name: getattr(torch, name) for name in ELEMENTARY.split()}
    _compare(functions, _points(dtype, 30), rtol=8 * torch.finfo(dtype).eps, signs=True)


@FLOATS
def test_special_functions(dtype):
    functions = {name: getattr(special, name) for name in SPECIAL.split()}
    rtol, atol = (1e-5, 1e-12) if dtype is torch.float32 else (1e-11, 1e-14)
    _compare(functions, _points(dtype, 3), rtol=rtol, atol=atol)


def test_airy_function():
    # PyTorch's own is good to only five digits near -2.
    x = torch.linspace(-30, 30, 121, dtype=torch.float64)
    exact = torch.tensor([float(mpmath.airyai(value)) for value in x.tolist()], dtype=x.dtype)
    torch.testing.assert_close(eager_iree.unwrap(special.airy_ai(eager_iree.wrap(x))), exact, rtol=1e-11, atol=0)


def test_bessel_functions_satisfy_their_wronskian():
    x = torch.logspace(-3, 4, 300)
    functions = [special.bessel_j0, special.bessel_j1, special.bessel_y0, special.bessel_y1]
    j0, j1, y0, y1 = found = eager_iree.unwrap([function(eager_iree.wrap(x)) for function in functions])
    torch.testing.assert_close(found, [function(x.double()).float() for function in functions], rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(j1 * y0 - j0 * y1, 2 / math.pi / x, rtol=1e-6, atol=0)
    with pytest.raises(eager_iree.UnsupportedOpError, match="six digits"):
        special.bessel_j0(eager_iree.wrap(x.double()))


@FLOATS
def test_binary_functions(dtype):
    x = torch.cat([torch.tensor([*EDGES, 1e30, -1e-30]), torch.randn(16) * 4]).to(dtype)
    names = ["atan2", "hypot", "copysign", "xlogy", "fmod"]
    _compare({n: getattr(torch, n) for n in names}, x[:, None], x, rtol=8 * torch.finfo(dtype).eps, signs=True)


def test_incomplete_gamma_and_zeta():
    x = torch.cat([torch.tensor([*EDGES, 1e4, 1.01e4, 1e-6]), torch.logspace(-2, 2.5, 25)]).double()
    _compare({"igamma": torch.igamma, "igammac": torch.igammac}, x[:, None], x, rtol=1e-7, atol=1e-9)
    s, q = torch.tensor([[0.5, 1, 1.01, 2, 3, 4.5, 20], [-20.3, -2, -0.4, 0, 0.01, 1, 300]], dtype=torch.float64)
    _compare({"zeta": special.zeta}, s[:, None], q, rtol=1e-10)


@FLOATS
def test_powers_and_logarithms_of_whole_numbers_are_exact(dtype):
    n = torch.arange(11, dtype=dtype)
    wrapped, twos, tens = eager_iree.wrap((n, 2**n, 10**n))
    actual = eager_iree.unwrap([wrapped.exp2(), 2**wrapped, twos.log2(), tens.log10()])
    torch.testing.assert_close(actual, [2**n, 2**n, n, n], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_neighbours_and_exponents_are_exact(dtype):
    def run(x):
        return x[:, None].nextafter(x), *x.frexp(), x.signbit(), x.ldexp(torch.full(x.shape, -3))

    assert_matches_eager(run, torch.tensor([*EDGES, 3e38, -1e-30], dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
def test_integer_functions(dtype):
    # Neighbours in the Fibonacci and Pell sequences keep Euclid's algorithm going longest.
    slow = [7540113804746346429, 4660046610375530309, 4866752642924153522, 2015874949414289041]
    x = torch.tensor([0, 1, -1, 7, 8, -12, 63, 64, 144, 233, *slow]).to(dtype)
    functions = [torch.gcd, operator.lshift, operator.rshift]
    assert_matches_eager(lambda x: [function(x[:, None], x) for function in functions], x)


def test_types_promote_as_in_pytorch():
    def run(half, small, flag, lone):
        return half + small, half * lone, small / small, small + 2.5, flag + flag, flag * 3, small.sin(), half > 0.1

    tensors = torch.tensor([0.1, 2.0]).half(), torch.tensor([3, -100], dtype=torch.int8), torch.tensor([True, False])
    assert_matches_eager(run, *tensors, torch.tensor(1 / 3, dtype=torch.float64))


@FLOATS
def test_subnormal_numbers(dtype):
    limits = torch.finfo(dtype)
    x = (torch.tensor([1, 37, 1 / limits.eps / 3, 3 / limits.eps], dtype=dtype) * limits.eps) * limits.tiny

    def exact(x):
        large = x.expand(300_000, 4) * 3  # The workers share this one.
        return x + x, x / 3, x > 0, x.flip(0).argsort(), x.frexp(), x[None] @ torch.ones_like(x)[:, None], large

    assert_matches_eager(exact, x, rtol=0, atol=0)
    assert_matches_eager(lambda x: (x.log(), x.log2(), x.sqrt(), x.log().exp()), x, rtol=1e-4, atol=0)


def test_subnormal_numbers_are_flushed_on_request():
    x = eager_iree.wrap(torch.tensor([1e-30]))
    eager_iree.unwrap(x * 1e-10)
    try:
        assert torch.set_flush_denormal(True)
        flushed = eager_iree.unwrap(x * 1e-10)
    finally:
        torch.set_flush_denormal(False)
    assert flushed.item() == 0 < (x * 1e-10).item()
