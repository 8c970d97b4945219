"""Rules for ops that the installed PyTorch lacks."""

import pkgutil
import runpy
import types
import warnings

import pytest
import torch

from eager_iree import ops
from eager_iree.ops import registry


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(registry, "_table", {})
    return registry._table


def test_absent_ops_and_overloads_are_skipped_and_the_rest_registered(table):
    aten = registry.aten
    registry.rule(aten.no_such_op, aten.no_such_op.default, aten.add.no_such_overload, aten.add, aten.mm.default)(max)
    assert list(table) == [torch.ops.aten.add, torch.ops.aten.mm.default]


def test_a_rule_that_calls_an_absent_op_falls_back():
    with pytest.raises(registry.Unsupported, match=r"aten\.no_such_op\.default, which this PyTorch lacks"):
        registry.aten.no_such_op.default(torch.ones(1))


def test_every_family_imports_without_any_of_its_ops(table, monkeypatch):
    monkeypatch.setattr(registry, "aten", registry._Lenient(types.SimpleNamespace(), "aten"))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # The modules are imported already.
        for family in pkgutil.walk_packages(ops.__path__, "eager_iree.ops."):
            if not family.ispkg and family.name != registry.__name__:
                runpy.run_module(family.name)
    assert torch.ops.aten.add not in table
