"""Groups the writes of a traced call into kernels, and orders them.

A call reads its operands as they were before it. So writes to operands run last, and a kernel that
would still see one (`s[1:] = s[:-1] * 2`) computes into a temporary first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core import strides as st
from .nodes import Anchor, Buffer, Place, Value, Write, walk

_LAST = 1 << 30
# The most storages that merging may gather in one kernel; IREE's devices allow 32 bindings.
_MAX_BUFFERS = 24


@dataclass(eq=False)
class Cluster:
    writes: list[Write]
    nodes: dict[Value, None]
    anchor: Anchor | None
    depth: int = 0

    def resolve(self, node: Value) -> Value:
        """The load that stands for `node` if an earlier kernel has stored it."""
        stored = node.stored
        if stored is None or any(stored.attr.buffer is write.buffer for write in self.writes):
            return node
        return stored

    @property
    def domain(self) -> st.Shape:
        return self.writes[0].shape if self.anchor is None else self.anchor.domain

    def reads(self) -> Iterator[tuple[Buffer, Value]]:
        return ((buffer, node) for node in self.nodes for buffer in node.sources)


def schedule(targets: Sequence[Buffer], done: set[Buffer]) -> list[Cluster]:
    """The kernels that fill `targets`, given that the buffers `done` are filled. Adds to `done`."""
    while True:
        kernels = _merge(_collect(targets, done))
        if not _store_shared_anchors(kernels) and not _spill_hazards(kernels):
            done.update(write.buffer for kernel in kernels for write in kernel.writes)
            return _as_needed(kernels)


def _as_needed(kernels: list[Cluster]) -> list[Cluster]:
    """Makes each temporary as late as it can and uses it as early, so that few are alive at once."""
    last: dict[Buffer, Cluster] = {}
    needs: dict[Cluster, list[Cluster]] = {}
    users: dict[Cluster, list[Cluster]] = {kernel: [] for kernel in kernels}
    in_place = [kernel for kernel in kernels if any(write.buffer.slot is not None for write in kernel.writes)]
    for kernel in kernels:
        buffers = [write.buffer for write in kernel.writes] + [buffer for buffer, _ in kernel.reads()]
        needs[kernel] = [last[buffer] for buffer in buffers if buffer in last]
        for need in needs[kernel] if kernel not in in_place else ():
            users[need].append(kernel)
        last.update({write.buffer: kernel for write in kernel.writes if write.buffer.slot is None})
    order: dict[Cluster, None] = {}
    stack = in_place[::-1] + [kernel for kernel in reversed(kernels) if not users[kernel] and kernel not in in_place]
    while stack:
        kernel = stack[-1]
        missing = [need for need in needs[kernel] if need not in order]
        if missing:
            stack += reversed(missing)
        elif stack.pop() not in order:
            order[kernel] = None
            stack += [user for user in reversed(users[kernel]) if all(need in order for need in needs[user])]
    return list(order)


def _kernel_of(write: Write) -> Cluster:
    kernel = Cluster([write], {}, None)
    kernel.nodes = dict.fromkeys(walk(write.roots, kernel.resolve))
    kernel.anchor = next((n.anchor for n in kernel.nodes if n.op in ("reduce", "scan", "matmul")), None)
    return kernel


def _collect(targets: Sequence[Buffer], done: set[Buffer]) -> list[Cluster]:
    """One kernel per write, each with the depth of the longest chain of temporaries that it needs."""
    kernels: dict[Buffer, list[Cluster]] = {}
    needs: dict[Buffer, list[Buffer]] = {}
    depths: dict[Buffer, int] = {}
    order: list[Cluster] = []
    stack = [target for target in reversed(targets) if target not in done]
    while stack:
        buffer = stack[-1]
        if buffer not in kernels:
            kernels[buffer] = [_kernel_of(write) for write in buffer.writes]
            reads = dict.fromkeys(read for kernel in kernels[buffer] for read, _ in kernel.reads())
            needs[buffer] = [b for b in reads if b.slot is None and b not in done]
            assert buffer not in needs[buffer], "a temporary was read before its last write"
            stack.extend(need for need in reversed(needs[buffer]) if need not in kernels)
            continue
        stack.pop()
        if buffer not in depths:
            depth = max((depths[need] for need in needs[buffer]), default=0)
            for kernel in kernels[buffer]:
                depth = kernel.depth = depth + 1
            depths[buffer] = depth
            order += kernels[buffer]
    needed = {need for found in needs.values() for need in found}
    early = {(k.depth, k.anchor) for buffer in needed for k in kernels.get(buffer, []) if k.anchor is not None}
    for buffer in targets:
        if buffer not in needed:
            for number, kernel in enumerate(reversed(kernels.get(buffer, []))):
                if buffer.slot is None and len(buffer.writes) == 1 and (kernel.depth, kernel.anchor) in early:
                    continue  # It can share its anchor with a temporary's kernel.
                kernel.depth = _LAST - (0 if buffer.slot is not None else number)
    # Anchored kernels come first, since the others join them.
    return sorted(order, key=lambda kernel: (kernel.depth, kernel.anchor is None and _is_single(kernel)))


def _is_single(kernel: Cluster) -> bool:
    return all(write.index is None and len(write.buffer.writes) == 1 for write in kernel.writes)


def _can_join(host: Cluster, kernel: Cluster) -> bool:
    if host.depth != kernel.depth or kernel.anchor not in (None, host.anchor):
        return False
    shape = kernel.writes[0].shape
    fits = shape == host.domain if host.anchor is None else host.anchor.admits(shape)
    if not (fits and _is_single(host) and _is_single(kernel)):
        return False
    if not any(node in host.nodes for node in kernel.nodes if node.shape):
        return kernel.anchor is not None and kernel.anchor.kind == "matmul"  # a 0-dim product
    buffers = {buffer for part in (host, kernel) for buffer, _ in part.reads()}
    return len(buffers) + len(host.writes) < _MAX_BUFFERS


def _merge(kernels: list[Cluster]) -> list[Cluster]:
    merged: list[Cluster] = []
    for kernel in kernels:
        hosts = [host for host in merged if _can_join(host, kernel)]
        for host in hosts[:1]:
            host.writes += kernel.writes
            host.nodes |= kernel.nodes
            # This kernel may be the link between groups that had nothing in common so far.
            for other in hosts[1:]:
                if _can_join(host, other):
                    host.writes += other.writes
                    host.nodes |= other.nodes
                    merged.remove(other)
        if not hosts:
            merged.append(kernel)
    return sorted(merged, key=lambda k: (k.depth, any(w.buffer.slot is not None for w in k.writes)))


def _store_shared_anchors(kernels: list[Cluster]) -> bool:
    """Stores the reductions and products that several kernels would each compute."""
    owner: dict[Value, Cluster] = {}
    changed = False
    for kernel in kernels:
        for node in kernel.nodes:
            shared = node.op in ("reduce", "scan", "matmul") and owner.setdefault(node, kernel) is not kernel
            if shared and node.stored is None:
                node.realize()
                changed = True
    return changed


def _reads_own_element(node: Value, write: Write) -> bool:
    if node.op != "load" or write.index is not None or node.dtype != write.value.dtype:
        return False
    return node.attr._replace(strides=st.pad(node.attr.strides, len(write.shape))) == write.place


def _spill_hazards(kernels: list[Cluster]) -> bool:
    """Makes the first kernel that would see an operand's new contents compute into temporaries."""
    written: set[Buffer] = set()
    for kernel in kernels:
        own = {write.buffer: write for write in kernel.writes if write.buffer.slot is not None}
        for buffer, node in kernel.reads():
            if buffer in written or (buffer in own and not _reads_own_element(node, own[buffer])):
                for write in kernel.writes:
                    _spill(write)
                return True
        written.update(own)
    return False


def _spill(write: Write) -> None:
    def held(value: Value) -> Value:
        place: Place | None = value.attr if value.op == "load" else None
        if place is not None and place.buffer is not None and place.buffer.slot is None:
            return value
        target = value.blank(value.shape, value.dtype)
        target.assign(value)
        return target

    write.value = held(write.value)
    write.index = write.index and held(write.index)
    write.mask = write.mask and held(write.mask)
