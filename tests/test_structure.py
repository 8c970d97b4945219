"""Imports point one way, and private names of other packages are used in one place."""

import ast
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "eager_iree"
# Each imports only from itself and from those before it.
LAYERS = """
    version errors files locks config counters compat interrupts core native graph ops lowering runtime kernels compiler
    backends dispatch control accelerator tensor tools bench __main__ __init__
""".split()
SOURCES = sorted(PACKAGE.rglob("*.py"))
_FOREIGN = ("torch", "torch_mlir", "iree", "rt", "dist", "fx")


def layer_of(parts):
    return LAYERS.index(parts[0].removesuffix(".py"))


def imported_modules(path, tree):
    folder = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*folder[: len(folder) - node.level + 1], *filter(None, (node.module or "").split("."))]
            yield from ([*base, alias.name] for alias in node.names)


def backward_imports(path, source):
    own = layer_of(path.relative_to(PACKAGE).parts)
    return [".".join(parts) for parts in imported_modules(path, ast.parse(source)) if layer_of(parts) > own]


def private_names(source):
    """ATen's own ops may start with an underscore: they are what the dispatcher is given."""
    dotted = [ast.unparse(node) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            dotted += [".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names]
    foreign = (name for name in dotted if name.split(".")[0] in _FOREIGN and not name.startswith("torch.ops."))
    return sorted({name for name in foreign if re.search(r"\._(?!_)", name)})


def test_imports_point_one_way():
    found = {str(path): names for path in SOURCES if (names := backward_imports(path, path.read_text()))}
    assert found == {}


def test_only_compat_uses_private_names():
    outside = [path for path in SOURCES if path.parent.name != "compat"]
    assert {str(path): names for path in outside if (names := private_names(path.read_text()))} == {}


@pytest.mark.parametrize("source", ["torch._C.anything()", "from torch._ops import Op", "import iree.runtime._binding"])
def test_a_private_name_is_seen(source):
    assert private_names(source)


def test_a_backward_import_is_seen():
    assert backward_imports(PACKAGE / "runtime" / "x.py", "from ..compiler import pool") == ["compiler.pool"]
