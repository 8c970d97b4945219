"""Helpers that the device's tests share."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from eager_iree.compat.torch import TorchDispatchMode

# The native core takes a call over after Python has seen it once or twice.
REPEATS = 4


def assert_on(device, value):
    assert {(type(x), x.device) for x in tree_leaves(value) if torch.is_tensor(x)} == {(torch.Tensor, device)}


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)


def assert_module_matches(device, module, *inputs, run=lambda module, *inputs: module(*inputs)):
    """Compares results and parameters' gradients with the CPU's."""

    def step(module, *inputs):
        module.zero_grad()
        results = tree_leaves(run(module, *inputs))
        sum((x * x).sum() for x in results).backward()
        return results, [parameter.grad for parameter in module.parameters()]

    moved = copy.deepcopy(module).to(device)
    expected = step(module, *inputs)
    for _ in range(REPEATS):
        actual = step(moved, *tree_map_only(torch.Tensor, lambda x: x.to(device), inputs))
        assert_on(device, actual)
        assert_close(actual, expected)


class Ops(TorchDispatchMode):
    """Notes the names of the ops that run."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op._opname)
        return op(*args, **kwargs or {})
