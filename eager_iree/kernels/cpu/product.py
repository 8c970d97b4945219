"""What the CPU's matrix products share: their operands, the loop over tiles, and the elementwise tail."""

import abc

from ..builder import Register, bytes_of, dot, product, unravel
from ..frame import Frame
from ..point import Point, uniform_instructions, widen
from .tiles import Range, for_each_tile


class Product(abc.ABC):
    """A product's kernel while it is written. `sums` is scratch for `capacity` sums that await the tail."""

    def __init__(self, frame: Frame, capacity: int) -> None:
        self.frame, self.b, spec = frame, frame.builder, frame.spec
        self.batch, self.m, self.n, self.k = spec.groups
        self.rows, self.columns, self.depth = (product(frame.sizes[dims]) for dims in (self.m, self.n, self.k))
        loads = [node for node in spec.nodes if node.op == "load"][:2]
        self.left, self.right = (frame.bindings[node.attr[0]] for node in loads)
        self.operand_dtype, self.right_dtype = (node.dtype for node in loads)
        self.result = next(i for i, found in enumerate(frame.formula.instructions) if found.op == "matmul")
        # torch-mlir sums int32 in 64 bits, and keeps only the low half.
        self.element = frame.formula.instructions[self.result].type.replace("i64", "i32")
        self.lanes = frame.machine.vector_bytes // bytes_of(self.element)
        self.mode = spec.accesses[1].step
        self.capacity, self.sums = capacity, frame.scratch(capacity, self.element)
        self.zero = self.b.const(0, self.element, self.lanes)
        self.left_step, self.right_step = (strides[-1] for _, strides in frame.accesses[:2])
        self.column_step = frame.accesses[1][1][self.n.stop - 1]

    @abc.abstractmethod
    def multiply(self, rows: Range, columns: Range) -> None:
        """Writes one tile of the product whose operands begin at `left_start` and `right_start`."""

    def widen(self, value: Register) -> Register:
        return widen(value, self.operand_dtype)

    def offset(self, access: int, dims: slice, flat: Register) -> Register:
        """How far an operand moves for a flat index over one group of dimensions."""
        return dot(unravel(flat, self.frame.sizes[dims]), self.frame.accesses[access][1][dims])

    def emit(self) -> None:
        frame, batch_sizes = self.frame, self.frame.sizes[self.batch]

        def one_batch(number: Register, rows: Range, columns: Range) -> None:
            self.coordinates = unravel(number, batch_sizes)
            self.left_start, self.right_start = (
                start + dot(self.coordinates, strides) for start, strides in frame.accesses[:2]
            )
            self.multiply(rows, columns)

        def tile(batches: Range, rows: Range, columns: Range) -> None:
            self.b.loop(*batches, 1, lambda number: one_batch(number, rows, columns))

        for_each_tile(frame, [product(batch_sizes), self.rows, self.columns], tile)

    def finish_row(self, row: Register, columns: Range, at: Register) -> None:
        """Applies the tail to the sums of one row, which start at `at`, and stores the results."""
        b, zero = self.b, self.b.const(0)
        # Every access but the operands steps through a group of dimensions as through its last one.
        before = [zero] * (self.m.stop - self.m.start - 1)
        lane_dim = self.n.stop - 1
        line = Point(self.frame, [*self.coordinates, *before, row, *before, zero], lane_dim, self.lanes)
        line.compute(uniform_instructions(self.frame))

        def vector(column: Register, mask: Register | None) -> None:
            point = line.at(lane_dim, [column], mask)
            sums = b.load(self.sums, at + column - columns[0], self.lanes)
            wanted = self.frame.formula.instructions[self.result].type
            point.known[self.result] = sums if wanted == self.element else sums.cast("arith.extsi", wanted)
            point.finish(self.frame.spec.stores)

        # Masked stores are slow without mask registers.
        b.lane_loop(*columns, self.lanes, vector, peel=self.frame.machine.vector_bytes < 64)
