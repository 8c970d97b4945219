"""What real drivers would be asked. A stand-in takes a driver's place for a whole process, so each test starts one."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests import stand_ins
from tests.support import run_python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which(os.environ.get("CXX", "c++")), reason="needs Linux and a C++ compiler"
)


@pytest.fixture
def card(vulkan):
    """The variables that make llvmpipe look like a graphics card."""
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob(f"lvp_icd*{os.uname().machine}.json"))
    if not drivers or not Path("/usr/include/vulkan/vulkan.h").exists():
        pytest.skip("needs llvmpipe and Vulkan's headers")
    return stand_ins.environment("vulkan") | {"VK_ICD_FILENAMES": drivers[0], "EAGER_IREE_STRICT": 1}


def test_cuda_kernels_run():
    arguments = [str(Path(__file__).with_name("on_cuda_stand_in.py")), "-q", "-p", "no:cacheprovider"]
    source = f"import sys, pytest; sys.exit(pytest.main({arguments}))"
    run_python(source, env=stand_ins.environment("cuda"), timeout=1800)


def test_a_card_without_resizable_bar(card):
    source = """
        import warnings, pytest, torch, eager_iree
        from eager_iree import unwrap, wrap
        from eager_iree.backends.resolving import resolve

        capabilities = resolve("vulkan").capabilities
        assert (capabilities.reachable_bytes, capabilities.gpu.max_bindings) == (246 << 20, 32)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            kept = [wrap(torch.full((2 << 20,), float(i)), "vulkan") for i in range(40)]
        assert ["Resizable BAR" in str(warning.message) for warning in said] == [True]
        with eager_iree.options(fuse=True):
            assert unwrap(sum(x[-3:] for x in kept)).tolist() == [780] * 3

        x, indices = wrap((torch.ones([1] * 32), [torch.zeros(1, dtype=torch.int64) for _ in range(32)]), "vulkan")
        with pytest.raises(eager_iree.UnsupportedOpError, match="the device binds 32"):
            unwrap(x[tuple(indices)])

        # The card multiplies by the reciprocal.
        n = wrap(torch.arange(1.0, 1001.0), "vulkan")
        assert unwrap(torch.div(n, n.clone(), rounding_mode="trunc")).tolist() == [1] * 1000
    """
    run_python(source, env=card)


def test_a_portable_device_after_one_that_is_too_old(card, tmp_path):
    source = """
        import torch
        from eager_iree import unwrap, wrap
        from eager_iree.runtime.gpu.discovery import list_gpus

        assert [record["device_id"] for record in list_gpus("vulkan")] == [2]
        assert unwrap(-wrap(torch.ones(1), "vulkan")).item() == -1
    """
    twin = shutil.copy(card["VK_ICD_FILENAMES"], tmp_path)
    drivers = f"{card['VK_ICD_FILENAMES']}:{twin}"
    run_python(source, env=card | {"STAND_IN_CARD": "portable", "VK_ICD_FILENAMES": drivers})


def test_a_large_tensor_fits_after_small_ones_have_filled_the_card(card):
    source = """
        import pytest, torch, eager_iree
        from eager_iree import unwrap, wrap

        one, kept = wrap(torch.ones(1), "vulkan"), []

        def fill(count):
            with pytest.raises(torch.OutOfMemoryError):
                for _ in range(200):
                    kept.append(one.expand(count).clone())
                    eager_iree.synchronize()

        with pytest.warns(RuntimeWarning, match="smaller tensors once used") as said:
            fill(1 << 20)
            assert 60 < len(kept) <= 100
            kept.clear()
            fill(40 << 20)
        assert len(said) == 1 and [unwrap(x[-1] + 1).item() for x in kept] == [2, 2]
    """
    run_python(source, env=card | {"STAND_IN_CARD": "resizable-bar", "STAND_IN_MEMORY_MIB": 400})
