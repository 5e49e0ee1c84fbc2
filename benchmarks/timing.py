"""Timing contenders side by side, so that each meets the same state of the machine."""

import platform
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

SETTLE = 0.05  # seconds for the last contender's threads to stop spinning
TURN = 0.06  # seconds of calls in one contender's turn


class Timing(NamedTuple):
    median: float  # seconds
    spread: float  # the interquartile range, as a share of the median
    tail: float  # the 99th percentile, in seconds

    def __str__(self):
        value, unit = (self.median * 1e3, "ms") if self.median >= 1e-3 else (self.median * 1e6, "µs")
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit} ±{self.spread / 2:.0%}"


def race(contenders, rounds=5):
    """The Timing of each named function. They take turns; a turn is one call to warm up, then timed calls."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(SETTLE)
            if not times[name] or times[name][-1] < 10 * TURN:
                function()
            end = time.perf_counter() + TURN
            while (start := time.perf_counter()) < end:
                function()
                times[name].append(time.perf_counter() - start)
    return {name: _summary(seconds) for name, seconds in times.items()}


def _summary(seconds):
    low, median, high, tail = np.percentile(seconds, [25, 50, 75, 99])
    return Timing(float(median), float((high - low) / median), float(tail))


def check_agreement(name, ours, theirs, tolerance=1e-4):
    """Refuse to time contenders that compute different things."""
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        a, b = (np.asarray(v.detach() if hasattr(v, "detach") else v, dtype=np.float64) for v in (a, b))
        error = np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30)
        if not error <= tolerance:
            raise SystemExit(f"{name} and gatework disagree on result {index}, by {error:.1e} of its norm")


def geometric_mean(ratios):
    return statistics.geometric_mean(ratios)


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def table(header, rows):
    """Print Markdown, a row at a time, since each takes a while to measure."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
