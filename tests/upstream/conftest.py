import tempfile

import pytest

import eager_iree


@pytest.fixture(scope="session")
def upstream():
    return eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu", lowering="upstream")


@pytest.fixture(autouse=True)
def _reproducers_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
