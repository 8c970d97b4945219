"""Calls of every rule at a model-like size, for `rules.py`.

Most are made from the op's schema. `TABLE` has the rest, and further sizes where the algorithm depends on them. Calls
of backward ops are recorded from PyTorch's autograd.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from eager_iree.ops import registry

aten = torch.ops.aten
Op = Any

TOKENS, LOGITS, FLAT = (4, 128, 768), (16, 32000), (1 << 18,)
SIGNAL, IMAGE, VOLUME = (8, 64, 1024), (4, 32, 56, 56), (2, 16, 16, 28, 28)
SPATIAL = {1: SIGNAL, 2: IMAGE, 3: VOLUME}

# Why these rules have no row.
UNTIMED = {
    "empty empty_like new_empty empty_strided new_empty_strided empty_permuted": "it only allocates",
    "conj_physical": "of a real tensor, PyTorch returns the operand",
    "_amp_update_scale_": "it updates one number",
    "_convert_weight_to_int4pack_for_cpu": "it runs once, as a model is quantised",
    "_nested_tensor_from_mask": "its result only stands for a nested tensor, within an encoder",
    "complex polar _fft_c2c _fft_r2c _fft_c2r linalg_cholesky_ex cholesky cholesky_solve _cholesky_solve_helper "
    "cholesky_inverse linalg_lu_factor_ex linalg_lu lu_unpack linalg_lu_solve _linalg_solve_ex linalg_inv_ex "
    "_linalg_det _linalg_slogdet linalg_solve_triangular triangular_solve geqrf linalg_qr ormqr "
    "linalg_householder_product linalg_matrix_exp _linalg_check_errors": "algebra.py times it",
}


# PyTorch's kernels for these refuse strided operands, or read them as if they were contiguous.
_CONTIGUOUS_ONLY = """
    _masked_softmax _weight_norm_interface _weight_norm_interface_backward nll_loss2d_backward _pdist_forward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    mkldnn_rnn_layer_backward _fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_
    _weight_int8pack_mm _weight_int4pack_mm_for_cpu
    fractional_max_pool2d_backward fractional_max_pool3d_backward adaptive_max_pool3d_backward
""".split()


class Call(NamedTuple):
    op: Op
    args: tuple
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)


class Case(NamedTuple):
    """`make` gives the op's arguments; a last one that is a dict holds those by keyword."""

    name: str
    op: Op
    make: Callable[[], tuple]


def f(*shape: int) -> Tensor:
    return torch.randn(shape or TOKENS)


def unit(*shape: int) -> Tensor:
    return torch.rand(shape or TOKENS) * 0.98 + 0.01


def ints(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape or TOKENS)


def mask(*shape: int) -> Tensor:
    return torch.rand(shape or TOKENS) < 0.3


def some(total: int, count: int) -> Tensor:
    return torch.randperm(total)[:count].clone()


def parameters(make: Callable[..., Tensor] = f) -> list[Tensor]:
    return [make(*shape) for shape in [(384, 384), (384,)] * 4]


def _out(dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """A factory reaches the device through `out=`."""
    return {"out": torch.empty(0, dtype=dtype)}


def _bytes(*shape: int) -> Tensor:
    return (ints(255, *shape) - 127).to(torch.int8)


def _float8(*shape: int) -> Tensor:
    return f(*shape).to(torch.float8_e4m3fn)


def _statistics() -> tuple:
    return f(*IMAGE), f(32), f(32), f(32), unit(32)


def _bags(mode: int, weighted: bool = False) -> tuple:
    return (
        f(20000, 128),
        ints(20000, 16384),
        torch.arange(0, 16384, 32),
        False,
        mode,
        False,
        f(16384) if weighted else None,
    )


def _unpooled(rank: int) -> tuple:
    pool = getattr(aten, f"max_pool{rank}d_with_indices")
    return *pool(f(*SPATIAL[rank]), [2] * rank), SPATIAL[rank][2:], *([[2] * 3, [0] * 3] if rank == 3 else [])


def _warp(shape: tuple[int, ...], mode: int = 0) -> tuple:
    rank = len(shape) - 2
    theta = torch.eye(rank, rank + 1) + f(shape[0], rank, rank + 1) * 0.1
    return f(*shape), aten.affine_grid_generator(theta, shape, False).contiguous(), mode, 0, False


def _ctc(as_lengths: Callable[[list[int]], Any]) -> tuple:
    return f(200, 16, 64).log_softmax(-1), ints(63, 16, 30) + 1, as_lengths([200] * 16), as_lengths([30] * 16)


def _attention_weights() -> tuple:
    return 384, 6, f(1152, 384) / 20, f(1152), f(384, 384) / 20, f(384)


def _encoder_layer() -> tuple:
    norms, hidden = [f(384) for _ in range(4)], (f(1536, 384) / 20, f(1536), f(384, 1536) / 40, f(384))
    return f(4, 128, 384), *_attention_weights(), True, False, 1e-5, *norms, *hidden


def _lstm_layer() -> tuple:
    weights = f(1024, 256) / 16, f(1024, 256) / 16, f(1024), f(1024)
    return f(32, 16, 256), *weights, f(16, 256), f(16, 256), False, [], 2, 256, 1, True, False, False, True


def _steps() -> list[Tensor]:
    return [torch.tensor(3.0) for _ in range(8)]


_ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False, "maximize": False}
_SGD = {"weight_decay": 0.1, "momentum": 0.9, "lr": 0.01, "dampening": 0.0, "nesterov": False, "maximize": False}
_ADAGRAD = {"lr": 0.01, "lr_decay": 0.0, "weight_decay": 0.1, "eps": 1e-8, "maximize": False}
_ONES, _ZEROS = [1, 1], [0, 0]

# Each key names ops, and after a colon what sets this call of them apart.
TABLE: dict[str, Callable[[], tuple]] = {
    # Elementwise
    "add.Tensor mul.Tensor: by a row": lambda: (f(), f(768)),
    "add.Tensor mul.Tensor div.Tensor: bfloat16": lambda: (f().bfloat16(), f().bfloat16()),
    "exp log sin tanh erf sigmoid: float64": lambda: (unit().double() * 4,),
    "remainder.Tensor floor_divide pow.Tensor_Tensor: int64": lambda: (ints(1000), ints(5) + 1),
    "pow.Tensor_Scalar": lambda: (unit(), 1.7),
    "pow.Scalar": lambda: (10000.0, unit()),
    "where.self": lambda: (mask(), f(), f()),
    "clamp": lambda: (f(), -0.5, 0.5),
    "round.decimals": lambda: (f(), {"decimals": 2}),
    "ldexp.Tensor": lambda: (f(), ints(8).int()),
    "polygamma": lambda: (2, unit() * 4),
    "mvlgamma": lambda: (unit() + 2, 2),
    "_prelu_kernel": lambda: (f(*IMAGE), f(1, 32, 1, 1)),
    "native_dropout": lambda: (f(), 0.1, True),
    "_to_copy": lambda: (f(), {"dtype": torch.bfloat16}),
    "elu_backward": lambda: (f(), 1.0, 1.0, 1.0, False, f()),
    "log_sigmoid_forward glu": lambda: (f(),),
    # New tensors and copies
    "zeros.out ones.out": lambda: (TOKENS, _out()),
    "full.out": lambda: (TOKENS, 0.5, _out()),
    "scalar_tensor.out": lambda: (0.5, _out()),
    "new_zeros new_ones": lambda: (f(1), TOKENS),
    "new_full": lambda: (f(1), TOKENS, 0.5),
    "arange.out": lambda: (*FLAT, _out(torch.int64)),
    "linspace.out logspace.out": lambda: (0, 1, *FLAT, _out()),
    "eye.out": lambda: (768, _out()),
    "tril_indices.out triu_indices.out": lambda: (512, 512, 0, _out(torch.int64)),
    "cat stack": lambda: ([f(), f(), f()], 1),
    "cat stack: 256 vectors": lambda: ([f(768) for _ in range(256)], 0),
    "cat stack: 64 columns": lambda: ([f(256, 16) for _ in range(64)], 1),
    "stack: last of 3": lambda: ([f(512, 256) for _ in range(3)], -1),
    "_chunk_cat": lambda: (parameters(), 0, 4),
    "block_diag": lambda: ([f(96, 96) for _ in range(8)],),
    "select_scatter": lambda: (f(), f(4, 768), 1, 5),
    "slice_scatter": lambda: (f(), f(4, 32, 768), 1, 0, 32),
    "diagonal_scatter": lambda: (f(768, 768), f(768)),
    "as_strided_scatter": lambda: (f(*FLAT), f(256, 256), [256, 256], [512, 1]),
    "as_strided_copy": lambda: (f(*FLAT), [256, 512], [1024, 1]),
    "expand_copy": lambda: (f(128, 768), TOKENS),
    "permute_copy": lambda: (f(4, 128, 12, 64), [0, 2, 1, 3]),
    "select_copy.int": lambda: (f(), 0, 1),
    "slice_copy.Tensor narrow_copy": lambda: (f(), 2, 0, 384),
    "split_copy.Tensor": lambda: (f(), 256, 2),
    "split_with_sizes_copy": lambda: (f(), [256, 512], 2),
    "squeeze_copy.dims flip": lambda: (f(), [2]),
    "t_copy trace diagonal_copy tril triu": lambda: (f(768, 768),),
    "transpose_copy.int": lambda: (f(), 1, 2),
    "unbind_copy.int": lambda: (f(), 0),
    "unfold_copy": lambda: (f(16, 16000), 1, 400, 160),
    "view_copy _reshape_copy": lambda: (f(), [512, 768]),
    "view_copy.dtype": lambda: (f(), torch.int32),
    "rot90": lambda: (f(*IMAGE), 1, [2, 3]),
    "diag_embed": lambda: (f(32, 128),),
    "select_backward": lambda: (f(4, 768), TOKENS, 1, 0),
    "slice_backward": lambda: (f(4, 64, 768), TOKENS, 1, 0, 64, 1),
    "diagonal_backward": lambda: (f(768), [768, 768], 0, 0, 1),
    "unfold_backward": lambda: (f(16, 98, 400), [16, 16000], 1, 400, 160),
    "constant_pad_nd": lambda: (f(*IMAGE), [1] * 4),
    "roll": lambda: (f(*IMAGE), [3, 3], [2, 3]),
    "repeat": lambda: (f(128, 768), [4, 1, 1]),
    "im2col": lambda: (f(*IMAGE), [3, 3], _ONES, _ONES, _ONES),
    "col2im": lambda: (f(4, 288, 784), [28, 28], [3, 3], _ONES, _ONES, _ONES),
    "pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle": lambda: (f(*IMAGE), 2),
    # Reductions and scans
    "sum.dim_IntList mean.dim amax var.correction: columns": lambda: (f(512, 768), [0]),
    "argmax max.dim _softmax.default: logits": lambda: (f(*LOGITS), 1, False),
    "cumsum cummax sort: columns": lambda: (f(512, 768), 0),
    "cumsum: one row": lambda: (ints(9, *FLAT), 0),
    "linalg_vector_norm: order 3": lambda: (f(), 3, [-1]),
    "norm.ScalarOpt_dtype": lambda: (f(), 2, {"dtype": torch.float32}),
    "norm.ScalarOpt_dim_dtype": lambda: (f(), 2, [-1], False, {"dtype": torch.float32}),
    "norm.ScalarOpt_dim": lambda: (f(), 2, [-1]),
    "renorm": lambda: (f(512, 768), 2, 0, 1.0),
    "_is_all_true _is_any_true any all": lambda: (mask(),),
    "equal allclose": lambda: (lambda x: (x, x.clone()))(f()),
    "segment_reduce": lambda: (f(8192, 64), "sum", {"lengths": torch.full((512,), 16)}),
    # Normalization
    "softmax.int_out log_softmax.int_out": lambda: (f(), -1, _out()),
    "_masked_softmax": lambda: (f(4, 6, 128, 128), mask(4, 6, 128, 128), 3, 2),
    "_softmax _log_softmax": lambda: (f(), -1, False),
    "_softmax _log_softmax: channels": lambda: (f(*IMAGE), 1, False),
    "native_layer_norm": lambda: (f(), [768], f(768), f(768), 1e-5),
    "native_group_norm": lambda: (f(*IMAGE), f(32), f(32), 4, 32, 56 * 56, 8, 1e-5),
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional": lambda: (
        *_statistics(), True, 0.1, 1e-5,
    ),
    "_native_batch_norm_legit.no_stats": lambda: (*_statistics()[:3], True, 0.1, 1e-5),
    "_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update": lambda: (
        *_statistics(), 0.1, 1e-5,
    ),
    "_weight_norm_interface": lambda: (f(768, 768), f(768, 1)),
    # Selection and sorting
    "sort median.dim nanmedian.dim mode: short rows": lambda: (f(16384, 16), 1),
    "sort median.dim: long rows": lambda: (f(*LOGITS), 1),
    "sort: int64": lambda: (ints(50000, *FLAT),),
    "sort.stable": lambda: (f(), {"stable": True, "descending": True}),
    "mode": lambda: (ints(50),),
    "topk kthvalue": lambda: (f(), 8),
    "topk: logits": lambda: (f(*LOGITS), 50),
    "topk: experts": lambda: (f(4096, 64), 2),
    "topk: a quarter": lambda: (f(*LOGITS), 8000),
    "searchsorted.Tensor": lambda: (f(4096).sort().values, f()),
    "bucketize.Tensor": lambda: (f(), f(32).sort().values),
    "isin.Tensor_Tensor": lambda: (ints(50000, *FLAT), ints(50000, 2000)),
    "isin.Tensor_Tensor: a few": lambda: (ints(50000, *FLAT), ints(50000, 4)),
    "bincount _unique": lambda: (ints(1000, *FLAT),),
    "bincount: weighted": lambda: (ints(1000, *FLAT), f(*FLAT)),
    "_unique2": lambda: (ints(50000, *FLAT), True, True, True),
    "_unique2: floats": lambda: (f(*FLAT),),
    "unique_consecutive": lambda: (ints(3, *FLAT), True, True),
    "unique_dim unique_dim_consecutive": lambda: (ints(8, 8192, 3), 0),
    "histogram.bins_tensor": lambda: (f(), torch.linspace(-3, 3, 65)),
    "_histogramdd_bin_edges _histogramdd_from_bin_cts": lambda: (f(65536, 3), [16] * 3),
    "_histogramdd_from_bin_tensors": lambda: (f(65536, 3), [torch.linspace(-3, 3, 17)] * 3),
    "hash_tensor": lambda: (ints(1 << 20), [-1]),
    "_scaled_mm": lambda: (_float8(512, 768), _float8(768, 768).T, f(1), f(1), None, None, torch.float32),
    "_scaled_mm_v2": lambda: (
        _float8(512, 768), _float8(768, 768).T, [f(1)], [0], [0], [f(1)], [0], [0], None, torch.float32,
    ),
    "repeat_interleave.Tensor": lambda: (ints(16, 32768),),
    # Compaction, gathers and scatters
    "nonzero": lambda: (mask(512, 768),),
    "nonzero_static": lambda: (mask(512, 768), {"size": 100000}),
    "masked_select": lambda: (f(), mask()),
    "fill.Scalar": lambda: (f(), 0.5),
    "masked_fill.Scalar": lambda: (f(), mask(), 0.5),
    "masked_scatter": lambda: (f(), mask(), f()),
    "masked_scatter_backward": lambda: (f(), mask(), TOKENS),
    "index.Tensor: mask": lambda: (f(), [mask()]),
    "index.Tensor: mask of rows": lambda: (f(), [mask(4, 128)]),
    "index.Tensor _unsafe_index.Tensor": lambda: (f(4096, 768), [ints(4096, 512)]),
    "index.Tensor: points": lambda: (f(768, 768), [ints(768, *FLAT), ints(768, *FLAT)]),
    "_unsafe_masked_index": lambda: (f(4096, 768), mask(512, 1), [ints(4096, 512)], 0.0),
    "_unsafe_masked_index_put_accumulate": lambda: (f(512, 768), mask(512, 1), [ints(512, 512)], f(512, 768)),
    "index_put _unsafe_index_put _index_put_impl": lambda: (f(1024, 768), [some(1024, 512)], f(512, 768)),
    "index_put: accumulating": lambda: (f(1024, 768), [ints(1024, 512)], f(512, 768), True),
    "index_put: mask": lambda: (f(), [mask()], torch.tensor(0.5)),
    "index_select": lambda: (f(4096, 768), 0, ints(4096, 512)),
    "index_select: columns": lambda: (f(512, 768), 1, ints(768, 512)),
    "take": lambda: (f(), ints(393216, *FLAT)),
    "put": lambda: (f(), some(393216, 65536), f(65536)),
    "gather": lambda: (f(), 2, ints(768)),
    "scatter.src scatter_add": lambda: (f(), 2, f().argsort(), f()),
    "scatter.value": lambda: (f(512, 1000), 1, ints(1000, 512, 1), 1.0),
    "scatter.reduce": lambda: (f(), 2, ints(768), f(), {"reduce": "add"}),
    "scatter.value_reduce": lambda: (f(), 2, ints(768), 1.0, {"reduce": "add"}),
    "scatter_add: edges": lambda: (f(2048, 64), 0, ints(2048, 8192, 1).expand(-1, 64), f(8192, 64)),
    "scatter_reduce.two": lambda: (f(2048, 64), 0, ints(2048, 8192, 1).expand(-1, 64), f(8192, 64), "amax"),
    "scatter_reduce.two: mean": lambda: (f(2048, 64), 0, ints(2048, 8192, 1).expand(-1, 64), f(8192, 64), "mean"),
    "index_add": lambda: (f(2048, 64), 0, ints(2048, 8192), f(8192, 64)),
    "index_reduce": lambda: (f(2048, 64), 0, ints(2048, 8192), f(8192, 64), "amax"),
    "index_copy": lambda: (f(1024, 768), 0, some(1024, 512), f(512, 768)),
    "index_fill.int_Scalar": lambda: (f(1024, 768), 0, some(1024, 512), 0.5),
    "index_fill.int_Tensor": lambda: (f(1024, 768), 0, some(1024, 512), torch.tensor(0.5)),
    "embedding": lambda: (f(8192, 384), ints(8192, 8, 128)),
    "embedding_dense_backward": lambda: (f(8, 128, 384), ints(8192, 8, 128), 8192, -1, False),
    "embedding_renorm": lambda: (f(4096, 384), ints(4096, 1024), 1.0, 2.0),
    "_embedding_bag _embedding_bag_forward_only": lambda: _bags(0),
    "_embedding_bag: mean": lambda: _bags(1),
    "_embedding_bag: max": lambda: _bags(2),
    "_embedding_bag: weighted": lambda: _bags(0, True),
    # Sampling
    "grid_sampler_2d _grid_sampler_2d_cpu_fallback": lambda: _warp(IMAGE),
    "grid_sampler_2d: 3 channels": lambda: _warp((4, 3, 224, 224)),
    "grid_sampler_2d: nearest": lambda: _warp(IMAGE, 1),
    "grid_sampler_2d: bicubic": lambda: _warp(IMAGE, 2),
    "grid_sampler_3d": lambda: _warp(VOLUME),
    "affine_grid_generator": lambda: (f(4, 2, 3), [4, 3, 224, 224], False),
    "upsample_bilinear2d upsample_bicubic2d": lambda: (f(*IMAGE), [112, 112], False),
    "upsample_linear1d": lambda: (f(*SIGNAL), [2048], False),
    "upsample_trilinear3d": lambda: (f(*VOLUME), [32, 56, 56], False),
    "upsample_bilinear2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa: smaller": lambda: (
        f(2, 3, 480, 640), [224, 224], False,
    ),
    # Losses and distances
    "nll_loss_forward": lambda: (f(512, 1000), ints(1000, 512), None, 1, -100),
    "nll_loss2d_forward": lambda: (f(*IMAGE), ints(32, 4, 56, 56), None, 1, -100),
    "mse_loss huber_loss smooth_l1_loss soft_margin_loss": lambda: (f(), f()),
    "binary_cross_entropy": lambda: (unit(), unit()),
    "multi_margin_loss": lambda: (f(512, 1000), ints(1000, 512)),
    "multilabel_margin_loss_forward": lambda: (f(256, 100), ints(100, 256, 100).where(torch.arange(100) < 5, -1), 1),
    "_ctc_loss": lambda: _ctc(list),
    "_ctc_loss.Tensor": lambda: _ctc(torch.tensor),
    "_cdist_forward": lambda: (f(256, 64), f(256, 64), 1.0, None),
    "_euclidean_dist": lambda: (f(512, 128), f(512, 128)),
    "_pdist_forward": lambda: (f(256, 64),),
    "_trilinear": lambda: (f(128, 64), f(32, 64, 64), f(128, 64), [1, 3], [0], [1, 2], [2, 3]),
    # Random numbers
    "multinomial": lambda: (unit(*LOGITS), 1),
    "normal.Tensor_Tensor": lambda: (f(), unit()),
    "normal.float_Tensor": lambda: (0.5, unit()),
    "rrelu_with_noise": lambda: (f(), f(), 0.1, 0.3, True),
    # Products, convolutions, attention and recurrent layers
    "dot vdot": lambda: (f(*FLAT), f(*FLAT)),
    "mv": lambda: (f(1536, 768), f(768)),
    "addmv": lambda: (f(1536), f(1536, 768), f(768)),
    "mm linear": lambda: (f(256, 768), f(768, 768)),
    "addmm": lambda: (f(768), f(256, 768), f(768, 768)),
    "bmm _grouped_mm": lambda: (f(24, 128, 64), f(24, 64, 128)),
    "baddbmm addbmm": lambda: (f(128, 128), f(24, 128, 64), f(24, 64, 128)),
    "_int_mm": lambda: (_bytes(256, 768), _bytes(768, 768)),
    "_weight_int8pack_mm": lambda: (f(16, 768), _bytes(768, 768), unit(768)),
    "_weight_int4pack_mm_for_cpu": lambda: (
        f(16, 768), aten._convert_weight_to_int4pack_for_cpu(ints(16, 768, 768).int(), 1), 64, unit(12, 768, 2),
    ),
    "addr": lambda: (f(768, 768), f(768), f(768)),
    "linalg_cross": lambda: (f(65536, 3), f(65536, 3)),
    "convolution": lambda: (f(*IMAGE), f(32, 32, 3, 3), f(32), _ONES, _ONES, _ONES, False, _ZEROS, 1),
    "convolution: depthwise": lambda: (f(*IMAGE), f(32, 1, 7, 7), f(32), _ONES, [3, 3], _ONES, False, _ZEROS, 32),
    "convolution: depthwise 1d": lambda: (f(*SIGNAL), f(64, 1, 4), f(64), [1], [3], [1], False, [0], 64),
    "convolution: transposed": lambda: (f(*IMAGE), f(32, 16, 4, 4), f(16), [2, 2], _ONES, _ONES, True, _ZEROS, 1),
    "_scaled_dot_product_flash_attention_for_cpu": lambda: tuple(f(2, 12, 128, 64) for _ in range(3)),
    "_native_multi_head_attention": lambda: (*[f(4, 128, 384)] * 3, *_attention_weights()),
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_nested_tensor_from_mask_left_aligned": lambda: (f(), torch.arange(128) < ints(128, 4, 1)),
    "mkldnn_rnn_layer": _lstm_layer,
    # Optimizers
    "_fused_adam_ _fused_adamw_": lambda: (*(parameters(m) for m in (f, f, f, unit)), [], _steps(), _ADAM),
    "_fused_sgd_": lambda: (parameters(), parameters(), parameters(), _SGD | {"is_first_step": False}),
    "_fused_adagrad_": lambda: (parameters(), parameters(), parameters(unit), _steps(), _ADAGRAD),
    "_amp_foreach_non_finite_check_and_unscale_": lambda: (parameters(), torch.zeros(1), torch.ones(1)),
    "_foreach_addcdiv.Tensor _foreach_addcmul.Tensor": lambda: (*(parameters(unit) for _ in range(3)), f(8)),
    "_foreach_add.Tensor _foreach_mul.Tensor _foreach_div.Tensor": lambda: (parameters(), torch.tensor(0.5)),
}  # fmt: skip


def _spatial(rank: int) -> dict[str, Callable[[], tuple]]:
    shape = SPATIAL[rank]
    table = {
        "reflection_pad# replication_pad#": lambda: (f(*shape), [2] * 2 * rank),
        "upsample_nearest# _upsample_nearest_exact#": lambda: (f(*shape), [2 * size for size in shape[2:]]),
    }
    if rank > 1:
        table |= {
            "max_pool#_with_indices avg_pool#": lambda: (f(*shape), [3] * rank, [2] * rank, [1] * rank),
            "adaptive_max_pool# _adaptive_avg_pool#": lambda: (f(*shape), [7] * rank),
            "adaptive_max_pool# _adaptive_avg_pool#: uneven": lambda: (f(*shape), [5] * rank),
            "adaptive_avg_pool#.out": lambda: (f(*shape), [7] * rank, _out()),
            "fractional_max_pool#": lambda: (f(*shape), [2] * rank, [12] * rank, unit(*shape[:2], rank)),
            "max_unpool#": lambda: _unpooled(rank),
        }
    return {names.replace("#", f"{rank}d"): make for names, make in table.items()}


for _rank in SPATIAL:
    TABLE |= _spatial(_rank)

# Ops that are made from their schemas take normal values, unless their names contain one of these.
_DOMAINS: dict[str, Callable[..., Tensor]] = {
    "bitwise shift__ gcd lcm": lambda *shape: ints(30, *shape),
    "acosh zeta": lambda *shape: unit(*shape) * 4 + 1,
    "gamma bessel_y bessel_k": lambda *shape: unit(*shape) * 8,
    "log sqrt asin acos atanh erfinv ndtri entr pow bernoulli polynomial": unit,
    "prod": lambda *shape: 1 + f(*shape) / 100,
}
_BY_TYPE = {"number": 0.5, "float": 0.5, "bool": False, "List[number]": [0.5] * 8}


def _from_schema(op: Op) -> tuple:
    name = op.overloadpacket.__name__
    make = next((make for parts, make in _DOMAINS.items() if any(part in name for part in parts.split())), f)
    args: list[Any] = []
    for argument in op._schema.arguments:
        kind = str(argument.type)
        if argument.name == "dim" and not argument.kwarg_only and "glu" not in name:
            args.append([-1] if "List" in kind else -1)
        elif argument.has_default_value():
            break
        elif kind == "Tensor":
            args.append(torch.tensor(5.0) if argument.name == "n" else make())
        else:
            args.append(parameters(make) if kind == "List[Tensor]" else _BY_TYPE[kind])
    return tuple(args)


def _overload(name: str) -> Op:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _label(op: Op) -> str:
    return str(op).removeprefix("aten.").removesuffix(".default")


def _fits_schema(op: Op) -> bool:
    needed = [a for a in op._schema.arguments if not a.has_default_value()]
    kinds = [str(a.type) for a in needed if a.name != "dim"]
    known = all(kind in ("Tensor", "List[Tensor]", *_BY_TYPE) for kind in kinds)
    return known and any("Tensor" in kind for kind in kinds) and not op._schema.is_mutable


def _serves(key: Any, op: Op) -> bool:
    """Whether a row for `op` times the rule of this key. In-place and `out=` forms share the functional one's."""
    if key is op or key is op.overloadpacket:
        return True
    if isinstance(key, torch._ops.OpOverload) and not key._schema.is_mutable:
        return False
    return _label(key).partition(".")[0].removesuffix("_") == op.overloadpacket.__name__


@functools.cache
def cases() -> list[Case]:
    found = []
    for title, make in TABLE.items():
        names, colon, variant = title.partition(":")
        found += [Case(_label(op) + (f",{variant}" if colon else ""), op, make) for op in map(_overload, names.split())]
    plain = {case.op for case in found if "," not in case.name}
    for key in registry.registered():
        overloads = [key] if isinstance(key, torch._ops.OpOverload) else [getattr(key, o) for o in key.overloads()]
        if "backward" in str(key) or _label(key).partition(".")[0] in " ".join(UNTIMED).split():
            continue
        # Of a packet, the overload with the most tensors.
        fitting = [op for op in overloads if _fits_schema(op) and torch._C._dispatch_has_kernel(op.name())]
        fitting.sort(key=lambda op: -sum(str(argument.type) == "Tensor" for argument in op._schema.arguments))
        if fitting and plain.isdisjoint(overloads):
            plain.add(fitting[0])
            found.append(Case(_label(fitting[0]), fitting[0], functools.partial(_from_schema, fitting[0])))
    return found


class _BackwardCalls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Op, Call] = {}

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "backward" in op.name() and registry.rules_for(op)[1]:
            self.calls[op] = Call(op, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {})))
        return op(*args, **kwargs or {})


def _backward_calls(call: Call) -> list[Call]:
    names = (argument.name for argument in call.op._schema.arguments)
    constant = ("running_mean", "running_var", "target", "noise", "random_samples")
    args = [
        x.detach().clone().requires_grad_()
        if torch.is_tensor(x) and x.is_floating_point() and name not in constant
        else x
        for name, x in zip(names, call.args)
    ]
    with torch.enable_grad():
        result = tree_leaves(call.op(*args, **call.kwargs))[0]
        with _BackwardCalls() as recorded:
            result.backward(torch.randn_like(result))
    return list(recorded.calls.values())


# Forward ops whose backward op has another name.
_STEMS = {"_batch_norm_with_update": "batch_norm", "segment_reduce": "_segment_reduce"}


def _has_backward(op: Op) -> bool:
    name = op.overloadpacket.__name__
    stem = _STEMS.get(name, name.removesuffix("_forward"))
    own = {case.op.overloadpacket.__name__ for case in cases()}
    backward = {_label(key).partition(".")[0] for key in registry.registered()} - own
    return not backward.isdisjoint([f"{stem}_backward", f"{stem}_backward_data"])


def calls(case: Case) -> Iterator[tuple[str, Call]]:
    """The case's call and those of its gradient, by name."""
    torch.manual_seed(0)
    args = case.make()
    call = Call(case.op, args[:-1], args[-1]) if isinstance(args[-1], dict) else Call(case.op, args, {})
    yield case.name, call
    for backward in _backward_calls(call) if _has_backward(case.op) else ():
        yield _label(backward.op) + "".join(case.name.partition(",")[1:]), backward


def unreached(timed: set[Op]) -> list[str]:
    """The rules that none of these ops takes, and that `UNTIMED` does not explain."""
    explained = " ".join(UNTIMED).split()
    keys = [key for key in registry.registered() if _label(key).partition(".")[0] not in explained]
    # Our own ops are parts of the rules for ATen's.
    keys = [key for key in keys if str(key).startswith("aten.")]
    return [_label(key) for key in keys if not any(_serves(key, op) for op in timed)]


def _restrided(x: Tensor) -> Tensor:
    if x.ndim > 3:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if x.ndim == 1:
        return x.repeat_interleave(2)[::2]
    return torch.constant_pad_nd(x.mT, [0, 16 * (x.shape[-2] >= 64)]).contiguous()[..., : x.shape[-2]].mT


def strided(call: Call) -> Call | None:
    """Images become channels-last. Otherwise the largest operand is transposed and has gaps between its columns, or
    as a vector, between its elements."""
    tensors = [x for x in tree_leaves(call.args) if torch.is_tensor(x) and x.numel() > 1]
    if not tensors or call.op.overloadpacket.__name__ in _CONTIGUOUS_ONLY:
        return None
    largest = max(tensors, key=lambda x: math.prod(x.shape))

    def move(x: Tensor) -> Tensor:
        return _restrided(x) if x is largest or (x.ndim > 3 and x.shape[:2] == largest.shape[:2]) else x

    return call._replace(args=tree_map_only(Tensor, move, call.args))
