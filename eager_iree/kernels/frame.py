"""What every kernel starts with: its bindings, its scalars, and its share of the work.

How to call a kernel:

- Its bindings are the spec's storages, in order, and then one that holds a `Grid`'s words, 64 bits each,
  and on the CPU one word more. If that is 1, the kernel first turns off IREE's flushing of subnormal numbers.
- On a GPU, the first word after the scalars is 0, or else a guard's flag, which makes the kernel do nothing.
  A kernel whose grids have `scratch_bytes` takes one more binding.
- It is dispatched over `Grid.groups` workgroups along x. On the CPU any other count is right too, since a
  workgroup loops over the tiles; it reads only `workgroup_id_x`, `workgroup_count_x`, `binding_ptrs` and
  `local_memory` of IREE's executable-library ABI, and nothing of the environment.
- A CPU kernel keeps no arrays on the stack. Its scratch is the workgroup's `local_memory`, and its export declares
  how much it needs, which is never more than `SCRATCH_BYTES`. IREE's drivers supply that themselves, `local-task`
  up to its flag `--task_worker_local_memory`, which by default is the size of the L2 cache.
- A caller that bypasses the drivers gives each thread `SCRATCH_BYTES` of its own, best aligned to 64. They need
  not be cleared, and hold nothing from one call to the next.
"""

from typing import NamedTuple

from ..core.elements import ELEMENTS
from ..core.spec import SCRATCH_BYTES, Spec
from .builder import Builder, Memory, Register, bytes_of
from .cpu.choices import find_choices
from .linalg import Formula

_CACHE_LINE = 64


class Machine(NamedTuple):
    """What an emitter knows of its target. `vector_bytes` is 0 on a GPU, where each thread computes scalars.

    `features` are a CPU's, by LLVM's names.
    """

    vector_bytes: int
    registers: int
    has_f64: bool
    features: frozenset[str] = frozenset()
    divides_exactly: bool = True

    @property
    def is_gpu(self) -> bool:
        return not self.vector_bytes


class Frame:
    """One kernel's function while it is written, with its bindings and scalars loaded."""

    def __init__(self, spec: Spec, formula: Formula, machine: Machine, layout: str) -> None:
        self.spec, self.formula, self.machine, self.layout = spec, formula, machine, layout
        self.builder = b = Builder()
        self.scratch_bytes = 0
        self.choices = {} if machine.is_gpu else find_choices(formula)
        stored = [ELEMENTS[binding.dtype] for binding in spec.bindings]
        elements = [element.on_gpu if machine.is_gpu else element.on_cpu for element in stored] + ["i64"]
        # Only the types need a length: the scheduler has kept every access within its storage.
        length = (1 << 31) - 1 if machine.is_gpu else 1 << 56
        *self.bindings, self.words = (b.binding(layout, i, element, length) for i, element in enumerate(elements))
        words = [b.index(b.load(self.words, i)) for i in range(spec.geometry_length)]
        geometry = spec.geometry(words)
        self.sizes: list[Register] = list(geometry.sizes)  # type: ignore[arg-type]
        self.accesses: list[tuple[Register, list[Register]]] = geometry.accesses  # type: ignore[assignment]
        self.values = [self._value(spec.geometry_length + i, dtype) for i, dtype in enumerate(spec.value_dtypes)]

    def _value(self, position: int, dtype: str) -> Register:
        word = self.builder.load(self.words, position)
        if dtype == "i1":
            return self.builder.compare("ne", word, 0)
        if dtype.endswith("32"):
            word = word.cast("arith.trunci", "i32")
        return word.cast("arith.bitcast", dtype) if dtype.startswith("f") else word

    def launch_word(self, number: int) -> Register:
        """One of the words that follow the scalars."""
        return self.builder.index(self.builder.load(self.words, self.spec.geometry_length + len(self.values) + number))

    def scratch(self, count: int, element: str) -> Memory:
        """An array in a CPU workgroup's local memory."""
        self.scratch_bytes += -(-count * bytes_of(element) // _CACHE_LINE) * _CACHE_LINE
        if self.scratch_bytes > SCRATCH_BYTES:
            raise ValueError(f"the kernel needs more than {SCRATCH_BYTES:,} bytes of scratch")
        return self.builder.local(count, element, _CACHE_LINE)
