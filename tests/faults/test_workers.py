"""Compile workers that die, crash or hang, and programs that are interrupted or killed while they work."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from eager_iree import CompileError, FallbackWarning, options, stats, synchronize, unwrap, wrap
from eager_iree.compiler.cache import disk_cache
from eager_iree.compiler.pool import pool
from eager_iree.counters import counters

from ..support import ROOT
from .support import Saboteur, call_source, is_running, isolated, wait_until

X = torch.tensor([1.5, -2.0, 3.0])


def check(function, x):
    torch.testing.assert_close(unwrap(function(x)), function(X))


@isolated
def test_a_passing_fault_costs_one_call(tmp_path):
    saboteur, x = Saboteur(tmp_path), wrap(X)
    for fault, message, function in (("kill", "SIGKILL", torch.neg), ("starve", "MemoryError", torch.abs)):
        saboteur.plan(fault)
        kernels = disk_cache().info().kernels
        with pytest.raises(CompileError, match=message) as caught:
            check(function, x)
        assert caught.value.transient and disk_cache().info().kernels == kernels
        check(function, x)

    saboteur.plan("hang")
    os.environ["EAGER_IREE_COMPILE_TIMEOUT"] = "1"
    hung = pool.workers[-1].process.pid
    with options(strict=False), pytest.warns(FallbackWarning, match="no answer for 1 s"):
        check(torch.floor, x)
    del os.environ["EAGER_IREE_COMPILE_TIMEOUT"]
    check(torch.floor, x)
    assert not is_running(hung) and stats().fallbacks == {"aten.floor.default": 1}

    # These cost nothing: a worker lost while idle, one crash, and a fused kernel that fails.
    idle = pool.workers[-1].process.pid
    os.kill(idle, signal.SIGKILL)
    wait_until(lambda: not pool.workers[-1].alive)
    saboteur.plan("crash")
    check(torch.ceil, x)
    assert saboteur.done
    saboteur.plan("kill")
    with options(fuse=True):
        check(lambda x: x.ceil().neg().abs(), x)
    assert saboteur.done and sum(stats().fallbacks.values()) == 1


@isolated
def test_a_crash_that_repeats_is_remembered_and_spares_other_ops(tmp_path):
    saboteur, x = Saboteur(tmp_path), wrap(X)
    saboteur.plan("crash", "crash")
    with pytest.raises(CompileError, match=r"(?s)aten\.neg.*SIGSEGV") as caught:
        x.neg_()
        synchronize()
    assert not caught.value.transient and disk_cache().info().kernels == 1
    check(torch.abs, x)
    assert x.tolist() == X.tolist()
    with options(strict=False), pytest.warns(FallbackWarning, match="SIGSEGV"):
        assert x.neg_().tolist() == X.neg().tolist()


@isolated
def test_ctrl_c_loses_no_work(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    saboteur, sent = Saboteur(tmp_path), []

    def interrupt(condition):
        wait_until(condition)
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    for fuse, method in ((False, torch.Tensor.add_), (True, torch.Tensor.mul_)):
        saboteur.plan("dawdle")
        x = wrap(X)
        threading.Thread(target=interrupt, args=(lambda: saboteur.done,)).start()
        with options(fuse=fuse), pytest.raises(KeyboardInterrupt):
            y = method(x, 2) * x
            y.tolist()
        assert time.monotonic() - sent[-1] < 1
        expected = method(X.clone(), 2)
        assert (x.tolist(), y.tolist()) == (expected.tolist(), (expected * expected).tolist())

    # Now while deferred in-place ops are being launched: each must happen exactly once.
    total, launched = wrap(torch.zeros(1 << 22, dtype=torch.int32)), stats().launches
    saboteur.plan("dawdle")
    for _ in range(1000):
        total.add_(1)
    threading.Thread(target=interrupt, args=(lambda: counters.launches > launched + 10,)).start()
    with pytest.raises(KeyboardInterrupt):
        synchronize()
        time.sleep(60)
    assert unwrap(total).unique().tolist() == [1000]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def hang_in_a_compile(directory):
    saboteur = Saboteur(directory)
    saboteur.plan("hang")
    wrap(X).neg()
    wait_until(lambda: saboteur.done)
    print(*(worker.process.pid for worker in pool.workers), flush=True)
    sys.stdin.read()


@pytest.mark.parametrize("killed", [False, True], ids=["exits", "killed"])
def test_no_worker_outlives_its_parent(tmp_path, killed):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "EAGER_IREE_CACHE_DIR": str(tmp_path), "EAGER_IREE_FUSE": "0"}
    command = [sys.executable, "-c", call_source(hang_in_a_compile, tmp_path)]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        workers = [int(pid) for pid in parent.stdout.readline().split()]
        assert workers and all(map(is_running, workers))
        if killed:
            parent.kill()
    assert parent.returncode == (-signal.SIGKILL if killed else 0)
    wait_until(lambda: not any(map(is_running, workers)), seconds=30)
