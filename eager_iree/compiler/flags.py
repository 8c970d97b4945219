"""The user's flags for IREE's compiler, which are tried before any op depends on them."""

from collections.abc import Callable, Iterable

from ..core.source import AtenSource
from ..core.target import Target, merged_flags
from ..errors import CompileError
from .build import Build
from .installed import missing_compilers

_TRIAL = AtenSource("""\
func.func @main(%x: !torch.vtensor<[8],f32>) -> !torch.vtensor<[8],f32> {
  %y = torch.aten.neg %x : !torch.vtensor<[8],f32> -> !torch.vtensor<[8],f32>
  return %y : !torch.vtensor<[8],f32>
}
""")
# How an IREE module starts: as a ZIP file, or with the identifier of a flatbuffer.
_SIGNATURES = (b"PK\x03\x04", b"IREE")


def as_flags(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """A string is one flag."""
    flags = () if given is None else (given,) if isinstance(given, str) or not isinstance(given, Iterable) else given
    flags = tuple(flags)
    for flag in flags:
        if not isinstance(flag, str) or not flag.startswith("-") or not flag.strip("-") or "\0" in flag:
            raise CompileError(f"iree_flags holds {flag!r}, which is not a flag such as '--iree-opt-level=O2'", "flags")
    return flags


def with_flags(target: Target, flags: tuple[str, ...], load: Callable[[bytes], object] | None = None) -> Target:
    """The target with these flags too. If a small op then fails to compile, or to `load`, the error names the flag."""

    def extended(some: tuple[str, ...]) -> Target:
        return target._replace(flags=merged_flags(target.flags, some))

    def problem(some: tuple[str, ...]) -> str | None:
        try:
            module = Build(_TRIAL, extended(some), "flags", "a trial").module()
            if not any(signature in module[:12] for signature in _SIGNATURES):
                return "the compiler's output is not an IREE module"
            if load is not None:
                load(module)
        except (RuntimeError, ValueError) as error:
            return str(error)
        return None

    # Without the compilers, flags only choose among bundles.
    if flags and not missing_compilers() and (found := problem(flags)):
        # A flag may need another before it, so the culprit is the one that ends the longest good start.
        good = next((count for count in reversed(range(len(flags))) if not problem(flags[:count])), None)
        if good is None:
            raise CompileError(f"IREE cannot compile for {' '.join(target.flags)}: {found}", "flags")
        raise CompileError(f"IREE cannot use the flag {flags[good]}: {problem(flags[: good + 1])}", "flags")
    return extended(flags)
