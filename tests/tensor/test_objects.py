"""A wrapped tensor serves as an object wherever a plain one does, and so does one that `enable` has made."""

import numpy as np
import pytest
import torch

import eager_iree
from eager_iree import enable, unwrap, wrap
from eager_iree.tensor.state import process

from ..backends.numpy_backend import NumpyBackend
from ..semantics.runner import assert_same, check_case
from ..support import run_python
from . import object_cases

CASES = {name.removeprefix("case_"): case for name, case in vars(object_cases).items() if name.startswith("case_")}
if not hasattr(torch.jit, "script"):  # PyTorch 2.16 has no TorchScript.
    CASES = {name: case for name, case in CASES.items() if "script" not in case.__code__.co_names}
each_case = pytest.mark.parametrize("name", CASES)
pytestmark = [
    pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch"),
]


@pytest.fixture(scope="module")
def opaque():
    """The host cannot address its memory, as with a GPU."""
    return NumpyBackend()


@each_case
def test_on_the_cpu(name, fuse):
    check_case(CASES[name])


@each_case
def test_in_memory_without_an_address(name, opaque):
    check_case(CASES[name], opaque)


@each_case
def test_under_enable(name, opaque):
    expected = CASES[name](lambda value: value)
    torch.manual_seed(0)
    with enable(opaque):
        actual = CASES[name](wrap)
    assert_same(actual, expected)


@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x.zero_(), torch.Tensor.item, unwrap, lambda x: x.numpy()])
def test_a_freed_storage_is_refused(use, opaque):
    for device in (None, opaque):
        x = wrap(torch.ones(1), device)
        for _ in range(3):
            use(x)
        x.untyped_storage().resize_(0)
        with pytest.raises(eager_iree.EagerIREEError, match="resize the storage again"):
            use(x)


@pytest.mark.parametrize("export", [lambda x: x.numpy(), np.asarray, torch.from_dlpack])
def test_outside_run_an_array_is_a_copy(export):
    x = wrap(torch.zeros(2))
    array = export(x)
    array[0] = 5
    x.add_(1)
    assert (x.tolist(), array.tolist()) == ([1, 1], [5, 0])


def test_transfers_end_with_the_last_array(opaque, monkeypatch):
    monkeypatch.setattr(process, "runs_script", True)
    x = wrap(torch.ones(1000), opaque)
    array = x.numpy()
    array[0] = 2
    del array
    x.add_(1)
    eager_iree.reset_stats()
    x.add_(1)
    assert eager_iree.stats().bytes_to_device == eager_iree.stats().bytes_to_host == 0
    assert x[:2].tolist() == [4, 3]


def test_a_subclass_stays_on_the_device_until_it_is_unwrapped():
    tagged = wrap(torch.ones(2).as_subclass(object_cases.Tagged))
    assert isinstance(tagged.doubled(), eager_iree.TorchMLIRTensor) and eager_iree.stats().launches == 1
    assert type(unwrap(tagged)) is object_cases.Tagged


def test_plain_tensors_are_still_compiled():
    graphs = []
    torch.compiler.reset()
    function = torch.compile(lambda a: a + 1, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert function(wrap(torch.ones(2))).tolist() == [2, 2] and not graphs
    assert function(torch.ones(2)).tolist() == [2, 2] and len(graphs) == 1


def test_on_the_portable_path():
    """Also with the tracers imported after the first `wrap`, not before it."""
    names = "a_kept_array_stays_in_program_order storage_is_freed_and_regrown saving_scripts as_subclass control_flow"
    run_python(
        f"""
        import torch, eager_iree
        eager_iree.wrap(torch.ones(1))
        from tests.tensor.test_objects import CASES, check_case
        for name in {names.split()}:
            check_case(CASES[name])
        """,
        env={"EAGER_IREE_NATIVE": 0},
    )
