"""The five abstract methods are all that a backend needs."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import eager_iree
from eager_iree import EagerModeIREELinalgOnTensorsBackend, RefBackend, TorchMLIREagerBackend
from tests.backends.numpy_backend import NumpyBackend
from tests.support import assert_matches_eager
from tests.tools.support import mlp


@pytest.fixture(scope="module", params=[NumpyBackend, RefBackend])
def backend(request):
    return request.param()


@torch.library.custom_op("five_methods::reverse_", mutates_args=["x"])
def reverse_(x: torch.Tensor) -> None:
    x.numpy()[:] = x.numpy()[::-1]


def test_it_defines_only_the_abstract_methods(backend):
    defined = {name for name, value in vars(type(backend)).items() if callable(value)}
    assert defined == TorchMLIREagerBackend.__abstractmethods__ and len(defined) == 5


def test_views_launch_nothing(backend):
    x = torch.randn(4, 6)
    view = eager_iree.wrap(x, backend).t()[1:, ::2].unsqueeze(0)
    assert eager_iree.stats().launches == 0
    assert isinstance(view.elem, np.ndarray)
    torch.testing.assert_close(eager_iree.unwrap(view), x.t()[1:, ::2].unsqueeze(0))


def test_writes_reach_every_alias(backend, fuse):
    def write(x):
        row = x[1]
        x[:, 2:].mul_(3)
        x[1:] = x[:-1] * 2
        torch.add(row, 1, out=x[0])
        return row, x.t() + 1

    assert_matches_eager(write, torch.randn(4, 6), device=backend)


def test_a_fallback_writes_back(backend):
    x = torch.arange(8.0)
    wrapped = eager_iree.wrap(x, backend)
    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning):
        reverse_(wrapped[2:6])
    assert (wrapped + 0).tolist() == [0, 1, 5, 4, 3, 2, 6, 7]
    assert sum(eager_iree.stats().fallbacks.values()) == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(backend, dtype):
    x = torch.randint(0, 200, (3, 5)).to(dtype)
    assert_matches_eager(lambda x: (x + x, x.sum(0), x.t().clone()), x, device=backend)


def test_gathers_scatters_and_windows(backend):
    def run(table, index, image, weight):
        rows = F.embedding(index, table.requires_grad_())
        return rows, torch.autograd.grad(rows.sum(), table), F.conv2d(image, weight, padding=1), image.cumsum(2)

    index = torch.tensor([[1, 1, 4], [0, 1, 2]])
    assert_matches_eager(
        run, torch.randn(5, 3), index, torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3), device=backend
    )


def test_a_bad_index_raises(backend):
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([7]), eager_iree.wrap(torch.randn(5, 3), backend)).tolist()


def test_an_mlp_trains(backend, fuse):
    def train(model, x, y):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(F.nll_loss(model(x), y))
            losses[-1].backward()
            optimizer.step()
        return [loss.item() for loss in losses]

    job = mlp(), torch.randn(32, 784), torch.randint(0, 10, (32,))
    assert train(*eager_iree.wrap(copy.deepcopy(job), backend)) == pytest.approx(train(*job), rel=1e-5)
    assert eager_iree.stats().launches > 0


def test_a_subclass_sees_each_distinct_kernel_once():
    class Watching(EagerModeIREELinalgOnTensorsBackend):
        def compile(self, imported_module):
            seen.append((imported_module.key, str(imported_module)))
            return super().compile(imported_module)

    seen, backend = [], Watching("cpu")
    for rows in (3, 5, 3):
        assert_matches_eager(lambda x: (x * x + x).sum(1), torch.randn(rows, 40), device=backend)
    counts = eager_iree.stats()
    assert len(seen) == len(dict(seen)) == counts.compiles + counts.disk_hits == 3
    for (_, text), op in zip(seen, ("mul", "add", "sum")):
        assert f"torch.aten.{op}" in text
