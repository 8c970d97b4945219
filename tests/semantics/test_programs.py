"""A fixed sample of random programs. `python -m tests.semantics.fuzz` runs fresh ones."""

import itertools

import pytest
import torch

import eager_iree

from ..support import run_python
from . import fuzz
from .programs import check, generate, run, shrink

DTYPES = [(torch.float32,)] * 3 + [
    (torch.int64, torch.float32),
    (torch.bfloat16, torch.bool),
    (torch.uint8, torch.float64),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_program_agrees_with_eager(seed, fuse):
    check(generate(seed, DTYPES[seed % len(DTYPES)]))
    assert eager_iree.stats().launches > 0


FOUND = {
    "softmax along a broadcast dimension": [
        "t1 = put(data(804, (3, 33), torch.float64, -4, 5))",
        "r2 = t1.expand(3, 3, 33).softmax(0)",
        "r3 = t1.unsqueeze(-1).expand(3, 33, 5).log_softmax(-1)",
    ],
    "out= of a wider dtype": [
        "t1 = put(data(85, (30,), torch.bool, 0, 2))",
        "t2 = torch.add(t1, t1, out=t1 + 1.0)",
        "t3 = put(data(1, (30,), torch.int8, 100, 127))",
        "t4 = torch.mul(t3, t3, out=t3.long())",
    ],
}


@pytest.mark.parametrize("name", FOUND)
def test_a_program_that_once_differed(name, fuse):
    check(FOUND[name])


def outcomes(programs):
    """What the last of three runs of each program leaves, in each mode, and what it launched."""
    found = []
    for lines, fuse in itertools.product(programs, (False, True)):
        for _ in range(3):
            eager_iree.reset_stats()
            with eager_iree.options(strict=True, fuse=fuse):
                live, reads, refused = run(lines, eager_iree.wrap)
                tensors = {name: (x.stride(), x.tolist()) for name, x in live.items()}
        found.append(repr((tensors, reads, refused, eager_iree.stats().launches)))
    return found


def test_the_portable_path_and_the_native_core_agree_to_the_bit():
    programs = [generate(seed, DTYPES[seed % len(DTYPES)]) for seed in range(12)]
    source = f"from tests.semantics.test_programs import outcomes; print(*outcomes({programs}), sep='\\n')"
    assert outcomes(programs) == run_python(source, env={"EAGER_IREE_NATIVE": 0}, timeout=900).stdout.splitlines()


def test_programs_follow_their_seed():
    assert generate(1) == generate(1) != generate(2)


def test_a_lost_write_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(eager_iree.TorchMLIRTensor, "neg_", lambda self: self.mul_(1), raising=False)
    needed = ["t0 = put(data(1, (2, 3), torch.float32))", "t2 = t0[1]", "t2.neg_()"]
    lines = [needed[0], "t1 = t0 + 1", *needed[1:], "del t1"]
    assert not run(lines)[2]
    assert shrink(lines, lambda shorter: fuzz.failure(shorter, "cpu", False) is not None) == needed


def test_the_command(capsys):
    assert fuzz.main(["--seeds", "0", "--dtypes", "float32", "--length", "8"]) == 0
    assert "1 programs in both modes" in capsys.readouterr().out
