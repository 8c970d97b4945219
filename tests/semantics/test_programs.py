"""A fixed sample of random programs. `python -m tests.semantics.fuzz` runs fresh ones."""

import pytest
import torch

import eager_iree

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
