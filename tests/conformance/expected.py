"""The entries that do not run on IREE, and why. An entry listed here that does run there is a failure."""

_TABLE = {
    "needs an FFT": """
        fft.fft fft.fft2 fft.fftn fft.hfft fft.hfft2 fft.hfftn fft.ifft fft.ifft2 fft.ifftn fft.ihfft fft.ihfft2
        fft.ihfftn fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn stft
    """,
    "needs a matrix factorisation or solver": """
        cholesky cholesky_inverse cholesky_solve geqrf logdet lu lu_solve lu_unpack matrix_exp norm.nuc ormqr
        pca_lowrank pinverse qr svd svd_lowrank triangular_solve
        linalg.cholesky linalg.cholesky_ex linalg.cond linalg.det linalg.eig linalg.eigh linalg.eigvals
        linalg.eigvalsh linalg.householder_product linalg.inv linalg.inv_ex linalg.ldl_factor linalg.ldl_factor_ex
        linalg.ldl_solve linalg.lstsq linalg.lstsq.grad_oriented linalg.lu linalg.lu_factor linalg.lu_factor_ex
        linalg.lu_solve linalg.matrix_rank linalg.matrix_rank.hermitian linalg.pinv linalg.pinv.hermitian
        linalg.pinv.singular linalg.qr linalg.slogdet linalg.solve linalg.solve_ex linalg.solve_triangular
        linalg.svd linalg.svdvals linalg.tensorinv linalg.tensorsolve
    """,
    "makes complex numbers": "cdouble cfloat chalf complex polar",
    "takes or makes a sparse tensor": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "is a custom op outside ATen": """
        nn.functional.linear_cross_entropy.chunked? nn.functional.linear_cross_entropy.chunked_none?
    """,
    "has no rule": "hash_tensor histogramdd _segment_reduce.lengths@gradients _segment_reduce.offsets@gradients",
    "needs a factorisation for spectral and nuclear norms": """
        linalg.matrix_norm? linalg.norm? linalg.norm.subgradients_at_zero?
    """,
    "eager's own float64 values are good to only six digits": """
        special.bessel_j0@float64 special.bessel_j1@float64 special.bessel_y0@float64 special.bessel_y1@float64
    """,
    "needs an inverse for negative powers": "linalg.matrix_power?",
}

# An item is an entry's name, or `name@column` if it holds in that column only. It ends in `?` if only some
# samples fall back, so that the verdict depends on the sample limit.
REASONS = {item.removesuffix("?"): reason for reason, items in _TABLE.items() for item in items.split()}
_PARTLY = {item[:-1] for items in _TABLE.values() for item in items.split() if item.endswith("?")}


def reason_for(name, column):
    return REASONS.get(name) or REASONS.get(f"{name}@{column}")


def surprise(name, column, status, note):
    """Says how a verdict departs from the table, if it does."""
    if column == "upstream":  # What torch-mlir and IREE cannot do is the column's subject.
        return f"{name} [{column}] {status}: {note}" if status in ("crash", "host") else None
    listed = reason_for(name, column) is not None
    if status in ("wrong", "crash", "host") or (status == "fallback" and not listed):
        return f"{name} [{column}] {status}: {note}"
    if status in ("iree", "view", "noise") and listed and not {name, f"{name}@{column}"} & _PARTLY:
        return f"{name} [{column}] runs on IREE, but is listed as a fallback"
    return None
