from pathlib import Path

import pytest
import torch

import eager_iree
from tests.tools.support import Miscompiling, mlp, run_command


@pytest.fixture(autouse=True)
def _needs_vulkan():
    try:
        eager_iree.EagerModeIREELinalgOnTensorsBackend("vulkan")
    except eager_iree.DeviceUnavailableError as error:
        pytest.skip(str(error))


def test_a_whole_module():
    model, x = mlp(), torch.randn(32, 784)
    compiled = eager_iree.compile_module(model, x, device="vulkan")
    torch.testing.assert_close(compiled(x), model(x))
    torch.testing.assert_close(eager_iree.unwrap(compiled(eager_iree.wrap(x, "vulkan"))), model(x))


def test_a_lockstep_reproducer():
    x = eager_iree.wrap(torch.full((5,), 4.0), Miscompiling("sqrt", "sqrt", "neg", "vulkan"))
    with eager_iree.lockstep() as report:
        x.sqrt()
    done = run_command("sh", Path(report.mismatches[0].reproducer, "reproduce.sh"))
    assert done.returncode == 1 and "(-4) does not match the expected (2)" in done.stdout, done.stdout + done.stderr
