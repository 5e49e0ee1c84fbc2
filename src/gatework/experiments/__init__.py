"""The tasks of the original LSTM papers. `gatework reproduce` runs the experiments on them."""

from gatework.experiments.tasks import (
    Sequences,
    adding,
    counting,
    delayed_xor,
    embedded_reber,
    filler,
    long_lag,
    multiplication,
    periodic,
    spike_delays,
    temporal_order,
    timed_spikes,
    two_classes,
)

__all__ = [
    "Sequences",
    "adding",
    "counting",
    "delayed_xor",
    "embedded_reber",
    "filler",
    "long_lag",
    "multiplication",
    "periodic",
    "spike_delays",
    "temporal_order",
    "timed_spikes",
    "two_classes",
]
