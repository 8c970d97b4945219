import math

import pytest
import torch

import eager_iree
from eager_iree import stats, unwrap, wrap
from tests.support import assert_matches_eager, with_gradients


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_arithmetic_with_reals_and_numbers(fuse, dtype):
    def compute(z, w):
        return z * w + 2j, z / w - w.real, (1 - z) * z.imag, z.abs(), z**w, z.angle(), z == w, z.sum(0), z @ w.mH

    assert_matches_eager(compute, numbers(5, 37, dtype=dtype), numbers(5, 37, dtype=dtype))


def test_a_chain_is_one_kernel():
    z, w = wrap((numbers(4, 33), numbers(33)))
    with eager_iree.options(fuse=True):
        unwrap(((z * w + z).conj() * 0.5).exp().abs())
    assert stats().launches == 1


def test_views_share_memory_and_keep_their_signs(fuse):
    def change(z, x):
        torch.view_as_real(z)[1:, :, 0] += 1
        z.conj()[0].mul_(2 + 1j)
        z.conj().imag[2].add_(z.real[1])
        torch.view_as_complex(x[1:]).mul_(z[0, :2].conj())
        return z.conj().resolve_conj(), z.conj().imag.resolve_neg(), z.mH @ z

    assert_matches_eager(change, numbers(3, 5), torch.randn(3, 2))


def test_indexing_and_joining():
    def move(z, index):
        z[index] += z[0]
        return z[:, index], torch.cat([z, z.real]), z.flip(0).cumsum(1), z.where(z.real > 0, 1j), z[z.imag > 0]

    assert_matches_eager(move, numbers(4, 6), torch.tensor([3, 1]))


def test_gradients(fuse):
    def loss(z, size, angle):
        return (z * torch.polar(size.abs(), angle)).conj().exp().abs()

    assert_matches_eager(with_gradients(loss), numbers(9), torch.randn(9), torch.randn(9))


def test_no_square_overflows():
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, -2e19 + 1j])
    assert_matches_eager(lambda z: (z.abs(), z / z.flip(0).abs().mul(1j).flip(0), z.sqrt(), z.log(), z.sgn()), z)


def test_the_sign_of_zero_picks_the_side_of_a_cut():
    z = torch.complex(torch.tensor([-4.0, -4.0, 2.0, 2.0]), torch.tensor([0.0, -0.0, 0.0, -0.0]))
    assert_matches_eager(lambda z: (z.sqrt(), z.log(), z.asin(), z.acosh(), z.atanh(), z.angle()), z)


def test_a_running_log_sum_takes_eagers_branch():
    assert_matches_eager(lambda z: z.logcumsumexp(1), numbers(6, 50, dtype=torch.complex128) * math.tau)
