"""A GPU's tensors in the hands of code that takes them for the CPU's."""

import pytest

from tests.semantics.runner import check_case
from tests.tensor.test_objects import CASES
from tests.tools.support import run_command

FORKING = """
import torch
from torch.utils.data import DataLoader, Dataset

OFFSET = torch.ones(2)

class Rows(Dataset):
    def __init__(self):
        self.rows = torch.arange(8.0).view(4, 2)[1:]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.rows[i] + OFFSET

print(*DataLoader(Rows(), 3, num_workers=1, timeout=120))
total = torch.zeros(2).share_memory_()
child = torch.multiprocessing.get_context("fork").Process(target=lambda: total.add_(OFFSET))
child.start()
child.join()
print(total + 1)
"""


@pytest.mark.parametrize("name", ["a_kept_array_stays_in_program_order", "storage_is_freed_and_regrown", "safetensors"])
def test_the_host_shares_its_memory(gpu, name):
    check_case(CASES[name], gpu)


def test_forked_workers_get_its_values(gpu, tmp_path):
    (tmp_path / "script.py").write_text(FORKING)
    done = run_command("python", "-m", "eager_iree", "run", "--strict", "--device", gpu, tmp_path / "script.py")
    assert done.stdout.split() == "tensor([[3., 4.], [5., 6.], [7., 8.]]) tensor([2., 2.])".split(), done.stderr
