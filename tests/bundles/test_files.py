"""The format, and which bundles a device takes."""

import hashlib
import io
import json
import platform
import zipfile
from pathlib import Path

import pytest

import eager_iree
from eager_iree.compiler import bundle, bundled, fitness, installed
from eager_iree.compiler.bundle import Bundle, BundledKernel, Section
from eager_iree.compiler.key import generator_digest
from eager_iree.core.target import cpu_target, gpu_target
from eager_iree.tools.whole.targets import named_target


def section(name, features=(), machine=None):
    kernels = {"digest": BundledKernel(b"code", "k1", "aten.neg.default")}
    return Section(name, bundled.target_record(named_target(name)), machine or platform.machine(), [*features], kernels)


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """Writes a bundle, and names it in the environment."""

    def write(*sections, **changes):
        current = Bundle(eager_iree.__version__, generator_digest(), installed.version("iree-base-runtime"), sections)
        bundle.write(tmp_path / "a.bundle", current._replace(**changes))
        monkeypatch.setenv("EAGER_IREE_BUNDLES", str(tmp_path / "a.bundle"))
        return tmp_path / "a.bundle"

    return write


def open_cpu():
    return eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")


def test_format_1_opens_for_ever(monkeypatch, no_compilers):
    """The file is never to be written again: it stands for those that users have."""
    path = Path(__file__).with_name("format_1.bundle")
    found = bundle.read(path)
    assert (found.release, found.iree, [s.name for s in found.sections]) == ("0.1.0", "3.14.0", ["cuda:sm_90"])
    assert list(found.sections[0].kernels.values()) == [BundledKernel(b"code", "k1", "aten.neg.default")]
    monkeypatch.setenv("EAGER_IREE_BUNDLES", str(path))
    with pytest.raises(eager_iree.EagerIREEError, match=r"eager_iree 0\.1\.0 made it.* Record it again"):
        open_cpu()


def test_any_damage_is_refused(listed):
    path = listed(section("cpu:generic"))
    data = path.read_bytes()
    assert bundle.read(path).sections[0].kernels["digest"].module == b"code"
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    for damaged in [*flipped, b"", data[:10], data[:50], data[:-1], data + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(eager_iree.EagerIREEError, match=r"a\.bundle is refused: .*damaged"):
            bundle.read(path)


@pytest.mark.parametrize(
    ("manifest", "reason"),
    [({"format": 2, "release": "9.0"}, "9.0 wrote it in format 2"), ({"format": 1}, "malformed"), ([], "malformed")],
)
def test_an_intact_file_that_cannot_be_read(manifest, reason, tmp_path):
    payload = io.BytesIO()
    with zipfile.ZipFile(payload, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
    checksum = hashlib.sha256(payload.getvalue()).hexdigest().encode()
    (tmp_path / "file").write_bytes(b"eager_iree bundle\n" + checksum + b"\n" + payload.getvalue())
    with pytest.raises(eager_iree.EagerIREEError, match=reason):
        bundle.read(tmp_path / "file")


@pytest.mark.parametrize("name", ["missing", ""])
def test_an_unreadable_file_is_refused_even_with_the_compilers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGER_IREE_BUNDLES", str(tmp_path / name))
    with pytest.raises(eager_iree.EagerIREEError, match="cannot be read"):
        open_cpu()


MISMATCHES = {
    "kernels": (section("cpu:generic"), {"generator": "other", "release": "0.0.1"}, "0.0.1 made it"),
    "iree": (section("cpu:generic"), {"iree": "3.1.0"}, "IREE 3.1.0 compiled it"),
    "device": (section("cuda:sm_90"), {}, "has cuda:sm_90, but it is for a cuda device. Record one with --target cpu"),
    "machine": (section("cpu:generic", machine="riscv64"), {}, "it is for riscv64 processors"),
    "features": (section("cpu:generic", ["warp-drive"]), {}, "this processor lacks warp-drive"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_is_an_error_without_the_compilers(case, listed, no_compilers):
    found, changes, reason = MISMATCHES[case]
    listed(found, **changes)
    with pytest.raises(eager_iree.EagerIREEError, match=reason):
        open_cpu()


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_is_a_warning_with_them(case, listed):
    found, changes, reason = MISMATCHES[case]
    listed(found, **changes)
    with pytest.warns(UserWarning, match=reason):
        open_cpu()
    assert bundled.fits(cpu_target()) == []


def test_the_most_capable_target_that_fits_comes_first(listed):
    listed(*map(section, ["cuda:sm_60", "cuda:sm_90", "cuda:sm_80", "vulkan", "vulkan:nvidia"]))

    def names(device):
        return [fit.section.name for fit in bundled.fits(named_target(device))]

    assert names("cuda:sm_86") == ["cuda:sm_80", "cuda:sm_60"]
    assert names("vulkan:nvidia") == ["vulkan:nvidia", "vulkan"]
    assert names("vulkan:nvidia,without=f64") == names("vulkan:nvidia,shared_bytes=32768") == ["vulkan"]


def test_launches_keep_to_the_devices_own_limits(listed):
    listed(section("vulkan"))
    gpu = named_target("vulkan:nvidia,loop_limit=65535").gpu
    (fit,) = bundled.fits(gpu_target("vulkan", gpu))
    assert (fit.target.gpu.loop_limit, fit.target.gpu.without) == (65535, ("f64",))


@pytest.mark.parametrize("name", ["cuda:sm_80", "vulkan", "vulkan:nvidia", "vulkan:special_floats=32,without=i8"])
def test_the_advised_name_is_the_devices_target(name):
    assert named_target(bundled.name_for(named_target(name))) == named_target(name)


def test_code_for_other_flags_does_not_fit():
    host = cpu_target()
    flagged = host._replace(flags=(*host.flags, "--iree-opt-level=O2"))
    assert fitness.misfit(host, platform.machine(), [], host) is None
    assert "--iree-opt-level=O2" in fitness.misfit(flagged, platform.machine(), [], host)
    assert "haswell" in fitness.misfit(host, platform.machine(), [], cpu_target("haswell"))


def test_linux_reports_every_feature_that_llvm_finds_here():
    """Or a bundle would be refused on another machine of the same kind."""
    from eager_iree.tools.bundle import _processor

    machine, _, features = _processor(cpu_target())
    assert features and fitness.lacking_features(machine, features) == []


def test_the_upstream_lowering_says_what_it_needs(no_compilers):
    with pytest.raises(eager_iree.EagerIREEError, match="upstream lowering needs torch-mlir"):
        eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu", lowering="upstream")
