"""The export engines, ONNX Runtime and OpenVINO, in float32, at PyTorch's number of threads, with telemetry off."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from workloads import Step, Workload


@functools.lru_cache(maxsize=1)
def _exported(workload: Workload) -> tuple[tempfile.TemporaryDirectory, Path, dict]:
    """An ONNX file with static shapes, which suit both engines best, and its inputs by name."""
    assert workload.network is not None
    torch.manual_seed(0)
    module, inputs = workload.network(1)
    directory, names = tempfile.TemporaryDirectory(), [f"input{i}" for i in range(len(inputs))]
    path = Path(directory.name, "model.onnx")
    torch.onnx.export(module, inputs, path, input_names=names, verbose=False)
    return directory, path, {name: tensor.numpy() for name, tensor in zip(names, inputs)}


def onnx_runtime(workload: Workload) -> Step:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    _, path, inputs = _exported(workload)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would go on spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, inputs)[0])


def openvino(workload: Workload) -> Step:
    # Importing it sends an event, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    _, path, inputs = _exported(workload)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer(inputs, share_inputs=True)[0])


ENGINES: dict[str, Callable[[Workload], Step]] = {"onnxruntime": onnx_runtime, "openvino": openvino}
