"""`gatework watch` on the Numenta Anomaly Benchmark: python benchmarks/anomalies.py WINDOWS.json SERIES.csv..."""

import argparse
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from timing import table

PROBATION = 750  # rows that the benchmark leaves unscored while a detector settles
SPAN = 24  # rows, for a mean that shows lasting surprise
QUIET = 48  # alarms fewer than this many rows apart are one alarm


def score(path, labels):
    command = [sys.executable, "-m", "gatework", "watch", path, "--target", "value"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = pd.read_csv(io.StringIO(output), parse_dates=["timestamp"])
    late = rows.index >= len(rows) // 2
    ratio = (rows.value - rows.prediction)[late].abs().mean() / rows.value.diff()[late].abs().mean()
    rows = rows[PROBATION:]
    windows = next(windows for name, windows in labels.items() if Path(name).name == path.name)
    insides = [rows.timestamp.between(start, end) for start, end in windows]
    outside = ~np.any(insides, 0)
    for span in (1, SPAN):
        surprise = rows.surprise.rolling(span, min_periods=1).mean()
        peaks = [surprise[inside].max() for inside in insides]
        alarms = np.diff(rows.index[outside & (surprise >= min(peaks))], prepend=-QUIET) >= QUIET
        shown = ", ".join(f"{peak:.1f}" for peak in peaks)
        yield path.stem, f"{ratio:.2f}", span, shown, f"{surprise[outside].max():.1f}", alarms.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("windows", type=Path, help="the benchmark's combined_windows.json")
    parser.add_argument("series", type=Path, nargs="+")
    arguments = parser.parse_args()
    labels = json.loads(arguments.windows.read_text())
    header = ["series", "error over the last value's", "rows averaged", "peak in each window", "peak outside"]
    table([*header, "false alarms to find all"], (row for path in arguments.series for row in score(path, labels)))


if __name__ == "__main__":
    main()
