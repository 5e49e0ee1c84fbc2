import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.jobs import Forecaster

SHAPES = [
    lambda rng, n: rng.standard_normal(n).cumsum(),
    lambda rng, n: rng.poisson(0.2, n).astype(float),
    lambda rng, n: np.exp(5 * rng.standard_normal(n)),
    lambda rng, n: np.full(n, 3.0),
    lambda rng, n: np.where(np.arange(n) < 0.9 * n, 0, 1e6),
    lambda rng, n: 50 + 9 * np.sin(np.arange(n)) + rng.standard_normal(n),
]


def random_table(rng):
    """Up to four series, the first of which is whole enough to learn from."""
    freq, length = rng.choice(["min", "h", "D", "B", "W", "MS", "QS", "YS"]), rng.choice([8, 9, 13, 20, 40, 85, 200])
    times, frames = pd.date_range("1990-01-01", periods=length, freq=str(freq)), []
    for shop in range(rng.integers(1, 5)):
        frame = pd.DataFrame({"shop": shop, "time": times, "y": rng.choice(SHAPES)(rng, length)})
        frame["x"] = np.where(rng.random(length) < 0.3, np.nan, rng.choice(SHAPES)(rng, length))
        frame.loc[6 : length - 2, "y"] = frame["y"].mask(rng.random(length) < rng.choice([0, 0.1, 0.6]))
        frames.append(frame[-rng.choice([1, 2, length]) :] if shop else frame)
    return pd.concat(frames), int(rng.choice([1, 2, 7, 16]))


@pytest.mark.parametrize("seed", range(24))
def test_any_table_gives_ordered_finite_forecasts_for_each_series(seed):
    rng = np.random.default_rng(seed)
    frame, horizon = random_table(rng)
    model = Forecaster("y", horizon, ids="shop", past=["x"] * (seed % 2), steps=2, hidden_size=4, verbose=False)
    with gw.backend("reference"):  # each table has another number of inputs, which would need a kernel of its own
        forecast = model.fit(frame).predict(frame)
    bounds = forecast[["lower", "forecast", "upper"]].to_numpy()
    assert len(bounds) == horizon * frame["shop"].nunique()
    assert np.isfinite(bounds).all()
    assert (np.diff(bounds) >= 0).all()
    assert (bounds[forecast["shop"].map(frame.groupby("shop")["y"].min()) >= 0] >= 0).all()
