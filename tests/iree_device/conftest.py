import pytest
import torch

import eager_iree


@pytest.fixture
def device():
    if eager_iree.native.load() is None:
        pytest.skip("the device needs the native core")
    found = eager_iree.device()
    torch.manual_seed(0)
    return found


@pytest.fixture(scope="session")
def other():
    """A second index, whose backend is another instance."""
    if eager_iree.native.load() is None:
        pytest.skip("the device needs the native core")
    return eager_iree.device(eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu"))
