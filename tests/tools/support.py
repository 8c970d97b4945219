"""What the tests of the tools share."""

import os
import subprocess
import sys
import sysconfig

from torch import nn

from eager_iree import EagerModeIREELinalgOnTensorsBackend
from eager_iree.backends.base import ImportedModule
from tests.support import ROOT


def mlp():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10), nn.LogSoftmax(dim=1))


class Miscompiling(EagerModeIREELinalgOnTensorsBackend):
    """Compiles `right` as `wrong` in the kernels of one op."""

    def __init__(self, op, right, wrong, device="cpu"):
        super().__init__(device)
        self._op, self._change = op, {right: wrong}

    def compile(self, imported_module):
        spec = imported_module.spec
        if self._op in imported_module.name:
            nodes = tuple(node._replace(op=self._change.get(node.op, node.op)) for node in spec.nodes)
            imported_module = ImportedModule(spec._replace(nodes=nodes), imported_module.name)
        return super().compile(imported_module)


def run_command(*command, cwd=None, env=None):
    """Runs a program with this checkout's package and this environment's tools."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": path} | (env or {})
    command = [sys.executable if part == "python" else str(part) for part in command]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
