"""Compares every entry of PyTorch's OpInfo database with eager.

    python -m tests.conformance                                  # float32
    python -m tests.conformance --match '^(sort|topk)$' --columns float32,int64,gradients --samples 0
    python -m tests.conformance --device vulkan --every 10
    python -m tests.conformance --columns upstream               # float32 on the upstream lowering
    python -m tests.conformance --metadata --columns float32,gradients
    python -m tests.conformance --columns all --jobs 2 --results sweep.jsonl --page docs/ops.md

`--metadata` compiles nothing. It compares only errors, dtypes, shapes and strides, on the NumPy backend, with every
form and with `--large`.

With `--results`, a second run goes on where the first stopped; add `--retry` to repeat its surprises.
The exit status is 1 if an entry is wrong, crashes, is computed on the host without a fallback being counted, or
departs from the table in `expected.py`. In the upstream column, wrong values and fallbacks are findings, not failures.
"""

import argparse
import concurrent.futures
import faulthandler
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from . import report
from .expected import surprise

COLUMNS = ("float32", "int64", "bool", "bfloat16", "float64", "complex64", "gradients", "upstream")
_FORMS, _MORE_FORMS = "strided,inplace,out,errors,channels_last", "misfits,grown"
# This many entries are launched before any result is read.
_GROUP = 16


def _parse():
    parser = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("--device", help="an IREE device (default: EAGER_IREE_DEVICE, or cpu)")
    add("--accelerator", action="store_true", help="use eager_iree.device(), not wrapped tensors")
    add("--columns", "--dtypes", default="float32", help="dtypes, 'gradients' and 'upstream', with commas; or 'all'")
    add("--match", default="", help="a regular expression to search for in entries' names")
    add("--every", type=int, default=1, help="take every Nth entry")
    add("--samples", type=int, default=4, help="samples per entry, evenly spread; 0 for all (default: 4)")
    add("--forms", help=f"besides the functional one (default: {_FORMS}); there are also {_MORE_FORMS}")
    add("--large", action="store_true", help="find results' metadata as for large operands")
    add("--metadata", action="store_true", help="leave out values, and compile nothing")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--timeout", type=int, default=900, help="seconds before a group of entries counts as hung")
    add("--results", type=Path, help="a file that keeps verdicts between runs")
    add("--retry", action="store_true", help="forget the selected entries' surprises in that file")
    add("--page", type=Path, help="write the status of every entry in that file here")
    add("--shard", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.columns = COLUMNS if options.columns == "all" else options.columns.split(",")
    if options.forms is None:
        options.forms = f"{_FORMS},{_MORE_FORMS}" if options.metadata else _FORMS
    if options.metadata and (options.device or options.page):
        parser.error("--metadata has a backend of its own, and says too little for a page")
    if min(options.jobs, options.every, options.timeout) < 1 or options.samples < 0:
        parser.error("--jobs, --every and --timeout must be positive, and --samples cannot be negative")
    return options


def _read(path):
    """The last record of each entry and column."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return {(r["name"], r["column"]): r for r in (json.loads(line) for line in lines if line.endswith("}\n"))}


def _record(options, column, verdicts):
    settings = {"device": options.device, "samples": options.samples, "forms": options.forms, "shard": options.shard}
    with options.results.open("a") as file:
        for name, (status, note) in verdicts.items():
            file.write(json.dumps({"name": name, "column": column, "status": status, "note": note} | settings) + "\n")


def _work(options):
    """Runs one shard. Entries are marked `running` first, so that a crash leaves its suspects behind."""
    from eager_iree.lowering import metadata

    from ..backends.numpy_backend import NumpyBackend
    from ..iree_device.sweep import DeviceTrial
    from .cases import ENTRIES, applies
    from .judge import Trial, device_for, judge

    faulthandler.enable()
    if options.large or options.metadata:
        metadata.SMALL = 0
    known, trial = _read(options.results), DeviceTrial if options.accelerator else Trial
    for column in options.columns:
        device = device_for(column, NumpyBackend() if options.metadata else options.device)
        names = [name for name, entry in ENTRIES.items() if applies(entry, column) and re.search(options.match, name)]
        names = names[:: options.every][options.shard :: options.jobs]
        status = {name: known.get((name, column), {}).get("status", "new") for name in names}
        new = [name for name in names if status[name] == "new"]
        groups = [[name] for name in names if status[name] in ("running", "alone")]
        for group in groups + [new[i : i + _GROUP] for i in range(0, len(new), _GROUP)]:
            _record(options, column, dict.fromkeys(group, ("running" if len(group) > 1 else "alone", "")))
            faulthandler.dump_traceback_later(options.timeout, exit=True)
            forms = options.forms.split(",")
            verdicts = judge(group, column, options.samples, forms, device, not options.metadata, trial)
            _record(options, column, verdicts)
            for name, verdict in verdicts.items():
                if text := surprise(name, column, *verdict):
                    print(text, flush=True)


def _supervise(options, shard):
    """Starts the shard's worker again after each crash."""
    command = [sys.executable, "-m", __package__, *sys.argv[1:], f"--results={options.results}", f"--shard={shard}"]
    while True:
        size = options.results.stat().st_size
        status = subprocess.run(command).returncode
        left = [r for r in _read(options.results).values() if r["shard"] == shard and r["status"] in report.UNFINISHED]
        if not status:
            return
        if not left or options.results.stat().st_size == size:
            raise SystemExit(f"the sweep's worker failed outside any entry, with exit status {status}")
        for record in left:
            if record["status"] == "alone":
                _record(options, record["column"], {record["name"]: ("crash", f"exit status {status}")})
                print(f"{record['name']} [{record['column']}] crash: exit status {status}", flush=True)


def _selected(options):
    records = _read(options.results).values()
    return [r for r in records if r["column"] in options.columns and re.search(options.match, r["name"])]


def _is_surprise(record):
    return surprise(record["name"], record["column"], record["status"], record["note"]) is not None


def main():
    options = _parse()
    if options.shard is not None:
        return _work(options)
    with tempfile.TemporaryDirectory() as directory:
        options.results = options.results or Path(directory, "results.jsonl")
        options.results.touch()
        for record in _selected(options):
            if record["status"] in report.UNFINISHED or (options.retry and _is_surprise(record)):
                _record(options, record["column"], {record["name"]: ("new", "")})
        with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda shard: _supervise(options, shard), range(options.jobs)))
        selected = _selected(options)
        print(report.summary(selected))
        if options.page:
            options.page.write_text(report.page(list(_read(options.results).values())))
    return int(not selected or any(map(_is_surprise, selected)))


if __name__ == "__main__":
    sys.exit(main())
