"""Numbers and 0-dim tensors as operands, and the arithmetic that picks an index. Results equal eager's exactly."""

import pytest
import torch
import torch.nn.functional as F

import eager_iree

from ..backends.numpy_backend import NumpyBackend
from ..support import assert_matches_eager, with_gradients

EXACT = {"rtol": 0, "atol": 0}
HALVES = [torch.bfloat16, torch.float16]
NUMPY = NumpyBackend()

# PyTorch rounds the number to half precision in some of these, and keeps it in float32 in others.
WITH_NUMBER = {
    "add": lambda x, s: (x + s, s + x, x - s, s - x),
    "alpha": lambda x, s: (torch.add(x, x.flip(0), alpha=s), torch.sub(x, 0.3, alpha=s)),
    "mul": lambda x, s: (x * s, s * x, torch.mul(s, x)),
    "div": lambda x, s: (x / s, torch.div(s, x), x // s, torch.div(x, s, rounding_mode="trunc")),
    "pow": lambda x, s: (x**s, s**x),
    "value": lambda x, s: (torch.addcmul(x, x, x, value=s), torch.lerp(x * 0, x, s)),
    "thresholds": lambda x, s: (F.threshold(x, s, 7), F.leaky_relu(x, s), x.clamp(min=s), x > s),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", WITH_NUMBER)
def test_numbers_beside_half_precision(name, dtype):
    x = torch.cat([torch.randn(252) * 3, torch.tensor([0.1, -1.003, 2.7, 257])]).to(dtype)
    for number in (0.1, -1.003, 2.7, 257):
        assert_matches_eager(WITH_NUMBER[name], x, number, device=NUMPY, **EXACT)
        assert_matches_eager(WITH_NUMBER[name], x, torch.tensor(number), device=NUMPY, **EXACT)


@pytest.mark.parametrize("dtype", HALVES)
def test_kernels_round_a_number_before_adding_it(dtype, fuse):
    assert_matches_eager(lambda x: (x - 0.1, 0.1 - x, x * 0.1), torch.full((64,), 0.1, dtype=dtype), **EXACT)


def test_settings_of_losses_and_products_are_rounded():
    def run(x, one):
        return F.huber_loss(x * 512, x * 0, "none", 1.003), torch.addr(x, one, x, alpha=-1.003), x.logit(0.999)

    assert_matches_eager(
        run, torch.arange(1.0, 3).repeat(32).bfloat16(), torch.ones(1).bfloat16(), device=NUMPY, **EXACT
    )


def test_threshold_of_bytes_wraps_its_limit():
    assert_matches_eager(lambda x: F.threshold(x, -2, 9), torch.tensor([0, 254, 255], dtype=torch.uint8))


def test_huge_odd_exponents_keep_the_sign():
    x = torch.tensor([-1.0, -2.0, -0.5, 1.0])
    assert_matches_eager(lambda x: (x**2147483647, x**-16777217.0, x**16777218), x, **EXACT)


@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 1), (1, 4, 2), (1, 1, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_exact_on_a_pixel_boundary(shape, dtype):
    for size, count in ((20, 11), (2, 41), (6, 123), (14, 159)):
        x = torch.randn(*shape, size, dtype=dtype)
        resize = with_gradients(lambda x, to=(*shape[2:], count): F.interpolate(x, to, mode="nearest-exact"))
        assert_matches_eager(resize, x, device=None if len(shape) == 2 else NUMPY)


@pytest.mark.parametrize("antialias", [False, True])
def test_factor_that_keeps_the_size(antialias):
    resize = with_gradients(lambda x: F.interpolate(x, scale_factor=1.01, mode="bicubic", antialias=antialias))
    assert_matches_eager(resize, torch.randn(1, 1, 3, 50), device=NUMPY)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, *HALVES])
def test_linspace_is_rounded_as_in_eager(dtype):
    for arguments in ((-2.7, 7.5, 31), (0.1, 257, 300)):
        out = torch.empty(arguments[2], dtype=dtype)
        found = torch.linspace(*arguments, out=eager_iree.wrap(out.clone()))
        assert found.tolist() == torch.linspace(*arguments, out=out).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_values_on_the_edges_of_bins(dtype):
    assert_matches_eager(lambda x: x.histc(49, -0.3, 0.7), torch.linspace(-0.3, 0.7, 99).to(dtype), **EXACT)
    assert_matches_eager(lambda x: x.histogram(49), torch.linspace(-0.3, 0.7, 99), **EXACT)
