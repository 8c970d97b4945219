"""What `bundle` runs for the kit: every item in a kit.json, on a device that stands for the target."""

import json
import sys
from pathlib import Path

from .parts import outcome

# The device type changes the process for good, so its parts come last.
RECORDED = ("cases", "sweep", "models", "timings")


def main(contents: str) -> None:
    items = json.loads(Path(contents).read_text())["items"]
    for part in RECORDED:
        print(f"kit: recording {part}, {len(items[part])} items", flush=True)
        for name in items[part]:
            if (record := outcome(part, name, "cuda"))["status"] != "ok":
                print(f"kit: {name} is {record['status']} already: {record.get('note')}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
