"""Builds the kit for a GPU machine: the package, wheels, bundles, and `run.py`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from eager_iree.compiler import installed

from .parts import PARTS
from .record import RECORDED
from .work import TIMED

_ROOT = Path(__file__).parents[1]
_TREES = ("eager_iree", "kit", "tests/semantics", "tests/conformance")
_TARGETS = ("cuda:sm_90", "vulkan:nvidia")
_PYTHON = "3.12"
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")
_MAX_MIB = 55


def _copy_sources(folder: Path) -> None:
    for tree in _TREES:
        shutil.copytree(_ROOT / tree, folder / tree, ignore=shutil.ignore_patterns("__pycache__", "*.so", "test_*"))
    (folder / "tests" / "__init__.py").touch()
    (folder / "kit" / "run.py").rename(folder / "run.py")
    shutil.copy(_ROOT / "docs" / "kit.md", folder / "README.md")


def _download_wheels(folder: Path) -> None:
    """IREE's runtime with what it needs, and the one package that PyTorch's OpInfo database imports."""
    wanted = [
        f"{name}=={installed.version(name)}" for name in ("iree-base-runtime", "ml_dtypes", "numpy", "expecttest")
    ]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={_PYTHON}", f"--dest={folder}"]
    options += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted], check=True)


def _record(folder: Path, targets: list[str]) -> None:
    """It runs the kit's own copy of the package, so that the bundle is for exactly that code."""
    command = [sys.executable, "-m", "eager_iree", "bundle", "--output=kernels.bundle", "--under=python"]
    command += [*(f"--target={target}" for target in targets), "-m", "kit.record", "kit.json"]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/kit", description=__doc__)
    parser.add_argument("folder", type=Path, help="where to build it; it must not exist")
    parser.add_argument("--target", action="append", help=f"may be repeated (default: {' and '.join(_TARGETS)})")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth item of each part")
    options = parser.parse_args()
    folder = options.folder.absolute()
    if folder.exists() or options.every < 1:
        parser.error(f"{folder} exists already" if folder.exists() else "--every must be positive")
    _copy_sources(folder)
    _download_wheels(folder / "wheels")
    items = {part: PARTS[part].names()[:: options.every] for part in RECORDED}
    small = [name for name in items["timings"] if TIMED[name].is_small]
    contents = {"python": _PYTHON, "torch": torch.__version__, "items": items, "small_timings": small}
    (folder / "kit.json").write_text(json.dumps(contents, indent=1))
    _record(folder, options.target or list(_TARGETS))
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20
    print(f"kit: {folder} has {size:.1f} MiB. Copy it to the GPU machine, and there: python{_PYTHON} run.py")
    if size >= _MAX_MIB:
        print(f"kit: that is over its limit of {_MAX_MIB} MiB", file=sys.stderr)
    return int(size >= _MAX_MIB)


if __name__ == "__main__":
    sys.exit(main())
