"""Calls on complex numbers, Fourier transforms and solvers, at sizes that programs use, for `algebra.py`."""

from collections.abc import Callable

import torch
from rule_cases import Call, f
from torch import Tensor

aten = torch.ops.aten


def z(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.complex64)


def general(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Its pivots are far from ties, and its rows are shuffled."""
    n = shape[-1]
    return (torch.randn(*shape, n, dtype=dtype) / (3 * n**0.5) + torch.eye(n))[..., torch.randperm(n), :].contiguous()


def positive(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    x = general(*shape, dtype=dtype)
    return x @ x.mH


def factor(*shape: int) -> Tensor:
    return torch.linalg.cholesky(positive(*shape))


def _call(op: object, *args: object, **kwargs: object) -> Call:
    return Call(op, args, kwargs)


def _stft(signal: Tensor, size: int, hop: int) -> Call:
    return _call(aten.stft.center, signal, size, hop, size, torch.hann_window(size), True, "reflect", False, True, True)


def _istft(signal: Tensor, size: int, hop: int) -> Call:
    return _call(aten.istft.default, _stft(signal, size, hop).run(), size, hop, size, torch.hann_window(size))


_ROTARY = (1, 256, 32, 64)

COMPLEX: dict[str, Callable[[], Call]] = {
    "mul, rotary": lambda: _call(aten.mul.Tensor, z(*_ROTARY), z(1, 256, 1, 64)),
    "mul, rotary of one token": lambda: _call(aten.mul.Tensor, z(1, 1, 32, 64), z(1, 1, 1, 64)),
    "add": lambda: _call(aten.add.Tensor, z(512, 512), z(512, 512)),
    "div": lambda: _call(aten.div.Tensor, z(512, 512), z(512, 512)),
    "abs": lambda: _call(aten.abs.default, z(201, 3000)),
    "angle": lambda: _call(aten.angle.default, z(201, 3000)),
    "exp": lambda: _call(aten.exp.default, z(512, 512)),
    "polar": lambda: _call(aten.polar.default, f(4096, 64).abs(), f(4096, 64)),
    "complex": lambda: _call(aten.complex.default, f(512, 512), f(512, 512)),
    "sum": lambda: _call(aten.sum.dim_IntList, z(512, 512), [1]),
    "index_select": lambda: _call(aten.index_select.default, z(4096, 64), 0, torch.randint(4096, (2048,))),
    "mm 256": lambda: _call(aten.mm.default, z(256, 256), z(256, 256)),
    "bmm, spectral convolution": lambda: _call(aten.bmm.default, z(144, 20, 32), z(144, 32, 32)),
}

FOURIER: dict[str, Callable[[], Call]] = {
    "fft 1024": lambda: _call(aten.fft_fft.default, z(1024)),
    "fft 256x1024": lambda: _call(aten.fft_fft.default, z(256, 1024)),
    "fft 65536": lambda: _call(aten.fft_fft.default, z(65536)),
    "fft 1048576": lambda: _call(aten.fft_fft.default, z(1 << 20)),
    "fft 64x1009, prime": lambda: _call(aten.fft_fft.default, z(64, 1009)),
    "fft 100003, prime": lambda: _call(aten.fft_fft.default, z(100003)),
    "fft 128x1024, complex128": lambda: _call(aten.fft_fft.default, z(128, 1024).to(torch.complex128)),
    "rfft 3000x400": lambda: _call(aten.fft_rfft.default, f(3000, 400)),
    "rfft 128x8192": lambda: _call(aten.fft_rfft.default, f(128, 8192)),
    "rfft 44100": lambda: _call(aten.fft_rfft.default, f(44100)),
    "irfft 128x8192": lambda: _call(aten.fft_irfft.default, z(128, 4097)),
    "fft2 512x512": lambda: _call(aten.fft_fft2.default, z(512, 512)),
    "fft2 4x128x768, real": lambda: _call(aten.fft_fft2.default, f(4, 128, 768)),
    "rfft2 8x32x64x64": lambda: _call(aten.fft_rfft2.default, f(8, 32, 64, 64)),
    "irfft2 8x32x64x64": lambda: _call(aten.fft_irfft2.default, z(8, 32, 64, 33)),
    "fftn 64x64x64": lambda: _call(aten.fft_fftn.default, z(64, 64, 64)),
    "stft 30 s, 400": lambda: _stft(f(480000), 400, 160),
    "stft 8x2 s, 1024": lambda: _stft(f(8, 44100), 1024, 256),
    "istft 8x2 s, 1024": lambda: _istft(f(8, 44100), 1024, 256),
}


def _solvers(*shape: int) -> dict[str, Callable[[], Call]]:
    triangular = aten.linalg_solve_triangular.default
    table: dict[str, Callable[[], Call]] = {
        "cholesky": lambda: _call(aten.linalg_cholesky.default, positive(*shape)),
        "cholesky_solve": lambda: _call(aten.cholesky_solve.default, f(*shape, 1), factor(*shape)),
        "solve_triangular": lambda: _call(triangular, factor(*shape), general(*shape), upper=False),
        "lu_factor": lambda: _call(aten.linalg_lu_factor.default, general(*shape)),
        "solve": lambda: _call(aten.linalg_solve.default, general(*shape), f(*shape, 4)),
        "inv": lambda: _call(aten.linalg_inv.default, general(*shape)),
        "slogdet": lambda: _call(aten.linalg_slogdet.default, general(*shape) * 2),
        "qr": lambda: _call(aten.linalg_qr.default, general(*shape)),
        "matrix_exp": lambda: _call(aten.linalg_matrix_exp.default, general(*shape)),
    }
    return {f"{name} {'x'.join(map(str, (*shape, shape[-1])))}": make for name, make in table.items()}


SOLVERS: dict[str, Callable[[], Call]] = {
    "cholesky_inverse 512x512": lambda: _call(aten.cholesky_inverse.default, factor(512)),
    "cholesky 512x512, float64": lambda: _call(aten.linalg_cholesky.default, positive(512, dtype=torch.float64)),
    "solve 512x512, float64": lambda: _call(aten.linalg_solve.default, general(512).double(), f(512).double()),
    "solve 256x256, complex64": lambda: _call(aten.linalg_solve.default, general(256, dtype=torch.cfloat), z(256)),
    "lu_solve 1000x1000": lambda: _call(
        aten.linalg_lu_solve.default, *torch.linalg.lu_factor(general(1000)), f(1000, 1)
    ),
    "lu 256x256": lambda: _call(aten.linalg_lu.default, general(256)),
    "det 4096x3x3": lambda: _call(aten.linalg_det.default, general(4096, 3)),
    "qr 8192x32": lambda: _call(aten.linalg_qr.default, f(8192, 32)),
}
for _shape in ((8,), (64,), (256,), (1000,), (1024, 4), (64, 32)):
    SOLVERS |= _solvers(*_shape)

GROUPS = {"complex": COMPLEX, "fourier": FOURIER, "solvers": SOLVERS}
