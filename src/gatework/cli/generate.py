"""Write text with a model from `gatework train language`."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a language model's file")
    add("--prompt", default="", metavar="TEXT", help="the text to go on from, which is printed too")
    add("--length", type=int, default=300, metavar="N", help="how many characters or words to add (default: 300)")
    add(
        "--temperature",
        type=float,
        default=0.8,
        metavar="T",
        help="0 takes the likeliest; more is bolder (default: 0.8)",
    )
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest only (default: all)")
    add("--seed", type=int, metavar="N", help="the same seed gives the same text (default: a new one each time)")
    add("--device", default="cpu", help="the device to run on (default: cpu)")


def run(arguments: argparse.Namespace) -> None:
    from gatework.jobs import LanguageModel

    model = LanguageModel.load(arguments.model, device=arguments.device)
    drawing = {name: getattr(arguments, name) for name in ("temperature", "top_k", "seed")}
    print(model.generate(arguments.prompt, arguments.length, **drawing))
