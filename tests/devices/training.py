"""A training step on a GPU's `iree` device, and what it may ask of the host."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eager_iree
from eager_iree.backends.drivers import open_driver

_WORDS, _WIDTH, _BATCH = 50, 16, (3, 9)


class _Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(_WORDS, _WIDTH), nn.Dropout(dropout)
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WORDS)

    def forward(self, tokens):
        x = self.dropout(self.embedding(tokens))[:, None]
        return self.head(self.norm(F.scaled_dot_product_attention(x, x, x, is_causal=True)))


def _trainer(model, device):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    def step(batch):
        tokens, labels = batch.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).view(-1, _WORDS), labels.flatten())
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    return step


def check_training_matches_the_cpu(name):
    device, model, batches = eager_iree.device(name), _Model(0.0), torch.randint(_WORDS, (3, 2, *_BATCH))
    ours, theirs = _trainer(copy.deepcopy(model).to(device), device), _trainer(model, "cpu")
    torch.testing.assert_close([ours(batch).cpu() for batch in batches], [theirs(batch) for batch in batches])


def check_a_warm_step_never_waits(name):
    device, stream, batch = eager_iree.device(name), open_driver(name).stream, torch.randint(_WORDS, (2, *_BATCH))
    step = _trainer(_Model(0.1).to(device), device)
    first, *_ = [step(batch).item() for _ in range(3)]
    eager_iree.reset_stats()
    waits, uploads, submissions = stream.waits, stream.uploads, stream.submissions
    losses = [step(batch) for _ in range(3)]
    stats = eager_iree.stats()
    assert stream.waits == waits and stats.bytes_to_host == 0 and stats.compiles == stats.disk_hits == 0
    assert stats.bytes_to_device == len(losses) * batch.nbytes
    assert stream.uploads - uploads == len(losses) + stream.submissions - submissions
    assert 0 < stream.submissions - submissions <= stats.launches // 32
    assert losses[-1].item() < first


def check_a_bad_index_raises_at_the_next_read(name):
    device, stream = eager_iree.device(name), open_driver(name).stream
    table, bad = torch.ones(_WORDS, _WIDTH, device=device), torch.tensor([3, 10**9], device=device)
    for op, use in [
        ("embedding", lambda: F.embedding(bad, table)),
        ("index_put", lambda: table.index_put_((bad,), table[:2] * 2)),
    ]:
        eager_iree.synchronize()
        waits = stream.waits
        use()
        assert stream.waits == waits
        with pytest.raises(IndexError, match=f"{op}.*out of range"):
            table.cpu()
        assert torch.equal(table.cpu(), torch.ones(_WORDS, _WIDTH))
