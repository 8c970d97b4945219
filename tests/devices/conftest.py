import pytest

import eager_iree


def require(name):
    """Skips where the driver or the hardware is absent. A device that is present but broken fails."""
    from eager_iree.runtime.gpu.discovery import list_gpus

    try:
        list_gpus(name)
    except eager_iree.DeviceUnavailableError as error:
        pytest.skip(str(error).splitlines()[0])
    return name


@pytest.fixture(params=["vulkan", "cuda"])
def gpu(request):
    """The name of each GPU in turn."""
    return require(request.param)


@pytest.fixture
def vulkan():
    return require("vulkan")
