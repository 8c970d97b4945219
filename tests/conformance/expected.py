"""The entries that do not run on IREE, and why. An entry listed here that does run there is a failure."""

_TABLE = {
    "needs eigenvalues, an SVD or least squares, which stay with LAPACK": """
        norm.nuc pca_lowrank pinverse svd svd_lowrank linalg.cond linalg.eig linalg.eigh linalg.eigvals
        linalg.eigvalsh linalg.lstsq linalg.lstsq.grad_oriented linalg.matrix_rank linalg.matrix_rank.hermitian
        linalg.pinv linalg.pinv.hermitian linalg.pinv.singular linalg.svd linalg.svdvals
        linalg.matrix_norm? linalg.norm? linalg.norm.subgradients_at_zero?
    """,
    "has no rule": "linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve",
    "takes or makes a sparse tensor": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "eager's own float64 values are good to only six digits": """
        special.bessel_j0@float64 special.bessel_j1@float64 special.bessel_y0@float64 special.bessel_y1@float64
    """,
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
