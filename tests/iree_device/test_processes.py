"""What takes a process of its own: registration, and several ranks."""

import pytest

from tests.support import run_python


def test_registration_is_late_and_leaves_the_cpu_working(device):
    run_python("""
        import os, torch, eager_iree

        torch.manual_seed(5)
        torch.ones(1, requires_grad=True).backward()
        eager_iree.wrap(torch.ones(1))
        assert not hasattr(torch, "iree") and torch.accelerator.current_accelerator() is None

        x = torch.ones(3, device=eager_iree.device(), requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [2, 2, 2] and torch.iree.initial_seed() == 5
        if not os.fork():
            torch.ones(1, requires_grad=True).backward()
            os._exit(0)
        assert not os.wait()[1]
    """)


@pytest.mark.parametrize(
    ("setup", "native", "message"),
    [("pass", 0, "needs the native core"), ("torch.utils.rename_privateuse1_backend('npu')", 1, "'npu' has taken it")],
)
def test_when_there_can_be_no_device(device, setup, native, message):
    source = f"import torch, eager_iree; {setup}; eager_iree.device()"
    error = run_python(source, env={"EAGER_IREE_NATIVE": native}, check=False).stderr.splitlines()[-1]
    assert "DeviceUnavailableError" in error and message in error


def test_ddp_over_gloo(device, tmp_path):
    run_python(
        f"""
        import os, torch, torch.distributed as dist, eager_iree

        rank = int(not os.fork())
        device = eager_iree.device()
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
        for step in range(3):
            model.zero_grad()
            model(torch.full((3, 4), rank + 1.0, device=device)).sum().backward()
            assert model.module.weight.grad.tolist() == [[4.5] * 4] * 4
        weights = [torch.empty(4, 4, device=device) for _ in range(2)]
        dist.all_gather(weights, model.module.weight.detach())
        assert weights[0].tolist() == weights[1].tolist() == model.module.weight.tolist()
        names = [None, None]
        dist.all_gather_object(names, rank)
        assert names == [0, 1]
        dist.barrier()
        dist.destroy_process_group()
        assert rank or not os.wait()[1]
        """,
        env={"EAGER_IREE_STRICT": 1, "GLOO_SOCKET_IFNAME": "lo"},
    )
