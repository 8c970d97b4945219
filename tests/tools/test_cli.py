import re
import sys
import textwrap
import types

import pytest
import torch

import eager_iree
from eager_iree.tools import cli
from tests.support import run_python
from tests.tools.support import run_command

TRAINING = """
import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


class Points(Dataset):
    def __init__(self):
        self.x = np.random.default_rng(0).normal(size=(80, 20)).astype("float32")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return torch.tensor(self.x[i]), int(self.x[i, :3].argmax())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int)
    torch.manual_seed(parser.parse_args().seed)
    train, held_out = random_split(Points(), [64, 16])
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3)).to("cpu")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(2):
        for x, y in DataLoader(train, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            print(f"{loss:.7f}")
    with torch.no_grad():
        x, y = next(iter(DataLoader(held_out, batch_size=16)))
        print((model.eval()(x).argmax(1) == y).float().mean().item())
"""

FALLING_BACK = """
import torch
spectrum = torch.linalg.svdvals(torch.empty(2, 2).uniform_())
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        return str(tmp_path / "script.py")

    return write


def test_a_training_script_prints_the_same_losses(script):
    path = script(TRAINING)
    plain = run_command("python", path, "--seed", "3")
    done = run_command("python", "-m", "eager_iree", "run", "--strict", path, "--seed", "3")
    assert done.returncode == 0, done.stderr
    expected = [float(line) for line in plain.stdout.split()]
    assert len(expected) == 9 and [float(line) for line in done.stdout.split()] == pytest.approx(expected, rel=1e-5)
    assert re.search(r"time by op +calls.*\n  aten\.\S+ +\d+ +[\d.,]+ +[\d.,]+\n", done.stderr)
    assert "fallbacks: 0" in done.stderr and re.search(r"compiles: \d+ kernels built, \d+ from", done.stderr)


def test_lockstep_and_fuse_under_run(script, capsys):
    assert cli.main(["run", "--fuse", "--lockstep", script(TRAINING), "--seed", "3"]) == 0
    assert re.search(r"lockstep: 0 of \d{3} checked ops", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('no data')", 1, "no data"),
        ("{}['key']", 1, "KeyError: 'key'"),
        ("def broken(:", 1, "SyntaxError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_the_exit_status_is_the_scripts(script, capsys, source, status, message):
    assert cli.main(["run", script(source)]) == status
    errors = capsys.readouterr().err
    assert message in errors and "time by op" in errors and "runpy" not in errors


def test_the_script_gets_its_arguments_and_its_directory(script, tmp_path, capsys):
    (tmp_path / "beside_the_script.py").write_text("WORD = 'found'")
    path = script("import sys, beside_the_script; print(beside_the_script.WORD, __name__, sys.argv)")
    arguments, before = ["--", "--strict", "-h", "a b"], list(sys.argv)
    assert cli.main(["run", "--fuse", path, *arguments]) == 0
    assert capsys.readouterr().out == f"found __main__ {[path, *arguments]}\n" and sys.argv == before


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_fallback_is_reported_with_its_reason_and_line(script, capsys):
    path = script(FALLING_BACK)
    with eager_iree.options(strict=False):
        assert cli.main(["run", path]) == 0
        assert re.search(rf"aten\._linalg_svd\.default: \w.*\n +1 from {re.escape(path)}:3", capsys.readouterr().err)
        assert cli.main(["run", "--strict", path]) == 1
    assert "UnsupportedOpError" in capsys.readouterr().err


def test_bad_command_lines(script, capsys):
    for argv in ([], ["run"], ["run", "missing.py"], ["cache", "burn"]):
        with pytest.raises(SystemExit, match="2"):
            cli.main(argv)
    assert cli.main(["run", "--device", "tpu", script("print('ran')")]) == 1
    printed = capsys.readouterr()
    assert "unknown device 'tpu'" in printed.err and "ran" not in printed.out


@pytest.mark.parametrize(("command", "module"), [("bench", "bench.cli"), ("doctor", "tools.doctor")])
def test_other_commands_get_their_own_arguments(monkeypatch, command, module):
    monkeypatch.setitem(sys.modules, f"eager_iree.{module}", types.SimpleNamespace(main=lambda argv: argv))
    assert cli.main([command, "--help", "x"]) == ["--help", "x"]


def test_the_cache_commands_and_the_debug_log(tmp_path, monkeypatch, capsys):
    cache = tmp_path / "cache"
    done = run_python(
        """
        import sys, torch, eager_iree
        heavy = {"torch._dynamo", "torch_mlir", "iree.compiler", "iree.runtime"} & set(sys.modules)
        assert not heavy, heavy
        (eager_iree.wrap(torch.ones(2, 3)) * 2).tolist()
        """,
        env={"EAGER_IREE_CACHE_DIR": cache, "EAGER_IREE_DEBUG": 2},
    )
    assert "aten.mul.Tensor(float32[2, 3], 2)" in done.stderr and "compiling for aten.mul.Tensor" in done.stderr
    monkeypatch.setenv("EAGER_IREE_CACHE_DIR", str(cache))
    assert cli.main(["cache", "info"]) == 0 and str(cache) in capsys.readouterr().out
    assert cli.main(["cache", "clear"]) == 0 and "removed 1 " in capsys.readouterr().out
    assert not list(cache.glob("*.kernel"))


def test_kernels_show_in_the_profiler(fuse):
    x = eager_iree.wrap(torch.ones(2, 3))
    with torch.profiler.profile() as profile:
        (x * 2).tolist()
    assert [event.name for event in profile.events() if "eager_iree" in event.name] == ["eager_iree::aten.mul.Tensor"]
