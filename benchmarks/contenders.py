"""The ways in which a workload is run."""

from typing import Any

import torch
from engines import ENGINES
from workloads import Step, Workload

MODES = {
    "torch": "PyTorch",
    "iree": "eager_iree, op by op",
    "fused": "eager_iree, fused",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}


def _same(value: Any) -> Any:
    return value


def prepare(workload: Workload, mode: str, device: str = "cpu", scale: int = 1) -> Step:
    """A function that runs the workload to its end, and returns its result on the host.

    PyTorch's modes on the CPU do not import eager_iree, so that their start-up is their own.
    """
    if mode in ENGINES:
        return ENGINES[mode](workload)
    torch.manual_seed(0)
    if mode in ("torch", "inductor"):
        peer = "cpu"
        if device != "cpu":
            from eager_iree.bench.measure import peer_device

            peer = peer_device(device)
        step = workload.build(lambda value: value.to(peer), torch.compile if mode == "inductor" else _same, scale)
        return lambda **settings: step(**settings).cpu()

    import eager_iree

    # Plans belong to a backend, so on one of its own no contender finds the plans of another.
    backend = eager_iree.EagerModeIREELinalgOnTensorsBackend(device)
    step = workload.build(lambda value: eager_iree.wrap(value, backend), _same, scale)

    def run(**settings: bool) -> torch.Tensor:
        with eager_iree.options(strict=True, fuse=mode == "fused"):
            return eager_iree.unwrap(step(**settings))

    return run
