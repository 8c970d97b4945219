"""`torch.autocast("iree")`, which casts the ops that CUDA's does, in the same ways."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..compat import torch as internals
from ..compat.torch import Op
from ..lowering.call import flatten, substitute
from .indices import TYPE, is_ours

# Gives the arguments of a call of an op after their casts.
Policy = Callable[[Op, tuple, dict[str, Any]], tuple[tuple, dict[str, Any]]]

_PRODUCTS = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv prelu
    _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention
""".split()
_OF_ONE_DTYPE = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot".split()
_ACCUMULATING = "cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum".split()


def _is_eligible(value: Any) -> bool:
    return is_ours(value) and value.is_floating_point() and value.dtype is not torch.float64


def _cast(args: tuple, kwargs: dict[str, Any], dtype: torch.dtype) -> tuple[tuple, dict[str, Any]]:
    return substitute((args, kwargs), lambda x: x.to(dtype) if _is_eligible(x) else x)


def _lower(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return _cast(args, kwargs, torch.get_autocast_dtype(TYPE))


def _float32(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return _cast(args, kwargs, torch.float32)


def _widest(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    is_low = all(x.dtype is torch.get_autocast_dtype(TYPE) for x in flatten((args, kwargs)) if _is_eligible(x))
    return (args, kwargs) if is_low else _float32(op, args, kwargs)


def _float32_unless_asked(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    given = dict(zip((argument.name for argument in internals.schema(op).arguments), args)) | kwargs
    asks = given.get("dtype") is not None or not _is_eligible(args[0])
    return args, kwargs if asks else kwargs | {"dtype": torch.float32}


def _refuse(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast: their gradients can "
        "overflow. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


_POLICIES: dict[str, Policy] = {"binary_cross_entropy": _refuse}
_POLICIES |= dict.fromkeys(_PRODUCTS, _lower) | dict.fromkeys(_OF_ONE_DTYPE, _widest)
_POLICIES |= dict.fromkeys(_ACCUMULATING, _float32_unless_asked)


def _run(op: Op, policy: Policy, *args: Any, **kwargs: Any) -> Any:
    with internals.without_device_autocast():
        args, kwargs = policy(op, args, kwargs)
        return op(*args, **kwargs)


def register(library: torch.library.Library) -> None:
    for op in internals.ops_under_cuda_autocast():
        name = internals.base_name(op)
        if "cudnn" not in name and "miopen" not in name:
            library.impl(op, functools.partial(_run, op, _POLICIES.get(name, _float32)), "AutocastPrivateUse1")


internals.hide_from_dynamo(_run)
