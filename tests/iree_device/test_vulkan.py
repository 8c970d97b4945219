"""The device on a GPU."""

import pytest
import torch
from torch import nn

import eager_iree

from ..devices import training
from .support import assert_close, assert_module_matches


@pytest.fixture
def gpu(device):
    try:
        return eager_iree.device("vulkan")
    except eager_iree.DeviceUnavailableError as error:
        pytest.skip(str(error))


def test_training_and_saving(gpu, tmp_path):
    model = nn.Linear(4, 4)
    assert_module_matches(gpu, model, torch.randn(3, 4))
    expected = model.weight.tolist()
    torch.save([model.to(gpu).weight, torch.tensor([True] * 3, device=gpu)], tmp_path / "saved")
    weight, flags = torch.load(tmp_path / "saved")
    assert weight.device == gpu and weight.tolist() == expected and flags.tolist() == [True] * 3


def test_a_warm_training_step_never_waits(gpu):
    training.check_a_warm_step_never_waits("vulkan")


def test_a_bad_index_raises_at_the_next_read(gpu):
    training.check_a_bad_index_raises_at_the_next_read("vulkan")


def test_the_stream_is_the_cpus(device, gpu):
    def draws(place):
        torch.manual_seed(3)
        return (
            torch.rand(999, device=place),
            torch.randint(10**12, (999,), device=place),
            torch.randn(999, device=place),
        )

    ours, theirs = draws(gpu), draws(device)
    assert_close(ours[:2], theirs[:2], rtol=0, atol=0)
    assert_close(ours[2], theirs[2])
