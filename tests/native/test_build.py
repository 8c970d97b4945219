"""The core is built once, with no thought from the user, and its absence costs only speed."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from eager_iree import native
from eager_iree.native import build
from tests.faults.support import is_running, wait_until
from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(native.load() is None, reason="the native core is not in use")

JOB = """
import torch, eager_iree
x = eager_iree.wrap(torch.ones(2))
print((x + eager_iree.wrap(torch.ones(2))).tolist(), eager_iree.native.core is not None)
"""


@pytest.fixture
def unbuilt(tmp_path):
    """An environment in which no core has been built. Its compiler notes each run, and gives the real core."""
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho $$ >> "{tmp_path}/runs"\nsleep "${{NAP:-1}}"\n'
        f'for last; do :; done\ncat "{native.core.__file__}" > "$last"\n'
    )
    compiler.chmod(0o755)
    (tmp_path / "tmp").mkdir()
    places = {"XDG_CACHE_HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp", "CXX": compiler}
    kernels = {"EAGER_IREE_CACHE_DIR": native.config.cache_directory(), "PYTHONPATH": ROOT}
    return {name: str(value) for name, value in (places | kernels | {"EAGER_IREE_CXXFLAGS": "-DANOTHER"}).items()}


def start(environment, source=JOB):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", source], env=os.environ | environment, **pipes)


def test_processes_that_start_together_build_it_once(unbuilt, tmp_path):
    outputs = [process.communicate(timeout=300) for process in [start(unbuilt) for _ in range(3)]]
    assert [out for out, _ in outputs] == ["[2.0, 2.0] True\n"] * 3
    assert sum("building its native core" in err for _, err in outputs) == 1
    assert len((tmp_path / "runs").read_text().split()) == 3  # Two units, and their link.
    assert len(list((tmp_path / "home" / "eager_iree_native").iterdir())) == 1


def test_a_killed_build_leaves_nothing(unbuilt, tmp_path):
    with start(unbuilt | {"NAP": "600"}) as process:
        wait_until(lambda: (tmp_path / "runs").exists() and len((tmp_path / "runs").read_text().split()) == 2)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(is_running(int(pid)) for pid in (tmp_path / "runs").read_text().split()), seconds=30)
    assert [path for name in ("home", "tmp") for path in (tmp_path / name).rglob("*") if not path.is_dir()] == []


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_it_warns_once_and_works(unbuilt, compiler):
    done = run_python(JOB, env=unbuilt | {"CXX": compiler})
    assert done.stdout == "[2.0, 2.0] False\n"
    assert done.stderr.count("without its native core") == 1 and "install g++" in done.stderr


def test_it_can_be_turned_off(unbuilt):
    done = run_python(JOB, env=unbuilt | {"EAGER_IREE_NATIVE": 0})
    assert (done.stdout, done.stderr) == ("[2.0, 2.0] False\n", "")


def test_another_torch_or_other_sources_need_another_build(monkeypatch, tmp_path):
    names = {build.file_name.__wrapped__()}
    monkeypatch.setattr(build.internals, "build_identity", lambda: ("another",))
    names.add(build.file_name.__wrapped__())
    monkeypatch.setattr(build, "_SOURCES", shutil.copytree(build._SOURCES, tmp_path / "src"))
    with (tmp_path / "src" / "ring.h").open("a") as header:
        header.write("\n")
    names.add(build.file_name.__wrapped__())
    assert len(names) == 3


def test_a_core_that_others_can_write_is_not_loaded(monkeypatch, tmp_path):
    monkeypatch.setattr(build, "BESIDE_PACKAGE", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "eager_iree_native" / build.file_name()
    path.parent.mkdir(mode=0o700)
    path.touch(mode=0o644)
    assert build.find() == path
    path.chmod(0o666)
    assert build.find() is None
