"""A backend with the five methods and nothing else. It interprets each kernel's spec with NumPy."""

import math

import numpy as np

from eager_iree import TensorMetaData, TorchMLIREagerBackend
from eager_iree.backends import host_views

_ALIASES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "round": "rint"}
_ALIASES |= {"lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "shl": "left_shift"}
_ALIASES |= {"shr": "right_shift", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_FUNCTIONS = {
    "cast": lambda x: x,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "sum": lambda x: x.sum(1, keepdims=True),
    "prod": lambda x: x.prod(1, keepdims=True),
    "max": lambda x: x.max(1, keepdims=True),
    "min": lambda x: x.min(1, keepdims=True),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.cumprod(1),
}


def _evaluate(node, operand, args):
    if node.op == "const":
        return node.attr[0] == "True" if node.dtype == "i1" else host_views.element_type(node.dtype).type(node.attr[0])
    if operand is not None:
        return operand[args[0]] if node.op == "take" else operand
    return (_FUNCTIONS.get(node.op) or getattr(np, _ALIASES.get(node.op, node.op)))(*args)


class NumpyBackend(TorchMLIREagerBackend):
    def compile(self, imported_module):
        spec = imported_module.spec

        @np.errstate(all="ignore")
        def kernel(*arguments):
            # It writes to copies, as the contract allows, so the core must take up what is returned.
            launch = host_views.HostLaunch(spec, [np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments])
            operands, values = launch.operands(), []
            for number, node in enumerate(spec.nodes):
                value = _evaluate(node, operands.get(number), [values[arg] for arg in node.args])
                values.append(np.asarray(value).astype(host_views.element_type(node.dtype)))
            return launch.store([values[number] for number in spec.results])

        return kernel

    def get_torch_metadata(self, tensor, kwargs):
        return TensorMetaData(size=tensor.shape, dtype=host_views.torch_dtype(tensor), **kwargs)

    def transfer_from_torch_to_device(self, tensor):
        return host_views.from_torch(tensor)

    def transfer_from_device_to_torch(self, tensor):
        return host_views.to_torch(tensor)

    def copy_into(self, dst, src):
        dst[...] = src
