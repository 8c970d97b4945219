import pytest
import torch
from torch import fft

import eager_iree
from eager_iree import stats, wrap
from tests.support import assert_as_accurate, assert_matches_eager, with_gradients


def all_four(x, z):
    length = x.shape[-1]
    return fft.fft(z), fft.ifft(z, norm="ortho"), fft.rfft(x), fft.irfft(z[..., : length // 2 + 1], length)


def signals(*shape):
    return torch.randn(shape), torch.randn(shape, dtype=torch.complex64)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 30, 49, 61, 67, 134, 400, 1009, 1024, 2310])
@pytest.mark.parametrize("rows", [1, 19])
def test_every_kind_of_length(form, rows, length):
    assert_matches_eager(all_four, *signals(rows, length), device=form, rtol=0, atol=3e-6 * length**0.5)


@pytest.mark.parametrize("length", [4099, 44100, 3**10, 100_003, 1 << 20])
def test_long_transforms_are_as_accurate_as_eagers(length):
    assert_as_accurate(all_four, *signals(length))


def test_several_dimensions_in_any_layout(form):
    def transform(x, z):
        turned = z.permute(2, 0, 1)[1:, :, ::2].conj()
        return fft.fftn(turned), fft.rfftn(x, dim=(2, 0)), fft.irfft2(z, (7, 9)), fft.hfft(z, dim=1), fft.ihfft2(x)

    assert_matches_eager(transform, *(x / 8 for x in signals(6, 10, 21)), device=form)


def test_double_precision(form):
    x, z = signals(3, 134)
    assert_matches_eager(all_four, x.double(), z.cdouble(), device=form, rtol=0, atol=1e-13)


def test_a_spectrogram_and_back_with_gradients(fuse):
    def halve_high_notes(x, window, gains):
        spectrum = torch.stft(x, 64, 16, window=window, return_complex=True)
        return torch.istft(spectrum * gains, 64, 16, window=window, length=x.shape[-1])

    operands = torch.randn(2, 500), torch.hann_window(64), torch.linspace(1, 0.5, 33)[:, None]
    assert_matches_eager(with_gradients(halve_high_notes), *operands, rtol=1e-4, atol=1e-4)


def test_a_new_length_compiles_nothing():
    def compiled_for(*lengths):
        eager_iree.reset_stats()
        for length in lengths:
            eager_iree.unwrap(all_four(*wrap(signals(3, length))))
        return stats().compiles + stats().disk_hits

    compiled_for(16, 67)
    assert compiled_for(5, 12, 97, 98, 1000, 4096, 5003) == 0


def test_launches_grow_with_the_logarithm(form):
    eager_iree.unwrap(fft.fft(wrap(torch.randn(10_007, dtype=torch.complex64), form)))
    assert stats().launches < 60
