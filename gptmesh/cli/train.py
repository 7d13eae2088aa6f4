"""`gptmesh train`."""

import argparse
import shlex

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import in_job

HELP = "Train a model, or resume its run."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, reads_weights=False)
    arguments.add_data(parser, "raw text, prepared once inside the run folder")
    parser.add_argument("--new", action="store_true", help="move an existing run aside first")
    parser.add_argument(
        "--profile", action="store_true", help="trace a few steps and list the costliest operations"
    )
    planned = parser.add_mutually_exclusive_group()
    for flag, auto, text in (
        ("--auto_layout", "layout", "the layout, on the config's mesh"),
        ("--auto_layout_and_mesh_shape", "mesh", "the mesh and the layout"),
    ):
        planned.add_argument(
            flag, action="store_const", dest="auto", const=auto, help=f"let `plan` choose {text}"
        )
    parser.add_argument(
        "--tpu", metavar="NAME", help="train on this TPU: its name, its grpc:// address or local"
    )
    arguments.add_gpu_ids(parser)


@in_job
def run(args: argparse.Namespace) -> int:
    from gptmesh.config import read_config_values

    given = read_config_values(args.model, args.overrides)
    from gptmesh.estimator.trainer import train
    from gptmesh.mesh.tpu import connected
    from gptmesh.report import summarize

    with connected(args.tpu):
        result = train(
            given,
            args.data,
            new=args.new,
            profile=args.profile,
            text_key=args.text_key,
            auto=args.auto,
        )
    if result.steps_taken:
        terminal.write(summarize(result.model_path))
    if result.stop_reason:
        terminal.write(f"Stopped at step {result.step}: {result.stop_reason}.\n")
    if result.signal and result.stop_reason:
        terminal.write(f"To go on: gptmesh train {shlex.quote(result.model_path)}\n")
        return 128 + result.signal
    return 0
