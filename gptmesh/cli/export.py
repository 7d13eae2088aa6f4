"""`gptmesh export`."""

import argparse

from gptmesh import storage
from gptmesh.cli import arguments, terminal

HELP = "Write a model as a TensorFlow SavedModel or a Hugging Face folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--format", required=True, choices=("savedmodel", "hf"))
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    from gptmesh.estimator.sources import open_model

    storage.require_empty(args.output)
    open_model(args.model, args.overrides, args.step).export(args.format, args.output)
    terminal.write(f"Exported to {args.output}\n")
