"""The steps that a Fourier transform is made of. `ops.fourier` plans them, and the routine `fourier` runs one."""

import enum
from typing import NamedTuple

# The most points that one step of the routine transforms. It holds that many vectors twice over, in its scratch.
MOST_POINTS = 1024
# Threads share a step in pieces of this many lanes, whatever the width of their vectors.
PIECE_LANES = 16


class Mode(enum.IntEnum):
    """What a step computes from `x` and `other`. Here w(m) is exp(-2πi·m/period), and j an element's `place`.

    The first four transform each row. `TWIDDLED` then multiplies point k by w(j·k). `UNFOLDED` takes real rows, as half
    as many complex numbers, and `FOLDED` gives such rows; the other side has one point more.

    The rest work element by element. `CHIRP` gives w(d²), where d is the less of j and `span` - j,
    and `CHIRPED` multiplies by that. `UNFOLD` and `FOLD` are the extra work of the modes of like name, where `other`
    is `x` in reverse.
    """

    PLAIN = 0
    TWIDDLED = 1
    UNFOLDED = 2
    FOLDED = 3
    COPY = 4
    ZERO = 5
    PRODUCT = 6
    CHIRP = 7
    CHIRPED = 8
    UNFOLD = 9
    FOLD = 10


class Step(NamedTuple):
    """Its operands have the dimensions (plane, line, lane, point), and a last one of two parts, or one for reals.

    An element's place is `origin + line·per_line + lane·per_lane`. A step may conjugate what it reads, and multiplies
    the parts of what it writes by `scales`: so the inverse transform is the forward one between two conjugations.
    """

    mode: Mode
    conjugates: bool = False
    scales: tuple[float, float] = (1.0, 1.0)
    period: int = 1
    span: int = 0
    origin: int = 0
    per_line: int = 0
    per_lane: int = 1
