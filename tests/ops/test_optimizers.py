import pytest
import torch

import eager_iree
from eager_iree.dispatch.dispatcher import planner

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


@pytest.mark.parametrize(
    ("optimizer", "options", "launches"),
    [
        (torch.optim.AdamW, {"fused": True}, 1),
        (torch.optim.SGD, {"fused": True, "momentum": 0.9}, 1),
        (torch.optim.AdamW, {"foreach": True}, 8),
        (torch.optim.SGD, {"foreach": True, "momentum": 0.9}, 3),
    ],
)
def test_launches_for_each_parameter_while_the_rate_and_momentum_change(optimizer, options, launches):
    params = eager_iree.wrap([torch.randn(size) for size in (5, 6, 7)])
    for param in params:
        param.grad = param * param
    steps, programs = optimizer(params, lr=0.1, **options), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(steps, 0.1, 10)
    for _ in range(4):
        eager_iree.synchronize()
        eager_iree.reset_stats()
        steps.step()
        schedule.step()
        programs.append(sum(hasattr(plan, "lowered") for plan in planner.plans.values()))
    eager_iree.synchronize()
    assert eager_iree.stats().launches == launches * len(params)
    assert programs[1] == programs[-1]


@pytest.mark.parametrize("overflowed", [0.0, 1.0])
def test_a_fused_step_unscales_half_precision_gradients(overflowed):
    def run(param, grad, scale, found_inf):
        param.grad, steps = grad, torch.optim.Adam([param], lr=0.1, fused=True)
        steps.grad_scale, steps.found_inf = scale, found_inf
        steps.step()

    tensors = [torch.randn(9).bfloat16() for _ in range(2)]
    assert_matches_eager(run, *tensors, torch.tensor(8.0), torch.tensor(overflowed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("value", [60000.0, float("inf"), float("nan")])
def test_unscaling_finds_what_is_not_finite(value, dtype):
    def unscale(found_inf, factor, *grads):
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, factor)
        return found_inf, grads

    grads = torch.tensor([1.0, value, value]), torch.ones(0), torch.randn(5, 7).t(), torch.tensor(2.0)
    assert_matches_eager(unscale, torch.zeros(1), torch.full((1,), 0.25), *(grad.to(dtype) for grad in grads))
