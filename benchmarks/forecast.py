"""Forecast error on five public data sets, with default settings.

    python benchmarks/forecast.py FOLDER [--seed N] [--only FILE]...

With horizon H and K origins, a model is fitted once on all rows but the last K × H. With no refit, it then forecasts
H steps from each origin, given the true history up to it. docs/forecast.md says where the files come from.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from gatework.jobs import Forecaster


class Case(NamedTuple):
    file: str
    time: str
    target: str
    horizon: int
    origins: int
    rival: str  # the best of last value, seasonal naive, statsforecast and neuralforecast's LSTM, run the same way
    rival_error: float
    ids: tuple[str, ...] = ()


CASES = [
    Case("airline-passengers.csv", "Month", "Passengers", 12, 2, "neuralforecast", 22.13),
    Case("nyc_taxi.csv", "timestamp", "value", 48, 10, "seasonal naive", 2369),
    Case("ETTh1.csv", "date", "OT", 24, 20, "neuralforecast", 1.262),
    Case("daily-min-temperatures.csv", "Date", "Temp", 14, 20, "statsforecast", 2.259),
    Case("australia_tourism.csv", "date_time", "Trips", 8, 1, "statsforecast", 15.82, ("Region", "State", "Purpose")),
]


def measure(case: Case, frame: pd.DataFrame, seed: int) -> tuple[float, pd.Series, float]:
    """The mean absolute error, whether the interval covered each point, and the seconds taken."""
    times = np.sort(frame[case.time].unique())
    histories = [frame[frame[case.time] < times[-k * case.horizon]] for k in range(case.origins, 0, -1)]
    started = time.perf_counter()
    model = Forecaster(case.target, case.horizon, time=case.time, ids=case.ids, seed=seed, verbose=False)
    model.fit(histories[0])
    forecasts = pd.concat([model.predict(history) for history in histories])
    seconds = time.perf_counter() - started
    scored = forecasts.merge(frame, on=[*case.ids, case.time])
    actual = scored[case.target]
    return (actual - scored["forecast"]).abs().mean(), actual.between(scored["lower"], scored["upper"]), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=[case.file for case in CASES], metavar="FILE")
    arguments = parser.parse_args()
    print("| data | error | best other | ratio | coverage | seconds |\n|---|---|---|---|---|---|")
    ratios, covered = [], []
    for case in CASES:
        if arguments.only and case.file not in arguments.only:
            continue
        frame = pd.read_csv(arguments.folder / case.file, parse_dates=[case.time])
        error, inside, seconds = measure(case, frame, arguments.seed)
        ratios.append(error / case.rival_error)
        covered.append(inside)
        rival = f"{case.rival_error} ({case.rival})"
        print(f"| {case.file} | {error:.4g} | {rival} | {ratios[-1]:.2f} | {inside.mean():.0%} | {seconds:.1f} |")
    print(f"\nGeometric mean of the ratios: {np.exp(np.log(ratios).mean()):.3f}; worst: {max(ratios):.2f}.")
    by_set = np.mean([inside.mean() for inside in covered])
    print(f"Coverage of the 80% intervals: {pd.concat(covered).mean():.0%} of all points, {by_set:.0%} by data set.")


if __name__ == "__main__":
    main()
