"""What only a new process can show: the time to a first result, peak memory, and how both scale.

Each measurement is a child process, and the contenders take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_MODES = ("torch", "iree", "fused")
_INFERENCE = ("minilm", "resnet", "vit", "gpt2", "smollm")
_SCALED = ("minilm", "resnet", "gpt2")


def _resident(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def _child(key: str, mode: str, scale: int, runs: int) -> None:
    """Times and memory count from when torch and transformers' model code are imported. So they include
    importing eager_iree and the weights. The peak while the weights are loaded and moved is given apart."""
    import transformers
    from contenders import prepare
    from workloads import WORKLOADS

    transformers.BertModel  # noqa: B018
    baseline, start = _resident("VmRSS"), time.perf_counter()
    run = prepare(WORKLOADS[key], mode, scale=scale)
    loading = _resident("VmHWM") - baseline
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    run()
    first, warm = time.perf_counter() - start, []
    for _ in range(runs):
        start = time.perf_counter()
        run()
        warm.append(time.perf_counter() - start)
    memory = _resident("VmHWM") - baseline
    print(json.dumps({"first": first, "warm": min(warm, default=None), "memory": memory, "loading": loading}))


def _measure(key: str, mode: str, scale: int = 1, runs: int = 2, cache: str | None = None) -> dict:
    caches = {} if cache is None else {"EAGER_IREE_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    command = [sys.executable, __file__, "--child", key, mode, str(scale), str(runs)]
    done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def first_results(rounds: int) -> dict[str, float]:
    """MiniLM's first result, in seconds: from an empty cache, and then from the cache that this filled."""
    samples: dict[str, list[float]] = {}
    for number in range(rounds):
        for mode in (*_MODES, "inductor") if number == 0 else _MODES:
            with tempfile.TemporaryDirectory() as cache:
                for state in ("cold", "warm") if mode != "torch" else ("warm",):
                    samples.setdefault(f"{mode} {state}", []).append(_measure("minilm", mode, 1, 0, cache)["first"])
    return {name: statistics.median(times) for name, times in samples.items()}


def footprints() -> dict[str, dict]:
    return {
        f"{key} x{scale}": {mode: _measure(key, mode, scale) for mode in _MODES}
        for key in _INFERENCE
        for scale in ((1, 10) if key in _SCALED else (1,))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the first results; Inductor's runs once")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        _child(*args.child[:2], *map(int, args.child[2:]))
        return
    # Not at the top, since a child that runs plain PyTorch must not import the package.
    from eager_iree.bench.measure import machine
    from eager_iree.bench.outputs import check_writable
    from eager_iree.errors import EagerIREEError

    if args.rounds < 1:
        parser.error("--rounds must be positive")
    try:
        if args.json:
            check_writable(args.json)
    except EagerIREEError as error:
        parser.error(str(error))
    results = {"format": 1, "machine": machine("cpu")}
    results |= {"first_results": first_results(args.rounds), "footprints": footprints()}
    print(json.dumps(results, indent=1))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
