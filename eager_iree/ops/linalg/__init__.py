"""Factorisations and solvers.

Each is blocked: products do most of the work, and the rest is on a panel of few columns. The CPU has a routine for
that, and other devices take a launch or more for each column. All work on a whole batch of matrices at once.
"""

from . import cholesky, exponential, lu, qr, triangular

__all__ = ["cholesky", "exponential", "lu", "qr", "triangular"]
