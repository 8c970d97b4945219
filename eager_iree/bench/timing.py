"""Times several implementations of one piece of work, in turns, so that drift hits them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

# Long enough for PyTorch's and IREE's idle workers to go to sleep, so that neither slows the other's turn.
_PAUSE_SECONDS = 0.01


class Timing(NamedTuple):
    """Seconds per call: the median of the rounds, and their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive") if len(samples) > 1 else samples * 3
        return cls(median, low, high)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        return (self.high - self.low) / 2 / self.median


class Contender(NamedTuple):
    """`finish` waits for whatever `call` has left pending."""

    call: Callable[[], object]
    finish: Callable[[], object] = lambda: None


def time_calls(contender: Contender, calls: int = 1) -> float:
    call, start = contender.call, time.perf_counter()
    for _ in range(calls):
        call()
    contender.finish()
    return (time.perf_counter() - start) / calls


def race(contenders: Mapping[str, Contender], rounds: int, seconds: float) -> dict[str, Timing]:
    """Each contender runs for about `seconds` per round, after one call to warm the caches."""
    calls = {}
    for name, contender in contenders.items():
        time_calls(contender)
        calls[name] = max(1, int(seconds / time_calls(contender)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(_PAUSE_SECONDS)
            if calls[name] > 1:
                time_calls(contender)
            samples[name].append(time_calls(contender, calls[name]))
    return {name: Timing.of(found) for name, found in samples.items()}
