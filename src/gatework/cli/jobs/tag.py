"""Learn to tag each token of a sentence, from CoNLL-U or from columns of tokens and tags."""

import argparse
from typing import TYPE_CHECKING

from gatework.cli.fitting import job_settings
from gatework.cli.options import add_file_arguments, csv_text, source

if TYPE_CHECKING:
    from gatework.jobs import Tagger


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column", metavar="NAME|N", help="the tags' column (default: upos in CoNLL-U, otherwise found)"
    )
    add_file_arguments(parser)


def fit(arguments: argparse.Namespace) -> "Tagger":
    from gatework.jobs import Tagger

    return Tagger(column=arguments.column, **job_settings(arguments)).fit(source(arguments))


def predict(model: "Tagger", arguments: argparse.Namespace) -> str:
    """The tokens with their tags or, for a spreadsheet, CSV."""
    import pandas as pd

    tagged = model._read(source(arguments))
    tags = model._predict(tagged)
    if arguments.out and arguments.out.suffix.lower() == ".csv":
        rows = [(n + 1, *pair) for n, each in enumerate(tagged.sentences) for pair in zip(each, tags[n], strict=True)]
        return csv_text(pd.DataFrame(rows, columns=["sentence", "token", "tag"]))
    return tagged.with_tags(tags)


def evaluate(model: "Tagger", arguments: argparse.Namespace) -> dict[str, float]:
    return model.evaluate(source(arguments))
