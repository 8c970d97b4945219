"""A fused region's inputs as they were before it ran, from which its ops can be run again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..compat.torch import Op
from ..core.spec import Number
from ..core.storage import Layout, Storage
from ..dispatch.dispatcher import dispatch
from ..dispatch.fusion import Region
from ..dispatch.transfer import read_bytes
from ..lowering.call import Call, flatten, substitute
from .snapshot import Replay, computes, widened

RunOp = Callable[[Op, tuple, dict[str, Any]], Any]


class _Place(NamedTuple):
    slot: int
    layout: Layout
    offset: int


class _Member(NamedTuple):
    call: Call
    operands: list[_Place]
    numbers: Sequence[Number]
    results: list[_Place]


class RegionSnapshot(Replay):
    """Its arguments are the region's input storages, each as a vector. Its outputs are the results that were stored,
    and what was written in place. It is `partial` if a result was never computed, since nothing wanted it.

    It is made while the queue runs the region, so it reads storages directly. Use it inside `internals.unobserved()`.
    """

    fused = True

    def __init__(self, region: Region) -> None:
        self._slots: dict[Storage, int] = {}
        self._members: list[_Member] = []
        self._inputs: dict[int, torch.Tensor] = {}
        self._outputs: dict[int, tuple[Storage, _Place]] = {}
        stored = set(region.outputs)
        unused: set[Storage] = set()
        for plan, storages, values, _ in region.jobs():
            call, count = plan.call, len(plan.call.operands)
            operands = [self._operand(*given) for given in zip(storages, (x.layout for x in call.operands), values)]
            results = [
                _Place(self._slot(storage), layout, 0) for storage, layout in zip(storages[count:], plan.layouts)
            ]
            self._members.append(_Member(call, operands, values[count:], results))
            if not computes(call.signature.op):  # Its results are blank, until an op writes them.
                continue
            unused = unused.difference(storages[:count]) | (set(storages[count:]) - stored)
            written = [(storages[i], operands[i]) for i in plan.lowered.outputs.targets]
            for storage, place in [*written, *zip(storages[count:], results)]:
                if storage in stored or place.slot in self._inputs:
                    self._outputs[place.slot] = storage, place
        self.partial = bool(unused)
        name = " + ".join(member.call.signature.name for member in self._members)
        super().__init__(name, self._members[0].call.device, tuple(self._inputs.values()), {}, writes=True)

    def _slot(self, storage: Storage) -> int:
        return self._slots.setdefault(storage, len(self._slots))

    def _operand(self, storage: Storage, layout: Layout, offset: Number) -> _Place:
        if storage not in self._slots:
            self._inputs[self._slot(storage)] = _contents(storage, layout)
        return _Place(self._slots[storage], layout, int(offset))

    def read_outputs(self) -> list[torch.Tensor]:
        """Call it as soon as the region has run. It lets go of the storages."""
        found = [_view(_contents(storage, place.layout), place) for storage, place in self._outputs.values()]
        self.release()
        return found

    def release(self) -> None:
        self._slots.clear()
        self._outputs = {slot: (Storage(0), place) for slot, (_, place) in self._outputs.items()}

    def through(self, run: RunOp, args: Sequence[torch.Tensor], wide: bool = False) -> list[Any]:
        """Gives each op to `run` in turn."""
        flats = dict(zip(self._inputs, args))
        for call, operands, numbers, results in self._members:
            arguments = call.fill([_view(flats[place.slot], place, wide) for place in operands], numbers)
            if wide:
                arguments = substitute(arguments, lambda x: x if isinstance(x, torch.Tensor) else widened(x))
            values = [x for x in flatten(run(call.signature.op, *arguments)) if x is not None]
            for place, value in zip(results, values):
                flats[place.slot] = value.as_strided((place.layout.nbytes // place.layout.dtype.itemsize,), (1,))
        return [_view(flats[slot], place, wide) for slot, (_, place) in self._outputs.items()]

    def _in_pytorch(self, args: Any, kwargs: dict[str, Any], wide: bool) -> list[Any]:
        return self.through(lambda op, a, k: op(*a, **k), args, wide)

    def _on_device(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return self.through(lambda op, a, k: dispatch(op, a, k, self.device), args)


def _contents(storage: Storage, layout: Layout) -> torch.Tensor:
    whole = storage.nbytes - storage.nbytes % layout.dtype.itemsize
    return (
        read_bytes(layout.device, storage, 0, whole).view(layout.dtype) if whole else torch.empty(0, dtype=layout.dtype)
    )


def _view(flat: torch.Tensor, place: _Place, wide: bool = False) -> torch.Tensor:
    dtype = widened(place.layout.dtype) if wide else place.layout.dtype
    return (flat if flat.dtype == dtype else flat.view(dtype)).as_strided(*place.layout.meta[:2], place.offset)
