"""`gw.nn.accelerate` on someone else's models: neuralforecast's LSTM and GRU, trained whole with and without it.

    pip install neuralforecast
    python benchmarks/published_model.py [--steps N]

The series is the CO₂ record in examples/. All settings but the horizon and the steps are neuralforecast's defaults.
"""

import argparse
import logging
import time
import warnings
from pathlib import Path

import neuralforecast
import numpy as np
import pandas as pd
import torch
from timing import check_agreement, processor, table

import gatework as gw

HORIZON = 24


def train(kind, series, steps, accelerated):
    """The seconds that `fit` took, and the forecast."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    model = getattr(neuralforecast.models, kind)(h=HORIZON, input_size=3 * HORIZON, max_steps=steps, **quiet)
    if accelerated:
        gw.nn.accelerate(model)
    forecaster = neuralforecast.NeuralForecast([model], freq="W-SAT")
    start = time.perf_counter()
    forecaster.fit(series)
    seconds = time.perf_counter() - start
    assert isinstance(forecaster.models[0].hist_encoder, getattr(gw.nn, kind)) == accelerated
    return seconds, forecaster.predict()[kind].to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    frame = pd.read_csv(Path(__file__).parents[1] / "examples/co2.csv", parse_dates=[0])
    series = pd.DataFrame({"unique_id": 0, "ds": frame.iloc[:, 0], "y": frame["co2"].interpolate()})
    history, level = series[:-HORIZON], series["y"][-HORIZON:].mean()
    threads = torch.get_num_threads()
    print(f"{processor()}, {threads} threads; neuralforecast {neuralforecast.__version__}")

    def rows():
        for kind in ("LSTM", "GRU"):
            # A short run warms both up. Rounding errors have not yet had time to grow in it, so it must agree.
            theirs, ours = (train(kind, history, 5, on)[1] - level for on in (False, True))
            check_agreement(kind, [ours], [theirs], 1e-3)
            (before, theirs), (after, ours) = (train(kind, history, steps, on) for on in (False, True))
            torch.set_num_threads(1)  # which sums in another order, and so shows what rounding alone does
            control = train(kind, history, steps, False)[1]
            torch.set_num_threads(threads)
            gaps = (f"{np.abs(forecast - theirs).max():.2g} ppm" for forecast in (ours, control))
            yield kind, f"{before:.1f} s", f"{after:.1f} s", f"{before / after:.2f}×", *gaps

    times = ["as it is", "accelerated", "speed-up"]
    table([f"{steps} steps", *times, "its forecast moves by", "on one thread, torch's moves by"], rows())


if __name__ == "__main__":
    main()
