"""Learn to write down speech or lines of writing, from a CSV of path,text that names audio files or images.

With --cell mdlstm, it scans in two dimensions.
"""

import argparse
from typing import TYPE_CHECKING

from gatework.cli.fitting import job_settings
from gatework.cli.options import add_file_arguments, csv_text, source

if TYPE_CHECKING:
    from gatework.jobs import Transcriber


def configure(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)


def fit(arguments: argparse.Namespace) -> "Transcriber":
    from gatework.jobs import Transcriber

    return Transcriber(**job_settings(arguments)).fit(source(arguments))


def predict(model: "Transcriber", arguments: argparse.Namespace) -> str:
    import pandas as pd

    listing = model._read(source(arguments), labelled=False)
    return csv_text(pd.DataFrame({"path": listing.names, "text": model._transcribe(listing)}))


def evaluate(model: "Transcriber", arguments: argparse.Namespace) -> dict[str, float]:
    return model.evaluate(source(arguments))
