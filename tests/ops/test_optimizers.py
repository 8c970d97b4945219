import pytest
import torch

from ..support import assert_matches_eager


@pytest.mark.parametrize("form", ["fused", "foreach"])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
        (torch.optim.AdamW, {"maximize": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.Adagrad, {"lr_decay": 0.1}),
    ],
)
def test_steps_follow_eager(optimizer, options, form):
    def run(*params):
        steps = optimizer(params, lr=0.1, **options, **{form: True})
        for _ in range(3):
            for param in params:
                param.grad = param * param - 1
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            steps.step()
        return params

    assert_matches_eager(run, torch.randn(5, 7), torch.randn(9))
