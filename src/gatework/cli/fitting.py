"""The arguments of whatever trains, and what happens around a job's `fit`."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gatework.cli.options import load_cell, output_path

if TYPE_CHECKING:
    from gatework.jobs.base import Job


def add_training_arguments(parser: argparse.ArgumentParser, *, must_save: bool) -> None:
    parser.add_argument("--save", type=output_path, required=must_save, metavar="MODEL", help="write the model here")
    add = parser.add_argument_group("training").add_argument
    add("--cell", default="lstm", metavar="NAME|FILE.py:NAME", help="a built-in cell or your own (default: lstm)")
    add("--hidden-size", type=int, metavar="N", help="units in a layer (default: chosen by the job)")
    add("--steps", type=int, metavar="N", help="the most training steps (default: chosen from the data)")
    add("--learning-rate", type=float, metavar="RATE", help="the peak learning rate (default: chosen by the job)")
    add("--seed", type=int, default=0, metavar="N", help="the same seed gives the same model (default: 0)")
    add("--device", default="cpu", help="cpu, cuda, cuda:1, ... (default: cpu)")
    add("--max-seconds", type=float, metavar="S", help="fit all training and validation into this time")
    add("--resume", action="store_true", help="go on from the checkpoint that a stopped run left beside its output")


def job_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that every job takes."""
    # Devices such as /dev/stdout have no folder to keep a checkpoint in.
    named = [arguments.save, getattr(arguments, "out", None)]
    outputs = [path for path in named if path and not path.is_symlink() and (path.is_file() or not path.exists())]
    if arguments.resume and not outputs:
        raise ValueError("--resume needs the --save or --out of the stopped run, since its checkpoint lies beside that")
    plain = ("hidden_size", "steps", "learning_rate", "seed", "device", "max_seconds", "resume")
    return {name: getattr(arguments, name) for name in plain} | {
        "cell": load_cell(arguments.cell),
        "checkpoint": Path(f"{outputs[0]}.checkpoint") if outputs else None,
    }


def finish(model: "Job[Any]", arguments: argparse.Namespace) -> int:
    """Save the model, drop its checkpoint unless there is more to do, and give the exit status."""
    from gatework.jobs.session import is_leader

    if not is_leader():
        return 0
    if arguments.save:
        model.save(arguments.save)
        print(f"Saved the model to {arguments.save}.", file=sys.stderr)
    if model.interrupted:
        advice = " Repeat the command with --resume to go on." if model.checkpoint else ""
        print(f"Interrupted: kept the best model so far.{advice}", file=sys.stderr)
        return 130
    if model.checkpoint:
        Path(model.checkpoint).unlink(missing_ok=True)
    return 0
