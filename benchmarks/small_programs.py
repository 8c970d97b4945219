"""Programs whose ops are so small that dispatch decides their speed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Move = Callable[[Any], Any]


class _LastOutput(nn.Module):
    def __init__(self, recurrent: nn.Module) -> None:
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.recurrent(x)[0][:, -1]


def mlp() -> list[nn.Module]:
    return [nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]


def lstm() -> list[nn.Module]:
    return [_LastOutput(nn.LSTM(16, 32, batch_first=True)), nn.Linear(32, 10)]


def gru() -> list[nn.Module]:
    return [_LastOutput(nn.GRU(16, 32, batch_first=True)), nn.Linear(32, 10)]


def cnn() -> list[nn.Module]:
    first = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    return [*first, nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10)]


def transformer() -> list[nn.Module]:
    layers = [nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(2)]
    return [*layers, nn.Flatten(), nn.Linear(16 * 32, 10)]


def policy(move: Move, compile: Move, scale: int) -> Callable[[], torch.Tensor]:
    """An agent's loop: each observation comes from the host, and each action goes back before the next."""
    layers = [nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4), nn.Softmax(-1)]
    network, observations = compile(move(nn.Sequential(*layers))), torch.randn(100 * scale, 1, 8)

    @torch.no_grad()
    def episode() -> torch.Tensor:
        return torch.tensor([network(move(row)).argmax().item() for row in observations])

    return episode


def ode(move: Move, compile: Move, scale: int) -> Callable[[], torch.Tensor]:
    """Sixteen Van der Pol oscillators, by the classical Runge-Kutta method."""
    start, dt = move(torch.randn(16 * scale, 2)), 0.02

    def slope(state: torch.Tensor) -> torch.Tensor:
        x, v = state[:, 0], state[:, 1]
        return torch.stack((v, 1.5 * (1 - x * x) * v - x), 1)

    @compile
    def advance(state: torch.Tensor) -> torch.Tensor:
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    def solve() -> torch.Tensor:
        state = start
        for _ in range(50):
            state = advance(state)
        return state

    return solve
