import contextlib
import inspect
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager_iree
from eager_iree import lockstep, wrap
from eager_iree.tools.comparison import compare
from tests.backends.numpy_backend import NumpyBackend
from tests.tools.support import Miscompiling, run_command


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def reproduce(mismatch, tmp_path):
    moved = shutil.move(mismatch.reproducer, tmp_path / "moved elsewhere")
    return run_command("sh", Path(moved, "reproduce.sh"))


def test_it_finds_the_planted_fault_and_nothing_else(fuse, tmp_path):
    x = wrap(torch.rand(4, 40) + 1, Miscompiling("sqrt", "sqrt", "log"))
    with lockstep() as report:
        y, line = (x * x).sqrt(), here()
        (y + x).sum(1)
    (mismatch,) = report.mismatches
    assert (mismatch.op, mismatch.source, report.checked) == ("aten.sqrt.default", line, 4)
    plain = eager_iree.unwrap(x)
    assert mismatch.error == pytest.approx((plain - 2 * plain.log()).max().item(), rel=1e-4)
    assert line in str(report) and "torch.aten.log" in Path(mismatch.reproducer, "kernel0.mlir").read_text()
    done = reproduce(mismatch, tmp_path)
    assert done.returncode == 1 and "[FAILED]" in done.stdout, done.stderr
    assert f"{y[0, 0].item():.4g}"[:-1] in done.stdout.split("does not match")[0]


def test_the_reproducer_passes_when_the_kernel_is_not_to_blame(tmp_path):
    class Careless(NumpyBackend):
        def compile(self, imported_module):
            kernel = super().compile(imported_module)
            return lambda *arguments: [x.view("float32") + 1 for x in kernel(*arguments)]

    x = wrap(torch.randn(6, 6), Careless())
    with lockstep() as report:
        x[1:].copy_(x[:-1].t()[:5].sum(1, keepdim=True))
    done = reproduce(report.mismatches[-1], tmp_path)
    assert done.returncode == 0 and "[SUCCESS]" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_a_fault_in_a_write_through_a_view(dtype, tmp_path):
    x = wrap(torch.arange(12).reshape(3, 4).to(dtype), Miscompiling("add_", "add", "sub"))
    with lockstep() as report:
        for _ in range(2):
            x[1:, ::2].add_(3)
    first, second = report.mismatches
    assert (first.op, first.error, first.reproducer) == ("aten.add_.Tensor", 6, second.reproducer)
    assert "does not match" in reproduce(first, tmp_path).stdout


def test_a_fault_in_attention_is_reproduced_by_its_own_kernel(tmp_path):
    x = wrap(torch.randn(1, 2, 9, 8), Miscompiling("attention", "mul", "div"))
    with lockstep() as report:
        torch.nn.functional.scaled_dot_product_attention(x, x + 1, x + 2)
    (mismatch,) = report.mismatches
    assert [path.read_text().count("aten.bmm") for path in Path(mismatch.reproducer).glob("kernel*.mlir")] == [2]
    assert "does not match" in reproduce(mismatch, tmp_path).stdout


def test_a_fault_in_backward_names_the_forward_line():
    x = wrap(torch.randn(8, requires_grad=True), Miscompiling("sigmoid_backward", "sub", "add"))
    with lockstep() as report:
        y, forward = x.sigmoid(), here()
        _, backward = y.sum().backward(), here()
    (mismatch,) = report.mismatches
    assert (mismatch.op, mismatch.source) == ("aten.sigmoid_backward.default", backward)
    assert mismatch.forward_source == forward


@pytest.mark.parametrize("order", [1, -1])
def test_it_nests_with_enable_either_way(order):
    contexts = [eager_iree.enable(Miscompiling("sqrt", "sqrt", "log")), lockstep()][::order]
    with contextlib.ExitStack() as stack:
        report = [stack.enter_context(context) for context in contexts][::order][1]
        torch.from_numpy(torch.full((160,), 4.0).numpy()).sqrt()
    assert [mismatch.op for mismatch in report.mismatches] == ["aten.sqrt.default"] and report.checked == 2


def test_tolerances_are_the_users():
    x = wrap(torch.full((160,), 4.0), Miscompiling("sqrt", "sqrt", "log"))
    for tolerances, found in (({"atol": 0.7}, 0), ({"rtol": 0.35}, 0), ({"rtol": 0, "atol": 0.5}, 1)):
        with lockstep(**tolerances) as report:
            x.sqrt()
        assert len(report.mismatches) == found
    with pytest.raises(ValueError, match="rtol"), lockstep(rtol=-1):
        pass


def test_defaults_see_small_errors_beside_masks_and_lost_nans():
    def differs(actual, expected):
        return compare(torch.tensor(actual), torch.tensor(expected), None, None, lambda: iter(()))

    assert differs([-3e38, -3e38, 1.001], [-3e38, -3e38, 1.0]).error == pytest.approx(1e-3, rel=1e-3)
    assert differs([1e-9, 2.1e-9], [1e-9, 2e-9]) and differs([2**60 + 1], [2**60])
    assert differs([0.0], [math.nan]).error == math.inf
    assert differs([math.nan, math.inf, 1.0, 1e-7], [math.nan, math.inf, 1.0, 0.0]) is None


def test_training_is_unchanged_and_clean():
    def train(device):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.2), nn.Flatten(), nn.Linear(32, 3)
        model, x, y = wrap((nn.Sequential(*layers), torch.randn(5, 1, 6, 6), torch.randint(0, 3, (5,))), device)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(2):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        return eager_iree.unwrap([*model.state_dict().values(), torch.rand(1)])

    backend = NumpyBackend()
    with lockstep() as report:
        checked = train(backend)
    assert not report.mismatches and report.checked > 40, report
    torch.testing.assert_close(checked, train(backend), rtol=0, atol=0)


def test_layers_that_pass_scratch_space_to_their_backward():
    with eager_iree.enable(NumpyBackend()), lockstep() as report:
        x = torch.randn(5, 2, 8, requires_grad=True)
        nn.LSTM(8, 4)(x)[0].sum().backward()
        nn.TransformerEncoderLayer(8, 2, 16)(x).square().sum().backward()
        for mode in ("sum", "mean", "max"):
            nn.EmbeddingBag(6, 3, mode=mode)(torch.tensor([1, 2, 4, 5]), torch.tensor([0, 1])).sum().backward()
        F.ctc_loss(x.log_softmax(2), torch.tensor([[1, 2], [3, 3]]), [5, 4], [2, 2]).backward()
    assert not report.mismatches, str(report)


def test_it_reports_nothing_on_minilm(minilm):
    model, tokenize = minilm
    model, batch = wrap((model, tokenize(["A short one.", "A second sentence, which is longer than the first."])))
    with torch.no_grad():
        model(**batch).last_hidden_state.tolist()  # Unchecked, its kernels compile in batches.
        with lockstep() as report:
            model(**batch)
    assert not report.mismatches and report.checked > 60, report
