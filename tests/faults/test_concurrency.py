"""Threads, forked and spawned children, and `torch.distributed`."""

import copy
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import eager_iree
from eager_iree import options, unwrap, wrap

from ..support import ROOT
from .support import Saboteur, isolated


@isolated
def test_eight_threads_share_a_model_from_a_cold_cache(tmp_path):
    torch.set_num_threads(2)
    sys.setswitchinterval(1e-5)
    filters = list(warnings.filters)
    plain = nn.Sequential(nn.Embedding(50, 96), nn.Linear(96, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 8))
    model, start = wrap(copy.deepcopy(plain)), threading.Barrier(8)

    def outputs(model, tokens):
        y = model(tokens).softmax(-1)
        return y, torch.autograd.grad(y[:, 0].sum(), model[4].bias)

    def work(number, fuse):
        start.wait()
        for step in range(8):
            tokens = torch.randint(50, (20 + 30 * ((number + step) % 8),))
            with options(fuse=fuse):
                actual = outputs(model, wrap(tokens))
            torch.testing.assert_close(unwrap(actual), outputs(plain, tokens), rtol=1e-4, atol=1e-5)

    with ThreadPoolExecutor(8) as threads:
        for modes in ([False, True] * 4, [False] * 8, [True] * 8):
            list(threads.map(work, range(8), modes))
    assert eager_iree.stats().compiles > 0
    assert not [rule for rule in warnings.filters if rule not in filters and rule[1:4] == (None, Warning, None)]


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_options_belong_to_their_thread():
    x, inside, leave = wrap(torch.ones(4)), threading.Event(), threading.Event()

    def lenient():
        with options(strict=False, fuse=True):
            inside.set()
            leave.wait(300)
            return torch.linalg.svdvals(x[None]).tolist()

    (x + x).tolist()
    with ThreadPoolExecutor(1) as threads, options(strict=True, fuse=False):
        result = threads.submit(lenient)
        inside.wait(300)
        try:
            with pytest.raises(eager_iree.UnsupportedOpError):
                torch.linalg.svdvals(x[None])
            launches = eager_iree.stats().launches
            x + x + x
            assert eager_iree.stats().launches == launches + 2
        finally:
            leave.set()
        assert result.result() == pytest.approx([2])


class Computed(torch.utils.data.Dataset):
    """Its items need a kernel that the parent has not compiled, and a launch large enough for threads."""

    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (wrap(self.table) * index).abs().amax(1)[:3]


def compute_in_child(table):
    torch.set_num_threads(2)
    return (wrap(table) + 1).amin(1)


@isolated
def test_children_work_on_the_cpu_device(tmp_path):
    torch.set_num_threads(2)
    plain = torch.randn(1024, 1024)
    table = wrap(plain)
    (table + 1).amin(1).tolist()  # IREE's threads and a compile worker now exist.
    with options(fuse=True):
        negated = table.neg()  # And this is still to be compiled at the first fork.
    expected = torch.stack([(plain * index).abs().amax(1)[:3] for index in range(4)])
    for method in ("fork", "spawn"):
        loader = DataLoader(
            Computed(negated), 2, num_workers=2 if method == "fork" else 1, multiprocessing_context=method, timeout=600
        )
        torch.testing.assert_close(torch.cat(list(loader)), expected)
        with multiprocessing.get_context(method).Pool(1) as children:
            result = children.apply_async(compute_in_child, (table[:8],)).get(600)
        torch.testing.assert_close(result, (plain[:8] + 1).amin(1))
    batches = DataLoader(TensorDataset(table[:4]), batch_size=None, num_workers=1, timeout=600)
    torch.testing.assert_close(torch.stack([row for (row,) in batches]), plain[:4])
    torch.testing.assert_close(unwrap(negated + table), torch.zeros_like(plain))


def test_collectives_and_data_parallel_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", "--local-addr=127.0.0.1", "-m", "tests.faults.rank"]
    environment = {"PYTHONPATH": str(ROOT), "EAGER_IREE_CACHE_DIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and done.stdout.count("agrees") == 2, done.stdout + done.stderr


@isolated
def test_a_child_forked_while_another_thread_plans_can_plan(tmp_path):
    def look_up(length):
        wrap(torch.ones(length))[torch.tensor([0, 1])].tolist()

    def plan_until_stopped():
        for length in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(2)):
            look_up(length)

    look_up(9)
    stop = threading.Event()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as threads:
        planning = threads.submit(plan_until_stopped)
        try:
            for _ in range(40):
                if not (pid := os.fork()):
                    signal.alarm(120)
                    look_up(1 << 20)
                    os._exit(0)
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            stop.set()
    planning.result()


@isolated
def test_a_compile_error_goes_to_the_thread_that_made_the_call(tmp_path):
    saboteur, x = Saboteur(tmp_path), wrap(torch.ones(3))
    with ThreadPoolExecutor(1) as other:
        for fuse in (False, True):
            saboteur.plan(*["kill"] * (1 + fuse))

            def write(fuse=fuse):
                with options(fuse=fuse):
                    x.neg_()

            other.submit(write).result()
            assert x.tolist() == [1, 1, 1]
            eager_iree.synchronize()
            with pytest.raises(eager_iree.CompileError, match=r"aten\.neg_"):
                other.submit(eager_iree.synchronize).result()


def test_threads_that_write_their_own_tensors_lose_no_op(fuse):
    def work(length):
        with options(strict=True, fuse=fuse):
            x = wrap(torch.zeros(length))
            for step in range(1, 301):
                x = x.add_(1) * 1
                assert step % 37 or x[-1].item() == step
            return unwrap(x).unique().tolist()

    threads, interval = torch.get_num_threads(), sys.getswitchinterval()
    torch.set_num_threads(3)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(work, [3, 50_000, 400_000] * 2)) == [[300]] * 6
    finally:
        torch.set_num_threads(threads)
        sys.setswitchinterval(interval)
