"""A fixed slice of the sweep, small enough for every run of the tests."""

import pytest
import torch

import eager_iree
from eager_iree.lowering import metadata

from ..backends.numpy_backend import NumpyBackend
from .cases import ENTRIES, applies
from .compare import difference, snapshot
from .expected import REASONS, surprise
from .judge import FORMS, device_for, judge


def every(step, start, column):
    return [name for name, entry in ENTRIES.items() if applies(entry, column)][start::step]


def surprises(names, column, limit, forms):
    verdicts = judge(names, column, limit, forms)
    assert any(status == "iree" for status, _ in verdicts.values())
    return [text for name, verdict in verdicts.items() if (text := surprise(name, column, *verdict))]


@pytest.mark.parametrize("start", [0, 17, 34])
def test_float32(start):
    assert not surprises(every(51, start, "float32"), "float32", 4, FORMS)


@pytest.mark.parametrize("column", ["int64", "bool", "bfloat16", "float64", "complex64", "gradients"])
def test_other_columns(column):
    assert not surprises(every(41, 7, column), column, 2, ())


def test_metadata_as_for_large_operands(monkeypatch):
    monkeypatch.setattr(metadata, "SMALL", 0)
    layers = "pixel_shuffle pad.reflect conv2d conv_transpose1d max_pool1d avg_pool2d unfold group_norm glu".split()
    names = "put histc linalg.cross constant_pad_nd linspace arange cat".split()
    names += [f"nn.functional.{name}" for name in layers]
    verdicts = judge(names, "float32", 3, (*FORMS, "misfits", "grown"), NumpyBackend(), values=False)
    assert {name: verdict for name, verdict in verdicts.items() if verdict[0] != "iree"} == {}


def test_only_entries_that_launch_are_graded_iree():
    verdicts = judge(["neg", "permute", "empty_like", "rand_like"], "float32", 2, (), NumpyBackend())
    assert [status for status, _ in verdicts.values()] == ["iree", "view", "view", "noise"]


def test_results_from_the_host_are_a_surprise(monkeypatch):
    backend = NumpyBackend()

    def negate_on_host(x):
        return eager_iree.wrap(-eager_iree.unwrap(x), backend) if type(x) is not torch.Tensor else -x

    monkeypatch.setattr(ENTRIES["neg"], "op", negate_on_host)
    verdict = judge(["neg"], "float32", 2, (), backend)["neg"]
    assert verdict[0] == "host" and surprise("neg", "float32", *verdict)


def test_the_upstream_column_tells_causes_apart():
    expected = {"softmax": "iree", "linalg.inv": "fallback", "log10": "uncompiled", "nn.functional.softshrink": "wrong"}
    verdicts = judge([*expected, "signbit"], "upstream", 2, (), device_for("upstream", "cpu"))
    assert {name: verdicts[name][0] for name in expected} == expected
    assert verdicts["signbit"] == ("iree", "decomposed: aten.signbit.default")


def test_table_names_only_entries():
    assert {item.partition("@")[0] for item in REASONS} <= set(ENTRIES)


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x * 1.0001, lambda x: x.double(), lambda x: x.t().contiguous().t(), lambda x: x[:1], lambda x: x / 0],
)
def test_comparison_sees_a_spoiled_result(spoil):
    x = torch.randn(3, 4) * 10

    def differs(result):
        return difference(ENTRIES["sum"], snapshot(result), snapshot(x), x, lambda: snapshot(x.double()))

    assert differs(spoil(x)) and not differs(x.clone())


def test_listed_fallback_that_runs_on_iree_is_a_surprise():
    assert surprise("linalg.svd", "float32", "iree", "") and surprise("add", "float32", "fallback", "")
    assert not surprise("linalg.svd", "float32", "fallback", "")
