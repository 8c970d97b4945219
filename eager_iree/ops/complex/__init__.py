"""What rules do with complex numbers. A call that has any takes the function that is registered here."""

from . import arithmetic, moves, reductions

__all__ = ["arithmetic", "moves", "reductions"]
