"""Groups the writes of a traced call into clusters, each of which becomes one kernel, and orders them.

A call reads its operands as they were before it. So writes to operands run last, and a cluster that
would still see one (`s[1:] = s[:-1] * 2`) computes into a temporary first.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence

from ..core import strides as st
from ..core.spec import MAX_STORAGES
from .nodes import ANCHORS, READERS, Anchor, Buffer, Place, Value, Write, walk

_LAST = 1 << 30
# The most nodes that merging may gather in one kernel.
_MAX_NODES = 1024

_depth = operator.attrgetter("depth")


class Cluster:
    """Writes that one kernel makes, and the `nodes` that it computes for them, operands first.

    It `reads` these buffers, and runs after every cluster of less `depth`. One that is not `joinable` stays alone.
    """

    __slots__ = ("anchor", "depth", "in_place", "joinable", "nodes", "reads", "writes", "written")

    def __init__(self, write: Write) -> None:
        buffer = write.buffer
        self.writes, self.written, self.depth = write.with_twin, {buffer}, 0
        self.in_place = buffer.slot is not None
        self.joinable = write.index is None and len(buffer.writes) == 1
        self.nodes = dict.fromkeys(walk(write.roots, self.resolve))
        self.reads: dict[Buffer, None] = {} if buffer.over is None else {buffer.over: None}
        self.anchor: Anchor | None = None
        for node in self.nodes:
            if node.op in READERS:
                for source in node.sources:
                    self.reads[source] = None
            if self.anchor is None and node.op in ANCHORS:
                self.anchor = node.anchor

    def resolve(self, node: Value) -> Value:
        """The load that stands for `node` if an earlier kernel has stored it."""
        stored = node.stored
        return node if stored is None or stored.attr.buffer in self.written else stored

    @property
    def domain(self) -> st.Shape:
        return self.writes[0].shape if self.anchor is None else self.anchor.domain

    @property
    def links(self) -> list[Value | Anchor]:
        """What another cluster must share with it to gain from joining it: a tensor, or else a 0-dim product."""
        tensors: list[Value | Anchor] = [node for node in self.nodes if node.shape]
        return [*tensors, self.anchor] if self.anchor is not None and self.anchor.kind == "matmul" else tensors

    def admits(self, other: "Cluster", max_storages: int) -> bool:
        if other.anchor not in (None, self.anchor):
            return False
        shape = other.writes[0].shape
        if not (shape == self.domain if self.anchor is None else self.anchor.admits(shape)):
            return False
        if len(self.reads.keys() | other.reads.keys()) + len(self.writes) + len(other.writes) > max_storages:
            return False
        added = other.nodes.keys() - self.nodes.keys()
        # Apart, clusters that have most of their nodes in common would each be about as large.
        return len(self.nodes) + len(added) <= _MAX_NODES or len(added) < len(other.nodes) // 2

    def absorb(self, other: "Cluster") -> None:
        self.writes += other.writes
        self.written |= other.written
        self.nodes |= other.nodes
        self.reads |= other.reads
        self.in_place |= other.in_place


def schedule(targets: Sequence[Buffer], done: set[Buffer], max_storages: int = MAX_STORAGES) -> list[Cluster]:
    """The clusters that fill `targets`, given that the buffers `done` are filled. Adds to `done`."""
    while True:
        clusters = _collect(targets, done)
        if len(clusters) > 1:
            levels = itertools.groupby(clusters, _depth)
            clusters = [cluster for _, level in levels for cluster in _merge(list(level), max_storages)]
        if not _store_shared_anchors(clusters) and not _spill_hazards(clusters):
            for cluster in clusters:
                done |= cluster.written
            return _as_needed(clusters) if len(clusters) > 1 else clusters


def _as_needed(clusters: list[Cluster]) -> list[Cluster]:
    """Makes each temporary as late as it can and uses it as early, so that few are alive at once."""
    last: dict[Buffer, Cluster] = {}
    needs: dict[Cluster, list[Cluster]] = {}
    users: dict[Cluster, list[Cluster]] = {cluster: [] for cluster in clusters}
    for cluster in clusters:
        written = [write.buffer for write in cluster.writes]
        needs[cluster] = [last[buffer] for buffer in (*written, *cluster.reads) if buffer in last]
        for need in () if cluster.in_place else needs[cluster]:
            users[need].append(cluster)
        for buffer in written:
            if buffer.slot is None:
                last[buffer] = cluster
    order: dict[Cluster, None] = {}
    stack = [cluster for cluster in reversed(clusters) if cluster.in_place]
    stack += [cluster for cluster in reversed(clusters) if not users[cluster] and not cluster.in_place]
    while stack:
        cluster = stack[-1]
        missing = [need for need in needs[cluster] if need not in order]
        if missing:
            stack += reversed(missing)
        elif stack.pop() not in order:
            order[cluster] = None
            stack += [user for user in reversed(users[cluster]) if all(map(order.__contains__, needs[user]))]
    return list(order)


def _collect(targets: Sequence[Buffer], done: set[Buffer]) -> list[Cluster]:
    """One cluster per write, by depth: the length of the longest chain of temporaries that it needs."""
    clusters: dict[Buffer, list[Cluster]] = {}
    needs: dict[Buffer, list[Buffer]] = {}
    depths: dict[Buffer, int] = {}
    order: list[Cluster] = []
    stack = [target for target in reversed(targets) if target not in done]
    while stack:
        buffer = stack[-1]
        if buffer not in clusters:
            clusters[buffer] = own = list(map(Cluster, buffer.writes))
            reads = {read: None for cluster in own for read in cluster.reads if read.slot is None and read not in done}
            assert buffer not in reads, "a temporary was read before its last write"
            needs[buffer] = list(reads)
            stack += [need for need in reversed(reads) if need not in clusters]
            continue
        stack.pop()
        if buffer not in depths:
            depth = max(map(depths.__getitem__, needs[buffer]), default=0)
            for cluster in clusters[buffer]:
                depth = cluster.depth = depth + 1
            depths[buffer] = depth
            order += clusters[buffer]
    if len(order) > 1:
        _postpone(targets, clusters, set().union(*needs.values()))
        # Anchored clusters come first, since the others join them.
        order.sort(key=lambda cluster: (cluster.depth, cluster.anchor is None and cluster.joinable))
    return order


def _postpone(targets: Sequence[Buffer], clusters: dict[Buffer, list[Cluster]], needed: set[Buffer]) -> None:
    """Moves the targets that nothing reads to the end, where they can join one another."""
    early = {(c.depth, c.anchor) for buffer in needed for c in clusters[buffer] if c.anchor is not None}
    for buffer in targets:
        if buffer not in needed:
            for number, cluster in enumerate(reversed(clusters.get(buffer, []))):
                if buffer.slot is None and len(buffer.writes) == 1 and (cluster.depth, cluster.anchor) in early:
                    continue  # It can share its anchor with a temporary's cluster.
                cluster.depth = _LAST - (0 if buffer.slot is not None else number)


def _merge(level: list[Cluster], max_storages: int) -> Iterable[Cluster]:
    """Joins those clusters of one depth that compute or read the same tensors."""
    if len(level) == 1:
        return level
    merged: dict[Cluster, int] = {}
    # For each link, the latest few clusters that have it. Trying them all would take quadratic time.
    holders: dict[Value | Anchor, list[Cluster]] = {}
    for position, cluster in enumerate(level):
        links = cluster.links if cluster.joinable else []
        related = {holder for link in links for holder in holders.get(link, ()) if holder in merged}
        hosts = [host for host in sorted(related, key=merged.__getitem__) if host.admits(cluster, max_storages)]
        host = hosts[0] if hosts else cluster
        if hosts:
            host.absorb(cluster)
        else:
            merged[cluster] = position
        # This cluster may be the link between others that had nothing in common so far.
        for other in hosts[1:]:
            if host.admits(other, max_storages):
                host.absorb(other)
                links += other.links
                del merged[other]
        for link in links:
            if host not in (found := holders.setdefault(link, [])):
                found.append(host)
                del found[:-MAX_STORAGES]
    return sorted(merged, key=operator.attrgetter("in_place"))


def _store_shared_anchors(clusters: list[Cluster]) -> bool:
    """Stores the reductions and products that several clusters would each compute."""
    owner: dict[Value, Cluster] = {}
    changed = False
    for cluster in clusters:
        for node in () if cluster.anchor is None else cluster.nodes:
            if node.op in ANCHORS and owner.setdefault(node, cluster) is not cluster and node.stored is None:
                node.realize()
                changed = True
    return changed


def _reads_own_element(node: Value, write: Write) -> bool:
    if node.op != "load" or write.index is not None or node.dtype != write.value.dtype:
        return False
    place = node.attr.moved(0, st.pad(node.attr.strides, len(write.shape)))
    return any(place == one.place for one in write.with_twin)


def _spill_hazards(clusters: list[Cluster]) -> bool:
    """Makes the clusters that would see an operand's new contents compute into temporaries."""
    written: set[Buffer] = set()
    changed = False
    for cluster in clusters:
        own = {write.buffer: write for write in reversed(cluster.writes) if write.buffer.slot is not None}
        if not written.isdisjoint(cluster.reads) or (own and _reads_other_elements(cluster, own)):
            for write in cluster.writes:
                _spill(write)
            changed = True
        written.update(own)
    return changed


def _reads_other_elements(cluster: Cluster, own: dict[Buffer, Write]) -> bool:
    reads = ((node, source) for node in cluster.nodes if node.op in READERS for source in node.sources)
    return any(source in own and not _reads_own_element(node, own[source]) for node, source in reads)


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
