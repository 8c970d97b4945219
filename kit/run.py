"""Tests eager_iree on this machine's GPU, times it beside PyTorch's CUDA, and writes JSON.

It imports only the standard library. Each part runs in a process of its own, so a driver's crash costs one item.
"""

import argparse
import collections
import concurrent.futures
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

Records = dict[str, dict[str, Any]]

_HERE = Path(__file__).resolve().parent
_CHECKS = ("cases", "sweep", "models")
_LATE = "out of time"


class Runner:
    """`command` takes a part, a device, a log and names, as `kit.parts` does."""

    def __init__(self, command: list[str], variables: dict[str, str], scratch: Path) -> None:
        self._command, self._variables, self._scratch = command, variables, scratch

    def run(self, part: str, device: str, names: list[str], seconds: float) -> Records:
        """A record for each name. After a crash, a new process goes on with the next item."""
        log, deadline = self._scratch / f"{part}-{device}.jsonl", time.monotonic() + seconds
        log.touch()
        records: Records = {}
        while (left := [name for name in names if name not in records]) and (
            time_left := deadline - time.monotonic()
        ) > 0:
            ending = self._attempt([part, device, str(log), *left], time_left)
            lines = [json.loads(line) for line in log.read_text().splitlines(keepends=True) if line.endswith("}\n")]
            found = {line.pop("name"): line for line in lines if line["name"] in left}
            records |= {name: ending if line["status"] == "running" else line for name, line in found.items()}
            if not found:  # It failed before its first item, and would again.
                records |= dict.fromkeys(left, ending)
        records = {name: records.get(name, {"status": _LATE}) for name in names}
        counts = collections.Counter(record["status"] for record in records.values())
        print(f"{part} on {device}: {', '.join(f'{n} {status}' for status, n in counts.items()) or 'none'}", flush=True)
        return records

    def _attempt(self, arguments: list[str], seconds: float) -> dict[str, Any]:
        """The record for an item that the process left unfinished."""
        with tempfile.TemporaryFile() as output:  # A pipe would be held open by a process's children.
            try:
                done = subprocess.run(
                    [*self._command, *arguments], env=self._variables, stdout=output, stderr=output, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                return {"status": _LATE}
            output.seek(0)
            text = output.read().decode(errors="replace")[-3000:]
            return {"status": "crash", "note": f"exit status {done.returncode}\n{text}"}


def _has_numpy_2() -> bool:
    try:
        return int(importlib.metadata.version("numpy").split(".")[0]) >= 2
    except importlib.metadata.PackageNotFoundError:
        return False


def _environment(scratch: Path, item_seconds: float) -> dict[str, str]:
    """Unpacks the wheels. The machine's own numpy is kept if it will do, since its other packages are built for it."""
    for wheel in (_HERE / "wheels").glob("*.whl"):
        if not (wheel.name.startswith("numpy-") and _has_numpy_2()):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "site")
    paths = filter(None, [str(_HERE), str(scratch / "site"), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONSAFEPATH": "1",
        "EAGER_IREE_BUNDLES": str(_HERE / "kernels.bundle"),
        "EAGER_IREE_CACHE_DIR": str(scratch / "cache"),
        "KIT_ITEM_SECONDS": str(item_seconds),
    }


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("results.json"), help="default: results.json")
    add("--devices", nargs="+", default=["cuda", "vulkan"], help="default: cuda vulkan")
    add("--seconds", type=float, default=460, help="the limit for the whole run (default: 460)")
    add("--baseline", choices=("cuda", "cpu"), default="cuda", help="PyTorch's device (default: cuda)")
    add("--small", action="store_true", help="time only the small ops and models, as a simulated GPU needs")
    return parser.parse_args()


def failures(report: dict[str, Any]) -> list[str]:
    """A device or a baseline that the machine lacks is none, unless no device ran."""
    found = [] if report["machine"]["status"] == "ok" else [f"machine: {report['machine']['status']}"]
    for device, parts in report["devices"].items():
        for part, records in parts.items():
            bad = {name: r["status"] for name, r in records.items() if r["status"] not in ("ok", "unavailable")}
            found += [f"{part} on {device}: {name}: {status}" for name, status in bad.items()]
    return found if any("cases" in parts for parts in report["devices"].values()) else [*found, "no device ran"]


def main() -> int:
    options, start = _parse(), time.monotonic()
    if not (_HERE / "kit.json").exists():
        raise SystemExit("this is the kit's source: build a kit with scripts/kit, and run its run.py")
    contents = json.loads((_HERE / "kit.json").read_text())
    if not sys.version.startswith(f"{contents['python']}."):
        raise SystemExit(f"the kit's wheels are for Python {contents['python']}, and this is {sys.version.split()[0]}")
    items, timed = contents["items"], contents["small_timings"] if options.small else contents["items"]["timings"]
    report: dict[str, Any] = {"format": 1, "recorded_with_torch": contents["torch"], "devices": {}}

    def left() -> float:
        return start + options.seconds - time.monotonic()

    def save() -> None:
        report["seconds"] = round(time.monotonic() - start, 1)
        options.output.write_text(json.dumps(report, indent=1))

    try:
        save()
    except OSError as error:
        raise SystemExit(f"cannot write {options.output}: {error.strerror}. Give --output another place") from None
    with tempfile.TemporaryDirectory(prefix="eager_iree-kit-") as scratch:
        command, variables = [sys.executable, "-m", "kit.parts"], _environment(Path(scratch), options.seconds / 8)
        # The first item builds the native core, which no other item's limit allows for.
        patient = Runner(command, variables | {"KIT_ITEM_SECONDS": str(options.seconds)}, Path(scratch))
        report |= patient.run("machine", "host", ["machine"], left())
        runner, devices = Runner(command, variables, Path(scratch)), report["devices"]
        for device in options.devices:
            devices[device] = {"device": runner.run("device", device, ["device"], left() / 8)}
        usable = [device for device, parts in devices.items() if parts["device"]["device"]["status"] == "ok"]
        save()

        checks, deadline = [(part, device) for device in usable for part in _CHECKS], time.monotonic() + left() / 2

        def check(part: str, device: str) -> None:
            devices[device][part] = runner.run(part, device, items[part], deadline - time.monotonic())

        with concurrent.futures.ThreadPoolExecutor(len(checks) or 1) as pool:
            list(pool.map(lambda arguments: check(*arguments), checks))
        save()

        # Timings have the GPU to themselves, and share the time that is left.
        baseline = runner.run("pytorch", options.baseline, timed if usable else [], left() / (2 * len(usable) + 1))
        report["pytorch"] = {"device": options.baseline, "timings": baseline}
        for number, device in enumerate(usable):
            devices[device]["timings"] = runner.run("timings", device, timed, left() / (len(usable) - number))
            for name, record in devices[device]["timings"].items():
                if "seconds" in record and "seconds" in baseline[name]:
                    record["speed_up"] = round(baseline[name]["seconds"] / record["seconds"], 4)
            save()
    report["failures"] = failures(report)
    save()
    print(*report["failures"][:20], sep="\n")
    print(f"{len(report['failures'])} failures in {report['seconds']:.0f} s; see {options.output}")
    return int(bool(report["failures"]))


if __name__ == "__main__":
    sys.exit(main())
