"""Asks torch-mlir whether it can lower a module. The answer depends on the op's arguments, so no table holds it."""

import json

from ..core.source import AtenSource
from .cache import Entry, disk_cache
from .key import key_for
from .pool import Pool
from .worker import Failure

# A worker of its own: an answer takes milliseconds, and must not wait behind a batch of compiles.
_pool = Pool(most_workers=1)


def probe(source: AtenSource) -> list[int] | Failure:
    """If the source reaches linalg, the positions of the arguments that IREE may overwrite.

    It waits for a worker, unless the disk cache has the answer.
    """
    cache, symbol = disk_cache(), key_for(source, None, "probe").symbol
    entry = cache.read(symbol)
    if entry is not None:
        return json.loads(entry.module) if entry.failure is None else Failure.restored(entry.failure)
    try:
        at_risk = _pool.run("overwriting.arguments_at_risk", source)
    except Failure as failure:
        if not failure.transient:
            cache.write(symbol, Entry([symbol], b"", failure.record()))
        return failure
    cache.write(symbol, Entry([symbol], json.dumps(at_risk).encode()))
    return at_risk
