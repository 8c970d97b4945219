"""Exit, fork, and machines without a driver."""

import platform

import pytest

from tests.support import run_python


def test_fifty_runs_exit_cleanly_with_live_tensors(gpu):
    """The runs are forked before any GPU is open, to pay for imports only once. Each exits as a script does."""
    source = f"""
        import gc, os, sys, torch, eager_iree, eager_iree.runtime.gpu.discovery
        (eager_iree.wrap(torch.ones(300, 300), "cpu") + 1)[0, 0].item()
        gc.freeze()
        for run in range(50):
            if (child := os.fork()) == 0:
                x = eager_iree.wrap(torch.ones(300, 300), {gpu!r})
                live = [x + 1, x[1:], x.elem]
                live.append(live)
                if run % 2:
                    live[0][0, 0].item()
                live += [x + 1 for _ in range(run * 3)]
                sys.exit(0)
            print(os.waitpid(child, 0)[1], flush=True)
    """
    done = run_python(source, timeout=900)
    assert done.stdout.split() == ["0"] * 50
    assert "Exception ignored" not in done.stderr


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(gpu):
    source = f"""
        import os, sys, torch, eager_iree
        x = eager_iree.wrap(torch.ones(3), {gpu!r})
        (x + 1).tolist()
        pending = [x + 1 for _ in range(400)]
        if (child := os.fork()) == 0:
            for use in x.tolist, lambda: x + 1, lambda: eager_iree.wrap(torch.ones(3), {gpu!r}):
                try:
                    use()
                except eager_iree.DeviceUnavailableError as error:
                    print("spawn" in str(error))
            del pending
            print((eager_iree.wrap(torch.ones(()), "cpu") + 1).item())
            eager_iree.synchronize()
            sys.exit(0)
        print(os.waitpid(child, 0)[1], pending[-1][0].item())
    """
    assert run_python(source).stdout.split() == ["True", "True", "True", "2.0", "0", "2.0"]


def test_a_missing_driver_says_what_to_install(tmp_path):
    source = """
        import torch, eager_iree
        for name in "vulkan", "gpu":
            try:
                eager_iree.wrap(torch.ones(1), name)
            except eager_iree.DeviceUnavailableError as error:
                print(error)
    """
    nowhere = tmp_path / "none.json"
    hidden = {"VK_ICD_FILENAMES": nowhere, "VK_DRIVER_FILES": nowhere, "CUDA_VISIBLE_DEVICES": ""}
    output = run_python(source, env=hidden).stdout
    assert "Install Vulkan's loader" in output and "Install NVIDIA's driver" in output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the target is an x86 CPU")
def test_the_cpu_target_can_be_chosen():
    source = """
        import torch, eager_iree
        from eager_iree.backends.drivers import open_driver
        x = torch.randn(20, 70)
        y = eager_iree.wrap(x, "cpu")
        torch.testing.assert_close(eager_iree.unwrap(y @ y.t()), x @ x.t())
        print(*open_driver("cpu").target.flags)
    """
    output = run_python(source, env={"EAGER_IREE_CPU_TARGET": "haswell", "EAGER_IREE_STRICT": 1}).stdout
    assert "target-cpu=haswell" in output
