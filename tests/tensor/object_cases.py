"""Uses of a tensor as an object: its memory, its class, and its place in a trace.

The format is that of `semantics/cases.py`.
"""

import copy
import ctypes
import functools
import io
import pickle
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import eager_iree
from eager_iree.tensor.state import process


def ramp(put, count=4):
    return put(torch.arange(float(count)))


def as_under_run(case):
    @functools.wraps(case)
    def run(put):
        with mock.patch.object(process, "runs_script", True):
            return case(put)

    return run


# Memory that the host shares.


@as_under_run
def case_writes_through_numpy(put):
    x = ramp(put)
    x.numpy()[1] = 10
    first = x + 1
    np.asarray(x[2:])[:] = 7
    return first, x.tolist(), x + 1


@as_under_run
def case_a_kept_array_stays_in_program_order(put):
    x, seen = ramp(put) + 1, []
    array = x.numpy()
    for step in range(4):
        before = x + 1
        array[0] = step
        x[1:].add_(1)
        seen.append((before, array.tolist(), x[0].item()))
    del array
    return seen, x + 1


@as_under_run
def case_arrays_of_views_share_with_each_other(put):
    x = ramp(put, 6).view(2, 3)
    rows, columns = x.numpy(), x.t()[1:].numpy()
    columns[0, 1] = 50
    torch.from_numpy(rows)[0].add_(1)
    return rows.tolist(), columns.strides, x, np.shares_memory(rows, columns)


@as_under_run
def case_an_array_outlives_its_tensor(put):
    array = (ramp(put) + 1).numpy()
    others = [ramp(put) + 2 for _ in range(4)]
    return others, array.tolist()


@as_under_run
def case_random_fills_and_outs_reach_an_array(put):
    x = ramp(put)
    array = x.numpy()
    x[:2].uniform_()
    torch.add(ramp(put, 2), 1, out=x[2:])
    torch._foreach_add_([x], 1)
    return array.tolist()


@as_under_run
def case_writes_through_dlpack(put):
    x = ramp(put)
    torch.from_dlpack(x)[0] = 5
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))[1] = 6
    return x + 1


def case_writes_through_an_address(put):
    x = ramp(put) + 1
    address = x[1].data_ptr()
    ctypes.c_float.from_address(address).value = 9
    return x + 1, x[1].data_ptr() == address


def case_storage_is_freed_and_regrown(put):
    x = ramp(put)
    view, saved = x[1:], x.clone()
    for _ in range(3):
        x.untyped_storage().resize_(0)
        freed = view.untyped_storage().nbytes()
        x.untyped_storage().resize_(16)
        x.copy_(saved)
    return freed, view + 1


def case_a_kept_storage_follows_resizes(put):
    x = ramp(put)
    storage = x.untyped_storage()
    storage.resize_(32)
    sizes = [storage.nbytes(), storage.resizable()]
    x.resize_(12)[4:] = 1
    return sizes, storage.nbytes(), storage.tolist(), storage.data_ptr() == x.data_ptr()


def case_kept_storage_stays_in_program_order(put):
    x = ramp(put)
    storage, results = x.untyped_storage(), []
    for byte in range(3):
        results.append(x + 1)
        storage.fill_(byte)
    storage.copy_((ramp(put) + 1).untyped_storage())
    x.add_(1)
    return results, x, storage.clone().tolist()


def case_a_plain_tensor_set_to_a_storage(put):
    x = ramp(put)
    plain = torch.empty(0).set_(x.untyped_storage())
    x.add_(1)
    plain[0] = 8
    return plain.tolist(), x + 1


def case_shared_memory(put):
    layer = put(nn.Linear(2, 2))
    before = layer.weight.is_shared()
    layer.share_memory()
    layer.weight.data.add_(1)
    return before, layer.weight.is_shared(), layer.bias.untyped_storage().is_shared(), layer.weight + 1


# C++ that reads memory.


def case_reads_inside_transforms(put):
    def scaled(a):
        return a.sum() * a.tolist()[1] * (a + 1).tolist()[0]

    x = ramp(put) + 1
    return (
        torch.func.grad(scaled)(x),
        torch.func.jvp(scaled, (x,), (x,)),
        torch.func.grad(lambda a: torch.func.grad(scaled)(a).sum() * a.sum())(x),
    )


def case_the_size_of_a_sparse_tensor(put):
    with eager_iree.options(strict=False):
        return torch.sparse_coo_tensor(put(torch.tensor([[0, 3]])), ramp(put, 2), check_invariants=True).to_dense()


def case_generator_states(put):
    state = torch.get_rng_state().clone()
    first = torch.rand(2)
    torch.set_rng_state(put(state))
    return first, torch.rand(2), torch.rand(2, generator=torch.Generator().set_state(state.clone()))


def reloaded(program):
    file = io.BytesIO()
    torch.jit.save(program, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


class Holder(nn.Module):
    def __init__(self, put):
        super().__init__()
        self.layer = put(nn.Linear(4, 2))
        self.items = [ramp(put, 2) + 1, ramp(put, 6)[4:]]

    def forward(self, x):
        return self.layer(x) + self.items[0] + self.items[1]


def case_saving_scripts(put):
    model, x = Holder(put).eval(), ramp(put)
    scripted = torch.jit.script(model)
    programs = scripted, torch.jit.trace(model, x), torch.jit.freeze(scripted), torch.jit.trace(lambda a: a + x, x + 1)
    return [reloaded(program)(torch.ones(4)) for program in programs], model(x)


def case_saving_for_mobile(put):
    from torch.jit.mobile import _load_for_lite_interpreter

    saved = torch.jit.script(Holder(put))._save_to_buffer_for_lite_interpreter()
    return _load_for_lite_interpreter(io.BytesIO(saved))(torch.ones(4))


def case_safetensors(put):
    from safetensors.torch import load, save

    return load(save({"a": ramp(put) + 1, "b": ramp(put, 6)[2:]}))


def case_scripting_an_encoder(put):
    model = put(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval())
    with torch.no_grad():
        return torch.jit.script(model)(put(torch.randn(2, 3, 8)))


def case_padding_in_an_encoder(put):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = put(nn.TransformerEncoder(layer, 1).eval()), put(torch.randn(2, 3, 8))
    with torch.no_grad():
        return [
            model(x, src_key_padding_mask=put(torch.tensor([row, [0, 0, 1]]).bool())) for row in ([0, 1, 1], [1, 0, 0])
        ]


# Other subclasses.


class Tagged(torch.Tensor):
    def doubled(self):
        return self + self


class Finer(Tagged):
    pass


class WithUnit(torch.Tensor):
    def __new__(cls, data, unit):
        made = torch.Tensor._make_subclass(cls, data, data.requires_grad)
        made.elem = unit
        return made

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            result.elem = next(x.elem for x in args if isinstance(x, cls))
        return result


class Weight(nn.Parameter):
    def __new__(cls, data, scale=1):
        return super().__new__(cls, data)

    def __init__(self, data, scale=1):
        self.scale = scale


def kinds(*tensors):
    return [(type(x).__name__, isinstance(x, Tagged), {Tagged: 1, Finer: 2}.get(type(x))) for x in tensors]


def values(*tensors):
    return [x.tolist() for x in tensors]


def case_as_subclass(put):
    x = ramp(put)
    tagged = x.as_subclass(Tagged)
    for _ in range(3):
        tagged.add_(1)
    results = tagged.doubled(), x + tagged, tagged[1:], tagged + x.as_subclass(Finer), tagged.sum(), Tagged(x)
    back = tagged.as_subclass(torch.Tensor)
    return x, kinds(*results), values(*results), isinstance(back, Tagged), back + 1, repr(tagged)


def case_subclasses_on_the_host_and_on_the_device(put):
    host = torch.from_numpy(np.ones(4, np.float32)).as_subclass(Finer)
    tagged = ramp(put).as_subclass(Tagged)
    results = host + ramp(put), ramp(put) + host, tagged + host, put(host), host.as_subclass(type(tagged))
    return kinds(*results), values(*results)


def case_gradients_through_a_subclass(put):
    x = ramp(put).requires_grad_()
    y = x.as_subclass(Tagged).doubled()
    (y * y).sum().backward()
    return values(x.grad), repr(y)


def case_a_subclass_with_its_own_functions(put):
    length = WithUnit(ramp(put), "m")
    total = (length + 1).sum()
    return total.elem, total.item(), type(length)(ramp(put), "s").elem, length.numpy().tolist()


def case_copies_of_a_subclass(put):
    tagged = ramp(put).as_subclass(Tagged)
    tagged.note = "kept"
    copies = pickle.loads(pickle.dumps(tagged)), copy.copy(tagged)
    tagged.add_(1)
    return kinds(*copies), values(*copies), [x.note for x in copies]


def case_a_subclass_of_parameter(put):
    layer = nn.Linear(4, 1)
    layer.weight = Weight(torch.ones(1, 4), 3)
    put(layer).bias = Weight(ramp(put, 1), 5)
    layer(ramp(put)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    return [(isinstance(p, Weight), p.scale, p.tolist(), isinstance(p + 1, Weight)) for p in layer.parameters()]


class Scaled(torch.Tensor):
    """Integers and a scale, as quantisation libraries keep a weight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, integers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scale.dtype)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    def __tensor_flatten__(self):
        return ["integers", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Scaled(**parts)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Scaled(args[0].integers, args[0].scale)
        return op(*(x.integers * x.scale if isinstance(x, Scaled) else x for x in args), **(kwargs or {}))


def case_a_module_with_a_quantised_weight(put):
    layer = nn.Linear(4, 2)
    layer.weight = nn.Parameter(Scaled(torch.arange(8, dtype=torch.int8).view(2, 4), torch.tensor(0.5)), False)
    x = ramp(put)[None]
    moved = type(put(layer).weight.integers) is type(x)
    return layer(x), moved, isinstance(layer.weight, nn.Parameter), x + Scaled(torch.ones(4), torch.tensor(2.0))


# Tracers.


def case_make_fx_with_a_captured_tensor(put):
    weight = ramp(put) + 1
    graph = make_fx(lambda a: a * weight + torch.ones(4) * (weight + 1))(ramp(put))
    weight.add_(1)
    return graph(ramp(put) + 1)


def case_make_fx_on_fake_tensors(put):
    weight = ramp(put) + 1
    traces = [
        make_fx(lambda a: a * weight, tracing_mode=mode, _allow_non_fake_inputs=True) for mode in ("fake", "symbolic")
    ]
    return [trace(ramp(put))(ramp(put) + 1) for trace in traces]


def case_linearize(put):
    weight = ramp(put) + 1
    output, derivative = torch.func.linearize(lambda a: (a * weight).sin(), ramp(put))
    return output, derivative(ramp(put) + 1), derivative(weight + 1)


def case_functionalize(put):
    def shifted(a):
        b = a.clone()
        b[1:].add_(1)
        return b

    return torch.func.functionalize(shifted)(ramp(put))


def case_export(put):
    model, x = Holder(put), ramp(put)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()(torch.ones(4)), model(x)


def case_control_flow(put):
    x, weight = ramp(put), ramp(put).requires_grad_()
    chosen = [torch.cond(x.sum() > limit, lambda a: a * weight, lambda a: a + weight, (x,)) for limit in (0, 9)]
    host = torch.from_numpy(np.ones(4, np.float32))
    captured = torch.cond(host.sum() > 0, lambda a: a * weight, lambda a: a + weight, (host,))
    (sum(chosen) + captured).sum().backward()
    return chosen, weight.grad, torch.while_loop(lambda a: a.sum() < 12, lambda a: (a + 1,), (x,))


def case_scan_and_map(put):
    from torch._higher_order_ops import map as mapped
    from torch._higher_order_ops import scan

    x = ramp(put, 6).view(3, 2)
    return scan(lambda total, row: (total + row, total + 1), x[0].clone(), x), mapped(lambda row: row + 1, x)


def case_flex_attention(put):
    from torch.nn.attention.flex_attention import flex_attention

    q = put(torch.randn(1, 1, 4, 16))
    return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + (i - j))


def case_compile_with_fullgraph(put):
    torch.compiler.reset()
    layer, x = put(nn.Linear(4, 2)), ramp(put)
    host = torch.from_numpy(np.ones(4, np.float32))
    functions = lambda a: a + 1, lambda a: F.relu(a + x), layer
    compiled = [torch.compile(function, fullgraph=True, backend="aot_eager") for function in functions]
    return [function(a) for a in (host, x, host) for function in compiled]
