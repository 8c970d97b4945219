"""The kit's parts, each a list of named items. `python -m kit.parts PART DEVICE LOG NAME...` runs some.

An item is logged as `running` before it starts, so that a crash leaves its suspect behind.
"""

import faulthandler
import functools
import json
import os
import platform
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import eager_iree
from eager_iree.backends import recording
from eager_iree.backends.drivers import open_driver
from eager_iree.compiler import bundled, installed
from tests.semantics.runner import CASES, check_case

from . import work

Record = dict[str, Any]

_SWEEP_STEP, _SWEEP_SAMPLES = 12, 3
# Of a result's norm. Sums of many terms differ by their order, and a ReLU near zero may fall on either side.
_OP_TOLERANCE, _MODEL_TOLERANCE = 1e-4, 2e-3
_FUSED = ", fused"


class Part(NamedTuple):
    """`run(name, device)` gives an item's record."""

    names: Callable[[], list[str]]
    run: Callable[[str, str], Record]


def _describe(name: str, device: str) -> Record:
    """Opening a GPU runs its self-test."""
    try:
        driver = open_driver(device)
    except eager_iree.EagerIREEError as error:
        # A software driver, say, is not the GPU that the kit was built for.
        if isinstance(error, eager_iree.DeviceUnavailableError) or "no bundle fits" in str(error):
            return {"status": "unavailable", "note": str(error)}
        raise
    return {
        "status": "ok",
        "gpu": driver.description,
        "target": driver.target.gpu and driver.target.gpu._asdict(),
        "bundled": {fit.section.name: len(fit.section.kernels) for fit in bundled.fits(driver.target)},
    }


def _machine(name: str, device: str) -> Record:
    """It builds the native core."""
    versions = {"python": platform.python_version(), "torch": torch.__version__, "eager_iree": eager_iree.__version__}
    versions |= {package: installed.version(package) for package in ("numpy", "iree-base-runtime")}
    found = {"status": "ok", "versions": versions, "missing_compilers": installed.missing_compilers()}
    return found if eager_iree.native.load() else found | {"status": "error", "note": eager_iree.native.absence}


def _case(name: str, device: str) -> Record:
    with eager_iree.options(strict=True, fuse=name.endswith(_FUSED)):
        check_case(CASES[name.removesuffix(_FUSED)], device)
    return {"status": "ok"}


def _entries() -> list[str]:
    from tests.conformance.cases import ENTRIES, applies
    from tests.conformance.expected import reason_for

    names = [name for name, entry in ENTRIES.items() if applies(entry, "float32") and not reason_for(name, "float32")]
    return names[::_SWEEP_STEP]


def _entry(name: str, device: str) -> Record:
    from tests.conformance.expected import surprise
    from tests.conformance.judge import judge

    verdict, note = judge([name], "float32", _SWEEP_SAMPLES, ("strided",), device)[name]
    return {"status": "wrong" if surprise(name, "float32", verdict, note) else "ok", "verdict": verdict, "note": note}


def _on_iree(items: dict[str, work.Work], timed: bool, name: str, device: str) -> Record:
    item = items[name]
    with eager_iree.options(strict=True, fuse=item.fuse):
        call = item.on(eager_iree.device(device))
        results = work.first_results(call)
        if recording.current() is not None:  # Only the kernels matter, and a step that is timed is not read.
            for _ in range(2):
                call()
                eager_iree.synchronize()
            return {"status": "ok"}
        timing = work.time_of(item, call, eager_iree.synchronize) if timed else {}
    error = work.relative_error(item, results)
    is_close = error <= (_MODEL_TOLERANCE if item.is_model else _OP_TOLERANCE)
    return {"status": "ok" if is_close else "wrong", "relative_error": f"{error:.1e}"} | timing


def _on_pytorch(name: str, device: str) -> Record:
    """With PyTorch's default precision, in a process that has not registered the `iree` device."""
    if device == "cuda" and not torch.cuda.is_available():
        return {"status": "unavailable", "note": "PyTorch finds no CUDA device"}
    item = work.TIMED[name]
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    return {"status": "ok"} | work.time_of(item, item.on(torch.device(device)), finish)


PARTS = {
    "machine": Part(lambda: ["machine"], _machine),
    "device": Part(lambda: ["device"], _describe),
    "cases": Part(lambda: [name + mode for name in CASES for mode in ("", _FUSED)], _case),
    "sweep": Part(_entries, _entry),
    "models": Part(lambda: list(work.SMALL_MODELS), functools.partial(_on_iree, work.SMALL_MODELS, False)),
    "timings": Part(lambda: list(work.TIMED), functools.partial(_on_iree, work.TIMED, True)),
    "pytorch": Part(lambda: list(work.TIMED), _on_pytorch),
}


def outcome(part: str, name: str, device: str) -> Record:
    eager_iree.reset_stats()
    try:
        record = PARTS[part].run(name, device)
    except AssertionError as error:
        record = {"status": "wrong", "note": str(error)}
    except Exception:  # It is the kit's finding.
        record = {"status": "error", "note": traceback.format_exc(limit=-4)}
    if "is in no bundle" in record.get("note", ""):
        record["status"] = "unbundled"
    stats = eager_iree.stats()
    return record | {"launches": stats.launches, "compiles": stats.compiles}


def main(part: str, device: str, log: str, *names: str) -> None:
    faulthandler.enable()
    with open(log, "a", buffering=1) as file:
        for name in names:
            print(json.dumps({"name": name, "status": "running"}), file=file)
            faulthandler.dump_traceback_later(float(os.environ["KIT_ITEM_SECONDS"]), exit=True)
            print(json.dumps({"name": name} | outcome(part, name, device)), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
