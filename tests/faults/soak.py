"""Long runs must hold steady memory, and huge tensors must be right. It takes minutes, and 8 GiB.

python -m tests.faults.soak [shapes] [training] [huge]
"""

import gc
import os
import sys
from pathlib import Path

import torch
from torch import nn

import eager_iree
from eager_iree import wrap


def resident_mib():
    eager_iree.synchronize()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def assert_steady(name, step, count, allowed_mib):
    """The first half is the warm-up."""
    marks = []
    for first in range(0, count, count // 4):
        for number in range(first, first + count // 4):
            step(number)
        marks.append(resident_mib())
    print(f"{name}: MiB after each quarter:", *(f"{mark:.1f}" for mark in marks), flush=True)
    assert marks[-1] - marks[1] < allowed_mib, f"{name} grew by {marks[-1] - marks[1]:.1f} MiB"


def shapes(count=5000):
    """Twenty ops for each shape, half of them fused. No shape comes twice."""
    pool = wrap(torch.ones(128, 128))

    def step(number):
        scattered = number * 7919 % 10_000
        with eager_iree.options(fuse=bool(number % 2)):
            x = pool[: 2 + scattered // 100, : 2 + scattered % 100].clone()
            for _ in range(4):
                x = (x * 0.5).add_(1.0).t().t()
            assert x.sum().item() == 1.9375 * x.numel()

    assert_steady(f"{count:,} shapes", step, count, allowed_mib=16)


def training(count=1000):
    model = wrap(nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, count)

    def step(number):
        x = torch.randn(128, 64)
        with eager_iree.options(fuse=bool(number % 2)):
            loss = nn.functional.cross_entropy(model(wrap(x)), x[:, :10].argmax(1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()

    gc.disable()
    try:
        assert_steady(f"{count:,} training steps", step, count, allowed_mib=8)
    finally:
        gc.enable()


def huge():
    count = 2**31 + 64
    x = wrap(torch.ones(1, dtype=torch.uint8)).expand(count).clone()
    x[-3] = 7
    y = x + 2
    assert y[-4:].tolist() == [3, 9, 3, 3] and y[:2].tolist() == [3, 3]
    assert y.sum().item() == 3 * count + 6 and y.argmax().item() == count - 3
    assert y[wrap(torch.tensor([count - 3, 5]))].tolist() == [9, 3]
    del x
    columns = y.view(-1, 64).t().amax(1)
    assert columns.tolist() == [3] * 61 + [9, 3, 3]
    print(f"{count:,} elements: right")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (shapes, training, huge)}
    with eager_iree.options(strict=True):
        for name in sys.argv[1:] or checks:
            checks[name]()
