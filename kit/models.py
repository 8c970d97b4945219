"""Randomly initialised models that need only torch. Each comes small, for any device, and large, to be timed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Model(NamedTuple):
    """A classifier, and a batch for it."""

    module: nn.Module
    inputs: Tensor
    labels: Tensor


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.split = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.split(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + super().forward(x))


class _Recurrent(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


def mlp(large: bool) -> Model:
    batch, width = (256, 1024) if large else (9, 40)
    module = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 10))
    return Model(module, torch.randn(batch, width), torch.randint(10, (batch,)))


def decoder(large: bool) -> Model:
    batch, length, words, width, heads, depth = (4, 256, 4096, 384, 6, 4) if large else (2, 9, 50, 32, 2, 1)
    blocks = [_Block(width, heads) for _ in range(depth)]
    module = nn.Sequential(nn.Embedding(words, width), *blocks, nn.LayerNorm(width), nn.Linear(width, words))
    return Model(module, torch.randint(words, (batch, length)), torch.randint(words, (batch, length)))


def resnet(large: bool) -> Model:
    batch, side, width, depth = (8, 112, 64, 4) if large else (2, 12, 8, 1)

    def layer(channels: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)]

    blocks = [_Residual(*layer(width), nn.ReLU(), *layer(width)) for _ in range(depth)]
    stem, head = [*layer(3, 2), nn.MaxPool2d(2)], [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]
    return Model(nn.Sequential(*stem, *blocks, *head), torch.randn(batch, 3, side, side), torch.randint(10, (batch,)))


def lstm(large: bool) -> Model:
    batch, length, width = (32, 32, 256) if large else (3, 4, 16)
    module = nn.Sequential(_Recurrent(width, width, batch_first=True), nn.Linear(width, 10))
    return Model(module, torch.randn(batch, length, width), torch.randint(10, (batch, length)))


MODELS = {make.__name__: make for make in (mlp, decoder, resnet, lstm)}


def inference(model: Model, device: torch.device) -> Callable[[], object]:
    module, inputs = model.module.to(device).eval(), model.inputs.to(device)
    return torch.no_grad()(lambda: module(inputs))


def training(model: Model, device: torch.device) -> Callable[[], object]:
    """A step gives its loss, and the first one its gradients too: AdamW magnifies their rounding in later ones."""
    module, inputs, labels = model.module.to(device), model.inputs.to(device), model.labels.to(device)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3)

    def step() -> object:
        is_first = not optimizer.state
        optimizer.zero_grad()
        loss = F.cross_entropy(module(inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach(), [parameter.grad for parameter in module.parameters()] if is_first else []

    return step


MODES = {start.__name__: start for start in (inference, training)}
