import os
import subprocess
import sys

import pytest

from eager_iree.compiler import installed
from tests.support import ROOT


@pytest.fixture
def no_compilers(monkeypatch):
    monkeypatch.setattr(installed, "missing_compilers", lambda: "torch-mlir and iree-base-compiler")


@pytest.fixture
def deployed(tmp_path):
    """Runs Python where neither compiler can be imported, with an empty cache."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import sys\nsys.modules['torch_mlir'] = sys.modules['iree.compiler'] = None"
    )

    def run(bundles, *arguments):
        variables = {"PYTHONPATH": f"{ROOT}:{site}", "EAGER_IREE_CACHE_DIR": str(tmp_path / "cache")}
        variables |= {"EAGER_IREE_BUNDLES": str(bundles), "EAGER_IREE_STRICT": "1"}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run
