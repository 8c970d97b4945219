"""Fallbacks, strict mode, options and counts. A custom op that computes on the host stands for any fallback."""

import warnings

import pytest
import torch

import eager_iree
from eager_iree import FallbackWarning, UnsupportedOpError, options, stats, wrap

from ..semantics.runner import check_case


def on_host(x):
    x.data_ptr()
    return x


_library = torch.library.Library("fallback_test", "DEF")
_library.define("triple(Tensor x) -> Tensor")
_library.define("bump_(Tensor(a!) x, Tensor by) -> Tensor(a!)")
_library.define("tail(Tensor(a) x) -> Tensor(a)")
_library.impl("triple", lambda x: on_host(x) * 3, "CPU")
_library.impl("bump_", lambda x, by: on_host(x).add_(1).add_(by), "CPU")
_library.impl("tail", lambda x: on_host(x)[1:], "CPU")
ops = torch.ops.fallback_test


def test_a_fallback_warns_once_and_is_counted_each_time(fuse):
    x = wrap(torch.ones(2))
    with options(strict=False), pytest.warns(FallbackWarning, match="triple.*on the host") as caught:
        y = ops.triple(ops.triple(x + 1))
    assert [warning.filename for warning in caught] == [__file__]
    assert type(y) is eager_iree.TorchMLIRTensor and y.tolist() == [18, 18]
    assert stats().fallbacks == {"fallback_test.triple.default": 2}
    assert "fallback_test.triple.default" in str(stats())


def test_a_warning_that_is_an_error_changes_nothing():
    x = wrap(torch.ones(2))
    with options(strict=False), warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        for _ in range(2):
            with pytest.raises(FallbackWarning):
                ops.bump_(x, x)
    assert x.tolist() == [1, 1] and not stats().fallbacks


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_fallback_keeps_aliasing(fuse):
    def case(put):
        base, plain = put(torch.arange(12.0).reshape(3, 4)) + 1, torch.zeros(4)
        column = base[:, 1]
        returned = ops.bump_(column, column)
        ops.tail(base[2]).neg_()
        ops.bump_(plain, base[0])
        return base, returned is column, plain

    with options(strict=False):
        check_case(case)
    assert sum(stats().fallbacks.values()) == 3


def test_strict_mode_raises_and_changes_nothing(fuse):
    x, plain = wrap(torch.ones(2)), torch.ones(2)
    for target in (x, plain):
        with pytest.raises(UnsupportedOpError, match=r"fallback_test\.bump_.*cannot run"):
            ops.bump_(target, x)
    assert x.tolist() == plain.tolist() == [1, 1] and not stats().fallbacks


def test_strict_mode_holds_in_backward():
    x = wrap(torch.ones(2, requires_grad=True))
    x.register_hook(ops.triple)
    with pytest.raises(UnsupportedOpError):
        (x * 2).sum().backward()


def test_options_nest_and_are_restored_after_an_error():
    x = wrap(torch.ones(2))
    with pytest.raises(KeyError), options(strict=False), options(fuse=True):
        with pytest.warns(FallbackWarning):
            ops.triple(x)
        raise KeyError
    with pytest.raises(UnsupportedOpError):
        ops.triple(x)


def test_stats_count_work_and_bytes():
    x = wrap(torch.ones(4, 8))
    before = stats()
    (x.t()[1] * 2).tolist()
    after = stats()
    assert (before.bytes_to_device, before.launches) == (128, 0)
    assert (after.ops - before.ops, after.launches, after.bytes_to_host, after.host_reads) == (3, 1, 16, 1)
    eager_iree.reset_stats()
    assert stats().ops == stats()["launches"] == 0


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_fallback_on_the_cpu_copies_nothing(fuse):
    plain = torch.randn(30, 20)
    x, sparse = wrap(plain), plain.T.to_sparse()
    eager_iree.reset_stats()
    with options(strict=False):
        u, values, vh = torch.linalg.svd(x[1:] * 2, full_matrices=False)
        restored, product = u.mul_(values) @ vh, torch.sparse.mm(sparse, x)
    eager_iree.synchronize()
    assert stats().bytes_to_host == stats().bytes_to_device == 0 and len(stats().fallbacks) == 2
    assert torch.allclose(restored, x[1:] * 2, atol=1e-4) and torch.allclose(product, x.T @ x, atol=1e-4)


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_sparse_tensor_owns_its_memory():
    values = wrap(torch.ones(2))
    with options(strict=False):
        sparse = torch.sparse_coo_tensor(wrap(torch.tensor([[0, 2]])), values, (3,), check_invariants=False)
    sparse.add_(torch.ones(3).to_sparse())
    assert sparse.to_dense().tolist() == [2, 1, 2] and values.tolist() == [1, 1]


def test_random_numbers_are_not_fallbacks():
    wrap(torch.ones(3)).normal_()
    assert stats().random_draws == {"aten.normal_.default": 1} and not stats().fallbacks


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_ops_that_read_lengths_or_make_other_layouts():
    def case(put):
        scores, targets = put(torch.randn(5, 2, 4)), put(torch.ones(2, 3, dtype=torch.long))
        loss = torch.nn.functional.ctc_loss(scores, targets, put(torch.tensor([5, 5])), put(torch.tensor([1, 2])))
        table = put(torch.nn.Embedding(4, 2, sparse=True))
        table(targets).sum().backward()
        torch.optim.SGD(table.parameters(), lr=1).step()
        return loss, scores.to_sparse().to_dense(), table.weight

    with options(strict=False):
        check_case(case)


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_fallback_fills_and_resizes_out():
    def case(put):
        x, ranks, spectrum = put(torch.ones(2, 2)), put(torch.full((3,), 9)), put(torch.zeros(1))
        torch.linalg.matrix_rank(x, out=ranks[0])
        torch.linalg.matrix_rank(x, atol=put(torch.tensor(5.0)), out=ranks[1])
        with torch.inference_mode():
            torch.linalg.matrix_rank(x, hermitian=True, out=ranks[2])
        with pytest.warns(UserWarning, match="resized"):
            torch.linalg.svdvals(x, out=spectrum)
        return ranks, spectrum

    with options(strict=False):
        check_case(case)
