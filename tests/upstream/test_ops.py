"""Ops on the upstream lowering."""

import os

import pytest
import torch
from torch.nn import functional as F

import eager_iree
from eager_iree import EagerModeIREELinalgOnTensorsBackend as Backend
from eager_iree import unwrap, wrap
from eager_iree.dispatch.dispatcher import signature_of
from tests.support import assert_matches_eager, run_python, with_gradients


class Recording(Backend):
    lowering = "upstream"

    def __init__(self):
        super().__init__("cpu")
        self.texts = []

    def compile(self, imported_module):
        self.texts.append(str(imported_module))
        return super().compile(imported_module)


def built():
    counts = eager_iree.stats()
    return counts.compiles + counts.disk_hits


def test_an_op_is_imported_as_itself():
    backend = Recording()
    assert_matches_eager(lambda x: (x.softmax(1), F.layer_norm(x, [4])), torch.randn(3, 4), device=backend)
    softmax, norm = backend.texts
    assert "torch.aten._softmax" in softmax and "amax" not in softmax and "torch.aten.native_layer_norm" in norm


def test_views_writes_and_strides(upstream):
    def work(x, y, out):
        x[1:, ::2].mul_(y[:2, :2].t())
        x[1:] = x[:-1] * 2
        torch.add(x.t(), 1, out=out.resize_(0))
        return x.t().relu(), x[2].exp(), y[0].expand(3, 4) + x, x.sum().softmax(0), torch.cat([x.new_empty(0), x])

    assert_matches_eager(work, torch.randn(3, 4), torch.randn(3, 4), torch.zeros(1), device=upstream)


def test_an_operand_is_never_overwritten(upstream):
    def work(x, row, index, image, weight, bias):
        return x.select_scatter(row, 0, 1), x.index_put((index,), row), F.conv2d(image, weight, bias)

    convolution = torch.randn(1, 2, 3, 3), torch.randn(3, 2, 3, 3), torch.randn(3)
    assert_matches_eager(work, torch.randn(3, 4), torch.randn(4), torch.tensor([-1]), *convolution, device=upstream)


def test_ops_without_a_lowering_are_decomposed(upstream):
    x = torch.rand(2, 3) + 1
    assert_matches_eager(lambda x: (x.signbit(), x.cummax(1), torch.logaddexp2(x, x)), x, device=upstream)


def test_attention_and_its_gradient(upstream):
    attend = with_gradients(lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True, enable_gqa=True))
    assert_matches_eager(attend, torch.randn(1, 4, 3, 8), *torch.randn(2, 1, 2, 5, 8).unbind(), device=upstream)


def test_an_op_with_no_tuned_rule_runs(upstream, monkeypatch):
    x = torch.randint(-9, 9, (2, 3), dtype=torch.int8)
    monkeypatch.setattr(signature_of(torch.ops.aten._int_mm.default), "rules", [])
    assert_matches_eager(torch._int_mm, x, x.t(), device=upstream)


def test_values_stay_on_the_device(upstream):
    x, index = wrap((torch.randn(64, 64), torch.arange(64).flip(0)), upstream)
    eager_iree.reset_stats()
    x[:, 1:].add_(x.t()[index][:, 1:].tanh())
    assert eager_iree.stats().bytes_to_host < 64 and eager_iree.stats().bytes_to_device < 64


def test_numbers_are_arguments():
    x, expected = wrap(torch.ones(5), Backend("cpu", lowering="upstream")), 1.0
    counts = set()
    for rate in (0.5, 0.25, 0.3, 1.0, -2.5):
        x.add_(x, alpha=rate)
        expected += expected * rate
        counts.add(built())
    assert len(counts) == 1 and unwrap(x).tolist() == pytest.approx([expected] * 5)


def test_sizes_that_keep_changing_stop_compiling():
    backend = Backend("cpu", lowering="upstream")

    def work(n):
        x = torch.randn(n, 4)
        assert_matches_eager(lambda x: (x @ x.t()).softmax(1) + x.new_ones(len(x)), x, device=backend)

    for n in range(2, 8):
        work(n)
    before = built()
    for n in (8, 9, 30, 17):
        work(n)
    assert built() == before


@pytest.mark.parametrize(
    "work",
    [
        lambda x, i: F.embedding(i * 10**6, x),
        lambda x, i: x.gather(1, -i[None]),
        lambda x, i: x[i - 5],
        lambda x, i: x.index_put_((i + 2,), x[0].clone()),
        lambda x, i: F.nll_loss(x[:2], i + 3),
        lambda x, i: 7 // i,
        lambda x, i: i % 0,
    ],
)
def test_a_bad_index_or_divisor_raises_pytorchs_error(work, upstream):
    x, index = torch.randn(3, 4), torch.tensor([0, 1])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        work(x.clone(), index)
    wrapped = wrap(x, upstream)
    with pytest.raises(expected.type) as found:
        work(wrapped, wrap(index, upstream))
    assert str(found.value) == str(expected.value) and torch.equal(unwrap(wrapped), x)


def test_an_ignored_target_is_never_read(upstream):
    loss = with_gradients(lambda x, y: F.nll_loss(x, y, ignore_index=-(10**9)))
    assert_matches_eager(loss, torch.randn(3, 4), torch.tensor([1, -(10**9), 3]), device=upstream)


def test_a_numerical_fault_is_not_repaired(upstream):
    assert abs(wrap(torch.tensor([1e10]), upstream).sin().item()) > 1


@pytest.mark.parametrize(
    "work, operands",
    [(torch.max, [torch.tensor([3, 200], dtype=torch.uint8)]), (torch.mm, [torch.ones(2, 0), torch.ones(0, 3)])],
    ids=["torch-mlir", "IREE"],
)
def test_a_compilers_crash_is_a_counted_fallback(work, operands, upstream):
    with pytest.raises(eager_iree.CompileError, match="died of SIG") as caught:
        unwrap(work(*wrap(operands, upstream)))
    assert isinstance(caught.value, eager_iree.UnsupportedOpError)
    assert sorted(os.listdir(caught.value.reproducer)) == ["input.mlir", "reproduce.sh"]
    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning, match="reproduce.sh"):
        assert_matches_eager(work, *operands, device=upstream)
    assert sum(eager_iree.stats().fallbacks.values()) == 1


def test_the_variable_chooses_it_and_the_tuned_lowering_imports_no_torch_mlir():
    source = """
        import os, sys, torch, eager_iree
        assert (eager_iree.wrap(torch.ones(3)) + 1).tolist() == [2] * 3 and "torch_mlir" not in sys.modules
        os.environ["EAGER_IREE_LOWERING"] = "upstream"
        x = eager_iree.wrap(torch.ones(3))
        assert x.backend.lowering == "upstream" and (x + 1).tolist() == [2] * 3
    """
    run_python(source)


def test_an_unknown_lowering_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="'stock'"):
        Backend("cpu", lowering="stock")
    monkeypatch.setenv("EAGER_IREE_LOWERING", "stock")
    with pytest.raises(eager_iree.EagerIREEError, match="EAGER_IREE_LOWERING"):
        wrap(torch.ones(1))
