import pytest
import torch
from torch import nn

import eager_iree
from tests.support import assert_matches_eager

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.mark.parametrize(("left", "right"), [((12, 8), (3, 8, 4)), ((4, 12), (12, 8)), ((3, 4, 8), (8, 12))])
def test_grouped_products(left, right):
    offsets = torch.tensor([4, 4, 12], dtype=torch.int32)
    assert_matches_eager(torch._grouped_mm, torch.randn(left), torch.randn(right), offsets)


def _encoder_call():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    padding = torch.arange(7) >= torch.tensor([[6], [2], [5]])
    x = torch.randn(3, 7, 16).masked_fill(padding.unsqueeze(-1), float("nan"))
    return torch.no_grad()(lambda encoder, x, padding: encoder(x, src_key_padding_mask=padding)), encoder, x, padding


def test_an_encoder_with_a_padding_mask_stays_on_the_device(fuse):
    assert_matches_eager(*_encoder_call())


def test_with_a_hook_its_layers_still_see_the_padding():
    call = _encoder_call()
    call[1].layers[1].register_forward_hook(lambda *_: None)
    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning):
        assert_matches_eager(*call)
