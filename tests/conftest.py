import pytest
import torch

import eager_iree


@pytest.fixture(autouse=True)
def _strict_and_seeded():
    """Every test is strict unless it says otherwise, and starts from one seed and from zero counts."""
    torch.manual_seed(0)
    eager_iree.reset_stats()
    with eager_iree.options(strict=True):
        yield
        eager_iree.synchronize()


@pytest.fixture(params=[False, True], ids=["op_by_op", "fused"])
def fuse(request):
    """Runs a test in both modes."""
    with eager_iree.options(fuse=request.param):
        yield request.param


def pytest_collection_modifyitems(items):
    """Tests that open a GPU run last: from then on, idle llvmpipe devices keep the cores busy.

    Those of the device type come after all, since registering it changes the process for good.
    """
    items.sort(key=lambda item: item.path.parent.name == "devices" or "vulkan" in item.path.name)
    items.sort(key=lambda item: "iree_device" in item.path.parts)
