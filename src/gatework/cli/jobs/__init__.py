"""Each job's side of `train`, `predict` and `evaluate`, in a module with the job's name.

A module's docstring is its help under `train`, and it has:

    configure(parser)             adds the job's own arguments to `train JOB DATA`
    fit(arguments)                gives the model, trained on `arguments.data`
    predict(model, arguments)     gives the text to write
    evaluate(model, arguments)    gives a flat dict of scores
"""

import importlib
from types import ModuleType

JOBS = [
    "forecast",
    "classify",
    "tag",
    "language",
    "translate",
    "transcribe",
]


def job_module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
