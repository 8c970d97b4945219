"""What has run, and where."""

import collections
import dataclasses
from typing import Any


@dataclasses.dataclass(slots=True)
class Stats:
    """Counts since the last `reset_stats()`. It prints as a table, and can be indexed by field name.

    `fallbacks` are ops that PyTorch computed. `random_draws` (numbers from PyTorch's generator) and
    `host_reads` (`item` and the like) also involve the host, but are not fallbacks.
    """

    ops: int = 0
    launches: int = 0
    compiles: int = 0
    disk_hits: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    host_reads: int = 0
    fallbacks: dict[str, int] = dataclasses.field(default_factory=collections.Counter)
    fallback_reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    random_draws: dict[str, int] = dataclasses.field(default_factory=collections.Counter)

    def __getitem__(self, name: str) -> Any:
        return self._fields()[name]

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def snapshot(self) -> "Stats":
        return Stats(**{name: dict(v) if isinstance(v, dict) else v for name, v in self._fields().items()})  # type: ignore[arg-type]

    def reset(self) -> None:
        for name, value in Stats()._fields().items():
            setattr(self, name, value)

    def __str__(self) -> str:
        rows = [(name, value, "") for name, value in self._fields().items() if isinstance(value, int)]
        for name, reasons in (("random_draws", {}), ("fallbacks", self.fallback_reasons)):
            rows.append((name, sum(self[name].values()), ""))
            rows += [(f"  {op}", count, reasons.get(op, "")) for op, count in sorted(self[name].items())]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:<{width}} {count:>14,}  {note}".rstrip() for name, count, note in rows)


counters = Stats()
