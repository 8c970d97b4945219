"""Programs are plain data: they print, and run without the dispatcher."""

import pickle

import pytest
import torch
import transformers

import eager_iree
from eager_iree.backends.resolving import resolve
from eager_iree.core.storage import Storage
from eager_iree.dispatch.transfer import read_bytes
from eager_iree.runtime import observe
from eager_iree.runtime.cpu.driver import cpu_quota
from tests.test_minilm import NAME


def test_a_program_prints_its_steps():
    x, index, runs = eager_iree.wrap(torch.ones(5, 3)), eager_iree.wrap(torch.tensor([1, 4])), []
    with observe.listening(runs.append):
        x.index_select(0, index).mul_(2).tolist()
    select, scale = (str(run.runner.program).splitlines() for run in runs)
    assert select[:3] == [
        "aten.index_select.default(%0, %1) -> (%2)",
        "  %2 = allocate float32[6]",
        "  %3 = allocate int32[1]",
    ]
    assert "  stop if %3: an index is out of range" in select and select[-1].startswith("  %2 <- map[2x3] ")
    assert scale == ["aten.mul_.Tensor(%0) -> ()", "  %0 <- map[6] mul ($1)"]


def test_minilms_programs_replay_without_the_dispatcher(fuse):
    model, tokens = eager_iree.wrap(transformers.AutoModel.from_pretrained(NAME)), torch.randint(1000, 9000, (2, 9))
    device, numbers, inputs, script = resolve("cpu"), {}, {}, []

    def record(run):
        for storage in run.storages[: run.runner.program.operands]:
            if storage not in numbers:
                inputs[numbers.setdefault(storage, len(numbers))] = read_bytes(device, storage, 0, storage.nbytes)
        script.append((run.runner.program, [numbers.setdefault(x, len(numbers)) for x in run.storages], run.values))

    with torch.no_grad(), observe.listening(record):
        result = model(eager_iree.wrap(tokens)).last_hidden_state
        expected = eager_iree.unwrap(result)

    eager_iree.reset_stats()
    other = resolve(eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu"))
    storages = {number: Storage(len(data), other.upload(data)) for number, data in inputs.items()}
    for program, slots, values in pickle.loads(pickle.dumps(script)):
        other.load(program).run([storages.setdefault(slot, Storage(0)) for slot in slots], values)
    replayed = other.download(storages[numbers[result._view.storage]].data, 0, expected.nbytes)
    assert torch.equal(replayed.view(torch.float32).view_as(expected), expected)
    assert eager_iree.stats().ops == 0 and eager_iree.stats().launches > 50


def test_every_write_raises_a_storages_version_until_its_address_is_given_out(fuse):
    x = eager_iree.wrap(torch.zeros(4))
    storage, versions = x._view.storage, []
    for write in [lambda: x[1:].add_(1)] * 4 + [x.uniform_, lambda: x.resize_(9)]:
        write()
        x + 1
        eager_iree.synchronize()
        versions.append(storage.version)
    assert versions == [1, 2, 3, 4, 5, 6]
    x.data_ptr()
    assert x.add_(1).tolist() and storage.version is None


@pytest.mark.parametrize(
    ("files", "membership", "cores"),
    [
        ({"cpu.max": "max 100000", "job/cpu.max": "150000 100000", "job/a/cpu.max": "800000 100000"}, "0::/job/a", 1.5),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, "3:cpu,cpuacct:/x", 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "2:memory:/\n1:cpu:/", float("inf")),
    ],
)
def test_the_cpu_quota_is_the_tightest_of_the_groups(tmp_path, files, membership, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path, membership) == cores
