"""A small classifier trains as it does in PyTorch."""

import copy

import pytest
import torch
from torch import nn

import eager_iree

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
}


def train(model, batches, make_optimizer):
    """Each step's loss, and how many kernels had been built by its end."""
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses, built = [], []
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(model(images), labels)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        built.append(eager_iree.stats().compiles + eager_iree.stats().disk_hits)
    return torch.tensor(losses), built


@pytest.mark.parametrize("wrap_model", [True, False], ids=["wrapped", "only the input"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_twenty_steps_follow_eager_and_stop_compiling(optimizer, wrap_model, fuse):
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10), nn.LogSoftmax(1))
    batches = [(torch.randn(32, 784), torch.randint(10, (32,))) for _ in range(4)] * 5
    expected, _ = train(copy.deepcopy(model), batches, OPTIMIZERS[optimizer])
    backend = eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")
    wrapped = [(eager_iree.wrap(images, backend), labels) for images, labels in batches]
    losses, built = train(eager_iree.wrap(model, backend) if wrap_model else model, wrapped, OPTIMIZERS[optimizer])
    torch.testing.assert_close(losses, expected)
    assert losses[-1] < losses[0]
    assert 0 < built[2] == built[-1]
