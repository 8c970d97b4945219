"""The files that a run writes. They are checked before it starts, so that no measurement is lost to a typo."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import EagerIREEError
from . import chart, results


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EagerIREEError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Leaves the path as it was."""
    with _writing(path):
        if not path.absolute().parent.is_dir():
            raise EagerIREEError(f"cannot write {path}: its directory does not exist")
        existed = path.exists()
        if not path.is_fifo():  # Opening a pipe waits for its reader, and closing it ends the reader's input.
            path.open("ab").close()
        if not existed:
            path.resolve().unlink()


class Outputs:
    """The targets of `--json` and `--chart`, either of which may be absent. Neither may replace `script`."""

    def __init__(self, json: Path | None, image: Path | None, script: str | None = None) -> None:
        if image is not None and not image.suffix and not os.path.isdir(image):
            image = image.with_name(f"{image.name}.png")
        taken = {os.path.realpath(script): "the script"} if script else {}
        for path in filter(None, (json, image)):
            if other := taken.get(os.path.realpath(path)):
                raise EagerIREEError(f"cannot write {path}: it is also {other}")
            taken[os.path.realpath(path)] = "the JSON file"
            check_writable(path)
        if image is not None:
            chart.check_format(image.suffix[1:])
        # The script may change the working directory.
        self._json, self._image = (path and path.absolute() for path in (json, image))

    def save(self, machine: results.Machine, rows: Sequence[results.Row]) -> None:
        if self._json is not None:
            with _writing(self._json):
                self._json.write_bytes(results.encode(machine, rows))

    def draw(self, rows: Sequence[results.Row], series: dict[str, str], title: str) -> None:
        if self._image is not None:
            with _writing(self._image):
                self._image.write_bytes(chart.draw(rows, series, title, self._image.suffix[1:]))
