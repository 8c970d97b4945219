"""How a CPU kernel is found and entered."""

from collections.abc import Sequence

from ...core.spec import key_of
from ..builder import Builder
from ..frame import Frame


def locate(layout: str, symbols: Sequence[str]) -> Builder:
    """The one binding has the `key_of` a kernel of this module, and gets that kernel's address in its place."""
    b = Builder()
    word = b.binding(layout, 0, "i64", 1)
    key, found = b.load(word, 0), b.const(0, "i64")
    for symbol in symbols:
        function = b.define(f"func.constant @{symbol} : () -> ()", "() -> ()")
        pointer = b.define(f"builtin.unrealized_conversion_cast {function} : () -> () to !llvm.ptr", "!llvm.ptr")
        address = b.define(f"llvm.ptrtoint {pointer} : !llvm.ptr to i64", "i64")
        found = b.select(key.eq(key_of(symbol)), address, found)
    b.store(word, 0, found)
    return b


def keep_subnormals(frame: Frame, x86: bool) -> None:
    """IREE's drivers always flush subnormal numbers to zero, and PyTorch only if it is asked to."""
    # On each architecture, LLVM makes a call into the C library of the other one.
    b, reset = frame.builder, "llvm.reset.fpenv" if x86 else "llvm.reset.fpmode"
    b.branch(frame.launch_word(3).eq(1), lambda: b.line(f'llvm.call_intrinsic "{reset}"() : () -> ()'))
