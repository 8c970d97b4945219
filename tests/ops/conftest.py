import pytest

from tests.backends.numpy_backend import NumpyBackend


@pytest.fixture(params=["routines", "expressions"])
def form(request):
    """A device for each of a rule's two forms. GPUs take the second, which NumPy runs without a compiler."""
    return NumpyBackend() if request.param == "expressions" else None
