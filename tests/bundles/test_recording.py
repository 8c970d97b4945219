"""The `bundle` command, and its files on the devices that they are for."""

import platform
from pathlib import Path

import pytest
import torch

import eager_iree
from eager_iree.backends import recording
from eager_iree.compiler import bundle
from eager_iree.kernels import table
from eager_iree.tools.cli import main
from eager_iree.tools.whole.targets import named_target
from tests.support import ROOT

from . import script

SCRIPT = script.__file__
OTHER_CPU = "cpu:x86-64-v2" if platform.machine() == "x86_64" else "cpu:aarch64:generic"


@pytest.fixture(autouse=True)
def _this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def record(path, *arguments):
    return main(["bundle", "--output", str(path), *map(str, arguments)])


def test_one_file_serves_several_targets_at_other_sizes(tmp_path, deployed, no_compilers_later):
    path = tmp_path / "job.bundle"
    assert record(path, "--target", OTHER_CPU, "--target", "vulkan", "--fuse", SCRIPT, 4, 16, "cuda") == 0
    assert [section.name for section in bundle.read(path).sections] == [OTHER_CPU, "vulkan"]
    # It was recorded fused, and runs op by op.
    assert deployed(path, SCRIPT, 7, 33, "vulkan").stdout.split() == ["0", "3", "0"]

    backend = no_compilers_later(path)
    with eager_iree.options(fuse=True):
        torch.testing.assert_close(*script.job(300, 5, backend))
    stats = eager_iree.stats()
    assert (stats.launches, stats.compiles, stats.disk_hits) == (1, 0, 1)

    x = eager_iree.wrap(torch.ones(3), backend)
    how = f"bundle --output FILE --target {OTHER_CPU} .* EAGER_IREE_BUNDLES"
    with pytest.raises(eager_iree.UnsupportedOpError, match=how):
        x.atanh().tolist()
    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning, match=how):
        assert x.atanh().tolist() == [float("inf")] * 3
    assert eager_iree.stats().fallbacks == {"aten.atanh.default": 1}
    assert "EAGER_IREE_BUNDLES" in eager_iree.stats().fallback_reasons["aten.atanh.default"]


@pytest.mark.skipif(eager_iree.native.load() is None, reason="the device needs the native core")
def test_a_gpu_s_bundle_is_enough_for_its_iree_device(tmp_path, deployed):
    path, job = tmp_path / "gpu.bundle", tmp_path / "job.py"
    job.write_text(
        "import sys, torch, eager_iree\n"
        "print(torch.ones(3, device=eager_iree.device('vulkan')).sum().item())\n"
        "try: sys.argv[1:] and torch.ones(3, device='iree:0').tolist()\n"
        "except eager_iree.EagerIREEError as error: print(error)"
    )
    assert record(path, "--target", "vulkan", "--under", "python", job) == 0
    assert deployed(path, job, "on the CPU too").stdout.startswith("3.0\nno bundle fits this cpu device")


@pytest.fixture
def no_compilers_later(request, monkeypatch):
    def backend(path):
        request.getfixturevalue("no_compilers")
        monkeypatch.setenv("EAGER_IREE_BUNDLES", str(path))
        return eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")

    return backend


def test_an_unmodified_script_is_recorded_under_run(tmp_path, deployed):
    path, plain = tmp_path / "plain.bundle", tmp_path / "plain.py"
    plain.write_text(
        "import sys, torch\nprint(torch.ones(int(sys.argv[1]), 3).neg().sum(1).tolist()[-1], *sys.argv[2:])"
    )
    assert record(path, plain, 4, "--output") == 0
    done = deployed(path, "-m", "eager_iree", "run", plain, 9, "--target")
    assert done.stdout == "-3.0 --target\n" and "0 kernels built, 3 from the disk cache" in done.stderr


def test_a_failing_script_leaves_the_old_file(tmp_path):
    path, failing = tmp_path / "old.bundle", tmp_path / "failing.py"
    path.write_text("old")
    failing.write_text("raise SystemExit(7)")
    assert record(path, "--under", "python", failing) == 7
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "tpu"], "target must be cpu, vulkan or cuda"),
        (["--target", "cuda:sm_1"], "sm_90"),
        (["--target", "cpu:nonsense"], "nonsense"),
        (["--output", "/no/such/directory/file"], "cannot write"),
        (["--under", "python", "--as-cuda"], "options of run"),
        (["--under", "python"], "nothing to bundle"),
    ],
)
def test_bad_requests_are_explained(arguments, message, tmp_path, capsys):
    (tmp_path / "empty.py").touch()
    assert record(tmp_path / "out", *arguments, tmp_path / "empty.py") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_script_is_not_overwritten(capsys):
    before = Path(SCRIPT).read_bytes()
    assert record(SCRIPT, SCRIPT) == 1
    assert "it is the script" in capsys.readouterr().err and Path(SCRIPT).read_bytes() == before


@pytest.fixture
def disguised(tmp_path, monkeypatch):
    def start(name):
        started = recording.Recording.start(tmp_path, named_target(name))
        monkeypatch.setattr(recording, "current", lambda: started)
        return started, eager_iree.EagerModeIREELinalgOnTensorsBackend("cuda")

    return start


def test_ops_are_lowered_as_the_target_would(disguised):
    """Without float64, a variance is made of other kernels than the CPU's."""
    started, backend = disguised("vulkan")
    assert eager_iree.wrap(torch.tensor([1.0, 3.0]), backend).var().item() == 2
    dtypes = {node.dtype for note in started.notes() for node in note.spec.nodes}
    assert "f32" in dtypes and "f64" not in dtypes


def test_pytorch_stands_in_for_a_kernel_that_the_host_lacks(disguised, monkeypatch):
    started, backend = disguised("cuda:sm_90")
    monkeypatch.setattr(table, "SCHEDULES", [schedule for schedule in table.SCHEDULES if schedule.on_gpu])
    assert eager_iree.wrap(torch.ones(2), backend).neg().tolist() == [-1, -1]
    assert [note.op for note in started.notes()] == ["aten.neg.default"]
    assert (eager_iree.stats().launches, eager_iree.stats().fallbacks) == (0, {})
