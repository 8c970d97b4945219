"""Custom ops: a body of PyTorch ops runs on the device, and one that computes on the host is a fallback."""

import contextlib
import ctypes
import itertools

import numpy as np
import pytest
import torch
import torch.utils.dlpack

import eager_iree
from eager_iree import FallbackWarning, UnsupportedOpError, options, stats, wrap

from ..support import assert_matches_eager, with_gradients

_library, _numbers = torch.library.Library("custom_test", "FRAGMENT"), itertools.count()


def define(schema, body, key="CPU"):
    name = f"op{next(_numbers)}"
    _library.define(name + schema)
    _library.impl(name, body, key)
    return getattr(torch.ops.custom_test, name).default


@torch.library.custom_op("custom_test::ramp", mutates_args=(), device_types="cpu")
def ramp(x: torch.Tensor, slope: float) -> torch.Tensor:
    return x * (torch.ones(x.shape[-1], device=x.device) * slope) + torch.tensor([1.0])


ramp.register_autograd(
    lambda ctx, grad: (ramp(grad, ctx.slope) - 1, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "slope", inputs[1]),
)


@torch.library.custom_op("custom_test::accumulate", mutates_args=["totals"])
def accumulate(totals: list[torch.Tensor], x: torch.Tensor) -> None:
    for total in totals:
        total.add_(ramp(x, 2.0))


def test_a_body_and_its_gradient_run_on_the_device(fuse):
    assert_matches_eager(with_gradients(lambda x: ramp(x, 3.0)), torch.randn(3, 4))
    x = wrap(torch.ones(3, 4))
    eager_iree.reset_stats()
    y = ramp(x, 3.0)
    eager_iree.synchronize()
    assert stats().launches and not stats().bytes_to_host and y.sum() == 48


def test_writes_reach_aliases(fuse):
    assert_matches_eager(lambda x: (accumulate([x[0], x[2]], x[0]), x._version > 0), torch.randn(3, 4))


@pytest.mark.parametrize("key", ["CPU", "CompositeExplicitAutograd"])
def test_views_and_resized_results(key):
    tail = define("(Tensor(a) x) -> Tensor(a)", lambda x: x[1:], key)
    twice = define("(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", lambda x, out: torch.add(x, x, out=out), key)
    assert_matches_eager(lambda x, out: twice(tail(x).add_(1), out=out) is out, torch.randn(4), torch.empty(0))


def test_under_enable_plain_operands_go_to_the_device():
    x = torch.ones(4)
    with eager_iree.enable():
        y = ramp(x, 3.0)
    assert type(y) is eager_iree.TorchMLIRTensor and y.tolist() == [4] * 4


def test_a_bodys_error_is_its_own():
    def body(x):
        x.add_(1)
        raise KeyError("mine")

    x = wrap(torch.ones(4))
    with pytest.raises(KeyError, match="mine"):
        define("(Tensor(a!) x) -> ()", body)(x)
    assert x.tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
@pytest.mark.parametrize("read", [torch.clone, lambda x: torch.from_numpy(x.numpy())])
def test_a_body_sees_conjugate_views(read):
    op = define("(Tensor x) -> Tensor", lambda x: read(x).conj() * x)
    with options(strict=False):
        assert_matches_eager(op, torch.randn(4, dtype=torch.cfloat))


def _by_address(x):
    return torch.tensor((ctypes.c_float * 4).from_address(x.data_ptr())[:])


def _swallowing(x):
    with contextlib.suppress(RuntimeError):
        return torch.from_numpy(x.numpy())
    return x * 0


def _by_cpp_kernel(x):
    """As an extension does, it reads through a pointer that it got in C++."""
    torch.ops.aten._local_scalar_dense.default._op_dk(torch._C.DispatchKey.CPU, x[:1])
    return x


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.from_numpy(np.asarray(x)),
        lambda x: torch.from_numpy(np.from_dlpack(x)),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
        _by_address,
        _swallowing,
        _by_cpp_kernel,
        lambda x: _by_cpp_kernel(x + 0),
    ],
)
def test_a_body_that_needs_the_host_falls_back_and_writes_once(read, fuse):
    def body(x):
        x[1:].add_(1)
        x.add_(torch.rand(4))
        calls.add_(1)
        return read(x).clone()

    calls, op = torch.zeros(4), define("(Tensor(a!) x) -> Tensor", body)
    with options(strict=False), pytest.warns(FallbackWarning, match="on the host"):
        assert_matches_eager(lambda x: (op(x), op(x)), torch.randn(4))
    assert stats().fallbacks == {str(op): 2} and calls.tolist() == [4] * 4


@pytest.mark.parametrize("read", [lambda x: x.numpy(), lambda x: x.to_sparse()])
def test_strict_mode_raises_and_changes_nothing(read):
    def body(x):
        read(x.add_(1))

    x = wrap(torch.ones(4))
    with pytest.raises(UnsupportedOpError):
        define("(Tensor(a!) x) -> ()", body)(x)
    assert x.tolist() == [1] * 4


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
@pytest.mark.parametrize("read", [torch.clone, _by_cpp_kernel])
def test_what_a_body_keeps_is_plain(read):
    def body(x):
        return x + read(cache.setdefault("table", torch.ones(4)))

    cache, op = {}, define("(Tensor x) -> Tensor", body)
    with options(strict=False):
        assert op(wrap(torch.ones(4))).tolist() == [2] * 4
    assert type(cache["table"]) is type(op(torch.ones(4))) is torch.Tensor


def test_a_cpp_kernel_is_a_fallback():
    x = wrap(torch.ones(2, 2))
    with pytest.raises(UnsupportedOpError, match="no rule"):
        torch.ops.quantized.embedding_bag_byte_prepack(x)
