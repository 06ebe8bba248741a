"""Interleaved timing, so that a change in the machine's speed reaches every contender alike."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

# Does some steps and returns how many seconds each of the timed ones took.
Sampler = Callable[[], Sequence[float]]

# With more cores than this busy on other work, the machine is not idle.
IDLE_LOAD = 0.15

# A thread pool spins for a moment after its work, and would slow the next contender.
SETTLE_SECONDS = 0.03


class OtherLoad:
    """The cores that other processes have kept busy, on average, since this object was made."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.used_before = self.cpu_seconds()

    @staticmethod
    def cpu_seconds() -> float:
        """CPU time outside this process and its children. Only Linux tells; elsewhere it is 0."""
        counters = Path("/proc/stat")
        if not counters.exists():
            return 0.0
        user, nice, system, _, _, irq, softirq, steal = map(int, counters.read_text().split()[1:9])
        ticks = user + nice + system + irq + softirq + steal
        return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])

    def cores(self) -> float:
        used = self.cpu_seconds() - self.used_before
        return max(0.0, used / (time.perf_counter() - self.started))


def warm_steps(step: Callable[[], object], count: int = 1) -> Sampler:
    """The mean time of `count` steps that follow another, as steps in a training loop do."""

    def sample() -> list[float]:
        step()
        start = time.perf_counter()
        for _ in range(count):
            step()
        return [(time.perf_counter() - start) / count]

    return sample


def interleave(samplers: Mapping[str, Sampler], rounds: int, allowance: float) -> dict[str, float]:
    """Each contender's median milliseconds, and under "other_load" how busy the machine was.

    A contender sits out once it has used `allowance` seconds. Stock Keras can be a hundred
    times slower than the rest, and a ratio of that size needs few samples.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    spent = dict.fromkeys(samplers, 0.0)
    load = OtherLoad()
    for _ in range(rounds):
        for name, sample in samplers.items():
            if spent[name] < allowance:
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                samples[name].extend(sample())
                spent[name] += time.perf_counter() - start
    medians = {name: round(1e3 * statistics.median(times), 4) for name, times in samples.items()}
    return {**medians, "other_load": round(load.cores(), 2)}
