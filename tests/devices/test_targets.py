"""How a device's target is chosen and checked, and what happens to work that is beyond it."""

import re
import shutil
import subprocess

import pytest
import torch

import eager_iree
from eager_iree import unwrap, wrap
from eager_iree.backends import drivers as devices
from eager_iree.core.target import Gpu
from eager_iree.runtime.gpu import discovery as drivers
from eager_iree.runtime.gpu import stream as gpu_stream
from eager_iree.runtime.gpu import vulkan_info
from eager_iree.tools import doctor


@pytest.fixture
def reopen(gpu, monkeypatch):
    """Gives a backend on a new device, opened with these settings in place of its target."""

    def backend(settings=""):
        monkeypatch.setenv(f"EAGER_IREE_{gpu.upper()}_TARGET", settings)
        monkeypatch.setattr(devices, "_drivers", {})
        return eager_iree.EagerModeIREELinalgOnTensorsBackend(gpu)

    return backend


def assert_falls_back(function, x, backend, reason):
    with pytest.raises(eager_iree.UnsupportedOpError, match=reason):
        unwrap(function(wrap(x, backend)))
    eager_iree.reset_stats()
    with eager_iree.options(strict=False):
        assert torch.equal(unwrap(function(wrap(x, backend))), function(x))
    assert sum(eager_iree.stats().fallbacks.values()) == 1


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_what_the_device_lacks_is_a_counted_fallback(reopen, fuse):
    backend = reopen("without=f64+i16+i8,max_bindings=4,loop_limit=200")
    assert_falls_back(lambda x: x + 1e-12, torch.ones(3, dtype=torch.float64), backend, "lacks float64")
    assert_falls_back(lambda x: x * 2, torch.ones(3, dtype=torch.float16), backend, "lacks 16-bit")
    assert_falls_back(lambda x: x > 0, torch.ones(3), backend, "lacks 8-bit")
    assert_falls_back(lambda x: x.sum(1), torch.ones(9, 50_000), backend, "after 200 iterations")
    x = wrap(torch.ones(9, 1000), backend)
    assert unwrap((x * 2).sum(1)).tolist() == [2000] * 9
    a, b, c = (wrap(torch.ones(3), backend) for _ in range(3))
    assert unwrap(a * b + c).tolist() == [2, 2, 2]
    with pytest.raises(eager_iree.UnsupportedOpError, match="needs 5 buffers"):
        unwrap(torch.addcmul(a, b, c))


def test_a_loop_beyond_32_bits_is_refused(vulkan):
    x = wrap(torch.ones(1 << 16), vulkan)
    with pytest.raises(eager_iree.UnsupportedOpError, match="32 bits"):
        unwrap(x.expand(9, 1 << 16, 1 << 16).amax((1, 2)))


def test_a_device_that_computes_wrongly_is_not_used(reopen, monkeypatch):
    monkeypatch.setattr(gpu_stream.GpuStream, "dispatch", lambda *_: None)
    with pytest.raises(eager_iree.DeviceUnavailableError, match=r"(?s)self-test.*sums gave.*_TARGET"):
        reopen()


def test_settings_override_the_target(monkeypatch):
    monkeypatch.setenv("EAGER_IREE_CUDA_TARGET", "sm_75, subgroup_size=64, without=i8")
    assert drivers.overridden("cuda", Gpu("sm_90", ("f64",))) == Gpu("sm_75", ("f64", "i8"), 64)


@pytest.mark.parametrize("setting", ["sm_80", "without=f32", "max_bindings=many", "speed=11"])
def test_a_bad_setting_names_the_variable_and_the_choices(monkeypatch, setting):
    monkeypatch.setenv("EAGER_IREE_VULKAN_TARGET", setting)
    with pytest.raises(eager_iree.EagerIREEError, match=r"EAGER_IREE_VULKAN_TARGET.*max_bindings=N"):
        drivers.overridden("vulkan", Gpu())


@pytest.mark.skipif(shutil.which("vulkaninfo") is None, reason="vulkaninfo is not installed")
def test_vulkan_properties_agree_with_vulkaninfo(vulkan):
    text = subprocess.run(["vulkaninfo"], capture_output=True, text=True, timeout=120).stdout
    found = vulkan_info.describe(0)

    def reported(name):
        return re.search(rf"\b{name}\s+= (\w+)", text)[1]

    assert found.subgroup_size == int(reported("subgroupSize"))
    assert found.shared_bytes == int(reported("maxComputeSharedMemorySize"))
    assert found.max_bindings == min(int(reported("maxPerStageDescriptorStorageBuffers")), 32)
    assert ("f64" in found.without) == (reported("shaderFloat64") == "false")
    assert (32 in found.special_floats) == (reported("shaderSignedZeroInfNanPreserveFloat32") == "true")


def test_vulkan_kernels_ask_for_strict_floats(vulkan):
    """Left to itself, llvmpipe turns (x + c) - c into x, and x - x into 0."""
    x, big = wrap(torch.tensor([1.0, float("inf")]), vulkan), wrap(torch.full((2,), 1e10), vulkan)
    with eager_iree.options(fuse=True):
        absorbed, cancelled = unwrap((-big + (big + x), x + -x))
    assert absorbed[0] == 0 and cancelled[1].isnan()


def test_doctor_reports_versions_devices_and_the_cache(gpu, capsys):
    assert doctor.main([]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report and "directory" in report
    assert re.search(rf"(?s)\n  {gpu}:0 .*subgroup_size=.*kernel +ok", report)


def test_doctor_fails_for_a_device_that_was_asked_for_and_is_missing(capsys):
    assert doctor.main(["cpu:3"]) == 1
    assert "no device cpu:3" in capsys.readouterr().out
