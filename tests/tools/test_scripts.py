"""Under `run`, a script prints and saves what it does without us, and its weights and workers are on the device."""

import re
import textwrap

import pytest

from eager_iree.tools import cli
from tests.tools.support import run_command

PRINTING = """
import torch
torch.manual_seed(0)
layer = torch.nn.Linear(3, 2)
print(layer.weight, layer.state_dict(), layer.bias + 1, torch.zeros(0, 3), sep="\\n")
print(torch.zeros(40, dtype=torch.float64, requires_grad=True), f"{torch.ones(2)}")
"""

LOADING = """
import numpy as np, safetensors.torch, torch, eager_iree
on_device = lambda *tensors: [isinstance(x, eager_iree.TorchMLIRTensor) for x in tensors]
x, path = torch.arange(6.0), __file__ + ".saved"
torch.save({"x": x, "tail": x[4:], "layer": torch.nn.Linear(2, 2), "state": torch.get_rng_state()}, path)
loaded = torch.load(path, weights_only=False)
loaded["tail"].add_(1)
print(on_device(loaded["x"], loaded["layer"].weight, loaded["state"]), loaded["x"].tolist())

safetensors.torch.save_file({"weight": x[:4].view(2, 2)}, path)
weight, first, second = safetensors.torch.load_file(path)["weight"], torch.nn.Module(), torch.nn.Module()
first.weight, second.weight = torch.nn.Parameter(weight), torch.nn.Parameter(weight)
array = np.zeros(2, np.float32)
first.bias = torch.nn.Parameter(torch.from_numpy(array))
for parameter in first.parameters():
    parameter.data.add_(1)
print(on_device(first.weight, second.weight, first.bias), second.weight.tolist(), array.tolist())
"""

WORKERS = """
import torch, eager_iree
made_on_import = torch.ones(2)

def work(rank, total):
    print("worker", [isinstance(x, eager_iree.TorchMLIRTensor) for x in (made_on_import, torch.ones(2))], flush=True)
    total.add_(made_on_import)

if __name__ == "__main__":
    total = torch.zeros(2)
    torch.multiprocessing.spawn(work, (total,), nprocs=1)
    print((total + 1).tolist())
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        return str(tmp_path / "script.py")

    return write


def test_tensors_print_as_plain_ones(script, capsys):
    exec(PRINTING, {})
    expected = capsys.readouterr().out
    assert cli.main(["run", script(PRINTING)]) == 0
    assert capsys.readouterr().out == expected


def test_loaded_weights_are_on_the_device_and_still_share_memory(script, capsys):
    assert cli.main(["run", script(LOADING)]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [
        "[True, True, False] [0.0, 1.0, 2.0, 3.0, 5.0, 6.0]",
        "[True, True, False] [[1.0, 2.0], [3.0, 4.0]] [1.0, 1.0]",
    ]
    assert re.search(r"moved: [1-9][\d,]* bytes to the device, [1-9][\d,]* to the host", printed.err)


def test_pretrained_weights_are_uploaded_once(script, tmp_path, capsys):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    source = f"""
        import transformers, eager_iree
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        print(all(isinstance(p, eager_iree.TorchMLIRTensor) for p in model.parameters()))
        print(model.lm_head.weight is model.transformer.wte.weight)
    """
    assert cli.main(["run", script(source)]) == 0
    assert capsys.readouterr().out.split() == ["True", "True"]


def test_spawned_workers_run_on_the_device(script):
    done = run_command("python", "-m", "eager_iree", "run", "--strict", script(WORKERS))
    assert done.stdout.splitlines() == ["worker [True, True]", "[2.0, 2.0]"], done.stderr
    assert re.search(r"eager_iree, worker \d+: \d+ ops", done.stderr) and "workers: 1 on the device" in done.stderr


def test_the_ranks_of_torchrun_run_on_the_device(script):
    path = script("import os, torch; print(type(torch.ones(1)).__name__, os.environ['RANK'])")
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    done = run_command("python", "-m", "eager_iree", "run", "--strict", *launcher, path)
    assert done.stdout.split() == ["TorchMLIRTensor", "0"], done.stderr


def test_a_module_runs_with_its_arguments(script, tmp_path, monkeypatch, capsys):
    path = script("import sys; print(__name__, sys.argv)")
    monkeypatch.chdir(tmp_path)
    assert cli.main(["run", "--strict", "-m", "script", "-m", "--fuse"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"__main__ {[path, '-m', '--fuse']}\n" and "Nothing ran on IREE" in printed.err
    assert cli.main(["run", "-m", "no_such_module"]) == 1
    assert "No module named no_such_module" in capsys.readouterr().err
