"""A wrapped tensor behaves as a plain one. Each case runs on both, as those of `semantics/cases.py` do."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from ..semantics.runner import check_case

CASES = []


def case(function):
    CASES.append(function)
    return function


def grid(put):
    return put(torch.arange(6.0).reshape(2, 3))


def outcome(function):
    try:
        return function()
    except (RuntimeError, TypeError, ValueError, BufferError) as error:
        return type(error).__name__


@case
def python_numbers(put):
    x, n = grid(put) + 0.5, put(torch.tensor([2, 0])) + 1
    one = x[1, 1]
    converted = float(one), int(one), bool(one), complex(one), one.item(), "abcd"[n[0]], list(range(n[1]))
    return converted, x.t().tolist(), f"{one:.3f} {n[0]:>4d} {one}", outcome(x.item), outcome(lambda: bool(x))


@case
def containers(put):
    x = grid(put) * 2
    return len(x), list(x), 4.0 in x, 5.0 in x, {x: 1}[x], list(reversed(x)), isinstance(x, torch.Tensor)


@case
def tensors_made_from_tensors(put):
    x = grid(put) + 1
    lists = [x[0, 1], x[1, 2]], [x[0, 1].long(), 7], [x[0, 0] > 0, x[0, 0] < 0]
    return [torch.tensor(items) for items in lists], torch.as_tensor(x, dtype=torch.float64), x.new_tensor([1, 2])


@case
def numpy_and_dlpack(put):
    x = (grid(put) + 1).t()[1:]
    learned = put(torch.ones(2, requires_grad=True))
    arrays = x.numpy(), np.asarray(x), np.from_dlpack(x), np.add(x, 1), learned.numpy(force=True)
    exported = torch.from_dlpack(x), torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))
    return [np.asarray(array).tolist() for array in arrays], exported, outcome(learned.numpy)


@case
def copies_keep_or_break_sharing(put):
    base = grid(put)
    base.note = ["kept"]
    deep, deep_row = copy.deepcopy((base, base[1]))
    shallow = copy.copy(base)
    deep_row.add_(10)
    shallow.mul_(2)
    return base, deep, deep.note, deep.note is base.note, outcome(lambda: copy.deepcopy(base.requires_grad_() * 2))


@case
def pickling(put):
    x = (grid(put) + 1).t()[1:]
    x.note = "kept"
    twin = pickle.loads(pickle.dumps(x))
    parameter = pickle.loads(pickle.dumps(put(nn.Linear(2, 2)).weight))
    twin.add_(1)
    return x, twin, twin.note, twin.stride(), parameter, type(parameter).__name__, parameter.requires_grad


@case
def saved_views_share_memory(put):
    base, file = grid(put) + 1, io.BytesIO()
    torch.save([base, base[1], base[:0], base.t()], file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    loaded[1].zero_()
    return base, loaded


@case
def assigning_data(put):
    parameter, other = nn.Parameter(put(torch.zeros(2))), grid(put)
    parameter.data = other
    other.add_(1)
    parameter.data.mul_(2)
    shared = parameter.detach().clone(), other.clone(), parameter._version
    parameter.data = torch.ones(4, dtype=torch.float64)
    (parameter * parameter).sum().backward()
    return shared, parameter, parameter.grad, isinstance(parameter, nn.Parameter)


@case
def resizing_and_setting(put):
    x = grid(put)
    alias = x.view(-1)
    x.resize_(3, 4)[0, 0] = 9
    window, whole = put(torch.zeros(1)), put(torch.zeros(1))
    window.set_(alias, 1, (2, 2), (2, 1)).add_(100)
    whole.set_(x.untyped_storage(), 2, (3,), (1,)).neg_()
    return alias, window, whole, whole.is_set_to(x), x.shape[0], put(torch.ones(2)).set_().shape[0]


@case
def addresses(put):
    x = grid(put) + 1
    same = x.untyped_storage().data_ptr() == x[1].untyped_storage().data_ptr()
    plain = torch.empty(0).set_(x.untyped_storage())
    return same, x[1].data_ptr() - x.data_ptr(), x.data_ptr() == (x + 1).data_ptr(), x.storage_offset(), plain


@case
def viewing_as_another_dtype(put):
    x = grid(put)
    bits = x.view(torch.int32)
    bits[0].add_(1 << 23)
    return x, bits + 0, x[1].view(torch.uint8) + 1, x.view(torch.int16)[:, 1::2].sum()


@case
def python_callbacks(put):
    x = grid(put)
    x[0].apply_(lambda value: value + 0.5)
    return x.map_(grid(put), lambda a, b: a * b)


@case
def module_to_dtype(put):
    model = put(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)))
    model[2].weight = weight = model[0].weight
    model[0](grid(put)).sum().backward()
    model.to(torch.float64).cpu()
    return model(grid(put).double()), dict(model.state_dict()), weight.grad, model[2].weight is weight


@case
def loading_state(put):
    source, first, second, plain = put(nn.Linear(3, 2)), put(nn.Linear(3, 2)), put(nn.Linear(3, 2)), nn.Linear(3, 2)
    first.load_state_dict(plain.state_dict())
    second.load_state_dict(source.state_dict(), assign=True)
    plain.load_state_dict(source.state_dict())
    return [(model(grid(put)), dict(model.state_dict())) for model in (first, second, plain)]


@case
def hooks_survive_the_move(put):
    model, seen = nn.Linear(3, 2), []
    handle = model.weight.register_hook(lambda grad: grad * 2)
    model.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    model.register_forward_hook(lambda module, args, output: output + 1)
    model.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    put(model)
    for _ in range(2):
        model(grid(put).requires_grad_()).square().sum().backward()
        handle.remove()
    return model.weight.grad, seen


@case
def checkpointing(put):
    block, results = put(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.Tanh())), []
    for reentrant in (False, True):
        x = grid(put).requires_grad_()
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        results += [x.grad, block[0].weight.grad.clone()]
    return results


@case
def versions_in_inference_mode(put):
    views = [torch.flatten, torch.t, torch.detach, lambda x: x.mT, lambda x: x.chunk(2)[1], lambda x: x.reshape(3, 2)]
    views += [lambda x: x.narrow(0, 0, 1), lambda x: x.contiguous(), lambda x: x.to(torch.float32)]
    writes = [lambda x: x.multiply_(2), lambda x: torch.subtract(x, 1, out=x), lambda x: torch._foreach_add_([x], 1)]
    results = []
    for use in [lambda x, view=view: view(x).add_(1) for view in views] + writes:
        x = grid(put)
        with torch.inference_mode():
            use(x)
        results.append((x, x._version))
    return results


@case
def inference_tensors_outside_the_mode(put):
    with torch.inference_mode():
        made = grid(put) + 1
    weight = grid(put).requires_grad_()
    kinds = made.is_inference(), made.reshape(-1).is_inference(), (made + 1).is_inference()
    return kinds, made.mT @ made, outcome(lambda: made.add_(1)), outcome(lambda: made * weight)


@case
def stale_graphs_are_refused(put):
    results = []
    for write in (lambda y: y[0].zero_(), lambda y: torch.add(y, 1, out=y), lambda y: y.copy_(torch.ones(3))):
        y = grid(put).requires_grad_().exp()
        with torch.no_grad():
            write(y)
        results.append((y._version, outcome(y.sum().backward)))
    return results


@case
def gradients_through_writes_to_views(put):
    x = grid(put).requires_grad_()
    y = x * 2
    y[:, 1:].mul_(x[:, :2])
    y.t()[0] = 5
    y.sum().backward()
    return y, x.grad


@case
def autocast(put):
    model, x = put(nn.Linear(3, 2)), grid(put)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y, product = model(x), x @ x.t()
        loss = F.mse_loss(y, torch.zeros(2, 2))
    loss.backward()
    return y, product, loss, model.weight.grad


@case
def function_transforms(put):
    model, x = put(nn.Linear(3, 2)), grid(put)

    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row).tanh().sum()

    per_sample = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(dict(model.named_parameters()), x)
    return per_sample, torch.func.jacrev(torch.sin)(x[0]), torch.func.jvp(torch.square, (x,), (x + 1,))


@case
def moving_inside_transforms(put):
    x = torch.arange(3.0)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(put(forward_ad.make_dual(x, x + 1)) * 3).tangent
        window = forward_ad.unpack_dual(forward_ad.make_dual(grid(put)[:, 1], put(x[1:])) * 3).tangent
    return window, torch.func.grad(lambda v: put(v).square().sum())(x), torch.vmap(lambda v: put(v) * 2)(x), tangent


@case
def indices_that_pytorch_reads_on_the_host(put):
    x, cuts = put(torch.arange(6.0)).requires_grad_(), put(torch.tensor([0, 2])) + 1
    parts = torch.tensor_split(x, cuts)
    parts[1].sum().backward()
    with torch.inference_mode():
        again = x.tensor_split(cuts)
    return parts, again, x.grad, torch.arange(6).tensor_split(cuts), F.one_hot(cuts)


@case
def packed_sequences(put):
    x, model = put(torch.randn(3, 2, 4)).requires_grad_(), put(nn.GRU(4, 2))
    output, _ = model(rnn.pack_padded_sequence(x, put(torch.tensor([3, 1]))))
    padded, lengths = rnn.pad_packed_sequence(output)
    padded.sum().backward()
    moved = put(rnn.pack_sequence([torch.ones(2, 4), torch.ones(1, 4)]))
    return padded, type(padded) is type(x), lengths, x.grad, model(moved)[1]


@case
def plain_tensors_on_either_side(put):
    x, plain = grid(put), torch.arange(3.0)
    results = [x + plain, plain - x, plain @ x.t(), torch.cat([plain[None], x]), plain[put(torch.tensor([2, 0]))]]
    plain.zero_()
    return results, x * torch.tensor(2.0), torch.arange(3, device=x.device) + x


@case
def plain_targets(put):
    x, canvas, out = grid(put), torch.zeros(4, 4), torch.empty(0)
    canvas[1:3, 1:].add_(x)
    canvas[0, ::2] = x[:, 2]
    torch.mul(x, 2, out=out)
    model = nn.Linear(3, 1)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return canvas, out, canvas._version, [type(t).__name__ for t in (canvas, out, model.weight)], model.weight


@case
def encoder_fast_path(put):
    layer = put(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval())
    with torch.no_grad():
        return layer(put(torch.randn(2, 3, 8)))


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_behaves_as_in_eager(function, fuse):
    check_case(function)
