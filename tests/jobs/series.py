"""Made-up series for the tests of forecasting. Those of one frequency share a compiled kernel."""

import numpy as np
import pandas as pd


def sales(length=96, *, seed=0, noise=1.0, start="2010-01-01", freq="MS", season=12):
    """A trend, a cycle and noise."""
    steps, rng = np.arange(length), np.random.default_rng(seed)
    values = 100 + 0.5 * steps + 12 * np.sin(2 * np.pi * steps / season) + noise * rng.standard_normal(length)
    return pd.DataFrame({"month": pd.date_range(start, periods=length, freq=freq), "sales": values})
