"""Measures one case: its first compile, a disk hit, and warm calls beside its peers."""

import contextlib
import copy
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from .. import control
from ..backends.drivers import open_driver
from ..compiler import installed
from ..config import options
from ..errors import UnsupportedOpError
from ..lowering.call import flatten, substitute
from ..tensor.moves import wrap
from .cases import Case
from .lowerings import Maker
from .results import Row
from .timing import Contender, race, time_calls

# Sums of thousands of terms differ by their order, so errors are judged against the result's size.
TOLERANCE = 1e-4


def machine(device: str) -> dict[str, Any]:
    processor = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text("utf-8", "replace").splitlines()
        processor = next(line for line in lines if line.startswith("model name")).split(": ")[1]
    driver = open_driver(device)
    packages = ("torch", "torch-mlir", "iree-base-runtime")
    return {
        "processor": f"{processor} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "device": device,
        **({"gpu": driver.description} if driver.target.is_gpu else {}),
        "versions": {package: installed.version(package) for package in packages},
    }


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    before = os.environ.get("EAGER_IREE_CACHE_DIR", "")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EAGER_IREE_CACHE_DIR"] = directory
        try:
            yield
        finally:
            os.environ["EAGER_IREE_CACHE_DIR"] = before


def relative_error(actual: Any, expected: Any) -> float:
    """The largest difference over all results, as a share of that result's largest finite value."""
    worst = 0.0
    tensors = ([x for x in flatten(side) if isinstance(x, torch.Tensor)] for side in (actual, expected))
    for ours, theirs in zip(*tensors, strict=True):
        wide = torch.complex128 if theirs.is_complex() else torch.float64
        ours, theirs = torch.empty(ours.shape, dtype=wide).copy_(ours.detach()), theirs.detach().cpu().to(wide)
        if ours.shape != theirs.shape:
            return float("inf")
        if theirs.numel():
            difference = (ours - theirs).abs().masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)
            scale = theirs.abs().nan_to_num(0, 0).max().clamp(min=1e-30)
            worst = max(worst, (difference.max() / scale).nan_to_num(float("inf")).item())
    return worst


def peer_device(device: str) -> str:
    """PyTorch's own device beside one of ours: CUDA for CUDA, and otherwise the CPU."""
    kind, colon, index = device.partition(":")
    return f"cuda{colon}{index}" if kind in ("cuda", "gpu") and torch.cuda.is_available() else "cpu"


def _moved(case: Case, arguments: tuple, move: Callable[[torch.Tensor], torch.Tensor]) -> tuple:
    return substitute(arguments, lambda x: move(x).requires_grad_(case.gradients) if isinstance(x, torch.Tensor) else x)


def _peer(function: Callable[..., Any], case: Case, arguments: tuple, device: str) -> Contender:
    moved = _moved(case, copy.deepcopy(arguments), lambda x: x.to(device))
    return Contender(lambda: function(*moved), torch.cuda.synchronize if device != "cpu" else lambda: None)


def on_device(value: torch.Tensor, backend: Any) -> torch.Tensor:
    """Unlike `wrap`, this keeps the gaps of a strided operand."""
    flat = value.as_strided((value.untyped_storage().nbytes() // value.element_size(),), (1,), 0)
    return wrap(flat, backend).as_strided(value.shape, value.stride(), value.storage_offset()).detach()


def _ours(case: Case, arguments: tuple, make: Maker) -> Contender:
    """On a backend of its own, which has no kernel in memory. Each call waits for its result."""
    backend = make()
    moved = _moved(case, arguments, lambda value: on_device(value, backend))

    def to_the_end() -> Any:
        result = case.run(*moved)
        control.synchronize()  # While the result is held: a fused op that nobody wants is never run.
        return result

    return Contender((lambda: case.run(*moved)) if case.group == "tiny" else to_the_end, control.synchronize)


def measure(
    case: Case, device: str, lowerings: Mapping[str, Maker], rounds: int, first_calls: bool, inductor: bool
) -> Row:
    """A row with an entry under ``lowerings`` for each. Times are in seconds. Chains run fused, and everything else
    op by op."""
    torch.manual_seed(0)
    arguments, fuse = case.make(), case.group == "chain"
    found: dict[str, Row] = {label: {} for label in lowerings}
    ours = {}
    with torch.set_grad_enabled(case.gradients), options(strict=True, fuse=fuse):
        for label, make in lowerings.items():
            try:
                with empty_cache() if first_calls else contextlib.nullcontext():
                    for field in ("first_compile", "disk_hit") if first_calls else ():
                        found[label][field] = time_calls(_ours(case, arguments, make))
                    contender, eager = (
                        _ours(case, arguments, make),
                        _peer(case.run, case, arguments, peer_device(device)),
                    )
                    found[label]["error"] = relative_error(contender.call(), eager.call())
                ours[label] = contender
            except UnsupportedOpError as error:
                found[label] = {"fallback": str(error).splitlines()[0]}
        peers = {"torch": _peer(case.run, case, arguments, peer_device(device))} if ours else {}
        if ours and inductor and case.group != "tiny":
            torch.compiler.reset()
            compiled = torch.compile(case.run, dynamic=False)
            peers["inductor"] = _peer(compiled, case, arguments, peer_device(device))
        timings = race(peers | {f"ours {label}": contender for label, contender in ours.items()}, rounds, 0.02)
    for label in ours:
        found[label]["iree"] = timings[f"ours {label}"]._asdict()
    row = {"name": case.name, "group": case.group} | {name: timings[name]._asdict() for name in peers}
    return row | next(iter(found.values())) | {"lowerings": found}
