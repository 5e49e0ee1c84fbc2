"""Learn to predict the next character or word of a plain text."""

import argparse
from typing import TYPE_CHECKING

from gatework.cli.fitting import job_settings
from gatework.cli.options import add_file_arguments, csv_text, source

if TYPE_CHECKING:
    from gatework.jobs import LanguageModel


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--unit", choices=["character", "word"], default="character", help="(default: character)")
    add_file_arguments(parser)


def fit(arguments: argparse.Namespace) -> "LanguageModel":
    from gatework.jobs import LanguageModel

    return LanguageModel(unit=arguments.unit, **job_settings(arguments)).fit(source(arguments))


def predict(model: "LanguageModel", arguments: argparse.Namespace) -> str:
    return csv_text(model.predict(source(arguments)).round(6))


def evaluate(model: "LanguageModel", arguments: argparse.Namespace) -> dict[str, float]:
    return model.evaluate(source(arguments))
