"""The entries that do not run on IREE, and why. An entry listed here that does run there is a failure."""

_TABLE = {
    "needs an FFT": """
        fft.fft fft.fft2 fft.fftn fft.hfft fft.hfft2 fft.hfftn fft.ifft fft.ifft2 fft.ifftn fft.ihfft fft.ihfft2
        fft.ihfftn fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn stft
    """,
    "needs a matrix factorisation or solver": """
        cholesky cholesky_inverse cholesky_solve geqrf logdet lu lu_solve lu_unpack matrix_exp norm.nuc ormqr
        pca_lowrank pinverse qr svd svd_lowrank triangular_solve
    """,
    "makes complex numbers": "cdouble cfloat chalf complex polar",
    "takes or makes a sparse tensor": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
}

REASONS = {item: reason for reason, items in _TABLE.items() for item in items.split()}


def reason_for(name, column):
    """An item of the table is an entry's name, or `name@column` if it holds for that column only."""
    return REASONS.get(name) or REASONS.get(f"{name}@{column}")


def surprise(name, column, status, note):
    """Says how a verdict departs from the table, if it does."""
    listed = reason_for(name, column) is not None
    if status in ("wrong", "crash") or (status == "fallback" and not listed):
        return f"{name} [{column}] {status}: {note}"
    return f"{name} [{column}] runs on IREE, but is listed as a fallback" if status == "iree" and listed else None
