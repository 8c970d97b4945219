"""Transfers, ordering, and moves between devices."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import eager_iree
from eager_iree import unwrap, wrap
from eager_iree.backends.drivers import open_driver


@pytest.mark.parametrize("length", [0, 1, 7, 4097, (16 << 20) + 3])
def test_bytes_make_the_round_trip(gpu, length):
    x = torch.randint(256, (length,), dtype=torch.uint8)
    y = wrap(x, gpu)
    assert torch.equal(unwrap(y), x)
    assert torch.equal(unwrap(y[3:]), x[3:])


def test_elem_is_a_device_array(gpu):
    x = torch.arange(6.0).reshape(2, 3)
    assert np.array_equal((wrap(x, gpu) + 1).elem.to_host(), x.numpy() + 1)


def test_the_host_waits_only_to_read(gpu):
    stream, x = open_driver(gpu).stream, wrap(torch.zeros(100), gpu)
    unwrap(x + 1)
    waits, submissions = stream.waits, stream.submissions
    for _ in range(200):
        x = x + 1
    assert stream.waits == waits and 1 <= stream.submissions - submissions <= 4
    assert torch.equal(unwrap(x), torch.full((100,), 200.0))
    assert stream.waits == waits + 1


def test_barriers_stand_only_between_launches_that_depend_on_each_other(gpu):
    stream, tensors = open_driver(gpu).stream, wrap([torch.zeros(100) for _ in range(8)], gpu)

    def barriers(targets):
        eager_iree.synchronize()
        before = stream.barriers
        for x in targets:
            x.add_(1)
        eager_iree.synchronize()
        return stream.barriers - before

    # The first barrier follows the upload of the launches' scalars.
    assert [barriers(tensors), barriers(tensors[:1] * 8), barriers(sorted(tensors * 3, key=id))] == [1, 8, 3]
    assert [x[0].item() for x in tensors] == [12] + [4] * 7


def test_an_upload_does_not_overtake_the_last_use_of_its_block(gpu):
    total = wrap(torch.zeros(20_000), gpu)
    for i in range(1200):
        total += wrap(torch.full((20_000,), float(i)), gpu)
    assert torch.equal(unwrap(total), torch.full((20_000,), float(sum(range(1200)))))


def test_queued_launches_keep_their_own_scalars(gpu):
    x = wrap(torch.ones(5), gpu)
    results = [x * float(i) for i in range(300)]
    assert [result[0].item() for result in results] == list(range(300))


def test_blocks_that_were_freed_in_a_cycle_can_be_used_again(gpu):
    cycle = [wrap(torch.ones(777), gpu)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert (wrap(torch.ones(777), gpu) + 1)[0].item() == 2


def test_threads_share_a_device(gpu):
    def count(step):
        x = wrap(torch.zeros(50), gpu)
        for _ in range(100):
            x = x + step
            x[0].item()
        return x[-1].item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, [1, 2, 3, 4])) == [100, 200, 300, 400]


def test_a_storage_as_large_as_an_embedding_table(gpu):
    table = torch.zeros(40_000, 1000)
    table[-1] = torch.arange(1000)
    assert torch.equal(unwrap(wrap(table, gpu)[-1] + 1), table[-1] + 1)


def test_an_allocation_beyond_the_device_raises_and_leaves_it_working(gpu):
    x = wrap(torch.ones(1), gpu)
    with pytest.raises(torch.OutOfMemoryError, match=gpu):
        unwrap(x.new_empty(1 << 40))
    assert (x + 1).item() == 2


def test_gradients_flow_through_moves_between_devices(gpu):
    x = wrap(torch.arange(4.0), "cpu").requires_grad_()
    y = wrap(x * 2, gpu)
    assert y.backend.device == gpu
    wrap(y * y, "cpu").sum().backward()
    assert x.grad.backend.device == "cpu" and x.grad.tolist() == [0, 8, 16, 24]


def test_an_op_on_two_devices_names_both(gpu):
    with pytest.raises(eager_iree.EagerIREEError, match=f"'cpu'.*'{gpu}'"):
        wrap(torch.ones(2), "cpu") + wrap(torch.ones(2), gpu)


def test_index_zero_is_the_device_without_an_index(gpu):
    assert wrap(torch.ones(1), f"{gpu}:0").backend is wrap(torch.ones(1), gpu).backend


def test_a_missing_index_lists_the_devices(gpu):
    with pytest.raises(eager_iree.DeviceUnavailableError, match=f"no device {gpu}:99.*{gpu}:0"):
        wrap(torch.ones(1), f"{gpu}:99")


@pytest.mark.parametrize("name", ["tpu", "vulkan:", "cuda:x", "vulkan:-1", ""])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(eager_iree.DeviceUnavailableError, match="cpu, vulkan, cuda, gpu"):
        wrap(torch.ones(1), name)
