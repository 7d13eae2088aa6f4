"""`gptmesh train`."""

import argparse
import logging
import os
import shlex
from typing import TYPE_CHECKING

from gptmesh.cli import arguments, terminal
from gptmesh.cli.job import gpus_to_deal_out, in_job, launch_command

if TYPE_CHECKING:
    from gptmesh.training.trainer import TrainResult

logger = logging.getLogger(__name__)

HELP = "Train a model, or resume its run."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, reads_weights=False)
    arguments.add_data(
        parser, "text, conversations or preferences, prepared once inside the run folder"
    )
    parser.add_argument(
        "--eval-data",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="data to validate on, in place of a share of the training data",
    )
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


def run(args: argparse.Namespace) -> int | None:
    """On several GPUs it starts a process for each, unless it is a process of a job already."""
    if args.tpu or len(visible := gpus_to_deal_out(args)) < 2:
        return _run_here(args)
    from gptmesh.cluster import gpus
    from gptmesh.config import read_config_values
    from gptmesh.runs.job import gpus_to_start_on

    given = read_config_values(args.model, args.overrides)
    count = gpus_to_start_on(given, len(visible), args.auto, args.new)
    if count > len(visible):  # The mesh is refused, with advice.
        return _run_here(args)
    os.environ[gpus.VISIBLE] = ",".join(visible[:count])
    return launch_command(args.words, count) if count > 1 else _run_here(args)


@in_job
def _run_here(args: argparse.Namespace) -> int:
    from gptmesh.config import read_config_values

    given = read_config_values(args.model, args.overrides)
    from gptmesh.mesh.tpu import connected
    from gptmesh.runs.job import join_to_train
    from gptmesh.training.trainer import train

    with connected(args.tpu):
        if args.tpu and args.gpu_ids not in ([], ["none"]):
            logger.warning("--gpu_ids has no effect with --tpu.")
        job, given = join_to_train(given, args.auto, args.new)
        result = train(
            job,
            given,
            args.data,
            new=args.new,
            profile=args.profile,
            auto=args.auto,
            eval_data=args.eval_data,
        )
    return show_result(result)


def show_result(result: "TrainResult") -> int:
    """Prints how the run ended, and gives the exit status."""
    from gptmesh.report import summarize

    text = summarize(result.model_path, result.step) if result.steps_taken else ""
    if result.stop_reason:
        text += f"Stopped at step {result.step}: {result.stop_reason}.\n"
    signal = result.signal if result.stop_reason else None
    if signal:
        text += f"To go on: gptmesh train {shlex.quote(result.model_path)}\n"
    try:
        terminal.write(text)
    except OSError:  # The run is saved, even if nobody is left to read this.
        terminal.flush_or_discard()
    return 128 + signal if signal else 0
