"""Packs a block of a product's right operand, through any strides, so that a convolution needs no im2col buffer."""

from collections.abc import Sequence

from ..builder import Register, Registers, dot, product, unravel
from .product import Product
from .runs import Reader, by_step, for_each_run, list_moves, run_length
from .tiles import Range

# Loading shorter runs than this one by one is slower than a gather.
_SHORTEST_RUN = 3


class Packer:
    """A block has `depth` rows, at most `most`, and `panel` columns, in strips of `width`: [strip][k][column].

    It has `least_panel` columns if it has the most rows, and up to `most_panel` if fewer rows leave room.
    """

    def __init__(self, product: Product, width: int, most: int, least_panel: int, most_panel: int) -> None:
        self.p, self.b, self.width, frame = product, product.b, width, product.frame
        total, lanes = product.depth, product.lanes
        # Equal blocks, of whole vectors, so that no short block is left over.
        self.depth = total.ceil_div(total.ceil_div(most)).ceil_div(lanes) * lanes
        # Transposing stores whole squares, which may end past a strip's last row.
        self.height = self.depth + lanes
        self.panel = (self.b.const(most + lanes) // self.height * least_panel).min(most_panel)
        self.block = frame.scratch((most + lanes) * least_panel, product.element)
        self.strides = frame.accesses[1][1]
        self.bounds = [number for number, access in enumerate(frame.spec.accesses) if access.step == "bound"]
        self.tables = [frame.scratch(most, "i64") for _ in (1, *self.bounds)] if product.mode == "any" else []

    def slot(self, k: Register | int, column: Register) -> Register:
        return (column // self.width * self.height + k) * self.width + column % self.width

    def pack(self, panel: Range, depths: Range) -> None:
        {"unit": self._copy, "across": self._transpose, "any": self._collect}[self.p.mode](panel, depths)

    def _copy(self, panel: Range, depths: Range) -> None:
        p, b = self.p, self.b

        def row(k: Register) -> None:
            start = p.right_start + k * p.right_step + panel[0]

            def vector(i: Register, mask: Register | None) -> None:
                b.store(self.block, self.slot(k - depths[0], i), p.widen(b.load(p.right, start + i, p.lanes, mask)))

            b.lane_loop(0, panel[1] - panel[0], p.lanes, vector)

        b.loop(*depths, 1, row)

    def _transpose(self, panel: Range, depths: Range) -> None:
        p, b, lanes = self.p, self.b, self.p.lanes
        length = run_length(p.frame.sizes[p.k], [self.strides[p.k]])

        def strip(first: Register) -> None:
            starts = [p.right_start + p.offset(1, p.n, (first + i).min(panel[1] - 1)) for i in range(lanes)]

            def run(part: Range) -> None:
                shift = p.offset(1, p.k, part[0]) - part[0]

                def square(k: Register, mask: Register | None) -> None:
                    vectors = [p.widen(b.load(p.right, start + (shift + k), lanes, mask)) for start in starts]
                    at = self.slot(k - depths[0], first - panel[0])
                    for i, vector in enumerate(b.transpose(vectors)):
                        b.store(self.block, at + i * self.width, vector)

                b.lane_loop(*part, lanes, square, peel=False)

            for_each_run(depths, length, run) if p.k.stop - p.k.start > 1 else run(depths)

        b.loop(*panel, lanes, strip)

    def _collect(self, panel: Range, depths: Range) -> None:
        """A vector of columns is a few runs of the operand, most often one.

        No bound moves along the first dimension of k, the channels. So what lies within the bounds is found once for
        each tap, and the inner loop only loads and stores.
        """
        p, b, frame, lanes = self.p, self.b, self.p.frame, self.p.lanes
        count, (first_size, *rest) = depths[1] - depths[0], frame.sizes[p.k]
        # Sizes of one pad the front of k, so its first true dimension may be any.
        taps, jump, found = product(rest), self.strides[p.k][0], b.const(1) < first_size
        for dim in range(p.k.start + 1, p.k.stop):
            size, takes = frame.sizes[dim], found.eq(b.const(0, "i1"))
            for bound in self.bounds:
                takes = takes & frame.accesses[bound][1][dim].eq(0)
            taps, jump = b.select(takes, taps // size, taps), b.select(takes, self.strides[dim], jump)
            found = b.select(takes, b.const(1) < size, b.const(1, "i1"))
        moves = [frame.accesses[number][1][p.k] for number in (1, *self.bounds)]
        list_moves(list(zip(self.tables, moves)), frame.sizes[p.k], depths[0], taps.min(count))
        length, step = run_length(frame.sizes[p.n], [self.strides[p.n]]), p.column_step

        def strip(first: Register) -> None:
            columns, slot = (first, (first + lanes).min(panel[1])), self.slot(0, first - panel[0])
            places = self._along_lines(self.bounds, columns)

            def fill(chosen: Register, read: Reader, start: Register, merge: bool = False) -> None:
                def tap(t: Register) -> None:
                    mask = chosen
                    for i, (place, table) in enumerate(zip(places, self.tables[1:])):
                        mask = mask & b.compare("ult", place + b.load(table, t), frame.values[2 * i])
                    load, at = read(mask), start + b.index(b.load(self.tables[0], t))

                    def one(k: Register, at: Register) -> Registers:
                        b.prefetch(p.right, at + step * self.width, level=2)
                        value, to = p.widen(load(at)), slot + k * self.width
                        b.store(
                            self.block, to, b.select(chosen, value, b.load(self.block, to, lanes)) if merge else value
                        )
                        return [at + jump]

                    b.loop(t, count, taps, one, [at])

                b.loop(0, taps.min(count), 1, tap)

            def runs(read: Reader) -> None:
                def run(part: Range) -> None:
                    skipped = part[0] - first
                    chosen = b.first_lanes(part[1] - first, lanes) ^ b.first_lanes(skipped, lanes)
                    start = p.right_start + p.offset(1, p.n, part[0]) - skipped * step
                    b.branch(
                        first < part[0], lambda: fill(chosen, read, start, True), lambda: fill(chosen, read, start)
                    )

                for_each_run(columns, length, run)

            def gather() -> None:
                (offsets,) = self._along_lines([1], columns)
                chosen = b.first_lanes(columns[1] - first, lanes)
                fill(chosen, lambda mask: lambda at: b.gather(p.right, at, offsets, mask), b.const(0))

            by_step(p.right, lanes, b.select(length < _SHORTEST_RUN, b.const(0), step), runs, gather)

        b.loop(*panel, lanes, strip)

    def _along_lines(self, accesses: Sequence[int], columns: Range) -> list[Register]:
        """The index of each of these accesses, at the start of k, for a vector of columns."""
        p, b, lanes, sizes = self.p, self.b, self.p.lanes, self.p.frame.sizes[self.p.n]

        def line(part: Range, *vectors: Register) -> Registers:
            skipped, coordinates, found = part[0] - columns[0], unravel(part[0], sizes), []
            for (offset, strides), old in zip((p.frame.accesses[number] for number in accesses), vectors):
                step = strides[p.n.stop - 1]
                start = offset + dot(p.coordinates, strides) + dot(coordinates, strides[p.n]) - skipped * step
                new = b.iota(lanes) * step.cast("arith.index_cast", "i64") + start.cast("arith.index_cast", "i64")
                found.append(b.select(b.first_lanes(skipped, lanes), old, new))
            return found

        zeros = [b.const(0, "i64", lanes)] * len(accesses)
        return for_each_run(columns, sizes[-1], line, zeros) if accesses else []
