"""The bundle file: compiled kernels for one or more targets.

Every format has the same envelope, so any release can tell a damaged file from one that it is too old for:

1. the line ``eager_iree bundle``;
2. a line with the SHA-256, in hexadecimal, of all that follows;
3. a ZIP archive, whose `manifest.json` is an object with a whole number `format` and the `release` that wrote it.

In format 1, the archive's other members are IREE modules, and the manifest's other fields are those of `Bundle` and
`Section`. A reader ignores fields that it does not know. A change that it must not ignore takes a new number, and
`_READERS` keeps a function for each number that was ever written.
"""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import EagerIREEError
from ..files import replace_atomically

FORMAT = 1
_MAGIC = b"eager_iree bundle\n"
_MANIFEST = "manifest.json"


class BundledKernel(NamedTuple):
    """A function of an IREE module. `op` is the op that first needed it."""

    module: bytes
    symbol: str
    op: str


class Section(NamedTuple):
    """The kernels for one target.

    Attributes:
        name: the target, as `bundle --target` takes it.
        target: the fields of its `Target`, which only a release with the bundle's `generator` can read.
        machine: for a CPU, its architecture.
        features: for a CPU, LLVM's names for the extensions that the code may use.
        kernels: by the digest of their specs.
    """

    name: str
    target: dict[str, Any]
    machine: str
    features: list[str]
    kernels: dict[str, BundledKernel]


class Bundle(NamedTuple):
    """`release` and `iree` are the versions that made it. `generator` is a digest of the code that wrote its kernels,
    which is also the code that knows how to launch them."""

    release: str
    generator: str
    iree: str
    sections: list[Section]


class BadBundle(EagerIREEError):
    """A file cannot be used as a bundle. The message says why."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"the bundle {path} is refused: {reason}")


def write(path: Path, bundle: Bundle) -> None:
    """Equal bundles give equal bytes."""
    modules: dict[bytes, str] = {}

    def record(kernel: BundledKernel) -> dict[str, str]:
        return kernel._asdict() | {"module": modules.setdefault(kernel.module, f"modules/{len(modules)}.vmfb")}

    sections = [
        section._asdict() | {"kernels": {key: record(section.kernels[key]) for key in sorted(section.kernels)}}
        for section in bundle.sections
    ]
    manifest = json.dumps({"format": FORMAT} | bundle._asdict() | {"sections": sections}, indent=1)
    payload = io.BytesIO()
    with zipfile.ZipFile(payload, "w") as archive:
        for data, name in {manifest.encode(): _MANIFEST, **modules}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    replace_atomically(path, _envelope(payload.getvalue()) + payload.getvalue(), mode=0o644)


def read(path: Path) -> Bundle:
    """Raises `BadBundle`."""
    try:
        with zipfile.ZipFile(io.BytesIO(_payload(path))) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] not in _READERS:
                made = f"eager_iree {manifest['release']} wrote it in format {manifest['format']}"
                raise BadBundle(path, f"{made}, and this release reads formats up to {FORMAT}: upgrade eager_iree")
            return _READERS[manifest["format"]](manifest, archive)
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadBundle(path, f"its contents are malformed ({error!r})") from None


def _envelope(payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(payload).hexdigest().encode() + b"\n"


def _payload(path: Path) -> bytes:
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            envelope = file.read(len(_envelope(b""))) or b""
            if not envelope.startswith(_MAGIC):
                raise BadBundle(path, "it is not a bundle, or its start is damaged")
            payload = file.read()
    except OSError as error:
        raise BadBundle(path, f"it cannot be read ({error.strerror})") from None
    if envelope != _envelope(payload):
        raise BadBundle(path, "it is damaged or cut short, since its checksum does not match. Copy it again")
    return payload


def _read_format_1(manifest: dict[str, Any], archive: zipfile.ZipFile) -> Bundle:
    modules = {name: archive.read(name) for name in archive.namelist()}

    def section(found: dict[str, Any]) -> Section:
        kernels = {
            key: BundledKernel(modules[k["module"]], k["symbol"], k["op"]) for key, k in found["kernels"].items()
        }
        return Section(found["name"], found["target"], found["machine"], found["features"], kernels)

    return Bundle(
        manifest["release"], manifest["generator"], manifest["iree"], list(map(section, manifest["sections"]))
    )


_READERS: dict[int, Callable[[dict[str, Any], zipfile.ZipFile], Bundle]] = {1: _read_format_1}
