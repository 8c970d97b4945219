"""Importing and installing the package."""

import importlib.metadata
import inspect
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

import eager_iree

from ..support import ROOT, run_python

PUBLIC = """
    CompileError DeviceUnavailableError EagerIREEError EagerModeIREELinalgOnTensorsBackend FallbackWarning
    IREE_DEVICE_MAP RefBackend TensorMetaData TorchMLIREagerBackend TorchMLIRTensor UnsupportedOpError
    compile_module device enable explain lockstep options reset_stats stats synchronize unwrap wrap
""".split()


def test_the_public_api():
    assert sorted(eager_iree.__all__) == PUBLIC
    assert all(getattr(eager_iree, name).__doc__ for name in PUBLIC)
    parameters = {"wrap": ["obj", "device"], "unwrap": ["obj"], "options": ["strict", "fuse"], "synchronize": []}
    assert {name: list(inspect.signature(getattr(eager_iree, name)).parameters) for name in parameters} == parameters
    assert list(inspect.signature(eager_iree.TensorMetaData).parameters) == (
        "size dtype requires_grad strides storage_offset layout device".split()
    )
    assert sorted(eager_iree.TorchMLIREagerBackend.__abstractmethods__) == (
        "compile copy_into get_torch_metadata transfer_from_device_to_torch transfer_from_torch_to_device".split()
    )
    assert sorted(eager_iree.IREE_DEVICE_MAP) == ["cpu", "cuda", "gpu", "vulkan"]
    for error in (eager_iree.CompileError, eager_iree.DeviceUnavailableError, eager_iree.UnsupportedOpError):
        assert issubclass(error, eager_iree.EagerIREEError) and not issubclass(error, TypeError)


def test_importing_changes_nothing(tmp_path):
    source = """
        import logging, os, signal, sys, warnings
        import torch

        def state():
            spaces = torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.utils.dlpack
            registered = torch._C._dispatch_get_registrations_for_dispatch_key
            return {
                "names": [{k: id(v) for k, v in vars(space).items() if type(v) is not type(os)} for space in spaces],
                "kernels": [sorted(registered(key)) for key in ("CPU", "AutogradCPU", "Python")],
                "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
                "torch": (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype()),
                "python": (list(warnings.filters), list(logging.root.handlers), signal.getsignal(signal.SIGINT)),
                "process": (dict(os.environ), os.listdir("/proc/self/task")),
            }

        before, started = state(), []
        starts = "subprocess", "os.fork", "os.posix_spawn", "os.system"
        sys.addaudithook(lambda event, _: event.startswith(starts) and started.append(event))
        import eager_iree

        changed = [name for name, value in state().items() if value != before[name]]
        assert not changed, changed
        assert not started and not {"iree", "torch_mlir", "torch._dynamo"} & set(sys.modules)
        assert type(torch.ones(2) + 1) is torch.Tensor and eager_iree.stats().ops == 0
    """
    run_python(source, env={"EAGER_IREE_CACHE_DIR": tmp_path / "cache"})
    assert not (tmp_path / "cache").exists()


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_elsewhere_it_runs_the_main_job(origin, tmp_path):
    """The dependencies are this environment's, so nothing is downloaded."""
    source, site = tmp_path / "source", tmp_path / "site packages"
    shutil.copytree(ROOT / "eager_iree", source / "eager_iree", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    if origin == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("eager_iree-*.whl")
        assert requirement.name.endswith("-any.whl") != any(source.rglob("*.so"))
    else:
        for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
            run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement)
    shutil.rmtree(source)
    assert (site / "eager_iree" / "py.typed").exists()

    example = shutil.copy(ROOT / "examples" / "embed_sentences.py", tmp_path)
    job = f"import runpy, eager_iree; print(eager_iree.__file__); runpy.run_path({example!r}, run_name='__main__')"
    # The wheel carries the core, if that has been built. The other has no compiler, and so takes the portable path.
    assert any(site.rglob("*.so")) == (origin == "wheel" and any((ROOT / "eager_iree").rglob("*.so")))
    assert (site / "eager_iree" / "native" / "src" / "ring.h").exists()
    output = run(sys.executable, "-c", job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site), "CXX": "false"})
    assert output.startswith(str(site))
    assert float(re.search(r"Largest difference from PyTorch: (\S+)", output)[1]) < 1e-5


def test_the_version_is_the_distributions():
    assert eager_iree.__version__ == importlib.metadata.version("eager_iree")


@pytest.mark.parametrize(
    ("system", "machine", "advice"),
    [("win32", "AMD64", "WSL 2"), ("darwin", "arm64", "container"), ("linux", "ppc64le", "linux on ppc64le")],
)
def test_an_unsupported_platform_is_told_so_before_anything_is_imported(system, machine, advice):
    source = f"""
        import platform, sys
        sys.platform, platform.machine, sys.modules["torch"] = {system!r}, lambda: {machine!r}, None
        import eager_iree
    """
    assert re.search(f"ImportError: eager_iree runs on Linux.*{advice}", run_python(source, check=False).stderr)


def test_the_sdist_has_every_file(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no clone")
    tracked = {name for name in run("git", "ls-files", cwd=ROOT).splitlines() if (ROOT / name).exists()}
    for name in tracked:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "eager_iree" / "native" / "core.so").touch()
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=tmp_path)
    with tarfile.open(tmp_path / "dist" / f"eager_iree-{eager_iree.__version__}.tar.gz") as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert tracked - held == set() and not any(name.endswith(".so") for name in held)
