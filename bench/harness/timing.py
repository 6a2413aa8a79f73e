"""Interleaved timing."""

import random
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

#: Makes the given number of calls, and returns the seconds per call.
Timer = Callable[[int], float]
#: Each provider's median in seconds, and its spread: the interquartile range over the median.
Timings = dict[str, list[float]]

_MIN_ROUND_COUNT, _TARGET_ROUND_COUNT = 5, 15


class Call(NamedTuple):
    """A provider's function, and the arguments on which it is timed."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __call__(self) -> Any:
        return self.function(*self.arguments)


def create_wall_timer(call: Call, synchronize: Callable[[Any], Any]) -> Timer:
    """Return a timer that reads the host's clock after `synchronize` on the last result."""
    function, arguments = call

    def time_calls(call_count: int) -> float:
        start = perf_counter()
        for _ in range(call_count - 1):
            function(*arguments)
        synchronize(function(*arguments))
        return (perf_counter() - start) / call_count

    return time_calls


def run_interleaved(timers: Mapping[str, Timer], seconds: float) -> Timings:
    """Run one batch of each timer per round, in shuffled order, so that drift affects all alike."""
    batch_seconds = seconds / (_TARGET_ROUND_COUNT * len(timers))
    batch_sizes = {name: _find_batch_size(timer, batch_seconds) for name, timer in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    rng, round_count, deadline = random.Random(0), 0, perf_counter() + seconds
    while round_count < _MIN_ROUND_COUNT or perf_counter() < deadline:
        for name in rng.sample(list(timers), len(timers)):
            samples[name].append(timers[name](batch_sizes[name]))
        round_count += 1
    quartiles = {name: np.percentile(times, (25, 50, 75)) for name, times in samples.items()}
    return {name: [q2, round((q3 - q1) / q2, 2)] for name, (q1, q2, q3) in quartiles.items()}


def _find_batch_size(timer: Timer, seconds: float) -> int:
    """Warm up, and return a number of calls that takes about `seconds`."""
    call_count = 1
    while True:
        start = perf_counter()
        timer(call_count)
        if perf_counter() - start > seconds / 2:
            return call_count
        call_count *= 2
