import copy
import importlib.metadata
import tomllib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import eager_iree
from tests.support import ROOT
from tests.tools.support import mlp


@pytest.fixture
def backend():
    """The name, if the package is installed, and otherwise what its entry point would give."""
    torch.compiler.reset()
    group = "torch_dynamo_backends"
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][group]["eager_iree"]
    if importlib.metadata.entry_points(group=group, name="eager_iree"):
        return "eager_iree"
    return importlib.metadata.EntryPoint("eager_iree", declared, group).load()


def loss_and_gradients(function, model, x, y):
    torch.manual_seed(1)
    loss = F.nll_loss(function(x), y)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_the_mlp_forward_and_backward_as_batches_change(backend):
    model = mlp()
    compiled = torch.compile(model, backend=backend)
    for rows in (32, 5, 9):
        batch = torch.randn(rows, 784), torch.randint(0, 10, (rows,))
        assert_close(loss_and_gradients(compiled, model, *batch), loss_and_gradients(model, model, *batch))
    counts = eager_iree.stats()
    assert (counts.launches, counts.compiles + counts.disk_hits, counts.fallbacks) == (6, 4, {})


def test_embeddings_dropout_and_running_statistics(backend):
    model = nn.Sequential(nn.Embedding(7, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))
    twin, batch = copy.deepcopy(model), (torch.randint(0, 7, (8,)), torch.randint(0, 3, (8,)))
    compiled = torch.compile(twin, backend=backend)
    assert_close(loss_and_gradients(compiled, twin, *batch), loss_and_gradients(model, model, *batch))
    assert_close(twin.state_dict(), model.state_dict())


def test_a_graph_that_does_not_compile_is_a_fallback(backend):
    def function(x):
        return x.lgamma() + 1

    x = torch.rand(3)
    with pytest.raises(RuntimeError, match=r"aten\.lgamma"):
        torch.compile(function, backend=backend)(x)
    torch.compiler.reset()
    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning, match=r"aten\.lgamma"):
        assert_close(torch.compile(function, backend=backend)(x), function(x))
    assert sum(eager_iree.stats().fallbacks.values()) == 1


def test_a_compiled_function_under_enable(backend):
    with eager_iree.enable():
        result = torch.compile(lambda x: x * 2, backend=backend)(torch.arange(3.0))
    assert result.tolist() == [0, 2, 4]
