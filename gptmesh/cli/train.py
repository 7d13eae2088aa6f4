"""`gptmesh train`."""

import argparse
import shlex

from gptmesh.cli import arguments, terminal

HELP = "Train a model, or resume its run."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, reads_weights=False)
    arguments.add_data(parser, "raw text, prepared once inside the run folder")
    parser.add_argument("--new", action="store_true", help="move an existing run aside first")
    parser.add_argument(
        "--profile", action="store_true", help="trace a few steps and list the costliest operations"
    )
    arguments.add_gpu_ids(parser)


def run(args: argparse.Namespace) -> int:
    from gptmesh.config import read_config_values

    given = read_config_values(args.model, args.overrides)
    from gptmesh.estimator.trainer import train
    from gptmesh.report import summarize

    result = train(given, args.data, new=args.new, profile=args.profile, text_key=args.text_key)
    if result.steps_taken:
        terminal.write(summarize(result.model_path))
    if result.stop_reason:
        terminal.write(f"Stopped at step {result.step}: {result.stop_reason}.\n")
    if result.signal and result.stop_reason:
        terminal.write(f"To go on: gptmesh train {shlex.quote(result.model_path)}\n")
        return 128 + result.signal
    return 0
