"""Runs a test in a process of its own, and makes compile workers fail."""

import functools
import inspect
import os
import time
from pathlib import Path

from ..support import run_python

# Workers inherit PYTHONPATH, so they load this as they start. Each line of the plan is one fault.
_SABOTEUR = """
import ctypes, os, pathlib, signal, sys, time

def watch(frame, event, arg):
    if event == "call" and frame.f_code.co_name == "build_kernels":
        sys.setprofile(None)
        plan = pathlib.Path(__file__).with_name("plan")
        fault, *rest = plan.read_text().split() or [None]
        plan.write_text(" ".join(rest))
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "crash":
            ctypes.string_at(0)
        elif fault == "starve":
            bytearray(1 << 60)
        elif fault == "hang":
            ctypes.PyDLL(None).sleep(3600)  # With the GIL held, as torch-mlir hangs.
        elif fault == "dawdle":
            time.sleep(5)

def hook(event, args):
    if event == "pickle.find_class":
        sys.setprofile(watch)

sys.addaudithook(hook)
"""


class Saboteur:
    """Makes the workers that start from now on fail as planned, one fault per compile."""

    def __init__(self, directory):
        directory = Path(directory, "saboteur")
        directory.mkdir(exist_ok=True)
        (directory / "sitecustomize.py").write_text(_SABOTEUR)
        self._plan = directory / "plan"
        self.plan()
        os.environ["PYTHONPATH"] = os.pathsep.join([str(directory), os.environ["PYTHONPATH"]])

    def plan(self, *faults):
        self._plan.write_text(" ".join(faults))

    @property
    def done(self):
        return not self._plan.read_text()


def call_source(function, directory):
    """A script that calls a function of a test module on a path."""
    name = f"getattr({function.__name__}, '__wrapped__', {function.__name__})"
    imports = f"import pathlib; from {function.__module__} import {function.__name__}"
    return f"{imports}; {name}(pathlib.Path({str(directory)!r}))"


def isolated(test):
    """The test, which takes `tmp_path`, runs strictly in a new process with an empty kernel cache."""

    @functools.wraps(test)
    def run(tmp_path):
        environment = {"EAGER_IREE_CACHE_DIR": tmp_path / "cache", "EAGER_IREE_STRICT": 1, "EAGER_IREE_FUSE": 0}
        done = run_python(call_source(test, tmp_path), env=environment, timeout=900)
        assert "Exception ignored" not in done.stderr and "Exception in thread" not in done.stderr, done.stderr

    assert list(inspect.signature(test).parameters) == ["tmp_path"]
    return run


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
