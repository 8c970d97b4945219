"""Products of few rows, which are bound by the speed of reading the right operand.

That is read once, where it lies, and only the few rows are copied. Lines of it that are multiplied together are taken
from far apart, so that each continues a long *stream* through memory. Neighbouring lines read at half that speed.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...core.spec import Spec
from ..builder import Register, Registers, bytes_of
from . import arithmetic
from .arithmetic import Arithmetic, converted
from .product import Product
from .staging import one_sum, operands, stage_line
from .tiles import LINE_BYTES, Range, Tiling


class Tuning(NamedTuple):
    """Which products have few rows, and the sizes of their tiles."""

    # The most rows, for a right operand of floats, and for one of bytes, which are converted for every few rows.
    most_rows: int = 24
    most_rows_of_bytes: int = 8
    # A tile's columns are a multiple of `unit`, and a thread has at most `tiles_per_thread`.
    unit: int = 16
    tiles_per_thread: int = 4
    # Dot products need a depth of `least_depth`. They read `dot_streams` columns at a time, and a vector gives each of
    # its rows `chunk_bytes`.
    least_depth: int = 16
    dot_streams: int = 4
    chunk_bytes: int = 16
    # A lone row scales and adds rows of the right operand from this many `streams`. Several share `shared_depth`.
    streams: int = 8
    shared_depth: int = 32
    # How far each stream is prefetched.
    ahead_bytes: int = 1024
    level: int = 2


_TUNING = Tuning()


def _most_rows(spec: Spec) -> int:
    right = [node for node in spec.nodes if node.op == "load"][1]
    return _TUNING.most_rows_of_bytes if right.dtype == "si8" else _TUNING.most_rows


def cut(spec: Spec, whole: Tiling, wanted: int, threads: int) -> Tiling | None:
    """The tiles of a product that has few rows, or else nothing."""
    mode = spec.accesses[1].step
    if mode == "any" or whole.sizes[1] > _most_rows(spec):
        return None
    if mode == "unit":  # Long runs of each row of the right operand stream best.
        return whole.cut(0, 1, wanted).cut(2, 4 * _TUNING.unit, threads)
    wanted = min(wanted // threads, _TUNING.tiles_per_thread) * threads
    return whole.cut(0, 1, wanted).cut(2, _TUNING.unit, wanted)


def multiply_if_few_rows(p: Product, rows: Range, columns: Range, otherwise: Callable[[], None]) -> None:
    """Writes one tile, with the code of `otherwise` for the launches that have many rows."""
    if p.mode == "any":
        otherwise()
        return
    few = p.rows < _most_rows(p.frame.spec) + 1
    if p.mode == "across":
        few &= p.b.const(_TUNING.least_depth - 1) < p.depth
    thin = (_DotProducts if p.mode == "across" else _ScaledRows)(p, _TUNING)
    p.b.branch(few, lambda: thin.multiply(rows, columns), otherwise)


class _Thin:
    """The product's scratch holds the sums, and from `staged` on the words of the rows."""

    def __init__(self, product: Product, tuning: Tuning, sums: int) -> None:
        self.product, self.tuning, self.b = product, tuning, product.b
        self.left, self.right = operands(product)
        self.staged = sums // LINE_BYTES * LINE_BYTES
        self.line = LINE_BYTES // bytes_of(product.right.element)
        self.plain = self.shared = arithmetic.plain(product.element)
        if self.left.dtype == self.right.dtype or product.element == "i32":
            self.shared = arithmetic.fastest(product.frame.machine, self.left.dtype, product.element, any_signs=True)

    def panels(self, columns: Range, height: Register, write: Callable[[Range, Register], None]) -> None:
        """Calls `write(panel, pitch)` for as many columns at a time as fit, with `height` rows of sums at zero."""
        p, b = self.product, self.b
        pitch = b.const(self.staged // LINE_BYTES) // height * LINE_BYTES

        def panel(part: Range) -> None:
            def clear(row: Register) -> None:
                count = (part[1] - part[0]).ceil_div(self.tuning.unit) * self.tuning.unit
                b.loop(row * pitch, row * pitch + count, p.lanes, lambda i: b.store(p.sums, i, p.zero))

            b.loop(0, height, 1, clear)
            write(part, pitch)

        b.chunks(columns, pitch, panel)

    def ahead(self, at: Register, length: Register, step: Register) -> Register:
        """What to prefetch at element `at` of a stream's line, if lines have this `length` and start `step` apart."""
        following = at + length.min(self.tuning.ahead_bytes // bytes_of(self.product.right.element))
        return self.b.select(following < length, following, following + (step - length))

    def accumulate(self, at: Register, total: Register) -> None:
        sums = self.product.sums
        self.b.store(sums, at, self.plain.add(total, self.b.load(sums, at, total.lanes)))


class _DotProducts(_Thin):
    """For a right operand that is contiguous along k, as the weight of a `linear` is.

    A vector holds a chunk of k from each of a *band* of rows, and meets the same chunk of one column, broadcast. So
    each weight is loaded once for a dozen rows, and few lanes are left to sum. A lone row's chunk is a whole vector.
    A *strip* is one column from each of `width` streams, and a row's sums are kept by strip until they are finished.
    """

    def __init__(self, product: Product, tuning: Tuning) -> None:
        super().__init__(product, tuning, product.capacity // 4)
        machine = product.frame.machine
        # LLVM loads all of a step's operands first, so those must fit in the registers beside the sums.
        self.width, self.height = tuning.dot_streams, machine.registers // 8
        as_stored = bytes_of(product.right.element) * self.shared.group == bytes_of(product.element)
        self.band = machine.vector_bytes // tuning.chunk_bytes if as_stored else 1

    def multiply(self, rows: Range, columns: Range) -> None:
        p, b = self.product, self.b

        def write(panel: Range, pitch: Register) -> None:
            def shared() -> Registers:
                return [self._panel(self.shared, self.band, self.height, rows, panel, pitch)]

            def lone() -> Registers:
                return [self._panel(self.plain, 1, 1, rows, panel, pitch)]

            alike = (self.shared, self.band) == (self.plain, 1)
            (summed,) = shared() if alike else b.branch(p.rows.eq(1), lone, shared, [pitch])
            b.loop(*rows, 1, lambda row: self._finish(row, panel, (row - rows[0]) * pitch, summed))

        self.panels(columns, p.rows.ceil_div(self.band) * self.band, write)

    def _finish(self, row: Register, panel: Range, at: Register, summed: Register) -> None:
        """Puts a row's sums in order over the staged rows, adds the depths from `summed` on, and applies the tail."""
        p, b, width = self.product, self.b, self.width
        strips = (panel[1] - panel[0]).ceil_div(width)
        squares = strips.ceil_div(width)

        def square(number: Register) -> None:
            # The last square may reach into the next stream, so it comes first.
            first = (squares - 1 - number) * width
            found = [b.load(p.sums, at + (first + i) * width, width) for i in range(width)]
            for i, vector in enumerate(b.transpose(found)):
                b.store(p.sums, strips * i + first + self.staged, vector)

        def rest(column: Register) -> None:
            place = column - panel[0] + self.staged
            b.store(p.sums, place, self._rest(row, column, summed, b.load(p.sums, place)))

        b.loop(0, squares, 1, square)
        b.branch(summed < p.depth, lambda: b.loop(*panel, 1, rest))
        p.finish_row(row, panel, b.const(self.staged))

    def _panel(self, how: Arithmetic, band: int, tallest: int, rows: Range, panel: Range, pitch: Register) -> Register:
        """Sums the whole chunks, and returns how deep they reach."""
        p, b = self.product, self.b
        chunk, span = p.lanes // band * how.group, p.lanes * how.group
        whole, bands = p.depth - p.depth % chunk, (rows[1] - rows[0]).ceil_div(band)
        # Equal blocks, of as many vectors of each row as fit. Rows are an odd number apart, to spread over the cache.
        room = b.const((p.capacity - self.staged) // p.lanes) // (p.rows.ceil_div(band) * band) - 1
        vectors = p.depth.ceil_div(span)
        vectors = vectors.ceil_div(vectors.ceil_div(room))
        apart = (vectors | 1) * p.lanes

        def block(depths: Range) -> None:
            self._stage(how, band, rows, depths, apart)

            def strip(number: Register) -> None:
                def tile(first: Register, height: int) -> None:
                    def dots() -> None:
                        starts = [(first + i) * band * apart + self.staged for i in range(height)]
                        totals = self._dots(how, band, starts, panel, number, depths)
                        for i in range(height):
                            at = (first + i) * band * pitch + number * self.width
                            self._fold(totals[i::height], band, at, pitch)

                    if height == 1:
                        dots()
                    else:
                        b.branch(first + (height - 1) < bands, dots, lambda: tile(first, height - 1))

                b.loop(0, bands, tallest, lambda first: tile(first, tallest))

            b.loop(0, (panel[1] - panel[0]).ceil_div(self.width), 1, strip)

        b.chunks((b.const(0), whole), vectors * span, block)
        return whole

    def _rest(self, row: Register, column: Register, first: Register, total: Register) -> Register:
        """Adds what lies past the last whole chunk."""
        p, b, chunk = self.product, self.b, self.product.lanes * self.shared.group

        def by_element() -> Registers:
            return [one_sum(p, row, column, (first, p.depth), total)]

        def masked() -> Registers:
            mask = b.first_lanes(p.depth - first, chunk)
            left, right = (
                converted(b.load(x.memory, x.start(line) + first, chunk, mask), x.dtype, p.element)
                for x, line in ((self.left, row), (self.right, column))
            )
            products = self.plain.multiply_add(left, right, b.const(0, p.element, chunk))
            return [self.plain.add(total, b.fold_lanes(products, self.plain.add))]

        if p.frame.machine.vector_bytes < 64:
            return by_element()[0]
        return b.branch(p.left_step.eq(1), masked, by_element, [total])[0]

    def _stage(self, how: Arithmetic, band: int, rows: Range, depths: Range, apart: Register) -> None:
        """Lays the words out as [band][chunk][row][word]. Rows past the end repeat the last."""
        p, b, chunk = self.product, self.b, self.product.lanes // band

        def row(number: Register) -> None:
            start = number // band * band * apart + number % band * chunk + self.staged

            def put(word: Register, words: Register) -> None:
                at = start + word // chunk * p.lanes + word % chunk
                for i in range(0, words.lanes, chunk):
                    b.store(p.sums, at + i * band, b.shuffle(words, words, range(i, min(i + chunk, words.lanes))))

            stage_line(p, how, self.left, (rows[0] + number).min(rows[1] - 1), depths, put)

        b.loop(0, (rows[1] - rows[0]).ceil_div(band) * band, 1, row)

    def _dots(
        self, how: Arithmetic, band: int, lefts: Registers, panel: Range, strip: Register, depths: Range
    ) -> Registers:
        """The lanes' sums, by column and then by band. Columns past the end repeat the last."""
        p, b, width = self.product, self.b, self.width
        chunk, count = p.lanes // band * how.group, panel[1] - panel[0]
        strips, origin = count.ceil_div(width), p.right_start + depths[0] + panel[0] * p.column_step
        rights = [origin + (strips * i + strip).min(count - 1) * p.column_step for i in range(width)]
        # A step prefetches as many cache lines as it reads, for each stream in turn.
        lines, apart = max(1, width * chunk // self.line), strips * p.column_step

        def step(number: Register, *totals: Register) -> Registers:
            k = number * chunk
            ahead = rights[0] + self.ahead(k // self.line * self.line, depths[1] - depths[0], p.column_step)
            for i in range(lines):
                b.prefetch(p.right, ahead + (number * lines % width + i) * apart, self.tuning.level)
            vectors = [b.load(p.sums, start + number * p.lanes, p.lanes) for start in lefts]
            updated: list[Register] = []
            for start in rights:
                words = how.words(b.load(p.right, start + k, chunk), self.right.dtype)
                words = b.shuffle(words, words, [i % words.lanes for i in range(p.lanes)])
                updated += [how.multiply_add(x, words, total) for x, total in zip(vectors, totals[len(updated) :])]
            return updated

        return b.loop(0, (depths[1] - depths[0]) // chunk, 1, step, [p.zero] * (len(lefts) * width))

    def _fold(self, totals: Registers, band: int, at: Register, pitch: Register) -> None:
        """Sums each row's lanes of a vector per column, by adding neighbours, and adds that to the rows' sums."""
        p, b, chunk = self.product, self.b, self.product.lanes // band
        half = chunk // 2
        evens = [i // chunk * chunk + i % half * 2 + i % chunk // half * p.lanes for i in range(p.lanes)]
        odds = [i + 1 for i in evens]
        for _ in range(chunk.bit_length() - 1):
            pairs = zip(totals[::2], totals[1::2] or totals)
            totals = [self.plain.add(b.shuffle(*pair, evens), b.shuffle(*pair, odds)) for pair in pairs]
        count = min(chunk, self.width)
        for row in range(band):
            for i, total in enumerate(totals):
                found = b.shuffle(total, total, range(row * chunk, row * chunk + count))
                self.accumulate(at + pitch * row + i * count, found)


class _ScaledRows(_Thin):
    """For a right operand that is contiguous along n. Several of its rows at a time are scaled and summed."""

    def __init__(self, product: Product, tuning: Tuning) -> None:
        super().__init__(product, tuning, product.capacity - tuning.most_rows * tuning.shared_depth)
        # A tile is two vectors wide, and has this many rows or three times as many.
        self.short = product.frame.machine.registers // 8

    def multiply(self, rows: Range, columns: Range) -> None:
        p, b, tuning = self.product, self.b, self.tuning

        def write(panel: Range, pitch: Register) -> None:
            # Tiles take the whole strips and words of several rows, and each row takes what is left.
            edge = b.select(p.rows.eq(1), panel[0], panel[1] - (panel[1] - panel[0]) % (2 * p.lanes))
            tiled, rest, zero = (panel[0], edge), (edge, panel[1]), b.const(0)
            whole, share = p.depth - p.depth % self.shared.group, p.depth // tuning.streams

            def by_tiles() -> None:
                b.chunks((zero, whole), tuning.shared_depth, lambda depths: self._shared(rows, tiled, depths, pitch))
                if self.shared.group > 1:
                    b.loop(whole, p.depth, 1, lambda k: self._add_rows(rows, tiled, [k], zero, pitch))

            def by_rows() -> None:
                def add(*depths: Register) -> None:
                    self._add_rows(rows, rest, depths, edge - panel[0], pitch)

                b.loop(0, share, 1, lambda k: add(*(k + share * i for i in range(tuning.streams))))
                b.loop(share * tuning.streams, p.depth, 1, add)

            b.branch(panel[0] < edge, by_tiles)
            b.branch(edge < panel[1], by_rows)
            b.loop(*rows, 1, lambda row: p.finish_row(row, panel, (row - rows[0]) * pitch))

        self.panels(columns, b.select(p.rows.eq(1), p.rows, p.rows.ceil_div(self.short) * self.short), write)

    def _add_rows(self, rows: Range, columns: Range, depths: Registers, at: Register, pitch: Register) -> None:
        p, b = self.product, self.b
        starts = [p.right_start + k * p.right_step + columns[0] for k in depths]

        def row(number: Register) -> None:
            loaded = [b.load(p.left, self.left.at(number, k)) for k in depths]
            scales = [b.spread(converted(x, self.left.dtype, p.element), p.lanes) for x in loaded]

            def step(i: Register, mask: Register | None) -> None:
                total, ahead = p.zero, self.ahead(i, columns[1] - columns[0], p.right_step)
                for scale, start in zip(scales, starts):
                    vector = self.plain.words(b.load(p.right, start + i, p.lanes, mask), self.right.dtype)
                    total = self.plain.multiply_add(scale, vector, total)
                    b.prefetch(p.right, start + ahead, self.tuning.level)
                self.accumulate(at + (number - rows[0]) * pitch + i, total)

            b.lane_loop(0, columns[1] - columns[0], p.lanes, step, peel=p.frame.machine.vector_bytes < 64)

        b.loop(*rows, 1, row)

    def _shared(self, rows: Range, columns: Range, depths: Range, pitch: Register) -> None:
        p, b, how, apart = self.product, self.b, self.shared, self.tuning.shared_depth
        count = (rows[1] - rows[0]).ceil_div(self.short) * self.short  # Rows past the end repeat the last.

        def stage(row: Register) -> None:
            def put(word: Register, words: Register) -> None:
                b.store(p.sums, row * apart + word + self.staged, words)

            stage_line(p, how, self.left, (rows[0] + row).min(rows[1] - 1), depths, put)

        def strip(column: Register) -> None:
            def tile(first: Register, height: int) -> None:
                places = [
                    (first + i) * pitch + column - columns[0] + v * p.lanes for i in range(height) for v in (0, 1)
                ]

                def step(word: Register, *totals: Register) -> Registers:
                    starts = [
                        p.right_start + (depths[0] + word * how.group + i) * p.right_step for i in range(how.group)
                    ]
                    for start in starts:
                        for i in range(0, 2 * p.lanes, self.line):
                            b.prefetch(p.right, start + p.right_step * apart + column + i, self.tuning.level)
                    loaded = [b.load(p.right, start + column, 2 * p.lanes) for start in starts]
                    both = how.interleaved(loaded, self.right.dtype)
                    vectors = [b.shuffle(both, both, range(i, i + p.lanes)) for i in (0, p.lanes)]
                    updated = []
                    for i in range(height):
                        scale = b.spread(b.load(p.sums, (first + i) * apart + word + self.staged), p.lanes)
                        updated += [how.multiply_add(scale, x, totals[2 * i + v]) for v, x in enumerate(vectors)]
                    return updated

                totals = b.loop(0, (depths[1] - depths[0]) // how.group, 1, step, [p.zero] * len(places))
                for place, total in zip(places, totals):
                    self.accumulate(place, total)

            tall = count - count % (3 * self.short)
            b.loop(0, tall, 3 * self.short, lambda row: tile(row, 3 * self.short))
            b.loop(tall, count, self.short, lambda row: tile(row, self.short))

        b.loop(0, count, 1, stage)
        b.loop(*columns, 2 * p.lanes, strip)
