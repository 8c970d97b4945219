"""Every argument, and every setting in force at the call, is honoured."""

import contextlib

import pytest
import torch
from torch import nn

import eager_iree
from eager_iree import unwrap, wrap
from tests.support import assert_matches_eager


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


ELSEWHERE = {
    "like": lambda x, **to: [f(x.t(), **to) for f in (torch.empty_like, torch.ones_like, torch.rand_like)],
    "with arguments": lambda x, **to: [torch.full_like(x, 2, **to), torch.randint_like(x, 5, **to), x.to(**to)],
    "new": lambda x, **to: [x.new_zeros(2, **to), x.new_full([2], 1, **to), x.new_empty_strided([2], [3], **to)],
    "from values": lambda x, **to: [torch.linspace(x[0, 0], x[0, 1], 3, **to)],
}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_a_result_is_made_on_the_device_that_is_asked_for(name):
    def made(x):
        return [(y.device, y.shape, y.stride(), y.dtype) for y in ELSEWHERE[name](x, device="meta")]

    assert made(wrap(torch.ones(2, 3))) == made(torch.ones(2, 3))


def test_to_empty_leaves_the_device():
    assert wrap(nn.Linear(3, 4)).to_empty(device="meta").weight.is_meta


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_sparse_result_is_a_fallback():
    with eager_iree.options(strict=False):
        assert torch.zeros_like(wrap(torch.ones(2)), layout=torch.sparse_coo).is_sparse
    assert eager_iree.stats().fallbacks


def test_deterministic_mode_fills_new_memory_and_refuses_what_eager_does(fuse):
    def new(x):
        made = [torch.empty_like(x), *(x.new_empty(2, dtype=dtype) for dtype in (torch.int8, torch.int64, torch.bool))]
        return *made, x.new_empty_strided([2, 2], [1, 2]), x.clone().resize_(6)

    x, index = wrap(torch.ones(4)), wrap(torch.tensor([0]))
    for _ in range(3):
        new(x), x.put_(index, x[:1].clone()), eager_iree.synchronize()
    with setting(torch.use_deterministic_algorithms, True, False):
        assert_matches_eager(new, torch.ones(4))
        with pytest.raises(RuntimeError, match="deterministic"):
            x.put_(index, x[:1].clone())


def test_the_default_dtype_is_that_of_the_call(fuse):
    def scale(x):
        before = x * 1.1
        with setting(torch.set_default_dtype, torch.float64, torch.float32):
            during = x * 1.1, x / 3, x.sqrt()
        return before, during, x * 1.1

    for _ in range(3):
        assert_matches_eager(scale, torch.tensor([1, 16777217]), rtol=1e-7, atol=0)


def test_subnormal_numbers_are_flushed_as_was_set_at_the_call(fuse):
    x = wrap(torch.full((4,), 1e-30))
    for _ in range(4):
        with setting(torch.set_flush_denormal, True, False):
            flushed = x * 1e-10
        kept = x * 1e-10
        with setting(torch.set_flush_denormal, True, False):
            eager_iree.synchronize()
        assert not unwrap(flushed).any() and unwrap(kept).all()
