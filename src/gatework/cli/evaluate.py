"""Score a trained model on a file, beside a trivial baseline."""

import argparse
import json
import math
from pathlib import Path

from gatework.cli.jobs import job_module
from gatework.cli.options import add_file_arguments


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file written by `gatework train`")
    parser.add_argument("data", type=Path, metavar="DATA", help="a file with the right answers in it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ... (default: cpu)")
    add_file_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from gatework.jobs.base import Job

    model = Job.load(arguments.model, device=arguments.device)
    scores: dict[str, float] = job_module(model.name).evaluate(model, arguments)
    if arguments.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in scores.items()}))
        return
    width = max(map(len, scores))
    for name, value in scores.items():
        print(f"{name:<{width}}  {value if isinstance(value, int) else format(value, '.5g')}")
