"""One of two processes under `torchrun`. It runs each case on plain and on wrapped tensors."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import eager_iree

from ..semantics.runner import check_case


def collectives(put):
    rank = dist.get_rank()

    def mine(size=4):
        return put(torch.arange(float(size))) + 10 * rank

    base, sent, gathered, joined, part, swapped = mine(8), mine(), [mine(), mine()], mine(8), mine(2), mine()
    dist.all_reduce(base[2:6], async_op=True).wait()
    dist.broadcast(sent, src=1)
    dist.all_gather(gathered, mine())
    dist.all_gather_single(joined, mine())
    dist.reduce_scatter_single(part, mine())
    dist.all_to_all_single(swapped, mine())
    scattered = mine()
    dist.scatter(scattered, [mine() * 2, mine() * 3] if rank == 0 else None)
    return (
        base,
        sent,
        gathered,
        joined,
        part,
        swapped,
        scattered,
        functional.all_reduce(mine(), "sum", dist.group.WORLD) + 1,
    )


def messages(put):
    rank = dist.get_rank()
    inbox, reply, outbox = put(torch.zeros(3)), put(torch.zeros(3)), put(torch.ones(3)) + rank
    for work in (dist.irecv(inbox, 1 - rank), dist.isend(outbox, 1 - rank)):
        work.wait()
    source = dist.recv(reply) if rank else dist.send(inbox * 2, 1)
    return inbox, reply, source


def training(put):
    torch.manual_seed(dist.get_rank())
    model = put(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(5):
        x = put(torch.randn(16, 6))
        loss = nn.functional.mse_loss(model(x), x[:, :1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, dict(model.state_dict())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for fuse in (False, True):
        with eager_iree.options(strict=True, fuse=fuse):
            for case in (collectives, messages, training):
                check_case(case)
    assert eager_iree.stats().launches > 100
    dist.destroy_process_group()
    print("This rank agrees with eager.")
