"""Whole jobs on users' own data, each with `fit`, `predict`, `evaluate`, `save` and `load`."""

from gatework.jobs.forecast.forecaster import Forecaster
from gatework.jobs.transcribe.transcriber import Transcriber
from gatework.jobs.translate.translator import Translator

__all__ = [
    "Forecaster",
    "Transcriber",
    "Translator",
]
