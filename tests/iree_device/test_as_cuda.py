"""`run --as-cuda`."""

from pathlib import Path

from tests.support import run_python


def test_a_script_for_cuda(device, tmp_path):
    argv = ["run", "--as-cuda", "--strict", str(Path(__file__).with_name("cuda_script.py")), str(tmp_path)]
    done = run_python(f"from eager_iree.tools.cli import main; raise SystemExit(main({argv}))", check=False)
    assert done.stdout.startswith("trained on IREE cpu\na CUDA graph needs a real CUDA device"), done.stderr
    assert done.returncode == 1 and "A Triton kernel cannot run on an IREE device" in done.stderr
    assert "aten.addmm.default" in done.stderr and "fallbacks: 0" in done.stderr
