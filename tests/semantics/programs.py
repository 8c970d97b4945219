"""Random programs over shared storage, as lines of Python, and their comparison with eager PyTorch.

Tensors named ``t*`` hold small whole numbers, on which every op is exact whatever its order of summation,
so they must equal eager's. Those named ``r*`` hold rounded results, and are never operands.
"""

import math
import random
import warnings

import torch

import eager_iree

_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 8, 17, 33)
# Large enough for a launch to be shared between threads.
_LARGE_SIZES = (7, 300, 301)
_MAX_ELEMENTS = 200_000
# A sum of a few hundred products of such values is exact in float32.
_MAX_VALUE = 150
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError)


def _data(seed, shape, dtype, low=-4, high=5):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def run(lines, put=lambda tensor: tensor):
    """The live tensors by name, what `read` saw, and the numbers of the lines that PyTorch refused."""
    reads, refused = [], []
    scope = {"torch": torch, "data": _data, "put": put, "read": lambda tensor: reads.append(tensor.tolist())}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, line in enumerate(lines):
            try:
                exec(line, scope)
            except eager_iree.EagerIREEError:
                raise
            except _REFUSALS as error:
                refused.append((number, type(error).__name__))
    return {name: value for name, value in scope.items() if isinstance(value, torch.Tensor)}, reads, refused


def check(lines, device=None):
    """Raises AssertionError unless the program does on the device what it does in eager.

    It runs three times: ops wait in the queue while their kernels compile, then launch at once, and then are
    repeated by the native core.
    """
    expected = run(lines)
    for _ in range(3):
        _compare(run(lines, lambda tensor: eager_iree.wrap(tensor, device)), expected)


def _compare(outcome, expected_outcome):
    (actual, *events), (expected, *expected_events) = outcome, expected_outcome
    assert events[1] == expected_events[1], f"refused lines {events[1]}, but eager refused {expected_events[1]}"
    assert events[0] == expected_events[0], "a value read on the way differs"
    for name, reference in expected.items():
        tensor, exact = actual[name], {"rtol": 0, "atol": 0} if name.startswith("t") else {}
        torch.testing.assert_close(eager_iree.unwrap(tensor), reference, equal_nan=True, msg=_about(name), **exact)
        assert _layout(tensor) == _layout(reference), f"{name} has layout {_layout(tensor)}, not {_layout(reference)}"
        assert tensor._version == reference._version or name.startswith("r"), f"{name} has another version"


def _about(name):
    return lambda message: f"{name}: {message}"


def _layout(tensor):
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
    return (strides, tensor.storage_offset()) if tensor.numel() else None


def shrink(lines, fails):
    """Removes lines for as long as `fails` holds."""
    for number in reversed(range(len(lines))):
        shorter = lines[:number] + lines[number + 1 :]
        try:
            run(shorter)
        except NameError:
            continue
        if fails(shorter):
            lines = shorter
    return lines


def _overlaps_itself(tensor):
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
    return (
        tensor.numel() > 0
        and len(torch.arange(span).as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()
    )


def _same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first if n.startswith("t"))


class _Writer:
    """Proposes lines, and keeps those whose outcome eager PyTorch defines."""

    def __init__(self, seed, dtypes):
        self.random, self.dtypes = random.Random(seed), dtypes
        self.pick = self.random.choice
        self.main_dtype = self.pick(dtypes)
        self.sizes = _LARGE_SIZES if self.chance(0.1) else [self.pick(_SIZES) for _ in range(3)]
        self.lines, self.live, self.refused = [], {}, []

    def chance(self, probability):
        return self.random.random() < probability

    def name(self):
        """Recent tensors are likelier, so that ops form the chains that `fuse` joins."""
        names = [name for name in self.live if name.startswith("t")]
        return self.pick(names[-2:] if self.chance(0.55) else names)

    def fresh(self, shape, dtype=None, low=-4, high=5):
        dtype = dtype or (self.main_dtype if self.chance(0.85) else self.pick(self.dtypes))
        low, high = (0, 2) if dtype == torch.bool else (max(low, 0), high) if dtype == torch.uint8 else (low, high)
        if math.prod(shape) > _MAX_ELEMENTS:
            shape = shape[1:]
        source = f"data({self.random.randrange(1000)}, {tuple(shape)}, {dtype}, {low}, {high})"
        return f"put({source})" if self.chance(0.85) else source

    def shaped(self, shape, dtype=None):
        """An operand of this shape: part of a live tensor where one is large enough."""
        found = []
        for name, tensor in self.live.items():
            if name.startswith("t") and tensor.dim() == len(shape) and dtype in (None, tensor.dtype):
                order = self.random.sample(range(len(shape)), len(shape)) if self.chance(0.3) else range(len(shape))
                have = [tensor.shape[dim] for dim in order]
                if all(size >= wanted for size, wanted in zip(have, shape)):
                    starts = [self.random.randint(0, size - wanted) for size, wanted in zip(have, shape)]
                    window = ", ".join(f"{start}:{start + wanted}" for start, wanted in zip(starts, shape))
                    turned = name if list(order) == sorted(order) else f"{name}.permute{tuple(order)}"
                    found.append(turned if have == list(shape) else f"{turned}[{window}]")
        return self.pick(found[-3:]) if found and self.chance(0.85) else self.fresh(shape, dtype)

    def partner(self, x):
        """An operand that broadcasts to `x`."""
        if self.chance(0.7):
            return self.shaped(x.shape)
        return self.shaped([1 if self.chance(0.4) else size for size in x.shape[self.random.randint(0, x.dim()) :]])

    def number(self):
        return self.pick((0, 1, 2, 3, -1, -2, 2.0, -1.0, True))

    def dim(self, x):
        return self.random.randrange(-x.dim(), x.dim()) if x.dim() else 0

    def index(self, x, dim):
        size = x.shape[dim] if x.dim() else 1
        return self.fresh([self.random.randint(1, 4)], torch.int64, 0, max(size, 1) + self.chance(0.1))

    def view(self, a, x):
        dim, other = self.dim(x), self.dim(x)
        size = x.shape[dim] if x.dim() else 1
        start = self.random.randint(0, max(size - 1, 0))
        length = self.random.randint(0 if self.chance(0.1) else min(1, size - start), size - start)
        strides = [self.random.randint(0, 4) for _ in range(2)]
        return self.pick(
            (
                f"{a}.transpose({dim}, {other})",
                f"{a}.permute({self.random.sample(range(x.dim()), x.dim())})",
                f"{a}.narrow({dim}, {start}, {length})",
                f"{a}.select({dim}, {start})",
                f"{a}[..., {self.pick((0, 1))}::{self.pick((2, 3))}]",
                f"{a}[{self.pick(('1:', ':-1', '::2'))}]",
                f"{a}.unsqueeze({dim})",
                f"{a}.squeeze()",
                f"{a}.reshape(-1)",
                f"{a}.reshape({self.pick(self.sizes)}, -1)",
                f"{a}.unsqueeze({dim}).movedim({dim}, 0).expand({[self.pick((2, 3)), *x.shape]})",
                f"{a}.diagonal({self.pick((-1, 0, 1))}, {dim}, {other})",
                f"{a}.unfold({dim}, {max(length, 1)}, {self.pick((1, 2))})",
                f"{a}.chunk(2, {dim})[-1]",
                f"{a}.as_strided((2, 3), {strides})",
                f"{a}.detach()",
            )
        )

    def arithmetic(self, a, x):
        b, c, k, dim = self.partner(x), self.partner(x), self.number(), self.dim(x)
        return self.pick(
            (
                f"{a} {self.pick('+-*')} {b}",
                f"{b} {self.pick('+-*')} {a}",
                f"{a} {self.pick('+-*')} {k}",
                f"{k} - {a}",
                f"{a} {self.pick(('%', '//'))} {self.pick((2, 3, -3))}",
                f"torch.add({a}, {b}, alpha={self.pick((2, -1))})",
                f"torch.{self.pick(('maximum', 'minimum'))}({a}, {b})",
                # As methods, since Python would mirror `plain < wrapped`, and the strides with it.
                f"torch.where({a}.{self.pick(('lt', 'ge', 'eq'))}({b}), {a}, {c})",
                f"{a}.{self.pick(('neg', 'abs', 'relu', 'clone', 'contiguous', 'sign'))}()",
                f"{a}.clamp(-2, 3)",
                f"{a}.long().to({self.pick(self.dtypes)})",
                f"torch.cat([{a}, {self.shaped(x.shape)}], {dim})",
                f"torch.stack([{self.shaped(x.shape)}, {a}], {dim})",
                f"{a}.flip({dim})",
                f"{a}.index_select({dim}, {self.index(x, dim)})",
                f"torch.{self.pick(('zeros', 'ones'))}_like({a})",
            )
        )

    def reduction(self, a, x):
        dim, keep = self.dim(x), self.chance(0.5)
        return self.pick(
            (
                f"{a}.{self.pick(('sum', 'sum', 'amax', 'amin', 'argmax'))}({dim}, keepdim={keep})",
                f"{a} - {a}.{self.pick(('sum', 'amax'))}({dim}, keepdim=True)",
                f"{a}.{self.pick(('sum', 'max'))}()",
                f"{a}.cumsum({dim})",
            )
        )

    def product(self, a, x):
        columns = self.pick(self.sizes)
        b = self.shaped([*x.shape[-1:], columns], x.dtype)
        weight = self.shaped([columns, *x.shape[-1:]], x.dtype)
        # PyTorch adds the bias in place only for plain tensors, so the result itself starts at another version.
        linear = f"torch.nn.functional.linear({a}, {weight}, {self.shaped([columns], x.dtype)}).clone()"
        return self.pick((f"{a} @ {b}", f"{a} @ {a}.mT", linear))

    def rounded(self, a, x):
        a, dim = a if x.dtype in (torch.float32, torch.float64) else f"{a}.float()", self.dim(x)
        normalized = f"torch.nn.functional.layer_norm({a}, {list(x.shape[-1:])}, eps=1.0)"
        return self.pick((f"{a}.softmax({dim})", f"{a}.mean({dim})", f"({a} / 7).tanh()", normalized))

    def write(self, a, x):
        """A line with places for its operands, and those operands."""
        b, c, k, dim = self.partner(x), self.partner(x), self.number(), self.dim(x)
        choices = [
            (f"{a}.{self.pick(('add_', 'sub_', 'mul_'))}({{}})", b),
            (f"{a}.{self.pick(('add_', 'mul_', 'fill_'))}({k})",),
            (f"{a}.{self.pick(('zero_', 'neg_', 'relu_'))}()",),
            (f"{a}.clamp_(-3, 2)",),
            (f"{a}.copy_({{}})", self.shaped(x.shape, x.dtype) if self.chance(0.7) else f"{b}.long()"),
            (f"{a}.addcmul_({{}}, {{}}, value=2)", b, c),
            (f"{a}.masked_fill_({{}} > 0, 3)", b),
            (f"{a}.index_fill_({dim}, {self.index(x, dim)}, 2)",),
            (f"{a}[{self.index(x, 0)}] += 1",),
            (f"torch.{self.pick(('add', 'mul', 'maximum'))}({{}}, {{}}, out={a})", self.shaped(x.shape), c),
            (f"torch.sum({{}}, 0, out={a})", self.shaped([self.pick(self.sizes), *x.shape], x.dtype)),
            (f"{a}.{self.pick((f'unsqueeze_({dim})', f'transpose_({dim}, 0)'))}",),
        ]
        if x.dim() == 2:
            inner = self.pick(self.sizes)
            factors = self.shaped([x.shape[0], inner], x.dtype), self.shaped([inner, x.shape[1]], x.dtype)
            choices += [(f"torch.mm({{}}, {{}}, out={a})", *factors), (f"{a}.addmm_({{}}, {{}})", *factors)]
        return self.pick(choices)

    def propose(self):
        """A line; and for a write, the same with copied operands, and its target."""
        new = len(self.lines)
        if sum(name.startswith("t") for name in self.live) < 2 or self.chance(0.04):
            shape = [self.pick(self.sizes) for _ in range(self.pick((1, 2, 2, 2, 3)))]
            return f"t{new} = {self.fresh(shape)}", None, None
        a = self.name()
        kinds = (self.view, self.arithmetic, self.reduction, self.product, self.rounded, self.write, "del", "read")
        (kind,) = self.random.choices(kinds, (20, 26, 8, 7, 3, 24, 14, 1))
        if isinstance(kind, str):
            return f"del {a}" if kind == "del" else f"read({a})", None, None
        if kind == self.write:
            line, *operands = self.write(a, self.live[a])
            return line.format(*operands), line.format(*(f"{x}.clone()" for x in operands)), self.live[a]
        return f"{'r' if kind == self.rounded else 't'}{new} = {kind(a, self.live[a])}", None, None

    def extend(self):
        line, unaliased, target = self.propose()
        live, _, refused = run([*self.lines, line])
        if refused != self.refused:
            keep = self.chance(0.15) and _same(live, self.live)
        elif target is not None and (_overlaps_itself(target) or not _same(live, run([*self.lines, unaliased])[0])):
            keep = False  # PyTorch accepts some overlaps whose result depends on the order of its loop.
        else:
            exact = [tensor for name, tensor in live.items() if name.startswith("t") and tensor.numel()]
            keep = all(x.dim() <= 5 and math.prod(x.shape) <= _MAX_ELEMENTS for x in live.values())
            keep = keep and all(x.double().abs().max() <= _MAX_VALUE for x in exact)
        if keep:
            self.lines.append(line)
            self.live, self.refused = live, refused


def generate(seed, dtypes=(torch.float32,), length=30):
    writer = _Writer(seed, list(dtypes))
    while len(writer.lines) < length:
        writer.extend()
    return writer.lines
